"""Statements that write fetched values to memory, and say which of them are missing."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.lang import ir
from bpfload.lang.ir import Assign, Const, Local, Statement, Statements, Value
from bpfload.lang.model import Fetch
from bpfload.lang.types import COUNT_SIZE
from bpfload.tuples import NamedTuple

READ_FAILED, NO_VALUE = 1, 2  # what `err` can be, besides 0


class Slot(NamedTuple):
    offset: int
    size: int


def deliver(
    fetches: Sequence[Fetch],
    slots: Sequence[Slot | None],
    base: Value,
    *,
    missing: Local | None = None,
    err: Local | None = None,
) -> Statements:
    """Write each fetch that has a slot there, counting from `base`. A missing one is zero.

    `missing` is given a bit for each that did not arrive, and `err` is set as a function gets it.
    """
    pairs = enumerate(zip(fetches, slots, strict=True))
    wanted = [(ir.const(1 << number), fetch, slot) for number, (fetch, slot) in pairs if slot]
    absent = sum(bit.value for bit, fetch, _ in wanted if fetch.source is None)
    statements: list[Statement] = []
    if missing:
        statements.append(Assign(missing, ir.const(absent)))
    if err:
        statements.append(Assign(err, Const(NO_VALUE if absent else 0)))
    for bit, fetch, slot in wanted:
        to, type_ = ir.binary("+", base, slot.offset), fetch.type
        size = 8 if type_.is_scalar else COUNT_SIZE if type_.kind == "string" else type_.size
        size = min(slot.size, size)
        if fetch.source is None:
            statements.append(ir.Clear(to, size, f"{fetch.name} is zero ({fetch.reason})"))
            continue
        lost: Statements = (ir.Clear(to, size, f"a missing {fetch.name} is zero"),)
        if missing:
            lost += (Assign(missing, ir.binary("|", missing, bit)),)
        store = ir.Store(to, slot.size, fetch.source, fetch.expression)
        statements.append(attempt(store, lost, err))
    return tuple(statements)


def attempt(statement: Statement, lost: Statements, err: Local | None) -> ir.Try:
    """Run a statement, or else `lost`, and note in `err` why. A failed read outweighs the rest."""
    if err is None:
        return ir.Try((statement,), lost)
    no_value = ir.If(ir.Binary("==", err, Const(0)), err.name, (Assign(err, Const(NO_VALUE)),))
    return ir.Try((statement,), (no_value, *lost), (Assign(err, Const(READ_FAILED)), *lost))
