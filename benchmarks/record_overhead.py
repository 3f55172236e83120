"""What recording costs: the slowdown of the recorded program, and the recorder's own CPU time."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row, compile_native

SETTINGS = ("-F 999", "-F 999 --call-graph fp", "-F 999 --call-graph dwarf,8192")


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    program = [compile_native("inputs/profiled.c"), str(10_000 * scale)]
    cache = ["--buildid-dir", str(scratch / "cache")]

    def ran(outcome: Outcome) -> dict[str, float]:
        return {"program ms": float(outcome.stdout)}

    def sampled(outcome: Outcome) -> dict[str, float]:
        script = ["perf", *cache, "script", "-G", "-F", "ip,sym"]
        leaves = subprocess.check_output(script, cwd=scratch, text=True).split()
        assert leaves.count("compare") > 20, "the program's own function was not sampled"
        size = (scratch / "perf.data").stat().st_size
        return {**ran(outcome), "file MB": size / 1e6}

    for settings in SETTINGS:
        flags = ["-q", "-e", "cpu-clock", *settings.split(), "--", *program]
        own = {"PERF_BUILDID_DIR": cache[1]}
        yield Row(
            f"Record a CPU-bound program, {settings}",
            [
                Contestant("bpfload", [BPFLOAD, "record", *flags], sampled, environment=own),
                Contestant("perf", ["perf", *cache, "record", *flags], sampled),
                Contestant("unrecorded", program, ran),
            ],
            [Goal(figure, "perf", at_most=1.0) for figure in ("program ms", "wall", "cpu")],
        )
