"""libbpf as an oracle, and what the kernel itself says about a loaded program."""

import ctypes
import os
import struct
from functools import cache
from typing import NamedTuple

from support import unavailable

P, I, S = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p  # noqa: E741
SIGNATURES = {
    "libbpf_set_print": (P, P),
    "bpf_object__open_file": (P, S, P),
    "bpf_object__load": (I, P),
    "bpf_object__close": (None, P),
    "bpf_object__next_program": (P, P, P),
    "bpf_object__next_map": (P, P, P),
    "bpf_program__name": (S, P),
    "bpf_program__fd": (I, P),
    "bpf_program__set_autoload": (I, P, ctypes.c_bool),
    "bpf_map__name": (S, P),
    "bpf_map__fd": (I, P),
    "bpf_obj_get_info_by_fd": (I, I, P, P),
}


class Loaded(NamedTuple):
    tag: str
    # For each reference to a map in the loaded instructions: the map's name and the offset in it.
    references: list


@cache
def library():
    try:
        libbpf = ctypes.CDLL("libbpf.so.1")
    except OSError:
        unavailable("libbpf.so.1 is missing")
    for name, (result, *parameters) in SIGNATURES.items():
        getattr(libbpf, name).restype = result
        getattr(libbpf, name).argtypes = parameters
    libbpf.libbpf_set_print(None)
    return libbpf


def info(fd, request=b""):
    buffer = ctypes.create_string_buffer(request.ljust(80, b"\0"), 80)
    assert library().bpf_obj_get_info_by_fd(fd, buffer, ctypes.byref(ctypes.c_uint(80))) == 0
    return buffer.raw


def describe(program_fd, map_fds):
    """`map_fds` has the fd of each map, by name."""
    names = {struct.unpack_from("I", info(fd), 4)[0]: name for name, fd in map_fds.items()}
    tag, size = struct.unpack_from("8s4xI", info(program_fd), 8)
    code = ctypes.create_string_buffer(size)
    info(program_fd, struct.pack("20xI8xQ", size, ctypes.addressof(code)))
    slots = list(struct.iter_unpack("BBhi", code.raw))
    references = [
        (names[imm], slots[index + 1][3])
        for index, (opcode, registers, _, imm) in enumerate(slots)
        if opcode == 0x18 and registers >> 4 in (1, 2)
    ]
    return Loaded(tag.hex(), references)


def each(step, handle):
    item = None
    while item := step(handle, item):
        yield item


def load_programs(path, only=None, btf=None):
    """{name: Loaded} for each program that libbpf can load. `btf` has the types for CO-RE."""
    libbpf = library()
    types = btf and ctypes.create_string_buffer(os.fsencode(btf))
    # A struct bpf_object_open_opts, as far as btf_custom_path.
    options = btf and struct.pack("Q40xQ", 56, ctypes.addressof(types))
    handle = libbpf.bpf_object__open_file(os.fsencode(path), options)
    assert handle, f"libbpf cannot open {path}"
    try:
        programs = {
            libbpf.bpf_program__name(program).decode(): program
            for program in each(libbpf.bpf_object__next_program, handle)
        }
        chosen = only or list(programs)
        for name, program in programs.items():
            libbpf.bpf_program__set_autoload(program, name in chosen)
        if libbpf.bpf_object__load(handle) == 0:
            fds = {}
            for found in each(libbpf.bpf_object__next_map, handle):
                # libbpf puts the object's name in front of .data, .rodata and .bss.
                before, dot, after = libbpf.bpf_map__name(found).decode().rpartition(".")
                plain = dot and not before.startswith(".") and (before or after)
                fds[dot + after if plain else before + dot + after] = libbpf.bpf_map__fd(found)
            return {n: describe(libbpf.bpf_program__fd(programs[n]), fds) for n in chosen}
    finally:
        libbpf.bpf_object__close(handle)
    if len(chosen) == 1:
        return {}
    return {n: found for name in chosen for n, found in load_programs(path, [name], btf).items()}
