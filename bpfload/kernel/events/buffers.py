"""The two ways in which records reach us: one shared ring, or a perf ring for each CPU."""

from __future__ import annotations

import errno
import mmap
import os
import select
import struct
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from operator import itemgetter

from bpfload._native import Ring
from bpfload.errors import BpfWarning, KernelError, UsageError
from bpfload.kernel.events.spool import Spool, spool_size
from bpfload.kernel.host import counters, cpus
from bpfload.kernel.linux import perf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.ring import map_ring
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.nested import RingMap
from bpfload.lang.decoding import numbers
from bpfload.perfdata import attr as a

BATCH, _BATCH_BYTES = 4096, 400 << 10  # of records: few enough to stay in the CPU's cache
_PACKED_BYTES = 1 << 20
# A perf buffer's default size for each CPU: this much in all, within these bounds. The lower
# bound is what the kernel lets any user lock.
_PERF_BYTES, _LEAST_PERF_BYTES, _MOST_PERF_BYTES = 32 << 20, 512 << 10, 4 << 20
_ANY_TIME = (1 << 64) - 1
_OUTPUT = a.Attr(
    a.SOFTWARE,
    a.BPF_OUTPUT,
    period=1,
    sample_type=a.TIME | a.RAW,
    flags=a.USE_CLOCKID,
    wakeup=1,
    clockid=time.CLOCK_MONOTONIC,
)


class RingBuffer:
    padding = 0  # how many bytes the kernel may add to a record

    def __init__(self, source: Map) -> None:
        self.size = source.spec.max_entries
        self.rings = [map_ring(source.fileno(), self.size, is_perf=False)]
        self._source, self._lost = source, 0
        self._spool: Spool | None = None

    def fileno(self) -> int:
        return (self._spool or self._source).fileno()

    def read_ahead(self, record_size: int, nap: float) -> None:
        if not self._spool and (size := spool_size(self.size, record_size)):
            self._spool = Spool(self.rings[0], self._source.fileno(), size, nap)
            self.rings.append(self._spool.ring)

    @property
    def lost(self) -> int:
        if isinstance(self._source, RingMap):
            with suppress(ValueError):  # the maps are closed, so the last count stands
                self._lost = self._source.dropped()
        return self._lost

    def take(self, pad_to: int) -> list[bytes]:
        largest = max(pad_to, 1, *(ring.longest for ring in self.rings))
        most = min(BATCH, _BATCH_BYTES // largest + 1)
        return self.rings[0].take(most, pad_to, *self._spooled())

    def take_packed(self, size: int) -> bytes:
        return self.rings[0].take_packed(_PACKED_BYTES // size + 1, size, *self._spooled())

    def close(self) -> None:
        with closing(self.rings[0]):
            spool, self._spool = self._spool, None
            if spool:
                spool.close()
            self._lost = self.lost

    def _spooled(self) -> list[Ring]:
        """The ring, if any, that has the records that are older than those in the kernel's."""
        return [self._spool.before_reading()] if self._spool else []


class PerfBuffer:
    padding = 7

    def __init__(self, source: Map, pages: int | None) -> None:
        self._name = source.name
        self._online: Sequence[int] | None = cpus.online()
        chosen = _cpus_of(source)
        self.size = _perf_size(pages, len(chosen))
        self.rings: list[Ring] = []
        self._counting: list[Fd] = []
        self._lost = 0
        with ExitStack() as owned, explained(f"cannot open the buffers of {source.name!r}"):
            self._epoll = owned.enter_context(select.epoll())
            for cpu in chosen:
                event = owned.enter_context(self._open(cpu))
                self.rings.append(owned.enter_context(closing(self._map(event, pages))))
                self._epoll.register(event.fileno(), select.EPOLLIN)
                _store(source, cpu, event)
            self._owned = owned.pop_all()

    def fileno(self) -> int:
        return self._epoll.fileno()

    @property
    def lost(self) -> int:
        # A ring tells of a loss only with the next record that fits, so ask the events too.
        counted = sum(perf.lost(event) for event in self._counting if not event.closed)
        self._lost = max(self._lost, counted, sum(ring.lost for ring in self.rings))
        return self._lost

    def take(self, pad_to: int) -> list[bytes]:
        """The records of all CPUs, in the order of their times."""
        runs = self._take_until(pad_to, _ANY_TIME)
        if not runs:
            return []
        # A task may have written to a ring that we had passed, moved, and written to a later one.
        newest = max(numbers("Q", times[-8:])[0] for _, times in runs)
        runs += self._take_until(pad_to, newest)
        if len(runs) == 1:
            return runs[0][0]
        timed = [p for items, times in runs for p in zip(numbers("Q", times), items, strict=True)]
        timed.sort(key=itemgetter(0))
        return list(map(itemgetter(1), timed))

    def take_packed(self, size: int) -> bytes:
        return b"".join([item[:size] for item in self.take(size)])

    def close(self) -> None:
        with self._owned:
            self._lost = self.lost
        known, self._online = self._online, None
        if known and (late := [cpu for cpu in cpus.online() if cpu not in known]):
            message = f"CPU {late[0]} came online after {self._name!r} was opened"
            warnings.warn(f"{message}, so its events were not received", BpfWarning, stacklevel=2)

    def _take_until(self, pad_to: int, newest: int) -> list[tuple[list[bytes], bytes]]:
        return [run for ring in self.rings if (run := ring.take_timed(pad_to, newest))[0]]

    def _map(self, event: Fd, pages: int | None) -> Ring:
        while True:
            try:
                return map_ring(event.fileno(), self.size, is_perf=True)
            except KernelError as error:
                if pages or error.errno != errno.EPERM or self.size == mmap.PAGESIZE:
                    raise
            self.size //= 2

    def _open(self, cpu: int) -> Fd:
        try:
            event = perf.open_event(_OUTPUT._replace(read_format=a.FORMAT_LOST), -1, cpu)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return perf.open_event(_OUTPUT, -1, cpu)  # before Linux 6.0
        self._counting.append(event)
        return event


def open_counters(source: Map, event: str, owner: ExitStack) -> None:
    """Fill a PERF_EVENT_ARRAY with one counter for each CPU, for programs to read."""
    attr = counters.attr(event)
    with explained(f"cannot open event {event!r} for map {source.name!r}", counters.HINTS):
        for cpu in _cpus_of(source):
            _store(source, cpu, owner.enter_context(perf.open_event(attr, -1, cpu)))


def _store(source: Map, cpu: int, event: Fd) -> None:
    source[struct.pack("=I", cpu)] = struct.pack("=I", event.fileno())


def _cpus_of(source: Map) -> list[int]:
    online, room = cpus.online(), source.spec.max_entries
    if online[-1] >= room:
        message = f"map {source.name!r} has {room} entries, so CPUs from {room} on get no event"
        warnings.warn(message + "; leave max_entries out", BpfWarning, stacklevel=2)
    return [cpu for cpu in online if cpu < room]


def _perf_size(pages: int | None, cpu_count: int) -> int:
    if pages is None:
        share = 1 << (_PERF_BYTES // (cpu_count or 1)).bit_length() - 1
        size = min(max(share, _LEAST_PERF_BYTES), _MOST_PERF_BYTES)
        return size if os.geteuid() == 0 else _LEAST_PERF_BYTES
    if not 0 < pages <= 1 << 18 or pages & pages - 1:
        raise UsageError(f"a buffer cannot have {pages} pages", remedy="a power of two, such as 64")
    return pages * mmap.PAGESIZE
