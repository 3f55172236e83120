"""A program that uses an object's stubs: mypy judges it, and then it runs."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

from bpfload import typed
from bpfload.api.stubs.module import GENERIC
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.runtime import nested
from support import CHECKOUT, require

# mypy checks each `assert_type`, and running checks each value.
USER = """
from typing_extensions import assert_type
from typed_bpf import Event, Owner, load

def right() -> None:
    with load(constants={"size": 40}) as session:
        session.variables["color"] = "GREEN"
        session.variables["session"] = {"items": 3}
        events, notes = session.events("events"), session.events("notes")
        session.programs["send"].test_run()
        [event] = events.read()
        assert assert_type(event.bytes, int) == 40 and event["from"] == 2
        assert assert_type(event.digest, bytes) == bytes(4)
        assert assert_type(event.owners[0].comm, str) == "seven"
        assert assert_type(event.color, int) == 1 and assert_type(event.at.x, int) == 0
        assert assert_type(event.list, bool) is False and assert_type(event.ratio, float) == 0
        assert assert_type(next(notes), Owner).pid == 7
        assert assert_type(session.variables["session"].items, int) == 3
        totals = session.maps["totals"]
        totals[{"pid": 1, "comm": "one"}] = event
        totals[2, "two"] = {"from": 5, "owners": [{"pid": 9}], "color": "RED"}
        pids = {assert_type(key.pid, int): value.owners[0].pid for key, value in totals.items()}
        assert pids == {1: 7, 2: 9}
        assert not any(assert_type(session.maps["per_cpu"][0], list[int]))
        session.maps["untyped"][1] = b"abc"
        assert assert_type(session.maps["untyped"][1], bytes) == b"abc"
        session.maps["waiting"].push(event.owners[0])
        assert assert_type(session.maps["waiting"].pop(), Owner).pid == 7
        session.maps["seen"].add(5)
        session.maps["outer"].create(0)[event.owners[0]] = event
        assert assert_type(session.maps["outer"][0][7, "seven"], Event).bytes == 40
        session.maps["jumps"][0] = "send"

def wrong() -> None:
    with load(constants={"size": "big"}) as session:  # error
        session.maps["total"]  # error
        session.programs["sent"]  # error
        session.variables["size"] = 2  # error
        session.variables["color"] = "BLUE"  # error
        session.maps["totals"][{"pdi": 1}]  # error
        session.maps["per_cpu"][0] = 1  # error
        session.maps["totals"].get((1, "one")).bytes  # error
        session.events("event")  # error
        for event in session.events("events"):
            event.byte  # error
            event.bytes = 1  # error
            event.owners[0].comm + 1  # error
"""


@pytest.fixture
def folder(cli, compile_bpf, tmp_path):
    """The module and its object lie in different folders, and have been moved since."""
    (tmp_path / "old/code").mkdir(parents=True)
    shutil.copy(compile_bpf("typed.bpf.c"), tmp_path / "old/typed.o")
    arguments = "typed.o", "--events", "notes=owner_t", "-o", "code/typed_bpf.py"
    cli("stubs", *arguments, cwd=tmp_path / "old")
    folder = (tmp_path / "old").rename(tmp_path / "new") / "code"
    (folder / "user.py").write_text(USER)
    return folder


def test_mypy_finds_each_mistake_and_nothing_else(folder):
    require(module="mypy")
    options = "--strict", "--follow-imports=silent", f"--cache-dir={CHECKOUT}/build/stubs-mypy"
    command = [sys.executable, "-m", "mypy", *options, folder / "user.py", folder / "typed_bpf.py"]
    said = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT).stdout
    found = {(name, int(line)) for name, line in re.findall(r"(\w+)\.py:(\d+): error", said)}
    marked = [n for n, line in enumerate(USER.split("\n"), 1) if line.endswith("# error")]
    assert found == {("user", line) for line in marked}, said


@pytest.mark.root
def test_the_values_have_those_types(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    runpy.run_path(folder / "user.py")["right"]()


def test_names_cannot_become_code(cli, compile_bpf, tmp_path):
    data = compile_bpf("struct aaaaaaaa { int bbbbbbbb; } cccccccc;").read_bytes()
    for letter in b"abc":
        data = data.replace(bytes([letter]) * 8, b"%c\"'\n1/0#" % letter)
    (path := tmp_path / '"\n.o').write_bytes(data)
    module = {"__file__": "x.py"}
    exec(cli("stubs", path).stdout, module)
    assert list(module["Constants"].__annotations__) == ["c\"'\n1/0#"]


def test_every_kind_of_map_has_a_class_to_be_named_by():
    kinds = {nested.class_of(map_type) for map_type in MapType}
    assert {kind.__name__ for kind in kinds - set(GENERIC)} <= set(typed.__all__)
