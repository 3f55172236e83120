"""Decodes the copy of what a Go interface holds, by the descriptors of types in the file.

The copy is a stream of items, one for each value. An item is its type's tag, and a word:

    a string, a list   its length. Then come its bytes, or items if the elements are no numbers
    a struct           0, and then an item for each field
    a pointer          its address if it is a field; else whether it is set, and then its target
    an interface       0 for nil. Any other has just the item of the value in it
    anything else      its bytes
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from bpfload.formats.abi.constants import error_names
from bpfload.formats.elf.go_types import GoKind, GoType, GoTypes
from bpfload.lang import decoding
from bpfload.lang.frame import aligned
from bpfload.lang.model import Bounds
from bpfload.lang.types import COUNT_SIZE, COUNTED_STRING, IS_CUT
from bpfload.lang.values import (
    CutList,
    CutMembers,
    Duration,
    HexNumber,
    Identifier,
    LabelledNumber,
    Members,
    TypedValue,
)
from bpfload.lang.views.contents import ADDRESS_BITS

NIL = Identifier("nil")
ITEM_SIZE = 16
FAILED = 1  # in place of a tag. The stream ends with zeros
LONGEST = (1 << ADDRESS_BITS) - 1

_FLOATS = {4: struct.Struct("<f"), 8: struct.Struct("<d")}


class _Ended(Exception):
    """The room or the steps were used up before this value."""


class ItemStream:
    def __init__(self, types: GoTypes, data: bytes, bounds: Bounds) -> None:
        self._types, self._data, self._bounds, self._at = types, data, bounds, 0

    def whole(self) -> Any:
        return self._held() if self._tag else NIL

    @property
    def _tag(self) -> int:
        """That of the next item."""
        return int.from_bytes(self._data[self._at : self._at + 8], "little")

    def _held(self) -> Any:
        """Return the value in an interface, with its type."""
        if self._tag in (0, FAILED):
            return self._item(None)
        if not (type_ := self._types.tagged(self._tag)):
            self._at = len(self._data)  # nothing tells where its value ends
            return None
        try:
            if type_.is_direct and type_.kind != GoKind.POINTER:
                value = self._plain(type_, self._take(ITEM_SIZE)[8:])
            else:
                value = self._item(type_)
        except _Ended:
            value = CutMembers()
        return TypedValue(type=Identifier(type_.name), value=value)

    def _item(self, type_: GoType | None, is_field: bool = False) -> Any:
        tag = self._tag
        if type_ and type_.kind == GoKind.INTERFACE and tag != type_.tag:
            return self._held()
        word = self._take(ITEM_SIZE)[8:]
        if tag == FAILED:
            return None
        if type_ is None or tag != type_.tag:
            self._at = len(self._data)
            raise _Ended
        number = int.from_bytes(word, "little")
        match type_.kind:
            case GoKind.INTERFACE:
                return NIL
            case GoKind.POINTER if not is_field:
                return self._item(self._types.element(type_)) if number else NIL
            case GoKind.STRUCT:
                fields = self._types.fields(type_)
                values = self._items([field.type for field in fields], are_fields=True)
                named = zip((field.name for field in fields), values, strict=False)
                return Members(named) if len(values) == len(fields) else CutMembers(named)
            case GoKind.STRING | GoKind.SLICE | GoKind.ARRAY:
                found = (
                    self._text(number) if type_.kind == GoKind.STRING else self._list(type_, number)
                )
                return None if number > LONGEST else found
            case GoKind.COMPLEX128:
                word += self._take(8)
        return self._plain(type_, word[: type_.size])

    def _text(self, length: int) -> Any:
        data = self._run(length)
        count = len(data) if len(data) == length else len(data) | IS_CUT
        return decoding.decoder(COUNTED_STRING)(count.to_bytes(COUNT_SIZE, "little") + data)

    def _list(self, type_: GoType, length: int) -> list[Any]:
        item, shown = self._types.element(type_), min(length & LONGEST, self._bounds.list_size)
        if item and item.kind < GoKind.ARRAY and (size := item.size):
            data = self._run(shown * size)
            starts = range(0, len(data) - size + 1, size)
            values = [self._plain(item, data[at : at + size]) for at in starts]
        else:
            values = self._items([item] * shown)
        return values if len(values) == length else CutList(values, length)

    def _items(self, types: Iterable[GoType | None], are_fields: bool = False) -> list[Any]:
        values = []
        with suppress(_Ended):
            for type_ in types:
                values.append(self._item(type_, are_fields))
        return values

    def _plain(self, type_: GoType, data: bytes) -> Any:
        """A struct or an array is here only if it holds just one pointer."""
        kind = type_.kind
        number = int.from_bytes(data, "little", signed=GoKind.INT <= kind <= GoKind.INT64)
        if kind == GoKind.BOOL:
            return {0: False, 1: True}.get(number, number)
        if kind in (GoKind.FLOAT32, GoKind.FLOAT64) and len(data) in _FLOATS:
            return _FLOATS[len(data)].unpack(data)[0]
        if kind in (GoKind.COMPLEX64, GoKind.COMPLEX128) and len(data) // 2 in _FLOATS:
            return [part for (part,) in _FLOATS[len(data) // 2].iter_unpack(data)]
        if kind == GoKind.STRUCT:
            held = [f.name for f in self._types.fields(type_) if f.type and f.type.size]
            return Members(dict.fromkeys(held, HexNumber(number)))
        if kind == GoKind.ARRAY:
            return [HexNumber(number)]
        if type_.name == "syscall.Errno" and number in error_names():
            return LabelledNumber(number, error_names()[number][0])
        if type_.name == "time.Duration":
            return Duration(number)
        return HexNumber(number) if kind > GoKind.UINTPTR else number

    def _run(self, length: int) -> bytes:
        """Return as many of these bytes as there was room for."""
        start, length = self._at, min(length & LONGEST, self._bounds.string_size)
        self._at += aligned(length)
        return self._data[start : start + length]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise _Ended
        return self._data[start : self._at]
