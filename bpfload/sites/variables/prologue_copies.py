"""Where a Rust function's parameters are on entry, if its debug info only has their later slots.

Rust promises no calling convention, but the prologue shows which register fills each slot.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import groupby, takewhile

from bpfload.formats.abi.arch import Arch
from bpfload.formats.machine.code import FunctionCode, Instruction, Operand
from bpfload.lang import ir, locations
from bpfload.lang.locations import InMemory, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.sites.convention import pushed_by_call
from bpfload.tuples import NamedTuple

_NOT_COPIED = Absent(Reason.NOT_YET_SET, "the prologue does not show which register brings it")
_LOWEST_BIT = re.compile(r"and (\w+), (?:\1, #)?1")  # of a bool, the only one that is defined
_GROWS_STACK = re.compile(r"push \w+|sub r?sp, (?:sp, #)?(0x[0-9a-f]+|[0-9]+)")
_LARGEST = 32  # bytes of a value that arrives in registers
_ON_STACK = 256  # bytes of arguments there

_Byte = tuple[str, bool, int]  # a register, whether that is the byte's base, and an offset


class _Origin(NamedTuple):
    """A byte of a register, or one at the stack pointer, as it is on entry."""

    register: str
    byte: int
    is_bit: bool = False


class PrologueCopies:
    def __init__(self, code: FunctionCode, arch: Arch, start: int, end: int) -> None:
        self._code, self._stack, self._frame = code, arch.stack_pointer, arch.frame_pointer
        passed = range(pushed_by_call(arch), _ON_STACK)
        self._held = {(r, False, n): _Origin(r, n) for r in arch.arguments for n in range(8)}
        self._held |= {(self._stack, True, n): _Origin(self._stack, n) for n in passed}
        for instruction in takewhile(lambda each: each.address < end, code.run_from(start)):
            written = code.written_by(instruction)
            if instruction.effect == "call":
                kept = {byte: origin for byte, origin in self._held.items() if byte[1]}
            else:
                kept = {
                    byte: origin for byte, origin in self._held.items() if byte[0] not in written
                }
            after = {**kept, **self._set_by(instruction, written)}
            self._held = {byte: origin for byte, origin in after.items() if origin}

    def _set_by(
        self, instruction: Instruction, written: set[str]
    ) -> Mapping[_Byte, _Origin | None]:
        held, spelt = self._held, " ".join(self._code.text(instruction))
        stacked = {at: origin for (base, _, at), origin in held.items() if base == self._stack}
        if grown := _GROWS_STACK.fullmatch(spelt):
            distance = int(grown[1] or "8", 0)
            return {(self._stack, True, at + distance): origin for at, origin in stacked.items()}
        if copy := self._code.copy(instruction):
            target, source, size = copy
            if (target, source) == (self._frame, self._stack):
                return {(self._frame, True, at): origin for at, origin in stacked.items()}
            return {_byte(target, n): held.get(_byte(source, n)) for n in range(size)}
        lowest = [(name, False, 0) for name in written] if _LOWEST_BIT.fullmatch(spelt) else []
        return {byte: held[byte]._replace(is_bit=True) for byte in lowest if byte in held}

    def on_entry(self, place: Location, size: int) -> Location:
        """Return where a value is on entry, given its place at the prologue's end."""
        if not isinstance(place, InMemory):
            return place if isinstance(place, Absent) else _NOT_COPIED
        address, slot = place.address, ir.register_offset(place.address)
        if isinstance(address, ir.Load) or (slot and slot[0] not in (self._stack, self._frame)):
            # A large value is passed by its address.
            holder = ir.register_offset(address.address) if isinstance(address, ir.Load) else None
            pointer = self._copied(holder or (slot[0] if slot and not slot[1] else ""), 8)
            try:
                return InMemory(locations.read(pointer, 0, 64), True)
            except Unavailable as lack:
                return lack.absent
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
            pieces.append(Piece(8 * count, self._place(key, at)))
            at += count
        if not any(origins):
            return _NOT_COPIED
        return pieces[0].place if len(pieces) == 1 else Pieces(tuple(pieces))

    def _place(self, origin: _Origin | None, at: int) -> Location:
        if origin is None:
            return _NOT_COPIED
        register, offset = ir.Reg(origin.register), origin.byte + at
        place: Location = RegisterValue(ir.binary(">>", register, 8 * offset))
        if origin.register == self._stack:
            place = InMemory(ir.binary("+", register, offset), True)
        if origin.is_bit:
            return RegisterValue(ir.binary("&", locations.read(place, 0, 8), 1))
        return place


def _byte(operand: Operand, n: int) -> _Byte:
    return (operand, False, n) if isinstance(operand, str) else (operand[0], True, operand[1] + n)
