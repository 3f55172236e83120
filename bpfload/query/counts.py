"""Joins hits into counts by key, and says which of those may be off."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bpfload.histogram import Histogram, by_bit_length
from bpfload.lang.values import Enumerator, Identifier, members_of
from bpfload.query.request import BoundSite

if TYPE_CHECKING:
    from bpfload.stacks.resolver import CallStack


class Count:
    """The hits that have one key."""

    def __init__(self, key: dict[str, Any], stack: CallStack | None) -> None:
        self.key, self.stack, self.count = key, stack, 0
        self.histogram: Histogram | None = None
        self.short_probes: set[str] = set()  # those that may have missed hits with this key
        self.may_be_over = False  # some hits came from a site that may fire too often

    @property
    def may_be_short(self) -> bool:
        return bool(self.short_probes)


class Tally:
    """Joins counts whose keys read the same, whatever their sites, types or padding."""

    def __init__(self, places: Sequence[BoundSite], limit: int = sys.maxsize) -> None:
        self._counts: dict[object, Count] = {}
        self._short = [(place.probe, place.labels) for place in places if place.site.may_be_short]
        self._limit, self.lost = limit, 0

    def add(
        self, place: BoundSite, values: Mapping[str, Any], stack: CallStack | None, hits: int = 1
    ) -> None:
        """`values` has the keys that the site does not decide. A bucket has the empty name."""
        labels, key = place.labels, {}
        for label in place.request.keys:
            if label in values:
                key[label] = values[label]
            elif label in labels:
                key[label] = Identifier(labels[label])
        # Frames go by name, so that processes with other addresses agree.
        frames = stack and (stack.complete, *((str(frame), frame.dso) for frame in stack.frames))
        identity = (_frozen(key), frames)
        if identity not in self._counts:
            if len(self._counts) == self._limit:
                self.lost += hits
                return
            self._counts[identity] = self._new_count(key, stack)
        count = self._counts[identity]
        count.count += hits
        count.may_be_over |= bool(place.site.may_be_over)
        if place.request.histogram is not None:
            count.histogram = count.histogram or Histogram(by_bit_length)
            count.histogram.add(values[""], hits)

    def counts(self) -> list[Count]:
        """The commonest first."""
        return sorted(self._counts.values(), key=lambda count: (-count.count, repr(count.key)))

    def _new_count(self, key: dict[str, Any], stack: CallStack | None) -> Count:
        count = Count(key, stack)
        # A missed hit could have had any key, but for the parts that its site decides.
        count.short_probes = {name for name, labels in self._short if labels.items() <= key.items()}
        return count


def unmarked_probes(places: Sequence[BoundSite], counts: Iterable[Count]) -> list[str]:
    """The probes that may have missed hits, of which none of `counts` says so."""
    short = {place.probe for place in places if place.site.may_be_short}
    return sorted(short.difference(*(count.short_probes for count in counts)))


def _frozen(value: object) -> object:
    if isinstance(value, Mapping):
        return tuple((name, _frozen(item)) for name, item in members_of(value))
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    # A cut string differs from a whole one, and a NaN is equal to itself.
    return (type(value), repr(value)) if isinstance(value, str | float | Enumerator) else value
