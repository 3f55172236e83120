"""Where each value lies in what the kernel hands over: a hit's record, or a key of the counts.

hit = header, payload, stacks
payload = site number (u32), computed values that are missing (u32), fetched ones (u64), fields
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from bpfload.errors import UsageError
from bpfload.lang.model import Fetch
from bpfload.lang.types import SourceType, integer
from bpfload.query.evaluate import is_unsigned
from bpfload.query.expression import Name, Node
from bpfload.query.request import LABELS, BoundSite

HEADER = struct.Struct("=QII16s")  # time, pid, tid, comm
PAYLOAD = struct.Struct("=IIQ")
MAX_PAYLOAD = 30_000  # an instruction's offset has 16 bits
MAX_KEYS = 16
KEY_STRINGS = 256  # bytes for all the strings in one key, which is built on the stack


class HitField(NamedTuple):
    """Its value is fetched, or else computed from `node`."""

    name: str
    type: SourceType
    offset: int
    size: int
    fetch: Fetch | None = None
    node: Node | None = None
    is_bucket: bool = False  # the signed number of bits in the value, for a histogram


class HitLayout(NamedTuple):
    fields: tuple[HitField, ...]
    size: int

    @property
    def fetched(self) -> list[HitField]:
        return [field for field in self.fields if field.fetch]

    @property
    def computed(self) -> list[HitField]:
        return [field for field in self.fields if not field.fetch]


def aligned(size: int) -> int:
    return (size + 7) // 8 * 8


def lay_out(place: BoundSite) -> HitLayout:
    request = place.request
    if len(request.keys) > MAX_KEYS:
        raise UsageError(f"--count-by takes at most {MAX_KEYS} keys")
    wanted = _keys(place) if request.counts else [_fetched(f.name, f) for f in place.site.fetches]
    string_size = request.string_size
    if request.counts and (strings := sum(field.type.kind == "string" for field in wanted)):
        string_size = min(string_size, KEY_STRINGS // strings // 8 * 8 - 2)

    fields, end = [], PAYLOAD.size
    for field in wanted:
        # One byte more than is shown tells that a string was cut, and one is for its NUL.
        size = string_size + 2 if field.type.kind == "string" else aligned(field.type.size)
        fields.append(field._replace(offset=end, size=size))
        end += aligned(size)
    if end > MAX_PAYLOAD:
        raise UsageError(
            f"the arguments at {place.site} take {end} bytes",
            f"one hit may have {MAX_PAYLOAD}",
            "members in place of whole structs, or a smaller --string-size",
        )
    return HitLayout(tuple(fields), end)


def _fetched(name: str, fetch: Fetch) -> HitField:
    return HitField(name, fetch.type, 0, 0, fetch)


def _keys(place: BoundSite) -> list[HitField]:
    fields = []
    for label, node in place.request.keys.items():
        name = node.text if isinstance(node, Name) else ""
        if name in place.operands:
            fields.append(_fetched(label, place.operands[name]))
        elif name not in LABELS:
            type_ = place.types[name] if name else integer(8, not is_unsigned(node, place.types))
            fields.append(HitField(label, type_, 0, 0, node=node))
    if (measured := place.request.histogram) is not None:
        fields.append(HitField("", integer(8, signed=True), 0, 0, node=measured, is_bucket=True))
    return fields
