"""Lowers Python's expressions, but for subscripts, comparisons and calls."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bpfload.errors import BpfError, ResolveError, UsageError, suggest
from bpfload.lang import builtins, containers, ir, syntax
from bpfload.lang.ir import Const, Value, binary
from bpfload.lang.views.table import holds_view, view_of
from bpfload.script import shapes, vocabulary
from bpfload.script.compiler import integers
from bpfload.script.compiler.map_code import MapCode
from bpfload.script.compiler.natives import Native, as_native, source_type
from bpfload.script.compiler.scope import HandlerScope, Known, Meaning
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    Unreached,
    grouped,
    items_of,
)
from bpfload.script.maps import ScriptMap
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
_COLLECTIONS: dict[type, type] = {ast.Tuple: tuple, ast.List: list, ast.Set: set}
_NO_COMPREHENSION = "a handler cannot build a collection", "a for loop"


class Expressions(HandlerScope):
    """Subscripts, comparisons and calls are for subclasses to supply."""

    def jump(self, node: ast.expr, sense: bool, label: str) -> bool | None:
        """Leave a block if the node's truth is `sense`. Give that truth if it is a constant."""
        raise NotImplementedError

    def assign(self, target: ast.expr, meaning: Meaning) -> None:
        raise NotImplementedError

    def subscript(self, node: ast.Subscript) -> Meaning:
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
            return self.read(meaning, name, allowed, whole=True)
        datum = self.reached(self.datum(meaning, name, allowed))
        inner = datum.shape.inner if isinstance(datum.shape, Maybe) else datum.shape
        if isinstance(inner, Referent) or ((type_ := source_type(inner)) and holds_view(type_)):
            return self.complete(self.native(datum, name), name)
        if isinstance(inner, Group) and inner == datum.shape:
            return grouped(*(self.complete(item, name, allowed) for item in items_of(datum)))
        return datum

    def number(self, meaning: Meaning, name: str) -> Datum:
        datum = self.reached(self.datum(self.unwrapped(meaning, name), name))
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

    def container(self, meaning: Meaning, name: str) -> Native | None:
        """Give a value of the probed code if it is a list, or one of several alternatives."""
        if isinstance(meaning, Datum) and (type_ := source_type(meaning.shape)) and view_of(type_):
            meaning = self.native(meaning, name)
        return meaning if isinstance(meaning, Native) and meaning.is_container else None

    def unwrapped(self, meaning: Meaning, name: str) -> Meaning:
        """Give the number in an optional value or the like, and anything else as it is."""
        whole = self.container(meaning, name)
        if whole is None or containers.amount(whole.found) is whole.found:
            return meaning
        return whole.further(syntax.Unary("+", whole.tree))

    def as_bool(self, truth: Value, name: str) -> Datum:
        datum = Datum(BOOL, (truth if ir.is_truth(truth) else binary("!=", truth, 0),))
        return self.w.snapshot(datum, name) if self.w.is_opaque else datum

    def truth_of(self, node: ast.BoolOp, sense: bool) -> Meaning:
        """Give whether its truth is `sense`. Its parts need not have one type for that."""
        result, done = self.w.cell(self.text(node), BOOL), self.label("the truth", node)
        with self.w.block(done):
            self.w.put(result, Datum(BOOL, (Const(1),)))
            holds = self.jump(node, sense, done)
            self.w.put(result, Datum(BOOL, (ZERO,)))
        return result.datum if holds is None else Known(holds == sense)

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
                self.w.hand_over(cell, datum)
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
                self.assign(target, self.meaning(value))
                return self.look_up(target)
            case ast.Tuple() | ast.List() | ast.Set():
                return self._collection(node)
            case ast.Attribute(base, member):
                return self.attribute(self.meaning(base), member, self.text(base))
            case ast.Subscript():
                return self.subscript(node)
            case ast.UnaryOp(ast.Not(), ast.BoolOp() as operand):
                return self.truth_of(operand, False)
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

    def _collection(self, node: ast.Tuple | ast.List | ast.Set) -> Meaning:
        items, make = [self.meaning(item) for item in node.elts], _COLLECTIONS[type(node)]
        if all(isinstance(item, Known) for item in items):
            return Known(folded(make, [item.value for item in items]))  # type: ignore[union-attr]
        if make is not tuple and not _serves_as_tuple(node, self.here.source.node):
            raise UsageError(f"a handler cannot keep a {make.__name__}", remedy="a tuple")
        pairs = zip(items, map(self.text, node.elts), strict=True)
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
                        # What is true is not None.
                        datum = Datum(datum.shape.inner, datum.words[1:])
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
            value = getattr(base.value, member)
        except AttributeError as error:
            raise UsageError(str(error), remedy=suggest(member, dir(base.value))) from None
        if isinstance(value, int | str | tuple | list | set | dict | None):
            read = partial(getattr, base.value, member, None)
            self.inventory.watch((id(base.value), member), f"{name}.{member}", read)
        return self.known(value, member)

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
        if member in builtins.OF_CGROUP:
            return self.datum(built_in(f"${member}"), name)
        if member not in ("pid", "tid", "uid", "cpu", "goid"):
            return built_in("$task").member(member)
        # In a pid namespace an id takes a search, so it is kept for the rest of the run.
        if self.assigned is None or ((), name) not in self.assigned:
            self.store(self.stack[0], name, self.datum(built_in(f"${member}"), name))
        return self.cell(self.stack[0], name).datum


def _serves_as_tuple(node: ast.expr, function: ast.AST) -> bool:
    """Say whether a list or a set stands where a tuple would give the same result."""
    for parent in ast.walk(function):
        match parent:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [child]) | ast.Call(
                ast.Name("min" | "max"), [child]
            ) if child is node:
                return True
            case ast.For(_, child) | ast.Call(ast.Name("enumerate"), [child, *_]) if child is node:
                return isinstance(node, ast.List)
    return False


def folded(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Let Python compute what is constant."""
    grows = function in (operator.pow, operator.lshift) and isinstance(arguments[1], int)
    if grows and arguments[1] > 1 << 16:
        raise UsageError("the number does not fit in 64 bits")
    try:
        return function(*arguments, **keywords)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError("this always fails", f"{type(error).__name__}: {error}") from None
    except MemoryError:
        raise UsageError("this constant is too large for the memory") from None
