"""The same totals, as a real Prometheus and an OTLP receiver see them."""

import json
import os
import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode, urlsplit

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from support.live import wait_for_line
from tests.metrics.helpers import (
    Served,
    check_with_promtool,
    eventually,
    exporting,
    get,
    prometheus_programs,
)

pytestmark = pytest.mark.root

# Calls by their size, on each of three hosts. No host alone has the median or the p99 of all.
WORKLOADS = [{3: 4000, 100: 500}, {100: 1000, 5000: 2000}, {5000: 2300, 70_000: 150, 1 << 30: 50}]
QUESTION = ("probe", "handle", "--by", "r->method", "--hist", "r->size")


@contextmanager
def prometheus(folder, targets):
    """Gives a function that answers a query with one number, or with None."""
    job = {"job_name": "bpfload", "static_configs": [{"targets": targets}]}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    command = [prometheus_programs() / "prometheus", "--web.listen-address=127.0.0.1:0"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = "".join(wait_for_line(server.stderr, "ready to receive web requests"))
            address = re.search(r'"Listening on" address=(\S+)', log)[1]

            def ask(query):
                answer = get(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
                result = json.loads(answer)["data"]["result"]
                return float(result[0]["value"][1]) if result else None

            yield ask
        finally:
            server.kill()


def test_prometheus_adds_up_three_hosts(app, tmp_path):
    with ExitStack() as running:
        servers = [running.enter_context(Served(app)) for _ in WORKLOADS]
        exporters = [running.enter_context(exporting(*QUESTION, "-p", s.pid)) for s in servers]
        ask = running.enter_context(
            prometheus(tmp_path, [urlsplit(exporter.url).netloc for exporter in exporters])
        )
        for server, workload in zip(servers, WORKLOADS, strict=True):
            for size, calls in workload.items():
                server.ask(calls, size)
        sizes = sorted(s for each in WORKLOADS for s, calls in each.items() for _ in range(calls))
        eventually(lambda: (ask("sum(bpfload_handle_total)") or 0) >= len(sizes))

        assert ask("sum(up)") == 3
        assert ask("sum(bpfload_handle_total)") == len(sizes) == 10_000
        assert ask('sum(bpfload_handle_total{method="GET"})') == 5500
        assert ask("sum(bpfload_handle_size_sum)") == sum(sizes)
        for quantile in (0.5, 0.9, 0.99, 0.999):
            # Prometheus spreads a bucket's values evenly over it.
            rank = quantile * len(sizes)
            size = sizes[round(rank) - 1]
            low, high = (1 << size.bit_length() - 1) - 1, (1 << size.bit_length()) - 1
            expected = low + (high - low) * (rank - sizes.index(size)) / sizes.count(size)
            query = f"histogram_quantile({quantile}, sum by (le) (bpfload_handle_size_bucket))"
            assert ask(query) == pytest.approx(expected)
        check_with_promtool(exporters[2].scrape().page)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.pushes.append((self.path, ExportMetricsServiceRequest.FromString(body)))
        self.send_response(400 if len(self.server.pushes) <= 2 else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_otlp_has_the_same_totals_even_after_refused_pushes(served):
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.pushes = []
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        env = {"PATH": os.environ["PATH"], "OTEL_METRIC_EXPORT_INTERVAL": "300"}
        flags = ("--otlp", f"127.0.0.1:{receiver.server_port}", "-p", served.pid)
        with exporting(*QUESTION, *flags, env=env) as exporter:
            served.ask(40, 3)
            eventually(lambda: receiver.pushes[3:])
            served.ask(7, 5000)
            scrape = exporter.scrape()
        receiver.shutdown()

    path, last = receiver.pushes[-1]
    [resource] = last.resource_metrics
    assert path == "/v1/metrics"
    assert {a.key: a.value.string_value for a in resource.resource.attributes}["service.name"] == (
        "bpfload"
    )
    metrics = {metric.name: metric for metric in resource.scope_metrics[0].metrics}
    hits = metrics["bpfload_handle_total"].sum
    assert (hits.is_monotonic, hits.aggregation_temporality) == (True, 2)  # cumulative
    counts = {point.attributes[0].value.string_value: point.as_int for point in hits.data_points}
    assert counts == scrape.by("bpfload_handle_total", "method") == {"GET": 40, "PUT": 7}
    histograms = [
        (p.count, p.sum, {edge: n for edge, n in zip(p.explicit_bounds, p.bucket_counts) if n})  # noqa: B905
        for p in metrics["bpfload_handle_size"].histogram.data_points
    ]
    assert histograms == [(40, 120, {3: 40}), (7, 35_000, {8191: 7})]
    [warning] = exporter.warnings
    assert "cannot push to 127.0.0.1" in warning
