import os
import resource
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.attach.scope import ProcessScope
from bpfload.kernel.host import target
from bpfload.kernel.runtime.process import Command
from tests.kernel.helpers import (
    BPF,
    NEW_MOUNTS,
    NEW_PIDS,
    PERFMON,
    READ_ANY_FILE,
    in_child,
    keep_only,
    mount,
)

pytestmark = pytest.mark.root
GETPPID = "tp/syscalls/sys_enter_getppid"


@pytest.fixture(scope="module")
def plan(counter):
    return bpfload.plan(counter(GETPPID))


@pytest.fixture
def session(plan):
    with bpfload.load(plan) as session:
        yield session


@contextmanager
def finishing(process):
    yield process.pid
    process.stdin.close()
    assert process.wait() == 0


def count_beside_a_bystander(plan, workload, steps, **options):
    with bpfload.load(plan) as session:
        command = session.hold([workload, *steps.split()], **options)
        subprocess.run([workload, "call", "7", "fork", "3"], check=True)
        os.getppid()
        command.release()
        assert session.wait() == 0
        return session.variables["hits"]


@pytest.mark.also_guest("6.1", "6.12", "arm64")
@pytest.mark.parametrize(("inherit", "expected"), [(True, 10 + 5 + 200), (False, 10 + 100)])
def test_exactly_the_command_is_counted(plan, workload, inherit, expected):
    steps = "call 10 fork 5 child thread call 100"
    assert count_beside_a_bystander(plan, workload, steps, inherit=inherit) == expected


def test_a_fork_storm(plan, workload):
    assert count_beside_a_bystander(plan, workload, "child child child fork 250") == 2000


@pytest.mark.parametrize(("inherit", "expected"), [(True, 2 * 53), (False, 50)])
def test_follow_covers_existing_threads_and_descendants(session, waiting, inherit, expected):
    steps = "child thread wait call 50 fork 3"
    with finishing(waiting(steps, 2)), finishing(waiting(steps, 2)) as pid:
        session.follow(pid, inherit=inherit)
        assert session.wait(0) is None
    assert session.wait() == 0 and session.variables["hits"] == expected


def test_following_ourselves(plan):
    def body():
        with bpfload.load(plan) as session:
            session.follow(os.getpid())
            os.getppid()
            assert session.variables["hits"] == 1

    in_child(body)


@pytest.mark.also_guest("6.1")
@pytest.mark.parametrize("own_proc", [False, True])
def test_inside_a_pid_namespace(plan, workload, waiting, own_proc):
    def body():
        assert os.getpid() == 1
        if own_proc:
            mount("proc", "/proc")
        assert count_beside_a_bystander(plan, workload, "call 2 fork 3") == 5
        with bpfload.load(plan) as session:
            with (
                finishing(waiting("wait call 9")),
                finishing(waiting("child wait call 4", 2)) as pid,
            ):
                session.follow(pid)
            assert session.variables["hits"] == 8

    in_child(body, NEW_PIDS | NEW_MOUNTS)


@pytest.mark.guest("6.12")
def test_a_reused_pid_is_a_stranger(session, workload):
    command = session.spawn([workload, "call", "1"])
    command.wait()
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(command.pid - 1))
    with subprocess.Popen([workload, "call", "5"]) as stranger:
        assert stranger.pid == command.pid
    assert session.variables["hits"] == 1


@pytest.mark.guest("6.12")
def test_a_pid_that_is_reused_while_we_attach_is_a_stranger(session, waiting, monkeypatch):
    def replace_the_process(scope, inherit):
        followed.communicate()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(followed.pid - 1))
        strangers.append(waiting("wait call 5"))
        track(scope, inherit)

    followed, strangers, track = waiting("wait"), [], ProcessScope.track
    monkeypatch.setattr(ProcessScope, "track", replace_the_process)
    session.follow(followed.pid)
    strangers[0].communicate()
    assert strangers[0].pid == followed.pid and session.variables["hits"] == 0


def test_without_kernel_btf(counter, workload, monkeypatch, tmp_path):
    monkeypatch.setattr(target, "BTF_FOLDER", tmp_path)
    plan = bpfload.plan(counter(GETPPID))
    assert plan.target.hook_btf() is None
    assert count_beside_a_bystander(plan, workload, "call 2 fork 3") == 5


@pytest.mark.guest("6.1")
def test_without_tracefs_mounted(counter, workload):
    def body():
        for place in ("/sys/kernel/tracing", "/sys/kernel/debug"):
            mount("tmpfs", place)
        assert count_beside_a_bystander(counter(GETPPID), workload, "call 2") == 2
        assert not os.listdir("/sys/kernel/tracing")

    in_child(body, NEW_MOUNTS)


@pytest.mark.guest
def test_a_cgroup(counter, workload, waiting):
    os.mkdir(group := "/sys/fs/cgroup/scope")
    with bpfload.load(counter(GETPPID), cgroup=group) as session:
        session.attach()
        with finishing(waiting("wait call 9")), finishing(waiting("wait fork 4")) as pid:
            Path(group, "cgroup.procs").write_text(str(pid))
        assert session.variables["hits"] == 4
    os.rmdir(group)


def test_the_first_system_call_seen_is_the_commands_one_execve(build, compile_native):
    source = """
    long calls[8]; unsigned count;
    SEC("raw_tp/sys_enter") int f(long *args) { calls[count++ & 7] = args[1]; return 0; }
    """
    program = compile_native(
        "#include <unistd.h>\nvoid _start(void) { _exit(0); }", "-static", "-nostartfiles"
    )
    with bpfload.load(build(source)) as session:
        env = {"PATH": f"/nowhere:{program.parent}"}
        assert session.spawn([program.name], env=env).wait() == 0
        execve_and_exit = {"x86_64": [59, 231], "aarch64": [221, 94]}[os.uname().machine]
        assert session.variables["calls"][: session.variables["count"]] == execve_and_exit


def test_attach_with_nobody_in_scope(session):
    with pytest.raises(bpfload.UsageError, match="system_wide=True"):
        session.attach()


def test_what_cannot_be_followed(session):
    with pytest.raises(bpfload.KernelError, match="no such process"):
        session.follow(2**22 + 1)
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        with pytest.raises(bpfload.KernelError, match="thread, not a process"):
            session.follow(thread.native_id)
    finally:
        done.set()
        thread.join()


def output_of(tmp_path, script, start=Command, **options):
    with (
        open(tmp_path / "out", "w") as out,
        start(["sh", "-c", script], stdout=out, **options) as sh,
    ):
        sh.release()
        assert sh.wait() == 0
    return (tmp_path / "out").read_text()


def test_the_command_starts_as_subprocess_would_start_it(plan, tmp_path):
    script = "ls /proc/self/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; ulimit -n"

    def body():
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 1000))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        expected = subprocess.check_output(["sh", "-c", script], text=True, close_fds=False)
        with bpfload.load(plan) as session:
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1000
            assert output_of(tmp_path, script, session.hold) == expected

    in_child(body)


def test_user_environment_and_folder(tmp_path):
    found = output_of(tmp_path, "id -un; id -G; echo $USER; pwd", user="nobody", cwd="/usr")
    groups = subprocess.check_output(["id", "-G", "nobody"], text=True)
    assert found == f"nobody\n{groups}nobody\n/usr\n"


def test_subprocesss_names_for_streams(tmp_path):
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    assert output_of(tmp_path, "readlink /proc/self/fd/0 >&2", **streams) == "/dev/null\n"
    with pytest.raises(bpfload.UsageError, match=r"os\.pipe"):
        Command(["true"], stdout=subprocess.PIPE)


def test_exit_statuses(session, workload):
    assert session.spawn([workload, "exit", "3"]).wait() == 3
    command = session.spawn(["sleep", "100"])
    assert session.wait(0.01) is None
    command.send_signal(signal.SIGTERM)
    assert session.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["no-such-command"], "not in PATH"),
        (["/etc/passwd"], "not executable"),
        (["/no/such"], "missing"),
        ("ls -l", "list of words"),
    ],
)
def test_a_command_that_cannot_run(session, argv, message):
    with pytest.raises(bpfload.BpfError, match=message):
        session.spawn(argv)


@pytest.mark.also_guest("6.1")
def test_cap_bpf_and_cap_perfmon_are_enough(counter):
    path = counter("raw_tp/sched_process_exit")

    def body():
        keep_only(READ_ANY_FILE, PERFMON, BPF)
        with bpfload.load(path) as session:
            session.spawn(["/bin/sh", "-c", "/bin/true; /bin/true; :"]).wait()
            assert session.variables["hits"] == 3

    in_child(body)


def test_no_privilege(counter):
    path = counter(GETPPID)

    def body():
        keep_only(READ_ANY_FILE)
        with pytest.raises(bpfload.KernelError, match=r"(?s)lacks CAP_BPF and CAP_PERFMON.*sudo"):
            bpfload.load(path)

    in_child(body)
