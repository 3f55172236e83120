"""The programs that the kernel holds for a session are those that `explain` lists."""

import os
import re
import subprocess

import pytest

import bpfload
from bpfload.api.explain import explain_programs
from tests.kernel.helpers import NEW_MOUNTS, NEW_PIDS, bpftool, in_child, mount

pytestmark = pytest.mark.root

LONGEST_NAME = 15  # of those that the kernel keeps


def listed(lines):
    found = re.findall(r"^(?:support program|program \d+): (\S+) \((\w+)", "\n".join(lines), re.M)
    return sorted((name[:LONGEST_NAME], kind) for name, kind in found)


def held(user):
    ours = (program for program in bpftool("prog") if program["uid"] == user)
    return sorted((program["name"][:LONGEST_NAME], program["type"]) for program in ours)


@pytest.mark.also_guest("6.1")
@pytest.mark.parametrize("namespaces", [NEW_MOUNTS, NEW_MOUNTS | NEW_PIDS], ids=["first", "nested"])
@pytest.mark.slow_on("6.1")
def test_an_object(everything, app, namespaces):
    source, attach = everything
    user = (1 << 24) + os.getpid()  # the kernel notes who loads a program, so nobody else is this

    def body():
        if namespaces & NEW_PIDS:
            mount("proc", "/proc")
        os.setresuid(user, 0, 0)
        shown = listed(explain_programs(source, attach=attach))
        with (
            subprocess.Popen([app], stdin=subprocess.PIPE) as process,
            bpfload.load(source, attach=attach, name_stacks=True) as session,
        ):
            session.follow(process.pid)
            assert held(user) == shown
        names = {name for name, _ in shown}
        ours = {"on_entry.pages", "bpfload_enter", "bpfload_wait", "bpfload_fork", "bpfload_task"}
        assert names >= ours
        assert ("bpfload_pids" in names) == bool(namespaces & NEW_PIDS)

    in_child(body, namespaces)


@pytest.mark.parametrize("options", [{}, {"by": "job->name", "stats": "job->size", "interval": 1}])
def test_definitions(app, options):
    definitions = "work job->name if job->flags", "work%return job->size $duration"
    user = (1 << 24) + os.getpid()

    def body():
        os.setresuid(user, 0, 0)
        lines = bpfload.explain_probe(*definitions, binary=app, **options)
        with (
            subprocess.Popen([app], stdin=subprocess.PIPE) as process,
            bpfload.probe(*definitions, binary=app, **options) as query,
        ):
            query.follow(process.pid)
            assert held(user) == listed(lines)
        code = [line for line in lines if re.match(r" +\d+  ", line)]
        assert len(code) > 100 and all("  # " in line for line in code)
        assert any("--by job->name (string)" in line for line in lines) == bool(options)

    in_child(body, NEW_MOUNTS)
