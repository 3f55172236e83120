"""Printing every hit of a tight loop, with a number and a string, to a file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row, compile_native
from benchmarks.peers import mount_tracing

PATHS = [b"/", b"/index.html", b"/static/logo.png", b"/api/users/4242"]
LOST, PIECE = "lost", 4 << 20
# bpftrace prints the same facts. It gets 128 MiB for each CPU, as it loses most hits with less.
TEXT = r'printf("%llu %s[%d] handle n=%ld path=\"%s\"\n", elapsed, comm, pid, arg0, str(arg1))'
BUFFERS = {"BPFTRACE_PERF_RB_PAGES": "32768"}
VALUES = re.compile(rb'(?:n=|"n": )(\d+)(?: path=\\?|, "path": )"([^"\\]*)')


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    mount_tracing()
    hits, file = 1_000_000 * scale, scratch / "hits"
    program = compile_native("inputs/flood.c", "-fcf-protection=none")

    def check(outcome: Outcome) -> dict[str, float]:
        """Every line is counted, and those at the start of each piece are read."""
        count = read = 0
        with file.open("rb") as lines:
            while piece := lines.read(PIECE) + lines.readline():
                count += piece.count(b"path")
                for number, path in VALUES.findall(piece[: piece.rfind(b"\n", 0, PIECE // 50)]):
                    assert int(number) < hits and path == PATHS[int(number) % 4]
                    read += 1
        assert 0 < read < count <= hits
        return {LOST: hits - count}

    def contestant(name: str, *command: str | Path) -> Contestant:
        return Contestant(name, command, check, lambda: file.unlink(missing_ok=True), BUFFERS)

    script = f"uprobe:{program}:handle /pid == cpid/ {{ {TEXT}; }}"
    for form, flags in (("text", []), ("json", ["--json"])):
        ours = [BPFLOAD, "probe", *flags, "-o", file, "-x", program, "handle n path"]
        theirs = ["bpftrace", "-f", form, "-B", "full", "-o", file, "-e", script]
        yield Row(
            f"Print {hits:,} hits of a tight loop as {form}",
            [
                contestant("bpfload", *ours, "--", program, str(hits)),
                contestant("bpftrace", *theirs, "-c", f"{program} {hits}"),
            ],
            [Goal(LOST, None, at_most=0), Goal("wall", "bpftrace", at_most=0.6)],
            turns=3,
            warm_up=False,
        )
