"""Drains the rings into a perf.data file.

Samples that are complete go to the file untouched. The rest are handled in time order, since a
stack can be unwound only with the mappings of its moment.
"""

from __future__ import annotations

import os
import struct
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING

from bpfload._native import end_of_run
from bpfload._version import VERSION
from bpfload.errors import UnsupportedError
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.events import mappings
from bpfload.kernel.events.sampling import Subject, record_at, split
from bpfload.kernel.host import cpus
from bpfload.perfdata import attr as a
from bpfload.perfdata import features, samples
from bpfload.perfdata import records as r
from bpfload.perfdata.samples import Sample
from bpfload.perfdata.writer import Writer
from bpfload.record.bpf_symbols import BpfCode, live_kallsyms
from bpfload.record.catalogue import Catalogue
from bpfload.record.caveats import Caveats
from bpfload.record.options import RecordOptions
from bpfload.record.python_samples import PLAIN, WALKED, is_named_python
from bpfload.record.sources import Sources
from bpfload.stacks import procfs
from bpfload.stacks.resolver import StackResolver
from bpfload.stacks.unwind import full_copy, warm_up

if TYPE_CHECKING:
    from bpfload.stacks.python.news import NewsSource

# A round ends at either. Sums are written then, and a reader holds two rounds in memory.
_ROUND_NS, _ROUND_BYTES = 5 * 10**9, 4 << 20
# Of a sample with the COMMON fields: its event's id, its pid and its time.
_sample_head = struct.Struct("=8xQ8xi4xQ").unpack_from
_time = itemgetter(0)
# In place of the number of a Python stack: the sample needs no rewriting; or here are several.
_AS_IT_IS, _RUN = -1, -2
_LAST_MOMENT = (1 << 64) - 1
# A record's time, kind and Python stack, and where it lies: its stack is too large to copy.
_Held = tuple[int, int, int, bytes, int, int]


class Recording:
    """A recording is a perf.data file in the making, with the rings that feed it."""

    def __init__(self, options: RecordOptions) -> None:
        self.options, self.sources = options, Sources(options)
        self.sample_count = self.lost = self.size = 0
        self.resolver = StackResolver()
        self._symbolizer = self.resolver.symbolizer
        self._catalogue = Catalogue(self._symbolizer, options.cache)
        self._writer: Writer | None = None
        self._subject = Subject()
        self._pending: list[_Held] = []
        self._out: list[bytes] = []
        self._sampled: set[int] = set()  # pids, since the last pass
        self._descendants: set[int] = set()
        self._bpf_code = BpfCode(options.kallsyms)
        self._round_began, self._round_size = time.monotonic_ns(), 0
        self.caveats = Caveats()

    def follow_python(self, source: NewsSource | None) -> None:
        python = self.resolver.follow_python(source)
        python.may_capture = False  # the file would lack those mappings
        python.tell = lambda message: self.caveats.add("no_python", message)
        python.announce = lambda symbol: self._out.append(r.encode(symbol, samples.trailer()))

    def start(self, fd: int, subject: Subject, starts_python: bool = False) -> list[int]:
        """Open the events, disabled, and write to `fd`. Returns the processes that run already."""
        if not subject.held and not procfs.is_ours():
            cause = "/proc belongs to another pid namespace"
            raise UnsupportedError("cannot record running processes", cause, "unshare --mount-proc")
        sources, self._subject = self.sources, subject
        others, sources.events = sources.events, []
        task_ids = sources.follow_tasks(subject)
        self._choose_twins(subject, starts_python)
        for name in self.options.sampled:
            sources.sample(name, subject, self.write_sample)
        self.caveats.about_start(subject, sources, self.options)
        self.caveats.tell()
        first, *rest = sources.events + others
        # What the event that follows tasks writes passes as the first event's, as in perf.
        flags = (
            first.attr.flags | mappings.SIDEBAND.flags & ~a.EXCLUDE_KERNEL | a.KSYMBOL | a.BPF_EVENT
        )
        first = first._replace(attr=first.attr._replace(flags=flags), ids=(*first.ids, *task_ids))
        self._writer = Writer(fd, self.options.output, [first, *rest])

        kallsyms = cache(live_kallsyms)  # it is slow to list, and seldom needed
        in_kernel = any(not event.attr.flags & a.EXCLUDE_KERNEL for event in (first, *rest))
        for mapping in self._catalogue.kernel_mappings(kallsyms, in_kernel):
            self._out.append(r.encode(mapping, samples.trailer()))
        self._list_bpf_code(0, kallsyms)
        if self.options.off_cpu and self.options.call_graph != "fp":
            warm_up()  # switches can fill a ring sooner than the unwinder loads
        pids = _running_processes(subject)
        for pid in pids:
            self._describe(pid)
        self._descendants = set(pids) - {subject.pid}
        self._flush()
        return pids

    def survivors(self) -> list[int]:
        """The subject's descendants that still run, as far as the records have been drained."""
        if self._subject.pid is None or not self._subject.inherit:
            return []
        known = self._symbolizer.processes
        # An exit's record may have been lost.
        return sorted(p for p in self._descendants if known.is_alive(p) and _exists(p))

    def round_is_over(self, now: int) -> bool:
        return now - self._round_began > _ROUND_NS or self.size - self._round_size > _ROUND_BYTES

    def end_round(self, now: int) -> None:
        assert self._writer
        self._list_bpf_code(self._round_began)
        self.caveats.check_cpus()
        self._flush()
        self._writer.finish_round()
        self._round_began, self._round_size = now, self.size

    def drain_all(self, end: int) -> None:
        """Empty the rings for good. `end` is when the events were disabled."""
        self.drain(1 << 64)
        if (untold := sum(rings.lost() for rings in self.sources.all) - self.lost) > 0:
            self._out.append(self._loss(untold, end))
        if python := self.sources.python:
            self.caveats.late_python = python.late
            # Lost records and throttling leave the same shortfall, and are told as what they are.
            if not self.caveats.throttled:
                self.caveats.skipped = max(0, python.skipped() - self.lost)

    def finish(self) -> None:
        """Complete the file, and only then warn, as a warning may have been made an error."""
        assert self._writer
        self.caveats.cut_python = self.resolver.cut_python_stacks
        self.caveats.about_end(self.lost, self.sources, self.options)
        self._writer.finish(self._features())
        self.size = self._writer.size
        self.caveats.tell()

    def close(self) -> None:
        self.sources.close()
        self.resolver.close()

    def call_chain(self, sample: Sample, python: int = 0) -> tuple[int, ...]:
        """`python` is the number of the sample's Python stack."""
        chain, user = self.resolver.sample_chain(sample, None, python)
        if user:
            self.caveats.unwound += 1
            self.caveats.narrow += sample.register_abi == samples.ABI_32
            is_full = len(sample.user_stack) >= full_copy(self.options.stack_size)
            self.caveats.too_deep += user.out_of_stack and is_full
        return chain

    def write_sample(self, sample: Sample, python: int = 0) -> None:
        chain = self.call_chain(sample, python)
        self._put_samples(samples.encode(sample._replace(callchain=chain)), sample.pid)

    def introduce(self, pid: int, tid: int) -> None:
        """Write the name of a task that is not followed, but that a sample refers to."""
        if tid not in self._symbolizer.processes.names and (name := procfs.thread_name(tid)):
            self._write_record(r.Comm(pid, tid, name))

    def drain(self, until: int) -> None:
        """Empty the rings, and handle what happened up to a time by which all of it is in them."""
        self.resolver.poll()
        for data in self.sources.verbatim.take():
            self._pass_on(data)
        with_stacks = list(self.sources.rewritten.take())
        for data in self.sources.notes.take():
            for kind, start, end in split(data):
                self._hold(kind, data, start, end, self._python_of(kind, data, start))
        # A run must not pass a change of the mappings, nor the time up to which all are known.
        changes = (when for when, kind, *_ in self._pending if kind != r.SAMPLE and when < until)
        limits = [*sorted(changes), min(until, _LAST_MOMENT)]
        for data in with_stacks:
            self._hold_in_runs(data, limits)
        self._pending.sort(key=_time)
        count = bisect_right(self._pending, until, key=_time)
        due, self._pending = self._pending[:count], self._pending[count:]
        for _, kind, python, data, start, end in due:
            if python == _RUN:
                self._handle_run(data, start, end)
            elif kind == r.SAMPLE:
                self._handle_sample(data, start, end, python)
            else:
                self._handle_sideband(data[start:end])
        self._flush()

    def adjust_twins(self) -> None:
        if self.sources.python:
            self.sources.python.adjust(self._has_python)

    def _choose_twins(self, subject: Subject, starts_python: bool) -> None:
        if not (python := self.sources.python):
            return
        python.bystander = os.getpid() if subject.pid is None else None
        running = [_maps_python(p) for p in _running_processes(subject) if p != python.bystander]
        if starts_python or any(running):
            python.wake(WALKED)
        if subject.pid is None or not all(running) or not python.is_awake(WALKED):
            python.wake(PLAIN)

    def _has_python(self, pid: int) -> bool:
        return self.resolver.python is not None and self.resolver.python.look_at(pid)

    def _handle_sample(self, data: bytes, start: int, end: int, python: int) -> None:
        if self.sources.python and not self.sources.python.keeps(data, start, self._has_python):
            return
        event, pid, _ = _sample_head(data, start)
        layout, handle = self.sources.routes[event]
        if python == _AS_IT_IS:
            self._put_samples(data[start:end], pid)
        elif python:
            self.write_sample(layout.decode(data[start:end]), python)
        elif self._write_unwound(data, start, end) == start:
            handle(layout.decode(data[start:end]))

    def _handle_run(self, data: bytes, start: int, end: int) -> None:
        python = self.sources.python
        are_kept = not python or python.keeps_all(data, start, self._has_python)
        while (start := self._write_unwound(data, start, end) if are_kept else start) < end:
            self._handle_sample(data, start, start := record_at(data, start)[1], 0)

    def _write_unwound(self, data: bytes, start: int, end: int) -> int:
        """Do what `write_sample` would, for as many samples as allow that. Give where those end."""
        if start == end:
            return end
        event, pid, _ = _sample_head(data, start)
        layout, handle = self.sources.routes[event]
        is_copied = handle == self.write_sample and layout.event.attr.stack_user
        if not (is_copied and (unwinder := self.resolver.unwinder(None))):
            return start
        done = unwinder.rewritten(layout.event, pid, data, start, end)
        if done.sample_count:
            self._put_samples(done.samples, pid, done.sample_count)
        self.caveats.unwound += done.sample_count
        self.caveats.too_deep += done.too_deep
        return done.end

    def _put_samples(self, records: bytes, pid: int, count: int = 1) -> None:
        self._out.append(records)
        self._sampled.add(pid)
        self.sample_count += count

    def _hold_in_runs(self, data: bytes, limits: list[int]) -> None:
        """Samples of one process go together, unless one of these sorted times lies among them."""
        python, end = self.sources.python, 0
        while (start := end) < len(data):
            kind, end = record_at(data, start)
            if kind == r.SAMPLE:
                event, _, when = _sample_head(data, start)
                is_own = self.sources.routes[event].handle == self.write_sample
                if is_own and when <= limits[-1] and (not python or python.is_plain(event)):
                    end = max(end, end_of_run(data, start, limits[bisect_left(limits, when)]))
                    self._hold(kind, data, start, end, _RUN)
                    continue
            self._hold(kind, data, start, end, self._python_of(kind, data, start))

    def _pass_on(self, data: bytes) -> None:
        """Write records as they are, but for the samples that may be Python's."""
        written = 0
        for kind, start, end in split(data):
            python = self._python_of(kind, data, start)
            if kind == r.SAMPLE and self.sources.python:
                self._out.append(data[written:start])
                self._hold(kind, data, start, end, _AS_IT_IS if python == 0 else python)
                written = end
            elif kind == r.SAMPLE:
                self._sampled.add(_sample_head(data, start)[1])
                self.sample_count += 1
            elif isinstance(lost := mappings.decode_sideband(data[start:end]), r.Lost):
                self.lost += lost.lost
            elif kind == r.THROTTLE:
                self.caveats.throttled += 1
        self._out.append(data[written:])

    def _python_of(self, kind: int, data: bytes, start: int) -> int | None:
        """The number of a record's Python stack, or None if it only carries that of the next."""
        if python := self.sources.python:
            if kind == r.SAMPLE:
                return python.number_of(data, start)
            if kind == r.LOST:
                python.forget()
        return 0

    def _hold(self, kind: int, data: bytes, start: int, end: int, python: int | None) -> None:
        if python is None:
            return
        is_sample = kind == r.SAMPLE
        when = _sample_head(data, start)[2] if is_sample else samples.trailer_time(data[start:end])
        self._pending.append((when, kind, python, data, start, end))

    def _handle_sideband(self, data: bytes) -> None:
        record = mappings.decode_sideband(data)
        if isinstance(record, r.Mmap | r.Comm | r.Task) and not record.pid:
            return  # all tasks outside our pid namespace have the pid 0
        if isinstance(record, r.Other) and record.type == r.THROTTLE:
            self.caveats.throttled += 1
        elif isinstance(record, r.Lost):
            data = self._loss(record.lost, record.time_ns)
        elif isinstance(record, r.Mmap):
            known, record = record.build_id, self._catalogue.identified(record)
            if record.build_id != known:
                data = r.encode(record, data[-samples.TRAILER_SIZE :])
        elif isinstance(record, r.Comm) and record.is_exec and record.pid in self._sampled:
            self._catalogue.keep_files_of([record.pid])
        elif isinstance(record, r.BpfEvent):
            self._bpf_code.known.add(record.program_id)
        self._out.append(data)
        if restored := self._symbolizer.apply(record):
            self._out.append(r.encode(restored, data[-samples.TRAILER_SIZE :]))
        if python := self.sources.python:
            if isinstance(record, r.Mmap) and is_named_python(record.path):
                python.wake(WALKED)
            elif isinstance(record, r.Task) and not record.is_exit:
                python.note_task()
        if isinstance(record, r.Task) and self._subject.pid:
            self._note_task(record)

    def _note_task(self, task: r.Task) -> None:
        known = self._symbolizer.processes
        if not task.is_exit:
            if task.pid != task.parent_pid:
                self._descendants.add(task.pid)
        elif not known.is_alive(task.pid):
            self._descendants.discard(task.pid)
            # The kernel ends the events inside execve, before the new program is mapped.
            if not self.lost and not any(known.space(task.pid).mappings.values()):
                self.caveats.privileged[known.name(task.tid)] = None

    def _loss(self, count: int, when: int) -> bytes:
        """A LOST record with the id 0, as the file may not know the event that lost them."""
        self.lost += count
        return r.framed(r.LOST, 0, struct.pack("=QQ", 0, count) + samples.trailer(when))

    def _describe(self, pid: int) -> None:
        self._symbolizer.processes.space(pid)
        for record in self._symbolizer.describe(pid):
            self._write_record(
                self._catalogue.identified(record) if isinstance(record, r.Mmap) else record
            )

    def _write_record(self, record: r.Mmap | r.Comm | r.Task) -> None:
        self._symbolizer.apply(record)
        self._out.append(r.encode(record, samples.trailer()))

    def _list_bpf_code(self, when: int, kallsyms: Callable[[], Kallsyms] = live_kallsyms) -> None:
        for record in self._bpf_code.news(when, kallsyms):
            self._out.append(r.encode(record, samples.trailer(record.time_ns)))

    def _flush(self) -> None:
        assert self._writer
        if self._subject.cgroup_fd is not None:
            # A process that is moved into the cgroup has had no records.
            for pid in self._sampled - self._symbolizer.processes.spaces.keys():
                self._describe(pid)
        out, self._out = self._out, []
        self._writer.write(b"".join(out))
        self.size = self._writer.size
        self._catalogue.keep_files_of(self._sampled)
        if python := self.resolver.python:
            for pid in self._sampled:
                python.look_at(pid)  # to tell of an interpreter that gave no frames
        self._sampled.clear()

    def _features(self) -> dict[int, bytes]:
        system = os.uname()
        facts = {
            "hostname": system.nodename,
            "release": system.release,
            "version": f"bpfload {VERSION}",
            "arch": system.machine,
        }
        maps, gaps = self._symbolizer.jit.of_containers(), self.caveats.gaps
        return {
            **({features.JIT_MAPS: features.jit_maps(maps)} if maps else {}),
            **({features.GAPS: features.gaps(gap[:3] for gap in gaps)} if gaps else {}),
            features.BUILD_IDS: features.build_ids(self._catalogue.files),
            features.CPUS: struct.pack("=II", max(cpus.possible()) + 1, len(cpus.online())),
            features.COMMAND_LINE: features.strings(sys.argv),
            **{features.STRINGS[name]: features.string(value) for name, value in facts.items()},
        }


def _running_processes(subject: Subject) -> list[int]:
    if subject.cgroup_fd is not None:
        return procfs.cgroup_members(os.readlink(f"/proc/self/fd/{subject.cgroup_fd}"))
    return subject.running_processes() if subject.pid else procfs.processes()


def _maps_python(pid: int) -> bool:
    return any(is_named_python(mapping.path) for mapping in procfs.mappings(pid))


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
