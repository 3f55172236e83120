"""How values flow through generated instructions: what each one reads and sets, and what is live.

A *place* is a register, or a local's word on the stack. A set of places is a number with a bit for
each. The frame pointer never changes, and is in no set.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label

FRAME_POINTER = 10  # the places above it are words of the stack
COPY, GOTO = op.ALU64 | op.MOV | op.X, op.JMP | op.JA
Arities = Mapping[int, int]  # the number of each helper's arguments
_CLOBBERED = 0b11_1111


class StackMove(Insn):
    """It moves a local to or from its word on the stack, to which nothing points."""


class RareStart(Insn):
    """It starts straight code that seldom runs."""


class Effect(NamedTuple):
    reads: int
    sets: int
    is_pure: bool = False  # it does nothing but set a place


def effect_of(insn: Insn, arities: Arities) -> Effect:
    kind, operation = insn.opcode & op.CLASS_MASK, insn.opcode & op.OPERATION_MASK
    dst, src = ((place != FRAME_POINTER) << place for place in (insn.dst, insn.src))
    operand = src if insn.opcode & op.X else 0
    if kind in (op.ALU, op.ALU64):
        return Effect(operand if operation == op.MOV else operand | dst, dst, True)
    if kind in (op.LD, op.LDX):
        return Effect(src if kind == op.LDX else 0, dst, True)
    if kind == op.ST:
        return Effect(dst, 0)
    if kind == op.STX:
        if insn.imm == op.CMPXCHG:
            return Effect(dst | src | 1, 1)
        return Effect(dst | src, src if insn.imm & op.FETCH else 0)
    if insn.is_call:
        return Effect((2 << arities[insn.imm]) - 2, _CLOBBERED)
    return Effect(1 if insn.is_exit else 0 if insn.opcode == GOTO else dst | operand, 0)


def goes_on(insn: Insn) -> bool:
    return insn.opcode != GOTO and not insn.is_exit


def targets_of(insns: Sequence[Insn]) -> dict[int, int]:
    """Give the index to which each jump leads, by its own."""
    places = {label: index for index, insn in enumerate(insns) for label in insn.labels}
    return {at: places[insn.ref] for at, insn in enumerate(insns) if isinstance(insn.ref, Label)}


def liveness(insns: Sequence[Insn], effects: Sequence[Effect]) -> tuple[list[int], list[int]]:
    """Give the places whose values are still needed, before each instruction and after it."""
    targets, before, after = targets_of(insns), [0] * (len(insns) + 1), [0] * len(insns)
    loops = [target for at, target in targets.items() if target <= at]
    while True:
        assumed = [before[start] for start in loops]
        for at in reversed(range(len(insns))):
            live = before[at + 1] if goes_on(insns[at]) else 0
            after[at] = live = live | before[targets.get(at, -1)]
            reads, sets, is_pure = effects[at]
            before[at] = live if is_pure and not live & sets else live & ~sets | reads
        if assumed == [before[start] for start in loops]:
            return before, after


def members(bits: int) -> list[int]:
    found = []
    while bits:
        found.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return found
