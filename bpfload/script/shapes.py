"""The types of a handler's values. Every value is a fixed number of 64-bit words."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from bpfload.lang.frame import aligned
from bpfload.lang.nodes import node
from bpfload.lang.types import SourceType
from bpfload.tuples import NamedTuple

LEAST, MOST, MOST_UNSIGNED = -(1 << 63), (1 << 63) - 1, (1 << 64) - 1


class Lack(IntEnum):
    """Why there is no value. A status word holds one of these, or 0."""

    NONE = 1  # Python's own None, or a NULL in place of text
    UNREADABLE = 2
    MISSING = 3  # the site has no value for it
    UNSET = 4  # a variable before its first assignment


@node
class Integer(NamedTuple):
    """A number within bounds. If those include -1 and 2**63, a second word has its sign."""

    low: int
    high: int
    shown: SourceType | None = None  # its type in the probed code, while that still describes it
    user: bool | None = None  # as an address, it leads to a program's memory
    is_mixed: bool = False  # it is a bool in some runs, and a last word is 1 in those

    @property
    def is_bool(self) -> bool:
        return self.shown is not None and self.shown.kind == "bool"

    @property
    def fits_signed(self) -> bool:
        return self.high <= MOST

    @property
    def is_wide(self) -> bool:
        return self.low < 0 and self.high > MOST

    @property
    def is_pointer(self) -> bool:
        return self.shown is not None and self.shown.kind == "pointer"

    def widened(self) -> Integer:
        """Give the bounds of its kind, so that inference ends."""
        low, high = LEAST if self.low < 0 else 0, MOST if self.fits_signed else MOST_UNSIGNED
        return self._replace(low=low, high=high)


@node
class Text(NamedTuple):
    """UTF-8, and then only NULs, at least one. A last word may say whether it was cut."""

    room: int
    cut_at: int = 0  # the fewest bytes that are left of a text that was cut; 0 if none is


@node
class Group(NamedTuple):
    """A tuple."""

    items: tuple[Shape, ...]


@node
class Copied(NamedTuple):
    """The bytes of any other value of the probed code, such as a struct or a float."""

    type: SourceType
    room: int
    user: bool = False


@node
class Referent(NamedTuple):
    """A struct or an array that stays where it is. Its one word is its address."""

    type: SourceType
    user: bool


@node
class StackNumber(NamedTuple):
    """A stack, by the hash of its frames. A symbol is the name of a stack's only frame."""

    is_symbol: bool = False


@node
class Maybe(NamedTuple):
    """A status word, and then a value that is zeros unless the status is 0."""

    inner: Shape
    lacks: frozenset[Lack]


@node
class Never(NamedTuple):
    """The type of what no run gets to compute."""


Shape = Integer | Text | Group | Copied | Referent | StackNumber | Maybe | Never

NEVER = Never()
SIGNED = Integer(LEAST, MOST)
BOOL = Integer(0, 1, SourceType("bool", "bool", 1))
NONE = Maybe(NEVER, frozenset([Lack.NONE]))


class Mismatch(Exception):
    """Two shapes have none in common."""


def words_in(shape: Shape) -> int:
    match shape:
        case Integer():
            return 1 + shape.is_wide + shape.is_mixed
        case Text(room, cut_at):
            return room // 8 + bool(cut_at)
        case Group(items):
            return sum(map(words_in, items))
        case Copied():
            return aligned(shape.room) // 8
        case Maybe(inner):
            return 1 + words_in(inner)
    return 0 if shape == NEVER else 1


def parts_of(shape: Shape) -> Iterator[Shape]:
    """Yield the shapes that are no tuples, at any depth, and as they are when not lacking."""
    if isinstance(shape, Maybe):
        yield from parts_of(shape.inner)
    elif isinstance(shape, Group):
        for item in shape.items:
            yield from parts_of(item)
    else:
        yield shape


def stack_places(shape: Shape, at: int = 0) -> Iterator[int]:
    """Yield the offset of each stack's number, in a value that starts `at` so many bytes."""
    if isinstance(shape, StackNumber):
        yield at
    elif isinstance(shape, Maybe):
        yield from stack_places(shape.inner, at + 8)
    for item in shape.items if isinstance(shape, Group) else ():
        yield from stack_places(item, at)
        at += 8 * words_in(item)


def maybe(inner: Shape, lacks: frozenset[Lack]) -> Shape:
    if isinstance(inner, Maybe):
        return Maybe(inner.inner, inner.lacks | lacks)
    return Maybe(inner, lacks) if lacks else inner


def joined(old: Shape, new: Shape, *, widen: bool = False) -> Shape:
    """Give the shape that holds the values of both. It is `old` itself if that does."""
    if NEVER in (old, new):
        return new if old == NEVER else old
    if isinstance(old, Maybe) or isinstance(new, Maybe):
        one, other = (s if isinstance(s, Maybe) else Maybe(s, frozenset()) for s in (old, new))
        return Maybe(joined(one.inner, other.inner, widen=widen), one.lacks | other.lacks)
    match old, new:
        case Integer(), Integer():
            return _joined_integers(old, new, widen)
        case Text(), Text():
            cuts = [cut for cut in (old.cut_at, new.cut_at) if cut]
            return Text(max(old.room, new.room), min(cuts, default=0))
        case Group(ours), Group(theirs) if len(ours) == len(theirs):
            pairs = zip(ours, theirs, strict=True)
            return Group(tuple(joined(*pair, widen=widen) for pair in pairs))
        case (Copied(one_type), Copied(other_type)) | (Referent(one_type), Referent(other_type)):
            if _are_alike(one_type, other_type) and old[1:] == new[1:]:
                return old
        case StackNumber(), StackNumber() if old == new:
            return old
    raise Mismatch


def described(shape: Shape) -> str:
    """Name a shape for an error."""
    match shape:
        case Integer(shown=shown):
            return f"a pointer ({shown})" if shape.is_pointer else "a number"
        case Text():
            return "text"
        case Group(items):
            return f"a tuple ({', '.join(map(described, items))})"
        case Copied(type=type_) | Referent(type=type_):
            return str(type_)
        case StackNumber(is_symbol):
            return "a symbol" if is_symbol else "a stack"
        case Maybe(inner):
            return described(inner)
    return "None"


def _joined_integers(old: Integer, new: Integer, widen: bool) -> Integer:
    if old.is_pointer and new.is_pointer and {old.user, new.user} == {False, True}:
        raise Mismatch
    shown = old.shown if old.shown and new.shown and _are_alike(old.shown, new.shown) else None
    shown = old.shown if old.is_bool and new.is_bool else shown
    for pointer, null in ((old, new), (new, old)):
        if pointer.is_pointer and null[:3] == (0, 0, None):
            shown = pointer.shown
    user = new.user if old.user is None else old.user
    is_mixed = old.is_mixed or new.is_mixed or old.is_bool != new.is_bool
    both = Integer(min(old.low, new.low), max(old.high, new.high), shown, user, is_mixed)
    return both.widened() if widen and both[:2] not in (old[:2], BOOL[:2]) else both


def _are_alike(one: SourceType, other: SourceType) -> bool:
    """Each unit of a binary has its own copy of a type."""
    return one is other or all(
        (a.kind, a.name, a.size) == (b.kind, b.name, b.size)
        for a, b in ((one, other), (one.target, other.target))
    )
