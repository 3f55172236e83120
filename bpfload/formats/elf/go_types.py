"""The descriptors of types that Go's runtime has, to which an interface's value points."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, cached_property
from itertools import islice

from bpfload import text
from bpfload.formats.elf.gopclntab import GoTable
from bpfload.formats.elf.symtab import SymbolTable
from bpfload.tuples import NamedTuple

# Offsets in a descriptor. Those from 48 on are there only for some kinds.
SIZE_AT, HASH_AT, FLAGS_AT, KIND_AT, NAME_AT = 0, 16, 20, 23, 40
ELEMENT_AT, FIELDS_AT, COUNT_AT = 48, 56, 64  # the count is of fields, methods or an array's items
DESCRIPTOR_SIZE = 72
FIELD_TYPE_AT, FIELD_OFFSET_AT, FIELD_SIZE = 8, 16, 24
ITAB_TYPE_AT = 8
KIND_MASK = 31
IS_DIRECT = 32  # an interface holds the value, not its address. From Go 1.26 it is among the flags
_HAS_STAR = 2  # the stored name is that of the pointer to the type
_HEADER = struct.Struct("<Q8xIBBxB16xI4x")
_MOST_FIELDS, _MOST_NAMESAKES, _LONGEST_NAME = 1024, 64, 1 << 14


class GoKind(IntEnum):
    """As package reflect numbers them. The integers lie between INT and UINTPTR."""

    BOOL, INT, INT64, UINT8, UINTPTR = 1, 2, 6, 8, 12
    FLOAT32, FLOAT64, COMPLEX64, COMPLEX128 = 13, 14, 15, 16
    ARRAY, CHAN, FUNC, INTERFACE, MAP, POINTER, SLICE, STRING, STRUCT = range(17, 26)
    UNSAFE_POINTER = 26


class GoType(NamedTuple):
    offset: int  # from the first descriptor
    name: str  # as %T prints it
    kind: int
    size: int
    is_direct: bool
    tag: int  # its hash and the offset of its name, which are the same wherever it is loaded


class GoField(NamedTuple):
    name: str
    offset: int
    type: GoType | None


def find_types(table: GoTable | None, symbols: SymbolTable) -> GoTypes | None:
    """The layout is that of Go 1.18 and later."""
    bounds = [s.address for name in ("types", "etypes") for s in symbols.named(f"runtime.{name}")]
    is_known = table and table.passes_in_registers and len(bounds) == 2
    return GoTypes(table, symbols, *bounds) if table and is_known else None


class GoTypes:
    """A descriptor that is damaged, or that the program made as it ran, is None."""

    def __init__(self, table: GoTable, symbols: SymbolTable, start: int, end: int) -> None:
        self._table, self._symbols, self._start, self._end = table, symbols, start, end
        self.at, self.tagged = cache(self._at), cache(self._tagged)
        self.named, self.fields = cache(self._named), cache(self._fields)

    @property
    def field_shift(self) -> int:
        """Before Go 1.19, the lowest bit of a field's offset says whether it is embedded."""
        return int(self._table.doubles_offsets)

    def element(self, type_: GoType) -> GoType | None:
        return self._pointed_to(self._start + type_.offset + ELEMENT_AT)

    def implementers(self, interface: str) -> Iterator[tuple[str, GoType]]:
        """Yields the types that the code converts to an interface, with their whole names."""
        for symbol in self._symbols.named("go?itab.*"):
            name = symbol.name[len("go:itab.") :]
            if name.endswith(f",{interface}"):
                type_ = self._pointed_to(symbol.address + ITAB_TYPE_AT)
                yield from [(name.removesuffix(f",{interface}"), type_)] if type_ else ()

    def _at(self, offset: int) -> GoType | None:
        if not 0 <= offset <= len(self._data) - _HEADER.size:
            return None
        size, hash_, flags, alignment, kind, name_at = _HEADER.unpack_from(self._data, offset)
        name = self._name(name_at)[bool(flags & _HAS_STAR) :]
        if not (name and alignment in (1, 2, 4, 8) and 0 < kind & KIND_MASK <= max(GoKind)):
            return None
        is_direct = bool((kind | flags) & IS_DIRECT)
        return GoType(offset, name, kind & KIND_MASK, size, is_direct, name_at << 32 | hash_)

    def _tagged(self, tag: int) -> GoType | None:
        return next((found for found in self._with_name(tag >> 32) if found.tag == tag), None)

    def _named(self, name: str) -> list[GoType]:
        """Two packages may have one name, and so may their types."""
        found: list[GoType] = []
        for stored in map(text.encode, (name, f"*{name}")):
            length = len(stored)
            prefix = [length] if length < 128 else [length & 127 | 128, length >> 7 & 127]
            for at in islice(self._places(bytes(prefix) + stored), _MOST_NAMESAKES):
                found += (type_ for type_ in self._with_name(at - 1) if type_.name == name)
        return found

    def _fields(self, type_: GoType) -> list[GoField]:
        pointer, own = self._table.pointer, self._start + type_.offset
        first, count = pointer(own + FIELDS_AT), min(pointer(own + COUNT_AT), _MOST_FIELDS)
        return [
            GoField(
                self._name(pointer(at) - self._start),
                pointer(at + FIELD_OFFSET_AT) >> self.field_shift,
                self._pointed_to(at + FIELD_TYPE_AT),
            )
            for at in range(first, first + count * FIELD_SIZE, FIELD_SIZE)
        ]

    def _with_name(self, name_at: int) -> Iterator[GoType]:
        places = self._places(name_at.to_bytes(4, "little")) if name_at > 0 else ()
        return filter(None, (self.at(at - NAME_AT) for at in places if at % 8 == 0))

    def _places(self, wanted: bytes) -> Iterator[int]:
        return (match.start() for match in re.finditer(re.escape(wanted), self._data))

    def _pointed_to(self, address: int) -> GoType | None:
        return self.at(self._table.pointer(address) - self._start)

    def _name(self, offset: int) -> str:
        """A byte of flags and the length, seven bits at a time, come first."""
        if not 0 <= offset < len(self._data) - 2:
            return ""
        low, high = self._data[offset + 1 : offset + 3]
        start, length = (offset + 2, low) if low < 128 else (offset + 3, low - 128 + (high << 7))
        return text.decode(self._data[start : start + min(length, _LONGEST_NAME)])

    @cached_property
    def _data(self) -> bytes:
        return self._table.elf.read(self._start, self._end - self._start)
