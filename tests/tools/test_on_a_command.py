"""The tools that need only a command of our own, as a user runs them."""

import os
import re
import shutil
import subprocess
from collections import Counter

import pytest

from support import require
from tests.tools import known

pytestmark = pytest.mark.root


@pytest.fixture
def run(cli):
    def run_tool(*words, jobs):
        result = cli("tools", *words, "--json", "--", known.workload(), *jobs.split())
        assert not result.stderr
        return result, known.facts_in(result.stdout.splitlines())

    return run_tool


def events(result):
    return [row["value"] for row in result.rows("event")]


def entries(result, name):
    rows = (row for row in result.rows("entry") if row["map"] == name)
    return {tuple(r["key"]) if isinstance(r["key"], list) else r["key"]: r["value"] for r in rows}


def test_opensnoop(run):
    result, facts = run("opensnoop", jobs="opens")
    assert len(events(result)) == 6
    known.check_opens(events(result), facts)


def test_opensnoop_marks_a_path_that_it_cuts(cli):
    words = "tools", "opensnoop", "--failed", "--string-size=8"
    command = "--", known.workload(), "opens"
    assert "  /no/suc...\n" in cli(*words, *command).stdout
    assert cli(*words, "--json", *command).rows("event")[0]["truncated"] == ["path"]


def test_execsnoop(run):
    result, facts = run("execsnoop", jobs="execs")
    itself, *others = events(result)
    assert (itself["pid"], itself["argv"]) == (facts["pid"], [str(known.workload()), "execs"])
    known.check_execs(others, facts)


def test_execsnoop_marks_arguments_that_it_cuts(cli):
    [row] = cli("tools", "execsnoop", "--json", "--", "/bin/true", "x" * 2000).rows()
    assert (row["value"]["argv"], row["truncated"]) == (["/bin/true", "x" * 1014], ["argv"])


def test_killsnoop(run):
    result, facts = run("killsnoop", jobs="signals")
    known.check_signals(events(result), facts)


def test_syscount_agrees_with_strace(run):
    result, _ = run("syscount", "--latency", jobs="opens calls naps")
    command = [require("strace"), "-qq", known.workload(), "opens", "calls", "naps"]
    lines = subprocess.run(command, capture_output=True, text=True).stderr
    calls = Counter(re.findall(r"^(\w+)\(", lines, re.MULTILINE))
    errors = Counter(re.findall(r"^(\w+)\(.* = -1 (E\w+)", lines, re.MULTILINE))
    assert entries(result, "calls") == calls and calls["getppid"] == 700
    assert entries(result, "errors") == errors and errors["fchdir", "EBADF"] == 30
    latency = entries(result, "latency_ns")
    assert {name: row["count"] for name, row in latency.items()} == calls - Counter(exit_group=1)
    assert latency["clock_nanosleep"]["sum"] >= 95_000_000


def test_funclatency(run):
    result, _ = run("funclatency", "-x", known.workload(), "nap", jobs="naps")
    [(name, buckets)] = entries(result, "latency").items()
    assert name == "nap"
    known.check_naps([tuple(bucket.values()) for bucket in buckets])


def test_funclatency_asks_for_its_function(cli):
    assert "required: FUNCTION" in cli("tools", "funclatency", "-a", status=2).stderr


def test_memleak_in_a_static_program(run):
    result, _ = run("memleak", "-x", known.workload(), "--top=99", jobs="leaks")
    known.check_leaks(events(result))
    assert len(result.rows("print")) == 1


def test_memleak_finds_the_c_library(cli, tmp_path):
    program = known.workload(static=False)
    libraries = subprocess.check_output(["ldd", program], text=True)
    shutil.copy(re.search(r"/\S+/libc\.so\.6", libraries)[0], tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    words = "tools", "memleak", "--top=99", "--json", "--", program, "leaks"
    result = cli(*words, env=environment)
    known.check_leaks(events(result))
    assert not result.stderr


def test_memleak_says_when_the_allocator_is_another(cli, tmp_path):
    other = shutil.copy(known.workload(), tmp_path)
    printed = cli("tools", "memleak", "-x", other, "--", known.workload(), "leaks").stdout
    assert f"nothing has called the allocator of {other}" in printed
