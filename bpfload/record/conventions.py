"""What bpfload's recordings add to perf's format. docs/record.md promises all of it for ever."""

from __future__ import annotations

# An off-CPU sample's weight is its reason.
SLEEP, IO, PREEMPTED = 1, 2, 3
REASONS = {SLEEP: "sleep", IO: "io", PREEMPTED: "preempted"}

# Its address is its waker: pid << 32 | tid, 0 for none, or one of these.
INTERRUPT, OUTSIDER = 2**64 - 1, 2**64 - 2
WAKERS = {INTERRUPT: "[interrupt]", OUTSIDER: "[other pid namespace]"}

# An off-CPU sample with no call chain stands for time whose stack was lost.
LOST_STACK = "[lost stack]"

# A software event named like this holds a program's hits, with the arguments as JSON in raw.
HIT_PREFIX = "perf_bpf_probe:"
