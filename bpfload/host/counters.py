"""perf's names for the events that every PMU offers."""

from __future__ import annotations

import errno
import re

from bpfload.errors import ResolveError, suggest
from bpfload.linux import perf
from bpfload.linux.refusals import Hints

# In the order of their numbers; "|" parts other spellings.
_NAMES = {
    perf.HARDWARE: "cycles|cpu-cycles instructions cache-references cache-misses "
    "branches|branch-instructions branch-misses bus-cycles stalled-cycles-frontend "
    "stalled-cycles-backend ref-cycles",
    perf.SOFTWARE: "cpu-clock task-clock page-faults|faults context-switches|cs "
    "cpu-migrations|migrations minor-faults major-faults alignment-faults emulation-faults "
    "dummy bpf-output",
}
EVENTS = {
    name: (kind, number)
    for kind, names in _NAMES.items()
    for number, spellings in enumerate(names.split())
    for name in spellings.split("|")
}
_NO_COUNTER = ("this machine has no such counter, as is usual in a VM", "cpu-clock")
HINTS: Hints = {
    errno.ENOENT: _NO_COUNTER,
    errno.EOPNOTSUPP: _NO_COUNTER,
    errno.EINVAL: ("the rate is too high", "stay below kernel.perf_event_max_sample_rate"),
}


def attr(name: str) -> perf.Attr:
    if name in EVENTS:
        return perf.Attr(*EVENTS[name])
    if re.fullmatch(r"r[0-9a-fA-F]{1,16}", name):
        return perf.Attr(perf.RAW, int(name[1:], 16))
    raise ResolveError(f"there is no event named {name!r}", remedy=suggest(name, EVENTS))
