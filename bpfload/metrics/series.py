"""Metrics and their series, whose number is bounded."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Literal

from bpfload.errors import UsageError
from bpfload.tuples import NamedTuple

OTHER = "other"  # each label of the series that has the keys beyond the limit
IDLE_SECONDS = 900  # after so long without a hit, a series gives way to a new key
NANOSECONDS = 10**9
_SHORTEST, _LONGEST, _LARGEST = 8, 37, 40  # powers of two: 256 ns, 137 s, and a TiB
_STEPS = 100
PARTS_OF_STATS = 4  # buckets in each power of two, where percentiles are wanted

MetricKind = Literal["counter", "gauge", "histogram"]
LabelValues = tuple[str, ...]


def bucket_bounds(is_duration: bool, step: int | None = None, parts: int = 1) -> list[int]:
    """Give the greatest value of each bucket. `parts` divides each power of two.

    They do not depend on the values, as histograms add up only if they have the same buckets.
    """
    if step:
        return [step * number - 1 for number in range(1, _STEPS + 1)]
    first, last = (_SHORTEST, _LONGEST) if is_duration else (0, _LARGEST)
    starts = {((parts + n) << power) // parts for power in range(first, last) for n in range(parts)}
    return [start - 1 for start in sorted({*starts, 1 << last})]


class Figures:
    """One series: a value, which in a histogram is the sum, and the count in each bucket."""

    __slots__ = ("changed", "counts", "since", "value")

    def __init__(self, buckets: int, since: int = 0) -> None:
        self.value, self.counts, self.changed, self.since = 0, [0] * buckets, 0.0, since


class SeriesValue(NamedTuple):
    """A series at one moment, in the metric's own unit."""

    labels: dict[str, str]
    value: float | None  # None for a histogram whose sum is not known
    counts: Sequence[int]  # one for each of the metric's `edges`, and one for all above
    since: int  # the wall clock before which its key may have had another series, or 0


class Metric:
    """Values are integers. With `in_seconds`, they are nanoseconds until they are read."""

    def __init__(
        self,
        name: str,
        kind: MetricKind,
        about: str,
        labels: Sequence[str] = (),
        *,
        in_seconds: bool = False,
        bounds: Sequence[int] = (),
        has_sum: bool = True,
    ) -> None:
        name = name.removesuffix("_total") if kind == "counter" else name
        name = name.removesuffix("_seconds") + "_seconds" if in_seconds else name
        self.name = f"{name}_total" if kind == "counter" else name
        self.kind, self.about, self.labels = kind, about, tuple(labels)
        self.in_seconds, self._bounds, self._has_sum = in_seconds, bounds, has_sum
        self.limit = 1 << 30
        self._series = OrderedDict[LabelValues, Figures]()  # the longest idle first
        self._other: Figures | None = None
        self._dropped_at = 0  # when a series last gave way, by the wall clock
        if not labels:  # a rate needs the zero before the first hit
            self.add((), 0)

    @property
    def edges(self) -> list[float]:
        """The buckets' upper ends. A duration's is a nanosecond later, and so a round number."""
        return [(bound + 1) / NANOSECONDS if self.in_seconds else bound for bound in self._bounds]

    def add(self, labels: LabelValues, value: int, buckets: Iterable[tuple[int, int]] = ()) -> None:
        """Each of `buckets` is a count, behind the greatest value that it may stand for."""
        figures = self._figures(labels)
        figures.value += value
        for highest, count in buckets:
            figures.counts[bisect_left(self._bounds, highest)] += count

    def set(self, labels: LabelValues, value: int) -> None:
        self._figures(labels).value = value

    def replace(
        self, entries: Iterable[tuple[LabelValues, int, Iterable[tuple[int, int]]]]
    ) -> None:
        """Start anew with these. The keys that had a series of their own keep it."""
        had, self._series, self._other = self._series, OrderedDict(), None
        for entry in sorted(entries, key=lambda entry: entry[0] not in had):
            self.add(*entry)

    def frozen(self) -> Metric:
        """A copy that later hits do not change."""
        twin = copy(self)
        twin._series = OrderedDict((key, _copied(each)) for key, each in self._series.items())
        twin._other = self._other and _copied(self._other)
        return twin

    def readings(self) -> Iterator[SeriesValue]:
        other = [((OTHER,) * len(self.labels), self._other)] if self._other else []
        for values, figures in (*sorted(self._series.items()), *other):
            value = figures.value / NANOSECONDS if self.in_seconds else figures.value
            labels = dict(zip(self.labels, values, strict=True))
            known = value if self._has_sum else None
            yield SeriesValue(labels, known, figures.counts, figures.since)

    def __len__(self) -> int:
        return len(self._series) + bool(self._other)

    def _figures(self, labels: LabelValues) -> Figures:
        now, series = time.monotonic(), self._series
        buckets = len(self._bounds) + (self.kind == "histogram")
        if labels not in series:
            is_other = bool(labels) and all(value == OTHER for value in labels)
            if is_other or not self._makes_room(now):
                self._other = self._other or Figures(buckets)
                return self._other
            series[labels] = Figures(buckets, self._dropped_at)
        series.move_to_end(labels)
        series[labels].changed = now
        return series[labels]

    def _makes_room(self, now: float) -> bool:
        series = self._series
        if len(series) >= self.limit and next(iter(series.values())).changed < now - IDLE_SECONDS:
            series.popitem(last=False)
            self._dropped_at = time.time_ns()
        return len(series) < self.limit


class Ledger:
    """All the metrics of one run. Each has at most `limit` series, and one for the other keys."""

    def __init__(self, limit: int) -> None:
        self.metrics: dict[str, Metric] = {}
        self._limit = limit

    def register(self, metric: Metric, *, is_bounded: bool = True) -> Metric:
        """Give the metric of that name, which is this one unless it was registered before."""
        known = self.metrics.setdefault(metric.name, metric)
        if known.about != metric.about:
            what = f"two metrics would be named {metric.name}"
            raise UsageError(what, f"{known.about} {metric.about}", "another name for one of them")
        if is_bounded:
            known.limit = self._limit
        return known

    def add_signed(self, counter: Metric, labels: LabelValues, amount: int) -> None:
        """A counter that falls passes for a restart, so negative amounts have one of their own."""
        if amount < 0:
            name = counter.name.removesuffix("_total")
            name = name.removesuffix("_seconds") if counter.in_seconds else name
            about = f"What {counter.name} leaves out: the negative amounts, without their sign."
            unit = counter.in_seconds
            made = Metric(f"{name}_negative", "counter", about, counter.labels, in_seconds=unit)
            counter = self.register(made)
        counter.add(labels, abs(amount))


def _copied(figures: Figures) -> Figures:
    twin = Figures(0, figures.since)
    twin.value, twin.counts = figures.value, figures.counts.copy()
    return twin
