"""Typed objects, and the ways from one to another: members, elements, pointers and addresses."""

from __future__ import annotations

from bpfload.errors import ResolveError, suggest
from bpfload.lang import ir, locations
from bpfload.lang.ir import Copy, Source, Value, Words, binary, extend
from bpfload.lang.locations import (
    Captured,
    ImplicitPointer,
    InMemory,
    Literal,
    Location,
    Piece,
    Pieces,
    RegisterValue,
)
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.syntax import Index, MemberOf
from bpfload.lang.types import Member, SourceType, leaves, pointer_to
from bpfload.tuples import NamedTuple

MAX_ASSEMBLED = 512  # bytes of a value that does not lie whole in memory
_FARTHEST_BASE = 1 << 24  # bytes from its object; a greater offset comes from a damaged vtable
OUT_OF_BOUNDS = ir.Unknown(Absent(Reason.UNDEFINED, "the index is outside the array"))
OPEN_ENDED = ir.Const(-1)  # the extent of an array of one that ends a struct, which may have more


class Object(NamedTuple):
    """A variable, a part of one, or the result of an operation."""

    type: SourceType
    place: Location
    start: int = 0  # in bits, from the start of the place
    bit_size: int = 0  # of a bitfield
    doubt: str = ""  # why the value may be wrong
    user: bool = False  # the pointers in it lead to a program's memory
    extent: Value | None = None  # the bytes of an array, where its type does not tell

    def at(self, type_: SourceType, place: Location, start: int = 0, bit_size: int = 0) -> Object:
        """Return an object that was reached from this one."""
        return Object(type_, place, start, bit_size, self.doubt, self.user)

    def computed(self, type_: SourceType, value: Value) -> Object:
        return self.at(type_, RegisterValue(value))


def member(whole: Object, step: MemberOf) -> Object:
    type_, path = whole.type, step.base
    if type_.kind == "pointer" and (step.operator == "->" or is_followed(type_)):
        whole = pointee(whole)
    elif type_.kind == "pointer":
        raise _misuse(step, type_, str(step._replace(operator="->")))
    elif step.operator == "->":
        remedy = f"{path}[0].{step.name}" if type_.kind == "array" else f"{path}.{step.name}"
        raise _misuse(step, type_, remedy if type_.kind == "array" or type_.members else "")
    whole = whole._replace(type=whole.type.completed())
    if whole.type.kind == "opaque":
        cause = f"the debug info does not define {whole.type}"
        raise ResolveError(f"cannot fetch {step}", cause, "the debug info of its library")
    if whole.type.kind not in ("struct", "union"):
        remedy = f"a cast, as in ((struct NAME *){path})->{step.name}"
        raise ResolveError(f"cannot fetch {step}", f"{whole.type} has no members", remedy)
    return member_named(whole, step.name)


def is_followed(pointer: SourceType) -> bool:
    """Say whether `.` follows a pointer, as it does Rust's references and boxes, and Go's."""
    is_go = "go" in (pointer.language, pointer.target.language)
    return is_go or pointer.name.startswith("&") or is_box(pointer)


def is_box(type_: SourceType) -> bool:
    """Say whether it is a plain pointer that owns its target."""
    return type_.kind == "pointer" and type_.name.startswith("alloc::boxed::Box<")


def member_named(whole: Object, name: str) -> Object:
    found = find_member(whole.type, name)
    if found is None:
        for base in (each for each in whole.type.visible_members() if each.is_base):
            if find_member(base.type.target, name):  # Go embeds pointers too
                return member_named(pointee(part(whole, base)), name)
        known = [each.name.partition("<")[0] for each in whole.type.visible_members()]
        raise ResolveError(f"{whole.type} has no member {name!r}", remedy=suggest(name, known))
    if found.bit_offset is None and found not in whole.type.members:  # it is in a virtual base
        bases = (each for each in whole.type.members if each.is_base or not each.name)
        return member_named(part(whole, next(b for b in bases if find_member(b.type, name))), name)
    inner = part(whole, found)
    if found.type.kind == "array" and found.type.length == 1:
        starts = (other.bit_offset or 0 for other in whole.type.visible_members())
        return inner._replace(extent=OPEN_ENDED if max(starts) == found.bit_offset else None)
    return inner


def find_member(composite: SourceType, name: str) -> Member | None:
    """A number names an item of a Rust tuple, and a template base needs no arguments."""
    exact = composite.member(name) or (composite.member(f"__{name}") if name.isdecimal() else None)
    bases = (each for each in composite.visible_members() if each.name.startswith(f"{name}<"))
    return exact or next(bases, None)


def part(whole: Object, member: Member) -> Object:
    if member.bit_offset is not None:
        return whole.at(member.type, whole.place, whole.start + member.bit_offset, member.bit_size)
    try:
        if not member.vtable_slot:
            raise Unavailable(Reason.UNSUPPORTED, "its place varies, in a way that is not known")
        address, user = memory_of(whole)
    except Unavailable as lack:
        return whole.at(member.type, lack.absent)

    def base(start: Value) -> Value:
        offset = ir.Load(binary("-", ir.Load(start, 8, user), member.vtable_slot), 8, user)
        near = within(binary("+", offset, _FARTHEST_BASE), ir.Const(2 * _FARTHEST_BASE))
        return binary("-", binary("+", start, near), _FARTHEST_BASE)

    return whole.at(member.type, InMemory(ir.let(address, base), user))


def guarded(found: Object, holds: Value, failure: ir.Unknown) -> Object:
    """Return an object that can be read only at the hits at which a condition holds."""

    def guard(place: Location) -> Location:
        match place:
            case InMemory(address, user):
                return InMemory(ir.Choice(holds, address, failure), user)
            case RegisterValue(value):
                return RegisterValue(ir.Choice(holds, value, failure))
            case Literal(data):
                bits = ((at, min(64, 8 * len(data) - at)) for at in range(0, 8 * len(data), 64))
                words = (Piece(n, RegisterValue(locations.read(place, at, n))) for at, n in bits)
                return guard(Pieces(tuple(words)))
            case Pieces(pieces):
                return Pieces(tuple(each._replace(place=guard(each.place)) for each in pieces))
            case ImplicitPointer(target):
                return place._replace(target=guard(target))
        return place

    return found._replace(place=guard(found.place))


def element(whole: Object, index: Object, step: Index) -> Object:
    type_, target = whole.type, whole.type.target
    if type_.kind not in ("array", "pointer"):
        raise _misuse(step, type_, f"a cast, as in ((int *){step.base})[{step.subscript}]")
    first = pointee(whole) if type_.kind == "pointer" else whole
    first = first._replace(doubt=first.doubt or index.doubt)
    # An array of none or one may be the old way to end a struct with more.
    length = type_.length if type_.kind == "array" and (type_.length or 0) > 1 else None
    try:
        number = scalar(index)
        if number != ir.Const(0) and not target.size:
            raise ResolveError(f"cannot fetch {step}", f"the size of {target} is not known")
        if whole.extent not in (None, OPEN_ENDED):
            number = within(number, binary("/", whole.extent, target.size or 1))
        if isinstance(number, ir.Const):
            if length and not 0 <= number.value < length:
                raise ResolveError(f"cannot fetch {step}", f"{step.base} has {length} elements")
            return first.at(target, first.place, first.start + 8 * number.value * target.size)
        if length:
            number = within(number, ir.Const(length))
        memory = memory_of(first)
    except Unavailable as lack:
        return first.at(target, lack.absent)
    address = binary("+", memory.address, binary("*", number, target.size))
    return first.at(target, memory._replace(address=address))


def referent(found: Object) -> Object:
    """Follow a C++ reference."""
    return pointee(found) if found.type.is_reference else found


def pointee(pointer: Object) -> Object:
    target = pointer.type.target.completed()
    pointer = pointer._replace(user=pointer.user or pointer.type.is_user)
    first, *others = locations.spans(pointer.place, pointer.start, 64)
    if isinstance(first.place, ImplicitPointer) and not others:
        return pointer.at(target, first.place.target, 8 * first.place.offset)
    try:
        return pointer.at(target, InMemory(scalar(pointer), pointer.user))
    except Unavailable as lack:
        return pointer.at(target, lack.absent)


def address_of(found: Object, target: SourceType) -> Object:
    """Return a pointer to `target` that holds the object's address."""
    try:
        address, user = memory_of(found)
    except Unavailable as lack:
        return found.at(pointer_to(target), lack.absent)
    return found._replace(user=user).computed(pointer_to(target), address)


def memory_of(found: Object) -> InMemory:
    first, *others = locations.spans(found.place, found.start, 8 * found.type.size or 8)
    if isinstance(first.place, InMemory) and not others:
        return first.place._replace(address=binary("+", first.place.address, first.start // 8))
    if isinstance(first.place, Absent):
        raise Unavailable(*first.place)
    raise Unavailable(Reason.OPTIMISED_OUT, "it does not lie in memory here, and so has no address")


def scalar(found: Object) -> Value:
    """Return a number, extended to 64 bits by the sign of its type."""
    bits = found.bit_size or 8 * found.type.size
    return extend(locations.read(found.place, found.start, bits), bits, found.type.signed)


def whole(found: Object) -> Source:
    """Return all of an object's bytes."""
    if isinstance(found.place, Captured):
        return found.place.source
    if isinstance(found.place, Absent):
        raise Unavailable(*found.place)
    if found.type.is_scalar:
        return scalar(found)
    if found.bit_size:
        raise Unavailable(Reason.UNSUPPORTED, "bpfload cannot read a bitfield of so wide a type")
    size = found.type.size
    first, *others = locations.spans(found.place, found.start, 8 * size) if size else [None]
    if first and isinstance(first.place, InMemory | Absent) and not others:
        address, user = memory_of(found)
        return Copy(address, size, user)
    if size > MAX_ASSEMBLED:
        scattered = f"it has over {MAX_ASSEMBLED} bytes, and does not lie whole in memory"
        raise Unavailable(Reason.UNSUPPORTED, scattered)
    # Only padding may be absent.
    for leaf in leaves(found.type):
        start, bits = found.start + (leaf.bit_offset or 0), leaf.bit_size or 8 * leaf.type.size
        for piece in locations.spans(found.place, start, bits):
            if isinstance(piece.place, Absent):
                detail = f"{piece.place.detail} (for a part of it; name the other members)"
                raise Unavailable(piece.place.reason, detail)
    words = ((found.start + at, min(64, 8 * size - at)) for at in range(0, 8 * size, 64))
    return Words(tuple(locations.read(found.place, *word, holes=True) for word in words), size)


def within(index: Value, length: Value) -> Value:
    return ir.let(index, lambda n: ir.Choice(binary("<", n, length), n, OUT_OF_BOUNDS))


def _misuse(step: MemberOf | Index, type_: SourceType, remedy: str) -> ResolveError:
    return ResolveError(f"cannot fetch {step}", f"{step.base} is {type_}", remedy)
