"""Turns the stack ids in `run`'s results into frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from bpfload.events.mappings import MappingWatcher
from bpfload.symbols.symbolizer import Frame, Symbolizer

if TYPE_CHECKING:
    from bpfload.runtime.maps import Map

_KERNEL_HALF = 1 << 63
_PID_NAMES = ("tgid", "pid")
_NOT_IDS = ("size", "sz", "len", "depth", "pointer")


class Stacks:
    """An integer with "stack" in its name is an id in the object's one STACK_TRACE map."""

    def __init__(self, traces: Map) -> None:
        self._traces, self._symbolizer = traces, Symbolizer()
        self._watcher: MappingWatcher | None = None
        self._pid = 0

    def watch(self, pid: int | None) -> None:
        self._pid = pid or 0
        self._watcher = MappingWatcher(self._symbolizer, pid)

    def keep_up(self) -> None:
        if self._watcher:
            self._watcher.drain()

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def among(self, fields: Mapping[str, object]) -> dict[str, list[Frame]]:
        """The frames for each stack id. Failed and overwritten ones have none."""
        pids = (fields.get(name) for name in _PID_NAMES)
        pid = next((pid for pid in pids if isinstance(pid, int) and pid), self._pid)
        return {
            name: self._frames(value, pid)
            for name, value in fields.items()
            if "stack" in name and type(value) is int and not name.endswith(_NOT_IDS)
        }

    def _frames(self, stack_id: int, pid: int) -> list[Frame]:
        found = self._traces.get(stack_id) if 0 <= stack_id < 1 << 31 else None
        addresses = [address for address in found or () if isinstance(address, int) and address]
        self.keep_up()
        if addresses and addresses[0] >= _KERNEL_HALF:
            return self._symbolizer.kernel_stack(addresses)
        return self._symbolizer.user_stack(pid, addresses)
