"""Where each value lies in what the kernel hands over: a hit's record, or a key of the counts.

hit = header, payload, stacks
payload = the site's number, a bit for each field that is missing, fields
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from bpfload.errors import UsageError
from bpfload.lang.frame import aligned
from bpfload.lang.model import Fetch
from bpfload.lang.types import SourceType, integer
from bpfload.query.request import BoundSite

HEADER = struct.Struct("=QII16s")  # time, pid, tid, comm
PAYLOAD = struct.Struct("=IIQ")
MAX_PAYLOAD = 30_000  # an instruction's offset has 16 bits
KEY_STRINGS = 256  # bytes for all the strings in one key
MEASURED = ""  # names the field of the measured value, which no key's label can


class HitField(NamedTuple):
    name: str
    type: SourceType
    offset: int
    size: int
    fetch: Fetch


class HitLayout(NamedTuple):
    fields: tuple[HitField, ...]
    size: int


def lay_out(place: BoundSite) -> HitLayout:
    request, fetches = place.request, place.site.fetches
    string_size = request.string_size
    if request.counts:
        fetches = tuple(place.keys)
        if measured := place.measured:
            wide = integer(8, signed=measured.type.signed)  # as its bucket takes its place in a key
            fetches += (measured._replace(name=MEASURED, type=wide),)
        if strings := sum(fetch.type.kind == "string" for fetch in fetches):
            string_size = min(string_size, KEY_STRINGS // strings // 8 * 8 - 2)

    fields, end = [], PAYLOAD.size
    for fetch in fetches:
        # One byte more than is shown tells that a string was cut, and one is for its NUL.
        size = string_size + 2 if fetch.type.kind == "string" else aligned(fetch.type.size)
        fields.append(HitField(fetch.name, fetch.type, end, size, fetch))
        end += aligned(size)
    if end > MAX_PAYLOAD:
        raise UsageError(
            f"the arguments at {place.site} take {end} bytes",
            f"one hit may have {MAX_PAYLOAD}",
            "members in place of whole structs, or a smaller --string-size",
        )
    return HitLayout(tuple(fields), end)
