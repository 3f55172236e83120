"""The tracepoint formats that perf stores, which give names to a sample's raw bytes."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from bpfload import text

_NAME_AND_ID = re.compile(rb"name: (\w{1,200})\nID: (\d{1,9})\nformat:\n((?:\t.*\n|\n){0,999})")
_FIELD = re.compile(r"\tfield:([^;\t\n]{1,400});\toffset:(\d{1,5});\tsize:(\d{1,5});\tsigned:(\d)")
MOST_FIELDS = 256


class TracepointField(NamedTuple):
    name: str
    type: str
    offset: int
    size: int
    signed: bool

    def read(self, raw: bytes, byte_order: Literal["little", "big"]) -> int | str | None:
        data = raw[self.offset : self.offset + self.size]
        if len(data) < self.size:
            return None
        if self.type.startswith(("__data_loc", "__rel_loc")):
            length, start = divmod(int.from_bytes(data, byte_order), 1 << 16)
            start += self.offset + self.size if self.type.startswith("__rel_loc") else 0
            data = raw[start : start + length]
        elif "[" not in self.type and self.size in (1, 2, 4, 8):
            return int.from_bytes(data, byte_order, signed=self.signed)
        return text.c_string(data) if "char" in self.type else data.hex()


def read_formats(data: bytes) -> dict[int, list[TracepointField]]:
    """Each tracepoint's own fields, by its id."""
    return {
        int(found[2]): fields_of(text.decode(found[3])) for found in _NAME_AND_ID.finditer(data)
    }


def fields_of(description: str) -> list[TracepointField]:
    fields = []
    for declaration, offset, size, signed in _FIELD.findall(description)[:MOST_FIELDS]:
        kind, _, declarator = declaration.rpartition(" ")
        name, bracket, _ = declarator.partition("[")
        if not name.startswith("common_"):
            fields.append(
                TracepointField(name, kind + bracket, int(offset), int(size), signed == "1")
            )
    return fields
