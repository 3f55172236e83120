"""Passes over all the entries of a unit, which the extension makes."""

from __future__ import annotations

from functools import cache

from bpfload import text
from bpfload._native import dwarf_names, dwarf_outline
from bpfload.formats.dwarf.names import ATTRIBUTE_NUMBERS, TAG_NUMBERS
from bpfload.formats.elf.file import decoding
from bpfload.tuples import NamedTuple

MAX_NAME = 200  # longer ones are cut


class RawUnit(NamedTuple):
    """A unit's bytes, and what it takes to step from one entry to the next."""

    data: bytes
    first_entry: int
    abbreviations: bytes
    abbreviations_offset: int
    address_size: int
    offset_size: int
    reference_size: int


class Strings(NamedTuple):
    """The tables that hold the names of a unit's entries."""

    own: bytes
    supplement: bytes
    offsets: bytes
    offsets_base: int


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

    @cache  # noqa: B019 (there are few, and they last)
    def for_scanner(self) -> tuple[bytes, bytes, bytes, int]:
        return (
            bytes(TAG_NUMBERS[tag] for tag in self.tags),
            bytes(ATTRIBUTE_NUMBERS[attribute] for attribute in self.attributes),
            bytes(TAG_NUMBERS[tag] for tag in self.barren),
            TAG_NUMBERS[self.closed],
        )


def outline(unit: RawUnit) -> Outline:
    with decoding("the debug info"):
        words = memoryview(dwarf_outline(unit)).cast("I")
    return Outline(*(words[column::4] for column in range(4)))


def names(unit: RawUnit, unit_offset: int, strings: Strings, wanted: Wanted) -> bytes:
    """A `record` for each wanted entry.

    A name that lies in another unit is the byte 2, and in hex the offset of the entry that leads to
    it. One that lies in another file is empty.
    """
    with decoding("the debug info"):
        return dwarf_names(unit, wanted.for_scanner(), *strings, unit_offset)


def record(name: str, offset: int) -> bytes:
    return b"\0%s\1%08x" % (text.encode(name)[:MAX_NAME], offset)
