"""A return has its own call's values or none, where stacks are shared, move, or end."""

import os
import threading
import time

import pytest

import bpfload
from bpfload.kernel.attach import sweeper
from bpfload.planner.calls import tables
from support import compile_go
from tests.planner.calls.helpers import HERE, build, traced
from tests.planner.calls.test_kept import argument, planned, returns_of

pytestmark = pytest.mark.root
GAINS = {"waits": 1000, "lingers": 2000, "forwards": 2000}


def returns(tmp_path, program, *definitions, arguments=()):
    result = traced(tmp_path, ["probe", "-x", program, *definitions], [program, *arguments])
    return result, [(hit["function"], *hit["args"].values()) for hit in result.of("hit")]


@pytest.mark.also_guest("6.1", "arm64")
@pytest.mark.slow_on("6.1")
def test_fibers_that_copy_their_stacks_keep_their_values(tmp_path):
    program = build("copying.c", "-DJUMPS")
    result, hits = returns(tmp_path, program, *(f"{name}%return n $retval" for name in GAINS))
    calls = [
        call
        for n in range(4)
        for call in [("waits", n), ("lingers", 10 + n), ("waits", 1020 + n), ("forwards", 20 + n)]
    ]
    assert hits == [(name, n, n + GAINS[name]) for name, n in calls]
    assert sum(map(sum, result.unreturned().values())) == 4  # those of the last turn


@pytest.mark.parametrize("flags", ["-DALIKE", "-O0", "-O0 -DJUMPS", "-DAFAR -DJUMPS"])
def test_fibers_that_look_alike_never_get_each_others_values(tmp_path, flags):
    program = build("copying.c", *flags.split())
    result, hits = returns(tmp_path, program, "waits%return n $retval", "lingers%return n $retval")
    assert len(hits) == 12
    assert all(n in (None, retval - GAINS[name]) for name, n, retval in hits)
    assert all((name == "lingers") == (2010 <= retval < 2020) for name, _, retval in hits)
    lacking = sum(gap["count"] for gap in result.of("gap") if gap["reason"] == "unentered")
    assert lacking == sum(n is None for _, n, _ in hits)


@pytest.mark.also_guest("6.1")
def test_the_longest_chain_passes_the_verifier(tmp_path):
    program = build("tails.c")
    _, hits = returns(tmp_path, program, "is_even%return arg0 $duration $retval")
    assert [hit[1] for hit in hits] == [0, 2, 4, 6]
    assert [hit[2] for hit in hits] == sorted(hit[2] for hit in hits)


def test_calls_that_look_alike_keep_their_values_after_an_exception(tmp_path):
    source = """
        static volatile int next, sum;
        extern "C" __attribute__((noipa)) int risky(int n, int *out)
        { if (n % 3 == 1) throw n; return *out = n; }
        int main()
        { for (int out = -1; next < 9;) try { sum = risky(next++, &out); } catch (int) {} }
    """
    program = build(source, compiler="g++", suffix=".cc")
    result, hits = returns(tmp_path, program, "risky%return n $retval")
    assert hits == [("risky", n, n) for n in range(9) if n % 3 != 1]
    assert result.unreturned() == {"risky": (3, 0, 0)}


@pytest.mark.parametrize("flags", [(), ("-ldflags=-s -w",)], ids=["typed", "stripped"])
def test_pointers_follow_a_go_stack_that_moves(tmp_path, flags):
    program = compile_go(HERE / "escaping.go", *flags)
    values = "depth t->id t->total entry(t->total) parts.array[1]"
    if flags:
        values = "arg4 +0(arg0) +8(arg0) entry(+8(arg0):s64) +8(arg1)"
    _, hits = returns(tmp_path, program, f"main.add%return {values}")
    totals = {depth: sum(range(depth + 1)) for depth in (200, 2000)}
    expected = [(d, n, total, -1, total + n) for d, total in totals.items() for n in range(16)]
    assert sorted(hit[1:] for hit in hits) == expected


DYING = """
    #include <stdlib.h>
    #include <unistd.h>
    __attribute__((noipa)) int lasts(int n) { if (n < 0) exit(0); return read(0, &n, 1) + n; }
    int main(int count, char **words) { return lasts(atoi(words[1])) != 7; }
"""


@pytest.fixture
def pipe():
    read, write = os.pipe()
    with open(read, "rb") as one_end, open(write, "wb") as other_end:
        yield one_end, other_end


def test_the_calls_of_processes_that_end_make_way(monkeypatch, pipe):
    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.01)
    program = build(DYING)
    plan = planned(returns_of(program, "lasts"), [argument()])
    threads = threading.active_count()
    with bpfload.load(plan) as session:
        files = [session._loader.files[name] for name in (tables.PENDING, tables.KEPT)]
        reader = session.events("hits", bytes)
        survivor = session.spawn([program, "7"], stdin=pipe[0])
        for _ in range(5):
            session.spawn([program, "-1"]).wait()
        while [len(file.keys()) for file in files] != [1, 1]:
            time.sleep(0.01)
        pipe[1].close()
        assert survivor.wait() == 0
        with pytest.warns(bpfload.BpfWarning, match="5 unfinished"):
            session.detach()
        assert [memoryview(hit).cast("i")[2] for hit in reader] == [7]
    while threading.active_count() > threads:
        time.sleep(0.01)


def test_a_full_table_is_told_of_at_once(monkeypatch, recwarn, pipe):
    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.01)
    program = build(DYING)
    plan = planned(returns_of(program, "lasts"), [argument()])
    small = {**plan.maps, tables.KEPT: plan.maps[tables.KEPT]._replace(max_entries=1)}
    with bpfload.load(plan._replace(maps=small)) as session:
        child = session.spawn([program, "7"], stdin=pipe[0])
        while not any("which is the limit" in str(each.message) for each in recwarn):
            time.sleep(0.01)
        pipe[1].close()
        assert child.wait() == 0
