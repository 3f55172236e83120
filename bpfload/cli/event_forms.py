"""The forms of a buffer's events. They must give what `RunResults` does."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bpfload.lang import decoding
from bpfload.lang.forms import (
    FormStep,
    Spelling,
    StepKind,
    Steps,
    cut_names,
    is_plain_record,
    joined,
    literal,
    shown_members,
)
from bpfload.lang.render import RUN_STYLE, to_json
from bpfload.lang.types import SourceType

Cells = dict[str, Steps]  # the steps for each field of an event


def member_cells(type_: SourceType, as_json: bool) -> Cells | None:
    if not is_plain_record(decoding.decoder(type_)):
        return None
    spelling = Spelling(None if as_json else RUN_STYLE, is_bare=True)
    return {m.name: spelling.member(type_, m, 0, lambda event: event) for m in shown_members(type_)}


def table_steps(cells: Cells, widths: Sequence[int]) -> Steps:
    steps: Steps = []
    for cell, width in zip(cells.values(), widths, strict=True):
        steps += [*cell, FormStep(StepKind.END_CELL, detail=width, text="  ")]
    return [*steps, FormStep(StepKind.TRIM), literal("\n")]


def json_steps(map_name: str, cells: Cells) -> Steps:
    fields = ([Spelling(None).key(name), *cell] for name, cell in cells.items())
    start = f'{{"kind": "event", "map": {json.dumps(to_json(map_name))}, "value": {{'
    return [literal(start), *joined(fields, ", "), literal("}"), *cut_names(), literal("}\n")]
