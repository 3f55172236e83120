"""Turns a probe's arguments into Fetches at one spot, which it may move to where they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from bpfload.errors import ResolveError, suggest
from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.file import STT_OBJECT
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.dwarf_types import C_LANGUAGES, CPP_LANGUAGES, language_of, type_of
from bpfload.lang.ir import Reg, Unavailable
from bpfload.lang.locations import Absent, InMemory, Location, RegisterValue
from bpfload.lang.model import Accessor, Argument, Fetch, Site, SiteWarning
from bpfload.lang.types import SourceType, integer
from bpfload.sites import convention, go_convention
from bpfload.sites.spaces import Here, Space
from bpfload.sites.spots import counting, instances
from bpfload.sites.spots.entries import Spot
from bpfload.sites.variables import moving
from bpfload.sites.variables.doubts import Evidence
from bpfload.sites.variables.frame import ASSIGNED, FunctionFrame, may_drop_result
from bpfload.sites.variables.scopes import Scope, find_global
from bpfload.sites.variables.slots import FrameSlot, slot_of

UNFILLED = "its slot in the frame may not have been filled yet"
_FILLED_LATE = "its slot in the frame is filled only with the result of an assignment"
_FALSE_HIT = "its probe may also fire where the variable has another value, or none"
_MAY_BE_DROPPED = "clang before 15 does not say when it drops the result of a static function"


class Fetcher:
    def __init__(
        self, space: Space, spot: Spot, is_return: bool = False, strings: bool = False
    ) -> None:
        self._space, self._image, self._info = space, space.image, space.image.info
        self._is_return, self._strings = is_return, strings
        self.spot = self._unmoved = spot
        self._position = spot.position  # where locations are looked up
        self._scope = Scope(spot, spot.instance) if spot.instance else None
        self._function = instances.outermost(spot.instance) if spot.instance else None
        self._kept: dict[str, Fetch] = {}
        self._evidence: dict[Position, Evidence] = {}
        self.errors: dict[str, ResolveError] = {}

    def names(self, parameters_only: bool = False) -> list[str]:
        """The variables in scope. At an entry, locals hold nothing yet."""
        if self._scope is None or self._is_return:
            return []
        variables = self._scope.variables.items()
        return [
            name
            for name, v in variables
            if (v.tag != "variable" and not go_convention.is_result(v))
            or not (parameters_only or v.number("artificial"))
        ]

    def settle(self, arguments: Sequence[Argument]) -> None:
        """Move an entry probe the least distance that brings the most parameters within reach."""
        scope, function = self._scope, self._function
        if not (scope and function and self.spot.is_entry) or self._is_return:
            return
        wanted = [
            a for a in arguments if (v := scope.variables.get(a.root)) and v.tag != "variable"
        ]
        if not wanted or go_convention.is_go(function):
            return
        is_pinned = any(argument.root[0] == "%" for argument in arguments)
        if not self.spot.is_inlined and self._space.user and instances.is_unoptimised(function):
            address = instances.prologue_end(function, self.spot.address)
            # A loop may start there. Then the calling convention serves, at the entry itself.
            if not is_pinned and address not in instances.code_of(function, self._image).targets:
                self._move(address, Position(address))
            return
        code = instances.code_of(function, self._image)
        if not self.spot.is_inlined and code.is_target(self.spot.address):
            return  # only here can a probe tell a call from a pass of the loop
        if homes := {a.name: home for a in wanted if (home := self._home(scope.variables[a.root]))}:
            self._await_stores(homes, arguments, wanted, is_pinned)
        # With views, gcc places a parameter as soon as it can. A later place is a later value.
        elif len(self._available(wanted)) < len(wanted) and not function.unit.has_views:
            self._await_locations(scope, arguments, wanted, is_pinned)

    def fetch(self, argument: Argument) -> Fetch:
        if (kept := self._kept.get(argument.name)) and kept.expression == argument.expression:
            return kept
        try:
            reached, root = self._root(argument)
            fetch = access.fetch(reached, root, self._space.user, self._strings)
        except ResolveError as error:
            self.errors[argument.name] = error
            return access.failed(argument, error)
        return fetch._replace(expression=argument.expression)

    def site(self) -> Site:
        spot, image = self.spot, self._image
        site = Site(
            spot.function, image.stated(spot.address), spot.file, spot.line, self._is_return
        )
        site = site._replace(may_be_short=spot.missed)
        spans = lists.ranges(self._function) if self._function else []
        start = next((start for start, end in spans if start <= spot.address < end), None)
        if symbol := image.symbols.containing(spot.address, start):
            site = site._replace(symbol=symbol.name, symbol_offset=spot.address - symbol.address)
        if spot.instance and spot.is_inlined:
            caller = instances.full_name(next(instances.enclosing(spot.instance), spot.instance))
            call = lines.file_of(spot.instance, "call_file"), spot.instance.own("call_line")
            site = site._replace(caller=caller, call_file=call[0], call_line=call[1])
        return self._space.placed(site, spot.address)

    def doubts(self) -> list[SiteWarning]:
        return [*filter(None, [self._miscount]), *self._folded]

    @cached_property
    def _miscount(self) -> SiteWarning | None:
        if self._is_return:
            return None
        return counting.miscount(self._image, self._unmoved, self._space.user)

    @cached_property
    def _folded(self) -> list[SiteWarning]:
        return list(counting.folded(self._image, self._unmoved))

    def lack_of_names(self) -> str:
        return "" if self._scope else self._image.why_no_debug_info()

    def _await_locations(
        self, scope: Scope, every: Sequence[Argument], wanted: list[Argument], is_pinned: bool
    ) -> None:
        assert self.spot.instance
        self._keep(wanted)
        best, chosen = set(self._available(wanted)), (self.spot.address, self._position)
        for address, position, passed in self._onward(every, is_pinned):
            before = {a.name: self.fetch(a) for a in wanted}
            self._move(address, position)
            if instances.is_in_body(self.spot.instance, passed):
                for name in self._available(wanted).keys() - best:
                    root = next(a.root for a in wanted if a.name == name)
                    type_ = self._type_of(scope.variables[root])
                    # clang places a bool only once it has masked it.
                    if type_.is_scalar and type_.kind != "bool":
                        self._kept[name] = before[name]
            if (now := set(self._available(wanted))) > best:
                chosen, best = (address, position), now
        self._move(*chosen)

    def _await_stores(
        self,
        homes: dict[str, FrameSlot],
        every: Sequence[Argument],
        wanted: list[Argument],
        is_pinned: bool,
    ) -> None:
        """A parameter whose address is taken has a slot, which holds nothing until it is filled."""
        assert self._function and self._scope and self.spot.instance
        code = instances.code_of(self._function, self._image)
        self._keep([argument for argument in wanted if argument.name not in homes])
        stops, filled = list(self._onward(every, is_pinned)), []
        instance, earlier = self.spot.instance, list(code.straight_before(self.spot.address))
        for argument in (argument for argument in wanted if argument.name in homes):
            home, variable = homes[argument.name], self._scope.variables[argument.root]
            store = next((stop for stop in stops if home.is_stored_by(stop.passed)), None)
            is_scalar, prior = self._type_of(variable).is_scalar, home.first_store(earlier)
            if lists.single_location(variable) is None:
                # The caller may merely keep the value there.
                is_ready = not store and (bool(prior) or not home.is_stored_in(instance))
            elif is_scalar:
                is_ready = bool(prior) and not store
            else:
                store = next((s for s in reversed(stops) if s.passed.effect == "spill"), None)
                is_ready = store is None
            fetch, filling = self.fetch(argument), prior if is_ready else store and store.passed
            if is_scalar and filling and home.is_assignment(filling, instance):
                self._kept[fetch.name] = fetch._replace(doubt=_FILLED_LATE)
            elif is_ready:
                self._kept[fetch.name] = fetch
            elif store and self._home(variable, store.position) == home:
                filled.append(store)
            else:
                self._kept[fetch.name] = fetch._replace(doubt=UNFILLED)
        if filled:
            self._move(*max(filled)[:2])

    def _keep(self, arguments: Sequence[Argument]) -> None:
        """What is within reach at the entry is read from there, as the function may change it."""
        assigned = {f.name: f for f in map(self.fetch, arguments) if f.reason == ASSIGNED}
        self._kept = self._available(arguments) | assigned

    def _onward(self, arguments: Sequence[Argument], is_pinned: bool) -> Iterator[moving.Stop]:
        assert self.spot.instance
        reads = self._strings or any(a.steps or a.cast or a.root[0] == "@" for a in arguments)
        kept = [fetch.source for fetch in self._kept.values() if fetch.source is not None]
        start = self._unmoved.address
        return moving.onward(self._space, self.spot.instance, start, kept, reads, is_pinned)

    def _move(self, address: int, position: Position) -> None:
        self.spot = self.spot._replace(position=position._replace(address=address))
        self._position = position

    def _available(self, arguments: Sequence[Argument]) -> dict[str, Fetch]:
        fetches = map(self.fetch, arguments)
        return {f.name: f for f in fetches if f.source is not None and ir.is_certain(f.source)}

    def _home(self, parameter: Entry, position: Position | None = None) -> FrameSlot | None:
        """The slot in the frame that an inlined parameter has, in optimised code."""
        assert self._function and self._info
        if not self.spot.is_inlined or instances.is_unoptimised(self._function):
            return None
        frame = self._frame()
        if position:
            frame = FunctionFrame(
                self._space, self._info, self._function, position, Here(position.address)
            )
        return slot_of(frame.place_of(parameter), instances.code_of(self._function, self._image))

    def _type_of(self, variable: Entry) -> SourceType:
        assert self._info
        return type_of(variable, self._info)

    @property
    def _here(self) -> Here:
        return Here(self.spot.address, self._is_return)

    def _frame(self) -> FunctionFrame:
        assert self._info and self._function
        is_call = self.spot.is_entry and self._position == self._unmoved.position
        return FunctionFrame(
            self._space, self._info, self._function, self._position, self._here, is_call
        )

    def _root(self, argument: Argument) -> tuple[Argument, Object]:
        name, scope = argument.root, self._scope
        if name[0] == "%":
            return argument, access.register(name, self._image.arch)
        if name == "$retval":
            return argument, self._result()
        if scope and self._info and name[0] != "@":
            variable = scope.find(name)
            if variable and not variable.number("declaration"):
                return argument, self._local(scope, variable)
            if not argument.is_local and (this := scope.variables.get("this")):
                type_ = type_of(this, self._info)
                if any(member.name == name for member in type_.target.visible_members()):
                    steps = (Accessor("->", name), *argument.steps)
                    return argument._replace(root="this", steps=steps), self._local(scope, this)
        for reading in () if argument.is_local else argument.readings():
            if found := self._global(reading.root.removeprefix("@"), name[0] == "@"):
                return reading, found
        raise self._unknown(name)

    def _local(self, scope: Scope, variable: Entry) -> Object:
        frame, type_ = self._frame(), self._type_of(variable)
        place = frame.variable(variable)
        if (
            scope.is_before(variable)
            and lists.single_location(variable)
            and frame.is_in_frame(place)
        ):
            return Object(type_, Absent("it is declared further on"))
        return Object(type_, place, doubt=self._doubt(variable, type_, place))

    def _doubt(self, variable: Entry, type_: SourceType, place: Location) -> str:
        assert self._function
        if self._is_unoptimised:
            return ""
        if self._miscount and self._miscount.is_over and not self.spot.is_copy:
            return _FALSE_HIT
        if self._position not in self._evidence:
            self._evidence[self._position] = Evidence(self._image, self._unmoved, self._position)
        return self._evidence[self._position].doubt(variable, type_, place)

    @cached_property
    def _is_unoptimised(self) -> bool:
        return self._function is not None and instances.is_unoptimised(self._function)

    def _global(self, name: str, anywhere: bool) -> Object | None:
        variable = (
            find_global(self._info, name, self.spot.instance, anywhere) if self._info else None
        )
        type_ = type_of(variable, self._info) if variable and self._info else None
        if variable and type_ and not variable.own("declaration"):
            owner = self._function or variable
            assert self._info
            frame = FunctionFrame(self._space, self._info, owner, self._position, self._here)
            return Object(type_, frame.place_of(variable))
        if not variable and not anywhere:
            return None
        label = (variable and variable.string("linkage_name")) or name
        named = self._image.symbols.named(label)
        symbols = {
            s.address: s
            for s in named
            if s.name == label and s.type in (0, STT_OBJECT) and s.section
        }
        if len(symbols) > 1:
            raise ResolveError(f"the name {name!r} is ambiguous", f"{len(symbols)} symbols have it")
        if not symbols:
            elsewhere = Absent("another binary defines it, or it is thread-local")
            return Object(type_, elsewhere) if type_ else None
        (symbol,) = symbols.values()
        type_ = type_ or integer(symbol.size if symbol.size in (1, 2, 4) else 8, is_hex=True)
        try:
            address = self._space.static(symbol.address, self._here, is_storage=True)
        except Unavailable as lack:
            return Object(type_, Absent(str(lack)))
        return Object(type_, InMemory(address, self._space.user))

    def _result(self) -> Object:
        function, arch = self._function, self._image.arch
        if function is None or self._info is None or instances.is_assembly(function):
            return Object(integer(8, is_hex=True), RegisterValue(Reg(arch.result)))
        results = filter(go_convention.is_result, function.children("formal_parameter"))
        type_: SourceType = type_of(next(results, function), self._info)
        if type_.kind == "void":
            raise ResolveError(f"{self.spot.function} has no $retval", "it returns nothing")
        if go_convention.is_go(function):
            registers = go_convention.registers_of(function, self._image, self.spot.address)
            return Object(type_, go_convention.result_place(type_, registers))
        is_clone = any(
            ".isra" in s.name for s in self._image.symbols.starting_at(self.spot.address)
        )
        if is_clone or function.number("calling_convention") not in (None, 1):
            return Object(
                type_, Absent(f"the optimiser may have dropped the result (see %{arch.result})")
            )
        if not type_.is_scalar and language_of(function) not in (*C_LANGUAGES, *CPP_LANGUAGES):
            return Object(type_, Absent("its language does not say how a struct is returned"))
        if not type_.is_scalar and self._frame().breaks_convention():
            return Object(type_, convention.UNCERTAIN)
        doubt = _MAY_BE_DROPPED if may_drop_result(function, self._image, self.spot.address) else ""
        if convention.may_be_returned_in_vector(arch, type_):
            doubt = "it is returned in a vector register instead, if the build allowed AVX"
            return Object(type_, InMemory(Reg(arch.result), self._space.user), doubt=doubt)
        return Object(type_, convention.result_place(arch, type_, self._space.user), doubt=doubt)

    def _unknown(self, name: str) -> ResolveError:
        if name[0] == "@":
            known = self._info.names("variables") if self._info else set()
            near = [f"@{other}" for other in known if other[:1] == name[1:2]]
            return ResolveError(
                f"no global {name[1:]!r} in {self._image.elf.path}", remedy=suggest(name, near)
            )
        what = f"no variable {name!r} in {self.spot.function}"
        if self._scope is None:
            remedy = (
                "building with -g, its debug package, or a register such as %"
                + self._image.arch.arguments[0]
            )
            return ResolveError(what, self._image.why_no_debug_info(), remedy)
        if any(
            s.name == name and s.section and not s.may_be_code
            for s in self._image.symbols.named(name)
        ):
            return ResolveError(what, "a symbol has that name, but is not in scope", f"@{name}")
        return ResolveError(what, remedy=suggest(name, self.names()) or "a global, or a register")
