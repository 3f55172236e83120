"""`bpfload trace`: its flags and its text."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from support import require
from support.cli import BPFLOAD

pytestmark = pytest.mark.root

LINE = re.compile(r" *(\d+\.\d{3}) \(( *\d+\.\d{3} ms| {9})\): (.+?)/(\d+) (.*)")


@pytest.fixture
def rows(cli, tmp_path):
    def run(*arguments, kind="syscall", **options):
        return cli("trace", "--json", *arguments, cwd=tmp_path, **options).rows(
            kind, stream="stderr"
        )

    return run


def test_lines_are_in_perf_traces_format(cli, program):
    result = cli("trace", "--", program, "signals", "strings")
    lines = [LINE.fullmatch(line) for line in result.stderr.split("\n")[:-1]]
    assert all(lines)
    assert result.stdout == ""
    assert lines[0][1] == "0.000"
    assert lines[0][5].startswith(f'execve(filename: "{program}", argv: ["{program}", "signals"')
    assert next(line[0] for line in lines if "getpid" in line[5]).index("= ") == 70
    rest = [line[5] for line in lines]
    assert f"--- SIGUSR1 from {lines[0][4]} ---" in rest
    assert {"+++ exited with 7 +++", "--- SIGSEGV at 0x10 ---", "+++ killed by SIGSEGV +++"} < {
        *rest
    }
    assert re.fullmatch(r"exit_group\(error_code: 0\) += \?", rest[-2])
    assert result.stderr.replace("\n", "").isprintable()
    assert lines[-1][3] == r"\x1b]0;owned\x07"


def test_json_rows_have_the_promised_fields(rows, program):
    (row,) = rows("-e", "unlinkat", "--", program, "strings")
    assert row.keys() >= {
        "name", "pid", "tid", "comm", "time_ns", "duration_ns", "args", "ret", "errno"
    }  # fmt: skip
    assert (row["ret"], row["errno"]) == (-2, "ENOENT")
    assert b"\xc3\xa9-\xff\xfe" in os.fsencode(row["args"]["pathname"])
    assert 0 < time.monotonic_ns() - row["time_ns"] < 60e9


def test_colour_only_on_a_terminal():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    argv = [*BPFLOAD, "trace", "-e", "execve", "--", "true"]
    subprocess.run(argv, stderr=theirs, env=environment, check=True)
    os.close(theirs)
    assert b"\x1b[1mexecve\x1b[m(" in os.read(ours, 4096)
    os.close(ours)


def test_the_commands_status_is_ours_and_a_file_takes_the_lines(cli, tmp_path):
    result = cli("trace", "-T", "-o", tmp_path / "log", "--", "sh", "-c", "exit 3", status=3)
    first = LINE.match((tmp_path / "log").read_text())
    assert result.stderr == ""
    assert 0 < time.monotonic() - float(first[1]) / 1000 < 60


def test_failure(rows, program):
    everything = rows("--", program, "sockets", "strings")
    failed = rows("--failure", "--", program, "sockets", "strings")

    def essence(row):
        return row["name"], row["errno"], [v for v in row["args"].values() if isinstance(v, str)]

    assert len(failed) > 10
    assert [*map(essence, failed)] == [essence(row) for row in everything if row["errno"]]


@pytest.mark.parametrize("least", ["--duration=55", "--slower=55ms"])
def test_duration_and_stack(rows, program, least):
    found = rows(least, "--stack", "-e", "!execve", "--", program, "nap")
    (row,) = [row for row in found if row["name"] == "clock_nanosleep"]
    assert len(found) < 4, "a busy machine may delay a few others"
    assert row["duration_ns"] >= 60e6
    assert row["args"]["rqtp"] == {"tv_sec": 0, "tv_nsec": 60_000_000}
    symbols = [frame["symbol"] for frame in row["stack"]]
    assert symbols[symbols.index("nap") + 1] == "main"
    assert row["stack_complete"]


def test_a_stack_keeps_its_names_across_an_execve(cli, program):
    lines = cli("trace", "-k", "-e", "execve", "--", program, "untouched_exec").stderr
    assert re.search(rf"\n +untouched_exec\+0x\w+ \({program}\)\n +main\+", lines)


def test_max_events_ends_the_command(rows):
    assert len(rows("--max-events", "5", "--", "sleep", "100", timeout=50)) == 5


def test_no_inherit_keeps_threads_and_leaves_out_children(rows, program):
    found = rows("--no-inherit", "--", program, "signals", "threads")
    assert (len({row["pid"] for row in found}), len({row["tid"] for row in found})) == (1, 4)


def test_string_length(rows, program, tmp_path):
    (row,) = rows("--string-length", "100", "-e", "write", "--", program, "files")
    assert (row["args"]["buf"], "truncated" in row) == ("0123456789" * 4, False)


def test_the_kernels_sums_match_the_calls(cli, program, tmp_path):
    result = cli("trace", "--json", "-S", "--", program, "sockets", "threads", "nap", cwd=tmp_path)
    calls = [row for row in result.rows("syscall", stream="stderr") if row["ret"] is not None]
    summary = result.rows("summary", stream="stderr")
    assert sum(row["calls"] for row in summary) == len(calls)
    for row in summary:
        own = [call for call in calls if (call["tid"], call["name"]) == (row["tid"], row["name"])]
        times = [call["duration_ns"] for call in own]
        assert (row["total_ns"], row["min_ns"], row["max_ns"]) == (
            sum(times),
            min(times),
            max(times),
        )
        assert row["errors"] == Counter(call["errno"] for call in own if call["errno"])
        mean = sum(times) / len(times)
        variance = sum((each - mean) ** 2 for each in times) / max(len(times) - 1, 1)
        assert row["stddev_ns"] == pytest.approx(variance**0.5, abs=1)


def test_the_summary_table(cli, program, tmp_path):
    text = cli("trace", "--errno-summary", "--", program, "sockets", cwd=tmp_path).stderr
    assert re.search(r"^ \S+ \(\d+\), \d+ events, 100.0%$", text, re.M)
    assert re.search(r"^   connect +4 +3( +\d+\.\d+){5}%\n +EBADF: 2\n +ENOENT: 1$", text, re.M)
    assert "execve(" not in text


def test_timeline(cli, program, tmp_path):
    path = tmp_path / "timeline.json"
    result = cli("trace", "--json", "--timeline", path, "--", program, "signals", "strings")
    events = json.loads(path.read_text())
    slices = [(e["tid"], e["name"], round(e["ts"] * 1000)) for e in events if e["ph"] == "X"]
    calls = result.rows("syscall", stream="stderr")
    assert slices == [(row["tid"], row["name"], row["time_ns"]) for row in calls]
    assert [e["name"] for e in events if e["ph"] == "i"] == ["SIGUSR1", "SIGSEGV"]
    assert {e["tid"] for e in events if e["name"] == "thread_name"} == {r["tid"] for r in calls}


@pytest.fixture
def server(program):
    """A process whose two threads wait in read."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "serve"], **pipes) as process:
        process.tids = {int(process.stdout.readline()) for _ in range(2)}
        yield process


def tracing(*arguments, **options):
    argv = [*BPFLOAD, "trace", *map(str, arguments)]
    return subprocess.Popen(argv, stderr=subprocess.PIPE, **options)


def poke_until_seen(server, tracer):
    os.set_blocking(tracer.stderr.fileno(), False)
    while not (seen := tracer.stderr.read()):
        assert tracer.poll() is None
        os.write(server.stdin.fileno(), b"xxxx")
        time.sleep(0.02)
    os.set_blocking(tracer.stderr.fileno(), True)
    return seen


@pytest.mark.parametrize("flag", ["-p", "-t"])
def test_a_running_process_or_thread(server, flag):
    (second,) = server.tids - {server.pid}
    with tracing("--json", flag, server.pid if flag == "-p" else second) as tracer:
        seen = poke_until_seen(server, tracer)
        server.stdin.close()
        found = [json.loads(line) for line in (seen + tracer.stderr.read()).splitlines()]
    assert tracer.returncode == 0
    ended = {row["tid"] for row in found if row.get("name") == "getpgid"}
    assert ended == (server.tids if flag == "-p" else {second})
    assert {row["pid"] for row in found} == {server.pid}


def test_ctrl_c_harms_nobody(server):
    with tracing("-p", server.pid, "-e", "getsid") as tracer:
        poke_until_seen(server, tracer)
        tracer.send_signal(signal.SIGINT)
        tracer.stderr.read()
    assert (tracer.returncode, server.poll()) == (0, None)


def test_calls_that_were_blocked_before_we_came(server):
    for tid in server.tids:
        while not Path(f"/proc/{tid}/syscall").read_text().startswith("0 "):
            time.sleep(0.01)
    with tracing("-y", "-p", server.pid) as tracer:
        lines = [LINE.match(tracer.stderr.readline().decode()) for _ in server.tids]
        tracer.terminate()
    pipe = os.readlink(f"/proc/{server.pid}/fd/0")
    assert {int(line[4]) for line in lines} == server.tids
    assert all(line[5].startswith(f"read(fd: 0<{pipe}>, buf: 0x") for line in lines)


def test_a_call_that_blocks_is_shown_meanwhile_and_continued():
    with tracing("-e", "read", "--", "sh", "-c", "read line", stdin=subprocess.PIPE) as tracer:
        waiting = next(line for line in tracer.stderr if b"fd: 0," in line)
        tracer.stdin.write(b"\n")
        tracer.stdin.close()
        continued = tracer.stderr.read()
    assert re.search(rb"\( {9}\): \S+ read\(fd: 0, buf: 0x\w+, count: 1\) +\.\.\.\n", waiting)
    assert b' ... [continued]: read(fd: 0, buf: "\\n", count: 1) = 1\n' in continued


def test_a_call_in_progress_has_its_true_length_in_a_time_namespace(tmp_path):
    ahead = [require("unshare"), "--time", "--fork", "--monotonic", "1000000"]
    words = ["trace", "--timeline", tmp_path / "timeline", "-e", "*sleep", "--", "sleep", "1000"]
    with subprocess.Popen([*ahead, *BPFLOAD, *words], stderr=subprocess.PIPE) as tracer:
        sleeper = int(LINE.match(tracer.stderr.readline().decode())[4])
        parent = re.search(r"PPid:\s(\d+)", Path(f"/proc/{sleeper}/status").read_text())[1]
        os.kill(int(parent), signal.SIGTERM)
        tracer.wait()
        os.kill(sleeper, signal.SIGKILL)
    events = json.loads((tmp_path / "timeline").read_text())
    (sleep,) = (event for event in events if event.get("cat") == "syscall")
    assert 0 < sleep["dur"] < 1000e6


def test_a_closed_pipe_ends_quietly(program):
    with tracing("--", program, "flood") as tracer:
        tracer.stderr.readline()
        tracer.stderr.close()
    assert tracer.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize("target", ["command", "-p"])
def test_pids_are_those_of_the_callers_namespace(program, target):
    inside = [require("unshare"), "-pf", "--mount-proc"]
    trace = [*BPFLOAD, "trace", "--json", "-e", "getpid,gettid"]
    if target == "command":
        argv = [*inside, *trace, "--", program, "signals"]
    else:
        loop = f"{sys.executable} -S -c 'import os, time\nwhile os.getpid(): time.sleep(0.01)'"
        argv = [*inside, "sh", "-c", f'{loop} & "$@" --max-events 1 -p $!', "sh", *trace]
    row = json.loads(subprocess.run(argv, capture_output=True, check=True).stderr.splitlines()[0])
    assert row["pid"] == row["tid"] == row["ret"] < 10


def test_other_tracers_still_get_the_events(program, tmp_path):
    """perf counts the tracepoint while we trace the same process."""
    perf = [require("perf"), "stat", "-x,", "-o", tmp_path / "counts"]
    perf += ["-e", "raw_syscalls:sys_enter", "--", program, "threads"]
    subprocess.run([*BPFLOAD, "trace", "-o", os.devnull, "--", *perf], check=True)
    assert int(re.search(r"^(\d+),", (tmp_path / "counts").read_text(), re.M)[1]) > 300


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-e", "opnat", "--", "true"], 1, "try: openat"),
        (["-e", "%flie", "--", "true"], 1, "try: %file"),
        (["-t", "4194303"], 1, "there is no thread"),
        (["-t", "1", "--", "true"], 2, "contradict"),
        (["--string-length", "-1", "--", "true"], 2, "invalid length"),
        (["-o", "/no/such/folder", "--", "true"], 1, "cannot write"),
        ([], 2, "nothing to trace"),
    ],
)
def test_mistakes(cli, arguments, status, message):
    assert message in cli("trace", *arguments, status=status).stderr
