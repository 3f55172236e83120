"""Each function's calls and times, over all trees."""

from __future__ import annotations

from collections import Counter, defaultdict

from bpfload.query.calls.tree import TracedCall
from bpfload.tuples import NamedTuple


class FunctionTimes(NamedTuple):
    """The times are those of the calls that returned. A call within itself counts once."""

    function: str
    calls: int
    total_ns: int
    own_ns: int  # less the time in its callees
    probes_ns: int  # about so much of its own time is the cost of probes
    inlined: int  # of its calls, which have no time
    failed: int
    syscall: bool


class TimesByFunction:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)

    def add(self, root: TracedCall) -> None:
        path, timed = list[tuple[str, bool] | None](), Counter[tuple[str, bool] | None]()
        for call in root.walk():
            while len(path) > call.depth:
                timed[path.pop()] -= 1
            key = call.function, call.syscall
            sums = self._sums[key]
            sums.update(calls=1, inlined=call.inlined, failed=call.error is not None)
            if call.duration_ns is not None:
                own = call.own_ns or 0
                probes = call.probes_ns - sum(callee.probes_ns for callee in call.timed_children())
                total = 0 if timed[key] else call.duration_ns
                sums.update(total_ns=total, own_ns=own, probes_ns=min(max(probes, 0), own))
            path.append(None if call.duration_ns is None else key)
            timed[path[-1]] += 1

    def rows(self) -> list[FunctionTimes]:
        """The greatest total comes first."""
        counted = FunctionTimes._fields[1:-1]
        rows = (
            FunctionTimes._make((name, *(int(sums[field]) for field in counted), is_syscall))
            for (name, is_syscall), sums in self._sums.items()
        )
        return sorted(rows, key=lambda row: (-row.total_ns, -row.calls))
