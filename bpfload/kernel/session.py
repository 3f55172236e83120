"""A plan, carried out: the one owner of every map, program, link, reader and held command."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from bpfload.asm.refs import CGROUP_TABLES
from bpfload.errors import BpfWarning, GapWarning, UsageError, within
from bpfload.formats.abi.bpf import AttachType, MapType
from bpfload.formats.btf.types import Type
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.attached import Attachments
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.lifetime import Lifetime
from bpfload.kernel.attach.loaded import LoadedPlans
from bpfload.kernel.attach.mishaps import take_mishaps
from bpfload.kernel.attach.scope import ProcessScope
from bpfload.kernel.attach.sites import LoadedSite, attach_all
from bpfload.kernel.attach.uprobes.probed import Audience
from bpfload.kernel.events import waiting
from bpfload.kernel.linux.fd import Closeable, Fd
from bpfload.kernel.runtime import pins
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.nested import ProgramArray
from bpfload.kernel.runtime.process import Command, Process
from bpfload.kernel.runtime.programs import Program
from bpfload.kernel.runtime.variables import Named, Variables
from bpfload.kernel.tracee import Path
from bpfload.planner.guard import CGROUP_ID, INHERITED, SCOPE_MAP
from bpfload.planner.plan import CALL_MAPS, METER, PYTHON_MAPS, Plan, PlannedProgram

if TYPE_CHECKING:
    from builtins import type as Class

    from bpfload.kernel.attach.budget import Budget
    from bpfload.kernel.attach.cgroup_scope import CgroupScope
    from bpfload.kernel.attach.link import Link
    from bpfload.kernel.attach.renewal import Renewal
    from bpfload.kernel.attach.semaphores import Semaphores
    from bpfload.kernel.events.reader import Reader


_GUARD_MAPS = (SCOPE_MAP, CGROUP_ID.name, INHERITED.name)
_HIDDEN = (*_GUARD_MAPS, METER, *CALL_MAPS, *PYTHON_MAPS, *CGROUP_TABLES.values())

# A session lives until it is closed, even if its owner forgets it: the collector would otherwise
# detach its programs and empty its PROG_ARRAYs at some random moment.
_OPEN: dict[Session, int] = {}  # with the process that made it


@atexit.register
def _close_forgotten() -> None:
    for session, owner in list(_OPEN.items()):
        if owner == os.getpid():
            session.close()


class Session(Closeable):
    """Creates the plan's maps and loads its programs. `spawn`, `follow` or `attach` starts them.

    `cgroup` is the folder that a plan with scope="cgroup" traces. `pin` is a folder for the maps.
    With `partial`, a site that the kernel refuses is skipped, and `sites` has its error.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        cgroup: Path | None = None,
        pin: Path | None = None,
        partial: bool = False,
    ) -> None:
        if (plan.scope == "cgroup") != (cgroup is not None):
            raise UsageError('a cgroup needs a plan with scope="cgroup", and such a plan a cgroup')
        self.plan, self._life = plan, Lifetime()
        self.gaps: list[Gap] = []  # whole once `detach` has returned
        self._gaps_told = 0
        self._lock = threading.RLock()  # held while links are opened or closed
        self._readers: dict[int, Reader] = {}  # by the map's id
        self._scope: ProcessScope | None = None
        self._inherit = True  # as the last process was spawned or followed
        self._renewal: Renewal | None = None
        self._cgroup: CgroupScope | None = None
        self._budget: Budget | None = None
        self._semaphores: Semaphores | None = None
        self._owned = ExitStack()
        with self._owned, within(plan.spec.path):
            self._loader = self._owned.enter_context(Loader(plan, pin=pin))
            self._load(partial, cgroup)
            self._fill_maps()
            self._loader.keep_pins()
            self._owned = self._owned.pop_all()
        _OPEN[self] = os.getpid()

    @property
    def sites(self) -> list[LoadedSite]:
        """Each place where a program runs. They change when a probed file does."""
        sites = self._attachments.sites
        return [site for site in sites if site.error or not site.program.planned.is_internal]

    @property
    def buffers(self) -> list[str]:
        """The names of the maps that `events` can read."""
        kinds = (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY)
        counting = {name for name, event in self.plan.event_maps.items() if event != "bpf-output"}
        return [n for n, m in self._own_maps.items() if m.spec.type in kinds and n not in counting]

    def events(
        self,
        name: str | Map | None = None,
        type: str | Type | Class[Any] | None = None,
        *,
        pages: int | None = None,
    ) -> Reader:
        """Open a buffer's reader. Do so before attaching: a perf buffer drops events until then.

        `name` may also be a ring that was made at run time, inside a map of maps.
        `type` names the events' C type, or is a ctypes class or `bytes`; by default it is inferred,
        if possible. `pages` is a perf buffer's size for each CPU.
        """
        from bpfload.kernel.events.reader import open_reader

        self._check_open()
        source = self._buffer(name)
        is_late = self._life.attached and source.id not in self._readers
        if is_late and source.spec.type != MapType.RINGBUF:
            message = f"perf buffer {source.name!r} has dropped its events until now"
            warnings.warn(f"{message}: call events() before attaching", BpfWarning, stacklevel=2)
        reader = open_reader(self.plan, source, type, pages, self._life)
        self._owned.callback(reader.close)
        self._readers[source.id] = reader
        return reader

    def stream(
        self,
        readers: Sequence[Reader] | None = None,
        *,
        duration: float | None = None,
        tick: float | None = None,
    ) -> Iterator[tuple[Reader | None, list[Any]]]:
        """Batches from several readers (by default all that are open), each with its reader.

        It ends as a reader does, or after `duration`. Every `tick` seconds it gives (None, []).
        """
        chosen = list(self._readers.values() if readers is None else readers)
        yield from waiting.ticking(chosen, _read, self._life, duration, tick)

    def spawn(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        """Attach, then run a command. The options are `user`, `env`, `cwd` and the streams."""
        command = self.hold(argv, inherit=inherit, **options)
        command.release()
        return command

    def hold(self, argv: Sequence[Path], *, inherit: bool = True, **options: Any) -> Command:
        """As `spawn`, but the command waits before its execve until its `release()`."""
        self._check_open()
        with self._attachments.mapped_for_command():
            command = Command(argv, marker=self._scope, **options)
        with self._adopting(command, inherit):
            return command

    def follow(self, pid: int, *, inherit: bool = True) -> Process:
        """Attach, for a running process, its threads and, with `inherit`, its descendants."""
        self._check_open()
        process = Process(pid)
        with self._adopting(process, inherit):
            self.gaps += self._attachments.check_mappings(pid)
            # Attaching takes time, in which its pid may have passed to a stranger.
            if self._scope and process.poll() is None:
                self._scope.follow(pid)
            return process

    def attach(self) -> None:
        """Attach every site, or none. With a process guard, `spawn` and `follow` do this."""
        self._check_open()
        if self._scope and not self._life.processes:
            raise UsageError(
                "nothing would be traced",
                "the programs are guarded, and no process is in scope",
                "spawn(command) or follow(pid); or load(..., system_wide=True)",
            )
        with self._attaching(self._life.processes):
            pass

    def detach(self) -> None:
        """Stop every program, and warn of `gaps`. Any thread may call this.

        The maps stay, and readers end once they are drained.
        """
        with self._lock:
            try:
                try:
                    self.gaps += [gap for each in self._watchers for gap in each.finish()]
                finally:
                    self.gaps += self._attachments.detach()
                self.gaps += self._semaphores.lower_all() if self._semaphores else []
                if self._life.attached:
                    self.gaps += self._plans.unreturned() + self._plans.untested()
                    self.gaps += take_mishaps(self.plan.spec, self._loader.files)
            finally:
                self._life.attached, self._life.stopped = False, True
            untold, self._gaps_told = self.gaps[self._gaps_told :], len(self.gaps)
        for gap in untold:  # last, as writing a warning can block
            warnings.warn(gap.message, GapWarning, stacklevel=2)

    def gaps_so_far(self) -> list[Gap]:
        """`gaps`, with those that `detach` would add now, but for the calls that are pending."""
        with self._lock:
            if not self._life.attached:
                return list(self.gaps)
            renewed = [gap for each in self._watchers for gap in each.gaps()]
            return [*self.gaps, *renewed, *self._attachments.gaps(), *self._plans.gaps_so_far()]

    def finish(self) -> None:
        """Detach. A script then prints what is left, and runs its functions for the end."""
        self.detach()

    def survivors(self) -> list[int]:
        """The pids of the traced descendants that still run, also after `detach`."""
        self._check_open()
        return self._life.survivors()

    def outlast_descendants(self) -> None:
        """Let readers, `stream` and `wait` go on until every traced descendant has ended too."""
        self._life.outlasts = True

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for every spawned or followed process, and give the last one's exit status.

        A fatal signal gives minus its number, a followed process 0, and a timeout None.
        """
        return self._life.wait(timeout)

    def iterate(self, program: str) -> bytes:
        """Run an iter program over its objects, and give what it wrote. It need not be attached."""
        found = self.programs[program]
        sites = [site for site in self.sites if site.program is found]
        if not sites or found.planned.attach_type != AttachType.TRACE_ITER:
            raise UsageError(f"{program!r} is not an iterator", remedy='a SEC("iter/...") program')
        link = attach_all(sites[:1], self.maps, None, partial=False)[0].link
        assert link
        with closing(link):
            return tracing.read_iterator(link)

    def pin(self, folder: Path) -> None:
        """Pin the links and maps, so that the programs run on until the folder is removed."""
        self._check_open()
        links = [*self._attachments.links, *(self._scope.links if self._scope else ())]
        fds = [fd for link in links if not link.closed for fd in link.fds]
        with self._lock, ExitStack() as undo:
            for name, found in self._own_maps.items():
                pins.pin(found.fileno(), pins.path_in(os.path.join(folder, "maps"), name), undo)
            for number, fd in enumerate(fds):
                with within(fd.what):
                    pins.pin(fd.fileno(), os.path.join(folder, "links", str(number)), undo)
            self._attachments.outlast()
            undo.pop_all()

    def close(self) -> None:
        """Detach and free everything. A held command never runs; a running one runs on."""
        _OPEN.pop(self, None)
        with self._owned:
            self.detach()

    @property
    def _watchers(self) -> list[CgroupScope | Renewal | Budget]:
        """Each acts from a thread of its own while the programs are attached."""
        return [each for each in (self._cgroup, self._renewal, self._budget) if each]

    def _take_over_semaphores(self, plan: Plan) -> dict[str, Fd]:
        if not plan.semaphores:
            return {}
        from bpfload.kernel.attach.semaphores import Semaphores

        self._semaphores = self._semaphores or self._owned.enter_context(closing(Semaphores()))
        return self._semaphores.take_over(plan)

    def _raising_semaphores(self) -> AbstractContextManager[None]:
        return self._semaphores.raising() if self._semaphores else nullcontext()

    def _load(self, partial: bool, cgroup: Path | None) -> None:
        plan, loader = self.plan, self._loader
        maps: Named[Map] = Named("map")
        maps.update({name: found for name, found in loader.maps.items() if name not in _HIDDEN})
        self.maps: Mapping[str, Map] = maps
        self._own_maps = maps  # as the kernel has them, where `maps` has a script's
        self.variables = Variables(plan.spec.variables, loader.files)
        if cgroup is not None:
            from bpfload.kernel.attach.cgroup_scope import CgroupScope

            self._cgroup = CgroupScope(cgroup, loader, self._lock)
        self._plans = LoadedPlans(loader, self._cgroup, self._take_over_semaphores)
        self._owned.callback(self._plans.close)
        self.programs: Mapping[str, Program] = self._plans.by_name()
        self._attachments = Attachments(self.maps, self._plans.way, partial=partial)
        self._attachments.add(self._plans.sites)
        if METER in plan.maps:
            from bpfload.kernel.attach.budget import Budget

            self._budget = Budget(self._attachments, self._plans, self._lock)
        if self._attachments.files:
            from bpfload.kernel.attach.renewal import Renewal

            self._renewal = Renewal(
                self._attachments, self._plans, self._lock, self._raising_semaphores, self._cgroup
            )

    def _fill_maps(self) -> None:
        for found in self.maps.values():
            if isinstance(found, ProgramArray):
                found.find_program = self.programs.__getitem__
        for (name, index), number in self.plan.tail_calls.items():
            with within(f"{name}[{index}]"):
                self.maps[name][index] = self._plans.programs[number]
        for name, event in self.plan.event_maps.items():
            if name not in self.buffers:
                from bpfload.kernel.events.buffers import open_counters

                open_counters(self.maps[name], event, self._owned)
        files = self._loader.files
        if tables := {key: files[name] for key, name in CGROUP_TABLES.items() if name in files}:
            from bpfload.kernel.host.cgroups import cgroup_names

            self._owned.enter_context(cgroup_names().filling(tables))
        if not self._cgroup and SCOPE_MAP in self.plan.maps:
            self._scope = self._owned.enter_context(closing(ProcessScope(self._loader)))
            self._life.marked = self._scope.marked
            self._owned.callback(self._life.close)

    @contextmanager
    def _adopting(self, process: Process, inherit: bool) -> Iterator[None]:
        """Attach for a new process. On failure, let go of it and of what was attached for it."""
        with self._lock, ExitStack() as undo, within(self.plan.spec.path):
            undo.callback(process.close)
            if self._scope:
                self._scope.track(inherit)
            self._inherit = inherit or self.plan.scope == "cgroup"
            with self._attaching([*self._life.processes, process]):
                yield
            undo.pop_all()
            self._owned.callback(process.close)
            self._life.processes.append(process)

    @contextmanager
    def _attaching(self, processes: Sequence[Process]) -> Iterator[None]:
        """Attach, let the caller mark whom it traces, and then arm the uprobes for those."""
        with self._lock, ExitStack() as undo:
            # A command that is still held has no descendants, and others' are armed already.
            unarmed = processes[-1:] if self._life.attached else processes
            if not self._life.attached:
                undo.callback(self.detach)
            if self._renewal:
                self._renewal.catch_up()
            audience = Audience(
                processes if self._scope or not self._inherit else [], self._inherit
            )
            with self._raising_semaphores():
                self._attachments.attach(audience)
                self._plans.keep_swept()
                self._life.attached, self._life.stopped = True, False
                yield
                if self._renewal:
                    has_run = any(not (isinstance(p, Command) and p.held) for p in unarmed)
                    self._attachments.admit(
                        self._life.marked() if has_run and self._inherit else ()
                    )
                    self._renewal.start()
                if self._budget:
                    self._budget.start()
                if self._cgroup:
                    self._cgroup.start(lambda: self._attachments.admit(()))
            undo.pop_all()

    def _buffer(self, name: str | Map | None) -> Map:
        from bpfload.kernel.events.reader import chosen_buffer

        found = chosen_buffer(name, self.buffers, self.maps)
        if found.id in self._readers and not self._readers[found.id].closed:
            remedy = "use that one, or close it"
            raise UsageError(f"{found.name!r} has a reader already", remedy=remedy)
        return found

    def _check_open(self) -> None:
        if self not in _OPEN:
            raise UsageError("the session is closed")


def _read(reader: Reader) -> list[Any]:
    return reader.read()


def costs_of(session: Session) -> dict[str, tuple[int, bool]]:
    """Each metered probe's nanoseconds so far, and whether it is still on."""
    return session._budget.costs() if session._budget else {}


def take_away(session: Session, places: Collection[tuple[str, int]]) -> None:
    """Remove the uprobes at these files and offsets, from a plan that was made `in_shifts`."""
    with session._lock:
        if session._life.attached:
            session._attachments.take_away(places, session._plans.next_shift)


def uprobe_costs(session: Session) -> list[tuple[LoadedSite, int]]:
    """Each uprobe, bpfload's own too, with the nanoseconds that it takes to reach its program."""
    from bpfload.kernel.attach.traps import cost_of_reaching

    with session._lock:
        files, kernel = session._attachments.files, session._plans.first.target.version()
        sites = (site for file in files for site in file.sites.values() if not site.error)
        return [(site, cost_of_reaching(site.point, files, kernel)) for site in sites]


def later_plans(session: Session) -> list[Plan]:
    """Those that were made for changed files, and are still loaded."""
    with session._lock:
        return session._plans.later


def hidden_map(session: Session, name: str) -> Map | None:
    """One that `maps` leaves out: the guard's, say, for another plan that traces the same tasks."""
    return session._loader.maps.get(name)


def load_beside(session: Session, planned: PlannedProgram) -> Program:
    """Load a program that uses the plan's maps, and that was left out until it proved needed."""
    return session._loader.load(planned)


def attach_beside(session: Session, sites: Sequence[LoadedSite]) -> list[Link]:
    """Add sites to an attached session, which detaches them with its own."""
    with session._lock, within(session.plan.spec.path):
        return session._attachments.attach_beside(sites)
