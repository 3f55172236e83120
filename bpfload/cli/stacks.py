"""Turns the stack ids in `run`'s results into frames."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from bpfload.cli.render import is_stack_id
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.planner import stack_owners
from bpfload.query.task import this_caller
from bpfload.stacks.symbolizer import Frame, Symbolizer

if TYPE_CHECKING:
    from bpfload.kernel.runtime.maps import Map
    from bpfload.perfdata.records import Sideband
    from bpfload.planner.plan import Plan

_KERNEL_HALF = 1 << 63
_PID_NAMES = ("tgid", "pid")
_MOST_REMEMBERED = 1 << 16
_Addresses = tuple[int, ...]


def with_owners(plan: Plan) -> Plan:
    return stack_owners.extend(plan, this_caller().namespace)


class Stacks:
    """Names the stacks in the object's one STACK_TRACE map, each as its own process had them."""

    def __init__(self, traces: Map, maps: Mapping[str, Map]) -> None:
        self._traces, self._owners = traces, maps[stack_owners.OWNERS]
        self._symbolizer = Symbolizer()
        self._watcher: MappingWatcher | None = None
        self._changes: deque[Sideband] = deque()
        self._named: dict[_Addresses, dict[int, list[Frame]]] = {}  # then by pid
        self._spaces: dict[tuple[_Addresses, int], object] = {}  # each execve makes a new one

    def watch(self, pid: int | None) -> None:
        self._watcher = MappingWatcher(self._symbolizer, pid)

    def keep_up(self) -> None:
        """Name the new user stacks, with the mappings of their moment. Call it before printing."""
        now, seen = time.monotonic_ns(), self._owners.drain()
        self._changes.extend(self._watcher.take() if self._watcher else ())
        for key, when in sorted(seen, key=lambda entry: entry[1]):
            stack_id, pid = stack_owners.KEY.unpack(key.to_bytes(8, sys.byteorder))
            self._apply_changes(when)
            addresses, space = self._addresses(stack_id), self._symbolizer.processes.space(pid)
            if pid and addresses and self._spaces.get((addresses, pid)) is not space:
                self._spaces[addresses, pid] = space
                known = self._named.setdefault(addresses, {})
                frames = self._symbolizer.user_stack(pid, addresses)
                known[pid] = _agreed([known.get(pid, frames), frames], addresses)
        self._apply_changes(now)
        if len(self._spaces) > _MOST_REMEMBERED:
            self._spaces.clear()

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def among(self, fields: Mapping[str, object]) -> dict[str, list[Frame]]:
        """The frames for each stack id. Failed and overwritten ones have none."""
        pids = (fields.get(name) for name in _PID_NAMES)
        pid = next((pid for pid in pids if isinstance(pid, int) and pid), 0)
        return {
            name: self._frames(self._addresses(value), pid)
            for name, value in fields.items()
            if type(value) is int and is_stack_id(name)
        }

    def _apply_changes(self, until: int) -> None:
        while self._changes and self._changes[0].time_ns <= until:
            self._symbolizer.apply(self._changes.popleft())

    def _addresses(self, stack_id: int) -> _Addresses:
        found = self._traces.get(stack_id) if 0 <= stack_id < 1 << 31 else None
        return tuple(address for address in found or () if isinstance(address, int) and address)

    def _frames(self, addresses: _Addresses, pid: int) -> list[Frame]:
        if not addresses or addresses[0] >= _KERNEL_HALF:
            return self._symbolizer.kernel_stack(addresses)
        if addresses not in self._named:
            self.keep_up()
        known = self._named.get(addresses, {})
        if pid in known:
            return known[pid]
        if pid and not known:
            return self._symbolizer.user_stack(pid, addresses)
        return _agreed(list(known.values()), addresses)


def _agreed(stacks: Sequence[list[Frame]], addresses: _Addresses) -> list[Frame]:
    """Unrelated programs can share addresses, and so an id. Then no name is right for all."""
    if stacks and all(frames == stacks[0] for frames in stacks):
        return stacks[0]
    return [Frame(None, None, address) for address in addresses]
