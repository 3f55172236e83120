"""What a probe adds to a call, by the instructions that start its function."""

import re

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native

# The function, gcc's flag, how it then starts, and the share of bpftrace's cost that is the goal.
CASES = [
    ("tests", "-fcf-protection=none", "test, je", 0.25),
    ("saves", "-fcf-protection", "endbr64, push", 0.25),
    ("saves", "-fcf-protection=none", "push, which needs no move", None),
    ("loads", "-fcf-protection=none", "a load, which no probe may pass", None),
]


def call_cost(outcome):
    return {"ns/call": float(re.search(r"^ns (\S+)", outcome.stdout, re.MULTILINE)[1])}


def rows(scale, scratch):
    calls = 20_000 * scale

    def check(outcome):
        assert re.search(rf"\b20\b.*\b{calls}\b|\b{calls} +20\b", outcome.stdout)
        return call_cost(outcome)

    for function, flag, start, most in CASES:
        program = compile_native("inputs/call_loop.c", f"-DCALLS={calls}", flag)
        ours = [BPFLOAD, "probe", "-x", program, function, "--by", "r->id", "--", program, function]
        script = (
            f"uprobe:{program}:{function} /pid == cpid/ {{ @[*uptr((int64 *)arg0)] = count(); }}"
        )
        peer = ["bpftrace", "-e", script, "-c", f"{program} {function}"]
        yield Row(
            f"Count {calls:,} calls by a member, in a function that starts with {start}",
            [Contestant("bpfload", ours, check), Contestant("bpftrace", peer, check)],
            [Goal("ns/call", "bpftrace", at_most=most)] if most else [],
            turns=3,
        )
