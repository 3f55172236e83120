"""The forms in which a view describes a value, and what views need to work those out.

A view reads nothing itself. It gives trees of the IR, which fail at a hit if the value is damaged.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bpfload.errors import ResolveError
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Value, binary
from bpfload.lang.locations import InMemory
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.model import Bounds
from bpfload.lang.types import SourceType
from bpfload.tuples import NamedTuple

DAMAGED = ir.Unknown(Absent(Reason.UNDEFINED, "the value is damaged, or not yet built"))
BIT = SourceType("bool", "bit")  # the item of a list that has eight in a byte, the lowest first
ADDRESS_BITS = 47  # nothing in a program is longer than its address space


class TextRun(NamedTuple):
    """Text that has a length, and may hold NULs."""

    address: Value
    length: Value  # in bytes
    encoding: str = ""  # "bytes", or the name of a codec other than UTF-8


class Elements(NamedTuple):
    """A list whose items follow each other in memory."""

    type: SourceType  # of an item
    address: Value
    length: Value  # in items
    most: int | None = None  # if the type limits that


class NodeWalk(NamedTuple):
    """Code that finds the first items of `Nodes`. It can fail."""

    start: ir.Statements
    address_of: Callable[[Value], Value]  # given each item's number, in turn


class Nodes(NamedTuple):
    """A list whose items lie apart, as in a tree. It can only be shown."""

    type: SourceType  # of an item
    length: Value
    walk: Callable[[int, Value], NodeWalk]  # given the most items to find, and the length
    most: int | None = None
    has_loop: bool = False  # within another list's loop, that is too much for older verifiers


class Components(NamedTuple):
    """A fixed number of parts. They are shown as a list if they have no names."""

    parts: Sequence[Contents]
    names: Sequence[str] = ()
    is_tuple: bool = False  # text shows that list in parentheses


class Alternative(NamedTuple):
    """It is shown as its name if it has no part, and else as the part."""

    name: str
    part: Contents | None = None
    is_tagged: bool = False  # the part is shown under the name, as in Some(9)
    is_false: bool = False  # as a condition; if none of the alternatives is, it cannot be one


class Alternatives(NamedTuple):
    """One of several. Under None is the one for every other tag; without it, those are damage."""

    tag: Value
    by_tag: Mapping[int | None, Alternative]


class Converted(NamedTuple):
    """A part whose decoded value Python then turns into another, or into None if it is damaged."""

    part: Contents
    convert: Callable[[Any], Any]


class Prepared(NamedTuple):
    """A part whose trees share the locals that some statements set first. It can only be shown."""

    steps: ir.Statements
    part: Contents


# An Object stands for itself, as the number in a std::atomic does. It may have a view of its own.
Contents = Object | TextRun | Elements | Nodes | Components | Alternatives | Converted | Prepared


class Capture(NamedTuple):
    """How a value is copied at a hit, and how that copy is read."""

    size: int
    write: Callable[[Value], ir.Statements]  # given where to; they can fail
    decode: Callable[[bytes], Any]
    absent: Absent | None = None  # why the site has none of it
    has_list: bool = False
    has_code: bool = False  # the address of a function is in it


class TypeView(NamedTuple):
    """The form of what `contents` gives must depend on the type alone.

    If it raises ResolveError, the layout is not one that it knows, and the members are shown.
    """

    contents: Callable[[Object], Contents]
    owns: bool = False  # its contents go with it, so a parameter's are read at the call's entry
    is_for_members: bool = True  # if not, a struct's member or an array's item stays a pointer
    is_dynamic: bool = False  # only the running program tells the type of what it holds
    shown: Callable[[Object], Contents] | None = None  # the form for copying it, if that differs
    # These serve where no form does. None from `equals` or `member` leaves it to the contents.
    copy: Callable[[Object, Bounds, int], Capture] | None = None  # into so many bytes
    equals: Callable[[Object, Object | bytes], Value | None] | None = None
    member: Callable[[Object, str], Object | None] | None = None
    length: Callable[[Object], Value] | None = None


def unknown_layout(type_: SourceType) -> ResolveError:
    return ResolveError(f"the layout of {type_} is not known")


def number(found: Object, *path: str) -> Value:
    """Return a scalar, or that member of it. It fails at the hit if the site lacks it."""
    for name in path:
        found = access.member_named(found, name)
    try:
        return access.scalar(found)
    except Unavailable as lack:
        return ir.Unknown(lack.absent)


def address(found: Object) -> Value:
    """Return where an object lies. It fails at the hit if that is not in memory."""
    try:
        return access.memory_of(found).address
    except Unavailable as lack:
        return ir.Unknown(lack.absent)


def overlaid(found: Object, type_: SourceType, offset: int = 0) -> Object:
    """Return the object of another type that lies so many bytes into this one."""
    return found.at(type_, found.place, found.start + 8 * offset)


def in_memory(origin: Object, type_: SourceType, where: Value) -> Object:
    return origin.at(type_, InMemory(where, True))


def checked(value: Value, *tests: Callable[[Value], Value]) -> Value:
    """Return a value that counts as damaged unless it passes every test."""

    def tested(held: Value) -> Value:
        return ir.Computed(tuple(ir.Require(test(held), DAMAGED) for test in tests), held, name)

    name = str(value)
    return ir.let(value, tested)


def checked_length(length: Value, capacity: Value | None = None) -> Value:
    """Return a length that is neither absurd nor more than the capacity."""
    if isinstance(length, ir.Const) and 0 <= length.value < 1 << ADDRESS_BITS and not capacity:
        return length
    within = [] if capacity is None else [lambda n: binary("<=", n, capacity)]
    return checked(length, lambda n: binary("==", binary(">>", n, ADDRESS_BITS), 0), *within)


def is_nonzero(value: Value) -> Value:
    """1 or 0, without a branch. The value is computed twice."""
    return binary(">>", binary("|", value, ir.Binary("-", ir.Const(0), value)), 63)


def by_tag(tag: Value, values: Mapping[int | None, Value]) -> Value:
    """Return the value that a tag selects. Under None is the one for every other tag."""

    def chosen(held: Value) -> Value:
        result = values.get(None, DAMAGED)
        for key, value in reversed([*values.items()]):
            if key is not None:
                result = ir.choice(binary("==", held, key), value, result)
        return result

    return ir.let(tag, chosen)
