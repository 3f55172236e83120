"""The record in which a call's entry keeps values for its return.

Each value has a word that says whether it arrived, and then its bytes. The planner supplies the
entry's program, and finds the record for the return's.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import TypeVar

from bpfload.lang import ir
from bpfload.lang.delivery import NO_VALUE, READ_FAILED
from bpfload.lang.frame import aligned
from bpfload.lang.ir import AtEntry, Binary, Const, Statements, Store, Value, binary
from bpfload.lang.lowering import UNREADABLE
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Site
from bpfload.lang.nodes import rewritten, walk

Kept = tuple[AtEntry, ...]
T = TypeVar("T")

# No helper has this number. The planner puts the record's address, or NULL, in place of the call.
RECORD = ir.HelperCall(0, "the record of the call's entry")
_NOT_KEPT = ir.Unknown(Absent(Reason.NOT_KEPT, "the call's entry kept no such value"))


def bound(site: Site) -> Site:
    """Give a place in the record to each value that a site's fetches need from the entry."""
    sources = tuple(fetch.source for fetch in site.fetches if fetch.source is not None)
    parts = walk(sources) if site.is_return else ()
    values = tuple(dict.fromkeys(part for part in parts if isinstance(part, AtEntry)))
    if not values:
        return site
    fetches = (fetch._replace(source=reading(fetch.source, values)) for fetch in site.fetches)
    return site._replace(kept=values, fetches=tuple(fetches))


def record_size(values: Kept) -> int:
    return max(_offsets(values))


def writing(values: Kept, record: Value) -> Statements:
    """Return what fills the record, at the entry."""

    def attempt(value: AtEntry, status: Value) -> ir.Try:
        def note(error: int) -> Store:
            return Store(status, 8, Const(error), f"whether {value.source} has arrived")

        store = Store(binary("+", status, 8), value.size, value.source, f"keeping {value.source}")
        return ir.Try((store, note(0)), (note(NO_VALUE),), (note(READ_FAILED),))

    places = (binary("+", record, offset) for offset in _offsets(values))
    return tuple(map(attempt, values, places))


def reading(tree: T, values: Kept) -> T:
    """Return the tree with each AtEntry as a place in the record."""
    offsets = dict(zip(values, _offsets(values), strict=False))

    def address(node: object) -> Value | None:
        if not isinstance(node, AtEntry):
            return None
        record = ir.Local(RECORD.name)
        status = ir.DirectLoad(binary("+", record, offsets[node]))
        steps = (
            ir.Assign(record, RECORD),
            ir.Require(record, _NOT_KEPT),
            ir.Require(Binary("!=", status, Const(READ_FAILED)), UNREADABLE),
            ir.Require(Binary("==", status, Const(0)), _NOT_KEPT),
        )
        return ir.Computed(steps, binary("+", record, offsets[node] + 8), str(node))

    return rewritten(tree, address)


def _offsets(values: Kept) -> Iterator[int]:
    """Where each value starts, and then where the last one ends."""
    return accumulate((8 + aligned(value.size) for value in values), initial=0)
