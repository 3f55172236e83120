"""C's operators and conversions on typed objects.

A number is held in 64 bits, extended by the sign of its type. Where C leaves a result undefined, a
signed number wraps, and a division by zero or a shift by too much has no value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from bpfload.errors import UsageError
from bpfload.lang import access, c_types, ir
from bpfload.lang.access import Object
from bpfload.lang.c_types import INT, LONG, UNSIGNED_LONG
from bpfload.lang.ir import Const, Value, binary, extend
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.types import SourceType

COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_LONG_SHIFT = ir.Unknown(Absent(Reason.UNDEFINED, "the shift is too long for its type"))
_NO_ANSWER = ir.Unknown(Absent(Reason.UNDEFINED, "the first half had no answer"))


def is_number(type_: SourceType) -> bool:
    return type_.is_scalar and type_.kind != "float"


def converted(found: Object, type_: SourceType) -> Object:
    """Cast a number."""
    if type_.kind == "bool" or type_.name in ("bool", "_Bool"):
        return _result(type_, lambda: truth(found), found)
    return _result(type_, lambda: _as(found, type_), found)


def unary(symbol: str, operand: Object) -> Object:
    type_ = _promoted(operand)
    if symbol == "+":
        return converted(operand, type_)
    if symbol == "!":
        return _result(INT, lambda: binary("==", _as(operand, type_), 0), operand)
    if symbol == "~":
        return _result(type_, lambda: binary("^", _as(operand, type_), -1), operand)
    return _result(type_, lambda: binary("-", Const(0), _as(operand, type_)), operand)


def operation(symbol: str, left: Object, right: Object) -> Object:
    if symbol in ("<<", ">>"):
        return _shift(symbol, left, right)
    if symbol == "+" and right.type.kind == "pointer":
        left, right = right, left
    if symbol in "+-" and left.type.kind == "pointer":
        return _pointer_sum(symbol, left, right)
    type_ = c_types.common(_promoted(left), _promoted(right))
    signed = f"s{symbol}" if type_.signed and symbol in ("/", "%", "<", "<=", ">", ">=") else symbol
    return _result(
        INT if symbol in COMPARISONS else type_,
        lambda: binary(signed, _as(left, type_), _as(right, type_)),
        left,
        right,
    )


def conditional(condition: Object, then: Object, otherwise: Object) -> Object:
    """Only the arm that is chosen needs a value."""
    arms = then, otherwise
    pointers = [arm.type for arm in arms if arm.type.kind == "pointer"]
    type_ = pointers[0] if pointers else c_types.common(_promoted(then), _promoted(otherwise))
    if then.type.kind == "enum" and then.type.name == otherwise.type.name:
        type_ = then.type

    values = [or_unknown(partial(_as, arm, type_)) for arm in arms]
    result = _result(type_, lambda: ir.choice(truth(condition), *values), *arms)
    return result._replace(doubt=condition.doubt or result.doubt)


def logical(symbol: str, left: Value, right: Value) -> Value:
    """Join two truths by && or ||. Where the first has no answer, the second may still decide."""
    decisive = Const(int(symbol == "||"))

    def unless_decided(first: Value, rest: Value) -> Value:
        return ir.choice(binary("!=", first, decisive), rest, decisive)

    def given(first: Value) -> Value:
        other = ir.Choice(binary("!=", first, 2), first, _NO_ANSWER)
        return unless_decided(first, unless_decided(right, other))

    if not ir.can_fail(left):
        return unless_decided(left, right)
    return ir.let(ir.otherwise(left, Const(2)), given)


def truth(found: Object) -> Value:
    """Return 1 or 0."""
    value = access.scalar(found)
    return value if ir.is_truth(value) else binary("!=", value, 0)


def or_unknown(make: Callable[[], Value]) -> Value:
    """Return a value, or one that fails when it is reached if the site lacks it."""
    try:
        return make()
    except Unavailable as lack:
        return ir.Unknown(lack.absent)


def foregone(symbol: str, variable: Object, constant: int, its_type: SourceType) -> bool | None:
    """Return the outcome of `variable SYMBOL constant`, if the variable's type decides it."""
    type_ = c_types.common(_promoted(variable), c_types.promoted(its_type))
    low, high = c_types.bounds(variable.type, variable.bit_size)
    telling = (n for n in (low, -1, 0, c_types.wrapped(constant, variable.type), high))
    values = (c_types.wrapped(n, type_) for n in telling if low <= n <= high)
    outcomes = {COMPARISONS[symbol](value, c_types.wrapped(constant, type_)) for value in values}
    return outcomes.pop() if len(outcomes) == 1 else None


def _shift(symbol: str, left: Object, right: Object) -> Object:
    type_, count = _promoted(left), or_unknown(lambda: access.scalar(right))
    if isinstance(count, Const):
        if not 0 <= count.value < 64:
            raise UsageError(f"cannot shift by {count.value}", remedy="a count from 0 to 63")
        # C would need 1L for `1 << 40`, whose meaning is plain all the same.
        if count.value >= 8 * type_.size:
            type_ = LONG if type_.signed and (symbol, count.value) != ("<<", 63) else UNSIGNED_LONG
    else:
        count = ir.let(count, lambda n: ir.Choice(binary("<", n, 8 * type_.size), n, _LONG_SHIFT))
    signed = "s>>" if symbol == ">>" and type_.signed else symbol

    def shifted() -> Value:
        access.scalar(right)  # a count that the site lacks makes the whole absent
        return binary(signed, _as(left, type_), count)

    return _result(type_, shifted, left, right)


def _pointer_sum(symbol: str, pointer: Object, other: Object) -> Object:
    target = pointer.type.target
    step = 1 if target.kind == "void" else target.size
    if not step:
        cause = f"the size of {target} is not known"
        raise UsageError(f"cannot step a {pointer.type}", cause, "a cast to char *, to count bytes")
    if other.type.kind != "pointer":
        total = _result(
            pointer.type,
            lambda: binary(symbol, _as(pointer, LONG), binary("*", _as(other, LONG), step)),
            pointer,
            other,
        )
        return total._replace(user=pointer.user)
    if symbol == "+" or step != (other.type.target.size or 1):
        what = f"cannot compute {pointer.type} {symbol} {other.type}"
        raise UsageError(what, remedy="casts to long, to compute with the addresses")
    difference = operation("-", converted(pointer, LONG), converted(other, LONG))
    return operation("/", difference, pointer.computed(LONG, Const(step)))


def _promoted(found: Object) -> SourceType:
    return c_types.promoted(found.type, found.bit_size)


def _as(found: Object, type_: SourceType) -> Value:
    (low, high), (least, most) = c_types.bounds(found.type, found.bit_size), c_types.bounds(type_)
    value = access.scalar(found)
    return value if least <= low and high <= most else extend(value, 8 * type_.size, type_.signed)


def _result(type_: SourceType, make: Callable[[], Value], *operands: Object) -> Object:
    """The result is missing or in doubt if an operand is. `access.scalar` cuts it to its type."""
    doubt = next((operand.doubt for operand in operands if operand.doubt), "")
    result = Object(type_, Absent(), doubt=doubt, user=all(operand.user for operand in operands))
    try:
        return result.computed(type_, make())
    except Unavailable as lack:
        return result._replace(place=lack.absent)
