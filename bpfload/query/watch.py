"""One run of `bpfload probe`: from a request to its hits or counts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import TYPE_CHECKING

from bpfload.kernel.session import Session
from bpfload.planner.plan import Plan, Scope
from bpfload.planner.points import point_of
from bpfload.query.code import COUNTS, HITS, LOST, hit_size
from bpfload.query.evaluate import UNDECIDED
from bpfload.query.program import generate
from bpfload.query.request import Request, find_places
from bpfload.query.results import Group, Hit, QueryResults, Tally
from bpfload.query.stacks import StackReader
from bpfload.query.task import this_caller
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.kernel.events.mappings import MappingWatcher

_TICK_SECONDS = 0.1
_RECORD_HEADER = 8  # bytes that a ring buffer puts in front of each


class Query:
    """Loaded, but not yet attached: that is for the caller to ask of `session`."""

    def __init__(
        self, request: Request, target: Target, scope: Scope, cgroup: str | None, partial: bool
    ) -> None:
        self._request, self._tally = request, Tally(request.max_keys)
        self.places, warnings = find_places(request, target)
        plan, _, layouts = generate(self.places, target, scope, this_caller())
        plan, self._layouts = plan._replace(replan=self._plan_again), [*layouts]
        self.warnings = [*warnings, *plan.warnings]
        self._stacks = StackReader(request, target.arch) if request.stacks else None
        self._results = QueryResults(self.places, layouts, self._stacks)
        self._mappings: MappingWatcher | None = None
        self._hits_left = request.max_hits
        with ExitStack() as owned:
            self.session = owned.enter_context(Session(plan, cgroup=cgroup, partial=partial))
            in_kernel = request.counts_in_kernel
            self._readers = [] if in_kernel else [self.session.events(HITS, type=bytes)]
            self._owned = owned.pop_all()

    def __enter__(self) -> Query:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owned.close()

    def has_seen_enough(self) -> bool:
        """Whether the hits that were asked for have happened, read or not. Any thread may ask."""
        if (left := self._hits_left) is None:
            return False
        largest = hit_size(max(self._layouts, key=attrgetter("size")), self._request)
        waiting = sum(reader.pending() for reader in self._readers) // (_RECORD_HEADER + largest)
        return waiting + self.lost() >= left

    def with_site_names(self, message: str) -> str:
        """The session knows a site only as an offset in a file; the user knows its function."""
        for place in self.places:
            point = re.escape(str(point_of(place.site))) + r"(?![\w+])"
            if found := re.search(point, message):
                return message.replace(found[0], f"{place.site} ({found[0]})")
        return message

    def watch_mappings(self, pid: int | None) -> None:
        """So that stacks keep their names after a process has exited. None stands for all."""
        if self._stacks:
            from bpfload.kernel.events.mappings import MappingWatcher

            self._mappings = MappingWatcher(self._stacks.symbolizer, pid)
            self._owned.callback(self._mappings.close)

    def batches(self) -> Iterator[list[Hit]]:
        """The hits to show, until tracing ends or there are enough. An empty batch marks time."""
        for _, records in self.session.stream(self._readers, tick=_TICK_SECONDS):
            yield self._take(records)
            if self._hits_left == 0:
                return

    def rest(self) -> Iterator[list[Hit]]:
        """What the buffer still holds, once the session is detached."""
        for reader in self._readers:
            while self._hits_left != 0 and (records := reader.read()):
                yield self._take(records)

    def groups(self) -> list[Group]:
        if self._request.counts_in_kernel:
            return self._results.groups(self.session.maps[COUNTS].raw_items())
        return self._tally.groups()

    def lost(self) -> int:
        """The hits so far that found no room in the buffer or the table."""
        return int(self.session.maps[LOST][0]) + self._tally.lost

    def undecided(self) -> int:
        """The hits that were dropped because their condition was neither true nor false."""
        return int(self.session.maps[UNDECIDED][0])

    def _plan_again(self, target: Target) -> Plan:
        """For a probed file that has changed. Hits of the earlier sites can still be read."""
        from bpfload.planner.replanning import refuse_address

        for probe in self._request.probes:
            refuse_address(probe)
        places, warnings = find_places(self._request, target)
        scope = self.session.plan.scope
        plan, _, layouts = generate(places, target, scope, this_caller(), self._layouts)
        self._layouts += layouts
        self._results.add(places, layouts)
        return plan._replace(
            warnings=(*(w for w in warnings if w not in self.warnings), *plan.warnings)
        )

    def _take(self, records: list[bytes]) -> list[Hit]:
        if self._stacks and self._mappings:
            self._stacks.expect(self._mappings.take())
        hits = list(map(self._results.hit, records[: self._hits_left]))
        if self._hits_left is not None:
            self._hits_left -= len(hits)
        if not self._request.counts:
            return hits
        for hit in hits:
            self._tally.add(hit.place, hit.values, hit.stack)
        return []
