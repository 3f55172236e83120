"""Where a Rust function's parameters are on entry, if its debug info only has their later slots.

Rust promises no calling convention, but the prologue shows which register fills each slot.
"""

from __future__ import annotations

import re
from itertools import groupby

from bpfload.formats.abi.arch import Arch
from bpfload.formats.machine.code import FunctionCode, Operand
from bpfload.lang import ir
from bpfload.lang.locations import InMemory, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.tuples import NamedTuple

_NOT_COPIED = Absent(Reason.NOT_YET_SET, "the prologue does not show which register brings it")
_LOWEST_BIT = re.compile(r"and (\w+), (?:\1, #)?1")  # of a bool, the only one that is defined
_LARGEST = 32  # bytes of a value that arrives in registers


class _Origin(NamedTuple):
    """A byte of a register, as it is on entry."""

    register: str
    byte: int
    is_bit: bool = False


class PrologueCopies:
    def __init__(self, code: FunctionCode, arch: Arch, start: int, end: int) -> None:
        # A byte is known by its register, whether that is its base, and its offset.
        held = {(r, False, n): _Origin(r, n) for r in arch.arguments for n in range(8)}
        for instruction in code.run_from(start):
            if instruction.address >= end:
                break
            if instruction.effect == "call":
                held = {byte: origin for byte, origin in held.items() if byte[1]}
                continue
            written, fresh = code.written_by(instruction), {}
            if copy := code.copy(instruction):
                target, source, size = copy
                fresh = {_byte(target, n): held.get(_byte(source, n)) for n in range(size)}
            elif _LOWEST_BIT.fullmatch(" ".join(code.text(instruction))):
                masked = (
                    (b, o) for b, o in held.items() if b[0] in written and b[1:] == (False, 0)
                )
                fresh = {byte: origin._replace(is_bit=True) for byte, origin in masked}
            kept = {byte: origin for byte, origin in held.items() if byte[0] not in written}
            held = {byte: origin for byte, origin in (kept | fresh).items() if origin}
        self._held, self._frame = held, (arch.stack_pointer, arch.frame_pointer)

    def on_entry(self, place: Location, size: int) -> Location:
        """Return where a value is on entry, given its place at the prologue's end."""
        if not isinstance(place, InMemory):
            return place if isinstance(place, Absent) else _NOT_COPIED
        address, slot = place.address, ir.register_offset(place.address)
        if isinstance(address, ir.Load) or (slot and slot[0] not in self._frame):
            # A large value is passed by its address.
            holder = ir.register_offset(address.address) if isinstance(address, ir.Load) else None
            pointer = self._copied(holder or (slot[0] if slot and not slot[1] else ""), 8)
            return (
                InMemory(pointer.value, True) if isinstance(pointer, RegisterValue) else _NOT_COPIED
            )
        return self._copied(slot, size) if slot and size <= _LARGEST else _NOT_COPIED

    def _copied(self, slot: Operand, size: int) -> Location:
        origins = [self._held.get(_byte(slot, n)) for n in range(size)]
        # The bytes that follow each other in one register have equal keys.
        keys = (
            origin and origin._replace(byte=origin.byte - n) for n, origin in enumerate(origins)
        )
        pieces, at = [], 0
        for key, run in groupby(keys):
            count = len(list(run))
            pieces.append(Piece(8 * count, _place(key, at)))
            at += count
        if not any(origins):
            return _NOT_COPIED
        return pieces[0].place if len(pieces) == 1 else Pieces(tuple(pieces))


def _byte(operand: Operand, n: int) -> tuple[str, bool, int]:
    return (operand, False, n) if isinstance(operand, str) else (operand[0], True, operand[1] + n)


def _place(origin: _Origin | None, at: int) -> Location:
    if origin is None:
        return _NOT_COPIED
    value = ir.binary(">>", ir.Reg(origin.register), 8 * (origin.byte + at))
    return RegisterValue(ir.binary("&", value, 1) if origin.is_bit else value)
