"""`bpfload run`, end to end."""

import os
import pty
import signal
import subprocess

import pytest

from support import require
from support.cli import BPFLOAD
from tests.planner.helpers import HEAD

pytestmark = pytest.mark.root

COUNT = """
long calls;
SEC("syscalls:sys_enter_getpriority") int count(void *ctx)
{ __sync_fetch_and_add(&calls, 1); return 1; }
"""
EVENTS = """
enum parity { EVEN, ODD };
struct event { long number; enum parity parity; int offset; char label[8]; };
struct event *unused;
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 20); } ring SEC(".maps");
const volatile int offset;
const volatile char label[8];
SEC("tp/syscalls/sys_enter_getpriority") int emit(long *ctx) {
    struct event *e = bpf_ringbuf_reserve(&ring, sizeof(*e), 0);
    if (!e) return 1;
    e->number = ctx[3] - 4000000; e->parity = e->number & 1; e->offset = offset;
    for (int i = 0; i < 8; i++) e->label[i] = label[i];
    bpf_ringbuf_submit(e, 0);
    return 1;
}
"""
TAIL = """
struct def { unsigned type, key, value, entries; };
struct def SEC("maps") syscalls_sys_enter = {BPF_MAP_TYPE_PROG_ARRAY, 4, 4, 512};
long by_convention, by_flag;
SEC("raw_syscalls:sys_enter") int dispatch(long *ctx)
{ bpf_tail_call(ctx, &syscalls_sys_enter, ctx[1]); return 1; }
SEC("!syscalls:sys_enter_getpriority") int augment(void *ctx) { by_convention++; return 1; }
SEC("!no_such:tracepoint") int other(void *ctx) { by_flag++; return 1; }
"""


def variables(result):
    return {row["name"]: row["value"] for row in result.rows("variable")}


@pytest.fixture
def bystander(caller):
    with subprocess.Popen([caller, "5", "forever"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.also_guest
@pytest.mark.slow_on("6.12")
def test_counts_the_command_and_its_descendants_only(compile_bpf, cli, caller, bystander):
    result = cli("run", "--json", compile_bpf(HEAD + COUNT), "--", caller, 250)
    assert variables(result) == {"calls": 1000}
    assert bystander.poll() is None


def test_no_inherit_keeps_the_threads(compile_bpf, cli, caller):
    result = cli("run", "--json", "--no-inherit", compile_bpf(HEAD + COUNT), "--", caller, 10)
    assert variables(result) == {"calls": 20}


def test_starts_at_the_commands_execve_as_strace_does(compile_bpf, cli, caller, tmp_path):
    source = COUNT.replace("syscalls:sys_enter_getpriority", "raw_syscalls:sys_enter")
    command = [caller, "3", "alone"]
    subprocess.run([require("strace"), "-qq", "-o", tmp_path / "calls", *command], check=True)
    result = cli("run", "--json", compile_bpf(HEAD + source), "--", *command)
    assert variables(result) == {"calls": len((tmp_path / "calls").read_text().splitlines())}


def test_another_tracer_loses_nothing(compile_bpf, caller, tmp_path):
    hiding = compile_bpf(HEAD + COUNT.replace("return 1", "return 0"))
    command = [*BPFLOAD, "run", "--sites", hiding, "--", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ours:
        ours.stdout.readline()
        perf = f"{require('perf')} stat -x, -e syscalls:sys_enter_getpriority {caller} 77 alone"
        script = f"mount -t tracefs none /sys/kernel/tracing; {perf}"
        counted = subprocess.run(["unshare", "-m", "sh", "-c", script], capture_output=True)
    assert counted.stderr.splitlines()[-1].startswith(b"77,")


def test_follows_a_running_process(compile_bpf, caller, bystander):
    with subprocess.Popen([caller, "7", "wait"], stdin=subprocess.PIPE) as traced:
        command = [*BPFLOAD, "run", "--sites", compile_bpf(HEAD + COUNT), "-p", str(traced.pid)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ours:
            assert "LINK FD" in ours.stdout.readline()
            traced.stdin.close()
            assert "calls = 28\n" in ours.stdout.read()
    assert ours.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_the_results_and_spares_the_process(compile_bpf, bystander, number):
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "as in a background job", *BPFLOAD, "run"]
    command += ["--sites", compile_bpf(HEAD + COUNT), "-p", str(bystander.pid)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ours:
        ours.stdout.readline()
        ours.send_signal(number)
        assert "calls = " in ours.stdout.read()
    assert (ours.returncode, bystander.poll()) == (0, None)


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_the_commands_status_becomes_ours(compile_bpf, cli, script, status):
    assert cli("run", compile_bpf(HEAD + COUNT), "--", "sh", "-c", script, status=status).stdout


@pytest.mark.parametrize(("flags", "offers"), [([], True), (["--user", "root"], False)])
def test_under_sudo_a_terminal_is_offered_the_callers_identity(compile_bpf, flags, offers):
    terminal, inside = pty.openpty()
    command = [*BPFLOAD, "run", compile_bpf(HEAD + COUNT), *flags, "--", "echo", "ran"]
    environment = os.environ | {"SUDO_USER": "nobody"}
    subprocess.run(command, stdout=inside, stderr=inside, env=environment, check=True)
    said = os.read(terminal, 4096)
    os.close(terminal)
    os.close(inside)
    assert (b"--user caller runs it as nobody" in said) == offers


def test_a_bang_program_runs_only_through_a_tail_call(compile_bpf, cli, caller):
    path, command = compile_bpf(HEAD + TAIL), ["--", caller, 9, "alone"]
    assert variables(cli("run", "--json", path, *command)) == {"by_convention": 9, "by_flag": 0}
    moved = cli("run", "--json", "--tail", "syscalls_sys_enter[140]=other", path, *command)
    assert variables(moved) == {"by_convention": 0, "by_flag": 9}


def test_5000_typed_events_arrive_in_order(compile_bpf, cli, caller):
    settings = ["--set", "offset=-0x10", "--set", "label=caf\u00e9"]
    result = cli(
        "run", "--json", compile_bpf(HEAD + EVENTS), *settings, "--", caller, 5000, "alone"
    )
    assert [row["value"] for row in result.rows("event")] == [
        {"number": n, "parity": ("EVEN", "ODD")[n % 2], "offset": -16, "label": "caf\u00e9"}
        for n in range(5000)
    ]


def test_events_are_a_table_that_cannot_drive_the_terminal(compile_bpf, cli, caller):
    result = cli("run", compile_bpf(HEAD + EVENTS), "--set", "label=\x1b[2J", "--", caller, 2, "a")
    assert [line.split() for line in result.stdout.splitlines()[:3]] == [
        ["NUMBER", "PARITY", "OFFSET", "LABEL"],
        ["0", "EVEN", "0", "\\x1b[2J"],
        ["1", "ODD", "0", "\\x1b[2J"],
    ]


def test_a_closed_pipe_ends_quietly(compile_bpf, caller):
    command = [*BPFLOAD, "run", compile_bpf(HEAD + EVENTS), "--", caller, "20000", "alone"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as ours:
        ours.stdout.close()
        assert ours.stderr.read() == b""
    assert ours.returncode == 128 + signal.SIGPIPE


def test_terms_fill_a_legacy_map(compile_bpf, cli, caller):
    source = """
    struct def { unsigned type, key, value, entries; };
    struct def SEC("maps") weights = {BPF_MAP_TYPE_ARRAY, 4, 2, 8};
    long sum;
    SEC("syscalls:sys_ent?r_getprio*") int add(long *ctx) {
        int key = ctx[3] - 4000000;
        short *weight = bpf_map_lookup_elem(&weights, &key);
        sum += weight ? *weight : 0;
        return 1;
    }
    """
    terms = "/map:weights.value[0,3...5]=10,map:weights.value[7]=0x100/"
    result = cli(
        "run", "--json", f"{compile_bpf(HEAD + source, '-g0')}{terms}", "--", caller, 8, "a"
    )
    assert variables(result) == {"sum": 296}
    entries = {row["key"]: row["value"] for row in result.rows("entry")}
    assert entries == {0: 10, 3: 10, 4: 10, 5: 10, 7: 256}


def test_histograms_and_intervals(compile_bpf, cli, caller):
    source = """
    __u32 hist[16];
    SEC("tp/syscalls/sys_enter_getpriority") int add(long *ctx) {
        long number = ctx[3] - 4000000, slot = 0;
        while (number > 1 && slot < 15) { number >>= 1; slot++; }
        hist[slot & 15]++;
        return 1;
    }
    """
    script = f"{caller} 16 alone; sleep 0.35"
    output = cli(
        "run", compile_bpf(HEAD + source), "--interval", 0.1, "--", "sh", "-c", script
    ).stdout
    assert output.count("--- ") >= 2
    assert [line.split() for line in output.splitlines()[-4:]] == [
        ["0", "..", "1", "2", "#" * 10],
        ["2", "..", "3", "2", "#" * 10],
        ["4", "..", "7", "4", "#" * 20],
        ["8", "..", "15", "8", "#" * 40],
    ]


def test_stack_ids_become_symbols_after_the_process_is_gone(compile_bpf, cli, caller):
    source = """
    struct key { int user_stack; };
    struct { __uint(type, BPF_MAP_TYPE_STACK_TRACE); __uint(max_entries, 64); __uint(key_size, 4);
             __uint(value_size, 64); } stacks SEC(".maps");
    struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 64); __type(key, struct key);
             __type(value, int); } seen SEC(".maps");
    SEC("uprobe") int note(void *ctx) {
        struct key key = { bpf_get_stackid(ctx, &stacks, BPF_F_USER_STACK) };
        int one = 1;
        return bpf_map_update_elem(&seen, &key, &one, 0);
    }
    """
    arguments = [compile_bpf(HEAD + source), "--attach", f"note={caller}:ask", "--", caller, 1, "a"]
    [row] = [row for row in cli("run", "--json", *arguments).rows("entry") if row["map"] == "seen"]
    names = [frame["symbol"] for frame in row["stacks"]["user_stack"]]
    assert names[0] == "ask"
    assert "main" in names
    assert "      ask+0x0  " in cli("run", *arguments).stdout


def test_a_source_is_compiled_again_when_its_header_changes(cli, caller, tmp_path):
    folder = tmp_path / "d\u00e9j\u00e0 vu"
    folder.mkdir()
    source = "\ufeff" + HEAD + '#include "step.h"\n' + COUNT.replace("&calls, 1", "&calls, STEP")
    (folder / "x.c").write_bytes(source.replace("\n", "\r\n").encode())
    environment = {"XDG_CACHE_HOME": str(tmp_path), "PATH": "/usr/bin", "LC_ALL": "C"}
    for step in (2, 2, 3):
        (folder / "step.h").write_text(f"#define STEP {step}\n")
        result = cli("run", "--json", "x.c", "--", caller, 5, "a", cwd=folder, env=environment)
        assert variables(result) == {"calls": 5 * step}
    assert len(list((tmp_path / "bpfload/objects").iterdir())) == 1


@pytest.mark.guest("6.12")
def test_an_iterator_runs_at_once_without_a_target(compile_bpf, cli):
    source = r"""
    #include "vmlinux.h"
    #include <bpf/bpf_helpers.h>
    SEC("iter/task") int first(struct bpf_iter__task *ctx) {
        struct task_struct *task = ctx->task;
        if (task && task->pid == 1)
            bpf_seq_write(ctx->meta->seq, "one\033\n", 5);
        return 0;
    }
    char LICENSE[] SEC("license") = "GPL";
    """
    path = compile_bpf(source)
    row = {"kind": "iterator", "program": "first", "text": "one\033\n"}
    assert cli("run", "--json", path).rows() == [row]
    assert cli("run", path).stdout == "one\\x1b\n"


def test_a_scheduler_hook_warns_about_the_guard(compile_bpf, cli):
    source = COUNT.replace("syscalls:sys_enter_getpriority", "sched:sched_switch")
    assert "--no-guard" in cli("run", compile_bpf(HEAD + source), "--", "true").stderr
