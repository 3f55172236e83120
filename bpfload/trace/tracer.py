"""Traces system calls: the one owner of the BPF side, its ring and the formatter."""

from __future__ import annotations

import os
import select
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from bpfload import proc
from bpfload._native import Ring, TraceFormatter
from bpfload.errors import BpfWarning, FormatError, KernelError, UsageError
from bpfload.kernel.events.spool import Spool, spool_size
from bpfload.kernel.host import processes
from bpfload.kernel.host.target import live_target
from bpfload.kernel.linux.ring import map_ring
from bpfload.kernel.runtime.process import Command, Process
from bpfload.kernel.session import Session, hidden_map
from bpfload.kernel.tool import Tool
from bpfload.kernel.tracee import Path, scope_of
from bpfload.planner.guard import SCOPE_MAP
from bpfload.timeline import Writable, timeline_in
from bpfload.trace import setup
from bpfload.trace.blocked import entry_records
from bpfload.trace.feedback import carriers
from bpfload.trace.hooks import CallHooks
from bpfload.trace.selection import selected_slots
from bpfload.trace.tables import abis_of, slots
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.api import Source
    from bpfload.trace.events import Event, Syscall
    from bpfload.trace.stacks import StackWriter
    from bpfload.trace.summary import Summary

NO_ROWS, TEXT, JSON, PYTHON = range(4)
_IGNORED_PROCESS, _CHOSEN_THREAD = 1, 2
_BATCH = 2048  # records; their text then stays in the CPU's cache
_SHORTEST_NAP, _LONGEST_NAP = 1, 16  # milliseconds
_USUAL_RECORD, _RELAY_NAP = 120, 0.004  # bytes and seconds
_PATIENCE_NS = 250_000_000  # a call that blocks for longer is shown before it returns


class _Moment(NamedTuple):
    """What the ring does not tell: how many events were lost, and the entries that threads hold."""

    time_ns: int
    lost: int
    held: list[bytes]


class Tracer(Tool):
    """Traces system calls. `spawn`, `follow` or `attach` starts it; iterate to get the calls.

    calls          what to trace, as for `-e`: "open*,%network", "!futex", or several of those
    failures       only calls that fail
    min_duration   only calls that take at least this many seconds
    string_length  how many bytes to keep of each buffer; paths and argv are kept whole
    fd_paths       find the path behind each fd
    stacks         unwind each call's user stack
    events         with False, deliver nothing, and only keep the summary
    summary        sum calls and their times in the kernel, for `summary()`
    max_calls      stop after this many
    augmenter      an object in perf's convention, which copies more of some arguments
    system_wide    trace every process; or with `cgroup`, those in that folder
    threads        of the processes traced, only these threads; `attach` follows their processes
    ignore         processes to leave out; this one always is
    writes_to      descriptors that the calls will go to. Tracing the processes that carry that
                   output would feed on itself, so they are left out, and listed in `carriers`
    buffer_size    of the ring, in bytes
    """

    def __init__(
        self,
        calls: str | Collection[str] = (),
        *,
        failures: bool = False,
        min_duration: float = 0,
        string_length: int = 32,
        fd_paths: bool = False,
        stacks: bool = False,
        events: bool = True,
        summary: bool = False,
        max_calls: int = 0,
        augmenter: Source | None = None,
        system_wide: bool = False,
        cgroup: Path | None = None,
        threads: Collection[int] = (),
        ignore: Collection[int] = (),
        writes_to: Collection[int] = (),
        buffer_size: int = setup.DEFAULT_BUFFER_SIZE,
    ) -> None:
        super().__init__()
        if string_length < 0 or max_calls < 0 or not 0 <= min_duration < 1e9:
            raise UsageError("string_length, max_calls and min_duration must be in range, from 0")
        self._target = live_target()
        self._settings = settings = setup.TraceSettings(
            scope_of(system_wide, cgroup),
            selected_slots([calls] if isinstance(calls, str) else calls, abis_of(self._target)),
            send_calls=events,
            sum_calls=summary,
            count_calls=bool(max_calls),
            only_failures=failures,
            min_duration_ns=round(min_duration * 1e9),
            only_listed_threads=bool(threads),
            string_length=string_length,
            fd_paths=fd_paths,
            stacks=stacks and events,
            buffer_size=buffer_size,
            is_augmented=augmenter is not None and events,
        )
        self.carriers = carriers(writes_to) if writes_to and settings.scope != "process" else set()
        self._tables, plan = setup.prepare(self._target, settings)
        self._max_calls, self._lost = max_calls, 0
        self._clock_offset = processes.clock_offset_ns()
        self._threads, self._blocked = threads, list[bytes]()
        self._last_held, self._next_search = list[bytes](), 0
        self._spools: list[Ring] = []  # one, once reading has begun
        self._events: Iterator[Event] | None = None
        self._stacks: StackWriter | None = None
        with ExitStack() as owned:
            self._session = session = owned.enter_context(Session(plan.session, cgroup=cgroup))
            self._hooks = owned.enter_context(closing(CallHooks(session, plan, settings.selected)))
            ring = session.maps["records"]
            self._ring = map_ring(ring.fileno(), ring.spec.max_entries, is_perf=False)
            owned.enter_context(closing(self._ring))
            self._list({os.getpid(), *ignore, *self.carriers}, threads)
            self._augmenting = owned.enter_context(ExitStack())
            if augmenter is not None and events:
                self._add_augmenter(augmenter)
            if settings.stacks:
                from bpfload.trace.stacks import StackWriter

                self._stacks = StackWriter(self._target.arch, session)
                owned.callback(self._stacks.close)
            self._owned = owned.pop_all()

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        """Run a command, traced from its execve on. The options are those of `Session.spawn`."""
        command = super().spawn(argv, inherit=inherit, **options)
        with self._stopping:
            if self._attached:
                self._hooks.begin()
        return command

    def follow(self, pid: int, *, inherit: bool = True) -> Process:
        """Trace a running process, its threads and, with `inherit`, its descendants."""
        if pid == os.getpid():
            raise UsageError("a tracer cannot trace its own process", "it would never catch up")
        blocked = entry_records(
            pid, self._threads, self._settings.selected, self._tables, self._now()
        )
        process = super().follow(pid, inherit=inherit)
        self._blocked += blocked
        return process

    def attach(self) -> None:
        """Start a tracer that is `system_wide`, or has a `cgroup` or `threads`."""
        if self._threads and self._settings.scope == "process":
            for pid in set(map(_process_of, self._threads)):
                self.follow(pid, inherit=False)
        else:
            super().attach()

    def stop(self) -> None:
        with self._stopping:
            try:
                if self._attached:
                    self._last_held = self._hooks.stop()
                self._augmenting.close()  # first, as the session's warnings can block
            finally:
                super().stop()

    def has_enough(self) -> bool:
        """Tell whether `max_calls` have returned, read or not. Any thread may ask."""
        return 0 < self._max_calls <= self._session.variables["returned"]

    def __iter__(self) -> Iterator[Syscall]:
        """Each call as it returns, until the traced processes have exited. A loss warns."""
        from bpfload.trace.events import Lost, Syscall

        for event in self.events():
            if isinstance(event, Syscall):
                yield event
            elif isinstance(event, Lost):
                warnings.warn(f"{event.count} events were lost", BpfWarning, stacklevel=2)

    def events(self) -> Iterator[Event]:
        """The calls, and among them each Signal, Exit and Lost. A later call goes on from there."""
        from bpfload.trace.events import parse

        if self._events is None:
            self._check_started()
            self._events = (event for rows, _ in self._output(PYTHON) for event in parse(rows))
        # Not `yield from`, which would close the source when a caller breaks off.
        for event in self._events:  # noqa: UP028
            yield event

    def write(
        self,
        file: Writable | None,
        *,
        json: bool = False,
        timeline: Writable | None = None,
        colour: bool = False,
        absolute_time: bool = False,
        utf8: bool = True,
    ) -> None:
        """Write the calls to a binary file as the command does, until tracing ends.

        `timeline` is a second file, for Perfetto. Without `utf8`, text keeps to ASCII.
        """
        self._check_started()
        style = NO_ROWS if file is None else JSON if json else TEXT
        with ExitStack() as ending:
            if timeline:
                ending.enter_context(timeline_in(timeline))
                ending.callback(self.stop)  # first, as writing can block
            for rows, events in self._output(
                style,
                utf8=utf8,
                colour=colour,
                timeline=bool(timeline),
                absolute_time=absolute_time,
            ):
                if file and rows:
                    file.write(rows)
                    file.flush()
                if timeline:
                    timeline.write(events)

    def summary(self) -> list[Summary]:
        """So far, for each thread and name."""
        from bpfload.trace.summary import summaries

        if not self._settings.sum_calls:
            raise UsageError("no summary was kept", remedy="Tracer(summary=True)")
        if unsummed := self._session.variables["unsummed"]:
            message = f"{unsummed} calls are missing from the summary, whose table was full"
            warnings.warn(message, BpfWarning, stacklevel=2)
        maps = (self._session.maps[name] for name in ("sums", "spilled_sums"))
        names = dict(slots(abis_of(self._target)))
        return summaries((entry for found in maps for entry in found.raw_items()), names)

    @property
    def lost(self) -> int:
        """How many calls, signals and exits have been reported lost."""
        return self._lost

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stacks = self._events = None
            self._stopped = False  # so that iterating is an error, and not an empty result

    def _output(self, style: int, **options: bool) -> Iterator[tuple[bytes, bytes]]:
        """Rows and timeline events, as they come. `options` are the formatter's."""
        if self._stacks:
            self._stacks.as_json = style != TEXT
        make = partial(TraceFormatter, self._tables.for_formatter(), style)
        filtered = self._settings.filtered
        formatter = make(
            filtered=filtered, max_calls=self._max_calls, stack_writer=self._stacks, **options
        )
        if self._blocked and not filtered:
            # Only text shows a call before it returns, and its exit will bring a whole line.
            early = make(stack_writer=None, **options)
            early.feed(self._blocked)
            yield early.idle(self._now(), 0, 0)[0], b""
        yield from self._formatted(formatter)

    def _formatted(self, formatter: TraceFormatter) -> Iterator[tuple[bytes, bytes]]:
        nap, last_record, moment = _SHORTEST_NAP, 0, None
        self._read_ahead()
        while formatter.calls_left:
            attached = self._attached  # read first, so that no record comes after the last take
            moment = moment or self._moment(last_record)
            try:
                records = self._ring.take(_BATCH, 0, *self._spools)
                output = formatter.feed(records)
            except ValueError as error:
                raise FormatError("cannot read the tracer's records", str(error)) from None
            self._lost = formatter.lost
            last_record = self._now() if records else last_record
            yield output
            if not (attached or records):
                break
            # What held at that moment may be shown only after every record from before it.
            if formatter.latest > moment.time_ns or self._is_drained():
                for entry in moment.held:
                    formatter.found(entry)
                yield formatter.idle(moment.time_ns, moment.lost, _PATIENCE_NS)
                if self._stacks:
                    self._stacks.catch_up(moment.time_ns - _PATIENCE_NS)
                moment = None
            nap = _SHORTEST_NAP if records else min(2 * nap, _LONGEST_NAP)
            if self._attached:
                self._wait(0 if len(records) == _BATCH else nap)
        self.stop()
        for entry in self._last_held:
            formatter.found(entry)
        output = formatter.finish(self._now(), self._session.variables["lost"])
        self._lost = formatter.lost
        yield output

    def _now(self) -> int:
        """By the clock that programs read, which knows of no time namespace."""
        return time.monotonic_ns() - self._clock_offset

    def _moment(self, last_record: int) -> _Moment:
        held, now = [], self._now()
        # Only a thread that has just sent a record holds an entry back.
        if self._attached and self._next_search <= min(now, last_record + 2 * _PATIENCE_NS):
            held, self._next_search = self._hooks.held_entries(), now + _PATIENCE_NS // 2
        lost = self._session.variables["lost"]
        return _Moment(self._now(), lost, held)

    def _read_ahead(self) -> None:
        """A write to a file can stall for longer than the ring lasts."""
        ring = self._session.maps["records"]
        size = spool_size(ring.spec.max_entries, _USUAL_RECORD)
        if size and self._settings.send_calls and not self._spools:
            with suppress(KernelError):  # the ring alone must do
                spool = Spool(self._ring, ring.fileno(), size, _RELAY_NAP)
                self._spools = [self._owned.enter_context(closing(spool)).ring]

    def _is_drained(self) -> bool:
        # In this order, as records move from the first to the second.
        return not any(ring.pending() for ring in (self._ring, *self._spools))

    def _wait(self, milliseconds: int) -> None:
        running = [process for process in self._processes if process.poll() is None]
        if not running and self._has_ended():
            self.stop()
            return
        waiter = select.poll()
        for process in running:
            waiter.register(process, select.POLLIN)
        waiter.poll(milliseconds)

    def _on_attached(self, process: Process | None, inherit: bool) -> None:
        is_command = isinstance(process, Command)

        def running() -> list[int]:
            if self._settings.scope != "process":
                return [pid for pid in proc.pids() if pid != os.getpid()]
            if is_command or process is None:
                return []
            return [process.pid, *(processes.descendants(process.pid) if inherit else ())]

        self._hooks.attach(running, at_execve=is_command)

    def _watch_mappings(self, pid: int | None, inherit: bool) -> None:
        if self._stacks:
            self._stacks.watch(pid, inherit)

    def _list(self, ignored: Collection[int], threads: Collection[int]) -> None:
        for number in {*ignored, *threads}:
            if not 0 < number < 1 << 31:
                raise UsageError(f"{number} is not a process id")
            role = _IGNORED_PROCESS * (number in ignored) | _CHOSEN_THREAD * (number in threads)
            self._session.maps["listed"][number] = role

    def _add_augmenter(self, source: Source) -> None:
        from bpfload.trace.augmenter import Augmenter

        augmenter = Augmenter(source, self._target, self._settings.scope, self._settings.selected)
        for warning in augmenter.plan.warnings:
            warnings.warn(warning, BpfWarning, stacklevel=3)
        session = self._session
        augmenter.attach(
            session.maps["records"], hidden_map(session, SCOPE_MAP), self._augmenting, session.gaps
        )
        self._tables = augmenter.extend(self._tables)


def _process_of(tid: int) -> int:
    if not (pid := proc.fields(f"/proc/{tid}/status").get("Tgid")):
        raise UsageError(f"there is no thread {tid}", remedy="an id from `ps -eT`")
    return int(pid)
