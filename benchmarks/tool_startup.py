"""Start opensnoop, run a command that opens one file, and exit."""

import re
import time

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native
from benchmarks.peers import mount_tracing

OPEN_ONCE = r"""
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
int main(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	fprintf(stderr, "running at %f\n", now.tv_sec + now.tv_nsec / 1e9);
	return open("/dev/zero", O_RDONLY) < 0;
}
"""
# As much as bpftrace's own opensnoop traces, for one process. Ours has openat2 and creat as well.
BPFTRACE = r"""
tracepoint:syscalls:sys_enter_open, tracepoint:syscalls:sys_enter_openat /pid == cpid/ {
    @path[tid] = args->filename;
}
tracepoint:syscalls:sys_exit_open, tracepoint:syscalls:sys_exit_openat /@path[tid]/ {
    printf("%d %s %d %s\n", pid, comm, args->ret, str(@path[tid]));
    delete(@path[tid]);
}
"""


def rows(scale, scratch):
    command, starts = compile_native(OPEN_ONCE, name="open_once"), []

    def note_start():
        starts.append(time.monotonic())

    def saw_it(outcome):
        assert re.search(r"open_once .* /dev/zero$", outcome.stdout, re.MULTILINE), outcome
        running = float(re.search(r"running at (\S+)", outcome.stderr)[1])
        return {"ms to trace": 1000 * (running - starts[-1])}

    mount_tracing()
    commands = {
        "bpfload": [BPFLOAD, "tools", "opensnoop", "--", command],
        "bpftrace": ["bpftrace", "-e", BPFTRACE, "-c", command],
    }
    yield Row(
        "Start opensnoop, trace one command, exit",
        [Contestant(name, words, saw_it, note_start) for name, words in commands.items()],
        [Goal(figure, "bpftrace", 1.0) for figure in ("ms to trace", "wall", "cpu")],
        turns=9,
    )
