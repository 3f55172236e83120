"""Tells the user whatever a recording lacks, and the setting that would mend it."""

from __future__ import annotations

import warnings

from bpfload import proc
from bpfload.errors import BpfWarning
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.events.sampling import Subject
from bpfload.kernel.host import cpus
from bpfload.record import conventions
from bpfload.record.options import LARGEST_STACK_SIZE, RecordOptions
from bpfload.record.sources import Sources


class Caveats:
    """These are a recording's faults. `gaps` go into the file, so that its readers are told too."""

    def __init__(self) -> None:
        self.unwound = self.too_deep = self.narrow = self.cut_python = self.throttled = 0
        self.late_python = self.skipped = 0
        self.privileged: dict[str, None] = {}  # programs at whose start the kernel ended sampling
        self.gaps: list[Gap] = []
        self._untold: list[str] = []
        self._cpus = set(cpus.online())

    def about_start(self, subject: Subject, sources: Sources, options: RecordOptions) -> None:
        if subject.pid is None and proc.in_pid_namespace():
            self.note("tasks outside this pid namespace will have the pid 0, and no names")
        if options.off_cpu and not subject.held and proc.in_pid_namespace():
            message = "in a pid namespace, waits that began before the recording are not counted"
            self.add("open_waits", f"{message}: record from outside it")
        if doubtful := set().union(*(rings.doubtful for rings in sources.all)):
            message = f"{len(doubtful)} tasks began while bpfload attached, and may go unrecorded"
            self.add("new_tasks", message)

    def check_cpus(self) -> None:
        online = set(cpus.online())
        for cpu in sorted(online - self._cpus):
            message = f"CPU {cpu} has come online, and what runs there may go unrecorded"
            self.add("new_cpu", message)
        self._cpus = online

    def about_end(self, lost: int, sources: Sources, options: RecordOptions) -> None:
        if lost and sources.cramped:
            cause = "the limit on locked memory made the buffers small"
            self.note(f"{lost} records were lost, as {cause}: raise `ulimit -l`, or lower -F")
        elif lost:
            self.note(f"{lost} records were lost: raise --mmap-pages, or lower -F")
        if self.throttled:
            self.note(conventions.throttling(self.throttled))  # the file has records of it
        if self.narrow:
            message = f"{self.narrow} stacks of 32-bit programs lack their callers"
            self.add("short_stacks", f"{message}: use --call-graph fp")
        if self.cut_python > self.unwound // 100:
            message = f"{self.cut_python} stacks lack their outermost Python frames"
            self.add("short_stacks", f"{message}: the walk ends after 1024")
        if self.late_python:
            message = f"{self.late_python} samples lack their Python frames"
            cause = "they were taken before bpfload saw that an interpreter had started"
            self.add("no_python", f"{message}: {cause}", self.late_python)
        if self.skipped:
            message = f"the kernel skipped about {self.skipped} samples"
            cause = "with Python frames, it takes none inside BPF programs and calls on BPF maps"
            self.add("skipped_samples", f"{message}: {cause}; --no-python keeps them", self.skipped)
        if self.privileged:
            names = ", ".join(list(self.privileged)[:5])
            message = f"the kernel ended the sampling of {names}, which changed its privileges"
            self.add("privileged", f"{message} as it started: use -a or --cgroup")
        if self.too_deep > self.unwound // 100:
            remedy = f"--call-graph dwarf,{min(2 * options.stack_size, LARGEST_STACK_SIZE)}"
            message = f"{self.too_deep} of {self.unwound} stacks lack their outermost frames"
            self.add("short_stacks", f"{message}, which lay beyond the copy: try {remedy}")

    def add(self, kind: str, message: str, count: int | None = None) -> None:
        """Note a gap, which goes into the file too."""
        self.gaps.append(Gap(kind, message, count))
        self.note(message)

    def note(self, message: str) -> None:
        self._untold.append(message)

    def tell(self) -> None:
        """Warn of what has been noted. The caller's filter may turn a warning into an error."""
        while self._untold:
            warnings.warn(self._untold.pop(0), BpfWarning, stacklevel=2)
