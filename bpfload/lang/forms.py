"""Forms: the steps by which the extension writes rows, as Python is too slow for a flood of them.

`decoding` and `render` say what a value looks like. A value gets a step of its own only if its
decoder is one that the extension imitates. Every other step asks them, so the text is the same.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum, auto
from typing import Any

from bpfload import text
from bpfload.errors import FormatError
from bpfload.lang import decoding
from bpfload.lang.captured import CapturedField, text_ended_by_nul
from bpfload.lang.decoding import Decoder
from bpfload.lang.render import Style, render, render_bare, to_json
from bpfload.lang.types import COUNTED_STRING, Member, SourceType
from bpfload.lang.values import Duration, HexNumber, Labelled, Packed, Record, is_cut
from bpfload.tuples import NamedTuple

Getter = Callable[[Any], Any]  # from a Packed record to one of its values

_IS_SIGNED, _IN_HEX, _HIGH_IN_HEX = 1, 2, 4
_QUOTED, _BARE, _IN_JSON = range(3)
_MOST_STEPS = 1 << 13  # for the items of one array
_ALL_THE_REST = 1 << 40


class StepKind(IntEnum):
    """As in native/form.c. A step reads `size` bytes of the record, from `offset` on."""

    LITERAL = 0  # writes `text`
    NUMBER = auto()  # `detail` says how
    FLOAT = auto()
    DURATION = auto()
    SECONDS = auto()  # since the time `detail`
    C_STRING = auto()  # in this and the next two, `detail` says how it is quoted
    CAPTURED_STRING = auto()
    COUNTED_STRING = auto()
    ASK = auto()  # writes what `show` gives. That may also depend on the u32 at a `detail` above 0
    IF_MISSING = auto()  # if the bit `detail` is set, writes `text` and skips
    IF_SAME = auto()  # skips if the same number is at the offset `detail`
    CUT_NAMES = auto()  # writes `text` and the `name` of each value that was cut, or else skips
    END_CELL = auto()  # pads a cell to the width `detail`, and writes `text`
    TRIM = auto()  # removes the spaces at the end


class FormStep(NamedTuple):
    kind: StepKind
    offset: int = 0
    size: int = 0
    detail: int = 0
    text: str = ""
    name: str = ""
    skip: int = 0  # so many of the next steps
    show: Callable[[Packed], tuple[str, bool]] | None = None  # the text, and whether it is cut


Steps = list[FormStep]


class Spelling:
    """Makes the steps for values, as text in a `style`, or without one as JSON.

    `none` stands for a value of None, if that is not what `render` writes. `name` is what a value
    that is cut adds to the row's list. Neither these nor `is_bare` hold for a value's parts.
    """

    def __init__(
        self, style: Style | None, *, is_bare: bool = False, none: str = "", name: str = ""
    ) -> None:
        self._style, self._is_bare, self._none = style, is_bare, none
        self._name = json.dumps(to_json(name)) if name else ""

    def captured(self, field: CapturedField, at: int, get: Getter) -> Steps:
        """For a value as `captured.values_reader` reads it."""
        type_, room = field.type, field.size
        if type_.kind == "string" and not type_.is_counted:
            return [self.string(StepKind.CAPTURED_STRING, at, room)]
        if type_.is_counted or type_.size <= room:
            size = room if type_.is_counted or type_.is_flexible else type_.size
            try:
                return self.value(type_, at, size, get)
            except FormatError:  # it is shown as bytes
                pass
        return [self.asked(at, room, get)]

    def value(self, type_: SourceType, at: int, size: int, get: Getter) -> Steps:
        """For a value as `decoding` reads it. `get` must give that very value."""
        decode, asked = decoding.decoder(type_), self.asked(at, size, get)
        if type_.is_integer and type_.byte_order == sys.byteorder and not type_.decode:
            return [self.number(type_, asked)]
        if decode is decoding.decoder(COUNTED_STRING):
            return [self.string(StepKind.COUNTED_STRING, at, size)]
        if decode is text_ended_by_nul:
            return [self.string(StepKind.CAPTURED_STRING, at, size)]
        if decode is text.c_string:
            return [self.string(StepKind.C_STRING, at, size)]
        if type_.decode or type_.reading not in ("", "raw") or type_.note:
            return [asked]
        if decoding.float_layout(type_) and type_.size > 2 and type_.byte_order == sys.byteorder:
            return [asked._replace(kind=StepKind.FLOAT)]
        if is_plain_record(decode):
            return self._enclosed("{}", self._members(type_, at, get))
        if type_.kind == "array" and type_.size and type_.length:
            return self._array(type_, at, get) or [asked]
        return [asked]

    def member(self, whole: SourceType, member: Member, at: int, get: Getter) -> Steps:
        """`at` and `get` are those of the whole."""
        name, type_, start = member.name, member.type, at + decoding.start_of(member)

        def its(record: Packed) -> Any:
            return get(record)[name]

        if member.bit_size:
            span, _ = decoding.bit_span(member, whole.byte_order)
            return [self.asked(start, span.stop - span.start, its)]
        if type_.is_flexible or decoding.start_of(member) + type_.size > whole.size:
            return [self.asked(start, _ALL_THE_REST, its)]
        return self.value(type_, start, type_.size, its)

    def number(self, type_: SourceType, asked: FormStep) -> FormStep:
        meaning, detail = decoding.meaning_of(type_), _IS_SIGNED if type_.signed else 0
        if meaning not in (int, HexNumber, Duration):
            return asked
        if self._style and meaning is Duration:
            return asked._replace(kind=StepKind.DURATION) if type_.signed else asked
        if self._style and meaning is HexNumber:
            detail |= _IN_HEX
        if self._style and self._style.hex_from == 1 << 63:
            detail |= _HIGH_IN_HEX
        return FormStep(StepKind.NUMBER, asked.offset, asked.size, detail)

    def string(self, kind: StepKind, at: int, size: int) -> FormStep:
        quoting = _IN_JSON if not self._style else _BARE if self._is_bare else _QUOTED
        return FormStep(kind, at, size, quoting, name=self._name)

    def asked(self, at: int, size: int, get: Getter) -> FormStep:
        """For any value that depends only on these bytes."""
        style, none, write = self._style, self._none, render_bare if self._is_bare else render

        def show(record: Packed) -> tuple[str, bool]:
            value = get(record)
            if not style:
                return json.dumps(to_json(value)), is_cut(value)
            return none if value is None and none else text.printable(write(value, style)), False

        return FormStep(StepKind.ASK, at, size, name=self._name, show=show)

    def key(self, name: str) -> FormStep:
        style = self._style
        return literal(text.printable(name) + style.separator if style else f"{json.dumps(name)}: ")

    def _members(self, type_: SourceType, at: int, get: Getter) -> Iterator[Steps]:
        parts = Spelling(self._style)
        for member in shown_members(type_):
            yield [self.key(member.name), *parts.member(type_, member, at, get)]

    def _array(self, type_: SourceType, at: int, get: Getter) -> Steps | None:
        item, parts = type_.target, Spelling(self._style)
        is_raw = self._style and self._style.octets_are_raw and item.size == 1

        def steps(index: int) -> Steps:
            start = at + index * item.size
            return parts.value(item, start, item.size, lambda record: get(record)[index])

        # Octets are plain numbers, whatever their type says.
        if item.size == 1 and (is_raw or decoding.meaning_of(item) is not int):
            return None
        first, count = steps(0) if item.size else [], type_.length or 0
        # Asking for one item decodes them all.
        if not 0 < len(first) * count <= _MOST_STEPS or count_asked(first):
            return None
        return self._enclosed("[]", map(steps, range(count)))

    def _enclosed(self, brackets: str, parts: Iterable[Steps]) -> Steps:
        return [literal(brackets[0]), *joined(parts, ", "), literal(brackets[1])]


def is_plain_record(decode: Decoder) -> bool:
    is_record = isinstance(decode, type) and issubclass(decode, Record)
    return is_record and not issubclass(decode, Labelled)  # type: ignore[arg-type]


def shown_members(type_: SourceType) -> Iterable[Member]:
    """Of two members with one name, a Record has the later in the place of the first."""
    return {member.name: member for member in decoding.members(type_)}.values()


def count_asked(steps: Steps) -> int:
    return sum(step.kind == StepKind.ASK for step in steps)


def literal(words: str) -> FormStep:
    return FormStep(StepKind.LITERAL, text=words)


def joined(parts: Iterable[Steps], separator: str) -> Steps:
    return [step for part in parts for step in (literal(separator), *part)][1:]


def unless(test: FormStep, steps: Steps) -> Steps:
    """`test` is a step that may skip."""
    return [test._replace(skip=len(steps)), *steps]


def cut_names() -> Steps:
    """For the field "truncated" of a JSON row, which only some have."""
    return unless(FormStep(StepKind.CUT_NAMES, text=', "truncated": ['), [literal("]")])
