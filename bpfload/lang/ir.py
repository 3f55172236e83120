"""A small tree of 64-bit operations: what a location comes to, before it becomes BPF.

The nodes are tuples, so tell them apart with isinstance. `str` gives a form for people to read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bpfload.asm.encoding import signed

_MASK = (1 << 64) - 1


class Unavailable(Exception):
    """There is no value at this site. The text says why."""


class Const(NamedTuple):
    value: int  # signed

    def __str__(self) -> str:
        return str(self.value) if abs(self.value) < 1 << 16 else hex(self.value & _MASK)


class Reg(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f"%{self.name}"


class HelperCall(NamedTuple):
    """What a helper answers, given ctx."""

    helper: int
    name: str

    def __str__(self) -> str:
        return f"${self.name}"


CPU, CURRENT_TASK = HelperCall(8, "cpu"), HelperCall(35, "task")
FUNCTION = HelperCall(
    173, "function"
)  # the address of the probed one; for a uprobe, 0 before Linux 6.6


class Load(NamedTuple):
    """One to eight bytes of memory. It can fail."""

    address: Value
    size: int
    user: bool
    signed: bool = False

    def __str__(self) -> str:
        return f"*({'us'[self.signed]}{8 * self.size} *){_grouped(self.address)}"


class Extend(NamedTuple):
    """The low bits of a value."""

    value: Value
    bits: int
    signed: bool

    def __str__(self) -> str:
        return f"({'us'[self.signed]}{self.bits}){_grouped(self.value)}"


class Binary(NamedTuple):
    operator: str  # as in C, on unsigned numbers; a leading s makes them signed
    left: Value
    right: Value

    def __str__(self) -> str:
        if self.operator == "+" and isinstance(self.right, Const) and self.right.value < 0:
            return f"{_grouped(self.left)} - {Const(-self.right.value)}"
        return f"{_grouped(self.left)} {self.operator} {_grouped(self.right)}"


class Choice(NamedTuple):
    condition: Value
    then: Value
    otherwise: Value

    def __str__(self) -> str:
        return f"{_grouped(self.condition)} ? {_grouped(self.then)} : {self.otherwise}"


class Unknown(NamedTuple):
    """The arm of a Choice on which there turns out to be no value."""

    def __str__(self) -> str:
        return "unknown"


Value = Const | Reg | HelperCall | Load | Extend | Binary | Choice | Unknown


class Copy(NamedTuple):
    """A struct or array that lies whole in memory."""

    address: Value
    size: int
    user: bool

    def __str__(self) -> str:
        return f"{self.size} bytes at {self.address}"


class Words(NamedTuple):
    """A struct, array or string that is put together eight bytes at a time."""

    words: tuple[Value, ...]

    def __str__(self) -> str:
        return "{" + ", ".join(map(str, self.words)) + "}"


class CString(NamedTuple):
    address: Value
    user: bool
    length: Value | None = None  # it ends there if no NUL comes first

    def __str__(self) -> str:
        return f"string at {self.address}"


Source = Value | Copy | Words | CString

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << min(b & _MASK, 64),
    ">>": lambda a, b: (a & _MASK) >> min(b & _MASK, 64),
    "s>>": lambda a, b: a >> min(b & _MASK, 64),
    "==": operator.eq,
    "!=": operator.ne,
}
_NEUTRAL_ZERO = ("+", "-", "|", "^", "<<", ">>", "s>>")
SHIFTS = ("<<", ">>", "s>>")


def const(value: int) -> Const:
    return Const(signed(value, 64))


def binary(symbol: str, left: Value, right: Value | int) -> Value:
    right = const(right) if isinstance(right, int) else right
    if isinstance(right, Const):
        if isinstance(left, Const) and symbol in _FOLDS:
            return const(_FOLDS[symbol](left.value, right.value))
        if right.value == 0 and symbol in _NEUTRAL_ZERO:
            return left
        if symbol == "-":
            return binary("+", left, -right.value)
        if symbol in SHIFTS and not 0 <= right.value < 64:
            return Binary(symbol, left, Const(63)) if symbol == "s>>" else Const(0)
        is_sum = symbol == "+" and isinstance(left, Binary) and left.operator == "+"
        if is_sum and isinstance(left, Binary) and isinstance(left.right, Const):
            return binary("+", left.left, left.right.value + right.value)
    elif isinstance(left, Const) and symbol in ("+", "*", "&", "|", "^"):
        return binary(symbol, right, left)
    return Binary(symbol, left, right)


def extend(value: Value, bits: int, is_signed: bool) -> Value:
    if bits >= 64:
        return value
    if isinstance(value, Const):
        return Const(signed(value.value, bits) if is_signed else value.value & (1 << bits) - 1)
    if isinstance(value, Load) and 8 * value.size == bits:
        return value._replace(signed=is_signed)
    if isinstance(value, Extend) and value.bits >= bits:
        return Extend(value.value, bits, is_signed)
    return Extend(value, bits, is_signed)


def nodes(source: Source) -> Iterator[Source]:
    """`source` and all that it is made of."""
    pending = [source]
    while pending:
        node = pending.pop()
        yield node
        parts = node.words if isinstance(node, Words) else node
        pending += [part for part in parts if isinstance(part, tuple)]  # type: ignore[misc]


def is_certain(source: Source) -> bool:
    """Whether there is a value on every hit, given that memory can be read."""
    return not any(isinstance(node, Unknown) for node in nodes(source))


def on_this_cpu(address: Value, offsets: Value) -> Value:
    """A per-CPU variable's address, from its symbol's and that of `__per_cpu_offset`."""
    return binary("+", Load(binary("+", binary("*", CPU, 8), offsets), 8, False), address)


def register_offset(value: Value) -> tuple[str, int] | None:
    """The two parts of a value that is a register plus a constant."""
    if isinstance(value, Reg):
        return value.name, 0
    is_sum = isinstance(value, Binary) and value.operator == "+"
    if is_sum and isinstance(value, Binary) and isinstance(value.left, Reg):
        return (value.left.name, value.right.value) if isinstance(value.right, Const) else None
    return None


def _grouped(value: Value) -> str:
    return f"({value})" if isinstance(value, Binary | Choice) else str(value)
