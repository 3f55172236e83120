"""Finds the further copies of a line or an inlined call in a loop that LLVM has unrolled.

LLVM describes all the copies as one. But a call or a store happens once for each time that its
source runs, so each repetition of the first one belongs to another copy.
"""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.formats.machine.code import Instruction
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot

_CONSTANTS = (b"\x10", b"\x11", *(bytes([lit]) for lit in range(0x30, 0x50)))  # constu, consts, lit


def with_copies(image: Image, found: list[Spot]) -> list[Spot]:
    taken = {(spot.instance, spot.address) for spot in found}
    more = {
        (spot.instance, address): spot._replace(
            position=Position(address), is_entry=spot.is_call, is_copy=True
        )
        for spot in found
        if spot.instance and spot.instance.unit.is_from_llvm
        if (spot.is_line or (spot.is_call and spot.is_inlined)) and is_unrolled(spot)
        for address in repetitions(image, spot)
    }
    return [*found, *(spot for key, spot in more.items() if key not in taken)]


def is_unrolled(spot: Spot) -> bool:
    """Whether a variable from outside takes several constants while the spot's code runs."""
    assert spot.instance
    function = instances.outermost(spot.instance)
    if spot.is_call:
        spans = lists.ranges(spot.instance)
    else:
        table = lines.table_of(function.unit)
        spans = [
            (row.address, max(following, row.address + 1))
            for start, end in lists.ranges(function)
            for rows in [table.between(start, end)]
            for row, following in zip(rows, [*(r.address for r in rows[1:]), end], strict=False)
            if row.line == spot.line
        ]
    scopes = _scopes(function, spot.address)
    if spot.is_call and spot.instance in scopes:
        scopes = scopes[: scopes.index(spot.instance)]
    return any(_counts(scope, spans) for scope in scopes)


def repetitions(image: Image, spot: Spot) -> Iterator[int]:
    """Where the code starts that repeats the first call or store of a spot."""
    instance = spot.instance
    assert instance
    function = instances.outermost(instance)
    code, table = instances.code_of(function, image), lines.table_of(function.unit)

    def source(instruction: Instruction) -> tuple[Entry, int, int]:
        row, inner = (
            table.at(instruction.address),
            instances.innermost(function, instruction.address),
        )
        return (inner, row.line, row.column) if row else (inner, 0, 0)

    def is_own(instruction: Instruction) -> bool:
        if spot.is_call:
            return lists.covers(instance, instruction.address)
        return source(instruction)[:2] == (instance, spot.line)

    first = next((i for i in code.run_from(spot.address) if _acts(i) and is_own(i)), None)
    if first is None or not source(first)[1]:
        return
    # The first act of a call may lie in a loop of its own.
    inner = _scopes(instance, first.address) if spot.is_call else []
    if any(_counts(scope, lists.ranges(instance)) for scope in inner[1:]):
        return
    opening = source(code.instructions[spot.address])
    for other in code.within(lists.ranges(instance)):
        is_alike = other != first and other.effect == first.effect
        if (
            is_alike
            and code.destination(other) == code.destination(first)
            and source(other) == source(first)
        ):
            start = other
            for earlier in code.straight_before(other.address):
                if earlier.effect == "branch" or (_acts(earlier) and is_own(earlier)):
                    break
                start = earlier if source(earlier) == opening else start
            yield start.address


def _acts(instruction: Instruction) -> bool:
    return instruction.effect in ("call", "store")


def _scopes(outer: Entry, address: int) -> list[Entry]:
    """A scope, and those in it that hold an address, outermost first."""
    scopes = [outer]
    for scope in scopes:
        inner = scope.children("lexical_block", "inlined_subroutine")
        scopes += (block for block in inner if lists.covers(block, address))
    return scopes


def _counts(scope: Entry, spans: list[tuple[int, int]]) -> bool:
    """Whether one of a scope's variables takes several constants within some spans."""
    for variable in scope.children("variable"):
        constants = {
            expression
            for start, end, expression in lists.locations(variable)
            if expression.startswith(_CONSTANTS)
            and any(low < end.address and start.address < high for low, high in spans)
        }
        if len(constants) > 1:
            return True
    return False
