"""Reads DWARF's little-endian numbers and strings in sequence."""

from __future__ import annotations

import re

from bpfload import text
from bpfload.errors import FormatError
from bpfload.formats.elf.headers import REBUILD

Data = bytes | memoryview

_NUL = re.compile(b"\0")
_LONG_FORMAT = 0xFFFF_FFFF


def damaged(cause: str) -> FormatError:
    return FormatError("the debug info is truncated or damaged", cause, REBUILD)


class Cursor:
    __slots__ = ("at", "data")

    def __init__(self, data: Data, at: int = 0) -> None:
        self.data, self.at = data, at

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if not 0 <= start <= self.at <= len(self.data):
            raise damaged("a record ends beyond its section")
        return bytes(self.data[start : self.at])

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def uleb(self) -> int:
        if 0 <= self.at < len(self.data) and (value := self.data[self.at]) < 128:
            self.at += 1
            return value
        value = 0
        for count, byte in enumerate(self.data[self.at : self.at + 19]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                self.at += count + 1
                return value
        raise damaged("a number never ends")

    def sleb(self) -> int:
        start, value = self.at, self.uleb()
        bits = 7 * (self.at - start)
        return value - (value >> (bits - 1) << bits)

    def string(self) -> str:
        return text.decode(self.raw_string())

    def raw_string(self) -> bytes:
        end = _NUL.search(self.data, self.at) if 0 <= self.at < len(self.data) else None
        if end is None:
            raise damaged("a string lies beyond its section")
        return self.take(end.end() - self.at)[:-1]

    def extent(self) -> tuple[int, int]:
        """Read the length that starts a unit. Gives the unit's end, and the size of its offsets."""
        length, offset_size = self.number(4), 4
        if length == _LONG_FORMAT:
            length, offset_size = self.number(8), 8
        if self.at + length > len(self.data):
            raise damaged("a unit ends beyond its section")
        return self.at + length, offset_size
