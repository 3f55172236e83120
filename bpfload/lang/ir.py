"""The IR: trees of 64-bit operations, and the statements that use them.

A value can fail, by an unreadable `Load` or by reaching `Unknown`. The nearest `Try` then takes
over. `str` gives a value's form for people to read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from bpfload.asm.encoding import signed
from bpfload.asm.insn import SourceLine
from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.nodes import Fields, node, walk

_MASK = (1 << 64) - 1


@node
class Const(Fields):
    value: int  # signed

    def __str__(self) -> str:
        return str(self.value) if abs(self.value) < 1 << 16 else hex(self.value & _MASK)


@node
class Reg(Fields):
    """A register of the probed code."""

    name: str

    def __str__(self) -> str:
        return f"%{self.name}"


class Local:
    """A variable of the generated program. It lasts from its first `Assign` to that list's end."""

    def __init__(self, name: str, *, is_below_64: bool = False) -> None:
        self.name, self.is_below_64 = name, is_below_64  # so a shift by it needs no check

    def __str__(self) -> str:
        return self.name


class Buffer:
    """The address of temporary bytes. They last from their `Allot` to the end of that list.

    An opaque one lies in scratch memory, whose contents the verifier does not follow. Its margins
    are further bytes, in front of it and behind it.
    """

    def __init__(self, name: str, size: int, *, is_opaque: bool = False) -> None:
        self.name, self.size, self.is_opaque = name, size, is_opaque
        self.margins = 0, 0
        self.within: tuple[Buffer, int] | None = None  # it is then that part of another

    def __str__(self) -> str:
        return self.name


CONTEXT, FRAME = Local("ctx"), Local("the frame")  # these two are always there


@node
class RecordAddress(Fields):
    """ctx, or another record's address, as a plain number. A pointer allows little arithmetic."""

    context: Value

    def __str__(self) -> str:
        return str(self.context)


RECORD = RecordAddress(CONTEXT)


@node
class MapAddress(Fields):
    """A map, as helpers take it, or the address of a place in a one-entry array."""

    ref: MapRef | MapValueRef

    def __str__(self) -> str:
        return f"the map {self.ref[0]}"


@node
class HelperCall(Fields):
    helper: int
    name: str  # of what it gives or does, such as "$cpu" or "reserve a record"
    arguments: tuple[Value, ...] = ()

    def __str__(self) -> str:
        return self.name


CPU, CURRENT_TASK = HelperCall(8, "$cpu"), HelperCall(35, "$task")
# The address of the probed function. For a uprobe, it is 0 before Linux 6.6.
FUNCTION = HelperCall(173, "$function", (CONTEXT,))


@node
class Load(Fields):
    """One to eight bytes of the kernel's or the program's memory. It can fail."""

    address: Value
    size: int
    user: bool
    signed: bool = False

    def __str__(self) -> str:
        return f"*({_width(8 * self.size, self.signed)} *){_grouped(self.address)}"


@node
class DirectLoad(Fields):
    """1, 2, 4 or 8 bytes of ctx, a buffer or a map's value, which the verifier knows to exist."""

    address: Value
    size: int = 8
    name: str = ""

    def __str__(self) -> str:
        return self.name or f"*(u{8 * self.size} *){_grouped(self.address)}"


@node
class Extend(Fields):
    """The low bits of a value."""

    value: Value
    bits: int
    signed: bool

    def __str__(self) -> str:
        return f"({_width(self.bits, self.signed)}){_grouped(self.value)}"


@node
class Binary(Fields):
    """A shift by 64 or more shifts everything out, and a division by zero fails.

    The operator "min" takes a small constant on its right, and gives the verifier a bound.
    """

    operator: str  # as in C, on unsigned numbers; a leading s makes them signed
    left: Value
    right: Value

    def __str__(self) -> str:
        if self.operator == "+" and isinstance(self.right, Const) and self.right.value < 0:
            return f"{_grouped(self.left)} - {Const(-self.right.value)}"
        return f"{_grouped(self.left)} {self.operator} {_grouped(self.right)}"


@node
class Choice(Fields):
    condition: Value
    then: Value
    otherwise: Value

    def __str__(self) -> str:
        return f"{_grouped(self.condition)} ? {_grouped(self.then)} : {self.otherwise}"


@node
class Unknown(Fields):
    """A value that turns out to be missing on this hit."""

    absent: Absent = Absent(Reason.OVERWRITTEN, "it can be recovered on some hits only")

    def __str__(self) -> str:
        return "unknown"


@node
class Computed(Fields):
    """A value that some statements lead up to. Their locals and buffers last until it is known."""

    statements: Statements
    value: Value
    name: str = ""

    def __str__(self) -> str:
        return self.name or str(self.value)


@node
class AtEntry(Fields):
    """At a return, the address of what the call's entry kept. It fails if that was missing.

    `kept.bound` replaces it before any code is generated.
    """

    source: Source
    size: int

    def __str__(self) -> str:
        return f"&entry({self.source})"


Value = (
    Const | Reg | Local | Buffer | MapAddress | HelperCall | Load | DirectLoad | Extend | Binary
    | Choice | Unknown | Computed | AtEntry | RecordAddress
)  # fmt: skip


@node
class Copy(Fields):
    """A struct or array that lies whole in memory."""

    address: Value
    size: int
    user: bool

    def __str__(self) -> str:
        return f"{self.size} bytes at {self.address}"


@node
class Words(Fields):
    """A struct, array or string that is put together eight bytes at a time."""

    words: tuple[Value, ...]
    size: int
    is_text: bool = False  # it ends in NUL, even where it is cut

    def __str__(self) -> str:
        return "{" + ", ".join(map(str, self.words)) + "}"


@node
class CString(Fields):
    address: Value
    user: bool
    length: Value | None = None  # it ends there if no NUL comes first
    if_shorter: Unknown | None = None  # how it fails if one does

    def __str__(self) -> str:
        return f"string at {self.address}"


@node
class Counted(Fields):
    """Every byte of a run that has a length, NULs too, and then zeros.

    In front of them is their number, in COUNT_SIZE bytes, with IS_CUT if the run has more.
    """

    run: CString
    most: Value | None = None  # the size of the buffer in which the run starts
    has_count: bool = True

    def __str__(self) -> str:
        return f"{_grouped(cast(Value, self.run.length))} bytes at {self.run.address}"


@node
class Noted(Fields):
    """A value, and `size` bytes from its start a note. One that cannot be had is empty."""

    value: Source
    size: int
    note: Counted

    def __str__(self) -> str:
        return str(self.value)


@node
class EitherText(Fields):
    condition: Value
    then: Source
    otherwise: Source

    def __str__(self) -> str:
        return f"{_grouped(self.condition)} ? {self.then} : {self.otherwise}"


@node
class Filled(Fields):
    """Bytes that some statements write, from the address in `to` on. They need all their room."""

    to: Local
    statements: Statements
    size: int
    name: str

    def __str__(self) -> str:
        return self.name


Source = Value | Copy | Words | CString | Counted | Noted | EitherText | Filled

# A statement's `what` names its subject, for the reasons on its instructions.


@node
class Assign(Fields):
    local: Local
    value: Value


@node
class Allot(Fields):
    buffer: Buffer


@node
class Store(Fields):
    """Write at most `size` bytes. The address `to` must need no helper."""

    to: Value
    size: int
    source: Source
    what: str


@node
class Clear(Fields):
    to: Value
    size: int
    what: str


@node
class AtomicAdd(Fields):
    to: Value
    value: Value
    what: str
    is_barrier: bool = False  # no load or store moves across it; this needs Linux 5.12


@node
class Tally(Fields):
    """Add 1 to the count of some mishap. A case of an `If` that starts so is taken to be rare."""

    counter: MapAddress
    report: str  # what follows the count, where it is shown


@node
class CompareExchange(Fields):
    """Store `value` if `to` holds `seen`, which becomes what it held. It needs Linux 5.12."""

    to: Value
    seen: Local
    value: Local
    what: str


@node
class If(Fields):
    condition: Value
    what: str
    then: Statements
    otherwise: Statements = ()
    claim: str = ""  # what it means that the condition holds, such as "the key is new"


@node
class Require(Fields):
    """Fail as `failure` does, unless the condition holds."""

    condition: Value
    failure: Unknown


@node
class Try(Fields):
    """Run `body` until a value fails, and then `missing`; or `unreadable`, if it applies."""

    body: Statements
    missing: Statements = ()
    unreadable: Statements | None = None


@node
class Block(Fields):
    """Statements that a `Leave` of the same name ends early."""

    name: str
    body: Statements


@node
class Leave(Fields):
    name: str


@node
class Repeat(Fields):
    """Run `body` with `counter` from 0 up to, but not including, `times`, which is at least 1."""

    counter: Local
    times: int
    body: Statements


@node
class Return(Fields):
    value: Value
    what: str


@node
class AtLine(Fields):
    """What follows was written for this line of the user's source."""

    source: SourceLine


@node
class Pass(Fields):
    """Leave values in r1 and up, for the code that follows. It is the last statement."""

    values: tuple[Value, ...]
    names: tuple[str, ...]


Statement = (
    Assign | Allot | Store | Clear | AtomicAdd | HelperCall | If | Try | Block | Leave | Repeat
    | Require | Return | Pass | CompareExchange | AtLine | Tally
)  # fmt: skip
Statements = tuple[Statement, ...]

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
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
SHIFTS = ("<<", ">>", "s>>")


def const(value: int) -> Const:
    return Const(signed(value, 64))


def binary(symbol: str, left: Value, right: Value | int) -> Value:
    right = const(right) if isinstance(right, int) else right
    if isinstance(right, Const):
        if isinstance(left, Const) and symbol in _FOLDS:
            return const(_FOLDS[symbol](left.value, right.value))
        if (right.value == 0 and symbol in _NEUTRAL_ZERO) or (right.value, symbol) == (1, "*"):
            return left
        if symbol == "-":
            return binary("+", left, -right.value)
        if symbol in SHIFTS and not 0 <= right.value < 64:
            return Binary(symbol, left, Const(63)) if symbol == "s>>" else Const(0)
        base, offset = base_and_offset(left)
        if symbol == "+" and offset:
            return binary("+", base, offset + right.value)
    elif isinstance(left, Const) and symbol in ("+", "*", "&", "|", "^"):
        return binary(symbol, right, left)
    return Binary(symbol, left, right)


def extend(value: Value, bits: int, is_signed: bool) -> Value:
    if bits >= 64 or (bits > 1 and is_truth(value)):
        return value
    if isinstance(value, Const):
        return Const(signed(value.value, bits) if is_signed else value.value & (1 << bits) - 1)
    is_shifted = isinstance(value, Binary) and (value.operator, value.right) == (">>", Const(32))
    if is_shifted and (bits, is_signed) == (32, False):
        return value
    if isinstance(value, Load) and 8 * value.size == bits:
        return value._replace(signed=is_signed)
    if isinstance(value, Extend) and value.bits >= bits:
        return Extend(value.value, bits, is_signed)
    if isinstance(value, Load | Extend) and (is_signed or not value.signed):
        is_narrower = (8 * value.size if isinstance(value, Load) else value.bits) < bits
        return value if is_narrower else Extend(value, bits, is_signed)
    return Extend(value, bits, is_signed)


def is_truth(value: Value) -> bool:
    """Say whether a value can only be 0 or 1."""
    if isinstance(value, Choice):
        return is_truth(value.then) and is_truth(value.otherwise)
    if isinstance(value, Computed):
        return is_truth(value.value)
    if isinstance(value, Const | Unknown):
        return value in (Const(0), Const(1)) or isinstance(value, Unknown)
    return isinstance(value, Binary) and value.operator.removeprefix("s") in _COMPARISONS


def choice(condition: Value, then: Value, otherwise: Value) -> Value:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Choice(condition, then, otherwise)


def let(value: Value, use: Callable[[Value], Value]) -> Value:
    """Return `use(value)`, in which the value is computed once however often it appears."""
    if isinstance(value, Const | Reg | Local):
        return use(value)
    local = Local(_grouped(value)[:60])
    return Computed((Assign(local, value),), use(local))


def otherwise(value: Value, fallback: Value) -> Value:
    """Return a value that is `fallback` where `value` fails."""
    local = Local(_grouped(value)[:60])
    return Computed((Assign(local, fallback), Try((Assign(local, value),))), local)


def nodes(tree: Source | Statements) -> Iterator[Source | Statement]:
    """Yield all that a tree is made of, but for the locals and buffers inside it."""
    return walk(tree)


def shape(tree: Source | Statement) -> Hashable:
    """Return what is equal for trees that compile alike, though each has locals of its own."""
    numbers: dict[object, int] = {CONTEXT: 0, FRAME: 1}

    def of(part: Any) -> Hashable:
        if isinstance(part, tuple):
            return type(part), *map(of, part)
        if isinstance(part, Local | Buffer):
            return numbers.setdefault(part, len(numbers)), part.name, getattr(part, "size", None)
        return cast(Hashable, part)

    return of(tree)


def can_fail(source: Source) -> bool:
    failing = Load | Copy | CString | Unknown | AtEntry
    return any(isinstance(part, failing) or may_divide_by_zero(part) for part in nodes(source))


def may_divide_by_zero(part: object) -> bool:
    if not isinstance(part, Binary) or part.operator[-1] not in "/%":
        return False
    return not (isinstance(part.right, Const) and part.right.value)


def may_be_undefined(source: Source) -> bool:
    return any(
        may_divide_by_zero(part)
        or (isinstance(part, Unknown) and part.absent.reason is Reason.UNDEFINED)
        for part in nodes(source)
    )


def gap_in(source: Source) -> Absent | None:
    """Say why there is no value on some hits, even if memory can be read and operands are sound."""
    gaps = (part.absent for part in nodes(source) if isinstance(part, Unknown))
    return next((gap for gap in gaps if gap.reason is not Reason.UNDEFINED), None)


def on_this_cpu(address: Value, offsets: Value) -> Value:
    """A per-CPU variable's address, from its symbol's and that of `__per_cpu_offset`."""
    return binary("+", Load(binary("+", binary("*", CPU, 8), offsets), 8, False), address)


def base_and_offset(value: Value) -> tuple[Value, int]:
    if isinstance(value, Binary) and value.operator == "+" and isinstance(value.right, Const):
        return value.left, value.right.value
    return value, 0


def register_offset(value: Value) -> tuple[str, int] | None:
    """The two parts of a value that is a register plus a constant."""
    base, offset = base_and_offset(value)
    return (base.name, offset) if isinstance(base, Reg) else None


def _grouped(value: Value) -> str:
    return f"({value})" if isinstance(value, Binary | Choice) else str(value)


def _width(bits: int, is_signed: bool) -> str:
    return f"s{bits}" if is_signed else f"u{bits}"
