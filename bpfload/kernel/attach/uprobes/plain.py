"""The way without tracefs, or for very many sites: multi links, or an event for each site.

These cannot follow a process's children. They are bound to single processes where descendants are
not traced, and else set for everyone, with the guard to turn the others away.
"""

from __future__ import annotations

import signal
import warnings
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from bpfload.errors import BpfWarning, UsageError
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.sites import LoadedSite, attach_all
from bpfload.kernel.attach.uprobes.probed import Audience, ProbedFile, mapped
from bpfload.kernel.host import features, files, processes
from bpfload.kernel.runtime.process import Process
from bpfload.kernel.runtime.programs import Program
from bpfload.objects.hooks import Uprobe
from bpfload.planner.plan import PlannedProgram

_SHARED_RETURNS = (
    "return probes are bound to several running processes, and some kernels then run the program"
    " once for each of them; use inherit=True, or a session for each process"
)


class PlainUprobes:
    """`for_everyone` is a warning, with room for a {path}, for a file that cannot be bound.

    `most_pinned` is set where so many uprobes, but no more, would have had a keeper.
    """

    def __init__(self, for_everyone: str = "", most_pinned: int = 0) -> None:
        self._for_everyone, self._most_pinned = for_everyone, most_pinned
        self._bound: dict[ProbedFile, dict[Process | None, list[Link]]] = {}
        self._programs = WeakKeyDictionary[Link, Program]()
        self._leased: set[ProbedFile] = set()
        self._orphaned: set[int] = set()  # processes whose first thread ended while bound to

    def fitted(self, planned: PlannedProgram) -> PlannedProgram:
        return planned.asking_for_cookies()

    def attach(self, file: ProbedFile, audience: Audience, partial: bool) -> None:
        # A writer waits only so long, and no keeper lets go for us while we are stopped.
        if file not in self._bound and file.fd and files.take_lease(file.fd, signal.SIGCONT):
            self._leased.add(file)
        bound, wanted = self._bound.setdefault(file, {}), self._wanted(file, audience)
        self._orphaned.update(p.pid for p in bound if p and _has_lost_leader(p))
        close_all([link for gone in [*bound] if gone not in wanted for link in bound.pop(gone)])
        for process in (process for process in wanted if process not in bound):
            with mapped([file.path]):
                sites, pid = [*file.sites.values()], process.pid if process else None
                bound[process] = file.keep(attach_all(sites, {}, pid, partial=partial))
                self._programs |= {s.link: s.program for s in file.sites.values() if s.link}
            if self._for_everyone and not process:
                warnings.warn(self._for_everyone.format(path=file.path), BpfWarning, stacklevel=2)
            if len(bound) > 1 and any(map(_hears_other_returns, sites)):
                warnings.warn(_SHARED_RETURNS, BpfWarning, stacklevel=2)

    def admit(self, audience: Audience, descendants: Iterable[int]) -> None:
        """Attaching has done all."""

    def overwritten(self, file: ProbedFile) -> bool:
        return bool(file in self._leased and file.fd and not files.is_leased(file.fd))

    def let_go(self, probed: Sequence[ProbedFile]) -> None:
        close_all([link for file in probed for link in file.links])
        for file in probed:
            self._bound.pop(file, None)
            if file in self._leased and file.fd:
                self._leased.remove(file)
                files.end_lease(file.fd)  # a fork of ours may have the descriptor too

    def take_off(self, file: ProbedFile, links: Sequence[Link]) -> None:
        """Each process that is bound to has links of its own, and the sites know only the last."""
        for its in self._bound.get(file, {}).values():
            close_all([link for link in its if self._programs[link] not in _programs_of(file)])

    def outlast(self, links: Sequence[Link]) -> None:
        """The links are all that there is."""
        if self._most_pinned:
            raise UsageError(
                "cannot pin so many uprobes",
                "nothing would remove them before their file is overwritten",
                f"several sessions, with at most {self._most_pinned} uprobes in each",
            )

    def close(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        self.let_go(probed)
        gaps, self._orphaned = self.gaps(probed), set()
        return gaps

    def gaps(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        what = "ended its first thread, and its calls just after that were not seen"
        return [Gap("unarmed", f"process {pid} {what}") for pid in sorted(self._orphaned)]

    def _wanted(self, file: ProbedFile, audience: Audience) -> Sequence[Process | None]:
        running: dict[int, Process] = {}
        for process in audience.processes:
            if process.poll() is None:
                running.setdefault(process.pid, process)
        # The first multi links took a pid to mean one thread, and all go by the first's memory.
        is_multi = any(_is_multi(site.program.planned) for site in file.sites.values())
        if audience.inherit or not audience.processes:
            return [None]
        if is_multi and not features.has("uprobe_multi_pid"):
            return [None]
        return [None] if any(map(_has_lost_leader, running.values())) else [*running.values()]


def _programs_of(file: ProbedFile) -> set[Program]:
    return {site.program for site in file.sites.values()}


def _is_multi(planned: PlannedProgram) -> bool:
    return planned.attach_type == AttachType.TRACE_UPROBE_MULTI


def _has_lost_leader(process: Process) -> bool:
    return process.poll() is None and processes.has_lost_leader(process.pid)


def _hears_other_returns(site: LoadedSite) -> bool:
    """A single event's filter decides whose returns are caught, but not who is told of them."""
    is_single = site.program.planned.attach_type is None
    return isinstance(site.point, Uprobe) and site.point.is_return and is_single
