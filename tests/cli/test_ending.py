"""Tracing ends on time whoever reads the output, and never leaves a descendant in silence."""

import fcntl
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.cli import BPFLOAD

pytestmark = pytest.mark.root

BUSY = r"""
#include <stdio.h>
#include <unistd.h>
__attribute__((noipa)) void work(int i) { getppid(); }
int main(void)
{
	printf("%p\n", work);
	fflush(stdout);
	for (int i = 0;; i++, usleep(100))
		work(i);
}
"""
# The child works only once its parent has gone and its standard input has ended.
DAEMON = r"""
#include <stdio.h>
#include <unistd.h>
__attribute__((noipa)) void work(int i) { getppid(); }
int main(void)
{
	int parent[2];
	char nothing;

	if (pipe(parent) || fork())
		return 7;
	setsid();
	close(1), close(2), close(parent[1]);
	if (read(parent[0], &nothing, 1) || read(0, &nothing, 1))
		return 1;
	for (int i = 0; i < 10; i++, usleep(30000))
		work(i);
}
"""
OBJECT = r"""
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 16); } out SEC(".maps");
SEC("uprobe") int on_work(void *ctx) { long n = 1; bpf_ringbuf_output(&out, &n, 8, 0); return 0; }
char LICENSE[] SEC("license") = "GPL";
"""


@pytest.fixture
def tracer(compile_bpf):
    def words(name, program):
        return {
            "probe": ["probe", "-x", program, "work i"],
            "run": ["run", compile_bpf(OBJECT), "--attach", f"on_work=uprobe/{program}:work"],
        }[name]

    return words


def until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def full_pipe(stack):
    """Both ends of a pipe that takes no more."""
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    return stack.enter_context(open(reading, "rb")), stack.enter_context(open(writing, "wb"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("probe", ["--duration", "1"]),
        ("probe", ["--max-events", "3000"]),
        ("probe", []),
        ("run", ["--duration", "1"]),
        ("run", []),
    ],
)
def test_detaching_waits_for_no_reader(compile_native, tracer, tmp_path, name, options):
    program = tmp_path / "busy"
    program.write_bytes(compile_native(BUSY).read_bytes())
    program.chmod(0o755)
    with ExitStack() as stack:
        busy = stack.enter_context(subprocess.Popen([program], stdout=subprocess.PIPE))
        stack.callback(busy.kill)
        address = int(busy.stdout.readline(), 16)
        memory = stack.enter_context(open(f"/proc/{busy.pid}/mem", "rb", buffering=0))
        original = os.pread(memory.fileno(), 16, address)

        def is_attached():
            return os.pread(memory.fileno(), 16, address) != original

        reading, writing = full_pipe(stack)
        command = [*BPFLOAD, *tracer(name, program), *options, "-p", str(busy.pid)]
        bpfload = stack.enter_context(subprocess.Popen(command, stdout=writing, stderr=writing))
        stack.callback(bpfload.kill)
        writing.close()
        until(is_attached)
        if not options:
            until(lambda: "pipe_write" in Path(f"/proc/{bpfload.pid}/wchan").read_text())
            bpfload.send_signal(signal.SIGTERM)
        until(lambda: not is_attached())
        assert bpfload.poll() is None
        rows = reading.read().replace(b"bpfload: attached\n", b"").strip().splitlines()
        assert (bpfload.wait(), busy.poll()) == (0, None)
        assert len(rows) == 3000 if "--max-events" in options else rows


@pytest.mark.parametrize("name", ["probe", "run"])
def test_a_daemon_is_reported_and_can_be_followed(cli, compile_native, tracer, name):
    program = compile_native(DAEMON)
    command = [*tracer(name, program), "--json"]
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        left = cli(*command, "--", program, stdin=stdin, status=7)
    assert "1 process runs on" in left.stderr
    assert "--wait-all" in left.stderr
    assert [(row["kind"], row["reason"]) for row in left.rows()] == [("gap", "left_running")]

    followed = cli(*command, "--wait-all", "--", program, status=7)
    assert (len(followed.rows()), followed.rows("gap"), followed.stderr) == (10, [], "")


def test_a_gap_is_warned_of_after_the_last_result(compile_bpf, compile_native):
    """`run` prints its variables once it has detached, which is when the gap is found."""
    counter = compile_bpf(OBJECT + "long total;")
    daemon = compile_native(DAEMON)
    words = ["run", counter, "--attach", f"on_work=uprobe/{daemon}:work", "--", daemon]
    with subprocess.Popen(
        [*BPFLOAD, *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        result, warning = process.stdout.read().decode().splitlines()
    assert result == "total = 0"
    assert "1 process runs on, untraced" in warning
