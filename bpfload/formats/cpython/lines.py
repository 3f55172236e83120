"""A code object's co_linetable, which gives each instruction its line."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

# For so many instructions: the change of the line, and whether they have a line at all.
_Row = tuple[int, int, bool]
_ONE_LINE, _NO_COLUMNS, _LONG, _NO_LOCATION = 10, 13, 14, 15


class InstructionLines:
    """It reads a table only as far as it is asked. One that is cut gives no line from there on."""

    def __init__(self, table: bytes, first_line: int, minor: int) -> None:
        self._unread = _pairs(table) if minor == 10 else _locations(table)
        self._line = first_line  # of the last row that was read
        self._ends, self._lines = [0], list[int | None]([first_line])

    def at(self, instruction: int) -> int | None:
        """Instructions count in units of two bytes. A frame that has yet to start is at -1."""
        with suppress(IndexError, StopIteration):
            while self._ends[-1] <= instruction:
                count, change, has_line = next(self._unread)
                self._line += change
                self._ends.append(self._ends[-1] + count)
                self._lines.append(self._line if has_line and self._line >= 0 else None)
        index = bisect_right(self._ends, instruction)
        return self._lines[index] if index < len(self._lines) else None


def _pairs(table: bytes) -> Iterator[_Row]:
    """The format of 3.10."""
    for size, change in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
        yield (size // 2, 0, False) if change == -128 else (size // 2, change, True)


def _locations(table: bytes) -> Iterator[_Row]:
    """The format from 3.11, in which only the first byte of an entry has its top bit set."""
    for at, head in enumerate(table):
        if head & 0x80:
            form, count = head >> 3 & 15, (head & 7) + 1
            if form in (_NO_COLUMNS, _LONG):
                yield count, _signed_varint(table, at + 1), True
            elif form == _NO_LOCATION:
                yield count, 0, False
            else:
                yield count, max(form - _ONE_LINE, 0), True


def _signed_varint(table: bytes, at: int) -> int:
    value = 0
    for shift in range(0, 36, 6):
        byte = table[at + shift // 6]
        value |= (byte & 63) << shift
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
