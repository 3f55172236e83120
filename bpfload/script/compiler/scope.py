"""The lowering of one handler at one site: its state, and the meaning of names."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from bpfload.errors import BpfError, ResolveError, UsageError, suggest
from bpfload.lang import ir
from bpfload.lang.check import Checker
from bpfload.lang.model import Site
from bpfload.lang.syntax import Name, Node
from bpfload.script import shapes, vocabulary
from bpfload.script.compiler.global_code import GlobalCode
from bpfload.script.compiler.inventory import Inventory
from bpfload.script.compiler.natives import Native, NativeReader
from bpfload.script.compiler.writer import ZERO, Cell, Datum, StatementWriter, Unreached, constant
from bpfload.script.maps import ScriptMap
from bpfload.script.shapes import (
    NEVER,
    Integer,
    Lack,
    Maybe,
    Mismatch,
    Shape,
    Text,
    described,
)
from bpfload.script.source import FunctionSource, Located, OuterName
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class Known(NamedTuple):
    """A Python object that the compiler has in hand: a constant, a map, a function or a module."""

    value: Any


Meaning = Known | Datum | Native
VariableKey = tuple[tuple[ast.Call, ...], str]  # the calls that lead to its function, and its name
UNSET = Datum(Maybe(NEVER, frozenset([Lack.UNSET])), (ir.Const(Lack.UNSET.value),))


class Setting(NamedTuple):
    """What a handler is lowered for."""

    site: Site
    checker: Checker
    parameters: Mapping[str, Node | Known]
    target: Target
    string_size: int
    doubtful: bool
    origin: int = 0  # the address from which the checker's objects count
    any_task: bool = False  # the handler has no guard


class Activation:
    """One function, as the handler itself or inlined at one call."""

    def __init__(self, source: FunctionSource, calls: tuple[ast.Call, ...]) -> None:
        self.source, self.calls = source, calls
        self.declarations: list[ir.Statement] = []
        self.cells: dict[str, Cell] = {}
        self.fixed: dict[str, Meaning] = {}  # the variables that need no place
        self.loops: list[str] = []
        self.end = f"{source.node.name}()"  # names its block


class PassNumber(ir.Local):
    """A loop's counter. It is the same throughout a pass, and on every path through that."""


class _Read(NamedTuple):
    """A value of the probed code that has been read wherever `key` is assigned."""

    key: VariableKey
    datum: Datum
    activation: Activation


class HandlerScope:
    """`shapes` holds what earlier passes have inferred about the variables, and grows."""

    def __init__(
        self,
        inventory: Inventory,
        setting: Setting,
        source: FunctionSource,
        shapes: dict[VariableKey, Shape],
        writer: StatementWriter,
    ) -> None:
        self.inventory, self.setting, self.w, self._shapes = inventory, setting, writer, shapes
        self.reader = NativeReader(writer, setting.checker, setting.string_size, setting.doubtful)
        self.stack = [Activation(source, ())]
        self.assigned: set[VariableKey] | None = set()  # surely so by here; None if unreachable
        self._reads, self._read_numbers = dict[Node, _Read](), count()
        self.errors: list[BpfError] = []  # they count only once the shapes are settled
        self.absences: dict[Located, ResolveError] = {}  # they count only if every site has them

    @property
    def here(self) -> Activation:
        return self.stack[-1]

    def text(self, node: Located) -> str:
        return self.here.source.quoted(node)

    def error(self, node: Located, what: str, cause: str = "", remedy: str = "") -> UsageError:
        return self.here.source.error(node, what, cause, remedy)

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """What is assigned inside may not have been, afterwards."""
        before = None if self.assigned is None else set(self.assigned)
        try:
            yield
        finally:
            self.assigned = before

    def look_up(self, node: ast.Name) -> Meaning:
        name, here = node.id, self.here
        if name not in here.source.locals:
            return self._outer(node)
        key = here.calls, name
        if self.assigned is not None and key not in self.assigned:
            self._widen(key, UNSET.shape)
        if name in here.fixed and key not in self._shapes:
            return here.fixed[name]
        datum = self.cell(here, name).datum
        if datum.shape == UNSET.shape and name in here.source.function.__globals__:
            cause = "this function assigns to it, so it is a local one"
            raise self.error(node, f"{name} has no value here", cause, f"global {name}")
        if isinstance(datum.shape, Maybe) and Lack.UNSET in datum.shape.lacks:
            datum = self.w.required(datum, name, frozenset(Lack) - {Lack.UNSET})
        return self.w.snapshot(datum, name) if name in here.source.walrus_targets else datum

    def bind(self, name: str, meaning: Meaning, *, is_first: bool = False) -> None:
        """`is_first` says that it is a parameter's argument, which no assignment has written."""
        here = self.here
        is_only = here.source.assignments[name] == (0 if is_first else 1)
        is_only = is_only and (is_first or all(p.arg != name for p in here.source.parameters))
        is_only = is_only and (here.calls, name) not in self._shapes
        needs_no_place = isinstance(meaning, Known) or (is_first and _is_kept_by_caller(meaning))
        if isinstance(meaning, Datum) and len(meaning.words) == 1:
            needs_no_place |= isinstance(meaning.word, PassNumber)
        if isinstance(meaning, Native) and not meaning.is_text:
            needs_no_place |= meaning.is_of_entry
        if is_only and not needs_no_place and isinstance(meaning, Native) and meaning.is_text:
            meaning, needs_no_place = self.read(meaning, name, frozenset(Lack)), True
            _prolong(meaning, here)
        if is_only and needs_no_place:
            here.fixed[name] = meaning
            if self.assigned is not None:
                self.assigned.add((here.calls, name))
        else:
            self.store(here, name, self.datum(meaning, name, frozenset(Lack)))

    def store(self, activation: Activation, name: str, datum: Datum) -> None:
        key = activation.calls, name
        try:
            self._widen(key, datum.shape)
        except Mismatch:
            cause = (
                f"here it is {described(datum.shape)}, and elsewhere {described(self._shapes[key])}"
            )
            raise UsageError(f"{name} must keep one type", cause, "another variable") from None
        self.w.put(self.cell(activation, name), datum)
        if self.assigned is not None:
            self.assigned.add(key)

    def cell(self, activation: Activation, name: str) -> Cell:
        shape = self._shapes.get((activation.calls, name), NEVER)
        if name not in activation.cells or activation.cells[name].datum.shape != shape:
            with self.w.aside(activation.declarations):
                cell = activation.cells[name] = self.w.cell(name, shape)
                if isinstance(shape, Maybe) and Lack.UNSET in shape.lacks:
                    self.w.put(cell, UNSET)
        return activation.cells[name]

    def datum(self, meaning: Meaning, name: str, allowed: frozenset[Lack] = frozenset()) -> Datum:
        """Give a value's words. A lack ends the run, unless it is `allowed`."""
        if isinstance(meaning, Native):
            return self.read(meaning, name, allowed)
        if isinstance(meaning, Known) and meaning.value is vocabulary.task:
            return self.reader.read(self.setting.checker.check(Name("$task")), name, allowed)
        datum = constant(meaning.value) if isinstance(meaning, Known) else meaning
        if datum is None:
            assert isinstance(meaning, Known)
            raise _no_value(name, meaning.value)
        return self.w.required(datum, name, allowed)

    def read(
        self, native: Native, name: str, allowed: frozenset[Lack], *, whole: bool = False
    ) -> Datum:
        """A number or a text that has surely been read already is not read again."""
        earlier = self._reads.get(native.tree)
        if earlier and earlier.key in (self.assigned or ()):
            _prolong(earlier.datum, earlier.activation)
            return self.w.required(earlier.datum, name, allowed)
        start = len(self.w.statements)
        datum = self.reader.read(native.found, name, allowed, whole=whole)
        has_cell = any(isinstance(each, ir.Try) for each in self.w.statements[start:])
        is_simple = isinstance(_inner(datum.shape), Integer | Text)
        if has_cell and is_simple and native.is_steady and self.assigned is not None:
            self.assigned.add(key := ((), f"read {next(self._read_numbers)}"))
            self._reads[native.tree] = _Read(key, datum, self.here)
        return datum

    def reached(self, datum: Datum) -> Datum:
        if datum.shape == NEVER:
            raise Unreached
        return datum

    def shared_variable(self, name: str) -> GlobalCode | None:
        """Give an outer number that some function assigns to."""
        source = self.here.source
        outer = OuterName(source.function, name)
        if name in source.locals or not source.is_changed_by_functions(name):
            return None
        try:
            value = self.inventory.constants.get(name, outer.get())
        except KeyError:
            raise UsageError(f"{name} has no first value", remedy=f"{name} = 0, outside") from None
        if not isinstance(value, int):
            cause = f"a function assigns to it, and it is {type(value).__name__}"
            raise UsageError(f"a handler cannot share {name}", cause, "a number, or a Hash")
        return GlobalCode(self.w, self.inventory, self.inventory.global_use(outer, value))

    def known(self, value: object, name: str) -> Known:
        self.inventory.notice(value, name)
        return Known(value)

    def _outer(self, node: ast.Name) -> Meaning:
        name, function = node.id, self.here.source.function
        if shared := self.shared_variable(name):
            return shared.get()
        if name in self.inventory.constants:
            return Known(self.inventory.constants[name])
        try:
            return self.known(OuterName(function, name).get(), name)
        except KeyError:
            known = (*self.here.source.locals, *function.__globals__)
            remedy = suggest(name, known, "a parameter of that name, for a variable of the site")
            raise self.error(node, f"{name} is not defined", remedy=remedy) from None

    def _widen(self, key: VariableKey, shape: Shape) -> None:
        old = self._shapes.get(key, NEVER)
        self._shapes[key] = shapes.joined(old, shape, widen=True)
        self.inventory.has_changed |= self._shapes[key] != old


def _inner(shape: Shape) -> Shape:
    return shape.inner if isinstance(shape, Maybe) else shape


def _is_kept_by_caller(argument: Meaning) -> bool:
    is_text = isinstance(argument, Datum) and isinstance(_inner(argument.shape), Text)
    return is_text or isinstance(argument, Native)


def _prolong(datum: Datum, activation: Activation) -> None:
    """Let the cells of a value that was read last until a function's end."""
    for word in datum.words:
        place = ir.base_and_offset(word.address)[0] if isinstance(word, ir.DirectLoad) else word
        assert isinstance(place, ir.Buffer | ir.Local)
        declaration = ir.Allot(place) if isinstance(place, ir.Buffer) else ir.Assign(place, ZERO)
        if declaration not in activation.declarations:
            activation.declarations.append(declaration)


def _no_value(name: str, value: object) -> UsageError:
    remedies = {
        float: "whole numbers; print and emit can divide with /",
        bytes: "text, without the b",
        list: "a tuple",
    }
    remedy = "one of its entries" if isinstance(value, ScriptMap) else remedies.get(type(value))
    cause = f"it is {type(value).__name__}, and the kernel has numbers, text and tuples"
    return UsageError(f"{name} cannot be a value in a handler", cause, remedy or "")
