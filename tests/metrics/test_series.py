"""Names, buckets and the bound on series."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfload.distribution import Distribution
from bpfload.metrics import series
from bpfload.metrics.addresses import listening_address, receiver_url
from bpfload.metrics.names import label_names, metric_name
from bpfload.metrics.series import Ledger, Metric, bucket_bounds


def test_names():
    assert metric_name("Server::handleRequest%return") == "bpfload_server_handle_request_return"
    keys = ["r->peer.port:port", "$comm", "a->id", "b->id", "size / 1024", "le", "1", "entry(r->n)"]
    names = ["port", "comm", "a_id", "b_id", "size_1024", "key_le", "key_1", "n"]
    assert label_names(keys) == names
    assert label_names(["a + b", "a - b", "argv[0]"]) == ["a_b", "a_b_2", "argv_0"]


def test_addresses():
    assert listening_address("9435") == listening_address(":9435") == ("127.0.0.1", 9435)
    assert listening_address("[::]:80") == ("::", 80)
    assert receiver_url("collector:4318") == "http://collector:4318/v1/metrics"
    assert receiver_url("https://x/otlp/v1/metrics") == "https://x/otlp/v1/metrics"


@given(st.integers(-100, 100) | st.integers(0, 1 << 41))
def test_a_value_is_in_the_first_bucket_that_holds_it(value):
    bounds, values = bucket_bounds(is_duration=False, parts=4), Distribution()
    values.add(value)
    metric = Metric("m", "histogram", "", bounds=bounds)
    metric.add((), value, values.tops())
    [reading] = metric.readings()
    assert reading.counts.index(1) == sum(bound < value for bound in bounds)


@pytest.mark.parametrize(
    ("idle", "kept"), [(900, {"a": 2, "b": 1, "other": 5}), (-1, {"a": 2, "c": 5})]
)
def test_only_a_series_that_is_long_idle_gives_way(monkeypatch, idle, kept):
    monkeypatch.setattr(series, "IDLE_SECONDS", idle)
    metric = Ledger(2).register(Metric("m", "counter", "", ["key"]))
    for key, amount in (("a", 1), ("b", 1), ("a", 1), ("c", 5)):
        metric.add((key,), amount)
    assert {reading.labels["key"]: reading.value for reading in metric.readings()} == kept
    starts_anew = [reading.labels["key"] for reading in metric.readings() if reading.since]
    assert starts_anew == (["c"] if "c" in kept else [])
