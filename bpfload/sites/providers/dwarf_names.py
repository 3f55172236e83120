"""The variables and types at one spot in code that DWARF describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from bpfload.errors import ResolveError, suggest
from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.file import STT_FUNC, STT_OBJECT
from bpfload.formats.elf.source_names import last_component
from bpfload.lang import access
from bpfload.lang.access import Object
from bpfload.lang.check import Checker
from bpfload.lang.dwarf_types import C_LANGUAGES, CPP_LANGUAGES, RUST, language_of, type_at, type_of
from bpfload.lang.ir import Computed, Const, DirectLoad, Reg, Value
from bpfload.lang.kept import EXIT
from bpfload.lang.locations import InMemory, Location, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.model import Argument, ExitMark, Site, SiteWarning, listed
from bpfload.lang.on_entry import as_on_entry
from bpfload.lang.syntax import Name, Node
from bpfload.lang.types import VOID, SourceType, integer, pointer_to
from bpfload.lang.views.table import owns_contents
from bpfload.sites import convention, go_convention
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.positions import position_of
from bpfload.sites.providers.candidate import Candidate, gone_at_return, unknown_exit
from bpfload.sites.spaces import Here, Space
from bpfload.sites.spots import counting, instances
from bpfload.sites.spots.entries import Spot
from bpfload.sites.variables.doubts import Evidence
from bpfload.sites.variables.frame import FunctionFrame, may_be_rewritten, may_drop_result
from bpfload.sites.variables.scopes import Scope, find_enum, find_global, find_type
from bpfload.sites.variables.settling import Settler
from bpfload.sites.variables.undeclared import is_go_function, undeclared_argument
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.sites.rust.futures import Future
    from bpfload.sites.spots.exit_lines import ExitNames

_FALSE_HIT = "its probe may also fire where the variable has another value, or none"
_MAY_BE_DROPPED = "clang before 15 does not say when it drops the result of a static function"


class DwarfCandidate(Candidate):
    def __init__(self, target: Target, space: Space, spot: Spot, is_return: bool) -> None:
        self.space, self._image, self._info = space, space.image, space.image.info
        self.arch, self.user = space.image.arch, space.user
        self._target, self._is_return = target, is_return
        self.spot = self._unmoved = spot
        self.position = spot.position  # where locations are looked up
        self.scope = Scope(spot, spot.instance) if spot.instance else None
        self.function = instances.outermost(spot.instance) if spot.instance else None
        self._found: dict[Name, Object] = {}
        self._evidence: dict[Position, Evidence] = {}

    def names(self, parameters_only: bool = False) -> list[str]:
        """The variables in scope. Locals hold nothing yet at an entry, and are gone at a return."""
        if self.scope is None:
            return []
        parameters_only |= self._is_return
        if self.spot.is_call and (future := self.at_entry()._future):
            return future.names()
        variables = self.scope.variables.items()
        return [
            name
            for name, v in variables
            if (v.tag != "variable" and not go_convention.is_result(v))
            or not (parameters_only or v.number("artificial"))
        ]

    def at_entry(self) -> DwarfCandidate:
        return self._entry if self._is_return else self

    @cached_property
    def _entry(self) -> DwarfCandidate:
        """It never moves, as a call is seen at its first instruction."""
        spot = self.spot
        if spot.instance and spot.is_entry and not self.user:  # ftrace's padding may come first
            spot = spot._replace(
                position=instances.entry_of(spot.instance, self._image) or spot.position
            )
        return DwarfCandidate(self._target, self.space, spot, False)

    def kept(self, found: Object) -> Object:
        return as_on_entry(found, self._goroutine) if self._is_return else found

    @cached_property
    def _goroutine(self) -> Value | None:
        if not (self.user and is_go_function(self._image, self.spot)):
            return None
        from bpfload.sites.goroutines import running_goroutine

        return running_goroutine(self._image, self._target)

    def settle(self, arguments: Sequence[Argument], checker: Checker) -> Mapping[Node, Object]:
        if not (self.scope and self.function and self.spot.is_entry) or self._is_return:
            return {}
        return Settler(self, self.scope, self.function, arguments, checker).settle()

    def move(self, address: int, position: Position) -> None:
        self.spot = self.spot._replace(position=position._replace(address=address))
        self.position, self._found = position, {}

    def frame_at(self, position: Position) -> FunctionFrame:
        assert self._info and self.function
        return FunctionFrame(
            self.space, self._info, self.function, position, Here(position.address)
        )

    def lookup(self, name: Name) -> Object:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: Name) -> Object:
        text, scope = name.text, self.scope
        if text == "$retval":
            return self._result()
        if text == "$site":
            return self._exit()
        if text == "$goid":
            from bpfload.sites.goroutines import goroutine_id

            return goroutine_id(self._image, self.spot, self._target)
        if self.spot.is_call and (future := self.at_entry()._future) and text in future.names():
            return self.kept(future.between_polls(text))
        if scope and self._info and text[0] != "@":
            variable = scope.find(text)
            if variable and not variable.number("declaration"):
                return self._local(scope, variable)
            if not name.is_local and (this := scope.variables.get("this")):
                members = self.type_of(this).target.visible_members()
                if any(member.name == text for member in members):
                    return access.member_named(access.pointee(self._local(scope, this)), text)
        if not name.is_local and (found := self._global(text.removeprefix("@"), text[0] == "@")):
            return found
        if text == "nil" and self._goroutine:
            return Object(pointer_to(VOID), RegisterValue(Const(0)))
        if (position := position_of(text)) is not None:
            if scope and (parameter := scope.own(text)):
                return self._local(scope, parameter)
            start = self.at_entry()._unmoved
            return self.kept(undeclared_argument(self.space, start, scope, position))
        raise self._unknown(text)

    def find_type(self, name: str) -> SourceType | None:
        if not self._info:
            return None
        if entry := find_type(self._info, name, self.spot.instance):
            return type_at(entry, self._info)
        for info in self._info.homes_of(last_component(name.partition("<")[0].rpartition(" ")[2])):
            if entry := find_type(info, name, None):
                return type_at(entry, info)
        return None

    def find_enum(self, enumerator: str) -> SourceType | None:
        entry = find_enum(enumerator, self.spot.instance) if self.spot.instance else None
        if entry and self._info:
            return type_at(entry, self._info)
        return super().find_enum(enumerator)

    def type_names(self) -> set[str]:
        return self._info.names("types") | self._info.names("typedefs") if self._info else set()

    def site(self) -> Site:
        spot, image = self.spot, self._image
        spans = lists.ranges(self.function) if self.function else []
        start = next((start for start, end in spans if start <= spot.address < end), None)
        symbol = image.symbols.containing(spot.address, start)
        site = Site(
            spot.function,
            image.stated(spot.address),
            spot.file,
            spot.line,
            self._is_return,
            symbol=symbol.name if symbol else None,
            symbol_offset=spot.address - symbol.address if symbol else 0,
            may_be_short=spot.missed,
        )
        if spot.instance and spot.is_inlined:
            caller = instances.full_name(next(instances.enclosing(spot.instance), spot.instance))
            call = lines.file_of(spot.instance, "call_file"), spot.instance.own("call_line")
            site = site._replace(caller=caller, call_file=call[0], call_line=call[1])
        return self.space.placed(site, spot.address)

    def warnings(self) -> list[SiteWarning]:
        return [*filter(None, [self._miscount]), *self._folded]

    @cached_property
    def _miscount(self) -> SiteWarning | None:
        if self._is_return:
            return None
        return counting.miscount(self._image, self._unmoved, self.space.user)

    @cached_property
    def _folded(self) -> list[SiteWarning]:
        return list(counting.folded(self._image, self._unmoved))

    def lack_of_names(self) -> str:
        return "" if self.scope else self._image.why_no_debug_info()

    def type_of(self, variable: Entry) -> SourceType:
        assert self._info
        return type_of(variable, self._info)

    @property
    def _here(self) -> Here:
        return Here(self.spot.address, self._is_return)

    def _frame(self) -> FunctionFrame:
        assert self._info and self.function
        is_call = self.spot.is_entry and self.position == self._unmoved.position
        return FunctionFrame(
            self.space, self._info, self.function, self.position, self._here, is_call
        )

    def _local(self, scope: Scope, variable: Entry) -> Object:
        if self._is_return:
            if go_convention.is_result(variable) and variable.name in self._go_results:
                return self._go_results[variable.name]
            if variable.tag == "variable" or go_convention.is_result(variable):
                raise gone_at_return(variable.name, self.spot.function)
            return self.kept(self._entry._local(scope, variable))
        frame, type_ = self._frame(), self.type_of(variable)
        place = frame.variable(variable)
        if (
            scope.is_before(variable)
            and lists.single_location(variable)
            and frame.is_in_frame(place)
        ):
            return Object(type_, Absent(Reason.NOT_YET_SET, "it is declared further on"))
        # What an earlier call has left there may pass for a container.
        if scope.is_on_line_of(variable) and frame.is_in_frame(place) and owns_contents(type_):
            return Object(type_, Absent(Reason.NOT_YET_SET, "this line has yet to build it"))
        if place == Absent() and self._future and not scope.is_before(variable):
            return self._future.while_polled(variable, self.spot.address) or Object(type_, place)
        found = Object(type_, place, doubt=self._doubt(variable, type_, place), user=self.user)
        return access.pointee(found) if go_convention.is_moved_to_heap(variable) else found

    @cached_property
    def _future(self) -> Future | None:
        """That of Rust's async code, if this is the function that polls it."""
        if not (self.spot.instance and self.spot.instance.name.startswith("{async_")):
            return None
        from bpfload.sites.rust.futures import future_of

        return future_of(self.spot.instance, self._frame(), self._image)

    def _doubt(self, variable: Entry, type_: SourceType, place: Location) -> str:
        assert self.function
        if self._is_unoptimised:
            return ""
        if self._miscount and self._miscount.is_over and not self.spot.is_copy:
            return _FALSE_HIT
        if self.position not in self._evidence:
            self._evidence[self.position] = Evidence(self._image, self._unmoved, self.position)
        return self._evidence[self.position].doubt(variable, type_, place)

    @cached_property
    def _is_unoptimised(self) -> bool:
        return self.function is not None and instances.is_unoptimised(self.function)

    def _global(self, name: str, anywhere: bool) -> Object | None:
        variable = (
            find_global(self._info, name, self.spot.instance, anywhere) if self._info else None
        )
        type_ = type_of(variable, self._info) if variable and self._info else None
        if variable and type_ and not variable.own("declaration"):
            owner = self.function or variable
            assert self._info
            frame = FunctionFrame(self.space, self._info, owner, self.position, self._here)
            return Object(type_, frame.place_of(variable))
        if not variable and not anywhere:
            return None
        label = (variable and variable.string("linkage_name")) or name
        named = self._image.symbols.named(label)
        symbols = {
            s.address: s
            for s in named
            if s.name == label and s.type in (0, STT_OBJECT, STT_FUNC) and s.section
        }
        if len(symbols) > 1:
            raise ResolveError(f"the name {name!r} is ambiguous", f"{len(symbols)} symbols have it")
        if not symbols:
            elsewhere = Absent(
                Reason.OUT_OF_REACH, "another binary defines it, or it is thread-local"
            )
            return Object(type_, elsewhere) if type_ else None
        (symbol,) = symbols.values()
        type_ = type_ or integer(symbol.size if symbol.size in (1, 2, 4) else 8, is_hex=True)
        try:
            address = self.space.static(symbol.address, self._here, is_storage=True)
        except Unavailable as lack:
            return Object(type_, lack.absent)
        return Object(type_, InMemory(address, self.space.user))

    def _result(self) -> Object:
        function, arch = self.function, self._image.arch
        if function is None or self._info is None or instances.is_assembly(function):
            return Object(integer(8, is_hex=True), RegisterValue(Reg(arch.result)))
        if self._go_results:
            from bpfload.lang.views.go import results

            return results(self._go_results)
        type_: SourceType = type_of(function, self._info)
        if type_.kind == "void":
            what = f"{self.spot.function} has no $retval"
            if self._go_signature and self._go_signature.may_lack_results:
                cause = "Go 1.17 leaves most results out of its debug info"
                raise ResolveError(what, cause, f"its first word, %{arch.result}; or a later Go")
            raise ResolveError(what, "it returns nothing")
        if language_of(function) == RUST and self.user:
            return self._rust_result(function, type_)
        is_clone = any(
            ".isra" in s.name for s in self._image.symbols.starting_at(self.spot.address)
        )
        if is_clone or function.number("calling_convention") not in (None, 1):
            return Object(
                type_,
                Absent(
                    Reason.UNCERTAIN,
                    f"the optimiser may have dropped the result (see %{arch.result})",
                ),
            )
        if not type_.is_scalar and language_of(function) not in (*C_LANGUAGES, *CPP_LANGUAGES):
            return Object(
                type_,
                Absent(Reason.UNCERTAIN, "its language does not say how a struct is returned"),
            )
        if not type_.is_scalar and self._frame().breaks_convention():
            return Object(type_, convention.UNCERTAIN)
        doubt = _MAY_BE_DROPPED if may_drop_result(function, self._image, self.spot.address) else ""
        if convention.may_be_returned_in_vector(arch, type_):
            doubt = "it is returned in a vector register instead, if the build allowed AVX"
            return Object(type_, InMemory(Reg(arch.result), self.space.user), doubt=doubt)
        place = convention.result_place(arch, type_, self.space.user)
        if given := convention.result_address(arch, type_):
            # LLVM makes that a plain first parameter of a private function, and returns nothing.
            is_private = may_be_rewritten(function, self._image, self.spot.address)
            if is_private != (arch.name == "arm64"):
                pointer = self.kept(Object(integer(8), RegisterValue(given)))
                place = InMemory(access.scalar(pointer), self.space.user)
        return Object(type_, place, doubt=doubt)

    def _rust_result(self, function: Entry, type_: SourceType) -> Object:
        from bpfload.sites.rust.results import RustResult

        text = library_of(self._target).text(self._image.elf.path)
        place = RustResult(text, self._image, function, self._entry._frame()).place(type_)
        if isinstance(place, InMemory):
            address = self.kept(Object(integer(8), RegisterValue(place.address)))
            place = place._replace(address=access.scalar(address))
        return Object(type_, place)

    @cached_property
    def _go_signature(self) -> go_convention.GoSignature | None:
        if not (self.function and go_convention.is_go(self.function)):
            return None
        return go_convention.GoSignature(self.function, self._image, self.spot.address)

    @cached_property
    def _go_results(self) -> dict[str, Object]:
        if not (signature := self._go_signature):
            return {}
        found = zip(signature.results, signature.result_places(), strict=True)
        return {result.name: Object(self.type_of(result), place) for result, place in found}

    def exit_marks(self) -> tuple[ExitMark, ...]:
        return self._exit_names.marks

    def _exit(self) -> Object:
        if not self.user:
            return unknown_exit()
        type_ = SourceType("enum", "return statement", 4, signed=True)
        try:
            type_.constants = self._exit_names.numbers
        except Unavailable as lack:
            return unknown_exit(lack.absent)
        return Object(type_, RegisterValue(Computed((), DirectLoad(EXIT), "the last mark passed")))

    @cached_property
    def _exit_names(self) -> ExitNames:
        from bpfload.sites.spots.exit_lines import exit_names

        library = library_of(self._target)
        function = NativeFunction(library.text(self._image.elf.path), self.spot.address)
        return exit_names(library.body(function), self.function)

    def _unknown(self, name: str) -> ResolveError:
        if name[0] == "@":
            known = self._info.names("variables") if self._info else set()
            near = [f"@{other}" for other in known if other[:1] == name[1:2]]
            return ResolveError(
                f"no global {name[1:]!r} in {self._image.elf.path}", remedy=suggest(name, near)
            )
        what = f"no variable {name!r} in {self.spot.function}"
        if self.scope is None:
            remedy = "building with -g, its debug package, or an argument by position, such as arg0"
            return ResolveError(what, self._image.why_no_debug_info(), remedy)
        if any(
            s.name == name and s.section and not s.may_be_code
            for s in self._image.symbols.named(name)
        ):
            return ResolveError(what, "a symbol has that name, but is not in scope", f"@{name}")
        remedy = suggest(name, self.names()) or "a global, or a register"
        parameters = self.names(parameters_only=True)
        is_news = parameters and listed(parameters) not in remedy
        cause = f"its parameters are {listed(parameters)}" if is_news else ""
        return ResolveError(what, cause, remedy)
