"""The end of tracing: when it is due, detaching on time, and the exit status that follows."""

from __future__ import annotations

import argparse
import math
import os
import select
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from bpfload.cli.output import warn
from bpfload.errors import BpfWarning, KernelError
from bpfload.kernel.attach.gaps import Gap

if TYPE_CHECKING:
    from bpfload.kernel.runtime.process import Process

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Ctrl-C reaches the command too. This is how long it gets to end, so that its status is ours.
_GRACE_SECONDS = 0.3
_TICK_SECONDS = 0.05
_PIDS_SHOWN = 5


class Tracing(Protocol):
    """What is to end, such as a Session. `detach` and `survivors` are called by another thread."""

    def detach(self) -> None: ...
    def survivors(self) -> list[int]: ...
    def outlast_descendants(self) -> None: ...


class Ending:
    """Detaches from a thread of its own, as the main one may be waiting for a reader of our output.

    Ctrl-C, SIGTERM and SIGHUP end tracing, and the results are still printed whole. A second signal
    ends bpfload at once. Enter it last, so that after a failure it detaches before files close.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.due = False  # true from just before the detach
        self.gaps: list[Gap] = []  # whole once `stop` has returned
        self._args, self._signal = args, 0
        self._process: Process | None = None
        self._orders = SimpleQueue[Callable[[], None]]()
        self._thread = threading.Thread(target=lambda: self._orders.get()(), daemon=True)
        self._failure: BaseException | None = None

    def __enter__(self) -> Ending:
        with ExitStack() as owned:
            self._woken, self._wake = os.pipe()
            owned.callback(os.close, self._woken)
            owned.callback(os.close, self._wake)
            # nohup is respected. But a script's `bpfload ... &` ignores SIGINT, and then sends it.
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in _SIGNALS:
                if not (under_nohup and number == signal.SIGHUP):
                    owned.callback(signal.signal, number, signal.signal(number, self._interrupt))
            try:
                self._thread.start()
            except RuntimeError:
                raise KernelError("cannot start a thread", remedy="a higher `ulimit -u`") from None
            self._owned = owned.pop_all()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # Once `head` has had enough, nobody cares what the rest of the results would have lacked.
        if isinstance(error, BrokenPipeError):
            warnings.simplefilter("ignore", BpfWarning)
        with self._owned:
            self.stop()

    def watch(
        self,
        tracing: Tracing,
        process: Process | None,
        seconds: float | None = None,
        enough: Callable[[], bool] = bool,
    ) -> None:
        """Detach when `process` exits, after `seconds`, once there is `enough`, or on a signal.

        Call it as soon as tracing has begun, before anything is written.
        """
        self._process = process
        if self._args.wait_all:
            tracing.outlast_descendants()
        deadline = time.monotonic() + (seconds or math.inf)
        self._orders.put(partial(self._end, tracing, deadline, enough))

    def stop(self) -> None:
        """Detach now, unless that is done, and wait for it."""
        if self._thread.is_alive():
            self._orders.put(lambda: None)  # in case nothing is watched
            os.write(self._wake, b"!")
            self._thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def exit_status(self) -> int:
        """The command's status, as a shell gives it. Call it once the results are written."""
        self.stop()
        for gap in self.gaps:
            warn(gap.message)
        process = self._process
        if process is None or not self._args.command:
            return 0
        status = process.wait(_GRACE_SECONDS) if self._signal else process.poll()
        if status is not None:
            return 128 - status if status < 0 else status
        if self._signal:
            warn(f"process {process.pid} runs on, untraced")
            return 128 + self._signal
        process.send_signal(signal.SIGTERM)  # its time is up, or there were enough events
        process.wait(_GRACE_SECONDS)
        return 0

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        signal.signal(number, signal.SIG_DFL)
        with suppress(OSError):
            os.write(self._wake, b"!")

    def _end(self, tracing: Tracing, deadline: float, enough: Callable[[], bool]) -> None:
        try:
            try:
                # Look first: one that ended while we detach would have lost its last hits unseen.
                if self._wait(deadline, enough) and (pids := tracing.survivors()):
                    self.gaps.append(left_running(pids))
            finally:
                self.due = True
                tracing.detach()
        except BaseException as error:
            self._failure = error

    def _wait(self, deadline: float, enough: Callable[[], bool]) -> bool:
        """True if tracing ends because the process has."""
        waiter = select.poll()
        waiter.register(self._woken, select.POLLIN)
        exit_fd = self._process.fileno() if self._process and not self._args.wait_all else None
        if exit_fd is not None:
            waiter.register(exit_fd, select.POLLIN)
        while not enough() and (left := deadline - time.monotonic()) > 0:
            if ready := dict(waiter.poll(1000 * min(left, _TICK_SECONDS))):
                return exit_fd in ready
        return False


def left_running(pids: list[int]) -> Gap:
    listed = ", ".join(map(str, pids[:_PIDS_SHOWN])) + (", ..." if pids[_PIDS_SHOWN:] else "")
    who, them = (f"{len(pids)} processes run", "them") if pids[1:] else ("1 process runs", "it")
    message = f"the target has exited, but {who} on, untraced ({listed}); --wait-all follows {them}"
    return Gap("left_running", message)
