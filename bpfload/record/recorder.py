"""Drains the rings into a perf.data file.

Samples that are complete go to the file untouched. The rest are handled in time order, since a
stack can be unwound only with the mappings of its moment.
"""

from __future__ import annotations

import os
import select
import struct
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING

from bpfload._version import VERSION
from bpfload.errors import UnsupportedError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.events import mappings
from bpfload.kernel.events.sampling import Subject, split
from bpfload.kernel.host import cpus
from bpfload.perfdata import attr as a
from bpfload.perfdata import features, samples
from bpfload.perfdata import records as r
from bpfload.perfdata.samples import Sample
from bpfload.perfdata.writer import Writer
from bpfload.record.bpf_symbols import BpfCode
from bpfload.record.catalogue import Catalogue
from bpfload.record.caveats import Caveats
from bpfload.record.options import RecordOptions
from bpfload.record.sources import Sources
from bpfload.stacks import procfs
from bpfload.stacks.kallsyms_index import KallsymsIndex
from bpfload.stacks.symbolizer import Symbolizer
from bpfload.stacks.unwind import Unwinder, warm_up

if TYPE_CHECKING:
    from bpfload.record.programs import Programs

_POLL_SECONDS = 0.1
# A round ends at either. Sums are written then, and a reader holds two rounds in memory.
_ROUND_NS, _ROUND_BYTES = 5 * 10**9, 4 << 20
# A record gets its time a moment before it appears in its ring.
_SETTLING_NS = 10**6
# Of a sample with the COMMON fields: its event's id, its pid and its time.
_sample_head = struct.Struct("=8xQ8xi4xQ").unpack_from
_time = itemgetter(0)


class Recorder:
    """`start`, `run`, `drain_all` and `finish`, in that order. `programs` adds BPF samples."""

    def __init__(self, options: RecordOptions) -> None:
        self.options, self.sources = options, Sources(options)
        self.programs: Programs | None = None
        self.sample_count = self.lost = self.size = 0
        self._symbolizer = Symbolizer()
        self._catalogue = Catalogue(self._symbolizer, options.cache)
        self._writer: Writer | None = None
        self._subject = Subject()
        self._pending: list[tuple[int, int, bytes]] = []
        self._out: list[bytes] = []
        self._sampled: set[int] = set()  # pids, since the last pass
        self._descendants: set[int] = set()
        self._bpf_code = BpfCode(options.kallsyms)
        self._round_began, self._round_size = time.monotonic_ns(), 0
        self._caveats = Caveats()
        self._outlasts = False
        self._detaching = threading.Lock()
        self._detached_at = 0

    def start(self, fd: int, subject: Subject, running: Callable[[], Iterable[int]]) -> None:
        """Write to `fd`. `running` lists the subject's processes, once they are followed."""
        if not subject.held and not procfs.is_ours():
            cause = "/proc belongs to another pid namespace"
            raise UnsupportedError("cannot record running processes", cause, "unshare --mount-proc")
        sources, self._subject = self.sources, subject
        others, sources.events = sources.events, []
        task_ids = sources.follow_tasks(subject)
        for name in self.options.sampled:
            sources.sample(name, subject, self.write_sample)
        self._caveats.about_start(subject, sources, self.options)
        first, *rest = sources.events + others
        # What the event that follows tasks writes passes as the first event's, as in perf.
        flags = (
            first.attr.flags | mappings.SIDEBAND.flags & ~a.EXCLUDE_KERNEL | a.KSYMBOL | a.BPF_EVENT
        )
        first = first._replace(attr=first.attr._replace(flags=flags), ids=(*first.ids, *task_ids))
        self._writer = Writer(fd, self.options.output, [first, *rest])

        kallsyms = KallsymsIndex(procfs.read("/proc/kallsyms"))
        in_kernel = any(not event.attr.flags & a.EXCLUDE_KERNEL for event in (first, *rest))
        for mapping in self._catalogue.kernel_mappings(kallsyms, in_kernel):
            self._out.append(r.encode(mapping, samples.trailer()))
        self._list_bpf_code(0, kallsyms)
        if self.options.off_cpu and self.options.call_graph != "fp":
            warm_up()  # switches can fill a ring sooner than the unwinder loads
        pids = list(running())
        for pid in pids:
            self._describe(pid)
        self._descendants = set(pids) - {subject.pid}
        if self.programs:
            self.programs.adopt(pids if subject != Subject() else ())
        self._flush()
        if not subject.held:
            for rings in sources.all:
                rings.enable(True)

    def run(self, stop: Callable[[], bool], exit_fd: int | None) -> None:
        """Until `stop()`, or until `exit_fd` is readable and nobody is to be outlasted."""
        waiter = select.poll()
        for holder in (holder for rings in self.sources.all for holder in rings.holders.values()):
            waiter.register(holder, select.POLLIN)
        if exit_fd is not None:
            waiter.register(exit_fd, select.POLLIN)
        exited_at = None
        while not stop():
            ready = dict(waiter.poll(1000 * _POLL_SECONDS))
            if exit_fd is not None and exit_fd in ready:
                if not self._outlasts:
                    return
                waiter.unregister(exit_fd)
                exited_at = time.monotonic_ns()
            now = time.monotonic_ns() - _SETTLING_NS
            self._drain(now)
            if exited_at and exited_at < now and not self.survivors():
                return
            if now - self._round_began > _ROUND_NS or self.size - self._round_size > _ROUND_BYTES:
                self._end_round(now)

    def outlast_descendants(self) -> None:
        self._outlasts = True

    def survivors(self) -> list[int]:
        """The subject's descendants that still run, as far as the records have been drained."""
        if self._subject.pid is None or not self._subject.inherit:
            return []
        known = self._symbolizer.processes
        # An exit's record may have been lost.
        return sorted(p for p in self._descendants if known.is_alive(p) and _exists(p))

    def detach(self) -> None:
        """Stop every event and program. Any thread may call this."""
        with self._detaching:
            if not self._detached_at:
                self.sources.verbatim.enable(False)
                if self.programs:
                    self.programs.detach()
                self._detached_at = time.monotonic_ns()
                for rings in self.sources.all:
                    rings.enable(False)

    def drain_all(self) -> None:
        self.detach()
        now = self._detached_at
        self._drain(1 << 64)
        if (untold := sum(rings.lost() for rings in self.sources.all) - self.lost) > 0:
            self._out.append(self._loss(untold, now))
        if self.programs:
            self.programs.write_unfinished(now)
        self._end_round(now)
        self._caveats.about_end(self.lost, self.sources, self.options)

    def finish(self, gaps: Iterable[Gap]) -> None:
        """`gaps` are noted in the file, with the recorder's own."""
        assert self._writer
        gaps = [*self._caveats.gaps, *(self.programs.gaps if self.programs else ()), *gaps]
        self._writer.finish(self._features(gaps))
        self.size = self._writer.size

    def close(self) -> None:
        self.sources.close()

    @cached_property
    def unwinder(self) -> Unwinder:
        return Unwinder(self._symbolizer, self.sources.machine)

    def call_chain(self, sample: Sample) -> tuple[int, ...]:
        if not sample.registers:
            return sample.callchain
        chain, user = self.unwinder.call_chain(sample)
        self._caveats.unwound += 1
        self._caveats.narrow += sample.register_abi == samples.ABI_32
        # A shorter copy reached the end of the stack, or a page that was not in memory.
        if user.out_of_stack and len(sample.user_stack) >= self.options.stack_size // 2:
            self._caveats.too_deep += 1
        return chain

    def write_sample(self, sample: Sample) -> None:
        self._out.append(samples.encode(sample._replace(callchain=self.call_chain(sample))))
        self._sampled.add(sample.pid)
        self.sample_count += 1

    def introduce(self, pid: int, tid: int) -> None:
        """Write the name of a task that is not followed, but that a sample refers to."""
        if tid not in self._symbolizer.processes.names and (name := procfs.thread_name(tid)):
            self._write_record(r.Comm(pid, tid, name))

    def _drain(self, until: int) -> None:
        """Empty the rings, and handle what happened up to a time by which all of it is in them."""
        for data in self.sources.verbatim.take():
            for kind, start, end in split(data):
                if kind == r.SAMPLE:
                    self._sampled.add(_sample_head(data, start)[1])
                    self.sample_count += 1
                elif isinstance(lost := mappings.decode_sideband(data[start:end]), r.Lost):
                    self.lost += lost.lost
                elif kind == r.THROTTLE:
                    self._caveats.throttled += 1
            self._out.append(data)
        for data in (*self.sources.rewritten.take(), *self.sources.notes.take()):
            for kind, start, end in split(data):
                record = data[start:end]
                when = _sample_head(record)[2] if kind == r.SAMPLE else samples.trailer_time(record)
                self._pending.append((when, kind, record))
        self._pending.sort(key=_time)
        count = bisect_right(self._pending, until, key=_time)
        due, self._pending = self._pending[:count], self._pending[count:]
        for _, kind, record in due:
            if kind == r.SAMPLE:
                layout, handle = self.sources.routes[_sample_head(record)[0]]
                handle(layout.decode(record))
            else:
                self._handle_sideband(record)
        self._flush()

    def _handle_sideband(self, data: bytes) -> None:
        record = mappings.decode_sideband(data)
        if isinstance(record, r.Mmap | r.Comm | r.Task) and not record.pid:
            return  # all tasks outside our pid namespace have the pid 0
        if isinstance(record, r.Other) and record.type == r.THROTTLE:
            self._caveats.throttled += 1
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
                self._caveats.privileged[known.name(task.tid)] = None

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

    def _list_bpf_code(self, when: int, kallsyms: KallsymsIndex | None = None) -> None:
        for record in self._bpf_code.news(when, kallsyms):
            self._out.append(r.encode(record, samples.trailer(record.time_ns)))

    def _end_round(self, now: int) -> None:
        assert self._writer
        if self.programs:
            self.programs.write_sums()
        self._list_bpf_code(self._round_began)
        self._caveats.check_cpus()
        self._flush()
        self._writer.finish_round()
        self._round_began, self._round_size = now, self.size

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
        self._sampled.clear()

    def _features(self, gaps: list[Gap]) -> dict[int, bytes]:
        system = os.uname()
        facts = {
            "hostname": system.nodename,
            "release": system.release,
            "version": f"bpfload {VERSION}",
            "arch": system.machine,
        }
        maps = self._symbolizer.jit.of_containers()
        return {
            **({features.JIT_MAPS: features.jit_maps(maps)} if maps else {}),
            **({features.GAPS: features.gaps(gap[:3] for gap in gaps)} if gaps else {}),
            features.BUILD_IDS: features.build_ids(self._catalogue.files),
            features.CPUS: struct.pack("=II", max(cpus.possible()) + 1, len(cpus.online())),
            features.COMMAND_LINE: features.strings(self.options.command_line),
            **{features.STRINGS[name]: features.string(value) for name, value in facts.items()},
        }


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
