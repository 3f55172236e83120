"""A query's aggregates: all so far, or those of one interval after another."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bpfload.errors import BpfWarning
from bpfload.kernel.runtime.maps import Map
from bpfload.lang.aggregation import ROWS, octave_in, sum_in
from bpfload.query.aggregates import TABLES, TURN, WRITER_BITS, WRITERS
from bpfload.query.counts import Count, Counts, CountTally
from bpfload.query.hits import Hit, HitDecoder
from bpfload.query.layout import MEASURED
from bpfload.query.request import BoundSite, Request
from bpfload.tuples import NamedTuple

_PAUSE_SECONDS = 0.0002


class Interval(NamedTuple):
    time_ns: int  # its end, by CLOCK_MONOTONIC
    duration_ns: int
    counts: Counts  # of its own hits

    def _repr_html_(self) -> str | None:
        return self.counts._repr_html_()


class TableRow(NamedTuple):
    """A row of the kernel's table, decoded."""

    place: BoundSite
    values: dict[str, Any]  # its key
    hits: int
    bucket: int | None  # None if nothing is measured, or these hits had no value
    rest: list[int]  # the words after the count


class Totals:
    """Reads the kernel's tables. Hits with stacks are aggregated here instead, by `add`."""

    def __init__(
        self,
        request: Request,
        places: Sequence[BoundSite],
        decoder: HitDecoder,
        maps: Mapping[str, Map],
    ) -> None:
        self._request, self._places, self._decoder, self._maps = request, places, decoder, maps
        self._added = CountTally(request, places, request.max_keys)
        self._earlier = CountTally(request, places, request.max_keys)  # of the ended intervals
        self._turn, self._began = 0, time.monotonic_ns()
        self._due = 0.0
        self._in_kernel = request.counts_in_kernel
        self._untaken: list[TableRow] = []
        self.lost = 0  # the added hits that found no room

    def begin(self) -> None:
        """Start the first interval."""
        self._began = time.monotonic_ns()
        self._due = self._began / 1e9 + (self._request.interval or 0)

    def finish(self) -> None:
        """Take over the table of programs that have stopped, so that it outlasts its map."""
        if self._request.is_exported:
            self._untaken, self._in_kernel = self.take_rows(), False
        elif self._in_kernel:
            self._added = CountTally(self._request, self._places)
            self._read(self._maps[TABLES[self._turn]], self._added)
            self._in_kernel = False

    @property
    def seconds_left(self) -> float:
        """Of this interval."""
        return max(self._due - time.monotonic(), 0)

    def add(self, hits: Iterable[Hit]) -> None:
        for hit in hits:
            values = hit.values
            if not (count := self._added.count_for(hit.place, values, hit.call_stack)):
                self.lost += 1
            elif hit.place.measured and values[MEASURED] is None:
                count.add_missing(1)
            else:
                count.add(values.get(MEASURED))

    def counts(self) -> Counts:
        """Give all so far. Later hits do not change them."""
        tally = CountTally(self._request, self._places)
        tally.merge(self._earlier)
        tally.merge(self._added)
        if self._in_kernel:
            self._read(self._maps[TABLES[self._turn]], tally)
        if left_out := self._earlier.lost:
            message = f"the total of all intervals lacks {left_out} hits; try a larger --max-keys"
            warnings.warn(message, BpfWarning, stacklevel=3)
        return tally.counts()

    def turn(self) -> Interval:
        """End this interval, and begin the next. Each hit is in exactly one."""
        request, began = self._request, self._began
        assert request.interval
        self._began = now = time.monotonic_ns()
        # One that is late keeps the rhythm, and the intervals that it overran are part of it.
        self._due += request.interval * (max(now / 1e9 - self._due, 0) // request.interval + 1)
        if self._in_kernel:
            tally, table = CountTally(request, self._places), self._take_table()
            self._read(table, tally)
            table.clear()
        else:
            tally, self._added = self._added, CountTally(request, self._places, request.max_keys)
        self._earlier.merge(tally)
        return Interval(now, now - began, tally.counts())

    def take_rows(self) -> list[TableRow]:
        """Give the rows since the last call, and forget them."""
        rows, self._untaken = self._untaken, []
        if self._in_kernel:
            table = self._take_table()
            rows += self._rows(table)
            table.clear()
        return rows

    def _take_table(self) -> Map:
        """Send the programs to the other table, and wait for those that are still in this one."""
        old, self._turn = self._turn, 1 - self._turn
        self._maps[TURN][0] = self._turn
        mask = (1 << WRITER_BITS) - 1 << WRITER_BITS * old
        while any(word & mask for word in self._maps[WRITERS][0]):
            time.sleep(_PAUSE_SECONDS)
        return self._maps[TABLES[old]]

    def _rows(self, table: Map) -> Iterator[TableRow]:
        unpack = ROWS[self._request.row].unpack
        for key, row in table.raw_items():
            hits, *rest = unpack(row)
            if hits:  # a row without any has only just been added
                place, values = self._decoder.key(key)
                yield TableRow(place, values, hits, values.get(MEASURED), rest)

    def _read(self, table: Map, tally: CountTally) -> None:
        for place, values, hits, bucket, rest in self._rows(table):
            if not (count := tally.count_for(place, values, None)):
                continue
            if not place.measured:
                count.count += hits
            elif bucket is None:
                count.add_missing(hits)
            else:
                _add_row(count, bucket, hits, rest, place.measured.type.signed)


def _add_row(count: Count, bucket: int, hits: int, rest: list[int], signed: bool) -> None:
    count.count += hits
    if count.histogram:
        count.histogram.add(bucket, hits)
    if count.sum is not None:
        count.sum += sum_in(rest)
    if count.distribution:
        count.distribution.add_octave(bucket, octave_in(rest[2:], signed))
