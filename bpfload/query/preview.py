"""What `bpfload probe` would load for some definitions, worked out with nothing loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bpfload.errors import within
from bpfload.kernel.command_files import files_of
from bpfload.kernel.tracee import Path
from bpfload.lang.access import Object
from bpfload.lang.definitions import check_at_point, check_words
from bpfload.lang.model import Probe
from bpfload.lang.parser import parse_expression
from bpfload.lang.syntax import Node
from bpfload.planner.plan import Plan, Scope
from bpfload.query.options import request_of
from bpfload.query.program import generate
from bpfload.query.request import BoundSite, bind
from bpfload.sites import linking
from bpfload.sites.default_binary import with_binary
from bpfload.sites.providers.candidate import Candidate
from bpfload.sites.resolve import Resolver
from bpfload.target import Target

_NO_SLEEP = "a read cannot wait for its page (only root can ask the kernel whether it may)"


class Preview:
    """`command` is not run, and only says where to look for a function.

    Unless `attaching`, files that belong to no running code are read too.
    The other options are those of `request_of`.
    """

    def __init__(
        self,
        definitions: Sequence[str],
        target: Target,
        command: Sequence[Path] = (),
        attaching: bool = False,
        **options: Any,
    ) -> None:
        request, self._target = request_of(*definitions, **options), target
        files = linking.files_of_process(target.pid) if target.pid else []
        files = files_of(command) if command else files
        probes = [with_binary(probe, target, files) for probe in request.probes]
        self.request = request._replace(probes=probes)
        self.places: list[BoundSite] = []
        self.warnings: dict[str, None] = {}
        self._assumptions: dict[str, None] = {}
        self._origins: list[tuple[Probe, Resolver, Candidate]] = []  # of each place
        for probe in probes:
            with within(str(probe.point)):
                resolver = Resolver(probe, target, attaching, strings=True, bounds=request.bounds)
                places, resolution = bind(probe, self.request, resolver)
            self.places += places
            self._origins += [(probe, resolver, each) for each in resolver.candidates]
            self.warnings |= dict.fromkeys(resolution.warnings)
            self._assumptions |= dict.fromkeys(resolution.assumptions)
        if any(probe.binary for probe in probes) and target.has("sleepable_uprobes") is None:
            self._assumptions[_NO_SLEEP] = None

    def plan(self, scope: Scope) -> Plan:
        plan = generate(self.places, self._target, scope).plan
        return plan._replace(
            warnings=(*self.warnings, *plan.warnings),
            assumptions=(*self._assumptions, *plan.assumptions),
        )

    def tree(self, number: int, text: str) -> Node:
        """Read an expression as a condition at that place would, with the arguments' names."""
        probe, resolver, _ = self._origins[number]
        tree = parse_expression(text)
        check_words(tree)
        tree = resolver.spelt_out(tree)
        check_at_point(tree, probe.point)
        return tree

    def object(self, number: int, tree: Node) -> Object:
        """Find an expression where the program of that place takes it to be."""
        _, resolver, candidate = self._origins[number]
        return resolver.checkers[candidate].check(tree)

    def address(self, number: int) -> int:
        """Give the address from which `object` counts. A probe may stand a little beside it."""
        return self._origins[number][2].site().address
