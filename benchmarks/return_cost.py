"""What a histogram of a function's latency adds to each call."""

import json

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native
from benchmarks.moved_probe import call_cost

# The function, gcc's flags, what is special about it, and whether the goal holds for it.
CASES = [
    ("saves", [], "that calls another", True),
    ("saves", ["-fcf-protection"], "that starts with endbr64", True),
    ("saves", ["-DHANDLES_SIGNALS"], "where the kernel's return probe might do harm", False),
    (
        "saves",
        ["-DHANDLES_SIGNALS", "-fstack-protector-all"],
        "that has a stack protector, in such a program",
        False,
    ),
]
SCRIPT = """
uprobe:{0} /pid == cpid/ {{ @start[tid] = nsecs; }}
uretprobe:{0} {{
    $start = @start[tid];
    if ($start) {{ @latency = hist(nsecs - $start); delete(@start[tid]); }}
}}
"""


def rows(scale, scratch):
    calls = 20_000 * scale

    def checking(count):
        def check(outcome):
            lines = (line for line in outcome.stdout.splitlines() if line.startswith("{"))
            assert sum(map(count, map(json.loads, lines))) == calls
            return call_cost(outcome)

        return check

    for function, flags, about, has_goal in CASES:
        flags = [f"-DCALLS={calls}", "-fcf-protection=none", *flags]
        program = compile_native("inputs/call_loop.c", *flags)
        ours = [BPFLOAD, "probe", "--json", "-x", program, f"{function}%return"]
        ours += ["--hist", "$duration", "--", program, function]
        script = SCRIPT.format(f"{program}:{function}")
        peer = ["bpftrace", "-f", "json", "-e", script, "-c", f"{program} {function}"]
        yield Row(
            f"The latency of {calls:,} calls of a function {about}",
            [
                Contestant("bpfload", ours, checking(our_calls)),
                Contestant("bpftrace", peer, checking(their_calls)),
            ],
            [Goal("ns/call", "bpftrace", at_most=1.0)] if has_goal else [],
        )


def our_calls(row):
    return row["count"] if row["kind"] == "count" else 0


def their_calls(row):
    return sum(each["count"] for each in row["data"]["@latency"]) if row["type"] == "hist" else 0
