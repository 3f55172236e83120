"""The run of a request: when its probes are loaded, and how their results are read."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from bpfload.errors import BpfWarning, KernelError, UsageError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.sites import SiteRefused
from bpfload.kernel.command_files import files_of, program_of
from bpfload.kernel.runtime.process import Command, Process
from bpfload.kernel.tool import Tool
from bpfload.kernel.tracee import Path
from bpfload.lang.model import listed
from bpfload.planner.plan import Scope
from bpfload.query.hits import Hits
from bpfload.query.loaded import LoadedRequest
from bpfload.query.program import SiteCoder
from bpfload.query.request import BoundSite, Request
from bpfload.query.rows import lost_gap, untested_gap
from bpfload.sites import linking
from bpfload.sites.binaries import find_binary
from bpfload.sites.default_binary import needs_binary, warn_of_namesakes, with_binary
from bpfload.target import Target

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
_TICK_SECONDS = 0.1


class RequestTool(Tool, Generic[T]):
    """A tool whose probes are a request's. A subclass makes its results, T, of their hits."""

    def __init__(
        self,
        request: Request,
        target: Target,
        scope: Scope = "process",
        cgroup: Path | None = None,
        partial: bool = False,
    ) -> None:
        super().__init__()
        self.request, self._target = request, target
        self._scope, self._cgroup, self._partial = scope, cgroup, partial
        self._loaded: LoadedRequest | None = None
        self._unread = deque[T]()
        self._queue, self._reader = threading.RLock(), threading.RLock()  # see _reading
        self._final_losses: tuple[int, int] | None = None  # once stopped: lost, and untested
        self._warned: dict[str, int | None] = {}  # the count last told, by the gap's kind
        if target.pid is not None:
            self._load(target, linking.files_of_process(target.pid))
        elif not any(needs_binary(probe, target) for probe in request.probes):
            self._load(target, ())

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        program = self.load_for(argv, options.get("env"), options.get("cwd"))
        if self._loaded and program:
            warn_of_namesakes(self._loaded.request.probes, self._target, program)
        return super().spawn(argv, inherit=inherit, **options)

    def follow(self, pid: int, *, inherit: bool = True) -> Process:
        if not (self._attached or self._stopped) and self._target.pid is None:
            with Process(pid):  # which refuses what is no process
                self._load_as_seen_by(pid)
        if self._loaded and (files := linking.files_of_process(pid)):
            warn_of_namesakes(self._loaded.request.probes, self._target, files[0])
        return super().follow(pid, inherit=inherit)

    def attach(self) -> None:
        self.load_for(())
        super().attach()

    def load_for(
        self, argv: Sequence[Path], env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> str | None:
        """Load what had to wait until the command was known, and give the program that it runs.

        `spawn` does this by itself.
        """
        if not (self._loaded or self._stopped):
            self._load(self._target, files_of(argv, env, cwd) if argv else [])
        return program_of(argv, env, cwd)[1] if argv else None

    def __iter__(self) -> Iterator[T]:
        """Give each hit, until tracing ends. A loop that breaks off loses none."""
        for _ in self._arrivals():
            self._warn_of_news()
            yield from taken(self._unread)
        self._warn_of_losses()

    def __next__(self) -> T:
        return next(iter(self))

    async def __aiter__(self) -> AsyncIterator[T]:
        async for hit in as_they_come(self._arrivals(), self._unread, self._warn_of_news):
            yield hit
        self._warn_of_losses()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)  # detaching makes the kernel wait

    def batches(self, duration: float | None = None) -> Iterator[list[T]]:
        """Give lists of hits, until tracing ends or for `duration`. An empty list marks time."""
        for _ in self._arrivals(duration):
            yield _all_taken(self._unread)
        self._warn_of_losses()

    def read(self) -> list[T]:
        """Give the hits that have happened and were not read yet, without waiting for more."""
        self._catch_up()
        return _all_taken(self._unread)

    def wait(self, timeout: float | None = None) -> int | None:
        """Keep the hits in memory, or count them, until tracing ends or for `timeout` seconds.

        Gives the process's status as `Session.wait` does, and None while it runs.
        """
        for _ in self._arrivals(timeout):
            pass
        self._warn_of_losses()
        return self._processes[-1].returncode if self._processes else None

    @property
    def places(self) -> Sequence[BoundSite]:
        return self._loaded.places if self._loaded else ()

    @property
    def lost(self) -> int:
        """How many hits so far have found no room in the buffer or the table."""
        return self._lost_and_untested()[0]

    @property
    def untested(self) -> int:
        """How many hits so far were dropped because their condition was neither true nor false."""
        return self._lost_and_untested()[1]

    @property
    def gaps(self) -> list[Gap]:
        """Every reason why results may be short, lost hits included. It is whole after `stop`."""
        return [*self._losses(), *super().gaps]

    def has_enough(self) -> bool:
        """Tell whether `max_hits` have happened, read or not. Any thread may ask."""
        with self._stopping:
            return self._stopped or bool(self._loaded and self._loaded.has_enough())

    def stop(self) -> None:
        with self._stopping:
            try:
                super().stop()
            finally:
                with self._reading():
                    if (loaded := self._loaded) and not self._final_losses:
                        self._empty_buffers(loaded)
                        self._finish(loaded)
                        self._final_losses = loaded.lost(), loaded.untested()

    def close(self) -> None:
        super().close()
        self._warn_of_losses()

    @property
    def _is_loaded(self) -> bool:
        return self._loaded is not None

    def _results(self, hits: Hits) -> Iterable[T]:
        """Called at least at each tick, by one thread at a time."""
        raise NotImplementedError

    def _coder(self, files: Sequence[str]) -> SiteCoder | None:
        return None

    def _begin(self, loaded: LoadedRequest) -> None:
        """The probes have been attached."""

    def _finish(self, loaded: LoadedRequest) -> None:
        """They have been detached, and every hit has been taken."""

    def _load(self, target: Target, files: Sequence[str]) -> None:
        probes = [with_binary(probe, target, files) for probe in self.request.probes]
        request = self.request._replace(probes=probes)
        coder = self._coder(files)
        loaded = LoadedRequest(request, target, self._scope, self._cgroup, self._partial, coder)
        self._owned.close()
        self._owned.callback(loaded.close)
        self._target, self._loaded, self._session = target, loaded, loaded.session

    def _load_as_seen_by(self, pid: int) -> None:
        """A process in a container, or with a library of its own, means other files by a name."""
        ours, theirs = self._target, copy.copy(self._target)
        theirs.pid = pid
        names = {probe.binary for probe in self.request.probes if probe.binary}
        if not self._loaded or not all(
            os.path.samefile(find_binary(name, ours), find_binary(name, theirs)) for name in names
        ):
            self._load(theirs, linking.files_of_process(pid))

    @contextmanager
    def _attaching(self) -> Iterator[None]:
        is_first = not self._attached
        try:
            with super()._attaching():
                yield
        except KernelError as error:
            error.where.clear()  # the generated program's names mean nothing to the user
            if isinstance(error, SiteRefused) and len(self.places) > 1 and not self._partial:
                error.remedy = "; or ".join(filter(None, (error.remedy, "--partial")))
            raise
        if is_first:
            self._begin(self._started())
        skipped: dict[str, dict[str, None]] = {}
        for site in self._session.sites if is_first else ():
            if refusal := site.error:
                label = site.site.label if site.site else site.place
                skipped.setdefault(refusal.cause or refusal.what, {})[label] = None
        for cause, labels in skipped.items():
            warnings.warn(f"skipped {listed([*labels])}: {cause}", BpfWarning, stacklevel=4)

    def _watch_mappings(self, pid: int | None, inherit: bool) -> None:
        if self._loaded:
            with self._reading():
                self._loaded.watch_mappings(pid, inherit)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Only one thread at a time may use the buffers and the tables.

        With one lock alone, a thread that iterates would take it again before any other could.
        """
        with self._queue:
            self._reader.acquire()
        try:
            yield
        finally:
            self._reader.release()

    def _started(self) -> LoadedRequest:
        self._check_started()
        if not self._loaded:
            raise UsageError("this query was stopped before it had started")
        return self._loaded

    def _arrivals(self, duration: float | None = None) -> Iterator[bool]:
        """Move hits to `_unread`, and pause after each batch, and at least at each tick."""
        loaded = self._started()
        stream = loaded.session.stream(loaded.readers, duration=duration, tick=_TICK_SECONDS)
        yield True
        while loaded.hits_left != 0:
            with self._reading():
                if self._final_losses or not (arrival := next(stream, None)):
                    break
                self._unread += self._results(loaded.take(arrival[1]))
            yield True
        with self._stopping:
            if self._stopped or loaded.hits_left == 0 or self._has_ended():
                self.stop()
        yield True

    def _catch_up(self) -> LoadedRequest:
        loaded = self._started()
        with self._reading():
            if not self._final_losses:
                self._empty_buffers(loaded)
        self._warn_of_losses()
        return loaded

    def _empty_buffers(self, loaded: LoadedRequest) -> None:
        for _, records in loaded.session.stream(loaded.readers, duration=0):
            self._unread += self._results(loaded.take(records))

    def _lost_and_untested(self) -> tuple[int, int]:
        with self._stopping:  # or another thread might close the maps
            if self._final_losses or not self._loaded:
                return self._final_losses or (0, 0)
            return self._loaded.lost(), self._loaded.untested()

    def _losses(self) -> list[Gap]:
        counts = zip((lost_gap, untested_gap), self._lost_and_untested(), strict=True)
        return [gap_of(self.request, count) for gap_of, count in counts if count]

    def _warn_of_losses(self, again: bool = True) -> None:
        """Without `again`, a kind of loss that has had a warning gets no other for now."""
        for gap in self._losses():
            if self._warned.get(gap.kind) != gap.count and (again or gap.kind not in self._warned):
                self._warned[gap.kind] = gap.count
                warnings.warn(gap.message, BpfWarning, stacklevel=3)

    def _warn_of_news(self) -> None:
        self._warn_of_losses(again=False)


def taken(waiting: deque[T]) -> Iterator[T]:
    take = waiting.popleft
    with suppress(IndexError):
        while True:
            yield take()


def _all_taken(waiting: deque[T]) -> list[T]:
    """As list(taken(waiting)), but no Python code runs for each item."""
    items: list[T] = []
    with suppress(IndexError):  # another thread has taken some
        items.extend(starmap(waiting.popleft, repeat((), len(waiting))))
    return items


async def as_they_come(
    pauses: Iterator[bool], waiting: deque[T], at_pause: Callable[[], object] = bool
) -> AsyncIterator[T]:
    """Waiting, unwinding and detaching all block. If we are cancelled, the items stay waiting."""
    import asyncio

    while await asyncio.to_thread(next, pauses, False):
        at_pause()
        for item in taken(waiting):
            yield item
