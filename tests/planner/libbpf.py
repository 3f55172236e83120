"""libbpf as an oracle, and what the kernel itself says about a loaded program."""

import ctypes
import os
import re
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
    "bpf_program__autoload": (ctypes.c_bool, P),
    "bpf_map__name": (S, P),
    "bpf_map__is_internal": (ctypes.c_bool, P),
    "bpf_map__initial_value": (P, P, P),
    "bpf_map__attach_struct_ops": (P, P),
    "bpf_link__destroy": (I, P),
    "bpf_map_get_next_key": (I, I, P, P),
    "bpf_map_lookup_elem": (I, I, P, P),
    "bpf_map__fd": (I, P),
    "bpf_obj_get_info_by_fd": (I, I, P, P),
}


class Loaded(NamedTuple):
    tag: str
    # For each reference to a map in the loaded instructions: the map's name and the offset in it.
    references: list


@cache
def library(path="libbpf.so.1"):
    try:
        libbpf = ctypes.CDLL(str(path))
    except OSError:
        unavailable(f"{path} is missing")
    for name, (result, *parameters) in SIGNATURES.items():
        getattr(libbpf, name).restype = result
        getattr(libbpf, name).argtypes = parameters
    libbpf.libbpf_set_print(None)
    return libbpf


def info(fd, request=b"", size=80):
    buffer = ctypes.create_string_buffer(request.ljust(size, b"\0"), size)
    assert library().bpf_obj_get_info_by_fd(fd, buffer, ctypes.byref(ctypes.c_uint(size))) == 0
    return buffer.raw


def describe(program_fd, map_fds):
    """`map_fds` has the fd of each map, by name."""
    names = {struct.unpack_from("I", info(fd), 4)[0]: name for name, fd in map_fds.items()}
    tag, size = struct.unpack_from("8s4xI", info(program_fd), 8)
    code = ctypes.create_string_buffer(size)
    info(program_fd, struct.pack("20xI8xQ", size, ctypes.addressof(code)))
    raw = code.raw
    wide_loads = (8 * found.start() for found in re.finditer(b"\x18", raw[::8]))
    slots = (struct.unpack_from("xB2xi4xi", raw, at) for at in wide_loads)
    references = [
        (names[imm], offset) for registers, imm, offset in slots if registers >> 4 in (1, 2)
    ]
    return Loaded(tag.hex(), references)


def each(step, handle):
    item = None
    while item := step(handle, item):
        yield item


def maps_of(libbpf, handle):
    maps = {}
    for found in each(libbpf.bpf_object__next_map, handle):
        name = libbpf.bpf_map__name(found).decode()
        # libbpf puts the object's name in front of .data, .rodata and .bss.
        is_prefixed = libbpf.bpf_map__is_internal(found) and not name.startswith(".")
        maps[name[name.rindex(".") :] if is_prefixed else name] = found
    return maps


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
            fds = {name: libbpf.bpf_map__fd(m) for name, m in maps_of(libbpf, handle).items()}
            return {n: describe(libbpf.bpf_program__fd(programs[n]), fds) for n in chosen}
    finally:
        libbpf.bpf_object__close(handle)
    if len(chosen) == 1:
        return {}
    return {n: found for name in chosen for n, found in load_programs(path, [name], btf).items()}
