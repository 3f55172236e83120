"""Brings in the pages that a probe's arguments lie on, for a program that may not wait for them.

A program that uses a perf buffer or a stack map cannot be sleepable. So a second one, which is,
reads the same arguments just before it, and throws them away.
"""

from __future__ import annotations

from collections.abc import Callable

from bpfload.asm.builder import FP, R0, R1, R6, Listing
from bpfload.asm.insn import Function
from bpfload.lang.codegen import Slot, emit_fetches
from bpfload.lang.ir import Copy, CString, Load, nodes
from bpfload.lang.model import Site
from bpfload.objects.spec import BPF_F_SLEEPABLE
from bpfload.planner import sleeping
from bpfload.planner.plan import Attachment, Plan, PlannedProgram
from bpfload.planner.program import finish

_BUFFER = 256  # bytes read of each value


def extend(plan: Plan, site_of: Callable[[Attachment], Site | None] = lambda a: a.site) -> Plan:
    """At one address, programs run in the plan's order, so the new ones come first."""
    programs, attachments = list[PlannedProgram](), []
    pagers: dict[object, int] = {}
    for attachment in plan.attachments:
        program, site = plan.programs[attachment.program], site_of(attachment)
        can_wait = program.flags & BPF_F_SLEEPABLE
        if site and not (can_wait or program.is_internal) and _reads_memory(site):
            key = attachment.program, *(fetch.location for fetch in site.fetches)
            if key not in pagers:
                pagers[key] = len(programs)
                programs.append(_pager(program, site, plan))
            attachments.append(attachment._replace(program=pagers[key]))
    if not pagers or not sleeping.can_sleep(plan.target):
        return plan
    moved = (old._replace(program=old.program + len(programs)) for old in plan.attachments)
    return plan._replace(
        programs=(*programs, *plan.programs),
        attachments=(*moved, *attachments),
        tail_calls={slot: number + len(programs) for slot, number in plan.tail_calls.items()},
    )


def _reads_memory(site: Site) -> bool:
    sources = (fetch.source for fetch in site.fetches if fetch.source is not None)
    reads = (node for source in sources for node in nodes(source))
    return bool(site.binary) and any(isinstance(node, Load | Copy | CString) for node in reads)


def _pager(program: PlannedProgram, site: Site, plan: Plan) -> PlannedProgram:
    a = Listing("prologue")
    a.include(insn for insn in program.functions[0].insns if insn.part == "guard")
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    slots = [Slot(-_BUFFER, 8 if fetch.type.is_scalar else _BUFFER) for fetch in site.fetches]
    emit_fetches(a, site._replace(may_sleep=True), plan.target.arch, slots, FP, _BUFFER)
    a.mov(R0, 0, why="nothing for perf to record")
    a.exit(why="the pages are in")
    name = f"{program.name}.pages"
    return finish(
        name, [Function(name, tuple(a))], program.prog_type, program.attach_type,
        flags=BPF_F_SLEEPABLE, section=program.section,
    )._replace(is_internal=True)  # fmt: skip
