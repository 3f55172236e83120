"""Follows which threads exist, what they are called, and what their processes have mapped."""

from __future__ import annotations

import re
from collections import deque
from typing import Any

from bpfload.perfdata.records import PROT_EXEC, Comm, Mmap, Task
from bpfload.stacks.ranges import Ranges

# Stacks still arrive after a task's exit has been recorded.
_EXITS_REMEMBERED = 8192
_MOST_REMEMBERED = 1 << 18  # addresses, in the caches of all processes together
# The idle task has this pid, and so has every task outside the recorder's pid namespace.
_OUTSIDERS = 0
_NOT_A_PROGRAM = re.compile(r"^(?!/[^/])|\.so(\.[0-9.]+)?( \(deleted\))?$")


class AddressSpace:
    __slots__ = ("frames", "interpreters", "mappings", "program", "steps", "threads")

    def __init__(self, parent: AddressSpace | None = None) -> None:
        self.mappings: Ranges[Mmap] = parent.mappings.copy() if parent else Ranges()
        self.program: Mmap | None = parent.program if parent else None  # the first of its code
        self.threads: set[int] = set()
        # What was worked out from the mappings, by address. It is dropped when they change.
        self.frames: dict[int, Any] = {}
        self.steps: dict[int, Any] = {}
        self.interpreters: dict[int | None, Any] = {}  # under None, whether it has any

    def forget(self) -> None:
        self.frames.clear()
        self.steps.clear()
        self.interpreters.clear()


class Processes:
    def __init__(self) -> None:
        self.spaces: dict[int, AddressSpace] = {}
        self.names: dict[int, str] = {0: "swapper"}
        self._exited: deque[Task] = deque()
        self._dead: dict[int, Task] = {}
        self.kernel_frames: dict[int, Any] = {}
        self._remembered = 0

    def make_room(self) -> None:
        """Call it before adding to a cache of frames or steps. They are emptied together."""
        self._remembered += 1
        if self._remembered > _MOST_REMEMBERED:
            self._remembered = 1
            self.kernel_frames.clear()
            for space in self.spaces.values():
                space.forget()

    def space(self, pid: int) -> AddressSpace:
        if pid not in self.spaces:
            self.spaces[pid] = AddressSpace()
        return self.spaces[pid]

    def name(self, tid: int) -> str:
        return self.names.get(tid) or f":{tid}"

    def is_alive(self, pid: int) -> bool:
        """Whether some thread is known of which no exit is."""
        return pid in self.spaces and any(t not in self._dead for t in self.spaces[pid].threads)

    def apply(self, record: Mmap | Comm | Task) -> None:
        if record.pid == _OUTSIDERS:
            return
        if isinstance(record, Mmap):
            space = self.space(record.pid)
            space.mappings.put(record.address, record.address + record.length, record)
            if not space.program and record.prot & PROT_EXEC:
                space.program = None if _NOT_A_PROGRAM.search(record.path) else record
            space.forget()
        elif isinstance(record, Task) and record.is_exit:
            self._exit(record)
        else:
            if isinstance(record, Task):
                self._fork(record)
            else:
                self.names[record.tid] = record.name
                if record.is_exec:
                    self.spaces[record.pid] = AddressSpace()
            self._dead.pop(record.tid, None)
            self.space(record.pid).threads.add(record.tid)

    def _fork(self, task: Task) -> None:
        self.names[task.tid] = self.names.get(task.parent_tid, "") if task.parent_tid else ""
        if task.pid != task.parent_pid:
            # A record made up for a running process does not mean that it shares anything.
            parent = self.spaces.get(task.parent_pid) if task.time_ns else None
            self.spaces[task.pid] = AddressSpace(parent)

    def _exit(self, task: Task) -> None:
        self._dead[task.tid] = task
        self._exited.append(task)
        if len(self._exited) > _EXITS_REMEMBERED:
            oldest = self._exited.popleft()
            if self._dead.get(oldest.tid) is oldest:
                del self._dead[oldest.tid]
                self.names.pop(oldest.tid, None)
                threads = self.space(oldest.pid).threads
                threads.discard(oldest.tid)
                if not threads:
                    del self.spaces[oldest.pid]
