"""DWARF's units and their entries (DIEs), decoded one at a time.

pyelftools is not used. It takes 30 ms to import, reads a unit's whole abbreviation table first,
reaches an entry's parent only by walking, and cannot follow split units. Tags and attributes go by
their names without `DW_TAG_` and `DW_AT_`.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

from bpfload import text
from bpfload.errors import UnsupportedError
from bpfload.formats.dwarf import forms, scan
from bpfload.formats.dwarf.cursor import Cursor, Data, damaged
from bpfload.formats.dwarf.forms import Attribute
from bpfload.formats.dwarf.names import TAG_NUMBERS
from bpfload.formats.dwarf.operations import DwarfOperation, operations_of

COMPILE, TYPE, PARTIAL, SKELETON, SPLIT, SPLIT_TYPE = range(1, 7)  # kinds of unit
MAX_HOPS = 8  # from an entry to those that it completes

_LONGEST_HEADER = 40
# By the size of offsets: a unit's length and version, and then the rest, in version 5 or before.
_PREAMBLES = {4: struct.Struct("<IH"), 8: struct.Struct("<4xQH")}
_HEADERS = {
    (size, is_5): struct.Struct(f"<BB{code}" if is_5 else f"<{code}B")
    for size, code in ((4, "I"), (8, "Q"))
    for is_5 in (False, True)
}
_LOCAL_REFERENCES = frozenset(("ref1", "ref2", "ref4", "ref8", "ref_udata"))
_STRING_INDEXES = frozenset(("strx", "strx1", "strx2", "strx3", "strx4", "GNU_str_index"))


class Dwarf:
    """The debug sections of one file. `read` gives one by the end of its name, such as "info"."""

    def __init__(self, read: Callable[[str], Data], skeleton: Unit | None = None) -> None:
        self.section = cache(read)
        self.skeleton = skeleton  # for a split file: the unit in the binary that stands for it
        self.supplement: Dwarf | None = None
        self._units: dict[int, Unit] = {}

    @cached_property
    def info(self) -> Data:
        info, types = self.section("info"), self.section("types")
        return bytes(info) + types if types else info

    # The scanner takes only bytes.
    @cached_property
    def abbreviations(self) -> bytes:
        return bytes(self.section("abbrev"))

    @cached_property
    def strings(self) -> bytes:
        return bytes(self.section("str"))

    @cached_property
    def string_offsets(self) -> bytes:
        return bytes(self.section("str_offsets"))

    def each_unit(self) -> Iterator[Unit]:
        """All the units, without keeping them."""
        offset = 0
        while offset < len(self.info):
            unit = self._units.get(offset) or Unit(self, offset)
            yield unit
            offset = unit.end

    @cached_property
    def unit_offsets(self) -> list[int]:
        return [unit.offset for unit in self.each_unit()]

    def unit(self, offset: int) -> Unit:
        if offset not in self._units:
            self._units[offset] = Unit(self, offset)
        return self._units[offset]

    def entry(self, offset: int) -> Entry:
        at = bisect_right(self.unit_offsets, offset) - 1
        if at < 0:
            raise damaged("a reference leads into an empty section")
        return self.unit(self.unit_offsets[at]).entry(offset)

    def type_signed(self, signature: int) -> Entry:
        if signature not in self._signatures:
            raise damaged("a type unit is missing")
        return self.entry(self._signatures[signature])

    @cached_property
    def _signatures(self) -> dict[int, int]:
        return {u.identity: u.type_offset for u in self.each_unit() if u.type_offset}


class Unit:
    def __init__(self, dwarf: Dwarf, offset: int) -> None:
        self.dwarf, self.offset = dwarf, offset
        header = bytes(dwarf.info[offset : offset + _LONGEST_HEADER]).ljust(_LONGEST_HEADER, b"\0")
        self.offset_size = size = 8 if header.startswith(b"\xff\xff\xff\xff") else 4
        length, self.version = _PREAMBLES[size].unpack_from(header)
        if not 2 <= self.version <= 5:
            raise UnsupportedError(f"cannot read DWARF {self.version}", "versions 2 to 5 are known")
        at = _PREAMBLES[size].size
        self.end, layout = offset + at - 2 + length, _HEADERS[size, self.version == 5]
        if self.version == 5:
            self.kind, self.address_size, self._table_offset = layout.unpack_from(header, at)
        else:
            self.kind = COMPILE if offset < len(dwarf.section("info")) else TYPE
            self._table_offset, self.address_size = layout.unpack_from(header, at)
        is_within = self.end <= len(dwarf.info) and self._table_offset < len(dwarf.abbreviations)
        if self.address_size not in (4, 8) or not is_within:
            raise damaged("a unit's header makes no sense")
        cursor = Cursor(header, at + layout.size)
        self.identity = 0 if self.kind in (COMPILE, PARTIAL) else cursor.number(8)
        self.type_offset = offset + cursor.number(size) if self.kind in (TYPE, SPLIT_TYPE) else 0
        self.first = offset + cursor.at
        self._entries: dict[int, Entry] = {}
        self._codes: dict[int, bytes] = {}
        self._abbreviations: dict[int, forms.Abbreviation] = {}
        self.memo: dict[str, Any] = {}  # what other modules derive from it, once
        self._table_read = self._table_offset

    @cached_property
    def root(self) -> Entry:
        return self.entry(self.first)

    @property
    def host(self) -> Unit:
        """The unit that has this one's addresses and lines: itself, or its skeleton."""
        return self.dwarf.skeleton or self

    def entry(self, offset: int) -> Entry:
        if (entry := self._entries.get(offset)) is None:
            entry = self._entries[offset] = self._read_entry(offset)
        return entry

    def _read_entry(self, offset: int) -> Entry:
        if not self.first <= offset < self.end:
            raise damaged("a reference leads out of its unit")
        cursor = Cursor(self.dwarf.info, offset)
        code = cursor.uleb()
        if not code:
            raise damaged("a reference leads to no entry")
        if (abbreviation := self._abbreviations.get(code)) is None:
            abbreviation = forms.abbreviation_of(self._find_code(code), self.sizes)
            self._abbreviations[code] = abbreviation
        attributes = abbreviation.read(cursor)
        if cursor.at > self.end:
            raise damaged("an entry ends beyond its unit")
        return Entry(self, offset, abbreviation, attributes)

    def string(self, attribute: Attribute) -> str:
        form, value = attribute
        dwarf: Dwarf | None = self.dwarf
        if form == "string":
            return text.decode(value)
        if form == "line_strp":
            return Cursor(self.dwarf.section("line_str"), value).string()
        if form in _STRING_INDEXES:
            at = self.string_base + value * self.offset_size
            value = Cursor(self.dwarf.string_offsets, at).number(self.offset_size)
        elif form != "strp":
            dwarf = self.dwarf.supplement if form in ("GNU_strp_alt", "strp_sup") else None
        if dwarf is None:
            raise damaged(f"a name has the form {form}")
        return Cursor(dwarf.strings, value).string()

    def address(self, index: int) -> int:
        root = self.host.root
        at = (root.own("addr_base") or root.own("GNU_addr_base") or 0) + index * self.address_size
        return Cursor(self.host.dwarf.section("addr"), at).number(self.address_size)

    def operations(self, expression: bytes) -> tuple[DwarfOperation, ...]:
        """Raises KeyError, with the opcode, for an unknown operation."""
        return operations_of(expression, self.sizes)

    @cached_property
    def producer(self) -> str:
        return self.root.string("producer")

    @cached_property
    def language(self) -> int | None:
        return self.root.own("language")

    @cached_property
    def is_from_gcc(self) -> bool:
        return self.producer.startswith("GNU ")

    @cached_property
    def is_from_llvm(self) -> bool:
        return "clang" in self.producer  # rustc says so too

    @cached_property
    def has_views(self) -> bool:
        """Whether gcc marks each statement and inlined call, as it does when it optimises."""
        signs = {"inlined_subroutine": "GNU_entry_view", "formal_parameter": "GNU_locviews"}
        found = (sign in e.attributes for tag, sign in signs.items() for e in self.tagged(tag))
        return self.is_from_gcc and any(found)

    @cached_property
    def string_base(self) -> int:
        if self.dwarf.skeleton:
            return 2 * self.offset_size if self.version == 5 else 0
        return (self.root.own("str_offsets_base") or 0) if self.dwarf.string_offsets else 0

    @cached_property
    def outline(self) -> scan.Outline:
        return scan.outline(self._raw())

    def names(self, wanted: scan.Wanted) -> bytes:
        dwarf = self.dwarf
        shared = dwarf.supplement.strings if dwarf.supplement else b""
        strings = scan.Strings(dwarf.strings, shared, dwarf.string_offsets, self.string_base)
        return scan.names(self._raw(), self.offset, strings, wanted)

    def _raw(self) -> scan.RawUnit:
        entries = bytes(self.dwarf.info[self.offset : self.end])
        table = self.dwarf.abbreviations, self._table_offset
        return scan.RawUnit(entries, self.first - self.offset, *table, *self.sizes)

    def tagged(self, *tags: str) -> Iterator[Entry]:
        numbers = _numbers_of(tags)
        rows = zip(self.outline.offsets, self.outline.tags, strict=True)
        return (self.entry(self.offset + offset) for offset, tag in rows if tag in numbers)

    def with_code(self, *tags: str) -> Iterator[Entry]:
        """Those that have addresses. In C++, nearly all of a unit's functions are only declared."""
        records = self.names(scan.Wanted(tags, ("low_pc", "ranges"), ())).split(b"\0")
        return (self.entry(int(record[-8:], 16)) for record in records if record)

    @cached_property
    def sizes(self) -> forms.FormSizes:
        reference_size = self.address_size if self.version == 2 else self.offset_size
        return forms.FormSizes(self.address_size, self.offset_size, reference_size)

    def _find_code(self, code: int) -> bytes:
        while code not in self._codes:
            found = forms.ABBREVIATION.match(self.dwarf.abbreviations, self._table_read)
            if not found:
                raise damaged(f"abbreviation {code} is missing")
            number = found[1][0] if len(found[1]) == 1 else Cursor(found[1]).uleb()
            self._codes[number], self._table_read = found[2], found.end()
        return self._codes[code]


class Entry:
    """An inlined copy or a definition completes another entry, and inherits its attributes.

    `own`, `address` and `attributes` see only this entry; the other methods also what it inherits.
    """

    __slots__ = (
        "_lineage", "_name", "_row_number", "attributes", "has_children", "locations", "offset",
        "ranges", "tag", "unit",
    )  # fmt: skip

    def __init__(
        self, unit: Unit, offset: int, shape: forms.Abbreviation, attributes: dict[str, Attribute]
    ) -> None:
        self.unit, self.offset, self.attributes = unit, offset, attributes
        self.tag, self.has_children = shape.tag, shape.has_children
        # Kept here by the functions of these names in `lists`.
        self.ranges: list[tuple[int, int]] | None = None
        self.locations: list[Any] | None = None
        self._name: str | None = None
        self._row_number: int | None = None
        is_alone = "abstract_origin" not in attributes and "specification" not in attributes
        self._lineage: tuple[Entry, ...] | None = (self,) if is_alone else None

    def lineage(self) -> tuple[Entry, ...]:
        """This entry, and then those that it completes."""
        if self._lineage is None:
            found = [self]
            while len(found) < MAX_HOPS and (
                origin := found[-1].follow("abstract_origin") or found[-1].follow("specification")
            ):
                found.append(origin)
            self._lineage = tuple(found)
        return self._lineage

    def holder(self, name: str) -> Entry | None:
        if name in self.attributes:
            return self
        for entry in self._lineage or self.lineage():
            if name in entry.attributes:
                return entry
        return None

    def own(self, name: str) -> int | None:
        """A number or a flag."""
        attribute = self.attributes.get(name)
        return attribute.value if attribute and isinstance(attribute.value, int) else None

    def number(self, name: str) -> int | None:
        holder = self.holder(name)
        return holder.own(name) if holder else None

    def string(self, name: str) -> str:
        holder = self.holder(name)
        return holder.unit.string(holder.attributes[name]) if holder else ""

    def reference(self, name: str) -> Entry | None:
        holder = self.holder(name)
        return holder and holder.follow(name)

    def address(self, name: str) -> int | None:
        """None if the attribute is absent, or is an offset from another."""
        form, value = self.attributes.get(name, ("", 0))
        if form == "addr":
            return int(value)
        return self.unit.address(value) if "addr" in form and form != "ref_addr" else None

    def follow(self, name: str) -> Entry | None:
        if name not in self.attributes:
            return None
        (form, value), dwarf = self.attributes[name], self.unit.dwarf
        if form in _LOCAL_REFERENCES:
            return self.unit.entry(self.unit.offset + value)
        if form == "ref_addr":
            return dwarf.entry(value)
        if form == "ref_sig8":
            return dwarf.type_signed(value)
        if form in ("GNU_ref_alt", "ref_sup4", "ref_sup8") and dwarf.supplement:
            return dwarf.supplement.entry(value)
        raise damaged(f"a reference has the form {form}")

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = self.string("name")
        return self._name

    @property
    def parent(self) -> Entry | None:
        row = self._row()
        parent = self.unit.outline.parents[row]
        return None if parent == row else self._at_row(parent)

    def children(self, *tags: str) -> Iterator[Entry]:
        """Those with any of these tags. The rest are not decoded."""
        if not self.has_children:
            return
        numbers, unit, row = _numbers_of(tags), self.unit, self._row()
        offsets, tags_by_row, _, afters = unit.outline
        child, end = row + 1, afters[row]
        while child < end:
            if tags_by_row[child] in numbers:
                yield unit.entry(unit.offset + offsets[child])
            child = afters[child]

    def _row(self) -> int:
        if self._row_number is None:
            offsets, wanted = self.unit.outline.offsets, self.offset - self.unit.offset
            row = bisect_left(offsets, wanted)
            if row == len(offsets) or offsets[row] != wanted:
                raise damaged("a reference leads into the middle of an entry")
            self._row_number = row
        return self._row_number

    def _at_row(self, row: int) -> Entry:
        return self.unit.entry(self.unit.offset + self.unit.outline.offsets[row])

    def __repr__(self) -> str:
        return f"<{self.tag} at {self.offset:#x}>"


@cache
def _numbers_of(tags: tuple[str, ...]) -> frozenset[int]:
    return frozenset(TAG_NUMBERS[tag] for tag in tags)
