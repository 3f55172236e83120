"""Puts fentry in place of a query's kprobes, wherever it gives the same values.

It costs less, and it also runs where a kprobe is skipped because another BPF program is running.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from bpfload.lang.model import Site
from bpfload.planner.drafts import DraftPlan
from bpfload.planner.fexit import divided, reasons_against
from bpfload.planner.trampolines import Trampolines
from bpfload.target import Target
from bpfload.tuples import NamedTuple

MOST_ENTRIES = 32  # the kernel takes twice as long to remove one as to remove a kprobe


class EntryProbe(NamedTuple):
    kind: Literal["fentry", "kprobe"]
    reason: str = ""  # why it is a kprobe

    def __str__(self) -> str:
        return f"the kernel's {self.kind}" + (f", as {self.reason}" if self.reason else "")


def entry_probes(sites: Sequence[Site], target: Target) -> list[EntryProbe | None]:
    """One for each site, if it is in the kernel's code and no return."""
    entries = [site for site in sites if site.is_kprobe]
    reasons = iter(reasons_against(entries, target, MOST_ENTRIES))

    def described(reason: str) -> EntryProbe:
        return EntryProbe("kprobe" if reason else "fentry", reason)

    return [described(next(reasons)) if site.is_kprobe else None for site in sites]


def prefer_fentry(plan: DraftPlan) -> None:
    trampolines, drafts = Trampolines(plan.target), []
    for draft in plan.drafts:
        points = {point for point, site in draft.points if site and site.by_fentry}
        drafts += divided(draft, points, plan, trampolines)
    plan.drafts = drafts
