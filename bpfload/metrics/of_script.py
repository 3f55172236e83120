"""The maps and global numbers of a script, as metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from bpfload.api.run import Runner
from bpfload.api.script_session import ScriptSession
from bpfload.metrics.names import label_names, label_value, metric_name
from bpfload.metrics.of_object import Figure, ObjectMetrics, tops
from bpfload.metrics.series import PARTS_OF_STATS, Ledger, Metric, bucket_bounds
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.key_names import is_subtracted_from, key_names
from bpfload.script.maps import LOCK, Counter, Histogram, ScriptMap, Series, Stats


class ScriptMetrics(ObjectMetrics):
    """What handlers only add to is a counter or a histogram, even if the script clears it."""

    def __init__(self, runner: Runner, ledger: Ledger) -> None:
        super().__init__(runner, ledger)
        session, script = runner.session, runner.session.plan.spec.script
        assert isinstance(session, ScriptSession) and isinstance(script, CompiledScript)
        self._run, self._sources = session.run, list(script.inventory.sources.values())
        self._functions, self._has_sums = session.functions, script.inventory.has_sums
        self._key_names: dict[str, list[str]] = {}
        self._gains = {
            name: feed.gains()
            for name, feed in self._run.feeds.items()
            if not (name.startswith("_") or is_subtracted_from(self._sources, name))
        }

    def collect(self) -> None:
        for name, gains in self._gains.items():
            with LOCK:
                self._run.feeds[name].collect()
                self._health.table(name, len(self._run.maps[name]._entries), gains.size)
                if not self._functions.exist:  # so keys that come and go never fill it
                    self._run.maps[name].drain()
                gained = gains.drain()
            self._add(name, gained)
        super().collect()

    def _events_of(self, buffer: str) -> int:
        return self._functions.events_taken

    def _losses(self) -> dict[str, int]:
        return {"full_map": 0, "lost_event": 0}  # the session has the counts

    def _figures(self) -> Iterator[tuple[str, Mapping[str, object], Figure]]:
        for name, found in self._run.maps.items():
            if name in self._gains:
                continue
            entries = found.items()
            self._health.table(name, len(entries), found.size)
            for key, value in () if name.startswith("_") else entries:
                if isinstance(value, int):
                    yield name, self._named(name, key), int(value)
        for name, value in self._session.variables.items():
            if isinstance(value, int) and not name.startswith("_"):
                yield name, {}, int(value)

    def _add(self, name: str, gained: ScriptMap[Any, Any]) -> None:
        is_whole = isinstance(gained, Series) and not gained.is_keyed
        for key, part in [((), gained)] * bool(gained) if is_whole else gained.items():
            named = self._named(name, key)
            labels = tuple(map(label_value, named.values()))
            metric = self._metric(name, label_names(list(named)))
            if isinstance(part, Histogram):
                metric.add(labels, part._sum, tops(part.bars))
            elif isinstance(part, Stats):
                metric.add(labels, part.sum, part._distribution.tops())
            elif isinstance(part, int):
                self._ledger.add_signed(metric, labels, part)

    def _metric(self, name: str, labels: list[str]) -> Metric:
        found, title, about = self._run.maps[name], metric_name(name), f"What is added to {name}."
        if isinstance(found, Counter):
            return self._ledger.register(Metric(title, "counter", about, labels))
        is_duration = self._run.feeds[name].has_durations or getattr(found, "durations", False)
        if title.endswith("_ns"):
            title, is_duration = title.removesuffix("_ns"), True
        if isinstance(found, Histogram):
            bounds = bucket_bounds(is_duration, found.step)
        else:
            bounds = bucket_bounds(is_duration, parts=PARTS_OF_STATS)
        has_sum = self._has_sums or isinstance(found, Stats)
        made = Metric(
            title, "histogram", about, labels,
            in_seconds=is_duration, bounds=bounds, has_sum=has_sum,
        )  # fmt: skip
        return self._ledger.register(made)

    def _named(self, map_name: str, key: object) -> dict[str, object]:
        parts = key if type(key) is tuple else (key,)
        if map_name not in self._key_names:
            own = key_names(self._sources, map_name)
            own = own if len(own) == len(parts) else [""] * len(parts)
            self._key_names[map_name] = [
                name if name and own.count(name) == 1 else f"key{at if parts[1:] else ''}"
                for at, name in enumerate(own)
            ]
        return dict(zip(self._key_names[map_name], parts, strict=True))
