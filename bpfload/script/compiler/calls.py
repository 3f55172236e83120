"""Lowers calls: of Python's built-ins, of the vocabulary, of methods, and of other functions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from bpfload import text
from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.lang import builtins, ir, syntax
from bpfload.lang.ir import Value, binary
from bpfload.lang.parser import Parser
from bpfload.planner import guard
from bpfload.script import shapes, vocabulary
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.augment_code import send_augmentation
from bpfload.script.compiler.expressions import ANY_LACK, ONLY_NONE, folded
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.output_code import OutputCode
from bpfload.script.compiler.scope import Activation, Known, Meaning
from bpfload.script.compiler.stack_code import capture_stack
from bpfload.script.compiler.statements import RESULT
from bpfload.script.compiler.writer import RUN, ZERO, Datum, grouped
from bpfload.script.maps import Programs, ScriptMap, Series
from bpfload.script.shapes import Group, Integer, Referent, Text, described

MAX_DEPTH = 16
NOTHING = Known(None)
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


class Calls(OutputCode):
    walks_stack = False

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
        if built_in := next((method for each, method in _BUILT_IN if each is function), None):
            names = [self.text(argument) for argument in node.args]
            try:
                _check_arguments(built_in, len(arguments) + 2, keywords)
            except TypeError:
                raise UsageError(f"these are the wrong arguments for {name}") from None
            return built_in(self, _Texts(self.text(node), names), *arguments, **keywords)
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
        if (
            any(each.source.function is function for each in self.stack)
            or len(self.stack) > MAX_DEPTH
        ):
            raise UsageError("a function in the kernel cannot call itself", remedy="a loop")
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
        for error in self.errors[errors:]:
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
        return texts.contains(self.w, whole, text.encode(part.value) + b"\0", name)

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

    def _len(self, t: _Texts, whole: Meaning, /) -> Meaning:
        if isinstance(whole, Native) and not whole.is_text and whole.found.type.length:
            return Known(whole.found.type.length)
        if isinstance(whole, Known) and isinstance(whole.value, ScriptMap):
            raise UsageError("a handler cannot count a map's entries", remedy="a global number")
        datum = self.reached(self.datum(whole, t.arguments[0]))
        match datum.shape:
            case Text():
                return texts.length(self.w, datum, t.whole)
            case Group(items):
                return Known(len(items))
            case Referent(type=type_) if type_.length:
                return Known(type_.length)
        raise UsageError(f"{described(datum.shape)} has no len()", remedy="sizeof()")

    def _extreme(self, symbol: str, t: _Texts, values: Sequence[Meaning]) -> Datum:
        if len(values) == 1:
            values = self._items(values[0], t.whole) or ()
        if not values:
            raise UsageError("min and max need several numbers, or a tuple of them")
        best, *others = (self.number(value, t.whole) for value in values)
        for other in others:
            best, other = (self.w.snapshot(each, t.whole) for each in (best, other))
            a, b, pick = (
                integers.bounds(best),
                integers.bounds(other),
                min if symbol == "<" else max,
            )
            wins = integers.compared(self.w, symbol, other, best)
            arms = [(list[ir.Statement](), other), ([], best)]
            best = self.either(t.whole, arms)
            self.w.add(ir.If(wins, t.whole, tuple(arms[0][0]), tuple(arms[1][0])))
            shape = integers.bounds(best)._replace(
                low=pick(a.low, b.low), high=pick(a.high, b.high)
            )
            best = Datum(shape, best.words[: shapes.words_in(shape)])
        return best

    def _min(self, t: _Texts, *values: Meaning) -> Datum:
        return self._extreme("<", t, values)

    def _max(self, t: _Texts, *values: Meaning) -> Datum:
        return self._extreme(">", t, values)

    def _abs(self, t: _Texts, value: Meaning, /) -> Datum:
        return integers.absolute(self.w, self.number(value, t.arguments[0]), t.whole)

    def _divmod(self, t: _Texts, left: Meaning, right: Meaning, /) -> Datum:
        a, b = (self.w.snapshot(self.number(each, t.whole), t.whole) for each in (left, right))
        return grouped(
            *(integers.operation(self.w, symbol, a, b, t.whole) for symbol in ("//", "%"))
        )

    def _int(self, t: _Texts, value: Meaning, /) -> Datum:
        if isinstance(value, Native) and value.found.type.kind == "pointer":
            value = self._cast(t, Known("void *"), value)
        datum = self.number(value, t.arguments[0])
        return datum._replace(shape=integers.bounds(datum)._replace(shown=None))

    def _bool(self, t: _Texts, value: Meaning, /) -> Datum:
        return self.as_bool(self.truth(value, t.arguments[0]), t.whole)

    def _ord(self, t: _Texts, value: Meaning, /) -> Datum:
        datum = self.reached(self.datum(value, t.arguments[0]))
        if not isinstance(datum.shape, Text):
            raise UsageError(f"ord needs text, and not {described(datum.shape)}")
        return texts.code_of(self.w, datum, t.whole)

    def _hasattr(self, t: _Texts, whole: Meaning, member: Meaning, /) -> Known:
        name = _constant_text(member, "the member's name")
        if isinstance(whole, Known) and whole.value is not vocabulary.task:
            return Known(hasattr(whole.value, name))
        try:
            return Known(self.attribute(whole, name, t.arguments[0]) is not None)
        except ResolveError:
            return Known(False)

    def _is_system_wide(self, t: _Texts) -> Known:
        return Known(self.inventory.scope == "all")

    def _is_traced(self, t: _Texts) -> Meaning:
        if self.inventory.scope == "all" or not self.setting.any_task:
            return Known(True)
        return self.w.snapshot(
            self.as_bool(guard.is_traced(self.inventory.scope), t.whole), t.whole
        )

    def _pid_of(self, t: _Texts, task_struct: Meaning) -> Datum:
        pointer = self.number(task_struct, t.arguments[0])
        if (shown := integers.bounds(pointer).shown) is None or shown.target.tag != "task_struct":
            cause = f"it is {described(pointer.shape)}"
            remedy = 'cast("struct task_struct *", ...)'
            raise UsageError(f"{t.arguments[0]} is no pointer to a task", cause, remedy)
        found = builtins.task_id(self.setting.target, of_process=True, task=pointer.word)
        return self.w.snapshot(Datum(Integer(0, (1 << 32) - 1), (found,)), t.whole)

    def _now(self, t: _Texts) -> Datum:
        return self.w.snapshot(Datum(Integer(0, shapes.MOST), (builtins.TIME,)), t.whole)

    def _stop(self, t: _Texts) -> Datum:
        self.send_stop()
        self.w.add(ir.Leave(RUN))
        return Datum(shapes.NEVER)

    def _cast(self, t: _Texts, type: Meaning, value: Meaning, user: Meaning = NOTHING) -> Native:
        if isinstance(value, Known) and isinstance(value.value, str):
            raise UsageError("cast takes the type first", remedy='cast("struct NAME *", pointer)')
        found = self._pointer_or_number(value, t.arguments[-1])
        cast: syntax.Node = syntax.Cast(_type_name(_constant_text(type, "the type")), found.tree)
        found = found.further(cast)
        return (
            found.further(syntax.Formatted(cast, "", user=True)) if user == Known(True) else found
        )

    def _address(self, t: _Texts, value: Meaning) -> Native:
        found = self.native(value, t.arguments[0])
        pointer = found.further(syntax.Unary("&", found.tree))
        return self._cast(t, Known("void *"), pointer) if pointer.is_text else pointer

    def _sizeof(self, t: _Texts, value: Meaning) -> Known:
        if isinstance(value, Known):
            size = syntax.Call("sizeof", (_type_name(_constant_text(value, "the type")),))
            found = self.setting.checker.check(size)
        else:
            whole = self.native(value, t.arguments[0])
            found = whole.further(syntax.Call("sizeof", (whole.tree,))).found
        return Known(found.place.value.value)  # type: ignore[union-attr]

    def _string(self, t: _Texts, pointer: Meaning, length: Meaning = NOTHING) -> Native:
        return self._formatted(t, pointer, Known("string"), length)

    def _formatted(
        self, t: _Texts, value: Meaning, format: Meaning, length: Meaning = NOTHING
    ) -> Native:
        found, size = self._pointer_or_number(value, t.whole), None
        if isinstance(length, Known) and isinstance(length.value, int):
            size = syntax.Number(length.value)
        elif length != NOTHING:
            found, size = found.beside(self.native(self.number(length, t.whole), "the length"))  # type: ignore[assignment]
        return found.further(
            syntax.Formatted(found.tree, _constant_text(format, "the format"), size)
        )

    def _pointer_or_number(self, value: Meaning, name: str) -> Native:
        shape = value.shape if isinstance(value, Datum) else None
        if isinstance(shape.inner if isinstance(shape, shapes.Maybe) else shape, Text):
            cause = "a char * becomes its text when it is assigned"
            raise UsageError(f"{name} has no address", cause, 'keeping cast("void *", pointer)')
        return self.native(value, name)

    def _user_stack(self, t: _Texts) -> Datum:
        pid = self.number(self.attribute(Known(vocabulary.task), "pid", "task"), "task.pid")
        return self._stack(pid.word, t.whole)

    def _kernel_stack(self, t: _Texts) -> Datum:
        return self._stack(None, t.whole)

    def _stack(self, pid: Value | None, name: str) -> Datum:
        self.walks_stack = True
        return capture_stack(self.w, self.setting.site, self.setting.target, pid, name)

    def _tail_call(self, t: _Texts, programs: Meaning, index: Meaning) -> Datum:
        if not (isinstance(programs, Known) and isinstance(programs.value, Programs)):
            raise UsageError(
                "tail_call needs the handlers first", remedy="stages = Programs([...]), outside"
            )
        self.end_in_tail_call(programs.value, self.number(index, t.whole))
        return Datum(shapes.NEVER)

    def _augment(self, t: _Texts, *values: Meaning) -> Known:
        given = [self.complete(*pair, ONLY_NONE) for pair in zip(values, t.arguments, strict=False)]
        send_augmentation(self.w, self.setting.site, given)
        return NOTHING

    def end_in_tail_call(self, programs: Programs, index: Datum) -> None:
        raise NotImplementedError


class _Texts:
    """The text of a call and of its arguments, for reasons and errors."""

    def __init__(self, whole: str, arguments: list[str]) -> None:
        self.whole, self.arguments = whole, arguments or [whole]


def _check_arguments(
    method: Callable[..., Meaning], count: int, keywords: Mapping[str, object]
) -> None:
    code = method.__code__
    names = code.co_varnames[: code.co_argcount]
    needed, takes_more = (
        names[count : len(names) - len(method.__defaults__ or ())],
        code.co_flags & 4,
    )
    allowed = set(names[max(count, code.co_posonlyargcount) :])
    if (count > len(names) and not takes_more) or not set(needed) <= keywords.keys() <= allowed:
        raise TypeError


def _constant_text(meaning: Meaning, what: str) -> str:
    if not (isinstance(meaning, Known) and isinstance(meaning.value, str)):
        raise UsageError(f"{what} must be a constant, in quotes")
    return meaning.value


def _type_name(source: str) -> syntax.TypeName:
    parser = Parser(
        source, subject="bad type", remedy='a type of C, such as "struct sock *" or "u16"'
    )
    name = parser.type_name()
    parser.expect_end("the end of the type")
    return name


_BUILT_IN: tuple[tuple[object, Callable[..., Meaning]], ...] = (
    (len, Calls._len), (min, Calls._min), (max, Calls._max), (abs, Calls._abs),
    (divmod, Calls._divmod), (int, Calls._int), (bool, Calls._bool), (ord, Calls._ord),
    (hasattr, Calls._hasattr), (vocabulary.now, Calls._now), (vocabulary.stop, Calls._stop),
    (vocabulary.cast, Calls._cast), (vocabulary.address, Calls._address),
    (vocabulary.sizeof, Calls._sizeof), (vocabulary.string, Calls._string),
    (vocabulary.formatted, Calls._formatted), (vocabulary.user_stack, Calls._user_stack),
    (vocabulary.kernel_stack, Calls._kernel_stack), (vocabulary.tail_call, Calls._tail_call),
    (vocabulary.augment, Calls._augment), (vocabulary.pid_of, Calls._pid_of),
    (vocabulary.is_traced, Calls._is_traced), (vocabulary.is_system_wide, Calls._is_system_wide),
)  # fmt: skip
