"""Measures what the probes add to a call, by tracing one function of our own process."""

from __future__ import annotations

import os
import time

_CALLS, _ROUNDS = 20, 10


def subject(in_kernel: bool, syscall_prefix: str) -> str:
    """The function that `quickest_call_ns` calls."""
    return f"{syscall_prefix}getppid" if in_kernel else "getppid"


def quickest_call_ns() -> float:
    """The quickest round is the one that nothing else disturbed."""
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_CALLS):
            os.getppid()
        rounds.append(time.perf_counter_ns() - start)
    return min(rounds) / _CALLS
