"""Has text show a tracepoint's fields as the kernel's own trace does."""

from __future__ import annotations

from functools import lru_cache
from typing import cast

from bpfload.errors import UsageError
from bpfload.formats.abi.constants import ALL_BITS, Constant, ConstantSet
from bpfload.formats.print_formats import NameTable
from bpfload.lang import ir
from bpfload.lang.parser import parse_expression
from bpfload.lang.syntax import Cast, Name, Node, Number, Operation, Unary
from bpfload.lang.type_lookup import enum_in_btf
from bpfload.lang.types import SourceType, read_as
from bpfload.target import Target

_SIZES = {"symbol": (8,), "ip": (4, 16), "sockaddr": (16, 28, 128)}
_KINDS = {"symbol": ("int", "pointer"), "ip": ("int", "array"), "sockaddr": ("array",)}


def as_printed(
    type_: SourceType, pointer: str | None, table: NameTable | None, target: Target
) -> SourceType:
    if pointer and type_.size in _SIZES[pointer] and type_.kind in _KINDS[pointer]:
        return read_as(type_, pointer, is_asked=False)
    if table and type_.kind in ("int", "enum") and (names := _names_in(table, target)).constants:
        return read_as(type_, "names", names, is_asked=False)
    return type_


def _names_in(table: NameTable, target: Target) -> ConstantSet:
    """An entry whose value cannot be worked out is left out."""

    def evaluated(source: str) -> int | None:
        number = _constant(_parsed(source), target)
        return None if number is None else number & ALL_BITS

    mask = (evaluated(table.mask) or 0) if table.mask else ALL_BITS
    found = [Constant(table.zero, ALL_BITS, 0)] if table.zero else []
    for source, name in table.entries:
        value = evaluated(source)
        if value is not None and not table.are_flags and mask:
            found.append(Constant(name, mask, value))
        elif value and table.are_flags and not value & ~mask:
            found.append(Constant(name, value, value))
    return ConstantSet("hex", tuple(found))


@lru_cache(4096)  # many tracepoints share a table
def _parsed(source: str) -> Node | None:
    try:
        return parse_expression(source)
    except UsageError:
        return None


def _constant(tree: Node | None, target: Target) -> int | None:
    match tree:
        case Number(value):
            return value
        case Name(text) if enum := enum_in_btf(target.btf(), text):
            return enum.constants[text]
        case Cast(operand=inner):
            return _constant(inner, target)
        case Unary("-" | "~" as symbol, inner) if (number := _constant(inner, target)) is not None:
            return -number if symbol == "-" else ~number
        case Operation(symbol) if symbol in ("+", "-", "*", "&", "|", "^", "<<", ">>"):
            left, right = _constant(tree.left, target), _constant(tree.right, target)
            if left is not None and right is not None:
                return cast(ir.Const, ir.binary(symbol, ir.const(left), right)).value
    return None
