"""Turns what the off-CPU programs send and sum into flat samples."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from bpfload import proc
from bpfload.kernel.host.processes import in_pid_namespace
from bpfload.kernel.runtime.maps import Map
from bpfload.perfdata import attr as a
from bpfload.perfdata import samples
from bpfload.perfdata.records import MODE_USER
from bpfload.perfdata.samples import CONTEXT_MAX, CONTEXT_USER, Sample
from bpfload.record import conventions
from bpfload.record import offcpu_program as program
from bpfload.record.caveats import Caveats
from bpfload.record.views import duration
from bpfload.stacks import procfs

ATTR = a.Attr(a.SOFTWARE, a.BPF_OUTPUT, 1, samples.COMMON | a.ADDR | a.CALLCHAIN | a.WEIGHT)
Chain = tuple[int, ...]
# A task that is exiting has no user stack. An empty chain would mean that it was lost.
_NO_STACK = (CONTEXT_USER, 0)


class Waits:
    """A wait becomes a sample at the time when it ends."""

    def __init__(self, event: a.Event, maps: Mapping[str, Map]) -> None:
        self._event, self._maps = event, maps
        self._embedded = samples.embedded_format(event, program.EMBEDDED, a.NATIVE)
        self._stacks: dict[int, tuple[int, Chain]] = {}  # tid -> when its wait began, and where
        self._unwound_sums: dict[tuple[object, ...], Sample] = {}
        self._written: dict[bytes, int] = {}  # how much of each of the kernel's sums
        self._stackless = 0

    def began(self, raw: bytes, chain: Chain) -> None:
        _, tid, start = program.STACK_KEY.unpack_from(raw)
        self._stacks[tid] = start, chain or _NO_STACK

    def ended(self, outer: Sample, threshold_ns: int) -> Sample | None:
        """The sample to write now, unless the wait is short and has gone into a sum."""
        wait = self._flat(outer.raw, outer.time_ns)
        if wait.period >= threshold_ns:
            return wait._replace(cpu=outer.cpu)
        key = (wait.pid, wait.tid, wait.callchain, wait.weight, wait.address)
        earlier = self._unwound_sums.get(key)
        self._unwound_sums[key] = wait._replace(
            period=wait.period + (earlier.period if earlier else 0)
        )
        return None

    def sums(self) -> Iterator[Sample]:
        """What has been added to each sum since the last call."""
        yield from self._unwound_sums.values()
        self._unwound_sums.clear()
        # Deleting an entry could lose a wait that is being added, so the kernel's only grow.
        for key, value in (
            self._maps[program.SUMS].raw_items() if program.SUMS in self._maps else ()
        ):
            total, last_end = program.SUM.unpack(value)
            if fresh := total - self._written.get(key, 0):
                self._written[key] = total
                yield self._flat(key, last_end)._replace(period=fresh)

    def unfinished(self, now: int, caveats: Caveats) -> Iterator[Sample]:
        """Once the programs are detached: the waits still open, and the time that was lost."""
        for _, value in self._maps[program.WAITS].raw_items():
            start = program.STACK_KEY.unpack_from(value)[2]
            if start < now:
                yield self._flat(value, now)._replace(period=now - start)
        unsent, untimed = program.LOSSES.unpack(next(self._maps[program.LOST].raw_items())[1])
        if unsent:
            yield Sample(self._event, MODE_USER, 0, -1, -1, now, 0, 0, -1, unsent)
        if lost := unsent + self._stackless:
            message = f"{duration(lost)} of off-CPU time is under {conventions.LOST_STACK}"
            remedy = "raise --mmap-pages or --off-cpu-stacks, or try --call-graph fp"
            caveats.note(f"{message}: {remedy}")
        if untimed:
            message = f"{untimed} waits were not timed, as too many tasks waited at once"
            caveats.add("untimed_waits", f"{message}: raise --off-cpu-tasks", untimed)

    def adopt(self, pids: Iterable[int], unwind: Callable[[int, int, int], Chain]) -> None:
        """Begin a wait for each thread that is asleep already. `unwind` takes a pid, sp and pc."""
        waits = self._maps[program.WAITS]
        # The programs know a thread by its id outside any namespace.
        for pid in () if in_pid_namespace() else pids:
            for tid in procfs.threads(pid):
                if place := _asleep_at(pid, tid):
                    chain, start = unwind(pid, *place), time.monotonic_ns()
                    value = program.pack_wait(pid, tid, start, chain, waits.spec.value_size)
                    if waits.insert(tid, value):
                        self._stacks[tid] = start, chain
                        # If it woke just before, nothing would ever end this wait.
                        with suppress(KeyError):
                            if not _asleep_at(pid, tid) and waits[tid] == value:
                                del waits[tid]

    def _flat(self, embedded: bytes, end: int) -> Sample:
        wait = self._embedded.decode_body(embedded, 0, MODE_USER)
        chain = wait.callchain or _NO_STACK
        if program.STACK_EVENTS in self._maps:
            start, chain = self._stacks.pop(wait.tid, (None, ()))
            if start != wait.time_ns:
                chain = ()
                self._stackless += wait.period or end - wait.time_ns
        ip = next((address for address in chain if address < CONTEXT_MAX), 0)
        return wait._replace(
            event=self._event, ip=ip, time_ns=end, cpu=-1, callchain=chain, weight=wait.id
        )


def _asleep_at(pid: int, tid: int) -> tuple[int, int] | None:
    """A blocked thread's stack pointer and instruction pointer."""
    fields = proc.read(f"/proc/{pid}/task/{tid}/syscall").split()
    place = (int(fields[-2], 16), int(fields[-1], 16)) if len(fields) > 2 else None
    return place if place and all(place) else None
