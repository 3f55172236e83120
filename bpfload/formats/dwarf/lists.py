"""Lists of address ranges: those that an entry covers, and where a variable lives in each."""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.formats.dwarf.cursor import Cursor, Data, damaged
from bpfload.formats.dwarf.forms import BLOCKS
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.tuples import NamedTuple

# The operands of each kind of item: an Address, an indeX of one, an Offset from the base, a Length,
# or a Word of length. One operand alone sets the base, and none covers every other address.
_RANGE_ITEMS = {1: "X", 2: "XX", 3: "XL", 4: "OO", 5: "A", 6: "AA", 7: "AL"}
_LOCATION_ITEMS = {1: "X", 2: "XX", 3: "XL", 4: "OO", 5: "", 6: "A", 7: "AA", 8: "AL"}
_SPLIT_4_ITEMS = {1: "X", 2: "XX", 3: "XW"}
_EVERYWHERE = (0, 1 << 64)
_LISTS_HEADER = 12

LAST_VIEW = 1 << 30  # just before the instruction runs


class Position(NamedTuple):
    """Statements that need no code share an address, and gcc numbers them as its views."""

    address: int
    view: int = 0


class LocationEntry(NamedTuple):
    start: Position
    end: Position
    expression: bytes


def ranges(entry: Entry) -> list[tuple[int, int]]:
    """In the order given, the empty ones too."""
    if entry.ranges is None:
        entry.ranges = _read_ranges(entry)
    return entry.ranges


def _read_ranges(entry: Entry) -> list[tuple[int, int]]:
    unit, low = entry.unit, entry.address("low_pc")
    if "ranges" not in entry.attributes:
        if low is None:
            return []
        high = entry.address("high_pc")
        return [(low, low + (entry.own("high_pc") or 0) if high is None else high)]
    if unit.version == 5:
        return list(_items(unit, _find(entry, "ranges", "rnglists"), _RANGE_ITEMS))
    start = (unit.host.root.own("GNU_ranges_base") or 0) if unit.dwarf.skeleton else 0
    cursor = Cursor(unit.host.dwarf.section("ranges"), start + (entry.own("ranges") or 0))
    return list(_pairs(unit, cursor))


def covers(entry: Entry, address: int) -> bool:
    return any(start <= address < end for start, end in ranges(entry))


def single_location(entry: Entry, name: str = "location") -> bytes | None:
    """The expression, if one holds throughout the entry's scope."""
    attribute = entry.attributes.get(name)
    return attribute.value if attribute and attribute.form in BLOCKS else None


def locations(entry: Entry) -> list[LocationEntry]:
    if entry.locations is None:
        entry.locations = _read_locations(entry, "location")
    return entry.locations


def _read_locations(entry: Entry, name: str) -> list[LocationEntry]:
    if (expression := single_location(entry, name)) is not None:
        return [LocationEntry(Position(_EVERYWHERE[0]), Position(_EVERYWHERE[1]), expression)]
    if name not in entry.attributes:
        return []
    unit = entry.unit
    cursor = _find(entry, name, "loclists" if unit.version == 5 else "loc")
    if unit.version == 5:
        spans = _items(unit, cursor, _LOCATION_ITEMS)
    else:
        spans = (
            _items(unit, cursor, _SPLIT_4_ITEMS) if unit.dwarf.skeleton else _pairs(unit, cursor)
        )
    first, items = cursor.at, []
    for span in spans:
        items.append((span, cursor.take(cursor.uleb() if unit.version == 5 else cursor.number(2))))
    stated = entry.own("GNU_locviews") if name == "location" else None
    views = iter(_views(cursor.data, stated, first, 2 * len(items)))
    found = [
        LocationEntry(Position(start, next(views, 0)), Position(end, next(views, 0)), expression)
        for (start, end), expression in items
    ]
    return sorted(found, key=lambda location: location.end.address == _EVERYWHERE[1])


def location_at(entry: Entry, position: Position, name: str = "location") -> bytes | None:
    listed = locations(entry) if name == "location" else _read_locations(entry, name)
    return next((e.expression for e in listed if e.start <= position < e.end), None) or None


def _views(data: Data, stated: int | None, end: int, count: int) -> list[int]:
    """They lie just before their list. In a split unit, gcc counts from after the header."""
    for start in () if stated is None else (stated, stated + _LISTS_HEADER):
        cursor = Cursor(data, start)
        views = [cursor.uleb() for _ in range(count) if cursor.at < end]
        if cursor.at == end and len(views) == count:
            return views
    return []


def _find(entry: Entry, name: str, section: str) -> Cursor:
    unit, offset = entry.unit, entry.own(name)
    data = unit.dwarf.section(section)
    if offset is None:
        raise damaged(f"an entry's {name} has the wrong form")
    if entry.attributes[name].form not in ("loclistx", "rnglistx"):
        return Cursor(data, offset)
    base = unit.root.own(f"{section}_base") or 4 + 2 * unit.offset_size
    return Cursor(
        data, base + Cursor(data, base + offset * unit.offset_size).number(unit.offset_size)
    )


def _items(unit: Unit, cursor: Cursor, shapes: dict[int, str]) -> Iterator[tuple[int, int]]:
    base = unit.host.root.address("low_pc") or 0
    while kind := cursor.number(1):
        if kind not in shapes:
            raise damaged(f"a list has an item of unknown kind {kind}")
        values: list[int] = []
        for operand in shapes[kind]:
            if operand == "A":
                values.append(cursor.number(unit.address_size))
            elif operand == "X":
                values.append(unit.address(cursor.uleb()))
            else:
                distance = cursor.number(4) if operand == "W" else cursor.uleb()
                values.append(distance + (base if operand == "O" else values[0]))
        if len(values) == 1:
            base = values[0]
        else:
            yield (values[0], values[1]) if values else _EVERYWHERE


def _pairs(unit: Unit, cursor: Cursor) -> Iterator[tuple[int, int]]:
    base, size = unit.host.root.address("low_pc") or 0, unit.address_size
    while True:
        start, end = cursor.number(size), cursor.number(size)
        if start == end == 0:
            return
        if start == (1 << 8 * size) - 1:
            base = end
        else:
            yield base + start, base + end
