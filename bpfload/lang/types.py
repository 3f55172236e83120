"""The type of a value in the probed source, whether DWARF or BTF described it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Literal, NamedTuple

Kind = Literal[
    "void", "int", "bool", "enum", "float", "pointer", "string", "array", "struct", "union",
    "opaque",  # known by name only: a function, an undefined struct, a pointer to member
]  # fmt: skip

MAX_DEPTH = 64  # of types within each other
POINTER_SIZE = 8


class Member(NamedTuple):
    name: str  # empty for an anonymous struct or union
    type: SourceType
    bit_offset: int | None  # None for a virtual base class, whose place varies
    bit_size: int = 0  # 0 unless it is a bitfield
    is_base: bool = False  # a C++ base class, named after its type


class Variants(NamedTuple):
    """The alternatives of a Rust enum, each a struct that lies over the whole."""

    tag: Member | None  # None if there is only one
    by_tag: Mapping[int | None, Member]  # under None is the one for every other value


class SourceType:
    """Typedefs and qualifiers survive only in `name`, which is the source's spelling."""

    is_char = False  # plain `char`, which holds text
    is_hex = False  # the user asked for :x32 or the like
    is_reference = False  # a C++ reference: a pointer that is followed without being asked
    is_user = False  # a kernel pointer tagged __user
    is_vector = False  # an array that the processor holds in one register
    is_plain = True  # a struct that is passed and returned as C would
    length: int | None = None  # of an array; None if it is flexible

    def __init__(self, kind: Kind, name: str, size: int = 0, signed: bool = False) -> None:
        self.kind, self.name, self.size, self.signed = kind, name, size, signed

    @property
    def target(self) -> SourceType:
        """What a pointer points to, or an array holds."""
        return VOID

    @property
    def members(self) -> Sequence[Member]:
        return ()

    @property
    def enumerators(self) -> Mapping[int, str]:
        return {}

    @property
    def variants(self) -> Variants | None:
        return None

    @cached_property
    def derived(self) -> dict[str, SourceType]:
        """The pointer and arrays that were made from it, kept here so that they go when it goes."""
        return {}

    @property
    def is_scalar(self) -> bool:
        """Whether it fits a register as one number. A float is its bits."""
        return self.kind in ("int", "bool", "enum", "float", "pointer") and 0 < self.size <= 8

    def visible_members(self) -> Iterator[Member]:
        """Every member that a name can reach, nearest first, placed from this type's start."""
        pending: list[tuple[SourceType, int | None]] = [(self, 0)]
        for composite, start in pending:
            for member in composite.members:
                own = member.bit_offset
                offset = None if start is None or own is None else start + own
                if member.name:
                    yield member._replace(bit_offset=offset)
                if (member.is_base or not member.name) and len(pending) < MAX_DEPTH**2:
                    pending.append((member.type, offset))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


VOID = SourceType("void", "void")
STRING = SourceType("string", "string")


def integer(size: int, signed: bool = False, *, name: str = "", is_hex: bool = False) -> SourceType:
    """Return an integer type, named like `u32` unless `name` gives its spelling in C."""
    letter = "x" if is_hex else "s" if signed else "u"
    return _integer(name or f"{letter}{8 * size}", size, bool(signed), is_hex)


@cache
def _integer(name: str, size: int, signed: bool, is_hex: bool) -> SourceType:
    made = SourceType("int", name, size, signed)
    made.is_hex, made.is_char = is_hex, name == "char"
    return made


CHAR = integer(1, signed=True, name="char")


def pointer_to(target: SourceType) -> SourceType:
    if "*" not in target.derived:
        name = target.name + ("*" if target.name.endswith("*") else " *")
        target.derived["*"] = _Derived("pointer", name, POINTER_SIZE, target)
    return target.derived["*"]


def array_of(element: SourceType, length: int | None) -> SourceType:
    """Return the type of `length` elements, or of a flexible array if that is None."""
    brackets = "[]" if length is None else f"[{length}]"
    if brackets not in element.derived:
        base, bracket, inner = element.name.partition("[")
        is_nested = element.kind == "array"
        name = base + brackets + bracket + inner if is_nested else element.name + brackets
        made = element.derived[brackets] = _Derived(
            "array", name, (length or 0) * element.size, element
        )
        made.length = length
    return element.derived[brackets]


class _Derived(SourceType):
    def __init__(self, kind: Kind, name: str, size: int, target: SourceType) -> None:
        super().__init__(kind, name, size)
        self._target = target

    @property
    def target(self) -> SourceType:
        return self._target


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
            offsets = (
                None if m.bit_offset is None else start + m.bit_offset for m in whole.members
            )
            pending += [
                m._replace(bit_offset=at) for m, at in zip(whole.members, offsets, strict=True)
            ]
