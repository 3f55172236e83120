"""The metrics about tracing itself: what it has missed, and how full its tables are."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping

from bpfload.errors import BpfWarning
from bpfload.kernel.session import Session, costs_of
from bpfload.metrics.names import label_value
from bpfload.metrics.series import NANOSECONDS, Ledger, Metric, MetricKind

# A series that appears with its first loss has no rate, so each reason starts at zero.
_TIMED = ("changed_cgroup", "changed_file", "new_file", "over_budget")
_UNCOUNTED = (*_TIMED, "copied_breakpoint", "missed_hits", "other_file", "semaphore", "unarmed")
_COUNTED = ("missed_hits", "skipped_runs", "unentered", "unreturned", "untested")


class Health:
    def __init__(self, ledger: Ledger, session: Session) -> None:
        self._ledger, self._session = ledger, session
        self._lost = self._own(
            "lost_hits", "counter", "Hits that are in no other metric.", "reason"
        )
        about = "Times when hits may have been missed, and their number is not known."
        self._gaps = self._own("gaps", "counter", about, "reason")
        about = "For how long at most those gaps have lasted, where that is known."
        self._time = self._own("gap_seconds", "counter", about, "reason")
        self._told = {
            metric.name: Counter[str]() for metric in (self._lost, self._gaps, self._time)
        }
        counted = {*_COUNTED, *(mishap.kind for mishap in session.plan.spec.mishaps)}
        known = (self._lost, counted), (self._gaps, _UNCOUNTED), (self._time, _TIMED)
        for metric, reasons in known:
            for reason in reasons:
                metric.set((reason,), 0)
        about = "Files that cannot be traced until somebody acts, as the log says."
        self._open, self._lasting = self._own("untraced_files", "gauge", about), set[str]()
        about = "An estimate of the CPU time that a probe has cost the traced programs."
        self._cost = self._own("probe_cost_seconds", "counter", about, "probe")
        about = "1 until a probe is taken off for its cost, and then 0."
        self._attached = self._own("probe_attached", "gauge", about, "probe")
        self._rows = self._own("table_rows", "gauge", "Rows in use in a kernel table.", "table")
        self._room = self._own("table_limit_rows", "gauge", "Rows that it has room for.", "table")

    def table(self, name: str, rows: int, room: int) -> None:
        self._rows.set((name,), rows)
        self._room.set((name,), room)

    def collect(self, lost: Mapping[str, int]) -> None:
        """`lost` has the totals that the session does not know of, by their reason."""
        hits, times, spans = Counter(lost), Counter[str](), Counter[str]()
        for probe, (spent, is_on) in costs_of(self._session).items():
            self._cost.set((label_value(probe),), spent)
            self._attached.set((label_value(probe),), int(is_on))
        gaps = self._session.gaps_so_far()
        lasting = {gap.message for gap in gaps if gap.lasts}
        for message in sorted(lasting - self._lasting):
            warnings.warn(message, BpfWarning, stacklevel=1)
        self._lasting = lasting
        self._open.set((), len(lasting))
        for gap in gaps:
            if gap.count is not None:
                hits[gap.kind] += gap.count
            else:
                times[gap.kind] += gap.times
            if gap.seconds:
                spans[gap.kind] += round(gap.seconds * NANOSECONDS)
        for metric, totals in ((self._lost, hits), (self._gaps, times), (self._time, spans)):
            told = self._told[metric.name]
            for reason, total in totals.items():
                told[reason] = max(told[reason], total)  # an estimate may be taken back
                metric.set((reason,), told[reason])

    def _own(self, name: str, kind: MetricKind, about: str, *labels: str) -> Metric:
        made = Metric(f"bpfload_{name}", kind, about, labels, in_seconds=name.endswith("_seconds"))
        return self._ledger.register(made, is_bounded=False)
