"""The view of a `PyObject *`.

The probed file may be an extension that serves several versions of CPython, so the version is told
at each hit: `type.__basicsize__` differs in each. In one that is not known, only types are named.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bpfload.errors import ResolveError
from bpfload.formats.cpython.layout import NO_MEMBER, CPythonLayout
from bpfload.formats.cpython.versions import LAYOUTS
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Choice, Const, Value, binary
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import CHAR, Member, SourceType, integer, pointer_to, struct_of
from bpfload.lang.values import Cut, CutBytes
from bpfload.lang.views.contents import (
    Alternative,
    Alternatives,
    Contents,
    Converted,
    Elements,
    TextRun,
    TypeView,
    address,
    by_tag,
    checked,
    checked_length,
    in_memory,
    number,
)

_COMMON = LAYOUTS[min(LAYOUTS)]  # for the header and the type's name, which no version has moved
_IS_HEAP_TYPE, _IS_METATYPE = 1 << 9, 1 << 31
_DIGIT_BITS, _DIGIT_SIZE = 30, 4
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the size of a character
_LONG, _TEXT = integer(8, signed=True, name="long"), pointer_to(CHAR)
_BOOL, _DOUBLE = SourceType("bool", "bool", 1), SourceType("float", "double", 8)

_TYPE = struct_of("PyTypeObject", [Member("tp_name", _TEXT, 8 * _COMMON.type_name)], 32)
_HEADER = [Member("ob_refcnt", _LONG, 0), Member("ob_type", pointer_to(_TYPE), 64)]
_OBJECT = struct_of("PyObject", _HEADER, 16)
_OBJECT.tag = "_object"


def view_of(type_: SourceType) -> TypeView | None:
    if type_.kind != "pointer":
        return _KINDS.get(type_)
    # PyPy's, and a free-threaded CPython's, have more in front of the type.
    kind = type_.target.member("ob_type")
    is_known = kind and kind.bit_offset == 8 * _COMMON.object_type
    return TypeView(_object, is_for_members=False) if is_known else None


def pyobject(found: Object, syntax: Formatted) -> Object:
    """The format that takes an address for a `PyObject *`."""
    if not (found.type.is_integer and found.type.size == 8):
        raise ResolveError(f"cannot fetch {syntax}", f"{found.type} is not an address")
    return found._replace(type=pointer_to(_OBJECT), user=True)


def _object(pointer: Object) -> Contents:
    start = number(pointer)

    def held(name: str) -> Alternative:
        return Alternative(name, in_memory(pointer, _TYPES[name], start))

    name = in_memory(pointer, _TEXT, binary("+", _type_of(start), _COMMON.type_name))
    value = binary("+", start, _COMMON.float_value)
    cases = [
        Alternative("NULL", is_false=True),
        Alternative("type", name, is_tagged=True),
        Alternative("None"),
        held("list"),
        held("tuple"),
        held("int"),
        Alternative("bool", pointer.computed(_BOOL, binary("!=", _digit_count(start), 0))),
        Alternative("float", in_memory(pointer, _DOUBLE, value)),
        held("str"),
        held("bytes"),
    ]
    names = ["NoneType" if case.name == "None" else case.name for case in cases]
    tag = ir.let(start, lambda at: Choice(at, _kind(at, names), Const(0)))
    return Alternatives(tag, dict(enumerate(cases)))


def _kind(start: Value, names: list[str]) -> Value:
    """The place of its type among the names; 1 for a subclass, or for any other type."""
    other = Const(1)

    def built_in(type_: Value) -> Value:
        name = _word(type_, _COMMON.type_name)

        def named(word: Value) -> Value:
            found: Value = other
            for at, spelt in list(enumerate(names))[2:]:
                wanted = spelt.encode() + b"\0"
                head = ir.extend(word, 8 * len(wanted), False)
                is_it = binary("==", head, int.from_bytes(wanted[:8], "little"))
                if wanted[8:]:
                    is_it = Choice(is_it, binary("==", _load(name, 8, 1), 0), Const(0))
                found = Choice(is_it, Const(at), found)
            return found

        return ir.let(_word(name), named)

    def of_type(type_: Value) -> Value:
        is_known = {layout.type_size: Const(1) for layout in LAYOUTS.values()}
        is_class = binary("&", _word(type_, _COMMON.type_flags), _IS_HEAP_TYPE)
        known = by_tag(_version(type_), {**is_known, None: Const(0)})
        return Choice(is_class, other, Choice(known, built_in(type_), other))

    def is_alive(_: Value) -> Value:
        # Where the count was, a freed object has zero, or the address of the next free block.
        return ir.let(_word(start), lambda n: Choice(binary("&", n, 0x7FFF << 33), Const(0), n))

    def is_type(type_: Value) -> Value:
        return binary("&", _word(_type_of(type_), _COMMON.type_flags), _IS_METATYPE)

    return ir.let(checked(_type_of(start), is_alive, is_type), of_type)


def _int(found: Object) -> Contents:
    """One that has more than 63 bits is shown, but cannot be computed with."""
    start, count = address(found), _digit_count(address(found))
    digits = binary("+", start, _COMMON.int_digits)

    def digit(n: int, size: Value) -> Value:
        return Choice(binary(">", size, n), _load(digits, _DIGIT_SIZE * n, _DIGIT_SIZE), Const(0))

    def small(size: Value) -> Value:
        low, middle, high = (binary("<<", digit(n, size), _DIGIT_BITS * n) for n in range(3))
        return binary("|", binary("|", low, middle), high)

    def fits(size: Value) -> Value:
        return Choice(binary(">", size, 3), Const(0), binary("<", digit(2, size), 8))

    def signed(held: Value) -> Value:
        size = ir.let(_magnitude(held), small)
        return binary("*", size, Choice(binary("s<", held, 0), Const(-1), Const(1)))

    def kind(held: Value) -> Value:
        big = Choice(binary("s<", held, 0), Const(-1), Const(1))
        return Choice(ir.let(_magnitude(held), fits), Const(0), big)

    run = TextRun(
        digits, binary("*", checked_length(ir.let(count, _magnitude)), _DIGIT_SIZE), "bytes"
    )
    cases: dict[int | None, Alternative] = {
        sign: Alternative("int", Converted(run, partial(_big, sign))) for sign in (1, -1)
    }
    cases[0] = Alternative("int", found.computed(_LONG, ir.let(count, signed)))
    return Alternatives(ir.let(count, kind), cases)


def _big(sign: int, digits: bytes) -> object:
    if isinstance(digits, CutBytes):
        return Cut("")
    starts = range(0, len(digits), _DIGIT_SIZE)
    values = (int.from_bytes(digits[at : at + _DIGIT_SIZE], "little") for at in starts)
    return sign * sum(value << _DIGIT_BITS * n for n, value in enumerate(values))


def _digit_count(start: Value) -> Value:
    """Negative for a negative number. From 3.12 on, the sign is in the two lowest bits."""

    def of(word: Value) -> Value:
        tagged = binary("*", binary(">>", word, 3), binary("-", Const(1), binary("&", word, 3)))
        return Choice(_by_version(start, lambda v: v.int_tag != NO_MEMBER), tagged, word)

    return ir.let(_word(start, _COMMON.object_size), of)


def _magnitude(value: Value) -> Value:
    return Choice(binary("s<", value, 0), binary("-", Const(0), value), value)


def _str(found: Object) -> Contents:
    """Its characters all have one size, of one, two or four bytes."""
    start = address(found)
    state, length = _load(start, _COMMON.str_state, 4), _length(start, _COMMON.str_length)
    plain = binary("+", start, _by_version(start, lambda v: v.str_ascii_data))
    other = binary("+", start, _by_version(start, lambda v: v.str_compact_data))
    cases: dict[int | None, Alternative] = {0: Alternative("str", TextRun(plain, length))}
    for size, encoding in _ENCODINGS.items():
        cases[size] = Alternative("str", TextRun(other, binary("*", length, size), encoding))

    def kind(held: Value) -> Value:
        size = binary("&", binary(">>", held, _COMMON.str_kind_shift), 7)
        return Choice(binary("&", held, _COMMON.str_ascii_mask), Const(0), size)

    # Only a subclass's, and one that a deprecated function is still making, are not compact.
    is_compact = partial(binary, "&", right=_COMMON.str_compact_mask)
    return Alternatives(ir.let(checked(state, is_compact), kind), cases)


def _bytes(found: Object) -> Contents:
    start = address(found)
    return TextRun(binary("+", start, _COMMON.bytes_data), _length(start), "bytes")


def _list(found: Object) -> Contents:
    start = address(found)
    # The capacity follows the pointer. While the list is sorted, that is -1 and it seems empty.
    capacity = checked_length(_word(start, _COMMON.list_items + 8))
    length = checked_length(_word(start, _COMMON.object_size), capacity)
    return Elements(pointer_to(_OBJECT), _word(start, _COMMON.list_items), length)


def _tuple(found: Object) -> Contents:
    start = address(found)
    items = binary("+", start, _by_version(start, lambda v: v.tuple_items))
    return Elements(pointer_to(_OBJECT), items, _length(start))


def _by_version(start: Value, field: Callable[[CPythonLayout], int]) -> Value:
    """A fact of the CPython that has the object of a built-in type at this address."""
    *older, newest = LAYOUTS.values()
    values = {v.type_size: Const(int(field(v))) for v in older if field(v) != field(newest)}
    return by_tag(_version(_type_of(start)), {**values, None: Const(int(field(newest)))})


def _version(type_: Value) -> Value:
    return _word(_type_of(type_), _COMMON.type_basic_size)


def _type_of(start: Value) -> Value:
    return _word(start, _COMMON.object_type)


def _length(start: Value, offset: int = _COMMON.object_size) -> Value:
    return checked_length(_word(start, offset))


def _word(start: Value, offset: int = 0) -> Value:
    return _load(start, offset, 8)


def _load(start: Value, offset: int, size: int) -> Value:
    return ir.Load(binary("+", start, offset), size, True)


def _type_named(name: str) -> SourceType:
    made = SourceType("struct", name, _OBJECT.size)
    made.language = "python"
    return made


_CONTENTS = {"int": _int, "str": _str, "bytes": _bytes, "list": _list, "tuple": _tuple}
_TYPES = {name: _type_named(name) for name in _CONTENTS}
_KINDS = {_TYPES[name]: TypeView(contents) for name, contents in _CONTENTS.items()}
