"""Reads which of the followed calls had no return, or no entry, once their probes are detached."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.planner.plan import Plan

_CAUSES = {
    "unwound": "unwound by an exception or a long jump",
    "unfinished": "unfinished or unwound when tracing ended",
    "unseen": "unseen, as after a tail call through a pointer",
}
_UNENTERED = (
    "those calls began before tracing or before a fork, or too many were pending, or fibers that"
    " share a stack could not be told apart"
)


def unreturned_calls(
    plan: Plan, files: Mapping[str, MapFile], swept: Counter[tuple[int, bool]]
) -> Iterator[Gap]:
    """It starts the counts anew, so that no call is told of twice. `swept` is the Sweeper's."""
    return _gaps(_take_counts(plan, files, swept) if plan.followed else {})


def unreturned_so_far(
    plan: Plan, files: Mapping[str, MapFile], swept: Counter[tuple[int, bool]]
) -> Iterator[Gap]:
    """While the probes are attached, and so without the calls that are pending."""
    from bpfload.planner.calls import tables

    return _gaps(_counts(plan, files[tables.WATCHES].lookup(bytes(4)) or b"", swept))


def _gaps(by_function: Mapping[str, Counter[str]]) -> Iterator[Gap]:
    for function, counts in by_function.items():
        calls = {cause: counts[cause] for cause in _CAUSES}
        if total := sum(calls.values()):
            listed = "; ".join(f"{n} {_CAUSES[cause]}" for cause, n in calls.items() if n)
            message = f"no return of {function} was seen for {total} of its calls: {listed}"
            yield Gap("unreturned", message, total, {"function": function, **calls})
        if count := counts["unentered"]:
            what = f"{count} returns of {function} have no values from their entry"
            yield Gap("unentered", f"{what}: {_UNENTERED}", count, {"function": function})


def _take_counts(
    plan: Plan, files: Mapping[str, MapFile], swept: Counter[tuple[int, bool]]
) -> dict[str, Counter[str]]:
    """Empty the tables, so that no later call finds a record there, and count by function."""
    from bpfload.kernel.attach import sweeper
    from bpfload.planner.calls import tables  # it loads much of the planner

    watches = files[tables.WATCHES]
    table = watches.lookup(bytes(4)) or b""
    watches.update(bytes(4), watches.spec.data or b"")
    for name in files.keys() & tables.SHELF_MAPS:
        list(files[name].batches(delete=True))
    left, paired = swept.copy(), tables.paired_rows(table)
    for file in (files[name] for name in (tables.PENDING, tables.KEPT) if name in files):
        for key, value in sweeper.entries(file, delete=True):
            left.update(sweeper.calls_of(file, key, value, paired))
    return _counts(plan, table, left)


def _counts(plan: Plan, table: bytes, left: Counter[tuple[int, bool]]) -> dict[str, Counter[str]]:
    from bpfload.planner.calls import tables

    found: dict[str, Counter[str]] = defaultdict(Counter)
    for offset, name in (each for each in plan.followed.items() if each[1]):
        row = tables.WatchRow(*tables.ROW.unpack_from(table, offset))
        found[name].update(
            unwound=max(row.unwound, 0),
            # A moved return is taken off the unwound calls, perhaps before its call is among them.
            unfinished=max(left[offset, False] + min(row.unwound, 0), 0),
            unseen=row.unseen + left[offset, True] + max(row.unrecorded, 0),
            unentered=row.unentered,
        )
    return found
