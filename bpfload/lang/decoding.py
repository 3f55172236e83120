"""The one decoder. It turns a type, once, into a function from bytes to a Python value."""

from __future__ import annotations

import codecs
import struct
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

from bpfload import text
from bpfload._native import Field, Records
from bpfload.errors import FormatError
from bpfload.lang import labels
from bpfload.lang.types import (
    COUNT_SIZE,
    IS_CUT,
    MAX_DEPTH,
    ByteOrder,
    Member,
    SourceType,
    Variants,
    integer,
)
from bpfload.lang.values import (
    CodeAddress,
    Cut,
    CutBytes,
    Duration,
    Enumerator,
    EnumVariant,
    HexNumber,
    Identifier,
    Labelled,
    LabelledNumber,
    LabelledOctets,
    Octets,
    Packed,
    Record,
)
from bpfload.tuples import NamedTuple

Decoder = Callable[[bytes], Any]

MAX_MEMBERS = 1 << 16  # of one struct, with those of its anonymous members
# Unions multiply: a type may decode to MAX_MEMBERS values, and this many more for each byte.
MAX_VALUES_PER_BYTE = 64
MAX_INTEGER_SIZE = 16
_REMEMBERED = 4096  # values of one type that has names
NUMBER_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}


class _Names(dict[int, int]):
    """The values that some numbers stand for. Any other stands for itself."""

    def __missing__(self, number: int) -> int:
        return number


class _Extent(NamedTuple):
    values: int  # that a type decodes to
    height: int  # of their nesting


def decoder(type_: SourceType) -> Decoder:
    """The function takes exactly the type's bytes; more only where it ends in a flexible array."""
    _extent(type_)
    return type_.once("decoder", lambda: _build(type_))


def decode_each(type_: SourceType, items: list[bytes]) -> Iterator[Any]:
    """Decode many values, each at least as long as the type."""
    decode: Any = decoder(type_)
    if type_.is_composite and not type_.variants:
        return Records(decode, items)
    if type_.is_flexible:
        return map(decode, items)
    return (decode(item[: type_.size]) for item in items)


def decode_packed(type_: SourceType, data: bytes, stride: int) -> list[Any]:
    """Decode the values that start every `stride` bytes."""
    code, size = _number_code(type_), type_.size
    if code and not stride % size:
        found, meaning = numbers(code, data)[:: stride // size], meaning_of(type_)
        return found if meaning is int else list(map(meaning, found))
    return list(decode_each(type_, [data[at : at + size] for at in range(0, len(data), stride)]))


def numbers(code: str, data: bytes) -> list[int]:
    view: Any = memoryview(data)
    found: list[int] = view.cast(code).tolist()
    return found


@cache
def untyped(size: int) -> SourceType:
    """Without a type, 1, 2, 4 and 8 bytes are an unsigned number, and the rest stay bytes."""
    return integer(size) if size in NUMBER_CODES else SourceType("opaque", f"{size} bytes", size)


def members(type_: SourceType) -> Iterator[Member]:
    """The named members in order, with those of anonymous structs and unions lifted, as in C."""
    pending = list(reversed(type_.members))
    for _ in range(MAX_MEMBERS):
        if not pending:
            return
        member = pending.pop()
        if member.bit_offset is None or member.bit_offset < 0:
            continue  # a virtual base class, whose place varies
        if member.is_empty_base:
            continue
        if member.name:
            yield member
        else:
            pending += [inner.within(member) for inner in reversed(member.type.members)]
    raise _too_deep(type_)


def start_of(member: Member) -> int:
    return (member.bit_offset or 0) // 8


def bit_span(member: Member, order: ByteOrder) -> tuple[slice, int]:
    """The bytes that hold a bitfield, and its distance from the low end of their number."""
    first, skipped = divmod(member.bit_offset or 0, 8)
    size = (skipped + member.bit_size + 7) // 8
    shift = skipped if order == "little" else 8 * size - skipped - member.bit_size
    return slice(first, first + size), shift


def float_layout(type_: SourceType) -> struct.Struct | None:
    if type_.kind != "float" or type_.size not in _FLOAT_CODES:
        return None
    return struct.Struct(("<" if type_.byte_order == "little" else ">") + _FLOAT_CODES[type_.size])


def reader(parent: SourceType, member: Member) -> Decoder:
    """Return the function that reads one member from the bytes of the whole."""
    type_, start = member.type, start_of(member)
    if (member.bit_offset or 0) + (member.bit_size or 8 * type_.size) > 8 * parent.size:
        return lambda data: None  # as a C++ base class may, by the size of its own virtual bases
    if member.bit_size:
        return _bitfield(member, parent.byte_order)
    if field := _native_field(member):
        meaning = meaning_of(type_)
        return field if meaning is int else lambda data: meaning(field(data))
    is_tail = type_.is_flexible and member == parent.members[-1]
    decode, end = decoder(type_), None if is_tail else start + type_.size
    return lambda data: decode(data[start:end])


def attribute(parent: SourceType, member: Member) -> Any:
    """Return the descriptor that gives one member, for a subclass of Packed."""
    if (field := _native_field(member)) and member.type.kind not in ("enum", "bool"):
        return field
    read = reader(parent, member)
    return property(lambda packed: read(packed._data))


def _native_field(member: Member) -> Field | None:
    type_ = member.type
    code = "s" if type_.is_text and type_.length else _number_code(type_)
    if code is None or member.bit_size:
        return None
    return Field(Packed, start_of(member), type_.size, code)


def _number_code(type_: SourceType) -> str | None:
    """The struct module's letter for a number that is in this machine's byte order."""
    is_native = type_.is_integer and type_.byte_order == sys.byteorder
    code = NUMBER_CODES.get(type_.size) if is_native else None
    return code.lower() if code and type_.signed else code


def _extent(type_: SourceType, depth: int = 0) -> _Extent:
    """Refuse a type that would take too long to decode, or for ever."""

    def measure() -> _Extent:
        if depth > MAX_DEPTH:
            raise _too_deep(type_)
        inner = [*members(type_), *(type_.variants.by_tag.values() if type_.variants else ())]
        parts = [type_.target] if type_.kind == "array" else [member.type for member in inner]
        extents = [_extent(part, depth + 1) for part in parts]
        count = 1 + sum(each.values for each in extents) * ((type_.size and type_.length) or 1)
        height = 1 + max((each.height for each in extents), default=0)
        if height > MAX_DEPTH:
            raise _too_deep(type_)
        if count > (most := MAX_MEMBERS + MAX_VALUES_PER_BYTE * type_.size):
            raise FormatError(f"{type_} holds {count} values", f"the limit for its size is {most}")
        if type_.kind in ("int", "bool", "enum", "pointer") and type_.size > MAX_INTEGER_SIZE:
            raise FormatError(f"{type_} has {type_.size} bytes", "its description is damaged")
        return _Extent(count, height)

    return type_.once("extent", measure)


def _too_deep(type_: SourceType) -> FormatError:
    cause = "it probably contains itself, so its description is damaged"
    return FormatError(f"{type_} is nested more than {MAX_DEPTH} deep", cause, "rebuild the file")


def _build(type_: SourceType) -> Decoder:
    if type_.decode:
        return type_.decode
    if type_.encoding:
        return partial(_encoded, type_.encoding)
    if type_.is_counted:
        return partial(_counted, type_.reading)
    if (label := _labeller(type_)) and type_.kind == "opaque":
        return partial(_noted_pointer, label)
    if label and type_.kind == "array":
        if type_.is_asked:
            return lambda data: Identifier(label(data))
        return lambda data: LabelledOctets(data, label(data))
    if type_.variants:
        return _variant(type_, type_.variants)
    if type_.is_composite:
        return _record_class(type_)
    if type_.kind == "array":
        return _array(type_.target)
    if layout := float_layout(type_):
        return lambda data: layout.unpack(data)[0]
    if type_.kind == "int" and not type_.size:
        return lambda data: Identifier("()")  # Rust's unit
    if type_.kind in ("int", "bool", "enum", "pointer"):
        meaning, order, signed = meaning_of(type_), type_.byte_order, type_.signed
        return lambda data: meaning(int.from_bytes(data, order, signed=signed))
    return bytes


def meaning_of(type_: SourceType) -> Callable[[int], Any]:
    """Return the function from a number of this type to its value."""
    if type_.names or type_.kind == "enum":
        return type_.once("names", lambda: lru_cache(_REMEMBERED)(_namer(type_)))
    if type_.label:
        return type_.label
    if type_.reading == "symbol":
        return CodeAddress
    if type_.reading == "ip":
        return partial(_ip_number, type_)
    if type_.kind == "bool":
        return _Names({0: False, 1: True}).__getitem__
    if type_.is_duration:
        return Duration
    return HexNumber if type_.kind == "pointer" or type_.is_hex else int


def _namer(type_: SourceType) -> Callable[[int], Any]:
    """An enum's member has its name everywhere. Other names are for text, unless asked for."""
    members = type_.enumerators if type_.kind == "enum" else {}
    bits = labels.flag_bits(type_) if members else 0
    names = type_.names or (labels.bit_names(type_) if bits else None)
    plain, width = HexNumber if type_.is_hex else int, (1 << 8 * type_.size) - 1

    def named(number: int) -> Any:
        if number in members:
            return Enumerator(number, members[number])
        applies = names and (type_.names or not number & width & ~bits)
        label = labels.number_text(number, names, type_.size) if names and applies else None
        if label is None:
            return plain(number)
        return Enumerator(number, label) if type_.is_asked else LabelledNumber(number, label)

    return named


def _labeller(type_: SourceType) -> Callable[[bytes], str | None] | None:
    """Return the function from a value's bytes to its text as an address, if it is one."""
    if note := type_.note:
        decode, start = decoder(note.type), start_of(note)
        return lambda data: decode(data[start:]) if any(data[start : start + COUNT_SIZE]) else None
    return labels.OF_READING.get(type_.reading)


def _noted_pointer(label: Callable[[bytes], str | None], data: bytes) -> int:
    address, shown = int.from_bytes(data[:8], "little"), label(data)
    return LabelledNumber(address, shown) if shown else HexNumber(address)


def _ip_number(type_: SourceType, number: int) -> Any:
    label = labels.ip_text((number & 0xFFFFFFFF).to_bytes(4, type_.byte_order))
    return Identifier(label) if type_.is_asked else LabelledNumber(number, label)


def _counted(reading: str, data: bytes) -> Any:
    count = int.from_bytes(data[:COUNT_SIZE], "little")
    run = data[COUNT_SIZE : COUNT_SIZE + count % IS_CUT]
    if reading in labels.OF_READING:
        return Identifier(labels.OF_READING[reading](run) or labels.family_text(run))
    if reading == "bytes":
        return CutBytes(run) if count & IS_CUT else run
    if reading == "strings":
        *whole, last = map(text.decode, run.split(b"\0"))
        return [*whole, Cut(last)] if count & IS_CUT else [*whole, last] if last else whole
    return Cut(text.decode(run)) if count & IS_CUT else text.decode(run)


def _encoded(encoding: str, data: bytes) -> str:
    return decoded_text(_counted("bytes", data), encoding)


def decoded_text(run: bytes, encoding: str) -> str:
    is_cut = isinstance(run, CutBytes)  # then its last character may be incomplete
    shown = codecs.getincrementaldecoder(encoding)("backslashreplace").decode(run, not is_cut)
    return Cut(shown) if is_cut else shown


def _array(element: SourceType) -> Decoder:
    size = element.size
    if element.is_char:
        return text.c_string
    if (element.kind, size, element.signed) == ("int", 1, False):
        return Octets
    if not size:
        return lambda data: []
    if (code := _number_code(element)) and meaning_of(element) is int:
        return lambda data: numbers(code, data[: len(data) - len(data) % size])
    return lambda data: decode_packed(element, data[: len(data) - len(data) % size], size)


def _record_class(type_: SourceType) -> type[Record]:
    listed = list(members(type_))
    body: dict[str, Any] = {"__slots__": (), "_readers": {m.name: reader(type_, m) for m in listed}}
    for member in listed:
        name = member.name
        if name not in ("_data", "_readers") and not (name[:2] == name[-2:] == "__"):
            body[name] = attribute(type_, member)
    bases: tuple[type, ...] = (Record,)
    if label := _labeller(type_):
        bases, body["_label"] = (Record, Labelled), property(lambda record: label(record._data))
    return type(text.printable(type_.tag) or "record", bases, body)


def _bitfield(member: Member, order: ByteOrder) -> Decoder:
    bits = min(member.bit_size, 8 * MAX_INTEGER_SIZE)
    span, shift = bit_span(member._replace(bit_size=bits), order)
    mask, meaning = (1 << bits) - 1, meaning_of(member.type)
    sign = 1 << bits - 1 if member.type.signed else 0
    return lambda data: meaning((int.from_bytes(data[span], order) >> shift & mask ^ sign) - sign)


def _variant(type_: SourceType, variants: Variants) -> Decoder:
    tag = variants.tag
    where = slice(start_of(tag), start_of(tag) + tag.type.size) if tag else slice(0)
    known = {value: (m.name, reader(type_, m)) for value, m in variants.by_tag.items()}

    def variant(data: bytes) -> Any:
        found = known.get(int.from_bytes(data[where], type_.byte_order)) or known.get(None)
        if found is None:
            return None
        name, read = found
        return EnumVariant({name: fields}) if (fields := read(data)) else Identifier(name)

    return variant
