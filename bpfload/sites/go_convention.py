"""Where Go's calling convention puts parameters on entry, and results on return.

Go's debug info may state, for the entry, where a parameter is after an assignment. It may also
leave out a parameter. The runtime's table has the size of each function's arguments, which shows
whether the list is whole. Where that cannot tell, a place counts only if the debug info agrees.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from bpfload.formats.abi.arch import Arch
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.lang import ir, locations
from bpfload.lang.dwarf_types import GO, language_of, type_of
from bpfload.lang.ir import Reg
from bpfload.lang.locations import InMemory, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import MAX_DEPTH, SourceType, integer
from bpfload.sites.convention import IN_VECTOR, UNCERTAIN, pushed_by_call
from bpfload.tuples import NamedTuple

DICTIONARY = ".dict"  # the parameter that tells a generic function its type arguments
PARTS_UNKNOWN = Absent(Reason.UNCERTAIN, "the debug info does not say which of its parts it places")

_INTEGERS = {
    "x86_64": ("ax", "bx", "cx", "di", "si", "r8", "r9", "r10", "r11"),
    "arm64": tuple(f"x{number}" for number in range(16)),
}
_FLOATS = {"x86_64": 15, "arm64": 16}
_COMPLEX = (15, 16)  # kinds
_FIRST_ON_STACK = 8  # past the return address, or the slot for it
_UNLISTED_WORD, _UNLISTED_BYTE = (integer(size, name="unlisted") for size in (8, 1))
_NUMBERED_RESULT = re.compile(r"~[rb]([0-9]{1,3})")
_Parts = list[tuple[int, SourceType]]  # what takes a register each, with its offset in bits


def is_go(entry: Entry) -> bool:
    return language_of(entry) == GO


def is_result(variable: Entry) -> bool:
    """Go lists a function's results among its parameters."""
    return bool(variable.number("variable_parameter")) and is_go(variable)


def is_unnamed(variable: Entry) -> bool:
    """Go makes up names, such as ~p0 and .dict, that no expression can spell."""
    return variable.name.startswith(("~", ".")) and is_go(variable)


def is_moved_to_heap(variable: Entry) -> bool:
    """In place of such an `x`, Go has a pointer `&x`."""
    return variable.name.startswith("&") and is_go(variable)


def results_of(function: Entry) -> list[Entry]:
    """In the order of the source. One without a name has its position. Go may list one twice."""
    listed = {r.name: r for r in function.children("formal_parameter") if is_result(r)}
    numbers = {name: int(found[1]) for name in listed if (found := _NUMBERED_RESULT.match(name))}
    ordered = [name for name in listed if name not in numbers]
    for name in sorted(numbers, key=numbers.__getitem__):
        ordered.insert(numbers[name], name)
    return [listed[name] for name in ordered]


def passed_word(arch: Arch, position: int) -> Location:
    """Where a call from Go puts its word at a position. A string is two, and a slice three."""
    registers = _INTEGERS[arch.name]
    if position >= len(registers):
        return Absent(Reason.UNCERTAIN, "it is on Go's stack, where only debug info can place it")
    return RegisterValue(Reg(registers[position]))


def laid_out(type_: SourceType, stated: Location) -> Location:
    """Go's pieces leave out padding. They may also repeat a part, or leave out an unused one."""
    parts = _parts(type_, 0) or []
    if isinstance(stated, RegisterValue):
        return stated if len(parts) == 1 and not parts[0][0] else PARTS_UNKNOWN
    if not isinstance(stated, Pieces):
        return stated
    sizes = [piece.bits for piece in stated.pieces]
    if sizes == [8 * part.size for _, part in parts]:
        return _in_places(parts, [piece.place for piece in stated.pieces])
    return stated if sum(sizes) == 8 * type_.size else PARTS_UNKNOWN


class _GoSlot(NamedTuple):
    """The place of one parameter or result."""

    type: SourceType
    parts: _Parts | None  # None if it is on the stack
    registers: Sequence[str] = ()
    offset: int = 0  # on the stack, from the first parameter there


class GoSignature:
    """The parameters and results of a function that is not inlined, and that starts at `start`."""

    def __init__(self, function: Entry, image: Image, start: int) -> None:
        self._function, self._image, self._start, self._arch = function, image, start, image.arch
        listed = {p.name: p for p in function.children("formal_parameter") if not is_result(p)}
        self.parameters, self.results = list(listed.values()), results_of(function)
        self._passed, self._returned = self._types(self.parameters), self._types(self.results)

    def parameter_places(self, stated: Sequence[Location]) -> Iterator[Location]:
        """`stated` has each parameter's place on entry according to the debug info."""
        claims = [list(dict.fromkeys(_registers_in(place))) for place in stated]
        readings = self._readings
        slots = readings[0] if readings else self._assigned(self._passed, claims=claims)
        for at, (slot, place, claim) in enumerate(zip(slots, stated, claims, strict=True)):
            expected = self._place(slot, _FIRST_ON_STACK)
            agrees = place == expected if slot.parts is None else claim == list(slot.registers)
            # Without any register in the debug info, it may be one that only assembly calls.
            is_certain = readings and any(claims) and all(each[at] == slot for each in readings)
            yield expected if is_certain or agrees or not slot.type.size else UNCERTAIN

    def result_places(self) -> list[Location]:
        """Where they are once the call has returned."""
        if self.may_lack_results:
            return [UNCERTAIN] * len(self.results)
        ends = {_end(reading) for reading in self._readings}
        first = _FIRST_ON_STACK - pushed_by_call(self._arch)
        return [
            UNCERTAIN if slot.parts is None and len(ends) != 1 else self._place(slot, first)
            for slot in self._assigned(self._returned, max(ends, default=0))
        ]

    @property
    def may_lack_results(self) -> bool:
        """Go 1.17 lists only results that have a place on the stack, as all do beside a `defer`."""
        producer, table = self._function.unit.root.string("producer"), self._image.go_table
        if not (self._registers and re.search(r"go1\.17\b", producer)) or " -N" in producer:
            return False
        stated = table.function_at(self._start) if table else None
        return not (table and stated and table.defers(stated))

    @cached_property
    def _readings(self) -> list[list[_GoSlot]]:
        """The parameters' slots, in each of the ways that take the room that Go states.

        The first is that of the list as it is. In the others an unlisted byte fills some padding.
        """
        table, types, name = self._image.go_table, self._passed, self._function.name
        stated = table.function_at(self._start) if table else None
        if stated is None or len(types) > MAX_DEPTH:
            return []
        lists = [types]
        if "[" in name and all(parameter.name != DICTIONARY for parameter in self.parameters):
            # From Go 1.20, whose shapes are not numbered, it follows a method's receiver.
            at = 0 if name.endswith("]") or re.search(r"_0[],]", name) else 1
            lists.append([*types[:at], _UNLISTED_WORD, *types[at:]])
        for whole in lists:
            if self._room(self._assigned(whole)) == stated.argument_bytes:
                padded = ([*whole[:at], _UNLISTED_BYTE, *whole[at:]] for at in range(len(whole)))
                return [
                    [slot for slot in slots if slot.type not in (_UNLISTED_WORD, _UNLISTED_BYTE)]
                    for slots in map(self._assigned, (whole, *padded))
                    if self._room(slots) == stated.argument_bytes
                ]
        return []

    def _room(self, slots: Sequence[_GoSlot]) -> int:
        """The stack's parameters, its results, and a slot to spill each of the other parameters."""
        end = _end(self._assigned(self._returned, _end(slots)), _end(slots))
        for slot in slots:
            if slot.parts is not None:
                end += -end % _alignment(slot.type) + slot.type.size
        return end + -end % 8

    def _assigned(
        self, types: Sequence[SourceType], offset: int = 0, claims: Sequence[list[str]] = ()
    ) -> list[_GoSlot]:
        """`claims` are the registers that the debug info states, which show those left out."""
        free, floats, slots = list(self._registers), _FLOATS[self._arch.name], []
        for type_, claim in zip(types, claims or [[] for _ in types], strict=True):
            is_alone = all(sum(name in each for each in claims) == 1 for name in claim)
            if claim and claim[0] in free and is_alone:
                del free[: free.index(claim[0])]
            parts = _parts(type_, 0) if self._registers and type_.size else None
            count = sum(part.kind != "float" for _, part in parts or ())
            if parts is not None and count <= len(free) and len(parts) - count <= floats:
                slots.append(_GoSlot(type_, parts, free[:count]))
                free, floats = free[count:], floats - len(parts) + count
            else:
                offset += -offset % _alignment(type_)
                slots.append(_GoSlot(type_, None, offset=offset))
                offset += type_.size
        return slots

    def _place(self, slot: _GoSlot, first: int) -> Location:
        if slot.parts is not None:
            return _in_registers(slot.parts, slot.registers)
        return InMemory(ir.binary("+", Reg(self._arch.stack_pointer), first + slot.offset), True)

    @cached_property
    def _registers(self) -> Sequence[str]:
        """Those that pass integers. There are none before Go 1.17, nor for calls from assembly."""
        symbols = self._image.symbols.starting_at(self._start)
        is_wrapper = any(symbol.name.endswith(".abi0") for symbol in symbols)
        has_registers = "regabi" in self._function.unit.root.string("producer") and not is_wrapper
        return _INTEGERS[self._arch.name] if has_registers else ()

    def _types(self, variables: Sequence[Entry]) -> list[SourceType]:
        assert self._image.info
        return [type_of(variable, self._image.info) for variable in variables]


def _end(slots: Sequence[_GoSlot], start: int = 0) -> int:
    """Where the next part of the arguments' room starts."""
    end = max((slot.offset + slot.type.size for slot in slots if slot.parts is None), default=start)
    return end + -end % 8


def _parts(type_: SourceType, start: int) -> _Parts | None:
    """None if it must go on the stack."""
    if type_.kind == "array":
        if (type_.length or 0) > 1:
            return None
        return _parts(type_.target, start) if type_.length else []
    if _is_complex(type_):
        half = SourceType("float", "float", type_.size // 2)
        return [(start, half), (start + 8 * half.size, half)]
    if type_.kind != "struct":
        return [(start, type_)] if 0 < type_.size <= 8 else None
    found: _Parts = []
    for member in type_.members[:MAX_DEPTH]:
        if (inner := _parts(member.type, start + (member.bit_offset or 0))) is None:
            return None
        found += inner
    return found


def _is_complex(type_: SourceType) -> bool:
    return type_.go_kind in _COMPLEX


def _alignment(type_: SourceType) -> int:
    if type_.kind == "array":
        return _alignment(type_.target)
    if type_.kind == "struct":
        return max((_alignment(member.type) for member in type_.members), default=1)
    return min(max(type_.size // 2 if _is_complex(type_) else type_.size, 1), 8)


def _in_registers(parts: _Parts, registers: Sequence[str]) -> Location:
    free, in_vector = iter(registers), Absent(Reason.OUT_OF_REACH, IN_VECTOR)
    held = [in_vector if p.kind == "float" else RegisterValue(Reg(next(free))) for _, p in parts]
    return _in_places(parts, held)


def _in_places(parts: _Parts, places: Sequence[Location]) -> Location:
    pieces, at = [], 0
    for (start, part), held in zip(parts, places, strict=True):
        pieces += [Piece(start - at, Absent()), Piece(8 * part.size, held)]
        at = start + 8 * part.size
    return Pieces(tuple(piece for piece in pieces if piece.bits > 0))


def _registers_in(place: Location) -> list[str]:
    held = (piece.place for piece in locations.spans(place, 0, 1 << 30))
    return [p.value.name for p in held if isinstance(p, RegisterValue) and isinstance(p.value, Reg)]
