"""Counts of values by range, and their bars: as text, or as a picture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest

from bpfload import text
from bpfload.table import table
from bpfload.tuples import NamedTuple
from bpfload.units import duration_text

# Gives the lowest and the highest value of the bucket with an index.
Scale = Callable[[int], tuple[int, int]]

_LONGEST_BAR = 40
_MOST_DIGITS = 17
# Spaces count, and a notebook must not take the text between two $ for a formula.
_LITERAL = 'style="white-space: pre" class="tex2jax_ignore mathjax_ignore"'
_ROW, _LETTER, _BAR = 18, 8, 320  # pixels: a row's height, a letter's width, and the longest bar


def signed_bit_length(value: int) -> int:
    """The index of a value's bucket in the scale `by_bit_length`."""
    return -value.bit_length() if value < 0 else value.bit_length()


def by_bit_length(index: int) -> tuple[int, int]:
    """A bucket has the values of so many bits. Those of a negative index are negative."""
    low, high = 1 << abs(index) >> 1, (1 << abs(index)) - 1
    return (-high, -low) if index < 0 else (low, high)


def by_log2(index: int) -> tuple[int, int]:
    """Bucket n has the values from 2**n up, and 0 is in the first, as in libbpf-tools."""
    return 1 << index if index else 0, (2 << index) - 1


def by_step(step: int) -> Scale:
    """Make the linear scale in which bucket n has the values from n * step up."""
    return lambda index: (index * step, (index + 1) * step - 1)


class Bucket(NamedTuple):
    low: int
    high: int  # it is in the bucket too
    count: int  # type: ignore[assignment]


class BucketCounts:
    """How many values fell into each bucket of a scale, and how many could not be had."""

    def __init__(
        self, scale: Scale, counts: Mapping[int, int] | None = None, *, is_duration: bool = False
    ) -> None:
        self.scale, self.is_duration, self.missing = scale, is_duration, 0
        self._counts = {index: count for index, count in (counts or {}).items() if count}

    def add(self, index: int | None, count: int = 1) -> None:
        """The index is None for a value that could not be had."""
        if index is None:
            self.missing += count
        elif count:
            self._counts[index] = self._counts.get(index, 0) + count

    def merge(self, other: BucketCounts) -> None:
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
        ranges = [(self.scale(first)[0], self.scale(last)[1]) for first, last in spans]
        labels = _duration_labels(ranges) if self.is_duration else list(map(_label, ranges))
        if numbered:
            width = max(map(len, labels), default=0)
            labels = [f"[{s[0]}]  {name:>{width}}" for s, name in zip(spans, labels, strict=True)]
        counts = (self._counts.get(first, 0) for first, _ in spans)
        bars = list(zip(labels, counts, strict=True))
        return [*bars, ("<missing>", self.missing)] if self.missing else bars

    def lines(
        self,
        indent: str = "",
        *,
        every_bucket: bool = False,
        numbered: bool = False,
        columns: int | None = None,
    ) -> Iterator[str]:
        """With `columns`, the bars are shortened alike to fit."""
        bars = self.bars(every_bucket=every_bucket, numbered=numbered)
        most = max([1, *(count for _, count in bars)])
        left = len(f"{indent}  {most}  ") + max([0, *(len(label) for label, _ in bars)])
        longest = _LONGEST_BAR if columns is None else min(max(columns - left, 0), _LONGEST_BAR)
        rows = ([label, count, "#" * -(-longest * count // most)] for label, count in bars)
        return table([], rows, indent, right=(0, 1))

    def svg(self, title: str = "") -> str:
        """The same bars as a picture, in the colour of the text around it."""
        from html import escape

        bars, title = self.bars(), text.printable(title)
        most = max([1, *(count for _, count in bars)])
        left = _LETTER * max([0, *(len(label) for label, _ in bars)])
        width = max(left + _BAR + _LETTER * (len(str(most)) + 3), _LETTER * text.width(title))
        parts = [f'<text y="{_ROW - 5}">{escape(title)}</text>'] if title else []
        for label, count in bars:
            top, length = _ROW * len(parts), -(-_BAR * count // most)
            parts.append(
                f'<text x="{left}" y="{top + _ROW - 5}" text-anchor="end">{escape(label)}</text>'
                f'<rect x="{left + _LETTER}" y="{top + 2}" width="{length}" height="{_ROW - 4}"'
                ' fill="steelblue"/>'
                f'<text x="{left + length + 2 * _LETTER}" y="{top + _ROW - 5}">{count}</text>'
            )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_ROW * len(parts)}"'
            f' font-family="monospace" font-size="13" fill="currentColor" {_LITERAL}>'
            f"{''.join(parts)}</svg>"
        )

    def _repr_svg_(self) -> str:
        return self.svg()

    def __repr__(self) -> str:
        return f"<histogram of {self.total} values in {len(self._counts)} buckets>"

    def __str__(self) -> str:
        return "\n".join(self.lines())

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


def _label(bounds: tuple[int, int]) -> str:
    low, high = bounds
    return f"{low}" if low == high else f"{low} .. {high}"


def _duration_labels(ranges: list[tuple[int, int]]) -> list[str]:
    """Each ends where the next begins, with as few digits as tell all the edges apart."""
    edges = {edge for low, high in ranges for edge in (low, high + 1)}
    for digits in range(3, _MOST_DIGITS + 1):
        texts = {edge: duration_text(edge, digits) for edge in edges}
        if len(set(texts.values())) == len(edges):
            break
    return [
        texts[low] if low == high else f"{texts[low]} .. {texts[high + 1]}" for low, high in ranges
    ]
