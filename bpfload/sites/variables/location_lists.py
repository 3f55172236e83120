"""Which item of a variable's location list holds at a position.

gcc numbers the line rows at one address as views. What a statement assigns holds from the view
after its own, so a location from a later view is the result of code that has not run yet.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import LocationEntry, Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.formats.machine.code import padding_around


def location_at(
    holder: Entry, position: Position, image: Image, is_entry: bool
) -> LocationEntry | None:
    listed = lists.locations(holder)
    if not holder.unit.is_from_gcc or lists.single_location(holder):
        return _holding(listed, position)
    # Without views, gcc marks a value on entry that changes at once by an empty range.
    if listed and listed[0].start == listed[0].end == position and listed[0].expression:
        return listed[0]
    found = _past_padding(holder, listed, position, image)
    if found is None and is_entry and holder.tag == "formal_parameter":
        # The row of an entry is no statement, and the arguments may be bound just after it.
        return _past_padding(holder, listed, position._replace(view=position.view + 1), image)
    return found


def _holding(listed: Sequence[LocationEntry], position: Position) -> LocationEntry | None:
    return next((e for e in listed if e.start <= position < e.end and e.expression), None)


def _past_padding(
    holder: Entry, listed: Sequence[LocationEntry], position: Position, image: Image
) -> LocationEntry | None:
    """gcc states what changes after an aligned label with the address before the alignment.

    The views start again at the label, so an edge there may belong to either address.
    """
    edges = [edge for location in listed for edge in (location.start, location.end)]
    padding = padding_around(image, position.address, {edge.address for edge in edges})
    if padding is None or "GNU_locviews" not in holder.attributes:
        return _holding(listed, position)
    table = lines.table_of(holder.unit)
    rows = [len(table.between(address, address + 1)) for address in padding]

    def read(as_late_as_can_be: bool) -> LocationEntry | None:
        moved = _moved(edges, padding, rows, as_late_as_can_be)
        return _holding(
            [LocationEntry(next(moved), next(moved), e.expression) for e in listed], position
        )

    early, late = read(False), read(position.address == padding[1])
    return early if early and late and early.expression == late.expression else None


def _moved(
    edges: Sequence[Position], padding: tuple[int, int], rows: Sequence[int], eagerly: bool
) -> Iterator[Position]:
    """The edges in order, with those that must lie after the padding, or `eagerly` that may."""
    here = [edge.view for edge in edges if edge.address == padding[0]]
    falls = [at for at in range(1, len(here)) if here[at] < here[at - 1]]
    beyond = [at for at, view in enumerate(here) if view >= rows[0]]
    first_late = min([*falls, *beyond, len(here)])
    while eagerly and not falls and first_late and here[first_late - 1] < rows[1]:
        first_late -= 1
    count = 0
    for edge in edges:
        count += edge.address == padding[0]
        is_late = edge.address == padding[0] and count > first_late
        yield edge._replace(address=padding[1]) if is_late else edge
