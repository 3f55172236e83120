"""Lowers Python's expressions, but for calls."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from bpfload.errors import BpfError, ResolveError, UsageError, suggest
from bpfload.lang import builtins, ir, syntax
from bpfload.lang.ir import Const, Value, binary
from bpfload.script import shapes, vocabulary
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.map_code import MapCode
from bpfload.script.compiler.natives import Native, as_native
from bpfload.script.compiler.scope import HandlerScope, Known, Meaning
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    Unreached,
    constant,
    grouped,
    items_of,
    sign_of,
)
from bpfload.script.maps import Counter, ScriptMap, Series
from bpfload.script.shapes import (
    BOOL,
    NEVER,
    Copied,
    Group,
    Integer,
    Lack,
    Maybe,
    Mismatch,
    Referent,
    Text,
    described,
)

ANY_LACK, ONLY_NONE = frozenset(Lack), frozenset([Lack.NONE])
MAX_CHOICES = 512  # of a constant collection that is searched at run time
OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.Div: ("/", operator.truediv), ast.Pow: ("**", operator.pow),
    ast.MatMult: ("@", operator.matmul), ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift), ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
}  # fmt: skip
_REFUSED: dict[type, tuple[str, str]] = {
    ast.JoinedStr: ("an f-string works only in print and emit", "a tuple of the values"),
    ast.Lambda: ("a handler cannot make a function", "a def outside the handler"),
    ast.Dict: ("a handler cannot make a dict", "a Hash, or a constant outside the handler"),
    ast.Starred: ("a handler cannot unpack with *", "naming each value"),
    ast.Await: ("a handler cannot wait", "emit, and a plain function under @at_event"),
    ast.Yield: ("a handler cannot yield", "emit(...)"),
    ast.YieldFrom: ("a handler cannot yield", "emit(...)"),
}
_NO_COMPREHENSION = "a handler cannot build a collection", "a for loop"


class Expressions(HandlerScope):
    """Comparisons and calls are for subclasses to supply."""

    def jump(self, node: ast.expr, sense: bool, label: str) -> bool | None:
        """Leave a block if the node's truth is `sense`. Give that truth if it is a constant."""
        raise NotImplementedError

    def comparison(self, node: ast.Compare) -> Meaning:
        raise NotImplementedError

    def call(self, node: ast.Call) -> Meaning:
        raise NotImplementedError

    def truth(self, meaning: Meaning, name: str) -> Value:
        raise NotImplementedError

    def equal(self, left: Meaning, right: Meaning, name: str) -> Value:
        raise NotImplementedError

    def meaning(self, node: ast.expr) -> Meaning:
        """Write what computes an expression. A value of the probed code is not read as yet."""
        try:
            return self._meaning(node)
        except Unreached:
            return Datum(NEVER)
        except ResolveError as error:
            self.absences[node] = self.here.source.marking(node, error)
            lack = frozenset([Lack.MISSING])
            return Datum(Maybe(NEVER, lack), (Const(Lack.MISSING.value),))
        except BpfError as error:
            raise self.here.source.marking(node, error) from None

    def optional(self, node: ast.expr, allowed: frozenset[Lack] = ANY_LACK) -> Datum:
        meaning = self.meaning(node)
        try:
            return self.datum(meaning, self.text(node), allowed)
        except BpfError as error:
            raise self.here.source.marking(node, error) from None

    def value(self, node: ast.expr, allowed: frozenset[Lack] = frozenset()) -> Datum:
        """Give a value that can be kept: nothing in it is lacking, or lies in the probed code."""
        if isinstance(node, ast.Tuple):
            return grouped(*(self.value(item, allowed) for item in node.elts))
        meaning = self.meaning(node)
        try:
            return self.complete(meaning, self.text(node), allowed)
        except BpfError as error:
            raise self.here.source.marking(node, error) from None

    def complete(
        self, meaning: Meaning, name: str, allowed: frozenset[Lack] = frozenset()
    ) -> Datum:
        if isinstance(meaning, Native):
            return self.reader.read(meaning.found, name, allowed, whole=True)
        datum = self.reached(self.datum(meaning, name, allowed))
        inner = datum.shape.inner if isinstance(datum.shape, Maybe) else datum.shape
        if isinstance(inner, Referent):
            return self.complete(self.native(datum, name), name)
        if isinstance(inner, Group) and inner == datum.shape:
            return grouped(*(self.complete(item, name, allowed) for item in items_of(datum)))
        return datum

    def number(self, meaning: Meaning, name: str) -> Datum:
        datum = self.reached(self.datum(meaning, name))
        if not isinstance(datum.shape, Integer):
            is_float = isinstance(datum.shape, Copied) and datum.shape.type.kind == "float"
            remedy = "emit, and a plain function under @at_event" if is_float else ""
            if isinstance(datum.shape, Text):
                remedy = "print or emit with an f-string, or a tuple of the parts"
            cause = f"it is {described(datum.shape)}, and the kernel computes with whole numbers"
            raise UsageError(f"cannot compute with {name}", cause, remedy)
        return datum

    def native(self, meaning: Meaning, name: str) -> Native:
        if isinstance(meaning, Native):
            return meaning
        datum, setting = self.reached(self.datum(meaning, name)), self.setting
        return as_native(datum, name, setting.checker, bool(setting.site.binary))

    def as_bool(self, truth: Value, name: str) -> Datum:
        datum = Datum(BOOL, (truth if ir.is_truth(truth) else binary("!=", truth, 0),))
        return self.w.snapshot(datum, name) if self.w.is_opaque else datum

    def operation(self, op: ast.operator, left: Meaning, right: Meaning, name: str) -> Meaning:
        symbol, fold = OPERATORS[type(op)]
        if isinstance(left, Known) and isinstance(right, Known):
            return Known(folded(fold, left.value, right.value))
        if symbol in ("/", "@"):
            remedy = "//, which rounds down; print and emit can divide with /"
            raise UsageError(f"a handler has no {symbol}", "the kernel has no floats", remedy)
        a, b = (
            self.number(left, f"the left side of {name}"),
            self.number(right, f"the right side of {name}"),
        )
        if symbol in "+-" and integers.bounds(a).is_pointer + integers.bounds(b).is_pointer == 1:
            cause = "C would step by elements, and Python by bytes"
            raise UsageError(
                "cannot add to a pointer", cause, "p[n] or address(p[n]); int(p) + bytes"
            )
        return integers.operation(self.w, symbol, a, b, name)

    def entry(self, script_map: ScriptMap[Any, Any], key: Datum, name: str) -> MapCode:
        return MapCode(self.w, self.inventory, self.inventory.maps[id(script_map)], key, name)

    def either(self, name: str, arms: Sequence[tuple[list[ir.Statement], Datum]]) -> Datum:
        """Make one place for the values of several arms, and end each arm by filling it."""
        shape: shapes.Shape = NEVER
        for _, datum in arms:
            try:
                shape = shapes.joined(shape, datum.shape)
            except Mismatch:
                cause = f"it may be {described(shape)} or {described(datum.shape)}"
                raise UsageError(f"{name} must have one type", cause) from None
        cell = self.w.cell(name, shape)
        for statements, datum in arms:
            with self.w.aside(statements):
                self.w.put(cell, datum)
        return cell.datum

    def label(self, kind: str, node: ast.expr | ast.stmt) -> str:
        return f"{kind} at {node.lineno}:{node.col_offset + 1}"

    def _meaning(self, node: ast.expr) -> Meaning:
        name = self.text(node)
        match node:
            case ast.Constant(value):
                return Known(value)
            case ast.Name():
                return self.look_up(node)
            case ast.NamedExpr(target, value):
                self.bind(target.id, self.meaning(value))
                return self.look_up(target)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return self._tuple(items)
            case ast.Attribute(base, member):
                return self.attribute(self.meaning(base), member, self.text(base))
            case ast.Subscript():
                return self._subscript(node)
            case ast.UnaryOp(op, operand):
                return self._unary(op, self.meaning(operand), name)
            case ast.BinOp(left, op, right):
                return self.operation(op, self._operand(left), self._operand(right), name)
            case ast.BoolOp():
                return self._first_that_decides(node)
            case ast.IfExp():
                return self._conditional(node)
            case ast.Compare():
                return self.comparison(node)
            case ast.Call():
                return self.call(node)
        what, remedy = _REFUSED.get(type(node), _NO_COMPREHENSION)
        raise UsageError(what, remedy=remedy)

    def _operand(self, node: ast.expr) -> Meaning:
        meaning = self.meaning(node)
        try:
            return meaning if isinstance(meaning, Known) else self.number(meaning, self.text(node))
        except BpfError as error:
            raise self.here.source.marking(node, error) from None

    def _tuple(self, nodes: Sequence[ast.expr]) -> Meaning:
        items = [self.meaning(node) for node in nodes]
        if all(isinstance(item, Known) for item in items):
            return Known(tuple(item.value for item in items))  # type: ignore[union-attr]
        pairs = zip(items, map(self.text, nodes), strict=True)
        return grouped(*(self.reached(self.datum(*pair, ANY_LACK)) for pair in pairs))

    def _unary(self, op: ast.unaryop, operand: Meaning, name: str) -> Meaning:
        if isinstance(operand, Known):
            folds = {ast.Not: operator.not_, ast.USub: operator.neg, ast.Invert: operator.invert}
            return Known(folded(folds.get(type(op), operator.pos), operand.value))  # type: ignore[arg-type]
        if isinstance(op, ast.Not):
            return self.as_bool(binary("==", self.truth(operand, name), 0), name)
        symbol, left = {ast.USub: ("-", 0), ast.Invert: ("^", -1)}.get(type(op), ("+", 0))
        return integers.operation(
            self.w, symbol, integers.number(left), self.number(operand, name), name
        )

    def _first_that_decides(self, node: ast.BoolOp) -> Meaning:
        name, is_or, done = (
            self.text(node),
            isinstance(node.op, ast.Or),
            self.label("the choice", node),
        )
        steps: list[tuple[list[ir.Statement], Value | None, list[ir.Statement]]] = []
        arms = []
        with self.conditionally():
            for operand in node.values:
                with self.w.aside() as computing:
                    meaning, is_last = self.meaning(operand), operand is node.values[-1]
                    if isinstance(meaning, Known) and not is_last:
                        is_last = bool(meaning.value) == is_or
                    if isinstance(meaning, Known) and is_last and not steps:
                        break
                    if isinstance(meaning, Known) and not is_last:
                        steps += [(computing, ZERO, [])] if computing else []
                        continue
                    datum = self.datum(
                        meaning, self.text(operand), ANY_LACK if is_last else ONLY_NONE
                    )
                    test = None if is_last or datum.shape == NEVER else self.truth(datum, name)
                    if test and is_or and isinstance(datum.shape, Maybe):
                        datum = Datum(
                            datum.shape.inner, datum.words[1:]
                        )  # what is true is not None
                arms.append((list[ir.Statement](), datum))
                steps.append(
                    (computing, test and (test if is_or else binary("==", test, 0)), arms[-1][0])
                )
                if test is None:
                    break
        if not steps:
            self.w.add(*computing)
            return meaning
        result = self.either(name, arms)
        with self.w.block(done):
            for computing, test, filling in steps:
                chosen = (*filling, ir.Leave(done))
                self.w.add(*computing, *(filling if test is None else [ir.If(test, name, chosen)]))
        return result

    def _conditional(self, node: ast.IfExp) -> Meaning:
        other, done = self.label("the first case", node), self.label("the choice", node)
        with self.conditionally(), self.w.aside() as test:
            holds = self.jump(node.test, False, other)
        if holds is not None:
            self.w.add(ir.Block(other, tuple(test)))
            return self.meaning(node.body if holds else node.orelse)
        arms = []
        for arm in (node.body, node.orelse):
            with self.conditionally(), self.w.aside() as statements:
                arms.append((statements, self.optional(arm)))
        result, ((then, _), (otherwise, _)) = self.either(self.text(node), arms), arms
        self.w.add(ir.Block(done, (ir.Block(other, (*test, *then, ir.Leave(done))), *otherwise)))
        return result

    def attribute(self, base: Meaning, member: str, name: str) -> Meaning:
        if not isinstance(base, Known):
            found = self.native(base, name)
            if found.is_text and not found.found.type.is_composite:
                raise UsageError(f"text has no {member} in a handler")
            return found.member(member)
        if base.value is vocabulary.task:
            return self._of_task(member)
        try:
            return self.known(getattr(base.value, member), member)
        except AttributeError as error:
            raise UsageError(str(error), remedy=suggest(member, dir(base.value))) from None

    def _of_task(self, member: str) -> Meaning:
        checker, target, name = self.setting.checker, self.setting.target, f"task.{member}"

        def built_in(text: str) -> Native:
            return Native(checker, syntax.Name(text), checker.check(syntax.Name(text)))

        if member == "comm":
            cell = self.w.cell(name, Text(builtins.COMM_SIZE), in_memory=True)
            assert cell.buffer
            self.w.add(builtins.copy_comm(cell.buffer)._replace(name=name))
            return cell.datum
        if member == "ppid":
            parent = self.datum(built_in("$task").member("real_parent"), name)
            found = builtins.task_id(target, of_process=True, task=parent.word)
            return self.w.snapshot(Datum(Integer(0, (1 << 32) - 1), (found,)), name)
        if member not in ("pid", "tid", "uid", "cpu"):
            return built_in("$task").member(member)
        # In a pid namespace an id takes a search, so it is kept for the rest of the run.
        if self.assigned is None or ((), name) not in self.assigned:
            self.store(self.stack[0], name, self.datum(built_in(f"${member}"), name))
        return self.cell(self.stack[0], name).datum

    def _subscript(self, node: ast.Subscript) -> Meaning:
        base, name, base_name = self.meaning(node.value), self.text(node), self.text(node.value)
        if isinstance(base, Known) and isinstance(base.value, Series):
            raise UsageError(f"a handler can only add to {base_name}", remedy=f"{name}.add(VALUE)")
        if isinstance(base, Known) and isinstance(base.value, ScriptMap):
            default = constant(0) if isinstance(base.value, Counter) else None
            return self.entry(base.value, self.value(node.slice), name).get(default)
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
        whole = self.native(base, base_name)
        if isinstance(index, Known) and isinstance(index.value, int):
            length = whole.found.type.length or 0
            at = index.value + length if -length <= index.value < 0 else index.value
            return whole.further(
                syntax.Index(whole.tree, syntax.Number(at, "long" if at >> 31 else "int"))
            )
        whole, at_run_time = whole.beside(
            self.native(self.number(index, name), self.text(node.slice))
        )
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


def searchable(constants: Collection[Any]) -> Collection[Any]:
    if len(constants) > MAX_CHOICES:
        cause = f"each is compared in turn, and the limit is {MAX_CHOICES}"
        raise UsageError("there are too many constants to search", cause, "Hash(ENTRIES), outside")
    return constants


def folded(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Let Python compute what is constant."""
    grows = function in (operator.pow, operator.lshift) and isinstance(arguments[1], int)
    if grows and arguments[1] > 1 << 16:
        raise UsageError("the number does not fit in 64 bits")
    try:
        return function(*arguments, **keywords)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError("this always fails", f"{type(error).__name__}: {error}") from None
