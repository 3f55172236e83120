"""Turns what the kernel hands over into hits and counts."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from bpfload.lang.values import Enumerator, Identifier, members_of
from bpfload.query.hits import Hit as Hit
from bpfload.query.hits import HitDecoder
from bpfload.query.request import BoundSite
from bpfload.query.stacks import HitStack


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


class QueryResults(HitDecoder):
    def hit(self, record: bytes) -> Hit:
        return self.hits([record])[0]

    def groups(self, entries: Iterable[tuple[bytes, bytes]]) -> list[Group]:
        """From the kernel's table of counts."""
        tally = Tally()
        for key, count in entries:
            tally.add(*self.key(key), None, int.from_bytes(count, sys.byteorder))
        return tally.groups()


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
    if isinstance(value, Mapping):
        return tuple((name, _frozen(item)) for name, item in members_of(value))
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # A cut string differs from a whole one, and a NaN is equal to itself.
    return (type(value), repr(value)) if isinstance(value, str | float | Enumerator) else value
