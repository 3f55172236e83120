"""Turns programs at the returns of kernel functions into fexit programs.

A kretprobe follows only so many unfinished calls, and drops the rest; fexit follows them all. Its
context is not a pt_regs, so what a program asks of ctx is rewritten to give the same answers. A
program that needs more than fexit can give stays a kretprobe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.builder import R0, R3, R4, U64, Listing, Register, Width
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import FunctionRef, Label, MapRef
from bpfload.formats.abi.bpf import AttachType, MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.writer import BtfWriter
from bpfload.lang import ir
from bpfload.lang.model import Site
from bpfload.objects.hooks import Kprobe
from bpfload.planner.context import ContextUse, Read, context_use
from bpfload.planner.plan import Attachment, Plan, PlannedProgram
from bpfload.planner.points import point_of
from bpfload.planner.program import finish
from bpfload.planner.trampolines import NoTrampoline, Trampoline, Trampolines
from bpfload.target import Target

# Each takes a program and a trampoline of its own, which the kernel is slow to add and to remove.
MOST_FUNCTIONS = 200
_KINDS = (None, AttachType.TRACE_KPROBE_MULTI)
_STACK_FLAGS: dict[int, Register] = {Helper.get_stack: R4, Helper.get_stackid: R3}
_BPF_F_USER_STACK = 1 << 8


def prefer_fexit(plan: Plan) -> Plan:
    """The plan with fexit in place of each kretprobe that it can stand for."""
    returns: dict[int, dict[int, Kprobe]] = defaultdict(dict)
    for index, (number, point, _) in enumerate(plan.attachments):
        kind = plan.programs[number].attach_type
        if isinstance(point, Kprobe) and point.is_return and kind in _KINDS:
            returns[number][index] = point
    symbols = {point.symbol for points in returns.values() for point in points.values()}
    if not 0 < len(symbols) <= MOST_FUNCTIONS or plan.target.fexit_frames() is None:
        return plan
    programs, attachments = list(plan.programs), list(plan.attachments)
    trampolines = Trampolines(plan.target)
    btf = BtfWriter(Btf(plan.btf)) if plan.btf else None
    for number, points in returns.items():
        program = plan.programs[number]
        use = context_use(program.functions)
        if use is None or not _can_move(program, use, plan):
            continue
        left = sum(attachment.program == number for attachment in plan.attachments)
        for index, point in points.items():
            found = trampolines.at(point)
            if isinstance(found, NoTrampoline) or (use.reads and found.result_offset is None):
                continue
            moved = _Rewriter(program, use, found, point.cookie, plan.target).program(btf)
            left -= 1
            # The last one takes the kretprobe's place, so that other programs keep their numbers.
            place = len(programs) if left else number
            programs[place : place + 1] = [moved]
            attachments[index] = Attachment(place, found.hook, attachments[index].site)
    types = btf.to_bytes() if btf else b""
    return plan._replace(programs=tuple(programs), attachments=tuple(attachments), btf=types)


def kretprobe_reasons(sites: Sequence[Site], target: Target) -> list[str]:
    """For each return from a kernel function, why it needs a kretprobe; "" where fexit serves."""
    if len({site.symbol for site in sites}) > MOST_FUNCTIONS:
        return [f"more than {MOST_FUNCTIONS} functions are probed"] * len(sites)
    trampolines = Trampolines(target)
    return [_kretprobe_reason(site, trampolines, target) for site in sites]


def _kretprobe_reason(site: Site, trampolines: Trampolines, target: Target) -> str:
    point = point_of(site)
    assert isinstance(point, Kprobe)
    found = trampolines.at(point)
    if isinstance(found, NoTrampoline):
        return found.reason
    nodes = (node for f in site.fetches if f.source is not None for node in ir.nodes(f.source))
    registers = {node.name for node in nodes if isinstance(node, ir.Reg)}
    readable = set() if found.result_offset is None else {target.arch.result}
    return f"fexit cannot read %{min(registers - readable)}" if registers - readable else ""


def _can_move(program: PlannedProgram, use: ContextUse, plan: Plan) -> bool:
    """Would it load, and see and do the same, as an fexit program?"""
    result = plan.target.arch.pt_regs[plan.target.arch.result]
    if any(not result <= offset <= result + 8 - size for offset, size in use.reads.values()):
        return False
    depths = _call_depths(program.functions)
    for function in program.functions:
        helpers = {insn.imm for insn in function.insns if _is_helper_call(insn)}
        skip_is_known = plan.target.fexit_frames() and len(depths[function.name]) == 1
        if Helper.override_return in helpers or (helpers & {*_STACK_FLAGS} and not skip_is_known):
            return False
        # The verifier holds a global function to its prototype, which says pt_regs.
        if function.is_global and function.name in use.passed and plan.spec.btf:
            parameters = plan.spec.btf[function.type_id].target.parameters
            if use.passed[function.name] <= len(parameters):
                return False
    return not _shares_scratch(program, plan)


def _shares_scratch(program: PlannedProgram, plan: Plan) -> bool:
    """No kprobe's program interrupts another, so they can share a buffer. fexit ones cannot."""
    own = _maps(program) & plan.spec.maps.keys()
    specs = (plan.maps[name] for name in own)
    buffers = {s.name for s in specs if s.type == MapType.PERCPU_ARRAY and s.value_size > 8}
    users = [plan.programs[attachment.program] for attachment in plan.attachments]
    return bool(buffers) and sum(not buffers.isdisjoint(_maps(user)) for user in users) > 1


def _maps(program: PlannedProgram) -> set[str]:
    return {insn.ref.name for insn in program.insns if isinstance(insn.ref, MapRef)}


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


def _is_helper_call(insn: Insn) -> bool:
    return insn.is_call and insn.ref is None


class _Rewriter:
    """Writes one program anew for one function's trampoline."""

    def __init__(
        self, old: PlannedProgram, use: ContextUse, place: Trampoline, cookie: int, target: Target
    ) -> None:
        self._old, self._reads, self._place, self._cookie = old, use.reads, place, cookie
        self._result = target.arch.pt_regs[target.arch.result]
        self._frames, self._depths = target.fexit_frames() or 0, _call_depths(old.functions)

    def program(self, btf: BtfWriter | None) -> PlannedProgram:
        old = self._old
        new = finish(old.name, [*map(self._function, old.functions)], ProgType.TRACING, btf=btf)
        return old._replace(
            prog_type=ProgType.TRACING, attach_type=AttachType.TRACE_FEXIT,
            attach_btf_id=self._place.type_id, attach_module=self._place.hook.module,
            functions=new.functions, insns=new.insns,
            func_info=new.func_info, line_info=new.line_info,
        )  # fmt: skip

    def _function(self, function: Function) -> Function:
        insns: list[Insn] = []
        for index, insn in enumerate(function.insns):
            a = Listing(insn.part)
            self._translate(a, insn._replace(labels=(), source=None), function.name, index)
            first, *rest = a
            insns += [first._replace(labels=insn.labels, source=insn.source), *rest]
        return function._replace(insns=tuple(insns))

    def _translate(self, a: Listing, insn: Insn, function: str, index: int) -> None:
        helper = insn.imm if _is_helper_call(insn) else 0
        if read := self._reads.get((function, index)):
            return self._read_result(a, insn, read)
        if helper == Helper.get_attach_cookie:
            return a.mov(R0, self._cookie, why="the cookie of this program's only site")
        if helper in _STACK_FLAGS:
            flags, user = _STACK_FLAGS[helper], Label("user_stack")
            a.jset(flags, _BPF_F_USER_STACK, user, why="the user's stack has no frames of ours")
            skipped = self._frames + min(self._depths[function])
            a.add(flags, skipped, why="start at the function's caller, as a kretprobe does")
            a.place(user)
        elif insn.opcode == op.JMP | op.EXIT and function == self._old.functions[0].name:
            a.mov(R0, 0, why="an fexit program must return 0")
        return a.emit(insn)

    def _read_result(self, a: Listing, insn: Insn, read: Read) -> None:
        assert self._place.result_offset is not None
        moved, why = self._place.result_offset - self._result, "fexit has the result here"
        if insn.is_call:
            a.add(R3, moved, why=why)
            return a.emit(insn)
        value, skipped = Register(insn.dst), read.offset - self._result
        a.load(U64, value, Register(insn.src)[insn.offset + moved - skipped], why=why)
        a.neg(value, why="the verifier may type it as a pointer;")
        a.neg(value, why="now it is a plain number, as a register is")
        if skipped:
            a.rsh(value, 8 * skipped, why="the bytes that the program reads")
        is_signed = insn.opcode & op.MODE_MASK == op.MEMSX
        return a.extend(Width(read.size, is_signed), value, why="as wide as the program reads it")
