"""ELF notes, which are also how the kernel and its modules tell their build ids."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from bpfload import text

_HEADER_SIZE = 12
_BUILD_ID, _PROPERTIES = ("GNU", 3), ("GNU", 5)
_X86_FEATURES, _SHADOW_STACK = 0xC000_0002, 2


def parse_notes(data: bytes, order: str = "=") -> Iterator[tuple[str, int, bytes]]:
    """The owner, type and contents of each."""
    at = 0
    while at + _HEADER_SIZE <= len(data):
        name_size, size, kind = struct.unpack_from(order + "III", data, at)
        start = at + _HEADER_SIZE + (name_size + 3 & ~3)
        if start + size > len(data):
            return
        yield text.c_string(data[at + _HEADER_SIZE : start]), kind, data[start : start + size]
        at = start + (size + 3 & ~3)


def build_id_in(data: bytes, order: str = "=") -> bytes | None:
    notes = parse_notes(data, order)
    return next((contents for owner, kind, contents in notes if (owner, kind) == _BUILD_ID), None)


def allows_shadow_stack(data: bytes) -> bool:
    """Whether these notes of an x86-64 file say that all of its code can run with one."""
    for owner, kind, contents in parse_notes(data, "<"):
        at = 0
        while (owner, kind) == _PROPERTIES and at + 12 <= len(contents):
            name, size, bits = struct.unpack_from("<III", contents, at)
            if name == _X86_FEATURES:
                return bool(bits & _SHADOW_STACK)
            at += 8 + (size + 7 & ~7)
    return False
