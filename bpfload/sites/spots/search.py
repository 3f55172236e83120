"""The spots for each kind of point, less those that cannot take a probe."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bpfload.errors import ResolveError
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.gopclntab import is_go
from bpfload.formats.image import Image
from bpfload.lang.model import Probe, Where, listed
from bpfload.sites import functions
from bpfload.sites.spaces import Space
from bpfload.sites.spots import entries, instances, statements, unrolling
from bpfload.sites.spots.entries import Spot

_Missed = dict[str, list[Spot]]  # each reason why hits are missed, and the spots that it concerns


def find_spots(space: Space, probe: Probe, warnings: list[str]) -> list[Spot]:
    image, point = space.image, probe.point
    missed: _Missed = {}
    if point.file and not point.function and _names_go_function(image, point.file):
        point = point._replace(function=point.file, file=None)
    if point.address is not None:
        found = [entries.at_address(image, space.in_file(point.address))]
    elif point.function is None:
        if image.info is None:
            raise ResolveError(
                f"cannot probe {point}", image.why_no_debug_info(), "building with -g"
            )
        found = statements.in_file(image, point.file or "", point.line or 0)
    else:
        found = _in_function(image, point, probe.inlines, missed)
    if point.line and probe.inlines and (lacking := statements.copies_without(image, found)):
        missed[
            f"{point} is not marked in the copies in {_holders(lacking)}: it cannot run there,"
            " or it was merged with other code and its hits are missed"
        ] = lacking
    found = unrolling.with_copies(image, found)
    if not probe.inlines:
        found = _out_of_line(found, point, "inlines=no leaves none", "inlines=yes")
    refusals = {
        spot: reason
        for spot in found
        if (reason := space.refusal(spot.address) or _misplacement(space, spot))
    }
    if refusals:
        reason = next(iter(refusals.values()))
        if len(refusals) == len(found):
            raise ResolveError(f"cannot probe {point}", reason)
        missed[f"{point} is not probed in {_holders(list(refusals))}: {reason}"] = list(refusals)
    warnings += missed
    concerned = {reason: {spot.function for spot in lost} for reason, lost in missed.items()}
    kept = {
        spot._replace(missed=tuple(why for why in missed if spot.function in concerned[why]))
        if missed
        else spot
        for spot in found
        if spot not in refusals
    }
    return sorted(kept, key=lambda spot: spot.position)


def inlined_spots(space: Space, function: Entry, copies: Sequence[Entry]) -> list[Spot]:
    """Where these calls start, which are inlined in a function."""
    image, by_origin = space.image, defaultdict(list)
    for copy in copies:
        by_origin[instances.origin_of(copy)].append(copy)
    starts = {
        (spot.position, spot.function): spot
        for twins in by_origin.values()
        for spot in entries.of_twins(image, function, twins, twins[0].name)
    }
    found = [spot for start in starts.values() for spot in _marked(image, start)]
    found = [*dict.fromkeys(unrolling.with_copies(image, found))]
    return [s for s in found if not (space.refusal(s.address) or _misplacement(space, s))]


def _names_go_function(image: Image, text: str) -> bool:
    """`main.work:3` has the form of FILE:LINE."""
    is_possible = is_go(image.elf) and not text.endswith(".go")
    return is_possible and bool(entries.entries(image, Where(text)))


def _misplacement(space: Space, spot: Spot) -> str:
    """The kernel checks a kprobe's address, but would let a uprobe corrupt an instruction."""
    if space.user and spot.instance:
        code = instances.code_of(instances.outermost(spot.instance), space.image)
        if code.is_inside_instruction(spot.address):
            return (
                "the debug info points inside an instruction, so it is damaged or not this file's"
            )
    return ""


def function_entries(image: Image, point: Where) -> list[Spot]:
    found = entries.entries(image, point)
    if not found:
        body = (point.function or "").rpartition("::")[2] + "::{async_fn#0}"
        if next(entries.described(image, body), None):
            cause = "it is an async function, and the compiler left no code that makes its future"
            raise ResolveError(f"cannot probe {point}", cause, f"{body}, which polls it")
        known = image.symbols.function_names() | (
            image.info.names("functions") if image.info else set()
        )
        if image.info and point.function in image.info.names("functions"):
            raise ResolveError(
                f"cannot probe {point}", "the compiler or the linker left no code of it"
            )
        error = functions.no_such_function(
            image.elf, image.symbols, point.function or "", known, image.root
        )
        if not error.is_elsewhere and (not image.info or image.info.missing_parts):
            error.cause = image.why_no_debug_info()
        raise error
    return found


def _in_function(image: Image, point: Where, inlines: bool, missed: _Missed) -> list[Spot]:
    found = function_entries(image, point)
    if point.line:
        return statements.in_function(image, found, point.line)
    unknown = [s for s in found if not (s.instance or instances.described_at(image, s.address))]
    if unknown and inlines and point.offset is None:
        missed[f"inlined copies of {_holders(unknown)} cannot be seen without debug info"] = unknown
    if is_go(image.elf) and all(s.instance and s.instance.own("trampoline") for s in found):
        missed[f"{point} is a wrapper that Go made, which direct calls do not pass"] = found
    if point.is_return or point.offset is not None:
        inlined = [spot for spot in found if spot.is_inlined]
        remedy = f"a line of it, as in {point.function}:1"
        found = _out_of_line(found, point, f"{point.function} is inlined everywhere", remedy)
        if inlined and inlines:
            missed[f"{point} misses the calls that are inlined in {_holders(inlined)}"] = inlined
    if point.offset is not None:
        return [entries.at_offset(image, spot, point.offset) for spot in found]
    return [spot for entry in found for spot in _marked(image, entry)]


def _marked(image: Image, entry: Spot) -> list[Spot]:
    is_lost = entry.instance and instances.has_lost_mark(entry.instance)
    return statements.at_first_statement(image, entry) if is_lost else [entry]


def _out_of_line(found: list[Spot], point: Where, cause: str, remedy: str) -> list[Spot]:
    kept = [spot for spot in found if not spot.is_inlined]
    if not kept:
        raise ResolveError(f"cannot probe {point}", cause, remedy)
    return kept


def _holders(found: Sequence[Spot]) -> str:
    names = {instances.outermost(s.instance).name if s.instance else s.function for s in found}
    return listed(sorted(names))
