"""`run --metrics` and `tools --metrics`."""

import pytest

from tests.metrics.helpers import check_with_promtool, eventually, exporting

pytestmark = pytest.mark.root

OBJECT = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

enum sort { SMALL, LARGE };
struct sorted { enum sort sort; char comm[16]; };
struct totals { __u64 calls, bytes; };
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_HASH);
    __uint(max_entries, 8);
    __type(key, struct sorted);
    __type(value, struct totals);
} requests SEC(".maps");
__u64 size_hist[20], last;

SEC("exec=APP;count=handle r->size")
int count(void *ctx, int err, long size)
{
    struct sorted key = {size > 1000};
    struct totals zero = {}, *value;
    bpf_get_current_comm(key.comm, sizeof key.comm);
    bpf_map_update_elem(&requests, &key, &zero, BPF_NOEXIST);
    if ((value = bpf_map_lookup_elem(&requests, &key))) {
        value->calls++;
        value->bytes += size;
    }
    size_hist[size > 1000 ? 12 : 1]++;
    last = size;
    return 0;
}
char LICENSE[] SEC("license") = "GPL";
"""

SCRIPT = """
from bpfload.script import Counter, Hash, Histogram, Stats, at_interval, emit, on

by_path, balance, sizes, exact, newest = Counter(size=4), Counter(), Histogram(), Stats(), Hash()
_own = Counter()

@on("handle", binary="APP")
def enter(r):
    by_path[r.path, r.method] += 1
    balance[r.method] -= 1
    sizes.add(r.size)
    exact[r.method].add(r.size)
    newest[r.method] = r.size
    _own[1] += 1
    if r.size > 1000:
        emit(size=r.size)
"""
CLEARING = """
@at_interval(0.05)
def forget():
    sizes.clear()
"""


def test_maps_and_variables_of_an_object(compile_bpf, app, served):
    with exporting("run", compile_bpf(OBJECT.replace("APP", str(app))), "-p", served.pid) as it:
        served.ask(5, 3)
        served.ask(2, 5000)
        scrape = it.scrape()
    calls = {("SMALL", "app"): 5, ("LARGE", "app"): 2}
    assert scrape.by("bpfload_requests_calls", "sort", "comm") == calls
    assert scrape.by("bpfload_requests_bytes", "sort") == {"SMALL": 15, "LARGE": 10_000}
    assert scrape.total("bpfload_last") == 5000
    buckets = scrape.by("bpfload_size_hist_bucket", "le")
    assert [buckets[edge] for edge in ("1.0", "3.0", "4095.0", "8191.0")] == [0, 5, 5, 7]
    assert scrape.by("bpfload_table_rows", "table") == {"requests": 2}
    check_with_promtool(scrape.page)


@pytest.mark.parametrize("more", ["", CLEARING], ids=["plain", "clearing"])
def test_maps_of_a_script(app, served, tmp_path, more):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("APP", str(app)) + more)
    with exporting("run", script, "-p", served.pid) as it:
        served.ask(5, 3, "/a")
        it.scrape()
        served.ask(2, 5000, "/b")
        served.ask(1, 3, "/a")
        eventually(lambda: it.scrape().total("bpfload_events_total") == 2)
        scrape = it.scrape()
    assert scrape.by("bpfload_by_path_total", "path", "method") == {
        ("/a", "GET"): 6, ("/b", "PUT"): 2,
    }  # fmt: skip
    assert scrape.by("bpfload_balance", "method") == {"GET": -6, "PUT": -2}
    assert scrape.by("bpfload_newest", "method") == {"GET": 3, "PUT": 5000}
    assert scrape.total("bpfload_sizes_bucket", le="3.0") == 6
    assert scrape.total("bpfload_sizes_count") == 8
    assert scrape.total("bpfload_sizes_sum") == 10_018
    # Prometheus's `rate` would miss the first gap of a series that starts with it.
    assert scrape.by("bpfload_gap_seconds_total", "reason")["new_file"] == 0
    assert scrape.by("bpfload_exact_sum", "method") == {"GET": 18, "PUT": 10_000}
    assert scrape.by("bpfload_exact_bucket", "le", method="PUT")["5119.0"] == 2
    assert scrape.types["bpfload_balance"] == "gauge"
    assert not [name for name in scrape.types if "own" in name]
    check_with_promtool(scrape.page)


def test_a_tool(served):
    with exporting("tools", "syscount", "--latency", "-p", served.pid) as exporter:
        for _ in range(9):
            served.ask(1)
        eventually(
            lambda: exporter.scrape().total("bpfload_latency_seconds_count", call="write") == 9
        )
        scrape = exporter.scrape()
    assert scrape.total("bpfload_calls_total", syscall="write") == 9
    check_with_promtool(scrape.page)
