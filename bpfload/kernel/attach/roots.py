"""The traced processes' root folders, in each of which a binary's name may mean another file."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from bpfload.file_version import FileVersion, version_of
from bpfload.kernel.host import processes
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.tracee import Path
from bpfload.sites.binaries import present

if TYPE_CHECKING:
    from bpfload.kernel.attach.launches import LaunchedFile, Launches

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

    def __init__(self, loader: Loader, paths: set[str], cgroup: Path | None) -> None:
        self._loader, self._plan, self._cgroup = loader, loader.plan, cgroup
        self._first_paths, pid = [*paths], loader.plan.target.pid
        self._is_open = self._plan.scope != "process" and bool(self._plan.binaries)
        self._lock = threading.Lock()
        self._launches: Launches | None = None
        self._unfound: list[tuple[LaunchedFile, float]] = []  # with the time between two searches
        self._own = processes.root_of(None)
        self._views = {processes.root_of(pid): RootView(pid, paths)}
        self.views = list(self._views.values())
        self._searched, self._due = time.monotonic(), 0.0

    def start(self) -> None:
        if self._is_open and not self._launches:
            from bpfload.kernel.attach.launches import Launches

            self._launches = Launches(self._loader, self._first_paths)

    def close(self) -> None:
        """It may be started again."""
        with self._lock:
            if self._launches:
                self._launches.close()
            self._launches = None

    def missed(self, probed: Iterable[FileVersion | None]) -> list[float]:
        """For each container that may have run another file and was never found: for how long."""
        with self._lock:
            unfound, self._unfound = self._unfound, []
        if not unfound:
            return []
        from bpfload.kernel.attach.launches import fingerprint

        present = (version_of(path) for view in self.views for path in list(view.paths))
        known = {fingerprint(version) for version in (*probed, *present) if version}
        return [*{it.namespace: span for it, span in unfound if it.file not in known}.values()]

    def search(self, *, at_once: bool = False) -> dict[str, float]:
        """Bring `views` up to date, if that is due. Give each new path, with since when at most."""
        with self._lock:
            is_due = self._is_open and (at_once or time.monotonic() >= self._due)
            return self._search(at_once) if is_due else {}

    def _search(self, at_once: bool) -> dict[str, float]:
        now, cost, before = time.monotonic(), time.thread_time(), dict(self._views)
        launches = self._launches.take() if self._launches else ()  # first, so /proc is no older
        self._follow_processes()
        for launch in launches:
            roots = [r for r in {**before, **self._views} if r and r[2] == launch.namespace]
            # The number of a namespace that has ended is given to the next.
            lasting = [before[r] for r in roots if r in before and before[r] is self._views.get(r)]
            for view in lasting if launch.file else ():
                view.due = 0.0
            if not (lasting if launch.file else roots):
                self._unfound.append((launch, now - self._searched))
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
