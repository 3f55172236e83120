"""Objects at a return that are as they were at the call's entry, and the call's duration."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import cast

from bpfload.lang import access, buffers, ir, kept, locations
from bpfload.lang.access import Object
from bpfload.lang.ir import AtEntry, Const, Source, Value, binary
from bpfload.lang.locations import Captured, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.syntax import Name
from bpfload.lang.types import DURATION, SourceType, leaves

AT_RETURN = ("$retval", "$duration")  # the values that only a return has
_LARGEST = 1 << 16  # bytes of an object whose words can be kept
_TOO_LARGE = Absent(Reason.UNSUPPORTED, "it is too large to keep from the entry; name a member")


def is_of_return(part: object) -> bool:
    return isinstance(part, Name) and part.text in AT_RETURN


def duration() -> Object:
    return Object(DURATION, RegisterValue(_named(kept.CLOCK, "the time since the entry")))


def as_on_entry(found: Object, goroutine: Value | None = None) -> Object:
    """Take an object of the entry to the return. Only the words that are used will be kept.

    With `goroutine`, the address of Go's `g`, pointers into its stack follow that as it moves.
    """
    if found.type.is_text and found.type.size > access.MAX_ASSEMBLED:
        found = buffers.as_text(found)
    try:
        return found.at(found.type, _place(found, goroutine))
    except Unavailable as lack:
        return found.at(found.type, lack.absent)


def original(found: Object) -> Object | None:
    """Undo `as_on_entry`, for a struct, a part of one, or a box."""
    if not (isinstance(found.place, Pieces) and found.place.original):
        return None
    place, start = found.place.original
    return found._replace(place=place, start=start + found.start)


def address_of_text(text: ir.CString) -> Value:
    """Return where a text lies in the probed code's memory, even if it is read from a kept copy."""
    match text.address:
        case ir.Computed(value=ir.RecordAddress(AtEntry(ir.CString(address)))):
            return _word(address)
    return text.address


def _place(found: Object, goroutine: Value | None) -> Location:
    type_ = found.type
    if isinstance(found.place, Absent):
        return found.place
    if isinstance(found.place, Captured):
        return Captured(_captured(found.place.source))
    if type_.is_scalar and not access.is_box(type_):
        value = _word(access.scalar(found))
        return RegisterValue(_followed(value, goroutine) if _may_point(type_) else value)
    if found.bit_size or type_.size > _LARGEST:
        return _TOO_LARGE
    return Pieces(tuple(_words(found, goroutine)), (found.place, found.start))


def _words(found: Object, goroutine: Value | None) -> Iterator[Piece]:
    parts = leaves(found.type) if goroutine else ()
    plain = {part.bit_offset for part in parts if not _may_point(part.type)}
    at = 0
    for size, place, start in locations.spans(found.place, found.start, 8 * found.type.size):
        for offset in range(0, size, 64):
            bits = min(64, size - offset)
            try:
                value = _word(locations.read(place, start + offset, bits))
            except Unavailable as lack:
                yield Piece(bits, lack.absent)
                continue
            may_point = bits == 64 and at + offset not in plain
            yield Piece(bits, RegisterValue(_followed(value, goroutine) if may_point else value))
        at += size


def _captured(source: Source) -> Source:
    if isinstance(source, ir.Words):
        return source._replace(words=tuple(map(_word, source.words)))
    if isinstance(source, ir.CString | ir.EitherText):
        return ir.CString(_copy_of(source, kept.AS_TEXT), False)
    if isinstance(source, ir.Counted):
        length = _word(cast(Value, source.run.length))
        run = ir.CString(_copy_of(source._replace(has_count=False), kept.AS_TEXT), False, length)
        return ir.Counted(run, source.most and _word(source.most))
    if isinstance(source, ir.Noted):
        note = cast(ir.Counted, _captured(source.note))
        return ir.Noted(_captured(source.value), source.size, note)
    if isinstance(source, ir.Copy | ir.Filled):
        return ir.Copy(_copy_of(source, source.size), source.size, False)
    return _word(source)


def _copy_of(source: Source, size: int) -> Value:
    return ir.Computed((), ir.RecordAddress(AtEntry(source, size)), f"entry({source})")


def _word(value: Value) -> Value:
    return value if isinstance(value, Const) else _named(AtEntry(value, 8), f"entry({value})")


def _named(place: AtEntry, name: str) -> Value:
    return ir.Computed((), ir.DirectLoad(place), name)


def _may_point(type_: SourceType) -> bool:
    """A word without a type may be a pointer too."""
    return type_.size >= 8 and (type_.is_hex or type_.kind not in ("int", "enum", "float"))


def _followed(pointer: Value, goroutine: Value | None) -> Value:
    """Go copies a stack to the top of a new one, and changes each pointer into it likewise."""
    if goroutine is None:
        return pointer
    low, high = (_word(_stack_bound(goroutine, offset)) for offset in (0, 8))

    def moved(old: Value) -> Value:
        is_inside = binary("<", binary("-", old, low), binary("-", high, low))
        top = ir.Load(binary("+", goroutine, 8), 8, True)
        return ir.Choice(is_inside, binary("+", binary("-", old, high), top), old)

    return ir.Computed((), ir.let(pointer, moved), str(pointer))


@cache
def _stack_bound(goroutine: Value, offset: int) -> Value:
    """A `g` starts with its stack's bounds. Equal trees let functions share an entry's program."""
    return ir.otherwise(ir.Load(binary("+", goroutine, offset), 8, True), Const(0))
