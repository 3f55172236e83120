"""The forms of a site's hits. They must give what `HitPrinter` and `hit_row` do."""

from __future__ import annotations

import json
from collections.abc import Callable

from bpfload.lang.captured import values_reader
from bpfload.lang.forms import (
    FormStep,
    Spelling,
    StepKind,
    Steps,
    count_asked,
    cut_names,
    joined,
    literal,
    unless,
)
from bpfload.lang.model import Fetch
from bpfload.lang.render import PROBE_STYLE, to_json
from bpfload.query.hits import Hit, layout_of
from bpfload.query.layout import COMM, HEADER, MISSING_BITS, PID, TID, TIME
from bpfload.text import printable


def text_steps(
    hit: Hit, start_ns: int, title: str, lack: Callable[[Fetch], str], end: str
) -> Steps:
    """`title` comes before the values, and `end` after them."""
    thread = [literal("/"), FormStep(StepKind.NUMBER, *TID)]
    steps = [
        FormStep(StepKind.SECONDS, *TIME, start_ns),
        literal(" "),
        Spelling(PROBE_STYLE, is_bare=True).string(StepKind.C_STRING, *COMM),
        literal("["),
        FormStep(StepKind.NUMBER, *PID),
        *unless(FormStep(StepKind.IF_SAME, *PID, TID.offset), thread),
        literal(f"] {printable(title)}"),
    ]
    for bit, field in enumerate(layout_of(hit).fields):
        spelling = Spelling(PROBE_STYLE, none=(none := lack(field.fetch)))
        steps += [literal(" "), spelling.key(field.name)]
        steps += _argument(hit, bit, spelling, none, lambda hit: hit.shown)
    return [*steps, literal(end + "\n")]


def json_steps(hit: Hit) -> Steps:
    site, arguments = hit.place.site, []
    for bit, field in enumerate(layout_of(hit).fields):
        spelling = Spelling(None, name=field.name)
        value = _argument(hit, bit, spelling, "null", lambda hit: hit.values)
        arguments.append([spelling.key(field.name), *value])
    marks = (name for name in ("may_be_short", "may_be_over") if getattr(site, name))
    return [
        literal(f'{{"kind": "hit", "probe": {_json(hit.probe)}, "pid": '),
        FormStep(StepKind.NUMBER, *PID),
        literal(', "tid": '),
        FormStep(StepKind.NUMBER, *TID),
        literal(', "time_ns": '),
        FormStep(StepKind.NUMBER, *TIME),
        literal(', "args": {'),
        *joined(arguments, ", "),
        literal('}, "comm": '),
        Spelling(None).string(StepKind.C_STRING, *COMM),
        literal(f', "function": {_json(site.function)}, "address": {_json(site.address)}'),
        *cut_names(),
        literal("".join(f', "{name}": true' for name in marks) + "}\n"),
    ]


def _argument(
    hit: Hit, bit: int, spelling: Spelling, none: str, named: Callable[[Hit], dict[str, object]]
) -> Steps:
    """`named` gives a hit's values with the names of the functions that they point to."""
    layout = layout_of(hit)
    field = layout.fields[bit]
    at, read = HEADER.size + field.offset, values_reader([field], HEADER.size)
    if field in layout.code_fields:  # an address has its name within its process

        def get(hit: Hit) -> object:
            return named(hit)[field.name]

        if count_asked(steps := spelling.captured(field, at, get)) > 1:  # each would name them all
            steps = [spelling.asked(at, field.size, get)]
        steps = [s._replace(detail=PID.offset) if s.kind == StepKind.ASK else s for s in steps]
    else:
        steps = spelling.captured(field, at, lambda hit: read(hit._data, 0)[field.name])
    return unless(FormStep(StepKind.IF_MISSING, *MISSING_BITS, 1 << bit, none), steps)


def _json(value: object) -> str:
    return json.dumps(to_json(value))
