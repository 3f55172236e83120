"""The table in docs/guide/coming-from.md: bpftrace and bpfload watch one workload together."""

import json
import os
import re
import shlex
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import CHECKOUT, require
from support.live import probing, wait_for_line

pytestmark = pytest.mark.guest("6.12")
ROW = r"^\| {} \| .*? \| `(.*?)` \| `(.*?)` \|"
# The kernel skips an event that interrupts BPF code, and does so for both tools alike.
EXPECTED = ("inlined copies of vfs_open", "the kernel skipped some runs")
slow = pytest.mark.slow  # the two tools take ten seconds to start in a guest


@pytest.fixture(scope="module", autouse=True)
def _without_the_kernels_debug_info():
    subprocess.run(["mount", "-t", "tmpfs", "none", "/usr/lib/debug"], check=True)
    yield
    subprocess.run(["umount", "/usr/lib/debug"], check=True)


def commands(lesson, pid, narrowed):
    """A row's two commands. They are given time enough, and only the workload's hits."""
    page = (CHECKOUT / "docs/guide/coming-from.md").read_text().replace("4242", str(pid))
    theirs, ours = re.search(ROW.format(lesson), page, re.M).groups()
    theirs, ours = theirs.replace("i:s:5", "i:s:300"), ours.replace("duration 5", "duration 300")
    if narrowed and str(pid) not in theirs:
        theirs = theirs.replace(" {", f" /pid == {pid}/ {{", 1)
        ours += f" --if '$pid == {pid}'"
    return theirs, shlex.split(ours)


@contextmanager
def bpftrace(program):
    """Afterwards the result has the map `@`, and what was printed."""
    # It reads no output until all is attached, so the first tick shows that it is.
    command = [require("bpftrace"), "-f", "json", "-e", program + ' i:ms:500 { printf("tick") }']
    result = {}
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE) as tool:
        try:
            wait_for_line(tool.stdout, "tick")
            yield result
        finally:
            tool.send_signal(signal.SIGINT)
            rows = [json.loads(line) for line in tool.stdout if line.strip()]
    assert tool.returncode == 0
    result["printed"] = [row["data"] for row in rows if row["type"] == "value"]
    for row in rows:
        if row["type"] in ("map", "hist"):
            result.update(row["data"])


def wait_until_stopped(pid):
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
    while Path(f"/proc/{pid}/syscall").read_text() == "running\n":  # until it has left its CPU
        pass


@pytest.fixture
def watch(compile_native):
    def run(lesson, *arguments, narrowed=True):
        """Give bpfload's rows, and bpftrace's result."""
        with subprocess.Popen([compile_native("lessons.c", name="lessons"), *arguments]) as work:
            try:
                wait_until_stopped(work.pid)
                theirs, ours = commands(lesson, work.pid, narrowed)
                with probing(*ours, warnings=EXPECTED) as rows, bpftrace(theirs) as result:
                    work.send_signal(signal.SIGCONT)
                    wait_until_stopped(work.pid)
            finally:
                work.kill()
        assert not any("probe_" in row["message"] for row in rows if row["kind"] == "gap")
        return [row for row in rows if row["kind"] in ("hit", "count")], result

    return run


def our_buckets(row):
    return {(b["low"], b["high"]): b["count"] for b in row["buckets"] if b["count"]}


def their_buckets(buckets):
    return {(b["min"], b["max"]): b["count"] for b in buckets if b["count"]}


def stacks(rows, result):
    """Each tool's counts, by the names of the functions."""
    ours, theirs = Counter(), Counter()
    for row in rows:
        ours[tuple(frame["symbol"] for frame in row["stack"])] += row["count"]
    for stack, count in result["@"].items():
        theirs[tuple(frame.partition("+")[0] for frame in stack.split())] += count
    return ours, theirs


def through(function, counts):
    return sum(count for stack, count in counts.items() if function in stack)


@slow
def test_1_listing(cli):
    page = (CHECKOUT / "docs/guide/coming-from.md").read_text()
    theirs, ours = map(shlex.split, re.search(ROW.format(1), page, re.M).groups())
    listed = subprocess.check_output(theirs, text=True).split()
    points = [f"tracepoint:{row['point']}" for row in cli(*ours[1:], "--json").rows("point")]
    assert sorted(points) == sorted(listed)
    assert len(points) > 300


@slow
def test_3_files_that_are_opened(watch):
    rows, result = watch(3)
    known = [["lessons", path] for path in ("/dev/zero", "/no/such/file", "/dev/null")]
    assert [[row["comm"], row["args"]["filename"]] for row in rows] == result["printed"] == known


@slow
def test_4_system_calls_by_program(watch):
    rows, result = watch(4)
    assert {row["key"]["comm"]: row["count"] for row in rows} == result["@"] == {"lessons": 27}


@slow
def test_5_sizes_of_one_processs_reads(watch):
    [row], result = watch(5)
    known = {(8, 15): 1, (64, 127): 5, (512, 1023): 3, (1024, 2047): 2}
    assert our_buckets(row) == their_buckets(result["@"]) == known


@slow
def test_6_results_of_a_kernel_function(watch):
    [row], result = watch(6)
    known = {(0, 199): 6, (600, 799): 3, (1400, 1599): 2}
    assert our_buckets(row) == their_buckets(result["@"]) == known


def test_7_durations_of_a_kernel_function(watch):
    [row], result = watch(7)
    assert row["key"] == {"comm": "lessons"}
    for buckets in (our_buckets(row), their_buckets(result["@"]["lessons"])):
        assert sum(buckets.values()) == 11
        assert min(buckets)[1] < 10_000_000 < 100_000_000 < max(buckets)[0]  # one waits 300 ms


@pytest.mark.slow
def test_8_the_schedulers_events(watch):
    rows, result = watch(8)
    ours = {f"tracepoint:{row['key']['probe']}": row["count"] for row in rows}
    assert ours == result["@"]
    assert ours["tracepoint:sched:sched_switch"] >= 2  # at least the wait, and the stop


@slow
def test_9_samples_of_kernel_stacks(watch):
    ours, theirs = stacks(*watch(9, "spin"))
    assert through("vfs_read", ours) > ours.total() / 2
    assert through("vfs_read", ours) == pytest.approx(through("vfs_read", theirs), rel=0.2)


@pytest.mark.slow
def test_10_stacks_that_leave_the_cpu(watch):
    ours, theirs = stacks(*watch(10))
    assert ours == theirs
    assert through("timerfd_read_iter", ours) >= 1


@slow
def test_11_sizes_of_disk_requests(watch, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    subprocess.run([require("modprobe"), "loop"], check=True)
    losetup = require("losetup")
    disk = subprocess.check_output([losetup, "--find", "--show", tmp_path / "disk"]).strip()
    try:  # a request may be issued by a thread of the kernel, and the guest has no other disk
        [row], result = watch(11, disk, narrowed=False)
    finally:
        subprocess.run([losetup, "--detach", disk], check=True)
    assert our_buckets(row) == their_buckets(result["@"]) == {(4096, 8191): 5, (65536, 131071): 3}


@slow
def test_12_members_of_a_kernel_struct(watch):
    rows, result = watch(12)
    assert [row["args"]["name"] for row in rows] == result["printed"] == ["zero", "null"]
