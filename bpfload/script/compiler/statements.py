"""Lowers Python's statements, but for loops."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress

from bpfload.errors import BpfError, UsageError
from bpfload.lang import ir
from bpfload.script import shapes
from bpfload.script.compiler.comparisons import Comparisons
from bpfload.script.compiler.expressions import ANY_LACK, OPERATORS
from bpfload.script.compiler.map_code import MapCode
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known, Meaning
from bpfload.script.compiler.subscripts import searchable
from bpfload.script.compiler.writer import Datum, Unreached, items_of
from bpfload.script.maps import ScriptMap, Series
from bpfload.script.shapes import Group

RESULT = "the result"
MAX_STATEMENTS = 5000
_TOO_LARGE = (
    "the handler is too large",
    f"by here it has {MAX_STATEMENTS} statements, with a copy for each call and each tuple's item",
    "a loop over a range, or several handlers",
)
TOO_DEEP = "this is nested too deeply", "", "several statements, with variables for the parts"
_REFUSED: dict[type, tuple[str, str]] = {
    ast.Try: ("a handler has no exceptions", "a test such as `x is None` or `key in table`"),
    ast.Raise: ("a handler has no exceptions", "return; or assert, which is counted"),
    ast.With: ("a handler has no `with`", "the statements alone"),
    ast.Match: ("a handler has no `match`", "if and elif"),
    ast.Import: ("a handler cannot import", "an import at the top of the file"),
    ast.ImportFrom: ("a handler cannot import", "an import at the top of the file"),
}
_NO_DEFINITION = "a handler cannot run this statement", "moving it out of the handler"


class Statements(Comparisons):
    _size = 0  # in statements
    size_error: BpfError | None = None  # it ends the lowering, and the inference too

    def loop(self, node: ast.For | ast.While) -> None:
        raise NotImplementedError

    def body(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            if self.assigned is None or self.size_error:
                break
            self._size += 1
            if self._size > MAX_STATEMENTS:
                self.size_error = self.error(statement, *_TOO_LARGE)
                break
            with self.w.block():
                self.w.at(self.here.source.line(statement))
                try:
                    self._statement(statement)
                except RecursionError:
                    self.errors.append(self.error(statement, *TOO_DEEP))
                except Unreached:
                    pass
                except BpfError as error:
                    self.errors.append(self.here.source.marking(statement, error))

    def leave(self, label: str) -> None:
        self.w.add(ir.Leave(label))
        self.assigned = None

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.meaning(value)
            case ast.Assign([ast.Subscript() as target], value):
                self.assign(target, self.value(value))
            case ast.Assign([ast.Name() as target], value) | ast.AnnAssign(
                target, value=ast.expr() as value
            ):
                self.assign(target, self.meaning(value))
            case ast.Assign(targets, value):
                meaning = self.meaning(value)
                # The items of a tuple are read one by one, as some may be missing.
                if not (isinstance(meaning, Native) and meaning.is_steady and meaning.fixed_length):
                    meaning = self._held(meaning, self.text(value))
                for each in targets:
                    self.assign(each, meaning)
            case ast.AugAssign():
                self._update(node)
            case ast.Delete(targets):
                for each in targets:
                    self._entry_of(each).delete()
            case ast.Assert(test):
                with self.w.block(holds := self.label("the assertion", node)):
                    self.jump(test, True, holds)
                    self.w.add(*self.w.ending(f"the assertion {self.text(test)} failed"))
            case ast.Return(value):
                meaning = self.meaning(value) if value else Known(None)
                self.give(meaning, self.text(value or node))
            case ast.If():
                self._if(node)
            case ast.While() | ast.For():
                self.loop(node)
            case ast.Break():
                self.leave(self.here.loops[-1])
            case ast.Continue():
                self.leave(f"this pass of {self.here.loops[-1]}")
            case _:
                what, remedy = _REFUSED.get(type(node), _NO_DEFINITION)
                raise UsageError(what, remedy=remedy)

    def give(self, meaning: Meaning, name: str) -> None:
        """Return from the function."""
        try:
            self.store(self.here, RESULT, self.datum(meaning, name, ANY_LACK))
        finally:
            self.leave(self.here.end)

    def _held(self, meaning: Meaning, name: str) -> Meaning:
        if isinstance(meaning, Known):
            return meaning
        return self.w.snapshot(self.datum(meaning, name, ANY_LACK), name)

    def assign(self, target: ast.expr, meaning: Meaning) -> None:
        name = self.text(target)
        if isinstance(target, ast.Name) and (shared := self.shared_variable(target.id)):
            shared.set(self.number(meaning, name))
        elif isinstance(target, ast.Name):
            self.bind(target.id, meaning)
        elif isinstance(target, ast.Tuple | ast.List):
            datum = self.datum(meaning, name) if isinstance(meaning, Datum) else None
            is_unreached = datum and datum.shape == shapes.NEVER
            items = (
                [datum] * len(target.elts)
                if datum and is_unreached
                else self._items(datum or meaning, name)
            )
            if items is None or len(items) != len(target.elts):
                raise self.error(target, f"{name} needs a tuple of {len(target.elts)} values")
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each, item)
        else:
            value = self.complete(meaning, f"the value for {name}")
            self._entry_of(target).set(value)

    def _items(self, meaning: Meaning, name: str) -> Sequence[Meaning] | None:
        if isinstance(meaning, Known) and not isinstance(meaning.value, ScriptMap):
            is_listable = isinstance(meaning.value, Iterable) and hasattr(meaning.value, "__len__")
            return (
                [self.known(item, name) for item in searchable(meaning.value)]
                if is_listable
                else None
            )
        if (whole := self.container(meaning, name)) and (count := whole.fixed_length) is not None:
            return [self.element(whole, Known(at), name) for at in range(count)]
        if isinstance(meaning, Datum):
            datum = self.reached(self.datum(meaning, name))
            return items_of(datum) if isinstance(datum.shape, Group) else None
        return None

    def _map_of(self, target: ast.expr) -> ScriptMap[object, object]:
        base = (
            self.meaning(target.value)
            if isinstance(target, ast.Subscript | ast.Attribute)
            else None
        )
        found = base.value if isinstance(base, Known) else None
        if isinstance(found, Series):
            raise self.error(
                target, "a handler can only add to this map", remedy="MAP[KEY].add(VALUE)"
            )
        if isinstance(found, ScriptMap) and isinstance(target, ast.Subscript):
            return found
        if isinstance(base, Known):
            remedy = "a Hash or a Counter from bpfload.script; or `global NAME`, for a number"
            raise self.error(target, "a handler cannot change a Python object", remedy=remedy)
        cause = "only variables and the entries of maps can change, and never the traced program"
        raise self.error(
            target, f"cannot change {self.text(target)}", cause, "a variable of its own"
        )

    def _entry_of(self, target: ast.expr) -> MapCode:
        found = self._map_of(target)
        assert isinstance(target, ast.Subscript)
        return self.entry(found, self.value(target.slice), self.text(target))

    def _update(self, node: ast.AugAssign) -> None:
        """`+=` and `-=` on what is shared are atomic, unless their right side changes it too."""
        w, target, name = self.w, node.target, self.text(node)
        place = (
            self.shared_variable(target.id)
            if isinstance(target, ast.Name)
            else self._entry_of(target)
        )
        symbol, before = OPERATORS[type(node.op)][0], len(w.changes)
        right: Meaning = Datum(shapes.NEVER)

        def read() -> Datum:
            found = place.item() if isinstance(place, MapCode) else self.meaning(target)
            return self.number(found, self.text(target))

        old = None if place and symbol in ("+", "-") else read()
        with w.aside() as computing, suppress(Unreached):
            right = self._operand(node.value)
        if place and not old and place.address not in w.changes[before:]:
            has_call = any(isinstance(part, ir.AtLine) for part in ir.nodes(tuple(computing)))
            if (
                isinstance(place, MapCode)
                and not place.is_counter
                and (has_call or w.changes[before:])
            ):
                read()  # a missing key ends the run before the right side has any effect
            w.add(*computing)
            place.increase(symbol, self.number(right, self.text(node.value)))
            return
        old = old or read()
        w.add(*computing)
        new = self.operation(node.op, old, right, name)
        if place:
            place.set(self.number(new, name))
        else:
            self.assign(target, new)

    def _if(self, node: ast.If) -> None:
        """Its `elif`s lie side by side, as there may be more of them than recursion can follow."""
        done, at_ends = self.label("the `if`", node), []
        with self.w.block(done):
            while True:
                with self.w.block(other := self.label("the case", node)):
                    holds = self.jump(node.test, False, other)
                    with self.conditionally():
                        self.body(node.body if holds is not False else ())
                        at_ends.append(self.assigned if holds is not False else None)
                        if node.orelse:
                            self.w.add(ir.Leave(done))
                if holds:
                    self.assigned = None
                if holds or len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                    break
                self.w.at(self.here.source.line(node := node.orelse[0]))
            self.body(node.orelse)
        reached = [each for each in (*at_ends, self.assigned) if each is not None]
        self.assigned = set.intersection(*reached) if reached else None
