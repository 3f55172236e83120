"""Finds the process by whose files a command's binaries are first looked up."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from bpfload.cli.output import warn
from bpfload.errors import BpfError, FunctionNotFound, NotThereYet
from bpfload.kernel.host import processes
from bpfload.kernel.host.cgroups import ContainerCgroup
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Tracee
from bpfload.sites.binaries import present
from bpfload.sites.linking import files_of_process

T = TypeVar("T")
_PAUSE_SECONDS = 0.2
_REST = 50  # times as long as a search took, so that waiting takes 2% of a CPU at most


def at_home(
    tracee: Tracee,
    load: Callable[[int | None], T],
    waiting: Callable[[], str] | None = None,
    most_seconds: float | None = None,
) -> T:
    """Give what `load` makes with the first process that has the binaries. None stands for us.

    With `waiting`, which gives the metrics' URL, it waits for a missing binary or container.
    """
    search, told = _Search(tracee), ""
    deadline = time.monotonic() + (most_seconds or math.inf)
    while True:
        cost = time.thread_time()
        try:
            return search.first(load)
        except (NotThereYet, FunctionNotFound) as error:
            if isinstance(error, NotThereYet):
                may_come = "/" not in error.binary or error.binary.startswith("/")
            else:  # a container that has only just come may not have started its program yet
                may_come = bool(told) and search.is_container
            if not (waiting and may_come) or tracee.command or time.monotonic() > deadline:
                raise
            if error.what != told:
                where = f"; the metrics are at {url}" if (url := waiting()) else ""
                warn(f"{error.what}, so nothing is traced until it turns up{where}")
                told, cost = error.what, time.thread_time()
        time.sleep(min(max(_PAUSE_SECONDS, _REST * (time.thread_time() - cost)), 5))


class _Search:
    """It remembers why it failed, so that looking again costs little."""

    def __init__(self, tracee: Tracee) -> None:
        self._cgroup, self._target = tracee.cgroup, live_target()
        self.is_container = isinstance(tracee.cgroup, ContainerCgroup)
        self._absence: NotThereYet | None = None
        self._lacking: dict[object, FunctionNotFound] = {}  # by a container's program

    def first(self, load: Callable[[int | None], T]) -> T:
        errors: list[BpfError] = []
        for program, pid in self._candidates():
            absence = self._absence
            if absence and not present([absence.binary], self._target, pid):
                errors.append(absence)
            elif program in self._lacking:
                errors.append(self._lacking[program])
            else:
                try:
                    return load(pid)
                except BpfError as error:
                    if isinstance(error, NotThereYet) and error.binary:
                        self._absence = error
                    elif isinstance(error, FunctionNotFound) and self.is_container:
                        self._lacking[program] = error  # it may be a shell that starts the program
                    elif processes.root_of(pid):
                        raise
                    else:  # it has ended meanwhile
                        continue
                    errors.append(error)
        raise next(iter(errors), NotThereYet("the container runs no program")).with_traceback(None)

    def _candidates(self) -> Iterator[tuple[object, int | None]]:
        if not self.is_container:
            yield None, None
        own = processes.root_of(None)
        for root, pids in processes.by_root(self._cgroup).items():
            if not self.is_container and root != own:
                yield None, pids[0]
            for pid in pids if self.is_container else ():
                # A runtime's own helper may be there too, with a program from outside.
                files = files_of_process(pid)
                if present(files[:1], self._target, pid):
                    yield (root, *files), pid
