"""Turns what the kernel hands over into hits and counts."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from bpfload import text
from bpfload.lang.source_values import Decoder, Identifier, decoder
from bpfload.query.layout import HEADER, PAYLOAD, HitLayout
from bpfload.query.request import BoundSite
from bpfload.query.stacks import HitStack, StackReader


class Hit(NamedTuple):
    place: BoundSite
    time_ns: int
    pid: int
    tid: int
    comm: str
    values: dict[str, Any]  # None where one could not be had; a histogram's bucket is under ""
    stack: HitStack | None


class Group(NamedTuple):
    """The hits that have one key."""

    key: dict[str, Any]
    stack: HitStack | None
    buckets: dict[int | None, int]  # under None if there is no histogram, or no value for it
    may_be_over: bool = False  # some of them came from a site that may fire too often

    @property
    def total(self) -> int:
        return sum(self.buckets.values())


def bucket_range(bucket: int) -> tuple[int, int]:
    """Its lowest and highest value."""
    low, high = 1 << abs(bucket) >> 1, (1 << abs(bucket)) - 1
    return (-high, -low) if bucket < 0 else (low, high)


class _SiteReader:
    def __init__(self, place: BoundSite, layout: HitLayout) -> None:
        self.place, self.layout = place, layout

    @cached_property
    def _fields(self) -> list[tuple[str, int, slice, Decoder]]:
        """The bits that say that a value is missing count on from the fetched to the computed."""
        bits = {f.name: 1 << n for n, f in enumerate(self.layout.fetched)}
        bits |= {f.name: 1 << 64 + n for n, f in enumerate(self.layout.computed)}
        return [
            (f.name, bits[f.name], slice(f.offset, f.offset + f.size), decoder(f.type))
            for f in self.layout.fields
        ]

    def values(self, payload: bytes) -> dict[str, Any]:
        _, computed, fetched = PAYLOAD.unpack_from(payload)
        missing = computed << 64 | fetched
        return {
            name: None if missing & bit else read(payload[where])
            for name, bit, where, read in self._fields
        }


class QueryResults:
    def __init__(
        self,
        places: Sequence[BoundSite],
        layouts: Sequence[HitLayout],
        stacks: StackReader | None = None,
    ) -> None:
        self._readers: list[_SiteReader] = []
        self._stacks = stacks
        self.add(places, layouts)

    def add(self, places: Sequence[BoundSite], layouts: Sequence[HitLayout]) -> None:
        """The sites with the next numbers."""
        self._readers += [_SiteReader(*pair) for pair in zip(places, layouts, strict=True)]

    def hit(self, record: bytes) -> Hit:
        time_ns, pid, tid, comm = HEADER.unpack_from(record)
        payload = record[HEADER.size :]
        reader = self._reader(payload)
        stack = (
            self._stacks.read(pid, time_ns, payload[reader.layout.size :]) if self._stacks else None
        )
        values = reader.values(payload)
        return Hit(reader.place, time_ns, pid, tid, text.c_string(comm), values, stack)

    def groups(self, entries: Iterable[tuple[bytes, bytes]]) -> list[Group]:
        """From the kernel's table of counts."""
        tally = Tally()
        for key, count in entries:
            reader = self._reader(key)
            tally.add(reader.place, reader.values(key), None, int.from_bytes(count, sys.byteorder))
        return tally.groups()

    def _reader(self, payload: bytes) -> _SiteReader:
        number: int = PAYLOAD.unpack_from(payload)[0]
        return self._readers[number]


class Tally:
    """Joins counts whose keys read the same, whatever their sites, types or padding."""

    def __init__(self, limit: int = sys.maxsize) -> None:
        self._groups: dict[object, Group] = {}
        self._limit, self.lost = limit, 0

    def add(
        self, place: BoundSite, values: dict[str, Any], stack: HitStack | None, count: int = 1
    ) -> None:
        labels, key = place.labels, {}
        for label in place.request.keys:
            if label in values:
                key[label] = values[label]
            elif label in labels:
                key[label] = Identifier(labels[label])
        # Frames go by name, so that processes with other addresses agree.
        frames = stack and (stack.complete, *((str(frame), frame.dso) for frame in stack.frames))
        identity = (_frozen(key), frames)
        if identity not in self._groups:
            if len(self._groups) == self._limit:
                self.lost += count
                return
            self._groups[identity] = Group(key, stack, {})
        if place.site.may_be_over:
            self._groups[identity] = self._groups[identity]._replace(may_be_over=True)
        buckets, bucket = self._groups[identity].buckets, values.get("")
        buckets[bucket] = buckets.get(bucket, 0) + count

    def groups(self) -> list[Group]:
        """The commonest first."""
        return sorted(self._groups.values(), key=lambda group: (-group.total, repr(group.key)))


def _frozen(value: object) -> object:
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # A cut string differs from a whole one, and a NaN is equal to itself.
    return (type(value), repr(value)) if isinstance(value, str | float) else value
