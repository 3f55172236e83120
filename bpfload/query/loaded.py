"""A request in the kernel: its session, and the meaning of what its maps hold."""

from __future__ import annotations

import gc
import warnings
from contextlib import ExitStack, closing
from operator import attrgetter
from typing import TYPE_CHECKING

from bpfload.errors import BpfWarning
from bpfload.kernel.session import Session, later_plans
from bpfload.kernel.tracee import Path
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.plan import Plan, Scope
from bpfload.query.aggregates import LOST, UNDECIDED
from bpfload.query.code import HITS, hit_size
from bpfload.query.hits import HitDecoder, Hits
from bpfload.query.layout import HitLayout
from bpfload.query.program import SiteCoder, generate
from bpfload.query.request import BoundSite, Request, find_places
from bpfload.query.totals import TableRow, Totals
from bpfload.sites.binaries import present
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.query.stacks import StackReader
    from bpfload.query.symbols import CodeNames

_RECORD_HEADER = 8  # bytes that a ring buffer puts in front of each


class LoadedRequest:
    """The part of a query that depends on the probed files. One thread at a time may `take`."""

    def __init__(
        self,
        request: Request,
        target: Target,
        scope: Scope,
        cgroup: Path | None,
        partial: bool,
        coder: SiteCoder | None = None,
    ) -> None:
        self.request, self._coder = request, coder
        self._layouts: list[HitLayout] = []
        self.places, self._warnings = self._find_places(request, target)
        plan, _, layouts = generate(self.places, target, scope, coder=coder)
        binaries = {probe.binary for probe in request.probes if probe.binary}
        plan, self._layouts = plan._replace(replan=self._plan_again, binaries=binaries), [*layouts]
        self._later: list[tuple[ObjectSpec, range]] = []  # each with its sites' numbers
        self._warnings += plan.warnings
        self.hits_left = request.max_hits
        self.stacks: StackReader | None = None
        self._names: CodeNames | None = None
        with ExitStack() as owned:
            if any(layout.code_fields for layout in layouts):
                from bpfload.query.symbols import CodeNames

                of_programs = any(layout.points_to_program for layout in layouts)
                self._names = owned.enter_context(closing(CodeNames(target, of_programs)))
            self.session = owned.enter_context(Session(plan, cgroup=cgroup, partial=partial))
            if request.stacks:
                from bpfload.query.stacks import StackReader

                reader = StackReader(request, target.arch, self.session)
                self.stacks = owned.enter_context(closing(reader))
            self._decoder = HitDecoder(self.places, layouts, self.stacks, self._names)
            self.totals = Totals(request, self.places, self._decoder, self.session.maps)
            in_kernel = request.counts_in_kernel
            self.readers = [] if in_kernel else [self.session.events(HITS, type=bytes)]
            for hits in self.readers if request.reads_ahead else ():
                hits.read_ahead()
            for warning in self._warnings:
                warnings.warn(warning, BpfWarning, stacklevel=5)
            self._owned = owned.pop_all()

    def watch_mappings(self, pid: int | None, inherit: bool) -> None:
        """So that addresses keep their names after a process has exited. None stands for all."""
        if self.stacks:
            self.stacks.watch(pid, inherit)
        if self._names:
            self._names.watch(pid, inherit)

    def take(self, records: list[bytes]) -> Hits:
        """Give the hits among a buffer's records, unless they are only to be counted."""
        if self.stacks:
            self.stacks.poll()
        if self._names:
            self._names.poll()
        hits = self._decoder.hits(records[: self.hits_left])
        if self.hits_left is not None:
            self.hits_left -= len(hits)
        if not self.request.counts:
            return hits
        self.totals.add(hits)
        return []

    def take_rows(self) -> list[TableRow]:
        """Empty the table, and forget the sites of files that are no longer probed."""
        known = self._later[:-1]  # the newest may be about to be loaded
        loaded = {id(plan.spec) for plan in later_plans(self.session)}
        rows = self.totals.take_rows()
        for later in (ended := [each for each in known if id(each[0]) not in loaded]):
            self._later.remove(later)
            self._decoder.forget(numbers := later[1])
            size = max(self._layouts[number].size for number in numbers)
            self._layouts[numbers.start : numbers.stop] = [HitLayout((), size)] * len(numbers)
        if ended:
            gc.collect()  # debug info is full of cycles, and has its file open
        return rows

    def lost(self) -> int:
        return int(self.session.maps[LOST][0]) + self.totals.lost

    def untested(self) -> int:
        return int(self.session.maps[UNDECIDED][0])

    def has_enough(self) -> bool:
        if (left := self.hits_left) is None:
            return False
        largest = hit_size(max(self._layouts, key=attrgetter("size")), self.request)
        waiting = sum(reader.pending() for reader in self.readers) // (_RECORD_HEADER + largest)
        return waiting + self.lost() >= left

    def close(self) -> None:
        self._owned.close()

    def _find_places(self, request: Request, target: Target) -> tuple[list[BoundSite], list[str]]:
        if self._coder:
            return self._coder.find_places(request, target, len(self._layouts))
        return find_places(request, target)

    def _plan_again(self, target: Target) -> Plan:
        """For a probed file that has changed. Hits of the earlier sites can still be read."""
        from bpfload.planner.replanning import refuse_address

        for probe in self.request.probes:
            refuse_address(probe)
        request, scope = self.request, self.session.plan.scope
        if scope != "process":  # a container may have only some of the binaries
            there = present(self.session.plan.binaries, target, target.pid)
            if probes := [probe for probe in request.probes if probe.binary in there]:
                request = request._replace(probes=probes)
        places, found = self._find_places(request, target)
        plan, _, layouts = generate(places, target, scope, self._layouts, self._coder)
        self._later.append(
            (plan.spec, range(len(self._layouts), len(self._layouts) + len(layouts)))
        )
        self._layouts += layouts
        self._decoder.add(places, layouts)
        news = (warning for warning in found if warning not in self._warnings)
        return plan._replace(warnings=(*news, *plan.warnings))
