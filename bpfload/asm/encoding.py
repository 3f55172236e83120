"""Between bytes and instructions, and between numeric and symbolic jumps."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal

from bpfload.asm import opcodes as op
from bpfload.asm.insn import JUMPS, Function, Insn
from bpfload.asm.refs import FunctionRef, Label
from bpfload.errors import FormatError, RelocationError

ByteOrder = Literal["little", "big"]

_LAYOUTS = {"little": struct.Struct("<BBhi"), "big": struct.Struct(">BBhi")}
# Where dst and src lie in the register byte.
_SHIFTS = {"little": (0, 4), "big": (4, 0)}
_U32 = 0xFFFF_FFFF


def signed(value: int, bits: int) -> int:
    """The low `bits` of `value`, read as two's complement."""
    half = 1 << bits - 1
    return (value + half & (1 << bits) - 1) - half


def decode(code: bytes, byte_order: ByteOrder = "little") -> list[Insn]:
    if len(code) % op.SLOT:
        raise FormatError(f"{len(code)} bytes are not a whole number of instructions")
    to_dst, to_src = _SHIFTS[byte_order]
    insns: list[Insn] = []
    slots = _LAYOUTS[byte_order].iter_unpack(code)
    for opcode, registers, offset, imm in slots:
        if opcode == op.LOAD_WIDE:
            second = next(slots, None)
            if second is None or any(second[:3]):
                raise FormatError(f"instruction {len(insns)} is a 64-bit load with no second half")
            imm = imm & _U32 | (second[3] & _U32) << 32
        insns.append(Insn(opcode, registers >> to_dst & 15, registers >> to_src & 15, offset, imm))
    return insns


def encode(insns: Iterable[Insn], byte_order: ByteOrder = "little") -> bytes:
    """The numeric fields as they stand: `lay_out` fills in jumps and calls first."""
    pack = _LAYOUTS[byte_order].pack
    to_dst, to_src = _SHIFTS[byte_order]
    slots = []
    for insn in insns:
        opcode, dst, src, offset, imm = insn[:5]
        registers = dst << to_dst | src << to_src
        if opcode == op.LOAD_WIDE:
            slots.append(pack(opcode, registers, offset, signed(imm, 32)))
            slots.append(pack(0, 0, 0, signed(imm >> 32, 32)))
        else:
            slots.append(pack(opcode, registers, offset, imm))
    return b"".join(slots)


def positions(insns: Sequence[Insn]) -> list[int]:
    """The slot where each instruction starts, and last the total."""
    return [0, *accumulate([2 if insn[0] == op.LOAD_WIDE else 1 for insn in insns])]


def label_jumps(insns: Sequence[Insn]) -> list[Insn]:
    """Give each numeric jump a label, so that code may be inserted anywhere."""
    starts = positions(insns)
    index_at = dict(zip(starts, range(len(insns)), strict=False))
    labelled = list(insns)
    labels: dict[int, Label] = {}
    for index, insn in enumerate(insns):
        if insn.opcode in JUMPS and insn.ref is None:
            slot = starts[index] + 1 + (insn.imm if insn.opcode == op.JUMP_LONG else insn.offset)
            if slot not in index_at:
                raise FormatError(
                    f"instruction {starts[index]} jumps to {slot}",
                    "no instruction of this function starts there",
                )
            label = labels.get(slot) or labels.setdefault(slot, Label(f"L{slot}"))
            labelled[index] = insn._replace(ref=label)
    for slot, label in labels.items():
        target = labelled[index_at[slot]]
        labelled[index_at[slot]] = target._replace(labels=(*target.labels, label))
    return labelled


def lay_out(functions: Sequence[Function]) -> list[Insn]:
    """Join functions, and give each jump and call its distance. The refs stay, for listings."""
    insns = [insn for function in functions for insn in function.insns]
    starts = positions(insns)
    firsts = accumulate((len(function.insns) for function in functions), initial=0)
    entries = {f.name: starts[first] for f, first in zip(functions, firsts, strict=False)}
    placed = [(label, starts[i]) for i, insn in enumerate(insns) for label in insn.labels]
    places = dict(placed)
    for label, start in placed:
        if places[label] != start:
            raise RelocationError(
                f"label {label.name!r} is placed twice", remedy="a new Label for each place"
            )
    for index, insn in enumerate(insns):
        ref = insn.ref
        if isinstance(ref, Label):
            if ref not in places:
                raise RelocationError(f"label {ref.name!r} is never placed")
            insns[index] = _jump(insn, places[ref] - starts[index] - 1)
        elif isinstance(ref, FunctionRef):
            if ref.name not in entries:
                raise RelocationError(f"function {ref.name!r} is not defined")
            insns[index] = _call(insn, entries[ref.name] - starts[index] - 1)
    return insns


def _jump(insn: Insn, distance: int) -> Insn:
    if insn.opcode == op.JUMP_LONG:
        return insn._replace(imm=distance)
    if signed(distance, 16) != distance:
        raise RelocationError(
            f"a jump of {distance} instructions is too far",
            "its offset has 16 bits",
            "a long jump (gotol), or a smaller function",
        )
    return insn if insn.offset == distance else insn._replace(offset=distance)


def _call(insn: Insn, distance: int) -> Insn:
    if insn.opcode == op.LOAD_WIDE:
        return insn._replace(src=op.PSEUDO_FUNC, imm=distance & _U32)
    return insn._replace(src=op.PSEUDO_CALL, imm=distance)
