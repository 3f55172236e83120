"""Prints what an object collects: events as they come, and maps and variables on request."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Protocol

from bpfload import text
from bpfload.cli.flood import FLOOD, NO_NUMBER, FloodWriter
from bpfload.cli.output import Output, Row
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.snapshot import (
    MapContents,
    histogram_in,
    is_stack_id,
    is_zero,
    map_contents,
    writable_variables,
)
from bpfload.lang.render import RUN_STYLE, render, render_bare, to_json
from bpfload.lang.values import Record, members_of
from bpfload.table import Columns, table

if TYPE_CHECKING:
    from bpfload.cli.event_forms import Cells
    from bpfload.kernel.session import Session
    from bpfload.lang.forms import Steps
    from bpfload.lang.types import SourceType
    from bpfload.stacks.symbolizer import Frame

STDOUT_MAP = "__bpf_stdout__"
_NARROWEST_COLUMN = 7


class StacksInRows(Protocol):
    def among(self, row: Row, /) -> dict[str, list[Frame]]:
        """Give the frames of each field that stands for a stack."""


class RunResults:
    """`types` are those of the buffers' events, where they are known."""

    _number_offset = NO_NUMBER  # within an event, of the number that tells its fields

    def __init__(
        self,
        out: Output,
        session: Session,
        stacks: StacksInRows | None,
        types: Mapping[str, SourceType | None] = {},
    ) -> None:
        self._out, self._session, self._stacks, self._types = out, session, stacks, types
        self._floods: dict[str, FloodWriter[Record]] = {}  # by buffer
        self._heads: tuple[str, ...] = ()  # of the table that events are now going into
        self._tables: dict[tuple[str, ...], Columns] = {}

    def events(self, name: str, batch: Sequence[Any]) -> None:
        is_flood = len(batch) >= FLOOD and name != STDOUT_MAP and not self._stacks
        if is_flood and isinstance(batch[0], Record):
            if self._heads[:1] != (name,) and not self._out.is_json:
                self._forget_forms()  # so that Python writes the first event, under its heads
            self._flood(name).write(batch)
            return
        if name == STDOUT_MAP:
            batch = [text.c_string(v) if isinstance(v, bytes) else v for v in batch]
            lines, keep = (str(value).removesuffix("\n") for value in batch), "\n\t"
        else:
            lines, keep = (line for value in batch for line in self._event_lines(name, value)), ""
        self._out.results((self._event_row(name, value) for value in batch), lines, keep)

    def lost(self, name: str, count: int) -> None:
        spec = self._session.maps[name].spec
        is_ring = spec.type == MapType.RINGBUF
        option = f"--map-size {name}={4 * spec.max_entries}" if is_ring else "--pages"
        remark = self._out.remark(f"{count} events of {name} lost")
        self._out.result("lost", {"map": name, "count": count}, *remark)
        self._out.warn_of_text(
            f"{count} events of {name} were lost; a larger buffer may help ({option})"
        )

    def warn_early(self) -> None:
        """Tell of trouble that the gaps will have at the end. Only a script counts any."""

    def snapshot(self) -> None:
        self._heads = ()
        for contents in map_contents(self._session):
            self._out.results(self._entry_rows(contents), self._map_lines(contents))
        for name, value in writable_variables(self._session).items():
            row = {"kind": "variable", "name": name, "value": to_json(value)}
            self._out.results([row], _variable_lines(name, value))

    def _flood(self, name: str) -> FloodWriter[Record]:
        if name not in self._floods:
            row_of, steps_of = partial(self._event_text, name), partial(self._event_steps, name)
            self._floods[name] = FloodWriter(self._out, row_of, steps_of, self._number_offset)
        return self._floods[name]

    def _forget_forms(self) -> None:
        for flood in self._floods.values():
            flood.forget()

    def _event_text(self, name: str, event: Record) -> str:
        rows = (self._event_row(name, each) for each in [event])
        return self._out.text_of(rows, self._event_lines(name, event))

    def _event_steps(self, name: str, event: Record) -> Steps | None:
        """The event has just been written."""
        from bpfload.cli.event_forms import json_steps, table_steps

        if not (cells := self._event_cells(name, event)):
            return None
        if self._out.is_json:
            return json_steps(name, cells)
        return table_steps(cells, self._tables[self._heads].widths)

    def _event_cells(self, name: str, event: Record) -> Cells | None:
        from bpfload.cli.event_forms import member_cells

        type_ = self._types.get(name)
        return member_cells(type_, self._out.is_json) if type_ else None

    def _event_row(self, name: str, value: object) -> Row:
        stacks = self._stack_fields(_members(value, "value")) if self._stacks else {}
        return {"kind": "event", "map": name, "value": to_json(value), **stacks}

    def _event_lines(self, name: str, value: object) -> Iterator[str]:
        row = self._on_one_line(whole := _members(value, "value"))
        heads, cells = (name, *row), [render_bare(value, RUN_STYLE) for value in row.values()]
        if heads not in self._tables:
            self._tables[heads] = Columns(max(len(head), _NARROWEST_COLUMN) for head in row)
        columns = self._tables[heads]
        before = columns.widths
        columns.widen(cells)
        if columns.widths != before or heads != self._heads:
            self._forget_forms()
        if heads != self._heads:
            self._heads = heads
            yield columns.line(map(str.upper, row))
        yield columns.line(cells)
        if self._stacks:
            yield from self._stack_lines(whole)

    def _on_one_line(self, row: Row) -> Row:
        """Give the fields that are not left to the lines below. A stack's id is one of them."""
        return row

    def _entry_rows(self, contents: MapContents) -> Iterator[Row]:
        for key, value in contents.entries:
            row = {"map": contents.name, "key": to_json(key), "value": to_json(value)}
            yield {"kind": "entry", **row, **self._stack_fields(_cells(key, value, contents.name))}

    def _map_lines(self, contents: MapContents) -> Iterator[str]:
        name, kind = contents.name, contents.map.spec.type
        # A stack is shown where its id is used.
        if not contents.entries or (self._stacks and kind == MapType.STACK_TRACE):
            return
        yield f"{name}:"
        if histograms := contents.histograms():
            titled = {_pairs(rest): histogram for rest, histogram in histograms}
            for title in sorted(titled):
                if title:
                    yield f"  {title}"
                # Where only the name suggests a histogram, the keys are shown too.
                yield from titled[title].lines(
                    "    " if title else "  ", every_bucket=True, numbered=contents.declared is None
                )
        else:
            entries = contents.totals
            if all(type(value) is int for _, value in entries) and kind != MapType.ARRAY:
                entries = sorted(entries, key=itemgetter(1), reverse=True)
            yield from self._entry_lines([_cells(key, value, name) for key, value in entries], name)
        yield ""

    def _entry_lines(self, rows: Sequence[Row], name: str) -> Iterator[str]:
        """A table, or a block for each row where rows hold histograms or stacks."""
        histograms = [
            {k: h for k, v in row.items() if (h := histogram_in(name if k == "value" else k, v))}
            for row in rows
        ]
        if not any(histograms) and not (self._stacks and self._stacks.among(rows[0])):
            heads = [key.upper() for key in rows[0]]
            yield from table(heads, (list(map(_cell, row.values())) for row in rows), "  ")
            return
        for row, drawn in zip(rows, histograms, strict=True):
            yield "  " + _pairs({k: v for k, v in self._on_one_line(row).items() if k not in drawn})
            yield from self._stack_lines(row)
            for histogram in drawn.values():
                yield from histogram.lines("    ", every_bucket=True)

    def _stack_lines(self, row: Row) -> Iterator[str]:
        for name, frames in self._stacks.among(row).items() if self._stacks else ():
            yield f"    {name}:" + ("" if frames else " no stack")
            yield from (f"      {frame.line()}" for frame in frames)

    def _stack_fields(self, row: Row) -> Row:
        found = self._stacks.among(row) if self._stacks else {}
        stacks = {name: [frame.row() for frame in frames] for name, frames in found.items()}
        return {"stacks": stacks} if stacks else {}


def _variable_lines(name: str, value: object) -> Iterator[str]:
    if (histogram := histogram_in(name, value)) and histogram.total:
        yield f"{name}:"
        yield from histogram.lines("  ", every_bucket=True)
    elif isinstance(value, list | Mapping | bytes) and is_zero(value):
        yield f"{name} = {{0}}"
    else:
        yield f"{name} = {render(value, RUN_STYLE)}"


def _pairs(row: Row) -> str:
    return "  ".join(f"{name}={render_bare(value, RUN_STYLE)}" for name, value in row.items())


def _cell(value: object) -> object:
    """Plain numbers stay numbers, so that a table sets them to the right."""
    is_plain = type(value) is int and value < RUN_STYLE.hex_from
    return value if is_plain else render_bare(value, RUN_STYLE)


def _members(value: object, name: str) -> dict[str, object]:
    """A struct's members, or any other value under `name`."""
    return dict(members_of(value)) if isinstance(value, Mapping) else {name: value}


def _cells(key: object, value: object, map_name: str) -> Row:
    # A map such as `count_by_stack` may be keyed by the bare id.
    keys = _members(
        key, "stack" if is_stack_id(map_name) and not isinstance(value, list) else "key"
    )
    return keys | {f"value.{k}" if k in keys else k: v for k, v in _members(value, "value").items()}
