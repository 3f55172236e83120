"""Converts between bytes and Python values, by an object's BTF. Nothing is ever cut to fit."""

from __future__ import annotations

import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bpfload import text
from bpfload.errors import FormatError, UsageError, suggest, within
from bpfload.formats.btf.types import Type
from bpfload.lang import decoding
from bpfload.lang.btf_types import from_btf
from bpfload.lang.types import ByteOrder, Member, SourceType, integer
from bpfload.lang.values import Record

MAX_SIZE = 1 << 30
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BYTES = (bytes, bytearray, memoryview)
_ANY_NUMBER = integer(8, name="number")


def decode(declared: Type | None, data: bytes) -> Any:
    type_ = from_btf(declared) if declared else decoding.untyped(len(data))
    if len(data) < type_.size:
        raise FormatError(f"{type_} needs {type_.size} bytes, and there are only {len(data)}")
    return next(decoding.decode_each(type_, [bytes(data)]))


def encode(declared: Type | None, value: object, size: int = 0) -> bytes:
    """The bytes of `value`. `size` serves where there is no type. Members left out are zero."""
    if declared is None:
        return _untyped(value, size)
    return encode_as(from_btf(declared), value)


def encode_as(type_: SourceType, value: object) -> bytes:
    if type_.size > MAX_SIZE:
        raise FormatError(f"{type_} has {type_.size} bytes, and the limit is {MAX_SIZE}")
    decoding.decoder(type_)  # refuses types that contain themselves
    return _encode(type_, value)


def parse(declared: Type | None, source: str) -> Any:
    """A value for `encode`, from a command line. Structs and arrays are written as JSON."""
    return _parse(from_btf(declared) if declared else _ANY_NUMBER, source)


def _parse(type_: SourceType, source: str) -> Any:
    word = source.strip()
    if type_.kind == "array" and _takes_text(type_, word):
        return source
    try:
        if type_.kind == "array" and not word.startswith("["):
            return [_parse(type_.target, item) for item in word.split(",")]
        if type_.kind == "array" or type_.is_composite:
            import json

            return json.loads(word)
        if type_.kind == "float":
            return float(word)
        if word in type_.constants:
            return word
        if word.lower() in _TRUTHS:
            return _TRUTHS[word.lower()]
        if type_.is_char and len(word) == 1 and not word.isdigit():
            return word
        return int(word, 0)
    except (ValueError, RecursionError):
        forms = "a number such as 42, -1, 0x2a or 0o52, true or false, or JSON for a struct"
        remedy = suggest(word, type_.constants) or forms
        raise UsageError(f"{source!r} is not a valid {type_}", remedy=remedy) from None


def _takes_text(array: SourceType, word: str) -> bool:
    is_list = word.startswith("[") or "," in word
    return array.is_text or (array.target.size == 1 and not is_list)


def _encode(type_: SourceType, value: object) -> bytes:
    if type_.kind == "array":
        return _array(type_, value)
    if isinstance(value, (*_BYTES, Record)):
        return _exactly(bytes(value), type_.size)
    if type_.is_composite:
        return _record(type_, value)
    if layout := decoding.float_layout(type_):
        try:
            return layout.pack(value)
        except (struct.error, OverflowError):
            raise UsageError(f"{value!r} does not fit in {type_}") from None
    return to_bits(type_, value, 8 * type_.size).to_bytes(type_.size, type_.byte_order)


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


def to_bits(type_: SourceType, value: Any, bits: int) -> int:
    """`value` in two's complement, if it lies in the type's range."""
    if isinstance(value, str) and type_.kind == "enum":
        names = type_.constants
        if value not in names:
            raise UsageError(f"{type_} has no {value!r}", remedy=suggest(value, names))
        return names[value] & (1 << bits) - 1
    if isinstance(value, str) and type_.is_char and len(value) == 1 and value.isascii():
        value = ord(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{value!r} is not a valid {type_}", remedy="a whole number") from None
    low = -(1 << bits >> 1) if type_.signed else 0
    high = 1 if type_.kind == "bool" else low + (1 << bits) - 1
    if not low <= number <= high:
        shown = number if number.bit_length() <= 256 else "the number"
        raise UsageError(f"{shown} is out of range for {type_}", f"it holds {low} to {high}")
    return number & (1 << bits) - 1


def _array(type_: SourceType, value: object) -> bytes:
    if isinstance(value, str) and type_.target.size == 1:
        return _terminated(value, type_.size)
    if isinstance(value, _BYTES):
        return _padded(bytes(value), type_.size, value)
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise UsageError(f"{value!r} is not a valid {type_}", remedy="a list")
    if len(value) > (type_.length or 0):
        raise UsageError(f"{len(value)} items do not fit in {type_}")
    return b"".join(_encode(type_.target, item) for item in value).ljust(type_.size, b"\0")


def _record(type_: SourceType, value: object) -> bytes:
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
            _store(data, known[name], value[name], type_.byte_order)
    return bytes(data)


def _store(data: bytearray, member: Member, value: object, order: ByteOrder) -> None:
    if not member.bit_size:
        start = decoding.start_of(member)
        data[start : start + member.type.size] = _encode(member.type, value)
        return
    span, shift = decoding.bit_span(member, order)
    others = int.from_bytes(data[span], order) & ~((1 << member.bit_size) - 1 << shift)
    merged = others | to_bits(member.type, value, member.bit_size) << shift
    data[span] = merged.to_bytes(span.stop - span.start, order)
