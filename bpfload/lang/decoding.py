"""Turns a BTF type, once, into a function from bytes to a Python value."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from bpfload import text
from bpfload.errors import FormatError
from bpfload.formats.btf.types import COMPOSITES, ENUMS, MAX_DEPTH, BtfMember, Kind, Type
from bpfload.lang.values import Enumerator, Octets, Record

try:
    from bpfload import _native
except ImportError:
    _native = None  # type: ignore[assignment]

Decoder = Callable[[bytes], Any]

MAX_MEMBERS = 1 << 16  # of one struct, with those of its anonymous members
# Unions multiply: a type may decode to MAX_MEMBERS values, and this many more for each byte.
MAX_VALUES_PER_BYTE = 64
MAX_INTEGER_SIZE = 16
NUMBER_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
FLOAT_CODES = {2: "e", 4: "f", 8: "d"}


def byte_order(type_: Type) -> Literal["little", "big"]:
    return "big" if type_.btf.byte_order == "big" else "little"


def beneath(type_: Type) -> Type:
    """The type that decides the layout: no typedef, qualifier or variable."""
    found = type_.resolved
    return found.target.resolved if found.kind == Kind.VAR else found


def members(type_: Type) -> Iterator[BtfMember]:
    """The named members, with those of anonymous structs and unions lifted, as in C."""
    if type_.kind == Kind.DATASEC:
        for variable, offset, _ in type_.placements:
            yield BtfMember(variable.name, variable.target, 8 * offset, 0)
        return
    pending = list(reversed(type_.members))
    for _ in range(MAX_MEMBERS):
        if not pending:
            return
        member = pending.pop()
        if member.name:
            yield member
        else:
            start, inner = member.bit_offset, reversed(member.type.resolved.members)
            pending += [m._replace(bit_offset=start + m.bit_offset) for m in inner]
    raise type_.too_deep()


def is_record(type_: Type) -> bool:
    return type_.kind in COMPOSITES or type_.kind == Kind.DATASEC


def is_flexible(type_: Type) -> bool:
    return type_.kind == Kind.ARRAY and not type_.length


def number_code(type_: Type) -> str | None:
    """The struct module's letter for a plain integer or pointer."""
    if type_.kind not in (Kind.INT, Kind.PTR) or type_.is_bool or type_.size not in NUMBER_CODES:
        return None
    return NUMBER_CODES[type_.size].lower() if type_.signed else NUMBER_CODES[type_.size]


def bit_span(member: BtfMember, order: str) -> tuple[slice, int]:
    """The bytes that hold a bitfield, and its distance from the low end of their number."""
    first, skipped = divmod(member.bit_offset, 8)
    size = (skipped + member.bit_size + 7) // 8
    shift = skipped if order == "little" else 8 * size - skipped - member.bit_size
    return slice(first, first + size), shift


def decoder(type_: Type, depth: int = 0) -> Decoder:
    # Kept on the type, so that it goes when the BTF goes.
    type_, memo = beneath(type_), vars(type_)
    if "decoder" not in memo:
        if depth > MAX_DEPTH:
            raise type_.too_deep()
        known = vars(type_)
        if "decoder" not in known:
            built = _build(type_, depth + 1)
            known["extent"], known["decoder"] = _extent(type_), built
        memo["decoder"] = known["decoder"]
    found: Decoder = memo["decoder"]
    return found


def decode_each(type_: Type, items: list[bytes]) -> Iterator[Any]:
    """Decode many values, each at least as long as the type."""
    decode = decoder(type_)
    if _native and isinstance(decode, type) and issubclass(decode, Record):
        return _native.Records(decode, items)
    if is_record(beneath(type_)) or is_flexible(beneath(type_)):
        return map(decode, items)
    return (decode(item[: type_.size]) for item in items)


def decode_packed(type_: Type, data: bytes, stride: int) -> list[Any]:
    """Decode the values that start every `stride` bytes."""
    code = number_code(beneath(type_))
    if code and byte_order(type_) == sys.byteorder and not stride % type_.size:
        return numbers(code, data)[:: stride // type_.size]
    size = type_.size
    return list(decode_each(type_, [data[at : at + size] for at in range(0, len(data), stride)]))


def numbers(code: str, data: bytes) -> list[int]:
    view: Any = memoryview(data)
    found: list[int] = view.cast(code).tolist()
    return found


def _extent(type_: Type) -> tuple[int, int]:
    """How many values it decodes to, and how deep they nest. Its parts have their decoders."""
    parts = [member.type for member in members(type_)] if is_record(type_) else []
    parts += [type_.target] if type_.kind == Kind.ARRAY else []
    extents = [vars(beneath(part)).get("extent", (1, 0)) for part in parts]
    count = 1 + sum(count for count, _ in extents) * ((type_.size and type_.length) or 1)
    height = 1 + max((height for _, height in extents), default=0)
    if height > MAX_DEPTH:
        raise type_.too_deep()
    if count > (most := MAX_MEMBERS + MAX_VALUES_PER_BYTE * type_.size):
        raise FormatError(f"{type_} holds {count} values", f"the limit for its size is {most}")
    return count, height


def _build(type_: Type, depth: int) -> Decoder:
    order, signed = byte_order(type_), type_.signed
    if is_record(type_):
        return _record_class(type_, depth)
    if type_.kind == Kind.ARRAY:
        return _array(type_, depth)
    if type_.kind == Kind.FLOAT and type_.size in FLOAT_CODES:
        unpack = struct.Struct(("<" if order == "little" else ">") + FLOAT_CODES[type_.size]).unpack
        return lambda data: unpack(data)[0]
    if type_.kind in (Kind.INT, Kind.PTR, *ENUMS):
        if type_.size > MAX_INTEGER_SIZE:
            raise FormatError(f"{type_} has {type_.size} bytes", "the BTF is damaged")
        convert = _enum_decoder(type_)
        return lambda data: convert(int.from_bytes(data, order, signed=signed))
    return bytes


def _enum_decoder(type_: Type) -> Callable[[int], Any]:
    if type_.kind not in ENUMS:
        return bool if type_.is_bool else int
    named = {value: Enumerator(value, name) for name, value in reversed(type_.enumerators)}
    return lambda number: named.get(number, number)


def _array(type_: Type, depth: int) -> Decoder:
    element = beneath(type_.target)
    size = element.size
    if element.is_char:
        return text.c_string
    if number_code(element) == "B":
        return Octets
    if not size:
        return lambda data: []
    decoder(element, depth)
    return lambda data: decode_packed(element, data[: len(data) - len(data) % size], size)


def _record_class(type_: Type, depth: int) -> type[Record]:
    listed = list(members(type_))
    readers = {member.name: _reader(type_, member, depth) for member in listed}
    body: dict[str, Any] = {"__slots__": (), "_readers": readers}
    for member in listed:
        name, code = member.name, number_code(beneath(member.type))
        if name in ("_data", "_readers") or (name.startswith("__") and name.endswith("__")):
            continue
        if _native and code and not member.bit_size and byte_order(type_) == sys.byteorder:
            body[name] = _native.Field(Record, member.bit_offset // 8, code)
        else:
            body[name] = _property(readers[name])
    return type(text.printable(type_.name) or "record", (Record,), body)


def _property(read: Decoder) -> property:
    return property(lambda record: read(record._data))


def _reader(parent: Type, member: BtfMember, depth: int) -> Decoder:
    type_, order = beneath(member.type), byte_order(parent)
    if member.bit_offset + (member.bit_size or 8 * type_.size) > 8 * parent.size:
        raise FormatError(f"member {member.name!r} lies outside {parent}", "the BTF is damaged")
    if member.bit_size:
        span, shift = bit_span(member, order)
        mask, convert = (1 << member.bit_size) - 1, _enum_decoder(type_)
        sign = 1 << member.bit_size - 1 if type_.signed else 0
        return lambda data: convert(
            (int.from_bytes(data[span], order) >> shift & mask ^ sign) - sign
        )
    start, decode = member.bit_offset // 8, decoder(type_, depth)
    is_tail = is_flexible(type_) and member == parent.members[-1] if parent.members else False
    end = None if is_tail else start + type_.size
    return lambda data: decode(data[start:end])
