"""Finds the calls by which a function sends events, and where it can, their buffers and sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label, MapRef
from bpfload.formats.abi.helpers import Helper
from bpfload.tuples import NamedTuple

_Registers = dict[int, int | str]  # those known to hold a constant, or a map

# The registers that hold the map and the size.
_SENDERS: dict[int, tuple[int, int]] = {
    Helper.perf_event_output: (2, 5),
    Helper.skb_output: (2, 5),
    Helper.xdp_output: (2, 5),
    Helper.ringbuf_output: (1, 3),
    Helper.ringbuf_reserve: (1, 2),
    Helper.ringbuf_reserve_dynptr: (1, 2),
}


class Send(NamedTuple):
    """One call that sends an event. What is decided only at run time is None."""

    position: int  # among the function's instructions
    buffer: str | None
    size: int | None


def sends(insns: Sequence[Insn]) -> Iterator[Send]:
    """Follow constants and maps through the registers, in one pass."""
    last_jumps = {insn.ref: at for at, insn in enumerate(insns) if isinstance(insn.ref, Label)}
    arriving: dict[Label, list[_Registers]] = defaultdict(list)
    known: _Registers | None = {}  # None where the previous instruction does not lead here
    for index, insn in enumerate(insns):
        if insn.labels or known is None:
            paths = [state for label in insn.labels for state in arriving[label]]
            paths += [] if known is None else [known]
            starts_loop = any(last_jumps.get(label, -1) >= index for label in insn.labels)
            known = {} if starts_loop else _common(paths)
        if insn.helper in _SENDERS:
            buffer, size = (known.get(register) for register in _SENDERS[insn.imm])
            name = buffer if isinstance(buffer, str) else None
            yield Send(index, name, size if isinstance(size, int) else None)
        if isinstance(insn.ref, Label):
            arriving[insn.ref].append(dict(known))
        if insn.opcode in (op.JMP | op.JA, op.JMP | op.EXIT, op.JUMP_LONG):
            known = None
        else:
            _step(known, insn)


def _step(known: _Registers, insn: Insn) -> None:
    family = insn.opcode & op.CLASS_MASK
    value: int | str | None = None
    if insn.is_call:
        for register in range(6):
            known.pop(register, None)
    elif family == op.STX and insn.opcode & op.MODE_MASK == op.ATOMIC and insn.imm & op.FETCH:
        known.pop(0 if insn.imm == op.CMPXCHG else insn.src, None)  # it gets the old value
        return
    elif family in (op.JMP, op.JMP32, op.ST, op.STX):
        return
    elif isinstance(insn.ref, MapRef):
        value = insn.ref.name
    elif family in (op.ALU, op.ALU64) and insn.opcode & op.OPERATION_MASK == op.MOV:
        value = known.get(insn.src) if insn.opcode & op.X else insn.imm
    if value is None:
        known.pop(insn.dst, None)
    else:
        known[insn.dst] = value


def _common(paths: list[_Registers]) -> _Registers:
    first = paths[0] if paths else {}
    return {r: value for r, value in first.items() if all(p.get(r) == value for p in paths)}
