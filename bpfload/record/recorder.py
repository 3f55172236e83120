"""The profiler: it starts the events and programs, and drains them from a thread of its own."""

from __future__ import annotations

import atexit
import os
import select
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, cast

from bpfload.errors import BpfError, CommandLineError, KernelError, UsageError, VerifierError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.ending import left_running
from bpfload.kernel.events.sampling import Subject
from bpfload.kernel.linux.fd import Closeable, make_room
from bpfload.kernel.linux.refusals import CAP_BPF, privileges
from bpfload.kernel.output_file import Input, OutputFile, command_inputs
from bpfload.kernel.runtime.process import Command, Process
from bpfload.kernel.tracee import Path, scope_of
from bpfload.record import options as defaults
from bpfload.record.options import CallGraph, RecordOptions, read_kallsyms, sort_events
from bpfload.record.python_samples import starts_python
from bpfload.record.recording import Recording

if TYPE_CHECKING:
    from bpfload.api import Source
    from bpfload.api.script_session import ScriptSession
    from bpfload.kernel.session import Session
    from bpfload.planner.plan import Plan
    from bpfload.record.offcpu import Waits
    from bpfload.record.planning import RecordingPlan

_TARGET = ("btf", "vmlinux", "pid", "command")  # a plan's options that are not about its object
_POLL_MILLISECONDS = 100
# A record gets its time a moment before it appears in its ring.
_SETTLING_NS = 10**6


class Recorder(Closeable):
    """A recorder writes one perf.data file. `spawn`, `follow` or `attach` starts it.

    output             the file; one that exists moves to OUTPUT.old once recording has begun
    events             as for `-e`: events to sample, such as "page-faults", and at most one object
    frequency, period  samples a second, or events for each sample
    call_graph         "dwarf" or "fp", to record call chains
    stack_size         how many bytes of the stack to copy for unwinding
    python             with False, add no Python frames to call chains
    off_cpu            record where tasks wait, why, and who wakes them
    off_cpu_threshold  waits shorter than this many seconds are summed by stack
    off_cpu_stacks     how many sums the kernel keeps, with call_graph="fp"
    off_cpu_tasks      how many threads may wait at once
    buffer_size        of each CPU's buffer, in bytes
    kallsyms           a file in which to look for BPF trampolines and dispatchers
    cache              with False, keep no copies of the sampled files
    system_wide        record every process; or with `cgroup`, those in that folder
    guard              with False, the object's programs run for every task

    It also takes the options of `bpfload.plan` for the object, such as `constants`.
    """

    def __init__(
        self,
        output: Path = defaults.OUTPUT,
        *,
        events: Source | Collection[Source] = (),
        frequency: int | None = None,
        period: int | None = None,
        call_graph: CallGraph | None = None,
        stack_size: int = defaults.STACK_SIZE,
        python: bool = True,
        off_cpu: bool = False,
        off_cpu_threshold: float = defaults.OFF_CPU_THRESHOLD,
        off_cpu_stacks: int = defaults.OFF_CPU_STACKS,
        off_cpu_tasks: int = defaults.OFF_CPU_TASKS,
        buffer_size: int | None = None,
        kallsyms: Path | None = None,
        cache: bool = True,
        system_wide: bool = False,
        cgroup: Path | None = None,
        guard: bool = True,
        **plan_options: Any,
    ) -> None:
        self._scope, self._cgroup = scope_of(system_wide, cgroup), cgroup
        sampled, output_names, source = sort_events(events)
        if not sampled and (frequency or period or source is None):
            sampled = [None]
        options = RecordOptions(
            os.fspath(output), tuple(sampled), frequency, period, call_graph, stack_size,
            off_cpu, off_cpu_threshold, off_cpu_stacks, off_cpu_tasks, buffer_size,
            read_kallsyms(kallsyms), cache, guard, python,
        ).checked()  # fmt: skip
        self._inputs = _inputs(source, kallsyms, plan_options)
        self._process: Process | None = None
        self._session: Session | None = None
        self._script: ScriptSession | None = None  # that session, if it is a script's
        self._waits: Waits | None = None
        self._is_used = self._outlasts = False
        self._detached_at, self._detaching = 0, threading.Lock()
        self._draining = threading.Lock()
        self._finished: threading.Event | None = None  # None until recording has begun
        self._failure: BaseException | None = None
        self._plan: Plan | None = None
        self._planned: RecordingPlan | None = None  # that plan, unless it has only the sampler
        unusable = [name for name, value in plan_options.items() if value and name not in _TARGET]
        if source is None and unusable:
            cause = "a recording has no such option, unless one of its events is an object"
            raise CommandLineError(f"cannot use {unusable[0]}", cause)
        self._needs_programs = source is not None or off_cpu
        walks = options.samples_python and privileges().has(CAP_BPF)
        if self._needs_programs or (walks and any(map(plan_options.get, ("btf", "vmlinux")))):
            from bpfload.record.planning import plan_recording

            scope = self._scope if guard and self._needs_programs else "all"
            self._planned = plan_recording(source, options, scope, output_names, **plan_options)
            self._plan = self._planned.plan
        elif walks:
            from bpfload.record.sampler import sampler_plan

            self._plan = sampler_plan(options)
        self._owned = ExitStack()
        self._recording = self._owned.enter_context(closing(Recording(options)))

    @property
    def plan(self) -> Plan | None:
        """The plan of the BPF programs that the recording needs, if it needs any."""
        return self._plan

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        """Run a command, recorded from its execve on. The options are those of `Session.spawn`."""
        folder = options.get("cwd") or ""
        inputs = [
            (path if isinstance(path, int) else os.path.join(folder, path), role)
            for path, role in command_inputs(argv)
        ]
        with self._starting(inputs) as file:
            if self._session:
                command = self._session.hold(argv, inherit=inherit, **options)
            else:
                command = self._owned.enter_context(Command(argv, **options))
            can_walk = self._recording.sources.python is not None
            is_python = can_walk and starts_python(argv, options.get("env"), folder or None)
            self._watch(file, command, Subject(command.pid, inherit, held=True), is_python)
            command.release()
        return command

    def follow(self, pid: int, *, inherit: bool = True) -> Process:
        """Record a running process, its threads and, with `inherit`, its descendants."""
        with self._starting() as file:
            if self._session:
                process = self._session.follow(pid, inherit=inherit)
            else:
                process = self._owned.enter_context(Process(pid))
            self._watch(file, process, Subject(pid, inherit))
        return process

    def attach(self) -> None:
        """Start a recorder that is `system_wide`, or has a `cgroup`."""
        if self._scope == "process":
            remedy = "spawn(command) or follow(pid); or Recorder(system_wide=True)"
            raise UsageError("nothing would be recorded", "no process is in scope", remedy)
        with self._starting() as file:
            if self._session:
                self._session.attach()
            self._watch(file, None, Subject())

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait until the recording has ended and its file is complete, or for `timeout` seconds.

        Gives the process's status as `Session.wait` does, and None while either goes on.
        """
        if not self._finished:
            raise UsageError("nothing is being recorded", remedy="spawn, follow or attach first")
        if not self._finished.wait(timeout):
            return None
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        return self._process.returncode if self._process else None

    def stop(self) -> None:
        """Record no more, and complete the file. Any thread may call this."""
        if self._finished:
            try:
                self._detach()
            finally:
                self.wait()

    def survivors(self) -> list[int]:
        """Give the pids of the recorded descendants that still run, also after `stop`."""
        with self._draining:
            return self._recording.survivors()

    def outlast_descendants(self) -> None:
        """Go on until every recorded descendant has ended too. Call it before starting."""
        self._outlasts = True

    @property
    def samples(self) -> int:
        """How many samples the file has so far."""
        return self._recording.sample_count

    @property
    def size(self) -> int:
        """How many bytes the file has so far."""
        return self._recording.size

    @property
    def lost(self) -> int:
        """How many records found no room in a buffer."""
        return self._recording.lost

    @property
    def gaps(self) -> list[Gap]:
        """What else the recording lacks, once it has ended. The file keeps these too."""
        return self._recording.caveats.gaps

    def close(self) -> None:
        """Complete the file, and free everything. A recorded process runs on."""
        self._is_used = True
        with self._owned:
            self.stop()

    @contextmanager
    def _starting(self, inputs: Collection[Input] = ()) -> Iterator[OutputFile]:
        """The old file is replaced only if the block succeeds. If not, the recorder is closed."""
        if self._is_used:
            raise UsageError("a recorder makes one recording", remedy="make another")
        self._is_used, finished, order = True, threading.Event(), SimpleQueue[bool]()
        with ExitStack() as undo:
            undo.callback(self.close)
            file = OutputFile(
                self._recording.options.output, [*self._inputs, *inputs], keep_old=True
            )
            self._owned.callback(file.close)
            self._load()
            try:
                threading.Thread(target=self._run, args=(order, finished), daemon=True).start()
            except RuntimeError:
                raise KernelError("cannot start a thread", remedy="a higher `ulimit -u`") from None
            undo.callback(order.put, False)
            yield file
            file.begin()
            undo.pop_all()
        self._finished, owner = finished, os.getpid()
        order.put(True)

        def close_forgotten() -> None:
            if os.getpid() == owner:  # a forked child must leave the file alone
                self.close()

        self._owned.callback(atexit.unregister, atexit.register(close_forgotten))

    def _load(self) -> None:
        make_room(sys.maxsize)  # each large binary is mapped, and holds a descriptor
        recording, planned = self._recording, self._planned
        session = self._loaded(self._plan) if self._plan else None
        recording.sources.map_rings(with_programs=self._needs_programs)
        if not session:
            if recording.options.samples_python:
                recording.follow_python(None)
            return
        from bpfload.record.sampler import connect_sampler

        connect_sampler(recording, session)
        if not (planned and self._needs_programs):  # there is nothing to attach
            return
        from bpfload.record.offcpu import Waits
        from bpfload.record.programs import connect_programs

        self._session = session
        self._script = cast("ScriptSession", session) if planned.plan.spec.script else None
        connect_programs(recording, session, planned)
        if recording.options.off_cpu:
            self._waits = Waits(recording, session.maps)

    def _loaded(self, plan: Plan) -> Session | None:
        """Where BPF is refused, as in many containers, sampling goes on without Python frames."""
        from bpfload.api import load

        try:
            cgroup = self._cgroup if plan.scope == "cgroup" else None
            return self._owned.enter_context(load(plan, cgroup=cgroup))
        except (KernelError, VerifierError):
            if self._needs_programs:
                raise
            return None

    def _watch(
        self, file: OutputFile, process: Process | None, subject: Subject, is_python: bool = False
    ) -> None:
        """`subject` is the process, which a wider scope overrides."""
        if self._cgroup:
            from bpfload.kernel.attach.network import open_cgroup

            folder = self._owned.enter_context(open_cgroup(self._cgroup))
            subject = Subject(cgroup_fd=folder.fileno())
        elif self._scope == "all":
            subject = Subject()
        self._process = process
        running = self._recording.start(file.fileno(), subject, is_python)
        if self._waits and self._session and running and self._scope != "all":
            from bpfload.record.python_sleepers import PythonSleepers

            with closing(PythonSleepers(self._session)) as sleepers:
                self._waits.adopt(running, sleepers.stack_of)
        if not subject.held:
            for rings in self._recording.sources.all:
                rings.enable(True)

    def _run(self, order: SimpleQueue[bool], finished: threading.Event) -> None:
        try:
            if order.get():
                try:
                    self._drain_until_end()
                finally:
                    has_exited = self._process is not None and self._process.poll() is not None
                    self._detach()
                self._finish(has_exited)
        except BaseException as error:
            self._failure = error
        finally:
            finished.set()

    def _drain_until_end(self) -> None:
        recording, waiter = self._recording, select.poll()
        for rings in recording.sources.all:
            for holder in rings.holders.values():
                waiter.register(holder, select.POLLIN)
        exit_fd, exited_at = self._process.fileno() if self._process else -1, None
        if self._process:
            waiter.register(exit_fd, select.POLLIN)
        while not self._detached_at:
            if exit_fd in dict(waiter.poll(_POLL_MILLISECONDS)):
                if not self._outlasts:
                    return
                waiter.unregister(exit_fd)
                exited_at = time.monotonic_ns()
            now = time.monotonic_ns() - _SETTLING_NS
            with self._draining:
                recording.drain(now)
                recording.adjust_twins()
            if self._script and not self._serve(self._script):
                return
            if exited_at and exited_at < now and not self.survivors():
                return
            if recording.round_is_over(now):
                self._end_round(now)
                recording.caveats.tell()

    def _serve(self, script: ScriptSession) -> bool:
        """A plain function that fails ends the recording, but must not spoil its file."""
        try:
            return script.serve()
        except (BpfError, BrokenPipeError, SystemExit) as error:
            self._failure = error
            return False

    def _end_round(self, now: int) -> None:
        if self._waits:
            self._waits.write_sums()
        self._recording.end_round(now)

    def _detach(self) -> None:
        with self._detaching:
            if not self._detached_at:
                self._recording.sources.verbatim.enable(False)
                try:
                    if self._session:
                        self._session.detach()
                finally:
                    self._detached_at = time.monotonic_ns()
                    for rings in self._recording.sources.all:
                        rings.enable(False)

    def _finish(self, has_exited: bool) -> None:
        with self._draining:
            self._recording.drain_all(self._detached_at)
        if self._session:
            self._recording.caveats.gaps += self._session.gaps  # it has warned of them
        if self._waits:
            self._waits.write_unfinished(self._detached_at)
        self._end_round(self._detached_at)
        if has_exited and not self._outlasts and (pids := self.survivors()):
            self._recording.caveats.add(*left_running(pids)[:2])
        self._recording.finish()
        if self._script:
            self._script.finish()
            self._script.serve()


def _inputs(source: Source | None, kallsyms: Path | None, options: dict[str, Any]) -> list[Input]:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    named = [
        (path.partition("/map:")[0], "the object"),
        (kallsyms, "the list of symbols"),
        (options.get("btf"), "the kernel's types"),
        (options.get("vmlinux"), "the kernel's debug info"),
    ]
    return [(path, role) for path, role in named if path]
