"""Go's own table of functions, which the runtime needs and so a stripped program keeps."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

from bpfload.formats.elf.file import SHF_ALLOC, SHF_WRITE, ElfFile
from bpfload.formats.elf.headers import names_at
from bpfload.tuples import NamedTuple

_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_MARKS = (*_SECTIONS, ".go.buildinfo", ".note.go.buildid")
# The magic number, the size of the smallest instruction, and that of a pointer.
_HEADER = re.compile(rb"[\xfb\xfa\xf0\xf1]\xff\xff\xff\0\0[\1\2\4]\x08")
_GO_1_2, _GO_1_16, _GO_1_18, _GO_1_20 = 0xFB, 0xFA, 0xF0, 0xF1
# Of the runtime's _func: the name, the table of stack depths, and funcID.
_RECORDS = {
    _GO_1_2: struct.Struct("<8xI8xI12xB"),
    _GO_1_16: struct.Struct("<8xI8xI16xB"),
    _GO_1_18: struct.Struct("<4xI8xI16xB"),
    _GO_1_20: struct.Struct("<4xI8xI20xB"),
}
_MODULE_TEXT = 22 * 8  # where the runtime's moduledata has the start of Go's code
_MOST_CANDIDATES = 16
_MOST_DEPTH_BYTES = 1 << 16


class GoFunction(NamedTuple):
    address: int
    limit: int  # where the next one starts
    name_at: int
    depths_at: int
    kind: int


def is_go(elf: ElfFile) -> bool:
    return any(elf.section(name) for name in _MARKS)


def find_table(elf: ElfFile) -> GoTable | None:
    if not (is_go(elf) and elf.is_64_bit and elf.byte_order == "little") or elf.type == "ET_REL":
        return None
    # An external linker merges the table into other data.
    places = [s for s in elf.sections if s.name in _SECTIONS] or [
        s for s in elf.sections if s.flags & SHF_ALLOC and s.name.startswith((".data", ".ro", ".t"))
    ]
    starts = (
        match.start()
        for s in places
        if s.type != "SHT_NOBITS"
        for match in _HEADER.finditer(elf.data, s.offset, s.offset + s.size)
    )
    for _, start in zip(range(_MOST_CANDIDATES), starts, strict=False):
        try:
            table = GoTable(elf, start)
        except (struct.error, LookupError, OverflowError):
            continue
        return table
    return None


class GoTable:
    """The table at a file offset. Bytes that only look like one raise LookupError."""

    def __init__(self, elf: ElfFile, start: int) -> None:
        self._elf, self._start, data = elf, start, elf.data
        self._version, self._quantum = data[start], data[start + 6]
        self._count, *words = struct.unpack_from("<8Q", data, start + 8)
        self._entry, self._text = struct.Struct("<QQ"), 0
        if self._version == _GO_1_2:
            self._names = self._depths = self._records = start
            self._entries = start + 16
        else:
            offsets = words[1:6] if self._version == _GO_1_16 else words[2:]
            self._names, _, _, self._depths, self._records = (start + at for at in offsets)
            self._entries = self._records
        if self._entries + (self._count + 1) * 8 > len(data):
            raise LookupError("the table ends beyond the file")
        if self._version in (_GO_1_18, _GO_1_20):
            self._entry, self._text = struct.Struct("<II"), self._find_text()
        if not self._count or elf.file_offset(self._address(0)) is None:
            raise LookupError("the table is of other code")

    @property
    def passes_in_registers(self) -> bool:
        """Whether it is of Go 1.18 or later, which does so on both x86-64 and arm64."""
        return self._version in (_GO_1_18, _GO_1_20)

    def symbols(self) -> list[tuple[str, int, int]]:
        """Returns the name, address and size of each function."""
        functions = [self._function(number) for number in range(self._count)]
        end = self._names + max(function.name_at for function in functions) + (1 << 16)
        names = names_at(self._elf.data[self._names : end], [f.name_at for f in functions])
        # A wrapper between Go's two calling conventions has the name of the function that it
        # calls. Of all kinds, a wrapper's is the highest.
        lowest: dict[str, int] = {}
        for name, function in zip(names, functions, strict=True):
            lowest[name] = min(function.kind, lowest.get(name, function.kind))
        return [
            (name if f.kind == lowest[name] else f"{name}.wrapper", f.address, self._size(f))
            for name, f in zip(names, functions, strict=True)
        ]

    def function_at(self, address: int) -> GoFunction | None:
        number = bisect_right(range(self._count + 1), address, key=self._address) - 1
        return self._function(number) if 0 <= number < self._count else None

    def name(self, function: GoFunction) -> bytes:
        start = self._names + function.name_at
        return self._elf.data[start : self._elf.data.find(b"\0", start)]

    def depths(self, function: GoFunction) -> Iterator[tuple[int, int, int]]:
        """Yields each span of code, and how far the stack pointer lies below that at the entry."""
        numbers = self._numbers(self._depths + function.depths_at)
        start, depth = function.address, -1
        for change, length in zip(numbers, numbers, strict=False) if function.depths_at else ():
            if not change or not length or start >= function.limit:
                return
            depth += ~(change >> 1) if change & 1 else change >> 1
            end = min(start + length * self._quantum, function.limit)
            yield start, end, depth
            start = end

    def _size(self, function: GoFunction) -> int:
        """Returns the size without the padding that follows."""
        end = max((end for _, end, _ in self.depths(function)), default=function.limit)
        return max(end - function.address, 0)

    def _numbers(self, start: int) -> Iterator[int]:
        data, value, shift = self._elf.data, 0, 0
        for at in range(start, min(start + _MOST_DEPTH_BYTES, len(data))):
            value, shift = value | (data[at] & 127) << shift, shift + 7
            if data[at] < 128 or shift > 32:
                yield value
                value = shift = 0

    def _address(self, number: int) -> int:
        at = self._entries + number * self._entry.size
        return self._text + int(self._entry.unpack_from(self._elf.data, at)[0])

    def _function(self, number: int) -> GoFunction:
        data = self._elf.data
        start, record = self._entry.unpack_from(data, self._entries + number * self._entry.size)
        fields = _RECORDS[self._version].unpack_from(data, self._records + record)
        return GoFunction(self._text + start, self._address(number + 1), *fields)

    def _find_text(self) -> int:
        """Returns the address that entries count from. C code may lie before it in .text."""
        header = self._elf.address_of(self._start) or 0
        if text := self._pointer(header + 24):
            return text
        # From Go 1.26, only the runtime's moduledata has it. That starts with this table's address.
        holders = [at for at, value in self._relocated.items() if value == header]
        for section in self._elf.sections:
            if section.flags & SHF_WRITE:
                data = self._elf.contents(section)
                found = re.finditer(re.escape(header.to_bytes(8, "little")), data)
                holders += [section.address + match.start() for match in found]
        for module in holders:
            if self._pointer(module + 8) == header + self._names - self._start:
                return self._pointer(module + _MODULE_TEXT)
        raise LookupError("no module has this table")

    def _pointer(self, address: int) -> int:
        stored = int.from_bytes(self._elf.read(address, 8), "little")
        return stored or self._relocated.get(address, 0)

    @cached_property
    def _relocated(self) -> dict[int, int]:
        """The pointers that the dynamic loader fills in, which some linkers leave at 0."""
        relocations = self._elf.relocations(self._elf.section_at(0))
        return {r.offset: r.addend for r in relocations if not r.symbol}
