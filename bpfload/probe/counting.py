"""Finds the spots whose hits may not match the calls or lines that the source runs."""

from __future__ import annotations

from bpfload.elf import lines, lists
from bpfload.elf.image import Image
from bpfload.elf.lists import LAST_VIEW
from bpfload.elf.units import Entry
from bpfload.probe import folding, instances
from bpfload.probe.model import listed
from bpfload.probe.spots import Spot

_CONSTANTS = (b"\x10", b"\x11", *(bytes([lit]) for lit in range(0x30, 0x50)))  # constu, consts, lit


def doubt(image: Image, spot: Spot, is_program: bool) -> str:
    if spot.instance is None or spot.position.view == LAST_VIEW:
        return ""
    function = instances.outermost(spot.instance)
    if spot.is_entry and instances.has_lost_mark(spot.instance):
        where = f"gcc left no mark where {spot.function} starts in {function.name}"
        return f"{where}, so its probe there is at its first statement, and may miss or repeat hits"
    # A kernel function starts with ftrace's hook, which no loop includes.
    code = instances.code_of(function, image)
    if spot.is_entry and (is_program or spot.is_inlined) and code.is_target(spot.address):
        every = code.instructions.values()
        jumps = (jump for jump in every if jump.target == spot.address and jump.effect != "call")
        if any(
            jump.address >= spot.address and lists.covers(spot.instance, jump.address)
            for jump in jumps
        ):
            return f"{spot.function} starts with a loop, so its probe may fire on every pass"
    if (
        spot.is_entry
        and spot.is_inlined
        and _has_no_code(spot.instance)
        and code.is_join(spot.address)
    ):
        where = f"{spot.function} left no code in {function.name}"
        return f"{where}, so its probe there may fire on other paths too"
    if spot.is_entry:
        is_marked = not spot.is_inlined or "GNU_entry_view" in spot.instance.attributes
    else:
        is_marked = function.unit.is_from_gcc
    if not is_marked and _is_unrolled(spot, spot.instance, function):
        what = spot.function if spot.is_entry else f"line {spot.line}"
        return (
            f"a loop in {function.name} seems unrolled, and its compiler marks only the first"
            f" copy of {what}: hits may be missed"
        )
    return ""


def sharing(image: Image, spot: Spot) -> str:
    function = instances.outermost(spot.instance) if spot.instance else None
    function = function or instances.described_at(image, spot.address)
    start = instances.entry_of(function, image) if function else None
    if not function or not start:
        return ""
    others = folding.folded_into(function, start.address, image)
    names = listed([instances.full_name(function), *others])
    return f"{names} share their code, so a probe in one fires for all" if others else ""


def _has_no_code(instance: Entry) -> bool:
    return all(start == end for start, end in lists.ranges(instance))


def _is_unrolled(spot: Spot, instance: Entry, function: Entry) -> bool:
    """Whether a variable from outside takes several constants while the spot's code runs."""
    if spot.is_entry:
        spans = lists.ranges(instance)
    else:
        table = lines.table_of(function.unit)
        rows = [row for span in lists.ranges(function) for row in table.between(*span)]
        spans = [(row.address, row.address + 1) for row in rows if row.line == spot.line]
    scopes = [function]
    for scope in scopes:
        for variable in scope.children("variable"):
            constants = {
                expression
                for start, end, expression in lists.locations(variable)
                if expression.startswith(_CONSTANTS)
                and any(low < end.address and start.address < high for low, high in spans)
            }
            if len(constants) > 1:
                return True
        inner = scope.children("lexical_block", "inlined_subroutine")
        around = (block for block in inner if lists.covers(block, spot.address))
        scopes += (block for block in around if not (spot.is_entry and block is instance))
    return False
