"""Views of Go's strings, slices, interfaces, functions and results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from itertools import accumulate

from bpfload import text
from bpfload.errors import ResolveError, suggest
from bpfload.formats.elf import go_types
from bpfload.formats.elf.go_types import GoKind, GoType, GoTypes
from bpfload.lang import access, c_types, ir
from bpfload.lang.access import Object
from bpfload.lang.dwarf_types import type_at
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Const, Load, Value, binary
from bpfload.lang.locations import Piece, Pieces
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Bounds
from bpfload.lang.types import FUNCTION, Member, SourceType, integer, pointer_to, raw, struct_of
from bpfload.lang.values import Identifier
from bpfload.lang.views import go_interfaces
from bpfload.lang.views.contents import (
    Alternative,
    Alternatives,
    Capture,
    Components,
    Contents,
    Converted,
    Elements,
    TextRun,
    TypeView,
    by_tag,
    checked_length,
    in_memory,
    number,
    overlaid,
)
from bpfload.lang.views.go_interfaces import type_in_table, type_tag
from bpfload.lang.views.go_items import NIL

_ByTag = dict[int | None, Value]
_WORD = integer(8)
_NIL = Alternative(NIL, is_false=True)
_RESULTS, _TYPE_NAME = "the results", "the name of a type"  # the tags of types that we make
_TEXT, _NUMBER, _OTHER = 1, 2, 3  # what an interface that is not nil may hold
# The first field of these is all that their method Error returns.
_WITH_MESSAGE = ("*errors.errorString", "*fmt.wrapError", "*fmt.wrapErrors")
_NO_MESSAGE = ir.Unknown(Absent(Reason.UNDEFINED, "only its method Error knows the message"))
_ANOTHER_TYPE = ir.Unknown(Absent(Reason.UNDEFINED, "it is nil, or holds another type"))
_TOO_GREAT = ir.Unknown(Absent(Reason.UNDEFINED, "it is beyond the range of an int64"))
_DEEP = ir.Unknown(Absent(Reason.UNDEFINED, "only numbers and pointers in it can be compared"))


def view_of(type_: SourceType) -> TypeView | None:
    if type_.go_kind == GoKind.INTERFACE and not (type_.info and type_.info.go_types()):
        return TypeView(_unknown_interface)
    return _VIEWS.get(type_.go_kind or type_.tag)


def results(by_name: Mapping[str, Object]) -> Object:
    """Return one object for all the results of a function. Their names are its members."""
    found = list(by_name.items())
    if len(found) == 1:
        return found[0][1]
    sizes = [8 * aligned(result.type.size) for _, result in found]
    members = [
        Member(name, result.type, start)
        for (name, result), start in zip(found, accumulate(sizes, initial=0), strict=False)
    ]
    name = f"({', '.join(member.type.name for member in members)})"
    type_ = struct_of(name, members, sum(sizes) // 8)
    type_.language, type_.tag = "go", _RESULTS
    pieces = (Piece(size, result.place) for size, (_, result) in zip(sizes, found, strict=True))
    return Object(type_, Pieces(tuple(pieces)))


def is_failure(found: Object) -> Value | None:
    """Return whether an error, or the last of several results, is not nil. None for other types."""
    if found.type.tag == _RESULTS:
        found = access.part(found, found.type.members[-1])
    is_error = (found.type.go_kind, found.type.name) == (GoKind.INTERFACE, "error")
    return binary("!=", _word(found), 0) if is_error else None


def _results(whole: Object) -> Contents:
    return Components([access.part(whole, member) for member in whole.type.members], is_tuple=True)


def _string(string: Object) -> Contents:
    return TextRun(number(string, "str"), checked_length(number(string, "len")))


def _slice(whole: Object) -> Contents:
    first, capacity = access.member_named(whole, "array"), number(whole, "cap")
    # Optimised code may keep no capacity.
    length = checked_length(number(whole, "len"), None if ir.gap_in(capacity) else capacity)
    return Elements(first.type.target, number(first), length)


def _complex(whole: Object) -> Contents:
    half = SourceType("float", f"float{4 * whole.type.size}", whole.type.size // 2)
    return Components([overlaid(whole, half, at) for at in (0, half.size)])


def _function(closure: Object) -> Contents:
    code = in_memory(closure, pointer_to(FUNCTION), _word(closure))
    return Alternatives(_word(closure), {0: _NIL, None: Alternative("a function", code)})


def _only_address(pointer: Object) -> Contents:
    return pointer._replace(type=raw(pointer.type))


def _count(pointer: Object) -> Value:
    """The header of a map or a channel starts with the number of its items."""
    return ir.let(
        _word(pointer), lambda it: ir.Choice(it, checked_length(Load(it, 8, True)), Const(0))
    )


def _equals_nil(whole: Object, other: Object | bytes) -> Value | None:
    """The first word of a slice, as of an interface, is 0 only for nil. An `any` may hold a 0."""
    if isinstance(other, bytes):
        is_nil = other == NIL.encode() and whole.type.go_kind != GoKind.SLICE
    else:
        kinds = ("pointer",) if whole.type.tag == "runtime.eface" else ("pointer", "int")
        is_nil = other.type.kind in kinds and number(other) == Const(0)
    return binary("==", _word(whole), 0) if is_nil else None


def _unknown_interface(whole: Object) -> Contents:
    """Before Go 1.18, only the address of its data is shown."""
    held = Alternative("a value", overlaid(whole, pointer_to(_WORD), 8))
    return Alternatives(_word(whole), {0: _NIL, None: held})


def _interface(whole: Object) -> Contents:
    """This is what expressions see: an error's message, or a string, bytes or an integer."""
    header = _word(whole, 8)
    start: Value
    length: Value
    start, length = (Load(binary("+", header, at), 8, True) for at in (0, 8))
    if whole.type.name == "error":
        has_message = _is_among(_tag(whole), (each.tag for each in _with_message(whole.type)))
        start, length = (ir.Choice(has_message, each, _NO_MESSAGE) for each in (start, length))
        message = Alternative("a message", TextRun(start, checked_length(length)))
        return Alternatives(_word(whole), {0: _NIL, None: message})

    def held(type_: Value, kind: Value) -> Value:
        element = Load(binary("+", type_, go_types.ELEMENT_AT), 8, True)
        are_bytes = binary("==", _kind(element), GoKind.UINT8.value)
        classes: _ByTag = {
            GoKind.STRING.value: Const(_TEXT),
            GoKind.SLICE.value: ir.Choice(are_bytes, Const(_TEXT), Const(_OTHER)),
            None: ir.Choice(_is_integer(kind), Const(_NUMBER), Const(_OTHER)),
        }
        return by_tag(kind, classes)

    cases = {
        0: _NIL,
        _TEXT: Alternative("a string", TextRun(start, checked_length(length))),
        _NUMBER: Alternative("an integer", whole.computed(c_types.LONG, _signed_integer_in(whole))),
        None: Alternative("another value"),
    }
    tag = ir.let(_descriptor(whole), lambda type_: ir.let(_kind(type_), partial(held, type_)))
    return Alternatives(ir.Choice(_word(whole), tag, Const(0)), cases)


def _copy_interface(whole: Object, bounds: Bounds, room: int) -> Capture:
    first, data = _word(whole), _word(whole, 8)
    absent = next((word.absent for word in (first, data) if isinstance(word, ir.Unknown)), None)
    capture = go_interfaces.capture(_types(whole.type), _descriptor(whole), data, bounds, room)
    return capture._replace(absent=absent)


def _interface_equals(whole: Object, other: Object | bytes) -> Value | None:
    """As in Go, values of two types differ. But a number equals any type of integer."""
    if (is_nil := _equals_nil(whole, other)) or isinstance(other, bytes):
        return is_nil
    if other.type.go_kind == GoKind.INTERFACE:
        return ir.let(_descriptor(whole), lambda type_: _same_values(whole, other, type_))
    if other.type.kind != "int":
        return None
    is_equal = binary("==", _integer_in(whole), number(other))
    test = ir.Choice(ir.let(_kind(_descriptor(whole)), _is_integer), is_equal, Const(0))
    return ir.Choice(_word(whole), test, Const(0))


def _same_values(one: Object, other: Object, type_: Value) -> Value:
    def by_contents(kind: Value) -> Value:
        are_equal = binary("==", _integer_in(one), _integer_in(other))
        deep = ir.Choice(binary("==", kind, GoKind.POINTER.value), Const(0), _DEEP)
        return ir.Choice(_is_integer(kind), are_equal, deep)

    is_same = binary("==", _word(one, 8), _word(other, 8))
    values = ir.Choice(is_same, Const(1), ir.let(_kind(type_), by_contents))
    same_type = ir.Choice(type_, values, Const(1))
    return ir.Choice(binary("==", type_, _descriptor(other)), same_type, Const(0))


def _interface_member(whole: Object, name: str) -> Object | None:
    """`type` is the name of the dynamic type. Any other name is a field of the value."""
    types = _types(whole.type)
    assert whole.type.info
    if name == "type":
        shown = whole.type.once("name", partial(_type_of_name, whole.type))
        return whole.computed(shown, _tag(whole))
    known, holders = {"type"}, defaultdict(list)
    for spelt, type_ in types.implementers(whole.type.name):
        inner = types.element(type_) if type_.kind == GoKind.POINTER else type_
        is_in_memory = inner is not type_ or not type_.is_direct
        fields = types.fields(inner) if inner and inner.kind == GoKind.STRUCT else []
        known.update(field.name for field in fields)
        for field in fields:
            if field.name == name and field.type and is_in_memory:
                holders[field.type].append((spelt.removeprefix("*"), type_.tag, field.offset))
    # Where the field's type differs between them, the commonest is taken.
    alike = max(holders.values(), key=len, default=[])
    entries = (e for spelt, _, _ in alike for e in whole.type.info.exactly("types", spelt))
    members = (type_at(entry, whole.type.info).member(name) for entry in entries)
    if (member := next(filter(None, members), None)) is None:
        what = f"no type that is used as {whole.type} has a member {name!r}"
        cast = "x.type; a field, as in err.Path; or a cast, as in ((main.T *)x.data).Name"
        raise ResolveError(what, remedy=suggest(name, known, cast))
    offsets: _ByTag = {ir.const(tag).value: Const(offset) for _, tag, offset in alike}
    offset = by_tag(_tag(whole), {**offsets, None: _ANOTHER_TYPE})
    return in_memory(whole, member.type, binary("+", _word(whole, 8), offset))


def _type_of_name(interface: SourceType) -> SourceType:
    made = SourceType("opaque", _TYPE_NAME, 8)
    made.language, made.tag, made.info = "go", _TYPE_NAME, interface.info
    return made


def _type_name(tag: Object) -> Contents:
    types = _types(tag.type)

    def name(value: int | None) -> str | None:
        found = types.tagged(value) if value else None
        return NIL if value == 0 else found and Identifier(found.name)

    return Converted(overlaid(tag, _WORD), name)


def _type_name_equals(tag: Object, other: Object | bytes) -> Value | None:
    types = _types(tag.type)
    if (is_nil := _equals_nil(tag, other)) or not isinstance(other, bytes):
        return is_nil
    if not (named := types.named(text.decode(other))):
        cause = "no interface in the program can hold one"
        remedy = "the name that %T prints, such as *fs.PathError"
        raise ResolveError(f"there is no type {text.decode(other)!r}", cause, remedy)
    return _is_among(_word(tag), (each.tag for each in named))


def _with_message(error: SourceType) -> list[GoType]:
    types, found = _types(error), []
    for pointer in (each for name in _WITH_MESSAGE for each in types.named(name)):
        inner = types.element(pointer)
        first = types.fields(inner)[:1] if inner and inner.kind == GoKind.STRUCT else []
        if first and first[0].type and first[0].type.kind == GoKind.STRING:
            found.append(pointer)
    return found


def _types(type_: SourceType) -> GoTypes:
    types = type_.info and type_.info.go_types()
    assert types, "without them, an interface has another view"
    return types


def _word(whole: Object, offset: int = 0) -> Value:
    return number(overlaid(whole, _WORD, offset))


def _descriptor(interface: Object) -> Value:
    """Return the address of the dynamic type, or 0. One with methods has that in its table."""
    first = _word(interface)
    return type_in_table(first) if interface.type.tag == "runtime.iface" else first


def _tag(interface: Object) -> Value:
    return ir.let(_descriptor(interface), lambda it: ir.Choice(it, type_tag(it), Const(0)))


def _kind(descriptor: Value) -> Value:
    stated = Load(binary("+", descriptor, go_types.KIND_AT), 1, True)
    return binary("&", stated, go_types.KIND_MASK)


def _is_integer(kind: Value) -> Value:
    return binary("<=", binary("-", kind, GoKind.INT.value), GoKind.UINTPTR - GoKind.INT)


def _integer_in(interface: Object) -> Value:
    def read(type_: Value) -> Value:
        data, is_signed = _word(interface, 8), binary("<=", _kind(type_), GoKind.INT64.value)
        widths: _ByTag = {
            size: ir.Choice(is_signed, Load(data, size, True, True), Load(data, size, True))
            for size in (1, 2, 4)
        }
        size = Load(binary("+", type_, go_types.SIZE_AT), 8, True)
        return by_tag(size, {8: Load(data, 8, True), **widths})

    return ir.let(_descriptor(interface), read)


def _signed_integer_in(interface: Object) -> Value:
    def fitting(value: Value) -> Value:
        is_signed = binary("<=", _kind(_descriptor(interface)), GoKind.INT64.value)
        return ir.Choice(binary(">>", value, 63), ir.Choice(is_signed, value, _TOO_GREAT), value)

    return ir.let(_integer_in(interface), fitting)


def _is_among(value: Value, choices: Iterable[int]) -> Value:
    def test(held: Value) -> Value:
        matches = [Const(0), *(binary("==", held, choice) for choice in choices)]
        return binary("!=", reduce(partial(binary, "|"), matches), 0)

    return ir.let(value, test)


_VIEWS: dict[int | str, TypeView] = {
    GoKind.STRING: TypeView(_string),
    GoKind.SLICE: TypeView(_slice, equals=_equals_nil),
    GoKind.COMPLEX64: TypeView(_complex),
    GoKind.COMPLEX128: TypeView(_complex),
    GoKind.MAP: TypeView(_only_address, is_for_members=False, length=_count),
    GoKind.CHAN: TypeView(_only_address, is_for_members=False, length=_count),
    GoKind.FUNC: TypeView(_function),
    GoKind.INTERFACE: TypeView(
        _interface,
        is_dynamic=True,
        copy=_copy_interface,
        equals=_interface_equals,
        member=_interface_member,
    ),
    _RESULTS: TypeView(_results),
    _TYPE_NAME: TypeView(_type_name, equals=_type_name_equals),
}
