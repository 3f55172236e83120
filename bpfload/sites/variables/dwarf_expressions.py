"""Runs a DWARF expression on symbols instead of numbers, which gives a tree of values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, Protocol

from bpfload.formats.dwarf.operations import DwarfOperation
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.formats.elf.file import decoding
from bpfload.lang import ir, locations
from bpfload.lang.dwarf_types import FLOAT_ENCODINGS, SIGNED_ENCODINGS
from bpfload.lang.ir import Choice, Const, Load, Value, binary, const, extend
from bpfload.lang.locations import (
    ImplicitPointer,
    InMemory,
    Literal,
    Location,
    Piece,
    Pieces,
    RegisterValue,
)
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.sites.variables.operands import DwarfOperand, OperandType, Reading, typed

MAX_NODES = 300
MAX_STEPS = 2000

_DW_OP_REG0 = 0x50

_NUMBERED = re.compile(r"(lit|reg|breg)([0-9]+)")
_CONSTANT = re.compile(r"const[1248]?[us]")
_LLVM_TYPE = re.compile(r"DW_ATE_(?:un)?signed_([0-9]{1,4})")
_SYNONYMS = {"addr_index": "addrx", "const_index": "constx", "push_tls_address": "form_tls_address"}
_WHY_NOT = {
    "parameter_ref": "only the caller has its value",
    "variable_value": "it depends on another variable",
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


class ProbedState(Protocol):
    """The state of the probed code. Each method may raise Unavailable."""

    @property
    def user(self) -> bool: ...
    def register(self, number: int) -> Value: ...
    def static(self, address: int, is_storage: bool = False) -> Value: ...
    def thread_local(self, offset: int) -> Value: ...
    def cfa(self) -> Value: ...
    def frame_base(self) -> Value: ...
    def on_entry(self, number: int) -> Value: ...
    def place_of(self, variable: Entry) -> Location: ...
    def type_in(self, number: int, on_entry: bool) -> OperandType | None:
        """That of the variable that a register holds, if one does."""


def evaluate(expression: bytes, unit: Unit, machine: ProbedState, size: int = 0) -> Location:
    """The place that a location expression describes. One piece may be absent and others not.

    `size` is that of the variable, if it is known.
    """
    with suppress(Unavailable):  # most often it is a register, and there is nothing to run
        if len(expression) == 1 and 0 <= (number := expression[0] - _DW_OP_REG0) < 32:
            return RegisterValue(machine.register(number))
    with decoding("a location expression"):
        try:
            operations = list(map(_normalised, unit.operations(expression)))
        except KeyError as error:
            return Absent(
                Reason.UNSUPPORTED, f"bpfload cannot compile DWARF operation {error.args[0]:#x}"
            )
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


def value_of(place: Location) -> Value:
    """The result of an expression that gives a number, such as a frame base."""
    return place.address if isinstance(place, InMemory) else locations.read(place, 0, 64)


@lru_cache(maxsize=4096)
def _normalised(operation: DwarfOperation) -> DwarfOperation:
    name = operation.name.removeprefix("GNU_")
    operands = operation.operands
    if numbered := _NUMBERED.fullmatch(name):
        name = "constu" if numbered[1] == "lit" else numbered[1] + "x"
        operands = (int(numbered[2]), *operands)
    name = "constu" if _CONSTANT.fullmatch(name) else _SYNONYMS.get(name, name)
    return DwarfOperation(name, operands, operation.offset)


class _Run:
    def __init__(
        self,
        operations: list[DwarfOperation],
        end: int,
        unit: Unit,
        machine: ProbedState,
        bits: int,
    ) -> None:
        self._operations, self._unit, self._machine = operations, unit, machine
        self._index_at = {op.offset: at for at, op in enumerate(operations)} | {
            end: len(operations)
        }
        self._steps = 0
        names = [operation.name for operation in operations]
        constants = (op.operands[0] for op in operations if op.name == "constu")
        self._bits = bits = bits if "stack_value" in names else 0
        is_careless = unit.is_from_gcc or unit.is_from_llvm
        self._reading = Reading(names, constants, bits, unit.is_from_llvm) if is_careless else None

    def place(self) -> Location:
        if not self._operations:
            return Absent()
        for operation in self._operations:
            if operation.name in _WHY_NOT:
                return Absent(Reason.OPTIMISED_OUT, _WHY_NOT[operation.name])
        name, operands, _ = self._operations[-1]
        try:
            if name == "regx" and len(self._operations) == 1:
                return RegisterValue(self._machine.register(operands[0]))
            if name == "implicit_value":
                return Literal(operands[0])
            if name == "implicit_pointer":
                if not operands[0]:
                    return Absent()  # gcc leaves it so in split units
                target = self._unit.dwarf.entry(operands[0])
                return ImplicitPointer(self._machine.place_of(target), operands[1])
            value = self._run(0, [])
        except Unavailable as lack:
            return lack.absent
        except (IndexError, RecursionError):
            return Absent(Reason.UNSUPPORTED, "its location expression is malformed")
        return (
            RegisterValue(value) if name == "stack_value" else InMemory(value, self._machine.user)
        )

    def _run(self, at: int, stack: list[DwarfOperand]) -> Value:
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
                item = self._item(name, operands, stack, at)
                stack.append(item._replace(value=_limited(item.value)))
            if self._steps > MAX_STEPS:
                raise Unavailable(Reason.UNSUPPORTED, "its location expression loops")
        return stack[-1].value

    def _item(
        self, name: str, operands: Sequence[Any], stack: list[DwarfOperand], following: int
    ) -> DwarfOperand:
        """What an operation pushes, once it has popped its inputs."""
        machine = self._machine
        if name in _ARITHMETIC or name in _COMPARISONS:
            return _combine(name, *self._take(name, 2, stack, following))
        if name in _UNARY:
            (item,) = self._take(name, 1, stack, following)
            return typed(_UNARY[name](item.value), item.type)._replace(origin=item.origin)
        match name:
            case "constu":
                return DwarfOperand(const(operands[0]))
            case "constx":
                return DwarfOperand(const(self._unit.address(operands[0])))
            case "addr" | "addrx":
                address = operands[0] if name == "addr" else self._unit.address(operands[0])
                return DwarfOperand(machine.static(address, is_storage=len(self._operations) == 1))
            case "form_tls_address" if isinstance(offset := stack.pop().value, Const):
                return DwarfOperand(machine.thread_local(offset.value))
            case "bregx":
                origin = self._origin(operands[0], False)
                return DwarfOperand(
                    binary("+", machine.register(operands[0]), operands[1]), origin=origin
                )
            case "fbreg":
                return DwarfOperand(binary("+", machine.frame_base(), operands[0]))
            case "call_frame_cfa":
                return DwarfOperand(machine.cfa())
            case "pick":
                return stack[-1 - int(operands[0])]
            case "plus_uconst":
                return _combine("plus", _integer(stack.pop()), DwarfOperand(const(operands[0])))
            case "deref" | "deref_size" | "deref_type" if not operands or 0 < operands[0] <= 8:
                loaded = Load(stack.pop().value, operands[0] if operands else 8, machine.user)
                return typed(loaded, self._type(operands[1] if operands[1:] else 0))
            case "regval_type":
                return typed(machine.register(operands[0]), self._type(operands[1]))
            case "const_type":
                number = int.from_bytes(operands[1], "little")
                return typed(const(number), self._type(operands[0]))
            case "convert":
                converted = DwarfOperand(_integer(stack.pop()).value, self._type(operands[0]))
                return typed(_integer(converted).value, converted.type)
            case "entry_value" if len(operands[0]) == 1:
                inner = _normalised(operands[0][0])
                if inner.name == "regx":
                    origin = self._origin(inner.operands[0], True)
                    return DwarfOperand(machine.on_entry(inner.operands[0]), origin=origin)
                if inner.name == "regval_type":
                    return typed(machine.on_entry(inner.operands[0]), self._type(inner.operands[1]))
        raise Unavailable(Reason.UNSUPPORTED, f"bpfload cannot compile DW_OP_{name}")

    def _take(
        self, name: str, count: int, stack: list[DwarfOperand], following: int
    ) -> list[DwarfOperand]:
        taken = [_integer(stack.pop()) for _ in range(count)][::-1]
        return self._reading.of(name, taken, self._bits_used(following)) if self._reading else taken

    def _bits_used(self, at: int) -> int:
        """How much of the top of the stack matters to the operations from `at` on."""
        rest = [operation for operation in self._operations[at:] if operation.name != "convert"]
        names = [operation.name for operation in rest[:2]]
        if names == ["constu", "and"] and rest[0].operands[0] >= 0:
            return int(rest[0].operands[0]).bit_length()
        return (self._bits or 64) if names == ["stack_value"] else 64

    def _origin(self, register: int, on_entry: bool) -> OperandType | None:
        is_needed = self._reading and self._reading.needs_origins
        return self._machine.type_in(register, on_entry) if is_needed else None

    def _type(self, offset: int) -> OperandType:
        if not offset:
            return OperandType()
        entry = self._unit.entry(self._unit.offset + offset)
        bits, encoding = 8 * (entry.own("byte_size") or 0), entry.own("encoding")
        # LLVM rounds a size such as one bit to bytes, and keeps it only in the name.
        named = _LLVM_TYPE.fullmatch(entry.name)
        bits = int(named[1]) if named else entry.own("bit_size") or bits
        if not 0 < bits <= 64:
            raise Unavailable(Reason.UNSUPPORTED, f"bpfload cannot compile {bits}-bit arithmetic")
        return OperandType(bits, encoding in SIGNED_ENCODINGS, encoding in FLOAT_ENCODINGS)


def _combine(name: str, left: DwarfOperand, right: DwarfOperand) -> DwarfOperand:
    type_, value = left.type, left.value
    is_signed = name != "mod" if type_.signed is None else type_.signed
    if name in _COMPARISONS:
        sign = "s" if is_signed and name not in ("eq", "ne") else ""
        return DwarfOperand(binary(sign + _COMPARISONS[name], value, right.value))
    if name in ("shr", "shra"):
        value = extend(value, type_.bits, name == "shra")
    result = typed(binary(_ARITHMETIC[name][is_signed], value, right.value), type_)
    is_alike = isinstance(right.value, Const) or right.origin == left.origin
    is_kept = is_alike and name not in ("shl", "and")
    return result._replace(origin=left.origin) if is_kept else result


def _integer(item: DwarfOperand) -> DwarfOperand:
    if item.type.is_float:
        raise Unavailable(Reason.UNSUPPORTED, "it takes floating-point arithmetic, which BPF lacks")
    return item


def _limited(value: Value) -> Value:
    if any(True for _ in islice(ir.nodes(value), MAX_NODES, None)):
        raise Unavailable(
            Reason.UNSUPPORTED, f"its location takes more than {MAX_NODES} operations"
        )
    return value
