"""Lowers comparisons, and the truth of values."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from bpfload import text
from bpfload.errors import BpfError, UsageError, suggest
from bpfload.lang import ir, syntax
from bpfload.lang.ir import Const, Value, binary
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.expressions import ANY_LACK, ONLY_NONE, folded
from bpfload.script.compiler.natives import Native, source_type
from bpfload.script.compiler.scope import Known, Meaning
from bpfload.script.compiler.subscripts import Subscripts, searchable
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    Unreached,
    any_bits,
    grouped,
    items_of,
    without_nul,
)
from bpfload.script.maps import ScriptMap, Series
from bpfload.script.shapes import (
    BOOL,
    NEVER,
    NONE,
    Copied,
    Group,
    Integer,
    Maybe,
    Mismatch,
    Referent,
    StackNumber,
    Text,
    described,
    joined,
)

_ONE = Const(1)
_COMPARISONS: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Eq: ("==", operator.eq), ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt), ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt), ast.GtE: (">=", operator.ge),
    ast.Is: ("is", operator.is_), ast.IsNot: ("is not", operator.is_not),
    ast.In: ("in", lambda a, b: a in b), ast.NotIn: ("not in", lambda a, b: a not in b),
}  # fmt: skip
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_NEGATED = {"!=": "==", "is not": "is", "not in": "in"}


class Comparisons(Subscripts):
    def jump(self, node: ast.expr, sense: bool, label: str) -> bool | None:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            holds = self.jump(node.operand, not sense, label)
            return holds if holds is None else not holds
        if isinstance(node, ast.BoolOp):
            return self._jump_by_parts(node, sense, label)
        with self.w.block():
            try:
                is_pair = isinstance(node, ast.Compare) and len(node.ops) == 1
                meaning = self._pair(node) if is_pair else self.meaning(node)  # type: ignore[arg-type]
                if isinstance(meaning, Known) and not isinstance(meaning.value, ScriptMap):
                    self.w.add(*[ir.Leave(label)] if bool(meaning.value) == sense else [])
                    return bool(meaning.value)
                truth = self.truth(meaning, self.text(node))
                test, claim = (truth, "it is true") if sense else (opposite(truth), "it is false")
                self.w.add(ir.If(test, self.text(node), (ir.Leave(label),), claim=claim))
            except Unreached:
                pass
            except BpfError as error:
                raise self.here.source.marking(node, error) from None
        return None

    def truth(self, meaning: Meaning, name: str) -> Value:
        if isinstance(meaning, Known) and not isinstance(meaning.value, ScriptMap):
            return Const(int(bool(meaning.value)))
        if container := self.container(meaning, name):
            meaning = container.further(syntax.Unary("!", syntax.Unary("!", container.tree)))
        shape, words = self.reached(self.datum(meaning, name, ONLY_NONE))
        if isinstance(shape, Maybe):
            inner = (
                ZERO if shape.inner == NEVER else self.truth(Datum(shape.inner, words[1:]), name)
            )
            return ir.choice(words[0], ZERO, inner)
        if isinstance(shape, Integer | Text):
            return words[0]
        if isinstance(shape, Group):
            return Const(int(bool(shape.items)))
        raise UsageError(
            f"{name} is neither true nor false", f"it is {described(shape)}", "a member"
        )

    def comparison(self, node: ast.Compare) -> Meaning:
        name = self.text(node)
        if len(node.ops) == 1:
            found = self._pair(node)
            return found if isinstance(found, Known) else self.as_bool(found.word, name)
        result, done = self.w.cell(name, BOOL), self.label("the comparison", node)
        with self.w.block(done), self.conditionally():
            self.w.put(result, Datum(BOOL, (ZERO,)))
            left = self.meaning(node.left)
            for op, operand in zip(node.ops, node.comparators, strict=True):
                right = self.meaning(operand)
                if isinstance(right, Native):  # so that it is read once
                    right = self.datum(right, self.text(operand), ANY_LACK)
                try:
                    holds = self._compared(op, left, right, name, name)
                except Unreached:
                    break
                self.w.add(ir.If(opposite(self.truth(holds, name)), name, (ir.Leave(done),)))
                left = right
            self.w.put(result, Datum(BOOL, (_ONE,)))
        return result.datum

    def equal(self, left: Meaning, right: Meaning, name: str, right_name: str = "") -> Value:
        for one, other in ((left, right), (right, left)):
            is_text = isinstance(other, Known) and isinstance(other.value, str)
            container = is_text and (self.container(one, name) or self._of_cgroup(one, name))
            if isinstance(other, Known) and container:
                literal = syntax.Quoted(text.encode(other.value), False)
                test = container.further(syntax.Operation("==", container.tree, literal))
                return self.number(test, name).word
        if Known(None) not in (left, right) and (holds := self._as_in_c("==", left, right, name)):
            return holds
        a = self.reached(self.datum(left, name, ONLY_NONE))
        b = self.reached(self.datum(right, right_name or name, ONLY_NONE))
        if not (isinstance(a.shape, Maybe) or isinstance(b.shape, Maybe)):
            a, b = self._with_enumerators((a, left), (b, right))
            return self._ordered("==", a, b, name)
        if NONE in (a.shape, b.shape):
            return _is_none(a if b.shape == NONE else b)
        (a_lack, a), (b_lack, b) = _apart(a), _apart(b)
        alike = self._ordered("==", a, b, name)
        return ir.choice(binary("|", a_lack, b_lack), binary("==", a_lack, b_lack), alike)

    def _of_cgroup(self, meaning: Meaning, name: str) -> Native | None:
        """Give `task.container` or one of its kin, whose text the checker can look up."""
        type_ = source_type(meaning.shape) if isinstance(meaning, Datum) else None
        return self.native(meaning, name) if type_ and type_.reading == "cgroup" else None

    def _jump_by_parts(self, node: ast.BoolOp, sense: bool, label: str) -> bool | None:
        # Its first part starts at the same place, and gets this label to jump to.
        rest = f"{self.label('the test', node)} to {node.end_lineno}:{node.end_col_offset}"
        decisive = isinstance(node.op, ast.Or)
        outcomes = []
        with self.w.block(rest):
            first, *others = node.values
            outcomes.append(self.jump(first, decisive, label if decisive == sense else rest))
            with self.conditionally():
                for part in others:
                    if outcomes[-1] == decisive:
                        break
                    if part is others[-1]:
                        outcomes.append(self.jump(part, sense, label))
                    else:
                        outcomes.append(
                            self.jump(part, decisive, label if decisive == sense else rest)
                        )
        if outcomes[-1] == decisive:
            return decisive
        return None if None in outcomes else not decisive

    def _pair(self, node: ast.Compare) -> Known | Datum:
        (op,), (operand,) = node.ops, node.comparators
        names = self.text(node.left), self.text(operand)
        is_search = isinstance(op, ast.In | ast.NotIn) and isinstance(node.left, ast.Tuple)
        left = self.value(node.left, ONLY_NONE) if is_search else self.meaning(node.left)
        return self._compared(op, left, self.meaning(operand), *names)

    def _compared(
        self, op: ast.cmpop, left: Meaning, right: Meaning, name: str, right_name: str
    ) -> Known | Datum:
        symbol, fold = _COMPARISONS[type(op)]
        if (
            isinstance(left, Known)
            and isinstance(right, Known)
            and not isinstance(right.value, ScriptMap)
        ):
            return Known(folded(fold, left.value, right.value))
        match _NEGATED.get(symbol, symbol):
            case "is":
                truth = self._is(left, right, name, right_name)
            case "in":
                truth = self._is_in(left, right, name, right_name)
            case "==":
                truth = self.equal(left, right, name, right_name)
            case _:
                whole = f"{name} {symbol} {right_name}"
                if (test := self._as_in_c(symbol, left, right, whole)) is not None:
                    return Datum(BOOL, (test,))
                a, b = (
                    self.reached(self.datum(*pair)) for pair in ((left, name), (right, right_name))
                )
                truth = self._ordered(symbol, a, b, whole)
        return Datum(BOOL, (opposite(truth) if symbol in _NEGATED else truth,))

    def _as_in_c(self, symbol: str, left: Meaning, right: Meaning, name: str) -> Value | None:
        """Let the checker compare a value that has a view, as it knows what that may hold."""
        if not (self.container(left, name) or self.container(right, name)):
            return None
        first, second = (self.native(side, name) for side in (left, right))
        both, tree = first.beside(second)
        return self.number(both.further(syntax.Operation(symbol, both.tree, tree)), name).word

    def _is(self, left: Meaning, right: Meaning, name: str, right_name: str) -> Value:
        if isinstance(left, Known):
            left, right, name = right, left, right_name
        if not isinstance(right, Known) or right.value is not None:
            raise UsageError("in a handler, `is` compares only with None", remedy="==")
        return _is_none(self.reached(self.datum(left, name, ANY_LACK)))

    def _is_in(self, left: Meaning, right: Meaning, name: str, right_name: str) -> Value:
        whole = f"{name} in {right_name}"
        found = right.value if isinstance(right, Known) else None
        if isinstance(found, Series):
            raise UsageError(f"a handler can only add to {right_name}")
        if isinstance(found, ScriptMap):
            return self.entry(found, self.complete(left, name), whole).is_there()
        if isinstance(found, range) and found.step == 1:
            number = self.w.snapshot(self.number(left, name), name)
            limits = ((">=", found.start), ("<", found.stop))
            tests = [
                integers.compared(self.w, s, number, self.number(Known(n), whole))
                for s, n in limits
            ]
            return ir.choice(tests[0], tests[1], ZERO)
        if isinstance(found, Collection) and not isinstance(found, str):
            choices: list[Meaning] = [Known(each) for each in searchable(found)]
        elif isinstance((right := self.reached(self.datum(right, right_name))).shape, Group):
            choices = [*items_of(right)]
        elif (
            isinstance(right.shape, Text)
            and isinstance(left, Known)
            and isinstance(left.value, str)
        ):
            return texts.contains(self.w, right, without_nul(left.value), whole)
        else:
            remedy = 'a map, a tuple or a range; or a constant in text, as in "lib" in path'
            raise UsageError(f"a handler cannot search {right_name} for {name}", remedy=remedy)
        result, done = self.w.cell(whole, BOOL), f"the search for {whole}"
        with self.w.block(done):
            wanted = self.w.snapshot(self.datum(left, name, ONLY_NONE), name)
            self.w.put(result, Datum(BOOL, (_ONE,)))
            for choice in choices if wanted.shape != NEVER else ():
                with self.w.block():
                    self.w.add(ir.If(self.equal(wanted, choice, name), whole, (ir.Leave(done),)))
            self.w.put(result, Datum(BOOL, (ZERO,)))
        return result.datum.word

    def _with_enumerators(self, *sides: tuple[Datum, Meaning]) -> list[Datum]:
        """Beside an enum, text is the name of one of its values."""
        data = [datum for datum, _ in sides]
        for index, (_, meaning) in enumerate(sides):
            other = data[1 - index].shape
            enum = other.shown if isinstance(other, Integer) else None
            if (
                enum
                and enum.kind == "enum"
                and isinstance(meaning, Known)
                and isinstance(meaning.value, str)
            ):
                numbers = {label: number for number, label in enum.enumerators.items()}
                numbers = {**enum.constants, **numbers}
                if meaning.value not in numbers:
                    remedy = suggest(meaning.value, numbers)
                    raise UsageError(f"{enum} has no {meaning.value!r}", remedy=remedy)
                data[index] = integers.number(numbers[meaning.value])
        return data

    def _ordered(self, symbol: str, a: Datum, b: Datum, name: str) -> Value:
        match a.shape, b.shape:
            case Integer(), Integer():
                return integers.compared(self.w, symbol, a, b)
            case Text(), Text():
                return texts.compared(self.w, symbol, a, b, name)
            case Group(), Group():
                return self._tuples(symbol, items_of(a), items_of(b), name)
            case (Copied() | StackNumber(), Copied() | StackNumber()) if symbol == "==" and _alike(
                a, b
            ):
                texts.require_uncut(self.w, grouped(a, b), name)
                differences = (binary("^", *pair) for pair in zip(a.words, b.words, strict=True))
                return binary("==", any_bits(differences), 0)
        is_struct = isinstance(a.shape, Referent) or isinstance(b.shape, Referent)
        remedy = "their members, or their address()" if is_struct else "values of one type"
        raise UsageError(
            f"cannot compare {described(a.shape)} with {described(b.shape)}", remedy=remedy
        )

    def _tuples(self, symbol: str, ours: list[Datum], theirs: list[Datum], name: str) -> Value:
        """The first items that differ decide, and else the lengths."""
        result, done = self.w.cell(name, BOOL), f"the tuples of {name} ({len(self.w.statements)})"
        with self.w.block(done):
            for a, b in zip(ours, theirs, strict=False):
                differs = opposite(self.equal(a, b, name))
                with self.w.aside() as deciding, suppress(Unreached):
                    holds: Value = ZERO
                    if symbol != "==":
                        a, b = (self.reached(self.datum(each, name)) for each in (a, b))
                        holds = self._ordered(symbol, a, b, name)
                    self.w.put(result, Datum(BOOL, (holds,)))
                self.w.add(ir.If(differs, name, (*deciding, ir.Leave(done))))
            by_length = next(fold for each, fold in _COMPARISONS.values() if each == symbol)
            self.w.put(result, Datum(BOOL, (Const(int(by_length(len(ours), len(theirs)))),)))
        return result.datum.word


def opposite(truth: Value) -> Value:
    if isinstance(truth, ir.Binary) and truth.operator.removeprefix("s") in _OPPOSITES:
        sign, symbol = (
            truth.operator[: truth.operator.startswith("s")],
            truth.operator.removeprefix("s"),
        )
        return truth._replace(operator=sign + _OPPOSITES[symbol])
    return binary("==", truth, 0)


def _apart(datum: Datum) -> tuple[Value, Datum]:
    """Give a value's status, and the rest."""
    if isinstance(datum.shape, Maybe):
        return datum.word, Datum(datum.shape.inner, datum.words[1:])
    return ZERO, datum


def _is_none(datum: Datum) -> Value:
    """A NULL pointer counts as None."""
    lack, (shape, words) = _apart(datum)
    if isinstance(shape, Integer) and shape.is_pointer:
        return ir.choice(lack, _ONE, binary("==", words[0], 0))
    return binary("!=", lack, 0)


def _alike(a: Datum, b: Datum) -> bool:
    try:
        joined(a.shape, b.shape)
    except Mismatch:
        return False
    return not (isinstance(a.shape, Copied) and a.shape.type.kind == "float")
