"""What bpfload's recordings add to perf's format. docs/reference/perf-data.md promises it."""

from __future__ import annotations

from bpfload.perfdata.samples import CONTEXT_USER

# An off-CPU sample's weight is its reason.
SLEEP, IO, PREEMPTED = 1, 2, 3
REASONS = {SLEEP: "sleep", IO: "io", PREEMPTED: "preempted"}

# Its address is its waker: pid << 32 | tid, 0 for none, or one of these.
INTERRUPT, OUTSIDER = 2**64 - 1, 2**64 - 2
WAKERS = {INTERRUPT: "[interrupt]", OUTSIDER: "[other pid namespace]"}

# An off-CPU sample with no call chain stands for time whose stack was lost.
LOST_STACK = "[lost stack]"
# One with this call chain is a wait of a task that is exiting, and whose stack is gone already.
EXITING, EXITING_CHAIN = "[exiting]", (CONTEXT_USER, 1)

# A software event named like this holds a program's hits, with the arguments as JSON in raw.
HIT_PREFIX = "perf_bpf_probe:"
# This one holds a script's events, with their fields likewise.
EMITTED_EVENT = HIT_PREFIX + "emit"
# In that JSON, this key lists the arguments of which only the start is there.
TRUNCATED = "$truncated"


def throttling(count: int) -> str:
    cause = f"the kernel paused sampling {count} times, so totals are too low"
    return f"{cause}: stay well below kernel.perf_event_max_sample_rate"
