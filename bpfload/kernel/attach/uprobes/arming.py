"""The perf events that decide which processes get a defined uprobe's breakpoint.

The kernel sets it in a process only if one of its tasks has an event on that definition, and runs
the program once however many have. A new task inherits its parent's events, and so is traced from
its first instruction. That is not to be relied on for long: a set-id execve drops inherited
events, and before Linux 6.12 related tasks swap them, so that one's exit disarms the other. So each
task also gets events of its own as soon as it is known.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress

from bpfload.kernel.attach.uprobes.newcomers import Newcomers
from bpfload.kernel.host import cpus, processes
from bpfload.kernel.linux import perf
from bpfload.kernel.linux.fd import Fd
from bpfload.perfdata import attr as a
from bpfload.planner.newcomers import MOVED, RENUMBERED
from bpfload.tuples import NamedTuple

_FOR_EVERYONE = -1
_UNSHARED = a.Attr(a.SOFTWARE, a.DUMMY, flags=a.DISABLED)


class _Task(NamedTuple):
    tid: int
    seen_ns: int  # when the id was known to be its own
    since_ns: int  # when it got its events
    events: dict[int | None, list[Fd]]  # by file; under None, the one that is not inherited


class Arming:
    """Files are known by numbers of the caller's choice. Failures are OSErrors."""

    def __init__(self, newcomers: Newcomers | None) -> None:
        self._newcomers = newcomers
        self._definitions: dict[int, list[int]] = {}
        self._tasks: dict[int, _Task] = {}
        self._retired: list[_Task] = []
        self._flags = a.DISABLED | a.INHERIT  # they need not count, only exist
        self._no_swapping = a.READ | a.TID  # samples of this type keep a task's events its own
        self.late = 0  # how often a task may have run for a moment without its probes
        self.joined = 0  # how many came into the cgroup unarmed
        self._cgroup = ""  # once it is admitted
        self.failures: list[int] = []  # an errno for each task that could not be armed
        self._mended = 0  # how many of them have been made up for

    def arm(self, file: int, definitions: list[int]) -> None:
        """They replace the file's earlier ones. One that is among both is never unarmed."""
        self.welcome()
        tasks = (*self._retired, *self._tasks.values())
        earlier = [event for task in tasks for event in task.events.pop(file, ())]
        self._definitions[file] = definitions
        try:
            for task in self._tasks.values():
                with suppress(ProcessLookupError):
                    _check_id(task)
                    self._open(task, file)
            self.welcome()
        finally:
            _close(earlier)

    def disarm(self, file: int) -> None:
        self._definitions.pop(file, None)
        for task in (*self._retired, *self._tasks.values()):
            _close(task.events.pop(file, ()))

    def admit(self, pids: list[int] | None, inherit: bool) -> None:
        """Arm each thread of these processes, or with None every process."""
        self._flags = a.DISABLED | a.INHERIT | (0 if inherit else a.INHERIT_THREAD)
        if pids is None:
            self._adopt(_FOR_EVERYONE)
        else:
            self._retire_everyone()
        for tid in (tid for pid in pids or () for tid in processes.threads(pid)):
            self._adopt(tid)

    def admit_cgroup(self, folder: str) -> None:
        """Arm its threads. An empty one's first process is not known, so until then arm all."""
        self._cgroup = folder
        threads = processes.cgroup_threads(folder)
        for tid in threads or [_FOR_EVERYONE]:
            if tid not in self._tasks:
                self._adopt(tid)

    def welcome(self) -> None:
        """Arm the tasks that have appeared."""
        swappable: set[int] = set()
        while self._newcomers and (batch := self._newcomers.take()):
            for time_ns, tid, parent in batch:
                known = self._tasks.get(parent or tid)
                is_early = not known or known.since_ns > time_ns
                if is_early and self._definitions and parent not in (MOVED, RENUMBERED):
                    if not parent:
                        self.late += 1
                    elif known and not self._no_swapping:
                        swappable |= {parent, tid}
                try:
                    if self._newcomers.is_by_cgroup:
                        self._join(time_ns, tid, 0 if parent == RENUMBERED else parent)
                    self._adopt(tid, time_ns)
                except OSError as error:
                    self.failures.append(error.errno or errno.EIO)
        self.late += any(map(_has_ended, swappable))

    def tidy(self) -> None:
        """Close the events of tasks that had ended by the last call, and so all copies of them."""
        due, self._retired = self._retired, []
        self.welcome()
        if self._knows_all():
            for task in due:
                _close(fd for fds in task.events.values() for fd in fds)
            ended = [tid for tid in self._tasks if tid != _FOR_EVERYONE and _is_gone(tid)]
            self._retired += map(self._tasks.pop, ended)
        else:  # some task may have nothing but the copies
            self._retired += due

    def _knows_all(self) -> bool:
        """After a fork storm a cgroup's tasks are listed again, or no event could be closed."""
        if not self._newcomers:
            return False
        if self._newcomers.has_told_of_all() and len(self.failures) == self._mended:
            return True
        if self._cgroup:
            with suppress(OSError):
                self._newcomers.start_anew()
                self._mended = -1  # until it has succeeded
                for tid in processes.cgroup_threads(self._cgroup):
                    self._adopt(tid)
                self._mended = len(self.failures)
        return False

    def _join(self, time_ns: int, tid: int, parent: int) -> None:
        """A task from outside the cgroup has inherited nothing."""
        self._retire_everyone()
        if self._cgroup and parent and (tid if parent == MOVED else parent) not in self._tasks:
            self.joined += all(task.tid != _FOR_EVERYONE for task in self._retired)
        has_moved = parent == MOVED and not processes.has_started_after(tid, time_ns)
        for thread in processes.threads(tid) if has_moved else ():
            if thread != tid:
                self._adopt(thread)

    def _retire_everyone(self) -> None:
        if everyone := self._tasks.pop(_FOR_EVERYONE, None):
            self._retired.append(everyone)

    def _adopt(self, tid: int, seen_ns: int | None = None) -> None:
        if tid == os.getpid():  # the session traces its own process, and so has marked us
            return
        task = _Task(tid, seen_ns or time.monotonic_ns(), 0, {})
        if earlier := self._tasks.get(tid):
            self._retired.append(earlier)
        self._tasks[tid] = task
        with suppress(ProcessLookupError):
            _check_id(task)
            if tid != _FOR_EVERYONE:
                # A child that lacks one of its parent's events is never swapped with it.
                task.events[None] = [perf.open_event(_UNSHARED, tid, -1)]
            for file in self._definitions:
                self._open(task, file)
        self._tasks[tid] = task._replace(since_ns=time.monotonic_ns())

    def _open(self, task: _Task, file: int) -> None:
        cpu = cpus.online()[0] if task.tid == _FOR_EVERYONE else -1
        opened = task.events.setdefault(file, [])
        for definition in self._definitions[file]:
            attr = a.Attr(a.TRACEPOINT, definition, 0, self._no_swapping, flags=self._flags)
            try:
                opened.append(perf.open_event(attr, task.tid, cpu))
            except OSError as error:
                if error.errno != errno.EINVAL or not self._no_swapping:
                    raise
                self._no_swapping = 0  # before Linux 6.12
                opened.append(perf.open_event(attr._replace(sample_type=0), task.tid, cpu))


def _check_id(task: _Task) -> None:
    """News can be old, and whoever has the id of a task that has ended must get no breakpoint."""
    if task.tid != _FOR_EVERYONE and processes.has_started_after(task.tid, task.seen_ns):
        raise ProcessLookupError


def _close(events: Iterable[Fd]) -> None:
    for event in reversed([*events]):
        event.close()


def _has_ended(tid: int) -> bool:
    """This knows of an exit as soon as it has begun."""
    try:
        perf.open_event(_UNSHARED, tid, -1).close()
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _is_gone(tid: int) -> bool:
    """This is cheap enough to ask of every task, but counts a zombie as there."""
    try:
        os.kill(tid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
