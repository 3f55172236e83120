"""Notes what processes map while they run, so that their stacks keep their names after exit."""

from __future__ import annotations

import mmap
import struct
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from bpfload.host import cpus
from bpfload.linux import perf
from bpfload.linux.refusals import explained
from bpfload.linux.ring import map_ring
from bpfload.perfdata import records
from bpfload.symbols.symbolizer import Symbolizer

if TYPE_CHECKING:
    from bpfload._native import Ring

_DUMMY = 9  # a software event that never counts
_MMAP, _COMM, _TASK, _SAMPLE_ID_ALL, _MMAP2, _COMM_EXEC, _BUILD_ID = 8, 9, 13, 18, 23, 24, 34
_FLAGS = sum(
    1 << bit for bit in (_MMAP, _COMM, _TASK, _SAMPLE_ID_ALL, _MMAP2, _COMM_EXEC, _BUILD_ID)
)
_RING_SIZE = 64 * mmap.PAGESIZE
_TIME = struct.Struct("=Q")  # all of each record's trailer
_WANTED = (records.MMAP2, records.COMM, records.FORK)


class MappingWatcher(ExitStack):
    def __init__(self, symbolizer: Symbolizer) -> None:
        super().__init__()
        self._symbolizer = symbolizer
        self._rings: list[Ring] = []

    def watch(self, pid: int | None) -> None:
        """A process and what it starts from now on, or with None, every process."""
        flags = _FLAGS | (perf.INHERIT if pid else 0)
        attr = perf.Attr(perf.SOFTWARE, _DUMMY, sample_type=perf.SAMPLE_TIME, flags=flags).pack()
        with explained("cannot watch what processes map"):
            for cpu in cpus.online():
                event = self.enter_context(perf.open_event(attr, pid or -1, cpu))
                ring = map_ring(event.fileno(), _RING_SIZE, is_perf=True)
                self._rings.append(self.enter_context(closing(ring)))
        if pid:
            self._symbolizer.capture(pid)

    def poll(self) -> None:
        """Tell the symbolizer what has happened since the last call."""
        timed = []
        for ring in self._rings:
            data, at = ring.take_raw(), 0
            while at < len(data):
                kind, _, size = struct.unpack_from("=IHH", data, at)
                if kind in _WANTED:
                    timed.append((*_TIME.unpack_from(data, at + size - 8), data[at : at + size]))
                at += size
        for time_ns, record in sorted(timed):
            self._symbolizer.apply(records.decode(record, records.NATIVE, _TIME.size, time_ns))
