"""The sums that the kernel keeps for `-s`, and perf trace's table of them."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bpfload import text
from bpfload.formats.abi.constants import error_names
from bpfload.table import Columns
from bpfload.tuples import NamedTuple

# struct sum_key and struct sum, of native/bpf/state.h
_KEY = struct.Struct("<IHH")
_SUM = struct.Struct("<8Q16sII")
_HEAD = (
    "   syscall            calls  errors  total       min       avg       max       stddev",
    "                                     (msec)    (msec)    (msec)    (msec)        (%)",
    "   --------------- --------  ------ -------- --------- --------- ---------     ------",
)
_COLUMNS = Columns([15, 8, 6, 9, 9, 9, 9, 10], right=range(1, 8), indent="   ", gap=" ")


class Summary(NamedTuple):
    """One thread's calls of one name. `tid` is 0 for the threads that found the table full."""

    name: str
    pid: int
    tid: int
    comm: str
    calls: int
    errors: Mapping[str, int]
    timed: int  # the calls whose entry was seen, which the times are of
    total_ns: int
    min_ns: int
    max_ns: int
    sum_of_squares: int

    @property
    def mean_ns(self) -> float:
        return self.total_ns / self.timed if self.timed else 0.0

    @property
    def stddev_ns(self) -> float:
        if self.timed < 2:
            return 0.0
        spread = self.timed * self.sum_of_squares - self.total_ns**2
        return math.sqrt(max(spread, 0) / (self.timed * (self.timed - 1)))


def summaries(entries: Iterable[tuple[bytes, bytes]], names: Mapping[int, str]) -> list[Summary]:
    """In order of thread, and then of time spent."""
    errors = error_names()
    parts: defaultdict[tuple[int, str], list[Summary]] = defaultdict(list)
    latest: dict[int, tuple[int, str]] = {}
    for key, value in entries:
        _, slot, error = _KEY.unpack(key)
        calls, timed, total, least, most, low, high, last, comm, pid, tid = _SUM.unpack(value)
        name = names.get(slot, "unknown")
        failed = {errors.get(error, (f"E{error}",))[0]: calls} if error else {}
        latest[tid] = max(latest.get(tid, (0, "")), (last, text.c_string(comm)))
        parts[tid, name].append(
            Summary(name, pid, tid, "", calls, failed, timed, total, least, most, high << 64 | low)
        )
    merged = (_merged(group)._replace(comm=latest[tid][1]) for (tid, _), group in parts.items())
    return sorted(merged, key=lambda row: (row.tid, -row.total_ns, row.name))


def _merged(rows: Sequence[Summary]) -> Summary:
    errors: defaultdict[str, int] = defaultdict(int)
    for row in rows:
        for name, count in row.errors.items():
            errors[name] += count
    return rows[0]._replace(
        calls=sum(row.calls for row in rows),
        errors=dict(errors),
        timed=sum(row.timed for row in rows),
        total_ns=sum(row.total_ns for row in rows),
        min_ns=min((row.min_ns for row in rows if row.timed), default=0),
        max_ns=max(row.max_ns for row in rows),
        sum_of_squares=sum(row.sum_of_squares for row in rows),
    )


def table(rows: Sequence[Summary], *, by_errno: bool) -> Iterator[str]:
    """A block for each thread, the busiest last, and one for them all."""
    threads: defaultdict[int, list[Summary]] = defaultdict(list)
    by_name: defaultdict[str, list[Summary]] = defaultdict(list)
    for row in rows:
        threads[row.tid].append(row)
        by_name[row.name].append(row)
    blocks = [
        (f"{own[0].comm} ({tid})" if tid else "other threads", own)
        for tid, own in sorted(threads.items(), key=lambda item: _calls(item[1]))
    ]
    if len(threads) > 1:
        totals = sorted(map(_merged, by_name.values()), key=lambda row: -row.total_ns)
        blocks.append(("all threads", totals))
    everything = _calls(rows)
    yield from ("", " Summary of events:", "")
    for title, own in blocks:
        # As in perf, an entry and an exit are an event each.
        yield f" {title}, {2 * _calls(own)} events, {100 * _calls(own) / everything:.1f}%"
        yield from ("", *_HEAD)
        for row in own:
            yield _line(row)
            if by_errno:
                yield from (f"{'':32}{name}: {n}" for name, n in sorted(row.errors.items()))
        yield ""


def _calls(rows: Iterable[Summary]) -> int:
    return sum(row.calls for row in rows)


def _line(row: Summary) -> str:
    times = (row.total_ns, row.min_ns, row.mean_ns, row.max_ns)
    # perf's "stddev" is the standard error of the mean, as a share of it.
    error = 100 * row.stddev_ns / math.sqrt(row.timed) / row.mean_ns if row.mean_ns else 0.0
    counts = (str(row.calls), str(sum(row.errors.values())))
    return _COLUMNS.line([row.name, *counts, *(f"{ns / 1e6:.3f}" for ns in times), f"{error:.2f}%"])
