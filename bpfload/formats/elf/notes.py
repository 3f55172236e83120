"""ELF notes, which are also how the kernel and its modules tell their build ids."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from bpfload import text

_HEADER_SIZE = 12
_BUILD_ID = "GNU", 3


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
