"""Follows the probed files as they are replaced or turn up in containers, and traces each."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cache
from typing import Any, cast

from bpfload.errors import BpfError, KernelError
from bpfload.file_version import FileVersion, version_of
from bpfload.kernel.attach.attached import Attachments
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.loaded import LoadedPlans
from bpfload.kernel.attach.roots import Roots, RootView
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.attach.untraced import UntracedTimes
from bpfload.kernel.attach.uprobes.probed import ProbedFile, stamp_of
from bpfload.kernel.host import files, processes
from bpfload.kernel.tracee import Path
from bpfload.objects.hooks import Point, Uprobe
from bpfload.planner.plan import Plan

_LOOK_SECONDS = 0.05
# A file is let go of when two rounds have found it unused, so a container that restarts keeps it.
_TIDY_SECONDS = 5.0
Versions = dict[str, FileVersion | None]


class Renewal:
    """`lock` is the session's. It is not held while planning, which must not delay a detach.

    New sites are attached inside `attaching()`.
    """

    def __init__(
        self,
        attachments: Attachments,
        plans: LoadedPlans,
        lock: AbstractContextManager[Any],
        attaching: Callable[[], AbstractContextManager[None]],
        cgroup: Path | None,
    ) -> None:
        self._attachments, self._plans, self._lock = attachments, plans, lock
        self._attaching = attaching
        paths = {path for file in attachments.files for path in file.paths}
        self._roots = Roots(plans.loader, paths, cgroup)
        self._untraced = UntracedTimes()
        self._unused: list[ProbedFile] = []  # at the last tidying
        self._looked = time.monotonic()
        self._stop: threading.Event | None = None  # while the thread runs

    def start(self) -> None:
        """After attaching. A failure in another container than the first is only a gap."""
        if not self._stop:
            self._roots.start()
            if self._roots.search(at_once=True):
                self._renew(None)
            self._stop, self._looked = threading.Event(), time.monotonic()
            for path in self._untraced.errors:
                self._note_untraced(path, self._looked)
            threading.Thread(target=self._watch, args=[self._stop], daemon=True).start()

    def finish(self) -> list[Gap]:
        """Stop, and tell of each file that went untraced for a time."""
        with closing(self._roots):
            if not self._stop:
                return []
            self._stop.set()
            with suppress(OSError, BpfError):
                self._note_news(self._roots.search(at_once=True))
        self._look()
        gaps, self._stop, self._untraced = self.gaps(), None, UntracedTimes()
        return gaps

    def gaps(self) -> list[Gap]:
        return list(self._untraced.gaps())

    def catch_up(self) -> None:
        """Before attaching. Unless other files are being traced, a failure is the caller's."""
        if not self._stop:
            probed = self._attachments.files
            superseded = (f for f in probed if all(map(self._covers, f.paths)))
            self._attachments.remove(_obsolete(superseded))
            for view in self._roots.views:
                view.tried = {}
        self._renew(self._stop)
        if not self._stop and (errors := self._untraced.errors):
            self._untraced.errors = {}
            raise next(iter(errors.values()))

    def _watch(self, stop: threading.Event) -> None:
        tidying = time.monotonic() + _TIDY_SECONDS
        while not stop.wait(_LOOK_SECONDS):
            with suppress(OSError, BpfError):  # descriptors may be short for a moment
                self._search(stop)
                self._renew(stop)
                if time.monotonic() > tidying:
                    cost = time.thread_time()
                    self._tidy(stop)
                    pause = max(_TIDY_SECONDS, 100 * (time.thread_time() - cost))
                    tidying = time.monotonic() + pause

    def _search(self, stop: threading.Event) -> None:
        news = self._roots.search()
        with self._lock:
            if not stop.is_set():
                self._note_news(news)

    def _note_news(self, news: dict[str, float]) -> None:
        for path, since in news.items():
            if not self._covers(path):
                self._note_untraced(path, since)
        self._untraced.add_unfound(self._roots.missed(f.version for f in self._attachments.files))
        self._untraced.end_all_but({path for view in self._roots.views for path in view.paths})

    def _renew(self, stop: threading.Event | None) -> None:
        with self._lock:
            if stop and stop.is_set():
                return
            due = self._look()
            with suppress(BpfError):  # attaching says what is wrong, or has said
                self._attachments.keep_up()
        for view in due:
            self._renew_view(view, stop)

    def _renew_view(self, view: RootView, stop: threading.Event | None) -> None:
        changed: Versions = {}
        try:
            with self._lock:
                if stop and stop.is_set():
                    return
                changed = self._changed(view)
                if changed in ({}, view.tried) or any(map(files.is_being_written, changed)):
                    return
                sites = self._copies(changed)
            plan = self._plans.plan_again(view.pid) if sites is None else None
            with self._lock:
                if not (stop and stop.is_set()) and self._changed(view) == changed:
                    self._trace(changed, self._loaded(plan, view) if plan else sites or [])
                    view.tried = {}
        except BpfError as error:
            with self._lock:
                is_passing = isinstance(error, KernelError) and error.errno == errno.EBUSY
                view.tried = {} if is_passing else changed
                self._untraced.errors |= {path: error for path, now in changed.items() if now}

    def _look(self) -> list[RootView]:
        """Give the views in which something has changed."""
        now = time.monotonic()
        self._attachments.release_overwritten()
        due = [view for view in self._roots.views if self._changed(view) not in ({}, view.tried)]
        self._looked = now
        return due

    def _changed(self, view: RootView) -> Versions:
        """The paths that now name something else than is probed."""
        changed = {path: version_of(path) for path in list(view.paths) if not self._covers(path)}
        for path, version in changed.items():
            if version and self._stop:
                self._note_untraced(path, self._looked)
        # A process's own view of a file ends with the process.
        return {p: version for p, version in changed.items() if version or p[:6] != "/proc/"}

    def _note_untraced(self, path: str, since: float) -> None:
        is_known = any(path in file.paths for file in self._attachments.files)
        self._untraced.begin(path, since, is_new=path.startswith("/proc/") and not is_known)

    def _covers(self, path: str) -> bool:
        """Containers of one image share their files, whose hits must not be counted twice."""
        version, probed = version_of(path), [f for f in self._attachments.files if not f.released]
        if any(file.is_at(path, version) for file in probed):
            return True
        for file in probed if version else ():
            if files.is_same_inode(path, file.fd.fileno() if file.fd else file.path, file.version):
                file.aliases[path] = stamp_of(path)
                self._untraced.cancel(path)
                return True
        return False

    def _copies(self, changed: Versions) -> list[LoadedSite] | None:
        """The sites as they were, if the contents are too. That spares planning."""
        sites = []
        for path in changed:
            earlier = [file for file in self._attachments.files if path in file.paths]
            if not earlier or not _has_same_contents(earlier[-1], path):
                return None
            same = (file for file in earlier if file.version == earlier[-1].version)
            sites += [s for file in same for s in file.sites.values() if _path(s.point) == path]
        return [site._replace(link=None, error=None) for site in sites]

    def _loaded(self, plan: Plan, view: RootView) -> list[LoadedSite]:
        paths = {a.point.path for a in plan.attachments if isinstance(a.point, Uprobe)}
        # Where only tail calls lead, each plan needs exits of its own, and ignores the others'.
        sites = self._plans.load(plan, paths - {p for p in plan.named_files if self._covers(p)})
        view.paths = paths
        return sites

    def _trace(self, changed: Versions, sites: list[LoadedSite]) -> None:
        # The kernel must have let go of a file that was overwritten. The others can wait.
        self._attachments.remove(_obsolete(f for f in self._attachments.files if f.released))
        with self._attaching() if self._stop else nullcontext():
            self._attachments.add(sites)
        for path in {*changed, *(_path(site.point) for site in sites)}:
            # A path that is new stands in for one that is gone, as when a library is upgraded.
            if self._stop and path not in changed and None in changed.values():
                self._note_untraced(path, self._looked)
            self._untraced.end(path)
        replaced = [f for f in self._attachments.files if not f.paths.isdisjoint(changed)]
        self._attachments.remove(_obsolete(replaced))
        self._plans.unload_all_but(self._attachments.sites)

    def _tidy(self, stop: threading.Event) -> None:
        """Let go of the versions that nobody runs any more, and of ended containers' files."""
        with self._lock:
            awaited = {p for view in self._roots.views for p in view.paths if not self._covers(p)}
            probed = [file for file in self._attachments.files if file.paths.isdisjoint(awaited)]
            for file in probed:
                file.aliases = {p: its for p, its in file.aliases.items() if stamp_of(p) == its}
        before, self._unused = self._unused, _obsolete(probed)
        with self._lock:
            if not stop.is_set() and (due := [f for f in before if f in self._unused]):
                self._unused = [file for file in self._unused if file not in due]
                self._attachments.remove([f for f in due if f in self._attachments.files])
                self._plans.unload_all_but(self._attachments.sites)


def _obsolete(probed: Iterable[ProbedFile]) -> list[ProbedFile]:
    """A file that was replaced stays probed while some process runs it."""
    running = cache(processes.running_inodes)

    def is_obsolete(file: ProbedFile) -> bool:
        if any(file.is_at(path, version_of(path)) for path in (*file.paths, *file.aliases)):
            return file.released
        return not (file.fd and file.version and file.version.inode[1] in running())

    return list(filter(is_obsolete, probed))


def _has_same_contents(file: ProbedFile, path: str) -> bool:
    if file.released:
        return version_of(path) == file.version and file.is_as_it_was
    return bool(file.fd and files.has_contents_of(path, file.fd))


def _path(point: Point) -> str:
    return cast("Uprobe", point).path
