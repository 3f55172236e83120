"""Passes over all the entries of a unit: in the extension, or slowly where that is missing."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from elftools.dwarf.enums import ENUM_DW_AT, ENUM_DW_TAG

from bpfload import text
from bpfload.formats.elf.file import decoding

if TYPE_CHECKING:
    from bpfload.formats.dwarf.units import Entry, Unit

try:
    from bpfload._native import dwarf_names, dwarf_outline

    is_native = True
except ImportError:
    is_native = False

MAX_NAME = 200  # longer ones are cut


class Outline(NamedTuple):
    """Columns with a row for each entry, in order."""

    offsets: memoryview  # from the unit's start
    tags: memoryview
    parents: memoryview  # the root is its own
    afters: memoryview  # the row that follows all of this one's descendants


class Wanted(NamedTuple):
    """Entries with one of `tags` and one of `attributes`, but none inside a `closed` one.

    At the top level, those with a `barren` tag hold none, and may be leapt over.
    """

    tags: tuple[str, ...]
    attributes: tuple[str, ...]
    barren: tuple[str, ...]
    closed: str = "null"

    @cache  # noqa: B019 (there are three, and they last)
    def for_scanner(self) -> tuple[bytes, bytes, bytes, int]:
        return (
            bytes(ENUM_DW_TAG["DW_TAG_" + tag] for tag in self.tags),
            bytes(ENUM_DW_AT["DW_AT_" + attribute] for attribute in self.attributes),
            bytes(ENUM_DW_TAG["DW_TAG_" + tag] for tag in self.barren),
            ENUM_DW_TAG["DW_TAG_" + self.closed],
        )


def outline(unit: Unit) -> Outline:
    with decoding("the debug info"):
        rows = dwarf_outline(unit.for_scanner()) if is_native else _outline_slowly(unit)
    words = memoryview(rows).cast("I")
    return Outline(*(words[column::4] for column in range(4)))


def names(unit: Unit, wanted: Wanted) -> bytes:
    """A `record` for each wanted entry. Its name is left empty if it lies in another unit."""
    with decoding("the debug info"):
        if not is_native:
            return b"".join(_names_slowly(unit, wanted))
        dwarf = unit.dwarf
        shared = dwarf.supplement.strings if dwarf.supplement else b""
        strings = dwarf.strings, shared, dwarf.string_offsets, unit.string_base
        return dwarf_names(unit.for_scanner(), wanted.for_scanner(), *strings, unit.offset)


def record(name: str, offset: int) -> bytes:
    return b"\0%s\1%08x" % (text.encode(name)[:MAX_NAME], offset)


def _walk(unit: Unit) -> Iterator[Entry | None]:
    offset = unit.first
    while offset < unit.end:
        entry, offset = unit.decode(offset)
        yield entry


def _outline_slowly(unit: Unit) -> bytes:
    rows = array("I")
    unclosed: list[int] = []
    for entry in _walk(unit):
        count = len(rows) // 4
        if entry:
            tag = ENUM_DW_TAG.get("DW_TAG_" + entry.tag) or int(entry.tag)
            parent = unclosed[-1] if unclosed else count
            rows.extend((entry.offset - unit.offset, tag, parent, count + 1))
            unclosed += [count] * entry.has_children
        elif unclosed:
            rows[4 * unclosed.pop() + 3] = count
    for row in unclosed:
        rows[4 * row + 3] = len(rows) // 4
    return rows.tobytes()


def _names_slowly(unit: Unit, wanted: Wanted) -> Iterator[bytes]:
    closed_depth = 0
    for entry in _walk(unit):
        if entry is None:
            closed_depth -= closed_depth > 0
            continue
        has_tag = entry.tag in wanted.tags and not closed_depth
        if has_tag and entry.attributes.keys() & wanted.attributes:
            yield record(entry.name, entry.offset)
        closed_depth += entry.has_children and (closed_depth > 0 or entry.tag == wanted.closed)
