"""Follows the probed files as they are overwritten or replaced, and traces each new version."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from bpfload.errors import BpfError, KernelError
from bpfload.file_version import FileVersion, version_of
from bpfload.kernel.attach.attached import Attachments
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.loaded import LoadedPlans
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.attach.uprobes.probed import ProbedFile
from bpfload.kernel.host import files, processes
from bpfload.objects.hooks import Point, Uprobe
from bpfload.planner.plan import Plan

_LOOK_SECONDS = 0.05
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
    ) -> None:
        self._attachments, self._plans, self._lock = attachments, plans, lock
        self._attaching = attaching
        self._paths = {path for file in attachments.files for path in file.paths}
        self._tried: Versions = {}  # what the last attempt that failed found
        self._errors: dict[str, BpfError] = {}
        self._untraced_since: dict[str, float] = {}
        self._untraced: dict[str, list[float]] = {}  # for how many seconds, each time
        self._looked = time.monotonic()
        self._stop: threading.Event | None = None  # while the thread runs

    def start(self) -> None:
        if not self._stop:
            self._stop, self._looked = threading.Event(), time.monotonic()
            threading.Thread(target=self._watch, args=[self._stop], daemon=True).start()

    def finish(self) -> list[Gap]:
        """Stop, and tell of each file that went untraced for a time."""
        if not self._stop:
            return []
        self._stop.set()
        self._changed()
        gaps = self.gaps()
        self._stop, self._untraced, self._untraced_since = None, {}, {}
        return gaps

    def gaps(self) -> list[Gap]:
        return [self._gap(path) for path in sorted({*self._untraced, *self._untraced_since})]

    def catch_up(self) -> None:
        """Before attaching. Unless other files are being traced, a failure is the caller's."""
        if not self._stop:
            self._tried, probed = {}, self._attachments.files
            superseded = (f for f in probed if all(map(self._covers, f.paths)))
            self._attachments.remove([file for file in superseded if self._is_obsolete(file)])
        self._renew(self._stop)
        if not self._stop and self._errors:
            errors, self._errors = self._errors, {}
            raise next(iter(errors.values()))

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_SECONDS):
            self._renew(stop)

    def _renew(self, stop: threading.Event | None) -> None:
        changed: Versions = {}
        try:
            with self._lock:
                if stop and stop.is_set():
                    return
                changed = self._changed()
                self._attachments.keep_up()
                if changed in ({}, self._tried) or any(map(files.is_being_written, changed)):
                    return
                sites = self._copies(changed)
            plan = self._plans.plan_again() if sites is None else None
            with self._lock:
                if not (stop and stop.is_set()) and self._changed() == changed:
                    self._trace(changed, self._loaded(plan) if plan else sites or [])
        except BpfError as error:
            with self._lock:
                is_passing = isinstance(error, KernelError) and error.errno == errno.EBUSY
                self._tried = {} if is_passing else changed
                self._errors |= {path: error for path, version in changed.items() if version}

    def _changed(self) -> Versions:
        """The paths that now name something else than is probed."""
        self._attachments.release_overwritten()
        changed = {path: version_of(path) for path in self._paths if not self._covers(path)}
        for path, version in changed.items():
            if version and self._stop:
                self._untraced_since.setdefault(path, self._looked)
        self._looked = time.monotonic()
        # A process's own view of a file ends with the process.
        return {p: version for p, version in changed.items() if version or p[:6] != "/proc/"}

    def _covers(self, path: str) -> bool:
        version, probed = version_of(path), self._attachments.files
        return any(f.version == version and path in f.paths and not f.released for f in probed)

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

    def _loaded(self, plan: Plan) -> list[LoadedSite]:
        paths = {a.point.path for a in plan.attachments if isinstance(a.point, Uprobe)}
        # Where only tail calls lead, each plan needs exits of its own, and ignores the others'.
        sites = self._plans.load(plan, paths - {p for p in plan.named_files if self._covers(p)})
        self._paths = paths
        return sites

    def _trace(self, changed: Versions, sites: list[LoadedSite]) -> None:
        self._attachments.remove([f for f in self._attachments.files if self._is_obsolete(f)])
        with self._attaching() if self._stop else nullcontext():
            self._attachments.add(sites)
        self._plans.unload_all_but(self._attachments.sites)
        self._tried, now = {}, time.monotonic()
        for path in {*changed, *(_path(site.point) for site in sites)}:
            self._errors.pop(path, None)
            # A path that is new stands in for one that is gone, as when a library is upgraded.
            since = self._untraced_since.pop(path, None if path in changed else self._looked)
            if since and self._stop and (path in changed or None in changed.values()):
                self._untraced.setdefault(path, []).append(now - since)

    def _is_obsolete(self, file: ProbedFile) -> bool:
        """A file that was replaced stays probed while some process runs it."""
        if any(version_of(path) == file.version for path in file.paths):
            return file.released
        return not (file.fd and file.version and processes.anybody_runs(file.version.inode[1]))

    def _gap(self, path: str) -> Gap:
        if path not in self._untraced_since:
            times = self._untraced[path]
            what = (
                f"{path} changed {f'{len(times)} times ' if times[1:] else ''}and was traced anew"
            )
            lost = f"calls in the new file were not seen for up to {sum(times):.2f} s"
            return Gap("changed_file", f"{what}, but {lost}", times=len(times), seconds=sum(times))
        message = f"{path} changed, and no call in the new file was seen"
        if error := self._errors.get(path):
            message += ": " + "; ".join(filter(None, (error.what, error.cause)))
        return Gap("changed_file", message)


def _has_same_contents(file: ProbedFile, path: str) -> bool:
    if file.released:
        return version_of(path) == file.version and file.is_as_it_was
    return bool(file.fd and files.has_contents_of(path, file.fd))


def _path(point: Point) -> str:
    return cast("Uprobe", point).path
