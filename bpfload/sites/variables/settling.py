"""Moves an entry probe the least distance that brings the most parameters within reach."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Protocol

from bpfload.errors import ResolveError
from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.lang import ir, syntax
from bpfload.lang.access import Object
from bpfload.lang.check import Checker
from bpfload.lang.missing import Reason
from bpfload.lang.model import Argument, Fetch
from bpfload.lang.nodes import walk
from bpfload.lang.syntax import Formatted, Index, MemberOf, Name, Node, RawOffset
from bpfload.lang.types import SourceType
from bpfload.sites import go_convention
from bpfload.sites.positions import position_of
from bpfload.sites.spaces import Space
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot
from bpfload.sites.variables import moving
from bpfload.sites.variables.frame import FunctionFrame
from bpfload.sites.variables.scopes import Scope
from bpfload.sites.variables.slots import FrameSlot, slot_of

_UNFILLED = "its slot in the frame may not have been filled yet"
_FILLED_LATE = "its slot in the frame is filled only with the result of an assignment"


class Movable(Protocol):
    space: Space
    spot: Spot
    position: Position

    def move(self, address: int, position: Position) -> None: ...
    def frame_at(self, position: Position) -> FunctionFrame: ...
    def type_of(self, variable: Entry) -> SourceType: ...


class Settler:
    """It goes by paths, such as `r->id`. One that is kept is read as it was before a move."""

    def __init__(
        self,
        site: Movable,
        scope: Scope,
        function: Entry,
        arguments: Sequence[Argument],
        checker: Checker,
    ) -> None:
        self._site, self._function, self._checker = site, function, checker
        self._start, self._trees = site.spot, tuple(a.expression for a in arguments)
        self._roots = _roots_of(self._trees)
        variables = ((path, scope.own(root.text)) for path, root in self._roots.items())
        self._wanted = {path: v for path, v in variables if v and v.tag != "variable"}
        self._scope, self._kept = scope, dict[Node, Object]()

    @property
    def _is_pinned(self) -> bool:
        names = (root.text for root in self._roots.values())
        return any(
            name[0] == "%" or (position_of(name) is not None and not self._scope.own(name))
            for name in names
        )

    def settle(self) -> dict[Node, Object]:
        spot, function = self._start, self._function
        if not self._wanted or go_convention.is_go(function):
            return {}
        code = instances.code_of(function, self._site.space.image)
        if not spot.is_inlined and self._site.space.user and instances.is_unoptimised(function):
            address = instances.prologue_end(function, spot.address)
            # A loop may start there. Then the calling convention serves, at the entry itself.
            if not self._is_pinned and address not in code.targets:
                self._site.move(address, Position(address))
            return {}
        homes = self._wanted.items() if spot.is_inlined else ()
        if slots := {path: home for path, v in homes if (home := self._home(v, spot.position))}:
            self._await_stores(slots)
        # With views, gcc places a parameter as soon as it can. A later place is a later value.
        # And only at a function's very start can a probe tell a call from a pass of a loop there.
        elif (
            self._available() < self._wanted.keys()
            and not function.unit.has_views
            and (spot.is_inlined or not code.is_target(spot.address))
        ):
            self._await_locations()
        return self._kept

    def _await_locations(self) -> None:
        assert self._start.instance
        self._keep(self._wanted)
        best, chosen = self._available(), (self._start.address, self._site.position)
        for address, position, passed in self._onward():
            before = {path: self._object(path) for path in self._wanted}
            self._site.move(address, position)
            if instances.is_in_body(self._start.instance, passed):
                for path in self._available() - best:
                    type_ = self._site.type_of(self._wanted[path])
                    # clang places a bool only once it has masked it.
                    if type_.is_scalar and type_.kind != "bool":
                        self._keep_as(path, before[path])
            if (now := self._available()) > best:
                chosen, best = (address, position), now
        self._site.move(*chosen)

    def _await_stores(self, homes: dict[Node, FrameSlot]) -> None:
        """A parameter whose address is taken has a slot, which holds nothing until it is filled."""
        instance = self._start.instance
        assert instance
        code = instances.code_of(self._function, self._site.space.image)
        self._keep(self._wanted.keys() - homes.keys())
        stops, filled = list(self._onward()), []
        earlier = list(code.straight_before(self._start.address))
        for path, home in homes.items():
            variable = self._wanted[path]
            store = next((stop for stop in stops if home.is_stored_by(stop.passed)), None)
            is_scalar, prior = self._site.type_of(variable).is_scalar, home.first_store(earlier)
            if lists.single_location(variable) is None:
                # The caller may merely keep the value there.
                is_ready = not store and (bool(prior) or not home.is_stored_in(instance))
            elif is_scalar:
                is_ready = bool(prior) and not store
            else:
                store = next((s for s in reversed(stops) if s.passed.effect == "spill"), None)
                is_ready = store is None
            found, filling = self._object(path), prior if is_ready else store and store.passed
            if is_scalar and filling and home.is_assignment(filling, instance):
                self._keep_as(path, found, _FILLED_LATE)
            elif is_ready:
                self._keep_as(path, found)
            elif store and self._home(variable, store.position) == home:
                filled.append(store)
            else:
                self._keep_as(path, found, _UNFILLED)
        if filled:
            self._site.move(*max(filled)[:2])

    def _keep(self, paths: Iterable[Node]) -> None:
        """What is within reach at the entry is read from there, as the function may change it."""
        for path in paths:
            fetch = self._fetch(path)
            if _is_certain(fetch) or (fetch.missing and fetch.missing.reason is Reason.ASSIGNED):
                self._keep_as(path, self._object(path))

    def _keep_as(self, path: Node, found: Object | None, doubt: str = "") -> None:
        if found:
            self._kept[path] = found._replace(doubt=doubt or found.doubt)

    def _onward(self) -> Iterator[moving.Stop]:
        assert self._start.instance
        reading = MemberOf | Index | RawOffset | Formatted | syntax.Quoted
        reads = self._checker.strings or any(
            isinstance(part, reading) or (isinstance(part, Name) and part.text.startswith("@"))
            for part in walk(self._trees)
        )
        # An expression may follow a kept pointer, which its path alone does not show.
        follows = any(
            isinstance(part, reading) and not syntax.root_of(part) for part in walk(self._trees)
        )
        kept = [fetch.source for fetch in map(self._fetch, self._kept) if fetch.source is not None]
        return moving.onward(
            self._site.space, self._start.instance, self._start.address, kept,
            reads=reads, follows=follows, pinned=self._is_pinned,
        )  # fmt: skip

    def _available(self) -> set[Node]:
        return {path for path in self._wanted if _is_certain(self._fetch(path))}

    def _fetch(self, path: Node) -> Fetch:
        checker = self._checker.given(self._kept)
        fetch = checker.fetch(Argument("", path))
        # A flexible array has no size, but an expression may index it.
        return checker.fetch(Argument("", syntax.Unary("&", path))) if fetch.errors else fetch

    def _object(self, path: Node) -> Object | None:
        try:
            return self._checker.given(self._kept).check(path)
        except ResolveError:
            return None  # it is reported when its argument is checked

    def _home(self, parameter: Entry, position: Position) -> FrameSlot | None:
        """Return the slot in the frame that an inlined parameter has, in optimised code."""
        if not self._start.is_inlined or instances.is_unoptimised(self._function):
            return None
        place = self._site.frame_at(position).place_of(parameter)
        return slot_of(place, instances.code_of(self._function, self._site.space.image))


@lru_cache(16)
def _roots_of(trees: tuple[Node, ...]) -> dict[Node, Name]:
    return dict(syntax.paths(trees))


def _is_certain(fetch: Fetch) -> bool:
    source = fetch.source
    return isinstance(source, ir.Reg) or (source is not None and ir.gap_in(source) is None)
