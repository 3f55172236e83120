"""Lowers indices and slices: of maps, constants, text, tuples and the probed code's arrays."""

from __future__ import annotations

import ast
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

from bpfload.errors import UsageError
from bpfload.lang import ir, syntax
from bpfload.lang.ir import binary
from bpfload.script import shapes
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.expressions import ANY_LACK, Expressions, folded
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known, Meaning
from bpfload.script.compiler.writer import Datum, grouped, items_of, sign_of
from bpfload.script.maps import ScriptMap, Series
from bpfload.script.shapes import Group, Integer, Text

MAX_CHOICES = 512  # of a constant collection that is searched at run time


class Subscripts(Expressions):
    def subscript(self, node: ast.Subscript) -> Meaning:
        base, name, base_name = self.meaning(node.value), self.text(node), self.text(node.value)
        if isinstance(base, Known) and isinstance(base.value, Series):
            raise UsageError(f"a handler can only add to {base_name}", remedy=f"{name}.add(VALUE)")
        if isinstance(base, Known) and isinstance(base.value, ScriptMap):
            return self.entry(base.value, self.value(node.slice), name).item()
        index = (
            self._slice(node.slice)
            if isinstance(node.slice, ast.Slice)
            else self.meaning(node.slice)
        )
        if isinstance(base, Known) and isinstance(index, Known):
            return self.known(folded(operator.getitem, base.value, index.value), name)
        if isinstance(base, Known) and isinstance(base.value, Mapping):
            return self.chosen(base.value.items(), index, None, name)
        if isinstance(base, Known) and isinstance(base.value, tuple | list):
            size = len(base.value)
            return self.chosen(
                zip(range(-size, size), [*base.value] * 2, strict=True), index, None, name
            )
        if not isinstance(base, Native) or base.is_text:
            base = self.reached(self.datum(base, base_name))
            if isinstance(base.shape, Text):
                return self._of_text(base, index, name)
            if isinstance(base.shape, Group):
                return self._of_tuple(base, index, name)
        return self.element(self.native(base, base_name), index, self.text(node.slice))

    def element(self, whole: Native, index: Meaning, name: str) -> Native:
        """A negative index counts from the end of an array or a list, and back from a pointer."""
        count = whole.fixed_length if whole.is_container else None
        if count and isinstance(index, Known) and index.value in range(-count, 0):
            index = Known(count + cast(int, index.value))
        if whole.is_container and not (isinstance(index, Known) and _is_natural(index.value)):
            whole, given = whole.beside(self.native(self.number(index, name), name))
            from_end = syntax.Operation("+", whole.length().tree, given)
            is_negative = syntax.Operation("<", given, syntax.Number(0))
            counted = syntax.Conditional(is_negative, from_end, given)
            return whole.further(syntax.Index(whole.tree, counted))
        length = whole.found.type.length or 0
        if isinstance(index, Known) and isinstance(index.value, int):
            at = index.value + length if -length <= index.value < 0 else index.value
            return whole.further(
                syntax.Index(whole.tree, syntax.Number(at, "long" if at >> 31 else "int"))
            )
        number = self.number(index, name)
        if length and integers.bounds(number).low < 0:
            number = self.w.snapshot(number, name)
            place = binary("+", number.word, binary("&", sign_of(number), length))
            number = Datum(shapes.SIGNED, (self.w.keep(place, name),))
        whole, at_run_time = whole.beside(self.native(number, name))
        return whole.further(syntax.Index(whole.tree, at_run_time))

    def _slice(self, node: ast.Slice) -> Known:
        parts = [
            self.meaning(part) if part else Known(None)
            for part in (node.lower, node.upper, node.step)
        ]
        if not all(isinstance(part, Known) for part in parts):
            raise UsageError(
                "the bounds of a slice must be constants", remedy="string(pointer, length)"
            )
        return Known(slice(*(part.value for part in parts)))  # type: ignore[union-attr]

    def _of_text(self, whole: Datum, index: Meaning, name: str) -> Datum:
        if isinstance(index, Known) and isinstance(index.value, slice):
            start, stop, step = index.value.start or 0, index.value.stop, index.value.step
            if not all(isinstance(n, int) and n >= 0 for n in (start, stop or 0)) or step not in (
                None,
                1,
            ):
                raise UsageError("a slice of text counts from its start, by 1", remedy="endswith()")
            return texts.sliced(self.w, whole, start, stop, name)
        at = self.number(index, name)
        if integers.bounds(at).low < 0:
            size = texts.length(self.w, whole, name)
            back = Datum(size.shape, (binary("&", size.word, sign_of(at)),))
            at = self.w.snapshot(integers.operation(self.w, "+", at, back, name), name)
            self.w.end_if(sign_of(at), f"{name} lay before the start of the text")
            at = Datum(Integer(0, shapes.MOST), at.words[:1])
        return texts.letter(self.w, whole, at, name)

    def _of_tuple(self, whole: Datum, index: Meaning, name: str) -> Datum:
        items = items_of(whole)
        if not isinstance(index, Known):
            return self.chosen(
                zip(range(-len(items), len(items)), items * 2, strict=True), index, None, name
            )
        found = folded(operator.getitem, items, index.value)
        return grouped(*found) if isinstance(index.value, slice) else found

    def chosen(
        self,
        entries: Iterable[tuple[object, object]],
        key: Meaning,
        default: Meaning | None,
        name: str,
    ) -> Datum:
        """Search constants for a key. Without a default, a missing one ends the run."""
        wanted, done = self.complete(key, name), f"the search for {name}"
        cases = searchable(list(entries))
        values = [
            v if isinstance(v, Datum) else self.datum(Known(v), name, ANY_LACK) for _, v in cases
        ]
        values += [] if default is None else [self.datum(default, name, ANY_LACK)]
        wanted = self.w.snapshot(wanted, name)
        arms = [(list[ir.Statement](), value) for value in values]
        result = self.either(name, arms)
        with self.w.block(done):
            for (case, _), (filling, _) in zip(cases, arms, strict=False):
                with self.w.block():
                    self.w.add(
                        ir.If(
                            self.equal(wanted, Known(case), name), name, (*filling, ir.Leave(done))
                        )
                    )
            self.w.add(*(self.w.ending(f"there was no {name}") if default is None else arms[-1][0]))
        return result


def _is_natural(value: object) -> bool:
    return isinstance(value, int) and value >= 0


def searchable(constants: Collection[Any]) -> Collection[Any]:
    if len(constants) > MAX_CHOICES:
        cause = f"each is compared in turn, and the limit is {MAX_CHOICES}"
        raise UsageError("there are too many constants to search", cause, "Hash(ENTRIES), outside")
    return constants
