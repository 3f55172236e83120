"""The processes that a session waits for."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable

from bpfload.errors import KernelError
from bpfload.kernel.events import waiting
from bpfload.kernel.runtime.process import Process


class Lifetime:
    """Tells readers when no more events are to be expected."""

    def __init__(self) -> None:
        self.processes: list[Process] = []  # those that were spawned or followed
        self.marked: Callable[[], set[int]] = set  # every traced process, where that is known
        self.attached = self.stopped = False
        self.outlasts = False  # does it last until the descendants have ended too?
        self._survivor: Process | None = None

    def over(self) -> bool:
        return self.stopped or (bool(self.processes) and not self.fds())

    def fds(self) -> list[int]:
        if self.stopped:
            return []
        running = [process.fileno() for process in self.processes if process.poll() is None]
        return running or (self._await_survivor() if self.outlasts else [])

    def wait(self, timeout: float | None) -> int | None:
        """Give the last process's exit status, or None after the timeout."""
        if not (processes := self.processes):
            waiting.idle(self, timeout)
            return None
        end = None if timeout is None else time.monotonic() + timeout
        statuses = [p.wait(None if end is None else end - time.monotonic()) for p in processes]
        if None not in statuses and self.outlasts:
            waiting.idle(self, end and end - time.monotonic())
            if not self.over():
                return None
        return None if None in statuses else statuses[-1]

    def survivors(self) -> list[int]:
        own = {process.pid for process in self.processes if process.poll() is None}
        seen = None
        # One that forks and exits while we look leaves a child that only the next look finds.
        while seen != (marked := self.marked() - own):
            if running := sorted(filter(_runs, marked)):
                return running
            seen = marked
        return []

    def close(self) -> None:
        self.marked = set
        self._forget_survivor()

    def _await_survivor(self) -> list[int]:
        """It is enough to wait for one at a time."""
        while not self._survivor or self._survivor.poll() is not None:
            self._forget_survivor()
            if not (pids := self.survivors()):
                return []
            self._survivor = _opened(pids[0])
        return [self._survivor.fileno()]

    def _forget_survivor(self) -> None:
        survivor, self._survivor = self._survivor, None
        if survivor:
            survivor.close()


def _opened(pid: int) -> Process | None:
    try:
        return Process(pid)
    except KernelError as error:
        if error.errno not in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
            raise
        return None


def _runs(pid: int) -> bool:
    if not (process := _opened(pid)):
        return False
    with process:
        return process.poll() is None
