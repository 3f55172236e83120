"""An instance is one copy of a function's code: out of line, a clone, or inlined in another."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter, itemgetter

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.formats.elf import source_names
from bpfload.formats.image import Image
from bpfload.formats.machine.code import FunctionCode, Instruction
from bpfload.lang.dwarf_types import scope_names

FUNCTIONS = ("subprogram", "inlined_subroutine")

_OPTIMISATION = re.compile(r" -O(\w*)")
_ASSEMBLY = 0x8001
_ALIGNMENT = 16  # of a loop, whose padding clang counts to the call that is inlined at its head
_ALL_CALLS = ("call_all_calls", "GNU_all_call_sites")


def origin_of(entry: Entry) -> Entry:
    """The entry that all the instances of one function, or of one variable, share."""
    if "abstract_origin" not in entry.attributes:
        return entry
    return next((e for e in entry.lineage() if "abstract_origin" not in e.attributes), entry)


def enclosing(entry: Entry) -> Iterator[Entry]:
    """The instances around an entry, innermost first. The last one is out of line."""
    scope = None if entry.tag == "subprogram" else entry.parent
    while scope is not None:
        if scope.tag in FUNCTIONS:
            yield scope
        scope = None if scope.tag == "subprogram" else scope.parent


def outermost(instance: Entry) -> Entry:
    return instance if instance.tag == "subprogram" else [instance, *enclosing(instance)][-1]


def within(scope: Entry) -> Iterator[Entry]:
    """Every instance that is inlined in a scope, each before those inside it."""
    pending = [scope]
    for outer in pending:
        inner = list(outer.children("inlined_subroutine", "lexical_block"))
        pending += inner
        yield from (entry for entry in inner if entry.tag == "inlined_subroutine")


def spans_of(function: Entry) -> list[tuple[int, int]]:
    """The linker leaves what it discards at address 0, from where it may overlap real code."""
    return [span for span in lists.ranges(function) if span[0] > 1]


def function_at(unit: Unit, address: int) -> Entry | None:
    if "functions" not in unit.memo:
        placed = ((*span, f) for f in unit.with_code("subprogram") for span in spans_of(f))
        spans = sorted(placed, key=itemgetter(0))
        unit.memo["functions"] = spans, [*accumulate((end for _, end, _ in spans), max)]
    spans, reaches = unit.memo["functions"]
    # The spans of folded functions overlap. Then the first function of the unit counts.
    near = spans[bisect_right(reaches, address) : bisect_right(spans, address, key=itemgetter(0))]
    holders = (function for _, end, function in near if address < end)
    return min(holders, key=attrgetter("offset"), default=None)


def described_at(image: Image, address: int) -> Entry | None:
    unit = image.info.unit_at(address) if image.info else None
    return function_at(unit, address) if unit else None


def innermost(function: Entry, address: int) -> Entry:
    found, pending = function, [function]
    for scope in pending:
        for inner in scope.children("inlined_subroutine", "lexical_block"):
            is_covering = lists.covers(inner, address)
            if is_covering or not lists.ranges(inner):
                pending.append(inner)
            found = inner if is_covering and inner.tag == "inlined_subroutine" else found
    return found


def line_at(instance: Entry, address: int) -> int:
    """The line of an instance that an instruction comes from, or calls from. 0 if it has none."""
    if not lists.covers(instance, address):
        return 0
    inner = innermost(instance, address)
    if inner is instance:
        row = lines.table_of(instance.unit).at(address)
        return row.line if row else 0
    calls = [inner, *enclosing(inner)]
    return calls[calls.index(instance) - 1].own("call_line") or 0


def is_in_body(instance: Entry, instruction: Instruction) -> bool:
    """Whether a statement of the function wrote it, so that its result may be an assignment."""
    line = line_at(instance, instruction.address)
    return instruction.effect != "none" and line > (instance.number("decl_line") or 0)


def entry_of(instance: Entry, image: Image) -> Position | None:
    """Where a call starts. None if the linker discarded the code."""
    known: dict[Entry, Position | None] = instance.unit.memo.setdefault("entries", {})
    if instance not in known:
        known[instance] = _entry_of(instance, image)
    return known[instance]


def _entry_of(instance: Entry, image: Image) -> Position | None:
    starts = [start for start, _ in lists.ranges(instance)]
    address = instance.address("entry_pc")
    if address is None and starts:
        address = starts[0] + (instance.own("entry_pc") or 0)
    if instance.tag == "subprogram" and len(starts) > 1:
        names = ((start, image.symbols.starting_at(start)) for start in starts)
        address = next((at for at, s in names if s and ".cold" not in s[0].name), address)
    if not address or not image.is_code(address):
        return None
    function = outermost(instance)
    if function is not instance and not any(
        low <= address < end for low, end in spans_of(function)
    ):
        return None
    if instance.tag == "inlined_subroutine" and not instance.unit.is_from_gcc:
        if address % _ALIGNMENT:
            address = code_of(function, image).past_padding(address)
        # LLVM states no entry, and may lay the end of a call before its start.
        if len(starts) > 1 and (ways := ways_into(instance, image)) and address not in ways:
            address = min(ways)
    return Position(address, instance.own("GNU_entry_view") or 0)


def ways_into(instance: Entry, image: Image) -> set[int]:
    """The instructions of an inlined copy that can be the first of it to run."""
    function, key = outermost(instance), f"ways into {instance.offset}"
    if key not in function.unit.memo:
        code, start = code_of(function, image), entry_of(function, image)
        own = {i.address for i in code.within(lists.ranges(instance)) if i.effect != "none"}
        function.unit.memo[key] = code.reached([start.address] if start else [], own)
    ways: set[int] = function.unit.memo[key]
    return ways


def has_lost_mark(instance: Entry) -> bool:
    """gcc may drop the mark of a call's start, mostly where the function starts with a loop."""
    is_unmarked = instance.tag == "inlined_subroutine" and "entry_pc" not in instance.attributes
    return is_unmarked and instance.unit.has_views


def code_of(function: Entry, image: Image) -> FunctionCode:
    known: dict[Entry, FunctionCode] = function.unit.memo.setdefault("code", {})
    if function not in known:
        known[function] = FunctionCode(image, lists.ranges(function))
    return known[function]


def full_name(entry: Entry) -> str:
    return "::".join([*scope_names(entry), entry.name])


def is_called(entry: Entry, wanted: str) -> bool:
    """Whether a name fits. It may omit template arguments, and without a first `::` scopes."""
    if "::" not in wanted:
        return True
    scopes = "".join(f"{scope}::" for scope in scope_names(entry))
    return source_names.is_called(scopes, entry.name, wanted)


def is_assembly(entry: Entry) -> bool:
    return entry.unit.language == _ASSEMBLY


def is_unoptimised(function: Entry) -> bool:
    """Whether parameters live in the frame from the end of the prologue on, as at -O0."""
    unit = function.unit
    if _states_optimisation(unit.producer) if unit.is_from_gcc else _has_all_calls(function):
        return False
    variables = list(function.children("formal_parameter", "variable"))
    if any("location" in v.attributes and lists.single_location(v) is None for v in variables):
        return False
    # DW_OP_reg0 to DW_OP_reg31
    return not any(b"\x50" <= (lists.single_location(v) or b"") < b"\x70" for v in variables)


@lru_cache(64)
def _states_optimisation(producer: str) -> bool:
    return _OPTIMISATION.findall(producer)[-1:] not in ([], ["0"])


def _has_all_calls(function: Entry) -> bool:
    return any(function.own(flag) for flag in _ALL_CALLS)


def prologue_end(function: Entry, start: int) -> int:
    """As the compiler marks it, or else where the function's second line row starts."""
    end = next((end for low, end in lists.ranges(function) if low <= start < end), start)
    rows = lines.table_of(function.unit).between(start, end)
    marked = [row for row in rows if row.flags & lines.PROLOGUE_END]
    return next(
        (row.address for row in marked or rows[1:] if marked or row.flags & lines.STATEMENT), start
    )
