"""Prints what `bpfload calls` finds. In text, repeated siblings are folded into one line."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from bpfload.cli.output import Output, note
from bpfload.lang.model import listed
from bpfload.lang.render import render
from bpfload.query.calls.failures import EXCEPTION, MINUS_ONE
from bpfload.query.calls.rows import tree_rows
from bpfload.query.calls.summary import FunctionTimes
from bpfload.query.calls.tree import TracedCall
from bpfload.table import table
from bpfload.units import duration_text

_FOLD_FROM = 3  # repeats
_LONGEST_ROUND = 32  # calls, of a loop whose passes are folded
_DEEPEST_INDENT, _LONGEST_NAME, _LONGEST_VALUE = 40, 40, 100
_VARIES, _MISSING = "*", "?"

Siblings = list[TracedCall]  # that share a line


class TreePrinter:
    def __init__(self, output: Output, start_ns: int) -> None:
        self._output, self._start = output, start_ns

    def cost(self, cost_ns: int | None) -> None:
        if cost_ns is not None:
            added = duration_text(cost_ns, 2)
            text = f"[probes add about {added} to each call, which the times include]"
            self._output.result("cost", {"call_ns": cost_ns}, text)
            self._output.flush()

    def trees(self, roots: Sequence[TracedCall]) -> None:
        rows, lines = map(tree_rows, roots), map(self._lines, roots)
        self._output.results(chain.from_iterable(rows), chain.from_iterable(lines))
        self._output.flush()

    def summary(self, functions: Sequence[FunctionTimes]) -> None:
        if not functions:
            note("there were no calls to show")
            return
        rows = ({"kind": "function", **each._asdict()} for each in functions)
        heads = "TOTAL", "OWN", "PROBES", "CALLS", "FUNCTION"
        lines = table(heads, map(_summary_cells, functions), right=range(4))
        self._output.results(rows, chain([""], lines))

    def _lines(self, root: TracedCall) -> Iterator[str]:
        task = f"{root.pid}" if root.pid == root.tid else f"{root.pid}/{root.tid}"
        head = f"{(root.time_ns - self._start) / 1e9:.6f} {root.comm}[{task}]"
        head += "" if root.goroutine is None else f" goroutine {root.goroutine}"
        if root.probes_ns:
            head += f", {'over ' * bool(root.dropped)}{duration_text(root.probes_ns, 2)} in probes"
        yield head + (f", without the hot {listed(root.dropped)}" if root.dropped else "")
        pending: list[Siblings | str] = [[root]]
        while pending:
            if isinstance(calls := pending.pop(), str):
                yield calls
                continue
            first = calls[0]
            yield from _loss(first.lost_before, first.depth)
            yield _line(calls)
            pending += _loss(first.lost_at_end, first.depth + 1)
            pending += reversed(_folded(first.children) if len(calls) == 1 else _merged(calls))


def _likeness(call: TracedCall) -> Hashable:
    """A loss, and the way to the deepest failure, keep lines of their own."""
    if call.lost_before or call.lost_at_end or call.deepest_failure:
        return call
    error = call.error if call._failure and call._failure.is_errno else bool(call.error)
    return call.function, call.ended, call.inlined, call.syscall, call.indirect, error


def _folded(calls: Sequence[TracedCall]) -> list[Siblings]:
    """Fold the repeats of one call, and then those of a loop's several."""
    lines, keys = [[call] for call in calls], list(map(_likeness, calls))
    for size in range(1, min(_LONGEST_ROUND, len(calls) // _FOLD_FROM) + 1):
        kept, kept_keys, at = list[Siblings](), list[Hashable](), 0
        while at < len(lines):
            end = at + size
            while end < len(lines) and keys[end] == keys[end - size]:
                end += 1
            if end - at < _FOLD_FROM * size:
                kept.append(lines[at])
                kept_keys.append(keys[at])
                at += 1
                continue
            end -= (end - at) % size
            kept += ([*chain.from_iterable(lines[n:end:size])] for n in range(at, at + size))
            kept_keys += keys[at : at + size]
            at = end
        lines, keys = kept, kept_keys
    return lines


def _merged(parents: Siblings) -> list[Siblings]:
    """Below a folded line, each callee has one line."""
    alike: dict[Hashable, Siblings] = {}
    for call in (child for parent in parents for child in parent.children):
        alike.setdefault(_likeness(call), []).append(call)
    return list(alike.values())


def _line(calls: Siblings) -> str:
    first, shown = calls[0], [call.shown() for call in calls]
    arguments = {name: _common([each.get(name) for each, _ in shown]) for name in shown[0][0]}
    is_unknown = not (shown[0][0] or first._is_declared)
    text = f"{_short(first.function)}({'...' if is_unknown else _listed(arguments)})"
    text = "... " * first.indirect + "syscall " * first.syscall + text
    if shown[0][1]:
        text += f" = {_common([result for _, results in shown for result in results])}"
    times = [call.duration_ns for call in calls if call.duration_ns is not None]
    notes = [*_notes(first)]
    if len(calls) > 1:
        notes.insert(0, f"{len(calls)} calls" + (_longest(calls, arguments) if times else ""))
    if first._failure and first._failure.is_errno and first.error not in (None, MINUS_ONE):
        text += f" {first.error}"
    text += "".join(f"  [{each}]" for each in notes)
    return _indented(duration_text(sum(times)) if times else "", first.depth, text)


def _longest(calls: Siblings, arguments: dict[str, str]) -> str:
    """With its values, as the slow one of many is the one that is looked for."""
    call = max(calls, key=lambda each: each.duration_ns or 0)
    values = call.shown()[0]
    own = {name: _common([values.get(name)]) for name, text in arguments.items() if text == _VARIES}
    return f", longest {duration_text(call.duration_ns or 0)}" + f" with {_listed(own)}" * bool(own)


def _listed(arguments: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in arguments.items())


def _notes(call: TracedCall) -> Iterator[str]:
    if call.inlined:
        yield "inlined, or a false hit" if call.may_be_over else "inlined"
    elif call.ended == "unwound":
        yield "unwound"
    elif call.ended == "unfinished":
        yield "unwinding" if call.error == EXCEPTION else "no return seen"
    if call.deepest_failure:
        yield f"deepest failure{_source(call)}"
    if call.may_be_deeper and call._callee:
        is_explored = call._callee.is_explored
        yield (
            "it calls through a pointer; try --into"
            if is_explored
            else "its callees are not traced"
        )


def _source(call: TracedCall) -> str:
    if call._failure and call._failure.language != "kernel" and call.failed_at:
        return f": {call.failed_at[0]}"
    if not (call.file and call.line):
        return ""
    text = f": in {posixpath.basename(call.file)}:{call.line}"
    return text + (
        f", which sets {call.error} at {listed(call.failed_at)}" if call.failed_at else ""
    )


def _common(values: Sequence[object]) -> str:
    texts = (_MISSING if value is None else render(value) for value in values)
    first = next(texts)
    if any(text != first for text in texts):
        return _VARIES
    is_whole = isinstance(values[0], str) or len(first) <= _LONGEST_VALUE
    return first if is_whole else first[:_LONGEST_VALUE] + "..."


def _short(name: str) -> str:
    """Leave a long name's template arguments out."""
    if len(name) <= _LONGEST_NAME:
        return name
    count = 1
    while count:
        name, count = re.subn(r"(?<=\w)<[^<>]*>", "\0", name)
    return name.replace("\0", "<...>")


def _loss(count: int, depth: int) -> list[str]:
    return [_indented("", depth, f"[{count} event{'s' * (count > 1)} lost]")] if count else []


def _indented(time: str, depth: int, text: str) -> str:
    number = f"{depth}: " if depth > _DEEPEST_INDENT else ""
    return f"{time:>8}  {'  ' * min(depth, _DEEPEST_INDENT)}{number}{text}"


def _summary_cells(each: FunctionTimes) -> list[str]:
    times = each.total_ns, each.own_ns, each.probes_ns
    name = "syscall " * each.syscall + _short(each.function)
    if each.inlined:
        name += " [inlined]" if each.inlined == each.calls else f" [{each.inlined} inlined]"
    return [*(duration_text(ns) if each.total_ns else "" for ns in times), str(each.calls), name]
