"""What a tracer costs the processes that it does not trace."""

import re
import subprocess

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, call, compile_bpf, compile_native
from benchmarks.peers import linked_to_libbpf, mount_tracing, strace
from benchmarks.uprobe_sites import SUM

ALONE = "no tracer"
SAW_THE_OPEN = "/the/traced/copy|ENOENT"
# What the kernel takes from every process as soon as anything is at these tracepoints.
EMPTY_PROGRAMS = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
SEC("raw_tp/sys_enter") int enter(void *ctx) { return 0; }
SEC("raw_tp/sys_exit") int leave(void *ctx) { return 0; }
"""
OPENS = "tracepoint:syscalls:sys_enter_openat /pid == cpid/ { print(str(args->filename)); }"


def beside(tracer, bystander):
    """Time the bystander while the tracer's own command waits, and give what the tracer printed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(tracer, text=True, **pipes) as tracing:
        assert any(line.endswith("running\n") for line in tracing.stdout)
        nanoseconds = float(subprocess.check_output(bystander))
        tracing.stdin.close()
        printed = tracing.stdout.read()
    assert tracing.returncode == 0, printed
    return nanoseconds, printed


def rows(scale, scratch):
    program = compile_native("inputs/bystander.c")

    def contestants(work, tracers, figures):
        def contestant(name, words, expected):
            def check(outcome):
                nanoseconds, printed = outcome.answer
                assert not expected or re.search(expected, printed), printed
                return figures(nanoseconds)

            return Contestant(name, call(beside, words, [program, *map(str, work)]), check)

        return [contestant(name, *rest) for name, rest in tracers.items()]

    mount_tracing()
    chosen, alone = ["-e", "openat", "--", program], {ALONE: ([program], None)}
    calls = 500_000 * scale
    tracers = {
        "bpfload": ([BPFLOAD, "trace", *chosen], SAW_THE_OPEN),
        "strace": ([strace(), "-f", "--seccomp-bpf", *chosen], SAW_THE_OPEN),
        "perf trace": (["perf", "trace", *chosen], SAW_THE_OPEN),
        "bpftrace": (["bpftrace", "-e", OPENS, "-c", program], SAW_THE_OPEN),
        "empty programs": ([BPFLOAD, "run", compile_bpf(EMPTY_PROGRAMS), "--", program], None),
    }
    yield Row(
        f"{calls:,} calls of write, while another process's openat is traced",
        contestants(["calls", calls], tracers | alone, lambda ns: {"ns/call": ns}),
        [Goal("ns/call", ALONE, at_most=1.05)],
        turns=3,
        warm_up=False,
    )
    calls, summing = 50_000 * scale, compile_bpf(SUM % ("uprobe", "BPF_KPROBE(sum, long n)"))
    script = f"uprobe:{program}:handle /pid == cpid/ {{ print(arg0); }}"
    libbpf = linked_to_libbpf("inputs/libbpf_uprobes.c")
    tracers = {
        "bpfload": ([BPFLOAD, "probe", "-x", program, "handle n", "--", program], "n=4242"),
        "libbpf": ([libbpf, summing, program, "handle"], "total 4242"),
        "bpftrace": (["bpftrace", "-e", script, "-c", program], "4242"),
    }
    yield Row(
        f"{calls:,} calls of a function that is probed in another process",
        # The call itself takes a nanosecond or two, and a breakpoint hundreds or thousands.
        contestants(["function", calls], tracers | alone, lambda ns: {"µs/call": ns // 10 / 100}),
        [Goal("µs/call", None, at_most=0.01)],
        turns=3,
        warm_up=False,
    )
