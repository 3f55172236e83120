"""What the tools that own a session have in common: how they start, stop and close."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from bpfload.errors import UsageError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.ending import left_running
from bpfload.kernel.linux.fd import Closeable
from bpfload.kernel.runtime.process import Command, Process
from bpfload.kernel.tracee import Path

if TYPE_CHECKING:
    from bpfload.kernel.session import Session


class Tool(Closeable):
    """A subclass loads `_session`, and leaves it to `_owned` with all else that must be closed."""

    _session: Session

    def __init__(self) -> None:
        self._owned = ExitStack()
        self._processes: list[Process] = []
        self._attached = self._stopped = self._outlasts = False
        self._stopping = threading.RLock()

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        """Run a command, traced from its execve on. The options are those of `Session.spawn`."""
        with self._attaching():
            command = self._session.hold(argv, inherit=inherit, **options)
            self._adopt(command, inherit)
        command.release()
        return command

    def follow(self, pid: int, *, inherit: bool = True) -> Process:
        """Trace a running process, its threads and, with `inherit`, its descendants."""
        with self._attaching():
            process = self._session.follow(pid, inherit=inherit)
            self._adopt(process, inherit)
        return process

    def attach(self) -> None:
        """Start with no process, as is possible with `system_wide` or a `cgroup`."""
        with self._attaching():
            self._session.attach()
            if self._session.plan.scope == "process":  # none of its programs is guarded
                self._watch_mappings(None, True)
            self._on_attached(None, True)

    def stop(self) -> None:
        """Trace no more. Iteration ends once it has given what was traced until now.

        Any thread may call this.
        """
        with self._stopping:
            try:
                # Look first: one that ends while we detach would lose its last hits unseen.
                if self._attached and self._has_ended() and (pids := self.survivors()):
                    self._session.gaps.append(left_running(pids))
            finally:
                try:
                    if self._is_loaded:
                        self._session.detach()
                finally:
                    self._attached, self._stopped = False, True

    def survivors(self) -> list[int]:
        """Give the pids of the traced descendants that still run, also after `stop`."""
        return self._session.survivors() if self._is_loaded else []

    def outlast_descendants(self) -> None:
        """Let iteration go on until every traced descendant has ended too."""
        self._outlasts = True
        if self._attached:
            self._session.outlast_descendants()

    @property
    def gaps(self) -> list[Gap]:
        """The reasons why results may be short, as in a session. It is whole after `stop`."""
        return self._session.gaps if self._is_loaded else []

    def close(self) -> None:
        """Free everything. A traced process runs on."""
        with self._owned:
            self.stop()

    @property
    def _is_loaded(self) -> bool:
        """A tool may leave loading until it knows whom it traces."""
        return True

    def _watch_mappings(self, pid: int | None, inherit: bool) -> None:
        """A tool that names stacks follows what this process maps, or with None what all do."""

    def _on_attached(self, process: Process | None, inherit: bool) -> None:
        """The session is attached, for this process if there is one. A command is still held."""

    @contextmanager
    def _attaching(self) -> Iterator[None]:
        if self._stopped:
            raise UsageError(
                f"this {type(self).__name__.lower()} has stopped", remedy="make another"
            )
        if not self._attached and self._session.plan.scope != "process":
            self._watch_mappings(None, True)
        if self._outlasts:
            self._session.outlast_descendants()
        yield
        self._attached = True

    def _adopt(self, process: Process, inherit: bool) -> None:
        self._processes.append(process)
        if self._session.plan.scope == "process":
            self._watch_mappings(process.pid, inherit)
        self._on_attached(process, inherit)

    def _check_started(self) -> None:
        if not (self._attached or self._stopped):
            raise UsageError("nothing is being traced", remedy="spawn, follow or attach first")

    def _has_ended(self) -> bool:
        """Whether there were processes to wait for, and all of them have exited."""
        return bool(self._processes) and self._session.wait(0) is not None
