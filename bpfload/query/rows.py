"""A query's results as the rows of `probe --json`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bpfload.kernel.attach.gaps import Gap
from bpfload.lang.conditions import untested_message
from bpfload.lang.render import to_json
from bpfload.lang.values import truncated
from bpfload.query.counts import STATISTICS, Count
from bpfload.query.hits import Hit
from bpfload.query.request import Request

if TYPE_CHECKING:
    from bpfload.stacks.resolver import CallStack


def hit_row(hit: Hit) -> dict[str, Any]:
    place, values = hit.place, hit.values
    site = place.site
    row = {
        "kind": "hit", "probe": place.name, "pid": hit.pid, "tid": hit.tid,
        "time_ns": hit.time_ns, "args": to_json(values), "comm": hit.comm,
        "function": site.function, "address": site.address,
    }  # fmt: skip
    return _marked(row, values, hit.call_stack, site.may_be_short, site.may_be_over)


def count_row(count: Count) -> dict[str, Any]:
    row = {"kind": "count", "key": count.key, "count": count.count}
    _marked(row, count.values, count.call_stack, count.may_be_short, count.may_be_over)
    if count.histogram:
        row |= {"buckets": count.buckets, "missing": count.missing}
    elif count.sum is not None:
        statistics = STATISTICS if count.distribution else ()
        row |= {name: getattr(count, name) for name in ("sum", *statistics, "missing")}
    return row


def lost_gap(request: Request, count: int) -> Gap:
    """For the hits that found no room in the buffer or the table."""
    limits = ["--max-keys"] if request.counts else []
    limits += [] if request.counts_in_kernel else ["--buffer-size"]
    message = f"{count} hits found no room; try --if, or a larger {' or '.join(limits)}"
    return Gap("lost", message, count)


def untested_gap(request: Request, count: int) -> Gap:
    """For the hits that were dropped because their condition was neither true nor false."""
    conditions = (request.condition, *(probe.condition for probe in request.probes))
    message = untested_message(count, map(str, filter(None, conditions)))
    return Gap("untested", message, count)


def _marked(
    row: dict[str, Any],
    values: Mapping[str, Any],
    stack: CallStack | None,
    may_be_short: object,
    may_be_over: object,
) -> dict[str, Any]:
    """Add the fields that only some rows have."""
    if cut := truncated(values):
        row["truncated"] = cut
    if stack is not None:
        row["stack"] = [frame.row() for frame in stack.frames]
        row["stack_complete"] = stack.complete
    if may_be_short:
        row["may_be_short"] = True
    if may_be_over:
        row["may_be_over"] = True
    return row
