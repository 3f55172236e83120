"""Prints what an object collects: events as they come, and maps and variables on request."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from bpfload import text
from bpfload.cli.output import Output, warn
from bpfload.cli.render import (
    cell,
    fields,
    frame_line,
    frame_row,
    histogram,
    is_stack_id,
    log2_bars,
    render,
)
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.runtime.nested import MapOfMaps
from bpfload.lang.codec import to_json

if TYPE_CHECKING:
    from bpfload.cli.stacks import Stacks
    from bpfload.kernel.runtime.maps import Map
    from bpfload.kernel.session import Session

STDOUT_MAP = "__bpf_stdout__"
# These hold no results, only references.
_PLUMBING = (MapType.PROG_ARRAY, MapType.PERF_EVENT_ARRAY, MapType.CGROUP_ARRAY)
_NARROWEST_COLUMN = 7
_Row = dict[str, object]


class RunResults:
    def __init__(self, out: Output, session: Session, stacks: Stacks | None) -> None:
        self._out, self._session, self._stacks = out, session, stacks
        self._heads: tuple[str, ...] = ()  # of the table that events are now going into
        self._widths: dict[tuple[str, ...], list[int]] = {}

    def events(self, name: str, batch: Iterable[object]) -> None:
        for value in batch:
            if name == STDOUT_MAP and isinstance(value, bytes):
                value = text.c_string(value)
            row = fields(value, "value")
            if self._out.json:
                self._out.row("event", map=name, value=to_json(value), **self._stacks_json(row))
            elif name == STDOUT_MAP:
                self._out.stream.write(text.printable(str(value).removesuffix("\n"), "\n\t") + "\n")
            else:
                self._event_line(name, row)

    def lost(self, name: str, count: int) -> None:
        if self._out.json:
            self._out.row("lost", map=name, count=count)
        else:
            self._out.lines(self._out.remark(f"{count} events of {name} lost"))
            self._out.flush()
            spec = self._session.maps[name].spec
            is_ring = spec.type == MapType.RINGBUF
            option = f"--map-size {name}={4 * spec.max_entries}" if is_ring else "--pages"
            warn(f"{count} events of {name} were lost; a larger buffer may help ({option})")

    def snapshot(self) -> None:
        self._heads = ()
        for name, spec in self._session.plan.spec.maps.items():
            if (
                spec.data is None
                and spec.type not in _PLUMBING
                and not name.startswith("__bpf_usdt")
            ):
                self._map(name, self._session.maps[name])
        names = [name for name, v in self._session.plan.spec.variables.items() if not v.constant]
        self._variables({name: self._session.variables[name] for name in names})

    def _event_line(self, name: str, row: _Row) -> None:
        heads, cells = (name, *row), [text.printable(render(value)) for value in row.values()]
        widths = self._widths.setdefault(heads, [max(len(h), _NARROWEST_COLUMN) for h in row])
        widths[:] = map(max, widths, map(len, cells))
        for words in ([key.upper() for key in row], cells)[heads == self._heads :]:
            self._out.line("  ".join(map(str.ljust, words, widths)).rstrip())
        self._heads = heads
        self._stack_lines(row)

    def _map(self, name: str, found: Map) -> None:
        # Text shows a stack where its id is used.
        if not found.listable or (
            self._stacks and not self._out.json and found.spec.type == MapType.STACK_TRACE
        ):
            return
        if isinstance(found, MapOfMaps):
            self._map_of_maps(name, found)
        else:
            self._entries(name, found, [pair for pair in found.items() if not _is_zero(pair[1])])

    def _map_of_maps(self, name: str, found: MapOfMaps) -> None:
        """Each entry names its map. One that the object does not declare is printed after it."""
        declared = {other.id: title for title, other in self._session.maps.items()}
        ids = found.ids()
        titles = [(key, declared.get(number, f"{name}[{render(key)}]")) for key, number in ids]
        self._entries(name, found, titles)
        for (key, title), (_, number) in zip(titles, ids, strict=True):
            if number not in declared and (inner := found.get(key)) is not None:
                self._map(title, inner)

    def _entries(self, name: str, found: Map, entries: list[tuple[Any, Any]]) -> None:
        if self._out.json:
            for key, value in entries:
                stacks = self._stacks_json(_columns(key, value, name))
                self._out.row("entry", map=name, key=to_json(key), value=to_json(value), **stacks)
            return
        if not entries:
            return
        if found.per_cpu:
            entries = [(key, _summed(value)) for key, value in entries]
        self._out.line(f"{name}:")
        declared = self._session.plan.spec.histograms
        if declared and name in declared and all(type(value) is int for _, value in entries):
            self._bcc_histograms(entries, declared[name])
        elif declared is None and (bars := histogram(name, _slots(entries), with_slots=True)):
            self._out.bars(bars)
        else:
            if all(type(value) is int for _, value in entries) and found.spec.type != MapType.ARRAY:
                entries.sort(key=itemgetter(1), reverse=True)
            self._rows([_columns(key, value, name) for key, value in entries], name)
        self._out.line()

    def _bcc_histograms(self, entries: Sequence[tuple[Any, Any]], slot_member: str) -> None:
        """One for each value of the key's other members. bcc's slot n + 1 is libbpf-tools' n."""
        groups: dict[str, dict[int, int]] = {}
        for key, count in entries:
            rest: dict[str, Any] = fields(key, "")
            slot = max(rest.pop(slot_member) - 1, 0)
            title = "  ".join(f"{member}={render(value)}" for member, value in rest.items())
            counts = groups.setdefault(title, {})
            counts[slot] = counts.get(slot, 0) + count
        for title, counts in sorted(groups.items()):
            if title:
                self._out.line("  " + title)
            self._out.bars(log2_bars(counts), indent="    " if title else "  ")

    def _rows(self, rows: Sequence[_Row], name: str) -> None:
        """A table, or a block for each row where rows hold histograms or stacks."""
        drawn = [{k: histogram(name if k == "value" else k, v) for k, v in r.items()} for r in rows]
        has_bars = any(bars is not None for row in drawn for bars in row.values())
        if not has_bars and not (self._stacks and self._stacks.among(rows[0])):
            heads = [key.upper() for key in rows[0]]
            self._out.table(heads, ([cell(value) for value in row.values()] for row in rows), "  ")
            return
        for row, bars in zip(rows, drawn, strict=True):
            plain = (f"{key}={render(value)}" for key, value in row.items() if bars[key] is None)
            self._out.line("  " + "  ".join(plain))
            self._stack_lines(row)
            for one in filter(None, bars.values()):
                self._out.bars(one, indent="    ")

    def _variables(self, variables: Mapping[str, object]) -> None:
        for name, value in variables.items():
            if self._out.json:
                self._out.row("variable", name=name, value=to_json(value))
            elif bars := histogram(name, value):
                self._out.line(f"{name}:")
                self._out.bars(bars)
            elif isinstance(value, list | Mapping | bytes) and _is_zero(value):
                self._out.line(f"{name} = {{0}}")
            else:
                self._out.line(f"{name} = {render(value, nested=True)}")

    def _stack_lines(self, row: _Row) -> None:
        for name, frames in self._stacks.among(row).items() if self._stacks else ():
            self._out.line(f"    {name}:" + ("" if frames else " no stack"))
            for frame in frames:
                self._out.line(f"      {frame_line(frame)}")

    def _stacks_json(self, row: _Row) -> dict[str, object]:
        stacks = {
            name: list(map(frame_row, frames))
            for name, frames in (self._stacks.among(row) if self._stacks else {}).items()
        }
        return {"stacks": stacks} if stacks else {}


def _columns(key: object, value: object, map_name: str) -> _Row:
    # A map such as `count_by_stack` may be keyed by the bare id.
    keys = fields(key, "stack" if is_stack_id(map_name) and not isinstance(value, list) else "key")
    return keys | {f"value.{k}" if k in keys else k: v for k, v in fields(value, "value").items()}


def _is_zero(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(_is_zero(value[name]) for name in value)
    if isinstance(value, list | tuple | bytes):
        return all(map(_is_zero, value))
    return not value


def _summed(per_cpu: Sequence[Any]) -> object:
    """Plain counters and arrays of them add up. Anything else is shown for each CPU."""
    if all(type(value) is int for value in per_cpu):
        return sum(per_cpu)
    if all(isinstance(v, list) and all(type(n) is int for n in v) for v in per_cpu):
        return [sum(column) for column in zip(*per_cpu, strict=True)]
    return per_cpu


def _slots(entries: Sequence[tuple[object, object]]) -> list[object] | None:
    """The values by key, if the keys could be the slots of a histogram."""
    counts = {key: value for key, value in entries if type(key) is int and 0 <= key <= 64}
    return [counts.get(slot, 0) for slot in range(65)] if len(counts) == len(entries) else None
