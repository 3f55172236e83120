"""Makes the sites of a tree: each function's entry and return, its inlined calls, and unwinding."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from bpfload.errors import ResolveError
from bpfload.formats.image import Image
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.c_types import INT
from bpfload.lang.check import Checker
from bpfload.lang.dwarf_types import RUST, language_of
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Argument, Fetch, Probe, Site, Where
from bpfload.lang.nodes import walk
from bpfload.lang.on_entry import is_of_return
from bpfload.lang.parser import parse_expression
from bpfload.lang.syntax import Call, Name, Node
from bpfload.query.calls import failures
from bpfload.query.calls.failures import FailureRule
from bpfload.query.calls.roles import SiteRole, Step
from bpfload.query.request import Request
from bpfload.sites.callees.program import ProgramRoutine, ProgramRoutines
from bpfload.sites.callees.routine import Routine
from bpfload.sites.callees.search import Callee
from bpfload.sites.code.exits import entry_address
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import NativeFunction
from bpfload.sites.convention import pushed_by_call
from bpfload.sites.providers.candidate import Candidate
from bpfload.sites.providers.dwarf_names import DwarfCandidate
from bpfload.sites.resolve import Resolver
from bpfload.sites.variables.undeclared import is_go_function
from bpfload.target import Target

RoledSite = tuple[Site, SiteRole]
_RESULT, _EXIT = Argument("retval", Name("$retval")), Argument("site", Name("$site"))
_GOROUTINE = Argument("$goid", Name("$goid"))
_COMPILERS_PARAMETERS = "__in_chrg", "__vtt_parm"  # of gcc's constructors and destructors
_STRUCTOR = re.compile(r"\b(\w+)(<.*>)?::~?\1$")  # of C++: a constructor or a destructor
LARGEST_VALUE = 2048  # bytes of a parameter or a result
_TOO_LARGE = Absent(Reason.UNSUPPORTED, "it is too large to show in a tree")
# The functions that a frame calls once it has stopped a stack's unwinding, and those that start it.
_UNWINDERS = {
    Step.LANDING: ("__cxa_begin_catch", "runtime.deferreturn", "*__rust_panic_cleanup"),
    Step.THROW: (
        "__cxa_throw", "__cxa_rethrow", "runtime.gopanic", "rust_panic", "*10rust_panic",
        "longjmp", "_longjmp", "siglongjmp", "__longjmp_chk",
    ),
}  # fmt: skip
_SETJMPS = "setjmp", "_setjmp", "sigsetjmp", "__sigsetjmp"
_NO_VERDICT = "its result is missing, or of a type that tells of no failure"


class SiteBinder:
    """If it `judges`, a result may be a failure, and then tells by which line its call left."""

    def __init__(self, request: Request, target: Target, judges: bool) -> None:
        self._request, self._target, self._judges = request, target, judges
        self._arch, self._root = target.arch, request.probes[0]
        self._sp = ir.Reg(self._arch.stack_pointer)
        self.warnings: list[str] = []

    def sites_of(self, callee: Callee) -> list[RoledSite]:
        """Give none for a callee that no probe can see."""
        try:
            if callee.outer:
                return list(self._inlined(callee))
            return [self._entry(callee), self._return(callee)]
        except ResolveError as error:
            if callee.is_root:
                raise
            self.warnings.append(f"{callee.name} is left out: {error.cause or error.what}")
            return []

    def unwinders(
        self, routines: ProgramRoutines, callees: Sequence[Callee]
    ) -> Iterator[RoledSite]:
        natives = (c.routine.native for c in callees if isinstance(c.routine, ProgramRoutine))
        texts = dict.fromkeys(native.text for native in natives)
        for step, names in _UNWINDERS.items():
            found = (each for text in texts for n in names for each in routines.matching(text, n))
            for routine in dict.fromkeys(found):
                texts[routine.native.text] = None  # a library may throw what a program only catches
                if address := entry_address(*routine.native):
                    site = _bare_site(routine.name, routine.native._replace(address=address))
                    yield site, SiteRole(step, None, *self._frame_on_entry(site))
        for address in routines.returns_from(_SETJMPS):
            if hazard_at(routines.home, address) is None:
                site = _bare_site("setjmp", NativeFunction(routines.home, address))
                yield site, SiteRole(Step.LANDING, frame=self._sp)

    def jumped_to(self, callees: Sequence[Callee]) -> Iterator[RoledSite]:
        """The functions beyond the tree that callees' tail calls lead to. The root's must stay."""
        reached = {each for callee in callees for each in callee.routine.tail_callees}
        reached -= {callee.routine for callee in callees}
        reached -= {each for c in callees if c.is_root for each in c.routine.tail_callees}
        for routine in sorted(reached, key=lambda each: each.start):
            if isinstance(routine, ProgramRoutine) and (address := entry_address(*routine.native)):
                site = _bare_site(routine.name, routine.native._replace(address=address))
                yield site, SiteRole(Step.JUMPED_TO, Callee(routine, 0))

    def _entry(self, callee: Callee) -> RoledSite:
        routine, is_root = callee.routine, callee.is_root
        arguments, condition = self._root.args if is_root else (), self._condition(callee, False)
        site = self._resolved(callee, routine.candidate(False), arguments, condition)
        place = self._frame(routine, site)
        if place is None:  # naming a register keeps a probe at the first instruction
            pinned = *arguments, Argument("%", Name(f"%{self._arch.stack_pointer}"))
            site = self._resolved(
                callee, routine.candidate(False), pinned, condition, not arguments
            )
            site = site._replace(fetches=tuple(f for f in site.fetches if f.name != "%"))
        if is_root and _language(routine) == "go":
            checker = Checker(routine.candidate(False), self._target)
            site = site._replace(fetches=(*site.fetches, checker.fetch(_GOROUTINE)))
        return site, SiteRole(Step.ENTRY, callee, *(place or self._frame_on_entry(site)))

    def _return(self, callee: Callee) -> RoledSite:
        routine, candidate = callee.routine, callee.routine.candidate(True)
        arguments, rule = list[Argument](), None
        if result := self._result(routine, candidate):
            arguments.append(_RESULT)
            if (rule := self._rule(routine, result)) and rule.test:
                test = parse_expression(rule.test.format(last=len(result.type.members) - 1))
                arguments.append(Argument("failed", test, is_number=True))
        if rule and _has_cheap_exits(candidate, routine):
            arguments.append(_EXIT)
        if callee.is_root and self._judges and not rule:
            self.warnings.append(f"{callee.name} fails only if it is unwound: {_NO_VERDICT}")
        site = self._resolved(callee, candidate, arguments, self._condition(callee, True), False)
        return site, SiteRole(Step.RETURN, callee, self._sp if site.binary else None, failure=rule)

    def _result(self, routine: Routine, candidate: Candidate) -> Object | None:
        """Without debug info, only the name tells that a register holds no result."""
        if _STRUCTOR.search(routine.name) and not routine.is_declared:
            return None
        with suppress(ResolveError):  # it returns nothing
            return Checker(candidate, self._target).check(_RESULT.expression)
        return None

    def _rule(self, routine: Routine, result: Object) -> FailureRule | None:
        """Unless asked, leave a program's results alone. There -1 is often no error."""
        language = _language(routine)
        is_known = not isinstance(result.place, Absent) and (
            self._root.doubtful or not result.doubt
        )
        is_wanted = self._judges or language == "kernel"
        return failures.rule_for(routine.name, result, language) if is_known and is_wanted else None

    def _inlined(self, callee: Callee) -> Iterator[RoledSite]:
        assert callee.routine.place
        for spot in callee.spots:
            candidate = DwarfCandidate(self._target, callee.routine.place[0], spot, False)
            site = self._resolved(callee, candidate, (), None)
            place = self._unwound(candidate.space.image, site) if site.binary else None
            # Failing that, the stack pointer tells at least that the call is inside the root's.
            frame = place[0] if place else self._sp if site.binary else None
            yield site, SiteRole(Step.INLINED, callee, frame)

    def _resolved(
        self,
        callee: Callee,
        candidate: Candidate,
        arguments: Sequence[Argument],
        condition: Node | None,
        listing: bool | None = None,
    ) -> Site:
        """With `listing`, as by default without `arguments`, the site gives its parameters."""
        bare, name = candidate.site(), callee.name
        point = Where(name, is_return=bare.is_return, text=name)
        probe = Probe(name, point, tuple(arguments), bare.binary, doubtful=self._root.doubtful)
        resolver = Resolver(probe, self._target, True, True, self._request.bounds, [candidate])
        if condition and not bare.is_return:
            condition = resolver.spelt_out(condition)
        elif condition:  # at the return, an argument's name stands for its value on entry
            named = probe._replace(args=tuple(map(_on_entry, self._root.args)))
            condition = Resolver(named, self._target, candidates=[candidate]).spelt_out(condition)
        is_asked = callee.is_root and bool(condition or (self._root.args and not bare.is_return))
        resolution = resolver.resolve(
            condition=condition,
            allow_missing=not is_asked or bare.is_return,
            listing=not arguments if listing is None else listing,
        )
        self.warnings += resolution.warnings if is_asked else ()
        [site] = resolution.sites
        own = (fetch for fetch in site.fetches if fetch.name not in _COMPILERS_PARAMETERS)
        return site._replace(fetches=tuple(map(_bounded, own)))

    def _condition(self, callee: Callee, at_return: bool) -> Node | None:
        """It is tested at the entry if it can be, as the callees then send nothing."""
        condition = self._request.condition if callee.is_root else None
        return condition if condition and _needs_return(condition) == at_return else None

    def _frame(self, routine: Routine, site: Site) -> tuple[ir.Value, ir.Value] | None:
        if not site.binary or site.address == routine.start:
            return self._frame_on_entry(site)
        return self._unwound(routine.place[0].image, site) if routine.place else None

    def _frame_on_entry(self, site: Site) -> tuple[ir.Value, ir.Value]:
        frame = ir.binary("+", self._sp, pushed_by_call(self._arch))
        is_pushed = pushed_by_call(self._arch)
        return frame, ir.Load(self._sp, 8, bool(site.binary)) if is_pushed else ir.Reg("x30")

    def _unwound(self, image: Image, site: Site) -> tuple[ir.Value, ir.Value] | None:
        """The frame and the return address, by the rules for unwinding."""
        row, registers = image.frames.row(site.address), self._arch.dwarf_registers
        if row is None or row.cfa.kind != "register" or row.cfa.register >= len(registers):
            return None
        frame = ir.binary("+", ir.Reg(registers[row.cfa.register]), row.cfa.offset)
        rule = row.registers.get(row.return_register)
        if rule and rule.kind == "offset":
            return frame, ir.Load(ir.binary("+", frame, rule.offset), 8, True)
        return None if pushed_by_call(self._arch) else (frame, ir.Reg("x30"))


def _needs_return(condition: Node) -> bool:
    return any(
        is_of_return(part)
        or part in (Name("$site"), Name("duration"))
        or (isinstance(part, Call) and part.function == "entry")
        for part in walk(condition)
    )


def _on_entry(argument: Argument) -> Argument:
    return argument._replace(expression=Call("entry", (argument.expression,)))


def _bounded(fetch: Fetch) -> Fetch:
    if fetch.type.size <= LARGEST_VALUE:
        return fetch
    return fetch._replace(type=INT, source=None, missing=_TOO_LARGE)


def _language(routine: Routine) -> str:
    if not isinstance(routine, ProgramRoutine):
        return "kernel"
    if is_go_function(routine.place[0].image, routine.place[1]):
        return "go"
    return "rust" if routine.described and language_of(routine.described) == RUST else "c"


def _has_cheap_exits(candidate: Candidate, routine: Routine) -> bool:
    """A probe on the way to an exit must not lie in a loop, where nothing would count its hits."""
    if not (isinstance(routine, ProgramRoutine) and routine.described) or routine.is_foreign:
        return False
    if isinstance(candidate.lookup(Name("$site")).place, Absent):
        return False
    return not any(routine.is_in_loop(mark.address) for mark in candidate.exit_marks())


def _bare_site(name: str, place: NativeFunction) -> Site:
    text, address = place
    return Site(name, address, binary=text.path, file_offset=text.offset_of(address))
