"""Reads the values that generated code has captured, each in a field of one record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bpfload import text
from bpfload.errors import FormatError
from bpfload.lang import decoding
from bpfload.lang.decoding import Decoder
from bpfload.lang.types import Member, SourceType, struct_of
from bpfload.lang.values import Cut, CutBytes

# Takes the record, and a bit for each field whose value is missing.
ValuesReader = Callable[[bytes, int], dict[str, Any]]


class CapturedField(Protocol):
    """A value's place in the record. Its room may be more or less than its type needs."""

    @property
    def name(self) -> str: ...
    @property
    def type(self) -> SourceType: ...
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...


def values_reader(fields: Sequence[CapturedField], start: int = 0) -> ValuesReader:
    """The fields' offsets count from `start`. A missing value is None."""
    members = [Member(field.name, field.type, 8 * (start + field.offset)) for field in fields]
    size = start + max((field.offset + field.size for field in fields), default=0)
    record = struct_of("record", members, size)
    readers = [
        (member.name, 1 << bit, _reader(record, member, field.size))
        for bit, (member, field) in enumerate(zip(members, fields, strict=True))
    ]
    return lambda data, missing: {
        name: None if missing & bit else read(data) for name, bit, read in readers
    }


def _reader(record: SourceType, member: Member, room: int) -> Decoder:
    type_, start = member.type, decoding.start_of(member)
    if type_.is_counted or type_.is_flexible:  # what follows its room is not its own
        whole = decoding.decoder(type_)
        return lambda data: whole(data[start : start + room])
    if type_.kind == "string":
        return lambda data: text_ended_by_nul(data[start : start + room])
    if type_.size > room:
        decode = _start_of_text if type_.is_text else CutBytes
        return lambda data: decode(data[start : start + room])
    try:
        return decoding.reader(record, member)
    except FormatError:  # a type beyond the decoder's limits must not end the tracing
        return lambda data: data[start : start + type_.size]


def text_ended_by_nul(room: bytes) -> str:
    """The kernel ends it with a NUL, so one that fills its room may have been cut."""
    end = room.find(0, 0, -1)
    return Cut(text.decode(room[:-2])) if end < 0 else text.decode(room[:end])


def _start_of_text(room: bytes) -> str:
    return text.c_string(room) if 0 in room else Cut(text.decode(room))
