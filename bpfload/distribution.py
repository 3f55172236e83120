"""The extremes and percentiles of many integers, from a bounded number of counters.

The values of each bit length fall into SLICES slices of equal width, by the bits that follow their
leading one. The middle of a slice is within 1/64 of every value in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import add, sub

from bpfload.errors import UsageError
from bpfload.histogram import signed_bit_length

SLICE_BITS = 5
SLICES = 1 << SLICE_BITS


class Octave:
    """The values that have one sign and one bit length."""

    def __init__(self, least: int, most: int, slices: Sequence[int]) -> None:
        self.least, self.most, self.slices = least, most, list(slices)


class Distribution:
    def __init__(self) -> None:
        self._octaves: dict[int, Octave] = {}  # by signed bit length

    def add(self, value: int) -> None:
        index = signed_bit_length(value)
        if index not in self._octaves:
            self._octaves[index] = Octave(value, value, [0] * SLICES)
        octave = self._octaves[index]
        octave.least, octave.most = min(octave.least, value), max(octave.most, value)
        octave.slices[(abs(value) << SLICE_BITS + 1 >> abs(index)) % SLICES] += 1

    def add_octave(self, index: int, new: Octave) -> None:
        old = self._octaves.get(index) or Octave(new.least, new.most, [0] * SLICES)
        slices = list(map(add, old.slices, new.slices))
        self._octaves[index] = Octave(min(old.least, new.least), max(old.most, new.most), slices)

    def add_gain(self, index: int, now: Octave, before: Octave) -> None:
        """Add what an octave has gained. An extreme that is not new is known only by its slice."""
        slices = list(map(sub, now.slices, before.slices))
        middles = [_middle(index, number) for number, count in enumerate(slices) if count]
        if middles:
            is_first, inside = not any(before.slices), sorted([now.least, *middles, now.most])
            least = now.least if is_first or now.least != before.least else inside[1]
            most = now.most if is_first or now.most != before.most else inside[-2]
            least, most = (min(max(each, now.least), now.most) for each in (least, most))
            self.add_octave(index, Octave(least, most, slices))

    def merge(self, other: Distribution) -> None:
        for index, octave in other._octaves.items():
            self.add_octave(index, octave)

    @property
    def least(self) -> int | None:
        return min((octave.least for octave in self._octaves.values()), default=None)

    @property
    def most(self) -> int | None:
        return max((octave.most for octave in self._octaves.values()), default=None)

    def tops(self) -> Iterator[tuple[int, int]]:
        return (top for pair in self._octaves.items() for top in slice_tops(*pair))

    def percentile(self, percent: float) -> int | None:
        """The least value that so many in a hundred do not exceed, within 2%."""
        if not 0 <= percent <= 100:
            raise UsageError(f"there is no percentile {percent}", remedy="0 to 100")
        total = sum(sum(octave.slices) for octave in self._octaves.values())
        seen = 0
        for index, octave in sorted(self._octaves.items()):
            for number in reversed(range(SLICES)) if index < 0 else range(SLICES):
                seen += octave.slices[number]
                if seen and 100 * seen >= percent * total:
                    return min(max(_middle(index, number), octave.least), octave.most)
        return None


def slice_tops(index: int, octave: Octave) -> Iterator[tuple[int, int]]:
    """Give the greatest value that each slice in use can hold, with its count. Negatives give 0."""
    for number, count in enumerate(octave.slices):
        if count:
            yield ((SLICES + number + 1 << index) - 1 >> SLICE_BITS + 1 if index > 0 else 0), count


def _middle(index: int, number: int) -> int:
    """Of a slice. Below 2 * SLICES, a slice has one value."""
    magnitude = (2 * (SLICES + number) + 1) << abs(index) >> SLICE_BITS + 2
    return -magnitude if index < 0 else magnitude
