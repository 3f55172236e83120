"""What a constant means beside a variable of a certain type."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping

from bpfload.asm.encoding import signed
from bpfload.lang.types import SourceType
from bpfload.query.expression import Name, Node, Number, Operation, walk

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


def as_held_by(type_: SourceType, value: int) -> int:
    """What a variable of this type reads as once `value` is stored in it."""
    bits = 8 * type_.size
    return signed(value, bits) if type_.signed else value % (1 << bits)


def for_equality(constant: Number, type_: SourceType) -> Number:
    """As in C, -1 equals an unsigned int's 0xffffffff, and '\\xff' a char's -1."""
    bits = 8 * type_.size
    converts = bits >= 32 or constant.is_character
    if converts and -(1 << bits - 1) <= constant.value < 1 << bits:
        return Number(as_held_by(type_, constant.value))
    return constant


def foregone_comparisons(condition: Node, types: Mapping[str, SourceType]) -> Iterator[str]:
    """A warning for each comparison that a variable's type decides, whatever its value."""
    for part in walk(condition):
        if not isinstance(part, Operation) or part.operator not in _MIRRORED:
            continue
        sign, name, constant = part
        if isinstance(name, Number):
            sign, name, constant = _MIRRORED[sign], constant, name
        if not (isinstance(name, Name) and isinstance(constant, Number)):
            continue
        type_ = types[name.text]
        if type_.is_scalar and (holds := _outcome(type_, sign, constant)) is not None:
            bits = 8 * type_.size
            warning = (
                f"'{name.text} {sign} {constant.value}' is {'always' if holds else 'never'} true, "
                f"as {name.text} ({type_}) has {bits} bits and {'a' if type_.signed else 'no'} sign"
            )
            if constant.value <= 0 and not type_.signed:
                warning += f"; the cast :s{bits} gives it one"
            yield warning


def _outcome(type_: SourceType, sign: str, constant: Number) -> bool | None:
    low = -(1 << 8 * type_.size - 1) if type_.signed else 0
    high = low + (1 << 8 * type_.size) - 1
    if sign not in _ORDERS:
        return None if low <= for_equality(constant, type_).value <= high else sign == "!="
    at_low, at_high = (_ORDERS[sign](end, constant.value) for end in (low, high))
    return at_low if at_low == at_high else None
