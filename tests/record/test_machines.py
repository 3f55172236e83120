"""Recording under the settings, limits and loads of real machines."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from bpfload.kernel.events import sampling
from bpfload.perfdata.records import Comm, Ksymbol, Mmap
from bpfload.perfdata.samples import Sample
from bpfload.record.recorder import Recorder
from support import machine, require
from support.cli import BPFLOAD
from tests.record.helpers import (
    names,
    observations,
    perf_script,
    records,
    so_far,
    under,
    wait_until,
)

pytestmark = pytest.mark.root

FAULTS = ("-N", "-e", "page-faults", "-c", "1")


def as_user(*capabilities, limits=(), program=BPFLOAD):
    """bpfload for a user with no other perf buffers, who can still reach the checkout."""
    held = ",".join(f"+{name}" for name in ("dac_override", *capabilities))
    user = [f"--reuid={2_000_000 + os.getpid()}", f"--inh-caps={held}", f"--ambient-caps={held}"]
    return ["env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", *limits, "setpriv", *user, *program]


def needs_default_paranoia():
    if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) != 2:
        pytest.skip("kernel.perf_event_paranoid is not 2")


@pytest.fixture
def crowds(compile_native):
    return compile_native("crowds.c", "-pthread", "-static")


@pytest.fixture
def crowd(crowds):
    """A running process with 300 threads."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([crowds, "threads"], **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def setting():
    """Changes one of the kernel's settings for the rest of the test. For guests only."""
    with ExitStack() as changes:
        yield lambda name, value: changes.enter_context(
            machine.setting(Path("/proc/sys/kernel", name), value)
        )


def touches():
    return Counter(o.sample.tid for o in observations() if names(o)[0] == "touch")


@pytest.mark.parametrize(("attempts", "counted"), [(2, 320), (1, 300)])
def test_threads_that_begin_while_attaching_count_once(
    crowd, monkeypatch, recwarn, attempts, counted
):
    monkeypatch.setattr(sampling, "_MOST_ATTEMPTS", attempts)
    real, late = sampling.Subject.running_threads, iter([False, False, True])

    def list_and_then_spawn(subject):
        # The third listing is the one for the sampling event.
        threads = real(subject)
        if next(late, False):
            crowd.stdin.write(b"1")
            crowd.stdout.readline()
        return threads

    monkeypatch.setattr(sampling.Subject, "running_threads", list_and_then_spawn)
    with Recorder(events="page-faults", period=1, cache=False) as recorder:
        recorder.follow(crowd.pid)
        crowd.stdin.write(b"2")
        recorder.wait()
    assert list(touches().values()) == [1] * counted
    assert sum(sample[-1][0][0] == "touch" for sample in perf_script()) == counted
    assert any("20 tasks began" in str(seen.message) for seen in recwarn) == (counted < 320)


def test_a_low_limit_on_descriptors_is_lifted_or_named(cli, crowd):
    words = ("record", "-N", "-p", crowd.pid, "--duration", 0.01)
    cli(*words, program=["prlimit", "--nofile=64:", *BPFLOAD])
    assert len({comm.tid for comm in records(Comm)}) == 302
    result = cli(*words, program=["prlimit", "--nofile=64", *BPFLOAD], status=1)
    assert "ulimit -n" in result.stderr and crowd.poll() is None


def test_a_command_keeps_its_limit_on_descriptors(cli):
    low = ["prlimit", "--nofile=99:", *BPFLOAD]
    assert cli("record", "-N", "--", "sh", "-c", "ulimit -n", program=low).stdout == "99\n"


def test_a_fork_storm_loses_no_process(cli, crowds):
    cli("record", *FAULTS, "-m", 2048, "--", crowds, "forks", 600)
    assert touches().total() == 600
    assert {o.comm for o in observations()} == {crowds.name[:15]}


def test_rings_fit_in_what_any_user_may_lock(cli, busy, compile_native):
    needs_default_paranoia()
    program = as_user(limits=["--memlock=0"])
    # Such small rings may keep only a few samples, so the program does nothing but spin.
    spinner = compile_native("stacks.c"), "realigned"
    result = cli("record", "-N", "-g", "--", *spinner, program=program)
    assert under(observations(), "spin", "realigned", "main")
    assert "only user code" in result.stderr and "no names" not in result.stderr
    result = cli("record", *FAULTS, "--call-graph", "dwarf,65528", "--", busy, 1, program=program)
    assert "ulimit -l" in result.stderr


def test_capabilities_serve_without_root(cli, naps):
    needs_default_paranoia()
    result = cli("record", "-N", "-g", "--off-cpu", "--", naps, program=as_user("perfmon", "bpf"))
    assert ";main;long_wait;nap;" in cli("report", "--folded", "--no-inline").stdout
    assert "CAP_SYSLOG" in result.stderr and "only user code" not in result.stderr


def test_live_stacks_say_why_the_kernel_has_no_names(cli):
    needs_default_paranoia()
    script = "from bpfload.stacks.symbolizer import *; Symbolizer().kernel_stack([1 << 63])"
    assert "CAP_SYSLOG" in cli("-c", script, program=as_user(program=[sys.executable])).stderr


def test_another_users_process_is_refused(cli, crowd):
    needs_default_paranoia()
    result = cli("record", "-p", crowd.pid, program=as_user(), status=1)
    assert "another user's" in result.stderr


def test_a_running_process_in_a_pid_namespace(cli, busy):
    script = f'{busy} 60000 & exec "$@" -p $! --duration 0.2'
    inside = [require("unshare"), "-pf", "--mount-proc", "sh", "-c", script, "sh", *BPFLOAD]
    cli("record", "-N", "-g", program=inside)
    assert {o.sample.pid for o in under(observations(), "spin", "outer", "main")} == {2}
    assert "waits that began before" in cli("record", "-N", "--off-cpu", program=inside).stderr
    inside.remove("--mount-proc")
    assert "--mount-proc" in cli("record", program=inside, status=1).stderr


def test_sigterm_finishes_the_file_and_spares_the_process(cli, busy):
    with subprocess.Popen([busy, "60000"]) as process:
        try:
            with subprocess.Popen([*BPFLOAD, "record", "-N", "-p", str(process.pid)]) as recorder:
                wait_until(so_far)
                recorder.send_signal(signal.SIGTERM)
            assert recorder.returncode == 0 and process.poll() is None
        finally:
            process.kill()
    assert not cli("report").stderr and len(perf_script()) == len(observations()) > 0


def test_a_full_disk_under_the_cache_is_named(cli, busy):
    os.mkdir("cache")
    script = 'mount -t tmpfs -o size=4k none cache; "$@"'
    result = cli(
        "record", "--", busy, 50, program=["unshare", "-m", "sh", "-c", script, "sh", *BPFLOAD]
    )
    assert "cache: No space left on device" in result.stderr and under(observations(), "spin")


@pytest.mark.guest("6.1")
def test_an_offline_cpu_and_hidden_kernel_addresses(cli, crowds, setting):
    online = "/sys/devices/system/cpu/cpu1/online"
    setting(online, 0)
    setting("kptr_restrict", 2)
    script = f"{crowds} forks 5; echo 1 > {online}"
    result = cli("record", *FAULTS, "--call-graph", "fp", "--", "sh", "-c", script)
    assert "kptr_restrict=2" in result.stderr and "CPU 1 has come online" in result.stderr
    assert not records(Ksymbol) and all(mapping.pid != -1 for mapping in records(Mmap))
    assert len({sample.pid for sample in records(Sample)}) == 7


@pytest.mark.guest("6.12")
def test_debians_paranoia_is_named(cli, setting):
    setting("perf_event_paranoid", 3)
    result = cli("record", "--", "touch", "ran", program=as_user("perfmon", "bpf"), status=1)
    assert "perf_event_paranoid=3" in result.stderr and not os.path.exists("ran")


@pytest.mark.slow
@pytest.mark.guest("6.12")
@pytest.mark.parametrize(("level", "target"), [(3, "--"), (2, "-a"), (1, "-a")])
def test_what_paranoia_forbids_a_user_is_named(cli, setting, level, target):
    setting("perf_event_paranoid", level)
    words = ["--", "true"] if target == "--" else ["-a", "--duration", 0.1]
    result = cli("record", *words, program=as_user(), status=1)
    assert f"perf_event_paranoid={level}" in result.stderr


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_the_kernel_has_names_for_root_under_kptr_restrict(cli, crowds, setting):
    setting("kptr_restrict", 1)
    cli("record", "-F", 200, "--", crowds, "forks", 50)
    setting("kptr_restrict", 2)
    leaves = [o.stack[0] for o in observations() if o.stack[0].is_kernel]
    assert sum(bool(leaf.symbol) for leaf in leaves) > 0.9 * len(leaves), "the cache has them"
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="--kallsyms"):
        patch.setenv("PERF_BUILDID_DIR", "absent")
        assert not any(o.stack[0].symbol for o in observations() if o.stack[0].is_kernel)


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_tasks_outside_our_pid_namespace_borrow_no_names(cli, crowds):
    with subprocess.Popen(["sh", "-c", f"while :; do {crowds} forks 1; sleep 0.2; done"]) as loop:
        try:
            inside = ["unshare", "-pf", "--mount-proc", *BPFLOAD]
            result = cli("record", *FAULTS, "-a", "--duration", 1.5, program=inside)
        finally:
            loop.kill()
    assert "outside this pid namespace" in result.stderr
    assert 0 in {sample.pid for sample in records(Sample)}
    assert all(record.pid for record in records(Mmap | Comm))


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_throttling_is_reported(cli, busy, setting):
    setting("perf_event_max_sample_rate", 250)
    result = cli("record", "-N", "-e", "cpu-clock", "-c", 200_000, "--", busy)
    assert "totals are too low" in result.stderr
    assert [row["reason"] for row in cli("report", "--json").rows("gap")] == ["throttled"]
