"""Starts a map's next generation, and tells when no handler can still add to the one before.

A handler may be preempted for any time between finding a row and adding to it. The kernel can wait
for the programs that cannot sleep, at no cost to them. The others count themselves in ADDERS.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping

from bpfload.script.compiler.inventory import ADDERS, GENERATIONS, MapUse
from bpfload.script.maps import RawMap
from bpfload.tuples import NamedTuple

_SHORTEST_SECONDS = 0.1  # between the kernel's waits for one map, as each takes milliseconds
_NUMBER = struct.Struct("=Q")
_ONLY_KEY = bytes(4)


class GenerationEnd(NamedTuple):
    time: float
    busy_cpus: set[int]  # on these, an addition may have been under way ever since


class Generations:
    """`wait_for_programs` returns once those that were running, and cannot sleep, have ended."""

    def __init__(self, raw: Mapping[str, RawMap], wait_for_programs: Callable[[], None]) -> None:
        self._raw, self._wait_for_programs, self._waited_at = raw, wait_for_programs, 0.0

    def start(self, use: MapUse, number: int) -> GenerationEnd:
        """Have the handlers add to this generation, and give the end of the one before."""
        numbers = bytearray(self._raw[GENERATIONS].lookup(_ONLY_KEY) or b"")
        _NUMBER.pack_into(numbers, 8 * use.number, number)
        self._raw[GENERATIONS].update(_ONLY_KEY, bytes(numbers))
        return GenerationEnd(time.monotonic(), self._busy_cpus())

    def is_final(self, end: GenerationEnd) -> bool:
        """Say whether the rows of a generation will never change again."""
        if (now := time.monotonic()) < end.time + _SHORTEST_SECONDS:
            return False
        if end.busy_cpus:
            end.busy_cpus.intersection_update(self._busy_cpus())
        if not end.busy_cpus and self._waited_at < end.time:
            self._wait_for_programs()
            self._waited_at = now
        return not end.busy_cpus

    def _busy_cpus(self) -> set[int]:
        counts = self._raw[ADDERS].lookup(_ONLY_KEY) if ADDERS in self._raw else None
        return {cpu for cpu, (count,) in enumerate(_NUMBER.iter_unpack(counts or b"")) if count}
