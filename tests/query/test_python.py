"""`bpfload.probe`, judged by the calls that counter.c is written to make."""

import asyncio
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

import bpfload
from support import CHECKOUT
from support.cli import BPFLOAD

pytestmark = [pytest.mark.root, pytest.mark.filterwarnings("error::bpfload.BpfWarning")]
BIG = (1 << 64) - 3


@pytest.fixture(scope="module")
def counter(compile_native):
    return compile_native("counter.c")


@pytest.fixture
def live(counter):
    """The running program. `live.tick(n)` returns once it has made n more calls."""

    def tick(count):
        print(count, file=process.stdin, flush=True)
        assert process.stdout.readline() == "done\n"

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([counter], text=True, **pipes) as process:
        process.tick = tick
        yield process


def numbers(hits):
    return [hit.args["n"] for hit in hits]


def run(counter, calls, *definitions, **options):
    """A closed query, of which nothing has been read."""
    with bpfload.probe(*definitions, binary=counter, **options) as query:
        assert query.spawn([counter, str(calls)], stdout=subprocess.DEVNULL).wait() == 7
    return query


def test_every_way_of_reading_goes_on_where_the_last_one_left_off(counter, live):
    with bpfload.probe("tick n", binary=counter) as query:
        with pytest.raises(bpfload.UsageError, match="spawn, follow or attach"):
            query.read()
        query.follow(live.pid)
        live.tick(5)
        assert numbers([next(query), next(iter(query))]) == [0, 1]
        assert numbers(query.read()) == [2, 3, 4]
        assert query.read() == []
        live.tick(2)
        assert query.wait(0.01) is None
        assert numbers(hit for batch in query.batches(0) for hit in batch) == [5, 6]
        live.tick(2)
    assert numbers(query) == [7, 8]
    assert query.gaps == []


def test_waiting_gives_the_status_and_keeps_the_hits(counter):
    with bpfload.probe("tick n", binary=counter, stacks=True) as query:
        query.spawn([counter, "3"], stdout=subprocess.DEVNULL)
        assert query.wait() == 7
        hits = query.read()
    assert numbers(hits) == [0, 1, 2]
    assert all("main" in [frame.symbol for frame in hit.stack] for hit in hits)


def test_max_hits_ends_the_loop_while_the_process_runs(counter, live):
    with bpfload.probe("tick n", binary=counter, max_hits=2) as query:
        query.follow(live.pid)
        live.tick(5)
        assert numbers(query) == [0, 1]


@pytest.mark.parametrize("stacks", [False, True])
def test_aggregates_so_far_and_after_closing(counter, live, stacks):
    with bpfload.probe("tick", binary=counter, by="n % 2", stats="n", stacks=stacks) as query:
        query.follow(live.pid)
        live.tick(4)
        early = query.counts()
        live.tick(6)
    assert [(c.key, c.count, c.sum) for c in early] == [({"n % 2": 1}, 2, 4), ({"n % 2": 0}, 2, 2)]
    assert [(c.count, c.sum, c.min, c.max) for c in query.counts()] == [
        (5, 25, 1, 9),
        (5, 20, 0, 8),
    ]


def test_intervals_share_out_every_hit_and_top_keeps_the_greatest(counter, live):
    with bpfload.probe("tick", binary=counter, by="n < 2", interval=0.05, top=1) as query:
        query.follow(live.pid)
        live.tick(3)
        intervals = query.intervals()
        first = next(intervals)
        live.tick(4)
    rest = [count for interval in intervals for count in interval.counts]
    assert [(count.key, count.count) for count in first.counts] == [({"n < 2": 1}, 2)]
    assert [(count.key, count.count) for count in rest] == [({"n < 2": 0}, 4)]
    assert [(count.key, count.count) for count in query.counts()] == [({"n < 2": 0}, 5)]


def test_async_iteration_lets_the_loop_run_and_survives_cancellation(counter, live):
    async def collect(query, into):
        async for hit in query:
            into.append(hit)

    async def main(query):
        seen = []
        with pytest.raises(asyncio.TimeoutError):  # which a blocked loop could never raise
            await asyncio.wait_for(collect(query, seen), 0.01)
        live.tick(3)  # while the cancelled reader may still be waiting
        live.stdin.close()
        await collect(query, seen)
        return seen

    with bpfload.probe("tick n", binary=counter) as query:
        query.follow(live.pid)
        assert numbers(asyncio.run(main(query))) == [0, 1, 2]


def test_intervals_for_asyncio_lose_no_hit_to_cancellation(counter, live):
    async def collect(intervals, into):
        async for interval in intervals:
            into += interval.counts

    async def main():
        seen = []
        async with bpfload.probe("tick", binary=counter, by="n", interval=0.005) as query:
            query.follow(live.pid)
            intervals = query.intervals()
            for _ in range(20):
                live.tick(3)
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(collect(intervals, seen), 0.004)
        await collect(intervals, seen)
        return seen

    assert sorted((c.key["n"], c.count) for c in asyncio.run(main())) == [(n, 1) for n in range(60)]


def test_threads_share_the_hits_and_another_may_close(counter, live):
    with ThreadPoolExecutor(3) as pool:
        query = pool.submit(bpfload.probe, "tick n", binary=counter).result()
        with query:
            pool.submit(query.follow, live.pid).result()
            readers = [pool.submit(numbers, query) for _ in range(3)]
            live.tick(5000)
            mine = numbers(query.read())
        shares = [mine, *(reader.result() for reader in readers)]
    assert sorted(n for share in shares for n in share) == list(range(5000))


def test_a_command_and_its_probes_outlive_the_thread_that_started_them(counter):
    reading, writing = os.pipe()
    with open(reading) as stdin, bpfload.probe("tick n", binary=counter) as query:
        with open(writing, "w") as requests:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(query.spawn, [counter], stdin=stdin, stdout=subprocess.DEVNULL).result()
            print(2, file=requests)
        assert numbers(query) == [0, 1]


@pytest.mark.parametrize("way", ["__iter__", "read", "wait", "to_pandas", "close"])
def test_a_loss_is_told_once_however_the_query_is_used(counter, way):
    with bpfload.probe("tick n", binary=counter, buffer_size=4096) as query:
        query.spawn([counter, "1000"], stdout=subprocess.DEVNULL).wait()
        with pytest.warns(bpfload.BpfWarning, match="hits found no room") as told:
            result = getattr(query, way)()
            hits = list(result) if way in ("__iter__", "read") else query.read()
    assert len(told) == 1
    assert 0 < query.lost == 1000 - len(hits)
    assert [(gap.kind, gap.count) for gap in query.gaps] == [("lost", query.lost)]


def test_a_full_table_and_an_untestable_condition_are_gaps(counter):
    with pytest.warns(bpfload.BpfWarning) as told:
        query = run(counter, 9, "tick", by="n", where="it->big > 0", max_keys=2)
    assert [(gap.kind, gap.count) for gap in query.gaps] == [("lost", 4), ("untested", 3)]
    assert [str(warning.message) for warning in told] == [gap.message for gap in query.gaps]


def test_a_table_of_hits_keeps_integers_exact_and_names_apart(counter):
    query = run(counter, 3, "tick n pid it->big")
    table = query.to_pandas()
    assert list(table["n"]) == [0, 1, 2]
    assert list(table["args.pid"]) == [0, -1, -2]
    assert list(table["big"].isna()) == [True, False, False]
    assert int(table["big"][1]) == BIG
    assert list(table["pid"]) == [hit.pid for hit in query]
    assert list(query.to_pandas().columns) == list(table.columns)  # also without rows


def test_a_histogram_as_a_table_and_as_a_picture(counter):
    query = run(counter, 25, "tick", hist="n", step=10)
    assert query.to_pandas().values.tolist() == [[0, 9, 10], [10, 19, 10], [20, 29, 5]]
    bars = ElementTree.fromstring(query.counts()._repr_html_()).findall(".//{*}rect")
    widths = [int(bar.get("width")) for bar in bars]
    assert widths == [widths[0], widths[0], widths[0] // 2]
    query = run(counter, 25, "tick", by="n % 3", hist="n", interval=60)
    assert query.counts()[:2]._repr_html_().count("<svg") == 2
    assert next(query.intervals())._repr_html_().count("<svg") == 3


def test_without_pandas_the_error_says_what_to_install(counter, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "bpfload.query.frames", raising=False)
    monkeypatch.delattr("bpfload.query.frames", raising=False)
    with pytest.raises(bpfload.UnsupportedError, match=r"pip install 'bpfload\[pandas\]'"):
        run(counter, 1, "tick").to_pandas()


def test_the_command_says_when_it_is_attached(counter, live):
    command = [*BPFLOAD, "probe", "tick n", "--max-events", "1", "-p", str(live.pid)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as probe:
        assert probe.stderr.readline() == "bpfload: attached\n"
        live.tick(1)
        assert probe.stdout.read().endswith(" tick n=0\n")


def test_the_pytest_example(tmp_path):
    (tmp_path / "demo").mkdir()
    for name in ("test_pricer.py", "demo/pricer.c"):
        shutil.copy(CHECKOUT / "examples" / name, tmp_path / name)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    assert (
        "2 passed" in subprocess.run(command, cwd=tmp_path, text=True, capture_output=True).stdout
    )


@pytest.mark.parametrize(
    "options",
    [
        {"sum": ["n"]},
        {"by": 5},
        {"where": lambda hit: True},
        {"by": "n", "top": 2.5},
        {"by": "n", "interval": "soon"},
        {"max_hits": "3"},
    ],
)
def test_an_option_of_the_wrong_type_is_refused_at_once(counter, options):
    with pytest.raises(bpfload.UsageError):
        bpfload.probe("tick", binary=counter, **options)


def test_options_as_python_writes_them(counter):
    options = {"where": None, "by": None, "step": 1e3, "max_keys": 1e2, "interval": "10s"}
    (count,) = run(counter, 3, "tick", hist="n", **options).counts()
    assert count.buckets == [{"low": 0, "high": 999, "count": 3}]


def test_text_is_not_measured_by_its_address(compile_native):
    program = compile_native("int main(int count, char **words) { return 0; }")
    with pytest.raises(bpfload.UsageError, match="which is text"):
        bpfload.probe("main", binary=program, sum="words[0]")
    bpfload.probe("main", binary=program, sum="(long)words[0]").close()


def test_the_command_says_so_when_it_has_nothing_to_count(cli, counter):
    result = cli("probe", "tick if n > 5", "--sum", "n", "--", counter, 2, status=7)
    assert result.stderr == "bpfload: there were no hits to count\n"
