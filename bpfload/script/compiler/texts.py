"""Python's operations on text, by words. One that needs the end of a cut text ends the run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import cast

from bpfload.lang import ir
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Const, DirectLoad, Local, Value, binary
from bpfload.lang.types import IS_CUT
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    StatementWriter,
    any_bits,
    items_of,
    words_at,
)
from bpfload.script.shapes import BOOL, Copied, Group, Integer, Shape, Text

_ONES = 0x0101_0101_0101_0101
_TOPS, _RESTS = 0x80 * _ONES, 0x7F * _ONES
_MORE_ROOM = "string_size= of @on gives more room, and string(p, N) takes only the start"


def compared(w: StatementWriter, symbol: str, left: Datum, right: Datum, name: str) -> Value:
    for one, other in ((left, right), (right, left)):
        _require_as_long_as(w, one, other, name)
    # The shorter one's NUL decides, at the latest.
    pairs = list(zip(_words(left), _words(right), strict=False))
    if symbol in ("==", "!="):
        return binary(symbol, any_bits(binary("^", *pair) for pair in pairs), 0)
    ours, theirs = (w.cell(f"a side of {name}", Integer(0, 1)) for _ in range(2))
    with w.block(name):
        for pair in pairs:
            w.put(ours, Datum(ours.datum.shape, pair[:1]))
            w.put(theirs, Datum(theirs.datum.shape, pair[1:]))
            differs = binary("!=", ours.datum.word, theirs.datum.word)
            w.add(ir.If(differs, "the first word that differs", (ir.Leave(name),)))
    difference = w.copy(binary("^", ours.datum.word, theirs.datum.word), "the bits that differ")
    up_to_first = binary("&", binary("^", difference, binary("-", difference, 1)), _ONES)
    mask = w.copy(binary("*", up_to_first, 0xFF), "the bytes up to the first that differs")
    return binary(symbol, binary("&", ours.datum.word, mask), binary("&", theirs.datum.word, mask))


def starts_with(w: StatementWriter, whole: Datum, prefix: Datum, name: str) -> Value:
    _require_whole(w, prefix, name)
    _require_as_long_as(w, whole, prefix, name)
    pairs = zip_longest(_words(whole)[: len(_words(prefix))], _words(prefix), fillvalue=ZERO)
    masked = (binary("&", binary("^", ours, theirs), _used_bytes(theirs)) for ours, theirs in pairs)
    return binary("==", any_bits(masked), 0)


def contains(w: StatementWriter, whole: Datum, part: bytes, name: str) -> Value:
    """A `part` that ends in NUL is found only at the end. Each pass tries eight places at once."""
    if not part.rstrip(b"\0"):
        return Const(1)
    found, beyond = w.cell(name, BOOL), (len(part) + 6) // 8
    with w.block(name):
        w.put(found, Datum(BOOL, (ZERO,)))
        if part.endswith(b"\0"):
            _require_whole(w, whole, name)
        # It reads past the text's room, but no match reaches over the NUL there.
        start = w.around_core((*whole.words, *[ZERO] * beyond), "the text")
        index = Local("the word's number")
        with w.aside() as success:
            w.put(found, Datum(BOOL, (Const(1),)))
        with w.aside() as step:
            here = w.copy(binary("+", binary("<<", index, 3), start), "the place in the text")
            words = [*words_at(here, beyond + 1), ZERO]
            w.add(
                ir.If(binary("==", words[0], 0), "the end of the text", (ir.Leave("the search"),))
            )
            differences = any_bits(
                binary("^", _eight_from(words, at), letter * _ONES)
                for at, letter in enumerate(part)
            )
            misses = _used_tops(w.copy(differences, "the differences at eight places"))
            w.add(ir.If(binary("!=", misses, _TOPS), name, (*success, ir.Leave(name))))
        if len(part) <= _shape(whole).room:
            w.add(ir.Block("the search", (ir.Repeat(index, len(_words(whole)), tuple(step)),)))
        if not part.endswith(b"\0"):
            _require_whole(w, whole, name)
    return found.datum.word


def length(w: StatementWriter, whole: Datum, name: str) -> Datum:
    """Count characters as Python does, to which each byte that is not valid UTF-8 is one."""
    _require_whole(w, whole, name)
    total = w.cell(name, Integer(0, _shape(whole).room - 1))
    w.put(total, Datum(total.datum.shape, (ZERO,)))
    with w.block(name):
        start, index = w.around_core((*whole.words, ZERO), "the text"), Local("the word's number")
        with w.aside() as step:
            here = w.copy(binary("+", binary("<<", index, 3), start), "the place in the text")
            word, following = words_at(here, 2)
            word = w.copy(word, "eight bytes")
            w.add(ir.If(binary("==", word, 0), "the end of the text", (ir.Leave(name),)))
            tails = _sum_of_bytes(_tails(w, word, following))
            used = _sum_of_bytes(binary(">>", _used_tops(word), 7))
            more = binary("-", binary("+", total.datum.word, used), tails)
            w.put(total, total.datum._replace(words=(more,)))
        w.add(ir.Repeat(index, len(_words(whole)), tuple(step)))
    return total.datum


def _tails(w: StatementWriter, word: Local, following: Value) -> Value:
    """Give in each byte how many more a valid character of UTF-8 has that starts there.

    Each test leaves its answer in the top bit of every byte, and anything in the other bits.
    """

    def every(*tests: Value) -> Value:
        return reduce(partial(binary, "&"), tests)

    def bits(value: Value, mask: int) -> Value:
        return binary("&", value, mask * _ONES)

    def at_least(small: Value, least: int) -> Value:
        return binary("+", small, (0x80 - least) * _ONES)

    def bit(value: Value, number: int) -> Value:
        return binary("<<", value, 7 - number)

    def no(test: Value) -> Value:
        return binary("^", test, -1)

    def goes_on(value: Value) -> Value:
        return every(value, no(bit(value, 6)))

    second = w.copy(_eight_from((word, following), 1), "the byte after each")
    lead = w.copy(every(word, bit(word, 6), goes_on(second)), "where two bytes or more start")
    is_two = every(lead, no(bit(word, 5)), at_least(bits(word, 0x1E), 1))  # it is not overlong
    tails = w.copy(binary(">>", bits(is_two, 0x80), 7), "the bytes that continue a character")

    later = w.copy(_eight_from((word, following), 2), "a later byte")
    w.add(ir.Assign(lead, every(lead, bit(word, 5), goes_on(later))))
    w.add(ir.Assign(later, binary("|", bits(word, 0x0F), bits(second, 0x20))))
    # After 0xe0 it may be overlong, and after 0xed a surrogate.
    is_valid = every(at_least(later, 1), at_least(binary("^", later, 0x2D * _ONES), 1))
    is_three = every(is_valid, lead, no(bit(word, 4)))
    w.add(ir.Assign(tails, binary("|", tails, binary(">>", bits(is_three, 0x80), 6))))

    w.add(ir.Assign(later, _eight_from((word, following), 3)))
    w.add(ir.Assign(lead, every(lead, bit(word, 4), goes_on(later))))
    plane = binary("|", binary("<<", bits(word, 0x0F), 2), binary(">>", bits(second, 0x30), 4))
    w.add(ir.Assign(later, plane))
    is_four = every(lead, at_least(later, 1), no(at_least(later, 17)))
    return binary("|", binary("*", binary(">>", bits(is_four, 0x80), 7), 3), tails)


def _sum_of_bytes(word: Value) -> Value:
    """The sum must be less than 256."""
    return binary(">>", binary("*", word, _ONES), 56)


def byte_count(w: StatementWriter, whole: Datum) -> Local:
    total = w.copy(ZERO, "the text's bytes")
    for word in _words(whole):
        used = _sum_of_bytes(binary(">>", _used_tops(word), 7))
        w.add(ir.Assign(total, binary("+", total, used)))
    return total


def sliced(w: StatementWriter, whole: Datum, start: int, stop: int | None, name: str) -> Datum:
    shape, words = _shape(whole), [*_words(whole), ZERO]
    stop = shape.room - 1 if stop is None else stop
    is_open, size = stop >= shape.room - 1, max(min(stop, shape.room - 1) - start, 0)
    _require_ascii(w, _first_bytes(words, start if is_open else stop), name)
    if stop > shape.cut_at:
        _require_whole(w, whole, name)
    moved = [_eight_from(words, at) for at in range(start, shape.room, 8)]
    room = aligned(size + 1)
    kept = [*_first_bytes(moved, size), ZERO][: room // 8]
    return w.snapshot(Datum(Text(room), tuple(kept)), name)


def letter(w: StatementWriter, whole: Datum, index: Datum, name: str) -> Datum:
    """`index` is not negative."""
    shape, at = _shape(whole), w.keep(index.word, "the index")
    highest = min(cast(Integer, index.shape).high, shape.room - 1)
    _require_ascii(w, _first_bytes(_words(whole), highest + 1), name)
    place: Value = ir.Binary("min", at, Const(highest))
    if isinstance(at, Const):
        place = at if 0 <= at.value < highest else Const(highest)
    found = w.copy(DirectLoad(binary("+", w.in_memory(_words(whole), "the text"), place), 1), name)
    w.end_if(binary("==", found, 0), f"{name} lay beyond the end of the text")
    return Datum(Text(8), (found,))


def code_of(w: StatementWriter, whole: Datum, name: str) -> Datum:
    word = w.keep(whole.word, name)
    w.end_if(binary(">=", binary("-", word, 1), 0x7F), f"{name} needs one letter of ASCII")
    return Datum(Integer(1, 0x7F), (word,))


def require_uncut(w: StatementWriter, datum: Datum, name: str, among: Shape | None = None) -> None:
    """End the run if a text or some bytes in a value were cut, and so might pass for others.

    A text may be cut if it is only looked for `among` whole ones that are surely shorter.
    """
    match datum.shape:
        case Group(items):
            others = among.items if isinstance(among, Group) else [None] * len(items)
            for item, other in zip(items_of(datum), others, strict=True):
                require_uncut(w, item, name, other)
        case Text(_, cut_at) if not (isinstance(among, Text) and among.room <= cut_at + 1):
            _require_whole(w, datum, name)
        case Copied(type_) if type_.is_counted:
            reason = f"{name} needs the end of bytes that were cut; {_MORE_ROOM}"
            w.end_if(binary("&", datum.word, IS_CUT), reason)


def _shape(datum: Datum) -> Text:
    return cast(Text, datum.shape)


def _words(datum: Datum) -> tuple[Value, ...]:
    return datum.words[: _shape(datum).room // 8]


def _eight_from(words: Sequence[Value], start: int) -> Value:
    """Give the eight bytes from this one on."""
    at, skipped = divmod(start, 8)
    if not skipped:
        return words[at]
    low, high = binary(">>", words[at], 8 * skipped), binary("<<", words[at + 1], 64 - 8 * skipped)
    return binary("|", low, high)


def _used_tops(word: Value) -> Value:
    """Give the top bit of each byte that is not NUL."""
    return binary("&", binary("|", binary("+", binary("&", word, _RESTS), _RESTS), word), _TOPS)


def _used_bytes(word: Value) -> Value:
    return binary("*", binary(">>", _used_tops(word), 7), 0xFF)


def _first_bytes(words: Sequence[Value], count: int) -> list[Value]:
    whole, rest = divmod(count, 8)
    last = [binary("&", word, (1 << 8 * rest) - 1) for word in words[whole : whole + bool(rest)]]
    return [*words[:whole], *last]


def _require_ascii(w: StatementWriter, words: Sequence[Value], name: str) -> None:
    w.end_if(binary("&", any_bits(words), _TOPS), f"{name} would count letters that are not ASCII")


def _require_whole(w: StatementWriter, datum: Datum, name: str) -> None:
    if cut_at := _shape(datum).cut_at:
        reason = f"{name} needs the end of a text of over {cut_at} bytes; {_MORE_ROOM}"
        w.end_if(datum.words[-1], reason)


def _require_as_long_as(w: StatementWriter, datum: Datum, other: Datum, name: str) -> None:
    """What is left of a cut text is enough beside one that is surely shorter."""
    if _shape(other).cut_at or _shape(other).room > _shape(datum).cut_at:
        _require_whole(w, datum, name)
