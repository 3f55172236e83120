"""Names the stacks that handlers have seen, each by the mappings of its first sight."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from bpfload.script.vocabulary import Stack

if TYPE_CHECKING:
    from bpfload.script.maps import RawMap
    from bpfload.stacks.resolver import StackResolver
    from bpfload.stacks.symbolizer import Frame

KNOWN_STACKS, NEW_STACKS = "bpfload.stacks", "bpfload.new_stacks"
FRAMES = 127  # the kernel's usual limit
# The time; the process, or -1 for the kernel; a caller that the walk skips, or 0; the number of
# the Python stack; the frames.
SIGHTING = struct.Struct(f"=QqQQ{FRAMES}Q")


class StackNames:
    def __init__(self, new_stacks: RawMap) -> None:
        from bpfload.stacks.resolver import StackResolver

        self.resolver: StackResolver = StackResolver()
        self._new: RawMap | None = new_stacks
        self._stacks: dict[int, Stack] = {}
        self._lock = threading.Lock()  # another thread must not find a sighting half taken

    def find(self, number: int) -> Stack:
        if number not in self._stacks:
            self.keep_up()
        return self._stacks[number] if number in self._stacks else Stack(number, ())

    def remember(self, value: object) -> None:
        """Keep the frames of stacks from an earlier session, of which a map holds only numbers."""
        if isinstance(value, Stack):
            self._stacks[value.number] = value
        for item in value if isinstance(value, tuple) else ():
            self.remember(item)

    def keep_up(self) -> None:
        with self._lock:
            self._name_new_stacks()

    def close(self) -> None:
        """The stacks seen so far keep their names."""
        with self._lock:
            self._name_new_stacks()
            self._new = None
            self.resolver.close()

    def _name_new_stacks(self) -> None:
        if self._new is None:
            return
        now, sightings = time.monotonic_ns(), list[tuple[tuple[int, ...], int]]()
        for keys, values in self._new.batches(delete=True):
            numbers = (number for (number,) in struct.iter_unpack("=Q", keys))
            sightings += zip(SIGHTING.iter_unpack(values), numbers, strict=True)
        for (when, pid, caller, python, *words), number in sorted(sightings):
            addresses = list(takewhile(bool, words))
            if caller and addresses[1:2] != [caller]:  # a newer kernel may have put it there
                addresses.insert(1, caller)
            frames: Sequence[Frame]
            if pid < 0:
                self.resolver.catch_up(when)
                frames = self.resolver.symbolizer.kernel_stack(addresses)
            else:
                certain = 2 if caller else 1
                frames = self.resolver.from_addresses(
                    pid, when, addresses, python, certain=certain
                )[0]
            self._stacks.setdefault(number, Stack(number, frames))
        self.resolver.catch_up(now)
