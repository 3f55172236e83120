"""The maps and variables of an object in C, as metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bpfload.api.run import Runner
from bpfload.formats.abi.bpf import MapType
from bpfload.histogram import BucketCounts
from bpfload.kernel.snapshot import MapContents, histogram_in, map_contents, writable_variables
from bpfload.lang.values import Labelled, members_of
from bpfload.metrics.health import Health
from bpfload.metrics.names import label_names, label_value, metric_name
from bpfload.metrics.series import Ledger, Metric, bucket_bounds

_CAN_FILL = (MapType.HASH, MapType.PERCPU_HASH)

Figure = int | BucketCounts
Keyed = tuple[Mapping[str, object], Figure]


class ObjectMetrics:
    """Nothing says that such a number only grows, so each is a gauge."""

    def __init__(self, runner: Runner, ledger: Ledger) -> None:
        self._runner, self._ledger, self._session = runner, ledger, runner.session
        self._health = Health(ledger, runner.session)
        self._shown: dict[str, Metric] = {}
        self._events: dict[str, Metric] = {}
        for reader in runner.readers:
            about = f"Events that were read from the buffer {reader.name}."
            events = Metric(metric_name(reader.name), "counter", about)
            self._events[reader.name] = ledger.register(events)

    def collect(self) -> None:
        found = defaultdict[str, list[Keyed]](list)
        for name, key, figure in self._figures():
            found[name].append((key, figure))
        for name in found.keys() | self._shown.keys():
            self._show(name, found[name])
        for name, events in self._events.items():
            events.set((), self._events_of(name))
        self._health.collect(self._losses())

    def _events_of(self, buffer: str) -> int:
        return self._runner.events_read[buffer]

    def _losses(self) -> dict[str, int]:
        return {"lost": sum(reader.lost for reader in self._runner.readers)}

    def _figures(self) -> Iterator[tuple[str, Mapping[str, object], Figure]]:
        """Give each number or histogram, behind its name and its key."""
        for contents in map_contents(self._session):
            spec = contents.map.spec
            if spec.type in _CAN_FILL:
                self._health.table(contents.name, len(contents.map), spec.max_entries)
            if spec.type != MapType.STACK_TRACE:
                yield from _in_map(contents)
        for variable, value in writable_variables(self._session).items():
            yield from ((name, {}, figure) for name, figure in _in_value([variable], value))

    def _show(self, name: str, entries: Sequence[Keyed]) -> None:
        if name not in self._shown:
            key, first = entries[0]
            about, labels = f"The values of {name}.", label_names(list(key))
            if isinstance(first, int):
                made = Metric(metric_name(name), "gauge", about, labels)
            else:
                bounds = bucket_bounds(is_duration=False)
                made = Metric(
                    metric_name(name), "histogram", about, labels, bounds=bounds, has_sum=False
                )
            self._shown[name] = self._ledger.register(made)
        metric = self._shown[name]
        metric.replace(
            (tuple(map(label_value, key.values())), *_parts(figure))
            for key, figure in entries
            # A map is taken for a histogram by what it holds, which may change.
            if isinstance(figure, int) == (metric.kind == "gauge")
            and len(key) == len(metric.labels)
        )


def tops(bars: BucketCounts) -> list[tuple[int, int]]:
    """Give the buckets as `Metric.add` takes them."""
    return [(bucket.high, bucket.count) for bucket in bars.buckets]


def _parts(figure: Figure) -> tuple[int, Iterable[tuple[int, int]]]:
    return (figure, ()) if isinstance(figure, int) else (0, tops(figure))


def _in_map(contents: MapContents) -> Iterator[tuple[str, Mapping[str, object], Figure]]:
    if contents.entries and (histograms := contents.histograms()):
        yield from ((contents.name, key, bars) for key, bars in histograms)
        return
    for key, value in contents.entries:
        is_struct = isinstance(key, Mapping) and not isinstance(key, Labelled)
        named = dict(members_of(key)) if is_struct else {"key": key}
        for part in value if contents.map.per_cpu else [value]:  # those of one key add up
            yield from ((name, named, figure) for name, figure in _in_value([contents.name], part))


def _in_value(path: list[str], value: Any) -> Iterator[tuple[str, Figure]]:
    if type(value) in (int, bool):
        yield ".".join(path), int(value)
    elif isinstance(value, Mapping):
        for member, part in members_of(value):
            yield from _in_value([*path, member], part)
    elif bars := histogram_in(path[-1], value):
        yield ".".join(path[:-1] if path[1:] and path[-1] == "slots" else path), bars
