"""Gives each sample on the CPU its Python stack, and keeps that from costing others their samples.

A program on a sampling event sends the stack's number, which so lies in the CPU's ring just before
the kernel's own sample. But such an event takes no sample inside another BPF program or a system
call on a map, and no program can be added to the events that running tasks have inherited.

So each event is opened twice, plain and walked, and each twin lies dormant until a process needs
it. While both run, a process that holds a CPython gets the walked samples and any other the plain.
"""

from __future__ import annotations

import math
import os
import struct
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from bpfload.errors import BpfError
from bpfload.kernel.events.sampling import Rings
from bpfload.kernel.tracee import Path

NUMBERS, SAMPLER = "bpfload.py_numbers", "python_sampler"
PLAIN, WALKED = False, True
# Of a sample with the COMMON fields: its event's id, process, thread, time and CPU; then its
# period; and then raw data.
_head = struct.Struct("=8xQ8xiiQi").unpack_from
_period = struct.Struct("=48xQ").unpack_from
_number = struct.Struct("=60xQ").unpack_from


class TwinEvents:
    """`period` is that of a clock. `can_skip` is False for what never happens in a BPF program."""

    def __init__(self, ids: dict[bool, list[int]], period: int | None, can_skip: bool) -> None:
        self.ids, self.can_skip, self._period = ids, can_skip, period
        # In the event's unit: what the walked samples should add up to, and what they do.
        self.due = self._taken = self._longest = 0

    def note_taken(self, period: int) -> None:
        self._taken += period
        self._longest = max(self._longest, period)

    def skipped(self, leftovers: int) -> int:
        """Estimate the samples not taken. Each task leaves a part of a period on each CPU."""
        period, short = self._period or self._longest, self.due - self._taken
        if not (self.can_skip and period) or short <= leftovers * period + self.due // 100:
            return 0
        return short // period


class PythonSampling:
    """`sent_by` are the ids of the events that carry numbers, which `program` sends."""

    def __init__(self, program: int, sent_by: Collection[int], rings: Rings) -> None:
        self.program, self._sent_by, self._rings = program, frozenset(sent_by), rings
        self.late = 0  # samples of CPython that were taken before the walked twins woke
        self.bystander: int | None = None  # a process for whose sake they do not wake
        self._since = {PLAIN: math.inf, WALKED: math.inf}
        self._twins: list[TwinEvents] = []
        self._by_id: dict[int, tuple[TwinEvents, bool]] = {}
        self._last: dict[int, tuple[int, int]] = {}  # by CPU: a thread, and its number
        self._misplaced: set[int] = set()  # processes whose samples came from the wrong twin
        self._places: set[tuple[int, int]] = set()  # threads and CPUs that had walked samples
        self._tasks = 0

    def is_awake(self, kind: bool) -> bool:
        return self._since[kind] < math.inf

    def add(self, twins: TwinEvents) -> None:
        self._twins.append(twins)
        for kind, ids in twins.ids.items():
            self._by_id.update(dict.fromkeys(ids, (twins, kind)))

    def wake(self, kind: bool) -> None:
        """Before any event is added, this says which are to start with the recording."""
        if self.is_awake(kind):
            return
        for twins in self._twins:
            self._rings.wake(twins.ids[kind])
        if kind == PLAIN:
            self._count_walked()
        self._since[kind] = time.monotonic_ns()

    def note_task(self) -> None:
        """Once both twins run, what a task leaves over in one it leaves in the other too."""
        self._tasks += not self.is_awake(PLAIN)

    def number_of(self, data: bytes, start: int) -> int | None:
        """Give the number that belongs to a sample, or None if that only carries one."""
        event, _, tid, _, cpu = _head(data, start)
        if event in self._sent_by:
            self._last[cpu] = tid, _number(data, start)[0]
            return None
        if self.is_plain(event):
            return 0
        owner, number = self._last.pop(cpu, (0, 0))
        return number if owner == tid else 0

    def is_plain(self, event: int) -> bool:
        """Whether an event's samples neither carry a number nor have one."""
        return event not in self._sent_by and self._by_id.get(event, (None, PLAIN))[1] == PLAIN

    def keeps_all(self, data: bytes, start: int, has_python: Callable[[int], bool]) -> bool:
        """Whether `keeps` would only say yes, to a plain sample and its process's next ones."""
        _, pid, _, when, _ = _head(data, start)
        return when >= self._since[PLAIN] and (pid == self.bystander or not has_python(pid))

    def forget(self) -> None:
        """After a loss, a number's own sample may never come."""
        self._last.clear()

    def keeps(self, data: bytes, start: int, has_python: Callable[[int], bool]) -> bool:
        """Say whether a sample belongs in the file. Call it in the order of time."""
        event, pid, tid, when, cpu = _head(data, start)
        if event not in self._by_id:
            return True
        twins, kind = self._by_id[event]
        if when < self._since[kind]:
            return False
        if pid == self.bystander:
            return kind == PLAIN
        needed = has_python(pid)
        is_kept = kind == needed or when < self._since[needed]
        if is_kept and kind != needed:
            self._misplaced.add(pid)
            self.late += needed
        if twins.can_skip and kind == WALKED and is_kept:
            twins.note_taken(_period(data, start)[0])
            self._places.add((tid, cpu))
        elif twins.can_skip and kind == PLAIN and not is_kept:
            twins.due += _period(data, start)[0]
        return is_kept

    def adjust(self, has_python: Callable[[int], bool]) -> None:
        """Ask again, as a process that is starting has yet to map its interpreter."""
        for pid in self._misplaced:
            self.wake(has_python(pid))
        self._misplaced.clear()

    def skipped(self) -> int:
        """Estimate how many walked samples the kernel did not take. Call it once, at the end."""
        if not self.is_awake(PLAIN):
            self._count_walked()
        leftovers = len(self._places) + self._tasks + len(self._rings.holders)
        return sum(twins.skipped(leftovers) for twins in self._twins)

    def _count_walked(self) -> None:
        """While no plain twin ran, only the walked one's own count tells what was due."""
        for twins in self._twins:
            twins.due += self._rings.count(twins.ids[WALKED])


def is_named_python(path: str) -> bool:
    """A guess serves, as the samples soon show whether the other twin is needed."""
    return os.path.basename(path).startswith(("python", "libpython"))


def starts_python(argv: Sequence[Path], env: Mapping[str, str] | None, cwd: Path | None) -> bool:
    from bpfload.kernel.command_files import files_of

    with suppress(BpfError):
        return any(is_named_python(os.path.realpath(path)) for path in files_of(argv, env, cwd))
    return False
