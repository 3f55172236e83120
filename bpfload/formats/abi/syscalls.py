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
            table[word.partition(":")[0]] = following
            following += 1
    return table


def entry_point(abi: str, name: str) -> str | None:
    """A 64-bit kernel's function for a call, without the ABI's prefix. None if it was removed."""
    function = _other_functions(abi).get(name, name).replace("*", name)
    if function == "ni_syscall":
        return None
    compat = "compat_" if function.startswith("compat_") else ""
    return f"{compat}sys_{function.removeprefix(compat)}"


@cache
def _other_functions(abi: str) -> Mapping[str, str]:
    return dict(
        word.split(":") for word in getattr(syscall_numbers, abi.upper()).split() if ":" in word
    )


def number(arch: Arch, name: str) -> int | None:
    """The number of a 64-bit call, named as in the manual or in tracefs."""
    return numbers(arch.name).get(TRACEFS_NAMES.get(name, name))
