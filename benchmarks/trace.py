"""`bpfload trace` on a million calls, beside perf trace and strace."""

import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row, compile_bpf
from benchmarks.peers import mount_tracing, strace

OWN_TIME, LOST = "dd's own s", "lines lost"
# perf gets a ring as large as ours. `perf trace` is woken for each event, which is most of its
# cost. So its cheapest way to the same lines is to record first.
PERF_TRACE = ["perf", "trace", "-m", "32M"]
PERF_IN_TWO_STEPS = """
log=$2; shift 3
perf trace record -q -m 32M --no-buildid -o calls.data -- "$@" && perf trace -i calls.data -o "$log"
"""
BPFTRACE_SUMS = """
tracepoint:raw_syscalls:sys_enter /pid == cpid/ { @start[tid] = nsecs; }
tracepoint:raw_syscalls:sys_exit /@start[tid]/ { @ns[args->id] = stats(nsecs - @start[tid]); }
"""
IN_ENGLISH = {"LC_ALL": "C"}
# The least that any tracer must do to time a call.
CLOCK_ONLY = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
__u64 entered, spent;
SEC("raw_tp/sys_enter") int enter(void *ctx) { entered = bpf_ktime_get_ns(); return 0; }
SEC("raw_tp/sys_exit") int leave(void *ctx) { spent += bpf_ktime_get_ns() - entered; return 0; }
"""


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    blocks, log = 500_000 * scale, scratch / "calls.log"
    command = ["dd", "if=/dev/zero", "of=/dev/null", "bs=1", f"count={blocks}"]

    def copied(outcome: Outcome) -> dict[str, float]:
        assert f"{blocks}+0 records out" in outcome.stderr
        return {OWN_TIME: float(re.search(r"copied, ([\d.]+) s", outcome.stderr)[1])}

    def lines_lost(outcome: Outcome) -> dict[str, float]:
        # Every tool ends the line of one of dd's own reads or writes in the same way.
        with log.open("rb") as lines:
            seen = sum(line.endswith(b"= 1\n") for line in lines)
        assert seen > blocks // 2
        return {**copied(outcome), LOST: max(2 * blocks - seen, 0)}

    def losses_told(outcome: Outcome) -> dict[str, float]:
        figures = lines_lost(outcome)
        assert not figures[LOST] or "lost" in outcome.stderr
        return figures

    def opens_shown(outcome: Outcome) -> dict[str, float]:
        lines = log.read_text().splitlines()
        assert sum("openat(" in line for line in lines) >= 3
        assert not any("write(" in line for line in lines)
        return copied(outcome)

    def summed(pattern: str, share: float = 1):
        def check(outcome: Outcome) -> dict[str, float]:
            seen = int(re.search(pattern, log.read_text(), re.M)[1])
            assert seen >= share * blocks
            return {**copied(outcome), "writes not counted": max(blocks - seen, 0)}

        return check

    def contestant(name: str, words: list[str], check, turns: int | None = None) -> Contestant:
        argv = [*words, "-o", log, "--", *command]
        return Contestant(name, argv, check, lambda: log.unlink(missing_ok=True), IN_ENGLISH, turns)

    mount_tracing()
    bare, writes = Contestant("untraced", command, copied, None, IN_ENGLISH), r"^ +write +(\d+)"
    clock = [BPFLOAD, "run", compile_bpf(CLOCK_ONLY), "--", *command]
    clock_only = Contestant("clock only", clock, copied, None, IN_ENGLISH)
    yield Row(
        f"Trace {2 * blocks:,} calls to a file",
        [
            contestant("bpfload", [BPFLOAD, "trace"], losses_told),
            contestant("perf trace", PERF_TRACE, lines_lost, turns=1),
            contestant("perf, in two steps", ["sh", "-c", PERF_IN_TWO_STEPS, "sh"], lines_lost, 2),
            contestant("strace", [strace()], lines_lost, turns=1),
            clock_only,
            bare,
        ],
        [
            Goal(LOST, None, at_most=0),
            Goal(OWN_TIME, "clock only", at_most=1.4),
            Goal("wall", "perf trace", at_most=1 / 8),
        ],
    )
    sums = [
        "bpftrace",
        "-o",
        log,
        "-e",
        BPFTRACE_SUMS,
        "-c",
        " ".join([shutil.which("dd"), *command[1:]]),
    ]
    write = {"x86_64": 1, "aarch64": 64}[platform.machine()]
    yield Row(
        f"Sum {2 * blocks:,} calls",
        [
            contestant("bpfload", [BPFLOAD, "trace", "-s"], summed(writes)),
            contestant("perf trace", [*PERF_TRACE, "-s"], summed(writes, 0.25), turns=1),
            Contestant(
                "bpftrace", sums, summed(rf"^@ns\[{write}\]: count (\d+)"), None, IN_ENGLISH
            ),
        ],
        [Goal("wall", "perf trace", at_most=1 / 12)],
        turns=3,
    )
    chosen = ["-e", "openat"]
    yield Row(
        f"Trace only openat, among {2 * blocks:,} other calls",
        [
            contestant("bpfload", [BPFLOAD, "trace", *chosen], opens_shown),
            contestant("strace", [strace(), "-f", "--seccomp-bpf", *chosen], opens_shown),
            contestant("perf trace", ["perf", "trace", *chosen], opens_shown, turns=2),
            bare,
        ],
        [Goal(OWN_TIME, "strace", at_most=1.0)],
    )
