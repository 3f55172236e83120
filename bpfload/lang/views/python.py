"""The view of a `PyObject *`.

The probed file may be an extension that serves several versions of CPython, so the version is told
at each hit: `type.__basicsize__` differs in each. In one that is not known, only types are named.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from bpfload.errors import ResolveError
from bpfload.formats.cpython.layout import NO_MEMBER, CPythonLayout
from bpfload.formats.cpython.versions import LAYOUTS
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.decoding import decoded_text
from bpfload.lang.ir import Choice, Const, Value, binary
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import CHAR, Member, SourceType, integer, pointer_to, struct_of
from bpfload.lang.values import CutBytes, EnumVariant, Identifier
from bpfload.lang.views.contents import (
    Alternative,
    Alternatives,
    Components,
    Contents,
    Converted,
    Elements,
    Prepared,
    TextRun,
    TypeView,
    address,
    checked,
    checked_length,
    in_memory,
    is_nonzero,
    number,
)

_COMMON = LAYOUTS[min(LAYOUTS)]  # for the header and the type's name, which no version has moved
_IS_HEAP_TYPE, _IS_METATYPE = 1 << 9, 1 << 31
_DIGIT_BITS, _DIGIT_SIZE = 30, 4
_NO_COUNT = 0x7FFF << 33  # bits that an address has, and no count of references
# From NoneType on, these are the names of types.
_KINDS = ("NULL", "type", "NoneType", "list", "tuple", "int", "bool", "float", "str", "bytes")
_NULL, _OTHER, _NONE, _LIST, _TUPLE, _INT, _BOOL_KIND, _FLOAT, _STR, _BYTES = range(10)
_ENCODINGS = {0: "", 1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by `_width`
_LONG, _TEXT = integer(8, signed=True, name="long"), pointer_to(CHAR)
_BOOL, _DOUBLE = SourceType("bool", "bool", 1), SourceType("float", "double", 8)

_TYPE = struct_of("PyTypeObject", [Member("tp_name", _TEXT, 8 * _COMMON.type_name)], 32)
_HEADER = [Member("ob_refcnt", _LONG, 0), Member("ob_type", pointer_to(_TYPE), 64)]
_OBJECT = struct_of("PyObject", _HEADER, 16)
_OBJECT.tag = "_object"
# If this is a list, only its length is shown. Linux 6.1's verifier gives up on more.
_ITEM = SourceType("pointer", "PyObject *", 8)
_ITEM.target = _OBJECT


def view_of(type_: SourceType) -> TypeView | None:
    if type_.kind != "pointer":
        return _VIEWS.get(type_)
    # PyPy's, and a free-threaded CPython's, have more in front of the type.
    kind = type_.target.member("ob_type")
    is_known = kind and kind.bit_offset == 8 * _COMMON.object_type
    return (
        TypeView(_object, is_for_members=False, is_dynamic=True, shown=_shown) if is_known else None
    )


def pyobject(found: Object, syntax: Formatted) -> Object:
    """The format that takes an address for a `PyObject *`."""
    if not (found.type.is_integer and found.type.size == 8):
        raise ResolveError(f"cannot fetch {syntax}", f"{found.type} is not an address")
    return found._replace(type=pointer_to(_OBJECT), user=True)


def _object(pointer: Object) -> Contents:
    """The form for expressions, which may take any alternative by its name."""
    start = number(pointer)
    value = in_memory(pointer, _DOUBLE, binary("+", start, _COMMON.float_value))
    is_true = pointer.computed(_BOOL, binary("!=", _digit_count(start), 0))
    cases: dict[int | None, Alternative] = {
        _NULL: Alternative("NULL", is_false=True),
        _OTHER: _by_type_name(pointer, start),
        _NONE: Alternative("None"),
        **{
            _KINDS.index(name): Alternative(name, in_memory(pointer, type_, start))
            for name, type_ in _TYPES.items()
        },
        _BOOL_KIND: Alternative("bool", is_true),
        _FLOAT: Alternative("float", value),
    }
    return Alternatives(_kind(start), cases)


def _shown(pointer: Object) -> Contents:
    """All but lists are copied as one run of bytes, which `_decoded` makes sense of.

    A list's items have this code again, and older verifiers pay for each branch in each pass.
    """
    start, kind, data, size = map(ir.Local, ("the object", "its kind", "its data", "its size"))
    detail = ir.Local("its signed number of digits, or the width of a character")

    def step(kinds: tuple[int, ...], *settings: tuple[ir.Local, Value]) -> ir.Statement:
        is_it = binary("&", binary(">>", Const(sum(1 << each for each in kinds)), kind), 1)
        return ir.If(is_it, _KINDS[kinds[0]], tuple(ir.Assign(*each) for each in settings))

    found, digits = in_memory(pointer, _OBJECT, start), _digits(start, detail)
    run, items, fixed = _bytes(found), _list(found), _tuple(found)
    length = binary("*", _length(start, _COMMON.str_length), binary("+", detail, _equal(detail, 0)))
    steps = (
        ir.Assign(start, number(pointer)),
        ir.Assign(kind, _kind(start)),
        ir.Assign(data, binary("+", start, _COMMON.float_value)),
        ir.Assign(size, binary("*", _equal(kind, _FLOAT), _DOUBLE.size)),
        ir.Assign(detail, Const(0)),
        step(
            (_INT, _BOOL_KIND),
            (detail, _digit_count(start)),
            (data, digits.address),
            (size, digits.length),
        ),
        step((_BYTES,), (data, run.address), (size, run.length)),
        step((_LIST,), (data, items.address), (size, items.length)),
        step((_TUPLE,), (data, fixed.address), (size, fixed.length)),
        step((_STR,), (detail, _width(start)), (data, _characters(start, detail)), (size, length)),
    )
    header = pointer.computed(_LONG, binary("|", binary("<<", detail, 8), kind))
    listed = Elements(_ITEM, data, size, 0 if pointer.type is _ITEM else None)
    simple = Converted(Components([header, TextRun(data, size, "bytes")]), _decoded)
    cases: dict[int | None, Alternative] = {
        _OTHER: _by_type_name(pointer, start),
        _LIST: Alternative("list", listed),
        None: Alternative("value", simple),
    }
    return Prepared(steps, Alternatives(binary("-", kind, _equal(kind, _TUPLE)), cases))


def _decoded(parts: list[Any]) -> object:
    header, data = parts
    if data is None:
        return None
    detail, kind = divmod(header, 1 << 8)
    if kind in (_NULL, _NONE):
        return Identifier("NULL" if kind == _NULL else "None")
    if kind in (_INT, _BOOL_KIND):
        return _added(-1 if detail < 0 else 1, data) if kind == _INT else bool(detail)
    if kind == _FLOAT:
        return struct.unpack("d", data)[0]
    if kind == _BYTES:
        return data
    return decoded_text(data, _ENCODINGS[detail] or "ascii") if detail in _ENCODINGS else None


def _by_type_name(pointer: Object, start: Value) -> Alternative:
    name = in_memory(pointer, _TEXT, binary("+", _type_of(start), _COMMON.type_name))
    return Alternative("type", name, is_tagged=True)


def _kind(pointer: Value) -> Value:
    """The place of its type among the kinds. A subclass is of no kind but `_OTHER`."""

    def by_name(word: Value) -> Value:
        found: Value = Const(_OTHER)
        for place, name in list(enumerate(_KINDS))[_NONE:]:
            wanted = (name.encode() + b"\0")[:8]
            is_it = _equal(
                ir.extend(word, 8 * len(wanted), False), int.from_bytes(wanted, "little")
            )
            found = binary("+", found, binary("*", is_it, place - _OTHER))
        return found

    def of_type(type_: Value) -> Value:
        is_static = _equal(binary("&", _word(type_, _COMMON.type_flags), _IS_HEAP_TYPE), 0)
        is_known = _of_version(_version(type_), lambda layout: 1)
        built_in = ir.let(_word(_word(type_, _COMMON.type_name)), by_name)
        return Choice(binary("&", is_static, is_known), built_in, Const(_OTHER))

    def is_type(type_: Value) -> Value:
        return binary("&", _word(_type_of(type_), _COMMON.type_flags), _IS_METATYPE)

    def of_object(start: Value) -> Value:
        # Where the count was, a freed object has zero, or the address of the next free block.
        is_alive = ir.let(
            _word(start), lambda n: binary("*", n, _equal(binary("&", n, _NO_COUNT), 0))
        )
        type_ = checked(_type_of(start), lambda _: is_alive, is_type)
        return Choice(start, ir.let(type_, of_type), Const(_NULL))

    return ir.let(pointer, of_object)


def _int(found: Object) -> Contents:
    """One that has more than 63 bits is shown, but cannot be computed with."""
    start, count = address(found), _digit_count(address(found))
    digits = _digits(start, count)

    def digit(n: int, size: Value) -> Value:
        held = _load(digits.address, _DIGIT_SIZE * n, _DIGIT_SIZE)
        return Choice(binary(">", size, n), held, Const(0))

    def small(size: Value) -> Value:
        low, middle, high = (binary("<<", digit(n, size), _DIGIT_BITS * n) for n in range(3))
        return binary("|", binary("|", low, middle), high)

    def fits(size: Value) -> Value:
        return Choice(binary(">", size, 3), Const(0), binary("<", digit(2, size), 8))

    tag = ir.let(count, lambda n: Choice(ir.let(_magnitude(n), fits), Const(0), _sign(n)))
    value = ir.let(count, lambda n: binary("*", ir.let(_magnitude(n), small), _sign(n)))
    cases: dict[int | None, Alternative]
    cases = {sign: _whole_int(sign, digits.address, digits.length) for sign in (1, -1)}
    return Alternatives(tag, {0: Alternative("int", found.computed(_LONG, value)), **cases})


def _digits(start: Value, count: Value) -> TextRun:
    size = binary("*", checked_length(ir.let(count, _magnitude)), _DIGIT_SIZE)
    return TextRun(binary("+", start, _COMMON.int_digits), size)


def _whole_int(sign: int, digits: Value, size: Value) -> Alternative:
    return Alternative("int", Converted(TextRun(digits, size, "bytes"), partial(_added, sign)))


def _added(sign: int, digits: bytes) -> object:
    if isinstance(digits, CutBytes):  # the highest ones are lost
        return EnumVariant(type="int")
    starts = range(0, len(digits), _DIGIT_SIZE)
    values = (int.from_bytes(digits[at : at + _DIGIT_SIZE], "little") for at in starts)
    return sign * sum(value << _DIGIT_BITS * n for n, value in enumerate(values))


def _digit_count(start: Value) -> Value:
    """Negative for a negative number. From 3.12 on, the sign is in the two lowest bits."""

    def of(word: Value) -> Value:
        tagged = binary("*", binary(">>", word, 3), binary("-", Const(1), binary("&", word, 3)))
        return Choice(_by_version(start, lambda v: v.int_tag != NO_MEMBER), tagged, word)

    return ir.let(_word(start, _COMMON.object_size), of)


def _equal(value: Value, constant: int) -> Value:
    """1 or 0, without a branch."""
    return ir.let(binary("^", value, constant), lambda n: binary("^", is_nonzero(n), 1))


def _sign(value: Value) -> Value:
    return binary("|", binary("s>>", value, 63), 1)


def _magnitude(value: Value) -> Value:
    return binary("*", value, _sign(value))


def _str(found: Object) -> Contents:
    start, cases = address(found), dict[int | None, Alternative]()
    for width, encoding in _ENCODINGS.items():
        size = binary("*", _length(start, _COMMON.str_length), width or 1)
        cases[width] = Alternative("str", TextRun(_characters(start, Const(width)), size, encoding))
    return Alternatives(_width(start), cases)


def _width(start: Value) -> Value:
    """The bytes of each character of a str, or 0 if they are all ASCII."""

    def of(state: Value) -> Value:
        size = binary("&", binary(">>", state, _COMMON.str_kind_shift), 7)
        return Choice(binary("&", state, _COMMON.str_ascii_mask), Const(0), size)

    # Only a subclass's, and one that a deprecated function has made, are not compact.
    is_compact = partial(binary, "&", right=_COMMON.str_compact_mask)
    return ir.let(checked(_load(start, _COMMON.str_state, 4), is_compact), of)


def _characters(start: Value, width: Value) -> Value:
    plain = _by_version(start, lambda v: v.str_ascii_data)
    other = _by_version(start, lambda v: v.str_compact_data)
    return binary("+", start, ir.choice(width, other, plain))


def _bytes(found: Object) -> TextRun:
    start = address(found)
    return TextRun(binary("+", start, _COMMON.bytes_data), _length(start), "bytes")


def _list(found: Object) -> Elements:
    start = address(found)
    # The capacity follows the pointer. While the list is sorted, that is -1 and it seems empty.
    capacity = checked_length(_word(start, _COMMON.list_items + 8))
    length = checked_length(_word(start, _COMMON.object_size), capacity)
    return Elements(pointer_to(_OBJECT), _word(start, _COMMON.list_items), length)


def _tuple(found: Object) -> Elements:
    start = address(found)
    items = binary("+", start, _by_version(start, lambda v: v.tuple_items))
    return Elements(pointer_to(_OBJECT), items, _length(start))


def _by_version(start: Value, field: Callable[[CPythonLayout], int]) -> Value:
    """A fact of the CPython that has the object of a built-in type at this address."""
    return _of_version(_version(_type_of(start)), field)


def _of_version(version: Value, field: Callable[[CPythonLayout], int]) -> Value:
    """It is 0 in a version that is not known."""

    def selected(held: Value) -> Value:
        total: Value = Const(0)
        for layout in filter(field, LAYOUTS.values()):
            total = binary(
                "+", total, binary("*", _equal(held, layout.type_size), int(field(layout)))
            )
        return total

    return ir.let(version, selected)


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


# Lists come first, as an index of an object means an item of one.
_CONTENTS = {"list": _list, "tuple": _tuple, "int": _int, "str": _str, "bytes": _bytes}
_TYPES = {name: _type_named(name) for name in _CONTENTS}
_VIEWS = {_TYPES[name]: TypeView(contents) for name, contents in _CONTENTS.items()}
