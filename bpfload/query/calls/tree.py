"""A call with its callees, as Python gets it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from bpfload.lang.render import to_json
from bpfload.lang.values import truncated

if TYPE_CHECKING:
    from bpfload.query.calls.failures import FailureRule
    from bpfload.query.hits import Hit
    from bpfload.sites.callees.search import Callee

Ended = Literal["return", "unwound", "unfinished"]


class TracedCall:
    """One call. Its attributes are the fields of its JSON row, and `children` are its callees."""

    kind = "call"
    duration_ns: int | None = None
    ended: Ended = "unfinished"
    inlined = syscall = False
    indirect = False  # functions that are not traced lie between its parent and it
    error: str | None = None  # how it failed
    deepest_failure = False
    failed_at: tuple[str, ...] = ()  # of that one: the lines from which its error may come
    may_be_deeper = False  # that one has callees which are not traced
    probes_ns = 0  # about so much of its duration is the cost of probes
    lost_before = lost_at_end = 0  # events
    dropped: tuple[str, ...] = ()  # of a root: the hot callees that its tree lacks
    goroutine: int | None = None
    # The rest is for those who build and print a tree.
    _throws = 0  # of an unwound call: how many exceptions its tree had by then
    _callee: Callee | None = None
    _failure: FailureRule | None = None  # if its result can tell of one

    def __init__(self, function: str, entry: Hit, parent: TracedCall | None) -> None:
        self.function, self._entry = function, entry
        self.depth: int = parent.depth + 1 if parent else 0
        self.pid, self.tid, self.time_ns = entry.pid, entry.tid, entry.time_ns
        self.children: list[TracedCall] = []
        self.until_ns = self.time_ns  # when it was last known to be running
        self._return: Hit | None = None
        self._name_arguments: Callable[[dict[str, Any]], dict[str, Any]] = _own
        if parent:
            parent.children.append(self)

    def walk(self) -> Iterator[TracedCall]:
        """Give this call and all below it, in order of entry."""
        pending = [self]
        while pending:
            yield (call := pending.pop())
            pending += reversed(call.children)

    @property
    def comm(self) -> str:
        return self._entry.comm

    @property
    def file(self) -> str | None:
        return self._entry.place.site.file

    @property
    def line(self) -> int | None:
        return self._entry.place.site.line

    @property
    def may_be_over(self) -> bool:
        """It is an inlined call whose probe may fire on other paths too."""
        return self.inlined and self._entry.may_be_over

    @property
    def _is_declared(self) -> bool:
        """Whether debug info tells what parameters it has."""
        return bool(self.syscall or (self._callee and self._callee.routine.is_declared))

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments with their types, such as Record; None where one could not be had."""
        return self._name_arguments(self._entry.values)

    @property
    def args(self) -> dict[str, Any]:
        """The arguments as JSON has them."""
        return {name: to_json(value) for name, value in self.values.items()}

    @property
    def retval(self) -> Any:
        return to_json(self._return.values.get("retval")) if self._return else None

    @property
    def truncated(self) -> list[str]:
        return truncated(self.values | (self._return.values if self._return else {}))

    @property
    def own_ns(self) -> int | None:
        """Its duration, less those of its callees."""
        if self.duration_ns is None:
            return None
        return self.duration_ns - sum(c.until_ns - c.time_ns for c in self.timed_children())

    def timed_children(self) -> Iterator[TracedCall]:
        """Give its callees, with those of each inlined one in that one's place."""
        pending = self.children[::-1]
        while pending:
            if (call := pending.pop()).inlined:
                pending += reversed(call.children)
            else:
                yield call

    def shown(self) -> tuple[dict[str, Any], list[Any]]:
        """The arguments, and the result if there is one, as text has them."""
        results = self._return.shown if self._return else {}
        arguments = self._name_arguments(self._entry.shown)
        return arguments, [results["retval"]] if "retval" in results else []

    def __repr__(self) -> str:
        return f"<call of {self.function!r} in {self.comm!r}[{self.pid}]: {self.args}>"


def _own(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out what the tool fetches for itself."""
    return {name: value for name, value in values.items() if name != "$goid"}
