"""Lowers calls of Python's built-in functions, and of the vocabulary."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence

from bpfload.errors import ResolveError, UsageError
from bpfload.lang import builtins, containers, ir, syntax
from bpfload.lang.ir import Value
from bpfload.lang.parser import Parser
from bpfload.script import shapes, vocabulary
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.augment_code import send_augmentation
from bpfload.script.compiler.expressions import ONLY_NONE
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.output_code import OutputCode
from bpfload.script.compiler.scope import Known, Meaning
from bpfload.script.compiler.scope_code import is_traced
from bpfload.script.compiler.stack_code import capture_stack
from bpfload.script.compiler.writer import RUN, Datum, converted, grouped
from bpfload.script.decorators import VARARGS
from bpfload.script.maps import Programs, ScriptMap
from bpfload.script.shapes import Group, Integer, Referent, Text, described

NOTHING = Known(None)


class BuiltInCalls(OutputCode):
    walks_stack = False

    def built_in(
        self,
        function: object,
        node: ast.Call,
        arguments: list[Meaning],
        keywords: dict[str, Meaning],
    ) -> Meaning | None:
        """Give None if the function is not one of these."""
        if (method := next((m for each, m in _BUILT_IN if each is function), None)) is None:
            return None
        try:
            _check_arguments(method, len(arguments) + 2, keywords)
        except TypeError:
            raise UsageError(f"these are the wrong arguments for {self.text(node.func)}") from None
        names = [self.text(argument) for argument in node.args]
        return method(self, _CallText(self.text(node), names), *arguments, **keywords)

    def _len(self, t: _CallText, whole: Meaning, /) -> Meaning:
        if container := self.container(whole, t.arguments[0]):
            return container.length()
        if isinstance(whole, Native) and not whole.is_text:
            if whole.found.type.length:
                return Known(whole.found.type.length)
            if containers.length(whole.found):  # a map of Go, which is otherwise a pointer
                return whole.length()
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

    def _extreme(self, symbol: str, t: _CallText, values: Sequence[Meaning]) -> Datum:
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
            best = Datum(shape, converted(best, shape))
        return best

    def _min(self, t: _CallText, *values: Meaning) -> Datum:
        return self._extreme("<", t, values)

    def _max(self, t: _CallText, *values: Meaning) -> Datum:
        return self._extreme(">", t, values)

    def _abs(self, t: _CallText, value: Meaning, /) -> Datum:
        return integers.absolute(self.w, self.number(value, t.arguments[0]), t.whole)

    def _divmod(self, t: _CallText, left: Meaning, right: Meaning, /) -> Datum:
        a, b = (self.w.snapshot(self.number(each, t.whole), t.whole) for each in (left, right))
        return grouped(
            *(integers.operation(self.w, symbol, a, b, t.whole) for symbol in ("//", "%"))
        )

    def _int(self, t: _CallText, value: Meaning, /) -> Datum:
        value = self.container(value, t.arguments[0]) or value
        if isinstance(value, Native) and value.found.type.kind == "pointer":
            value = self._cast(t, Known("void *"), value)
        return integers.plain(self.number(value, t.arguments[0]))

    def _bool(self, t: _CallText, value: Meaning, /) -> Datum:
        return self.as_bool(self.truth(value, t.arguments[0]), t.whole)

    def _ord(self, t: _CallText, value: Meaning, /) -> Datum:
        datum = self.reached(self.datum(value, t.arguments[0]))
        if not isinstance(datum.shape, Text):
            raise UsageError(f"ord needs text, and not {described(datum.shape)}")
        return texts.code_of(self.w, datum, t.whole)

    def _hasattr(self, t: _CallText, whole: Meaning, member: Meaning, /) -> Known:
        name = _constant_text(member, "the member's name")
        if isinstance(whole, Known) and whole.value is not vocabulary.task:
            return Known(hasattr(whole.value, name))
        try:
            return Known(self.attribute(whole, name, t.arguments[0]) is not None)
        except ResolveError:
            return Known(False)

    def _is_system_wide(self, t: _CallText) -> Known:
        return Known(self.inventory.scope == "all")

    def _is_traced(self, t: _CallText) -> Meaning:
        if self.inventory.scope == "all" or not self.setting.any_task:
            return Known(True)
        return self.w.snapshot(self.as_bool(is_traced(self.inventory.scope), t.whole), t.whole)

    def _pid_of(self, t: _CallText, task_struct: Meaning) -> Datum:
        pointer = self.number(task_struct, t.arguments[0])
        if (shown := integers.bounds(pointer).shown) is None or shown.target.tag != "task_struct":
            cause = f"it is {described(pointer.shape)}"
            remedy = 'cast("struct task_struct *", ...)'
            raise UsageError(f"{t.arguments[0]} is no pointer to a task", cause, remedy)
        found = builtins.task_id(self.setting.target, of_process=True, task=pointer.word)
        return self.w.snapshot(Datum(Integer(0, (1 << 32) - 1), (found,)), t.whole)

    def _now(self, t: _CallText) -> Datum:
        return self.w.snapshot(Datum(Integer(0, shapes.MOST), (builtins.TIME,)), t.whole)

    def _stop(self, t: _CallText) -> Datum:
        self.send_stop()
        self.w.add(ir.Leave(RUN))
        return Datum(shapes.NEVER)

    def _cast(self, t: _CallText, type: Meaning, value: Meaning, user: Meaning = NOTHING) -> Native:
        if isinstance(value, Known) and isinstance(value.value, str):
            raise UsageError("cast takes the type first", remedy='cast("struct NAME *", pointer)')
        found = self._pointer_or_number(value, t.arguments[-1])
        cast: syntax.Node = syntax.Cast(_type_name(_constant_text(type, "the type")), found.tree)
        found = found.further(cast)
        return (
            found.further(syntax.Formatted(cast, "", user=True)) if user == Known(True) else found
        )

    def _address(self, t: _CallText, value: Meaning) -> Native:
        found = self.native(value, t.arguments[0])
        pointer = found.further(syntax.Unary("&", found.tree))
        return self._cast(t, Known("void *"), pointer) if pointer.is_text else pointer

    def _sizeof(self, t: _CallText, value: Meaning) -> Known:
        if isinstance(value, Known):
            size = syntax.Call("sizeof", (_type_name(_constant_text(value, "the type")),))
            found = self.setting.checker.check(size)
        else:
            whole = self.native(value, t.arguments[0])
            found = whole.further(syntax.Call("sizeof", (whole.tree,))).found
        return Known(found.place.value.value)  # type: ignore[union-attr]

    def _string(self, t: _CallText, pointer: Meaning, length: Meaning = NOTHING) -> Native:
        return self._formatted(t, pointer, Known("string"), length)

    def _formatted(
        self, t: _CallText, value: Meaning, format: Meaning, length: Meaning = NOTHING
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

    def _user_stack(self, t: _CallText) -> Datum:
        pid = self.number(self.attribute(Known(vocabulary.task), "pid", "task"), "task.pid")
        return self._stack(pid.word, t.whole)

    def _kernel_stack(self, t: _CallText) -> Datum:
        return self._stack(None, t.whole)

    def _stack(self, pid: Value | None, name: str) -> Datum:
        self.walks_stack = True
        return capture_stack(self.w, self.setting.site, self.setting.target, pid, name)

    def _tail_call(self, t: _CallText, programs: Meaning, index: Meaning) -> Datum:
        if not (isinstance(programs, Known) and isinstance(programs.value, Programs)):
            raise UsageError(
                "tail_call needs the handlers first", remedy="stages = Programs([...]), outside"
            )
        self.end_in_tail_call(programs.value, self.number(index, t.whole))
        return Datum(shapes.NEVER)

    def _augment(self, t: _CallText, *values: Meaning) -> Known:
        given = [self.complete(*pair, ONLY_NONE) for pair in zip(values, t.arguments, strict=False)]
        send_augmentation(self.w, self.setting.site, given)
        return NOTHING

    def end_in_tail_call(self, programs: Programs, index: Datum) -> None:
        raise NotImplementedError


class _CallText:
    """The text of a call and of its arguments, for reasons and errors."""

    def __init__(self, whole: str, arguments: list[str]) -> None:
        self.whole, self.arguments = whole, arguments or [whole]


def _check_arguments(
    method: Callable[..., Meaning], count: int, keywords: Mapping[str, object]
) -> None:
    code = method.__code__
    names = code.co_varnames[: code.co_argcount]
    needed = names[count : len(names) - len(method.__defaults__ or ())]
    takes_more = code.co_flags & VARARGS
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
    (len, BuiltInCalls._len),
    (min, BuiltInCalls._min),
    (max, BuiltInCalls._max),
    (abs, BuiltInCalls._abs),
    (divmod, BuiltInCalls._divmod),
    (int, BuiltInCalls._int),
    (bool, BuiltInCalls._bool),
    (ord, BuiltInCalls._ord),
    (hasattr, BuiltInCalls._hasattr),
    (vocabulary.now, BuiltInCalls._now),
    (vocabulary.stop, BuiltInCalls._stop),
    (vocabulary.cast, BuiltInCalls._cast),
    (vocabulary.address, BuiltInCalls._address),
    (vocabulary.sizeof, BuiltInCalls._sizeof),
    (vocabulary.string, BuiltInCalls._string),
    (vocabulary.formatted, BuiltInCalls._formatted),
    (vocabulary.user_stack, BuiltInCalls._user_stack),
    (vocabulary.kernel_stack, BuiltInCalls._kernel_stack),
    (vocabulary.tail_call, BuiltInCalls._tail_call),
    (vocabulary.augment, BuiltInCalls._augment),
    (vocabulary.pid_of, BuiltInCalls._pid_of),
    (vocabulary.is_traced, BuiltInCalls._is_traced),
    (vocabulary.is_system_wide, BuiltInCalls._is_system_wide),
)
