"""A thread holds an entry back until its exit. Nothing that is shown may depend on that."""

import os
import re
import signal
import string
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import bpfload
from bpfload.trace import hooks
from bpfload.trace.events import Exit
from tests.trace.helpers import calls_in, scenes, trace

pytestmark = [pytest.mark.root, pytest.mark.slow_on("6.1")]
also_in_guests = pytest.mark.also_guest("6.1", "arm64")


@pytest.fixture(autouse=True)
def always_held(monkeypatch):
    """However slow the machine is."""
    monkeypatch.setattr(hooks, "_BURST_GAP_NS", time.monotonic_ns())


@contextmanager
def blocked_in_read(program, calls, *before):
    """Give the tracer, the command, and the descriptor that it waits to hear from."""
    theirs, ours = os.pipe()
    with bpfload.Tracer(calls) as tracer:
        command = tracer.spawn([program, *before, "wait_for_input"], stdin=theirs)
        try:
            while "pipe_read" not in Path(f"/proc/{command.pid}/wchan").read_text():
                time.sleep(0.01)
            assert tracer._hooks.held_entries()
            yield tracer, command, ours
        finally:
            os.close(ours)
            os.close(theirs)
            command.wait()


@also_in_guests
def test_buffers_of_every_length(program):
    scene = scenes(trace([program, "buffers"]), ["buffers"])["buffers"]
    letters = string.ascii_letters.encode()
    expected = [(letters[: min(n, 32)], n, ["buf"] if n > 32 else []) for n in range(41)]
    reads, writes = calls_in(scene, "read"), calls_in(scene, "write")
    for calls in (reads, writes[:41]):
        assert [(c.args["buf"], c.ret, list(c.truncated)) for c in calls] == expected
    assert (writes[-2].args["buf"], writes[-1].unreadable) == (b"untouched", ["buf"])


@pytest.mark.parametrize("beside", [[], pytest.param(["busy"], marks=pytest.mark.slow)])
def test_a_call_that_blocks_is_shown_meanwhile(program, beside):
    class Lines:
        def __init__(self):
            self.found, self.has_waited = [], threading.Event()

        def write(self, data):
            if b"getsid(" in data:
                time.sleep(0.6)  # an output that stalls must not make the reader forget to look
            if b"read(fd: 0," in data:
                self.found += re.findall(rb"(?:\[continued\]: )?read\(fd: 0,.*", data)
                self.has_waited.set()

        def flush(self):
            pass

    lines = Lines()
    with blocked_in_read(program, "getsid,getpgid,read", *beside) as (tracer, _, pipe):
        reader = threading.Thread(target=tracer.write, args=[lines])
        reader.start()
        lines.has_waited.wait(120)
        os.write(pipe, b"x")
        reader.join()
    waiting, *continued = lines.found
    assert waiting.endswith(b" ...")
    # Nothing keeps a busy thread from filling the ring just as the call returns.
    assert beside or continued == [b'[continued]: read(fd: 0, buf: "x", count: 1) = 1']


@also_in_guests
def test_a_call_in_progress_when_tracing_ends_is_shown_once(program):
    with blocked_in_read(program, "getsid,read") as (tracer, _, _):
        tracer.stop()
        last = [(call.name, call.ret is None) for call in tracer][-2:]
    assert last == [("getsid", False), ("read", True)]


@also_in_guests
def test_the_call_in_which_a_thread_is_killed_comes_before_its_end(program):
    with blocked_in_read(program, "getsid,read") as (tracer, command, _):
        os.kill(command.pid, signal.SIGKILL)
        asked, read, end = list(tracer.events())[-3:]
    assert (asked.name, read.name, read.args["fd"], read.ret) == ("getsid", "read", 0, None)
    assert (type(end), end.signal) == (Exit, "SIGKILL")


def test_a_forked_copy_that_closes_the_tracer_stops_nothing(program):
    with blocked_in_read(program, "read,exit_group") as (tracer, _, pipe):
        if not (child := os.fork()):
            try:
                tracer.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        os.write(pipe, b"x")
        assert [call.name for call in tracer][-2:] == ["read", "exit_group"]
