"""One run of `bpfload probe`: its hits, its counts and its intervals."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

from bpfload.errors import UsageError
from bpfload.kernel.tracee import Path
from bpfload.planner.plan import Scope
from bpfload.query.counts import Counts
from bpfload.query.hits import Hit, Hits
from bpfload.query.loaded import LoadedRequest
from bpfload.query.request import Request
from bpfload.query.request_tool import RequestTool, as_they_come, taken
from bpfload.query.totals import Interval, TableRow
from bpfload.target import Target

if TYPE_CHECKING:
    from pandas import DataFrame

    from bpfload.kernel.session import Session


class Intervals:
    """A query's intervals, for `for`, `async for` and `next`. Each goes to one reader."""

    def __init__(self, turns: Callable[[], Iterator[bool]], ended: deque[Interval]) -> None:
        self._turns, self._ended = turns, ended

    def __iter__(self) -> Iterator[Interval]:
        for _ in self._turns():
            yield from taken(self._ended)

    def __next__(self) -> Interval:
        return next(iter(self))

    def __aiter__(self) -> AsyncIterator[Interval]:
        return as_they_come(self._turns(), self._ended)


class Query(RequestTool[Hit]):
    """Probes, as `bpfload.probe` makes them. `spawn`, `follow` or `attach` starts them.

    Any thread may read a query, and each hit goes to one reader. What has not been read when
    tracing ends stays readable, also after `close`.
    """

    def __init__(
        self,
        request: Request,
        target: Target,
        scope: Scope = "process",
        cgroup: Path | None = None,
        partial: bool = False,
        top: int | None = None,
    ) -> None:
        self._top, self._intervals, self._has_last_interval = top, deque[Interval](), False
        super().__init__(request, target, scope, cgroup, partial)

    def counts(self) -> Counts:
        """Give the aggregates so far: the greatest sum first, or else the commonest."""
        if not self.request.counts:
            raise UsageError("this query has no aggregates", remedy='by="$probe", for example')
        totals = self._catch_up().totals
        with self._reading():
            return Counts(totals.counts()[: self._top])

    def intervals(self) -> Intervals:
        """Give the aggregates of each `interval` as it ends, until tracing does."""
        if not self.request.interval:
            raise UsageError("this query has no intervals", remedy="probe(..., interval=SECONDS)")
        return Intervals(self._turns, self._intervals)

    def to_pandas(self) -> DataFrame:
        """Give a table of the aggregates so far; or of the unread hits, which stay unread."""
        from bpfload.query import frames

        if self.request.counts:
            table = frames.of_counts(self.request, self.counts())
        else:
            table = frames.of_hits(self._catch_up().places, self._unread.copy())
        table.attrs["gaps"] = [gap.message for gap in self.gaps]
        return table

    def __repr__(self) -> str:
        state = "stopped" if self._stopped else "attached" if self._attached else "not started"
        return f"<query of {', '.join(probe.name for probe in self.request.probes)}: {state}>"

    def _results(self, hits: Hits) -> Hits:
        return hits

    def _begin(self, loaded: LoadedRequest) -> None:
        loaded.totals.begin()

    def _finish(self, loaded: LoadedRequest) -> None:
        loaded.totals.finish()

    def _turns(self) -> Iterator[bool]:
        """Move each interval to `_intervals` when it is due, and pause as `_arrivals` does."""
        totals = self._started().totals
        while not self._has_last_interval:
            yield from self._arrivals(totals.seconds_left)
            with self._reading():  # another reader may have come first
                is_last = self._final_losses is not None
                if (is_last or not totals.seconds_left) and not self._has_last_interval:
                    interval = totals.turn()
                    self._intervals.append(interval._replace(counts=interval.counts[: self._top]))
                    self._has_last_interval = is_last
        yield True
        self._warn_of_losses()


class PrintedQuery(Query):
    """It gives its hits only through `as_taken`, for a reader that needs no object for each."""

    def __init__(self, *arguments: Any) -> None:
        self._taken = deque[Hits]()
        super().__init__(*arguments)

    def as_taken(self) -> Iterator[Hits]:
        """As `batches`."""
        for _ in self.batches():
            yield from taken(self._taken) if self._taken else [[]]

    def _results(self, hits: Hits) -> Hits:
        if hits:
            self._taken.append(hits)
        return []


def take_rows(query: Query) -> list[TableRow]:
    """Empty the table of a query that is exported."""
    with query._reading():
        return query._loaded.take_rows() if query._loaded else []


def session_of(query: Query) -> Session:
    return query._session
