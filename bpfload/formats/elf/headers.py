"""The ELF header, and the tables of sections and segments.

pyelftools could decode these, but importing it takes a sixth of the time of a whole `bpfload run`.
"""

from __future__ import annotations

import mmap
import struct

from bpfload import text
from bpfload.errors import FormatError
from bpfload.tuples import NamedTuple

MAGIC = b"\x7fELF"
REBUILD = "rebuild the file, or fetch it again"
# Names may share their bytes, but not so much that a small file fills the memory.
MAX_NAME_SHARING = 32

SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_COMPRESSED = 1, 2, 4, 0x800
PF_X, PF_W = 1, 2
EM_X86_64, EM_AARCH64, EM_BPF = 62, 183, 247

_IDENTITY_SIZE = 16
_ESCAPE = 0xFFFF  # the true number is too large for the header, and lies in section 0
_FILE_TYPES = {0: "ET_NONE", 1: "ET_REL", 2: "ET_EXEC", 3: "ET_DYN", 4: "ET_CORE"}
_SEGMENT_TYPES = {
    1: "PT_LOAD",
    2: "PT_DYNAMIC",
    3: "PT_INTERP",
    4: "PT_NOTE",
    7: "PT_TLS",
    0x6474E550: "PT_GNU_EH_FRAME",
}
_SECTION_TYPES = {
    0: "SHT_NULL",
    1: "SHT_PROGBITS",
    2: "SHT_SYMTAB",
    3: "SHT_STRTAB",
    4: "SHT_RELA",
    6: "SHT_DYNAMIC",
    7: "SHT_NOTE",
    8: "SHT_NOBITS",
    9: "SHT_REL",
    11: "SHT_DYNSYM",
    0x6FFFFFFD: "SHT_GNU_verdef",
    0x6FFFFFFE: "SHT_GNU_verneed",
    0x6FFFFFFF: "SHT_GNU_versym",
}


class Section(NamedTuple):
    number: int
    name: str
    type: str  # "SHT_PROGBITS"; a type that we have no use for is a number
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int = 1


class Segment(NamedTuple):
    type: str  # "PT_LOAD"
    flags: int
    address: int
    offset: int
    file_size: int
    memory_size: int
    alignment: int


class Headers:
    """`order` is the struct module's letter for the file's byte order."""

    def __init__(self, data: bytes | mmap.mmap, order: str, is_64_bit: bool) -> None:
        self._data, self._order, self._is_64_bit = data, order, is_64_bit
        [header] = self._rows("header", "H6xWWW6x5H", _IDENTITY_SIZE, 1, 64 - _IDENTITY_SIZE)
        kind, self.entry, self._segments_at, self.sections_at, *sizes = header
        self._segment_size, self._segment_count, *sizes = sizes
        self._section_size, self._section_count, self._names_section = sizes
        self.type = _FILE_TYPES.get(kind, str(kind))

    def sections(self) -> list[Section]:
        if not self.sections_at:
            return []
        first = self._first_section()
        rows = self._section_rows(self._section_count or first.size)
        number = first.link if self._names_section == _ESCAPE else self._names_section
        if number >= len(rows):
            raise _damaged(f"the names of its sections are in section {number}, which it lacks")
        _, _, _, _, start, size, *_ = rows[number]
        names = names_at(self._data[start : start + size], [row[0] for row in rows])
        return [
            Section(number, names[number], _SECTION_TYPES.get(kind, str(kind)), *rest)
            for number, (_, kind, *rest) in enumerate(rows)
        ]

    def segments(self) -> list[Segment]:
        count = self._segment_count
        count = self._first_section().info if count == _ESCAPE else count
        layout = "IIQQ8xQQQ" if self._is_64_bit else "III4xIIII"
        rows = self._rows("segment table", layout, self._segments_at, count, self._segment_size)
        if not self._is_64_bit:  # the flags come just before the alignment
            rows = [(kind, flags, *rest, alignment) for kind, *rest, flags, alignment in rows]
        return [
            Segment(_SEGMENT_TYPES.get(kind, str(kind)), flags, address, offset, *sizes)
            for kind, flags, offset, address, *sizes in rows
        ]

    def _first_section(self) -> Section:
        return Section(0, "", "", *self._section_rows(1)[0][2:])

    def _section_rows(self, count: int) -> list[tuple[int, ...]]:
        return self._rows("section table", "IIWWWWIIW", self.sections_at, count, self._section_size)

    def _rows(
        self, what: str, layout: str, start: int, count: int, stride: int
    ) -> list[tuple[int, ...]]:
        """In `layout`, W is a word of the file's own size."""
        row = struct.Struct(self._order + layout.replace("W", "Q" if self._is_64_bit else "I"))
        end = start + (count - 1) * stride + row.size
        if count and (stride < row.size or end > len(self._data)):
            raise _damaged(f"its {what} does not fit in its {len(self._data)} bytes")
        return [row.unpack_from(self._data, start + number * stride) for number in range(count)]


def is_elf(data: bytes | mmap.mmap) -> bool:
    return data[: len(MAGIC)] == MAGIC


def names_at(table: bytes, offsets: list[int]) -> list[str]:
    names, room = [], MAX_NAME_SHARING * (len(table) + 8 * len(offsets))
    table += b"\0"
    for offset in offsets:
        name = table[offset : table.find(b"\0", offset)]
        room -= len(name)
        if room < 0:
            cause = f"they come to over {MAX_NAME_SHARING} times the size of their table"
            raise FormatError("the file's names are damaged", cause, REBUILD)
        names.append(text.decode(name))
    return names


def _damaged(cause: str) -> FormatError:
    return FormatError("the file is truncated or damaged", cause, REBUILD)
