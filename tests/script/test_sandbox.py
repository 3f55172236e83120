"""Handlers under test in the interpreter, with no root."""

import pytest

import bpfload
from bpfload.script import Counter, Hash, Histogram, emit, now, on, string, task
from bpfload.testing import Sandbox
from bpfload.vm import memory
from tests.script.workload import program, script


def test_a_call_has_pythons_values_and_leaves_the_scripts_maps_alone():
    started, latency = Hash(), Histogram(step=100)

    @on("handle", binary=program())
    def enter(r):
        started[task.tid] = now()
        emit(path=r.path, before=r.next.id if r.next else None, code=r.codes[1])

    @on("handle%return", binary=program())
    def leave(retval):
        latency.add(now() - started.pop(task.tid))
        return retval * 2

    box = Sandbox([enter, leave])
    box.call("enter", r={"path": "/a", "next": {"id": 9}, "codes": [1, -2]})
    box.world.time_ns += 250
    assert box.call("leave", retval=-2) == -4
    assert [dict(event) for event in box.events("events")] == [
        {"path": "/a", "before": 9, "code": -2}
    ]
    assert dict(box.maps["latency"]) == {(200, 299): 1}
    assert not (box.maps["started"] or box.gaps or latency)

    box.call("leave", retval=0)
    (gap,) = box.gaps
    assert (gap.kind, gap.count, gap.details["file"]) == ("handler_error", 1, __file__)


def test_a_call_gives_exactly_what_the_handler_returns():
    @on("tick", binary=program())
    def answer(n):
        if n == 1:
            return 1 << 63, "text"
        if n == 2:
            return n > 1
        if n:
            return n << 32

    box = Sandbox(answer)
    for n in (0, 1, 2, 3, -3):
        assert repr(box.call("answer", n)) == repr(answer(n))
    assert not box.events("events")


def test_replaced_and_deleted_entries_give_their_memory_back(monkeypatch):
    latest = Hash()

    @on("tick", binary=program(), string_size=4096)
    def note(n):
        latest[0] = latest[1] = string(n)
        del latest[1]

    box = Sandbox(note)
    path = box.put("text")
    box.call("note", path)
    monkeypatch.setattr(memory, "MAX_BYTES", box._machine.memory._size + 3 * 4096)
    for _ in range(4):
        box.call("note", path)
    assert box.maps["latest"] == {0: "text"}


def test_a_file_with_its_constants_and_lines(tmp_path):
    path = script(
        tmp_path,
        """
        KB = 1
        LIMIT = KB * 1024

        @on("handle", binary=APP)
        def enter(r):
            if r.size > LIMIT:
                print(f"{r.method} of {r.size:,}")
        """,
    )
    box = Sandbox(path, constants={"KB": 2})
    for size in (2048, 2049):
        box.call("enter", {"size": size, "method": "PUT"})
    assert box.printed == ["PUT of 2,049"]


def test_none_is_a_value_that_cannot_be_read():
    unread = Counter()

    @on("tick", binary=program())
    def count(n):
        unread[n is None] += 1

    box = Sandbox(count)
    for n in (None, 0, None):
        box.call("count", n=n)
    assert box.maps["unread"] == {True: 2, False: 1}
    with pytest.raises(bpfload.UsageError, match="no parameter 'm'"):
        box.call("count", m=1)


def test_the_vocabulary_says_where_it_belongs():
    with pytest.raises(bpfload.UsageError, match=r"emit has a meaning only in the kernel"):
        emit(n=1)
