"""Keeps a Symbolizer informed, so that stacks have names even after their process has exited."""

from __future__ import annotations

import warnings
from operator import attrgetter

from bpfload.errors import BpfWarning
from bpfload.kernel.events.sampling import Rings, Subject, map_together, split
from bpfload.perfdata import attr as a
from bpfload.perfdata import records, samples
from bpfload.stacks.symbolizer import Symbolizer

_FLAGS = a.MMAP | a.MMAP2 | a.BUILD_ID | a.COMM | a.COMM_EXEC | a.TASK
# An event that takes no samples, and reports every exec, fork, exit and mapping of code.
SIDEBAND = a.Attr(a.SOFTWARE, a.DUMMY, 1, samples.COMMON, flags=_FLAGS | a.EXCLUDE_KERNEL)
RING_SIZE = 1 << 19
_LOST = (
    "processes started and mapped files faster than that could be followed,"
    " so some frames may lack their names, or have those of an earlier program"
)


def decode_sideband(record: bytes) -> records.Sideband:
    time_ns = samples.trailer_time(record)
    return records.decode(record, a.NATIVE, samples.TRAILER_SIZE, time_ns)


class MappingWatcher:
    """Watches a process, which may be a held command, or with None every process."""

    def __init__(self, symbolizer: Symbolizer, pid: int | None, *, inherit: bool = True) -> None:
        self._rings, self._has_lost = Rings(RING_SIZE), False
        subject = Subject(pid, inherit)
        try:
            map_together([self._rings])
            self._rings.watch(SIDEBAND, subject, "an event to follow mappings")
            for running in subject.running_processes():
                symbolizer.capture(running)
        except BaseException:
            self.close()
            raise

    def take(self) -> list[records.Sideband]:
        """The new records in order, for a caller that applies each at its time."""
        taken = (data[start:end] for data in self._rings.take() for _, start, end in split(data))
        changes = sorted(map(decode_sideband, taken), key=attrgetter("time_ns"))
        if not self._has_lost and any(isinstance(change, records.Lost) for change in changes):
            self._has_lost = True
            warnings.warn(_LOST, BpfWarning, stacklevel=2)
        return changes

    def close(self) -> None:
        self._rings.close()
