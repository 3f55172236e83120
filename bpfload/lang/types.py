"""The one model of types. DWARF, BTF and tracefs each have an adapter to it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.formats.abi.constants import ConstantSet
    from bpfload.formats.dwarf.index import DebugInfo

Kind = Literal[
    "void", "int", "bool", "enum", "float", "pointer", "string", "array", "struct", "union",
    "opaque",  # known by name only: a function, an undefined struct, a pointer to member
]  # fmt: skip
ByteOrder = Literal["little", "big"]
T = TypeVar("T")

MAX_DEPTH = 64  # of types within each other
POINTER_SIZE = 8
COUNT_SIZE, IS_CUT = 2, 1 << 15  # of the number in front of a counted string, and a bit in it
# The structs that say by their tags and sizes how they are read.
_READINGS = {
    ("in_addr", 4): "ip", ("in6_addr", 16): "ip", ("sockaddr", 16): "sockaddr",
    ("sockaddr_unsized", 2): "sockaddr", ("sockaddr_in", 16): "sockaddr",
    ("sockaddr_in6", 28): "sockaddr", ("sockaddr_inet", 28): "sockaddr",
    ("sockaddr_un", 110): "sockaddr", ("sockaddr_storage", 128): "sockaddr",
    ("__kernel_sockaddr_storage", 128): "sockaddr",
}  # fmt: skip


class Member(NamedTuple):
    name: str  # empty for an anonymous struct or union
    type: SourceType
    bit_offset: int | None  # None for a virtual base class, whose place varies
    bit_size: int = 0  # 0 unless it is a bitfield
    is_base: bool = False  # a C++ base class or a Go embedded field, named after its type
    vtable_slot: int = 0  # a virtual base's offset lies so many bytes before the vtable's start

    @property
    def is_empty_base(self) -> bool:
        """Whether it is a base class without data, which is not worth showing."""
        inner = self.type.members
        return self.is_base and self.type.size == 1 and all(each.is_empty_base for each in inner)

    def within(self, outer: Member) -> Member:
        """Return this member of `outer`, placed from the start of what holds that."""
        if self.bit_offset is None or outer.bit_offset is None:
            return self._replace(bit_offset=None)
        return self._replace(bit_offset=outer.bit_offset + self.bit_offset)


class Variants(NamedTuple):
    """The alternatives of a Rust enum, each a struct that lies over the whole."""

    tag: Member | None  # None if there is only one
    by_tag: Mapping[int | None, Member]  # under None is the one for every other value


class SourceType:
    """Typedefs and qualifiers survive only in `name`, which is the source's spelling.

    An adapter reads the first seven of these from its file when they are first used.
    """

    target: SourceType  # what a pointer points to, or an array holds; else VOID
    members: Sequence[Member] = ()
    constants: Mapping[str, int] = {}  # an enum's values by name, as its description spells them
    variants: Variants | None = None
    arguments: Sequence[SourceType | int] = ()  # of its template, or its generic parameters
    scopes: tuple[str, ...] = ()  # the namespaces and classes around it, outermost first
    language = ""  # "rust" or "go"; C and C++ share types, and so have no name here
    go_kind = 0  # as package reflect numbers it
    info: DebugInfo | None = None  # that describes it
    is_char = False  # plain `char`, which holds text
    is_hex = False  # the user asked for :x32 or the like
    is_duration = False  # a number of nanoseconds
    is_reference = False  # a C++ reference: a pointer that is followed without being asked
    is_user = False  # a kernel pointer tagged __user
    is_vector = False  # an array that the processor holds in one register
    is_plain = True  # a struct that is passed and returned as C would
    is_by_address = False  # a C++ class that calls pass and return by its address
    length: int | None = None  # of an array; None if it is flexible
    tag = ""  # the name beneath any typedefs, without `struct` or the like
    byte_order: ByteOrder = sys.byteorder
    is_counted = False  # a string that starts with the number of its bytes, and may hold NULs
    encoding = ""  # of such a string, if that is not UTF-8
    is_asked = False  # its `reading` is the user's format, and so holds beyond text output
    label: Callable[[int], str] | None = None  # gives a number's text, for the reading cgroup
    names: ConstantSet | None = None  # of its values or bits, for the readings names and errno
    note: Member | None = None  # what text shows in its place; that was captured behind it
    decode: Callable[[bytes], Any] | None = None  # of what `capturing` has laid out
    has_code = False  # the address of a function is in that

    def __init__(self, kind: Kind, name: str, size: int = 0, signed: bool = False) -> None:
        self.kind, self.name, self.size, self.signed = kind, name, size, signed
        self._memo: dict[str, Any] = {}

    @cached_property
    def reading(self) -> str:
        """How people read it: ip, host, sockaddr, symbol, names, errno, bytes, noted, raw or ""."""
        return _READINGS.get((self.tag, self.size), "") if self.is_composite else ""

    @cached_property
    def enumerators(self) -> Mapping[int, str]:
        """The first name of each value. A producer may spell one with the other sign."""
        modulus = 1 << 8 * min(self.size, 16)
        low = -(modulus // 2) if self.signed else 0
        names: dict[int, str] = {}
        for name, value in self.constants.items():
            names.setdefault((value - low) % modulus + low, name)
        return names

    @cached_property
    def template(self) -> str:
        """Its whole name without arguments, and without the namespaces that version a library."""
        scopes = (scope for scope in self.scopes if not scope.startswith("__"))
        return "::".join([*scopes, self.tag.partition("<")[0]])

    @property
    def is_scalar(self) -> bool:
        """Whether it fits a register as one number. A float is its bits."""
        return self.kind in ("int", "bool", "enum", "float", "pointer") and 0 < self.size <= 8

    @property
    def is_integer(self) -> bool:
        return self.is_scalar and self.kind != "float"

    @property
    def is_text(self) -> bool:
        return self.kind == "string" or (self.kind == "array" and self.target.is_char)

    @property
    def is_composite(self) -> bool:
        return self.kind in ("struct", "union")

    @property
    def is_flexible(self) -> bool:
        return self.kind == "array" and not self.length

    def completed(self) -> SourceType:
        """Return the definition of a class that is only declared here. That may take seconds."""
        return self

    def once(self, key: str, make: Callable[[], T]) -> T:
        """Return what `make` derives from this type. It is kept here, to go when the type goes."""
        if key not in self._memo:
            self._memo[key] = make()
        made: T = self._memo[key]
        return made

    def member(self, name: str) -> Member | None:
        """Find the nearest of the visible members that has this name."""
        named = self.once("members", lambda: {m.name: m for m in [*self.visible_members()][::-1]})
        return named.get(name)

    def visible_members(self) -> Iterator[Member]:
        """Every member that a name can reach, nearest first, placed from this type's start."""
        pending = [Member("", self, 0)]
        for outer in pending:
            for member in (each.within(outer) for each in outer.type.members):
                if member.name:
                    yield member
                if (member.is_base or not member.name) and len(pending) < MAX_DEPTH**2:
                    pending.append(member)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


VOID = SourceType.target = SourceType("void", "void")
STRING, COUNTED_STRING = SourceType("string", "string"), SourceType("string", "string")
BYTES, STRINGS = SourceType("string", "bytes"), SourceType("string", "strings")
STRINGS.reading, STRINGS.is_counted = "strings", True
BYTES.reading, BYTES.is_counted, COUNTED_STRING.is_counted = "bytes", True, True
FUNCTION = SourceType("opaque", "function")
# The word at a symbol or a raw offset, whose true type only a format or a cast can tell.
UNTYPED, RAW_MEMORY = SourceType("int", "x64", 8), SourceType("int", "x64", 8)
UNTYPED.is_hex = RAW_MEMORY.is_hex = True


def integer(
    size: int,
    signed: bool = False,
    *,
    name: str = "",
    is_hex: bool = False,
    byte_order: ByteOrder = sys.byteorder,
) -> SourceType:
    """Return an integer type, named like `u32` unless `name` gives its spelling in C."""
    letter = "x" if is_hex else "s" if signed else "u"
    return _integer(name or f"{letter}{8 * size}", size, bool(signed), is_hex, byte_order)


@cache
def _integer(name: str, size: int, signed: bool, is_hex: bool, byte_order: ByteOrder) -> SourceType:
    made = SourceType("int", name, size, signed)
    made.is_hex, made.is_char, made.byte_order = is_hex, name == "char", byte_order
    return made


CHAR = integer(1, signed=True, name="char")
DURATION = SourceType("int", "s64", 8, signed=True)
DURATION.is_duration = True


def pointer_to(target: SourceType) -> SourceType:
    name = target.name + ("*" if target.name.endswith("*") else " *")
    made = SourceType("pointer", name, POINTER_SIZE)
    made.target, made.reading = target, "symbol" if target is FUNCTION else ""
    return target.once("*", lambda: made)


def array_of(element: SourceType, length: int | None) -> SourceType:
    """Return the type of `length` elements, or of a flexible array if that is None."""
    brackets = "[]" if length is None else f"[{length}]"
    is_nested = element.kind == "array"
    name = element.name.replace("[", brackets + "[", 1) if is_nested else element.name + brackets
    made = SourceType("array", name, (length or 0) * element.size)
    made.target, made.length = element, length
    return element.once(brackets, lambda: made)


def struct_of(name: str, members: Sequence[Member], size: int) -> SourceType:
    made = SourceType("struct", name, size)
    made.members = members
    return made


def read_as(
    type_: SourceType, reading: str, names: ConstantSet | None = None, *, is_asked: bool = True
) -> SourceType:
    """Return a type that is laid out like this one, and that people read in another way."""
    made = copy(type_)
    made.reading, made.names, made.is_asked, made._memo = reading, names, is_asked, {}
    return made


def raw(type_: SourceType, depth: int = 0) -> SourceType:
    """Return the same type, with no part that is read as anything but numbers or characters."""

    def make() -> SourceType:
        made = read_as(type_, "raw")
        made.kind = "int" if type_.kind == "enum" else type_.kind
        made.members = [m._replace(type=raw(m.type, depth + 1)) for m in type_.members]
        if type_.kind == "array":
            made.target = raw(type_.target, depth + 1)
        return made

    return type_ if type_.is_text or depth > MAX_DEPTH else type_.once("raw", make)


@cache
def counted_text(encoding: str) -> SourceType:
    """Return the type of a text with a length: "bytes", that of a codec, or "" for UTF-8."""
    if encoding in ("", "bytes"):
        return BYTES if encoding else COUNTED_STRING
    made = read_as(COUNTED_STRING, "encoded")
    made.encoding = encoding
    return made


def holds_code(type_: SourceType) -> bool:
    """Say whether the address of a function is among its parts."""
    parts = (part.type for part in leaves(type_))
    return type_.once("code", lambda: any(t.reading == "symbol" or t.has_code for t in parts))


def leaves(type_: SourceType, most: int = 4096) -> Iterator[Member]:
    """Every part that holds data and has no parts itself, or what remains after `most` steps."""
    pending = [Member("", type_, 0)]
    for part in pending:
        whole, start = part.type, part.bit_offset
        count = (whole.length or 0) if whole.kind == "array" else len(whole.members)
        if (
            start is None
            or whole.kind not in ("array", "struct", "union")
            or len(pending) + count > most
        ):
            yield part
        elif whole.kind == "array":
            pending += [
                Member("", whole.target, start + 8 * n * whole.target.size) for n in range(count)
            ]
        elif whole.variants or (whole.size > 1 and not count):
            yield part
        else:
            pending += [member.within(part) for member in whole.members]
