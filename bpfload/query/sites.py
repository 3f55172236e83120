"""What `bpfload sites` does: it finds where a probe lands, and what can be had there."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from bpfload.errors import BpfWarning
from bpfload.kernel.host.target import Path, live_target
from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import Probe, Site
from bpfload.planner.return_probes import ReturnProbe, return_probes
from bpfload.sites import survey
from bpfload.sites.default_binary import with_binary
from bpfload.sites.linking import files_of_process
from bpfload.sites.resolve import resolve
from bpfload.target import Target


class FoundSite(NamedTuple):
    """One place where a definition lands. Its `site.fetches` say where each value is."""

    site: Site
    return_probe: ReturnProbe | None  # how a return is seen
    assumptions: tuple[str, ...] = ()  # what the target could not tell


def find_sites(
    definition: str | Probe,
    target: Target | None = None,
    *,
    binary: Path | None = None,
    module: str | None = None,
    variables: bool = False,
) -> list[FoundSite]:
    """Resolve a definition. With `variables`, every variable in scope is among the fetches."""
    target = target or live_target()
    probe = _parsed(definition, binary, module, target)
    assumptions: tuple[str, ...] = ()
    if variables:
        sites = [site._replace(fetches=found) for site, found in survey.variables(probe, target)]
    else:
        resolution = resolve(probe, target, attaching=False)
        for warning in resolution.warnings:
            warnings.warn(warning, BpfWarning, stacklevel=2)
        sites, assumptions = list(resolution.sites), tuple(resolution.assumptions)
    pairs = zip(sites, return_probes(sites, target), strict=True)
    return [FoundSite(site, how, assumptions) for site, how in pairs]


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


def _parsed(
    definition: str | Probe, binary: Path | None, module: str | None, target: Target
) -> Probe:
    if isinstance(definition, str):
        path = None if binary is None else str(binary)
        definition = parse_definition(definition, binary=path, module=module)
    if target.pid is None:
        return definition
    return with_binary(definition, target, files_of_process(target.pid))
