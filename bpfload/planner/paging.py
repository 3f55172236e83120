"""Brings in the pages that a probe's arguments lie on, for a program that may not wait for them.

A program that uses a perf buffer or a stack map cannot be sleepable. So a second one, which is,
reads the same arguments just before it, and throws them away.
"""

from __future__ import annotations

from collections.abc import Callable

from bpfload.formats.abi.arch import Arch
from bpfload.lang import ir
from bpfload.lang.codegen import generate
from bpfload.lang.delivery import Slot, deliver
from bpfload.lang.model import Fetch, Site
from bpfload.objects.hooks import Point
from bpfload.objects.spec import BPF_F_SLEEPABLE
from bpfload.planner import sleeping
from bpfload.planner.drafts import Draft, DraftPlan, own_draft

_BUFFER = 256  # bytes read of each value


def add_pagers(plan: DraftPlan, usdt_site: Callable[[Point], Site | None] | None) -> None:
    """`usdt_site` tells what the program at a USDT probe reads by generated code."""
    drafts = []
    for draft in plan.drafts:
        pagers: dict[object, Draft] = {}
        is_served = draft.kind.flags & BPF_F_SLEEPABLE or draft.is_internal
        for point, named in () if is_served else draft.points:
            site = (usdt_site and usdt_site(point)) or named
            if site and _reads_memory(site) and sleeping.can_sleep(plan.target):
                key = tuple(fetch.location for fetch in site.all_fetches)
                if key not in pagers:
                    pagers[key] = _pager(draft, site, plan.target.arch)
                pagers[key].points.append((point, named))
        drafts += [*pagers.values(), draft]
    plan.drafts = drafts


def _reads_memory(site: Site) -> bool:
    sources = (fetch.source for fetch in site.all_fetches if fetch.source is not None)
    reads = (node for source in sources for node in ir.nodes(source))
    return bool(site.binary) and any(
        isinstance(node, ir.Load | ir.Copy | ir.CString) for node in reads
    )


def _pager(draft: Draft, site: Site, arch: Arch) -> Draft:
    end = ir.Return(ir.Const(0), "nothing for perf to record")
    body = *map(_reading, site.all_fetches), end
    code = generate(body, arch, part="prologue", may_sleep=True).listing
    kind = draft.kind._replace(flags=BPF_F_SLEEPABLE)
    return own_draft(code.function(f"{draft.program.name}.pages"), draft.program.section, kind, [])


def _reading(fetch: Fetch) -> ir.Statement:
    buffer = ir.Buffer("a buffer that is thrown away", 8 if fetch.type.is_scalar else _BUFFER)
    return ir.Block(
        fetch.name, (ir.Allot(buffer), *deliver([fetch], [Slot(0, buffer.size)], buffer))
    )
