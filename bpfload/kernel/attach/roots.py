"""The traced processes' root folders, in each of which a binary's name may mean another file."""

from __future__ import annotations

import time

from bpfload.file_version import FileVersion
from bpfload.kernel.host import processes
from bpfload.kernel.tracee import Path
from bpfload.planner.plan import Plan
from bpfload.sites.binaries import present

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds
_REST = 50  # times as long as a search took, so that searching takes 2% of a CPU at most


class RootView:
    """The probed files as `pid` sees them, or with None as we do."""

    def __init__(self, pid: int | None, paths: set[str]) -> None:
        self.pid, self.paths = pid, paths
        self.tried: dict[str, FileVersion | None] = {}  # what the last attempt that failed found
        self.found: set[str] = set()  # what the binaries' names have meant
        self.born = self.searched = time.monotonic()
        self.due = 0.0


class Roots:
    """Under a process's guard there is only the first view, as the plan has it."""

    def __init__(self, plan: Plan, paths: set[str], cgroup: Path | None) -> None:
        self._plan, self._cgroup, pid = plan, cgroup, plan.target.pid
        self._own = processes.root_of(None)
        self._views = {processes.root_of(pid): RootView(pid, paths)}
        self.views = list(self._views.values())
        self._searched, self._due = time.monotonic(), 0.0

    def search(self, *, at_once: bool = False) -> dict[str, float]:
        """Bring `views` up to date, if that is due. Give each new path, with since when at most."""
        now, cost = time.monotonic(), time.thread_time()
        if self._plan.scope == "process" or not self._plan.binaries:
            return {}
        if now < self._due and not at_once:
            return {}
        self._follow_processes()
        news: dict[str, float] = {}
        for view in self._views.values():
            if now >= view.due or at_once:
                found = set(present(self._plan.binaries, self._plan.target, view.pid).values())
                news |= dict.fromkeys(found - view.found - view.paths, view.searched)
                view.paths |= found - view.found
                view.found, view.searched = found, now
                view.due = now + min((now - view.born) / 4, _LONGEST_PAUSE)
        self.views = list(self._views.values())
        self._searched = now
        self._due = now + max(_SHORTEST_PAUSE, _REST * (time.thread_time() - cost))
        return news

    def _follow_processes(self) -> None:
        running = processes.by_root(self._cgroup)
        for root, view in list(self._views.items()):
            if view.pid is not None and view.pid not in running.get(root, ()):  # type: ignore[arg-type]
                del self._views[root]
        for root in running.keys() - self._views.keys():
            view = self._views[root] = RootView(
                None if root == self._own else running[root][0], set()
            )
            view.searched = self._searched
