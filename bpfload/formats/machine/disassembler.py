"""Calls capstone's C library.

Its Python package takes 50 ms to import, as it defines every architecture's constants and
structures. The five functions that are needed here are the same in all of capstone 5.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from functools import cache
from importlib.machinery import PathFinder

# capstone's numbers for an architecture and its mode, for two options, and for their value.
_MACHINES = {"arm64": (1, 0), "x86_64": (3, 1 << 3)}
_DETAIL, _SKIPDATA, _ON = 2, 5, 3
_INSTRUCTION = struct.Struct("@IQH24x32s160sP")  # cs_insn: id, address, size, mnemonic, operands
_Registers = ctypes.c_uint16 * 64

# An address, a size, a mnemonic and the operands.
Decoded = tuple[int, int, str, str]


class Disassembler:
    """Without `skips_data`, it stops at the first bytes that it does not know."""

    def __init__(self, arch: str, skips_data: bool) -> None:
        self._library = _library()
        self._lock = threading.Lock()  # a handle has state, and a session has threads
        self._plain = self._open(arch, *([_SKIPDATA] if skips_data else []))
        self._detailed = self._open(arch, _DETAIL)

    def decode(self, code: bytes, address: int) -> list[Decoded]:
        first = ctypes.c_void_p()
        with self._lock:
            count = self._library.cs_disasm(self._plain, code, len(code), address, 0, first)
        if not count:
            return []
        try:
            records = ctypes.string_at(first, count * _INSTRUCTION.size)
        finally:
            self._library.cs_free(first, count)
        return [
            (at, size, name[: name.index(0)].decode(), operands[: operands.index(0)].decode())
            for _, at, size, name, operands, _ in _INSTRUCTION.iter_unpack(records)
        ]

    def registers(self, code: bytes) -> tuple[list[str], list[str]]:
        """Give the names of those that the first instruction reads, and of those that it writes."""
        library, handle, first = self._library, self._detailed, ctypes.c_void_p()
        read, written = _Registers(), _Registers()
        reads, writes = ctypes.c_uint8(), ctypes.c_uint8()
        with self._lock:
            if library.cs_disasm(handle, code, len(code), 0, 1, first):
                library.cs_regs_access(handle, first, read, reads, written, writes)
                library.cs_free(first, 1)
        return self._names(read[: reads.value]), self._names(written[: writes.value])

    def _names(self, numbers: list[int]) -> list[str]:
        return [(self._library.cs_reg_name(self._plain, n) or b"").decode() for n in numbers]

    def _open(self, arch: str, *options: int) -> int:
        handle = ctypes.c_size_t()
        if code := self._library.cs_open(*_MACHINES[arch], ctypes.byref(handle)):
            raise ImportError(f"capstone's library cannot decode {arch} (its error {code})")
        for option in options:
            self._library.cs_option(handle, option, _ON)
        return handle.value


@cache
def disassembler(arch: str, *, skips_data: bool = False) -> Disassembler:
    return Disassembler(arch, skips_data)


@cache
def _library() -> ctypes.CDLL:
    # With DEEPBIND, another copy of capstone in this process lends it no symbols.
    library = ctypes.CDLL(_library_path(), mode=getattr(os, "RTLD_DEEPBIND", 0))
    size, pointer, count = ctypes.c_size_t, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint8)
    result = ctypes.POINTER(pointer)
    library.cs_option.argtypes = size, ctypes.c_int, size
    library.cs_disasm.argtypes = size, ctypes.c_char_p, size, ctypes.c_uint64, size, result
    library.cs_disasm.restype = size
    library.cs_free.argtypes = pointer, size
    library.cs_regs_access.argtypes = size, pointer, pointer, count, pointer, count
    library.cs_reg_name.argtypes = size, ctypes.c_uint
    library.cs_reg_name.restype = ctypes.c_char_p
    return library


def _library_path() -> str:
    package = PathFinder.find_spec("capstone")
    for folder in (package and package.submodule_search_locations) or ():
        if os.path.exists(path := os.path.join(folder, "lib", "libcapstone.so")):
            return path
    import capstone  # a distribution keeps the library elsewhere, and its package knows where

    return str(capstone._cs._name)
