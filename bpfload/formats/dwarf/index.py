"""Finds entries by name and units by address, across a binary's debug info."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from fnmatch import filter as filter_glob
from functools import cached_property
from glob import escape
from typing import TYPE_CHECKING, Literal

from bpfload import cache, text
from bpfload.formats.dwarf import lists, scan
from bpfload.formats.dwarf.cursor import Cursor
from bpfload.formats.dwarf.split import SplitFiles, split_name
from bpfload.formats.dwarf.units import Dwarf, Entry, Unit
from bpfload.formats.elf.symtab import is_glob, longest_literal
from bpfload.progress import Progress, tracked

if TYPE_CHECKING:
    from bpfload.formats.elf.go_types import GoTypes

Kind = Literal["functions", "variables", "types", "typedefs"]

_FUNCTIONS = ("subprogram", "inlined_subroutine")
_COMPOSITES = ("structure_type", "class_type", "union_type")
_SIMPLE_TYPES = ("enumeration_type", "array_type", "subroutine_type")
_TYPES = (*_COMPOSITES, *_SIMPLE_TYPES)
_WANTED: dict[Kind, scan.Wanted] = {
    "functions": scan.Wanted(_FUNCTIONS, ("low_pc", "ranges", "entry_pc"), _TYPES),
    "variables": scan.Wanted(
        ("variable",), ("location", "const_value"), (*_TYPES, *_FUNCTIONS), "subprogram"
    ),
    "types": scan.Wanted(_COMPOSITES, ("byte_size",), _SIMPLE_TYPES),
    "typedefs": scan.Wanted(("typedef", "enumeration_type"), ("type", "byte_size"), _SIMPLE_TYPES),
}
_TYPE_KINDS = ("types", "typedefs")
_FORMAT = 1
_CACHE_FROM = 4 << 20  # bytes of debug info; less is scanned as quickly as the cache is read
_RELEASE_EVERY = 8 << 20
_UNNAMED = re.compile(rb"\0(?:\x02([0-9a-f]{8}))?\x01([0-9a-f]{8})")
# Template arguments, which gcc parts from `operator<` by a space, and then the offset.
_AFTER_NAME = rb"(?: ?<(?![<=\1])[^\0\1]*)?\x01([0-9a-f]{8})"
_NAME = re.compile(rb"\0([^\0\1]+)\x01")


class DebugInfo:
    """`release` lets go of the pages that a scan has mapped, so that memory stays small.

    `go_types` gives the descriptors that the runtime has, if the binary is Go's.
    """

    def __init__(
        self,
        dwarf: Dwarf,
        split: SplitFiles,
        identity: str | None,
        release: Callable[[], None],
        go_types: Callable[[], GoTypes | None] = lambda: None,
    ) -> None:
        self.dwarf, self._split_files, self.go_types = dwarf, split, go_types
        self._identity, self._release = identity, release
        self._records: dict[tuple[Kind, Dwarf], bytes] = {}
        self.missing_parts: list[str] = []  # .dwo files
        # Gives the debug info of the program's libraries that have code of a C++ class.
        self.homes_of: Callable[[str], Iterable[DebugInfo]] = lambda name: ()

    def find(self, kind: Kind, name: str) -> Iterator[Entry]:
        """The definitions of an unqualified name or glob, which may omit template arguments."""
        wanted = text.encode(name)[: scan.MAX_NAME]
        for dwarf in self._files(kind):
            records = self._index(kind, dwarf)
            if is_glob(name):
                offsets = _matching(records, name)
            else:
                offsets = re.findall(re.escape(b"\0" + wanted) + _AFTER_NAME, records)
            yield from (dwarf.entry(int(offset, 16)) for offset in offsets)

    def exactly(self, kind: Kind, name: str) -> Iterator[Entry]:
        """As `find`, for a name in which no sign is a wildcard."""
        start = text.decode(text.encode(name)[: scan.MAX_NAME])
        return self.find(kind, escape(start) if is_glob(name) else name)

    def names(self, kind: Kind) -> set[str]:
        indexes = (self._index(kind, dwarf) for dwarf in self._files(kind))
        return {text.decode(name) for records in indexes for name in set(_NAME.findall(records))}

    def units(self) -> list[Unit]:
        """Each unit in full: the split one in place of its skeleton."""
        return [self._whole(self.dwarf.unit(offset)) for offset in self.dwarf.unit_offsets]

    def unit_at(self, address: int) -> Unit | None:
        offset = _holder(self._listed_spans, address)
        offset = _holder(self._root_spans, address) if offset is None else offset
        return None if offset is None else self._whole(self.dwarf.unit(offset))

    def _whole(self, unit: Unit) -> Unit:
        if split := self._splits.get(unit.offset):
            full = (u for u in split.each_unit() if not u.type_offset)
            return split.unit(next(full, split.unit(0)).offset)
        return unit

    def _files(self, kind: Kind) -> list[Dwarf]:
        shared = [self.dwarf.supplement] if kind in _TYPE_KINDS and self.dwarf.supplement else []
        return [self.dwarf, *shared, *self._splits.values()]

    @cached_property
    def _splits(self) -> dict[int, Dwarf]:
        found: dict[int, Dwarf] = {}
        if not self.dwarf.section("addr"):
            return found
        for offset in tracked(self.dwarf.unit_offsets, "opening split debug info"):
            unit = self.dwarf.unit(offset)
            if name := split_name(unit):
                if split := self._split_files.open(unit):
                    found[offset] = split
                else:
                    self.missing_parts.append(name)
        return found

    def _index(self, kind: Kind, dwarf: Dwarf) -> bytes:
        if (kind, dwarf) not in self._records:
            is_kept = dwarf is self.dwarf and self._identity and len(dwarf.info) >= _CACHE_FROM
            key = f"{self._identity}-{len(dwarf.info)}-{kind}-{_FORMAT}"
            self._records[kind, dwarf] = (is_kept and self._recall(key)) or self._scan(
                kind, dwarf, key if is_kept else None
            )
        return self._records[kind, dwarf]

    def _recall(self, key: str) -> bytes | None:
        units = cache.read("dwarf", f"{key}-units")
        records = cache.read("dwarf", key) if units else None
        if units and records:
            self.dwarf.unit_offsets = memoryview(units).cast("I").tolist()
        return records

    def _scan(self, kind: Kind, dwarf: Dwarf, key: str | None) -> bytes:
        progress, released = Progress(f"indexing {kind}", len(dwarf.info)), 0
        offsets, parts = [], []
        for unit in dwarf.each_unit():
            offsets.append(unit.offset)
            # A skeleton may repeat the inlined calls of its split unit, without their variables.
            if dwarf is not self.dwarf or unit.offset not in self._splits:
                parts.append(unit.names(_WANTED[kind]))
            if unit.end - released > _RELEASE_EVERY:
                released = unit.end
                self._release()
            progress.reach(unit.offset)
        dwarf.unit_offsets = offsets

        names: dict[bytes, str] = {}

        def named(record: re.Match[bytes]) -> bytes:
            # Under LTO each inlined call points into another unit, and many to the same entry.
            offset = int(record[2], 16)
            progress.reach(offset)
            if (origin := record[1] or record[2]) not in names:
                names[origin] = dwarf.entry(int(origin, 16)).name
            return scan.record(names[origin], offset)

        fill = b"" if kind in _TYPE_KINDS else named
        records = b"".join(
            _UNNAMED.sub(fill, part) if b"\0\1" in part or b"\0\2" in part else part
            for part in parts
        )
        progress.finish()
        if key:
            cache.write("dwarf", f"{key}-units", array("I", offsets).tobytes())
            cache.write("dwarf", key, records)
        return records

    @cached_property
    def _listed_spans(self) -> list[tuple[int, int, int]]:
        """From .debug_aranges, which is quick to read, but which clang does not write."""
        cursor, spans = Cursor(self.dwarf.section("aranges")), []
        while cursor.at < len(cursor.data):
            start = cursor.at
            end, offset_size = cursor.extent()
            cursor.take(2)
            unit, first = cursor.number(offset_size), start + 4 * offset_size
            words = memoryview(bytes(cursor.data[first : end - (end - first) % 16])).cast("Q")
            pairs = zip(words[::2], words[1::2], strict=True)
            spans += [(low, low + size, unit) for low, size in pairs if low and size]
            cursor.at = end
        return sorted(spans)

    @cached_property
    def _root_spans(self) -> list[tuple[int, int, int]]:
        listed = {unit for _, _, unit in self._listed_spans}
        others = [offset for offset in self.dwarf.unit_offsets if offset not in listed]
        return sorted(
            (start, end, offset)
            for offset in tracked(others, "reading address ranges")
            for start, end in lists.ranges(self.dwarf.unit(offset).root)
            if 0 < start < end
        )


def _matching(records: bytes, glob: str) -> list[bytes]:
    """The offsets in the records whose name fits."""
    if literal := longest_literal(glob):
        starts = dict.fromkeys(records.rfind(0, 0, at) for at in text.occurrences(records, literal))
        found = [records[start + 1 : records.find(1, start) + 9] for start in starts]
    else:
        found = records.split(b"\0")
    names = set(filter_glob(list({record[:-9] for record in found if record}), text.encode(glob)))
    return [record[-8:] for record in found if record and record[:-9] in names]


def _holder(spans: list[tuple[int, int, int]], address: int) -> int | None:
    at = bisect_right(spans, address, key=lambda span: span[0]) - 1
    return spans[at][2] if at >= 0 and address < spans[at][1] else None
