"""The arguments that no debug info declares, which only the calling convention can place."""

from __future__ import annotations

import re

from bpfload.formats.image import Image
from bpfload.lang.access import Object
from bpfload.lang.dwarf_types import type_of
from bpfload.lang.types import VOID
from bpfload.sites import functions, go_convention, positions
from bpfload.sites.spaces import Space
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot
from bpfload.sites.variables.scopes import Scope

# The suffixes of the clones whose parameters the optimiser chose.
_REWORKED = re.compile(r"\.(isra|constprop|specialized|argprom)\b")


def undeclared_argument(space: Space, spot: Spot, scope: Scope | None, position: int) -> Object:
    """It is one of a function without debug info, or one that `...` stands for."""
    image, function = space.image, spot.instance
    declared, result = [], VOID
    if function and scope and image.info and not instances.is_assembly(function):
        # With -g1, a function has neither parameters nor a prototype.
        is_described = scope.parameters or function.number("prototyped")
        takes_more = any(instances.origin_of(function).children("unspecified_parameters"))
        if is_described and not takes_more:
            raise positions.beyond_last(spot.function, position, [p.name for p in scope.parameters])
        declared = [type_of(parameter, image.info) for parameter in scope.parameters]
        result = type_of(function, image.info)
    if doubt := _doubt(image, spot):
        return positions.unplaced(doubt)
    if (table := image.go_table) and is_go_function(image, spot):
        if not table.passes_in_registers or spot.function.endswith((".abi0", ".wrapper")):
            return positions.unplaced("this Go function takes its arguments on the stack")
        return Object(positions.WORD, go_convention.passed_word(image.arch, position))
    return positions.passed_word(image.arch, position, space.user, declared, result)


def is_go_function(image: Image, spot: Spot) -> bool:
    """Go's table also lists the C functions that its own linker took in. Theirs are plain names."""
    table = image.go_table if "." in spot.function else None
    return bool(table and table.function_at(spot.address))


def _doubt(image: Image, spot: Spot) -> str:
    """Say why the calling convention may not hold at a spot, if so."""
    names = [symbol.name for symbol in image.symbols.starting_at(spot.address)]
    if names:
        is_start = not spot.is_inlined
    elif image.symbols.is_complete:
        is_start = spot.is_call and not spot.is_inlined
    else:  # a stripped file's unwind rules still show where its functions start
        is_start = any(row.start == spot.address for row in image.frames.rows(spot.address)[:1])
    if not is_start:
        return "arguments have a known place only where a call enters a function"
    if names and all(functions.is_fragment(name) or _REWORKED.search(name) for name in names):
        return f"the optimiser made {names[0]}, whose parameters only debug info can place"
    return ""
