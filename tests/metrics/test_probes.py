"""`probe --metrics`: its names, labels and values, and how it meets scrapers and mistakes."""

import socket
import subprocess
import sys
import urllib.error
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from bpfload.metrics.prometheus import MOST_CLIENTS
from tests.metrics.helpers import check_with_promtool, exporting, get

root = pytest.mark.root


@root
def test_counts_sums_and_labels(served):
    hostile = b'/a"} 1\\n\r\x1b[2J\xff \xc5\xbe'
    asked = ("handle", "--by", "r->path,r->method", "--sum", "r->size", "--max-series", 3)
    with exporting("probe", *asked, "-p", served.pid) as exporter:
        assert exporter.url.startswith("http://127.0.0.1:")
        served.ask(5, 10, "/a")
        served.ask(2, -7, "/a")
        served.ask(3, 1 << 40, "/b")
        served.ask(1, 4, hostile)
        exporter.scrape()
        for number in range(50):
            served.ask(2, 3, f"/{number}")
        served.ask(1, 10, "/a")
        scrape = exporter.scrape()
    shown = '/a"} 1\\n\\r\\x1b[2J\\xff ž'
    assert scrape.by("bpfload_handle_total", "path", "method") == {
        ("/a", "GET"): 8, ("/b", "PUT"): 3, (shown, "GET"): 1, ("other", "other"): 100,
    }  # fmt: skip
    sums = {"/a": 60, "/b": 3 << 40, shown: 4, "other": 300}
    assert scrape.by("bpfload_handle_size_total", "path") == sums
    assert scrape.by("bpfload_handle_size_negative_total", "path") == {"/a": 14}
    assert scrape.total("bpfload_lost_hits_total") == 0
    assert (exporter.warnings, exporter.output) == ([], "")
    check_with_promtool(scrape.page)


@root
def test_a_full_table_is_counted_and_then_emptied(served):
    with exporting("probe", "handle", "--by", "r->size", "--max-keys", 2, "-p", served.pid) as it:
        for size in range(200):
            served.ask(1, size)
        before = it.scrape()
        served.ask(7, 999)
        after = it.scrape()
    lost = before.total("bpfload_lost_hits_total", reason="lost")
    assert lost > 0
    assert before.total("bpfload_handle_total") + lost == 200
    assert before.by("bpfload_table_limit_rows", "table") == {"counts": 2}
    assert after.total("bpfload_handle_total", size="999") == 7


@root
def test_durations_are_seconds_and_stats_have_finer_buckets(served):
    with exporting("probe", "handle%return", "--stats", "$duration", "-p", served.pid) as exporter:
        assert exporter.scrape().total("bpfload_handle_return_duration_seconds_count") == 0
        served.ask(3, 20_000, "/slow")
        scrape = exporter.scrape()
    name = "bpfload_handle_return_duration_seconds"
    buckets = {float(edge): count for edge, count in scrape.by(f"{name}_bucket", "le").items()}
    assert (buckets[2**24 / 1e9], buckets[float("inf")]) == (0, 3)
    assert 1.25 * 2**24 / 1e9 in buckets
    most = min(edge for edge, count in buckets.items() if count == 3)
    assert 0.06 <= scrape.total(f"{name}_sum") <= 3 * most
    check_with_promtool(scrape.page)


@root
def test_clients_that_never_read_hold_up_nothing(served):
    asked = ("handle", "--by", "r->size", "--hist", "r->size", "--max-keys", 16)
    with exporting("probe", *asked, "-p", served.pid) as exporter, ExitStack() as clients:
        url = urlsplit(exporter.url)
        for number in range(3 * MOST_CLIENTS):
            client = clients.enter_context(socket.create_connection((url.hostname, url.port)))
            client.sendall(b"GET /metrics HTTP/1.0\r\n" + b"\r\n" * (number % 2))
        served.ask(1000, 5)
        assert exporter.scrape().total("bpfload_handle_size_sum") == 5000
        assert get(exporter.url.replace("metrics", "ready")) == "ready\n"
        with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
            get(exporter.url + "/more")
        refusal.value.close()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--metrics {taken}", 1, "Address already in use"),
        ("--metrics 70000", 2, "is not [HOST:]PORT"),
        ("--metrics http://localhost:9435", 2, "is not [HOST:]PORT"),
        ("--metrics localhost", 2, "is not [HOST:]PORT"),
        ("--metrics 0 --top 3", 2, "topk("),
        ("--metrics 0 --by $stack", 2, "a stack cannot be a label"),
        ("--max-series 3", 2, "add --metrics"),
        ("--otlp grpc://127.0.0.1:{taken}", 2, "is no address"),
    ],
)
def test_mistakes_are_refused_before_the_command_runs(cli, app, tmp_path, flags, status, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = flags.format(taken=taken.getsockname()[1]).split()
        ran = tmp_path / "ran"
        result = cli("probe", "-x", app, "handle", *words, "--", "touch", ran, status=status)
    assert message in result.stderr
    assert not ran.exists()


def test_a_missing_extra_is_named(app):
    start = "import sys; sys.modules['prometheus_client'] = None; import bpfload.__main__"
    words = ["probe", "-x", app, "handle", "--metrics", "0", "--", "true"]
    result = subprocess.run([sys.executable, "-c", start, *words], text=True, capture_output=True)
    assert result.returncode == 1
    assert "pip install 'bpfload[metrics]'" in result.stderr
