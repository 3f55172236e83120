"""Lowers Python's statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from bpfload.errors import BpfError, UsageError
from bpfload.lang import ir
from bpfload.lang.ir import Const, binary
from bpfload.script import shapes
from bpfload.script.compiler import integers
from bpfload.script.compiler.comparisons import Comparisons
from bpfload.script.compiler.expressions import ANY_LACK, OPERATORS
from bpfload.script.compiler.map_code import MapCode
from bpfload.script.compiler.scope import Known, Meaning, PassNumber
from bpfload.script.compiler.subscripts import searchable
from bpfload.script.compiler.writer import Datum, Unreached, constant, grouped, items_of, sign_of
from bpfload.script.maps import Counter, ScriptMap, Series
from bpfload.script.shapes import Group, Integer, Referent, Text, described

RESULT = "the result"
MAX_STATEMENTS, _LONGEST_STEP = 5000, 1 << 46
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


class Passes(NamedTuple):
    """What a `for` goes through."""

    length: Datum
    item: Callable[[Datum], Meaning]  # given the number of the pass


class Statements(Comparisons):
    max_loops = 0  # the most passes of a loop whose length is not known
    has_open_loop = False
    _size = 0  # in statements

    def body(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            if self.assigned is None or self._size > MAX_STATEMENTS:
                break
            self._size += 1
            with self.w.block():
                self.w.at(self.here.source.line(statement))
                try:
                    if self._size > MAX_STATEMENTS:
                        raise UsageError(*_TOO_LARGE)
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
                meaning = self._held(self.meaning(value), self.text(value))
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
            case ast.While():
                self._loop(node, None)
            case ast.For():
                self._for(node)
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
        if isinstance(target, ast.Name) and (address := self.shared_variable(target.id)):
            word = integers.as_word(self.w, self.number(meaning, name), shapes.SIGNED, name)
            self.w.add(ir.Store(address, 8, word, name))
            self.w.changes.append(address)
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
        entry = None if isinstance(target, ast.Name) else self._entry_of(target)
        place = entry.map if entry else self.shared_variable(target.id)  # type: ignore[attr-defined]
        is_counter = entry and isinstance(self._map_of(target), Counter)
        symbol, before = OPERATORS[type(node.op)][0], len(w.changes)
        is_atomic = place and symbol in ("+", "-")

        def read() -> Datum:
            found = (
                entry.get(constant(0) if is_counter else None) if entry else self.look_up(target)
            )  # type: ignore[arg-type]
            return self.number(found, self.text(target))

        old = None if is_atomic else read()
        right: Meaning = Datum(shapes.NEVER)
        with w.aside() as computing, suppress(Unreached):
            right = self._operand(node.value)
        if is_atomic and place in w.changes[before:]:
            old = read()
        elif is_atomic and entry and not is_counter:
            has_call = any(isinstance(part, ir.AtLine) for part in ir.nodes(tuple(computing)))
            if has_call or w.changes[before:]:
                read()  # a missing key ends the run before the right side has any effect
        w.add(*computing)
        if old and entry:
            entry.set(self.number(self.operation(node.op, old, right, name), name))
        elif old:
            self.assign(target, self.operation(node.op, old, right, name))
        elif entry:
            entry.increase(symbol, self.number(right, self.text(node.value)))
        else:
            self.increase_shared(target.id, symbol, self.number(right, self.text(node.value)), name)  # type: ignore[attr-defined]

    def increase_shared(self, variable: str, symbol: str, amount: Datum, name: str) -> None:
        address = self.shared_variable(variable)
        assert address
        self.w.changes.append(address)
        word = integers.as_word(self.w, amount, shapes.SIGNED, variable)
        self.w.add(ir.AtomicAdd(address, binary(symbol, Const(0), word), name))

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

    def _for(self, node: ast.For) -> None:
        source, start = node.iter, None
        if isinstance(source, ast.Call) and self._is_named(source.func, enumerate) and source.args:
            rest = [*source.args[1:], *(keyword.value for keyword in source.keywords)]
            first = self.number(self.meaning(rest[0]) if rest else Known(0), "the first number")
            source, start = source.args[0], self.w.snapshot(first, "the first number")
        name = self.text(source)

        def numbered(number: Datum, item: Meaning) -> Meaning:
            if start is None:
                return item
            number = integers.operation(self.w, "+", number, start, name)
            return self._held(grouped(number, self.datum(item, name, ANY_LACK)), name)

        if isinstance(source, ast.Call) and self._is_named(source.func, range):
            passes = self._range(source)
        elif isinstance(meaning := self._steady(self.meaning(source), name), Known) and isinstance(
            meaning.value, range
        ):
            passes = self._counted(
                [Known(meaning.value.start), Known(meaning.value.stop)], meaning.value.step, name
            )
        elif (items := self._items(meaning, name)) is not None:
            self._unrolled(
                node,
                [
                    lambda n=n, item=item: numbered(integers.number(n), item)
                    for n, item in enumerate(items)
                ],
            )
            return
        else:
            passes = self._elements(meaning, name)
        self._loop(
            node, Passes(passes.length, lambda number: numbered(number, passes.item(number)))
        )

    def _steady(self, meaning: Meaning, name: str) -> Meaning:
        """The loop may assign to the variables that it is made from."""
        if isinstance(meaning, Known):
            return meaning
        return self.w.snapshot(self.reached(self.datum(meaning, name)), name)

    def _is_named(self, node: ast.expr, function: object) -> bool:
        found = self.meaning(node) if isinstance(node, ast.Name) else None
        return isinstance(found, Known) and found.value is function

    def _range(self, call: ast.Call) -> Passes:
        if call.keywords or not 1 <= len(call.args) <= 3:
            raise self.error(call, "range takes one to three numbers")
        limits = [self.meaning(argument) for argument in call.args]
        step = limits.pop() if len(limits) == 3 else Known(1)
        if not (isinstance(step, Known) and isinstance(step.value, int) and step.value):
            raise self.error(
                call, "the step of a range must be a constant, and not 0", remedy="while"
            )
        return self._counted([Known(0), *limits][-2:], step.value, self.text(call))

    def _counted(self, limits: Sequence[Meaning], step: int, name: str) -> Passes:
        w = self.w
        start, stop = (w.snapshot(self.number(limit, name), name) for limit in limits)
        low, high = (start, stop) if step > 0 else (stop, start)
        least, most = integers.bounds(low).low, integers.bounds(high).high
        longest = min(max(-((least - most) // abs(step)), 0), shapes.MOST_UNSIGNED)
        within = (
            Integer(least, max(most - 1, least))
            if step > 0
            else Integer(min(least + 1, most), most)
        )
        is_wide = Integer(least, most).is_wide
        if abs(step) > (_LONGEST_STEP if is_wide else shapes.MOST):
            raise UsageError(f"the step of {name} is too large", remedy="while")
        if all(isinstance(limit, Known) for limit in limits):
            count = integers.number(longest)
        else:
            span = binary("-", binary("-", high.word, low.word), 1)
            passes = binary("+", span if abs(step) == 1 else binary("/", span, abs(step)), 1)
            if is_wide:  # it may span 2**64 numbers or more, which no loop gets through
                is_past = binary(
                    "&", binary(">=", high.word, low.word), binary("^", sign_of(low), sign_of(high))
                )
                passes = ir.choice(is_past, Const(shapes.MOST), passes)
            word = ir.choice(integers.compared(w, "<", low, high), passes, Const(0))
            count = w.snapshot(Datum(Integer(0, longest), (word,)), f"the length of {name}")

        def item(number: Datum) -> Datum:
            offset = integers.operation(w, "*", number, integers.number(step), name)
            if within.is_wide:
                first = Datum(Integer(least, most), (start.word, sign_of(start)))
                return integers.operation(w, "+", first, offset, name)
            return Datum(within, (binary("+", start.word, offset.word),))

        return Passes(count, item)

    def _elements(self, meaning: Meaning, name: str) -> Passes:
        shape = meaning.shape if isinstance(meaning, Datum) else None
        if not (isinstance(shape, Referent) and shape.type.length):
            what = "a map" if shape is None else described(shape)
            remedy = (
                "range(len(text))" if isinstance(shape, Text) else "a range, a tuple or an array"
            )
            raise UsageError(f"a handler cannot go through {name}", f"it is {what}", remedy)
        whole = self.native(meaning, name)
        length = integers.number(shape.type.length)
        return Passes(length, lambda number: self.element(whole, number, "the index"))

    def _unrolled(self, node: ast.For, items: Sequence[Callable[[], Meaning]]) -> None:
        with self.w.block(loop := self.label("the loop", node)), self.conditionally():
            for item in items:
                self._pass(node, loop, item)
            self.body(node.orelse)

    def _loop(self, node: ast.For | ast.While, passes: Passes | None) -> None:
        w, counter = self.w, PassNumber("the number of the pass")
        loop, done = self.label("the loop", node), self.label("the passes of the loop", node)
        least, most = integers.bounds(passes.length)[:2] if passes else (0, shapes.MOST)
        is_open = least != most and most > self.max_loops
        self.has_open_loop |= is_open
        times = self.max_loops if is_open else most
        too_long = f"the loop went on for over {times} passes; max_loops= of @on allows more"
        with w.block(loop), self.conditionally():
            with w.aside() as each, self.conditionally():
                w.at(self.here.source.line(node))
                if isinstance(node, ast.While):
                    self.jump(node.test, False, done)
                elif passes and least != most:
                    is_over = binary(">=", counter, passes.length.word)
                    w.add(ir.If(is_over, loop, (ir.Leave(done),), claim="no pass is left"))
                if is_open:
                    w.end_if(binary("==", counter, times), too_long)
                number = Datum(Integer(0, max(times - 1, 0)), (counter,))
                self._pass(node, loop, passes and (lambda: passes.item(number)))
                w.at(self.here.source.line(node))
            if times:
                w.add(
                    ir.Block(
                        done, (ir.Repeat(counter, min(times + is_open, 1 << 30), tuple(each)),)
                    )
                )
            self.body(node.orelse)

    def _pass(
        self, node: ast.For | ast.While, loop: str, item: Callable[[], Meaning] | None
    ) -> None:
        self.here.loops.append(loop)
        with self.w.block(f"this pass of {loop}"), self.conditionally():
            try:
                if item and isinstance(node, ast.For):
                    with self.w.block():
                        found = item()
                        is_data = isinstance(found, Known) and constant(found.value)
                        self.assign(node.target, is_data or found)
                self.body(node.body)
            except Unreached:
                pass
            finally:
                self.here.loops.pop()
