"""System call numbers. An ABI is "x86_64", "i386" or "arm64"."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from bpfload.formats.abi import syscall_numbers
from bpfload.formats.abi.arch import Arch

# tracefs names a call after the kernel's function, which for these is not the manual's name.
TRACEFS_NAMES = {
    "newstat": "stat",
    "newlstat": "lstat",
    "newfstat": "fstat",
    "newuname": "uname",
    "sendfile64": "sendfile",
    "umount": "umount2",
}


@cache
def numbers(abi: str) -> Mapping[str, int]:
    """Every call's number, in order."""
    table, following = {}, 0
    for word in getattr(syscall_numbers, abi.upper()).split():
        if word.isdecimal():
            following = int(word)
        else:
            table[word] = following
            following += 1
    return table


def number(arch: Arch, name: str) -> int | None:
    """The number of a 64-bit call, named as in the manual or in tracefs."""
    return numbers(arch.name).get(TRACEFS_NAMES.get(name, name))
