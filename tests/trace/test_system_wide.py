"""-a and --cgroup."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import bpfload
from bpfload.trace.feedback import carriers
from support.cli import BPFLOAD
from tests.trace.helpers import hooked_tracepoints


@pytest.mark.guest("6.1")
def test_a_cgroup(program):
    group = Path("/sys/fs/cgroup/traced")
    group.mkdir()
    with bpfload.Tracer("getpgid", cgroup=group) as tracer:
        tracer.attach()
        subprocess.run([program, "threads"], check=True)
        inside = subprocess.Popen(
            ["sh", "-c", f"echo $$ >{group}/cgroup.procs; exec $0 threads", program]
        )
        inside.wait()
        tracer.stop()
        assert [call.pid for call in tracer] == [inside.pid] * 300
    group.rmdir()


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_a_cgroup_for_as_long_as_a_command_outside_it_runs(program):
    group = Path("/sys/fs/cgroup/beside")
    group.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([program, "serve"], **pipes) as server,
        bpfload.Tracer("getsid", cgroup=group) as tracer,
    ):
        (group / "cgroup.procs").write_text(str(server.pid))
        tracer.spawn(["true"]).wait()
        assert not hooked_tracepoints()
        server.communicate(b"A")
        assert [call.args["pid"] for call in tracer] == [ord("A")]
    group.rmdir()


@pytest.mark.guest("6.12")
def test_everyone_but_us_and_whoever_carries_our_output(program):
    """The pipeline's own calls would be traced, printed and carried, without end."""
    ours, theirs = os.pipe()
    with subprocess.Popen(["cat"], stdin=ours, stdout=subprocess.PIPE) as carrier:
        os.close(ours)
        with subprocess.Popen([*BPFLOAD, "trace", "--json", "-a"], stderr=theirs) as tracer:
            os.close(theirs)
            script = f"while {program} threads; do sleep 0.5; done"
            with subprocess.Popen(["sh", "-c", script]) as stranger:
                rows = [json.loads(carrier.stdout.readline()) for _ in range(800)]
                stranger.kill()
            tracer.terminate()
            rows += map(json.loads, carrier.stdout)
    assert tracer.returncode == 0
    assert sum(row.get("name") == "getpgid" for row in rows) >= 300
    assert not {row["pid"] for row in rows} & {tracer.pid, carrier.pid, os.getpid()}


@pytest.mark.guest("6.1")
def test_finds_who_carries_a_terminal_and_a_pipeline():
    master, terminal = os.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": terminal}
    with (
        subprocess.Popen(["sleep", "60"], stdin=master) as emulator,
        subprocess.Popen(["cat"], **pipes) as reader,
        subprocess.Popen(["sleep", "60"], stdout=reader.stdin) as fellow_writer,
    ):
        found = carriers([reader.stdin.fileno()])
        emulator.kill()
        fellow_writer.kill()
    os.close(master)
    os.close(terminal)
    assert found >= {emulator.pid, reader.pid}
    assert fellow_writer.pid not in found
