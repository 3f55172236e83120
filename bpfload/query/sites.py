"""What `bpfload sites` does: it finds where a probe lands, and what can be had there."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from bpfload.errors import BpfWarning, UsageError
from bpfload.formats.elf.symtab import is_glob
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path
from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import Probe, Site
from bpfload.sites import survey
from bpfload.sites.code.costs import SiteCost, site_cost
from bpfload.sites.code.library import library_of
from bpfload.sites.default_binary import with_binary
from bpfload.sites.linking import files_of_process
from bpfload.sites.providers.dwarf import is_foreign
from bpfload.sites.resolve import Resolver
from bpfload.target import Target
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.planner.fentry import EntryProbe
    from bpfload.planner.return_probes import ReturnProbe
    from bpfload.sites.catalogue import Offer


class FoundSite(NamedTuple):
    """One place where a definition lands. Its `site.fetches` say where each value is."""

    site: Site
    return_probe: ReturnProbe | None  # how a return is seen
    assumptions: tuple[str, ...] = ()  # what the target could not tell
    entry_probe: EntryProbe | None = None  # how `probe` sees any other place in the kernel's code
    cost: SiteCost | None = None  # of a hit in a program


def find_sites(
    definition: str | Probe,
    target: Target | None = None,
    *,
    binary: Path | None = None,
    module: str | None = None,
    variables: bool = False,
) -> list[FoundSite]:
    """Resolve a definition. With `variables`, every variable in scope is among the fetches.

    For a glob, a tracepoint or a mark with no arguments, each site's own parameters are.
    """
    target = target or live_target()
    probe = _parsed(definition, binary, module, target)
    assumptions: tuple[str, ...] = ()
    if variables:
        sites = [site._replace(fetches=found) for site, found in survey.variables(probe, target)]
    else:
        resolution = Resolver(probe, target, attaching=False).resolve(listing=_is_listing(probe))
        for warning in resolution.warnings:
            warnings.warn(warning, BpfWarning, stacklevel=2)
        sites, assumptions = list(resolution.sites), tuple(resolution.assumptions)
    if not variables and any(site.is_kprobe for site in sites) and not _is_foreign(target):
        from bpfload.planner.fentry import entry_probes

        entries = zip(sites, entry_probes(sites, target), strict=True)
        return [FoundSite(site, None, assumptions, how) for site, how in entries]
    if not any(site.is_return for site in sites):
        costs = (site_cost(s, target) if s.binary and not variables else None for s in sites)
        return [FoundSite(s, None, assumptions, None, c) for s, c in zip(sites, costs, strict=True)]
    from bpfload.planner.return_probes import return_probes  # with much of the planner

    pairs = zip(sites, return_probes(sites, target), strict=True)
    return [FoundSite(site, how, assumptions, None, how and how.cost) for site, how in pairs]


def _is_foreign(target: Target) -> bool:
    """Whether the sites are those of another kernel, of whose fentry this one says nothing."""
    path = target.debug_file()
    return path is not None and is_foreign(library_of(target).image(path), target.build_id())


def find_lines(
    definition: str | Probe,
    target: Target | None = None,
    *,
    binary: Path | None = None,
    module: str | None = None,
) -> list[survey.FunctionLines]:
    """List the lines that can be probed, for each function that it names, or for its file."""
    target = target or live_target()
    return survey.lines(_parsed(definition, binary, module, target), target)


def find_points(
    glob: str = "*",
    target: Target | None = None,
    *,
    binary: Path | None = None,
    module: str | None = None,
) -> list[Offer]:
    """List a binary's marks and functions, or the kernel's tracepoints and functions.

    Each has its `hook`, its `point` as a definition spells it, its `args` as pairs of a name and a
    type, or None without debug info, and for a function its `returns` and `variadic`.
    """
    from bpfload.sites.catalogue import offers

    if binary and module:
        raise UsageError("a probe cannot be in both a program and a module", remedy="drop one")
    target = target or live_target()
    if target.pid and not (binary or module):
        if not (files := files_of_process(target.pid)):
            cause = "it does not exist, is a kernel thread, or belongs to another user"
            raise UsageError(f"cannot find the program of process {target.pid}", cause)
        binary = files[0]
    return offers(target, glob, None if binary is None else str(binary), module)


def _is_listing(probe: Probe) -> bool:
    return not probe.args and bool(probe.point.event or is_glob(probe.point.function or ""))


def _parsed(
    definition: str | Probe, binary: Path | None, module: str | None, target: Target
) -> Probe:
    if isinstance(definition, str):
        path = None if binary is None else str(binary)
        definition = parse_definition(definition, binary=path, module=module)
    if target.pid is None:
        return definition
    return with_binary(definition, target, files_of_process(target.pid))
