"""Prints the aggregates of `bpfload probe`: once, or for each interval."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from bpfload.cli.output import Output
from bpfload.lang.render import render
from bpfload.query.counts import STATISTICS, Count
from bpfload.query.request import Request
from bpfload.query.rows import count_row
from bpfload.query.totals import Interval
from bpfload.table import table
from bpfload.units import duration_text

if TYPE_CHECKING:
    from bpfload.stacks.resolver import CallStack

_COLUMNS = {"count": (), "hist": (), "sum": ("sum",), "stats": ("sum", *STATISTICS)}


class CountPrinter:
    def __init__(self, output: Output, request: Request, top: int | None) -> None:
        self._output, self._request, self.top = output, request, top

    def counts(self, counts: Sequence[Count]) -> None:
        self._output.results(map(count_row, counts[: self.top]), self._lines(counts))

    def interval(self, interval: Interval, lost: int) -> None:
        """`lost` is the total so far, which a screen goes on showing."""
        hits = hits_text(sum(count.count for count in interval.counts))
        heading = (
            f"{time.strftime('--- %H:%M:%S')}  {hits} in {duration_text(interval.duration_ns)}"
        )
        if self._output.is_screen:
            loss = [f"[{lost} hits lost so far]"] if lost else []
            self._output.redraw([heading, *loss, *self._lines(interval.counts)])
            return
        times = {"time_ns": interval.time_ns, "duration_ns": interval.duration_ns}
        self._output.result("interval", times, heading)
        self.counts(interval.counts)

    def _lines(self, counts: Sequence[Count]) -> Iterator[str]:
        shown = counts[: self.top]
        if self._request.aggregate == "hist" or self._request.stacks:
            yield from (line for count in shown for line in self._block(count))
        else:
            yield from self._table(shown)
        if rest := counts[len(shown) :]:
            keys = "1 more key" if len(rest) == 1 else f"{len(rest)} more keys"
            yield f"[{keys}, with {hits_text(sum(count.count for count in rest))}]"

    def _table(self, counts: Sequence[Count]) -> Iterator[str]:
        names = _COLUMNS[self._request.aggregate]
        rows = (
            [
                count.count,
                *(_figure(count, name) for name in names),
                *(render(count.values[label]) for label in self._request.keys),
                "  ".join(_marks(count)),
            ]
            for count in counts
        )
        return table(["count", *names, *self._request.keys, ""], rows, right=range(1 + len(names)))

    def _block(self, count: Count) -> Iterator[str]:
        figures = (f"{name}={_figure(count, name)}" for name in _COLUMNS[self._request.aggregate])
        keys = (f"{label}={render(value)}" for label, value in count.values.items())
        yield "  ".join([hits_text(count.count), *figures, *keys, *_marks(count)])
        if count.call_stack:
            yield from stack_lines(count.call_stack)
        if count.histogram:
            columns = self._output.screen_size()[0] if self._output.is_screen else None
            yield from count.histogram.lines("  ", columns=columns)
        yield ""


def hits_text(count: int) -> str:
    return "1 hit" if count == 1 else f"{count} hits"


def stack_lines(stack: CallStack) -> Iterator[str]:
    yield from (f"    {frame.line()}" for frame in stack.frames)
    if not stack.complete:
        yield "    ... (may be incomplete)"


def _figure(count: Count, name: str) -> str:
    value = getattr(count, name)
    if value is None:
        return "-"
    if count.is_duration:
        return duration_text(value)
    if isinstance(value, float):  # a mean; beyond 2**53 its last digits would be false
        return f"{value:.0f}" if 1000 <= abs(value) < 2**53 else f"{value:.4g}"
    return str(value)


def _marks(count: Count) -> Iterator[str]:
    if count.missing and not count.histogram:
        yield f"[{count.missing} without a value]"
    doubts = {"short": count.may_be_short, "over": count.may_be_over}
    if ways := [way for way, applies in doubts.items() if applies]:
        yield f"[may be {' or '.join(ways)}]"
