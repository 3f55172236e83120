"""A verifier rejection in the user's terms: where, what, why, and what to try."""

from __future__ import annotations

import errno as codes
import os
import re
from collections.abc import Sequence
from itertools import accumulate

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import positions
from bpfload.asm.insn import Insn, SourceLine
from bpfload.asm.printer import helper_name
from bpfload.asm.refs import FunctionRef, KernelRef, MapRef, Poison
from bpfload.errors import VerifierError
from bpfload.planner.diagnose.log import origin, read_log
from bpfload.planner.diagnose.rejections import REJECTIONS
from bpfload.planner.plan import Plan, PlannedProgram
from bpfload.text import printable

_SEE_LOG = "-v (the error's .log), which shows the path that the verifier took"
_REPORT = (
    "bpfload doctor, as lockdown or an old kernel may withhold a helper; "
    "otherwise this is a bug in bpfload, so please report it with the output of -v"
)
# What a refusal means when the verifier has said nothing.
_SILENT = {
    codes.EPERM: ("this user or this kernel may not load such a program", "bpfload doctor"),
    codes.EINVAL: ("this kernel does not know the program's type, hook or flags", "bpfload doctor"),
    codes.E2BIG: ("it has too many instructions", "splitting it with tail calls"),
    codes.ENOMEM: ("the kernel or the cgroup is short of memory", "a higher memory limit"),
}


def explain_rejection(program: PlannedProgram, plan: Plan, log: str, errno: int) -> VerifierError:
    def error(what: str, cause: str, remedy: str) -> VerifierError:
        what, cause = printable(what, keep="\n"), printable(cause)
        return VerifierError(what, cause, printable(remedy), errno=errno, log=log)

    complaint, slots = read_log(log)
    if not complaint:
        refused = f"the kernel refused {program.name} ({os.strerror(errno)})"
        return error(refused, *_SILENT.get(errno, ("", _SEE_LOG)))

    index_at = {slot: index for index, slot in enumerate(positions(program.insns)[:-1])}
    indexes = [index_at[slot] for slot in slots if slot in index_at]
    path = [program.insns[index] for index in indexes]
    source = _source(program, indexes[-1]) if indexes else None
    said = complaint.replace("\n", "; ")

    if path and isinstance(path[-1].ref, Poison):
        what, cause, remedy = path[-1].ref
        return error(_headline(program, what, source), cause, remedy)
    if path and (path[-1].part != "body" or (path[-1].why and not source)):
        part = "code" if path[-1].part in ("body", "probe") else path[-1].part
        what = f"the verifier rejected the {part} generated for {program.name}: {said}"
        cause = f"it stopped at the instruction that is there for this: {path[-1].why}"
        return error(printable(what), cause, _REPORT)
    for rejection in REJECTIONS:
        if match := re.search(rejection.pattern, complaint):
            facts = match.groupdict() | {
                "subject": _subject(path, complaint, plan),
                "helper": _callee(path),
                "kind": program.prog_type.name.lower(),
            }
            what, cause, remedy = (text.format_map(facts) for text in rejection[1:])
            return error(f"{_headline(program, what, source)}\n  verifier: {said}", cause, remedy)
    return error(_headline(program, said, source), "", _SEE_LOG)


def _headline(program: PlannedProgram, what: str, source: SourceLine | None) -> str:
    headline = f"the verifier rejected {program.name}: {what}"
    if source:
        headline += f"\n  at: {source.file}:{source.line}"
        if text := " ".join(source.text.split()):
            headline += f": {text}"
    return headline


def _source(program: PlannedProgram, index: int) -> SourceLine | None:
    """The statement that an instruction belongs to. Line 0 marks code that has no one line."""
    starts = accumulate((len(function.insns) for function in program.functions), initial=0)
    start = max(first for first in starts if first <= index)
    earlier = (insn.source for insn in reversed(program.insns[start : index + 1]))
    return next((source for source in earlier if source and source.line), None)


def _subject(path: Sequence[Insn], complaint: str, plan: Plan) -> str:
    for register in _suspects(path[-1], complaint) if path else ():
        ref = origin(path[:-1], register)
        if isinstance(ref, MapRef):
            return f"map '{ref.name}'"
        if ref:
            variables = plan.spec.variables.values()
            inside = (v for v in variables if v.map == ref.map)
            names = (v.name for v in inside if 0 <= ref.offset - v.offset < v.size)
            name = next(names, ref.variable)
            return f"variable '{name}'" if name else f"section '{ref.map}'"
    return "a map or buffer"


def _suspects(insn: Insn, complaint: str) -> list[int]:
    """The registers that may hold the pointer complained of."""
    if insn.is_call:
        return [int(number) for number in re.findall(r"\bR([1-5])\b", complaint)] or [1]
    kind = insn.opcode & op.CLASS_MASK
    if kind in (op.ALU, op.ALU64) and insn.opcode & op.X:
        return [insn.dst, insn.src]
    return [insn.src if kind == op.LDX else insn.dst]


def _callee(path: Sequence[Insn]) -> str:
    if not path or not path[-1].is_call:
        return "a helper"
    call = path[-1]
    if isinstance(call.ref, (FunctionRef, KernelRef)):
        return call.ref.name
    return helper_name(call.imm) or f"helper {call.imm}"
