"""The formats that may follow a value, as in `n:u32` or `p:string`. Each is a row of FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import CString, Source, Value, Words, binary, extend
from bpfload.lang.locations import Captured, InMemory, Literal
from bpfload.lang.missing import Absent, Unavailable
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import STRING, SourceType, integer

# The word at a symbol or a raw offset, whose true type only a format or a cast can tell.
UNTYPED, RAW_MEMORY = SourceType("int", "x64", 8), SourceType("int", "x64", 8)
UNTYPED.is_hex = RAW_MEMORY.is_hex = True

# A format takes an object, its own syntax, and the value of its [LENGTH].
Format = Callable[[Object, Formatted, Value | None], Object]
_BITS = re.compile(r"b(\d+)@(\d+)/(8|16|32|64)")
_EVERY = "u8 to u64, s8 to s64, x8 to x64, string, ustring or bWIDTH@OFFSET/CONTAINER"


def format_of(syntax: Formatted) -> Format:
    """Find a format, or refuse it. That needs no site."""
    name = syntax.format
    if syntax.length is not None and name not in TAKE_LENGTH:
        raise syntax.span.marking(UsageError(f"the format {name!r} takes no length"))
    if bits := _BITS.fullmatch(name):
        width, offset, container = map(int, bits.groups())
        if not 0 < width <= container - offset:
            cause = "the bits do not lie within their container"
            raise syntax.span.marking(UsageError(f"bad format {name!r}", cause))
        return partial(_bits, width, offset, container)
    if name not in FORMATS:
        remedy = suggest(name, FORMATS, _EVERY)
        raise syntax.span.marking(UsageError(f"unknown type {name!r}", remedy=remedy))
    return FORMATS[name]


def is_text(type_: SourceType) -> bool:
    """Say whether a value of this type is text without being asked to be."""
    holds_characters = type_.kind in ("pointer", "array") and type_.target.is_char
    return holds_characters or type_.kind == "string" or _is_rust_text(type_)


def as_text(found: Object) -> Object:
    if isinstance(found.place, Captured):
        return found
    try:
        return found.at(STRING, Captured(_text(found)))
    except Unavailable as lack:
        return found.at(STRING, lack.absent)


def _string(found: Object, syntax: Formatted, length: Value | None) -> Object:
    type_ = found.type
    holds_address = type_.kind == "pointer" or (type_.kind, type_.size) == ("int", 8)
    if not (holds_address or type_.kind == "array" or is_text(type_)):
        cause = f"it is {type_}, not a pointer or array"
        raise ResolveError(f"cannot fetch {syntax.operand} as a string", cause)
    return as_text(found._replace(user=found.user or syntax.format == "ustring"))


def _integer(found: Object, syntax: Formatted, length: Value | None) -> Object:
    letter, bits = syntax.format[0], syntax.format[1:]
    size = int(bits) // 8 if bits else found.type.size
    if size not in (1, 2, 4, 8):
        cause = f"{found.type} has {size} bytes"
        raise ResolveError(f"cannot fetch {syntax}", cause, f":{letter}64")
    type_ = integer(size, letter == "s", is_hex=letter == "x")
    return _converted(found, type_, lambda value: extend(value, 8 * size, type_.signed))


def _bits(width: int, offset: int, container: int, found: Object, *_: object) -> Object:
    type_ = integer(container // 8)
    return _converted(found, type_, lambda value: extend(binary(">>", value, offset), width, False))


def _converted(found: Object, type_: SourceType, convert: Callable[[Value], Value]) -> Object:
    """Convert a number as C would. Anything else gives its first bytes."""
    if found.type in (UNTYPED, RAW_MEMORY) or not found.type.is_scalar:
        found = found._replace(type=type_, doubt="" if found.type is UNTYPED else found.doubt)
    try:
        return found.computed(type_, convert(access.scalar(found)))
    except Unavailable as lack:
        return found.at(type_, lack.absent)


def _text(found: Object) -> Source:
    type_, user, length = found.type, found.user, None
    if _is_rust_text(type_):
        pointer, count = (access.member_named(found, name) for name in ("data_ptr", "length"))
        return CString(access.scalar(pointer), user, access.scalar(count))
    if type_.kind == "array":
        length = ir.const(type_.size) if (type_.length or 0) > 1 else None
    elif type_ is not RAW_MEMORY:
        found = access.pointee(found)
    if isinstance(found.place, InMemory):
        address = binary("+", found.place.address, found.start // 8)
        return CString(address, user or found.place.user, length)
    if isinstance(found.place, Literal) and found.start >= 0:
        data = found.place.data[found.start // 8 :][: length.value if length else None]
        data = data[: access.MAX_ASSEMBLED - 1].partition(b"\0")[0] + b"\0"
        words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
        return _terminated(*map(ir.const, words))
    if length and isinstance(whole := access.whole(found), Words):
        return _terminated(*whole.words, ir.Const(0))
    raise Unavailable(*(found.place if isinstance(found.place, Absent) else Absent()))


def _terminated(*words: Value) -> Words:
    return Words(words, 8 * len(words), is_text=True)


def _is_rust_text(type_: SourceType) -> bool:
    return type_.kind == "struct" and type_.name in ("&str", "&mut str")


FORMATS: dict[str, Format] = {
    **{letter + bits: _integer for letter in "usx" for bits in ("", "8", "16", "32", "64")},
    "string": _string,
    "ustring": _string,
}
TAKE_LENGTH: tuple[str, ...] = ()
