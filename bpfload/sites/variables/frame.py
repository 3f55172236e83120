"""The state of a function at one position: where its variables are, in terms of registers.

Debug info often gives a variable one slot in the frame for the whole function, though the slot
is neither there nor filled until the prologue has run. Such a slot is never read early.
"""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile

from bpfload import text
from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.forms import BLOCKS
from bpfload.formats.dwarf.frame_entries import UnwindRule
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.lists import LAST_VIEW, Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.lang import ir, locations
from bpfload.lang.dwarf_types import C_LANGUAGES, CPP_LANGUAGES, RUST, language_of, type_of
from bpfload.lang.ir import Reg, Value, binary
from bpfload.lang.locations import InMemory, Literal, Location, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.sites import convention, go_convention
from bpfload.sites.spaces import Here, Space
from bpfload.sites.spots import instances
from bpfload.sites.variables import location_lists, stack_arguments
from bpfload.sites.variables.callers import value_on_entry
from bpfload.sites.variables.dwarf_expressions import evaluate, register_location, value_of
from bpfload.sites.variables.operands import OperandType

NOT_SET_UP = "it lives in the function's frame, which is not set up yet"
ASSIGNED = "its location already reflects an assignment, to it or from it"

_FIRST_VECTOR = {"x86_64": 17, "arm64": 64}
_MAX_INDIRECTION = 8
_PACK = "GNU_formal_parameter_pack"


class FunctionFrame:
    def __init__(
        self,
        space: Space,
        info: DebugInfo,
        function: Entry,
        position: Position,
        here: Here,
        is_call: bool = False,
    ) -> None:
        """Only padding parts `here` from `position`.

        `is_call` says that a call, which may be an inlined one, starts at `position`.
        """
        self._is_call = is_call
        self._space, self._info, self._function = space, info, function
        self._image, self._arch = space.image, space.image.arch
        self._position, self._here = position, here
        self._start = (instances.entry_of(function, space.image) or Position(0)).address
        self._depth = 0
        self._base_is_register = False

    @property
    def user(self) -> bool:
        return self._space.user

    def variable(self, entry: Entry) -> Location:
        """Where a variable is, if that can be relied on here."""
        self._base_is_register = False
        place = self.place_of(entry)
        is_passed = self._is_at_entry and entry.parent is self._function
        if is_passed and go_convention.is_go(entry):
            return self._passed_in_go.get(
                entry, Absent(Reason.NOT_YET_SET, "it has no value until the function runs")
            )
        is_rust = is_passed and language_of(entry) == RUST
        if is_rust and (place == Absent() or self._is_too_early(entry, place)):
            copied = self._copied_by_prologue(entry)
            return place if place == Absent() and isinstance(copied, Absent) else copied
        if go_convention.is_go(entry) and not isinstance(place, Absent):
            place = self._whole_in_go(entry, place)
        # gcc's callers pass even what is never used. clang's may leave the register as it is.
        if is_passed and place == Absent() and self._function.unit.is_from_gcc:
            return self._passed.get(instances.origin_of(entry), place)
        if (
            is_passed
            and isinstance(place, RegisterValue | Literal)
            and self._function.unit.is_from_llvm
        ):
            return self._before_assignment(entry, place)
        if self._is_passed_by_address(entry, place):
            stale = Absent(Reason.OVERWRITTEN, "the register with its address may have been reused")
            return self._passed.get(instances.origin_of(entry), stale) if is_passed else stale
        if not self._is_too_early(entry, place):
            return self._past_stack_slot(entry, place)
        if is_passed:
            return self._passed.get(
                instances.origin_of(entry), Absent(Reason.NOT_YET_SET, NOT_SET_UP)
            )
        return Absent(Reason.NOT_YET_SET, NOT_SET_UP)

    def place_of(self, variable: Entry) -> Location:
        """As the debug info states it."""
        if holder := variable.holder("location"):
            location = location_lists.location_at(
                holder, self._position, self._image, self._is_call
            )
            if location is None:
                return Absent()
            # What holds only before this instruction may be true of just one of the paths to it.
            expression, address = location.expression, self._position.address
            if location.end.address == address and instances.code_of(
                self._function, self._image
            ).is_join(address):
                return Absent(
                    Reason.UNCERTAIN,
                    "several paths meet here, and its location may hold for only one",
                )
            size = type_of(variable, self._info).size if len(expression) > 2 else 0
            return self._evaluate(expression, holder, size)
        if holder := variable.holder("const_value"):
            return _constant(holder)
        return Absent()

    def is_in_frame(self, place: Location) -> bool:
        return bool(self._frame_offsets(place))

    def breaks_convention(self) -> bool:
        """Whether its parameters show another calling convention, which gcc does not state."""
        return self._function.unit.is_from_gcc and bool(self._by_convention) and not self._passed

    def register(self, number: int) -> Value:
        names = self._arch.dwarf_registers
        if number >= _FIRST_VECTOR[self._arch.name]:
            raise Unavailable(Reason.OUT_OF_REACH, convention.IN_VECTOR)
        if number >= len(names) or names[number] == self._arch.instruction_pointer:
            raise Unavailable(
                Reason.OUT_OF_REACH, f"it is in DWARF register {number}, which a probe does not see"
            )
        return Reg(names[number])

    def type_in(self, number: int, on_entry: bool) -> OperandType | None:
        position = Position(self._start) if on_entry else self._position
        scopes, found = [self._function], []
        for scope in scopes:
            for variable in scope.children("formal_parameter", "variable"):
                if lists.location_at(variable, position) == register_location(number):
                    held = type_of(variable, self._info)
                    found.append(OperandType(8 * held.size, held.signed))
            inner = scope.children("lexical_block", "inlined_subroutine")
            scopes += (block for block in inner if lists.covers(block, position.address))
        # An inlined call may take the same bits as unsigned, and then no sign can be relied on.
        return found[0]._replace(signed=all(each.signed for each in found)) if found else None

    def static(self, address: int, is_storage: bool = False) -> Value:
        return self._space.static(address, self._here, is_storage)

    def thread_local(self, offset: int) -> Value:
        return self._space.thread_local(offset, self._here)

    def cfa(self) -> Value:
        if self._is_at_entry and not self._is_fragment:
            return binary("+", Reg(self._arch.stack_pointer), convention.pushed_by_call(self._arch))
        rule = self._cfa_rule(self._position.address)
        if rule.kind == "val_expression":
            return value_of(self._evaluate(rule.expression, self._function))
        return binary("+", self.register(rule.register), rule.offset)

    def frame_base(self) -> Value:
        expression = lists.location_at(self._function, self._position, "frame_base")
        if expression is None:
            raise Unavailable(Reason.OPTIMISED_OUT, "its function has no frame base here")
        place = self._evaluate(expression, self._function)
        if not isinstance(place, RegisterValue):
            return value_of(place)
        self._base_is_register = True
        return place.value if self._is_at_entry else self._steady(place.value)

    def on_entry(self, number: int) -> Value:
        register = self.register(number)
        if self._is_at_entry:
            return register
        return value_on_entry(self, self._space, self._function, self._position, number)

    def _evaluate(self, expression: bytes, holder: Entry, size: int = 0) -> Location:
        if self._depth >= _MAX_INDIRECTION:
            return Absent(Reason.UNSUPPORTED, "its location refers to itself")
        self._depth += 1
        try:
            return evaluate(expression, holder.unit, self, size)
        finally:
            self._depth -= 1

    @property
    def _is_at_entry(self) -> bool:
        return self._here == Here(self._start)

    @cached_property
    def _is_fragment(self) -> bool:
        return any(".cold" in s.name for s in self._image.symbols.starting_at(self._start))

    @cached_property
    def _prologue_end(self) -> int:
        return instances.prologue_end(self._function, self._start)

    def _copied_by_prologue(self, parameter: Entry) -> Location:
        from bpfload.sites.variables.prologue_copies import PrologueCopies

        function, end = self._function, self._prologue_end
        later = FunctionFrame(self._space, self._info, function, Position(end), Here(end))
        code = instances.code_of(function, self._image)
        copies = PrologueCopies(code, self._arch, self._start, end)
        place = later._past_stack_slot(parameter, later.place_of(parameter))
        return copies.on_entry(place, type_of(parameter, self._info).size)

    def _past_stack_slot(self, variable: Entry, place: Location) -> Location:
        function = self._function
        if not (function.unit.is_from_llvm and isinstance(place, InMemory)):
            return place
        slot, first = ir.register_offset(place.address), None
        with suppress(Unavailable):
            first = slot and ir.register_offset(self.cfa())
        if not (slot and first and slot[0] == first[0] and slot[1] >= first[1]):
            return place
        type_ = type_of(variable, self._info)
        return stack_arguments.held_in(place, type_, function, self._info, self._arch)

    def _cfa_rule(self, address: int) -> UnwindRule:
        row = self._image.frames.row(address)
        if row is None or row.cfa.kind == "undefined":
            raise Unavailable(
                Reason.OUT_OF_REACH, "it lives on the stack, and there is no call frame information"
            )
        return row.cfa

    def _steady(self, base: Value) -> Value:
        """clang's frame base is a register as it is in the function's body, not at its edges."""
        rows = self._image.frames.rows(self._start)
        if not rows or not isinstance(base, Reg):
            return base
        here, body = self._cfa_rule(self._position.address), self._cfa_rule(self._prologue_end)
        if here == rows[0].cfa and any(row.cfa != here for row in rows):
            raise Unavailable(
                Reason.NOT_YET_SET,
                "it lives in the function's frame, which is not there at this point",
            )
        is_pushed = here.kind == "register" and self.register(here.register) == base
        if (
            is_pushed
            and body != rows[0].cfa
            and (body.kind, body.register) == (here.kind, here.register)
        ):
            return binary("+", base, here.offset - body.offset)
        return base

    def _frame_offsets(self, place: Location) -> list[tuple[str, int]]:
        stack = (self._arch.stack_pointer, self._arch.frame_pointer)
        addresses = []
        for piece in locations.spans(place, 0, 1 << 30):
            if isinstance(piece.place, InMemory | RegisterValue):
                loads = (n for n in ir.nodes(piece.place[0]) if isinstance(n, ir.Load))
                addresses += [load.address for load in loads]
                addresses += [piece.place.address] if isinstance(piece.place, InMemory) else []
        found = filter(None, map(ir.register_offset, addresses))
        return [(register, offset) for register, offset in found if register in stack]

    def _before_assignment(self, parameter: Entry, place: RegisterValue | Literal) -> Location:
        """LLVM's location at the entry reflects assignments that come before any instruction."""
        passed = self._by_convention.get(instances.origin_of(parameter))
        # A private function may not keep to the convention, but no register brings two values.
        others = (p for p in self._function.children("formal_parameter") if p is not parameter)
        is_shared = any(_registers(self.place_of(other)) & _registers(place) for other in others)
        if not (
            isinstance(passed, RegisterValue)
            and (is_shared or _is_exported(self._image, self._start))
        ):
            if is_shared:
                return Absent(Reason.ASSIGNED, ASSIGNED)
            return (
                Absent(Reason.NOT_YET_SET, NOT_SET_UP)
                if self._is_too_early(parameter, place)
                else place
            )
        # Callers need not pass a value that the function never reads.
        is_read = isinstance(place, RegisterValue) and passed.value in ir.nodes(place.value)
        return passed if is_read else Absent(Reason.ASSIGNED, ASSIGNED)

    def _is_passed_by_address(self, variable: Entry, place: Location) -> bool:
        """For a large struct on arm64, gcc names a register that holds its address only a while."""
        function, arch = self._function, self._arch
        if (
            arch.name != "arm64"
            or variable.tag != "formal_parameter"
            or not function.unit.is_from_gcc
        ):
            return False
        is_single = isinstance(place, InMemory) and lists.single_location(variable) is not None
        return is_single and not self.is_in_frame(place) and not instances.is_unoptimised(function)

    def _is_too_early(self, variable: Entry, place: Location) -> bool:
        if place in _argument_registers(self._arch.arguments):
            return False
        slots, is_single = self._frame_offsets(place), lists.single_location(variable) is not None
        if is_single and self._is_in_prologue(place):
            return True
        if not slots:
            return False
        if self._is_at_entry:
            # Only gcc is exact about what the caller left on the stack.
            is_callers = all(r == self._arch.stack_pointer and offset >= 0 for r, offset in slots)
            return not (
                is_callers and not self._base_is_register and self._function.unit.is_from_gcc
            )
        is_exact = self._function.unit.is_from_gcc and not is_single
        return not is_exact and self._start < self._position.address < self._prologue_end

    def _is_in_prologue(self, place: Location) -> bool:
        """Whether a place rests on a register that only the prologue can have given its value."""
        arch = self._arch
        simple = (
            p.place
            for p in locations.spans(place, 0, 1 << 30)
            if isinstance(p.place, InMemory | RegisterValue)
        )
        used = {node.name for each in simple for node in ir.nodes(each[0]) if isinstance(node, Reg)}
        if used <= {*arch.arguments, arch.stack_pointer, arch.instruction_pointer}:
            return False
        return self._is_at_entry or (
            self._position.view == LAST_VIEW
            and self._start < self._position.address < self._prologue_end
        )

    def _whole_in_go(self, variable: Entry, place: Location) -> Location:
        """If the code uses just one part of a value, Go states that part's place as the whole's."""
        type_ = type_of(variable, self._info)
        if isinstance(place, InMemory) and type_.is_composite:
            listed = () if lists.single_location(variable) else lists.locations(variable)
            if any(len(expression) == 1 and expression < b"\x70" for _, _, expression in listed):
                return go_convention.PARTS_UNKNOWN  # elsewhere, all of it is in one register
            start = Position(self._start), Here(self._start)
            at_entry = FunctionFrame(self._space, self._info, self._function, *start)
            if passed := at_entry._passed_in_go.get(variable):
                stated = at_entry.place_of(variable)
                if isinstance(stated, InMemory) and isinstance(passed, InMemory):
                    return place if stated == passed else go_convention.PARTS_UNKNOWN
        return go_convention.laid_out(type_, place)

    @cached_property
    def _passed_in_go(self) -> dict[Entry, Location]:
        signature = go_convention.GoSignature(self._function, self._image, self._start)
        found = signature.parameter_places([self.place_of(each) for each in signature.parameters])
        return dict(zip(signature.parameters, found, strict=True))

    @cached_property
    def _by_convention(self) -> dict[Entry, Location]:
        function = self._function
        if not _follows_convention(function, self._image, self._start):
            return {}
        listed = instances.origin_of(function).children("formal_parameter", _PACK)
        declared = list(takewhile(lambda parameter: parameter.tag != _PACK, listed))
        types = [type_of(parameter, self._info) for parameter in declared]
        found = convention.parameter_places(
            self._arch, types, type_of(function, self._info), self.user
        )
        return dict(zip(declared, found, strict=True))

    @cached_property
    def _passed(self) -> dict[Entry, Location]:
        """Each parameter's place by the calling convention, if the function keeps to it."""
        function, passed = self._function, self._by_convention
        stated = {
            instances.origin_of(p): self.place_of(p) for p in function.children("formal_parameter")
        }
        is_private = not function.unit.is_from_gcc and not _is_exported(self._image, self._start)
        for parameter, expected in passed.items():
            place = stated.get(parameter, Absent())
            is_in_register = isinstance(place, RegisterValue) and isinstance(place.value, Reg)
            if is_in_register and not isinstance(expected, Absent) and place != expected:
                return {}
            # clang drops the unused and constant parameters of a private function without a word.
            if (
                is_private
                and not instances.is_unoptimised(function)
                and (place == Absent() or not _is_passed(place))
            ):
                return {}
        return passed


def may_drop_result(function: Entry, image: Image, start: int) -> bool:
    """Whether its compiler could have made a function return nothing, without saying so."""
    version = re.search("clang version ([0-9]+)", function.unit.root.string("producer"))
    is_old = version is not None and int(version[1][:4]) < 15
    return is_old and may_be_rewritten(function, image, start)


def may_be_rewritten(function: Entry, image: Image, start: int) -> bool:
    """Whether LLVM saw all the callers of a function, and so could change how they call it."""
    is_optimised = function.unit.is_from_llvm and not instances.is_unoptimised(function)
    return is_optimised and not _is_exported(image, start)


def _is_exported(image: Image, start: int) -> bool:
    return any(not symbol.is_local for symbol in image.symbols.starting_at(start))


def _registers(place: Location) -> set[str]:
    nodes = ir.nodes(place.value) if isinstance(place, RegisterValue) else ()
    return {node.name for node in nodes if isinstance(node, Reg)}


def _is_passed(place: Location) -> bool:
    is_constant = isinstance(place, RegisterValue) and isinstance(place.value, ir.Const)
    return not is_constant and not isinstance(place, Literal)


def _follows_convention(function: Entry, image: Image, start: int) -> bool:
    """Whether a function is called as C would: a clone's parameters have been rearranged."""
    names = [symbol.name for symbol in image.symbols.starting_at(start)]
    is_clone = any(
        f".{mark}" in name
        for name in names
        for mark in ("isra", "constprop", "part", "cold", "specialized")
    )
    is_c = language_of(function) in (*C_LANGUAGES, *CPP_LANGUAGES)
    return is_c and not is_clone and function.number("calling_convention") in (None, 1)


@cache
def _argument_registers(names: tuple[str, ...]) -> frozenset[Location]:
    return frozenset(RegisterValue(Reg(name)) for name in names)


def _constant(holder: Entry) -> Location:
    form, value = attribute = holder.attributes["const_value"]
    if form in BLOCKS:
        return Literal(value)
    if "str" in form:
        return Literal(text.encode(holder.unit.string(attribute)) + b"\0")
    if "addr" in form or not isinstance(value, int):
        return Absent(Reason.UNSUPPORTED, f"bpfload cannot compile a constant of the form {form}")
    # Compilers write a negative number as sdata, so the other forms extend with zeros.
    return Literal((value % (1 << 128)).to_bytes(16, "little"))
