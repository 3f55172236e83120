"""Whom to trace: a command, a running process, a cgroup or every task."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from bpfload.errors import UsageError
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.kernel.runtime.process import Process
    from bpfload.planner.plan import Scope

Path = str | os.PathLike[str]


class Tracing(Protocol):
    """A tool, such as a Tracer. The three ways to start return once everything is attached."""

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Process: ...
    def follow(self, pid: int, *, inherit: bool = True) -> Process: ...
    def attach(self) -> None: ...
    def stop(self) -> None: ...
    def outlast_descendants(self) -> None: ...


class Tracee(NamedTuple):
    """A command's TARGET, as one value.

    With `cgroup` or `system_wide`, a `command` or a `pid` only says how long tracing lasts.
    """

    command: Sequence[Path] = ()
    pid: int | None = None
    cgroup: Path | None = None
    system_wide: bool = False
    inherit: bool = True  # whether descendants are traced too
    wait_all: bool = False  # whether tracing lasts until they have exited too
    user: str | None = None  # who runs the command

    @property
    def scope(self) -> Scope:
        return scope_of(self.system_wide, self.cgroup)

    def start(self, tool: Tracing) -> Process | None:
        """Attach the tool, and give the process whose exit ends tracing, if there is one."""
        if self.wait_all:
            tool.outlast_descendants()
        if self.command:
            return tool.spawn(self.command, inherit=self.inherit, user=self.user)
        if self.pid:
            return tool.follow(self.pid, inherit=self.inherit)
        tool.attach()
        return None


def scope_of(system_wide: bool, cgroup: Path | None) -> Scope:
    """The guard that these two options, which every tool has, ask for."""
    if system_wide and cgroup:
        raise UsageError("system_wide and cgroup contradict each other", remedy="give one")
    return "all" if system_wide else "cgroup" if cgroup else "process"
