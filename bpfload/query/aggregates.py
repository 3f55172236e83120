"""The statements that aggregate hits in the kernel, and the maps that they use.

A row of the table is keyed by a hit's payload, in which the measured value has given way to its
bucket.

With intervals there are two tables, and TURN says which one to fill. A program notes in WRITERS
that it is at work on a table, so that the reader can wait for it before it empties that table.
"""

from __future__ import annotations

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import CommandLineError
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.aggregation import ROWS, add_to_distribution, add_to_sum, bucket, find_row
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
from bpfload.objects.spec import MapSpec
from bpfload.query.layout import HitField
from bpfload.query.request import Request

TABLES = ("counts", "other_counts")
LOST, UNDECIDED, TURN, WRITERS = "lost", "undecided", "turn", "writers"
WRITER_BITS = 32  # of a CPU's word in WRITERS, for each table

_NEW_ROW = "new_row"
_ROWS_FOR_A_KEY = 4  # where a key is likely to have many buckets
_MOST_BYTES = 1 << 30  # in the rows of one table
_UPDATE = "the update of the row"


def add_one(counter: str, what: str) -> AtomicAdd:
    return AtomicAdd(ir.MapAddress(MapValueRef(counter)), Const(1), what)


COUNT_LOSS = add_one(LOST, "the number of hits that found no room")


def table_maps(request: Request, key_size: int) -> list[MapSpec]:
    size, rows = ROWS[request.row].size, request.max_keys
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
    if request.takes_turns:
        maps += [other, MapSpec(TURN, MapType.ARRAY, 4, 8, 1)]
        maps += [MapSpec(WRITERS, MapType.PERCPU_ARRAY, 4, 8, 1)]
    return maps


def aggregate(key: Buffer, measured: HitField | None, request: Request) -> Statements:
    """Add a hit to its row. `key` holds its payload, in which a missing value is zero."""
    row, table = Local("the key's row"), Local("the table")
    lost, zeros = (COUNT_LOSS, ir.Leave(_UPDATE)), ir.MapAddress(MapValueRef(_NEW_ROW))
    prepare: Statements = ()
    update: Statements = ()
    if measured:
        value, field = Local("the measured value"), binary("+", key, measured.offset)
        signed = measured.type.signed
        index: Value = Const(0)
        if request.aggregate != "sum":
            index = bucket(value, signed, request.step)
        elif request.is_exported and signed:  # a counter must not fall, so negatives are kept apart
            index = binary(">>", value, 63)
        prepare = (
            Assign(value, DirectLoad(field)),
            ir.Store(field, 8, index, "the value's bucket"),
        )
        if request.aggregate == "stats":
            update += add_to_distribution(row, value, DirectLoad(field), signed, lost)
        if request.row in ("sum", "stats"):
            update += add_to_sum(row, value, signed)
    # The count comes last, so that whoever reads it finds the rest.
    count = AtomicAdd(row, Const(1), "the row's count")
    work = ir.Block(_UPDATE, (*find_row(row, table, key, zeros, lost), *update, count))
    if request.takes_turns:
        return (*prepare, *_in_turn(table, work))
    return (*prepare, Assign(table, _table(0)), work)


def _table(number: int) -> Value:
    return ir.MapAddress(MapRef(TABLES[number]))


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
