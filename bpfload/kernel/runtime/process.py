"""Traced processes: one that was running already, or a command that we start and hold."""

from __future__ import annotations

import errno
import os
import select
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from bpfload.errors import KernelError, UsageError
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Closeable, Fd, pipe
from bpfload.kernel.linux.refusals import explained, refusal
from bpfload.kernel.runtime import child

_NOT_A_PROCESS = ("that is a thread, not a process", "the Tgid in its /proc/ID/status")
_PID_HINTS = {
    errno.ESRCH: ("there is no such process", "a pid as this pid namespace numbers it"),
    errno.EINVAL: _NOT_A_PROCESS,
    errno.ENOENT: _NOT_A_PROCESS,
}
_START_HINTS = {
    errno.ENOENT: ("it, its interpreter or the working folder is missing", "check the path"),
    errno.EACCES: ("it is not executable, or not for this user", "check its permissions"),
    errno.ENOEXEC: ("it is not a program for this machine", "a #! line, if it is a script"),
    errno.EPERM: ("this process may not become that user", "run as root (sudo)"),
}


class HasFileno(Protocol):
    def fileno(self) -> int: ...


class Process(Closeable):
    """Held by a pidfd, so a reused pid is never mistaken for it."""

    def __init__(self, pid: int) -> None:
        if not 0 < pid < 1 << 31:
            raise UsageError(f"{pid} is not a process id")
        self.pid = pid
        self.returncode: int | None = None
        self._reaping = threading.Lock()  # only the first thread to ask can learn the status
        with explained(f"cannot follow process {pid}", _PID_HINTS):
            self._fd = Fd(syscall.invoke("pidfd_open", pid, 0), f"process {pid}")

    def fileno(self) -> int:
        """Readable once the process has exited."""
        return self._fd.fileno()

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, or minus the fatal signal; None if it is still running."""
        if self.returncode is None:
            waiter = select.poll()
            waiter.register(self.fileno(), select.POLLIN)
            if waiter.poll(None if timeout is None else 1000 * max(timeout, 0)):
                with self._reaping:
                    if self.returncode is None:
                        self.returncode = self._reap()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                syscall.invoke("pidfd_send_signal", self.fileno(), number, None, 0)

    def close(self) -> None:
        """Let go of the process, which runs on."""
        if not self._fd.closed:
            with self._fd:
                self.poll()

    def _reap(self) -> int:
        return 0  # only its parent can learn the status


class Command(Process):
    """A child that waits just before its execve until `release`. If we die first, it exits."""

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        user: str | int | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        stdin: HasFileno | int | None = None,
        stdout: HasFileno | int | None = None,
        stderr: HasFileno | int | None = None,
        marker: child.Marker | None = None,
    ) -> None:
        streams = [
            s if s is None or isinstance(s, int) else s.fileno() for s in (stdin, stdout, stderr)
        ]
        launch = child.prepare(argv, user, env, cwd, streams)
        self._failure = f"cannot run {os.fspath(argv[0])!r}"
        with ExitStack() as undo:
            with explained(self._failure), ExitStack() as theirs:
                gate, self._gate = pipe(theirs, undo)
                self._report, report = pipe(undo, theirs)
                pid = child.fork(launch, gate.fileno(), report.fileno(), marker, undo)
            super().__init__(pid)
            undo.callback(self._fd.close)
            self._check(os.read(self._report.fileno(), child.REPORT_SIZE) or child.DIED)
            undo.pop_all()

    @property
    def held(self) -> bool:
        return not self._gate.closed

    def release(self) -> None:
        """Let it run. This returns once its execve has succeeded."""
        if self.held:
            with self._report, self._gate, suppress(BrokenPipeError):
                os.write(self._gate.fileno(), b"!")
                if report := os.read(self._report.fileno(), child.REPORT_SIZE):
                    self.wait()
                    self._check(report)

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and self._fd.closed:
            # It has outlived its session. Until we reap it, the pid stays its own.
            with Process(self.pid) as again:
                if again.wait(timeout) is not None:
                    self.returncode = self._reap()
            return self.returncode
        return super().wait(timeout)

    def close(self) -> None:
        """A command that is still held never runs; one that is running runs on."""
        if self.held:
            with self._report, self._gate:
                if self.poll() is None:  # the pid is its own until we reap it
                    os.kill(self.pid, signal.SIGKILL)
                self.wait()
        super().close()

    def _check(self, report: bytes) -> None:
        if report == child.DIED:
            raise KernelError(self._failure, "the child process died before it could start")
        if code := int.from_bytes(report, "little"):
            raise refusal(self._failure, OSError(code, os.strerror(code)), _START_HINTS)

    def _reap(self) -> int:
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored, so the kernel has discarded the status
            return 0
