"""The test of a site's condition, which may be true, false, or neither."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from bpfload.asm.refs import MapValueRef
from bpfload.lang import ir
from bpfload.lang.matching import PATTERN_TEXT
from bpfload.lang.model import Fetch

_UNTESTED = "the number of hits that could not be tested"


def only_if(condition: Fetch | None, leave: ir.Statement, counter: str) -> ir.Statements:
    """Run `leave` unless the condition holds. The map `counter` counts when it has no answer."""
    if condition is None:
        return ()
    untested = ir.AtomicAdd(ir.MapAddress(MapValueRef(counter)), ir.Const(1), _UNTESTED), leave
    if condition.source is None:
        return untested
    test = ir.If(cast(ir.Value, condition.source), condition.expression, (), (leave,))
    return (ir.Try((test,), untested),)


def untested_message(count: int, conditions: Iterable[str]) -> str:
    """Explain the hits that were dropped because one of these conditions had no answer."""
    cause = "a value that it needs was unreadable or missing"
    if any(" ~ " in condition for condition in conditions):
        cause += f", or a text went on past the {PATTERN_TEXT} bytes that a pattern sees"
    hits, times = ("1 hit", "once") if count == 1 else (f"{count} hits", f"{count} times")
    return (
        f"{hits} could not be tested, as the condition was neither true nor false {times}: {cause}"
    )
