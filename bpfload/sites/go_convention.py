"""Where Go's calling convention puts parameters on entry, and the first result on return.

Go's debug info may state, for the entry, where a parameter is after an assignment. It also leaves
out those without a name. So a place counts only where the debug info and the convention agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bpfload.formats.abi.arch import Arch
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.lang import ir, locations
from bpfload.lang.dwarf_types import language_of
from bpfload.lang.ir import Reg
from bpfload.lang.locations import InMemory, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import MAX_DEPTH, SourceType
from bpfload.sites.convention import IN_VECTOR, UNCERTAIN

_GO = 0x16
_INTEGERS = {
    "x86_64": ("ax", "bx", "cx", "di", "si", "r8", "r9", "r10", "r11"),
    "arm64": tuple(f"x{number}" for number in range(16)),
}
_FLOATS = {"x86_64": 15, "arm64": 16}
_FIRST_ON_STACK = 8  # past the return address, or the slot for it


def is_go(entry: Entry) -> bool:
    return language_of(entry) == _GO


def is_result(variable: Entry) -> bool:
    """Go lists a function's results among its parameters."""
    return bool(variable.number("variable_parameter")) and is_go(variable)


def registers_of(function: Entry, image: Image, start: int) -> Sequence[str]:
    """Those that pass integers. There are none before Go 1.17, nor for calls from assembly."""
    is_wrapper = any(symbol.name.endswith(".abi0") for symbol in image.symbols.starting_at(start))
    has_registers = "regabi" in function.unit.root.string("producer") and not is_wrapper
    return _INTEGERS[image.arch.name] if has_registers else ()


def passed_word(arch: Arch, position: int) -> Location:
    """Where a call from Go puts its word at a position. A string is two, and a slice three."""
    registers = _INTEGERS[arch.name]
    if position >= len(registers):
        return Absent(Reason.UNCERTAIN, "it is on Go's stack, where only debug info can place it")
    return RegisterValue(Reg(registers[position]))


def result_place(first: SourceType, registers: Sequence[str]) -> Location:
    if not (registers and first.is_scalar):
        return Absent(
            Reason.UNSUPPORTED,
            "of a Go function's results, only a first one that is a number is fetched",
        )
    return (
        Absent(Reason.OUT_OF_REACH, IN_VECTOR)
        if first.kind == "float"
        else RegisterValue(Reg(registers[0]))
    )


def parameter_places(
    arch: Arch, registers: Sequence[str], stated: Sequence[tuple[SourceType, Location]]
) -> Iterator[Location]:
    """`stated` has each parameter's type, and its place on entry according to the debug info."""
    claims = [_registers_in(place) for _, place in stated]
    free, floats, stack = list(registers), _FLOATS[arch.name], _FIRST_ON_STACK
    for (type_, place), claim in zip(stated, claims, strict=True):
        parts = _parts(type_, 0) if registers else None
        count = sum(part.kind != "float" for _, part in parts or ())
        is_alone = all(sum(name in each for each in claims) == 1 for name in claim)
        if claim and claim[0] in free and is_alone:
            del free[: free.index(claim[0])]  # those of a parameter without a name
        if parts is not None and count <= len(free) and len(parts) - count <= floats:
            taken, free, floats = free[:count], free[count:], floats - len(parts) + count
            yield _in_registers(parts, taken) if claim == taken else UNCERTAIN
        else:
            stack += -stack % _alignment(type_)
            expected = InMemory(ir.binary("+", Reg(arch.stack_pointer), stack), True)
            yield expected if place == expected else UNCERTAIN
            stack += type_.size


def _parts(type_: SourceType, start: int) -> list[tuple[int, SourceType]] | None:
    """What takes a register each, with its offset in bits. None if it must go on the stack."""
    if type_.kind == "array":
        return (
            None if (type_.length or 0) > 1 else _parts(type_.target, start) if type_.size else []
        )
    if type_.kind != "struct":
        is_function = type_.kind == "opaque" and not type_.name.startswith("complex")
        return [(start, type_)] if type_.is_scalar or (is_function and type_.size == 8) else None
    found: list[tuple[int, SourceType]] = []
    for member in type_.members[:MAX_DEPTH]:
        if (inner := _parts(member.type, start + (member.bit_offset or 0))) is None:
            return None
        found += inner
    return found


def _alignment(type_: SourceType) -> int:
    if type_.kind == "array":
        return _alignment(type_.target)
    if type_.kind == "struct":
        return max((_alignment(member.type) for member in type_.members), default=1)
    return min(max(type_.size, 1), 8)


def _in_registers(parts: list[tuple[int, SourceType]], registers: list[str]) -> Location:
    pieces, at, free = [], 0, iter(registers)
    for start, part in parts:
        held = (
            Absent(Reason.OUT_OF_REACH, IN_VECTOR)
            if part.kind == "float"
            else RegisterValue(Reg(next(free)))
        )
        pieces += [Piece(start - at, Absent()), Piece(8 * part.size, held)]
        at = start + 8 * part.size
    return Pieces(tuple(piece for piece in pieces if piece.bits > 0))


def _registers_in(place: Location) -> list[str]:
    held = (piece.place for piece in locations.spans(place, 0, 1 << 30))
    return [p.value.name for p in held if isinstance(p, RegisterValue) and isinstance(p.value, Reg)]
