"""The plans that a session has loaded: its own, and one more whenever a probed file changes."""

from __future__ import annotations

import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from bpfload.errors import BpfWarning, ResolveError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.mishaps import mishaps_in
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.attach.unreturned import unreturned_calls, unreturned_so_far
from bpfload.kernel.attach.uprobes.choice import way_for
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.programs import Program
from bpfload.kernel.runtime.variables import Named
from bpfload.kernel.tracee import Path
from bpfload.objects.hooks import Uprobe
from bpfload.objects.spec import MISHAPS
from bpfload.planner.plan import CALL_MAPS, METER, UNTESTED, Attachment, Plan

if TYPE_CHECKING:
    from bpfload.kernel.attach.sweeper import Sweeper

# Cookies lead into these, so each plan needs its own. The last is that of libbpf's usdt.bpf.h.
_TABLES_OF_SITES = (*CALL_MAPS, METER, "__bpf_usdt_specs")


class LoadedPlans:
    """`programs` and `sites` are those of the first plan, whose loader stays the caller's.

    `lend` gives the maps that a plan's programs borrow from the session.
    """

    def __init__(
        self, first: Loader, cgroup: Path | None, lend: Callable[[Plan], dict[str, Fd]]
    ) -> None:
        self._first, self._lend, plan = first, lend, first.plan
        first.borrowed |= lend(plan)
        self._later: dict[Loader, set[Program]] = {}
        self._sweepers: dict[Loader, Sweeper] = {}
        self._gaps: list[Gap] = []  # of plans that have been unloaded
        self._shift = 0
        self.way = way_for(first, cgroup)
        programs = self._load(first, range(len(plan.programs)))
        self.programs, self.sites = [*programs.values()], _sites(programs, plan.attachments)

    @property
    def loader(self) -> Loader:
        return self._first

    @property
    def first(self) -> Plan:
        return self._first.plan

    @property
    def later(self) -> list[Plan]:
        return [loader.plan for loader in self._later]

    def by_name(self) -> Named[Program]:
        """The user's. A variant with no guard or prologue is the one to test-run or tail-call."""
        programs: Named[Program] = Named("program")
        attached = {attachment.program for attachment in self.first.attachments}
        for number, program in enumerate(self.programs):
            is_preferred = program.name not in programs or number not in attached
            if is_preferred and not program.planned.is_internal:
                programs[program.name] = program
        return programs

    def plan_again(self, pid: int | None) -> Plan:
        """For the files as that process sees them now."""
        plan = self._first.plan
        if not plan.replan:
            raise ResolveError("a probed file has changed", "this plan cannot be made again")
        target = copy.copy(plan.target)
        target.pid, target.prefers_running = pid, False
        again = plan.replan(target)
        for warning in again.warnings:
            if warning not in plan.warnings:
                warnings.warn(warning, BpfWarning, stacklevel=1)
        return again

    def load(self, plan: Plan, paths: Collection[str]) -> list[LoadedSite]:
        """What a later plan has in these files. It shares the first plan's maps."""
        first = self._first
        shared = (plan.maps.keys() & first.plan.maps.keys()) - set(_TABLES_OF_SITES)
        for name in shared:
            if plan.maps[name][:4] != first.plan.maps[name][:4]:
                raise ResolveError(f"the new file's values do not fit the map {name!r}")
        borrowed = {name: first.files[name].fd for name in shared} | self._lend(plan)
        chosen = [
            a for a in plan.attachments if isinstance(a.point, Uprobe) and a.point.path in paths
        ]
        with ExitStack() as undo:
            loader = undo.enter_context(Loader(plan, borrowed=borrowed))
            programs = self._load(loader, {attachment.program for attachment in chosen})
            self._later[loader] = set(programs.values())
            undo.pop_all()
        return _sites(programs, chosen)

    @contextmanager
    def next_shift(self, sites: Sequence[LoadedSite]) -> Iterator[list[LoadedSite]]:
        """Give these uprobes with copies of their programs, which take over as the block ends."""
        from bpfload.planner.shifts import SHIFT, in_shift

        number, copies = self._shift + 1, dict[Program, Program]()
        for program in dict.fromkeys(site.program for site in sites):
            loader = next(
                (each for each, its in self._later.items() if program in its), self._first
            )
            copies[program] = loader.load(in_shift(program.planned, number))
            self._later.get(loader, set()).add(copies[program])
        yield [site._replace(program=copies[site.program], link=None) for site in sites]
        self._first.files[SHIFT.name].update(bytes(4), number.to_bytes(8, sys.byteorder))
        self._shift = number

    def unload_all_but(self, sites: Iterable[LoadedSite]) -> None:
        used = {site.program for site in sites}
        if self._sweepers:
            self.keep_swept()
        for loader in [loader for loader, its in self._later.items() if not its & used]:
            with loader:
                del self._later[loader]
                self._gaps += self._unreturned(loader)

    def unreturned(self) -> list[Gap]:
        """The calls without a return since this was last asked. Detach first."""
        gaps, self._gaps = self._gaps, []
        for loader in (self._first, *self._later):
            gaps += self._unreturned(loader)
        return gaps

    def gaps_so_far(self) -> list[Gap]:
        """What the programs have counted, which stays counted."""
        gaps, spec = [*self._gaps, *self.untested(anew=False)], self._first.plan.spec
        for loader, sweeper in self._sweepers.items():
            gaps += unreturned_so_far(loader.plan, loader.files, sweeper.so_far())
        if spec.mishaps:
            gaps += mishaps_in(spec, self._first.files[MISHAPS].lookup(bytes(4)) or b"")
        return gaps

    def meters(self) -> Iterable[tuple[bytes, Iterable[Program]]]:
        """Give what each plan's meter holds, with its programs."""
        for loader, programs in ((self._first, self.programs), *self._later.items()):
            yield loader.files[METER].lookup(bytes(4)) or b"", programs

    def keep_swept(self) -> None:
        """Clear away the calls of processes that end, until `unreturned` is asked."""
        for loader in (self._first, *self._later):
            if loader.plan.followed and loader not in self._sweepers:
                from bpfload.kernel.attach.sweeper import Sweeper

                self._sweepers[loader] = Sweeper(loader.files)

    def _unreturned(self, loader: Loader) -> Iterable[Gap]:
        sweeper = self._sweepers.pop(loader, None)
        return unreturned_calls(
            loader.plan, loader.files, sweeper.finish() if sweeper else Counter()
        )

    def untested(self, *, anew: bool = True) -> list[Gap]:
        """The hits that a section's condition could not decide, since this was last asked."""
        counter = self._first.files.get(UNTESTED)
        count = counter and int.from_bytes(counter.lookup(bytes(4)) or b"", sys.byteorder)
        if not (counter and count):
            return []
        from bpfload.lang.conditions import untested_message

        if anew:
            counter.update(bytes(4), bytes(8))
        sites = (attachment.site for attachment in self._first.plan.attachments)
        conditions = (site.condition.expression for site in sites if site and site.condition)
        return [Gap("untested", untested_message(count, conditions), count)]

    def close(self) -> None:
        while self._sweepers:
            self._sweepers.popitem()[1].finish()
        while self._later:
            self._later.popitem()[0].close()

    def _load(self, loader: Loader, numbers: Iterable[int]) -> dict[int, Program]:
        chosen = {number: loader.plan.programs[number] for number in numbers}
        if self._shift:
            from bpfload.planner.shifts import in_shift

            chosen = {number: in_shift(planned, self._shift) for number, planned in chosen.items()}
        return {n: loader.load(self.way.fitted(p) if self.way else p) for n, p in chosen.items()}


def _sites(programs: dict[int, Program], attachments: Iterable[Attachment]) -> list[LoadedSite]:
    return [LoadedSite(programs[a.program], a.point, a.site, rank=a.program) for a in attachments]
