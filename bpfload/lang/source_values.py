"""Values of the probed source's types: from bytes to Python, and from there to text."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from typing import Any

from bpfload import text
from bpfload.asm.encoding import signed
from bpfload.lang.types import Member, SourceType, Variants

Decoder = Callable[[bytes], Any]

MAX_DEPTH = 16  # structs nested deeper are shown as bytes
MAX_MEMBERS = 1 << 16  # to decode for one value, as unions multiply them
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}


class HexNumber(int):
    """A number that reads best in hex."""

    def __str__(self) -> str:
        return hex(self)


class Identifier(str):
    """An enumerator's or a function's name, which is shown without quotes."""


class Cut(str):
    """The start of a longer string."""


class EnumVariant(dict[str, dict[str, Any]]):
    """A Rust enum's variant that has fields: they are under its name, which is the only key."""


def is_integer(type_: SourceType) -> bool:
    return type_.is_scalar and type_.kind != "float"


def is_text(type_: SourceType) -> bool:
    return type_.kind == "string" or (type_.kind == "array" and type_.target.is_char)


def decoder(type_: SourceType) -> Decoder:
    """Reads a value at the start of a slot. A string that fills its slot has been cut."""
    return _string if type_.kind == "string" else _Decoders().of(type_, 0)


def render(value: object) -> str:
    """Much as C writes it, and safe for a terminal."""
    if isinstance(value, EnumVariant):
        ((name, fields),) = value.items()
        if all(field.startswith("__") for field in fields):  # as rustc names those of a tuple
            return f"{text.printable(name)}({', '.join(map(render, fields.values()))})"
        return text.printable(name) + render(fields)
    if isinstance(value, dict):
        members = (f"{text.printable(name)}={render(item)}" for name, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(render, value)) + "]"
    if isinstance(value, Identifier):
        return text.printable(value)
    if isinstance(value, str):
        quoted = text.printable(value.replace("\\", "\\\\").replace('"', '\\"'))
        return f'"{quoted}"...' if isinstance(value, Cut) else f'"{quoted}"'
    if isinstance(value, bytes):
        return f"<{value.hex()}>"
    if value is None:
        return "<missing>"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _string(slot: bytes) -> str:
    data = slot.partition(b"\0")[0]
    return text.decode(data) if len(data) < len(slot) - 1 else Cut(text.decode(data[:-1]))


def _meaning(type_: SourceType) -> Callable[[int], Any]:
    if type_.kind == "enum":
        # A producer may spell an enumerator with the other sign than its type's.
        mask = (1 << 8 * type_.size) - 1
        known = {value & mask: Identifier(name) for value, name in type_.enumerators.items()}
        return lambda number: known.get(number & mask, number)
    if type_.kind == "bool":
        return lambda number: bool(number) if number in (0, 1) else number
    return HexNumber if type_.kind == "pointer" or type_.is_hex else int


class _Decoders:
    def __init__(self) -> None:
        self._members = 0

    def of(self, type_: SourceType, depth: int) -> Decoder:
        size = type_.size
        if type_.kind == "int" and not size:
            return lambda data: Identifier("()")  # Rust's unit
        if type_.kind in ("int", "bool", "enum", "pointer"):
            meaning, sign = _meaning(type_), type_.signed
            return lambda data: meaning(int.from_bytes(data[:size], sys.byteorder, signed=sign))
        if type_.kind == "float" and size in _FLOAT_CODES:
            unpack = struct.Struct(_FLOAT_CODES[size]).unpack_from
            return lambda data: unpack(data)[0]
        if is_text(type_):
            return lambda data: text.c_string(data[:size])
        if depth < MAX_DEPTH and self._members < MAX_MEMBERS:
            if type_.kind == "array" and (step := type_.target.size):
                item = self.of(type_.target, depth + 1)
                return lambda data: [item(data[at : at + step]) for at in range(0, size, step)]
            if type_.variants:
                return self._variant(type_.variants, depth)
            if type_.kind in ("struct", "union"):
                members = self._flattened(type_, 0, depth)
                return lambda data: {name: read(data) for name, read in members}
        return lambda data: data[:size]

    def _variant(self, variants: Variants, depth: int) -> Decoder:
        tag = variants.tag
        first = (tag.bit_offset or 0) // 8 if tag else 0
        end = first + (tag.type.size if tag else 0)
        known = {
            value: (member.name, self._flattened(member.type, member.bit_offset or 0, depth))
            for value, member in variants.by_tag.items()
        }

        def variant(data: bytes) -> Any:
            found = known.get(int.from_bytes(data[first:end], sys.byteorder)) or known.get(None)
            if found is None:
                return None
            name, members = found
            fields = {field: read(data) for field, read in members}
            return EnumVariant({name: fields}) if fields else Identifier(name)

        return variant

    def _flattened(self, type_: SourceType, start: int, depth: int) -> list[tuple[str, Decoder]]:
        """The members, with those of anonymous structs and unions among them."""
        found: list[tuple[str, Decoder]] = []
        for member in type_.members:
            self._members += 1
            if member.bit_offset is None or start + member.bit_offset < 0:
                continue
            offset = start + member.bit_offset
            if member.name:
                found.append((member.name, self._member(member, offset, depth + 1)))
            elif depth < MAX_DEPTH and self._members < MAX_MEMBERS:
                found += self._flattened(member.type, offset, depth + 1)
        return found

    def _member(self, member: Member, offset: int, depth: int) -> Decoder:
        first, shift = divmod(offset, 8)
        if not member.bit_size:
            read, end = self.of(member.type, depth), first + member.type.size
            return lambda data: read(data[first:end]) if end <= len(data) else None
        bits = min(member.bit_size, 128)
        meaning = _meaning(member.type)

        def bitfield(data: bytes) -> Any:
            word = int.from_bytes(data[first : first + 17], "little") >> shift
            return meaning(signed(word, bits) if member.type.signed else word % (1 << bits))

        return bitfield
