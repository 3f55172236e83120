"""Where fexit cannot serve, a kretprobe sees every return, or says how many it dropped."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.attach import kretprobes

pytestmark = pytest.mark.root
READERS = 40
DEFINED = Path("/sys/kernel/tracing/kprobe_events")
# Only a kretprobe has the stack pointer.
SOURCE = """
long sevens;
SEC("%s/vfs_read") int count(struct pt_regs *ctx) {
    if (PT_REGS_SP(ctx) && PT_REGS_RC(ctx) == 7) __sync_fetch_and_add(&sevens, 1);
    return 0;
}"""


@pytest.fixture
def count(build, compile_native):
    def run(kind="kretprobe"):
        with bpfload.load(build(SOURCE % kind)) as session:
            assert session.spawn([compile_native("readers.c", "-pthread")]).wait() == 0
            assert str(session.sites[0].point) == "kretprobe/vfs_read"
            session.detach()
            assert DEFINED.read_text() == ""
            return session.variables["sevens"], session.gaps

    return run


@pytest.mark.guest("6.1", "6.12", "arm64")
def test_many_unfinished_calls_are_followed(count):
    assert count() == (READERS, [])


@pytest.mark.guest("6.1", "6.12", "arm64")
def test_what_is_dropped_all_the_same_is_counted(count, monkeypatch):
    monkeypatch.setattr(kretprobes, "MOST_CALLS", 8)
    with pytest.warns(bpfload.BpfWarning, match="unfinished calls"):
        seen, (gap,) = count()
    # The count includes the reads with which the program watches its threads.
    assert 0 < seen <= 8 and gap.count >= READERS - seen


@pytest.mark.guest("6.12")
def test_what_a_multi_link_drops_is_counted(count):
    with pytest.warns(bpfload.BpfWarning, match="unfinished calls"):
        seen, (gap,) = count("kretprobe.multi")
    assert seen < READERS <= seen + gap.count


@pytest.mark.guest("6.1")
def test_without_tracefs_it_says_that_drops_cannot_be_counted(count):
    subprocess.run(["mount", "--bind", "-o", "ro", DEFINED, DEFINED], check=True)
    try:
        with pytest.warns(bpfload.BpfWarning, match="does not say how many"):
            seen, (gap,) = count()
    finally:
        subprocess.run(["umount", DEFINED], check=True)
    assert seen < READERS and gap.count is None


@pytest.mark.guest("6.1")
def test_no_definition_outlives_sigkill(build):
    plan = bpfload.plan(build(SOURCE % "kretprobe"), system_wide=True)
    if not (child := os.fork()):
        try:
            bpfload.load(plan).attach()
            if "vfs_read" in DEFINED.read_text():
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    deadline = time.monotonic() + 60
    while DEFINED.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.guest("6.12")
def test_namesakes_are_each_probed(counter):
    with bpfload.load(counter("kretprobe/type_show"), system_wide=True) as session:
        session.attach()
        # A CPU's cache and a PMU each have a type_show of their own.
        for path in ("devices/system/cpu/cpu0/cache/index0", "bus/event_source/devices/software"):
            Path(f"/sys/{path}/type").read_text()
        assert session.variables["hits"] == 2
