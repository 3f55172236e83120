"""The formats that may follow a value, as in `n:u32` or `p:string`. Each is a row of FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.formats.abi.constants import constants
from bpfload.lang import access, buffers, named_numbers, network
from bpfload.lang.access import Object
from bpfload.lang.ir import Value, binary, extend
from bpfload.lang.locations import Captured
from bpfload.lang.missing import Unavailable
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import RAW_MEMORY, UNTYPED, SourceType, integer, raw

# A format takes an object, its own syntax, the value of its [LENGTH], and the architecture's name.
Format = Callable[[Object, Formatted, Value | None, str], Object]
_BITS = re.compile(r"b(\d+)@(\d+)/(8|16|32|64)")
_EVERY = (
    "u8 to u64, s8 to s64, x8 to x64, string, ustring, strings, bytes, ip, port, sockaddr, errno,"
    " symbol, syscall, flags, pyobject, raw, a set such as open_flags, or"
    " bWIDTH@OFFSET/CONTAINER"
)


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
    if name in FORMATS:
        return FORMATS[name]
    sets = constants("x86_64")  # every architecture has the same ones
    if name not in sets:
        remedy = suggest(name, (*FORMATS, *sets), _EVERY)
        raise syntax.span.marking(UsageError(f"unknown type {name!r}", remedy=remedy))
    return named_numbers.of_set


def _integer(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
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


def _pyobject(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    from bpfload.lang.views.python import pyobject

    return pyobject(found, syntax)


def _raw(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    return found if isinstance(found.place, Captured) else found._replace(type=raw(found.type))


FORMATS: dict[str, Format] = {
    **{letter + bits: _integer for letter in "usx" for bits in ("", "8", "16", "32", "64")},
    "string": buffers.string,
    "ustring": buffers.string,
    "strings": buffers.strings,
    "bytes": buffers.raw_bytes,
    "ip": network.ip,
    "port": network.port,
    "sockaddr": network.sockaddr,
    "errno": named_numbers.errno,
    "flags": named_numbers.flags,
    "symbol": named_numbers.symbol,
    "syscall": named_numbers.system_call,
    "pyobject": _pyobject,
    "raw": _raw,
}
TAKE_LENGTH = ("string", "ustring", "strings", "bytes", "ip", "sockaddr")
