"""Where one minor version of CPython keeps things, on a 64-bit machine and with the GIL."""

from __future__ import annotations

from bpfload.tuples import NamedTuple

NO_MEMBER = -1


class CPythonLayout(NamedTuple):
    """Offsets in bytes, unless a comment says otherwise. What a version lacks is NO_MEMBER."""

    minor: int  # the 12 of 3.12
    object_type: int
    object_size: int  # ob_size, of a bytes, list or tuple; before 3.12 also of an int
    type_size: int  # not an offset: type.__basicsize__, which differs in each version
    type_name: int
    type_basic_size: int
    type_dealloc: int
    type_flags: int
    int_tag: int  # lv_tag: the number of digits << 3, and 0 positive, 1 zero, 2 negative
    int_digits: int
    float_value: int
    bytes_data: int
    tuple_items: int
    list_items: int  # a pointer to them
    str_length: int
    str_state: int  # four bytes, which the next three describe
    str_kind_shift: int  # to three bits that hold the size of a character
    str_compact_mask: int
    str_ascii_mask: int
    str_ascii_data: int  # the characters of a compact string that is ASCII
    str_compact_data: int  # those of another compact one
    str_data_pointer: int  # a pointer to those of the rest
    thread_id: int  # in a PyThreadState; it holds pthread_self()
    thread_cframe: int
    thread_frame: int
    cframe_previous: int
    cframe_frame: int
    frame_previous: int
    frame_code: int
    frame_instruction: int  # a pointer; in 3.10 an int that counts units of two bytes
    frame_owner: int
    code_size: int  # not an offset: the type's tp_basicsize, which differs in each version
    code_name: int  # the qualified one, from 3.11
    code_file: int
    code_line_table: int
    code_first_line: int
    code_first_traceable: int
    code_instructions: int
