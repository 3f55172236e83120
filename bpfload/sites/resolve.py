"""From a Probe to its Sites, each with a Fetch for every argument."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bpfload.errors import ResolveError
from bpfload.formats.elf.symtab import is_glob
from bpfload.lang.definitions import EXPANDING, distinct_names
from bpfload.lang.ir import is_certain
from bpfload.lang.model import Argument, Probe, Resolution, Site, listed
from bpfload.progress import tracked
from bpfload.sites.locate import Candidate, Findings, candidates
from bpfload.sites.notrace import closed_symbols
from bpfload.target import Target


def resolve(
    probe: Probe,
    target: Target,
    *,
    attaching: bool = True,
    allow_missing: bool = False,
    strings: bool = False,
) -> Resolution:
    """Unless `attaching`, any file is read, even one that belongs to no running code.

    `allow_missing` accepts an argument that has a value at no site.
    With `strings`, a `char *` needs no cast to be text.
    """
    notes = Findings([], [])
    found = candidates(probe, target, notes, attaching, strings)
    # With one site, the kernel's own refusal says as much, and sooner.
    if attaching and not probe.binary and len(found) > 1:
        found = _open_to_kprobes(probe, found, target, notes)
    arguments = _expanded(probe.args, found)
    sites = []
    for candidate in tracked(found, f"placing the arguments of {probe.point}"):
        candidate.settle(arguments)
        sites.append(site_of(candidate, arguments, probe))
    if probe.binary:
        found, sites = _safely_placed(probe, found, sites, target, notes)
    notes.warnings.extend(_doubts(found))
    for index, argument in enumerate(arguments):
        is_asked_for = any(argument.root == given.root for given in probe.args)
        if is_asked_for and all(argument.name in candidate.errors for candidate in found):
            raise found[0].errors[argument.name]
        if (
            is_asked_for
            and not allow_missing
            and all(s.fetches[index].source is None and not s.fetches[index].doubt for s in sites)
        ):
            raise _nowhere(probe, sites, index, found)
        notes.warnings.extend(_gaps(sites, index))
    return Resolution(tuple(sites), tuple(dict.fromkeys(notes.warnings)), tuple(notes.assumptions))


def site_of(candidate: Candidate, arguments: Sequence[Argument], probe: Probe) -> Site:
    """The finished site. It says how its count may be off, and lacks the values in doubt."""
    site, fetches = candidate.site(), tuple(map(candidate.fetch, arguments))
    doubts = candidate.doubts()
    return site._replace(
        fetches=fetches if probe.doubtful else tuple(fetch.withheld() for fetch in fetches),
        may_be_short=(*site.may_be_short, *(doubt.what for doubt in doubts if doubt.is_short)),
        may_be_over=(*site.may_be_over, *(doubt.what for doubt in doubts if doubt.is_over)),
    )


def _safely_placed(
    probe: Probe, found: list[Candidate], sites: list[Site], target: Target, notes: Findings
) -> tuple[list[Candidate], list[Site]]:
    """Less those at an instruction that a kernel gets wrong, and that cannot move."""
    from bpfload.sites.code.sites import placed

    kept, errors = [], []
    for candidate, site in zip(found, sites, strict=True):
        try:
            kept.append((candidate, placed(site, probe, target)))
        except ResolveError as error:
            errors.append(error)
    if errors and not kept:
        raise errors[0]
    notes.warnings.extend(f"{error.what}: {error.cause}" for error in errors)
    missed = tuple(error.what for error in errors if not is_glob(probe.point.function or ""))
    sites = [site._replace(may_be_short=site.may_be_short + missed) for _, site in kept]
    return [candidate for candidate, _ in kept], sites


def _open_to_kprobes(
    probe: Probe, found: list[Candidate], target: Target, notes: Findings
) -> list[Candidate]:
    sites = [candidate.site() for candidate in found]
    closed = closed_symbols(sites, target)
    cause = "the kernel allows no kprobes in a function that ftrace cannot hook"
    kept = [each for each, site in zip(found, sites, strict=True) if site.symbol not in closed]
    if not kept:
        raise ResolveError(f"cannot probe {probe.point}", cause, "one of its callers")
    if closed:
        notes.warnings.append(f"{probe.point} is not probed in {listed(sorted(closed))}: {cause}")
    return kept


def _expanded(given: Sequence[Argument], found: Sequence[Candidate]) -> tuple[Argument, ...]:
    """`$params` and `$vars` stand for every name that any of the sites has."""
    arguments, seen = [], {argument.name for argument in given if not argument.steps}
    for argument in given:
        if argument.root not in EXPANDING:
            arguments.append(argument)
            continue
        names = dict.fromkeys(name for each in found for name in _names(each, argument.root))
        arguments += [Argument(name, name, is_local=True) for name in names if name not in seen]
        seen |= names.keys()
        if not names and (lack := found[0].lack_of_names()):
            raise ResolveError(f"cannot expand {argument.root}", lack, "naming registers instead")
    return distinct_names(arguments)


def _names(candidate: Candidate, root: str) -> list[str]:
    """Every parameter, and for `$vars` the locals that have a value."""
    parameters = candidate.names(parameters_only=True)
    others = [name for name in candidate.names() if name not in parameters and root == "$vars"]
    return parameters + [n for n in others if candidate.fetch(Argument(n, n)).source is not None]


def _doubts(found: Sequence[Candidate]) -> list[str]:
    places: dict[str, set[str]] = defaultdict(set)
    for doubt in (doubt for candidate in found for doubt in candidate.doubts()):
        places[doubt.what].update([doubt.where] if doubt.where else [])
    return [
        f"{what} (inlined in {listed(sorted(names))})" if names else what
        for what, names in places.items()
    ]


def _gaps(sites: Sequence[Site], index: int) -> list[str]:
    by_reason = defaultdict(list)
    for site in sites:
        fetch = site.fetches[index]
        if fetch.source is None:
            by_reason["is missing", fetch.reason].append(str(site))
        elif fetch.doubt:
            by_reason["may be wrong", fetch.doubt].append(str(site))
        elif not is_certain(fetch.source):
            by_reason["is missing", "it can be recovered on some hits only"].append(str(site))
    expression = sites[0].fetches[index].expression
    return [
        f"{expression} {state} at {len(places)} of {len(sites)} sites ({listed(places)}): {reason}"
        for (state, reason), places in by_reason.items()
    ]


def _nowhere(
    probe: Probe, sites: Sequence[Site], index: int, found: Sequence[Candidate]
) -> ResolveError:
    fetches = [site.fetches[index] for site in sites]
    live = dict.fromkeys(
        name
        for candidate in found[:20]
        for name in candidate.names()
        if candidate.fetch(Argument(name, name)).withheld().source is not None
    )
    return ResolveError(
        f"cannot fetch {fetches[0].expression!r} at {probe.point}",
        "; ".join(list(dict.fromkeys(fetch.reason for fetch in fetches))[:3]),
        f"another line, or a live variable ({', '.join(live) or 'there is none'})",
    )
