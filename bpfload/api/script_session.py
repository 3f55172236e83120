"""The session of a script, which also prints its lines and runs its plain functions."""

from __future__ import annotations

import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bpfload.errors import BpfWarning, UsageError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.mishaps import asks_to_stop, mishaps_in
from bpfload.kernel.events import waiting
from bpfload.kernel.events.buffers import RingBuffer
from bpfload.kernel.events.reader import Reader
from bpfload.kernel.runtime.mapfile import wait_for_programs
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.process import Process
from bpfload.kernel.runtime.variables import Named
from bpfload.kernel.session import Session
from bpfload.lang.values import Record
from bpfload.objects.spec import EMITTED, MISHAPS
from bpfload.planner.plan import Plan
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.inventory import EVENTS
from bpfload.script.plain_functions import PlainFunctions
from bpfload.script.running import ScriptRun

_TICK_SECONDS = 0.1
_RECORD_HEADER = 8  # bytes in a ring
_MOST_BATCHES, _FEW_RECORDS = 1024, 1024
# Beyond this, unread events stay in the ring, where a loss is counted.
_MOST_KEPT_BYTES, _EVENT_OVERHEAD = 256 << 20, 100


class _Messages(RingBuffer):
    """A ring from which only the events come out. `serve` does all else that is due."""

    def __init__(
        self, source: Map, serve: Callable[[Callable[[], list[bytes]]], list[Any]]
    ) -> None:
        super().__init__(source)
        self._serve = serve

    def take(self, pad_to: int) -> list[Any]:
        return self._serve(lambda: RingBuffer.take(self, 0))


class ScriptSession(Session):
    """All that happens in Python does so in the thread that reads events, waits or closes.

    `take_events` gets each batch of events that no plain function takes. By default they are kept
    for the reader that `events` gives.
    """

    def __init__(self, plan: Plan, **options: Any) -> None:
        self._reader: Reader | None = None
        self._is_closing = self._keeps = self._has_warned = False
        super().__init__(plan, **options)
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def events(
        self, name: str | Map | None = None, type: Any = None, *, pages: int | None = None
    ) -> Reader:
        self._check_open()
        if name not in (None, EVENTS) or type is not None:
            raise UsageError(
                f"a script has one buffer, {EVENTS!r}, and its events have their types"
            )
        assert self._reader
        return self._reader

    def stream(
        self,
        readers: Sequence[Reader] | None = None,
        *,
        duration: float | None = None,
        tick: float | None = None,
    ) -> Iterator[tuple[Reader | None, list[Any]]]:
        shortest = self.functions.shortest_interval
        return super().stream(readers, duration=duration, tick=tick and min(tick, shortest))

    def wait(self, timeout: float | None = None) -> int | None:
        end = math.inf if timeout is None else time.monotonic() + timeout
        while self._reader and (left := end - time.monotonic()) > 0:
            is_last = self._life.over() or self._reader.closed
            pause = min(left, _TICK_SECONDS, self.functions.shortest_interval)
            list(waiting.stream([self._reader], self._serve_and_keep, self._life, pause))
            if is_last:
                break
        return super().wait(None if timeout is None else max(end - time.monotonic(), 0))

    def serve(self) -> bool:
        """For an owner that reads no events: do what is due, and say whether tracing goes on."""
        if self._reader and self._reader.read() and not self._has_warned:
            self._has_warned = True
            remedy = "a function under @at_event gets them, and `bpfload run` prints them"
            warnings.warn(f"the script's events go nowhere: {remedy}", BpfWarning, stacklevel=2)
        return not self._life.stopped

    def finish(self) -> None:
        """Detach, deal with all that is left in the buffer, and run the functions for the end."""
        self.detach()
        with self._serving:
            try:
                while self._reader and self._reader.pending():
                    self._serve_and_keep(self._reader)
            finally:  # also if nobody reads what is printed
                self.run.expect_changes()
                self.functions.end()

    def mishaps(self) -> list[Gap]:
        """Give what has gone wrong in the handlers since they were attached."""
        return mishaps_in(self.plan.spec, self._mishap_counts())

    def close(self) -> None:
        reader = self._reader
        try:
            if reader and not self._is_closing:
                self._is_closing = True
                self.finish()
        finally:
            super().close()

    def _connect(self) -> None:
        script = self.plan.spec.script
        assert isinstance(script, CompiledScript)
        self.run = ScriptRun(script.inventory, self._loader.files, wait_for_programs)
        self._owned.callback(self.run.close)
        if self.run.stacks:
            from bpfload.kernel.python_ring import PythonRing

            if news := PythonRing.of(self):  # a script may take only symbols, or kernel stacks
                self.run.stacks.resolver.follow_python(news)
        self._owned.enter_context(script.script.importable())
        self.functions = PlainFunctions(
            script.script.functions,
            self.run,
            script.inventory,
            self.variables,
            lambda events: self.take_events(events),
        )
        self._serving, self._kept = threading.RLock(), list[Record]()
        self.take_events: Callable[[list[Record]], None] = self._keep
        self._kept_bytes = 0
        self._older_bytes = 0  # left of what the ring held when the round of stacks began
        maps: Named[Any] = Named("map")
        hidden = {name for name in self.plan.spec.maps if "." in name}  # the compiler's own
        hidden.discard(EMITTED)  # a recording connects it
        maps.update({n: each for n, each in self.maps.items() if n not in hidden} | self.run.maps)
        self.maps = maps
        ring = maps[EVENTS]
        self._messages = _Messages(ring, self._serve)
        size = self.run.longest_record  # which decides how much a spool holds
        self._reader = Reader(EVENTS, self._messages, self._life, None, convert=bytes, size=size)
        self._readers[ring.id] = self._reader
        self._owned.callback(self._reader.close)

    def _mishap_counts(self) -> bytes:
        return self._loader.files[MISHAPS].lookup(bytes(4)) or b""

    def _keep(self, events: list[Record]) -> None:
        self._kept += events
        self._kept_bytes += sum(len(event._data) + _EVENT_OVERHEAD for event in events)

    def _serve_and_keep(self, reader: Reader) -> list[Any]:
        """Leave the events for whoever reads them later, with those of a loop that broke off."""
        with self._serving:
            before, self._keeps = self._keeps, True
            try:
                return reader._take()
            finally:
                self._keeps = before

    def _do_what_is_due(self) -> None:
        if self._life.attached:
            self.functions.run_due()
        if self.run.wants_to_stop:
            self.run.wants_to_stop = False
            self.detach()

    def _forget_old_stacks(self, decoded: list[bytes]) -> None:
        if not (stacks := self.run.stacks):
            return
        self._older_bytes -= sum(map(len, decoded)) + _RECORD_HEADER * len(decoded)
        if stacks.is_round_over and self._older_bytes <= 0:
            stacks.start_round(self.run.meet_stacks_in_maps)
            self._older_bytes = sum(ring.pending() for ring in self._messages.rings)

    def _serve(self, take: Callable[[], list[bytes]]) -> list[Record]:
        with self._serving:
            if self.run.stacks:
                self.run.stacks.keep_up()
            self.run.expect_changes()
            is_full = self._kept_bytes > _MOST_KEPT_BYTES and self._life.attached
            self.functions.deliver(records := [] if is_full else take(), self._do_what_is_due)
            self._forget_old_stacks(records)
            # At the end, a reader that gets no event must not take the buffer for empty.
            for _ in range(_MOST_BATCHES if records and self._life.over() else 0):
                if self._kept or not (more := take()):
                    break
                self.functions.deliver(more, self._do_what_is_due)
            if asks_to_stop(self.plan.spec, self._mishap_counts):
                self.run.wants_to_stop = True
            self._do_what_is_due()
            sys.stdout.flush()
            if self._kept and not self._keeps:
                events, self._kept, self._kept_bytes = self._kept, [], 0
                return events
        if self._reader and (is_full or 0 < len(records) < _FEW_RECORDS):
            time.sleep(self._reader.nap)  # as a reader does after events, to save wake-ups
        return []

    @contextmanager
    def _attaching(self, processes: Sequence[Process]) -> Iterator[None]:
        self.functions.start()
        is_first = not self._life.attached
        if self.run.stacks and (self._scope or is_first):
            from bpfload.kernel.events.mappings import MappingWatcher

            resolver, pid = self.run.stacks.resolver, processes[-1].pid if self._scope else None
            resolver.follow(MappingWatcher(resolver.symbolizer, pid, inherit=self._inherit))
        with super()._attaching(processes):
            yield
        self.functions.begin_intervals()
