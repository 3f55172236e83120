"""Where an object lives at one address of the code, and how to read bits out of it."""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.lang.ir import Const, Load, Source, Value, binary, const, extend
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.nodes import node
from bpfload.tuples import NamedTuple

_ONLY_THE_TARGET = "the compiler kept what this pointer points to, but not the pointer"


@node
class InMemory(NamedTuple):
    address: Value
    user: bool


@node
class RegisterValue(NamedTuple):
    """In a register, or computed: up to 64 bits, with no address."""

    value: Value


@node
class Literal(NamedTuple):
    data: bytes


@node
class Captured(NamedTuple):
    """Text, or the like, that a format has made ready to be copied."""

    source: Source


@node
class ImplicitPointer(NamedTuple):
    """A pointer that no longer exists, to an object that does."""

    target: Location
    offset: int


@node
class Piece(NamedTuple):
    bits: int
    place: Location
    start: int = 0  # the first bit of `place` that it takes


@node
class Pieces(NamedTuple):
    pieces: tuple[Piece, ...]
    # At a return, if they were kept from the call's entry: where they were, and from which bit.
    original: tuple[Location, int] | None = None


Location = InMemory | RegisterValue | Literal | Captured | Absent | ImplicitPointer | Pieces


def spans(place: Location, start: int, bits: int) -> Iterator[Piece]:
    """Some bits of a place, as the simple places that hold them, in order."""
    if not isinstance(place, Pieces):
        yield Piece(bits, place, start)
        return
    at, end = 0, start + bits
    for piece in place.pieces:
        low, high = max(start, at), min(end, at + piece.bits)
        if low < high:
            yield from spans(piece.place, piece.start + low - at, high - low)
        at += piece.bits
    if at < end:
        yield Piece(end - max(at, start), Absent())


def read(place: Location, start: int, bits: int, *, holes: bool = False) -> Value:
    """Up to 64 bits; those above them hold anything. With `holes`, absent bits are zero."""
    if start < 0 and not isinstance(place, InMemory):
        raise Unavailable(*Absent())
    pieces = list(spans(place, start, bits))
    if len(pieces) == 1 and not holes:
        return _read(pieces[0])
    whole: Value = Const(0)
    at = 0
    for piece in pieces:
        if not (holes and isinstance(piece.place, Absent)):
            whole = binary("|", whole, binary("<<", extend(_read(piece), piece.bits, False), at))
        at += piece.bits
    return whole


def _read(piece: Piece) -> Value:
    bits, place, start = piece
    if isinstance(place, InMemory):
        first, skipped = divmod(start, 8)
        size = (skipped + bits + 7) // 8
        low = Load(binary("+", place.address, first), min(size, 8), place.user)
        value = binary(">>", low, skipped)
        if size > 8:
            last = Load(binary("+", place.address, first + 8), 1, place.user)
            value = binary("|", value, binary("<<", last, 64 - skipped))
        return value
    if isinstance(place, RegisterValue) and start + bits <= 64:
        return binary(">>", place.value, start)
    if isinstance(place, Literal) and start + bits <= 8 * len(place.data):
        return const(int.from_bytes(place.data[start // 8 :][:9], "little") >> start % 8)
    if isinstance(place, ImplicitPointer):
        raise Unavailable(Reason.OPTIMISED_OUT, _ONLY_THE_TARGET)
    raise Unavailable(*(place if isinstance(place, Absent) else Absent()))
