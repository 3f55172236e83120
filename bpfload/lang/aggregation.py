"""The rows in which the kernel aggregates values: their layout, and the statements that add to one.

Every CPU updates the same row, and only by atomic instructions.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from bpfload.distribution import SLICE_BITS, SLICES, Octave
from bpfload.formats.abi.flags import BPF_NOEXIST
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.ir import (
    Assign,
    AtomicAdd,
    Const,
    DirectLoad,
    HelperCall,
    If,
    Local,
    Statements,
    Value,
    binary,
)
from bpfload.lang.lowering import negated_if

# A row has its count; then its sum, as low + (high << 32); then its extremes and its slices.
# An extreme is kept as an unsigned number that only grows, so that a row can start as zeros.
ROWS = {
    "count": struct.Struct("=Q"),
    "hist": struct.Struct("=Q"),
    "sum": struct.Struct("=Qqq"),
    "stats": struct.Struct(f"=QqqQQ{SLICES}Q"),
}
_SUM_LOW, _SUM_HIGH, _LEAST, _MOST, _FIRST_SLICE = 8, 16, 24, 32, 40
SIGN_BIT = 1 << 63  # flipping it orders signed numbers as unsigned ones
_ONES = (1 << 64) - 1
# An attempt fails only if another hit has just set a record that this one still beats.
_ATTEMPTS = 32
_BITS_OF_NIBBLES = 0x4444_4444_3333_2210  # how many bits each of 0 to 15 has, in four bits each


def sum_in(words: Sequence[int]) -> int:
    """Read the words that follow a row's count."""
    return words[0] + (words[1] << 32)


def octave_in(words: Sequence[int], signed: bool) -> Octave:
    """Read the words that follow a row's sum."""
    least, most, *slices = words
    offset = SIGN_BIT if signed else 0
    return Octave((least ^ _ONES) - offset, most - offset, slices)


def find_row(row: Local, table: Value, key: Value, zeros: Value, full: Statements) -> Statements:
    """Point `row` at a key's row, which starts as `zeros`. `full` must leave the update."""
    look_up = Assign(row, HelperCall(Helper.map_lookup_elem, "finding it", (table, key)))
    arguments = table, key, zeros, Const(BPF_NOEXIST)
    add = HelperCall(Helper.map_update_elem, "adding a row of zeros", arguments)
    adding = add, look_up, If(binary("==", row, 0), row.name, full, claim="the map was full")
    return look_up, If(binary("==", row, 0), row.name, adding, claim="the key is new")


def add_to_sum(row: Local, value: Local, signed: bool) -> Statements:
    """In two halves, so that no sum wraps around. A small value has only the low one."""
    high = Local("the value's upper half")
    borrowed = binary("&", binary(">>", value, 31), 1)  # by a low half that is negative
    return (
        AtomicAdd(binary("+", row, _SUM_LOW), ir.extend(value, 32, True), "the sum's lower half"),
        Assign(high, binary("+", binary("s>>" if signed else ">>", value, 32), borrowed)),
        If(
            high, high.name, (AtomicAdd(binary("+", row, _SUM_HIGH), high, "the sum's upper half"),)
        ),
    )


def add_to_distribution(
    row: Local, value: Local, bucket: Value, signed: bool, crowded: Statements
) -> Statements:
    """`crowded` must leave the update: it runs if other CPUs keep replacing an extreme."""
    ordered = binary("^", value, SIGN_BIT) if signed else value
    magnitude = negated_if(value, value) if signed else value
    # With its leading one at the top, the next bits number its slice.
    shift = binary("&", binary("-", Const(64), negated_if(bucket, bucket)), 63)
    number = binary("&", binary(">>", binary("<<", magnitude, shift), 63 - SLICE_BITS), SLICES - 1)
    slice_ = Local("the value's slice")
    return (
        _raise(binary("+", row, _LEAST), binary("^", ordered, -1), "the minimum", crowded),
        _raise(binary("+", row, _MOST), ordered, "the maximum", crowded),
        Assign(slice_, binary("+", binary("<<", number, 3), row)),
        AtomicAdd(binary("+", slice_, _FIRST_SLICE), Const(1), "the count of the value's slice"),
    )


def _raise(extreme: Value, value: Value, what: str, crowded: Statements) -> ir.Block:
    """Make `extreme` at least `value`."""
    seen, wanted = Local(f"{what} so far"), Local(f"this hit's bid for {what}")
    attempt = (
        If(ir.Binary(">=", seen, wanted), what, (ir.Leave(what),)),
        ir.CompareExchange(extreme, seen, wanted, what),
    )
    return ir.Block(what, (
        Assign(wanted, value),
        Assign(seen, DirectLoad(extreme)),
        ir.Repeat(Local("the attempt"), _ATTEMPTS, attempt),
        *crowded,
    ))  # fmt: skip


def bucket(value: Local, signed: bool, step: int | None) -> Value:
    """Give its index in a linear scale, or without a step its signed number of bits."""
    if step and signed:  # ~(~value / step) rounds a negative one down
        flip = binary("s>>", value, 63)
        return binary("^", binary("/", binary("^", value, flip), step), flip)
    if step:
        return binary("/", value, step)
    if not signed:
        return _bits(value)
    sign = Local("the sign")
    bits = _bits(binary("-", binary("^", value, sign), sign))
    first = Assign(sign, binary("s>>", value, 63))
    return ir.Computed((first,), binary("-", binary("^", bits, sign), sign), "the bucket")


def _bits(magnitude: Value) -> Value:
    """Bisect without a branch, to spare the verifier. A table has the last four bits."""
    rest, bits = Local("the bits left to count"), Local("the bits counted")
    step = Local("the bits to skip", is_below_64=True)
    statements = [Assign(rest, magnitude), Assign(bits, Const(0))]
    for power in (5, 4, 3, 2):
        has_upper_half = binary(">>", binary("-", Const(0), binary(">>", rest, 1 << power)), 63)
        statements += [
            Assign(step, binary("<<", has_upper_half, power)),
            Assign(rest, binary(">>", rest, step)),
            Assign(bits, binary("+", bits, step)),
        ]
    table = Local("the table of the last four bits")
    statements += [Assign(step, binary("<<", rest, 2)), Assign(table, Const(_BITS_OF_NIBBLES))]
    last = binary("&", binary(">>", table, step), 15)
    return ir.Computed(tuple(statements), binary("+", bits, last), "the bucket")
