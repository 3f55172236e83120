"""What a call costs in `calls`, beside uftrace, which patches a program as it starts it."""

import re
import subprocess

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native


def rows(scale, scratch):
    hits, trees, data = 20_000 * scale, scratch / "trees.txt", scratch / "uftrace.data"
    flags = f"-DHITS={hits}", "-fpatchable-function-entry=5"
    program = compile_native("inputs/hit_loop.c", *flags)

    def checking(summary):
        def check(outcome):
            lost = hits - int(re.search(r"\b(\d+) +handle$", summary(), re.MULTILINE)[1])
            assert lost == 0 or (lost > 0 and "events were lost" in outcome.stderr)
            cost = float(re.search(r"^ns (\S+)", outcome.stdout, re.MULTILINE)[1])
            return {"ns/hit": cost, "lost": lost}

        return check

    def report():
        return subprocess.check_output(["uftrace", "report", "-d", data], text=True)

    ours = [BPFLOAD, "calls", "-x", program, "handle", "-o", trees, "--", program]
    theirs = ["uftrace", "record", "-d", data, "-P", "handle", "--auto-args", program]
    yield Row(
        f"{hits:,} calls, each with its arguments, result and time",
        [
            Contestant("bpfload", ours, checking(trees.read_text)),
            Contestant("uftrace", theirs, checking(report)),
        ],
        [Goal("lost", None, at_most=0)],
    )
