"""Where each value lies in what the kernel hands over: a hit's record, or a key of the counts.

hit = header, payload, stacks
payload = the site's number, the pid if a key points to a program's code,
          a bit for each field that is missing, fields
"""

from __future__ import annotations

import struct

from bpfload.errors import FormatError, UsageError
from bpfload.lang.frame import aligned
from bpfload.lang.model import KEY_ROOM, Fetch
from bpfload.lang.types import SourceType, holds_code, integer
from bpfload.query.request import BoundSite
from bpfload.tuples import NamedTuple

HEADER = struct.Struct("=QII16s")  # time, pid, tid, comm
PAYLOAD = struct.Struct("=IIQ")
MAX_PAYLOAD = 30_000  # an instruction's offset has 16 bits
MEASURED = ""  # names the field of the measured value, which no key's label can


class HeadField(NamedTuple):
    """A part of the header or of the payload's start, placed within a hit's record."""

    offset: int
    size: int


TIME, PID, TID, COMM = HeadField(0, 8), HeadField(8, 4), HeadField(12, 4), HeadField(16, 16)
SITE_NUMBER, MISSING_BITS = HeadField(HEADER.size, 4), HeadField(HEADER.size + 8, 8)


class HitField(NamedTuple):
    name: str
    type: SourceType
    offset: int
    size: int
    fetch: Fetch


class HitLayout(NamedTuple):
    fields: tuple[HitField, ...]
    size: int
    code_fields: tuple[HitField, ...] = ()  # those that hold the address of a function
    points_to_program: bool = False  # one of which may be a program's, and not the kernel's


def lay_out(place: BoundSite) -> HitLayout:
    request, fetches = place.request, place.site.fetches
    string_size = request.string_size
    if request.counts:
        fetches = tuple(place.keys)
        if measured := place.measured:
            wide = integer(8, signed=measured.type.signed)  # as its bucket takes its place in a key
            fetches += (measured._replace(name=MEASURED, type=wide),)
        if strings := sum(_is_unbounded(fetch.type) for fetch in fetches):
            string_size = min(string_size, KEY_ROOM // strings // 8 * 8 - 2)

    fields, end = [], PAYLOAD.size
    for fetch in fetches:
        # One byte more than is shown tells that a string was cut, and one is for its NUL.
        size = string_size + 2 if _is_unbounded(fetch.type) else aligned(fetch.type.size)
        fields.append(HitField(fetch.name, fetch.type, end, size, fetch))
        end += aligned(size)
    if end > MAX_PAYLOAD:
        raise UsageError(
            f"the arguments at {place.site} take {end} bytes",
            f"one hit may have {MAX_PAYLOAD}",
            "members in place of whole structs, or a smaller --string-size or --list-size",
        )
    code = tuple(field for field in fields if _holds_code(field.type))
    event = place.site.event
    may_be_user = place.site.binary or (event and event.kind == "timer")
    is_user = any(may_be_user or field.type.is_user for field in code)
    return HitLayout(tuple(fields), end, code, is_user)


def _is_unbounded(type_: SourceType) -> bool:
    return type_.kind == "string" and not type_.size


def _holds_code(type_: SourceType) -> bool:
    try:
        return holds_code(type_)
    except FormatError:  # it will be shown as bytes
        return False
