"""The end of tracing: when it is due, detaching on time, and the exit status that follows."""

from __future__ import annotations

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

from bpfload.errors import BpfWarning, KernelError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.runtime.process import Process
from bpfload.kernel.tracee import Tracee, Tracing

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Ctrl-C reaches the command too. This is how long it gets to end, so that its status is ours.
_GRACE_SECONDS = 0.3
_TICK_SECONDS = 0.05
_PIDS_SHOWN = 5


class Ending:
    """Starts a tool on a tracee, and stops it when the tracee exits, or after `duration` seconds.

    It stops the tool from a thread of its own, as the caller may be waiting for a reader of its
    output. Enter it last, so that after a failure it detaches before files close.

    With `signals`, which is for a program's main thread, Ctrl-C, SIGTERM and SIGHUP end tracing,
    and the results can still be printed whole. A second signal ends the program at once.
    """

    def __init__(
        self, tracee: Tracee, duration: float | None = None, *, signals: bool = False
    ) -> None:
        self._tracee, self._duration = tracee, duration or math.inf
        self._takes_signals, self._signal = signals, 0
        self._pid = os.getpid()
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
            for number in _SIGNALS if self._takes_signals else ():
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
        if self._takes_signals and isinstance(error, BrokenPipeError):
            warnings.simplefilter("ignore", BpfWarning)
        with self._owned:
            self.stop()

    def start(self, tool: Tracing, enough: Callable[[], bool] = bool) -> Process | None:
        """Begin tracing. It also ends once `enough()` holds, which another thread will ask."""
        self._process = self._tracee.start(tool)
        self._orders.put(partial(self._end, tool, time.monotonic() + self._duration, enough))
        return self._process

    def stop(self) -> None:
        """Detach now, unless that is done, and wait for it."""
        if self._thread.is_alive():
            self._orders.put(lambda: None)  # in case nothing was started
            os.write(self._wake, b"!")
            self._thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def exit_status(self) -> int:
        """The command's status, as a shell gives it. Call it once the results are written."""
        self.stop()
        process = self._process
        if process is None or not self._tracee.command:
            return 0
        status = process.wait(_GRACE_SECONDS) if self._signal else process.poll()
        if status is not None:
            return 128 - status if status < 0 else status
        if self._signal:
            warnings.warn(f"process {process.pid} runs on, untraced", BpfWarning, stacklevel=2)
            return 128 + self._signal
        process.send_signal(signal.SIGTERM)  # its time is up, or there were enough events
        process.wait(_GRACE_SECONDS)
        return 0

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != self._pid:  # a child that a script has forked, and that shares our pipe
            signal.raise_signal(number)
        with suppress(OSError):
            os.write(self._wake, b"!")

    def _end(self, tool: Tracing, deadline: float, enough: Callable[[], bool]) -> None:
        try:
            try:
                self._wait(deadline, enough)
            finally:
                tool.stop()
        except BaseException as error:
            self._failure = error

    def _wait(self, deadline: float, enough: Callable[[], bool]) -> None:
        waiter = select.poll()
        waiter.register(self._woken, select.POLLIN)
        if self._process and not self._tracee.wait_all:
            waiter.register(self._process, select.POLLIN)
        while not enough() and (left := deadline - time.monotonic()) > 0:
            if waiter.poll(1000 * min(left, _TICK_SECONDS)):
                return


def left_running(pids: list[int]) -> Gap:
    listed = ", ".join(map(str, pids[:_PIDS_SHOWN])) + (", ..." if pids[_PIDS_SHOWN:] else "")
    who, them = (f"{len(pids)} processes run", "them") if pids[1:] else ("1 process runs", "it")
    message = f"the target has exited, but {who} on, untraced ({listed}); --wait-all follows {them}"
    return Gap("left_running", message)
