"""Things that occupy ranges of addresses."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranges(Generic[T]):
    """Ranges never overlap: as with mmap, a new one cuts away what lay under it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: list[tuple[int, int, T]] = []

    def put(self, start: int, end: int, value: T | None) -> None:
        """None leaves a hole."""
        if end <= start:
            return
        first, last = bisect_left(self._starts, start), bisect_left(self._starts, end)
        if first and self._entries[first - 1][1] > start:
            first -= 1
        covered = self._entries[first:last]
        entries = [] if value is None else [(start, end, value)]
        if covered and covered[0][0] < start:
            entries.insert(0, (covered[0][0], start, covered[0][2]))
        if covered and covered[-1][1] > end:
            entries.append((end, *covered[-1][1:]))
        self._entries[first:last] = entries
        self._starts[first:last] = [entry[0] for entry in entries]

    def at(self, address: int) -> T | None:
        index = bisect_right(self._starts, address)
        if index and address < self._entries[index - 1][1]:
            return self._entries[index - 1][2]
        return None

    def values(self) -> list[T]:
        return [entry[2] for entry in self._entries]

    def copy(self) -> Ranges[T]:
        twin: Ranges[T] = Ranges()
        twin._starts, twin._entries = self._starts.copy(), self._entries.copy()
        return twin
