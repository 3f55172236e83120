"""Says how each return would be probed, without planning any program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from bpfload.lang.kept import CLOCK
from bpfload.lang.model import Site, listed
from bpfload.planner.fexit import reasons_against
from bpfload.sites.code.costs import SiteCost, cost_at, registers_in
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.returns import routed
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class ReturnProbe(NamedTuple):
    kind: Literal["exits", "uretprobe", "fexit", "kretprobe"]
    reason: str = ""  # why it is a kretprobe
    exits: int = 0
    tail_calls: tuple[str, ...] = ()  # the functions whose exits are among those
    may_end_unseen: bool = False
    cost: SiteCost | None = None  # in a program: that of the dearest of a call's probes

    def __str__(self) -> str:
        if self.kind != "exits":
            return f"the kernel's {self.kind}" + (f", as {self.reason}" if self.reason else "")
        text = "1 exit" if self.exits == 1 else f"{self.exits} exits"
        text += f", with those of {listed(self.tail_calls)}" if self.tail_calls else ""
        return text + ("; a tail call may end out of sight" if self.may_end_unseen else "")


def return_probes(sites: Sequence[Site], target: Target) -> list[ReturnProbe | None]:
    """One for each site, if it is a return. They are taken to be probed together.

    Unless the target names a process, they are taken to be probed in a command.
    """
    library, returns = library_of(target), [site for site in sites if site.is_return]
    arch = target.arch
    reasons = iter(reasons_against([site for site in returns if not site.binary], target))

    def function_of(site: Site) -> NativeFunction:
        return NativeFunction(library.text(site.binary or ""), site.address)

    forced = {function_of(site): site.force for site in returns if site.binary}
    timed = {function_of(site) for site in returns if site.binary and CLOCK in site.kept}
    by_kernel, route = routed(
        target,
        forced,
        abroad=True,
        prefers_exits=any(s.marks for s in returns),
        timed=timed,
        is_launched=not target.pid,
    )

    def described(site: Site) -> ReturnProbe:
        if not site.binary:
            return ReturnProbe("kretprobe" if (reason := next(reasons)) else "fexit", reason)
        if (function := function_of(site)) in by_kernel:
            cost = cost_at(function, target, lambda m: not site.force and m.keeps_return(arch))
            return ReturnProbe("uretprobe", cost=cost)
        reached = route.reached_by(function)
        exits = {(each.text, at) for each in reached for at in library.body(each).returns}
        names = tuple(map(str, reached[1:]))
        on_entry, at_exit = (
            registers_in(site.kept),
            registers_in(f.source for f in site.all_fetches),
        )
        cost = cost_at(function, target, lambda m: m.can_restore({*on_entry, *arch.preserved}))
        costs = (
            cost_at(NativeFunction(*at), target, lambda m: m.can_restore(at_exit)) for at in exits
        )
        cost = next((each for each in costs if each and each.kind == "stepped"), cost)
        return ReturnProbe("exits", "", len(exits), names, route.is_open(function), cost)

    return [described(site) if site.is_return else None for site in sites]
