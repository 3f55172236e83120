"""Perf events that watch a set of tasks, and share one ring for each CPU."""

from __future__ import annotations

import errno
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from bpfload.errors import FormatError, KernelError
from bpfload.host import cpus, processes
from bpfload.linux import perf, syscall
from bpfload.linux.fd import Fd
from bpfload.linux.refusals import Hints, explained
from bpfload.linux.ring import map_ring
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Attr
from bpfload.perfdata.records import NATIVE
from bpfload.symbols import procfs

if TYPE_CHECKING:
    from bpfload._native import Ring

_SET_OUTPUT, _GET_ID = 0x2405, 0x8008_2407
_BY_CGROUP, _CLOEXEC = 4, 8
_CLOCK_MONOTONIC = 1  # as bpf_ktime_get_ns
_SMALLEST_RING = 1 << 16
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


class Rings:
    """`size` is each ring's, in bytes. Rings are made smaller where locked memory is limited."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.events: list[Fd] = []
        self._rings: dict[int, tuple[Fd, Ring]] = {}
        self._owned = ExitStack()

    def watch(
        self, attr: Attr, subject: Subject, what: str, hints: Hints | None = None
    ) -> list[int]:
        """Open `attr` for all of the subject, and give the events' ids."""
        if subject.pid is None:
            by_cgroup = subject.cgroup_fd is not None
            targets, flags = [subject.cgroup_fd or -1], _BY_CGROUP * by_cgroup
        else:
            threads = (tid for pid in subject.running_processes() for tid in procfs.threads(pid))
            targets, flags = list(threads) or [subject.pid], 0
            extra = a.INHERIT | a.INHERIT_THREAD * (not subject.inherit)
            extra |= (a.DISABLED | a.ENABLE_ON_EXEC) * subject.held
            attr = attr._replace(flags=attr.flags | extra)
        ids = []
        with explained(f"cannot open {what}", hints):
            for target in targets:
                try:
                    for cpu in cpus.online():
                        ids.append(_id_of(self._open(attr, target, cpu, flags, what)))
                except ProcessLookupError:
                    if not ids and target == targets[-1]:
                        raise
        return ids

    def outputs(self, attr: Attr, what: str) -> dict[int, tuple[Fd, int]]:
        """For each CPU, an event that BPF programs can write to, and its id."""
        with explained(f"cannot open {what}"):
            events = {cpu: self._open(attr, -1, cpu, 0, what) for cpu in cpus.online()}
            return {cpu: (event, _id_of(event)) for cpu, event in events.items()}

    def enable(self, on: bool) -> None:
        for event in self.events:
            perf.control(event, perf.ENABLE if on else perf.DISABLE)

    def take(self) -> Iterator[bytes]:
        """Whole records, from one CPU after another."""
        return (data for _, ring in self._rings.values() if (data := ring.take_raw()))

    def lost(self) -> int:
        """A LOST record comes only with the next one that fits. This counts the last losses too."""
        counts = (os.read(event.fileno(), 16)[8:] for event in self.events)
        return sum(int.from_bytes(count, "little") for count in counts)

    def close(self) -> None:
        self._owned.close()

    def _open(self, attr: Attr, target: int, cpu: int, flags: int, what: str) -> Fd:
        common = attr.flags | a.SAMPLE_ID_ALL | a.USE_CLOCKID | a.WATERMARK
        attr = attr._replace(flags=common, clockid=_CLOCK_MONOTONIC, wakeup=self.size // 4)
        attr = attr._replace(read_format=perf.FORMAT_LOST)
        event = self._owned.enter_context(Fd(_open_somehow(attr, target, cpu, flags), what))
        self.events.append(event)
        if cpu in self._rings:
            perf.control(event, _SET_OUTPUT, self._rings[cpu][0].fileno())
        else:
            self._rings[cpu] = event, self._map(event)
            self._owned.callback(self._rings[cpu][1].close)
        return event

    def _map(self, event: Fd) -> Ring:
        while True:
            try:
                return map_ring(event.fileno(), max(self.size, mmap.PAGESIZE), is_perf=True)
            except KernelError as error:
                if error.errno not in (errno.EPERM, errno.ENOMEM) or self.size <= _SMALLEST_RING:
                    raise
                self.size //= 2


def split(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The type, start and end of each record in what a ring gave."""
    at = 0
    while at < len(data):
        kind, size = _header(data, at)
        if size < 8:
            raise FormatError("a perf ring is damaged", f"it holds a record of {size} bytes")
        yield kind, at, at + size
        at += size


def _open_somehow(attr: Attr, target: int, cpu: int, flags: int) -> int:
    """Do without what an older kernel lacks, the newest first."""
    try:
        packed = bytearray(attr.pack(NATIVE))
        return syscall.invoke("perf_event_open", packed, target, cpu, -1, flags | _CLOEXEC)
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
    return _open_somehow(older, target, cpu, flags)


def _id_of(event: Fd) -> int:
    answer = bytearray(8)
    syscall.invoke("ioctl", event.fileno(), _GET_ID, answer)
    return int.from_bytes(answer, "little")
