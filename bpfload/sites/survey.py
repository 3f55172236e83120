"""What can be probed: the variables at a point, and the lines of a function or file."""

from __future__ import annotations

from collections import defaultdict

from bpfload.errors import ResolveError
from bpfload.lang.model import Fetch, Probe, Site
from bpfload.progress import tracked
from bpfload.sites.providers.candidate import Search
from bpfload.sites.resolve import Resolver, local_argument
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class FunctionLines(NamedTuple):
    function: str  # empty for a whole file
    file: str
    declared: int  # the line that FUNC:LINE counts from
    lines: tuple[int, ...]


def variables(
    probe: Probe, target: Target, *, strings: bool = False
) -> list[tuple[Site, tuple[Fetch, ...]]]:
    """Every variable in scope at each site, with or without a value. Parameters come first."""
    resolver, found = Resolver(probe, target, False, strings), []
    for candidate in tracked(resolver.candidates, "listing variables"):
        site = resolver.site_of(candidate, [local_argument(name) for name in candidate.names()])
        found.append((site._replace(fetches=()), site.fetches))
    return found


def lines(probe: Probe, target: Target) -> list[FunctionLines]:
    """The lines on which code starts, for each function that the point names, or for its file."""
    from bpfload.sites.providers.btf import GET_DWARF
    from bpfload.sites.providers.dwarf import open_space
    from bpfload.sites.spots import search, statements

    if probe.point.event:
        raise ResolveError(f"cannot list the lines of {probe.point}", "it is no function or file")
    space, point = open_space(Search(probe, target, False, [], [])), probe.point
    if space is None:
        raise ResolveError(f"cannot list the lines of {point}", "lines need DWARF", GET_DWARF)
    if point.function is None and point.file:
        return [
            FunctionLines(
                "", point.file, 0, tuple(statements.lines_of_file(space.image, point.file))
            )
        ]
    if point.function is None:
        point = point._replace(function=search.find_spots(space, probe, [])[0].function)
    by_definition = defaultdict(list)
    for spot in search.function_entries(space.image, point):
        by_definition[spot.function, spot.file or "", spot.line or 0].append(spot)
    described = {key: spots for key, spots in by_definition.items() if key[1]} or by_definition
    return [
        FunctionLines(*definition, tuple(statements.lines_of_function(space.image, entries)))
        for definition, entries in described.items()
    ]
