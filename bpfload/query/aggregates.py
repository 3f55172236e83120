"""The statements that aggregate hits in the kernel, and the maps that they use.

A row of the table is keyed by a hit's payload, in which the measured value has given way to its
bucket. Every CPU updates the same row, and only by atomic instructions.

With intervals there are two tables, and TURN says which one to fill. A program notes in WRITERS
that it is at work on a table, so that the reader can wait for it before it empties that table.
"""

from __future__ import annotations

import struct

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import CommandLineError
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.flags import BPF_NOEXIST
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.ir import (
    Assign,
    AtomicAdd,
    Buffer,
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
from bpfload.objects.spec import MapSpec
from bpfload.query.layout import HitField
from bpfload.query.request import Request
from bpfload.query.statistics import SLICE_BITS, SLICES

TABLES = ("counts", "other_counts")
LOST, UNDECIDED, TURN, WRITERS = "lost", "undecided", "turn", "writers"
WRITER_BITS = 32  # of a CPU's word in WRITERS, for each table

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

_NEW_ROW = "new_row"
_ROWS_FOR_A_KEY = 4  # where a key is likely to have many buckets
_MOST_BYTES = 1 << 30  # in the rows of one table
# An attempt fails only if another hit has just set a record that this one still beats.
_ATTEMPTS = 32
_UPDATE = "the update of the row"


def add_one(counter: str, what: str) -> AtomicAdd:
    return AtomicAdd(ir.MapAddress(MapValueRef(counter)), Const(1), what)


COUNT_LOSS = add_one(LOST, "the number of hits that found no room")


def table_maps(request: Request, key_size: int) -> list[MapSpec]:
    size, rows = ROWS[request.aggregate].size, request.max_keys
    if request.aggregate == "stats" or request.step:
        rows *= _ROWS_FOR_A_KEY
    if rows * size > _MOST_BYTES:
        cause = f"the rows would take {rows * size >> 20} MiB of the kernel's memory"
        most = request.max_keys * _MOST_BYTES // (rows * size)
        raise CommandLineError(
            f"--max-keys {request.max_keys} is too many", cause, f"at most {most}"
        )
    first, other = (MapSpec(name, MapType.HASH, key_size, size, rows) for name in TABLES)
    maps = [first, MapSpec(_NEW_ROW, MapType.ARRAY, 4, size, 1)]
    if request.interval:
        maps += [other, MapSpec(TURN, MapType.ARRAY, 4, 8, 1)]
        maps += [MapSpec(WRITERS, MapType.PERCPU_ARRAY, 4, 8, 1)]
    return maps


def aggregate(key: Buffer, measured: HitField | None, request: Request) -> Statements:
    """Add a hit to its row. `key` holds its payload, in which a missing value is zero."""
    row, table = Local("the key's row"), Local("the table")
    prepare: Statements = ()
    update: Statements = ()
    if measured:
        value, field = Local("the measured value"), binary("+", key, measured.offset)
        signed = measured.type.signed
        prepare = (
            Assign(value, DirectLoad(field)),
            ir.Store(field, 8, _bucket(value, signed, request), "the value's bucket"),
        )
        if request.aggregate == "stats":
            update += _add_to_distribution(row, value, DirectLoad(field), signed)
        if request.aggregate in ("sum", "stats"):
            update += _add_to_sum(row, value, signed)
    # The count comes last, so that whoever reads it finds the rest.
    body = (*_find_row(row, table, key), *update, AtomicAdd(row, Const(1), "the row's count"))
    work = ir.Block(_UPDATE, body)
    if request.interval:
        return (*prepare, *_in_turn(table, work))
    return (*prepare, Assign(table, _table(0)), work)


def _table(number: int) -> Value:
    return ir.MapAddress(MapRef(TABLES[number]))


def _find_row(row: Local, table: Local, key: Buffer) -> Statements:
    look_up = Assign(row, HelperCall(Helper.map_lookup_elem, "finding it", (table, key)))
    arguments = table, key, ir.MapAddress(MapValueRef(_NEW_ROW)), Const(BPF_NOEXIST)
    add = HelperCall(Helper.map_update_elem, "adding the key, unless another CPU has", arguments)
    return (
        look_up,
        If(binary("==", row, 0), "a new key", (add, look_up)),
        If(binary("==", row, 0), "a full table", (COUNT_LOSS, ir.Leave(_UPDATE))),
    )


def _in_turn(table: Local, work: ir.Block) -> Statements:
    """Do `work` on the table whose turn it is, as one of that table's writers."""
    writers, claim, turn = Local("this CPU's writers"), Local("this hit's claim"), Local("the turn")
    index = Buffer("the index of the writers", 4)
    current = DirectLoad(ir.MapAddress(MapValueRef(TURN)))
    look_up = (ir.MapAddress(MapRef(WRITERS)), index)
    first, second = Const(1), Const(1 << WRITER_BITS)
    both = Const(first.value + second.value)
    claimed = (
        Assign(turn, current),
        Assign(claim, ir.Choice(turn, second, first)),
        AtomicAdd(writers, claim, "the claim to the table", is_barrier=True),
        # The reader may have looked before the claim was made. With both claimed, either is safe.
        If(binary("!=", current, turn), "a turn since it was read", (
            AtomicAdd(writers, binary("-", both, claim), "the other table", is_barrier=True),
            Assign(claim, both),
            Assign(turn, current),
        )),
        Assign(table, ir.Choice(turn, _table(1), _table(0))),
        work,
        AtomicAdd(writers, binary("*", claim, -1), "the end of the claim", is_barrier=True),
    )  # fmt: skip
    return (
        ir.Allot(index),
        ir.Clear(index, 4, index.name),
        Assign(writers, HelperCall(Helper.map_lookup_elem, "finding them", look_up)),
        If(writers, writers.name, claimed),
    )


def _add_to_sum(row: Local, value: Local, signed: bool) -> Statements:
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


def _add_to_distribution(row: Local, value: Local, bucket: Value, signed: bool) -> Statements:
    ordered = binary("^", value, SIGN_BIT) if signed else value
    magnitude = negated_if(value, value) if signed else value
    # With its leading one at the top, the next bits number its slice.
    shift = binary("&", binary("-", Const(64), negated_if(bucket, bucket)), 63)
    number = binary("&", binary(">>", binary("<<", magnitude, shift), 63 - SLICE_BITS), SLICES - 1)
    slice_ = Local("the value's slice")
    return (
        _raise(binary("+", row, _LEAST), binary("^", ordered, -1), "the minimum"),
        _raise(binary("+", row, _MOST), ordered, "the maximum"),
        Assign(slice_, binary("+", binary("<<", number, 3), row)),
        AtomicAdd(binary("+", slice_, _FIRST_SLICE), Const(1), "the count of the value's slice"),
    )


def _raise(extreme: Value, value: Value, what: str) -> ir.Block:
    """Make `extreme` at least `value`. A hit that cannot is counted as lost, and not as seen."""
    seen, wanted = Local(f"{what} so far"), Local(f"this hit's bid for {what}")
    attempt = (
        If(ir.Binary(">=", seen, wanted), what, (ir.Leave(what),)),
        ir.CompareExchange(extreme, seen, wanted, what),
    )
    return ir.Block(what, (
        Assign(wanted, value),
        Assign(seen, DirectLoad(extreme)),
        ir.Repeat(Local("the attempt"), _ATTEMPTS, attempt),
        COUNT_LOSS,
        ir.Leave(_UPDATE),
    ))  # fmt: skip


def _bucket(value: Local, signed: bool, request: Request) -> Value:
    if request.aggregate == "sum":
        return Const(0)
    if request.step and signed:  # ~(~value / step) rounds a negative one down
        sign = binary("s>>", value, 63)
        return binary("^", binary("/", binary("^", value, sign), request.step), sign)
    if request.step:
        return binary("/", value, request.step)
    return negated_if(value, _bits(negated_if(value, value))) if signed else _bits(value)


def _bits(magnitude: Value) -> Value:
    """Bisect without a branch, to spare the verifier."""
    rest, bits, step = Local("the magnitude"), Local("its number of bits"), Local("the shift")
    statements: list[ir.Statement] = [Assign(rest, magnitude), Assign(bits, Const(0))]
    for power in range(5, -1, -1):
        has_upper_part = binary(">>", binary("*", binary(">>", rest, 1 << power), -1), 63)
        statements += [
            Assign(step, binary("<<", has_upper_part, power)),
            Assign(rest, binary(">>", rest, binary("&", step, 63))),
            Assign(bits, binary("+", bits, step)),
        ]
    return ir.Computed(tuple(statements), binary("+", bits, rest), "the bucket")
