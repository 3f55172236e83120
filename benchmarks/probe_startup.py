"""Start, probe one function of a program, and exit. A larger scale gives it more functions."""

import re
import time
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native
from benchmarks.peers import mount_tracing

FUNCTION = "__attribute__((noipa)) long %s(long arg) { return arg * 2; }\n"
MAIN = "int main(void) { return f(21) != 42; }\n"


def await_keepers():
    """Wait until the last run's keeper has freed its uprobes, as it would slow the next run."""
    mount_tracing()
    defined = Path("/sys/kernel/tracing/uprobe_events")
    deadline = time.monotonic() + 3
    while "bpfload_" in defined.read_text() and time.monotonic() < deadline:
        time.sleep(0.02)


def rows(scale, scratch):
    names = ["f", *(f"other_{number}" for number in range(100 * scale))]
    program = compile_native("".join(FUNCTION % name for name in names) + MAIN)
    script = f'uprobe:{program}:f /pid == cpid/ {{ printf("f arg=%ld\\n", args->arg); }}'
    commands = {
        "bpfload": [BPFLOAD, "probe", "-x", program, "f arg", "--", program],
        "bpftrace": ["bpftrace", "-e", script, "-c", program],
    }

    def saw_the_call(outcome):
        assert re.findall(r"f arg=(\d+)", outcome.stdout) == ["21"], outcome

    yield Row(
        "Start, probe one function of a program, exit",
        [Contestant(name, words, saw_the_call, await_keepers) for name, words in commands.items()],
        [Goal("wall", "bpftrace", 0.8)],
        turns=11,
    )
