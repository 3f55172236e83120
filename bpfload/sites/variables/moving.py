"""Where an entry probe may go instead, to find a parameter that is not yet in its place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice

from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.machine.code import Instruction
from bpfload.lang import ir
from bpfload.lang.ir import Load, Reg, Source, Value
from bpfload.sites.spaces import Space
from bpfload.sites.spots import instances
from bpfload.tuples import NamedTuple

MAX_MOVE = 16  # instructions


class Stop(NamedTuple):
    address: int  # the probe's, which stays before padding
    position: Position
    passed: Instruction  # the one just before


def onward(
    space: Space,
    instance: Entry,
    start: int,
    kept: Collection[Source],
    *,
    reads: bool,
    follows: bool,
    pinned: bool,
) -> Iterator[Stop]:
    """Where a probe still fires as often, and `kept` still gives what it does at `start`.

    `reads` says that other memory is read too, and `follows` that `kept` may lead there.
    A `pinned` probe passes only padding.
    """
    nodes = [node for source in kept for node in ir.nodes(source)]
    held = {node.name for node in nodes if isinstance(node, Reg)}
    loads = follows or any(isinstance(node, Load) or not isinstance(node, Value) for node in nodes)
    unsafe = ["store"] if reads or loads else []
    if loads and instance.tag == "inlined_subroutine":
        unsafe.append("spill")  # its pointers may lead into the frame
    pinned |= space.image.arch.instruction_pointer in held
    address, last = start, max((end for _, end in lists.ranges(instance)), default=start)
    code = instances.code_of(instances.outermost(instance), space.image)
    for instruction in islice(code.straight_from(start), MAX_MOVE):
        if instruction.effect != "none" or address != start:
            address = instruction.end
        # The kernel turns some of its NOPs into jumps.
        pinned |= instruction.effect == "none" and not space.user
        if instruction.effect in unsafe or (pinned and address != start):
            return
        if instruction.end > last or (held and held & code.written_by(instruction)):
            return
        # The caller's instructions may lie between, and compute the very value that we lack.
        if any(lists.covers(instance, at) for at in (instruction.address, instruction.end)):
            yield Stop(address, Position(instruction.end), instruction)
