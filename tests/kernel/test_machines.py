"""`run`, `probe` and `trace` on machines that are set up as real ones are, and ended as there."""

import json
import os
import pwd
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import bpfload
import support
from bpfload.cli.main import main
from bpfload.formats.abi.bpf import BpfCommand
from bpfload.kernel.host import features, target
from bpfload.kernel.linux import bpf
from support import CHECKOUT
from support.cli import BPFLOAD
from support.machine import setting
from tests.kernel import helpers
from tests.kernel.helpers import NEW_MOUNTS, NEW_PIDS, eventually, in_child, mount

pytestmark = pytest.mark.root
every_command = pytest.mark.parametrize("name", ["run", "probe", "trace"])
NEW_USERS = 0x10000000
GETPPID = {"x86_64": 110, "aarch64": 173}[os.uname().machine]
COUNT = f"""
long hits;
SEC("raw_tp/sys_enter") int f(long *args) {{
    if (args[1] == {GETPPID}) __sync_fetch_and_add(&hits, 1);
    return 0;
}}
"""


@pytest.fixture(scope="module")
def words(build, workload):
    """For each command, the arguments that make it report the workload's calls."""
    return {
        "run": ["run", "--json", str(build(COUNT))],
        "probe": ["probe", "--json", "-x", str(workload), "work%return $retval"],
        "trace": ["trace", "--json", "-e", "getppid"],
    }


def rows_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def calls_in(output):
    rows = rows_in(output)
    counted = sum(row["value"] for row in rows if row["kind"] == "variable")
    return counted + sum(row["kind"] in ("hit", "syscall") for row in rows)


@pytest.fixture
def output_of(capfd):
    """All that bpfload prints. It runs in a fork, after `prepare`, with its imports done."""

    def run(arguments, prepare=lambda: None, namespaces=0, status=0):
        def body():
            prepare()
            sys.argv = ["bpfload", *map(str, arguments)]
            with open(1, "w") as sys.stdout, open(2, "w", closefd=False) as sys.stderr:
                assert main() == status

        capfd.readouterr()
        in_child(body, namespaces)
        return "".join(capfd.readouterr())

    return run


@pytest.fixture
def six_calls(words, workload, output_of):
    def run(name, *arguments, **options):
        steps = ["call", "1", "fork", "3", "thread", "call", "2"]
        return output_of([*words[name], "--", workload, *steps], *arguments, **options)

    return run


@every_command
def test_in_a_container(six_calls, name):
    def prepare():
        mount("proc", "/proc")
        for hidden in ("/sys/kernel/tracing", "/sys/kernel/debug", "/sys/fs/bpf", "/boot"):
            mount("tmpfs", hidden)

    assert calls_in(six_calls(name, prepare, NEW_PIDS | NEW_MOUNTS)) == 6


@every_command
def test_a_rootless_container_is_named_as_the_cause(six_calls, name):
    assert "user namespace" in six_calls(name, namespaces=NEW_USERS, status=1)


@every_command
def test_without_btf(six_calls, name):
    def prepare():
        mount("tmpfs", "/sys/kernel/btf")
        target._VMLINUX_PLACES = ()

    if name == "trace":
        assert "BTF" in six_calls(name, prepare, NEW_MOUNTS, status=1)
    else:
        assert calls_in(six_calls(name, prepare, NEW_MOUNTS)) == 6


@every_command
def test_with_cap_bpf_and_cap_perfmon_alone(six_calls, name):
    if name == "probe" and not features.has("uprobe_multi"):
        pytest.skip("a uprobe's event can need CAP_SYS_ADMIN")

    def prepare():
        helpers.keep_only(helpers.READ_ANY_FILE, helpers.PERFMON, helpers.BPF)

    assert calls_in(six_calls(name, prepare)) == 6


@every_command
def test_few_descriptors(six_calls, name):
    def limit(hard):
        soft = max(map(int, os.listdir("/proc/self/fd"))) + 3
        for _ in range(soft):  # fill the gaps that pytest has left
            if os.dup(0) >= soft - 4:
                break
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft + 2, hard or soft + 2))

    assert calls_in(six_calls(name, lambda: limit(1000))) == 6
    assert "ulimit -n" in six_calls(name, lambda: limit(None), status=1)


@every_command
def test_a_fork_storm(words, workload, output_of, name):
    steps = ["child", "child", "fork", "150"]
    assert calls_in(output_of([*words[name], "--", workload, *steps])) == 600


@every_command
def test_under_sudo_the_command_can_run_as_the_caller(words, output_of, name):
    caller = pwd.getpwnam("nobody")
    sudo = {"SUDO_USER": "nobody", "SUDO_UID": str(caller.pw_uid), "SUDO_GID": str(caller.pw_gid)}
    script = 'echo "I am $(id -ru) $(id -u) $(id -g) $HOME"; grep CapEff /proc/self/status'
    arguments = [*words[name], "--user", "caller", "--", "sh", "-c", script]
    output = output_of(arguments, lambda: os.environ.update(sudo))
    assert f"I am {caller.pw_uid} {caller.pw_uid} {caller.pw_gid} {caller.pw_dir}\n" in output
    assert "CapEff:\t0000000000000000" in output


def kernel_objects(pid):
    """The programs, maps and links that a process holds, as (kind, id)."""
    found = set()
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        try:
            fields = [line.partition(":\t") for line in path.read_text().splitlines()]
        except OSError:
            continue
        ids = ("prog_id", "map_id", "link_id")
        found |= {(name[:-3], int(value)) for name, _, value in fields if name in ids}
    return found


def still_there(objects):
    """Unlike bpftool it opens none: the kernel can leak a PROG_ARRAY that is reopened."""
    kinds = {kind: BpfCommand[f"{kind.upper()}_GET_NEXT_ID"] for kind, _ in objects}
    return objects & {(kind, found) for kind, ask in kinds.items() for found in bpf.ids(ask)}


@every_command
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_and_harms_nobody(words, workload, tmp_path, name, number):
    steps = ["call", "2", "wait", "call", "3", "wait"]
    command = [*BPFLOAD, *words[name], "-o", tmp_path / "rows", "--", workload, *steps]
    mounts = Path("/proc/self/mounts").read_text()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tracer:
        assert tracer.stdout.read(1) == b"."
        objects = kernel_objects(tracer.pid)
        assert {kind for kind, _ in still_there(objects)} == {"prog", "map", "link"}
        tracer.send_signal(number)
        assert tracer.wait() in (-number, 128 + number)
        eventually(lambda: not still_there(objects))
        assert tracer.communicate(b"go")[0] == b".", "it did not reach its second wait"
    assert Path("/proc/self/mounts").read_text() == mounts
    if number != signal.SIGKILL:
        assert calls_in((tmp_path / "rows").read_text()) == 2


def test_two_of_each_at_once(words, workload):
    """Each also has the others' commands for bystanders, in the file that it probes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    runs = {
        count: subprocess.Popen(
            [*BPFLOAD, *arguments, "--", workload, "wait", "call", str(count)], bufsize=0, **pipes
        )
        for count, arguments in enumerate([*words.values()] * 2, 1)
    }
    for process in runs.values():
        assert process.stdout.read(1) == b"."
    for process in runs.values():
        process.stdin.write(b"!")
    counted = [calls_in(process.communicate()[0].decode()) for process in runs.values()]
    assert counted == list(runs)


def test_probe_ends_quietly_at_a_closed_pipe(words, workload):
    command = [*BPFLOAD, *words["probe"], "--", workload, "call", "5000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


@pytest.mark.slow
@pytest.mark.guest("6.1")
@every_command
def test_with_a_cpu_offline(six_calls, name):
    with setting("/sys/devices/system/cpu/cpu1/online", 0):
        assert calls_in(six_calls(name)) == 6


@pytest.mark.guest("6.1")
@pytest.mark.parametrize("level", [1, 2])
def test_with_kernel_addresses_hidden(build, workload, level):
    """Level 2 hides them from root too, and level 1 from those who lack CAP_SYSLOG."""
    path = build("""
    extern const void jiffies_64 __ksym;
    long status, address;
    SEC("end=do_exit code") int end(void *ctx, int err, long code) { status = code; return 0; }
    SEC("?raw_tp/sys_enter") int symbol(void *ctx) { address = (long)&jiffies_64; return 0; }
    SEC("?kprobe/type_show") int namesake(void *ctx) { return 0; }
    """)

    def body():
        target._VMLINUX_PLACES = ()  # BTF is quicker
        if level == 1:
            helpers.keep_only(helpers.READ_ANY_FILE, helpers.PERFMON, helpers.BPF)
        kernel = target.live_target()
        assert kernel.kallsyms().named("do_exit")[0].address == 0
        with bpfload.load(path, target=kernel) as session:
            session.spawn(["/bin/false"]).wait()
            assert session.variables["status"] == 1 << 8
        with pytest.raises(bpfload.BpfError, match="kptr_restrict"):
            bpfload.load(path, target=kernel, only=["symbol"])
        assert "kptr_restrict" in bpfload.plan(path, kernel, only=["namesake"]).warnings[0]

    with (
        setting("/proc/sys/kernel/kptr_restrict", level),
        setting("/proc/sys/kernel/perf_event_paranoid", 2),
    ):
        in_child(body)


def test_an_installed_vmlinux_counts_only_for_what_it_is(mini_kernel, tmp_path, monkeypatch):
    """Debian's headers have one with BTF alone, and a source tree may have been built again."""
    monkeypatch.setattr(target, "BTF_FOLDER", tmp_path)
    monkeypatch.setattr(target.LiveTarget, "build_id", lambda self, module=None: b"running")
    bare = tmp_path / "bare"
    strip = [support.require("llvm-objcopy"), "--strip-debug", "--remove-section=.note*"]
    subprocess.run([*strip, mini_kernel.vmlinux, bare], check=True)

    monkeypatch.setattr(target, "_VMLINUX_PLACES", ("/etc/passwd", str(bare)))
    assert target.live_target().debug_file() is None
    assert target.live_target().btf().find("task_struct")
    monkeypatch.setattr(target, "_VMLINUX_PLACES", (str(mini_kernel.vmlinux),))
    assert target.live_target().debug_file() == str(mini_kernel.vmlinux)
    assert target.live_target().btf() is None


@pytest.mark.slow
def test_under_lockdown(words, workload):
    """In a guest of its own, as lockdown cannot be lifted."""
    commands = [words["run"], words["probe"], words["trace"], ["probe", "do_exit code"]]
    lines = (shlex.join(["bpfload", *c, "--", str(workload), "call", "3"]) for c in commands)
    guest = [CHECKOUT / "kernel-fixtures/run", "--append", "lockdown=confidentiality"]
    done = subprocess.run(
        [*guest, "--", "sh", "-c", " 2>&1; echo ===; ".join(lines) + " 2>&1"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    run, probe, trace, kprobe = done.stdout.split("===")
    assert calls_in(run) == calls_in(probe) == 3
    assert "lockdown forbids" in trace and "lockdown forbids" in kprobe
