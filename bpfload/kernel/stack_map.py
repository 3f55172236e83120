"""Turns the stack ids in an object's maps and events into frames."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from bpfload.formats.abi.arch import KERNEL_HALF
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.kernel.snapshot import is_stack_id
from bpfload.planner import stack_owners
from bpfload.stacks.resolver import StackResolver
from bpfload.stacks.symbolizer import Frame

if TYPE_CHECKING:
    from bpfload.kernel.runtime.maps import Map

_PID_NAMES = ("tgid", "pid")
_MOST_REMEMBERED = 1 << 16
_Addresses = tuple[int, ...]


class StackMap:
    """Names the stacks in the object's one STACK_TRACE map, each as its own process had them."""

    def __init__(self, traces: Map, maps: Mapping[str, Map]) -> None:
        self._traces, self._owners = traces, maps[stack_owners.OWNERS]
        self._resolver = StackResolver()
        self._symbolizer = self._resolver.symbolizer
        # Addresses, and frames by pid, under their id. So what has left the map is forgotten.
        self._named: dict[int, tuple[_Addresses, dict[int, list[Frame]]]] = {}
        self._spaces: dict[int, object] = {}  # by id and pid. Each execve makes a new one

    def watch(self, pid: int | None, inherit: bool = True) -> None:
        self._resolver.follow(MappingWatcher(self._symbolizer, pid, inherit=inherit))

    def keep_up(self) -> None:
        """Name the new user stacks, with the mappings of their moment. Call it before printing."""
        now, seen = time.monotonic_ns(), self._owners.drain()
        for key, when in sorted(seen, key=lambda entry: entry[1]):
            stack_id, pid = stack_owners.KEY.unpack(key.to_bytes(8, sys.byteorder))
            self._resolver.catch_up(when)
            addresses, space = self._addresses(stack_id), self._symbolizer.processes.space(pid)
            known = self._known(stack_id, addresses)
            if pid and addresses and not (pid in known and self._spaces.get(key) is space):
                self._spaces[key] = space
                frames = self._symbolizer.user_stack(pid, addresses)
                known[pid] = _agreed([known.get(pid, frames), frames], addresses)
        self._resolver.catch_up(now)
        if len(self._spaces) > _MOST_REMEMBERED:
            self._spaces.clear()

    def close(self) -> None:
        self._resolver.close()

    def among(self, fields: Mapping[str, object]) -> dict[str, list[Frame]]:
        """The frames for each stack id. Failed and overwritten ones have none."""
        pids = (fields.get(name) for name in _PID_NAMES)
        pid = next((pid for pid in pids if isinstance(pid, int) and pid), 0)
        return {
            name: self._frames(value, pid)
            for name, value in fields.items()
            if type(value) is int and is_stack_id(name)
        }

    def _known(self, stack_id: int, addresses: _Addresses) -> dict[int, list[Frame]]:
        """The frames of a stack in each process that has had it."""
        if stack_id not in self._named or self._named[stack_id][0] != addresses:
            self._named[stack_id] = addresses, {}
        return self._named[stack_id][1]

    def _addresses(self, stack_id: int) -> _Addresses:
        found = self._traces.get(stack_id) if 0 <= stack_id < 1 << 31 else None
        return tuple(address for address in found or () if isinstance(address, int) and address)

    def _frames(self, stack_id: int, pid: int) -> list[Frame]:
        addresses = self._addresses(stack_id)
        if not addresses or addresses[0] >= KERNEL_HALF:
            return self._symbolizer.kernel_stack(addresses)
        if not (known := self._known(stack_id, addresses)):
            self.keep_up()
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
