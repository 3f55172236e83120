"""Opens the events that a recording draws on, and says what the file will call each."""

from __future__ import annotations

import errno
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from bpfload import proc
from bpfload.errors import BpfWarning, KernelError, UnsupportedError
from bpfload.formats.abi.arch import by_name
from bpfload.kernel.events import mappings
from bpfload.kernel.events.sampling import Rings, Subject, map_together
from bpfload.kernel.host import counters, cpus
from bpfload.kernel.linux.refusals import CAP_PERFMON, Hints, privileges
from bpfload.perfdata import attr as a
from bpfload.perfdata import samples
from bpfload.perfdata.attr import Attr, Event
from bpfload.perfdata.samples import Sample, SampleFormat
from bpfload.record.options import FREQUENCY, RecordOptions
from bpfload.record.python_samples import PLAIN, WALKED, PythonSampling, TwinEvents
from bpfload.stacks.unwind import MACHINES
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:  # plain sampling needs no maps, nor the types that they bring in
    from bpfload.kernel.runtime.maps import Map

Handler = Callable[[Sample], None]

_SMALLEST_STACK_RING, _OFF_CPU_RING, _ALL_STACK_RINGS = 4 << 20, 32 << 20, 256 << 20
_NO_PMU = (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.EINVAL)
_SHORTEST_CLOCK_PERIOD = 10_000  # the kernel's timer keeps to it, but reports what was asked
_NO_CONTROLLER = (
    "the cgroup lacks the perf_event controller, which comes with any other",
    "write +pids to its parent's cgroup.subtree_control",
)
_USER_ONLY = a.EXCLUDE_KERNEL | a.EXCLUDE_HV | a.EXCLUDE_CALLCHAIN_KERNEL
# Events that only bpfload writes to get ids that the kernel's never reach.
_OWN_IDS = 1 << 62


class EventRoute(NamedTuple):
    format: SampleFormat
    handle: Handler


class Sources:
    """There are three sets of rings, so that a flood of stacks cannot crowd out the rest."""

    def __init__(self, options: RecordOptions) -> None:
        self._options = options
        size = options.buffer_size or mappings.RING_SIZE
        self.notes = Rings(max(size, mappings.RING_SIZE))  # mappings, tasks and waits
        self.verbatim = Rings(size)  # goes straight to the file
        self.rewritten = Rings(options.buffer_size or _stack_ring_size(options))
        self.all = (self.verbatim, self.rewritten, self.notes)
        self.cramped = False  # whether the limit on locked memory has made the rings smaller
        self.events: list[Event] = []  # as the file describes them
        self.routes: dict[int, EventRoute] = {}  # by sample id
        self.python: PythonSampling | None = None

    def map_rings(self, with_programs: bool) -> None:
        """Only those that will be used, and all at once, since they share the locked memory."""
        used = [self._sample_rings] if self._options.sampled else []
        used += [self.notes, self.rewritten] if with_programs else [self.notes]
        self.cramped = map_together(list(dict.fromkeys(used)), self._denial)

    def declare(self, name: str, attr: Attr, ids: list[int] | None = None) -> Event:
        """Add an event to the file, whose samples have their call chains and no copy of a stack."""
        flags = attr.flags & ~(a.EXCLUDE_CALLCHAIN_USER | a.DISABLED)
        attr = attr._replace(
            sample_type=attr.sample_type & ~(a.REGS_USER | a.STACK_USER) | samples.COMMON,
            flags=flags | a.SAMPLE_ID_ALL | a.USE_CLOCKID,
            regs_user=0,
            stack_user=0,
            clockid=time.CLOCK_MONOTONIC,
        )
        self.events.append(Event(name, attr, tuple(ids or [_OWN_IDS + len(self.events)])))
        return self.events[-1]

    def output_attr(self, call_graph: str | None) -> Attr:
        return self._with_stacks(
            Attr(a.SOFTWARE, a.BPF_OUTPUT, 1, samples.COMMON | a.RAW), call_graph
        )

    def connect(
        self, table: Map, attr: Attr, rings: Rings, handle: Handler, name: str = ""
    ) -> list[int]:
        """Fill a PERF_EVENT_ARRAY with bpf-output events, and give their ids.

        A name puts them in the file too.
        """
        opened = rings.outputs(attr, f"a bpf-output event for {table.name}")
        for cpu, (event, _) in opened.items():
            if cpu < table.spec.max_entries:
                table[cpu] = event.fileno()
        if max(opened) >= table.spec.max_entries:
            message = f"{table.name} has no entry for CPU {max(opened)}, whose events will be lost"
            warnings.warn(f"{message}: leave out its max_entries", BpfWarning, 1)
        ids = [event_id for _, event_id in opened.values()]
        self._route(Event(name, attr, tuple(ids)), handle)
        if name:
            self.declare(name, attr, ids)
        return ids

    def walk_python(self, sampler: int, table: Map) -> None:
        """Have a program send to `table` the Python stack of each sample that will be taken."""
        ids = self.connect(table, self.output_attr(None), self._sample_rings, lambda _: None)
        self.python = PythonSampling(sampler, ids, self._sample_rings)

    def follow_tasks(self, subject: Subject) -> list[int]:
        attr = mappings.SIDEBAND._replace(flags=mappings.SIDEBAND.flags | a.KSYMBOL | a.BPF_EVENT)
        hints = {**self._denial, errno.ENOENT: _NO_CONTROLLER}
        return self.notes.watch(attr, subject, "an event to follow tasks", hints)

    def sample(self, name: str | None, subject: Subject, handle: Handler) -> None:
        """It starts disabled. `handle` gets the samples only if they must be rewritten."""
        if name is None:
            try:
                return self.sample("cycles", subject, handle)
            except KernelError as error:
                if error.errno not in _NO_PMU:
                    raise
                return self.sample("cpu-clock", subject, handle)
        counter, hints = counters.attr(name), {**counters.HINTS, **self._denial}
        period, flags = self._rate(counter)
        attr = counter._replace(period=period, sample_type=samples.COMMON, flags=flags | a.DISABLED)
        attr = self._with_stacks(attr, self._options.call_graph)
        if self._must_omit_period(counter):
            attr = attr._replace(sample_type=attr.sample_type & ~a.PERIOD)
        try:
            ids = self._watch(attr, subject, name, hints)
        except KernelError as error:
            if error.errno != errno.EACCES:
                raise
            attr = attr._replace(flags=attr.flags | _USER_ONLY)
            ids, name = self._watch(attr, subject, name, hints), name + ":u"
            warnings.warn(
                "only user code is sampled: the kernel's takes CAP_PERFMON", BpfWarning, 1
            )
        self._route(Event(name, attr, tuple(ids)), handle)
        self.declare(name, attr, ids)
        return None

    def close(self) -> None:
        for rings in self.all:
            rings.close()

    def _watch(self, attr: Attr, subject: Subject, name: str, hints: Hints) -> list[int]:
        rings, python = self._sample_rings, self.python
        if not python:
            return rings.watch(attr, subject, name, hints)
        ids = {
            kind: rings.watch(attr, subject, name, hints, program, not python.is_awake(kind))
            for kind, program in ((PLAIN, None), (WALKED, python.program))
        }
        period = 10**9 // attr.period if attr.flags & a.FREQ else attr.period
        can_skip = attr.is_clock or attr.type != a.SOFTWARE
        python.add(TwinEvents(ids, period if attr.is_clock else None, can_skip))
        return ids[PLAIN] + ids[WALKED]

    @cached_property
    def _denial(self) -> Hints:
        """Where the process has CAP_PERFMON, the general explanation of EACCES serves."""
        have = privileges()
        if have.has(CAP_PERFMON):
            return {}
        cause = f"kernel.perf_event_paranoid={have.perf_paranoia} forbids it"
        if have.perf_paranoia > 2:
            return {errno.EACCES: (cause, "run as root (sudo), or set that to 2")}
        cause += ", or the process is another user's"
        return {errno.EACCES: (cause, "run as root (sudo), or with CAP_PERFMON")}

    @cached_property
    def _sample_rings(self) -> Rings:
        sampled = (counters.attr(name or "cycles") for name in self._options.sampled)
        lacks_period = any(map(self._must_omit_period, sampled))
        return (
            self.rewritten if lacks_period or self._options.call_graph == "dwarf" else self.verbatim
        )

    def _must_omit_period(self, counter: Attr) -> bool:
        """Asked for the period of a software count, the kernel samples every single event."""
        is_count = counter.type == a.SOFTWARE and not counter.is_clock
        return is_count and (self._options.period or 0) > 1

    def _route(self, event: Event, handle: Handler) -> None:
        self.routes.update(
            dict.fromkeys(event.ids, EventRoute(SampleFormat(event, a.NATIVE), handle))
        )

    def _with_stacks(self, attr: Attr, call_graph: str | None) -> Attr:
        if call_graph != "dwarf":
            return attr._replace(sample_type=attr.sample_type | (a.CALLCHAIN if call_graph else 0))
        return attr._replace(
            sample_type=attr.sample_type | a.CALLCHAIN | a.REGS_USER | a.STACK_USER,
            flags=attr.flags | a.EXCLUDE_CALLCHAIN_USER,
            regs_user=_register_mask(),
            stack_user=self._options.stack_size,
        )

    def _rate(self, counter: Attr) -> tuple[int, int]:
        """The attr's period, and its flag if that is a frequency."""
        period, wanted = self._options.period or 0, self._options.frequency or FREQUENCY
        if counter.is_clock and 0 < period < _SHORTEST_CLOCK_PERIOD:
            period = _SHORTEST_CLOCK_PERIOD
            warnings.warn(f"sampling every {period} ns, the kernel's fastest", BpfWarning, 1)
        if period:
            return period, 0
        most = int(proc.read("/proc/sys/kernel/perf_event_max_sample_rate") or wanted)
        if wanted > most:
            message = f"sampling at {most} Hz, which is kernel.perf_event_max_sample_rate"
            warnings.warn(message, BpfWarning, 1)
            self._options = self._options._replace(frequency=most)
        return min(wanted, most), a.FREQ


def _register_mask() -> int:
    try:
        return MACHINES[by_name().name].register_mask
    except UnsupportedError as error:
        raise UnsupportedError("cannot unwind stacks", error.what, "--call-graph fp") from None


def _stack_ring_size(options: RecordOptions) -> int:
    """Room for a third of a second of samples, as reading a new binary's tables takes a while."""
    least = _OFF_CPU_RING if options.off_cpu else _SMALLEST_STACK_RING
    wanted = max(least, (options.frequency or FREQUENCY) * options.stack_size // 3)
    share = _ALL_STACK_RINGS >> (len(cpus.online()) - 1).bit_length()
    return min(1 << (wanted - 1).bit_length(), share, 64 << 20)
