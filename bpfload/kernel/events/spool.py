"""Empties a ring buffer from a thread whenever its reader falls behind, or must wait for a CPU."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack, closing, suppress

from bpfload._native import Ring
from bpfload.errors import KernelError
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.ring import map_ring

_GROWTH = 256  # a spool holds this many times its ring, within the bounds below
_LEAST_BYTES, _MOST_BYTES = 2 << 20, 256 << 20
_MOST_RECORDS = 1 << 20  # they are all still to be printed when tracing ends
_RECORD_HEADER, _USUAL_RECORD = 8, 56
_SHORTEST_NAP = 50e-6


def spool_size(ring_size: int, record_size: int) -> int:
    """In bytes; 0 if the ring is as large itself. A `record_size` of 0 means that it varies."""
    backlog = _MOST_RECORDS * (_RECORD_HEADER + (record_size or _USUAL_RECORD))
    wanted = max(min(_GROWTH * ring_size, backlog, _MOST_BYTES), _LEAST_BYTES)
    size = 1 << (wanted - 1).bit_length()
    return size if size > ring_size else 0


class Spool:
    """A ring in our own memory. It takes up only as much of that as waits in it."""

    def __init__(self, source: Ring, source_fd: int, size: int, nap: float) -> None:
        self._source = source
        with ExitStack() as owned, explained("cannot read ahead"):
            self.ring = owned.enter_context(closing(map_ring(-1, size, is_perf=False)))
            self._ready, stop = (owned.enter_context(_event()) for _ in range(2))
            fds = (source_fd, self._ready.fileno(), stop.fileno())
            thread = threading.Thread(target=self._relay, args=(fds, nap), daemon=True)
            try:
                thread.start()
            except RuntimeError:
                raise KernelError("cannot start a thread", remedy="a higher `ulimit -u`") from None
            owned.callback(_stop, thread, stop)
            self._owned = owned.pop_all()

    def fileno(self) -> int:
        return self._ready.fileno()

    def before_reading(self) -> Ring:
        """Make `fileno` unreadable until more records wait, and give the spool's ring."""
        with suppress(BlockingIOError):
            os.eventfd_read(self._ready.fileno())
        return self.ring

    def close(self) -> None:
        self._owned.close()

    def _relay(self, fds: tuple[int, int, int], nap: float) -> None:
        # On a busy machine an ordinary thread waits for a CPU for longer than a ring lasts.
        # This one only copies, and sleeps after each turn.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        self._source.relay(self.ring, *fds, int(1e9 * max(nap, _SHORTEST_NAP)))


def _event() -> Fd:
    return Fd(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "an eventfd")


def _stop(thread: threading.Thread, stop: Fd) -> None:
    if thread.is_alive():  # in a forked child it is not, and the parent's must go on
        os.eventfd_write(stop.fileno(), 1)
        thread.join()
