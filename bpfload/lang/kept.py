"""The record in which a call's entry keeps values for its return.

It starts with the clock and the exit. Each other value has a word that says whether it arrived, and
then its bytes. The planner supplies the entry's program, and finds the record for the return's.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import TypeVar

from bpfload.lang import ir
from bpfload.lang.builtins import TIME
from bpfload.lang.delivery import NO_VALUE, READ_FAILED
from bpfload.lang.frame import aligned
from bpfload.lang.ir import AtEntry, Binary, Const, Statements, Store, Value, binary
from bpfload.lang.lowering import UNREADABLE, with_scratch
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Site
from bpfload.lang.nodes import rewritten, walk

Kept = tuple[AtEntry, ...]
T = TypeVar("T")

# No helper has this number. The planner puts the record's address, or NULL, in place of the call.
RECORD = ir.HelperCall(0, "the record of the call's entry")
_NOT_KEPT = ir.Unknown(Absent(Reason.NOT_KEPT, "the call's entry kept no such value"))

# The time of the entry, until the return has been found. From then on it is the call's duration.
CLOCK = AtEntry(TIME._replace(name="the time of the call"), 8)
# The number of the last of the site's marks that the call has passed.
NO_EXIT, EXIT_OFFSET = 0, 8
EXIT = AtEntry(Const(NO_EXIT), 4)
AS_TEXT = 0  # the size of a text, until `bound` knows how much of one is wanted
TEXT_SIZE = 512  # the least of that: more than a pattern sees, or a struct on the stack can hold


def bound(site: Site, text_size: int = 0) -> Site:
    """Give a place in the record to each value that a site's fetches need from the entry."""

    def sized(node: object) -> AtEntry | None:
        if not (isinstance(node, AtEntry) and node.size == AS_TEXT):
            return None
        return node._replace(size=max(text_size, TEXT_SIZE) + 2)  # so that a cut one shows

    if not site.is_return:
        return site
    sources = rewritten(tuple(fetch.source for fetch in site.fetches), sized)
    values = tuple(dict.fromkeys(part for part in walk(sources) if isinstance(part, AtEntry)))
    pairs = zip(site.fetches, reading(sources, values), strict=True)
    return site._replace(kept=values, fetches=tuple(f._replace(source=s) for f, s in pairs))


def record_size(values: Kept) -> int:
    return max(_offsets(values)) if values else 0


def writing(values: Kept, record: Value) -> Statements:
    """Return what fills the record, at the entry."""

    def attempt(value: AtEntry, status: Value) -> ir.Statement:
        def note(error: int) -> Store:
            return Store(status, 8, Const(error), f"whether {value.source} has arrived")

        store = Store(binary("+", status, 8), value.size, value.source, f"keeping {value.source}")
        keeping = ir.Try((store, note(0)), (note(NO_VALUE),), (note(READ_FAILED),))
        if any(isinstance(part, ir.Allot) and part.buffer.is_opaque for part in walk(store)):
            return ir.Block("", with_scratch((keeping,), (note(NO_VALUE),)))
        return keeping

    places = (binary("+", record, offset) for offset in _offsets(values))
    # The clock comes last, as reading a value may wait for a page.
    clock = [Store(record, 8, CLOCK.source, "the call's start")] if CLOCK in values else []
    return *map(attempt, _after_header(values), places), *clock


def stopping_clock(record: Value) -> ir.Statement:
    """Return what turns the clock into the duration, which is then the same wherever it is used."""
    return Store(record, 8, binary("-", TIME, ir.DirectLoad(record)), "the call's duration")


def reading(tree: T, values: Kept) -> T:
    """Return the tree with each AtEntry as a place in the record."""
    offsets = dict(zip(_after_header(values), _offsets(values), strict=False))

    def address(node: object) -> Value | None:
        if not isinstance(node, AtEntry):
            return None
        record = ir.Local(RECORD.name)
        found = ir.Assign(record, RECORD), ir.Require(record, _NOT_KEPT)
        if node == CLOCK:
            return ir.Computed(found, record, str(node))
        if node == EXIT:
            place = binary("+", record, EXIT_OFFSET)
            return ir.Computed((*found, ir.Require(ir.DirectLoad(place), _NOT_KEPT)), place)
        status = ir.DirectLoad(binary("+", record, offsets[node]))
        steps = (
            *found,
            ir.Require(Binary("!=", status, Const(READ_FAILED)), UNREADABLE),
            ir.Require(Binary("==", status, Const(0)), _NOT_KEPT),
        )
        return ir.Computed(steps, binary("+", record, offsets[node] + 8), str(node))

    return rewritten(tree, address)


def _offsets(values: Kept) -> Iterator[int]:
    """Where each value after the header starts, and then where the last one ends."""
    return accumulate((8 + aligned(value.size) for value in _after_header(values)), initial=16)


def _after_header(values: Kept) -> Kept:
    return tuple(value for value in values if value not in (CLOCK, EXIT))
