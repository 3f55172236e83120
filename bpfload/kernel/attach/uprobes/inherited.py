"""The usual way: uprobes that are defined in tracefs, and armed task by task by the keeper.

Each link is on an event of a process that has ended, which arms nobody. So the keeper alone
decides who has a breakpoint, and can remove them all without us.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, cast

from bpfload import proc
from bpfload.errors import KernelError
from bpfload.formats.abi.bpf import AttachType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.attach import perf_events
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.sites import LoadedSite, attach_groups
from bpfload.kernel.attach.uprobes import remapped
from bpfload.kernel.attach.uprobes.definitions import Definitions
from bpfload.kernel.attach.uprobes.keeper import Keeper, News
from bpfload.kernel.attach.uprobes.newcomers import Newcomers
from bpfload.kernel.attach.uprobes.probed import Audience, ProbedFile, mapped
from bpfload.kernel.exiting import is_exit_announced
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.process import Command
from bpfload.kernel.runtime.programs import Program
from bpfload.kernel.tracee import Path
from bpfload.objects.hooks import Point, Uprobe
from bpfload.planner.newcomers import watchers
from bpfload.planner.plan import PlannedProgram

_PATIENCE_SECONDS = 3
_ROOT_CGROUP = 1  # its id
_KEEPER_DIED = "the process that keeps the uprobes armed was killed"
_HINTS = {**perf_events.UPROBE_HINTS, errno.EPIPE: (_KEEPER_DIED, "once more")}


class InheritedUprobes:
    """`cgroup` is the folder of the traced cgroup, if there is one."""

    def __init__(self, loader: Loader, cgroup: Path | None) -> None:
        self._loader, self._watchers = loader, watchers(loader.plan.target, loader.plan.scope)
        if cgroup and self._watchers:
            with explained(f"cannot open the cgroup {os.fspath(cgroup)}"):
                if os.stat(cgroup).st_ino == _ROOT_CGROUP:  # it holds everyone
                    self._watchers = []
        self._cgroup = cgroup if self._watchers else None
        self._started: tuple[Definitions, Keeper] | None = None
        self._owned = ExitStack()
        self._pid = os.getpid()
        self._attached: dict[ProbedFile, dict[Link, int]] = {}  # with each link's event
        self._pinned = False

    def fitted(self, planned: PlannedProgram) -> PlannedProgram:
        is_multi = planned.attach_type == AttachType.TRACE_UPROBE_MULTI
        return planned._replace(attach_type=None) if is_multi else planned

    def attach(self, file: ProbedFile, audience: Audience, partial: bool) -> None:
        if file in self._attached:
            return
        events = self._attached[file] = {}
        assert file.fd and file.version
        fd, version = file.fd, file.version
        definitions = self._start()[0]
        self._ask("hold", file.number, file.path)
        self._await_others(file)

        programs = {site.program for site in file.sites.values()}
        by_cookie = {program for program in programs if _asks_for_cookie(program)}

        def event_of(site: LoadedSite) -> object:
            point = cast("Uprobe", site.point)
            return site.program, point.is_return, site.program in by_cookie and point.cookie

        def link(program: Program, points: list[Point]) -> Link:
            sites = cast("list[Uprobe]", points)
            what = perf_events.describe(sites)
            with (
                explained(f"cannot attach to {what}", _HINTS),
                definitions.defined(fd, version, sites) as event,
            ):
                cookie = sites[0].cookie
                made = perf_events.defined_uprobe(program.fd, event, what, stand_in.pid, cookie)
            events[made] = event
            return made

        with mapped([file.path]):
            stand_in = Command(["/never/run"])
        with stand_in:
            file.keep(attach_groups([*file.sites.values()], event_of, link, partial=partial))
        self._ask("arm", file.number, [*events.values()])

    def admit(self, audience: Audience, descendants: Iterable[int]) -> None:
        if self._cgroup:
            self._ask("admit_cgroup", os.fspath(self._cgroup))
            return
        running = {process.pid for process in audience.processes if process.poll() is None}
        pids = sorted({*running, *descendants}) if audience.processes else None
        self._ask("admit", pids, audience.inherit)

    def overwritten(self, file: ProbedFile) -> bool:
        news = self._news() if self._is_ours() else None
        return bool(news and file.number in news.overwritten)

    def let_go(self, probed: Sequence[ProbedFile]) -> None:
        self._attached = {f: events for f, events in self._attached.items() if f not in probed}
        try:
            for file in probed if self._is_ours() and not self._pinned else ():
                with suppress(KernelError):  # without the keeper, nothing is armed
                    self._ask("let_go", file.number)
        finally:
            close_all([link for file in probed for link in file.links])
            if self._started:
                self._started[0].remove_own()

    def take_off(self, file: ProbedFile, links: Sequence[Link]) -> None:
        events = self._attached[file]
        for link in links:
            del events[link]
        try:
            self._ask("arm", file.number, [*events.values()])
        finally:
            close_all(links)
            self._start()[0].remove_own()

    def outlast(self, links: Sequence[Link]) -> None:
        with explained("cannot ask about a link"):
            ids = [bpf.link_id(link.fileno()) for link in links]
        self._ask("outlast", ids)
        self._pinned = True

    def close(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        try:
            with self._owned:
                try:
                    self._leave_waiting_to_keeper(probed)
                    return self.gaps(probed)
                finally:
                    self.let_go(probed)
                    if self._is_ours() and not self._pinned:
                        with suppress(KernelError):
                            self._ask("stop_watching")
        finally:
            self._started, self._pinned = None, False

    def gaps(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        return self._gaps(probed) if self._is_ours() else []

    def _leave_waiting_to_keeper(self, probed: Sequence[ProbedFile]) -> None:
        """Once it has disarmed them, these links run nothing. A pending return could still run one.

        A container's end would kill the keeper before it had removed the definitions.
        """
        is_last_use = is_exit_announced() and self._is_ours() and not self._pinned
        if is_last_use and not proc.in_pid_namespace():
            sites = (site for file in probed for site in file.sites.values())
            links = {site.link for site in sites if not cast("Uprobe", site.point).is_return}
            with suppress(KernelError):  # then we wait ourselves
                self._ask("adopt", [link.fileno() for link in links if link and not link.closed])

    def _is_ours(self) -> bool:
        """Whether the keeper runs for this process. A fork that closes its copy disarms nothing."""
        return bool(self._started) and self._pid == os.getpid()

    def _start(self) -> tuple[Definitions, Keeper]:
        if not self._started:
            with explained("cannot start the keeper of the uprobes"), ExitStack() as passed_on:
                definitions = self._owned.enter_context(closing(Definitions()))
                definitions.remove_abandoned()
                watch = None
                if self._watchers:
                    watch = Newcomers(self._loader, self._watchers)
                    passed_on.callback(watch.close)
                keeper = self._owned.enter_context(closing(Keeper(definitions, watch)))
            self._started, self._pid = (definitions, keeper), os.getpid()
        return self._started

    def _ask(self, request: str, *arguments: object) -> Any:
        with explained("cannot arm the uprobes", _HINTS):
            return self._start()[1].ask(request, *arguments)

    def _news(self) -> News | None:
        with suppress(KernelError):
            return News._make(self._ask("news"))
        return None

    def _await_others(self, file: ProbedFile) -> None:
        """The kernel goes on using its copy of an instruction while anybody has a probe there."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while file.version and self._start()[0].has_outdated(file.version):
            if time.monotonic() > deadline:
                raise KernelError(
                    f"cannot probe {file.path}",
                    "it was overwritten, and a stopped session or a pin still probes what it held",
                    "continue that session or remove the pin; or probe a copy of the file",
                    errno=errno.EBUSY,
                )
            time.sleep(0.02)
            self._start()[0].remove_abandoned()

    def _gaps(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        if not (news := self._news()):
            return [Gap("unarmed", f"{_KEEPER_DIED}, and no uprobe has fired since")]
        gaps = remapped.copied_breakpoints(probed, news.traps)
        if news.late:
            what = f"the first calls of {news.late} or more new tasks may not have been seen"
            cause = "a set-id program, or before Linux 6.12 a relative's early exit, disarms them"
            gaps.append(Gap("unarmed", f"{what}: {cause} for a moment", times=news.late))
        if news.joined:
            what = f"{news.joined} processes came into the cgroup, and got their uprobes just after"
            message = f"{what}, so their first calls may not have been seen"
            gaps.append(Gap("unarmed", message, times=news.joined))
        if news.failures:
            what = f"{len(news.failures)} new tasks could not be given uprobes of their own"
            cause = os.strerror(news.failures[0])
            message = f"{what} ({cause}), so calls may not have been seen"
            gaps.append(Gap("unarmed", message, times=len(news.failures)))
        return gaps


def _asks_for_cookie(program: Program) -> bool:
    """The kernel has one cookie for a whole event. After a tail call, any program may ask."""
    helpers = (Helper.get_attach_cookie, Helper.tail_call)
    return any(insn.helper in helpers for insn in program.planned.insns)
