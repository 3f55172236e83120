"""Every file in examples/ does its job, on a workload whose answer is known."""

import os
import re
import shutil
import struct
import subprocess
import sys

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.testing import Sandbox
from support import CHECKOUT

EXAMPLES = CHECKOUT / "examples"
root = pytest.mark.root


@pytest.fixture
def app(compile_native):
    return compile_native("workload.c", "-static", "-O0")


@pytest.fixture
def run(cli, app):
    def run_example(name, *options, command=(app,)):
        return cli("run", "--json", EXAMPLES / name, *options, "--", *command)

    return run_example


def variables(result):
    return {row["name"]: row["value"] for row in result.rows("variable")}


def entries(result):
    return [(row["key"], row["value"]) for row in result.rows("entry")]


def test_the_index_lists_every_example():
    listed = set(re.findall(r"\]\(([\w.]+)/?\)", (EXAMPLES / "README.md").read_text()))
    assert listed == {path.name for path in EXAMPLES.iterdir()} - {"README.md", "__pycache__"}


@root
def test_syscalls(run, app):
    few, many = (variables(run("syscalls.bpf.c", command=[app, n]))["calls"] for n in "07")
    assert many - few == 7


@root
def test_by_number(cli, app, tmp_path):
    cli("asm", EXAMPLES / "by_number.s", "-o", tmp_path / "x.o")
    assert (110, 7) in entries(cli("run", "--json", tmp_path / "x.o", "--", app, "7"))  # getppid


@root
def test_opens(run):
    events = [row["value"] for row in run("opens.bpf.c").rows("event")]
    assert [(e["path"], min(e["result"], 0)) for e in events] == [
        ("/dev/null", 0),
        ("/no/file", -2),
    ]


@root
def test_missing_files(app):
    said = subprocess.check_output([sys.executable, EXAMPLES / "missing_files.py", app], text=True)
    assert said == "     1 '/no/file'\n"


@root
def test_exits(run):
    script = "sleep 0.1; sh -c 'kill -9 $$'; sh -c 'exit 3'; :"
    events = [
        row["value"] for row in run("exits.bpf.c", command=["sh", "-c", script]).rows("event")
    ]
    ends = [(event["command"], event["status"], event["signal"]) for event in events]
    assert ends == [("sleep", 0, 0), ("sh", 0, 9), ("sh", 3, 0), ("sh", 0, 0)]
    assert 100 <= events[0]["age_ms"] <= events[-1]["age_ms"] < 60_000


@root
def test_write_sizes(run):
    assert entries(run("write_sizes.bpf.c")) == [(0, 1), (9, 2)]


@pytest.mark.guest("6.12")
def test_kernel_opens(compile_bpf, app, monkeypatch):
    target = live_target()
    monkeypatch.setattr(target, "debug_file", lambda module=None: None)  # most users have only BTF
    with bpfload.load(
        bpfload.plan(compile_bpf(EXAMPLES / "kernel_opens.bpf.c"), target)
    ) as session:
        session.spawn([app])
        session.wait()
        assert dict(session.maps["written"].items()) == {"/dev/null": 1}


@root
def test_drop_port_in_the_kernel_and_in_the_sandbox():
    def packet(port, protocol=17, options=b""):
        ip = struct.pack("!B8xB10x", 0x45 + len(options) // 4, protocol) + options
        return bytes(12) + b"\x08\x00" + ip + struct.pack("!4H", 1, port, 8, 0)

    packets = [packet(53), packet(53, options=bytes(8)), packet(54), packet(53, 6), packet(53)[:40]]
    box = Sandbox(EXAMPLES / "drop_port.bpf.c", constants={"port": 53})
    assert [box.run("filter", packet=data) for data in packets] == [1, 1, 2, 2, 2]
    with bpfload.load(EXAMPLES / "drop_port.bpf.c", constants={"port": 53}) as session:
        assert [session.programs["filter"].test_run(p).value for p in packets] == [1, 1, 2, 2, 2]
        assert session.variables["dropped"] == box.variables["dropped"] == 2


def test_the_unit_tests_pass_without_privilege(tmp_path):
    for name in ("test_opens.py", "opens.bpf.c", "kernel_opens.bpf.c"):
        shutil.copy(EXAMPLES / name, tmp_path)
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    command = [*drop, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    assert (
        "3 passed" in subprocess.run(command, cwd=tmp_path, text=True, capture_output=True).stdout
    )
