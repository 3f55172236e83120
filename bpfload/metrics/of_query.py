"""A query's aggregates as metrics."""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.distribution import slice_tops
from bpfload.histogram import by_bit_length, by_step
from bpfload.lang.aggregation import octave_in, sum_in
from bpfload.metrics.health import Health
from bpfload.metrics.names import label_names, label_value, last_member, metric_name
from bpfload.metrics.series import PARTS_OF_STATS, Ledger, Metric, bucket_bounds
from bpfload.query.aggregates import TABLES
from bpfload.query.totals import TableRow
from bpfload.query.watch import Query, session_of, take_rows


class QueryMetrics:
    """Each `collect` empties the kernel's table, so that keys which come and go never fill it."""

    def __init__(self, query: Query, ledger: Ledger) -> None:
        self._query, self._ledger, self._request = query, ledger, query.request
        self._labels = label_names(list(self._request.keys))
        self._health = Health(ledger, session_of(query))
        self._hits, self._measures = dict[str, Metric](), dict[str, Metric]()
        for probe in dict.fromkeys(place.probe for place in query.places):
            hits = Metric(metric_name(probe), "counter", f"Hits of {probe}.", self._labels)
            self._hits[probe] = ledger.register(hits)
            if self._request.measure:
                self._measures[probe] = ledger.register(self._measure_of(probe))

    def collect(self) -> None:
        rows = take_rows(self._query)
        for row in rows:
            known = {**row.place.labels, **row.values}
            labels = tuple(label_value(known[key]) for key in self._request.keys)
            self._hits[row.place.probe].add(labels, row.hits)
            if row.bucket is None:
                continue
            measure = self._measures[row.place.probe]
            if measure.kind == "histogram":
                measure.add(labels, sum_in(row.rest), self._buckets(row, row.bucket))
            else:
                self._ledger.add_signed(measure, labels, sum_in(row.rest))
        self._health.table(
            "counts", len(rows), session_of(self._query).maps[TABLES[0]].spec.max_entries
        )
        self._health.collect({"lost": self._query.lost, "untested": self._query.untested})

    def _measure_of(self, probe: str) -> Metric:
        request = self._request
        fetches = [place.measured for place in self._query.places if place.probe == probe]
        is_duration = all(fetch and fetch.type.is_duration for fetch in fetches)
        name = metric_name(probe, last_member(str(request.measure)) or "value")
        if request.aggregate == "sum":
            about = f"The sum of {request.measure} at {probe}."
            return Metric(name, "counter", about, self._labels, in_seconds=is_duration)
        parts = PARTS_OF_STATS if request.aggregate == "stats" else 1
        return Metric(
            name, "histogram", f"The values of {request.measure} at {probe}.", self._labels,
            in_seconds=is_duration, bounds=bucket_bounds(is_duration, request.step, parts),
        )  # fmt: skip

    def _buckets(self, row: TableRow, index: int) -> Iterator[tuple[int, int]]:
        if self._request.aggregate == "stats":
            yield from slice_tops(index, octave_in(row.rest[2:], signed=False))
        else:
            scale = by_step(self._request.step) if self._request.step else by_bit_length
            yield scale(index)[1], row.hits
