"""Recovers what a register held when its function was entered, from the caller's debug info.

A call site says how the caller computed each parameter, in terms that survive the call. At run
time, the return address tells which call this is. From any other there is no value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from bpfload.formats.abi.arch import Arch
from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.frame_entries import UnwindRow
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.formats.image import Image
from bpfload.lang.ir import Choice, Load, Unknown, Value, binary
from bpfload.lang.locations import Location, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.sites.spaces import Space
from bpfload.sites.spots import instances
from bpfload.sites.variables.dwarf_expressions import (
    ProbedState,
    evaluate,
    register_location,
    value_of,
)
from bpfload.sites.variables.operands import OperandType

MAX_CALLERS = 8

_GONE = "it was in a register on entry, and that has been overwritten"
_CALLS = ("call_site", "GNU_call_site")
_DW_OP_STACK_VALUE = b"\x9f"


def value_on_entry(
    callee: ProbedState, space: Space, function: Entry, position: Position, number: int
) -> Value:
    calls = list(_calls_that_tell(function, space.image, number))
    row = space.image.frames.row(position.address) if calls else None
    if row is None:
        raise Unavailable(Reason.OVERWRITTEN, _GONE)
    return_address = _restored(callee, row, row.return_register, space.image.arch)
    value: Value = Unknown()
    for call, returns_to, expression in calls[:MAX_CALLERS]:
        caller = _Caller(callee, space, row, instances.outermost(call), returns_to)
        # The parameter's size is not stated, so it may be a narrow one.
        place = evaluate(expression + _DW_OP_STACK_VALUE, call.unit, caller, size=4)
        if isinstance(place, RegisterValue):
            is_this_call = binary("==", return_address, callee.static(returns_to))
            value = Choice(is_this_call, place.value, value)
    if isinstance(value, Unknown):
        raise Unavailable(Reason.OVERWRITTEN, _GONE)
    return value


def _calls_that_tell(
    function: Entry, image: Image, number: int
) -> Iterator[tuple[Entry, int, bytes]]:
    """Each call with its return address, and the expression for what it put in a register."""
    # After a tail call the function could be entered again, under the first call's return address.
    scopes = [function]
    for scope in scopes:
        if any(map(_is_tail, scope.children(*_CALLS))):
            return
        scopes += scope.children("lexical_block", "inlined_subroutine")
    start = instances.entry_of(function, image)
    for call in _calls_by_name(function.unit).get(function.name, ()):
        returns_to = call.address("call_return_pc") or call.address("low_pc")
        if not returns_to or not start or _is_tail(call):
            continue
        for parameter in call.children("call_site_parameter", "GNU_call_site_parameter"):
            passed = lists.single_location(parameter, "call_value")
            passed = passed or lists.single_location(parameter, "GNU_call_site_value")
            if passed and lists.single_location(parameter) == register_location(number):
                # Clones share a name, and differ in their registers.
                code = instances.code_of(instances.outermost(call), image)
                if code.callee(returns_to) == start.address:
                    yield call, returns_to, passed


def _calls_by_name(unit: Unit) -> dict[str, list[Entry]]:
    if "calls" not in unit.memo:
        unit.memo["calls"] = defaultdict(list)
        for call in unit.tagged(*_CALLS):
            if called := call.follow("call_origin") or call.follow("abstract_origin"):
                unit.memo["calls"][called.name].append(call)
    calls: dict[str, list[Entry]] = unit.memo["calls"]
    return calls


def _is_tail(call: Entry) -> bool:
    return bool(call.own("call_tail_call") or call.own("GNU_tail_call"))


def _restored(callee: ProbedState, row: UnwindRow, number: int, arch: Arch) -> Value:
    rule = row.registers.get(number)
    if rule is None or rule.kind == "same":
        return callee.register(number)
    # Once the epilogue has popped it, its slot lies below the stack, where a trap may write.
    is_popped = (
        row.cfa.register == arch.dwarf_number(arch.stack_pointer)
        and row.cfa.offset + rule.offset < 0
    )
    if rule.kind == "offset" and not is_popped:
        return Load(binary("+", callee.cfa(), rule.offset), 8, callee.user)
    raise Unavailable(Reason.OVERWRITTEN, _GONE)


class _Caller:
    """The calling function's state, as far as unwinding one frame recovers it."""

    def __init__(
        self, callee: ProbedState, space: Space, row: UnwindRow, function: Entry, returns_to: int
    ) -> None:
        self._callee, self._image, self._row = callee, space.image, row
        self._function, self._call = function, returns_to - 1
        self.user, self.static, self.thread_local = callee.user, callee.static, callee.thread_local

    def register(self, number: int) -> Value:
        arch = self._image.arch
        if number == arch.dwarf_number(arch.stack_pointer):
            return self._callee.cfa()
        if number not in map(arch.dwarf_number, arch.preserved):
            raise Unavailable(Reason.OVERWRITTEN, _GONE)
        return _restored(self._callee, self._row, number, arch)

    def cfa(self) -> Value:
        row = self._image.frames.row(self._call)
        if row is None or row.cfa.kind != "register":
            raise Unavailable(Reason.OVERWRITTEN, _GONE)
        return binary("+", self.register(row.cfa.register), row.cfa.offset)

    def frame_base(self) -> Value:
        expression = lists.single_location(self._function, "frame_base") or b""
        if len(expression) != 1:
            raise Unavailable(Reason.OVERWRITTEN, _GONE)
        return value_of(evaluate(expression, self._function.unit, self))

    def on_entry(self, number: int) -> Value:
        raise Unavailable(Reason.OVERWRITTEN, _GONE)

    def type_in(self, number: int, on_entry: bool) -> OperandType | None:
        return None

    def place_of(self, variable: Entry) -> Location:
        return Absent(Reason.OVERWRITTEN, _GONE)
