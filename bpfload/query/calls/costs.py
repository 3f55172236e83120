"""Estimates what each event of a tree costs the traced program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from bpfload.kernel.attach.sites import LoadedSite
from bpfload.objects.hooks import Uprobe
from bpfload.query.calls.coder import TreeCoder
from bpfload.query.calls.roles import Step
from bpfload.tuples import NamedTuple


class EventCosts(NamedTuple):
    """Nanoseconds. Traps differ tenfold, by the instruction on which a probe has landed."""

    programs: float = 0  # for any event
    traps: Mapping[int, int] = {}  # by the number of its site
    call: float = 0  # for an entry and its return, on average over the functions


def event_costs(
    coder: TreeCoder, uprobes: Iterable[tuple[LoadedSite, int]], programs_ns: float
) -> EventCosts:
    """Each of the `uprobes` comes with the cost of its trap."""
    landings, exits = dict[object, object](), Counter[object]()
    unpaid, traps = dict[object, int](), Counter[int]()
    for loaded, cost in uprobes:
        point, site = loaded.point, loaded.site
        assert isinstance(point, Uprobe)
        if site and site.is_return:  # its event does not tell by which exit a call has left
            function = site.binary, site.file_offset
            exits[function] = max(exits[function], cost)
        else:
            landings[point.named_place] = point.path, point.file_offset
            unpaid[point.path, point.file_offset] = cost
    places, roles = [(site.binary, site.file_offset) for site in coder.sites], coder.roles
    # Of the events at one instruction, the first pays.
    for number in sorted(range(len(roles)), key=lambda n: roles[n].step):
        step = roles[number].step
        if step is Step.RETURN:
            traps[number] = exits[places[number]]
        elif step is not Step.JUMPED_TO:
            # A return needs a probe on the first instruction, though the entry may lie further in.
            own = places[number : number + (2 if step is Step.ENTRY else 1)]
            traps[number] = sum(unpaid.pop(landings.get(place), 0) for place in own)
    calls = [traps[n] + traps[n + 1] for n, role in enumerate(roles) if role.step is Step.ENTRY]
    return EventCosts(programs_ns, traps, 2 * programs_ns + sum(calls) / len(calls))
