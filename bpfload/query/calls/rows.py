"""A tree as the rows of `calls --json`, and as the events of a timeline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bpfload.lang.render import to_json
from bpfload.query.calls.tree import TracedCall

_ALWAYS = "function", "depth", "args", "retval", "pid", "tid", "time_ns", "duration_ns", "ended"
_ONLY_IF_SET = (
    "comm", "file", "line", "probes_ns", "goroutine", "inlined", "syscall", "indirect", "error",
    "deepest_failure", "failed_at", "may_be_deeper", "truncated", "may_be_over", "dropped",
)  # fmt: skip
# The tracks of goroutines lie beyond those of all threads.
_FIRST_GOROUTINE = 1 << 22
_INSTANT = {"ph": "i", "s": "t"}


def call_row(call: TracedCall) -> dict[str, Any]:
    row = {"kind": call.kind} | {name: getattr(call, name) for name in _ALWAYS}
    return row | {name: value for name in _ONLY_IF_SET if (value := getattr(call, name))}


def tree_rows(root: TracedCall) -> Iterator[dict[str, Any]]:
    """A loss has a row at its place, with the depth that a call there would have."""
    pending: list[TracedCall | tuple[int, int]] = [root]
    while pending:
        if isinstance(next_ := pending.pop(), tuple):
            whose = {"pid": root.pid, "tid": root.tid}
            yield from (
                [{"kind": "lost", "count": next_[0], "depth": next_[1], **whose}]
                if next_[0]
                else ()
            )
            continue
        yield call_row(next_)
        pending.append((next_.lost_at_end, next_.depth + 1))
        for child in reversed(next_.children):
            pending += child, (child.lost_before, child.depth)


def timeline_events(root: TracedCall, named: set[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """`named` has the tracks that have their names already, and gains this one."""
    tid = root.tid if root.goroutine is None else _FIRST_GOROUTINE + root.goroutine
    track = {"pid": root.pid, "tid": tid}
    thread = root.comm if root.goroutine is None else f"goroutine {root.goroutine}"
    for key, kind, name in ((0, "process_name", root.comm), (tid, "thread_name", thread)):
        if (root.pid, key) not in named:
            named.add((root.pid, key))
            yield {"ph": "M", **track, "name": kind, "args": {"name": to_json(name)}}
    ends = [root.until_ns + 1]  # by depth: that of the call around
    for call in root.walk():
        # Viewers count in floats, and may drop a slice that ends together with the one around it.
        around = ends[call.depth]
        end = around if call.inlined else max(min(call.until_ns, around - 1), call.time_ns)
        ends[call.depth + 1 :] = [end]
        yield _slice(call, end) | track
        for count, time_ns in (call.lost_before, call.time_ns), (call.lost_at_end, end):
            if count:
                yield {**_INSTANT, **track, "ts": time_ns / 1000, "name": f"{count} events lost"}


def _slice(call: TracedCall, end_ns: int) -> dict[str, Any]:
    ended = None if call.ended == "return" else call.ended
    facts = {"$retval": call.retval, "$error": to_json(call.error), "$ended": ended}
    args = call.args | {name: value for name, value in facts.items() if value is not None}
    kind = "syscall" if call.syscall else "inlined" if call.inlined else "call"
    span = _INSTANT if call.inlined else {"ph": "X", "dur": (end_ns - call.time_ns) / 1000}
    return {
        **span,
        "ts": call.time_ns / 1000,
        "name": to_json(call.function),
        "cat": kind,
        "args": args,
    }
