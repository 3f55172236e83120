"""Converts between Python values and the words of a shape."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

from bpfload import text
from bpfload._native import Field
from bpfload.errors import UsageError
from bpfload.lang import c_types, captured, codec, decoding
from bpfload.lang.types import SourceType
from bpfload.lang.values import Cut, Identifier, Packed
from bpfload.script import shapes
from bpfload.script.shapes import Copied, Group, Integer, Maybe, Shape, StackNumber, Text, words_in
from bpfload.script.vocabulary import Stack
from bpfload.tuples import NamedTuple

Reader = Callable[[bytes], Any]
StackFinder = Callable[[int], Stack]
_WORD = struct.Struct("=Q")


class CopiedField(NamedTuple):
    name: str
    type: SourceType
    offset: int
    size: int


class _ListAsKey(tuple[Any, ...]):
    """A list of the probed code. It is one value, where a plain tuple is several."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def reader(shape: Shape, at: int, find_stack: StackFinder) -> Reader:
    """Give the function that reads a value which starts `at` bytes into its argument."""
    match shape:
        case Integer():
            return _number_reader(shape, at)
        case Text(room, cut_at):
            end, plain = at + room, Field(Packed, at, room, "s")
            if not cut_at:
                return plain
            return lambda data: Cut(plain(data)) if data[end] else plain(data)
        case Group():
            items = item_readers(shape, at, find_stack)
            return lambda data: tuple([read(data) for read in items])
        case Copied(type_, room):
            read = captured.values_reader([CopiedField("", type_, at, room)])
            return lambda data: _hashable(read(data, 0)[""])
        case StackNumber(is_symbol=True):
            return lambda data: _symbol(find_stack(_WORD.unpack_from(data, at)[0]))
        case StackNumber():
            return lambda data: find_stack(_WORD.unpack_from(data, at)[0])
        case Maybe(inner):
            value = reader(inner, at + 8, find_stack)
            return lambda data: None if data[at] else value(data)
    return lambda data: None


def item_readers(group: Group, at: int, find_stack: StackFinder) -> list[Reader]:
    readers = []
    for item in group.items:
        readers.append(reader(item, at, find_stack))
        at += 8 * words_in(item)
    return readers


def stacks_at(places: Iterable[int], data: bytes, find_stack: StackFinder) -> list[Stack]:
    """A stack that is lacking has the number 0."""
    numbers = (_WORD.unpack_from(data, at)[0] for at in places)
    return [find_stack(number) for number in numbers if number]


def encoded(shape: Shape, value: Any) -> bytes:
    """Raise UsageError if the shape cannot hold the value."""
    size = 8 * words_in(shape)
    match shape:
        case Integer(low, high) if isinstance(value, int):
            if not low <= value <= high:
                raise UsageError(f"{value} is out of range", f"the handlers use {low} to {high}")
            mark = _WORD.pack(isinstance(value, bool)) if shape.is_mixed else b""
            return value.to_bytes(size - len(mark), "little", signed=low < 0) + mark
        case Integer(shown=SourceType(kind="enum") as enum) if value in enum.constants:
            return encoded(shape, c_types.wrapped(enum.constants[value], enum))
        case Text(room, cut_at) if isinstance(value, str):
            data, is_cut = text.encode(value), isinstance(value, Cut)
            if len(data) >= room or 0 in data or (is_cut and not cut_at):
                cause = f"the handlers' text has at most {room - 1} bytes, and no NUL"
                raise UsageError(f"{value!r} does not fit", cause, "declaring it: Hash[str, str]()")
            return (data.ljust(room, b"\0") + _WORD.pack(is_cut))[:size]
        case Group(items) if isinstance(value, tuple) and len(value) == len(items):
            return b"".join(map(encoded, items, value))
        case Copied(type_):
            return codec.encode_as(type_, value).ljust(size, b"\0")
        case StackNumber() if isinstance(value, Stack):
            return _WORD.pack(value.number)
    raise UsageError(f"{value!r} is not {shapes.described(shape)}, which the handlers use")


def sample_of(shape: Shape) -> Any:
    """Give some value of a shape, and one that can be divided by."""
    if isinstance(shape, Maybe):
        return sample_of(shape.inner)
    if isinstance(shape, Group):
        return tuple(map(sample_of, shape.items))
    is_float = isinstance(shape, Copied) and shape.type.kind == "float"
    data = _WORD.pack(isinstance(shape, Integer)).ljust(8 * words_in(shape), b"\0")
    return 1.0 if is_float else reader(shape, 0, lambda number: Stack(number, ()))(data)


def _number_reader(shape: Integer, at: int) -> Reader:
    if shape.is_mixed:
        number = _number_reader(shape._replace(is_mixed=False), at)
        mark = at + 8 * (words_in(shape) - 1)
        return lambda data: bool(n) if (n := number(data)) in (0, 1) and data[mark] else n
    if shape.is_wide:
        return lambda data: int.from_bytes(data[at : at + 16], "little", signed=True)
    number = Field(Packed, at, _WORD.size, "q" if shape.low < 0 else "Q")
    type_ = shape.shown
    if type_ is None or (meaning := decoding.meaning_of(type_)) is int:
        return number
    low, high = c_types.bounds(type_)
    return lambda data: meaning(n) if low <= (n := number(data)) <= high else n


def _symbol(stack: Stack) -> str:
    """The last frame is the function itself, and any before it were inlined there."""
    return Identifier((stack[-1].symbol or hex(stack[-1].address)) if stack else "0x0")


def _hashable(value: Any) -> Any:
    return _ListAsKey(map(_hashable, value)) if type(value) is list else value
