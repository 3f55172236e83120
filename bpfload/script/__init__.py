"""Write a tracer in Python, with handlers compiled to BPF. See docs/reference/scripts.md."""

from bpfload.script.decorators import at_end, at_event, at_interval, at_start, on
from bpfload.script.maps import Counter, Hash, Histogram, Programs, Stats
from bpfload.script.vocabulary import (
    Stack,
    address,
    augment,
    cast,
    emit,
    formatted,
    is_system_wide,
    is_traced,
    kernel_stack,
    now,
    pid_of,
    sizeof,
    stop,
    string,
    tail_call,
    task,
    user_stack,
)

__all__ = [
    "Counter", "Hash", "Histogram", "Programs", "Stack", "Stats", "address", "at_end", "at_event",
    "at_interval", "at_start", "augment", "cast", "emit", "formatted", "is_system_wide",
    "is_traced", "kernel_stack", "now", "on", "pid_of", "sizeof", "stop", "string", "tail_call",
    "task", "user_stack",
]  # fmt: skip
