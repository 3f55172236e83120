"""Python's operators on numbers of 64 bits.

Each number has bounds, which say whether its word is signed. A result is exact if it lies within
-2**63 to 2**63 - 1; or up to 2**64 - 1, where an operand can be that large. Beyond, it wraps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from bpfload.errors import UsageError
from bpfload.lang import ir
from bpfload.lang.arithmetic import COMPARISONS
from bpfload.lang.ir import Const, Value, binary
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    StatementWriter,
    bool_mark,
    converted,
    sign_of,
)
from bpfload.script.shapes import BOOL, LEAST, MOST, MOST_UNSIGNED, Integer

_HIGHEST_POWER = 64


def number(value: int) -> Datum:
    return Datum(Integer(value, value), (ir.const(value),))


def bounds(datum: Datum) -> Integer:
    return cast(Integer, datum.shape)


def compared(w: StatementWriter, symbol: str, left: Datum, right: Datum) -> Value:
    a, b = bounds(left), bounds(right)
    if a.high < b.low or b.high < a.low:
        return Const(int(COMPARISONS[symbol](a.low, b.low)))
    if a.low >= 0 and b.low >= 0:
        return binary(symbol, left.word, right.word)
    signed = symbol if symbol in ("==", "!=") else f"s{symbol}"
    if a.fits_signed and b.fits_signed:
        return binary(signed, left.word, right.word)
    left, right = _kept(w, left, "the left side"), _kept(w, right, "the right side")
    signs = sign_of(left), sign_of(right)
    alike = binary(symbol, left.word, right.word)
    return ir.choice(binary("==", *signs), alike, binary(signed, *signs))


def operation(w: StatementWriter, symbol: str, left: Datum, right: Datum, name: str) -> Datum:
    """`name` is the text of the whole, for the reasons on its instructions."""
    a, b = bounds(left), bounds(right)
    result = _OPERATIONS[symbol](_Operands(w, symbol, left, right, name))
    shape = bounds(result)._replace(user=b.user if a.user is None else a.user)
    marks = bool_mark(left), bool_mark(right)
    if symbol not in ("&", "|", "^") or ZERO in marks:
        return Datum(shape, result.words)
    if a.is_bool and b.is_bool:
        return Datum(shape._replace(shown=BOOL.shown), result.words)
    return Datum(shape._replace(is_mixed=True), (*result.words, binary("&", *marks)))


def plain(datum: Datum) -> Datum:
    """Give what `int` does: the same number, but no bool, pointer or member of an enum."""
    shape = bounds(datum)._replace(shown=None, is_mixed=False)
    return Datum(shape, converted(datum, shape))


def as_word(w: StatementWriter, datum: Datum, place: Integer, name: str) -> Value:
    """Give the one word that a map or a global holds. End the run if that would be misread."""
    if place.low < 0 and not bounds(datum).fits_signed:
        datum = _kept(w, datum, f"the number for {name}")
        is_large = binary("s<", binary("^", datum.word, sign_of(datum)), 0)
        w.end_if(is_large, f"{name} holds signed numbers, and so none from 2**63 on")
    return datum.word


def absolute(w: StatementWriter, datum: Datum, name: str) -> Datum:
    low, high = bounds(datum)[:2]
    datum = _kept(w, datum, name)
    return Datum(Integer(max(low, 0), max(-low, high)), (_negated(sign_of(datum), datum.word),))


class _Operands:
    def __init__(
        self, w: StatementWriter, symbol: str, left: Datum, right: Datum, name: str
    ) -> None:
        self.w, self.symbol, self.left, self.right, self.name = w, symbol, left, right, name
        self.a, self.b = bounds(left), bounds(right)

    def kept(self) -> tuple[Value, Value, Value, Value]:
        """Give both words and both signs, each fit to be used several times."""
        self.left = _kept(self.w, self.left, f"the left side of {self.name}")
        self.right = _kept(self.w, self.right, f"the right side of {self.name}")
        return self.left.word, self.right.word, sign_of(self.left), sign_of(self.right)

    def fitted(self, low: int, high: int) -> Integer:
        """Give the bounds of a result whose exact ones are these."""
        if low >= LEAST and high <= MOST:
            return Integer(low, high)
        are_signed = self.a.fits_signed and self.b.fits_signed
        if low >= 0 and not (are_signed and self.symbol in "+-"):
            return Integer(low, high) if high <= MOST_UNSIGNED else Integer(0, MOST_UNSIGNED)
        return Integer(LEAST, MOST if are_signed else MOST_UNSIGNED)

    def simple(self, low: int, high: int, negative: Callable[[Value], Value]) -> Datum:
        """Apply BPF's operator. `negative` gets the word, and sets the top bit if it is so."""
        shape = self.fitted(low, high)
        if shape.is_wide:
            self.kept()
        return self.result(shape, binary(self.symbol, self.left.word, self.right.word), negative)

    def result(self, shape: Integer, word: Value, negative: Callable[[Value], Value]) -> Datum:
        if not shape.is_wide:
            return Datum(shape, (word,))
        word = self.w.keep(word, self.name)
        return Datum(shape, (word, binary("s>>", binary("&", negative(word), word), 63)))


def _sum(o: _Operands) -> Datum:
    def negative(total: Value) -> Value:
        x, y, x_sign, y_sign = o.kept()
        carry = binary("|", binary("&", x, y), binary("&", binary("|", x, y), _inverted(total)))
        return binary("+", binary("+", binary(">>", carry, 63), x_sign), y_sign)

    return o.simple(o.a.low + o.b.low, o.a.high + o.b.high, negative)


def _difference(o: _Operands) -> Datum:
    def negative(rest: Value) -> Value:
        x, y, x_sign, y_sign = o.kept()
        borrow = binary(
            "|", binary("&", _inverted(x), y), binary("&", binary("|", _inverted(x), y), rest)
        )
        return binary("-", binary("-", x_sign, y_sign), binary(">>", borrow, 63))

    return o.simple(o.a.low - o.b.high, o.a.high - o.b.low, negative)


def _product(o: _Operands) -> Datum:
    corners = [x * y for x in o.a[:2] for y in o.b[:2]]
    return o.simple(min(corners), max(corners), lambda _: binary("^", *o.kept()[2:]))


def _bitwise(o: _Operands) -> Datum:
    natural = [each.high for each in (o.a, o.b) if each.low >= 0]
    bits = max(n.bit_length() if n >= 0 else (~n).bit_length() for n in (*o.a[:2], *o.b[:2]))
    low, high = 0 if len(natural) == 2 else -(1 << bits), (1 << bits) - 1
    if o.symbol == "&" and natural:
        low, high = 0, min(natural)
    return o.simple(low, high, lambda _: binary(o.symbol, *o.kept()[2:]))


def _shift(o: _Operands) -> Datum:
    if o.b.low < 0:
        o.kept()
        o.w.end_if(sign_of(o.right), f"the count of {o.name} was negative")
    if o.b.high < 64:  # the mask spares a test for a longer shift
        o.right = Datum(Integer(0, 63), (binary("&", o.right.word, 63),))
    counts = [min(max(count, 0), 64) for count in o.b[:2]]
    o.b = Integer(counts[0], counts[1])  # the count's own type has no say in the result's
    if o.symbol == "<<":
        corners = [x << count for x in o.a[:2] for count in counts]
        return o.simple(min(corners), max(corners), lambda _: sign_of(o.left))
    corners = [x >> count for x in o.a[:2] for count in counts]
    shape = Integer(min(corners), max(corners))
    if not o.a.is_wide:
        return Datum(shape, (binary("s>>" if o.a.low < 0 else ">>", o.left.word, o.right.word),))
    x, count, sign, _ = o.kept()
    return o.result(
        shape, binary("^", binary(">>", binary("^", x, sign), count), sign), lambda _: sign
    )


def _unsigned_division(o: _Operands, symbol: str, dividend: Value, divisor: Value) -> Value:
    value = binary(symbol, dividend, divisor)
    if not ir.may_divide_by_zero(value):
        return value
    result = o.w.copy(ZERO, o.name)
    o.w.add(ir.Try((ir.Assign(result, value),), o.w.ending(f"{o.name} divided by zero")))
    return result


def _floor(o: _Operands) -> tuple[Value, Value]:
    """Give the quotient and its sign. For a negative x and a positive y, x // y is ~(~x // y)."""
    if o.a.low >= 0 and o.b.low >= 0:
        return _unsigned_division(o, "/", o.left.word, o.right.word), ZERO
    if o.a.fits_signed and _is_power_of_two(o.b):
        return binary("s>>", o.left.word, o.b.low.bit_length() - 1), sign_of(o.left)
    x, y, sign, y_sign = o.kept()
    if o.b.low < 0:
        is_not_zero = binary("s>>", binary("|", x, binary("-", ZERO, x)), 63)
        sign = binary("&", binary("^", sign, y_sign), is_not_zero)
    sign = o.w.keep(sign, f"the sign of {o.name}")
    dividend = binary("^", _negated(y_sign, x), sign)
    return binary("^", _unsigned_division(o, "/", dividend, _negated(y_sign, y)), sign), sign


def _quotient(o: _Operands) -> Datum:
    word, sign = _floor(o)
    largest, least_divisor = max(-o.a.low, o.a.high), max(o.b.low, 1)
    if o.b.low < 0:
        return o.result(o.fitted(-largest, largest), word, lambda _: sign)
    shape = Integer(min(o.a.low // least_divisor, 0), max(o.a.high // least_divisor, 0))
    return o.result(shape, word, lambda _: sign)


def _remainder(o: _Operands) -> Datum:
    shape = Integer(min(o.b.low + 1, 0), max(o.b.high - 1, 0))
    if _is_power_of_two(o.b):
        return Datum(shape, (binary("&", o.left.word, o.b.low - 1),))
    if o.a.low >= 0 and o.b.low >= 0:
        return Datum(shape, (_unsigned_division(o, "%", o.left.word, o.right.word),))
    x, y, _, y_sign = o.kept()
    return o.result(shape, binary("-", x, binary("*", _floor(o)[0], y)), lambda _: y_sign)


def _power(o: _Operands) -> Datum:
    if o.left.word == Const(2):
        return operation(o.w, "<<", number(1), o.right, o.name)
    exponent = o.right.word
    if not isinstance(exponent, Const) or not 0 <= exponent.value <= _HIGHEST_POWER:
        raise UsageError("the kernel has no such power", remedy="2 ** n, or x ** 3 and the like")
    result, base = number(1), _kept(o.w, o.left, o.name)
    for _ in range(exponent.value):
        result = operation(o.w, "*", result, base, o.name)
    return result


def _is_power_of_two(shape: Integer) -> bool:
    return shape.low == shape.high > 0 and shape.low.bit_count() == 1


def _kept(w: StatementWriter, datum: Datum, name: str) -> Datum:
    return datum._replace(words=tuple(w.keep(word, name) for word in datum.words))


def _inverted(value: Value) -> Value:
    return binary("^", value, -1)


def _negated(sign: Value, value: Value) -> Value:
    return binary("-", binary("^", value, sign), sign)


_OPERATIONS: dict[str, Callable[[_Operands], Datum]] = {
    "+": _sum, "-": _difference, "*": _product, "//": _quotient, "%": _remainder, "**": _power,
    "&": _bitwise, "|": _bitwise, "^": _bitwise, "<<": _shift, ">>": _shift,
}  # fmt: skip
