"""Reads which of the followed calls had no return, once their probes are detached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.planner.plan import Plan


def unreturned_calls(plan: Plan, files: Mapping[str, MapFile]) -> Iterator[Gap]:
    """It starts the counts anew, so that no call is told of twice."""
    if not plan.followed:
        return
    from bpfload.planner.calls import tables

    watches, pending = files[tables.WATCHES], files[tables.PENDING]
    table = watches.lookup(bytes(4)) or b""
    values, size = b"".join(v for _, v in pending.batches(delete=True)), pending.spec.value_size
    chains = (values[at : at + size] for at in range(0, len(values), size))
    watches.update(bytes(4), watches.spec.data or b"")
    for calls in tables.unreturned(plan.followed, table, chains):
        yield Gap("unreturned", str(calls), sum(calls[1:]), calls._asdict())
