"""The run-time half of the process guard: who is marked in its table."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from bpfload import proc
from bpfload.errors import UnsupportedError, UsageError, VerifierError
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.sites import LoadedSite, attach_all
from bpfload.kernel.host import processes
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.programs import Program
from bpfload.lang.decoding import numbers
from bpfload.planner import trackers
from bpfload.planner.guard import INHERITED, OUTSIDE, RUNNING, SCOPE_MAP
from bpfload.planner.support import SupportProgram

_MAX_SCANS = 100


class ProcessScope:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._table = loader.files[SCOPE_MAP].memory()
        self._inherit: bool | None = None
        self._target, self._own_pid = loader.plan.target, None
        if proc.in_pid_namespace():
            self._own_pid = loader.load(trackers.own_pid(self._target).program)
        self._task_pids: Program | None = None
        self.links: list[Link] = []

    def track(self, inherit: bool) -> None:
        """Start to follow forks and execs."""
        if self._inherit is None:
            self._loader.maps[INHERITED.name][0] = 0xFF if inherit else 0
            attached = attach_all(self._trackers(), {}, None, partial=False)
            self.links, self._inherit = [site.link for site in attached if site.link], inherit
        elif inherit != self._inherit:
            raise UsageError("all processes of one session must agree in `inherit`")

    def own_mark(self) -> Callable[[int], None]:
        return partial(self._table.__setitem__, self._own_global_pid())

    def follow(self, pid: int) -> None:
        """Mark a running process and, if marks are inherited, the descendants that it has."""
        self._mark(pid)
        # One that forks before we mark it has an unmarked child, which the next scan finds.
        for _ in range(_MAX_SCANS if self._inherit else 0):
            with explained(f"cannot list the descendants of process {pid}"):
                family = processes.descendants(pid)
            if not sum(map(self._mark, family)):
                break

    def marked(self) -> set[int]:
        """The traced processes that /proc lists, among them those that wait to be reaped."""
        with explained("cannot list the processes"):
            indexes = {pid: self._global_pid(pid) for pid in processes.everybody()}
        return {pid for pid, index in indexes.items() if index and self._table[index] != OUTSIDE}

    def close(self) -> None:
        close_all(self.links)

    def _trackers(self) -> list[LoadedSite]:
        forks = []
        with suppress(VerifierError):  # some kernels refuse all programs that are typed by BTF
            forks = [self._site(fork) for fork in trackers.typed_forks(self._target)]
        if not forks:
            from bpfload.kernel.host import tracefs

            fields = tracefs.fields(*trackers.NEW_TASK)
            forks = [self._site(trackers.untyped_fork(self._target, fields))]
        return [*forks, self._site(trackers.exec_tracker(self._target))]

    def _site(self, support: SupportProgram) -> LoadedSite:
        assert support.point
        return LoadedSite(self._loader.load(support.program), support.point)

    def _mark(self, pid: int) -> bool:
        """True if that changed anything."""
        index = self._global_pid(pid)
        if index is None or self._table[index] != OUTSIDE:
            return False
        self._table[index] = RUNNING
        return True

    def _own_global_pid(self) -> int:
        return self._own_pid.test_run().value if self._own_pid else os.getpid()

    def _global_pid(self, pid: int) -> int | None:
        if self._own_pid is None:
            return pid
        if pid == os.getpid():
            return self._own_global_pid()
        if self._task_pids is None:
            if not (finder := trackers.task_pids(self._target)):
                raise UnsupportedError(
                    "cannot follow a running process from inside a pid namespace",
                    "translating its pid needs task iterators, and so a kernel with BTF",
                    "start it as a command, or run bpfload outside the namespace",
                )
            self._task_pids = self._loader.load(finder.program)
        only = struct.pack("=III", 0, pid, 0)
        with closing(tracing.iterator(self._task_pids.fd, "iter/task", only)) as link:
            found = set(numbers("I", tracing.read_iterator(link)))
        if len(found) > 1:
            cause = "this kernel's task iterators cannot pick one process"
            remedy = "Linux 6.1, or run bpfload outside the pid namespace"
            raise UnsupportedError(f"cannot follow process {pid}", cause, remedy)
        return found.pop() if found else None
