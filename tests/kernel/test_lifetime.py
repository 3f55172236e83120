"""Nothing is left behind, and nothing goes too early."""

import errno
import gc
import itertools
import os
import resource
import shutil
import signal
import time
import tracemalloc
import warnings

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.kernel.linux import refusals, syscall
from bpfload.kernel.runtime import programs
from bpfload.kernel.runtime.loader import Loader
from tests.kernel.helpers import NEW_MOUNTS, bpftool, eventually, in_child, mount, resources
from tests.sites.helpers import observe

pytestmark = pytest.mark.root

TAIL_CALL = """
struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1);
         __uint(key_size, 4); __uint(value_size, 4); } jumps SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int); }
out SEC(".maps");
const volatile int step = 1;
long hits;
SEC("!tp/syscalls/sys_enter_getppid") int landing(void *ctx) { hits += step; return 0; }
SEC("tp/syscalls/sys_enter_getppid") int jump(void *c) { bpf_tail_call(c, &jumps, 0); return 0; }
"""


@pytest.fixture(scope="module")
def plan(build):
    return bpfload.plan(build(TAIL_CALL), tail_calls={("jumps", 0): "landing"})


def test_a_tail_call_target_never_runs_on_its_own(build, workload):
    with bpfload.load(build(TAIL_CALL)) as session:
        session.spawn([workload, "call", "3"]).wait()
        session.maps["jumps"][0] = "landing"
        session.spawn([workload, "call", "4"]).wait()
        assert session.variables["hits"] == 4


def test_the_collector_neither_detaches_nor_empties_a_prog_array(plan, workload):
    def body():
        session = bpfload.load(plan)
        command, data = session.hold([workload, "call", "5"]), session.maps[".bss"]
        del session
        gc.collect()
        time.sleep(0.05)  # the kernel empties an array in the background
        command.release()
        assert command.wait() == 0 and data[0].hits == 5

    in_child(body)


@pytest.mark.guest("6.1")
def test_pinned_programs_run_on_with_their_prog_array(plan, waiting, tmp_path):
    def body():
        mount("bpf", tmp_path)
        process = waiting("wait fork 1 call 4")
        with bpfload.load(plan) as session:
            session.follow(process.pid)
            session.pin(tmp_path / "kept")
        process.communicate()
        with bpfload.open_map(tmp_path / "kept/maps/_bss") as data:
            assert data[0].hits == 5
        shutil.rmtree(tmp_path / "kept")

    in_child(body, NEW_MOUNTS)


def whole_run(plan, workload):
    with bpfload.load(plan) as session:
        session.events()
        session.spawn([workload, "call", "2"]).wait()
        assert session.variables["hits"] == 2


def whole_trace(plan, workload):
    with bpfload.Tracer("getppid") as tracer:
        tracer.spawn([workload, "call", "2"])
        assert len(list(tracer)) == 2


def whole_probe(plan, workload):
    assert observe(workload, ["work"], [workload, "call", "2"]) == {"work": [[], []]}


@pytest.mark.parametrize(
    ("whole_run", "failure", "calls"),
    [
        (whole_run, OSError(errno.ENOMEM, "injected"), 25),
        (whole_run, KeyboardInterrupt(), 25),
        (whole_probe, OSError(errno.ENOMEM, "injected"), 15),
        pytest.param(whole_trace, OSError(errno.ENOMEM, "injected"), 25, marks=pytest.mark.slow),
    ],
)
def test_a_failure_at_each_system_call(plan, workload, monkeypatch, whole_run, failure, calls):
    def failing(real):
        def call(*arguments):
            if os.getpid() == ours and next(countdown) == 0:
                raise failure.with_traceback(None)
            return real(*arguments)

        return call

    whole_run(plan, workload)
    ours, before = os.getpid(), resources()
    for module, name in ((syscall, "invoke"), (os, "pipe"), (os, "fork")):
        monkeypatch.setattr(module, name, failing(getattr(module, name)))
    for position in itertools.count():
        countdown = itertools.count(position, -1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")  # an Fd that only the collector closes says so
            try:
                whole_run(plan, workload)
            except (bpfload.KernelError, KeyboardInterrupt):
                assert resources() == before, f"after a failure of call {position}"
            failure.with_traceback(None)
        assert not caught and resources() == before
        if next(countdown) >= 0:
            break
    assert position > calls


def test_a_thousand_cycles_keep_fds_and_memory_flat(counter):
    plan = bpfload.plan(counter("raw_tp"))

    def cycles(count):
        for _ in range(count):
            with bpfload.load(plan) as session:
                session.programs["count"].test_run()
                assert session.variables["hits"] == 1
        gc.collect()
        return tracemalloc.get_traced_memory()[0], resources()

    tracemalloc.start()
    try:
        (memory, held), (memory_after, held_after) = cycles(20), cycles(1000)
    finally:
        tracemalloc.stop()
    assert held_after == held and memory_after - memory < 20_000


def test_sigkill_leaves_no_program_and_no_held_child(plan, tmp_path):
    read_end, write_end = os.pipe()
    if not (loader := os.fork()):
        try:
            session = bpfload.load(plan)
            held = [session.hold(["touch", tmp_path / "ran"]).pid for _ in range(2)]
            os.write(write_end, f"{session.programs['jump'].id} {held[0]} {held[1]}".encode())
            time.sleep(300)
        finally:
            os._exit(1)
    os.close(write_end)
    program, *held = map(int, os.read(read_end, 100).split())
    os.close(read_end)
    commands = [bpfload.kernel.runtime.process.Process(pid) for pid in held]
    assert program in [found["id"] for found in bpftool("prog")]
    os.kill(loader, signal.SIGKILL)
    os.waitpid(loader, 0)
    for command in commands:
        with command:
            assert command.wait(30) is not None
    eventually(lambda: program not in [found["id"] for found in bpftool("prog")])
    assert not (tmp_path / "ran").exists()


def test_closing_drops_a_held_command_and_spares_a_running_one(plan, workload, tmp_path):
    read_end, write_end = os.pipe()
    with bpfload.load(plan) as session:
        held = session.hold(["touch", tmp_path / "ran"])
        running = session.spawn([workload, "wait", "call", "1", "exit", "4"], stdin=read_end)
    os.close(write_end)
    os.close(read_end)
    assert running.wait() == 4
    assert held.returncode == -signal.SIGKILL and not (tmp_path / "ran").exists()
    with pytest.raises(bpfload.UsageError, match="closed"):
        session.spawn(["true"])


def test_two_sessions_do_not_disturb_each_other(plan, workload):
    with bpfload.load(plan) as one, bpfload.load(plan) as other:
        held = one.hold([workload, "call", "3"])
        other.spawn([workload, "call", "5"]).wait()
        assert other.variables["hits"] == 5
        other.close()
        held.release()
        assert one.wait() == 0 and one.variables["hits"] == 3


def test_too_few_descriptors(plan, workload):
    def body():
        limit = os.open("/dev/null", os.O_RDONLY) + 4
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with pytest.raises(bpfload.KernelError, match="ulimit -n"):
            whole_run(plan, workload)

    in_child(body)


def test_a_shortage_of_descriptors_is_not_taken_for_a_kernel_without_btf():
    def body():
        kernel = live_target()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        with pytest.raises(bpfload.KernelError, match="ulimit -n"):
            kernel.btf()

    in_child(body)


LONG_PROGRAM = """
SEC("raw_tp") int f(long *args) {
    asm volatile(".rept 5000; r0 = 1; .endr" ::: "r0");
    return %s;
}
"""


@pytest.mark.also_guest("6.1")
def test_a_short_log_keeps_the_real_errno_and_the_end(build, monkeypatch):
    monkeypatch.setattr(programs, "FIRST_LOG_SIZE", 4096)
    with pytest.raises(bpfload.VerifierError) as caught:
        bpfload.load(build(LONG_PROGRAM % "*(int *)args[0]"))
    assert caught.value.errno == errno.EACCES and "invalid mem access" in caught.value.log[-400:]


def test_logging_never_changes_the_outcome(build, monkeypatch):
    monkeypatch.setattr(programs, "FIRST_LOG_SIZE", 4096)
    monkeypatch.setattr(programs, "LARGEST_LOG_SIZE", 4096)
    plan = bpfload.plan(build(LONG_PROGRAM % "7"))
    with Loader(plan) as loader:
        assert len(loader.verifier_log(plan.programs[0], 2)) > 4000
        assert loader.load(plan.programs[0]).test_run().value == 7


def test_the_memlock_limit_is_no_obstacle_on_this_kernel(plan, workload):
    def body():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        whole_run(plan, workload)
        assert refusals.privileges().memlock is None

    in_child(body)


@pytest.mark.parametrize(
    ("have", "cause"),
    [
        (refusals.Privileges(0, memlock=0), "lacks CAP_BPF and CAP_PERFMON"),
        (refusals.Privileges(1 << 39), "lacks CAP_PERFMON"),
        (refusals.Privileges(3 << 38, perf_paranoia=3), "perf_event_paranoid=3"),
        (refusals.Privileges(1 << 21, memlock=0), "memlock limit"),
        (refusals.Privileges(1 << 21, in_user_namespace=True), "user namespace"),
        (refusals.Privileges(1 << 21, lockdown="confidentiality"), "lockdown"),
    ],
)
def test_eperm_is_given_its_real_cause(have, cause):
    assert cause in refusals.why_denied(have)[0]
