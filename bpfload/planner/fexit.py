"""Turns programs at the returns of kernel functions into fexit programs.

A kretprobe follows only so many unfinished calls, and drops the rest; fexit follows them all. Its
context is not a pt_regs, so what a program asks of ctx is rewritten to give the same answers. A
program that needs more than fexit can give stays a kretprobe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from bpfload.asm import opcodes as op
from bpfload.asm.builder import R0, R3, R4, U64, Listing, Register, Width, expanded
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.refs import FunctionRef, Label, MapRef
from bpfload.formats.abi.bpf import AttachType, MapType, ProgType
from bpfload.formats.abi.flags import BPF_F_USER_STACK
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.lowering import SCRATCH_MAP
from bpfload.lang.model import Site
from bpfload.objects.hooks import Kprobe, Point
from bpfload.objects.spec import SectionKind
from bpfload.planner.context import ContextUse, Read, context_use
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.points import point_of
from bpfload.planner.trampolines import NoTrampoline, Trampoline, Trampolines
from bpfload.target import Target

# Each takes a program and a trampoline of its own, which the kernel is slow to add and to remove.
MOST_FUNCTIONS = 200
_KINDS = (None, AttachType.TRACE_KPROBE_MULTI)
_STACK_FLAGS: dict[int | None, Register] = {Helper.get_stack: R4, Helper.get_stackid: R3}
_ATTACH = {"fentry": AttachType.TRACE_FENTRY, "fexit": AttachType.TRACE_FEXIT}


def prefer_fexit(plan: DraftPlan) -> None:
    """Put fexit in place of each kretprobe that it can stand for."""
    symbols = {point.symbol for draft in plan.drafts for point in _kretprobes(draft)}
    if 0 < len(symbols) <= MOST_FUNCTIONS and plan.target.fexit_frames() is not None:
        trampolines = Trampolines(plan.target)
        plan.drafts = [
            new
            for draft in plan.drafts
            for new in divided(draft, set(_kretprobes(draft)), plan, trampolines)
        ]


def reasons_against(sites: Sequence[Site], target: Target, most: int = MOST_FUNCTIONS) -> list[str]:
    """For each site, why it needs a kprobe or a kretprobe; "" where fentry or fexit serves."""
    if len({site.symbol for site in sites if not site.symbol_offset}) > most:
        return [f"more than {most} functions are probed"] * len(sites)
    trampolines = Trampolines(target)

    def reason(site: Site) -> str:
        sources = tuple(fetch.source for fetch in site.all_fetches)
        found = _place(point_of(site), sources, site, trampolines)
        return found.reason if isinstance(found, NoTrampoline) else ""

    return list(map(reason, sites))


def divided(
    draft: Draft, wanted: Container[Point], plan: DraftPlan, trampolines: Trampolines
) -> list[Draft]:
    """Give a draft for each wanted point that can have a trampoline, and one for the others."""
    use = context_use(draft.functions) if wanted else None
    if use is None or not _can_move(draft, use, plan):
        return [draft]
    moved, left = [], []
    for point, site in draft.points:
        place = _place(point, (), site, trampolines, use) if point in wanted else None
        if isinstance(place, Trampoline):
            single = draft._replace(points=[(point, site)])
            moved.append(_on_trampoline(single, use, place, plan.target))
        else:
            left.append((point, site))
    return [draft._replace(points=left), *moved] if left else moved


def _kretprobes(draft: Draft) -> Iterator[Kprobe]:
    points = (point for point, _ in draft.points if draft.kind.attach_type in _KINDS)
    return (point for point in points if isinstance(point, Kprobe) and point.is_return)


def _place(
    point: Point,
    values: Any,
    site: Site | None,
    trampolines: Trampolines,
    use: ContextUse | None = None,
) -> Trampoline | NoTrampoline:
    """A return that needs values from its entry can have fexit only if that can have fentry."""
    assert isinstance(point, Kprobe)
    if site and site.force:
        return NoTrampoline("force=yes asks for it")
    found = trampolines.at(point, values, use.reads.values() if use else ())
    if isinstance(found, NoTrampoline) or not (site and site.kept):
        return found
    entry = trampolines.at(point._replace(is_return=False), site.kept)
    return entry if isinstance(entry, NoTrampoline) else found


def _on_trampoline(draft: Draft, use: ContextUse, place: Trampoline, target: Target) -> Draft:
    """Write a kprobe's program anew for the trampoline of its only point."""
    ((point, site),) = draft.points
    assert isinstance(point, Kprobe)
    depths = _call_depths(draft.functions)

    def translated(function: str, index: int, insn: Insn) -> Listing:
        a = Listing(insn.part)
        if read := use.reads.get((function, index)):
            _read_register(a, insn, read, place)
        elif insn.helper == Helper.get_attach_cookie:
            a.mov(R0, point.cookie, why="the cookie of this program's only site")
        elif insn.helper in _STACK_FLAGS:
            flags, user = _STACK_FLAGS[insn.helper], Label("user_stack")
            a.jset(flags, BPF_F_USER_STACK, user, why="the user's stack has no frames of ours")
            skipped = (target.fexit_frames() or 0) + min(depths[function])
            a.add(flags, skipped, why="start at the function's caller, as a kretprobe does")
            a.place(user)
            a.emit(insn)
        elif insn.is_exit and function == draft.functions[0].name:
            a.mov(R0, 0, why=f"an {place.hook.kind} program must return 0")
            a.emit(insn)
        return a

    functions = [expanded(f, partial(translated, f.name)) for f in draft.functions]
    kind = SectionKind(ProgType.TRACING, _ATTACH[place.hook.kind], draft.kind.flags, place.hook)
    return draft._replace(kind=kind, functions=functions, points=[(place.hook, site)])


def _can_move(draft: Draft, use: ContextUse, plan: DraftPlan) -> bool:
    """Would it load, and do the same, as an fexit program?"""
    depths = _call_depths(draft.functions)
    for function in draft.functions:
        skip_is_known = plan.target.fexit_frames() and len(depths[function.name]) == 1
        walks_stack = calls_helper([function], Helper.get_stack, Helper.get_stackid)
        if calls_helper([function], Helper.override_return) or (walks_stack and not skip_is_known):
            return False
        # The verifier holds a global function to its prototype, which says pt_regs.
        if function.is_global and function.name in use.passed and plan.spec.btf:
            parameters = plan.spec.btf[function.type_id].target.parameters
            if use.passed[function.name] <= len(parameters):
                return False
    return not _shares_buffer(draft, plan)


def _shares_buffer(draft: Draft, plan: DraftPlan) -> bool:
    """No kprobe's program interrupts another, so they can share a buffer. fexit ones cannot."""
    names = _maps(draft) - {SCRATCH_MAP}  # our own code claims its slot of that one
    specs = (plan.maps[name] for name in names & plan.spec.maps.keys())
    buffers = {s.name for s in specs if s.type == MapType.PERCPU_ARRAY and s.value_size > 8}
    users = (other for other in plan.drafts if buffers and not buffers.isdisjoint(_maps(other)))
    return sum(len(user.points) for user in users) > 1


def _maps(draft: Draft) -> set[str]:
    refs = (insn.ref for function in draft.functions for insn in function.insns)
    return {ref.name for ref in refs if isinstance(ref, MapRef)}


def _call_depths(functions: Sequence[Function]) -> dict[str, set[int]]:
    """How many BPF frames can lie between each function and the program's entry."""
    callees = {
        f.name: {i.ref.name for i in f.insns if i.is_call and isinstance(i.ref, FunctionRef)}
        for f in functions
    }
    depths: dict[str, set[int]] = defaultdict(set)
    level: Iterable[str] = [functions[0].name]
    for depth in range(len(functions)):
        for name in level:
            depths[name].add(depth)
        level = {callee for name in level for callee in callees.get(name, ())}
    return depths


def _read_register(a: Listing, insn: Insn, read: Read, place: Trampoline) -> None:
    moved = place.offsets[read.offset & -8] - (read.offset & -8)
    why = f"{place.hook.kind} has the register's value here"
    if insn.is_call:
        a.add(R3, moved, why=why)
        a.emit(insn)
        return
    value, skipped = Register(insn.dst), read.offset % 8
    a.load(U64, value, Register(insn.src)[insn.offset + moved - skipped], why=why)
    a.neg(value, why="negate it twice, so that the verifier does not take it for a pointer")
    a.neg(value, why="negate it again: it is now a plain number, as a register is")
    if skipped:
        a.rsh(value, 8 * skipped, why="move to the bytes that the program reads")
    is_signed = insn.opcode & op.MODE_MASK == op.MEMSX
    a.extend(Width(read.size, is_signed), value, why="keep as many bytes as the program reads")
