"""Names the functions that values point to, also once their process has gone."""

from __future__ import annotations

import threading
from typing import Any

from bpfload.formats.abi.arch import KERNEL_HALF
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.lang.values import (
    CodeAddress,
    CutList,
    Identifier,
    Labelled,
    Members,
    Record,
    members_of,
)
from bpfload.perfdata.records import KERNEL_PID, MODE_KERNEL, Mmap, Task
from bpfload.stacks.symbolizer import Symbolizer
from bpfload.target import Target

_MOST_PROCESSES, _MOST_MAPPINGS = 1 << 15, 1 << 13  # that are remembered, in all and of one


class _History(Symbolizer):
    """Remembers all the code that each process has mapped, as keys are read long after hits."""

    def __init__(self) -> None:
        super().__init__(inlines=False)
        self.mapped: dict[int, tuple[Mmap, ...]] = {}
        self.changed_at = 0

    def apply(self, record: object) -> None:
        news: tuple[Mmap, ...] = ()
        if isinstance(record, Mmap) and record.pid != KERNEL_PID:
            news, self.changed_at = (record,), max(self.changed_at, record.time_ns)
        elif isinstance(record, Task) and not record.is_exit and record.pid != record.parent_pid:
            news = self.mapped.get(record.parent_pid, ())
        if news and isinstance(record, Mmap | Task):
            self.mapped[record.pid] = (self.mapped.pop(record.pid, ()) + news)[-_MOST_MAPPINGS:]
        if len(self.mapped) > _MOST_PROCESSES:
            del self.mapped[next(iter(self.mapped))]


class CodeNames:
    """Any thread may use it. `of_programs` says whether there may be addresses to watch for."""

    def __init__(self, target: Target, of_programs: bool) -> None:
        self._target, self._of_programs = target, of_programs
        self._history, self._lock = _History(), threading.RLock()
        self._watchers: list[MappingWatcher] = []
        self._known: dict[tuple[int, Mmap | None], tuple[str, int] | None] = {}

    @property
    def changed_at(self) -> int:
        """The time of the newest mapping that is known."""
        return self._history.changed_at

    def watch(self, pid: int | None, inherit: bool = True) -> None:
        """None stands for all processes."""
        with self._lock:
            if self._of_programs:
                self._watchers.append(MappingWatcher(self._history, pid, inherit=inherit))

    def poll(self) -> None:
        with self._lock:
            for record in (record for watcher in self._watchers for record in watcher.take()):
                self._history.apply(record)

    def close(self) -> None:
        """Names can still be had."""
        with self._lock:
            self.poll()
            while self._watchers:
                self._watchers.pop().close()

    def named(self, value: Any, pid: int, time_ns: int | None, is_asked: bool) -> Any:
        """Return a value with names in place of the addresses of code, where those have one."""
        if isinstance(value, CodeAddress) and (found := self._name(value, pid, time_ns)):
            name, offset = found
            return Identifier(name if is_asked or not offset else f"{name}+{offset:#x}")
        if isinstance(value, list):
            items = [self.named(item, pid, time_ns, is_asked) for item in value]
            return CutList(items, value.length) if isinstance(value, CutList) else items
        if isinstance(value, Record | Members) and not isinstance(value, Labelled):
            named = {n: self.named(item, pid, time_ns, is_asked) for n, item in members_of(value)}
            return type(value)(named) if isinstance(value, Members) else named
        return value

    def _name(self, address: int, pid: int, time_ns: int | None) -> tuple[str, int] | None:
        """Return a symbol and the offset into it. Without a time, all that lay there must agree."""
        with self._lock:
            if address >= KERNEL_HALF:
                return self._symbol(address, None)
            there = [
                mapping
                for mapping in self._history.mapped.get(pid, ())
                if 0 <= address - mapping.address < mapping.length
            ]
            if time_ns is not None:
                there = [mapping for mapping in there if mapping.time_ns <= time_ns][-1:]
            names = {self._symbol(address, mapping) for mapping in there}
            return names.pop() if len(names) == 1 else None

    def _symbol(self, address: int, mapping: Mmap | None) -> tuple[str, int] | None:
        if (address, mapping) not in self._known:
            if len(self._known) > _MOST_PROCESSES:
                self._known.clear()
            found = self._in_file(address, mapping) if mapping else self._in_kernel(address)
            self._known[address, mapping] = found
        return self._known[address, mapping]

    def _in_file(self, address: int, mapping: Mmap) -> tuple[str, int] | None:
        binary = self._history.finder.find(mapping)
        return binary.symbol(address - mapping.address + mapping.offset) if binary else None

    def _in_kernel(self, address: int) -> tuple[str, int] | None:
        """kallsyms gives no sizes, so only its very start names a variable, such as a table."""
        frame = self._history.call_chain(KERNEL_PID, [address], MODE_KERNEL)[-1]
        if frame.symbol:
            return frame.symbol, frame.offset
        kallsyms = self._target.kallsyms()
        symbol = kallsyms.containing(address) if kallsyms else None
        return (symbol.name, 0) if symbol and symbol.address == address else None
