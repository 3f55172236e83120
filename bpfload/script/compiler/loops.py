"""Lowers `for` and `while`. A loop over a tuple is unrolled, and any other has a counter."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from bpfload.errors import UsageError
from bpfload.lang import ir
from bpfload.lang.ir import Const, binary
from bpfload.script import shapes
from bpfload.script.compiler import integers
from bpfload.script.compiler.expressions import ANY_LACK
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known, Meaning, PassNumber
from bpfload.script.compiler.statements import Statements
from bpfload.script.compiler.writer import Datum, Unreached, constant, grouped, sign_of
from bpfload.script.decorators import MAX_LOOPS
from bpfload.script.shapes import Integer, Referent, Text, described
from bpfload.tuples import NamedTuple

_LONGEST_STEP = 1 << 46


class Passes(NamedTuple):
    """What a `for` goes through."""

    length: Datum
    item: Callable[[Datum], Meaning]  # given the number of the pass


class Loops(Statements):
    max_loops = 0  # the most passes of a loop whose length is not known
    has_open_loop = False

    def loop(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.For):
            self._for(node)
        else:
            self._loop(node, None)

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
        if isinstance(meaning, Native) and meaning.is_of_entry:
            cause = "the call owns its items, and may have freed them by its return"
            remedy = f"a constant index, as in {name}[0]; or a handler at the entry"
            raise UsageError(f"a handler cannot go through {name} here", cause, remedy)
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
        if items := self.container(meaning, name):
            count = self.w.snapshot(self.number(items.length(), name), f"the length of {name}")
            count = count._replace(shape=Integer(0, shapes.MOST))
            return Passes(count, lambda number: self.element(items, number, "the index"))
        shape = meaning.shape if isinstance(meaning, Datum) else None
        if not (isinstance(shape, Referent) and shape.type.length):
            what = "a map" if shape is None else described(shape)
            remedy = (
                "range(len(text))"
                if isinstance(shape, Text)
                else "a range, a tuple, an array or a list"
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
                # The types must not depend on max_loops, which is chosen once they are known.
                number = Datum(Integer(0, max(min(most, MAX_LOOPS), times, 1) - 1), (counter,))
                if w.is_opaque:
                    # The verifier keeps only the states of the passes that it saw last. Unless it
                    # comes back to each pass for a branch, it walks the rest anew for every path.
                    number = w.snapshot(number, counter.name)
                if isinstance(node, ast.While):
                    self.jump(node.test, False, done)
                elif passes and (least != most or w.is_opaque):
                    is_over = binary(">=", number.word, passes.length.word)
                    w.add(ir.If(is_over, loop, (ir.Leave(done),), claim="no pass is left"))
                if is_open:
                    w.end_if(binary("==", number.word, times), too_long)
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
