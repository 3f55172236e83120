"""The maps by which probes follow calls, and what they say of those that did not return.

The table of watches has a row for each probe, whose cookie is that row's offset. The pending calls
are keyed by process and by the stack pointer on entry, which is the same at the return. So a call
may change threads or stacks meanwhile. Tail calls keep that stack pointer, and form a chain.

A forked child returns from calls that only its parent was seen to make. So the map of callers has,
by return address, the function of each direct call that went on to a tail call.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import IntFlag
from typing import NamedTuple

from bpfload.formats.abi.bpf import MapType
from bpfload.objects.spec import MapSpec
from bpfload.planner.plan import CALL_MAPS
from bpfload.sites.code.exits import Passage

WATCHES, PENDING, CALLERS = CALL_MAPS
MAX_PENDING = 1 << 18
_MAX_CALLERS = 1 << 12
_NO_PREALLOC = 1
_ALLOCATES_SAFELY = 0x060100  # from Linux 6.1, a probe's map may grow
_MAX_PREALLOCATED = 1 << 14


class Flag(IntFlag):
    PROBED = 1  # an entry at which a call starts that was asked for
    IMPORTED = 2  # an entry to which a jump through the PLT may lead
    OWN = 4  # see Exit for these four
    BORROWED = 8
    IN_CALLER = 16
    MOVED = 32
    GATE = 64  # a jump back to an entry probe
    AFTER = 128  # an exit whose probe runs in the caller
    SHARED = 256  # an exit that ends tail calls: one of its probes looks among the callers


class WatchRow(NamedTuple):
    """A row of the table. Each kind of probe uses some of the fields, and each has eight bytes."""

    group: int  # the calls of different programs are kept apart
    flags: int = 0
    stack: int = 0  # from the stack pointer here to that on entry
    to_entry: int = 0  # from this address to the function's
    cookie: int = 0  # the one that the user's program is to see
    owner: int = 0  # of an exit: the row of its function's entry
    calls: int = 0  # of an exit: how many probes it has
    passage: int = 0  # of a jump, with its Condition
    cases: int = 0
    register: int = 0  # an offset in pt_regs, or -1
    bits: int = 0
    unwound: int = 0  # the counts of a function's calls
    unseen: int = 0
    unrecorded: int = 0  # those that found no room, less the returns that found no call


ROW = struct.Struct(f"={len(WatchRow._fields)}q")
AT = {name: 8 * number for number, name in enumerate(WatchRow._fields)}

KEY_SIZE = 24  # process, group, stack pointer, goroutine
# A pending chain starts with these. For each call follow its function's row and address.
PASSAGE, DEPTH, RETURN_ADDRESS, IS_DIRECT, VISITS, CHAIN = range(0, 48, 8)
LINK_SIZE = 16


class Unreturned(NamedTuple):
    """The calls of one function for which its return probe did not fire."""

    function: str
    unwound: int  # by an exception, a panic, a longjmp or a thread's end
    unfinished: int  # when the process or the tracing ended; or unwound, with no later call there
    unseen: int  # they ended where no probe could be

    def __str__(self) -> str:
        causes = (
            (self.unwound, "unwound by an exception or a long jump"),
            (self.unfinished, "unfinished or unwound when tracing ended"),
            (self.unseen, "unseen, as after a tail call through a pointer"),
        )
        total = sum(self[1:])
        listed = "; ".join(f"{count} {cause}" for count, cause in causes if count)
        return f"no return of {self.function} was seen for {total} of its calls: {listed}"


def maps(rows: Iterable[WatchRow], longest_chain: int, kernel: int) -> dict[str, MapSpec]:
    table = b"".join(ROW.pack(*(n - (n >> 63 << 64) if n > 0 else n for n in row)) for row in rows)
    size = CHAIN + LINK_SIZE * longest_chain
    pending = MapSpec(PENDING, MapType.HASH, KEY_SIZE, size, MAX_PENDING, _NO_PREALLOC)
    if 0 < kernel < _ALLOCATES_SAFELY:
        pending = pending._replace(max_entries=_MAX_PREALLOCATED, flags=0)
    watches = MapSpec(WATCHES, MapType.ARRAY, 4, len(table), 1, data=table)
    callers = MapSpec(CALLERS, MapType.LRU_HASH, KEY_SIZE, LINK_SIZE, _MAX_CALLERS)
    return {WATCHES: watches, PENDING: pending, CALLERS: callers}


def unreturned(names: Mapping[int, str], table: bytes, chains: Iterable[bytes]) -> list[Unreturned]:
    """`names` has the probed functions, by row. The others are the contents of the two maps."""
    unfinished, gone = Counter[int](), Counter[int]()
    for chain in chains:
        words = memoryview(chain).cast("q")
        is_gone = words[PASSAGE // 8] >= Passage.IMPORT
        (gone if is_gone else unfinished).update(words[CHAIN // 8 :: 2][: words[DEPTH // 8]])
    found: dict[str, Unreturned] = {}
    for offset, name in names.items():
        row = WatchRow(*ROW.unpack_from(table, offset))
        # A moved return is taken off the unwound calls, perhaps before its own call is among them.
        pending = max(unfinished[offset] + min(row.unwound, 0), 0)
        counts = max(row.unwound, 0), pending, row.unseen + gone[offset] + max(row.unrecorded, 0)
        if any(counts):
            earlier = found.get(name, Unreturned(name, 0, 0, 0))[1:]
            found[name] = Unreturned(name, *map(sum, zip(earlier, counts, strict=True)))
    return list(found.values())
