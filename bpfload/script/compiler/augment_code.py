"""The statements of `augment`. Its payload is perf's: the context, then each size and value."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.errors import UsageError
from bpfload.lang import builtins, ir
from bpfload.lang.ir import Const, Local, Value, binary
from bpfload.lang.model import Site
from bpfload.lang.types import COUNT_SIZE
from bpfload.script.compiler import texts
from bpfload.script.compiler.writer import ZERO, Datum, StatementWriter, storing
from bpfload.script.shapes import NEVER, Copied, Integer, Maybe, Text, described

AUGMENTED = "bpfload.augmented"
_CONTEXT_SIZES = {"sys_enter": 64, "sys_exit": 24}  # of the raw_syscalls tracepoints


def send_augmentation(w: StatementWriter, site: Site, values: Sequence[Datum]) -> None:
    """A value that is None leaves its argument as the tracer has it."""
    event = site.event
    phase = "_".join(event.name.split("_")[:2]) if event and event.group == "syscalls" else ""
    if phase not in _CONTEXT_SIZES:
        remedy = '@on("!syscalls:sys_enter_NAME")'
        raise UsageError("augment is for the tracer's augmenters", remedy=remedy)
    start = _CONTEXT_SIZES[phase]
    # The verifier learns each size's bound from a mask.
    masks = [(1 << (8 * len(value.words)).bit_length()) - 1 for value in values]
    payload = ir.Buffer("the augmentation", start + sum(9 + m for m in masks), is_opaque=True)
    context = ir.Copy(binary("+", ir.RECORD, 8), start - 8, False)
    end = Local("the augmentation's size")
    with w.block():
        w.add(
            ir.Allot(payload),
            ir.Try((ir.Store(binary("+", payload, 8), context.size, context, "the context"),)),
            ir.Assign(end, Const(start)),
        )
        for value, mask in zip(values, masks, strict=True):
            with w.block():
                size, words, skipped = _entry(w, value)
                size = w.copy(binary("&", size, mask), "the value's size")
                at = w.copy(binary("+", end, payload), "the value's place")
                w.add(
                    storing(binary("+", at, 8 - skipped), words or (ZERO,), "the value"),
                    ir.Store(at, 8, size, "the value's size"),
                    ir.Assign(end, binary("+", binary("+", end, size), 8)),
                )
        sending = builtins.perf_output(AUGMENTED, payload, end, "sending it")
        lost = w.counting("lost_event", "augmentations found no room")
        w.add(ir.If(sending, payload.name, (lost,)))


def _entry(w: StatementWriter, value: Datum) -> tuple[Value, Sequence[Value], int]:
    """Give the size, the words, and how many of their first bytes are not the value's."""
    match value.shape:
        case Maybe(inner):
            present = Datum(inner, value.words[1:])
            size, words, skipped = (ZERO, (), 0) if inner == NEVER else _entry(w, present)
            return ir.choice(value.word, ZERO, size), words, skipped
        case Text(room, cut_at):
            if cut_at:
                cut = w.counting("handler_error", "texts were cut; try a larger string_size=")
                w.add(ir.If(value.words[-1], "whether the text was cut", (cut,)))
            return binary("+", texts.byte_count(w, value), 1), value.words[: room // 8], 0
        case Copied(type_) if type_.is_counted:
            return ir.extend(value.word, 8 * COUNT_SIZE, False), value.words, COUNT_SIZE
        case Copied(type_):
            return Const(type_.size), value.words, 0
        case Integer(shown=shown):
            return Const(shown.size if shown else 8), value.words[:1], 0
    raise UsageError(f"augment cannot show {described(value.shape)}", remedy="text, or a struct")
