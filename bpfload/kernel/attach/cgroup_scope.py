"""The cgroup that the guard lets in, which is followed when it is made anew."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from bpfload.errors import BpfError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.network import open_cgroup
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.tracee import Path
from bpfload.planner.guard import CGROUP_ID, SCOPE_MAP

_LOOK_SECONDS = 0.05


class CgroupScope(os.PathLike[str]):
    """systemd makes a unit's cgroup anew at each restart, and a new container has another one.

    As a path, it is the cgroup that is traced now. `lock` is the session's.
    """

    def __init__(self, cgroup: Path, loader: Loader, lock: AbstractContextManager[Any]) -> None:
        self._named, self._loader, self._lock = cgroup, loader, lock
        self._stop: threading.Event | None = None  # while the thread runs
        self._times, self._seconds = 0, 0.0
        self._enter()

    def __fspath__(self) -> str:
        return self._folder

    def start(self, moved: Callable[[], None]) -> None:
        if not self._stop:
            self._stop = threading.Event()
            threading.Thread(target=self._watch, args=[self._stop, moved], daemon=True).start()

    def gaps(self) -> list[Gap]:
        if not self._times:
            return []
        what = f"the cgroup was made anew {f'{self._times} times ' if self._times > 1 else ''}"
        message = f"{what}and traced again, but went unseen for up to {self._seconds:.2f} s"
        return [Gap("changed_cgroup", message, times=self._times, seconds=self._seconds)]

    def finish(self) -> list[Gap]:
        if self._stop:
            self._stop.set()
        gaps, self._stop, self._times, self._seconds = self.gaps(), None, 0, 0.0
        return gaps

    def _enter(self) -> None:
        with open_cgroup(self._named) as folder:
            number = os.fstat(folder.fileno()).st_ino
            if SCOPE_MAP in self._loader.plan.maps:
                self._loader.maps[SCOPE_MAP][0] = folder.fileno()
                self._loader.maps[CGROUP_ID.name][0] = number
            self._folder, self._id = os.readlink(f"/proc/self/fd/{folder.fileno()}"), number

    def _watch(self, stop: threading.Event, moved: Callable[[], None]) -> None:
        looked, pause = time.monotonic(), _LOOK_SECONDS
        while not stop.wait(pause):
            now, cost = time.monotonic(), time.thread_time()
            with suppress(OSError, BpfError):  # it is gone for now
                if os.stat(self._named).st_ino != self._id:
                    with self._lock:
                        if not stop.is_set():
                            self._enter()
                            moved()
                            self._times += 1
                            self._seconds += time.monotonic() - looked
            looked, pause = now, max(_LOOK_SECONDS, 20 * (time.thread_time() - cost))
