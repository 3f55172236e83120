"""What recording Python frames takes from a program, beside py-spy with its native frames."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, HERE, Contestant, Goal, Outcome, Row

RATE, SECONDS = 999, 2
TAKEN = "% taken"
PY_SPY = str(Path(sys.executable).with_name("py-spy"))


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    seconds = SECONDS * scale
    program = [sys.executable, str(HERE / "inputs/interrupted.py"), str(seconds), "share"]

    unrecorded = [0.0]  # the share that the machine itself took, in this turn

    def contestant(name: str, prefix: str, folded: Callable[[], str] | None = None) -> Contestant:
        def check(_: Outcome) -> dict[str, float]:
            share = 100 * float((scratch / "share").read_text())
            if not prefix:
                unrecorded[:] = [share]
                return {"% in gaps": share}
            figures = {"% in gaps": share, TAKEN: share - unrecorded[0]}
            if folded:
                whole = (s for s in folded().splitlines() if "level_39" in s and "watch_clock" in s)
                figures["stacks"] = sum(int(stack.split()[-1]) for stack in whole)
                assert figures["stacks"], f"{name} has no stack with the program's functions"
            return figures

        words = [{"bpfload": BPFLOAD, "py-spy": PY_SPY}.get(w, w) for w in prefix.split()]
        cache = {"PERF_BUILDID_DIR": str(scratch / "cache")}
        return Contestant(name, [*words, *program], check, environment=cache)

    def our_stacks() -> str:
        lines = subprocess.check_output([BPFLOAD, "report", "--folded"], cwd=scratch, text=True)
        stacks = (line.rpartition(" ") for line in lines.splitlines())
        return "\n".join(f"{stack} {round(int(ns) * RATE / 1e9)}" for stack, _, ns in stacks)

    record = f"bpfload record -q -g -e cpu-clock -F {RATE}"
    spy = f"py-spy record --native --rate {RATE} --format raw -o stacks --"
    yield Row(
        f"Time taken from a Python program by {seconds} s of stacks at {RATE} Hz",
        [
            contestant("unrecorded", ""),
            contestant("bpfload", f"{record} --", our_stacks),
            contestant("py-spy", spy, (scratch / "stacks").read_text),
            contestant("native frames only", f"{record} --no-python --"),
        ],
        [Goal(TAKEN, None, 3.0, "bpfload"), Goal(TAKEN, "py-spy", 1.0, "bpfload")],
        turns=3,
        warm_up=False,
    )
