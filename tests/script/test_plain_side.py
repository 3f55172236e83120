"""What Python does with a script's maps, events and numbers while its handlers run."""

import gc
import io
import os
import pickle
import sys
import threading
import time

import pytest

import bpfload
from bpfload.api import script_session
from bpfload.cli import script_results
from bpfload.cli.output import Output
from bpfload.script import (
    Counter,
    Hash,
    Histogram,
    Stack,
    Stats,
    at_end,
    at_event,
    at_interval,
    at_start,
    emit,
    entries,
    generations,
    on,
    stack_names,
    stop,
    user_stack,
)
from bpfload.testing import Sandbox
from tests.script.workload import program, script

root = pytest.mark.root


def trace(functions, *arguments, **options):
    with bpfload.load(functions, **options) as session:
        session.spawn([program(), *map(str, arguments)])
        session.wait()
    return session


@root
def test_a_plain_function_undoes_no_addition_to_a_shared_number():
    served, level, taken = 0, 2**63, []

    @on("tick", binary=program())
    def count():
        nonlocal served, level
        served += 1
        level = 7

    @at_interval(0.001)
    @at_end
    def take():
        nonlocal served, level
        if not taken:
            session.spawn([program()]).wait()  # its hits come between the read and the write
        taken.append(served)
        served, level = 0, 2**63 + 3

    with bpfload.load([count, take]) as session:
        session.spawn([program()]).wait()
        while not taken:
            session.wait(0.01)
        assert session.variables["level"] == 2**63 + 3
    assert sum(taken) == 8


@root
def test_a_shared_flag_stays_a_bool():
    seen = False

    @on("handle", binary=program())
    def enter():
        nonlocal seen
        seen = True

    trace(enter)
    assert seen is True


@root
def test_an_interval_does_not_fill_a_map_that_it_leaves_alone():
    sizes, calls = Stats(size=2), []

    @on("handle", binary=program())
    def enter(r):
        sizes.add(r.size)

    @at_interval(0.001)
    def idle():
        calls.append(1)

    with bpfload.load([enter, idle]) as session:
        for _ in range(4):
            session.spawn([program()]).wait()
            before = len(calls)
            while len(calls) == before:
                session.wait(0.01)
    assert (sizes.count, session.gaps) == (16, [])


@root
@pytest.mark.also_guest
@pytest.mark.slow_on("6.1", "6.12")
@pytest.mark.parametrize("empty", [Counter.drain, lambda found: [found.pop(k) for k in found]])
def test_what_is_taken_out_makes_room(empty):
    counts, round_ = Counter(size=4), 0

    @on("handle", binary=program())
    def enter(r):
        nonlocal round_
        round_ += r.id == 1
        counts[round_, r.id] += 1

    with bpfload.load(enter) as session:
        for number in range(1, 4):
            session.spawn([program()]).wait()
            time.sleep(generations._SHORTEST_SECONDS)
            assert dict(counts) == {(number, id_): 1 for id_ in (1, 2, 3, 4)}
            empty(counts)
    assert not session.gaps


@root
@pytest.mark.parametrize("kind", [Counter, Histogram])
def test_a_handler_that_is_preempted_anywhere_loses_no_addition(kind, monkeypatch):
    monkeypatch.setattr(generations, "_SHORTEST_SECONDS", 0)
    found = kind()

    @on("tick", binary=program())
    def add(n):
        if kind is Counter:
            found[n] += 1
        else:
            found.add(n)

    execution = bpfload.Execution(add, args={"n": 5})
    own = execution.handler.script.maps["found"]
    drained = [sum(own.drain().values()) for _ in execution for _ in range(2)]
    assert sum(drained) == 1
    assert not execution.machine.maps["found"].values


@root
def test_look_ups_in_a_large_map_do_not_each_read_all_of_it(monkeypatch):
    counts, spreads, readings = Counter(), Histogram(), []

    @on("tick", binary=program())
    def count(n):
        counts[n] += 1
        spreads[n].add(n)

    with bpfload.load(count) as session:
        session.spawn([program(), "2000"]).wait()
        rows_of = entries.rows_of
        monkeypatch.setattr(entries, "rows_of", lambda *a: readings.append(1) or rows_of(*a))
        assert len(dict(counts)) == len(dict(spreads)) == 2003
        assert len(readings) < 400
        session.spawn([program(), "2000"])
        session.wait()
        assert counts[1999] == 2


@root
def test_threads_may_drain_and_read_at_once():
    counts, live, taken = Counter(), Hash(), []

    @on("tick", binary=program())
    def count(n):
        counts[n % 500] += 1
        live[n % 50] = n
        live.pop((n + 25) % 50, 0)

    def drain():
        while command.returncode is None:
            taken.append(counts.drain().total())
            live.drain()
            for key in live:
                live.pop(key, None)

    with bpfload.load(count) as session:
        command = session.spawn([program(), "30000"])
        threads = [threading.Thread(target=drain) for _ in range(2)]
        for thread in threads:
            thread.start()
        session.wait()
        for thread in threads:
            thread.join()
    assert sum(taken) + counts.total() == 30004


@root
def test_waiting_keeps_the_rest_of_a_batch():
    @on("handle", binary=program())
    def enter(r):
        emit(id=r.id)

    with bpfload.load(enter) as session:
        session.spawn([program()]).wait()
        assert next(session.events()).id == 1
        session.wait()
        assert [event.id for event in session.events()] == [2, 3, 4]


@root
def test_unread_events_are_bounded_and_their_loss_is_counted(monkeypatch):
    monkeypatch.setattr(script_session, "_MOST_KEPT_BYTES", 100)

    @on("tick", binary=program())
    def count(n):
        emit(n=n)

    with bpfload.load(count, map_sizes={"events": 4096}) as session:
        for _ in range(4):
            session.spawn([program(), "96"])
            session.wait()
        with pytest.warns(bpfload.BpfWarning, match="events were lost"):
            session.finish()
        assert len(list(session.events())) + session.gaps[0].count == 400


@root
def test_no_event_follows_a_stop_by_its_function():
    seen = []

    @on("handle", binary=program())
    def enter(r):
        emit(id=r.id)

    @at_event
    def each(event):
        seen.append(event.id)
        if event.id == 2:
            stop()

    @at_end
    def end():
        seen.append("end")

    trace([enter, each, end])
    assert seen == [1, 2, "end"]


@root
def test_a_stop_is_heard_though_the_buffer_is_full():
    @on("tick", binary=program())
    def count(n):
        emit()
        if n == 999:
            stop()

    with bpfload.load(count, map_sizes={"events": 4096}) as session:
        session.spawn([program(), "1000"]).wait()
        with pytest.warns(bpfload.BpfWarning, match="events were lost"):
            session.wait()
        assert [gap.kind for gap in session.gaps] == ["lost_event"]  # so it has detached


@root
def test_an_interval_comes_between_slow_events():
    order = []

    @on("handle", binary=program())
    def enter(r):
        emit(id=r.id)

    @at_event
    def each(event):
        order.append(event.id)
        time.sleep(0.002)

    @at_interval(0.001)
    def tick():
        order.append("due")

    with bpfload.load([enter, each, tick]) as session:
        session.spawn([program()]).wait()
        session.wait()
    assert order[:7] == [1, "due", 2, "due", 3, "due", 4]


@root
def test_a_forked_child_ends_with_its_function():
    statuses, counts = [], Counter()

    @on("handle", binary=program())
    def enter(r):
        counts[r.id] += 1

    @at_start
    def begin():
        for leave in (lambda: sys.exit(3), lambda: None):
            if not (pid := os.fork()):
                return leave()
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    trace([enter, begin])
    assert (statuses, counts.total()) == ([3, 0], 4)


@root
def test_a_script_uses_libraries_as_any_program_does(cli, tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'late'")
    path = script(
        tmp_path,
        """
        import csv, multiprocessing, pickle, sys, time
        print("first")

        class Own: pass

        @on("handle")
        def enter(r): emit(share=9000 // r.size)

        @at_start
        def begin():
            import neighbour
            pickle.dumps(Own())
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start(), time.sleep(0.05), child.terminate(), child.join()
            csv.writer(sys.stdout).writerow([neighbour.WORD, child.exitcode])

        @at_end
        def end(): sys.exit(5)
        """,
    )
    result = cli("run", "--json", path, "--", program(), status=5)
    assert [row["text"] for row in result.rows("print")] == ["first", "late,-15"]
    assert len(result.rows("event")) == 3
    assert len(result.rows("gap")) == result.stderr.count("divided by zero") == 1


@root
def test_a_failed_function_is_the_last_thing_that_is_shown(capsys):
    @on("tick", binary=program())
    def count(n):
        emit(n=n)
        print(n)

    @at_event
    def each(event):
        raise ValueError("no")

    with bpfload.load([count, each]) as session:
        session.spawn([program(), "5000"]).wait()
        with pytest.raises(bpfload.UsageError, match="ValueError"):
            session.wait()
    assert not capsys.readouterr().out


@root
def test_the_end_comes_though_nobody_reads_the_lines(monkeypatch):
    ended = []

    @on("handle", binary=program())
    def enter(r):
        print(r.id)

    @at_end
    def end():
        ended.append(True)

    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(pipe, write_through=True))
        with pytest.raises(BrokenPipeError), bpfload.load([enter, end]) as session:
            session.spawn([program()]).wait()
    assert ended


@root
def test_stacks_keep_their_frames_in_a_later_session():
    callers = Hash()

    @on("handle", binary=program())
    def enter(r):
        callers[r.id] = user_stack()

    trace(enter)
    with bpfload.load(enter):
        assert callers[1][0].symbol == "handle"


@root
def test_only_the_stacks_that_are_still_in_use_keep_their_frames(monkeypatch):
    monkeypatch.setattr(stack_names, "ROUND", 2)
    first, counts, events, rounds = Hash(), Counter(), [], 16

    @on("accept_it", binary=program())
    def send():
        emit(stack=user_stack())

    @on("refuse_it", binary=program())
    def keep():
        first.setdefault(0, user_stack())

    @on("handle", binary=program())
    def count():
        counts[user_stack()] += 1

    with bpfload.load([send, keep, count]) as session:
        for _ in range(rounds):  # each process has stacks of its own
            session.spawn([program()]).wait()
            events += session.events().read()[: len(events) < 2]
            assert [(stack[0].symbol, n) for stack, n in counts.drain().items()] == [("handle", 4)]
            time.sleep(generations._SHORTEST_SECONDS / 2)
        gc.collect()
        assert sum(type(each) is Stack for each in gc.get_objects()) < rounds
        assert [event.stack[0].symbol for event in events] == ["accept_it"] * 2
        assert first[0][0].symbol == "refuse_it"


def test_a_number_that_another_cell_changes_is_shared(tmp_path):
    names = {"on": on, "APP": program(), "limit": 0}
    for number, cell in enumerate([
        "def tighten():\n    global limit\n    limit += 1\n",
        "@on('tick', binary=APP)\ndef check(n):\n    return n > limit\n",
    ]):  # fmt: skip
        (path := tmp_path / f"cell{number}.py").write_text(cell)
        exec(compile(cell, str(path), "exec"), names)
    assert list(Sandbox(names["check"]).variables) == ["limit"]


def test_a_function_that_would_never_run_is_refused():
    async def waits(event): ...

    for decorator, function in [(at_event, waits), (at_event, lambda: 0), (at_end, lambda x: 0)]:
        with pytest.raises(bpfload.UsageError, match=function.__name__):
            decorator(function)


def test_maps_behave_as_their_likes_in_python():
    counts, stats, spreads = Counter(), Stats(), Histogram()
    del counts["absent"]
    assert (counts.setdefault("a", 5), dict(counts)) == (5, {"a": 5})
    assert not stats["looked up"]
    stats.add(3)
    assert (stats.is_keyed, stats["sum"]) == (False, 3)
    spreads["\033[2J"].add(1)
    assert "\033" not in str(spreads)
    assert pickle.loads(pickle.dumps(spreads)) == spreads


@root
def test_stats_without_values_have_a_count_of_zero():
    sizes = Stats()

    @on("handle", binary=program())
    def enter(r):
        sizes.add(r.size)

    with bpfload.load(enter):
        assert (sizes["count"], sizes.drain()["max"]) == (0, None)


@root
def test_a_long_run_warns_of_a_line_once_before_its_end(monkeypatch, capsys):
    monkeypatch.setattr(script_results, "_SECONDS_BETWEEN_WARNINGS", 0)

    @on("handle", binary=program())
    def enter(r):
        assert r.size

    with pytest.warns(bpfload.BpfWarning, match="1 run ended"), bpfload.load(enter) as session:
        results = script_results.ScriptResults(Output(sys.stdout), session)
        session.spawn([program()]).wait()
        for _ in range(2):
            results.warn_early()
    assert capsys.readouterr().err.count("so far, ") == 1
