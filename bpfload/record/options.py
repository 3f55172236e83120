"""What to record: the defaults, and the checks that the command and Python share."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal

from bpfload.errors import CommandLineError, UsageError
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.api import Source

CallGraph = Literal["fp", "dwarf"]

OUTPUT, FREQUENCY = "perf.data", 999
STACK_SIZE, LARGEST_STACK_SIZE = 16384, 65528
OFF_CPU_THRESHOLD, OFF_CPU_STACKS, OFF_CPU_TASKS = 0.5, 4096, 16384
_COUNTS = ("frequency", "period", "stack_size", "off_cpu_stacks", "off_cpu_tasks", "buffer_size")
_OBJECTS = ".o", ".c", ".py"
_OUTPUT_EVENT = re.compile(r"bpf-output(?:/(?:[^/]*,)?name=([^,/]+)[^/]*/|/[^/]*/)?")


class RecordOptions(NamedTuple):
    """These are a Recorder's options, and it documents each."""

    output: str
    # perf's names. None stands for cycles where there is a PMU, and else cpu-clock.
    sampled: tuple[str | None, ...]
    frequency: int | None
    period: int | None
    call_graph: CallGraph | None
    stack_size: int
    off_cpu: bool
    off_cpu_threshold: float
    off_cpu_stacks: int
    off_cpu_tasks: int
    buffer_size: int | None
    kallsyms: bytes | None
    cache: bool
    guard: bool
    python: bool

    @property
    def samples_python(self) -> bool:
        return bool(self.python and self.call_graph and self.sampled)

    @property
    def threshold_ns(self) -> int:
        return round(self.off_cpu_threshold * 1e9)

    def checked(self) -> RecordOptions:
        """Refuse what cannot be recorded, and round the sizes up to what the kernel takes."""
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 0 < value < 1 << 44):
                raise CommandLineError(f"{name} cannot be {value!r}", remedy="a positive integer")
        if self.frequency and self.period:
            raise CommandLineError("frequency and period contradict each other", remedy="give one")
        if self.call_graph not in (None, "fp", "dwarf"):
            raise CommandLineError(f"call_graph cannot be {self.call_graph!r}", "", "fp or dwarf")
        if self.stack_size > LARGEST_STACK_SIZE:
            what = f"cannot copy {self.stack_size} bytes of the stack"
            raise CommandLineError(what, remedy=f"{LARGEST_STACK_SIZE} at most")
        if not 0 <= self.off_cpu_threshold < 1e9:
            raise CommandLineError("the off-CPU threshold must be a time, from 0 up")
        if self.off_cpu and not self.guard:
            what = "--no-guard would record every task's waits"
            raise CommandLineError(what, remedy="-a (system_wide=True) does that")
        if self.output == "-":
            raise CommandLineError("a recording cannot go to a pipe", remedy="-o FILE")
        size = self.buffer_size and max(mmap.PAGESIZE, 1 << (self.buffer_size - 1).bit_length())
        return self._replace(stack_size=self.stack_size + -self.stack_size % 8, buffer_size=size)


def read_kallsyms(path: str | os.PathLike[str] | None) -> bytes | None:
    """Read the file that --kallsyms names, if any. It may be /proc's, which has no size."""
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            return file.read(1 << 28)
    except OSError as error:
        raise UsageError(f"cannot read {os.fspath(path)}", error.strerror or "") from None


def sort_events(
    events: Source | Collection[Source],
) -> tuple[list[str | None], list[str], Source | None]:
    """Give the events to sample, the names given to bpf-output events, and the object."""
    sampled: list[str | None] = []
    outputs, sources = list[str](), list["Source"]()
    handlers: list[Callable[..., object]] = []
    # An ObjectSpec is a named tuple, so only a plain collection counts as several.
    is_several = type(events) in (list, tuple, set, frozenset)
    for event in events if is_several else [events]:  # type: ignore[union-attr]
        if isinstance(event, str) and (output := _OUTPUT_EVENT.fullmatch(event)):
            outputs.append(output[1] or "bpf-output")
        elif isinstance(event, str) and "/" not in event and not event.endswith(_OBJECTS):
            sampled += event.split(",")
        elif callable(event):
            handlers.append(event)
        else:
            sources.append(event)  # type: ignore[arg-type]
    sources += [handlers] if handlers else []
    if len(sources) > 1:
        raise CommandLineError("-e takes one object", remedy="`bpfload link` joins several")
    return sampled, outputs, sources[0] if sources else None
