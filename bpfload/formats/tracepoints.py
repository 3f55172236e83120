"""Parses the `format` of a tracepoint, as tracefs gives it and as perf stores it."""

from __future__ import annotations

import re

from bpfload import text
from bpfload.tuples import NamedTuple

_NAME_AND_ID = rb"name: (\w{1,200})\nID: (\d{1,9})\nformat:\n((?:\t.*\n|\n){0,999})"
_FIELD = r"\tfield:([^;\t\n]{1,400});\toffset:(\d{1,5});\tsize:(\d{1,5});\tsigned:(\d)"
MOST_FIELDS = 256
SYSTEM_CALL_GROUPS = ("syscalls", "raw_syscalls")


class TracepointField(NamedTuple):
    name: str
    type: str  # as C spells it: `pid_t`, `const char *`, `char[16]` or `__data_loc char[]`
    offset: int
    size: int
    signed: bool

    @property
    def is_dynamic(self) -> bool:
        """Whether it only says where in the record an array lies, and how long that is."""
        return self.type.startswith(("__data_loc", "__rel_loc"))

    def span(self, locator: int) -> slice:
        """The bytes of a dynamic field's array, given the number in the field itself."""
        length, start = divmod(locator, 1 << 16)
        if self.type.startswith("__rel_loc"):
            start += self.offset + self.size
        return slice(start, start + length)


def read_formats(data: bytes) -> dict[int, list[TracepointField]]:
    """Each tracepoint's own fields, by its id."""
    formats = re.finditer(_NAME_AND_ID, data)
    return {int(found[2]): fields_of(text.decode(found[3])) for found in formats}


def fields_of(description: str) -> list[TracepointField]:
    fields = []
    for declaration, offset, size, signed in re.findall(_FIELD, description)[:MOST_FIELDS]:
        found = re.fullmatch(r"(.*?) ?\b(\w+)(\[.*\])?", declaration)
        if found and not found[2].startswith("common_"):
            type_ = found[1] + (found[3] or "")
            fields.append(TracepointField(found[2], type_, int(offset), int(size), signed == "1"))
    return fields
