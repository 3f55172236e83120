"""Prints what a script gives: its lines, its events and its maps."""

from __future__ import annotations

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import groupby
from typing import TYPE_CHECKING, Any

from bpfload.api.script_session import ScriptSession
from bpfload.cli.output import Output, Row, gap_fields, warn
from bpfload.cli.results import RunResults
from bpfload.kernel.session import Session
from bpfload.lang.render import RUN_STYLE, render, render_bare, to_json
from bpfload.lang.values import Record, is_cut, members_of, truncated
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.inventory import EVENTS
from bpfload.script.key_names import key_names
from bpfload.script.maps import Counter, Histogram, ScriptMap, Series
from bpfload.script.vocabulary import Stack
from bpfload.text import printable

if TYPE_CHECKING:
    from bpfload.api.simulated_script import SimulatedScript
    from bpfload.cli.event_forms import Cells
    from bpfload.stacks.symbolizer import Frame
    from bpfload.vm.display import Collected

_SECONDS_BETWEEN_WARNINGS = 10


class PrintedLines(io.TextIOBase):
    """Stands for sys.stdout, so that what a script prints obeys -o and --json, and stays text."""

    encoding = "utf-8"

    def __init__(self, out: Output) -> None:
        self._out, self._waiting, self._has_begun = out, list[str](), False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """For a subprocess, which then writes there by itself."""
        self.flush()
        return self._out.stream.fileno()

    def write(self, text: str) -> int:
        self._waiting.append(text)
        if self._has_begun and "\n" in text:
            self._send_lines()
        return len(text)

    def begin(self) -> None:
        """A file keeps what it held until tracing has begun, so the first lines wait for this."""
        self._has_begun = True
        self._send_lines()

    def flush(self) -> None:
        if self._has_begun:
            self._out.flush()

    def end(self) -> None:
        self.write("\n" if any(self._waiting) else "")
        self._has_begun = False

    def _send_lines(self) -> None:
        """A line may also end in CR and LF, as those of the csv module do."""
        whole, end, rest = "".join(self._waiting).replace("\r\n", "\n").rpartition("\n")
        self._waiting = [rest]
        if end and self._out.is_json:
            self._out.stream.write(_print_rows(whole))
        elif end:
            is_safe = whole.replace("\n", "").isprintable()  # far quicker than finding what is not
            lines = [whole] if is_safe else (printable(line, "\t") for line in whole.split("\n"))
            self._out.stream.write("\n".join(lines) + end)


def _print_rows(text: str) -> str:
    """Give a JSON row for each line. There may be a flood of them, so no dict is made."""
    from json.encoder import encode_basestring_ascii

    start, lines = '{"kind": "print", "text": ', text.split("\n")
    sound = lines if text.isascii() else map(to_json, lines)
    return start + f"}}\n{start}".join(map(encode_basestring_ascii, sound)) + "}\n"


@contextmanager
def printing_to(out: Output) -> Iterator[PrintedLines]:
    with redirect_stdout(lines := PrintedLines(out)):
        try:
            yield lines
        finally:
            lines.end()


class _StacksInValues:
    def among(self, row: Row) -> dict[str, list[Frame]]:
        return {name: list(value) for name, value in row.items() if isinstance(value, Stack)}


class ScriptResults(RunResults):
    _number_offset = 0

    def __init__(self, out: Output, session: Session) -> None:
        assert isinstance(session, ScriptSession)
        super().__init__(out, session, _StacksInValues() if session.run.stacks else None)
        self._script, self._told = session, set[object]()
        self._warnings_due = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        session.take_events = lambda batch: self.events(EVENTS, batch)

    def lost(self, name: str, count: int) -> None:
        """The gaps have them by line, so only JSON marks where they were."""
        self._out.result("lost", {"map": name, "count": count})

    def warn_early(self) -> None:
        """A long run must not keep to itself until its end that a line fails, or a map is full."""
        if (now := time.monotonic()) >= self._warnings_due:
            self._warnings_due = now + _SECONDS_BETWEEN_WARNINGS
            for gap in self._script.mishaps():
                if (place := (gap.kind, *gap.details.values())) not in self._told:
                    self._told.add(place)
                    warn(f"so far, {gap.message}")

    def snapshot(self) -> None:
        """A name that starts with _ is the script's own business, and so are all if it reports."""
        if self._script.functions.report:
            return
        self._heads = ()
        for name, found in self._script.run.maps.items():
            with self._script.run.holding_still():
                if not name.startswith("_") and (entries := _entries(found)):
                    rows = (_entry_row(name, key, value) for key, value in entries)
                    self._out.results(rows, self._lines(name, found, entries))
        for name, value in self._script.variables.items():
            if not name.startswith("_"):
                self._out.result("variable", {"name": name, "value": value}, f"{name} = {value}")

    def _event_row(self, name: str, value: object) -> Row:
        assert isinstance(value, Record)
        return _event_row(value)

    def _event_cells(self, name: str, event: Record) -> Cells:
        from bpfload.cli.script_forms import message_cells

        return message_cells(self._script.run.format_of(bytes(event)), self._out.is_json)

    def _on_one_line(self, row: Row) -> Row:
        return {n: v for n, v in row.items() if not isinstance(v, Stack)} if self._stacks else row

    def _heads_of(self, map_name: str, key: object, row: Row) -> dict[str, str]:
        """Give a better name to each part of the key that has one of its own."""
        script = self._script.plan.spec.script
        assert isinstance(script, CompiledScript)
        names = key_names(script.inventory.sources.values(), map_name)
        plain = list(_columns(key, "key"))
        pairs = zip(plain, names, strict=True) if len(plain) == len(names) else ()
        return {old: new for old, new in pairs if new and names.count(new) == 1 and new not in row}

    def _lines(
        self, name: str, found: ScriptMap[Any, Any], entries: Sequence[tuple[Any, Any]]
    ) -> Iterator[str]:
        yield f"{name}:"
        if isinstance(found, Histogram):
            for key, part in entries:
                if key is not None:
                    row = _columns(key, "key")
                    if cells := self._on_one_line(row).values():
                        yield "  " + "  ".join(render_bare(cell, RUN_STYLE) for cell in cells)
                    yield from self._stack_lines(row)
                yield from part.bars.lines("  " if key is None else "    ")
        else:
            title = "count" if isinstance(found, Counter) else "value"
            rows = [
                ({} if key is None else _columns(key, "key")) | _columns(value, title)
                for key, value in entries
            ]
            heads = self._heads_of(name, entries[0][0], rows[0])
            rows = [{heads.get(head, head): cell for head, cell in row.items()} for row in rows]
            yield from self._entry_lines(rows, "")
        yield ""


def simulated_outcome(script: SimulatedScript) -> Iterator[Collected]:
    """What one run in the interpreter has sent, what it has left, and what went wrong."""
    for is_text, messages in groupby(script.messages(), lambda each: isinstance(each, str)):
        if is_text:
            for line in "".join(map(str, messages)).removesuffix("\n").split("\n"):
                yield "print", {"text": line}, line
        for event in (each for each in messages if isinstance(each, Record)):
            yield "event", _event_row(event), f"{EVENTS}: {render(event, RUN_STYLE)}"
    yield from simulated_entries(script)
    for gap in script.gaps():
        yield "gap", gap_fields(gap), f"[{gap.message}]"


def simulated_entries(script: SimulatedScript) -> Iterator[Collected]:
    for name, found in script.maps.items():
        for key, value in _entries(found):
            place = name if key is None else f"{name}[{key!r}]"
            shown = dict(value) if isinstance(value, Series) else value
            yield "entry", _entry_row(name, key, value), f"{place} = {shown!r}"
    for name, value in script.variables.items():
        yield "variable", {"name": name, "value": value}, f"{name} = {value}"


def _event_row(event: Record) -> Row:
    fields = dict(members_of(event))
    cut = truncated(fields)
    row = {"kind": "event", "map": EVENTS, "value": _json(fields)}
    return {**row, "truncated": cut} if cut else row


def _entry_row(name: str, key: object, value: object) -> Row:
    if isinstance(value, Histogram):
        value = [bucket._asdict() for bucket in value.bars.buckets]
    parts = (*_columns(key, "key").values(), *_columns(value, "value").values())
    cut = {"truncated": True} if any(map(is_cut, parts)) else {}
    value = dict(value) if isinstance(value, Series) else value
    return {"kind": "entry", "map": name, "key": _json(key), "value": _json(value), **cut}


def _entries(found: ScriptMap[Any, Any]) -> list[tuple[Any, Any]]:
    """The greatest come first. What was added without a key has the key None."""
    if isinstance(found, Series):
        entries = list(found.items()) if found.is_keyed else [(None, found)] if found else []
        return sorted(entries, key=lambda entry: -_size(entry[1]))
    entries = list(found.items())
    is_ranked = all(isinstance(value, int) for _, value in entries)
    return sorted(entries, key=lambda entry: -entry[1]) if is_ranked else entries


def _size(series: Series) -> int:
    return sum(series.values()) if isinstance(series, Histogram) else int(series["count"])


def _columns(value: object, name: str) -> dict[str, object]:
    if isinstance(value, Series):
        return {key: round(item, 1) for key, item in value.items()}
    items = enumerate(value) if type(value) is tuple else [("", value)]
    named: dict[str, object] = {}
    for number, item in items:
        is_first_stack = name == "key" and isinstance(item, Stack) and "stack" not in named
        named["stack" if is_first_stack else f"{name}{number}"] = item
    return named


def _json(value: object) -> object:
    if isinstance(value, Stack):
        return [frame.row() for frame in value]
    if isinstance(value, dict):
        return {name: _json(item) for name, item in value.items()}
    return [_json(item) for item in value] if isinstance(value, tuple) else to_json(value)
