"""Names the stacks that handlers have seen, each by the mappings of its first sight.

The kernel has only a stack's number. Its frames are kept while a Python object holds the stack, and
for two rounds after the number was last met. A round ends once many new stacks have come.
"""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from bpfload.script.vocabulary import Stack

if TYPE_CHECKING:
    from bpfload.script.maps import RawMap
    from bpfload.stacks.resolver import StackResolver
    from bpfload.stacks.symbolizer import Frame

KNOWN_STACKS, NEW_STACKS = "bpfload.stacks", "bpfload.new_stacks"
ROUND = 16384  # stacks
FRAMES = 127  # the kernel's usual limit
# The time; the process, or -1 for the kernel; a caller that the walk skips, or 0; the number of
# the Python stack; the frames.
SIGHTING = struct.Struct(f"=QqQQ{FRAMES}Q")


class StackNames:
    def __init__(self, new_stacks: RawMap, known_stacks: RawMap) -> None:
        from bpfload.stacks.resolver import StackResolver

        self.resolver: StackResolver = StackResolver()
        self._new: RawMap | None = new_stacks
        self._known = known_stacks
        self._stacks = WeakValueDictionary[int, Stack]()
        self._met, self._met_before = dict[int, Stack](), dict[int, Stack]()
        self._round_ends_at = ROUND
        self._lock = threading.Lock()  # another thread must not find a sighting half taken

    def find(self, number: int) -> Stack:
        if number not in self._stacks:
            self.keep_up()
        if (stack := self._stacks.get(number)) is None:
            return Stack(number, ())
        return self._met.setdefault(number, stack)

    def remember(self, value: object) -> None:
        """Keep the frames of stacks that Python puts in a map, which holds only their numbers."""
        if isinstance(value, Stack):
            self._keep(value)
        for item in value if isinstance(value, tuple) else ():
            self.remember(item)

    @property
    def is_round_over(self) -> bool:
        return len(self._met) >= self._round_ends_at

    def start_round(self, meet_those_in_maps: Callable[[], None]) -> None:
        """Every message that was sent before the last round began must have been decoded."""
        for _ in self._known.batches(delete=True):  # so that handlers send the frames again
            pass
        oldest, self._met_before, self._met = self._met_before, self._met, {}
        meet_those_in_maps()
        oldest.clear()
        self._round_ends_at = len(self._met) + ROUND

    def keep_up(self) -> None:
        with self._lock:
            self._name_new_stacks()

    def close(self) -> None:
        """The stacks seen so far keep their names."""
        with self._lock:
            self._name_new_stacks()
            self._new = None
            self.resolver.close()

    def _keep(self, stack: Stack) -> None:
        self._met[stack.number] = self._stacks.setdefault(stack.number, stack)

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
            self._keep(Stack(number, frames))
        self.resolver.catch_up(now)
