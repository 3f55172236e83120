"""Turns what the off-CPU programs send and sum into flat samples."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from bpfload import proc
from bpfload.kernel.runtime.maps import Map
from bpfload.perfdata import attr as a
from bpfload.perfdata import samples
from bpfload.perfdata.records import MODE_USER
from bpfload.perfdata.samples import CONTEXT_MAX, CONTEXT_USER, Sample
from bpfload.record import conventions
from bpfload.record import offcpu_program as program
from bpfload.record.recording import Recording
from bpfload.record.views import duration
from bpfload.stacks import procfs

_ATTR = a.Attr(a.SOFTWARE, a.BPF_OUTPUT, 1, samples.COMMON | a.ADDR | a.CALLCHAIN | a.WEIGHT)
Chain = tuple[int, ...]
# A worker of io_uring has no user stack. An empty chain would mean that it was lost.
_NO_STACK = (CONTEXT_USER, 0)


class Waits:
    """A wait becomes a sample at the time when it ends. Make this before the programs attach."""

    def __init__(self, recording: Recording, maps: Mapping[str, Map]) -> None:
        sources = recording.sources
        self._recording, self._maps = recording, maps
        self._event = sources.declare(a.OFF_CPU, _ATTR)
        self._embedded = samples.embedded_format(self._event, program.EMBEDDED, a.NATIVE)
        self._stacks: dict[int, tuple[int, Chain]] = {}  # tid -> when its wait began, and where
        self._unwound_sums: dict[tuple[object, ...], Sample] = {}
        self._written: dict[bytes, int] = {}  # how much of each of the kernel's sums
        self._stackless = 0
        ends = maps[program.WAIT_EVENTS]
        sources.connect(ends, sources.output_attr(None), sources.notes, self._ended)
        if program.STACK_EVENTS in maps:
            attr = sources.output_attr("dwarf")
            attr = attr._replace(sample_type=attr.sample_type & ~a.CALLCHAIN)
            sources.connect(maps[program.STACK_EVENTS], attr, sources.rewritten, self._began)

    def write_sums(self) -> None:
        """Write what has been added to each sum since the last call."""
        for wait in self._unwound_sums.values():
            self._write(wait)
        self._unwound_sums.clear()
        if program.SUMS not in self._maps:
            return
        # Deleting an entry could lose a wait that is being added, so the kernel's only grow.
        for key, value in self._maps[program.SUMS].raw_items():
            total, last_end = program.SUM.unpack(value)
            if fresh := total - self._written.get(key, 0):
                self._written[key] = total
                self._write(self._flat(key, last_end)._replace(period=fresh))

    def write_unfinished(self, now: int) -> None:
        """Once the programs are detached, write the waits still open and the time that was lost."""
        caveats = self._recording.caveats
        for _, value in self._maps[program.WAITS].raw_items():
            start = program.STACK_KEY.unpack_from(value)[3]
            if start < now:
                self._write(self._flat(value, now)._replace(period=now - start))
        unsent, untimed = program.LOSSES.unpack(next(self._maps[program.LOST].raw_items())[1])
        if unsent:
            self._write(Sample(self._event, MODE_USER, 0, -1, -1, now, 0, 0, -1, unsent))
        if lost := unsent + self._stackless:
            message = f"{duration(lost)} of off-CPU time is under {conventions.LOST_STACK}"
            remedy = "raise --mmap-pages or --off-cpu-stacks, or try --call-graph fp"
            caveats.note(f"{message}: {remedy}")
        if untimed:
            message = f"{untimed} waits were not timed, as too many tasks waited at once"
            caveats.add("untimed_waits", f"{message}: raise --off-cpu-tasks", untimed)

    def adopt(self, pids: Iterable[int], python_stack: Callable[[int], int]) -> None:
        """Begin a wait for each thread that is asleep already. `python_stack` takes a thread."""
        waits, size = self._maps[program.WAITS], self._recording.options.stack_size
        resolver = self._recording.resolver
        # The programs know a thread by its id outside any namespace.
        for pid in () if proc.in_pid_namespace() else pids:
            in_python = resolver.python is not None and resolver.python.look_at(pid)
            for tid in procfs.threads(pid):
                if place := _asleep_at(pid, tid):
                    python = python_stack(tid) if in_python else 0
                    chain = resolver.sleeper_chain(pid, *place, size, python)
                    start = time.monotonic_ns()
                    value = program.pack_wait(pid, tid, start, chain, waits.spec.value_size)
                    if waits.insert(tid, value):
                        self._stacks[tid] = start, chain
                        # If it woke just before, nothing would ever end this wait.
                        with suppress(KeyError):
                            if not _asleep_at(pid, tid) and waits[tid] == value:
                                del waits[tid]

    def _began(self, sample: Sample) -> None:
        python, _, tid, start = program.STACK_KEY.unpack_from(sample.raw)
        self._stacks[tid] = start, self._recording.call_chain(sample, python) or _NO_STACK

    def _ended(self, sample: Sample) -> None:
        wait = self._flat(sample.raw, sample.time_ns)
        if wait.period >= self._recording.options.threshold_ns:
            self._write(wait._replace(cpu=sample.cpu))
            return
        key = (wait.pid, wait.tid, wait.callchain, wait.weight, wait.address)
        earlier = self._unwound_sums[key].period if key in self._unwound_sums else 0
        self._unwound_sums[key] = wait._replace(period=earlier + wait.period)

    def _write(self, wait: Sample) -> None:
        if wait.address and wait.address not in conventions.WAKERS:
            self._recording.introduce(*divmod(wait.address, 1 << 32))
        self._recording.write_sample(wait)

    def _flat(self, embedded: bytes, end: int) -> Sample:
        wait = self._embedded.decode_body(embedded, 0, MODE_USER)
        if program.STACK_EVENTS not in self._maps:
            chain = self._recording.call_chain(wait, wait.ip) or _NO_STACK
        else:
            start, chain = self._stacks.pop(wait.tid, (None, ()))
            if start != wait.time_ns:
                chain = ()
                self._stackless += wait.period or end - wait.time_ns
        if wait.id & program.IS_EXITING and chain == _NO_STACK:
            chain = conventions.EXITING_CHAIN
        ip = next((address for address in chain if address < CONTEXT_MAX), 0)
        reason = wait.id & ~program.IS_EXITING
        return wait._replace(
            event=self._event, ip=ip, time_ns=end, cpu=-1, callchain=chain, weight=reason
        )


def _asleep_at(pid: int, tid: int) -> tuple[int, int] | None:
    """A blocked thread's stack pointer and instruction pointer."""
    fields = proc.read(f"/proc/{pid}/task/{tid}/syscall").split()
    place = (int(fields[-2], 16), int(fields[-1], 16)) if len(fields) > 2 else None
    return place if place and all(place) else None
