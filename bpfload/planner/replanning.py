"""Says whether an object's probes still mean anything in a file that has changed."""

from __future__ import annotations

from bpfload.errors import ResolveError
from bpfload.lang.model import Probe
from bpfload.objects.hooks import Uprobe
from bpfload.objects.spec import ObjectSpec
from bpfload.planner import selection
from bpfload.planner.plan import Options


def refuse_fixed_places(spec: ObjectSpec, options: Options) -> None:
    """An offset or an address may now lie in the middle of anything."""
    for program in spec.programs.values():
        for kind, _ in selection.placements(program, Options() if spec.script else options):
            if isinstance(kind.hook, Uprobe):
                raise _fixed(kind.hook)
            if isinstance(kind.hook, Probe):
                refuse_address(kind.hook)


def refuse_address(probe: Probe) -> None:
    if probe.binary and probe.point.address is not None:
        raise _fixed(probe.point)


def _fixed(place: object) -> ResolveError:
    return ResolveError(f"{place} cannot be found again", "it is given by number, not by name")
