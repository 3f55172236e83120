"""Go's own table of functions, which the runtime needs and so a stripped program keeps."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from bpfload.formats.elf.file import SHF_ALLOC, ElfFile, decoding
from bpfload.formats.elf.headers import names_at
from bpfload.tuples import NamedTuple

_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_MARKS = (*_SECTIONS, ".go.buildinfo", ".note.go.buildid")
# The magic number, the size of the smallest instruction, and that of a pointer.
_HEADER = re.compile(rb"[\xfb\xfa\xf0\xf1]\xff\xff\xff\0\0[\1\2\4]\x08")
_GO_1_2, _GO_1_16, _GO_1_18, _GO_1_20 = 0xFB, 0xFA, 0xF0, 0xF1
# Of the runtime's _func: the name, the arguments' size, the table of depths, funcID and flags.
_RECORDS = {
    _GO_1_2: struct.Struct("<8xIi4xI12xBB"),
    _GO_1_16: struct.Struct("<8xIi4xI16xBB"),
    _GO_1_18: struct.Struct("<4xIi4xI16xBB"),
    _GO_1_20: struct.Struct("<4xIi4xI20xBB"),
}
# Of a _func from Go 1.18: how many tables it has, and how many data. The offsets of both follow.
_COUNTS = {_GO_1_18: struct.Struct("<28xI7xB"), _GO_1_20: struct.Struct("<28xI11xB")}
_INLINED_TABLE, _INLINED_DATA, _NO_DATA = 2, 3, 0xFFFF_FFFF
# Of an inlinedCall: its name, and the offset of an instruction that stands for the call.
_CALLS = {_GO_1_18: struct.Struct("<12xII"), _GO_1_20: struct.Struct("<4xII4x")}
_MODULE_DATA = {_GO_1_18: 38 * 8, _GO_1_20: 40 * 8}  # where it has the start of functions' data
_MODULE_TEXT = 22 * 8  # where the runtime's moduledata has the start of Go's code
_TOP_FRAME, _WRITES_SP = 1, 2  # among the flags
_OUTERMOST = (b"runtime.goexit", b"runtime.mstart", b"runtime.rt0_go")
_MOST_CANDIDATES = 16
_MOST_DEPTH_BYTES = 1 << 16
_MOST_INLINED = 256
# A type's descriptor has three words for each field: its name, its type and its offset.
_FIELD_SIZE = 24
_ID_FIELD, _FIELD_AFTER_ID = b"\0\4goid", b"\0\x09schedlink"


class GoFunction(NamedTuple):
    address: int
    limit: int  # where the next one starts
    name_at: int
    argument_bytes: int  # what a caller sets aside: for the stack's values, and to spill the others
    depths_at: int
    kind: int
    flags: int
    record_at: int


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
    for start in islice(starts, _MOST_CANDIDATES):
        try:
            table = GoTable(elf, start)
        except (struct.error, LookupError, OverflowError):
            continue
        return table
    return None


class GoTable:
    """The table at a file offset. Bytes that only look like one raise LookupError."""

    def __init__(self, elf: ElfFile, start: int) -> None:
        self.elf, self._start, data = elf, start, elf.data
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
        names = names_at(self.elf.data[self._names : end], [f.name_at for f in functions])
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
        with decoding("Go's table of functions"):
            number = bisect_right(range(self._count + 1), address, key=self._address) - 1
            return self._function(number) if 0 <= number < self._count else None

    def defers(self, function: GoFunction) -> bool:
        """Whether it has a `defer`. The offset of its `deferreturn` follows the arguments' size."""
        at = function.record_at + (12 if self._version in _COUNTS else 16)
        return any(self.elf.data[at : at + 4])

    def ends_stack(self, address: int) -> bool:
        """Whether the function there starts a stack or switches to one, and so has no caller."""
        function = self.function_at(address)
        if function is None or self._version in _COUNTS:
            return bool(function and function.flags & (_TOP_FRAME | _WRITES_SP))
        return self._name_at(function.name_at) in _OUTERMOST

    def depths(self, function: GoFunction) -> Iterator[tuple[int, int, int]]:
        """Yields each span of code, and how far the stack pointer lies below that at the entry."""
        return self._spans(function, function.depths_at)

    def inlined(self, address: int) -> list[bytes]:
        """Returns the functions that are inlined at an address, innermost first."""
        function = self.function_at(address) if self._version in _COUNTS else None
        if function is None or not self._module:
            return []
        counts, call, data = _COUNTS[self._version], _CALLS[self._version], self.elf.data
        tables, datas = counts.unpack_from(data, function.record_at)
        if tables <= _INLINED_TABLE or datas <= _INLINED_DATA:
            return []
        table_at, calls_at = (
            struct.unpack_from("<I", data, function.record_at + counts.size + 4 * number)[0]
            for number in (_INLINED_TABLE, tables + _INLINED_DATA)
        )
        calls = self.pointer(self._module + _MODULE_DATA[self._version]) + calls_at
        spans = list(self._spans(function, table_at)) if calls_at != _NO_DATA else []
        names: list[bytes] = []
        for _ in range(_MOST_INLINED):
            number = next((n for start, end, n in spans if start <= address < end), -1)
            if number < 0:
                return names
            stored = self.elf.read(calls + number * call.size, call.size)
            name_at, offset = call.unpack(stored.ljust(call.size, b"\xff"))
            address, start = function.address + offset, self._names + name_at
            if address >= function.limit or data[start - 1 : start] != b"\0":
                break  # a later Go may have moved the start of the data
            names.append(self._name_at(name_at))
        return []

    @property
    def goroutine_id_offset(self) -> int | None:
        """Where a `g` has its id, as the descriptor of that type says."""
        own, distance = self._id_field
        return own * 8 // distance if distance in (8, 16) else None

    @property
    def doubles_offsets(self) -> bool:
        """Whether descriptors state twice the offset of a field, as before Go 1.19."""
        return self._version != _GO_1_20 and self._id_field[1] == 16

    @cached_property
    def _id_field(self) -> tuple[int, int]:
        """The stated offset of a goroutine's id, and the distance to the next field."""
        data, address_of = self.elf.data, self.elf.address_of
        names = (address_of(match.start()) for match in re.finditer(_ID_FIELD, data))
        for name in islice(filter(None, names), _MOST_CANDIDATES):
            for field in self._holders(name):
                after = field + _FIELD_SIZE
                if self.elf.read(self.pointer(after), len(_FIELD_AFTER_ID)) == _FIELD_AFTER_ID:
                    own, following = self.pointer(field + 16), self.pointer(after + 16)
                    return own, following - own
        return 0, 0

    def pointer(self, address: int) -> int:
        stored = int.from_bytes(self.elf.read(address, 8), "little")
        return stored or self._relocated.get(address, 0)

    def _name_at(self, offset: int) -> bytes:
        start = self._names + offset
        return self.elf.data[start : self.elf.data.find(b"\0", start)]

    def _spans(self, function: GoFunction, table_at: int) -> Iterator[tuple[int, int, int]]:
        """Yields each span of code, and the value that one of the function's tables has there."""
        numbers = self._numbers(self._depths + table_at)
        start, value = function.address, -1
        for change, length in zip(numbers, numbers, strict=False) if table_at else ():
            if (not change and start > function.address) or not length or start >= function.limit:
                return
            value += ~(change >> 1) if change & 1 else change >> 1
            end = min(start + length * self._quantum, function.limit)
            yield start, end, value
            start = end

    def _size(self, function: GoFunction) -> int:
        """Returns the size without the padding that follows."""
        end = max((end for _, end, _ in self.depths(function)), default=function.limit)
        return max(end - function.address, 0)

    def _numbers(self, start: int) -> Iterator[int]:
        data, value, shift = self.elf.data, 0, 0
        for at in range(start, min(start + _MOST_DEPTH_BYTES, len(data))):
            value, shift = value | (data[at] & 127) << shift, shift + 7
            if data[at] < 128 or shift > 32:
                yield value
                value = shift = 0

    def _address(self, number: int) -> int:
        at = self._entries + number * self._entry.size
        return self._text + int(self._entry.unpack_from(self.elf.data, at)[0])

    def _function(self, number: int) -> GoFunction:
        data = self.elf.data
        start, record = self._entry.unpack_from(data, self._entries + number * self._entry.size)
        fields = _RECORDS[self._version].unpack_from(data, self._records + record)
        limit = self._address(number + 1)
        return GoFunction._make((self._text + start, limit, *fields, self._records + record))

    def _find_text(self) -> int:
        """Returns the address that entries count from. C code may lie before it in .text."""
        header = self.elf.address_of(self._start) or 0
        if text := self.pointer(header + 24):
            return text
        if not self._module:  # from Go 1.26, only that has it
            raise LookupError("no module has this table")
        return self.pointer(self._module + _MODULE_TEXT)

    @cached_property
    def _module(self) -> int:
        """The address of the runtime's moduledata, which starts with this table's, or else 0."""
        header = self.elf.address_of(self._start) or 0
        names = header + self._names - self._start
        return next((at for at in self._holders(header) if self.pointer(at + 8) == names), 0)

    def _holders(self, address: int) -> Iterator[int]:
        """Yields the addresses of the pointers to an address."""
        yield from (at for at, value in self._relocated.items() if value == address)
        pointer = re.compile(re.escape(address.to_bytes(8, "little")))
        for s in self.elf.sections:
            if s.flags & SHF_ALLOC and s.type != "SHT_NOBITS":
                found = pointer.finditer(self.elf.data, s.offset, s.offset + s.size)
                yield from (s.address + match.start() - s.offset for match in found)

    @cached_property
    def _relocated(self) -> dict[int, int]:
        """The pointers that the dynamic loader fills in, which some linkers leave at 0."""
        relocations = self.elf.relocations(self.elf.section_at(0))
        return {r.offset: r.addend for r in relocations if not r.symbol}
