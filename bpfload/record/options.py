"""What to record."""

from __future__ import annotations

from typing import Literal, NamedTuple

DEFAULT_FREQUENCY = 999
DEFAULT_STACK_SIZE, LARGEST_STACK_SIZE = 16384, 65528


class RecordOptions(NamedTuple):
    output: str = "perf.data"
    # perf's names. None stands for cycles where there is a PMU, and else cpu-clock.
    sampled: tuple[str | None, ...] = (None,)
    frequency: int = DEFAULT_FREQUENCY
    period: int = 0  # instead of a frequency
    call_graph: Literal["fp", "dwarf"] | None = None
    stack_size: int = DEFAULT_STACK_SIZE
    off_cpu: bool = False
    threshold_ns: int = 500_000_000
    most_stacks: int = 4096
    most_tasks: int = 16384
    ring_size: int = 0  # 0: as suits the rest
    kallsyms: bytes | None = None
    cache: bool = True
    command_line: tuple[str, ...] = ()
