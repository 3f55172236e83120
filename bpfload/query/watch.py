"""One run of `bpfload probe`: from a request to its hits or counts."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING

from bpfload.errors import BpfWarning, KernelError, UsageError
from bpfload.kernel.attach.sites import SiteRefused
from bpfload.kernel.session import Session
from bpfload.kernel.tool import Tool
from bpfload.kernel.tracee import Path
from bpfload.planner.plan import Plan, Scope
from bpfload.query.aggregates import LOST, UNDECIDED
from bpfload.query.code import HITS, hit_size
from bpfload.query.counts import Count
from bpfload.query.hits import Hit, HitDecoder
from bpfload.query.program import generate
from bpfload.query.request import Request, find_places
from bpfload.query.totals import Interval, Totals
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.query.stacks import StackReader

_TICK_SECONDS = 0.1
_RECORD_HEADER = 8  # bytes that a ring buffer puts in front of each


class Query(Tool):
    """Loaded probes. `spawn`, `follow` or `attach` starts them; iterate to get the hits."""

    def __init__(
        self,
        request: Request,
        target: Target,
        scope: Scope = "process",
        cgroup: Path | None = None,
        partial: bool = False,
    ) -> None:
        super().__init__()
        self.request, self._partial = request, partial
        self.places, self._warnings = find_places(request, target)
        plan, _, layouts = generate(self.places, target, scope)
        plan, self._layouts = plan._replace(replan=self._plan_again), [*layouts]
        self._warnings += plan.warnings
        self._hits_left = request.max_hits
        self._unread: Iterator[Hit] = iter(())
        self._stacks: StackReader | None = None
        with self._owned as owned:
            if request.stacks:
                from bpfload.query.stacks import StackReader

                self._stacks = owned.enter_context(closing(StackReader(request, target.arch)))
            self._decoder = HitDecoder(self.places, layouts, self._stacks)
            self._session = owned.enter_context(Session(plan, cgroup=cgroup, partial=partial))
            self._totals = Totals(request, self.places, self._decoder, self._session.maps)
            in_kernel = request.counts_in_kernel
            self._readers = [] if in_kernel else [self._session.events(HITS, type=bytes)]
            for warning in self._warnings:
                warnings.warn(warning, BpfWarning, stacklevel=3)
            self._owned = owned.pop_all()

    def __iter__(self) -> Iterator[Hit]:
        """Give each hit, until tracing ends. A loop that breaks off loses none."""
        told = 0
        for batch in self.batches():
            if (lost := self.lost) > told:
                warnings.warn(f"{lost - told} hits were lost", BpfWarning, stacklevel=2)
                told = lost
            self._unread = iter(batch)
            yield from self._unread

    def batches(self, duration: float | None = None) -> Iterator[list[Hit]]:
        """Give lists of hits, until tracing ends or for `duration`. An empty list marks time."""
        self._check_started()
        yield list(self._unread)
        stream = self._session.stream(self._readers, duration=duration, tick=_TICK_SECONDS)
        for _, records in stream:
            yield self._take(records)
            if self._hits_left == 0:
                break
        if self._hits_left == 0 or self._stopped or self._has_ended():
            self.stop()
            yield from self._rest()

    def counts(self) -> list[Count]:
        """Give the aggregates so far: the greatest sum first, or else the commonest."""
        self._add_waiting_hits()
        return self._totals.counts()

    def intervals(self) -> Iterator[Interval]:
        """Give the aggregates of each `interval` as it ends, until tracing does."""
        if not self.request.interval:
            raise UsageError("this query has no intervals", remedy="probe(..., interval=SECONDS)")
        has_ended = False
        while not has_ended:
            for _ in self.batches(self._totals.seconds_left):
                pass
            if has_ended := self._stopped:
                self._add_waiting_hits()
            yield self._totals.turn()

    @property
    def lost(self) -> int:
        """How many hits so far have found no room in the buffer or the table."""
        return int(self._session.maps[LOST][0]) + self._totals.lost

    @property
    def untested(self) -> int:
        """How many hits were dropped because their condition was neither true nor false."""
        return int(self._session.maps[UNDECIDED][0])

    def has_enough(self) -> bool:
        """Tell whether `max_hits` have happened, read or not. Any thread may ask."""
        if (left := self._hits_left) is None:
            return False
        largest = hit_size(max(self._layouts, key=attrgetter("size")), self.request)
        waiting = sum(reader.pending() for reader in self._readers) // (_RECORD_HEADER + largest)
        return waiting + self.lost >= left

    @contextmanager
    def _attaching(self) -> Iterator[None]:
        is_first = not self._attached
        try:
            with super()._attaching():
                yield
        except KernelError as error:
            error.where.clear()  # the generated program's names mean nothing to the user
            if isinstance(error, SiteRefused) and len(self.places) > 1 and not self._partial:
                error.remedy = "; or ".join(filter(None, (error.remedy, "--partial")))
            raise
        if is_first:
            self._totals.begin()
        for site in self._session.sites if is_first else ():
            if refusal := site.error:
                message = f"skipped {site.place}: {refusal.cause or refusal.what}"
                warnings.warn(message, BpfWarning, stacklevel=4)

    def _watch_mappings(self, pid: int | None, inherit: bool) -> None:
        if self._stacks:
            self._stacks.watch(pid, inherit)

    def _plan_again(self, target: Target) -> Plan:
        """For a probed file that has changed. Hits of the earlier sites can still be read."""
        from bpfload.planner.replanning import refuse_address

        for probe in self.request.probes:
            refuse_address(probe)
        places, found = find_places(self.request, target)
        scope = self._session.plan.scope
        plan, _, layouts = generate(places, target, scope, earlier=self._layouts)
        self._layouts += layouts
        self._decoder.add(places, layouts)
        news = (warning for warning in found if warning not in self._warnings)
        return plan._replace(warnings=(*news, *plan.warnings))

    def _rest(self) -> Iterator[list[Hit]]:
        for reader in self._readers:
            while self._hits_left != 0 and (records := reader.read()):
                yield self._take(records)

    def _add_waiting_hits(self) -> None:
        for _ in self._rest() if self.request.counts else ():
            pass

    def _take(self, records: list[bytes]) -> list[Hit]:
        if self._stacks:
            self._stacks.poll()
        hits = self._decoder.hits(records[: self._hits_left])
        if self._hits_left is not None:
            self._hits_left -= len(hits)
        if not self.request.counts:
            return hits
        self._totals.add(hits)
        return []
