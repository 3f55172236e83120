"""Pushes the metrics to an OpenTelemetry receiver, as cumulative totals over HTTP."""

from __future__ import annotations

import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from bpfload._version import VERSION
from bpfload.errors import BpfWarning, UsageError
from bpfload.metrics.addresses import receiver_url
from bpfload.metrics.series import Metric

_INTERVAL, _USUAL_MILLISECONDS = "OTEL_METRIC_EXPORT_INTERVAL", "15000"
_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE


class Pusher:
    """It pushes from a thread of its own, and once more as it closes."""

    def __init__(self, address: str, snapshot: Callable[[], Sequence[Metric]]) -> None:
        url, interval = receiver_url(address), os.environ.get(_INTERVAL) or _USUAL_MILLISECONDS
        if not (interval.isdecimal() and 0 < int(interval) < 1 << 31):
            raise UsageError(f"{_INTERVAL} is {interval!r}", remedy="a number of milliseconds")
        self._receiver = urlsplit(url).netloc.rpartition("@")[2]  # without a password
        self._snapshot, self._began, self._is_failing = snapshot, time.time_ns(), False
        host = os.uname().nodename
        own = {"service.name": "bpfload", "service.instance.id": f"{host}:{os.getpid()}"}
        self._resource = Resource.create({**own, "host.name": host})
        self._resource = self._resource.merge(OTELResourceDetector().detect())
        self._exporter, self._complaint = OTLPMetricExporter(endpoint=url), _Complaint()
        logging.getLogger("opentelemetry").addHandler(self._complaint)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[int(interval) / 1000], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        self._is_failing = False
        self._push("the last figures are lost")
        self._exporter.shutdown()
        logging.getLogger("opentelemetry").removeHandler(self._complaint)

    def _run(self, seconds: float) -> None:
        while not self._stop.wait(seconds):
            self._push("a later push will have the totals")

    def _push(self, consequence: str) -> None:
        metrics, now = self._snapshot(), time.time_ns()
        if self._stop.is_set() and len(metrics) == 1:  # loading has failed, so nothing is lost
            return
        sent = [_converted(metric, self._began, now) for metric in metrics if len(metric)]
        scope = sdk.ScopeMetrics(InstrumentationScope("bpfload", VERSION), sent, "")
        data = sdk.MetricsData([sdk.ResourceMetrics(self._resource, [scope], "")])
        self._complaint.first = ""
        has_failed = self._exporter.export(data) != sdk.MetricExportResult.SUCCESS
        if has_failed and not self._is_failing:
            message = f"cannot push to {self._receiver}, so {consequence}: {self._complaint.first}"
            warnings.warn(message, BpfWarning, stacklevel=1)
        self._is_failing = has_failed


class _Complaint(logging.Handler):
    """The SDK says only in its log why a push has failed."""

    first = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()


def _converted(metric: Metric, began: int, now: int) -> sdk.Metric:
    """A key that has come back starts from zero, which only a new start time tells a receiver."""
    data: sdk.Sum | sdk.Gauge | sdk.Histogram
    if metric.kind == "histogram":
        edges = metric.edges
        point: Callable[..., sdk.HistogramDataPoint] = sdk.HistogramDataPoint  # a sum may be None
        histograms = [
            point(labels, since or began, now, sum(counts), value, counts, edges, None, None)
            for labels, value, counts, since in metric.readings()
        ]
        data = sdk.Histogram(histograms, _CUMULATIVE)
    else:
        points = [
            sdk.NumberDataPoint(labels, since or began, now, _fitting(value or 0))
            for labels, value, _, since in metric.readings()
        ]
        data = sdk.Gauge(points) if metric.kind == "gauge" else sdk.Sum(points, _CUMULATIVE, True)
    return sdk.Metric(metric.name, metric.about, "s" if metric.in_seconds else "", data)


def _fitting(value: float) -> float:
    """OTLP's integers are signed, and have 64 bits."""
    return value if abs(value) < 1 << 63 else float(value)
