"""The report for a terminal: a table for each event, laid out like that of `perf report`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from bpfload import text
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Event
from bpfload.record.profile import (
    Profile,
    ProfileFunction,
    ProfileStack,
    Total,
    without_interpreter,
)
from bpfload.record.views import by_event, duration, views
from bpfload.stacks.symbolizer import UNKNOWN
from bpfload.table import Columns

_WAITS_SHOWN, _NOTABLE_SHARE = 10, 0.05
_Place = tuple[str, str, str]


def tables(
    profile: Profile, totals: Mapping[ProfileStack, Total], top: int | None = None
) -> Iterator[str]:
    """`top` limits the rows of each table of functions."""
    yield f"# Total Lost Samples: {profile.lost}"
    for view in views(profile, totals):
        off = sum(weight for stack, weight in view.weights.items() if stack.event in view.waits)
        if off and (on := sum(view.weights.values()) - off):
            yield f"# Time on the CPU: {duration(on)}; off it: {duration(off)}"
    for name, stacks in by_event(profile, totals).items():
        event = profile.event(name)
        yield from map(text.printable, _heading(event, stacks))
        if any(function.language for stack in stacks for function in stack.functions):
            yield from ("# Python lines, each with the native code that it calls", "#")
            yield from map(text.printable, _functions(event, stacks, top, only_python=True))
            yield from ("#", "# All functions", "#")
        yield from map(text.printable, _functions(event, stacks, top))
        yield from map(text.printable, _waits(stacks) if event.is_off_cpu else _nameless(stacks))
        yield ""


def _heading(event: Event, stacks: Mapping[ProfileStack, Total]) -> Iterator[str]:
    whole = sum(total.period for total in stacks.values())
    yield "#"
    yield f"# Samples: {sum(total.samples for total in stacks.values())} of event '{event.name}'"
    time = f" ({duration(whole)})" if event.counts_time else ""
    yield f"# Event count (approx.): {whole}{time}"
    yield "#"


def _functions(
    event: Event, stacks: Mapping[ProfileStack, Total], top: int | None, only_python: bool = False
) -> Iterator[str]:
    own: dict[_Place, Total] = defaultdict(Total)
    beneath: Counter[_Place] = Counter()
    for stack, total in stacks.items():
        shown = (f for f in stack.functions if (f.language if only_python else not f.inlined))
        if places := [_place(stack.comm, function) for function in shown]:
            own[places[0]].add(total)
        for place in set(places):
            beneath[place] += total.period
    whole = sum(total.period for total in stacks.values())
    with_callers = bool(event.attr.sample_type & a.CALLCHAIN) or event.is_off_cpu
    rows = []
    for place in sorted(beneath, key=lambda p: (-own[p].period, -beneath[p], p))[:top]:
        shares = [own[place].period, beneath[place]] if with_callers else [own[place].period]
        percents = [f"{100 * share / (whole or 1):.2f}%" for share in shares]
        rows.append([*percents, str(own[place].samples), *place])
    numbers = ["Overhead", "Children", "Samples"] if with_callers else ["Overhead", "Samples"]
    yield from _columns([*numbers, "Command", "Shared Object", "Symbol"], rows, len(numbers))
    if len(rows) < len(beneath):
        yield f"# {len(beneath) - len(rows)} more rows: --top 0 shows all"


def _nameless(stacks: Mapping[ProfileStack, Total]) -> Iterator[str]:
    """Names the files whose missing symbols hide much of the profile."""
    hidden: Counter[str] = Counter()
    for stack, total in stacks.items():
        leaf = stack.functions[0]
        if leaf.symbol is None and leaf.build_id and leaf.dso and leaf.dso.startswith("/"):
            hidden[leaf.dso] += total.period
    whole = sum(total.period for total in stacks.values()) or 1
    for path, period in hidden.most_common():
        if period / whole >= _NOTABLE_SHARE:
            yield f"# {period / whole:.0%} has no symbol in {path}: install its debug package"


def _waits(stacks: Mapping[ProfileStack, Total]) -> Iterator[str]:
    longest = sorted(stacks.items(), key=lambda item: -item[1].period)[:_WAITS_SHOWN]
    rows = [
        [
            duration(total.period), stack.reason or "-", stack.waker or "-", stack.comm,
            " < ".join(_callers(stack)),
        ]
        for stack, total in longest
    ]  # fmt: skip
    yield from ("#", "# The stacks that waited longest", "#")
    yield from _columns(["Time", "Reason", "Woken by", "Command", "Stack"], rows, 1)


def _callers(stack: ProfileStack) -> Iterator[str]:
    """Nameless frames of one file that follow each other are shown once, and CPython's never."""
    for function, run in groupby(f for f in without_interpreter(stack.functions) if not f.inlined):
        yield from [function.label] * (len(list(run)) if function.symbol else 1)


def _place(comm: str, function: ProfileFunction) -> _Place:
    if function.language:
        return comm, function.file_name, f"[py] {function.label}"
    symbol = f"[{'k' if function.is_kernel else '.'}] {function.symbol or UNKNOWN}"
    return comm, function.file_name or UNKNOWN, symbol


def _columns(titles: list[str], rows: Sequence[list[str]], numbers: int) -> Iterator[str]:
    """The first `numbers` columns are aligned to the right."""
    columns = Columns(map(len, titles), right=range(numbers))
    for row in rows:
        columns.widen(row)
    columns.widths[-1] = len(titles[-1])
    yield "# " + columns.line(titles)
    yield "# " + columns.line("." * width for width in columns.widths)
    yield from ("  " + columns.line(row) for row in rows)
