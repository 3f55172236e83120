"""The report for a terminal: a table for each event, laid out like that of `perf report`."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bpfload import text
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Event
from bpfload.record.profile import Function, Profile, Stack, Total
from bpfload.record.views import duration
from bpfload.symbols.symbolizer import UNKNOWN

_WAITS_SHOWN = 10
_Place = tuple[str, str, str]


def tables(profile: Profile, totals: Mapping[Stack, Total]) -> Iterator[str]:
    by_event: dict[str, dict[Stack, Total]] = {event.name: {} for event in profile.data.events}
    for stack, total in totals.items():
        by_event.setdefault(stack.event, {})[stack] = total
    yield f"# Total Lost Samples: {profile.lost}"
    for name, stacks in by_event.items():
        if stacks:
            event = profile.event(name)
            yield from map(text.printable, _functions(event, stacks))
            if event.is_off_cpu:
                yield from map(text.printable, _waits(stacks))
            yield ""


def _functions(event: Event, stacks: Mapping[Stack, Total]) -> Iterator[str]:
    own: dict[_Place, Total] = defaultdict(Total)
    beneath: Counter[_Place] = Counter()
    for stack, total in stacks.items():
        places = [_place(stack.comm, f) for f in stack.functions if not f.inlined]
        own[places[0]].add(total)
        for place in set(places):
            beneath[place] += total.period
    whole = sum(total.period for total in stacks.values())
    yield "#"
    yield f"# Samples: {sum(total.samples for total in stacks.values())} of event '{event.name}'"
    yield f"# Event count (approx.): {whole}" + (f" ({duration(whole)})" * event.counts_time)
    yield "#"
    with_callers = bool(event.attr.sample_type & a.CALLCHAIN) or event.is_off_cpu
    rows = []
    for place in sorted(beneath, key=lambda p: (-own[p].period, -beneath[p], p)):
        shares = [own[place].period, *[beneath[place]] * with_callers]
        percents = [f"{100 * share / (whole or 1):.2f}%" for share in shares]
        rows.append([*percents, str(own[place].samples), *place])
    numbers = ["Overhead", *["Children"] * with_callers, "Samples"]
    yield from _columns([*numbers, "Command", "Shared Object", "Symbol"], rows, len(numbers))


def _waits(stacks: Mapping[Stack, Total]) -> Iterator[str]:
    longest = sorted(stacks.items(), key=lambda item: -item[1].period)[:_WAITS_SHOWN]
    rows = [
        [
            duration(total.period), stack.reason or "-", stack.waker or "-", stack.comm,
            " < ".join(function.label for function in stack.functions if not function.inlined),
        ]
        for stack, total in longest
    ]  # fmt: skip
    yield from ("#", "# The stacks that waited longest", "#")
    yield from _columns(["Time", "Reason", "Woken by", "Command", "Stack"], rows, 1)


def _place(comm: str, function: Function) -> _Place:
    symbol = f"[{'k' if function.is_kernel else '.'}] {function.symbol or UNKNOWN}"
    return comm, os.path.basename(function.dso or UNKNOWN), symbol


def _columns(titles: list[str], rows: Sequence[list[str]], numbers: int) -> Iterator[str]:
    """The first `numbers` columns are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    widths[-1] = len(titles[-1])
    for prefix, row in [("# ", titles), ("# ", ["." * w for w in widths])] + [
        ("  ", r) for r in rows
    ]:
        cells = (
            c.rjust(widths[n]) if n < numbers else c.ljust(widths[n]) for n, c in enumerate(row)
        )
        yield (prefix + "  ".join(cells)).rstrip()
