"""Runs a DWARF expression on symbols instead of numbers, which gives a tree of values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from bpfload.elf.file import decoding
from bpfload.elf.units import Entry, Unit
from bpfload.probe import places, values
from bpfload.probe.dwarf_types import FLOAT_ENCODINGS, SIGNED_ENCODINGS
from bpfload.probe.places import Absent, Held, Literal, Memory, Piece, Pieces, Place, Pointing
from bpfload.probe.values import Choice, Const, Load, Unavailable, Value, binary, const, extend

MAX_NODES = 300
MAX_STEPS = 2000

_DW_OP_REG0 = 0x50

_NUMBERED = re.compile(r"(lit|reg|breg)([0-9]+)")
_CONSTANT = re.compile(r"const[1248]?[us]")
_SYNONYMS = {"addr_index": "addrx", "const_index": "constx", "push_tls_address": "form_tls_address"}
_WHY_NOT = {
    "form_tls_address": "it is thread-local",
    "parameter_ref": "only the caller has its value",
    "uninit": "it is not initialised here",
}
# Each operator for unsigned and for signed operands.
_ARITHMETIC = {
    "plus": ("+", "+"),
    "minus": ("-", "-"),
    "mul": ("*", "*"),
    "and": ("&", "&"),
    "or": ("|", "|"),
    "xor": ("^", "^"),
    "div": ("/", "s/"),
    "mod": ("%", "s%"),
    "shl": ("<<", "<<"),
    "shr": (">>", ">>"),
    "shra": ("s>>", "s>>"),
}
# The operations whose low bits depend on an operand's high ones, and whether they are signed.
_SEES_HIGH_BITS = {"div": True, "shra": True, "abs": True, "mod": False, "shr": False}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY: dict[str, Callable[[Value], Value]] = {
    "neg": lambda x: binary("-", Const(0), x),
    "not": lambda x: binary("^", x, -1),
    "abs": lambda x: Choice(binary("s<", x, 0), binary("-", Const(0), x), x),
}
# The top of the stack after each, as depths in the stack before; and how many it takes.
_SHUFFLES = {
    "dup": (1, (0, 0)),
    "drop": (1, ()),
    "over": (2, (1, 0, 1)),
    "swap": (2, (0, 1)),
    "rot": (3, (0, 2, 1)),
    "nop": (0, ()),
}


class Machine(Protocol):
    """The state of the probed code. Each method may raise Unavailable."""

    @property
    def user(self) -> bool: ...
    def register(self, number: int) -> Value: ...
    def static(self, address: int) -> Value: ...
    def cfa(self) -> Value: ...
    def frame_base(self) -> Value: ...
    def on_entry(self, number: int) -> Value: ...
    def place_of(self, variable: Entry) -> Place: ...
    def width(self, number: int, on_entry: bool) -> int | None:
        """How many bits the variable has that a register holds, if one does."""


class _Type(NamedTuple):
    bits: int = 64
    signed: bool | None = None  # DWARF's generic type is signed or not as the operation likes
    is_float: bool = False


class _Item(NamedTuple):
    value: Value  # extended as its type says
    type: _Type = _Type()
    width: int | None = None  # of the narrow variable that an untyped value comes from


class _Operation(NamedTuple):
    name: str
    operands: Sequence[Any]
    offset: int


def evaluate(expression: bytes, unit: Unit, machine: Machine, size: int = 0) -> Place:
    """The place that a location expression describes. One piece may be absent and others not.

    `size` is that of the variable, if it is known.
    """
    with decoding("a location expression"):
        try:
            operations = list(map(_normalised, unit.operations(expression)))
        except KeyError as error:
            return Absent(f"bpfload cannot compile DWARF operation {error.args[0]:#x}")
    pieces, first = [], 0
    for at, (name, operands, _) in enumerate(operations):
        if name in ("piece", "bit_piece"):
            bits, start = (8 * operands[0], 0) if name == "piece" else operands
            place = _Run(operations[first:at], operations[at].offset, unit, machine, bits).place()
            pieces.append(Piece(bits, place, start))
            first = at + 1
    if pieces:
        return Pieces(tuple(pieces))
    return _Run(operations, len(expression), unit, machine, 8 * size).place()


def register_location(number: int) -> bytes:
    """The expression that puts a variable in a general register."""
    return bytes([_DW_OP_REG0 + number])


def value_of(place: Place) -> Value:
    """The result of an expression that gives a number, such as a frame base."""
    return place.address if isinstance(place, Memory) else places.read(place, 0, 64)


def _normalised(operation: Any) -> _Operation:
    name = operation.op_name.removeprefix("DW_OP_").removeprefix("GNU_")
    operands = operation.args
    if numbered := _NUMBERED.fullmatch(name):
        name = "constu" if numbered[1] == "lit" else numbered[1] + "x"
        operands = [int(numbered[2]), *operands]
    name = "constu" if _CONSTANT.fullmatch(name) else _SYNONYMS.get(name, name)
    return _Operation(name, operands, operation.offset)


class _Run:
    def __init__(
        self, operations: list[_Operation], end: int, unit: Unit, machine: Machine, bits: int
    ) -> None:
        self._operations, self._unit, self._machine = operations, unit, machine
        self._index_at = {op.offset: at for at, op in enumerate(operations)} | {
            end: len(operations)
        }
        self._steps = 0
        # gcc divides and shifts a 32-bit value as if the rest of its register were clean.
        names = [operation.name for operation in operations]
        is_narrowed = any(
            op.name == "constu" and op.operands[0] in (32, 0xFFFF_FFFF) for op in operations
        )
        may_be_narrow = is_narrowed or (0 < bits < 64 and "stack_value" in names)
        self._is_careless = (
            may_be_narrow and unit.is_from_gcc and not _SEES_HIGH_BITS.keys().isdisjoint(names)
        )

    def place(self) -> Place:
        if not self._operations:
            return Absent()
        for operation in self._operations:
            if operation.name in _WHY_NOT:
                return Absent(_WHY_NOT[operation.name])
        name, operands, _ = self._operations[-1]
        try:
            if name == "regx" and len(self._operations) == 1:
                return Held(self._machine.register(operands[0]))
            if name == "implicit_value":
                return Literal(bytes(operands[0]))
            if name == "implicit_pointer":
                if not operands[0]:
                    return Absent()  # gcc leaves it so in split units
                target = self._unit.dwarf.entry(operands[0])
                return Pointing(self._machine.place_of(target), operands[1])
            value = self._run(0, [])
        except Unavailable as lack:
            return Absent(str(lack))
        except (IndexError, RecursionError):
            return Absent("its location expression is malformed")
        return Held(value) if name == "stack_value" else Memory(value, self._machine.user)

    def _run(self, at: int, stack: list[_Item]) -> Value:
        while at < len(self._operations):
            name, operands, offset = self._operations[at]
            at += 1
            self._steps += 1
            if name in ("skip", "bra"):
                target = self._index_at.get(offset + 3 + operands[0])
                if target is None:
                    raise IndexError(name)
                condition = Const(1) if name == "skip" else stack.pop().value
                if not isinstance(condition, Const):
                    arms = self._run(target, stack.copy()), self._run(at, stack)
                    return _limited(Choice(condition, *arms))
                at = target if condition.value else at
            elif name in _SHUFFLES:
                count, order = _SHUFFLES[name]
                taken = [stack.pop() for _ in range(count)]
                stack += [taken[depth] for depth in order]
            elif name != "stack_value" or at < len(self._operations):
                item = self._item(name, operands, stack)
                stack.append(item._replace(value=_limited(item.value)))
            if self._steps > MAX_STEPS:
                raise Unavailable("its location expression loops")
        return stack[-1].value

    def _item(self, name: str, operands: Sequence[Any], stack: list[_Item]) -> _Item:
        """What an operation pushes, once it has popped its inputs."""
        machine = self._machine
        if name in _ARITHMETIC or name in _COMPARISONS:
            right, left = _integer(stack.pop()), _integer(stack.pop())
            if self._is_careless and name in _SEES_HIGH_BITS and not _is_extension(name, right):
                left = _cleaned(left, _SEES_HIGH_BITS[name])
                right = _cleaned(right, _SEES_HIGH_BITS[name]) if name in ("div", "mod") else right
            return _combine(name, left, right)
        if name in _UNARY:
            item = _integer(stack.pop())
            item = _cleaned(item, True) if self._is_careless and name == "abs" else item
            return _typed(_UNARY[name](item.value), item.type)._replace(width=item.width)
        match name:
            case "constu":
                return _Item(const(operands[0]))
            case "addr":
                return _Item(machine.static(operands[0]))
            case "addrx":
                return _Item(machine.static(self._unit.address(operands[0])))
            case "bregx":
                width = machine.width(operands[0], False) if self._is_careless else None
                return _Item(binary("+", machine.register(operands[0]), operands[1]), width=width)
            case "fbreg":
                return _Item(binary("+", machine.frame_base(), operands[0]))
            case "call_frame_cfa":
                return _Item(machine.cfa())
            case "pick":
                return stack[-1 - int(operands[0])]
            case "plus_uconst":
                return _combine("plus", _integer(stack.pop()), _Item(const(operands[0])))
            case "deref" | "deref_size" | "deref_type" if not operands or 0 < operands[0] <= 8:
                loaded = Load(stack.pop().value, operands[0] if operands else 8, machine.user)
                return _typed(loaded, self._type(operands[1] if operands[1:] else 0))
            case "regval_type":
                return _typed(machine.register(operands[0]), self._type(operands[1]))
            case "const_type":
                number = int.from_bytes(bytes(operands[1]), "little")
                return _typed(const(number), self._type(operands[0]))
            case "convert":
                converted = _Item(_integer(stack.pop()).value, self._type(operands[0]))
                return _typed(_integer(converted).value, converted.type)
            case "entry_value" if len(operands[0]) == 1:
                inner = _normalised(operands[0][0])
                if inner.name == "regx":
                    width = machine.width(inner.operands[0], True) if self._is_careless else None
                    return _Item(machine.on_entry(inner.operands[0]), width=width)
                if inner.name == "regval_type":
                    return _typed(
                        machine.on_entry(inner.operands[0]), self._type(inner.operands[1])
                    )
        raise Unavailable(f"bpfload cannot compile DW_OP_{name}")

    def _type(self, offset: int) -> _Type:
        if not offset:
            return _Type()
        entry = self._unit.entry(self._unit.offset + offset)
        bits, encoding = (
            entry.own("bit_size") or 8 * (entry.own("byte_size") or 0),
            entry.own("encoding"),
        )
        if not 0 < bits <= 64:
            raise Unavailable(f"bpfload cannot compile {bits}-bit arithmetic")
        return _Type(bits, encoding in SIGNED_ENCODINGS, encoding in FLOAT_ENCODINGS)


def _combine(name: str, left: _Item, right: _Item) -> _Item:
    type_, value = left.type, left.value
    is_signed = name != "mod" if type_.signed is None else type_.signed
    if name in _COMPARISONS:
        sign = "s" if is_signed and name not in ("eq", "ne") else ""
        return _Item(binary(sign + _COMPARISONS[name], value, right.value))
    if name in ("shr", "shra"):
        value = extend(value, type_.bits, name == "shra")
    result = _typed(binary(_ARITHMETIC[name][is_signed], value, right.value), type_)
    is_alike = isinstance(right.value, Const) or right.width == left.width
    return result._replace(width=left.width) if is_alike and name not in ("shl", "and") else result


def _is_extension(name: str, right: _Item) -> bool:
    """Whether a shift is one of 64 bits for certain, as when it extends a sign."""
    return name in ("shr", "shra") and isinstance(right.value, Const) and right.value.value >= 32


def _cleaned(item: _Item, is_signed: bool) -> _Item:
    """Extend an operand that is narrow. One of unknown width must be the same either way."""
    value = item.value
    if item.type.signed is not None or isinstance(value, Const):
        return item
    if item.width == 32:
        return item._replace(value=extend(value, 32, is_signed))
    is_same = binary("==", extend(value, 32, is_signed), value)
    return item._replace(value=Choice(is_same, value, values.Unknown()))


def _typed(value: Value, type_: _Type) -> _Item:
    return _Item(extend(value, type_.bits, bool(type_.signed)), type_)


def _integer(item: _Item) -> _Item:
    if item.type.is_float:
        raise Unavailable("it takes floating-point arithmetic, which BPF lacks")
    return item


def _limited(value: Value) -> Value:
    if any(True for _ in islice(values.nodes(value), MAX_NODES, None)) or _cost(value) > MAX_NODES:
        raise Unavailable(f"its location takes more than {MAX_NODES} operations")
    return value


def _cost(node: tuple[Any, ...]) -> int:
    """Signed division is compiled from several copies of its operands, and nesting multiplies."""
    copies = 4 if isinstance(node, values.Binary) and node[0] in ("s/", "s%") else 1
    return 1 + copies * sum(_cost(part) for part in node if isinstance(part, tuple))
