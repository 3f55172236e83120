"""Lowers print, emit and stop. The kernel sends the values, and the reader formats them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from bpfload.asm.refs import MapRef
from bpfload.errors import UsageError
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir
from bpfload.lang.ir import Const, HelperCall
from bpfload.objects.spec import EMITTED, UNSENT_STOP
from bpfload.script import encoding, messages
from bpfload.script.compiler import integers
from bpfload.script.compiler.expressions import ONLY_NONE, OPERATORS, folded
from bpfload.script.compiler.inventory import EVENTS
from bpfload.script.compiler.loops import Loops
from bpfload.script.compiler.scope import Known
from bpfload.script.compiler.writer import ZERO, Datum, core_of, grouped, storing
from bpfload.script.messages import MessageFormat, Recipe
from bpfload.script.shapes import Integer

MAX_MESSAGE = 16 << 10
_MOST_COPIED_WORDS = 512  # no loop can have many longer records
_FEW_WORDS = 12
# The reader applies these, as the kernel has neither their floats nor their text.
_OF_THE_READER = (hex, oct, bin, str, repr, ascii, chr, float, round, format)
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class _Sent(list[Datum]):
    """The values of a message. Its constants are not sent, and may differ from site to site."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: list[str] = []


class OutputCode(Loops):
    def print(self, call: ast.Call) -> None:
        options = {"sep": " ", "end": "\n", "flush": False}
        for keyword in call.keywords:
            found = self.meaning(keyword.value)
            if keyword.arg not in options or not isinstance(found, Known):
                what = "in a handler, print takes only sep= and end=, as constants"
                raise self.error(keyword, what, remedy="emit, and a plain function under @at_event")
            options[keyword.arg] = options[keyword.arg] if found.value is None else found.value
        sent = _Sent()
        parts = [self._recipe(argument, sent) for argument in call.args]
        recipe = messages.printed(parts, str(options["sep"]), str(options["end"]))
        self._send(call, sent, "line", lambda shape: MessageFormat(shape, recipe, self.w.line))

    def emit(self, call: ast.Call) -> None:
        if call.args or any(keyword.arg is None for keyword in call.keywords):
            raise UsageError("each field of an event needs a name", remedy="emit(NAME=VALUE, ...)")
        sent = _Sent()
        fields = {str(keyword.arg): self._recipe(keyword.value, sent) for keyword in call.keywords}
        self._send(call, sent, "event", lambda shape: MessageFormat(shape, fields, self.w.line))

    def send_stop(self) -> None:
        unsent = self.w.counting(UNSENT_STOP, "requests to stop found the buffer full")
        self._write_record(messages.STOP, (), "request to stop", unsent)

    def send_result(self, result: Datum) -> None:
        """Give a test what the handler returns, as an event whose field no `emit` can have."""
        sent, fields = _Sent(), {messages.RESULT: messages.sent(0)}
        sent.append(result)
        self._send(None, sent, "result", lambda shape: MessageFormat(shape, fields, self.w.line))

    def _send(
        self, call: ast.Call | None, sent: _Sent, noun: str, describe: Callable[..., MessageFormat]
    ) -> None:
        whole = grouped(*sent)
        if 8 * len(whole.words) > MAX_MESSAGE:
            cause = f"the limit is {MAX_MESSAGE}"
            raise UsageError(f"the {noun} has {8 * len(whole.words)} bytes", cause, "fewer values")
        identity = call, whole.shape, tuple(sent.constants)
        number = self.inventory.message_number(identity, lambda: describe(whole.shape))
        if noun == "event" and self.inventory.records_events:
            self._write_sample(number, whole.words)
            return
        remedy = f"try a larger buffer, as with --map-size {EVENTS}=BYTES"
        lost = self.w.counting("lost_event", f"{noun}s were lost; {remedy}")
        self._write_record(number, whole.words, noun, lost)

    def _write_sample(self, number: int, values: Sequence[ir.Value]) -> None:
        """The kernel adds the thread and the time, and counts what finds no room."""
        words = Const(number), *values
        with self.w.block():
            data = self.w.around_core(words, "the event")
            self.w.add(builtins.perf_output(EMITTED, data, Const(8 * len(words)), "recording it"))

    def _write_record(
        self, number: int, values: Sequence[ir.Value], noun: str, lost: ir.Statement
    ) -> None:
        """A record that is mostly one text is completed around that, and copied by the kernel."""
        w, name, kind = self.w, f"the {noun}", ir.Local(f"the number of the {noun}'s format")
        words = kind, *values
        core, numbering = core_of(words), ir.Assign(kind, Const(number))
        events, size = ir.MapAddress(MapRef(EVENTS)), Const(8 * len(words))
        claim = "the buffer is full"
        # While a record is reserved, no two states look alike to the verifier of Linux 6.1.
        must_copy = w.is_opaque and len(words) <= _MOST_COPIED_WORDS
        with w.block():
            if must_copy or (core and core.length > _FEW_WORDS >= len(words) - core.length):
                w.add(numbering)
                arguments = events, w.around_core(words, name), size, ZERO
                failure = HelperCall(Helper.ringbuf_output, "sending it", arguments)
                w.add(ir.If(failure, name, (lost,), claim=claim))
                return
            room = HelperCall(Helper.ringbuf_reserve, "making room", (events, size, ZERO))
            record = w.copy(room, name)
            submit = HelperCall(Helper.ringbuf_submit, name, (record, ZERO))
            sending = numbering, storing(record, words, name), submit
            w.add(ir.If(ir.binary("==", record, 0), name, (lost,), sending, claim))

    def _recipe(self, node: ast.expr, sent: _Sent) -> Recipe:
        """Add to `sent` what the kernel computes of a node, and give what makes the rest of it."""
        match node:
            case ast.JoinedStr(parts):
                return messages.joined([self._recipe(part, sent) for part in parts])
            case ast.FormattedValue(value, conversion, spec):
                inner = self._recipe(value, sent)
                if conversion in _CONVERSIONS:
                    inner = messages.applied(_CONVERSIONS[conversion], [inner])
                layout = self._recipe(spec, sent) if spec else messages.fixed("")
                return self._tried(node, messages.formatted(inner, layout), sent)
            case ast.BinOp(left, op, right) if self._is_for_reader(node):
                operands = [self._recipe(left, sent), self._recipe(right, sent)]
                if isinstance(op, ast.Div) and operands[1].place is not None:
                    divisor = sent[operands[1].place]
                    if isinstance(divisor.shape, Integer):
                        is_zero = integers.compared(self.w, "==", divisor, integers.number(0))
                        self.w.end_if(is_zero, f"{self.text(node)} divided by zero")
                return self._tried(node, messages.applied(OPERATORS[type(op)][1], operands), sent)
            case ast.Call(function, arguments, []) if self._is_for_reader(node):
                given = [self._recipe(argument, sent) for argument in arguments]
                return self._tried(node, messages.applied(self._function(function), given), sent)
        found = self.meaning(node)
        if isinstance(found, Known) and id(found.value) not in self.inventory.maps:
            sent.constants.append(repr(found.value))
            return messages.fixed(found.value)
        try:
            datum = self.complete(found, self.text(node), ONLY_NONE)
        except UsageError as error:
            raise self.here.source.marking(node, error) from None
        sent.append(datum)
        return messages.sent(len(sent) - 1)

    def _function(self, node: ast.expr) -> Any:
        is_outer = isinstance(node, ast.Name) and node.id not in self.here.source.locals
        found = self.meaning(node) if is_outer else None
        return found.value if isinstance(found, Known) else None

    def _is_for_reader(self, node: ast.expr) -> bool:
        match node:
            case ast.JoinedStr() | ast.Constant(float() | str()) | ast.BinOp(op=ast.Div()):
                return True
            case ast.BinOp(left, _, right):
                return self._is_for_reader(left) or self._is_for_reader(right)
            case ast.Call(function):
                return any(self._function(function) is each for each in _OF_THE_READER)
        return isinstance(node, ast.Name) and isinstance(self._function(node), float | str)

    def _tried(self, node: ast.expr, recipe: Recipe, sent: _Sent) -> Recipe:
        """Make it once from sample values, so that a wrong format is an error at its place."""
        try:
            folded(recipe.make, [encoding.sample_of(datum.shape) for datum in sent])
        except UsageError as error:
            raise self.here.source.marking(node, error) from None
        return recipe
