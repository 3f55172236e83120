"""Prints what `bpfload probe` finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from bpfload.cli.counts import CountPrinter, hits_text, stack_lines
from bpfload.cli.flood import FLOOD, FloodWriter
from bpfload.cli.output import Output, gap_fields, note
from bpfload.lang import ir
from bpfload.lang.model import Fetch
from bpfload.lang.render import MISSING, render
from bpfload.query.counts import Count, unmarked_probes
from bpfload.query.hits import Hit, HitBatch, Hits
from bpfload.query.layout import SITE_NUMBER
from bpfload.query.request import BoundSite, Request
from bpfload.query.rows import hit_row, untested_gap
from bpfload.query.totals import Interval

if TYPE_CHECKING:
    from bpfload.lang.forms import Steps


class HitPrinter:
    def __init__(
        self, output: Output, request: Request, places: Sequence[BoundSite], top: int | None = None
    ) -> None:
        self._counts = CountPrinter(output, request, top)
        self._output, self._request, self._places = output, request, places
        self._sites = Counter(place.name for place in places)
        self._flood = FloodWriter(output, self._row, self._steps, SITE_NUMBER.offset)
        self._marked: set[str] = set()  # the probes with a hit whose row says "may_be_short"
        self._start: int | None = None
        self._lost = 0

    def hits(self, hits: Hits, lost: int) -> None:
        """`lost` is the total so far."""
        if isinstance(hits, HitBatch) and len(hits) >= FLOOD and hits.shares_names:
            self._flood.write(hits.records, hits.make)
        else:
            self._note_marks(hits)
            self._output.results(map(hit_row, hits), self._hit_lines(hits))
        if not self._request.counts:
            self._report_lost(lost)
        self._output.flush()

    def interval(self, interval: Interval, lost: int) -> None:
        self._counts.interval(interval, lost)
        if not self._output.is_screen:
            self._report_lost(lost)
        self._output.flush()

    def finish(self, totals: Callable[[], Sequence[Count]], lost: int, undecided: int) -> None:
        """Intervals that were appended have shown every hit, and are followed by no totals."""
        request, output = self._request, self._output
        counts = totals() if output.is_screen or not request.interval else []
        if request.interval and output.is_screen:
            output.redraw(["--- in all"])
        self._counts.counts(counts)
        if request.counts and not (counts or request.interval or lost or undecided):
            note("there were no hits to count")
        self._report_lost(lost)
        short = unmarked_probes(self._places, counts[: self._counts.top])
        output.results(
            ({"kind": "short", "probe": probe} for probe in short if probe not in self._marked),
            (f"[hits of {probe} may be missing]" for probe in short),
        )
        output.flush()
        if undecided:
            gap = untested_gap(request, undecided)
            output.result("gap", gap_fields(gap), f"[{hits_text(undecided)} could not be tested]")
            output.flush()

    def _report_lost(self, total: int) -> None:
        count, self._lost = total - self._lost, total
        if count:
            self._output.result("lost", {"count": count}, f"[{count} hits lost]")

    def _note_marks(self, hits: Hits) -> None:
        self._marked.update(hit.place.probe for hit in hits if hit.may_be_short)

    def _row(self, hit: Hit) -> str:
        self._note_marks([hit])
        return self._output.text_of(map(hit_row, [hit]), self._hit_lines([hit]))

    def _steps(self, hit: Hit) -> Steps:
        from bpfload.cli.hit_forms import json_steps, text_steps

        if self._output.is_json:
            return json_steps(hit)
        assert self._start is not None
        return text_steps(hit, self._start, self._title(hit.place), _lack, _ending(hit))

    def _title(self, place: BoundSite) -> str:
        if self._sites[place.name] <= 1:
            return place.name
        from bpfload.formats.elf.demangle import demangle

        site = place.site
        where = f"{demangle(site.symbol or '')}+{site.symbol_offset}" if site.caller else site.label
        where = where.removeprefix(f"{site.function} at ")
        return f"{place.name} ({where})"

    def _hit_lines(self, hits: Hits) -> Iterator[str]:
        for hit in hits:
            if self._start is None:
                self._start = hit.time_ns
            place, values, pid, tid = hit.place, hit.shown, hit.pid, hit.tid
            task, seconds = pid if pid == tid else f"{pid}/{tid}", (hit.time_ns - self._start) / 1e9
            line = f"{seconds:10.6f} {hit.comm}[{task}] {self._title(place)}"
            for fetch in place.site.fetches:
                if (value := values[fetch.name]) is not None:
                    line += f" {fetch.name}={render(value)}"
                else:
                    line += f" {fetch.name}={_lack(fetch)}"
            yield line + _ending(hit)
            if hit.call_stack:
                yield from stack_lines(hit.call_stack)


def _ending(hit: Hit) -> str:
    return " [may be a false hit]" if hit.may_be_over else ""


def _lack(fetch: Fetch) -> str:
    """A hit does not tell an unreadable value from one that is undefined, as x / 0 is."""
    if fetch.source is None:
        return "<no value here>"
    return MISSING if ir.may_be_undefined(fetch.source) else "<unreadable>"
