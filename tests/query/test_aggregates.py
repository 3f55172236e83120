"""Aggregates, judged by the values that measured.c is given or is written to have."""

import fcntl
import math
import os
import pty
import random
import re
import struct
import subprocess
import termios
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from xml.etree import ElementTree

import pytest

import bpfload
from bpfload.histogram import BucketCounts, by_bit_length, by_step
from bpfload.query.aggregates import WRITERS
from bpfload.units import duration_text
from support.cli import BPFLOAD

root = pytest.mark.root
EDGES = [0, 1, -1, 63, 64, 65, 2**31 - 1, 2**31, -(2**31), 2**32, 2**63 - 1, -(2**63)]


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native("measured.c", "-pthread")


@pytest.fixture(scope="module")
def probe(cli, program):
    def run(values, *arguments, **options):
        """`values` has a list for each key."""
        lines = (f"{key} {'-' if v is None else v}\n" for key in values for v in values[key])
        command = ("probe", "-x", program, "measure", *arguments, "--", program, "list")
        return cli(*command, input="".join(lines), **options)

    return run


def samples():
    chance = random.Random(15)
    return {
        0: [chance.randrange(-60, 60) for _ in range(101)],
        1: [chance.choice((1, -1)) * chance.getrandbits(chance.randrange(64)) for _ in range(300)],
        2: [int(chance.lognormvariate(12, 1)) for _ in range(300)],
        3: [2**63 - 1] * 5,
        4: [-(2**63)] * 5,
        5: EDGES,
        **{10 + n: [edge] for n, edge in enumerate(EDGES)},
    }


def check_statistics(row, values):
    ordered = sorted(values)
    exact = len(values), sum(values), ordered[0], ordered[-1], sum(values) / len(values)
    assert tuple(row[name] for name in ("count", "sum", "min", "max", "mean")) == exact
    for percent in (50, 90, 99):
        true = ordered[math.ceil(percent * len(values) / 100) - 1]
        assert abs(row[f"p{percent}"] - true) <= abs(true) / 50


@root
@pytest.mark.parametrize(
    ("measure", "flags"),
    [
        pytest.param("value", [], marks=pytest.mark.also_guest("arm64")),
        ("bits", []),
        ("(short)value", []),
        ("value", ["--stack", "--stack-size", "0"]),
    ],
)
def test_statistics_of_small_negative_and_huge_values(probe, measure, flags):
    converted = {
        "value": int,
        "bits": lambda value: value % 2**64,
        "(short)value": lambda value: (value + 2**15) % 2**16 - 2**15,
    }[measure]
    given = samples()
    rows = probe(given, "--json", "--by", "key", "--stats", measure, *flags).rows("count")
    assert sorted(row["key"]["key"] for row in rows) == sorted(given)
    assert [row["sum"] for row in rows] == sorted((row["sum"] for row in rows), reverse=True)
    for row in rows:
        check_statistics(row, [converted(value) for value in given[row["key"]["key"]]])


@root
@pytest.mark.parametrize(
    ("measure", "step", "width", "flags"),
    [("value", "7", 7, []), ("bits", "5s", 5 * 10**9, []), ("value", "7", 7, ["--stack"])],
)
def test_linear_buckets(probe, measure, step, width, flags):
    values = [*range(-15, 15), *EDGES]
    [row] = probe({0: values}, "--json", "--hist", measure, "--step", step, *flags).rows("count")
    lows = Counter((v % 2**64 if measure == "bits" else v) // width * width for v in values)
    assert row["buckets"] == [
        {"low": low, "high": low + width - 1, "count": lows[low]} for low in sorted(lows)
    ]


@root
def test_a_hit_without_a_value_is_counted_and_not_measured(probe):
    given = {1: [10, None, 30], 2: [None]}
    first, second = probe(given, "--json", "--by", "key", "--stats", "*pointer").rows("count")
    names = ("count", "missing", "sum", "min", "mean", "p99")
    assert [first[name] for name in names] == [3, 1, 40, 10, 20, 30]
    assert [second[name] for name in names] == [1, 1, 0, None, None, None]


@root
def test_top_keeps_the_greatest_sums(probe):
    given = {1: [1, 1, 1], 2: [500, None], 3: [-4], 4: [20, 20]}
    assert probe(given, "--by", "key", "--sum", "*pointer", "--top", 2).stdout.splitlines() == [
        "count  sum  key",
        "    2  500  2    [1 without a value]",
        "    2   40  4",
        "[2 more keys, with 4 hits]",
    ]
    rows = probe(given, "--json", "--by", "key", "--top", 1).rows("count")
    assert rows == [{"kind": "count", "key": {"key": 1}, "count": 3}]


def race(cli, program, hits, *arguments):
    """Gives the rows, and the values that each key had."""
    command = ("probe", "--json", "-x", program, "measure", *arguments)
    rows = cli(*command, "--", program, "race", 8, hits).rows()
    assert {row["kind"] for row in rows} <= {"count", "interval"}
    values = defaultdict(list)
    for ticket in range(hits):
        values[ticket // 4].append((2**40 + ticket) * (-1 if ticket // 4 % 2 else 1))
    return rows, values


@root
def test_threads_race_to_add_keys_and_to_set_their_extremes(cli, program):
    rows, values = race(cli, program, 40_000, "--by", "key", "--stats", "value")
    assert len(rows) == len(values)
    for row in rows:
        check_statistics(row, values[row["key"]["key"]])


@root
@pytest.mark.also_guest("6.1", "6.12", "arm64")
@pytest.mark.parametrize("hits", [4000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.slow_on("6.12")
def test_each_hit_is_in_exactly_one_interval(cli, program, hits):
    flags = ("--by", "key % 20", "--stats", "value", "--interval", 0.001)
    rows, values = race(cli, program, hits, *flags)
    assert rows[0]["kind"] == "interval"
    found = defaultdict(list)
    for row in (row for row in rows if row["kind"] == "count"):
        found[row["key"]["key % 20"]].append(row)
        # No hit is half in one interval, and half in the next.
        assert row["min"] * row["count"] <= row["sum"] <= row["max"] * row["count"]
    for key in range(20):
        own = [value for other in range(key, len(values), 20) for value in values[other]]
        assert sum(row["count"] for row in found[key]) == len(own)
        assert sum(row["sum"] for row in found[key]) == sum(own)
        assert min(row["min"] for row in found[key]) == min(own)
        assert max(row["max"] for row in found[key]) == max(own)


@root
def test_a_turn_waits_for_a_program_that_is_still_in_the_table(program):
    read_end, write_end = os.pipe()
    with (
        bpfload.probe("measure", binary=program, by="key", interval=0.01) as query,
        open(write_end, "w", buffering=1) as lines,
    ):
        query.spawn([program, "list"], stdin=read_end)  # it runs on, or there would be no turn
        os.close(read_end)
        lines.write("1 0\n")
        writers = query._session.maps[WRITERS]
        while not query.counts() or any(idle := writers[0]):
            time.sleep(0.01)
        writers[0] = [1, *idle[1:]]
        intervals = []
        reader = threading.Thread(target=lambda: intervals.append(next(query.intervals())))
        reader.start()
        reader.join(0.5)
        early = list(intervals)
        writers[0] = idle
        reader.join()
    assert early == [] and [count.count for count in intervals[0].counts] == [1]


@root
@pytest.mark.parametrize("stacks", [False, True])
def test_intervals_free_their_keys_and_add_up(program, stacks):
    options = {"by": "key", "sum": "value", "interval": 0.01, "max_keys": 2, "stacks": stacks}
    read_end, write_end = os.pipe()
    with bpfload.probe("measure", binary=program, **options) as query:
        with open(write_end, "w", buffering=1) as lines:
            query.spawn([program, "list"], stdin=read_end)
            os.close(read_end)
            intervals = query.intervals()
            for key in (1, 2, 1, 3):
                lines.write(f"{key} {10 * key}\n")
                [count] = next(interval.counts for interval in intervals if interval.counts)
                assert (count.key, count.count, count.sum) == ({"key": key}, 1, 10 * key)
        assert not any(interval.counts for interval in intervals) and query.lost == 0
        with pytest.warns(bpfload.BpfWarning, match="lacks 1 hits"):
            assert [(count.count, count.sum) for count in query.counts()] == [(2, 20), (1, 20)]


@root
def test_a_full_table_loses_no_hit_in_silence(probe):
    result = probe(
        {key: [5] for key in range(9)}, "--json", "--by=key", "--sum=value", "--max-keys=4"
    )
    assert len(result.rows("count")) == 4 and result.rows("lost") == [{"kind": "lost", "count": 5}]


@root
def test_a_terminal_is_redrawn_and_ends_with_the_totals(program):
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 6, 40, 0, 0))
    flags = ("-x", program, "measure", "--by", "key", "--interval", "0.05")
    with subprocess.Popen(
        [*BPFLOAD, "probe", *flags, "--", program, "list"],
        stdin=subprocess.PIPE, stdout=theirs, env={**os.environ, "TERM": "xterm"},
    ) as process:  # fmt: skip
        os.close(theirs)
        screen = b""
        while b"more lines]" not in screen:
            process.stdin.write(b"".join(b"%d 0\n" % key for key in range(9)))
            process.stdin.flush()
            screen += os.read(ours, 1 << 16)
        process.stdin.close()
        with suppress(OSError):  # the other end has closed
            while more := os.read(ours, 1 << 16):
                screen += more
    os.close(ours)
    _, *frames, last = re.sub(r"\x1b\[[KJ]|\r", "", screen.decode()).split("\x1b[H")
    assert all(frame.startswith("--- ") and frame.count("\n") < 6 for frame in frames)
    hits = sum(int(re.search(r"(\d+) hits? in", frame)[1]) for frame in frames)
    assert last.splitlines() == ["--- in all", "count  key"] + [
        f"{hits // 9:5}  {key}" for key in range(9)
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--sum key --stats key", "--sum and --stats cannot go together"),
        ("--sum key --sum value", "--sum is given twice"),
        ("--step 5", "add --hist"),
        ("--hist key --step 0", "is no width"),
        ("--hist key --step=-5", "is no width"),
        ("--hist key --step 1.5", "is no width"),
        ("--interval 1", "--interval has nothing to show"),
        ("--by key --interval 0.00001", "out of range"),
        ("--sum key --top 3", "add --by"),
        ("--stats key --max-keys 1000000", "at most 906876"),
    ],
)
def test_flags_that_make_no_sense_are_refused(probe, flags, complaint):
    assert complaint in probe({}, *flags.split(), status=2).stderr


@root
def test_keys_may_be_named_and_times_may_have_units(probe):
    flags = "--by", "odd = key & 1, key==3", "--interval", "10m", "--duration", "1h", "--json"
    rows = probe({1: [0, 0], 3: [0]}, *flags).rows("count")
    assert [(row["key"], row["count"]) for row in rows] == [
        ({"odd": 1, "key==3": 0}, 2),
        ({"odd": 1, "key==3": 1}, 1),
    ]
    assert "two keys are named a" in probe({}, "--by", "a=key,a=value", status=1).stderr


def test_durations_read_as_durations():
    given = [0, 999, 999.6, 1500, 999_999, -2_345_678, 10**9, 3601 * 10**9]
    shown = ["0ns", "999ns", "1us", "1.5us", "1ms", "-2.35ms", "1s", "3601s"]
    assert list(map(duration_text, given)) == shown
    doubling = BucketCounts(by_bit_length, {0: 1, 21: 2}, is_duration=True)
    assert doubling.bars() == [("0ns", 1), ("1ns .. 1.05ms", 0), ("1.05ms .. 2.1ms", 2)]
    fine = BucketCounts(by_step(1000), {12000: 1, 12001: 2}, is_duration=True)
    assert fine.bars() == [("12ms .. 12.001ms", 1), ("12.001ms .. 12.002ms", 2)]


def test_a_picture_has_the_bars_and_keeps_text_as_text():
    histogram = BucketCounts(by_step(10), {0: 4, 1: 1})
    histogram.add(None, 2)
    picture = ElementTree.fromstring(histogram.svg('<script>&"\x1b\udcff'))
    texts = [part.text for part in picture.iterfind("{*}text")]
    assert texts == [r'<script>&"\x1b\xff', "0 .. 9", "4", "10 .. 19", "1", "<missing>", "2"]
    first, *others = (int(bar.get("width")) for bar in picture.iterfind("{*}rect"))
    assert others == [first / 4, first / 2]


@root
def test_kernel_stacks_alone_are_the_start_of_whole_ones(cli, program):
    def stacks(key):
        words = ("probe", "--json", "syscalls:sys_enter_exit_group", "--by", key, "--", "true")
        [row] = cli(*words).rows()
        assert row["stack_complete"]
        frames = [(frame["symbol"], frame["dso"]) for frame in row["stack"]]
        # The kernel goes through that function only while another tracer has the tracepoint too.
        return [frame for frame in frames if not str(frame[0]).startswith("__traceiter")]

    kernel, whole = stacks("$kstack"), stacks("$stack")
    assert kernel == [frame for frame in whole if frame[1] == "[kernel.kallsyms]"]
    assert 0 < len(kernel) < len(whole)
    refused = cli("probe", "-x", program, "measure", "--by", "$kstack", "--", program, status=1)
    assert "has no kernel stack" in refused.stderr


@root
def test_a_glob_counts_under_the_names_of_its_hits(cli):
    words = ("probe", "--json", "sched:sched_process_e*", "--by", "$probe", "--", "true")
    counts = {row["key"]["$probe"]: row["count"] for row in cli(*words).rows()}
    assert counts == {"sched:sched_process_exec": 1, "sched:sched_process_exit": 1}
