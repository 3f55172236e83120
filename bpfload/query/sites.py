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
    probe, target = _parsed(definition, binary, module), target or live_target()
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
    return survey.lines(_parsed(definition, binary, module), target or live_target())


def _parsed(definition: str | Probe, binary: Path | None, module: str | None) -> Probe:
    if isinstance(definition, Probe):
        return definition
    return parse_definition(
        definition, binary=None if binary is None else str(binary), module=module
    )
