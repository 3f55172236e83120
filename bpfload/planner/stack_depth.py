"""How much of the stack a function uses, so that a prologue can put a struct below that."""

from __future__ import annotations

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import Label

_FP = 10
# What a register is known to hold: (is it an address in the frame?, its offset or its value).
_Known = frozenset[tuple[int, bool, int]]
_MOST_VISITS = 16  # of one instruction; a loop that walks the stack would never settle


def frame_size(function: Function) -> int:
    """The deepest offset from r10 that is accessed or computed on any path, rounded up to 8."""
    insns = function.insns
    places = {label: index for index, insn in enumerate(insns) for label in insn.labels}
    seen: dict[int, set[_Known]] = {}
    pending: list[tuple[int, dict[int, tuple[bool, int]]]] = [(0, {_FP: (True, 0)})]
    deepest = 0
    while pending:
        index, known = pending.pop()
        while index < len(insns):
            insn = insns[index]
            if insn.labels:
                state = frozenset((number, *value) for number, value in known.items() if value[0])
                visits = seen.setdefault(index, set())
                if state in visits or len(visits) == _MOST_VISITS:
                    break
                visits.add(state)
            deepest = min(deepest, _step(insn, known))
            if isinstance(insn.ref, Label):
                pending.append((places[insn.ref], dict(known)))
            if insn.opcode in (op.JMP | op.JA, op.JUMP_LONG, op.JMP | op.EXIT):
                break
            index += 1
    return min(-deepest + deepest % 8, op.STACK_SIZE)


def _step(insn: Insn, known: dict[int, tuple[bool, int]]) -> int:
    """Update `known`, and give the frame offset that the instruction touches, or 0."""
    kind = insn.opcode & op.CLASS_MASK
    if kind in (op.LDX, op.ST, op.STX):
        in_frame, base = known.get(insn.src if kind == op.LDX else insn.dst, (False, 0))
        if kind == op.LDX:
            known.pop(insn.dst, None)
        return base + insn.offset if in_frame else 0
    if kind in (op.JMP, op.JMP32):
        for clobbered in range(6) if insn.is_call else ():
            known.pop(clobbered, None)
        return 0
    operand = known.get(insn.src) if insn.opcode & op.X else (False, insn.imm)
    before, operation = known.pop(insn.dst, None), insn.opcode & op.OPERATION_MASK
    if kind == op.ALU64 and operation == op.MOV and operand:
        known[insn.dst] = operand
    elif kind == op.ALU64 and operation in (op.ADD, op.SUB) and before and operand:
        step = operand[1] if operation == op.ADD else -operand[1]
        known[insn.dst] = (before[0] != operand[0], before[1] + step)
    elif kind == op.ALU64 and operation == op.ADD and (part := before or operand) and part[0]:
        known[insn.dst] = part  # plus an index, which leads up from the start of an array
    in_frame, offset = known.get(insn.dst, (False, 0))
    return offset if in_frame else 0
