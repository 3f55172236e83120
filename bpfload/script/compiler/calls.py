"""Lowers calls: of methods, and of other functions, which are inlined."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from bpfload.errors import UsageError, suggest
from bpfload.lang import ir
from bpfload.lang.ir import Value, binary
from bpfload.script import vocabulary
from bpfload.script.compiler import texts
from bpfload.script.compiler.built_in_calls import NOTHING, BuiltInCalls
from bpfload.script.compiler.expressions import ANY_LACK, folded
from bpfload.script.compiler.scope import Activation, Known, Meaning
from bpfload.script.compiler.statements import RESULT
from bpfload.script.compiler.writer import ZERO, Datum, grouped, without_nul
from bpfload.script.maps import ScriptMap, Series
from bpfload.script.shapes import Text, described

MAX_DEPTH = 16
# Python computes these where every argument is a constant.
_PURE = (
    abs, all, any, bin, bool, chr, divmod, enumerate, frozenset, hex, int, len, max, min, oct, ord,
    pow, range, reversed, round, sorted, str, sum, tuple, zip,
)  # fmt: skip
_OUTSIDE = "calling it outside, and using the result; or emit, and a function under @at_event"
_INSTEAD = {
    **dict.fromkeys(("sum", "any", "all"), "a for loop"),
    **dict.fromkeys(("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter"), "now()"),
    "getpid": "task.pid",
    "exit": "stop()",
    "format": "an f-string, in print or emit",
}
_CONSTANT_TYPES = (int, str, tuple, frozenset, range)


class Calls(BuiltInCalls):
    def call(self, node: ast.Call) -> Meaning:
        callee = node.func
        if isinstance(callee, ast.Attribute):
            if (
                isinstance(callee.value, ast.Subscript)
                and (series := self._series(callee.value.value)) is not None
            ):
                return self._add(series, self.value(callee.value.slice), callee.attr, node)
            receiver = self.meaning(callee.value)
            if (found := self._method(receiver, callee, node)) is not None:
                return found
            meaning = self.attribute(receiver, callee.attr, self.text(callee.value))
        else:
            meaning = self.meaning(callee)
        function = meaning.value if isinstance(meaning, Known) else None
        if function is print or function is vocabulary.emit:
            (self.print if function is print else self.emit)(node)
            return NOTHING
        if function is bool and len(node.args) == 1 and isinstance(node.args[0], ast.BoolOp):
            return self.truth_of(node.args[0], True)
        arguments = [self.meaning(argument) for argument in node.args]
        keywords = {keyword.arg: self.meaning(keyword.value) for keyword in node.keywords}
        if None in keywords:
            raise UsageError("a handler cannot unpack with **", remedy="naming each value")
        return self._function_call(function, node, arguments, keywords)  # type: ignore[arg-type]

    def inline(self, activation: Activation, arguments: Mapping[str, Meaning]) -> None:
        """Write a function's body. Its result is then in its cell RESULT."""
        w, line = self.w, self.w.line
        self.stack.append(activation)
        try:
            with w.aside() as body, self.conditionally():
                for name, meaning in arguments.items():
                    self.bind(name, meaning, is_first=True)
                self.body(activation.source.node.body)
                if self.assigned is not None:
                    self.give(NOTHING, "None")
        finally:
            self.stack.pop()
        w.add(ir.Block(activation.end, (*activation.declarations, *body)))
        w.at(line)

    def _function_call(
        self, function: Any, node: ast.Call, arguments: list[Meaning], keywords: dict[str, Meaning]
    ) -> Meaning:
        name, given = self.text(node.func), (*arguments, *keywords.values())
        is_constant = all(
            isinstance(each, Known) and not isinstance(each.value, ScriptMap) for each in given
        )
        is_pure = any(function is each for each in _PURE) or isinstance(
            getattr(function, "__self__", None), _CONSTANT_TYPES
        )
        if is_constant and is_pure:
            values = {key: each.value for key, each in keywords.items()}  # type: ignore[union-attr]
            found = folded(function, *(each.value for each in arguments), **values)  # type: ignore[union-attr]
            return Known(tuple(found) if function in (enumerate, reversed, zip) else found)
        if (found := self.built_in(function, node, arguments, keywords)) is not None:
            return found
        if not isinstance(function, FunctionType):
            cause = "it is not written in Python, or is no function"
            remedy = _INSTEAD.get(getattr(function, "__name__", ""), _OUTSIDE)
            raise UsageError(f"a handler cannot call {name}", cause, remedy)
        return self._inlined(function, node, arguments, keywords)

    def _inlined(
        self,
        function: FunctionType,
        node: ast.Call,
        arguments: list[Meaning],
        keywords: dict[str, Meaning],
    ) -> Meaning:
        if any(each.source.function is function for each in self.stack):
            raise UsageError("a function in the kernel cannot call itself", remedy="a loop")
        if len(self.stack) > MAX_DEPTH:
            raise UsageError(f"calls are nested over {MAX_DEPTH} deep", remedy="fewer functions")
        source = self.inventory.source_of(function)
        names = [parameter.arg for parameter in source.parameters]
        places = names[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(places), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        given = dict(zip(places, arguments, strict=False))
        bound: dict[str, Meaning] = {key: self.known(value, key) for key, value in defaults.items()}
        bound |= given | keywords
        if len(arguments) > len(places) or given.keys() & keywords or bound.keys() != set(names):
            cause = f"it takes {', '.join(names) or 'none'}"
            raise UsageError(f"these are the wrong arguments for {function.__name__}", cause)
        activation, errors = Activation(source, (*self.here.calls, node)), len(self.errors)
        self.cell(activation, RESULT)
        self.w.add(*activation.declarations)  # the result outlasts the function's block
        activation.declarations.clear()
        self.inline(activation, bound)
        for error in self.errors[errors:] if len(self.stack) == 1 else ():
            place = self.here.source.line(node)
            error.cause = "; ".join(filter(None, (error.cause, f"it is called at {place.place}")))
        return self.cell(activation, RESULT).datum

    def _series(self, node: ast.expr) -> Series | None:
        with self.w.aside():
            found = self.meaning(node) if isinstance(node, ast.Name | ast.Attribute) else None
        return found.value if isinstance(found, Known) and isinstance(found.value, Series) else None

    def _add(self, series: Series, key: Datum, method: str, node: ast.Call) -> Known:
        if method != "add" or len(node.args) != 1 or node.keywords:
            raise UsageError(
                "a handler can only add to this map",
                remedy="MAP.add(VALUE), or MAP[KEY].add(VALUE)",
            )
        sample = self.number(self.meaning(node.args[0]), self.text(node.args[0]))
        self.entry(series, key, self.text(node)).add_sample(sample)
        return NOTHING

    def _method(self, receiver: Meaning, callee: ast.Attribute, node: ast.Call) -> Meaning | None:
        """Give None if the receiver is a constant, such as a module, whose function it is."""
        method, name = callee.attr, self.text(node)
        owner = receiver.value if isinstance(receiver, Known) else None
        if isinstance(owner, Series):
            return self._add(owner, grouped(), method, node)
        if isinstance(owner, ScriptMap):
            return self._map_method(owner, method, node)
        if isinstance(owner, Mapping) and method in ("items", "keys", "values") and not node.args:
            return Known(tuple(getattr(owner, method)()))
        if isinstance(owner, Mapping) and method == "get" and 1 <= len(node.args) <= 2:
            key, default = (*map(self.meaning, node.args), NOTHING)[:2]
            return self.chosen(owner.items(), key, default, name)
        is_test = method in ("startswith", "endswith") and len(node.args) == 1 and not node.keywords
        if isinstance(receiver, Known) and not (is_test and isinstance(owner, str)):
            return None
        whole = self.reached(self.datum(receiver, self.text(callee.value)))
        if not (is_test and isinstance(whole.shape, Text)):
            remedy = "startswith or endswith, for text; or emit, and a function under @at_event"
            raise UsageError(
                f"{described(whole.shape)} has no {method}() in a handler", remedy=remedy
            )
        wanted = self.meaning(node.args[0])
        choices = (
            wanted.value if isinstance(wanted, Known) and isinstance(wanted.value, tuple) else None
        )
        truth: Value = ZERO
        for choice in [wanted] if choices is None else map(Known, choices):
            truth = binary("|", truth, self._has_part(whole, choice, method, name))
        return self.as_bool(truth, name)

    def _has_part(self, whole: Datum, part: Meaning, method: str, name: str) -> Value:
        datum = self.reached(self.datum(part, name))
        if not isinstance(datum.shape, Text):
            raise UsageError(f"{method} needs text, and not {described(datum.shape)}")
        if method == "startswith":
            return texts.starts_with(self.w, whole, datum, name)
        if not isinstance(part, Known):
            raise UsageError("in a handler, endswith needs a constant")
        return texts.contains(self.w, whole, without_nul(part.value) + b"\0", name)

    def _map_method(self, owner: ScriptMap[Any, Any], method: str, node: ast.Call) -> Meaning:
        least = {"get": 1, "pop": 1, "setdefault": 2}
        if method not in least:
            remedy = suggest(method, least, "a plain function, such as one under @at_interval")
            raise UsageError(f"a map has no {method}() in a handler", remedy=remedy)
        if node.keywords or not least[method] <= len(node.args) <= 2:
            raise UsageError(f"{method} takes a key and a default")
        entry = self.entry(owner, self.value(node.args[0]), self.text(node))
        if method == "setdefault":
            entry.set(default := self.value(node.args[1]), only_if_new=True)
            return entry.get(default)
        if len(node.args) == 2:
            return entry.get(self.optional(node.args[1]), remove=method == "pop")
        return (
            entry.get(None, remove=True)
            if method == "pop"
            else entry.get(self.datum(NOTHING, "", ANY_LACK))
        )
