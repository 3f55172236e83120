"""Finds the spots whose hits may not match the calls or lines that the source runs."""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import LAST_VIEW
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.formats.machine.code import FunctionCode
from bpfload.lang.model import SiteWarning, listed
from bpfload.sites.spots import folding, instances, source_text, statements, unrolling
from bpfload.sites.spots.entries import Spot


def miscount(image: Image, spot: Spot, is_program: bool) -> SiteWarning | None:
    """Why a spot may fire more or less often than its source runs, if it may."""
    instance = spot.instance
    if instance is None or spot.position.view == LAST_VIEW:
        return None
    where = instances.outermost(instance).name if spot.is_inlined else ""
    if spot.is_entry and instances.has_lost_mark(instance):
        what = (
            f"gcc left no mark where {spot.function} starts, so its probe may miss or repeat hits"
        )
        return SiteWarning(what, where, is_short=True, is_over=True)
    if what := _why_over(image, spot, instance):
        return SiteWarning(what, where, is_over=True)
    if what := _why_short(image, spot, instance, is_program):
        return SiteWarning(what, where, is_short=True, is_over=spot.is_copy)
    return None


def folded(image: Image, spot: Spot) -> Iterator[SiteWarning]:
    function = instances.outermost(spot.instance) if spot.instance else None
    function = function or instances.described_at(image, spot.address)
    start = instances.entry_of(function, image) if function else None
    if function and start and (others := folding.folded_into(function, start.address, image)):
        names = listed([instances.full_name(function), *others])
        yield SiteWarning(
            f"{names} share their code, so a probe in one fires for all", is_over=True
        )


def _why_over(image: Image, spot: Spot, instance: Entry) -> str:
    function, name, line = instances.outermost(instance), spot.function, spot.line or 0
    code = instances.code_of(function, image)
    # Out of line, a kernel function starts with ftrace's hook, and a program's probe ignores loops.
    if spot.is_entry and spot.is_inlined and _is_loop(code, spot.address, instance):
        return f"{name} starts with a loop, so its probe may fire on every pass"
    if spot.is_entry and spot.is_inlined and _has_no_code(instance) and code.is_join(spot.address):
        return f"{name} left no code, so its probe may fire on other paths too"
    if not spot.is_entry and _is_overtaken(spot, function) and code.is_join(spot.address):
        return f"line {line} left no code, so its probe may fire on other paths too"
    is_reordered = spot.is_line and _is_optimised_by_llvm(function)
    if is_reordered and statements.is_speculated(image, instance, spot.address, line):
        return f"line {line} starts before its condition, so its probe may fire on other paths too"
    return ""


def _why_short(image: Image, spot: Spot, instance: Entry, is_program: bool) -> str:
    function, name = instances.outermost(instance), spot.function
    code = instances.code_of(function, image)
    if spot.is_entry:
        is_marked = not spot.is_inlined or "GNU_entry_view" in instance.attributes
    else:
        is_marked = function.unit.is_from_gcc
    is_flattened = not function.unit.is_from_gcc and _lacks_loop(spot, code)
    if is_flattened or spot.is_copy or (not is_marked and _has_copies(image, spot, function)):
        what = name if spot.is_call else f"line {spot.line}"
        return f"a loop seems unrolled, and the hits of {what} may not match its passes"
    if spot.is_entry and not is_marked and is_program and _is_bypassed(image, spot, instance):
        return f"{name} has code that is reached without its first address, so hits may be missed"
    return ""


def _has_copies(image: Image, spot: Spot, function: Entry) -> bool:
    if unrolling.is_unrolled(spot):
        return True
    return _is_optimised_by_llvm(function) and any(unrolling.repetitions(image, spot))


def _is_optimised_by_llvm(function: Entry) -> bool:
    return function.unit.is_from_llvm and not instances.is_unoptimised(function)


def _is_loop(code: FunctionCode, head: int, instance: Entry) -> bool:
    """Whether the instance's own code jumps back there."""
    every = code.instructions.values() if code.is_target(head) else ()
    jumps = (jump.address for jump in every if jump.target == head and jump.effect != "call")
    own = [address for address in jumps if address >= head and lists.covers(instance, address)]
    return bool(own and code.reached([head], own))


def _is_bypassed(image: Image, spot: Spot, instance: Entry) -> bool:
    ways = instances.ways_into(instance, image)
    return len(ways) > 1 and bool(ways - {spot.address})


def _lacks_loop(spot: Spot, code: FunctionCode) -> bool:
    """Whether the source has a line in a loop, and no loop in the instance's code leads to it."""
    instance = spot.instance
    if not (instance and spot.line):
        return False
    file, declared = lines.file_of(instance), instance.number("decl_line")
    if not (file and declared and file == spot.file and spot.line > declared):
        return False
    if (
        not source_text.is_in_loop(file, declared, spot.line)
        or spot.address not in code.instructions
    ):
        return False
    # A line before a `break` or `return` is in no cycle itself.
    heads = (head for head in code.targets if lists.covers(instance, head))
    loops = [head for head in heads if _is_loop(code, head, instance)]
    return not code.reached(loops, [spot.address])


def _is_overtaken(spot: Spot, function: Entry) -> bool:
    """Whether another line's statement starts at the same address, after the spot's."""
    rows = lines.table_of(function.unit).between(spot.address, spot.address + 1)
    later = (row for row in rows if row.view > spot.position.view and row.flags & lines.STATEMENT)
    return any(row.line != spot.line for row in later) and function.unit.has_views


def _has_no_code(instance: Entry) -> bool:
    return all(start == end for start, end in lists.ranges(instance))
