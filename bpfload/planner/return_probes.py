"""Says how each return would be probed, without planning any program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from bpfload.lang.model import Site, listed
from bpfload.target import Target


class ReturnProbe(NamedTuple):
    kind: Literal["exits", "uretprobe", "fexit", "kretprobe"]
    reason: str = ""  # why it is a kretprobe
    exits: int = 0
    tail_calls: tuple[str, ...] = ()  # the functions whose exits are among those
    may_end_unseen: bool = False

    def __str__(self) -> str:
        if self.kind != "exits":
            return f"the kernel's {self.kind}" + (f", as {self.reason}" if self.reason else "")
        text = f"{self.exits} exit{'s' * (self.exits != 1)}"
        text += f", with those of {listed(self.tail_calls)}" if self.tail_calls else ""
        return text + ("; a tail call may end out of sight" if self.may_end_unseen else "")


def return_probes(sites: Sequence[Site], target: Target) -> list[ReturnProbe | None]:
    """One for each site, if it is a return. They are taken to be probed together."""
    in_kernel = [site for site in sites if site.is_return and not site.binary]
    in_programs = [site for site in sites if site.is_return and site.binary]
    kernel = iter(_in_kernel(in_kernel, target) if in_kernel else ())
    programs = iter(_in_programs(in_programs, target) if in_programs else ())
    return [next(programs if s.binary else kernel) if s.is_return else None for s in sites]


def _in_kernel(sites: Sequence[Site], target: Target) -> list[ReturnProbe]:
    from bpfload.planner.fexit import kretprobe_reasons

    reasons = kretprobe_reasons(sites, target)
    return [ReturnProbe("kretprobe" if reason else "fexit", reason) for reason in reasons]


def _in_programs(sites: Sequence[Site], target: Target) -> list[ReturnProbe]:
    from bpfload.sites.code.library import NativeFunction, library_of
    from bpfload.sites.code.returns import routed

    library = library_of(target)
    functions = [NativeFunction(library.text(site.binary or ""), site.address) for site in sites]
    forced = {function: site.force for function, site in zip(functions, sites, strict=True)}
    by_kernel, route = routed(target, forced, abroad=True)

    def described(function: NativeFunction) -> ReturnProbe:
        if function in by_kernel:
            return ReturnProbe("uretprobe")
        reached = route.reached_by(function)
        exits = {(each.text, at) for each in reached for at in library.body(each).returns}
        names = tuple(map(str, reached[1:]))
        return ReturnProbe("exits", "", len(exits), names, route.is_open(function))

    return list(map(described, functions))
