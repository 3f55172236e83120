"""What an operand of a DWARF expression is, where compilers do not say what they mean.

DWARF computes in 64 bits. gcc and LLVM both write a narrower division or right shift as if the
rest of the register were clean, and LLVM's types say nothing of an operation's sign. So an
operand counts only on the hits where every reading of it is the same.
"""

from __future__ import annotations

from collections.abc import Iterable

from bpfload.lang.ir import Choice, Const, Unknown, Value, binary, extend
from bpfload.tuples import NamedTuple

# The operations whose low bits depend on an operand's high ones, and whether they are signed.
_SEES_HIGH_BITS = {"div": True, "shra": True, "abs": True, "mod": False, "shr": False}
_ORDERINGS = ("lt", "le", "gt", "ge")
_IN_LLVM = _SEES_HIGH_BITS | dict.fromkeys(("mod", "eq", "ne", *_ORDERINGS), True)
# The masks and shifts that extend a narrow result, and its width.
_EXTENDING = {0xFF: 8, 56: 8, 0xFFFF: 16, 48: 16, 0xFFFF_FFFF: 32, 32: 32}


class OperandType(NamedTuple):
    bits: int = 64
    signed: bool | None = None  # DWARF's generic type is signed or not as the operation likes
    is_float: bool = False


class DwarfOperand(NamedTuple):
    value: Value  # extended as its type says
    type: OperandType = OperandType()
    origin: OperandType | None = None  # of the variable that an untyped value comes from


def typed(value: Value, type_: OperandType) -> DwarfOperand:
    return DwarfOperand(extend(value, type_.bits, bool(type_.signed)), type_)


class Reading:
    """How to take the operands of one expression. `bits` is its result's size, if that is known."""

    def __init__(
        self, names: Iterable[str], constants: Iterable[int], bits: int, is_llvm: bool
    ) -> None:
        self._is_llvm, self._signs = is_llvm, _IN_LLVM if is_llvm else _SEES_HIGH_BITS
        widths = [_EXTENDING.get(constant, 64) for constant in constants]
        widths += [next((w for w in (8, 16, 32) if 0 < bits <= w), 64)]
        self._narrowest = min(widths)
        self.needs_origins = self._narrowest < 64 and not self._signs.keys().isdisjoint(names)

    def of(self, name: str, operands: list[DwarfOperand], used: int) -> list[DwarfOperand]:
        """Only the lowest `used` bits of the operation's result matter."""
        if name not in self._signs:
            return operands
        if name not in ("shr", "shra"):
            return [self._cleaned(name, operand, self._narrowest) for operand in operands]
        shifted, count = operands
        least = count.value.value if isinstance(count.value, Const) else 0
        bits = next((w for w in (8, 16, 32) if w >= self._narrowest and w > least), 64)
        if isinstance(count.value, Const) and least + used <= bits:
            bits = 64  # no bit from beyond that width comes down far enough
        return [self._cleaned(name, shifted, bits), count]

    def _cleaned(self, name: str, operand: DwarfOperand, bits: int) -> DwarfOperand:
        """`bits` is the least width that the operation may have."""
        value, type_, origin = operand
        is_signed = self._signs[name]
        if type_.signed is not None and not self._is_llvm:
            return operand
        if type_.signed is not None:
            value, bits = extend(value, type_.bits, is_signed), 64
        elif origin and origin.bits == 32 and bits < 64:
            value, bits = extend(value, 32, is_signed), 64 if bits == 32 else bits
        other = extend(value, bits, is_signed)
        # LLVM writes unsigned comparisons as it does signed ones, and gcc may a narrow division.
        is_unsigned = name == "div" and self._narrowest < 64 and not (origin and origin.signed)
        if name in _ORDERINGS or (is_unsigned and not self._is_llvm):
            other = extend(other, 63, False)
        if other != value and not isinstance(value, Const):
            value = Choice(binary("==", other, value), value, Unknown())
        if self._is_llvm and is_signed:
            type_ = type_._replace(signed=True)
        return DwarfOperand(value, type_, origin)
