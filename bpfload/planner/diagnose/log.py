"""Reads a verifier log: the path that was followed, and the complaint at its end."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import FunctionRef, MapRef, MapValueRef
from bpfload.tuples import NamedTuple

_INSTRUCTION = re.compile(r"(\d+): \([0-9a-f]{2}\) ")
_NOISE = re.compile(
    r"$|;|\d+: |from \d+ to \d+|processed \d+ insns|verification time|stack depth|func#\d+ @"
    r"|mark_precise|last_idx|regs=|parent |(?:cur|old) state|caller:|callee:|\s"
)
# Complaints that name their own place. For a leak that is where the reference was acquired.
_NAMED_PLACE = re.compile(r"(?:alloc_insn=|at insn |from insn |unreachable insn )(\d+)")
_MAX_COMPLAINT = 4  # lines


class Verdict(NamedTuple):
    complaint: str
    path: list[int]  # the slots of the instructions that led there, the guilty one last


def read_log(log: str) -> Verdict:
    path: list[int] = []
    said: list[str] = []
    for line in log.splitlines():
        if step := _INSTRUCTION.match(line):
            path.append(int(step[1]))
            said.clear()
        elif not _NOISE.match(line):
            said.append(line)
    complaint = "\n".join(said[-_MAX_COMPLAINT:])
    if named := _NAMED_PLACE.search(complaint):
        slot = int(named[1])
        path = path[: path.index(slot) + 1] if slot in path else [slot]
    return Verdict(complaint, path)


def origin(path: Sequence[Insn], register: int) -> MapRef | MapValueRef | None:
    """The map or global that `register` points into after `path`, where that can be told."""
    # Registers count from 0, and stack slots are their negative offsets.
    wanted = {register}
    for insn in reversed(path):
        kind = insn.opcode & op.CLASS_MASK
        if insn.opcode == op.JMP | op.EXIT or not wanted:
            break
        if insn.is_call and isinstance(insn.ref, FunctionRef):
            wanted &= {1, 2, 3, 4, 5}
        elif insn.is_call:
            # A helper's result comes from the map in its first argument.
            wanted = wanted - {0, 1, 2, 3, 4, 5} | ({1} if 0 in wanted else set())
        elif kind == op.STX and insn.dst == 10 and insn.offset in wanted:
            wanted = wanted - {insn.offset} | {insn.src}
        elif kind in (op.LD, op.LDX, op.ALU, op.ALU64) and insn.dst in wanted:
            if isinstance(insn.ref, (MapRef, MapValueRef)):
                return insn.ref
            wanted = wanted - {insn.dst} | _sources(insn)
    return None


def _sources(insn: Insn) -> set[int]:
    """Where a pointer that `insn` leaves in its destination may have come from."""
    if insn.opcode & op.CLASS_MASK == op.LDX:
        return {insn.offset} if insn.src == 10 else set()
    return {
        op.ALU64 | op.MOV | op.X: {insn.src},
        op.ALU64 | op.ADD | op.X: {insn.dst, insn.src},
        op.ALU64 | op.ADD | op.K: {insn.dst},
    }.get(insn.opcode, set())
