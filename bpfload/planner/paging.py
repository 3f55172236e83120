"""Brings in the pages that a probe's arguments lie on, for a program that may not wait for them.

A program that uses a perf buffer or a stack map cannot be sleepable. So a second one, which is,
reads the same arguments just before it, and throws them away.
"""

from __future__ import annotations

from collections.abc import Callable

from bpfload.asm.builder import FP, R0, R1, R6, Listing
from bpfload.formats.abi.arch import Arch
from bpfload.lang.codegen import Slot, emit_fetches
from bpfload.lang.ir import Copy, CString, Load, nodes
from bpfload.lang.model import Site
from bpfload.objects.hooks import Point
from bpfload.objects.spec import BPF_F_SLEEPABLE
from bpfload.planner import sleeping
from bpfload.planner.drafts import Draft, DraftPlan, own_draft
from bpfload.planner.plan import Plan

_BUFFER = 256  # bytes read of each value


def extend(plan: Plan) -> Plan:
    """The planner has added the pagers already. This goes with its last caller."""
    return plan


def add_pagers(plan: DraftPlan, usdt_site: Callable[[Point], Site | None] | None) -> None:
    """`usdt_site` tells what the program at a USDT probe reads by generated code."""
    drafts = []
    for draft in plan.drafts:
        pagers: dict[object, Draft] = {}
        is_served = draft.kind.flags & BPF_F_SLEEPABLE or draft.is_internal
        for point, named in () if is_served else draft.points:
            site = (usdt_site and usdt_site(point)) or named
            if site and _reads_memory(site) and sleeping.can_sleep(plan.target):
                key = tuple(fetch.location for fetch in site.fetches)
                if key not in pagers:
                    pagers[key] = _pager(draft, site, plan.target.arch)
                pagers[key].points.append((point, named))
        drafts += [*pagers.values(), draft]
    plan.drafts = drafts


def _reads_memory(site: Site) -> bool:
    sources = (fetch.source for fetch in site.fetches if fetch.source is not None)
    reads = (node for source in sources for node in nodes(source))
    return bool(site.binary) and any(isinstance(node, Load | Copy | CString) for node in reads)


def _pager(draft: Draft, site: Site, arch: Arch) -> Draft:
    a = Listing("prologue")
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    slots = [Slot(-_BUFFER, 8 if fetch.type.is_scalar else _BUFFER) for fetch in site.fetches]
    emit_fetches(a, site._replace(may_sleep=True), arch, slots, FP, _BUFFER)
    a.mov(R0, 0, why="nothing for perf to record")
    a.exit(why="the pages are in")
    kind = draft.kind._replace(flags=BPF_F_SLEEPABLE)
    return own_draft(a.function(f"{draft.program.name}.pages"), draft.program.section, kind, [])
