"""Joins hits into counts by key, and says which of those may be off."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bpfload.distribution import Distribution
from bpfload.histogram import BucketCounts, by_bit_length, by_step, signed_bit_length
from bpfload.lang.render import to_json
from bpfload.lang.values import Enumerator, Identifier, Labelled, members_of, truncated
from bpfload.query.request import BoundSite, Request

if TYPE_CHECKING:
    from bpfload.stacks.resolver import CallStack
    from bpfload.stacks.symbolizer import Frame

STATISTICS = ("min", "max", "mean", "p50", "p90", "p99")


class Count:
    """The hits that have one key. Its attributes are the fields of its JSON row.

    Those that were not asked for are None, and so are the statistics of no values.
    """

    kind = "count"

    def __init__(
        self, request: Request, values: dict[str, Any], stack: CallStack | None, is_duration: bool
    ) -> None:
        self.values, self.call_stack = values, stack  # the key with its types, such as Record
        self.is_duration, self._step = is_duration, request.step
        self.count = 0
        self.missing = 0  # the hits, among those, that had no value to measure
        self.sum = 0 if request.aggregate in ("sum", "stats") else None
        self.distribution = Distribution() if request.aggregate == "stats" else None
        self.histogram: BucketCounts | None = None
        if request.aggregate == "hist":
            scale = by_step(request.step) if request.step else by_bit_length
            self.histogram = BucketCounts(scale, is_duration=is_duration)
        self.short_probes: set[str] = set()  # those that may have missed hits with this key
        self.may_be_over = False  # some hits came from a site that may fire too often

    def add(self, value: int | None) -> None:
        """Count one hit, and the value that it measured."""
        self.count += 1
        if value is None:
            return
        if self.sum is not None:
            self.sum += value
        if self.distribution:
            self.distribution.add(value)
        if self.histogram:
            self.histogram.add(value // self._step if self._step else signed_bit_length(value))

    def add_missing(self, hits: int) -> None:
        self.count += hits
        self.missing += hits
        if self.histogram:
            self.histogram.add(None, hits)

    def merge(self, other: Count) -> None:
        self.count += other.count
        self.missing += other.missing
        self.may_be_over |= other.may_be_over
        if self.sum is not None and other.sum:
            self.sum += other.sum
        if self.distribution and other.distribution:
            self.distribution.merge(other.distribution)
        if self.histogram and other.histogram:
            self.histogram.merge(other.histogram)

    @property
    def key(self) -> dict[str, Any]:
        return {label: to_json(value) for label, value in self.values.items()}

    @property
    def min(self) -> int | None:
        return self.distribution.least if self.distribution else None

    @property
    def max(self) -> int | None:
        return self.distribution.most if self.distribution else None

    @property
    def mean(self) -> float | None:
        measured = self.count - self.missing
        return self.sum / measured if self.sum is not None and measured else None

    @property
    def p50(self) -> int | None:
        return self.percentile(50)

    @property
    def p90(self) -> int | None:
        return self.percentile(90)

    @property
    def p99(self) -> int | None:
        return self.percentile(99)

    def percentile(self, percent: float) -> int | None:
        """Give the least value that so many in a hundred do not exceed, within 2%."""
        return self.distribution.percentile(percent) if self.distribution else None

    @property
    def buckets(self) -> list[dict[str, int]] | None:
        return [bucket._asdict() for bucket in self.histogram.buckets] if self.histogram else None

    @property
    def truncated(self) -> list[str]:
        return truncated(self.values)

    @property
    def stack(self) -> tuple[Frame, ...] | None:
        return self.call_stack.frames if self.call_stack else None

    @property
    def stack_complete(self) -> bool | None:
        return self.call_stack.complete if self.call_stack else None

    @property
    def may_be_short(self) -> bool:
        return bool(self.short_probes)

    def __repr__(self) -> str:
        names = ("key", "count", "sum", *(STATISTICS if self.distribution else ()))
        shown = ((name, getattr(self, name)) for name in names)
        return f"Count({', '.join(f'{name}={v!r}' for name, v in shown if v is not None)})"

    def _repr_svg_(self) -> str | None:
        """A notebook shows a histogram as a picture, under its key."""
        title = "  ".join(f"{label}={value}" for label, value in self.key.items())
        return self.histogram.svg(title) if self.histogram else None


class Counts(list[Count]):
    """A list of counts. A notebook shows it, or a slice of it, as pictures of their histograms."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Counts(found) if isinstance(index, slice) else found

    def _repr_html_(self) -> str | None:
        pictures = (count._repr_svg_() for count in self)
        return "".join(f"<div>{picture}</div>" for picture in pictures if picture) or None


class CountTally:
    """Joins counts whose keys read the same, whatever their sites, types or padding."""

    def __init__(
        self, request: Request, places: Sequence[BoundSite], limit: int = sys.maxsize
    ) -> None:
        self._request, self._limit = request, limit
        self._counts: dict[object, Count] = {}
        self._short = [(place.probe, place.labels) for place in places if place.site.may_be_short]
        self._is_duration = all(
            p.measured and getattr(p.measured.type, "is_duration", False) for p in places
        )
        self.lost = 0  # the hits whose keys came when it was full

    def count_for(
        self, place: BoundSite, values: Mapping[str, Any], stack: CallStack | None
    ) -> Count | None:
        """Find or make a key's count, if there is room. The site gives what `values` lacks."""
        labels, key = place.labels, {}
        for label in place.request.keys:
            if label in values:
                key[label] = values[label]
            elif label in labels:
                key[label] = Identifier(labels[label])
        # Frames go by name, so that processes with other addresses agree.
        frames = stack and (stack.complete, *((str(frame), frame.dso) for frame in stack.frames))
        count = self._found((_frozen(key), frames), key, stack)
        if count and place.site.may_be_over:
            count.may_be_over = True
        return count

    def merge(self, other: CountTally) -> None:
        for identity, theirs in other._counts.items():
            if count := self._found(identity, theirs.values, theirs.call_stack):
                count.merge(theirs)
            else:
                self.lost += theirs.count

    def counts(self) -> Counts:
        """The greatest sum first; or where there are none, the commonest."""
        counts = self._counts.values()
        return Counts(sorted(counts, key=lambda c: (-(c.sum or 0), -c.count, repr(c.values))))

    def _found(
        self, identity: object, key: dict[str, Any], stack: CallStack | None
    ) -> Count | None:
        if identity not in self._counts and len(self._counts) < self._limit:
            count = self._counts[identity] = Count(self._request, key, stack, self._is_duration)
            # A missed hit could have had any key, but for the parts that its site decides.
            count.short_probes = {name for name, own in self._short if own.items() <= key.items()}
        return self._counts.get(identity)


def unmarked_probes(places: Sequence[BoundSite], counts: Iterable[Count]) -> list[str]:
    """The probes that may have missed hits, of which none of `counts` says so."""
    short = {place.probe for place in places if place.site.may_be_short}
    return sorted(short.difference(*(count.short_probes for count in counts)))


def _frozen(value: object) -> object:
    if isinstance(value, Labelled) and isinstance(value, Mapping) and value._label:
        return value._label  # an address, whose struct may have unset bytes, or be too small
    if isinstance(value, Mapping):
        return tuple((name, _frozen(item)) for name, item in members_of(value))
    if isinstance(value, list):
        return getattr(value, "length", None), *map(_frozen, value)
    # A cut string differs from a whole one, and a NaN is equal to itself.
    return (
        (type(value), repr(value))
        if isinstance(value, str | bytes | float | bool | Enumerator)
        else value
    )
