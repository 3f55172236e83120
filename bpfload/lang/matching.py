"""Tests of text, as values of the IR: equality, and globs with `*` and `?`."""

from __future__ import annotations

from functools import reduce

from bpfload.errors import UsageError
from bpfload.lang import ir, lowering
from bpfload.lang.ir import Assign, Binary, Buffer, Const, DirectLoad, Local, Source, Value, binary
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import COUNT_SIZE, IS_CUT

MAX_PATTERN = 62  # one bit of a register for each character
PATTERN_TEXT = 255  # bytes that a pattern with a star inside looks at
_TOO_LONG = ir.Unknown(Absent(Reason.UNDEFINED, "the text is too long for the pattern to decide"))


def equals(text: Source, literal: bytes) -> Value:
    """Only as much of the text is read as can decide that."""
    wanted = literal + b"\0"
    if isinstance(text, ir.Counted):
        wanted = len(literal).to_bytes(COUNT_SIZE, "little") + literal
    buffer = Buffer("the text", len(literal) + 2)
    differences = (
        binary("^", DirectLoad(binary("+", buffer, at), width), _number(wanted[at : at + width]))
        for at, width in lowering.aligned_parts(0, len(wanted))
    )
    difference = reduce(lambda whole, part: binary("|", whole, part), differences)
    return ir.Computed(_read(text, buffer), binary("==", difference, 0), f"{text} == {literal!r}")


def matches(text: Source, pattern: bytes) -> Value:
    """Match by shift-and: bit i of the state says that the text so far matches i characters."""
    stars, length = 0, 0
    places: dict[int, int] = {}
    for byte in pattern:
        if byte == ord("*"):
            stars |= 1 << length
        else:
            places[byte] = places.get(byte, 0) | 1 << length
            length += 1
    if length > MAX_PATTERN:
        raise UsageError(f"a pattern may have at most {MAX_PATTERN} characters")
    is_open = b"*" in pattern.rstrip(b"*")
    seen = (PATTERN_TEXT if is_open else len(pattern)) + 1  # the last shows that the text goes on
    start = COUNT_SIZE if isinstance(text, ir.Counted) else 0
    buffer = Buffer("the text", seen + (start or 1))
    state, index, character = Local("the match"), Local("the index"), Local("the character")

    # No branch, to spare the verifier; and no mask of all ones, which some follow as two values.
    fitting: Value = Const(places.pop(ord("?"), 0))
    for byte, mask in places.items():
        is_equal = binary(">>", binary("-", binary("^", character, byte), 1), 63)
        fitting = binary("|", fitting, binary("*", is_equal, mask))
    advanced = binary("|", binary("<<", binary("&", fitting, state), 1), binary("&", state, stars))
    count = binary("&", DirectLoad(buffer, COUNT_SIZE), IS_CUT - 1)
    has_ended = Binary("==", count, index) if start else Binary("==", character, Const(0))
    step = (
        Assign(character, DirectLoad(binary("+", binary("+", buffer, index), start), 1)),
        ir.If(has_ended, "the end of the text", (ir.Leave("the match"),)),
        Assign(state, advanced),
    )
    scan: ir.Statements = (ir.Repeat(index, seen, step),)
    has_matched = binary("!=", binary(">>", state, length), 0)
    if is_open:
        # The text goes on, which matters unless it can no longer match, or has and stays so.
        is_settled = has_matched if pattern.endswith(b"*") else Const(0)
        scan += (ir.If(state, "a longer text", (ir.Require(is_settled, _TOO_LONG),)),)
    statements = (*_read(text, buffer), Assign(state, Const(1)), ir.Block("the match", scan))
    return ir.Computed(statements, has_matched, f"{text} ~ {pattern!r}")


def _read(text: Source, buffer: Buffer) -> ir.Statements:
    # The verifier wants all of the buffer written, as a helper does.
    clear = (
        [ir.Clear(buffer, buffer.size, "")] if isinstance(text, ir.Words | ir.EitherText) else []
    )
    return (ir.Allot(buffer), *clear, ir.Store(buffer, buffer.size, text, ""))


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
