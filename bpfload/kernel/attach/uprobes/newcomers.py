"""Tells the keeper of the traced processes' new tasks and stray traps, through a ring buffer."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cached_property

from bpfload._native import Ring
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.link import Link
from bpfload.kernel.host import processes
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.ring import map_ring
from bpfload.kernel.runtime import mapfile
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.programs import Program
from bpfload.objects.hooks import RawTracepoint
from bpfload.planner.newcomers import RECORD, RING, TRAPPED
from bpfload.planner.support import SupportProgram
from bpfload.tuples import NamedTuple

_CAPACITY = RING.max_entries // (8 + RECORD.size) - 1


class Newcomer(NamedTuple):
    time_ns: int  # by our monotonic clock
    tid: int
    parent: int  # the task that forked it; 0 after an execve that disarmed it; MOVED or RENUMBERED


class Newcomers:
    """Each keeper gets a ring and programs of its own, so that it hears nothing stale."""

    def __init__(self, loader: Loader, watchers: Iterable[SupportProgram]) -> None:
        self._overflowed, self.is_by_cgroup = False, loader.plan.scope == "cgroup"
        self._forgiven = 0  # skipped runs of the programs
        self._ahead_ns = processes.clock_offset_ns()
        # A task for each offset in a page at which one hit a breakpoint that is no uprobe.
        self.traps: dict[int, int] = {}
        with ExitStack() as owned, explained("cannot watch for new tasks"):
            self._map = loader.borrowed[RING.name] = owned.enter_context(mapfile.create(RING, None))
            self._programs: list[Program] = []
            self.links: list[Link] = []
            self.fds = [self._map.fileno()]
            for planned, point, _ in watchers:
                assert isinstance(point, RawTracepoint)
                program = owned.enter_context(loader.load(planned))
                link = owned.enter_context(closing(tracing.raw_tracepoint(program.fd, point)))
                self._programs.append(program)
                self.links.append(link)
                self.fds += [program.fd, link.fileno()]
            self.close = owned.pop_all().close

    def fileno(self) -> int:
        return self._map.fileno()

    def take(self) -> list[Newcomer]:
        records = self._ring.take(_CAPACITY, 0)
        self._overflowed |= len(records) == _CAPACITY
        told = [RECORD.unpack(record) for record in records]
        self.traps |= {at % mmap.PAGESIZE: tid for at, tid, kind in told if kind == TRAPPED}
        return [Newcomer(at + self._ahead_ns, *ids) for at, *ids in told if ids[1] != TRAPPED]

    def has_told_of_all(self) -> bool:
        return not self._overflowed and self._skips() == self._forgiven

    def start_anew(self) -> None:
        """The caller is about to find the tasks by other means."""
        self._overflowed, self._forgiven = False, self._skips()

    def _skips(self) -> int:
        return sum(bpf.program_info(each.fd).recursion_misses for each in self._programs)

    @cached_property
    def _ring(self) -> Ring:
        return map_ring(self.fileno(), RING.max_entries, is_perf=False)
