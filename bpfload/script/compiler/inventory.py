"""What a script's handlers share, and what has been inferred about it so far."""

from __future__ import annotations

import typing
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from types import FunctionType
from typing import Any, cast

from bpfload.errors import UsageError, within
from bpfload.lang import aggregation
from bpfload.objects.spec import Mishap
from bpfload.planner.plan import Scope
from bpfload.script import shapes
from bpfload.script.compiler.writer import constant
from bpfload.script.maps import Counter, Hash, Programs, ScriptMap, Series, Stats
from bpfload.script.messages import MessageFormat
from bpfload.script.shapes import NEVER, SIGNED, Group, Integer, Mismatch, Shape, Text, described
from bpfload.script.source import FunctionSource, OuterName

EVENTS, VARIABLES, GENERATIONS = "events", ".data", "bpfload.generations"
ADDERS = "bpfload.adders"  # for each CPU, how many additions to maps are under way
_ANY_TEXT = Text(256, 255)


class MapUse:
    """How the handlers use one map."""

    def __init__(self, name: str, number: int, script_map: ScriptMap[Any, Any]) -> None:
        self.name, self.number, self.map = name, number, script_map
        self.key: Shape = NEVER
        self.used_keys: Shape = NEVER  # with the bounds that the handlers keep to
        self.value: Shape = SIGNED if isinstance(script_map, Counter) else NEVER
        self.is_only_added_to = not isinstance(script_map, Hash)
        self.is_added_to = isinstance(script_map, Counter)
        self.has_sum = False  # does a Histogram's row add up its values?
        self.default: Shape = SIGNED  # what look-ups give for a missing key

    @property
    def short_key(self) -> str:
        """Give the struct code of a key that shares its word with the generation, or else "".

        That is quicker to hash.
        """
        keys = self.used_keys
        if self.is_only_added_to and isinstance(self.map, Counter) and isinstance(keys, Integer):
            for code, least in (("I", 0), ("i", -(1 << 31))):
                if least <= keys.low and keys.high < least + (1 << 32):
                    return code
        return ""

    @property
    def rows(self) -> int:
        """What has been drained keeps its rows for a while, beside those that follow."""
        return self.map.size * (2 if self.is_only_added_to else 1)


class GlobalUse:
    """A global number. It is unsigned if it is given numbers from 2**63 on, and none below 0."""

    def __init__(self, name: str, number: int, outer: OuterName, first: int) -> None:
        self.name, self.number, self.outer, self.first = name, number, outer, first
        self.given = cast(Integer, _shape_of(first if isinstance(first, bool) else int(first)))

    @property
    def shape(self) -> Integer:
        shown = shapes.BOOL.shown if self.given.is_bool else None
        bounds = SIGNED if self.given.low < 0 else self.given.widened()
        return bounds._replace(shown=shown, user=None)


def sizes_of(use: MapUse) -> tuple[int, int]:
    """Give the bytes of a key and of a value."""
    key = shapes.words_in(use.key) + isinstance(use.map, Series) + use.is_only_added_to
    key -= bool(use.short_key)
    if isinstance(use.map, Series):
        plain = "sum" if use.has_sum else "hist"
        return 8 * key, aggregation.ROWS["stats" if isinstance(use.map, Stats) else plain].size
    return 8 * max(key, 1), 8 * max(shapes.words_in(use.value), 1)


class Inventory:
    """Every change sets `has_changed`, and then the handlers must be lowered again."""

    def __init__(self, constants: dict[str, object]) -> None:
        self.constants = constants  # they take the place of outer names
        self.maps: dict[int, MapUse] = {}  # by the id of the map
        self.programs: dict[int, tuple[str, Programs]] = {}
        self.variables: dict[tuple[int, str], GlobalUse] = {}  # by identity
        self.messages: dict[object, tuple[int, MessageFormat]] = {}
        self.mishaps: dict[Mishap, int] = {}
        self.scope: Scope = "all"  # whom the plan traces
        self.has_sums = self.has_changed = False
        self.records_events = False  # they go to a recording, and not to the script's ring
        self.sources: dict[FunctionType, FunctionSource] = {}
        self._copied: dict[Hashable, tuple[str, Callable[[], object], object]] = {}
        self._names = {EVENTS}

    def source_of(self, function: FunctionType) -> FunctionSource:
        if function not in self.sources:
            self.sources[function] = FunctionSource(function)
        return self.sources[function]

    def notice(self, value: object, name: str) -> None:
        """A map is named after the variable through which a handler first reaches it."""
        if isinstance(value, Programs) and id(value) not in self.programs:
            self.programs[id(value)] = self._unique(name), value
        elif isinstance(value, list | set | dict):
            self.watch(id(value), name, lambda: value)
        elif isinstance(value, ScriptMap) and id(value) not in self.maps:
            use = self.maps[id(value)] = MapUse(self._unique(name), len(self.maps), value)
            use.has_sum = self.has_sums
            with within(f"map {use.name}"):
                self._start(use)

    def watch(self, identity: Hashable, name: str, read: Callable[[], object]) -> None:
        """Note a constant that could change, such as a list or an object's attribute."""
        if identity not in self._copied:
            self._copied[identity] = name, read, copy(read())

    def check_constants(self) -> None:
        """Handlers have a copy of each, and would miss a change in silence."""
        for name, read, first in self._copied.values():
            if read() != first:
                cause = "handlers have what it held when they were compiled"
                raise UsageError(f"{name} has changed", cause, "a Hash, which both sides share")

    def global_use(self, outer: OuterName, first: int) -> GlobalUse:
        if outer.identity not in self.variables:
            name, number = self._unique(outer.name), len(self.variables)
            self.variables[outer.identity] = GlobalUse(name, number, outer, first)
        return self.variables[outer.identity]

    def add_to_global(self, use: GlobalUse, shape: Integer) -> None:
        given = cast(Integer, shapes.joined(use.given, shape._replace(user=None)))
        _refuse_mixed(given, use.name, "a shared number has only one word")
        before, use.given = use.shape, given
        self.has_changed |= use.shape != before

    def message_number(self, identity: object, make: Callable[[], MessageFormat]) -> int:
        if identity not in self.messages:
            self.messages[identity] = len(self.messages) + 1, make()
        return self.messages[identity][0]

    @contextmanager
    def unchanged_on_failure(self) -> Iterator[None]:
        """The readers of a loaded script go on by the types that it was loaded with."""
        maps, variables = dict(self.maps), dict(self.variables)
        before = [(use, dict(vars(use))) for use in (*maps.values(), *variables.values())]
        try:
            yield
        except BaseException:
            self.maps, self.variables = maps, variables
            for use, fields in before:
                vars(use).update(fields)
            raise

    def add_key(self, use: MapUse, shape: Shape) -> None:
        key = _joined(use.key, _roomy(shape, adds=False), f"the keys of {use.name}")
        _refuse_mixed(key, f"a key of {use.name}", "True and 1 are one key, which has one spelling")
        before = use.key, use.short_key
        use.key, use.used_keys = key, shapes.joined(use.used_keys, shape)
        self.has_changed |= before != (use.key, use.short_key)

    def add_value(self, use: MapUse, shape: Shape) -> None:
        value = _joined(use.value, _roomy(shape, adds=False), f"the values of {use.name}")
        value = _roomy(value, adds=use.is_added_to)
        if use.is_added_to:
            _refuse_mixed(value, f"a value of {use.name}", "an addition changes only one word")
        self.has_changed |= value != use.value
        use.value = value

    def note_read(self, use: MapUse) -> None:
        self.has_changed |= use.is_only_added_to
        use.is_only_added_to = False

    def settle(self) -> None:
        """Allow for what only plain functions write, once the handlers have nothing more to say."""
        for use in self.maps.values():
            if use.value == NEVER:
                self.add_value(use, _of_its_kind(use.default))
        for number in self.variables.values():
            if number.given.fits_signed:
                self.add_to_global(number, SIGNED._replace(shown=number.given.shown))

    def _start(self, use: MapUse) -> None:
        declared = typing.get_args(getattr(use.map, "__orig_class__", None))
        for annotation, add in zip(declared, (self.add_key, self.add_value), strict=False):
            add(use, _declared(annotation))
        if not isinstance(use.map, Series):
            for key, value in use.map.items():
                self.add_key(use, _shape_of(key))
                self.add_value(use, _shape_of(value))

    def _unique(self, name: str) -> str:
        name = "".join(c if c.isalnum() else "_" for c in name)
        numbered = (f"{name}_{number}" for number in range(2, len(self._names) + 3))
        name = next(each for each in (name, *numbered) if each not in self._names)
        self._names.add(name)
        return name


def _joined(old: Shape, new: Shape, what: str) -> Shape:
    try:
        return shapes.joined(old, new, widen=True)
    except Mismatch:
        cause = f"here it is {described(new)}, and elsewhere {described(old)}"
        raise UsageError(f"{what} must all have one type", cause, "a map for each type") from None


def _refuse_mixed(shape: Shape, what: str, cause: str) -> None:
    if any(isinstance(part, Integer) and part.is_mixed for part in shapes.parts_of(shape)):
        remedy = "int(...) around the bool; or only bools, the first value too"
        raise UsageError(f"{what} cannot be both a bool and another number", cause, remedy)


def _roomy(shape: Shape, adds: bool) -> Shape:
    """Plain functions may store any number of its kind, and an atomic addition has one word."""
    if isinstance(shape, Group):
        return Group(tuple(_roomy(item, adds=False) for item in shape.items))
    if not isinstance(shape, Integer):
        return shape
    if shape.fits_signed or (adds and shape.is_wide):
        return shape._replace(low=shapes.LEAST, high=shapes.MOST)
    return shape.widened()


def _of_its_kind(shape: Shape) -> Shape:
    if isinstance(shape, Group):
        return Group(tuple(map(_of_its_kind, shape.items)))
    return _ANY_TEXT if isinstance(shape, Text) else SIGNED


def _shape_of(value: object) -> Shape:
    """What earlier handlers have left, such as a stack, says nothing: they will say it again."""
    if isinstance(value, tuple):
        return Group(tuple(map(_shape_of, value)))
    datum = constant(value) if type(value) in (int, bool, str) else None
    return datum.shape if datum else NEVER


def _declared(annotation: object) -> Shape:
    if typing.get_origin(annotation) is tuple:
        items: Iterable[object] = typing.get_args(annotation)
        return Group(tuple(map(_declared, items)))
    known: dict[object, Shape] = {int: SIGNED, bool: shapes.BOOL, str: _ANY_TEXT}
    return known.get(annotation, NEVER)
