"""Counts of values by range, and their bars."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from bpfload.table import table

# Gives the lowest and the highest value of the bucket with an index.
Scale = Callable[[int], tuple[int, int]]

_LONGEST_BAR = 40


def by_bit_length(index: int) -> tuple[int, int]:
    """A bucket has the values of so many bits. Those of a negative index are negative."""
    low, high = 1 << abs(index) >> 1, (1 << abs(index)) - 1
    return (-high, -low) if index < 0 else (low, high)


def by_log2(index: int) -> tuple[int, int]:
    """Bucket n has the values from 2**n up, and 0 is in the first, as in libbpf-tools."""
    return 1 << index if index else 0, (2 << index) - 1


class Bucket(NamedTuple):
    low: int
    high: int  # it is in the bucket too
    count: int  # type: ignore[assignment]


class Histogram:
    """How many values fell into each bucket of a scale, and how many could not be had."""

    def __init__(self, scale: Scale, counts: Mapping[int, int] | None = None) -> None:
        self.scale, self.missing = scale, 0
        self._counts = {index: count for index, count in (counts or {}).items() if count}

    def add(self, index: int | None, count: int = 1) -> None:
        """The index is None for a value that could not be had."""
        if index is None:
            self.missing += count
        elif count:
            self._counts[index] = self._counts.get(index, 0) + count

    def merge(self, other: Histogram) -> None:
        """Add the counts of one that has the same scale."""
        self.missing += other.missing
        for index, count in other._counts.items():
            self.add(index, count)

    @property
    def total(self) -> int:
        return sum(self._counts.values()) + self.missing

    @property
    def buckets(self) -> list[Bucket]:
        """Those that are not empty, the lowest first."""
        return [Bucket(*self.scale(index), count) for index, count in sorted(self._counts.items())]

    def bars(self, *, every_bucket: bool = False, numbered: bool = False) -> list[tuple[str, int]]:
        """A label and a count for each bar. A run of empty buckets has one, unless `every_bucket`.

        `numbered` puts each bucket's index before its range.
        """
        spans = list(self._spans(every_bucket))
        labels = [self._label(*span) for span in spans]
        if numbered:
            width = max(map(len, labels), default=0)
            labels = [f"[{s[0]}]  {text:>{width}}" for s, text in zip(spans, labels, strict=True)]
        counts = (self._counts.get(first, 0) for first, _ in spans)
        bars = list(zip(labels, counts, strict=True))
        return [*bars, ("<missing>", self.missing)] if self.missing else bars

    def lines(
        self, indent: str = "", *, every_bucket: bool = False, numbered: bool = False
    ) -> Iterator[str]:
        bars = self.bars(every_bucket=every_bucket, numbered=numbered)
        most = max([1, *(count for _, count in bars)])
        rows = ([label, count, "#" * -(-_LONGEST_BAR * count // most)] for label, count in bars)
        return table([], rows, indent, right=(0, 1))

    def _spans(self, every_bucket: bool) -> Iterator[tuple[int, int]]:
        """The first and the last index of each bar."""
        used = sorted(self._counts)
        for index, following in zip_longest(used, used[1:]):
            yield index, index
            empty = range(index + 1, index if following is None else following)
            if every_bucket:
                yield from zip(empty, empty, strict=True)
            elif empty:
                yield empty[0], empty[-1]

    def _label(self, first: int, last: int) -> str:
        low, high = self.scale(first)[0], self.scale(last)[1]
        return f"{low}" if low == high else f"{low} .. {high}"
