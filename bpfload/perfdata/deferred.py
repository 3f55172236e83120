"""Joins deferred call chains to their samples.

From Linux 6.19, a sample in the kernel may end its chain with a marker and a cookie. The user's
addresses follow in a record of their own, with that cookie, when the thread leaves the kernel.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from bpfload.perfdata import order as ordering
from bpfload.perfdata import records as r
from bpfload.perfdata.order import Timed
from bpfload.perfdata.samples import CONTEXT_USER, CONTEXT_USER_DEFERRED, Sample
from bpfload.tuples import NamedTuple


class _Held(NamedTuple):
    entry: Timed
    cookie: int | None = None  # of a sample that needs a deferred chain
    start: int = 0  # of its call chain, at the count
    end: int = 0


class Joiner:
    """Records are held from a sample until its chain has come, so that they stay in time order."""

    def __init__(self, order: str, decode: Callable[[Timed], object]) -> None:
        self.unjoined = 0  # samples whose user frames never came
        self._order, self._decode = order, decode
        self._word = struct.Struct(order + "Q")
        self._marker = self._word.pack(CONTEXT_USER_DEFERRED)
        self._sample_type = struct.pack(order + "I", r.SAMPLE)
        self._chain_type = struct.pack(order + "I", r.CALLCHAIN_DEFERRED)
        self._held: deque[_Held] = deque()
        self._size = 0
        self._chains: dict[int, bytes] = {}  # by cookie, oldest first
        self._chains_size = 0

    def joined(self, batches: Iterable[list[Timed]]) -> Iterator[list[Timed]]:
        for batch in batches:
            marker, chain_type = self._marker, self._chain_type
            if self._held or any(marker in d or d[:4] == chain_type for _, d, _ in batch):
                batch = [ready for entry in batch for ready in self._add(entry)]
            yield batch
        yield [self._completed(held) for held in self._held]

    def _add(self, entry: Timed) -> Iterator[Timed]:
        if entry[1].startswith(self._chain_type):
            self._remember(entry[1])
        self._held.append(self._examined(entry))
        self._size += ordering.cost(entry[1])
        while self._held:
            cookie = self._held[0].cookie
            if not (cookie is None or cookie in self._chains or self._size > ordering.MOST_HELD):
                return
            self._size -= ordering.cost(self._held[0].entry[1])
            yield self._completed(self._held.popleft())

    def _remember(self, record: bytes) -> None:
        if len(record) >= 24:
            cookie, count = struct.unpack_from(self._order + "QQ", record, 8)
            if cookie not in self._chains and 24 + 8 * count <= len(record):
                self._chains[cookie] = record[24 : 24 + 8 * count]
                self._chains_size += ordering.cost(self._chains[cookie])
        # A sample may still come just after its chain, so only the older half goes.
        if self._chains_size > 2 * ordering.MOST_HELD:
            self._chains = dict(list(self._chains.items())[len(self._chains) // 2 :])
            self._chains_size = sum(map(ordering.cost, self._chains.values()))

    def _examined(self, entry: Timed) -> _Held:
        data = entry[1]
        is_candidate = data.startswith(self._sample_type) and self._marker in data
        sample = self._decode(entry) if is_candidate else None
        if not isinstance(sample, Sample) or sample.callchain[-2:-1] != (CONTEXT_USER_DEFERRED,):
            return _Held(entry)
        chain = sample.callchain
        stored = struct.pack(f"{self._order}{len(chain) + 1}Q", len(chain), *chain)
        start = data.index(stored)
        return _Held(entry, chain[-1], start, start + len(stored))

    def _completed(self, held: _Held) -> Timed:
        (time_ns, data, offset), cookie, start, end = held
        if cookie is None:
            return held.entry
        self.unjoined += cookie not in self._chains
        chain = data[start + 8 : end - 16]
        if user := self._chains.get(cookie):
            chain += self._word.pack(CONTEXT_USER) + user
        return time_ns, data[:start] + self._word.pack(len(chain) // 8) + chain + data[end:], offset
