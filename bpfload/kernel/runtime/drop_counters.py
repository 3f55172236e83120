"""Reads what a plan's programs have counted of the events that a ring buffer had no room for."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import cached_property

from bpfload.kernel.linux import bpf
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import Map
from bpfload.planner import drops
from bpfload.planner.plan import Plan


class DropCounters:
    """`files` are the loader's, which it may still be creating."""

    def __init__(self, plan: Plan, files: Mapping[str, MapFile]) -> None:
        self._names, self._files = drops.rings(plan.spec.maps), files

    def count(self, ring: Map) -> int:
        """Programs may both name a ring and reach it through a map of maps."""
        if self._files.keys().isdisjoint(drops.MAPS):
            return 0
        ring_id = ring.id
        total = self._read(drops.BY_ID, ring_id, 0)
        if ring_id in self._numbers:
            total += self._read(drops.BY_NAME, 0, self._numbers[ring_id])
        return total

    @cached_property
    def _numbers(self) -> dict[int, int]:
        """Each declared ring's place among the counters, by the ring's id."""
        fds = (self._files[name].fd.fileno() for name in self._names)
        return {bpf.map_info(fd).id: number for number, fd in enumerate(fds)}

    def _read(self, name: str, key: int, number: int) -> int:
        value = self._files[name].lookup(struct.pack("=I", key)) if name in self._files else None
        return int(struct.unpack_from("=Q", value, 8 * number)[0]) if value else 0
