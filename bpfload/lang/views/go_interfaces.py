"""Copies what a Go interface holds.

Any of a program's types may be in it. So one loop follows the runtime's own descriptors, as package
reflect does, and appends an item to a stream for each value that it meets. `go_items` has the form.
"""

from __future__ import annotations

from bpfload.formats.elf import go_types
from bpfload.formats.elf.go_types import GoKind, GoTypes
from bpfload.lang import ir
from bpfload.lang.frame import aligned
from bpfload.lang.ir import (
    Assign,
    Buffer,
    Const,
    DirectLoad,
    If,
    Load,
    Local,
    Statements,
    Store,
    Value,
    binary,
)
from bpfload.lang.model import Bounds
from bpfload.lang.views.contents import DAMAGED, Capture, checked, is_nonzero
from bpfload.lang.views.go_items import FAILED, ITEM_SIZE, LONGEST, ItemStream

MOST_STEPS = 32  # values within one interface. The verifier follows each pass of the loop

_LEAST_SIZE, _MOST_SIZE, _BYTES_FOR_A_STEP = 160, 2048, 20
# What is left of a struct or a list: the next field, or else the items' type; the address; a count.
_FIELD, _TYPE, _ADDRESS, _LEFT, _FRAME_SIZE = 0, 8, 16, 24, 32
_IN_LIST, _IN_INTERFACE = 0, 1  # in place of a field. An interface has its data for the address
_WITH_LENGTH = Const(1 << GoKind.STRING | 1 << GoKind.SLICE | 1 << GoKind.ARRAY)


def type_in_table(table: Value) -> Value:
    """Return the address of the dynamic type, or 0, from that of an interface's methods."""

    def described(held: Value) -> Value:
        type_ = Load(binary("+", held, go_types.ITAB_TYPE_AT), 8, True)
        return ir.Choice(held, checked(type_, lambda it: it), Const(0))

    return ir.let(table, described)


def type_tag(descriptor: Value) -> Value:
    """Return what GoType.tag has, for the descriptor at this address."""
    hash_, name = (
        Load(binary("+", descriptor, at), 4, True) for at in (go_types.HASH_AT, go_types.NAME_AT)
    )
    return binary("|", binary("<<", name, 32), hash_)


def capture(types: GoTypes, descriptor: Value, data: Value, bounds: Bounds, room: int) -> Capture:
    """`descriptor` is the address of the dynamic type, or 0 for nil."""
    # The cause of an error comes last, so it takes more than its share of the room.
    size = aligned(max(min(2 * room, 3 * bounds.string_size, _MOST_SIZE), _LEAST_SIZE))
    bounds = bounds._replace(string_size=min(bounds.string_size, size))

    def write(to: Value) -> Statements:
        return _Walk(size, bounds, types.field_shift).statements(descriptor, data, to)

    return Capture(size, write, lambda stream: ItemStream(types, stream, bounds).whole())


class _Walk:
    """Its state is in memory that the verifier does not follow, so all paths look alike to that.

    Each branch in the loop still costs it over 100 instructions on every pass, up to Linux 6.12 at
    least. So arithmetic stands in for branches where it can.
    """

    def __init__(self, size: int, bounds: Bounds, field_shift: int) -> None:
        self._size, self._bounds, self._field_shift = size, bounds, field_shift
        self._steps = min(size // _BYTES_FOR_A_STEP, MOST_STEPS)
        self._buffers = [
            Buffer(name, room, is_opaque=True)
            for name, room in (
                ("the values so far", _mask(size) + ITEM_SIZE + _mask(bounds.string_size) + 2),
                ("the unfinished structs and lists", (_mask(self._steps) + 1) * _FRAME_SIZE),
                ("the type's descriptor", go_types.DESCRIPTOR_SIZE),
                ("the value's first words", 32),
                ("the bytes of the values so far", 8),
                ("the number of unfinished ones", 8),
            )
        ]
        self._stream, self._frames, self._descriptor, self._words = self._buffers[:4]
        self._end, self._depth = self._buffers[4:]
        self._out, self._next = Local("the value's item"), Local("what is to follow")

    def statements(self, descriptor: Value, data: Value, to: Value) -> Statements:
        first = {_FIELD: Const(_IN_INTERFACE), _TYPE: descriptor, _ADDRESS: data, _LEFT: Const(1)}
        steps: Statements = (
            *map(ir.Allot, self._buffers),
            ir.Clear(self._stream, self._size, ""),
            *(_put(self._frames, at, part) for at, part in first.items()),
            _put(self._end, 0, Const(0)),
            _put(self._depth, 0, is_nonzero(_get(self._frames, _TYPE))),
            ir.Block("the walk", (ir.Repeat(Local("the step"), self._steps, self._step()),)),
            Store(to, self._size, ir.Copy(ir.RecordAddress(self._stream), self._size, False), ""),
        )
        return (ir.Block("the interface", steps),)

    def _step(self) -> Statements:
        """Take the next value of the innermost struct or list. If it is the last, drop that."""
        frame, field = Local("the struct or list"), Local("the field")
        type_, address = Local("its type"), Local("its address")
        depth, end = DirectLoad(self._depth), DirectLoad(self._end)
        in_struct = Local("whether it is a field")

        def for_field(value: Value) -> Value:
            return binary("*", value, in_struct)

        offset = binary(">>", self._stated(go_types.FIELD_OFFSET_AT), self._field_shift)
        stride = binary("*", self._stated(go_types.SIZE_AT), binary("^", is_nonzero(field), 1))
        reading = (
            # Only a struct has a field, and only it has no type. For the others this read is idle.
            self._describe(binary("|", type_, for_field(field)), go_types.FIELD_SIZE),
            Assign(type_, binary("|", type_, for_field(self._stated(go_types.FIELD_TYPE_AT)))),
            Assign(address, binary("+", address, for_field(offset))),
            self._describe(type_),
            _put(frame, _ADDRESS, binary("+", _get(frame, _ADDRESS), stride)),
            ir.Block("the value", self._value(field, address)),
            _put(self._depth, 0, binary("+", depth, is_nonzero(_get(self._next, _LEFT)))),
        )
        has_room = binary(">>", binary("-", end, self._size - ITEM_SIZE + 1), 63)
        goes_on = binary("&", is_nonzero(depth), has_room)
        return (
            If(goes_on, "whether there are values and room left", (), (ir.Leave("the walk"),)),
            Assign(self._out, binary("+", self._stream, binary("&", end, _mask(self._size)))),
            self._lengthen(Const(ITEM_SIZE)),
            Assign(frame, self._frame(binary("-", depth, 1))),
            _put(frame, _LEFT, binary("-", _get(frame, _LEFT), 1)),
            _put(
                self._depth, 0, binary("+", binary("-", depth, 1), is_nonzero(_get(frame, _LEFT)))
            ),
            Assign(self._next, self._frame(depth)),
            _put(self._next, _LEFT, Const(0)),
            Assign(field, _get(frame, _FIELD)),
            Assign(type_, _get(frame, _TYPE)),
            Assign(address, _get(frame, _ADDRESS)),
            Assign(in_struct, is_nonzero(binary(">>", field, 1))),
            _put(frame, _FIELD, binary("+", field, for_field(Const(go_types.FIELD_SIZE)))),
            ir.Try(reading, (_put(self._out, 0, Const(FAILED)), self._word(Const(0)))),
        )

    def _value(self, field: Value, address: Value) -> Statements:
        """Append the value whose descriptor has just been read."""
        kind, done, is_direct = self._kind, ir.Leave("the value"), Local("whether it is the data")
        first, second = _get(self._words, 0), _get(self._words, 8)
        count, element = self._stated(go_types.COUNT_AT), self._stated(go_types.ELEMENT_AT)

        def case(wanted: GoKind, *steps: ir.Statement) -> If:
            name = f"the kind {wanted.name.lower()}"
            return If(binary("==", kind, wanted.value), name, (*steps, done))

        flags = binary("|", self._stated(go_types.FLAGS_AT, 1), self._stated(go_types.KIND_AT, 1))
        size = binary("*", self._stated(go_types.SIZE_AT), binary("^", is_direct, 1))
        # The address of what a pointer leads to is left out, so that equal values are equal keys.
        target = (
            self._word(is_nonzero(first)),
            *self._follow(_IN_LIST, element, first, is_nonzero(first)),
        )
        dynamic = ir.Choice(count, Load(binary("+", first, go_types.ITAB_TYPE_AT), 8, True), first)
        inner = (
            *self._follow(_IN_INTERFACE, dynamic, second, Const(1)),
            ir.Clear(self._out, ITEM_SIZE, "the item, which the value in it gets"),
            self._lengthen(Const(-ITEM_SIZE)),
        )
        fields = self._follow(self._stated(go_types.FIELDS_AT), Const(0), address, count)
        name, hash_ = self._stated(go_types.NAME_AT, 4), self._stated(go_types.HASH_AT, 4)
        return (
            ir.Require(name, DAMAGED),
            _put(self._out, 0, binary("|", binary("<<", name, 32), hash_)),
            # A field's address is even, so only _IN_INTERFACE has the lowest bit.
            Assign(
                is_direct,
                binary("&", binary("&", binary("/", flags, go_types.IS_DIRECT), field), 1),
            ),
            self._copy(self._words, address, size, 16),
            _put(self._words, 0, binary("|", first, binary("*", address, is_direct))),
            self._word(first),
            case(
                GoKind.POINTER,
                If(binary("<=", field, _IN_INTERFACE), "whether it is no field", target),
            ),
            If(is_direct, "whether it holds only a pointer", (done,)),
            case(GoKind.STRUCT, self._word(Const(0)), *fields),
            case(GoKind.INTERFACE, If(first, "whether it holds a value", inner)),
            case(GoKind.COMPLEX128, _put(self._out, ITEM_SIZE, second), self._lengthen(Const(8))),
            If(
                binary("&", binary(">>", _WITH_LENGTH, kind), 1),
                "whether it has a length",
                (),
                (done,),
            ),
            *self._run(address),
        )

    def _run(self, address: Value) -> Statements:
        """Append a string or a list. But for an array, the first words are its start and length."""
        start, length = _get(self._words, 0), _get(self._words, 8)
        most, item = self._bounds.string_size, _get(self._next, _TYPE)
        array = _put(self._words, 0, address), _put(self._words, 8, self._stated(go_types.COUNT_AT))
        others = _put(self._next, _LEFT, length), ir.Leave("the value")
        of_list = (
            If(binary("==", self._kind, GoKind.ARRAY.value), "whether it is an array", array),
            self._word(length),
            _put(self._words, 8, _least(length, self._bounds.list_size)),
            *self._follow(_IN_LIST, self._stated(go_types.ELEMENT_AT), start, Const(0)),
            self._describe(item, go_types.ELEMENT_AT),
            If(binary(">=", self._kind, GoKind.ARRAY.value), "whether they are no numbers", others),
            _put(self._words, 8, binary("*", length, self._stated(go_types.SIZE_AT))),
        )
        return (
            self._word(length),
            If(binary("!=", self._kind, GoKind.STRING.value), "whether it is a list", of_list),
            self._copy(binary("+", self._out, ITEM_SIZE), start, length, most),
            self._lengthen(binary("&", binary("+", _least(length, most), 7), -8)),
        )

    def _copy(self, to: Value, address: Value, length: Value, most: int) -> Store:
        """Zeros follow the bytes. The mask changes nothing, but gives the verifier a bound."""
        run = ir.CString(address, True, binary("&", _least(length, most), _mask(most)))
        return Store(to, _mask(most) + 1, ir.Counted(run, None, False), "its bytes")

    def _follow(self, field: Value | int, type_: Value, address: Value, count: Value) -> Statements:
        field = Const(field) if isinstance(field, int) else field
        parts = {_FIELD: field, _TYPE: type_, _ADDRESS: address, _LEFT: count}
        return tuple(_put(self._next, at, part) for at, part in parts.items())

    def _word(self, value: Value) -> Store:
        return _put(self._out, 8, value)

    def _lengthen(self, size: Value) -> Store:
        return _put(self._end, 0, binary("+", DirectLoad(self._end), size))

    def _frame(self, depth: Value) -> Value:
        """Each step adds one at most."""
        return binary(
            "+", self._frames, binary("*", binary("&", depth, _mask(self._steps)), _FRAME_SIZE)
        )

    def _describe(self, address: Value, size: int = go_types.DESCRIPTOR_SIZE) -> Store:
        return Store(self._descriptor, size, ir.Copy(address, size, True), self._descriptor.name)

    def _stated(self, offset: int, size: int = 8) -> Value:
        return DirectLoad(binary("+", self._descriptor, offset), size)

    @property
    def _kind(self) -> Value:
        return binary("&", self._stated(go_types.KIND_AT, 1), go_types.KIND_MASK)


def _put(place: Local | Buffer, offset: int, value: Value) -> Store:
    return Store(binary("+", place, offset), 8, value, place.name)


def _get(place: Local | Buffer, offset: int) -> Value:
    return DirectLoad(binary("+", place, offset))


def _mask(most: int) -> int:
    return (1 << most.bit_length()) - 1


def _least(value: Value, most: int) -> Value:
    """Bits that no true length has are ignored, as by the decoder."""
    excess = binary("-", binary("&", value, LONGEST), most)
    return ir.let(excess, lambda it: binary("+", binary("&", it, binary("s>>", it, 63)), most))
