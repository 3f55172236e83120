"""Finds the variables whose stated location may hold another value than the source has there.

An assignment that leaves no instruction has no address. gcc orders it by views. LLVM only states
the new value, from wherever it can first be computed, so its locations need weighing against the
line table and the code. The source, where it is at hand, can clear a variable or accuse it.
"""

from __future__ import annotations

from functools import cached_property

from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lists import LAST_VIEW, LocationEntry, Position
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.formats.machine.code import Instruction
from bpfload.lang.ir import Binary, Const, Extend, Load, Reg, Value
from bpfload.lang.locations import InMemory, Literal, Location, RegisterValue
from bpfload.lang.missing import Absent
from bpfload.lang.types import SourceType
from bpfload.sites import go_convention
from bpfload.sites.spots import instances, source_text, unrolling
from bpfload.sites.spots.entries import Spot
from bpfload.sites.variables.slots import slot_of

_ASSIGNED_EARLY = "it may show the result of an assignment that has yet to run"
_ASSIGNED_UNSEEN = "a line before this one left no code, and may have assigned to it"
_ASSIGNED_LATE = "the code of an earlier line has yet to assign to it"
_DELETED = "a branch or loop before this line was deleted, and may have assigned to it"
_RECOUNTED = "it is derived from a loop's counter, which may have been rewritten since"
_ENDED_EARLY = "the first pass of an unrolled loop seems to have the loop's final count"
_MERGED = "the code of this line may stand for several passes of an unrolled loop"
_NARROWED = "the code keeps only 32 bits of it"
_REUSED = "its register is reused, and gcc does not say from where"
_DEAD_SLOT = "its slot in the frame is about to be overwritten, and may never have been filled"

_STEPS = ("add", "sub", "xor", "eor", "or", "orr")
_COUNTING = ("inc", "dec", "add", "adds", "sub", "subs", "lea")
_MASKS = (Const(0xFF), Const(0xFFFF), Const(0xFFFF_FFFF))
_ARITHMETIC = {"and", "or", "xor", "plus", "minus", "mul", "div", "mod", "shl", "shr", "shra"}
_ARITHMETIC |= {"plus_uconst", "eq", "ne", "lt", "le", "gt", "ge"}
_ADDRESSING = {"and", "plus", "minus", "plus_uconst"}  # these also mask a register or find a slot


class Evidence:
    """What is known at one spot of optimised code. `position` is where locations are looked up."""

    def __init__(self, image: Image, spot: Spot, position: Position) -> None:
        assert spot.instance
        self._image, self._spot, self._position = image, spot, position
        self._instance, self._is_call = spot.instance, spot.is_call
        self._function = instances.outermost(spot.instance)
        self._code = instances.code_of(self._function, image)
        self._start = (instances.entry_of(self._function, image) or position).address

    def doubt(self, variable: Entry, type_: SourceType, place: Location) -> str:
        """Why the variable may have another value than its place holds, if it may."""
        if isinstance(place, Absent):
            return ""
        if type_.is_scalar and not self._is_call and self._position.view != LAST_VIEW:
            slot = slot_of(place, self._code)
            if slot and slot.is_dead(self._position.address):
                return _DEAD_SLOT
        unit = self._function.unit
        if unit.is_from_gcc:
            if _is_constant(place) and self._follows_deletion(variable):
                return _DELETED
            return _REUSED if self._is_reused(variable, place) else ""
        if self._is_call and self._spot.is_inlined and go_convention.is_go(variable):
            return self._at_call(variable, type_, place, is_assigned=False)
        if not unit.is_from_llvm:
            return ""
        if (type_.kind, type_.size) == ("int", 8) and self._is_narrowed(place, type_.signed):
            return _NARROWED
        if self._converts_counter(variable, place):
            return _RECOUNTED
        # A bare address stands for no line, and so comes before or after no assignment.
        if self._position.view == LAST_VIEW:
            return ""
        assigned = self._assignments(variable)
        if assigned is not None and not assigned:
            return ""
        if self._is_call:
            return self._at_call(variable, type_, place, is_assigned=bool(assigned))
        return self._at_line(variable, place)

    def _at_call(
        self, variable: Entry, type_: SourceType, place: Location, is_assigned: bool
    ) -> str:
        if variable.tag != "formal_parameter":
            return ""
        if self._is_computed(variable, place):
            return _ASSIGNED_EARLY
        if not self._spot.is_inlined:
            return _ASSIGNED_EARLY if _is_constant(place) else ""
        if is_assigned or self._is_shared(variable):
            return _ASSIGNED_EARLY
        # A pointer that moves needs code or a computed location. Numbers are often hoisted.
        is_safe = type_.kind == "pointer" and isinstance(_core(place), Reg)
        is_safe |= isinstance(place, InMemory)
        return _ASSIGNED_UNSEEN if not is_safe and self._follows_gap(variable) else ""

    def _at_line(self, variable: Entry, place: Location) -> str:
        is_constant, scope = _is_constant(place), variable.parent
        if self._is_computed(variable, place) or self._is_from_later(variable, place):
            return _ASSIGNED_EARLY
        if is_constant and scope is self._function and self._holds_from_start(variable):
            return _ASSIGNED_EARLY
        if self._is_overdue(variable):
            return _ASSIGNED_LATE
        if self._spot.is_entry and is_constant and self._follows_gap(variable):
            return _ASSIGNED_UNSEEN
        if self._spot.is_entry and variable.tag != "variable" and self._is_shared(variable):
            return _ASSIGNED_UNSEEN
        may_count = is_constant and scope is not None and scope.tag == "lexical_block"
        if may_count and self._starts_with_end(variable):
            return _ENDED_EARLY
        # A register changes only by an instruction, and so keeps in step with the code.
        is_adrift = not isinstance(_core(place), Reg) and self._is_floating
        return _MERGED if is_adrift and (may_count or self._is_unrolled) else ""

    def _is_overdue(self, variable: Entry) -> bool:
        """Whether code of an earlier line lies ahead, and computes the variable's next value."""
        now, listed = self._location(variable), lists.locations(variable)
        if now is None or all(each.start.address != now.end.address for each in listed):
            return False
        declared, here = variable.number("decl_line") or 0, self._spot.line or 0
        return any(
            each.end == now.end.address
            and declared < self._line_of(each) < here
            and self._code.text(each)[0] != "mov"
            and not self._is_step(each)
            for each in self._code.run_from(self._position.address)
        )

    def _starts_with_end(self, counter: Entry) -> bool:
        """LLVM may state an unrolled loop's final count in place of its first, as in 3, 1, 2."""
        listed = lists.locations(counter)
        if len(listed) < 2 or self._location(counter) != listed[0]:
            return False
        first, last = (counter.unit.operations(listed[at].expression)[:1] for at in (0, -1))
        counts = [each.operands[0] for each in (*first, *last) if each.name.startswith("const")]
        return len(counts) == 2 and counts[0] == counts[1] + 1 and self._is_unrolled

    def _converts_counter(self, variable: Entry, place: Location) -> bool:
        """LLVM shifts or reverses a loop's counter, and may leave a conversion of it as it was."""
        core = _core(place)
        if not (isinstance(core, Reg) and "convert" in self._operations(variable)):
            return False
        return any(map(self._is_step, self._code.last_writers(self._position.address, core.name)))

    def _is_step(self, instruction: Instruction) -> bool:
        """Whether it adds a constant to a register, in a loop that goes on from here."""
        code, here = self._code, self._position.address
        if code.text(instruction)[0] not in _COUNTING or len(code.read_by(instruction)) != 1:
            return False
        return all(code.reached([at], [instruction.address]) for at in (here, instruction.end))

    def _follows_deletion(self, variable: Entry) -> bool:
        """Whether gcc may have kept one value for a whole scope by deleting what changed it.

        It keeps a row for a statement without code, but none for the body of a branch or loop
        that does nothing else.
        """
        if not self._spot.is_line or len(lists.locations(variable)) > 1:
            return False
        first = max(_first_statement(self._instance), (variable.number("decl_line") or 0) + 1)
        unstated = set(range(first, self._spot.line or 0)) - self._stated_lines
        bodies = {line for line in unstated if line - 1 in self._stated_lines}
        bodies = {line for line in bodies if line - 1 not in self._traces}
        if bodies and (assigned := self._assignments(variable)) is not None:
            return not assigned.isdisjoint(unstated)
        # One line alone is most often blank. A body's closing brace makes a second.
        return any(line + 1 in unstated for line in bodies)

    @cached_property
    def _stated_lines(self) -> set[int]:
        """The lines of the spot's file that have a row in the function, with code or without."""
        table, address = lines.table_of(self._function.unit), self._spot.address
        files = {r.file for r in table.between(address, address + 1) if r.line == self._spot.line}
        rows = (row for span in lists.ranges(self._function) for row in table.between(*span))
        return {row.line for row in rows if row.file in files}

    def _is_from_later(self, variable: Entry, place: Location) -> bool:
        """Whether the value comes from code of this line or a later one, which has run ahead."""
        code, address, core = self._code, self._position.address, _core(place)
        origins, location = [], self._location(variable)
        if isinstance(core, Reg):
            origins = code.last_writers(address, core.name)
            # In a loop, later lines write it too. The first pass then has the caller's value.
            if address in code.reached([self._start], {address, *(i.address for i in origins)}):
                return False
        elif location:
            origins = [i for i in code.straight_before(address) if i.end == location.start.address]
        is_later = bool(origins) and min(map(self._line_of, origins)) >= (self._spot.line or 0)
        return is_later and not (self._is_unrolled and not self._is_floating)

    @cached_property
    def _is_floating(self) -> bool:
        """Whether the line only computes, so that no call or store holds its code in order."""
        run = self._code.run_from(self._spot.address)
        own = (each for each in run if self._line_of(each) == self._spot.line)
        return all(each.effect in ("plain", "spill", "none") for each in own)

    @cached_property
    def _is_unrolled(self) -> bool:
        return unrolling.is_unrolled(self._spot)

    def _assignments(self, variable: Entry) -> set[int] | None:
        """The lines that may assign to a variable after its declaration. None if unknown."""
        declared = variable.reference("type")
        if declared and declared.tag == "const_type":
            return set()
        file, first = lines.file_of(self._instance), self._instance.number("decl_line")
        found = source_text.assignments(file, first, variable.name) if file and first else None
        if found and variable.tag == "variable":
            return found - {variable.number("decl_line")}
        return found

    def _location(self, variable: Entry) -> LocationEntry | None:
        listed = lists.locations(variable)
        return next((each for each in listed if each.start <= self._position < each.end), None)

    def _operations(self, variable: Entry) -> list[str]:
        location = self._location(variable)
        operations = variable.unit.operations(location.expression) if location else ()
        return [operation.name for operation in operations]

    def _is_computed(self, variable: Entry, place: Location) -> bool:
        """Whether the location does the work of a statement, as no instruction has done it yet."""
        if not isinstance(place, RegisterValue):
            return False
        names = self._operations(variable)
        if isinstance(_core(place), Reg | Load):
            # Two make one conversion, as for an argument. What cancels out, as `^ 0`, still counts.
            return names.count("convert") > 2 or not (_ARITHMETIC - _ADDRESSING).isdisjoint(names)
        is_plain = _is_constant(place) or names[:1] in (["entry_value"], ["GNU_entry_value"])
        return not (is_plain and _ARITHMETIC.isdisjoint(names))

    def _is_shared(self, parameter: Entry) -> bool:
        """Whether another parameter is in the same register, as after `a = b`."""
        own = self._register_of(parameter)
        others = (p for p in self._instance.children("formal_parameter") if p is not parameter)
        return own is not None and any(self._register_of(other) == own for other in others)

    def _register_of(self, variable: Entry) -> int | None:
        location = self._location(variable)
        first = location.expression[0] if location and location.expression else 0
        return first % 32 if 0x50 <= first < 0x90 else None  # DW_OP_reg0 to DW_OP_breg31

    def _holds_from_start(self, variable: Entry) -> bool:
        """Whether its location holds from the function's first instruction on."""
        location = self._location(variable)
        return location is None or location.start.address <= self._start

    def _follows_gap(self, variable: Entry) -> bool:
        """Whether a line between a variable's declaration and the spot has left no trace."""
        first = max(_first_statement(self._instance), (variable.number("decl_line") or 0) + 1)
        here = instances.line_at(self._instance, self._spot.address)
        return here < first - 1 or any(line not in self._traces for line in range(first, here))

    @cached_property
    def _traces(self) -> set[int]:
        """The lines of the instance that have code, or declare a variable."""
        every = self._code.within(lists.ranges(self._instance))
        found, scopes = set(map(self._line_of, every)), [instances.origin_of(self._instance)]
        for scope in scopes:
            found |= {variable.number("decl_line") or 0 for variable in scope.children("variable")}
            scopes += scope.children("lexical_block")
        return found

    def _is_narrowed(self, place: Location, is_signed: bool) -> bool:
        """LLVM computes in 32 bits what no use needs more of, and states the whole register."""
        if not (isinstance(place, RegisterValue) and isinstance(place.value, Reg)):
            return False
        register, code = place.value.name, self._code
        writers = code.last_writers(self._position.address, register)
        # A 64-bit step does not mend a narrow operand. An unsigned one may be meant to be narrow.
        steps = [writer for writer in writers if is_signed and code.text(writer)[0] in _STEPS]
        inputs = [(step.address, read) for step in steps for read in code.read_by(step)]
        return any(code.computes_low_half(writer, register) for writer in writers) or any(
            code.computes_low_half(writer, read)
            for address, read in inputs
            for writer in code.last_writers(address, read)
        )

    def _is_reused(self, variable: Entry, place: Location) -> bool:
        """gcc states a register for a whole scope where it noted no end, as for a dead value."""
        scope, is_parameter = variable.parent, variable.tag == "formal_parameter"
        if not (isinstance(place, RegisterValue) and isinstance(place.value, Reg)):
            return False
        if not (scope and lists.single_location(variable)):
            return False
        if is_parameter and scope is self._function:
            return False
        register, is_result = place.value.name, place.value.name == self._image.arch.result
        writers = sum(
            register in self._code.written_by(each) or (is_result and each.effect == "call")
            for each in self._code.within(lists.ranges(scope))
        )
        return writers > (0 if is_parameter else 1)

    def _line_of(self, instruction: Instruction) -> int:
        return instances.line_at(self._instance, instruction.address)


def _core(place: Location) -> Value | None:
    """A value, less what only changes its width."""
    value = place.value if isinstance(place, RegisterValue) else None
    while True:
        if isinstance(value, Extend):
            value = value.value
        elif isinstance(value, Binary) and value.operator == "&" and value.right in _MASKS:
            value = value.left
        else:
            return value


def _is_constant(place: Location) -> bool:
    return isinstance(place, Literal) or isinstance(_core(place), Const)


def _first_statement(instance: Entry) -> int:
    """The first line that can hold a statement of a function, after its heading and its brace."""
    unit = instance.unit
    if "own brace" not in unit.memo:
        # A function's first row is that of its opening brace.
        table = lines.table_of(unit)
        unit.memo["own brace"] = any(
            row.line == _heading_end(function) + 1
            for function in unit.with_code("subprogram")
            for start, _ in instances.spans_of(function)[:1]
            for row in table.between(start, start + 1)[:1]
        )
    return _heading_end(instance) + (2 if unit.memo["own brace"] else 1)


def _heading_end(function: Entry) -> int:
    parts = [function, *instances.origin_of(function).children("formal_parameter")]
    return max(part.number("decl_line") or 0 for part in parts)
