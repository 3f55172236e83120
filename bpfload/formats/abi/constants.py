"""The names of the kernel's numbers: its errors, and the sets of constants.txt."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from bpfload.tuples import NamedTuple

ALL_BITS = (1 << 64) - 1
_KERNEL_ERRORS = {
    11: ("EAGAIN", os.strerror(11)),
    35: ("EDEADLK", os.strerror(35)),
    95: ("EOPNOTSUPP", os.strerror(95)),
    133: ("EHWPOISON", os.strerror(133)),
    512: ("ERESTARTSYS", "To be restarted if SA_RESTART is set"),
    513: ("ERESTARTNOINTR", "To be restarted"),
    514: ("ERESTARTNOHAND", "To be restarted if no handler"),
    515: ("ENOIOCTLCMD", "No ioctl command"),
    516: ("ERESTART_RESTARTBLOCK", "Interrupted by signal"),
    524: ("ENOTSUPP", "Operation is not supported"),
}


class Constant(NamedTuple):
    """It applies to a number if number & mask == value."""

    name: str
    mask: int
    value: int
    prefix: str = ""


class ConstantSet(NamedTuple):
    format: str
    constants: tuple[Constant, ...]


def error_names() -> dict[int, tuple[str, str]]:
    known = {number: (name, os.strerror(number)) for number, name in errno.errorcode.items()}
    return dict(sorted((known | _KERNEL_ERRORS).items()))


def entries(path: str) -> Iterator[str]:
    """An indented line continues the entry above it."""
    with open(path, encoding="ascii") as file:
        text = re.sub(r"(?m)^#.*\n", "", file.read())
    return (" ".join(entry.split()) for entry in re.split(r"\n(?! )", text) if entry)


@cache
def constants(abi: str) -> Mapping[str, ConstantSet]:
    sets = {}
    for entry in entries(os.path.join(os.path.dirname(__file__), "constants.txt")):
        head, _, items = entry.partition(": ")
        *only, name, number_format = head.split()
        if not only or abi in only:
            sets[name] = ConstantSet(number_format, tuple(_constants(items.split())))
    return sets


def _constants(items: list[str]) -> Iterator[Constant]:
    prefix, following = "", 0
    mask: int | None = ALL_BITS  # None among flags
    for item in items:
        if item.endswith(("_", "-")):
            prefix = item.lstrip("_").rstrip("-")
        elif item == "|":
            mask, following = None, 1
        elif item.startswith("&"):
            mask, following = int(item[1:], 0), 0
        else:
            name, _, given = item.partition("=")
            value = int(given, 0) if given else following
            following = value + 1 if mask else value << 1
            yield Constant(name, mask or value, value & ALL_BITS, prefix)
