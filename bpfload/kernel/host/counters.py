"""perf's names for the events that every PMU offers."""

from __future__ import annotations

import errno
import re

from bpfload.errors import ResolveError, suggest
from bpfload.kernel.linux.refusals import Hints
from bpfload.perfdata.attr import GENERIC_EVENTS, RAW_COUNTER, Attr

_SPELLINGS = {
    "cpu-cycles": "cycles",
    "branch-instructions": "branches",
    "faults": "page-faults",
    "cs": "context-switches",
    "migrations": "cpu-migrations",
}
EVENTS = GENERIC_EVENTS | {other: GENERIC_EVENTS[name] for other, name in _SPELLINGS.items()}
_NO_COUNTER = ("this machine has no such counter, as is usual in a VM", "cpu-clock")
HINTS: Hints = {
    errno.ENOENT: _NO_COUNTER,
    errno.EOPNOTSUPP: _NO_COUNTER,
    errno.EINVAL: ("the rate is too high", "stay below kernel.perf_event_max_sample_rate"),
}


def attr(name: str) -> Attr:
    if name in EVENTS:
        return Attr(*EVENTS[name])
    if re.fullmatch(r"r[0-9a-fA-F]{1,16}", name):
        return Attr(RAW_COUNTER, int(name[1:], 16))
    raise ResolveError(f"there is no event named {name!r}", remedy=suggest(name, EVENTS))
