import subprocess
from pathlib import Path

import pytest

from support import require
from support.cli import BPFLOAD
from tests.record.helpers import names, observations, perf, perf_script, total, under, wait_until

pytestmark = pytest.mark.root
MS = 10**6
FRAME_POINTERS = ("-fno-omit-frame-pointer",)


def waited():
    return observations("offcpu-time")


@pytest.mark.also_guest("6.1", "6.12", "arm64")
@pytest.mark.slow_on("6.12")
def test_long_and_short_sleeps_are_under_their_callers(cli, naps):
    result = cli("record", "-F", 9, "-g", "--off-cpu", "--", naps, "busy")
    long, short, busy = map(int, result.stdout.split())
    seen = waited()
    once = under(seen, "usleep", "nap", "long_wait", "main")
    often = under(seen, "usleep", "nap", "short_waits", "main")
    assert total(once) == pytest.approx(long, rel=0.1) and long >= 600 * MS
    assert total(often) == pytest.approx(short - busy, rel=0.1) and short >= 200 * MS
    assert total(once) <= long and total(often) <= short, "something counts twice"
    [sleep] = [o for o in once if o.reason == "sleep"]
    assert sleep.waker == (None, None, "[interrupt]")
    assert sleep.sample.cpu >= 0
    # A sum has no CPU. On a busy machine it may be as long as a wait that stands alone.
    assert any(o.sample.cpu == -1 for o in often)
    assert all(o.sample.cpu == -1 for o in often if o.sample.period < 500 * MS)
    assert len([o for o in often if o.reason == "sleep"]) <= 2, "short waits are summed"


def test_perf_reads_the_same_waits(cli, naps):
    cli("record", "-g", "--off-cpu", "--", naps)
    theirs = [s for s in perf_script() if s[5] == "offcpu-time"]
    assert [(s[3], s[4]) for s in theirs] == [(o.sample.time_ns, o.sample.period) for o in waited()]
    longest = max(theirs, key=lambda sample: sample[4])
    assert [symbol for symbol, _ in longest[-1]][2:6] == ["usleep", "nap", "long_wait", "main"]
    assert b"offcpu-time" in perf("report", "--stdio")
    assert "[off-cpu: sleep]" in cli("report", "--folded", "--no-inline").stdout


@pytest.mark.parametrize(("threshold", "samples"), [(500, range(2, 5)), (5, range(21, 22))])
def test_frame_pointers_sum_in_the_kernel(cli, naps, threshold, samples):
    flags = ("--call-graph", "fp", "--off-cpu", "--off-cpu-thresh", threshold)
    elapsed = sum(map(int, cli("record", *flags, "--", naps).stdout.split()))
    sleeps = [o for o in waited() if o.reason == "sleep" and names(o)[0] == "clock_nanosleep"]
    assert total(sleeps) == pytest.approx(elapsed, rel=0.1) and total(sleeps) <= elapsed
    assert len(sleeps) in samples


def test_a_full_table_of_sums_loses_no_stack(cli, compile_native):
    program = compile_native("waits.c", "-pthread", *FRAME_POINTERS)
    cli("record", "--call-graph", "fp", "--off-cpu", "--off-cpu-stacks", 2, "--", program, "stacks")
    sleeps = [o for o in waited() if o.reason == "sleep" and names(o)[0] == "clock_nanosleep"]
    assert len({o.sample.callchain for o in sleeps}) == 10
    assert total(sleeps) >= 90 * MS


def test_time_whose_stack_is_lost_is_kept_and_the_setting_named(cli, waits):
    # A copy of the stack does not fit in a ring of one page.
    result = cli("record", "-F", 1, "--off-cpu", "-m", 1, "--", waits, "stacks")
    assert "[lost stack]" in result.stderr and "--mmap-pages" in result.stderr
    assert total(under(waited(), "[lost", "stack]")) >= 90 * MS


def test_the_waker_is_kept(cli, waits):
    cli("record", "--off-cpu", "--", waits, "pipe")
    rows = cli("report", "--json", "--no-inline", "-e", "offcpu-time").rows("sample")
    blocked = [r for r in rows if "wait_for_byte" in [frame["symbol"] for frame in r["stack"]]]
    feeder = next(row for row in rows if row["comm"] == "feeder")
    row = max(blocked, key=lambda row: row["period"])
    assert row["reason"] == "sleep"
    assert row["waker"] == {"pid": row["pid"], "tid": feeder["tid"], "comm": "feeder"}


def test_preemption_counts(cli, waits):
    cli("record", "--off-cpu", "--", waits, "crowd")
    burning = under(waited(), "burn")
    assert total(o for o in burning if o.reason == "preempted" and not o.waker) > 100 * MS


def test_waiting_for_the_disk_is_io(cli, waits):
    if subprocess.check_output(["stat", "-fc%T", "."], text=True).strip() in ("tmpfs", "overlayfs"):
        pytest.skip("the temporary folder is not on a disk")
    cli("record", "--off-cpu", "--", waits, "disk")
    assert "io" in {o.reason for o in under(waited(), "write_to_disk")}


def test_a_wait_that_is_open_at_the_end_counts(cli, waits):
    cli("record", "--off-cpu", "--duration", 1, "--", waits, "idle")
    assert 500 * MS < total(under(waited(), "wait_for_byte", "main")) < 5000 * MS


@pytest.mark.parametrize("call_graph", ["dwarf", "fp"])
def test_a_thread_that_sleeps_throughout_counts(cli, waits, call_graph):
    with subprocess.Popen([waits, "idle"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            wait_until(lambda: ") S " in Path(f"/proc/{process.pid}/stat").read_text())
            flags = ("--call-graph", call_graph, "--duration", 0.3)
            cli("record", "--off-cpu", *flags, "-p", process.pid)
        finally:
            process.kill()
    [wait] = waited()
    assert under([wait], "wait_for_byte", "main") and wait.sample.period >= 300 * MS


@pytest.mark.parametrize(("flags", "processes"), [((), 2), (("--no-inherit",), 1)])
def test_only_the_command_and_its_children_are_recorded(cli, waits, flags, processes):
    with subprocess.Popen([waits, "chatter"]):
        cli("record", "--off-cpu", *flags, "--", waits, "child")
    assert len({o.sample.pid for o in waited()}) == processes
    assert bool(under(waited(), "usleep", "feed")) == (processes == 2)


def test_pids_are_those_of_our_namespace(waits):
    unshare = [require("unshare"), "-pf", "--mount-proc"]
    subprocess.run([*unshare, *BPFLOAD, "record", "--off-cpu", "--", waits, "pipe"], check=True)
    wait = max(under(waited(), "wait_for_byte", "main"), key=lambda o: o.sample.period)
    assert wait.sample.pid == wait.waker.pid < 10 and wait.waker.comm == "feeder"


def test_no_compiler_is_needed(cli, waits, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    cli("record", "--off-cpu", "--", waits, "stacks")
    assert under(waited(), "descend", "descend")


@pytest.mark.parametrize("call_graph", ["dwarf", "fp"])
def test_a_wait_after_the_stack_is_gone_is_named(cli, compile_native, call_graph):
    """The kernel waits for a grace period when it frees a context of asynchronous I/O."""
    program = compile_native("""#include <sys/syscall.h>
        #include <unistd.h>
        int main(void) { long context = 0; return syscall(SYS_io_setup, 1, &context); }""")
    cli("record", "--call-graph", call_graph, "--off-cpu", "--", program)
    assert "sleep" in {o.reason for o in waited() if names(o) == ["[exiting]"]}
    assert ";[exiting];[off-cpu: sleep] " in cli("report", "--folded").stdout
