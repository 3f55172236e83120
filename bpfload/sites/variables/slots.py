"""A variable whose address is taken has a slot in the frame, which optimised code fills late.

Debug info names the slot for the variable's whole life, so only the code tells what it holds.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import takewhile

from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.machine.code import FunctionCode, Instruction
from bpfload.lang.ir import register_offset
from bpfload.lang.locations import InMemory, Location
from bpfload.sites.spots import instances
from bpfload.tuples import NamedTuple

_STACK = ("sp", "bp", "x29")
_PLAIN_STORE = re.compile(r"v?mov|st")


class FrameSlot(NamedTuple):
    """One place in the frame, under each pair of a register and an offset that leads there."""

    code: FunctionCode
    names: set[tuple[str, int]]

    def is_stored_by(self, instruction: Instruction) -> bool:
        return instruction.effect in ("spill", "store") and self._is_used_by(instruction)

    def first_store(self, instructions: Iterable[Instruction]) -> Instruction | None:
        return next(filter(self.is_stored_by, instructions), None)

    def is_stored_in(self, instance: Entry) -> bool:
        return self.first_store(self.code.within(lists.ranges(instance))) is not None

    def is_assignment(self, store: Instruction, instance: Entry) -> bool:
        """Whether a statement of the instance wrote a store, or computed what it stores."""
        code, stored = self.code, self.code.read_by(store) - {name for name, _ in self.names}
        writers = (i for i in code.straight_before(store.address) if code.written_by(i) & stored)
        return any(instances.is_in_body(instance, i) for i in (store, next(writers, store)))

    def is_dead(self, address: int) -> bool:
        """Whether it is about to be overwritten unread, so that no store need have reached it."""
        ahead = (i for i in self.code.straight_from(address) if self._is_used_by(i))
        use = next(ahead, None)
        if not (use and self.is_stored_by(use) and _PLAIN_STORE.match(self.code.text(use)[0])):
            return False
        behind = takewhile(lambda i: i.effect != "call", self.code.straight_before(address))
        return self.first_store(behind) is None

    def _is_used_by(self, instruction: Instruction) -> bool:
        return any(self.code.accesses(instruction, *name) for name in self.names)


def slot_of(place: Location, code: FunctionCode) -> FrameSlot | None:
    """None unless the place is in the frame. gcc may name it by a register with its address."""
    stated = register_offset(place.address) if isinstance(place, InMemory) else None
    if stated is None:
        return None
    register, offset = stated
    names = {stated} if register in _STACK else set()
    for pointer, base, distance in code.frame_pointers:
        if pointer == register:
            names |= {stated, (base, distance + offset)}
    return FrameSlot(code, names) if names else None
