"""The steps for the fields of a script's events. They must give what `script.encoding` reads."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from operator import itemgetter

from bpfload.cli.event_forms import Cells
from bpfload.lang import c_types, decoding
from bpfload.lang.forms import FormStep, Getter, Spelling, StepKind, Steps, unless
from bpfload.lang.render import RUN_STYLE
from bpfload.lang.types import integer
from bpfload.script.encoding import CopiedField
from bpfload.script.messages import VALUES_START, MessageFormat
from bpfload.script.shapes import Copied, Integer, Maybe, Shape, Text, words_in

_WORD = 8


def message_cells(message: MessageFormat, as_json: bool) -> Cells:
    assert isinstance(message.content, Mapping)
    shapes, cells = message.shape.items, {}
    starts = list(accumulate((_WORD * words_in(shape) for shape in shapes), initial=VALUES_START))
    for name, recipe in message.content.items():
        spelling = Spelling(None if as_json else RUN_STYLE, is_bare=True, name=name)
        if recipe.place is None:  # the reader computes it, from any of the values
            cells[name] = [spelling.asked(0, starts[-1], itemgetter(name))]
        else:
            shape, start = shapes[recipe.place], starts[recipe.place]
            cells[name] = _steps(shape, start, spelling, itemgetter(name))
    return cells


def _steps(shape: Shape, at: int, spelling: Spelling, get: Getter) -> Steps:
    asked = spelling.asked(at, _WORD * words_in(shape), get)
    match shape:
        case Integer(low, high, shown) if words_in(shape) == 1:
            word = integer(_WORD, signed=low < 0)
            if shown is None or decoding.meaning_of(shown) is int:
                return [spelling.number(word, asked)]
            least, most = c_types.bounds(shown)
            is_whole = shown.signed == word.signed and least <= low <= high <= most
            return [spelling.number(shown, asked) if is_whole else asked]
        case Text(room, cut_at):
            plain = [spelling.string(StepKind.C_STRING, at, room)]
            return _by_flag(at + room, plain, [asked]) if cut_at else plain
        case Copied(type_, room) if type_.kind == "float":
            return spelling.captured(CopiedField("", type_, at, room), at, get)
        case Maybe(inner):
            none = asked._replace(size=1)
            return _by_flag(at, _steps(inner, at + _WORD, spelling, get), [none])
    return [asked]


def _by_flag(at: int, if_zero: Steps, otherwise: Steps) -> Steps:
    skip = FormStep(StepKind.IF_SAME, skip=len(otherwise))  # always, as it compares no bytes
    return unless(FormStep(StepKind.IF_MISSING, at, 1, 0xFF), [*if_zero, skip]) + otherwise
