"""Clears away the pending calls of processes that have ended, which no probe would ever remove."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from bpfload.errors import BpfError, BpfWarning
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.planner.calls import tables

SWEEP_SECONDS = 5.0


class Sweeper:
    """It serves one plan, from a thread of its own."""

    def __init__(self, files: Mapping[str, MapFile]) -> None:
        self._tables = [files[name] for name in (tables.PENDING, tables.KEPT) if name in files]
        self._paired = tables.paired_rows(files[tables.WATCHES].spec.data or b"")
        self._swept = Counter[tuple[int, bool]]()
        self._lock, self._stop = threading.Lock(), threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def finish(self) -> Counter[tuple[int, bool]]:
        """Stop, and count the calls that were cleared away, as `tables.calls_in` lists them."""
        self._stop.set()
        return self.so_far()

    def so_far(self) -> Counter[tuple[int, bool]]:
        with self._lock:
            return self._swept.copy()

    def _run(self) -> None:
        has_warned = False
        while not self._stop.wait(SWEEP_SECONDS):
            full = []
            with self._lock, suppress(BpfError):  # the next sweep tries again
                full = [t for t in self._tables if self._sweep(t) >= t.spec.max_entries]
            if full and not has_warned:
                has_warned = True
                what = f"{full[0].spec.max_entries} probed calls are pending, which is the limit"
                lack = "until some return, new calls have no values from their entry"
                warnings.warn(f"{what}: {lack}", BpfWarning, stacklevel=1)

    def _sweep(self, table: MapFile) -> int:
        """Return how many entries stay. Each value ends with the id of its process."""
        has_ended, left = cache(_has_ended), 0
        for key, value in () if self._stop.is_set() else entries(table):
            if self._stop.is_set():
                break
            if not has_ended(memoryview(value).cast("q")[-1]):
                left += 1
            elif table.delete(key):
                self._swept.update(calls_of(table, key, value, self._paired))
        return left


def calls_of(
    table: MapFile, key: bytes, value: bytes, paired: Mapping[int, int]
) -> list[tuple[int, bool]]:
    """The pending calls that a chain or a record stands for."""
    is_chain = table.spec.name == tables.PENDING
    return tables.calls_in(value) if is_chain else tables.paired_call(key, value, paired)


def entries(table: MapFile, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
    key_size, size = table.spec.key_size, table.spec.value_size
    for keys, values in table.batches(delete=delete):
        for n in range(len(keys) // key_size):
            yield keys[n * key_size : (n + 1) * key_size], values[n * size : (n + 1) * size]


def _has_ended(pid: int) -> bool:
    """Of a process outside our pid namespace, whose id is given as 0, that is not known."""
    try:
        os.getpgid(pid)  # 0 stands for ourselves
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
