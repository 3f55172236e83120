"""Groups a recording's events into views whose samples can be added up."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload import text
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Event
from bpfload.record.profile import Profile, ProfileStack, Total
from bpfload.tuples import NamedTuple

_SECOND = 10**9


class View(NamedTuple):
    title: str
    in_nanoseconds: bool
    weights: dict[ProfileStack, int]
    waits: frozenset[str] = frozenset()  # the events that are off-CPU time


def by_event(
    profile: Profile, totals: Mapping[ProfileStack, Total]
) -> dict[str, dict[ProfileStack, Total]]:
    """The events that have samples, in the recording's order."""
    found: dict[str, dict[ProfileStack, Total]] = {event.name: {} for event in profile.data.events}
    for stack, total in totals.items():
        found.setdefault(stack.event, {})[stack] = total
    return {name: stacks for name, stacks in found.items() if stacks}


def views(profile: Profile, totals: Mapping[ProfileStack, Total]) -> list[View]:
    """One for each event; but time off the CPU joins the first event that tells time on it."""
    stacks = by_event(profile, totals)
    events = list(map(profile.event, stacks))
    # Where perf wrote a second off-CPU event, its waits are among the totals of the first.
    off = min((e for e in events if e.is_off_cpu), key=lambda e: e.name, default=None)
    on = next((e for e in events if not e.is_off_cpu and _tells_time(e)), None)
    groups = [[on, off]] if on and off else [[off]] if off else []
    groups += [[e] for e in events if not e.is_off_cpu and not (off and e is on)]
    return [_view(group, stacks) for group in groups]


def _tells_time(event: Event) -> bool:
    sampled_evenly = event.attr.flags & a.FREQ and event.attr.period
    return event.counts_time or bool(sampled_evenly and event.attr[:2] == (a.HARDWARE, a.CYCLES))


def _view(group: list[Event], stacks: Mapping[str, Mapping[ProfileStack, Total]]) -> View:
    weights = {}
    for event in group:
        estimate = len(group) > 1 and not event.counts_time
        for stack, total in stacks[event.name].items():
            weight = total.samples * _SECOND // event.attr.period if estimate else total.period
            weights[stack] = weight
    title = " and ".join(event.name for event in group)
    waits = frozenset(event.name for event in group if event.is_off_cpu)
    return View(title, group[-1].counts_time, weights, waits)


def wait_label(stack: ProfileStack) -> str:
    return f"[off-cpu: {stack.reason}]" if stack.reason else "[off-cpu]"


def folded(all_views: list[View]) -> list[str]:
    """A line for each stack, outermost frame first, as flamegraph.pl and speedscope read them."""
    sums: dict[str, int] = {}
    for view in all_views:
        for stack, weight in view.weights.items():
            names = [view.title] if len(all_views) > 1 else []
            names += [stack.comm, *(function.label for function in reversed(stack.functions))]
            if stack.event in view.waits:
                names.append(wait_label(stack))
            line = text.printable(";".join(name.replace(";", ":") for name in names))
            sums[line] = sums.get(line, 0) + weight
    return [f"{line} {weight}" for line, weight in sorted(sums.items())]


def duration(nanoseconds: int) -> str:
    if nanoseconds >= _SECOND:
        return f"{nanoseconds / _SECOND:.3f} s"
    return f"{nanoseconds / 1e6:.3f} ms"
