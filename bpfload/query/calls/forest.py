"""Sorts the events of all threads into trees, and keeps the trees that are asked for."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from bpfload.kernel.host import processes
from bpfload.kernel.runtime.maps import Map
from bpfload.query.calls import roles
from bpfload.query.calls.builder import TreeBuilder
from bpfload.query.calls.coder import TreeCoder
from bpfload.query.calls.costs import EventCosts
from bpfload.query.calls.deepest import mark_deepest_failure
from bpfload.query.calls.options import TreeOptions
from bpfload.query.calls.roles import TRAILER, Outcome, SiteRole, Step, Trailer
from bpfload.query.calls.syscalls import SyscallNames
from bpfload.query.calls.tree import Ended, TracedCall
from bpfload.query.hits import Hit
from bpfload.target import Target

_Event = tuple[Hit, Trailer]
_KEY = struct.Struct("=QQ")
_REAP_NS = 10**9


class Forest:
    """Probes come and go one by one, so only what lies between `since_ns` and `until_ns` counts."""

    def __init__(
        self, coder: TreeCoder, options: TreeOptions, maps: Mapping[str, Map], target: Target
    ) -> None:
        self._coder, self._options, self._maps = coder, options, maps
        self._syscalls = SyscallNames(target)
        self._growing: dict[tuple[int, int], list[_Event]] = {}  # by thread or goroutine
        self._orphans: list[list[_Event]] = []
        self._reaped_ns = self.since_ns = self.until_ns = 1 << 63
        self.costs, self._looking = EventCosts(), threading.Lock()
        self.hot: dict[int, str] = {}  # by the number of its site
        self.oversized = self._hot_count = 0

    def take(self, hits: Sequence[Hit]) -> list[TracedCall]:
        """Give the trees that these hits complete."""
        self.look_at_heat()
        trees = [tree for hit in hits for tree in self._add(hit)]
        # Under a steady load no read is empty, but a later hit shows that the earlier ones came.
        has_all = not hits or not self._orphans or hits[-1].time_ns > self._reaped_ns
        return [*trees, *self._reap()] if has_all else trees

    def finish(self) -> list[TracedCall]:
        """Give the trees whose roots had not returned when tracing ended."""
        self.look_at_heat()
        growing, self._growing = self._growing.values(), {}
        ends = (self.until_ns if _is_alive(events) else events[-1][0].time_ns for events in growing)
        pairs = zip(growing, ends, strict=True)
        return [tree for events, end in pairs for tree in self._tree(events, "unfinished", end)]

    def look_at_heat(self) -> dict[int, str]:
        """Bring `hot` and `oversized` up to date. Any thread may do so."""
        coder, heat = self._coder, self._maps[roles.HEAT]
        with self._looking:
            tallies = dict(
                zip(roles.TALLY_FIELDS, _words(self._maps[roles.TALLIES][0]), strict=True)
            )
            self.oversized = tallies["oversized"]
            if tallies["hot"] != self._hot_count:
                counted = enumerate(coder.roles[: roles.MAX_SITES])
                marked = [
                    n for n, role in counted if role.step <= Step.INLINED and _words(heat[n])[0]
                ]
                self.hot = {n: coder.name_of(n) for n in coder.with_dependants(marked)}
                self._hot_count = tallies["hot"]
            return self.hot

    def _add(self, hit: Hit) -> Iterator[TracedCall]:
        data = bytes(hit)
        event = Trailer(*TRAILER.unpack_from(data, len(data) - TRAILER.size))
        if event.began < self.since_ns or hit.time_ns > self.until_ns:
            return
        key, outcome = (event.task, event.context), event.outcome
        if outcome & Outcome.OPENS:
            if earlier := self._growing.get(key):
                is_unwound = outcome & Outcome.UNWOUND
                end = hit.time_ns if is_unwound else earlier[-1][0].time_ns
                yield from self._tree(earlier, "unwound" if is_unwound else "unfinished", end)
            self._growing[key] = [(hit, event._replace(outcome=Outcome.OPENS))]
        elif (events := self._growing.get(key)) and events[0][1].began == event.began:
            events.append((hit, event))
            if outcome:
                del self._growing[key]
            if outcome and not outcome & Outcome.REJECTED:
                ended: Ended = "unwound" if outcome & Outcome.UNWOUND else "return"
                yield from self._tree(events, ended, hit.time_ns)

    def _tree(self, events: list[_Event], ended: Ended, end_ns: int) -> Iterator[TracedCall]:
        """Give it, unless a filter says otherwise. Most are turned down before they are built."""
        (first, opening), options = events[0], self._options
        if end_ns - first.time_ns < options.slower_ns:
            return
        if ended != "return" and self._coder.tests_returns:
            return
        if (
            options.failed
            and ended == "return"
            and not self._role(events[-1][0]).error_in(events[-1][0])
        ):
            return
        hot = self.hot
        dropped = {self._coder.roles[number].callee for number in hot}
        builder = TreeBuilder(self._coder.depth, self.costs, dropped, self._syscalls)
        for hit, event in events:
            role = self._role(hit)
            if event.outcome & Outcome.UNWOUND and role.step is not Step.LANDING:
                builder.lose_until(event.number - 1)
            else:
                builder.add(hit, role, event)
        if ended != "return":
            builder.lose_until(self._maps[roles.LOSSES].get(opening.began, 0))
        root = builder.finish(ended, end_ns)
        root.dropped = tuple(dict.fromkeys(hot.values()))
        if (goroutine := first.values.get("$goid")) is not None:
            for call in root.walk():
                call.goroutine = goroutine
        if options.failed and root.error:
            mark_deepest_failure(root)
        if root.error or not options.failed:
            yield root

    def _role(self, hit: Hit) -> SiteRole:
        return self._coder.roles[hit._site_number]

    def _reap(self) -> Iterator[TracedCall]:
        """End the trees of threads that were gone last time, as all their events have come."""
        if abs(time.monotonic_ns() - self._reaped_ns) < _REAP_NS:
            return
        for events in self._orphans:
            key = events[0][1].task, events[0][1].context
            if self._growing.get(key) is events:
                del self._growing[key]
                with suppress(KeyError):
                    del self._maps[roles.ROOTS][_KEY.pack(*key)]
                yield from self._tree(events, "unfinished", events[-1][0].time_ns)
        self._orphans = [events for events in self._growing.values() if not _is_alive(events)]
        self._reaped_ns = time.monotonic_ns()


def _is_alive(events: list[_Event]) -> bool:
    """A goroutine outlives its threads. A task outside our pid namespace has no id."""
    hit, event = events[0]
    if not hit.pid:
        return True
    has_thread = bool(event.context) or hit.tid in processes.threads(hit.pid)
    return has_thread and processes.is_running(hit.pid)


def _words(value: object) -> Sequence[int]:
    assert isinstance(value, bytes)
    return memoryview(value).cast("q")
