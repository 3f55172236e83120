"""From a function's name to the sites of its tree, and to the code at each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from bpfload.errors import FunctionNotFound, ResolveError, UnsupportedError, within
from bpfload.lang import ir
from bpfload.lang.check import Checker
from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import Argument, Probe, Site
from bpfload.lang.parser import parse_expression
from bpfload.objects.spec import MapSpec
from bpfload.planner.plan import Options, Scope
from bpfload.progress import tracked
from bpfload.query.calls import roles, syscalls
from bpfload.query.calls.binding import RoledSite, SiteBinder
from bpfload.query.calls.code import Threading, TreeCode
from bpfload.query.calls.options import TreeOptions
from bpfload.query.calls.roles import SiteRole, Step
from bpfload.query.layout import HitLayout
from bpfload.query.request import BoundSite, Request
from bpfload.sites.callees.kernel import KernelRoutines
from bpfload.sites.callees.program import ProgramRoutines
from bpfload.sites.callees.routine import Routine
from bpfload.sites.callees.search import CalleeSearch
from bpfload.sites.default_binary import with_binary
from bpfload.sites.goroutines import running_goroutine
from bpfload.sites.providers import btf
from bpfload.sites.providers.candidate import Search
from bpfload.sites.providers.table import find_candidates
from bpfload.sites.spaces import ROOT_SEES_ADDRESSES
from bpfload.target import Target

# Where one kernel or another counts the interrupts that are running on this CPU.
_PREEMPT_COUNTS = "@pcpu_hot.preempt_count", "@__preempt_count", "$task->thread_info.preempt.count"
_NO_CODE = (
    "cannot read the kernel's code in /proc/kcore, so callees may be missing; --into adds them"
)


class TreeCoder:
    """`files` are the traced program and its libraries, if those are known."""

    def __init__(self, options: TreeOptions, scope: Scope, files: Sequence[str]) -> None:
        self._options, self._scope, self._files = options, scope, files
        self.roles: list[SiteRole] = []  # by site number, as are the next two
        self.sites: list[Site] = []
        self._ranks: list[int] = []

    def find_places(
        self, request: Request, target: Target, first: int
    ) -> tuple[list[BoundSite], list[str]]:
        [root], warnings = request.probes, list[str]()
        with within(str(root.point)):
            search = self._search(root, target, warnings)
            binder = SiteBinder(request, target, self._options.failed)
            callees = tracked(search.found, "placing the probes")
            found = [each for callee in callees for each in binder.sites_of(callee)]
            if isinstance(self.routines, ProgramRoutines):
                self.routines.follow_tail_calls([callee.routine for callee in search.found])
                found += binder.jumped_to(search.found)
                found += binder.unwinders(self.routines, search.found)
                found += syscalls.syscall_sites(target.arch) if self._options.syscalls else ()
        roots = (callee.routine for callee in search.found if callee.is_root)
        self._jumped_to = {each for routine in roots for each in routine.tail_callees}
        self.depth, self._target = search.depth, target
        self.tests_returns = any(site.is_return and site.condition for site, _ in found)
        self._threading = self._threading_of(root, target)
        self._number(found, first)
        places = [
            BoundSite(root.name, site, request, site.function, (), {}, None) for site, _ in found
        ]
        return places, list(dict.fromkeys((*warnings, *search.warnings, *binder.warnings)))

    def code(self, number: int, place: BoundSite, layout: HitLayout) -> ir.Statement:
        role, threading, arch = self.roles[number], self._threading, self._target.arch
        if isinstance(threading.goroutine, ir.Reg) and place.site.event:
            saved = syscalls.saved_register(threading.goroutine.name, arch)
            threading = threading._replace(goroutine=saved)
        reenters = bool(role.callee and role.is_of_root and role.callee.routine in self._jumped_to)
        return TreeCode(role, threading, self._target, reenters).statements(place, layout)

    def rank(self, number: int) -> int:
        return self._ranks[number]

    def maps(self) -> list[MapSpec]:
        return roles.MAPS

    def options(self, usual: Options) -> Options:
        """A tree says which calls had no return, and needs their return addresses as they are."""
        return usual._replace(reports_unreturned=False, prefers_exits=True, in_shifts=True)

    def name_of(self, number: int) -> str:
        callee = self.roles[number].callee
        return callee.name if callee else self.sites[number].function

    def with_dependants(self, hot: Collection[int]) -> list[int]:
        """These sites, and the entries whose returns need the exits of a function among them."""
        steps = Step.ENTRY, Step.JUMPED_TO
        entries = {n: role.callee for n, role in enumerate(self.roles) if role.step in steps}
        routines = {callee.routine for n, callee in entries.items() if callee and n in hot}
        jumping = (
            number
            for number, callee in entries.items()
            if callee
            and not callee.is_root
            and not routines.isdisjoint(callee.routine.tail_callees)
        )
        return [*dict.fromkeys((*hot, *jumping))]

    def places_only_of(self, dropped: Collection[int]) -> set[tuple[str, int]]:
        """The files and offsets of the uprobes that nothing else needs than these sites."""
        callees = {self.roles[number].callee for number in dropped} - {None}
        kept = [
            number
            for number, role in enumerate(self.roles)
            if number not in dropped and not (role.callee and role.callee.function in callees)
        ]
        return self._places_of(range(len(self.roles))) - self._places_of(kept)

    def _places_of(self, numbers: Sequence[int]) -> set[tuple[str, int]]:
        """Beside the sites' own, there are the probes that follow each call to its return."""
        if not isinstance(self.routines, ProgramRoutines):
            return set()
        places = {(self.sites[n].binary or "", self.sites[n].file_offset) for n in numbers}
        returns = [
            (self.sites[n], self.roles[n].callee) for n in numbers if self.sites[n].is_return
        ]
        exits = self.routines.exits_of(callee.routine for _, callee in returns if callee)
        probed = (
            *((function.text, address) for function, address in exits.entries.items()),
            *(departure[:2] for departure in exits.departures),
            *exits.exits,
            *exits.returns_to_callers,
            *(
                (self.routines.of_site(s).native.text, m.address)
                for s, _ in returns
                for m in s.marks
            ),
        )
        return places | {(text.path, text.offset_of(address)) for text, address in probed}

    def _search(self, root: Probe, target: Target, warnings: list[str]) -> CalleeSearch:
        returns = root._replace(point=root.point._replace(is_return=True), args=(), condition=None)
        missed = list[str]()
        sites = [each.site() for each in find_candidates(Search(returns, target, True, missed, []))]
        warnings += missed
        self.routines = self._routines(sites[0], target, warnings)
        roots = list(dict.fromkeys(map(self.routines.of_site, sites)))
        if not (root.binary or target.kernel_code(roots[0].start, 1)):
            warnings.append(_NO_CODE)
        reach = self._options.reach
        chosen = [each for glob in reach.into for each in self._matches(glob, root, target)]
        return CalleeSearch(roots, chosen, reach, in_kernel=not root.binary)

    def _routines(
        self, root: Site, target: Target, warnings: list[str]
    ) -> ProgramRoutines | KernelRoutines:
        if root.binary:
            return ProgramRoutines(target, root.binary, abroad=self._scope == "process")
        if self._options.syscalls:
            cause = f"{root.function} is in the kernel, and only a program makes system calls"
            raise UnsupportedError(
                "cannot show system calls", cause, "dropping --syscalls, or -x BINARY"
            )
        if (kallsyms := target.kallsyms()) is None or kallsyms.hides_addresses:
            what, cause = "cannot find the kernel's callees", "kallsyms hides its addresses"
            raise ResolveError(what, cause, ROOT_SEES_ADDRESSES)
        return KernelRoutines(target, kallsyms)

    def _matches(self, glob: str, root: Probe, target: Target) -> Iterator[Routine]:
        """A name that the root's file lacks is looked for in the program's other files."""
        probe = parse_definition(glob, binary=root.binary)
        if probe.args or probe.point.function is None or probe.point.event:
            raise ResolveError(f"--into {glob} names no function", remedy="a name, or a glob")
        with within(f"--into {glob}"):
            try:
                found = (find_candidates if root.binary else btf.find)(
                    Search(probe, target, True, [], [])
                )
            except FunctionNotFound:
                owner = root.binary and self._owner(probe, target)
                if not owner:
                    raise
                found = find_candidates(Search(probe._replace(binary=owner), target, True, [], []))
        sites = (candidate.site() for candidate in found)
        return (self.routines.of_site(site) for site in sites if not site.caller)

    def _owner(self, probe: Probe, target: Target) -> str | None:
        with suppress(FunctionNotFound):
            return with_binary(probe._replace(binary=None), target, self._files).binary
        return None

    def _threading_of(self, root: Probe, target: Target) -> Threading:
        if isinstance(self.routines, KernelRoutines):
            return Threading(True, interrupt=_interrupt(target))
        home = self.routines.home
        goroutine = running_goroutine(home.image, target) if home.is_go else None
        return Threading(False, goroutine, execs=_of_kernel(target, "$task->self_exec_id"))

    def _number(self, found: Sequence[RoledSite], first: int) -> None:
        """Only sites that share an address differ in rank, as each rank costs a link."""
        seen, ranks = Counter[object](), [0] * len(found)
        order = sorted(range(len(found)), key=lambda n: _precedence(found[n][1]))
        for number in order:
            site = found[number][0]
            address = site.binary or site.module, site.address, site.is_return
            ranks[number] = seen[address]
            seen[address] += 1
        self._ranks[first:] = ranks
        self.sites[first:] = (site for site, _ in found)
        self.roles[first:] = (role for _, role in found)


def _precedence(role: SiteRole) -> tuple[Step, int]:
    return role.step, role.callee.nesting if role.callee else 0


def _interrupt(target: Target) -> ir.Value:
    """Tell a task's own code from the interrupts and soft interrupts that it suffers."""
    count = _of_kernel(target, *_PREEMPT_COUNTS)
    return ir.Const(0) if count is None else ir.let(count, _context)


def _of_kernel(target: Target, *expressions: str) -> ir.Value | None:
    """The first of these that this kernel has."""
    checker = Checker(btf.BtfCandidate(target, Site("schedule", 0)), target)  # any function serves
    for text in expressions:
        fetch = checker.fetch(Argument("", parse_expression(text), is_number=True))
        if isinstance(fetch.source, ir.Value):
            return ir.otherwise(fetch.source, ir.Const(0))
    return None


def _context(count: ir.Value) -> ir.Value:
    """A kprobe's trap counts as an NMI, and each of those as a hard interrupt too."""
    hard, nmi = (ir.binary("&", ir.binary(">>", count, shift), 15) for shift in (16, 20))
    return ir.binary("|", ir.binary("-", hard, nmi), ir.binary("&", count, 0x100))
