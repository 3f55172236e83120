"""What each site of a tree stands for, and what its records and the kernel's tables hold."""

from __future__ import annotations

import struct
from enum import IntEnum, IntFlag
from typing import TYPE_CHECKING

from bpfload.formats.abi.bpf import MapType
from bpfload.objects.spec import MapSpec
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.lang.ir import Value
    from bpfload.query.calls.failures import FailureRule
    from bpfload.query.hits import Hit
    from bpfload.sites.callees.search import Callee

MAX_EVENTS = 200_000  # of one tree
MAX_ROOTS = 65_536  # running at once
MAX_SITES = 65_536
# A callee is hot if it has so many calls in so short a time, and so many for each of the root's.
HOT_CALLS, HOT_NS, HOT_RATIO = 20_000, 4 * 10**9, 100


class Step(IntEnum):
    """At one address, the lower one comes first."""

    LANDING = 0  # an exception or a long jump may arrive here
    THROW = 1
    JUMPED_TO = 2  # it is probed only for a callee's return, and only counted, as it may be hot
    ENTRY = 3
    INLINED = 4
    SYSCALL = 5
    SYSCALL_RETURN = 6
    RETURN = 7


class SiteRole(NamedTuple):
    """A function's RETURN has the number after its ENTRY's."""

    step: Step
    callee: Callee | None = None
    # The frame is the stack pointer as it was before the call. A return in the kernel has none.
    frame: Value | None = None
    returns_to: Value | None = None
    failure: FailureRule | None = None  # how a RETURN's result tells that the call has failed

    def error_in(self, hit: Hit) -> str | None:
        if self.failure is None:
            return None
        values = hit.values
        if self.failure.test:
            return self.failure.error(values["retval"]) if values["failed"] else None
        return None if values["retval"] is None else self.failure.error(values["retval"])

    @property
    def is_of_root(self) -> bool:
        is_own = self.step in (Step.ENTRY, Step.RETURN)
        return bool(is_own and self.callee and self.callee.is_root)


class Outcome(IntFlag):
    """What an event means for its tree."""

    OPENS = 1
    CLOSES = 2  # the root returns
    UNWOUND = 4  # the thread's root was gone before this event, which is no part of its tree
    REJECTED = 8  # a condition at the root's return is false


class Trailer(NamedTuple):
    """The words behind each hit. The first two are the key of its thread or goroutine."""

    task: int
    context: int
    began: int  # the time of the tree's root
    number: int  # counts the tree's events, lost ones too
    outcome: int
    frame: int
    returns_to: int
    ip: int


TRAILER = struct.Struct("=QQQqqqQQ")
ROOTS, LOSSES, HEAT, TALLIES = "roots", "losses", "heat", "tallies"
ROOT_FIELDS = "began", "number", "frame", "returns_to", "pending", "execs"
HEAT_FIELDS = "is_hot", "calls", "since", "roots"
TALLY_FIELDS = "roots", "hot", "oversized"
MAPS = [
    MapSpec(ROOTS, MapType.HASH, 16, 8 * len(ROOT_FIELDS), MAX_ROOTS),
    # By a tree's `began`, the number of its last lost event. No later one may come to show that.
    MapSpec(LOSSES, MapType.LRU_HASH, 8, 8, 4096),
    MapSpec(HEAT, MapType.ARRAY, 4, 8 * len(HEAT_FIELDS), MAX_SITES),
    MapSpec(TALLIES, MapType.ARRAY, 4, 8 * len(TALLY_FIELDS), 1),
]
