"""Gives each sample on the CPU its Python stack.

A program on the sampling events sends the stack's number, which so lies in the CPU's ring just
before the kernel's own sample.
"""

from __future__ import annotations

import struct
from collections.abc import Collection

NUMBERS, SAMPLER = "bpfload.py_numbers", "python_sampler"
# Of a sample with the COMMON fields: its event's id, its thread and its CPU; and then raw data.
_head = struct.Struct("=8xQ12xi8xi").unpack_from
_number = struct.Struct("=60xQ").unpack_from


class PythonNumbers:
    """`sent_by` are the ids of the events that carry numbers."""

    def __init__(self, sent_by: Collection[int]) -> None:
        self._sent_by = frozenset(sent_by)
        self.sampling: set[int] = set()  # the ids of the events that have the program
        self._last: dict[int, tuple[int, int]] = {}  # by CPU: a thread, and its number

    def take(self, data: bytes, start: int) -> int | None:
        """Give the number that belongs to a sample, or None if that only carries one."""
        event, tid, cpu = _head(data, start)
        if event in self._sent_by:
            self._last[cpu] = tid, _number(data, start)[0]
            return None
        if event not in self.sampling:
            return 0
        owner, number = self._last.pop(cpu, (0, 0))
        return number if owner == tid else 0

    def forget(self) -> None:
        """After a loss, a number's own sample may never come."""
        self._last.clear()
