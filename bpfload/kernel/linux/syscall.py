"""The one seam through which loading and attaching call the kernel."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Mapping
from functools import cache

from bpfload.errors import UnsupportedError
from bpfload.formats.abi import arch, syscalls

# A buffer stands for its address, and None for NULL.
Argument = int | bytes | bytearray | mmap.mmap | None


def invoke(name: str, *arguments: Argument) -> int:
    """Make a system call, and raise OSError if it fails."""
    words = [ctypes.c_long(word(argument)) for argument in (_numbers()[name], *arguments)]
    while (result := int(_libc().syscall(*words))) < 0:
        code = ctypes.get_errno()
        # bpf(2) says EINTR of work that it has partly done: a test run, or a batch of look-ups.
        if code != errno.EINTR or name == "bpf":
            raise OSError(code, os.strerror(code))
    return result


def word(argument: Argument) -> int:
    """A number as it is, or the address of a buffer, which the caller must keep alive."""
    if argument is None or isinstance(argument, int):
        return argument or 0
    if isinstance(argument, bytes):
        return ctypes.cast(ctypes.c_char_p(argument), ctypes.c_void_p).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(argument)) if len(argument) else 0


@cache
def _numbers() -> Mapping[str, int]:
    if sys.platform != "linux":
        raise UnsupportedError(f"cannot load BPF on {sys.platform}", "that needs Linux")
    return syscalls.numbers(arch.by_name().name)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.restype = ctypes.c_long
    return libc
