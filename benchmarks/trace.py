"""`bpfload trace` on a million calls, beside perf trace and strace."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row, compile_bpf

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
        return {"dd's own s": float(re.search(r"copied, ([\d.]+) s", outcome.stderr)[1])}

    def lines_lost(outcome: Outcome) -> dict[str, float]:
        # Every tool ends the line of one of dd's own reads or writes in the same way.
        with log.open("rb") as lines:
            seen = sum(line.endswith(b"= 1\n") for line in lines)
        assert seen > blocks // 2
        return {**copied(outcome), "lines lost": max(2 * blocks - seen, 0)}

    def none_lost(outcome: Outcome) -> dict[str, float]:
        figures = lines_lost(outcome)
        assert not figures["lines lost"]
        assert "lost" not in outcome.stderr
        return figures

    def summed(pattern: str, share: float = 1):
        def check(outcome: Outcome) -> dict[str, float]:
            seen = int(re.search(pattern, log.read_text(), re.M)[1])
            assert seen >= share * blocks
            return {**copied(outcome), "writes not counted": max(blocks - seen, 0)}

        return check

    def contestant(name: str, words: list[str], check, turns: int | None = None) -> Contestant:
        argv = [*words, "-o", log, "--", *command]
        return Contestant(name, argv, check, lambda: log.unlink(missing_ok=True), IN_ENGLISH, turns)

    bare, writes = Contestant("untraced", command, copied, None, IN_ENGLISH), r"^ +write +(\d+)"
    yield Row(
        f"Trace {2 * blocks:,} calls to a file",
        [
            contestant("bpfload", [BPFLOAD, "trace"], none_lost),
            contestant("perf trace", ["perf", "trace"], lines_lost, turns=5),
            contestant("strace", ["strace"], lines_lost, turns=1),
            bare,
        ],
        [Goal("wall", "perf trace", at_most=1 / 8)],
    )
    yield Row(
        f"Sum {2 * blocks:,} calls",
        [
            contestant("bpfload", [BPFLOAD, "trace", "-s"], summed(writes)),
            contestant("perf trace", ["perf", "trace", "-s"], summed(writes, 0.25), turns=5),
            contestant("clock only", [BPFLOAD, "run", compile_bpf(CLOCK_ONLY)], copied),
            bare,
        ],
        [Goal("wall", "perf trace", at_most=1 / 12)],
    )
