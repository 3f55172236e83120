"""A recording's samples with their names: one by one, or summed by stack."""

from __future__ import annotations

import json
import os
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from bpfload import text
from bpfload.errors import UnsupportedError
from bpfload.kernel.attach.gaps import Gap
from bpfload.perfdata import attr as a
from bpfload.perfdata import records as r
from bpfload.perfdata.attr import Event
from bpfload.perfdata.reader import PerfData
from bpfload.perfdata.samples import Sample, SampleFormat
from bpfload.record import conventions
from bpfload.stacks.resolver import StackResolver
from bpfload.stacks.symbolizer import Frame, Symbolizer, source_place
from bpfload.tuples import NamedTuple

# With any of these, two samples of one stack differ in more than their time and period.
_VARYING = a.READ | a.RAW | a.BRANCH_STACK | a.REGS_USER | a.STACK_USER | a.ADDR
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1 << 15, 4096
# In all the distinct stacks. A stack itself takes as much memory as _FRAMES_PER_STACK do.
MOST_FRAMES_HELD, _FRAMES_PER_STACK = 1 << 28, 32


class Waker(NamedTuple):
    pid: int | None  # None for an interrupt, or a task of another pid namespace
    tid: int | None
    comm: str


class Observation(NamedTuple):
    """A sample, and what it means."""

    sample: Sample
    comm: str
    stack: list[Frame]  # innermost first
    reason: str | None = None  # of a wait
    waker: Waker | None = None


class ProfileFunction(NamedTuple):
    symbol: str | None
    dso: str | None
    inlined: bool = False
    is_kernel: bool = False
    build_id: bytes | None = None
    language: str | None = None
    lineno: int | None = None
    in_interpreter: bool = False

    @property
    def label(self) -> str:
        if self.language:
            return f"{self.symbol} ({source_place(self.file_name, self.lineno)})"
        return self.symbol or f"[{self.file_name.strip('[]') or 'unknown'}]"

    @property
    def file_name(self) -> str:
        return os.path.basename(self.dso or "")[: r.LONGEST_NAME]


_F = TypeVar("_F", Frame, ProfileFunction)


class ProfileStack(NamedTuple):
    event: str
    comm: str
    functions: tuple[ProfileFunction, ...]  # innermost first
    reason: str | None
    waker: str | None


class Total:
    __slots__ = ("period", "samples")

    def __init__(self) -> None:
        self.samples = self.period = 0

    def add(self, other: Total) -> None:
        self.samples += other.samples
        self.period += other.period


class Profile:
    """Iterating gives an Observation for each sample, in time order.

    `kallsyms` is a copy of the recorded kernel's /proc/kallsyms, if it cannot be found by build id.
    Without `interpreter`, a stack that has Python frames lacks those of CPython's own code.
    """

    def __init__(
        self,
        data: PerfData,
        *,
        kallsyms: bytes | None = None,
        inlines: bool = True,
        interpreter: bool = True,
    ) -> None:
        self.data, self._kallsyms, self._inlines = data, kallsyms, inlines
        self._interpreter = interpreter
        self._restart()

    def __iter__(self) -> Iterator[Observation]:
        self._restart()
        for record in self.data:
            if isinstance(record, Sample):
                yield from map(self._observe, self._split(record))
            else:
                self._note(record)

    def totals(self) -> dict[ProfileStack, Total]:
        """Memory follows the distinct stacks. A sample that repeats an earlier is not decoded."""
        self._restart()
        data, totals = self.data, dict[ProfileStack, Total]()
        seen: dict[tuple[object, ...], Total] = {}
        functions: dict[Frame, ProfileFunction] = {}
        sample_type = struct.pack(data.order + "I", r.SAMPLE)
        u64 = struct.Struct(data.order + "Q").unpack_from
        room = MOST_FRAMES_HELD
        for batch in data.batches():
            several, layout = len(data.events) != 1, None
            for entry in batch:
                raw = entry[1]
                if not raw.startswith(sample_type):
                    if self._note(data.decode(entry)):
                        seen.clear()
                    continue
                if several or layout is None:
                    layout = data.format_at(entry)
                    start, end, rest, period_at = _key_places(layout)
                key = (layout, raw[4:6], raw[start:end], raw[rest:]) if period_at else ()
                if (total := seen.get(key)) and len(raw) >= rest:
                    total.samples += 1
                    total.period += u64(raw, period_at)[0]
                    continue
                if max(len(seen), len(functions)) > _MOST_REMEMBERED:
                    seen.clear()
                    functions.clear()
                record = data.decode(entry)
                for sample in self._split(record) if isinstance(record, Sample) else ():
                    stack = _stack_of(self._observe(sample), functions)
                    if not (total := totals.get(stack)):
                        total = totals[stack] = Total()
                        self._programs[stack] = self._symbolizer.processes.space(sample.pid).program
                        if (room := room - len(stack.functions) - _FRAMES_PER_STACK) < 0:
                            raise self._too_many_stacks()
                    total.samples += 1
                    total.period += sample.period
                    if key and len(raw) <= _LONGEST_REMEMBERED:
                        seen[key] = total
        self._events = _by_name(data.events)
        return totals

    def main_program(self, totals: Mapping[ProfileStack, Total]) -> tuple[str, bytes | None] | None:
        """The path and build id of the program whose processes have the most of these samples."""
        samples = Counter[tuple[str, bytes | None]]()
        for stack, total in totals.items():
            if program := self._programs.get(stack):
                samples[program.path, self._symbolizer.finder.build_id(program)] += total.samples
        return max(samples, key=samples.__getitem__, default=None)

    def arguments(self, sample: Sample) -> Mapping[str, object] | None:
        """What a program was given when it hit, or the fields of a tracepoint."""
        event = sample.event
        if event.attr.type == a.TRACEPOINT and event.attr.config in self.data.tracepoint_fields:
            # Few recordings need the type model, which would add a tenth to a report's start.
            from bpfload.lang.render import to_json
            from bpfload.lang.tracepoint_types import read_sample

            fields = self.data.tracepoint_fields[event.attr.config]
            little = self.data.order == "<"
            values = read_sample(fields, sample.raw, "little" if little else "big")
            return {name: to_json(value) for name, value in values.items()}
        if (hit := _hit(sample)) is not None:
            hit.pop(conventions.TRUNCATED, None)
        return hit

    def truncated(self, sample: Sample) -> list[str]:
        """The names of the arguments of which a hit has only the start."""
        names = (_hit(sample) or {}).get(conventions.TRUNCATED)
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def gaps(self) -> list[Gap]:
        """Why the samples that have been read may fall short, apart from `lost` records."""
        gaps = [Gap(*gap) for gap in self.data.gaps]
        if self._throttled:
            gaps.append(Gap("throttled", conventions.throttling(self._throttled)))
        return gaps

    @property
    def shortcomings(self) -> list[str]:
        """The same in words, with the lost records."""
        lost = [f"{self.lost} records were lost while recording"] if self.lost else []
        return lost + [f"while recording, {gap.message}" for gap in self.gaps]

    def event(self, name: str) -> Event:
        """The event of a stack. One that a later record renamed is known by its name alone."""
        return self._events.get(name) or Event(name, a.Attr(a.SOFTWARE, a.DUMMY))

    def _too_many_stacks(self) -> UnsupportedError:
        cause = f"its distinct stacks have over {MOST_FRAMES_HELD} frames"
        return UnsupportedError(f"cannot sum {self.data.name}", cause, "report --json")

    def _restart(self) -> None:
        self.lost, self._throttled, self._events = 0, 0, _by_name(self.data.events)
        written = None
        with suppress(OSError):
            written = os.stat(self.data.name).st_mtime if os.path.isfile(self.data.name) else None
        self._symbolizer: Symbolizer = Symbolizer(
            live=False,
            build_ids=self.data.build_ids,
            recorded_at=written,
            kallsyms=self._kallsyms,
            inlines=self._inlines,
            jit_maps=self.data.jit_maps,
        )
        self._resolver = StackResolver(self._symbolizer)
        self._counts: dict[int | None, dict[int, int]] = {}  # by thread, and then by event id
        self._programs: dict[ProfileStack, r.Mmap | None] = {}

    def _note(self, record: object) -> bool:
        """Returns whether the record may change the meaning of later samples."""
        # perf sums up the losses once more at the end, in records with no time.
        if isinstance(record, r.Lost) and (record.type == r.LOST or record.time_ns):
            self.lost += record.lost
        elif isinstance(record, r.Other) and record.type == r.THROTTLE:
            self._throttled += 1
        elif isinstance(record, r.Task) and not record.is_exit:
            self._counts.pop(record.tid, None)
        self._symbolizer.apply(record)
        return isinstance(record, r.Mmap | r.Comm | r.Task | r.Ksymbol)

    def _split(self, sample: Sample) -> list[Sample]:
        """A group's leader samples for all of its members: each gets what it has counted since."""
        if not sample.counters:
            return [sample]
        # Where events are inherited, each thread counts for itself.
        thread = sample.tid if sample.event.attr.flags & a.INHERIT else None
        members, counts = [], self._counts.setdefault(thread, {})
        for event_id, count in sample.counters.items():
            before, counts[event_id] = counts.get(event_id, 0), count
            # A count that has fallen is that of a new thread with the same id.
            period = count - before if count >= before else count
            if period and (event := self.data.event_with_id(event_id)):
                members.append(sample._replace(event=event, period=period))
        return members

    def _observe(self, sample: Sample) -> Observation:
        if off_cpu := sample.event.is_off_cpu:
            sample = self._unswapped(sample)
        stack = self._resolver.from_sample(sample, self.data.machine.get("arch") or None)
        stack = stack if self._interpreter else without_interpreter(stack)
        comm = self._symbolizer.processes.name(sample.tid)
        if not off_cpu:
            return Observation(sample, comm, stack or [Frame(None, None)])
        if sample.callchain == conventions.EXITING_CHAIN:
            stack = [Frame(conventions.EXITING, None)]
        stack = stack or [Frame(conventions.LOST_STACK, None)]
        if not sample.event.attr.sample_type & a.WEIGHT:
            return Observation(sample, comm, stack)
        reason = conventions.REASONS.get(sample.weight)
        return Observation(sample, comm, stack, reason, self._waker(sample.address))

    def _unswapped(self, sample: Sample) -> Sample:
        """Some releases of perf exchange the pid and the tid in an embedded sample."""
        process = self._symbolizer.processes.spaces.get(sample.tid)
        if process and sample.pid in process.threads and sample.event.attr.sample_type & a.RAW:
            return sample._replace(pid=sample.tid, tid=sample.pid)
        return sample

    def _waker(self, code: int) -> Waker | None:
        if code in conventions.WAKERS:
            return Waker(None, None, conventions.WAKERS[code])
        pid, tid = divmod(code, 1 << 32)
        return Waker(pid, tid, self._symbolizer.processes.name(tid)) if code else None


def without_interpreter(stack: Sequence[_F]) -> list[_F]:
    """Leave out CPython's own frames, and those that started it, which a deep stack may lack.

    A stack with no Python frames stays whole, as nothing else would tell what it does.
    """
    end = max((count for count, frame in enumerate(stack, 1) if frame.language), default=0)
    return [frame for frame in stack[:end] if not frame.in_interpreter] or list(stack)


def _hit(sample: Sample) -> dict[str, object] | None:
    if sample.event.name.startswith(conventions.HIT_PREFIX):
        with suppress(ValueError, RecursionError):
            found = json.loads(text.c_string(sample.raw))
            return found if isinstance(found, dict) else None
    return None


def _by_name(events: list[Event]) -> dict[str, Event]:
    return {event.name: event for event in reversed(events)}


def _key_places(layout: SampleFormat) -> tuple[int, int, int, int]:
    """Where ip to tid start and end, where the call chain starts, and where the period is."""
    offsets, kind = layout.offsets, layout.event.attr.sample_type
    if kind & _VARYING or not all(field in offsets for field in (a.IP, a.TID, a.PERIOD)):
        return 0, 0, 0, 0
    return offsets[a.IP], offsets[a.TID] + 8, layout.variable_at, offsets[a.PERIOD]


def _stack_of(seen: Observation, functions: dict[Frame, ProfileFunction]) -> ProfileStack:
    for frame in seen.stack:
        if frame not in functions:
            functions[frame] = ProfileFunction(frame.symbol, frame.dso, *frame[4:])
    named = tuple(map(functions.__getitem__, seen.stack))
    waker = seen.waker.comm if seen.waker else None
    return ProfileStack(seen.sample.event.name, seen.comm, named, seen.reason, waker)
