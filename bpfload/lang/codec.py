"""Between bytes and Python values, by BTF type. Nothing is ever cut to fit."""

from __future__ import annotations

import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bpfload import text
from bpfload.errors import FormatError, UsageError, suggest, within
from bpfload.formats.btf.types import ENUMS, BtfMember, Kind, Type
from bpfload.lang import decoding
from bpfload.lang.decoding import FLOAT_CODES, NUMBER_CODES, beneath, byte_order
from bpfload.lang.values import Enumerator, Octets, Record

__all__ = ["Enumerator", "Record", "decode", "encode", "parse", "to_json"]

MAX_SIZE = 1 << 30
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BYTES = (bytes, bytearray, memoryview)


def decode(type_: Type | None, data: bytes) -> Any:
    """Without a type, 1, 2, 4 and 8 bytes are an unsigned number, and the rest stay bytes."""
    if type_ is None:
        return int.from_bytes(data, sys.byteorder) if len(data) in NUMBER_CODES else bytes(data)
    if len(data) < type_.size:
        raise FormatError(f"{type_} needs {type_.size} bytes, and there are only {len(data)}")
    return next(decoding.decode_each(type_, [bytes(data)]))


def encode(type_: Type | None, value: object, size: int = 0) -> bytes:
    """The bytes of `value`. `size` serves where there is no type. Members left out are zero."""
    if type_ is None:
        return _untyped(value, size)
    if type_.size > MAX_SIZE:
        raise FormatError(f"{type_} has {type_.size} bytes, and the limit is {MAX_SIZE}")
    decoding.decoder(type_)  # refuses types that contain themselves
    layout = beneath(type_)
    if layout.kind == Kind.ARRAY:
        return _array(layout, value)
    if isinstance(value, (*_BYTES, Record)):
        return _exactly(bytes(value), layout.size)
    if decoding.is_record(layout):
        return _record(layout, value)
    if layout.kind == Kind.FLOAT and layout.size in FLOAT_CODES:
        order = "<" if byte_order(layout) == "little" else ">"
        try:
            return struct.pack(order + FLOAT_CODES[layout.size], value)
        except (struct.error, OverflowError):
            raise UsageError(f"{value!r} does not fit in {type_}") from None
    return _bits(type_, value, 8 * layout.size).to_bytes(layout.size, byte_order(layout))


def parse(type_: Type | None, source: str) -> Any:
    """A value for `encode`, from a command line. Structs and arrays are written as JSON."""
    layout, word = type_ and beneath(type_), source.strip()
    if layout and layout.kind == Kind.ARRAY and _takes_text(layout, word):
        return source
    try:
        if layout and (layout.kind == Kind.ARRAY or decoding.is_record(layout)):
            return _parse_compound(layout, word)
        if layout and layout.kind == Kind.FLOAT:
            return float(word)
        if layout and word in dict(layout.enumerators):
            return word
        if word.lower() in _TRUTHS:
            return _TRUTHS[word.lower()]
        if layout and layout.is_char and len(word) == 1 and not word.isdigit():
            return word
        return int(word, 0)
    except (ValueError, RecursionError):
        names = dict(layout.enumerators) if layout else {}
        forms = "a number such as 42, -1, 0x2a or 0o52, true or false, or JSON for a struct"
        remedy = suggest(word, names) or forms
        raise UsageError(f"{source!r} is not a valid {type_ or 'number'}", remedy=remedy) from None


def to_json(value: object) -> Any:
    """Structs become objects, enumerators their names, and untyped bytes hex text."""
    if isinstance(value, Enumerator):
        return value.name
    if isinstance(value, Mapping):
        return {name: to_json(value[name]) for name in value}
    if isinstance(value, (list, tuple, Octets)):
        return [to_json(item) for item in value]
    if isinstance(value, _BYTES):
        return value.hex()
    if isinstance(value, str) and not value.isascii():
        return text.encode(value).decode("utf-8", "backslashreplace")
    if isinstance(value, float) and value - value != 0:
        return str(value)  # JSON has no inf or nan
    return value


def _takes_text(array: Type, word: str) -> bool:
    element = beneath(array.target)
    return element.is_char or (element.size == 1 and not word.startswith("[") and "," not in word)


def _parse_compound(layout: Type, word: str) -> Any:
    if layout.kind == Kind.ARRAY and not word.startswith("["):
        return [parse(layout.target, item) for item in word.split(",")]
    import json

    return json.loads(word)


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise UsageError(f"{len(data)} bytes were given where {size} are needed")
    return data


def _untyped(value: object, size: int) -> bytes:
    if isinstance(value, str):
        return _terminated(value, size)
    if isinstance(value, int):
        try:
            return value.to_bytes(size, sys.byteorder, signed=value < 0)
        except OverflowError:
            raise UsageError(f"{value} does not fit in {size} bytes") from None
    if isinstance(value, (*_BYTES, Record)):
        return _exactly(bytes(value), size)
    cause = "there is no BTF to say how it is laid out"
    raise UsageError(f"cannot store {value!r}", cause, "a number or bytes, or compile with -g")


def _terminated(value: str, size: int) -> bytes:
    try:
        return _padded(text.encode(value) + b"\0", size, value)
    except UnicodeEncodeError as error:
        raise UsageError(f"cannot store {value!r} as UTF-8", error.reason) from None


def _padded(data: bytes, size: int, value: object) -> bytes:
    if len(data) > size:
        raise UsageError(f"{value!r} is too long", f"it needs {len(data)} bytes, and {size} fit")
    return data.ljust(size, b"\0")


def _bits(type_: Type, value: Any, bits: int) -> int:
    """`value` in two's complement, if it lies in the type's range."""
    layout = beneath(type_)
    if isinstance(value, str) and layout.kind in ENUMS:
        names = dict(layout.enumerators)
        if value not in names:
            raise UsageError(f"{type_} has no {value!r}", remedy=suggest(value, names))
        return names[value] & (1 << bits) - 1
    if isinstance(value, str) and layout.is_char and len(value) == 1 and value.isascii():
        value = ord(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{value!r} is not a valid {type_}", remedy="a whole number") from None
    low = -(1 << bits >> 1) if layout.signed else 0
    high = 1 if layout.is_bool else low + (1 << bits) - 1
    if not low <= number <= high:
        shown = number if number.bit_length() <= 256 else "the number"
        raise UsageError(f"{shown} is out of range for {type_}", f"it holds {low} to {high}")
    return number & (1 << bits) - 1


def _array(type_: Type, value: object) -> bytes:
    if isinstance(value, str) and type_.target.size == 1:
        return _terminated(value, type_.size)
    if isinstance(value, _BYTES):
        return _padded(bytes(value), type_.size, value)
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise UsageError(f"{value!r} is not a valid {type_}", remedy="a list")
    if len(value) > type_.length:
        raise UsageError(f"{len(value)} items do not fit in {type_}")
    return b"".join(encode(type_.target, item) for item in value).ljust(type_.size, b"\0")


def _record(type_: Type, value: object) -> bytes:
    known = {member.name: member for member in decoding.members(type_)}
    if isinstance(value, (tuple, list)) and len(value) == len(known):
        value = dict(zip(known, value, strict=True))
    if not isinstance(value, Mapping):
        remedy = f"a dict with any of {', '.join(known)}, or a tuple of them all"
        raise UsageError(f"{value!r} is not a valid {type_}", remedy=remedy)
    data = bytearray(type_.size)
    for name in value:
        if name not in known:
            raise UsageError(f"{type_} has no member {name!r}", remedy=suggest(str(name), known))
        with within(name):
            _store(data, known[name], value[name])
    return bytes(data)


def _store(data: bytearray, member: BtfMember, value: object) -> None:
    if not member.bit_size:
        start = member.bit_offset // 8
        data[start : start + member.type.size] = encode(member.type, value)
        return
    order = byte_order(member.type)
    span, shift = decoding.bit_span(member, order)
    others = int.from_bytes(data[span], order) & ~((1 << member.bit_size) - 1 << shift)
    merged = others | _bits(member.type, value, member.bit_size) << shift
    data[span] = merged.to_bytes(span.stop - span.start, order)
