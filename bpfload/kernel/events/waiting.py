"""Waits on several buffers and processes at once.

A wake-up for each event costs more than the event. So after a read that found something we sleep
for a moment, and only an idle reader asks the kernel to wake it.
"""

from __future__ import annotations

import math
import select
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from typing import Protocol, TypeVar

# Programs can submit without a wake-up, and another thread can end the session.
_LONGEST_WAIT = 0.1
_SMALLEST_RECORD = 8
_UNFINISHED_RECORD_TRIES = 20
_BACKLOG = 1 << 16  # bytes left after a read, beyond which there is no time for a nap


class Source(Protocol):
    nap: float
    closed: bool

    def fileno(self) -> int: ...
    def pending(self) -> int: ...


class Lifespan(Protocol):
    def over(self) -> bool: ...
    def fds(self) -> list[int]:
        """Descriptors that become readable when `over` may have changed."""


S = TypeVar("S", bound=Source)
B = TypeVar("B", bound=Sized)
T = TypeVar("T")


def stream(
    sources: Sequence[S], read: Callable[[S], B], lifetime: Lifespan, duration: float | None = None
) -> Iterator[tuple[S, B]]:
    """Batches, until the lifetime or the duration is over and what was there by then is read."""
    deadline = math.inf if duration is None else time.monotonic() + duration
    while not _ended(sources, lifetime) and (started := time.monotonic()) < deadline:
        busy = False
        for source in sources:
            if len(batch := read(source)):
                busy = True
                yield source, batch
        now = time.monotonic()
        if busy and all(source.pending() < _BACKLOG for source in sources):
            time.sleep(max(0, started + min(source.nap for source in sources) - now))
        elif not busy:
            _wait(_fds(sources, lifetime), min(deadline - now, _LONGEST_WAIT))
    for source in sources:
        for batch in _rest(source, read):
            yield source, batch


def ticking(
    sources: Sequence[S],
    read: Callable[[S], list[T]],
    lifetime: Lifespan,
    duration: float | None,
    tick: float | None,
) -> Iterator[tuple[S | None, list[T]]]:
    """As `stream`, with (None, []) every `tick` seconds."""
    now = time.monotonic()
    end, next_tick = now + (math.inf if duration is None else duration), now
    while True:
        next_tick = max(next_tick + tick, time.monotonic()) if tick else math.inf
        yield from stream(sources, read, lifetime, min(end, next_tick) - time.monotonic())
        if end <= next_tick or (sources and all(source.closed for source in sources)):
            return
        if lifetime.over():
            yield from stream(sources, read, lifetime)
            return
        yield None, []


def idle(lifetime: Lifespan, duration: float | None) -> None:
    """Wait until the lifetime or the duration is over."""
    list(stream([], lambda _: (), lifetime, duration))


async def stream_async(source: S, read: Callable[[S], B], lifetime: Lifespan) -> AsyncIterator[B]:
    import asyncio

    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    while not _ended([source], lifetime):
        if len(batch := read(source)):
            yield batch
            await asyncio.sleep(0 if source.pending() > _BACKLOG else source.nap)
            continue
        # An epoll of our own, as a loop takes one waiter for each fd, and readers share processes.
        with select.epoll() as waiter:
            for fd in _fds([source], lifetime):
                waiter.register(fd, select.EPOLLIN)
            # Polling a perf ring clears its readiness, so an event just now has gone unnoticed.
            timer = loop.call_later(source.nap if source.pending() else _LONGEST_WAIT, ready.set)
            loop.add_reader(waiter.fileno(), ready.set)
            try:
                await ready.wait()
            finally:
                ready.clear()
                timer.cancel()
                loop.remove_reader(waiter.fileno())
    for batch in _rest(source, read):
        yield batch


def _ended(sources: Sequence[Source], lifetime: Lifespan) -> bool:
    return lifetime.over() or (bool(sources) and all(source.closed for source in sources))


def _fds(sources: Sequence[Source], lifetime: Lifespan) -> list[int]:
    return [source.fileno() for source in sources if not source.closed] + lifetime.fds()


def _wait(fds: Iterable[int], seconds: float) -> None:
    waiter = select.poll()
    for fd in fds:
        waiter.register(fd, select.POLLIN)
    waiter.poll(1000 * max(seconds, 0))


def _rest(source: S, read: Callable[[S], B]) -> Iterator[B]:
    """All that is in the buffer now. A process that outlives the command cannot prolong this."""
    most, tries = source.pending() // _SMALLEST_RECORD, _UNFINISHED_RECORD_TRIES
    if len(batch := read(source)):  # perhaps left over from a loop that broke off
        yield batch
    while most > 0 and tries and source.pending():
        if len(batch := read(source)):
            most -= len(batch)
            yield batch
        else:
            tries -= 1
            time.sleep(0.001)
