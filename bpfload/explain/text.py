"""A plan as text: each program's sites, and then its instructions with their reasons."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from bpfload.asm.encoding import positions
from bpfload.asm.insn import Insn, SourceLine
from bpfload.asm.printer import format_labelled, renumber_labels, unique_labels
from bpfload.asm.refs import MapRef, MapValueRef, Poison
from bpfload.formats.tracepoints import fields_of
from bpfload.lang.model import Site
from bpfload.planner import trackers
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.plan import Attachment, Plan, PlannedProgram
from bpfload.planner.support import SupportProgram

PARTS = {
    "guard": "scope guard",
    "calls": "pending calls",
    "prologue": "prologue",
    "body": "your code",
    "probe": "the probe's code",
    "drops": "drop counter",
    "owners": "note of the stack's owner",
    "cookie": "the site's cookie",
    "moved": "registers from before the move",
    "support": "bpfload's code",
    "meter": "count of runs, for the budget",
    "timer": "timing of this run, for the budget",
}
# For each slot of a program, lines to show beneath its instruction.
Annotations = Mapping[int, Sequence[str]]


def explain(
    plan: Plan, annotations: Mapping[int, Annotations], support: bool = False
) -> Iterator[str]:
    """`annotations` go by the index in `shown`. `support` asks for those programs' code too."""
    yield f"{plan.spec.path}, for {plan.target.arch.name}"
    yield from (f"assuming {assumption}" for assumption in plan.assumptions)
    firsts: dict[str, int] = {}
    for index, program in enumerate(plan.programs):
        first = firsts.setdefault(program.name, index)
        yield ""
        yield from _heading(plan, index, first)
        same_as = first + 1 if first != index and index not in annotations else None
        yield from _listing(program, annotations.get(index, {}), same_as)
    supporting = list(support_programs(plan))
    if supporting and not support:
        yield ""
        yield "These programs support the session. --support shows their instructions."
    for index, (program, point, purpose) in enumerate(supporting, len(plan.programs)):
        yield ""
        yield f"support program: {program.name} ({_kind(program)})"
        yield f"  purpose  {purpose}"
        yield from [f"  site     {point}"] if point else []
        yield from _listing(program, annotations.get(index, {}), None) if support else ()


def support_programs(plan: Plan) -> Iterator[SupportProgram]:
    """The programs that the guard, the uprobes' keeper and the search for containers may load."""
    target = plan.target
    if plan.scope == "process" and SCOPE_MAP in plan.maps:
        yield from (forks := list(trackers.typed_forks(target)))
        if not forks and (description := target.tracepoint_format(*trackers.NEW_TASK)):
            yield trackers.untyped_fork(target, fields_of(description))
        yield trackers.exec_tracker(target)
        if target.has("global_pids") is False:
            yield from filter(None, (trackers.own_pid(target), trackers.task_pids(target)))
    if plan.defines_uprobes:
        from bpfload.planner.newcomers import watchers  # it needs the code generator

        yield from watchers(target, plan.scope)
    if plan.scope != "process" and plan.binaries:
        from bpfload.planner.launches import launch_watcher

        yield from filter(None, [launch_watcher(plan)])


def shown(plan: Plan, support: bool) -> list[PlannedProgram]:
    """The programs whose instructions are shown."""
    return [*plan.programs, *(each.program for each in support_programs(plan) if support)]


def reason(insn: Insn) -> str:
    ref = insn.ref
    if isinstance(ref, Poison):
        return insn.why or f"{ref.what}: an error only if the verifier reaches it"
    if insn.why or not isinstance(ref, MapRef | MapValueRef):
        return insn.why
    return "a map" if isinstance(ref, MapRef) else f"an address in {ref.map}"


def source_text(source: SourceLine) -> str:
    return f"{source.place}  {' '.join(source.text.split())}"


def _listing(
    program: PlannedProgram, annotations: Annotations, same_as: int | None
) -> Iterator[str]:
    insns = renumber_labels(program.insns)
    names = unique_labels(insns)
    firsts = accumulate((len(function.insns) for function in program.functions), initial=0)
    callees = {first: f.name for first, f in zip(firsts, program.functions, strict=False) if first}
    part, last_source = "", None
    for index, (slot, insn) in enumerate(zip(positions(insns), insns, strict=False)):
        if insn.part != part or index in callees:
            part = insn.part
            yield ""
            yield f"  -- {PARTS[part]}" + (f": {callees[index]}()" if index in callees else "")
        yield from (f"  {names[label]}:" for label in insn.labels)
        if part == "body" and same_as:
            yield f"        as in program {same_as}"
            return
        if insn.source and insn.source.line and insn.source[:2] != last_source:
            last_source = insn.source[:2]
            yield f"        # {source_text(insn.source)}"
        code, why = format_labelled(insn, names), reason(insn)
        yield f"  {slot:4}  {code:<34}  # {why}" if why else f"  {slot:4}  {code}"
        yield from (f"          {line}" for line in annotations.get(slot, ()))


def _heading(plan: Plan, index: int, first: int) -> Iterator[str]:
    program = plan.programs[index]
    attachments = [a for a in plan.attachments if a.program == index]
    yield f"program {index + 1}: {program.name} ({_kind(program)})"
    yield f"  section  {program.section}"
    for attachment in attachments:
        yield from _site(attachment)
    for (name, slot), called in plan.tail_calls.items():
        if called == index:
            yield f"  called   through {name}[{slot}], so it has no guard and no prologue"
    if not attachments and program.name in plan.unattached:
        yield f"  unattached: {plan.unattached[program.name]}"
    if len(attachments) > 1:
        fetches = any(a.site and a.site.fetches for a in attachments)
        why = "each argument is fetched in the same way" if fetches else "nothing is fetched"
        yield f"  shared   by these {len(attachments)} sites, as {why} at all of them"
    if attachments and first != index:
        others = [a for a in plan.attachments if a.program == first]
        yield f"  apart    from program {first + 1}, as {_difference(attachments[0], others[0])}"


def _kind(program: PlannedProgram) -> str:
    kinds = (program.prog_type, program.attach_type)
    return ", ".join(kind.name.lower() for kind in kinds if kind is not None)


def _site(attachment: Attachment) -> Iterator[str]:
    site = attachment.site
    if site is None:
        yield f"  site     {attachment.point}"
        return
    line = f", {site.file.rpartition('/')[2]}:{site.line}" if site.file and site.line else ""
    owner = site.binary.removeprefix(os.getcwd() + os.sep) if site.binary else site.module
    yield f"  site     {site}{'%return' if site.is_return else ''}{line}" + (
        f", in {owner}" if owner else ""
    )
    for fetch in site.all_fetches:
        place = fetch.location or f"missing, as {fetch.reason}"
        yield f"             {fetch.name} ({fetch.type}): {place}"


def _difference(here: Attachment, there: Attachment) -> str:
    for name, place in _places(here.site).items():
        if (other := _places(there.site).get(name, "not fetched")) != place:
            return f"{name} is {place} here, and {other} there"
    return "its hook or its generated code differs"


def _places(site: Site | None) -> dict[str, str]:
    fetches = site.all_fetches if site else ()
    return {f.name: f"at {f.location}" if f.location else "missing" for f in fetches}
