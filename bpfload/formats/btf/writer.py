"""Builds BTF, from nothing or from a copy of an object's."""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

from bpfload import text
from bpfload.formats.btf.table import HEADER_SIZE, HEADER_SIZE_WITH_LAYOUT, MAGIC, Btf
from bpfload.formats.btf.types import ENUMS, REFERRING, TAIL_WORDS, Kind, Type
from bpfload.tuples import NamedTuple

_U32 = 0xFFFF_FFFF


class BtfRecord(NamedTuple):
    """A type apart from its table. `words` follow the header's first two, with names as text."""

    kind: Kind
    name: str = ""
    vlen: int = 0
    flag: bool = False
    words: tuple[int | str, ...] = ()

    @classmethod
    def of(cls, found: Type) -> BtfRecord:
        words: list[int | str] = list(found.words[2:])
        if found.kind != Kind.DATASEC and (each := TAIL_WORDS[found.kind][1]):
            words[1::each] = map(found.btf.string, found.words[3::each])
        return cls(found.kind, found.name, found.vlen, found.flag, tuple(words))

    @property
    def referred(self) -> list[int]:
        """The ids that it holds."""
        return [int(self.words[at]) for at in self._id_places()]

    def renumbered(self, ids: Sequence[int]) -> BtfRecord:
        words = list(self.words)
        for at in self._id_places():
            words[at] = ids[int(words[at])]
        return self._replace(words=tuple(words))

    def _id_places(self) -> list[int]:
        if self.kind == Kind.ARRAY:
            return [1, 2]
        each = 0 if self.kind in ENUMS else TAIL_WORDS.get(self.kind, (0, 0))[1]
        items = range(1 if self.kind == Kind.DATASEC else 2, len(self.words), each) if each else ()
        return [0, *items] if self.kind in REFERRING else [*items]


class BtfWriter:
    """Each method that adds a type returns its id. A copy keeps the ids of the original."""

    def __init__(self, original: Btf | None = None) -> None:
        self._records = original.records() if original else []
        self._strings = bytearray(original.strings if original and original.strings else b"\0")
        self._offsets = {"": 0}
        self.layout = original.layout if original else b""  # needed only for unknown kinds

    def string(self, value: str) -> int:
        if value not in self._offsets:
            self._offsets[value] = len(self._strings)
            self._strings += text.encode(value) + b"\0"
        return self._offsets[value]

    def add(
        self,
        kind: Kind,
        name: str = "",
        size_or_type: int = 0,
        tail: Iterable[int] = (),
        *,
        vlen: int = 0,
        flag: bool = False,
        replacing: int = 0,
    ) -> int:
        info = flag << 31 | kind << 24 | vlen
        words = (self.string(name), info, size_or_type, *tail)
        record = array("I", [word & _U32 for word in words]).tobytes()
        if replacing:
            self._records[replacing - 1] = record
            return replacing
        self._records.append(record)
        return len(self._records)

    def add_record(self, record: BtfRecord, *, replacing: int = 0) -> int:
        kind, name, vlen, flag, words = record
        first, *tail = (self.string(word) if isinstance(word, str) else word for word in words)
        return self.add(kind, name, first, tail, vlen=vlen, flag=flag, replacing=replacing)

    def integer(self, name: str, size: int, *, signed: bool = False, boolean: bool = False) -> int:
        return self.add(Kind.INT, name, size, [signed << 24 | boolean << 26 | 8 * size])

    def pointer(self, target: int) -> int:
        return self.add(Kind.PTR, "", target)

    def array(self, element: int, length: int) -> int:
        return self.add(Kind.ARRAY, tail=[element, self.integer("unsigned int", 4), length])

    def composite(
        self,
        name: str,
        size: int,
        members: Iterable[tuple[str, int, int, int]],
        kind: Kind = Kind.STRUCT,
    ) -> int:
        """Each member is a name, a type id, a bit offset and a bitfield's width or 0."""
        items = [(self.string(n), id_, bits << 24 | offset) for n, id_, offset, bits in members]
        return self.add(kind, name, size, chain(*items), vlen=len(items), flag=True)

    def prototype(self, result: int, parameters: Iterable[tuple[str, int]]) -> int:
        items = [(self.string(name), type_id) for name, type_id in parameters]
        return self.add(Kind.FUNC_PROTO, "", result, chain(*items), vlen=len(items))

    def to_bytes(self, byte_order: str = sys.byteorder) -> bytes:
        words = array("I", b"".join(self._records))
        if byte_order != sys.byteorder:
            words.byteswap()
        size, layout = 4 * len(words), self.layout
        length = HEADER_SIZE_WITH_LAYOUT if layout else HEADER_SIZE
        places = (0, size, size + len(layout), len(self._strings), size, len(layout))
        order = "<" if byte_order == "little" else ">"
        header = struct.pack(order + "HBB7I", MAGIC, 1, 0, length, *places)[:length]
        return header + words.tobytes() + layout + self._strings
