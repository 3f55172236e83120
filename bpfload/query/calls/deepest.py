"""Follows a failure down a tree, to the call in which it began."""

from __future__ import annotations

from bpfload.asm.encoding import signed
from bpfload.lang.values import Enumerator
from bpfload.query.calls.failures import ERRNO, EXCEPTION, MINUS_ONE
from bpfload.query.calls.tree import TracedCall


def mark_deepest_failure(root: TracedCall) -> None:
    call = root
    while cause := _cause(call):
        call = cause
    call.deepest_failure, call.failed_at = True, _lines(call)
    if callee := call._callee:
        edges = () if callee.routine.is_foreign else callee.routine.edges
        call.may_be_deeper = any(not (edge.callee and callee.is_explored) for edge in edges)


def _cause(call: TracedCall) -> TracedCall | None:
    """The callee whose failure this call passed on, as far as results show that."""
    callees = list(call.timed_children())
    failed = [each for each in reversed(callees) if each.error and not _is_echo(each, callees)]
    if call.error == EXCEPTION:  # one that it caught came before the one that it did not
        return next((each for each in failed[:1] if _ends_with(call, each)), None)
    if same := next((each for each in failed if each.error == call.error), None):
        return same
    # One errno in place of another is the caller's own. Other errors are wrapped or converted.
    if not failed or (_is_errno(call) and _is_errno(failed[0])):
        return None
    later = callees[callees.index(failed[0]) + 1 :]
    return None if any(each._failure for each in later) else failed[0]


def _is_echo(call: TracedCall, siblings: list[TracedCall]) -> bool:
    """It was given the error that it returns, as one that logs or converts it is."""
    if call.retval is None or call.retval not in call.args.values():
        return False
    # -1 is a common argument, as in close(-1), so it must have come from an earlier failure.
    earlier = siblings[: siblings.index(call)]
    return call.error != MINUS_ONE or any(each.error == MINUS_ONE for each in earlier)


def _ends_with(call: TracedCall, callee: TracedCall) -> bool:
    return callee.error == EXCEPTION and callee._throws == call._throws


def _is_errno(call: TracedCall) -> bool:
    return bool(call._failure and call._failure.is_errno) and call.error != MINUS_ONE


def _lines(call: TracedCall) -> tuple[str, ...]:
    results = call._return.values if call._return else {}
    if isinstance(statement := results.get("site"), Enumerator):
        return (statement.name,)
    if call._failure is ERRNO and call._callee:
        return tuple(call._callee.routine.lines_setting(-signed(results["retval"], 64)))
    return ()
