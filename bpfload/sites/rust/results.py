"""Where a Rust function leaves its result.

Rust promises no calling convention, the debug info does not tell `extern "C"` apart, and LLVM
changes what a private function returns. So the type only says which places are possible. One of
them counts if the machine code, the debug info or the symbol rules the others out.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.lang import ir, locations
from bpfload.lang.dwarf_types import type_of
from bpfload.lang.ir import Const, Reg
from bpfload.lang.locations import InMemory, Literal, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import SourceType
from bpfload.sites import convention
from bpfload.sites.code.registers import RegisterEvidence
from bpfload.sites.code.text import ProgramText
from bpfload.sites.rust.shapes import Scalar, shape_of
from bpfload.sites.spots import instances
from bpfload.sites.variables.frame import FunctionFrame

_MAY_BE_DROPPED = Absent(
    Reason.UNCERTAIN,
    "the optimiser may drop what no caller uses of a result, and nothing shows that it is kept",
)
_NOT_SHOWN = Absent(
    Reason.UNCERTAIN, "Rust has several ways to return this type, and the code does not show which"
)
_IN_VECTOR = Absent(Reason.OUT_OF_REACH, convention.IN_VECTOR)
_MOST_PARTS = 4096  # of a type that are examined
_ARM64_POINTER = "x8"
_STATES_CHANGES = 73  # from this version on, rustc needs an LLVM that marks a changed signature


class RustResult:
    """A place in memory is given by a register as it is on entry. No register need point to it."""

    def __init__(
        self, text: ProgramText, image: Image, function: Entry, entry: FunctionFrame
    ) -> None:
        self._image, self._arch, self._function, self._entry = image, image.arch, function, entry
        self._start = (instances.entry_of(function, image) or Position(0)).address
        self._evidence = RegisterEvidence(text, self._start)
        self._registers = convention.result_registers(text.arch)

    def place(self, type_: SourceType) -> Location:
        scalars, is_sure = shape_of(type_)
        first, second = self._registers
        if not type_.size:
            return Literal(b"")
        if scalars and not scalars[1:] and type_.size <= 8:
            return self._spread(scalars) if self._has_first(scalars) else _MAY_BE_DROPPED
        may_be_pair = type_.size <= 16 and not _has_floats(type_)
        if may_be_pair and self._evidence.is_returned(second) and not self._takes_pointer:
            return self._spread(scalars or ()) if scalars or type_.size > 8 else _NOT_SHOWN
        if type_.size <= 16 and scalars:
            return self._pair(type_, scalars, is_sure)
        if type_.size > 8:
            return self._in_memory(type_, is_sure and scalars is None)
        if not is_sure:
            return _NOT_SHOWN
        # C would return floats in a vector register.
        if (self._is_unchanged and not _has_floats(type_)) or self._evidence.is_returned(first):
            return RegisterValue(Reg(first))
        return _MAY_BE_DROPPED

    def _spread(self, scalars: Sequence[Scalar]) -> Location:
        """Each number has a register. A wide one, and a struct as C returns it, fill both."""
        if scalars and scalars[0].type.size <= 8:
            return _in_registers(scalars, self._registers)
        return Pieces(tuple(Piece(64, RegisterValue(Reg(name))) for name in self._registers))

    def _has_first(self, scalars: Sequence[Scalar]) -> bool:
        if all(scalar.is_float for scalar in scalars):
            return True  # nothing will be read
        return self._is_unchanged or self._evidence.is_returned(self._registers[0])

    def _pair(self, type_: SourceType, scalars: Sequence[Scalar], is_sure: bool) -> Location:
        """The code has not shown that a second register is returned."""
        may_be_in_memory = self._arch.name == "arm64" or self._takes_pointer is not False
        if type_.size > 8 and not is_sure and may_be_in_memory:
            return self._in_memory(type_, is_sure=False)
        # C packs a small struct into one register, but it has no tuples and no such enums.
        if type_.size <= 8 and not (is_sure and (type_.variants or type_.name.startswith("("))):
            return _NOT_SHOWN
        is_kept = self._has_first(scalars) if _has_floats(type_) else self._is_unchanged
        return self._spread(scalars) if is_kept else _MAY_BE_DROPPED

    def _in_memory(self, type_: SourceType, is_sure: bool) -> Location:
        """`is_sure` says that Rust's convention returns it there. So does C's, if it is large."""
        register, is_large = self._arch.arguments[0], is_sure and type_.size > 16
        if self._arch.name == "arm64":
            # A private function may take the address as its first argument instead.
            is_passed_on = is_large and self._takes_pointer is False and not _has_floats(type_)
            if is_passed_on or self._evidence.is_received(_ARM64_POINTER):
                return InMemory(Reg(_ARM64_POINTER), True)
            is_shown = bool(self._takes_pointer)
        elif self._takes_pointer is None:
            is_shown = is_large or (is_sure and self._evidence.is_received(register))
        else:
            is_shown = self._takes_pointer
        return InMemory(Reg(register), True) if is_shown else _NOT_SHOWN

    @cached_property
    def _is_unchanged(self) -> bool:
        """Whether the function returns all that rustc gave it to return."""
        function = self._function
        version = re.search(r"rustc version 1\.([0-9]{1,4})", function.unit.root.string("producer"))
        if function.number("calling_convention") not in (None, 1):
            return False
        # The mark of a change gets lost where a method has a declaration.
        if version and int(version[1]) >= _STATES_CHANGES and not function.holder("specification"):
            return True
        name = function.string("linkage_name") or function.name
        symbols = (s for s in self._image.symbols.starting_at(self._start) if s.name == name)
        return any(s.is_hidden or not s.is_local for s in symbols) or self._evidence.is_unoptimised

    @cached_property
    def _takes_pointer(self) -> bool | None:
        """Whether an undeclared argument comes first. None if the code does not show it."""
        first, second = self._arch.arguments[:2]
        assert self._image.info
        own = {instances.origin_of(p): p for p in self._function.children("formal_parameter")}
        for declared in instances.origin_of(self._function).children("formal_parameter"):
            type_ = type_of(declared, self._image.info)
            if self._function.name.startswith("{") and "_env#" not in type_.name:
                return None  # a closure's first argument need not be listed
            if type_.size and type_.kind != "float":
                register = self._register_of(own[declared]) if declared in own else None
                return {first: False, second: True}.get(register or "")
        return self._evidence.is_received(first) or None

    def _register_of(self, parameter: Entry) -> str | None:
        """The register that brings its first byte, or its address."""
        place = next(locations.spans(self._entry.variable(parameter), 0, 8)).place
        nodes = ir.nodes(place[0]) if isinstance(place, InMemory | RegisterValue) else ()
        return next((node.name for node in nodes if isinstance(node, Reg)), None)


def _has_floats(type_: SourceType) -> bool:
    pending = [type_]
    for part in islice(pending, _MOST_PARTS):
        if part.kind == "float":
            return True
        variants = part.variants.by_tag.values() if part.variants else ()
        pending += [member.type for member in (*part.members, *variants)]
        pending += [part.target] if part.kind == "array" else []
    return len(pending) > _MOST_PARTS


def _in_registers(scalars: Sequence[Scalar], registers: Sequence[str]) -> Location:
    pieces, at, free = [], 0, iter(registers)
    for scalar in scalars:
        bits = 8 * scalar.type.size
        place: Location = _IN_VECTOR
        if not scalar.is_float:
            value = Reg(next(free))
            place = RegisterValue(ir.binary("&", value, 1) if scalar.is_bit else value)
        pieces += [Piece(8 * scalar.offset - at, RegisterValue(Const(0))), Piece(bits, place)]
        at = 8 * scalar.offset + bits
    if len(scalars) == 1:
        return pieces[-1].place
    return Pieces((*(piece for piece in pieces if piece.bits), Piece(64, RegisterValue(Const(0)))))
