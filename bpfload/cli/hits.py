"""Prints what `bpfload probe` finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from bpfload.cli.output import Output, warn
from bpfload.cli.render import frame_line, frame_row
from bpfload.kernel.attach.gaps import Gap
from bpfload.lang.codec import to_json
from bpfload.lang.source_values import Cut, render
from bpfload.query.evaluate import PATTERN_TEXT
from bpfload.query.expression import Operation, walk
from bpfload.query.request import BoundSite, Request
from bpfload.query.results import Group, Hit, bucket_range
from bpfload.query.stacks import HitStack

_MISSING = "<missing>"


class HitPrinter:
    def __init__(self, output: Output, request: Request, places: Sequence[BoundSite]) -> None:
        self._output, self._request = output, request
        self._sites = Counter(place.name for place in places)
        self._short = [place for place in places if place.site.may_be_short]
        # The probes whose hits may be missing, and of which no row has said so yet.
        self._unsaid = {place.probe for place in self._short}
        self._start: int | None = None
        self._lost = 0

    def hits(self, hits: Sequence[Hit], lost: int) -> None:
        """`lost` is the total so far."""
        show = self._hit_row if self._output.json else self._hit_line
        for hit in hits:
            show(hit)
        if not self._request.counts:
            self._report_lost(lost)
        self._output.flush()

    def finish(self, groups: Sequence[Group], lost: int, undecided: int) -> None:
        request = self._request
        if self._output.json:
            for group in groups:
                self._group_row(group)
        elif request.histogram is None and not request.stacks:
            rows = ([g.total, *map(_shown, g.key.values()), self._mark(g)] for g in groups)
            self._output.table(["count", *request.keys, ""], rows)
        else:
            for group in groups:
                self._group_lines(group)
        self._report_lost(lost)
        self._report_short()
        self._output.flush()
        if lost:
            remedies = ["--max-keys"] if request.counts else []
            remedies += [] if request.counts_in_kernel else ["--buffer-size"]
            warn(f"{lost} hits found no room; try --if, or a larger {' or '.join(remedies)}")
        if undecided:
            self._report_untested(undecided)

    def _report_untested(self, count: int) -> None:
        cause = "a value that it needs was unreadable or missing"
        parts = walk(self._request.condition) if self._request.condition else ()
        if any(isinstance(part, Operation) and part.operator == "~" for part in parts):
            cause += f", or a text went on past the {PATTERN_TEXT} bytes that a pattern sees"
        hits, times = ("1 hit", "once") if count == 1 else (f"{count} hits", f"{count} times")
        message = f"{hits} could not be tested, as --if was neither true nor false {times}: {cause}"
        if self._output.json:
            self._output.gaps([Gap("untested", message, count)])
        else:
            self._output.line(f"[{hits} could not be tested]")
            self._output.flush()
        warn(message)

    def _report_lost(self, total: int) -> None:
        count, self._lost = total - self._lost, total
        if count and self._output.json:
            self._output.row("lost", count=count)
        elif count:
            self._output.line(f"[{count} hits lost]")

    def _report_short(self) -> None:
        for probe in sorted(self._unsaid):
            if self._output.json:
                self._output.row("short", probe=probe)
            else:
                self._output.line(f"[hits of {probe} may be missing]")

    def _doubts(self, short: Sequence[BoundSite], is_over: bool) -> dict[str, bool]:
        """The fields of a row whose count may be off, which `short` may have added to."""
        self._unsaid -= {place.probe for place in short}
        fields = {"may_be_short": bool(short), "may_be_over": is_over}
        return {field: True for field, applies in fields.items() if applies}

    def _group_doubts(self, group: Group) -> dict[str, bool]:
        # A missed hit could have had any key, but for the parts that its site decides.
        short = [place for place in self._short if place.labels.items() <= group.key.items()]
        return self._doubts(short, group.may_be_over)

    def _mark(self, group: Group) -> str:
        ways = [field.removeprefix("may_be_") for field in self._group_doubts(group)]
        return f"[may be {' or '.join(ways)}]" if ways else ""

    def _hit_row(self, hit: Hit) -> None:
        site = hit.place.site
        doubts = self._doubts([hit.place] if site.may_be_short else [], bool(site.may_be_over))
        self._output.row(
            "hit", probe=hit.place.name, pid=hit.pid, tid=hit.tid, time_ns=hit.time_ns,
            args=to_json(hit.values), comm=hit.comm, function=site.function,
            address=site.address, **_extras(hit.values, hit.stack), **doubts,
        )  # fmt: skip

    def _hit_line(self, hit: Hit) -> None:
        if self._start is None:
            self._start = hit.time_ns
        probe, site = hit.place.name, hit.place.site
        task = f"{hit.pid}" if hit.pid == hit.tid else f"{hit.pid}/{hit.tid}"
        words = [f"{(hit.time_ns - self._start) / 1e9:10.6f} {hit.comm}[{task}] {probe}"]
        if self._sites[probe] > 1:
            words.append(f"({site.symbol}+{site.symbol_offset})" if site.caller else f"({site})")
        for fetch in site.fetches:
            value = hit.values[fetch.name]
            absent = "<unreadable>" if fetch.source else "<no value here>"
            words.append(f"{fetch.name}={absent if value is None else render(value)}")
        if site.may_be_over:
            words.append("[may be a false hit]")
        self._output.line(" ".join(words))
        self._stack_lines(hit.stack)

    def _group_row(self, group: Group) -> None:
        fields = _extras(group.key, group.stack) | self._group_doubts(group)
        if self._request.histogram is not None:
            known = sorted(bucket for bucket in group.buckets if bucket is not None)
            ranges = ((*bucket_range(bucket), group.buckets[bucket]) for bucket in known)
            fields["buckets"] = [{"low": low, "high": high, "count": n} for low, high, n in ranges]
            fields["missing"] = group.buckets.get(None, 0)
        self._output.row("count", key=to_json(group.key), count=group.total, **fields)

    def _group_lines(self, group: Group) -> None:
        keys = (f"{label}={_shown(value)}" for label, value in group.key.items())
        words = [f"{group.total} hit{'s' * (group.total != 1)}", *keys, self._mark(group)]
        self._output.line("  ".join(words).rstrip())
        self._stack_lines(group.stack)
        if self._request.histogram is not None:
            known = [bucket for bucket in group.buckets if bucket is not None]
            rows = [(_range_text(*span), group.buckets.get(span[0], 0)) for span in _spans(known)]
            rows += [(_MISSING, group.buckets[None])] if None in group.buckets else []
            self._output.bars(rows)
        self._output.line()

    def _stack_lines(self, stack: HitStack | None) -> None:
        if stack is None:
            return
        for frame in stack.frames:
            self._output.line(f"    {frame_line(frame)}")
        if not stack.complete:
            self._output.line("    ... (may be incomplete)")


def _shown(value: object) -> str:
    return _MISSING if value is None else render(value)


def _spans(buckets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first and last bucket of each row. Empty ones in a run share a row."""
    ordered = sorted(buckets)
    for bucket, following in zip_longest(ordered, ordered[1:]):
        yield bucket, bucket
        if following is not None and following > bucket + 1:
            yield bucket + 1, following - 1


def _range_text(first: int, last: int) -> str:
    low, high = bucket_range(first)[0], bucket_range(last)[1]
    return f"{low}" if low == high else f"{low} .. {high}"


def _extras(values: dict[str, Any], stack: HitStack | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if cut := [name for name, value in values.items() if isinstance(value, Cut)]:
        fields["truncated"] = cut
    if stack is not None:
        fields |= {"stack": list(map(frame_row, stack.frames)), "stack_complete": stack.complete}
    return fields
