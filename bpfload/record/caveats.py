"""Tells the user whatever a recording lacks, and the setting that would mend it."""

from __future__ import annotations

import warnings

from bpfload.errors import BpfWarning
from bpfload.events.sampling import Subject
from bpfload.host import cpus, processes
from bpfload.record.options import LARGEST_STACK_SIZE, Options
from bpfload.record.sources import Sources


class Caveats:
    def __init__(self) -> None:
        self.unwound = self.too_deep = self.throttled = 0
        self._cpus = set(cpus.online())

    def about_start(self, subject: Subject, sources: Sources) -> None:
        if subject.pid is None and processes.in_pid_namespace():
            _warn("tasks outside this pid namespace will have the pid 0, and no names")
        if doubtful := set().union(*(rings.doubtful for rings in sources.all)):
            _warn(f"{len(doubtful)} tasks began while bpfload attached, and may go unrecorded")

    def check_cpus(self) -> None:
        online = set(cpus.online())
        for cpu in sorted(online - self._cpus):
            _warn(f"CPU {cpu} has come online, and what runs there may go unrecorded")
        self._cpus = online

    def about_end(self, lost: int, sources: Sources, options: Options) -> None:
        if lost and sources.cramped:
            cause = "the limit on locked memory made the buffers small"
            _warn(f"{lost} records were lost, as {cause}: raise `ulimit -l`, or lower -F")
        elif lost:
            _warn(f"{lost} records were lost: raise --mmap-pages, or lower -F")
        if self.throttled:
            cause = f"the kernel paused sampling {self.throttled} times, so totals are too low"
            _warn(f"{cause}: stay well below kernel.perf_event_max_sample_rate")
        if self.too_deep > self.unwound // 100:
            remedy = f"--call-graph dwarf,{min(2 * options.stack_size, LARGEST_STACK_SIZE)}"
            message = f"{self.too_deep} of {self.unwound} stacks lack their outermost frames"
            _warn(f"{message}, which lay beyond the copy: try {remedy}")


def _warn(message: str) -> None:
    warnings.warn(message, BpfWarning, 2)
