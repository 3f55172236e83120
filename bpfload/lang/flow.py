"""How values flow through generated instructions: what each one reads and sets, and what is live.

A *place* is a register, or a local's word on the stack. A set of places is a number with a bit for
each. The frame pointer never changes, and is in no set.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label
from bpfload.tuples import NamedTuple

FRAME_POINTER = 10  # the places above it are words of the stack
COPY, GOTO = op.ALU64 | op.MOV | op.X, op.JMP | op.JA
Arities = Mapping[int, int]  # the number of each helper's arguments
CLOBBERED = 0b11_1111  # by a call
_ATOMIC = op.STX | op.ATOMIC | op.SIZE_CODES[8]


class StackMove(Insn):
    """It moves a local to or from its word on the stack, to which nothing points."""


class RareStart(Insn):
    """It starts straight code that seldom runs."""


class Effect(NamedTuple):
    reads: int
    sets: int
    is_pure: bool = False  # it does nothing but set a place


def effect_of(insn: Insn, arities: Arities) -> Effect:
    if insn.is_call:
        return Effect((2 << arities[insn.imm]) - 2, CLOBBERED)
    return _effect(insn.opcode, insn.dst, insn.src, insn.imm if insn.opcode == _ATOMIC else 0)


@cache
def _effect(opcode: int, dst_place: int, src_place: int, atomic: int) -> Effect:
    kind, operation = opcode & op.CLASS_MASK, opcode & op.OPERATION_MASK
    dst, src = ((place != FRAME_POINTER) << place for place in (dst_place, src_place))
    operand = src if opcode & op.X else 0
    if kind in (op.ALU, op.ALU64):
        return Effect(operand if operation == op.MOV else operand | dst, dst, True)
    if kind in (op.LD, op.LDX):
        return Effect(src if kind == op.LDX else 0, dst, True)
    if kind == op.ST:
        return Effect(dst, 0)
    if atomic == op.CMPXCHG:
        return Effect(dst | src | 1, 1)
    if kind == op.STX:
        return Effect(dst | src, src if atomic & op.FETCH else 0)
    return Effect(1 if operation == op.EXIT else 0 if opcode == GOTO else dst | operand, 0)


def goes_on(insn: Insn) -> bool:
    return insn.opcode != GOTO and not insn.is_exit


def passes_of(insns: Sequence[Insn]) -> list[int]:
    """How often the loops around each instruction run it, and so the verifier sees it."""
    changes = [1.0] * (len(insns) + 1)
    for end, start in targets_of(insns).items():
        if start <= end:  # `counter < passes`
            changes[start] *= insns[end].imm
            changes[end + 1] /= insns[end].imm
    return [round(n) for n in accumulate(changes, float.__mul__)]


def targets_of(insns: Sequence[Insn]) -> dict[int, int]:
    """Give the index to which each jump leads, by its own."""
    places = {label: index for index, insn in enumerate(insns) for label in insn.labels}
    jumps = ((at, insn.ref) for at, insn in enumerate(insns) if isinstance(insn.ref, Label))
    return {at: places.get(label, len(insns)) for at, label in jumps}  # the last may be the end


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


@lru_cache(1024)
def members(places: int) -> tuple[int, ...]:
    return tuple(place for place in range(places.bit_length()) if places >> place & 1)
