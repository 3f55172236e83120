"""The statements that count hits in the kernel."""

from __future__ import annotations

from typing import cast

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.ir import Assign, Buffer, Const, HelperCall, If, Local, Statements, Value, binary
from bpfload.lang.lowering import negated_if
from bpfload.lang.model import Fetch
from bpfload.lang.types import integer

COUNTS, LOST, UNDECIDED = "counts", "lost", "undecided"
_BPF_NOEXIST = 1


def add_one(counter: str, what: str) -> ir.AtomicAdd:
    return ir.AtomicAdd(ir.MapAddress(MapValueRef(counter)), Const(1), what)


COUNT_LOSS = add_one(LOST, "the number of hits that found no room")


def count_under(key: Buffer) -> Statements:
    count, zero = Local("the key's count"), Buffer("a new count", 8)
    table = ir.MapAddress(MapRef(COUNTS))
    look_up = Assign(count, HelperCall(Helper.map_lookup_elem, "finding it", (table, key)))
    arguments = table, key, zero, Const(_BPF_NOEXIST)
    add = HelperCall(Helper.map_update_elem, "adding the key, unless another CPU has", arguments)
    return (
        look_up,
        If(binary("==", count, 0), "a new key", (
            ir.Allot(zero), ir.Clear(zero, 8, zero.name), add, look_up,
        )),
        If(count, "a full table", (ir.AtomicAdd(count, Const(1), count.name),), (COUNT_LOSS,)),
    )  # fmt: skip


def bucket_of(measured: Fetch) -> Fetch:
    """Return the field that holds the number of bits in a value's magnitude, with its sign."""
    field = measured._replace(name="", type=integer(8, signed=True))
    if measured.source is None:
        return field
    value = cast(Value, measured.source)
    if measured.type.signed:
        return field._replace(
            source=ir.let(value, lambda v: negated_if(v, _bits(negated_if(v, v))))
        )
    return field._replace(source=_bits(value))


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
