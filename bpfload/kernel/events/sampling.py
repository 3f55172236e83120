"""Perf events that watch a set of tasks, and share one ring for each CPU."""

from __future__ import annotations

import errno
import mmap
import struct
import time
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from bpfload._native import Ring
from bpfload.errors import BpfWarning, FormatError, KernelError
from bpfload.kernel.host import cpus, processes
from bpfload.kernel.linux import perf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import Hints, explained
from bpfload.kernel.linux.ring import map_ring
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Attr
from bpfload.stacks import procfs
from bpfload.tuples import NamedTuple

# Rings are not shrunk below this, which holds a few of the default copies of a stack.
_SMALLEST_RING = 1 << 16
_LONGEST_RECORD = 1 << 16
_MOST_ATTEMPTS = 4
# A ring belongs to an idle event of our own, so it outlasts every event that writes to it.
_HOLDER = Attr(a.SOFTWARE, a.DUMMY, flags=a.DISABLED | a.EXCLUDE_KERNEL | a.WATERMARK)
_header = struct.Struct("=I2xH").unpack_from


class Subject(NamedTuple):
    """Whom events watch: a process, else a cgroup, else everything."""

    pid: int | None = None
    inherit: bool = True
    held: bool = False  # a command that has yet to exec
    cgroup_fd: int | None = None

    def running_processes(self) -> list[int]:
        if self.pid is None or self.held:
            return []
        return [self.pid, *(processes.descendants(self.pid) if self.inherit else ())]

    def running_threads(self) -> set[int]:
        return {tid for pid in self.running_processes() for tid in procfs.threads(pid)}


class Rings:
    """A ring of `size` bytes for each online CPU, and the events that write there."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, Fd] = {}  # by CPU; readable when its ring is a quarter full
        self.doubtful: set[int] = set()  # tasks that began while `watch` ran, and may lack events
        self._rings: list[Ring] = []
        self._events: dict[int, Fd] = {}  # by id
        self._dormant: set[int] = set()
        self._crowded = False  # whether a ring may ever have been full
        self._owned = ExitStack()

    def map(self, hints: Hints | None = None) -> None:
        holder = _HOLDER._replace(wakeup=self.size // 4)
        with explained("cannot open a perf event", hints):
            for cpu in cpus.online():
                event = self.holders[cpu] = self._owned.enter_context(_open(holder, 0, cpu))
                ring = map_ring(event.fileno(), self.size, is_perf=True)
                self._rings.append(self._owned.enter_context(closing(ring)))

    def watch(
        self,
        attr: Attr,
        subject: Subject,
        what: str,
        hints: Hints | None = None,
        program: int | None = None,
        is_dormant: bool = False,
    ) -> list[int]:
        """Open `attr` for all of the subject, and give the ids that its records may have.

        The BPF program with the descriptor `program` runs before each sample. A dormant event
        starts only with `wake`.
        """
        with explained(f"cannot open {what}", hints):
            if subject.pid is None:
                target = -1 if subject.cgroup_fd is None else subject.cgroup_fd
                ids = self._keep(
                    self._open_on_each_cpu(attr, target, program, by_cgroup=target >= 0)
                )
            else:
                flags = a.INHERIT if subject.inherit else a.INHERIT | a.INHERIT_THREAD
                flags |= a.DISABLED | a.ENABLE_ON_EXEC if subject.held and not is_dormant else 0
                ids = self._watch_threads(attr._replace(flags=attr.flags | flags), subject, program)
        self._dormant.update(ids if is_dormant else ())
        return ids

    def outputs(self, attr: Attr, what: str) -> dict[int, tuple[Fd, int]]:
        """For each CPU, an event that BPF programs can write to, and its id."""
        with explained(f"cannot open {what}"):
            events = self._open_on_each_cpu(attr, -1)
            described = zip(events, self._keep(events), strict=True)
            return dict(zip(self.holders, described, strict=True))

    def enable(self, on: bool) -> None:
        for event_id, event in self._events.items():
            if event_id not in self._dormant:
                perf.control(event, perf.ENABLE if on else perf.DISABLE)

    def wake(self, ids: Collection[int]) -> None:
        self._dormant.difference_update(ids)
        for event_id in self._events.keys() & ids:
            perf.control(self._events[event_id], perf.ENABLE)

    def count(self, ids: Collection[int]) -> int:
        return sum(perf.count(self._events[event_id]) for event_id in self._events.keys() & ids)

    def take(self) -> Iterator[bytes]:
        """Whole records, from one CPU after another."""
        for ring in self._rings:
            data = ring.take_raw()
            # What filled a ring may be split between two takings.
            self._crowded |= 2 * len(data) + _LONGEST_RECORD >= self.size
            if data:
                yield data

    def lost(self) -> int:
        """A LOST record comes only with the next one that fits. This counts the last losses too."""
        # Linux 7.3 also counts a clock's missed ticks, whose time is in the next sample's period.
        return sum(map(perf.lost, self._events.values())) if self._crowded else 0

    def close(self) -> None:
        self._owned.close()
        self.holders, self._rings, self._events = {}, [], {}

    def _watch_threads(self, attr: Attr, subject: Subject, program: int | None) -> list[int]:
        # A task that begins meanwhile may have inherited its events or not, and nothing tells
        # which. More events could count it twice, so the only cure is to start again.
        assert subject.pid
        ids, threads = list[int](), subject.running_threads()
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            with ExitStack() as undo:
                events: list[Fd] = []
                for tid in sorted(threads) or [subject.pid]:
                    with suppress(ProcessLookupError):
                        events += map(
                            undo.enter_context, self._open_on_each_cpu(attr, tid, program)
                        )
                before, threads = threads, subject.running_threads()
                if threads <= before or not attempts_left:
                    undo.pop_all()
                    break
                ids += map(perf.event_id, events)
        if not events:
            raise ProcessLookupError(errno.ESRCH, "the process has exited")
        self.doubtful |= threads - before
        return ids + self._keep(events)

    def _open_on_each_cpu(
        self, attr: Attr, target: int, program: int | None = None, *, by_cgroup: bool = False
    ) -> list[Fd]:
        attr = attr._replace(flags=attr.flags | a.SAMPLE_ID_ALL, read_format=a.FORMAT_LOST)
        with ExitStack() as undo:
            events = []
            for cpu, holder in self.holders.items():
                events.append(undo.enter_context(_open(attr, target, cpu, by_cgroup)))
                perf.control(events[-1], perf.SET_OUTPUT, holder.fileno())
                if program is not None:  # at once, as a task inherits only what is there
                    perf.control(events[-1], perf.SET_BPF, program)
            undo.pop_all()
        return events

    def _keep(self, events: Iterable[Fd]) -> list[int]:
        owned = list(map(self._owned.enter_context, events))
        kept = {perf.event_id(event): event for event in owned}
        self._events.update(kept)
        return list(kept)


def map_together(sets: Sequence[Rings], hints: Hints | None = None) -> bool:
    """Halve the largest until all fit in locked memory. Returns whether that was necessary."""
    shrunk = False
    while True:
        try:
            for rings in sets:
                rings.map(hints)
            return shrunk
        except KernelError as error:
            largest = max(sets, key=lambda rings: rings.size)
            least = max(_SMALLEST_RING, mmap.PAGESIZE)
            if error.errno not in (errno.EPERM, errno.ENOMEM) or largest.size <= least:
                raise
        for rings in sets:
            rings.close()
        largest.size, shrunk = largest.size // 2, True


def split(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The type, start and end of each record in what a ring gave."""
    end = 0
    while (start := end) < len(data):
        kind, end = record_at(data, start)
        yield kind, start, end


def record_at(data: bytes, start: int) -> tuple[int, int]:
    """A record's type, and where it ends."""
    kind, size = _header(data, start)
    if size < 8:
        raise FormatError("a perf ring is damaged", f"it holds a record of {size} bytes")
    return kind, start + size


def _open(attr: Attr, target: int, cpu: int, by_cgroup: bool = False) -> Fd:
    """On the clock of bpf_ktime_get_ns, and without what an older kernel lacks, newest first."""
    attr = attr._replace(flags=attr.flags | a.USE_CLOCKID, clockid=time.CLOCK_MONOTONIC)
    try:
        return perf.open_event(attr, target, cpu, by_cgroup=by_cgroup)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        if attr.read_format:  # Linux 6.0
            older = attr._replace(read_format=0)
        elif attr.flags & a.INHERIT_THREAD:  # 5.13
            older = attr._replace(flags=attr.flags & ~(a.INHERIT_THREAD | a.INHERIT))
        elif attr.flags & a.BUILD_ID:  # 5.12
            older = attr._replace(flags=attr.flags & ~a.BUILD_ID)
        else:
            raise
    event = _open(older, target, cpu, by_cgroup)
    if attr.flags & ~older.flags & a.INHERIT and cpu == cpus.online()[0]:
        message = f"before Linux 5.13, --no-inherit leaves out threads that {target} starts too"
        warnings.warn(message, BpfWarning, 1)
    return event
