"""The one seam through which loading and attaching call the kernel."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from functools import cache

from bpfload.errors import UnsupportedError

# A buffer stands for its address, and None for NULL.
Argument = int | bytes | bytearray | mmap.mmap | None

_SHARED = {
    "pidfd_send_signal": 424, "fsopen": 430, "fsconfig": 431, "fsmount": 432, "pidfd_open": 434,
}  # fmt: skip
_NUMBERS = {
    "x86_64": {"bpf": 321, "perf_event_open": 298, "ioctl": 16, "prctl": 157, **_SHARED},
    "aarch64": {"bpf": 280, "perf_event_open": 241, "ioctl": 29, "prctl": 167, **_SHARED},
}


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
def _numbers() -> dict[str, int]:
    machine = os.uname().machine if sys.platform == "linux" else sys.platform
    if machine not in _NUMBERS:
        raise UnsupportedError(f"cannot load BPF on {machine}", "that needs Linux, x86-64 or arm64")
    return _NUMBERS[machine]


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.restype = ctypes.c_long
    return libc
