"""The Python interface, and losses."""

import gc
import os
import subprocess

import pytest

import bpfload
from bpfload.trace import setup
from bpfload.trace.events import Exit, Lost, Syscall
from tests.trace.helpers import calls_in, trace

pytestmark = pytest.mark.root


def test_iteration_gives_calls_and_can_be_taken_up_again(program):
    with bpfload.Tracer("getpgid", summary=True) as tracer:
        command = tracer.spawn([program, "threads"])
        first, rest = next(iter(tracer)), list(tracer)
        assert (first.name, first.pid, len(rest)) == ("getpgid", command.pid, 299)
        assert [row.calls for row in tracer.summary()] == [100] * 3
        assert (command.wait(), tracer.lost) == (0, 0)


def test_an_execve_in_a_thread_keeps_its_call_and_takes_the_leaders_id(program):
    events = trace([program, "thread_exec"])
    first, second = calls_in(events, "execve")
    assert (second.args["argv"], second.ret) == (["true", "from-thread"], 0)
    assert second.tid == first.pid
    assert events[-1] == Exit(first.pid, first.pid, "true", events[-1].time_ns, 0, None)


def test_losses_are_counted_and_shown_where_they_happened(program):
    with bpfload.Tracer("getpgid,read,getsid", buffer_size=1) as tracer:
        command = tracer.spawn([program, "flood", "serve"], stdin=(ends := os.pipe())[0],
                               stdout=(answers := os.pipe())[1])  # fmt: skip
        os.read(answers[0], 100)  # the flood has passed, and nothing has been read
        events = []
        for event in tracer.events():
            events.append(event)
            if isinstance(event, Lost) and ends:
                for fd in (*ends, *answers):
                    os.close(fd)
                ends = ()
        assert command.wait() == 0
    numbers = [c.args["pid"] for c in calls_in(events, "getpgid") if not c.result_lost]
    kept = numbers.index(0)
    assert numbers == [*range(200000, 200000 - kept, -1), 0, 0]
    place = next(index for index, event in enumerate(events) if isinstance(event, Lost))
    assert len([c for c in calls_in(events[:place], "getpgid") if not c.result_lost]) == kept
    assert tracer.lost == sum(event.count for event in events if isinstance(event, Lost))
    # The threads' two reads may have found the ring full too.
    assert 0 <= tracer.lost - (200000 - kept) <= 2


def test_plain_iteration_warns_of_a_loss(program):
    with bpfload.Tracer(buffer_size=1) as tracer:
        tracer.spawn([program, "flood"]).wait()
        with pytest.warns(bpfload.BpfWarning, match="events were lost"):
            assert all(isinstance(call, Syscall) for call in tracer)


def test_two_tracers_keep_to_their_own_processes(program):
    with bpfload.Tracer("getpgid") as one, bpfload.Tracer("getpgid") as other:
        commands = [tracer.spawn([program, "threads"]) for tracer in (one, other)]
        subprocess.run([program, "threads"], check=True)
        for tracer, command in zip((one, other), commands, strict=True):
            assert [call.pid for call in tracer] == [command.pid] * 300


def test_a_huge_argv_is_cut_and_says_so():
    words = [f"{number:0>999}" for number in range(100)]
    (call,) = calls_in(trace(["true", *words], calls="execve"))
    kept = call.args["argv"][1:]
    assert (kept, call.truncated) == (words[: len(kept)], ["argv"])
    assert len(kept) > 60


def test_nothing_stays_open():
    gc.collect()
    before = os.listdir("/proc/self/fd")
    trace(["true"])
    assert os.listdir("/proc/self/fd") == before
    trace(["true"], stacks=True)
    gc.collect()  # the binaries that were read are mapped until then
    assert os.listdir("/proc/self/fd") == before


def test_sums_beyond_the_tables_room_are_kept_as_other_threads(program, monkeypatch):
    filled = setup._filled_maps

    def with_small_table(*arguments):
        maps = filled(*arguments)
        return {**maps, "sums": maps["sums"]._replace(max_entries=1)}

    monkeypatch.setattr(setup, "_filled_maps", with_small_table)
    with bpfload.Tracer("getpgid", events=False, summary=True) as tracer:
        tracer.spawn([program, "threads"]).wait()
        rows = tracer.summary()
    assert (sum(row.calls for row in rows), rows[0].tid) == (300, 0)


def test_misuse():
    with bpfload.Tracer() as tracer:
        for wrong in (tracer.summary, tracer.attach, lambda: tracer.follow(os.getpid())):
            with pytest.raises(bpfload.UsageError):
                wrong()
        with pytest.raises(bpfload.UsageError, match="nothing is being traced"):
            list(tracer)
        tracer.spawn(["true"])
        assert list(tracer)
        with pytest.raises(bpfload.UsageError, match="has stopped"):
            tracer.spawn(["true"])
