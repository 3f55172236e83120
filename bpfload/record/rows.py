"""Samples as the rows of `report --json`."""

from __future__ import annotations

from bpfload.record.profile import Observation, Profile
from bpfload.stacks.symbolizer import Frame


def sample_row(profile: Profile, seen: Observation) -> dict[str, object]:
    sample = seen.sample
    row: dict[str, object] = {
        "event": sample.event.name,
        "pid": sample.pid,
        "tid": sample.tid,
        "comm": seen.comm,
        "cpu": sample.cpu if sample.cpu >= 0 else None,
        "time_ns": sample.time_ns,
        "period": sample.period,
        "stack": [_frame(frame) for frame in seen.stack],
    }
    if sample.event.is_off_cpu:
        row.update(reason=seen.reason, waker=seen.waker._asdict() if seen.waker else None)
    elif (arguments := profile.arguments(sample)) is not None:
        row["args"] = arguments
        if cut := profile.truncated(sample):
            row["truncated"] = cut
    elif sample.raw:
        row["raw"] = sample.raw.hex()
    return row


def _frame(frame: Frame) -> dict[str, object]:
    symbol, dso, address, _, inlined, *_ = frame
    return {"symbol": symbol, "dso": dso, "address": address, "inlined": inlined}
