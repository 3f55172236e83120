"""Finds the probes that tell by which `return` statement a call left its function.

Compilers let several statements share one epilogue. So each path is followed back from its exit to
the last instruction that has a line of its own, and is named after that. Where the source does not
show that to be a `return`, or the optimiser may have merged two, the name says only "after".
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.units import Entry
from bpfload.lang.kept import NO_EXIT
from bpfload.lang.missing import Reason, Unavailable
from bpfload.lang.model import ExitMark
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.placement import Needs, equivalents
from bpfload.sites.convention import pushed_by_call
from bpfload.sites.spots import instances, source_text
from bpfload.sites.spots.source_text import SourceRange
from bpfload.tuples import NamedTuple

_GOING_ON = ("plain", "spill", "store", "call")
_SELECTING = ("cmov", "set", "sbb", "csel", "cset", "csinc", "csinv", "csneg")
_COMPARING = {"?", "!", "<", ">", "<=", ">=", "==", "!="}


class ExitNames(NamedTuple):
    marks: tuple[ExitMark, ...]  # the last one that a call passes has its exit's number
    # By name: a line; minus the line before; or without lines, one more than an offset.
    numbers: dict[str, int]


class _Origin(NamedTuple):
    """Where an instruction comes from, in the function's own source."""

    line: int
    column: int = 0


def exit_names(body: Body, function: Entry | None) -> ExitNames:
    """Raise Unavailable if no probes can tell."""
    file = lines.file_of(function) if function else None
    if not (function and file):
        exits = *body.returns, *(jump.address for jump in body.jumps)
        offsets = {at: at - body.start + 1 for at in exits}
        names = {body.text.name_of(at): offset for at, offset in offsets.items()}
        return ExitNames(tuple(_mark(body, *pair) for pair in offsets.items()), names)
    if body.has_unread_table or not body.is_whole:
        raise Unavailable(Reason.UNSUPPORTED, "not every path through the function is known")
    numbers, name = _Paths(body, function, file).numbers(), posixpath.basename(file)
    known = sorted(set(numbers.values()) - {NO_EXIT})
    names = {f"{name}:{n}" if n >= 0 else f"after {name}:{-n}": n for n in known}
    return ExitNames(tuple(_mark(body, *pair) for pair in sorted(numbers.items())), names)


def _mark(body: Body, address: int, number: int) -> ExitMark:
    """Place a probe, which must find the stack pointer that the call began with."""
    text, arch = body.text, body.text.arch
    for at in equivalents(text, address, Needs()) if hazard_at(text, address) else [address]:
        row = text.image.frames.row(at)
        if hazard_at(text, at):
            continue
        if at in body.returns or any(jump.address == at for jump in body.jumps):
            return ExitMark(at, arch.stack_pointer, 0, number)
        if row and row.cfa.kind == "register" and row.cfa.register < len(arch.dwarf_registers):
            offset = row.cfa.offset - pushed_by_call(arch)
            return ExitMark(at, arch.dwarf_registers[row.cfa.register], offset, number)
    place = text.name_of(address)
    raise Unavailable(Reason.OUT_OF_REACH, f"no probe at {place} can tell whose call passes")


class _Paths:
    def __init__(self, body: Body, function: Entry, file: str) -> None:
        self._body, self._function, self._file = body, function, file
        self._table = lines.table_of(function.unit)
        self._declared = function.number("decl_line") or 0
        self._source = file, self._declared
        self._returns = source_text.statements(*self._source, "return")
        self._guards = source_text.guards(*self._source)
        self._origin, self._number = cache(self._find_origin), cache(self._find_number)
        self._before: dict[int, list[int]] = defaultdict(list)
        self._exits = {*body.returns, *(jump.address for jump in body.jumps)}
        for at, (_, end, effect, target) in body.instructions.items():
            onward = [*body.cases.get(at, ()), *([target] if target and effect != "call" else ())]
            # A jump to the next instruction has no target.
            goes_on = effect != "stop" and (effect != "jump" or not (onward or at in self._exits))
            for following in (*onward, end) if goes_on else onward:
                self._before[following].append(at)

    def numbers(self) -> dict[int, int]:
        """Mark each path as late as its number is the only one that can arrive."""
        found, pending = {}, sorted(self._exits)
        for at in pending:
            numbers = set(map(self._number, self._last(at, lambda at: self._number(at) is None)))
            # Padding may take no probe, and then those before it serve.
            if len(numbers) == 1 and (
                self._number(at) or not hazard_at(self._body.text, at) or at in self._exits
            ):
                found[at] = numbers.pop() or NO_EXIT
            else:
                pending += [before for before in self._before[at] if before not in pending]
        return found

    def _last(self, start: int, is_passed: Callable[[int], bool]) -> Iterator[int]:
        """On each path to `start`, the last instruction that is not passed, or else its first."""
        pending, seen = [start], {start}
        for at in pending:
            if not is_passed(at) or at == self._body.start or not self._before[at]:
                yield at
            else:
                pending += set(self._before[at]) - seen
                seen.update(self._before[at])

    def _find_number(self, at: int) -> int | None:
        """The number of a path that ends with this instruction, unless an earlier one decides."""
        origin, unknown = self._origin(at), -self._declared if at == self._body.start else None
        if origin is None:
            return unknown
        if self._body.text.is_go:  # each statement has its own return instruction
            return origin.line
        statement = self._statement(origin)
        if statement is None:
            return -origin.line

        last, code = at, self._body.instructions
        while code[last].effect in _GOING_ON and (end := code[last].end) in code:
            if self._is_join(end) or not self._is_within(statement, end):
                break
            last = end
        is_doubtful = self._may_be_shared(statement, at) or self._may_be_selected(statement, last)
        return unknown if is_doubtful else statement.start[0]

    def _may_be_shared(self, statement: SourceRange, at: int) -> bool:
        """Code that two statements have in common bears the line of either."""
        if self._is_unoptimised:
            return False
        others = [other for other in self._returns if other is not statement]
        alike = [other for other in others if other.words == statement.words]
        suspects = alike + [other for other in others if other not in self._with_code]
        if alike:  # a test counts from its start, so that a path's own last one does not
            suspects += [test._replace(end=test.start) for test in self._guards]
            suspects += source_text.statements(*self._source, "goto")
        for last in self._last(at, partial(self._is_within, statement)):
            start = self._position(statement, last)
            if start > statement.end or any(start < s.end < statement.start for s in suspects):
                return True

        def is_straight(at: int) -> bool:
            is_fork = at in self._branches or self._is_join(at)
            return self._is_within(statement, at) or not is_fork

        first, *more = self._last(at, is_straight)
        return bool(alike and (more or (self._is_join(first) and first not in self._branches)))

    def _may_be_selected(self, statement: SourceRange, at: int) -> bool:
        """An `if` without a branch may have chosen between this statement and another."""
        has_lost = not self._with_code.issuperset(self._returns)
        is_plain = len(self._returns) > 1 and _COMPARING.isdisjoint(statement.words)

        def selects(at: int) -> bool:
            name = self._body.text.words(self._body.instructions[at])[0]
            is_suspect = has_lost or (is_plain and self._is_within(statement, at))
            return is_suspect and name.startswith(_SELECTING)

        def is_passed(at: int) -> bool:
            is_own = self._origin(at) and self._is_within(statement, at)
            return not selects(at) and bool(is_own or at not in self._branches)

        decisions = list(self._last(at, is_passed))
        start = min(self._position(statement, each) for each in decisions)
        is_skipped = any(start < test.start < statement.start for test in self._dissolved)
        return is_skipped or any(map(selects, decisions))

    def _is_within(self, statement: SourceRange, at: int) -> bool:
        return (origin := self._origin(at)) is None or statement.holds(*origin[:2])

    def _position(self, statement: SourceRange, at: int) -> tuple[int, int]:
        """Where in the source a path was, before it came to a statement."""
        origin = self._origin(at)
        return origin[:2] if origin and not statement.holds(*origin[:2]) else (self._declared, 0)

    def _statement(self, origin: _Origin) -> SourceRange | None:
        return next((each for each in self._returns if each.holds(*origin[:2])), None)

    def _find_origin(self, at: int) -> _Origin | None:
        """None for an instruction that belongs to no statement, as the epilogue's do not."""
        _, end, effect, _ = self._body.instructions[at]
        # An optimiser gives padding and jumps the line of whatever is near.
        is_filler = (
            effect in ("none", "jump") and at not in self._exits and not self._is_unoptimised
        )
        if is_filler and effect == "none":
            return None
        found = None if is_filler else self._stated(at)
        found = None if found and self._is_frame_code(found) else found
        # gcc marks a statement that has no code of its own. At a label, the mark may lie before it.
        after = self._marked(end) if effect in _GOING_ON and self._is_join(end) else None
        return after or (None if self._is_join(at) else self._marked(at)) or found

    def _marked(self, at: int) -> _Origin | None:
        rows = self._table.between(at, at + 1) if self._has_marks else []
        own = (row for row in reversed(rows) if row.flags & lines.STATEMENT and self._is_own(row))
        marked = (_Origin(row.line, row.column) for row in own)
        return next(filter(self._statement, marked), None)

    def _stated(self, at: int) -> _Origin | None:
        function, row = self._function, self._table.at(at)
        if not (row and lists.covers(function, at)):
            return None
        inner = instances.innermost(function, at)
        if inner is not function:
            call = [inner, *instances.enclosing(inner)][-2]
            return _Origin(call.own("call_line") or 0, call.own("call_column") or 0)
        # After a label, code without a line seems to have that of whatever lies before it.
        is_inherited = not self._body.targets.isdisjoint(range(row.address + 1, at + 1))
        if not self._is_own(row) or (is_inherited and not self._body.text.is_go):
            return None
        return _Origin(row.line, row.column)

    def _is_frame_code(self, origin: _Origin) -> bool:
        if origin.line and (self._body.text.is_go or self._statement(origin)):
            return False
        is_brace = source_text.is_brace(self._file, *origin[:2])
        return is_brace or origin.line <= self._declared or origin.line == self._last_line

    def _is_own(self, row: lines.LineRow) -> bool:
        return self._table.file(row.file) == self._file

    def _is_join(self, at: int) -> bool:
        return len(self._before[at]) > 1

    @cached_property
    def _last_line(self) -> int:
        return max(
            (origin.line for origin in map(self._stated, self._body.returns) if origin), default=0
        )

    @cached_property
    def _is_unoptimised(self) -> bool:
        return instances.is_unoptimised(self._function)

    @cached_property
    def _with_code(self) -> set[SourceRange | None]:
        rows = (row for span in lists.ranges(self._function) for row in self._table.between(*span))
        return {self._statement(_Origin(row.line, row.column)) for row in rows if self._is_own(row)}

    @cached_property
    def _branches(self) -> set[int]:
        conditional = (
            at for at, each in self._body.instructions.items() if each.effect == "branch"
        )
        return {*conditional, *self._body.cases}

    @cached_property
    def _dissolved(self) -> list[SourceRange]:
        """The tests that guard a `return` or a jump, and that have become no branch."""
        taken = [origin[:2] for origin in map(self._stated, self._branches) if origin]
        return [test for test in self._guards if not any(test.holds(*place) for place in taken)]

    @property
    def _has_marks(self) -> bool:
        return self._function.unit.is_from_gcc and not self._is_unoptimised
