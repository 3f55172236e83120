"""The maps by which probes follow calls.

The table of watches has a row for each probe, whose cookie is that row's offset. The pending calls
are keyed by process and by the stack pointer on entry, which is the same at the return. So a call
may change threads or stacks meanwhile. Tail calls keep that stack pointer, and form a chain.

A forked child returns from calls that only its parent was seen to make. So the map of callers has,
by return address, the function of each direct call that went on to a tail call.

What an entry keeps for its return is a record in a map of its own, so that only those calls pay for
it. Its key is the chain's, with the call's place there and the birth of its process. It ends
with a copy of that key, and its Tenure. A chain and a record each have the id of their process as
their last word.

The shelf holds the chains whose place a later call has taken, their records, and the
digests of their callers' frames: see `shelf_code`. Most were unwound and never come back, so there
the oldest make way.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum, IntFlag, auto

from bpfload.asm.encoding import signed
from bpfload.formats.abi.bpf import MapType
from bpfload.objects.spec import MapSpec
from bpfload.planner.plan import CALL_MAPS
from bpfload.sites.code.exits import Passage
from bpfload.tuples import NamedTuple

WATCHES, PENDING, CALLERS, KEPT, SHELF, SHELVED_RECORDS, SHELVED_FRAMES = CALL_MAPS
SHELF_MAPS = SHELF, SHELVED_RECORDS, SHELVED_FRAMES
MAX_PENDING = 1 << 18
_MAX_CALLERS = 1 << 12
_MAX_SHELVED, _SHELF_BYTES = 1 << 13, 1 << 22
_NO_PREALLOC = 1
_ALLOCATES_SAFELY = 0x060100  # from Linux 6.1, a probe's map may grow
_PREALLOCATED_SHARE = 16
_MAX_BYTES = 1 << 28  # in the values of one map


class Pairing(Enum):
    """What leads from a call's entry to its return."""

    CHAIN = auto()  # our own probes on its exits
    URETPROBE = auto()
    KRETPROBE = auto()
    TRAMPOLINE = auto()


class Tenure(IntEnum):
    """Adding and deleting a record take a tenth of a uretprobe's time, so some are used again."""

    BRIEF = 0  # it is deleted at its call's return
    LASTING = 1
    IDLE = 2  # a lasting one, whose call has returned


class Flag(IntFlag):
    PROBED = 1  # an entry at which a call starts that was asked for
    IMPORTED = 2  # an entry to which a jump through the PLT may lead
    OWN = 4  # see ExitProbe for these four
    BORROWED = 8
    IN_CALLER = 16
    MOVED = 32
    GATE = 64  # a jump back to an entry probe
    AFTER = 128  # an exit whose probe runs in the caller
    SHARED = 256  # an exit that ends tail calls: one of its probes looks among the callers
    KEEPS = 512  # an entry that keeps values for its return
    NEVER_UNWOUND = 1024  # an entry in a program that has no means to abandon a call
    MARK = 2048  # a place on the way to an exit
    PAIRED = 4096  # an entry whose return the kernel's uretprobe sees


class WatchRow(NamedTuple):
    """A row of the table. Each kind of probe uses some of the fields, and each has eight bytes."""

    group: int  # the calls of different programs are kept apart
    flags: int = 0
    stack: int = 0  # from the stack pointer here to that on entry
    to_entry: int = 0  # from this address to the function's
    cookie: int = 0  # the one that the user's program is to see
    owner: int = -1  # the row of its function's entry, if that function was asked for
    calls: int = 0  # of an exit: how many probes it has
    passage: int = 0  # of a jump, with its Condition
    cases: int = 0
    register: int = 0  # an offset in pt_regs, or -1
    bits: int = 0
    exit: int = 0  # of a mark, whose `stack` counts from its `register`
    unwound: int = 0  # the counts of a function's calls
    unseen: int = 0
    unrecorded: int = 0  # those that found no room, less the returns that found no call
    unentered: int = 0  # the returns that found no record of their entry
    copies_stacks: int = 0  # in the first row: some call has outlived the loss of its place
    lasting: int = 0  # in the first row: how many such records have been made


ROW = struct.Struct(f"={len(WatchRow._fields)}q")

KEY_SIZE = 24  # process, group, stack pointer, goroutine
KEPT_KEY_SIZE = KEY_SIZE + 8
RECORD_TAIL = KEPT_KEY_SIZE + 16
MAX_LASTING, LARGEST_LASTING = 4096, 128  # records, and the bytes of one
DIGESTS, DIGESTED_SIZE = 8, 128  # of the stack above a call: how many parts, and the bytes of each
CHAIN_FIELDS = (
    "passage", "depth", "return_address", "is_direct", "visits",
    "fingerprint", "displaces", "has_twin", *["frames"] * DIGESTS, "links",
)  # fmt: skip
LINK_SIZE = 16  # the row and the address of a call's function


def chain_size(longest_chain: int) -> int:
    return 8 * CHAIN_FIELDS.index("links") + LINK_SIZE * longest_chain + 8


def row_mask(rows_size: int) -> int:
    return (1 << rows_size.bit_length()) - 8


def maps(rows: Iterable[WatchRow], longest: int, record_size: int, kernel: int) -> list[MapSpec]:
    def by_call(name: str, key_size: int, size: int) -> MapSpec:
        most = min(MAX_PENDING, _MAX_BYTES // size)
        if 0 < kernel < _ALLOCATES_SAFELY:
            return MapSpec(name, MapType.HASH, key_size, size, most // _PREALLOCATED_SHARE)
        return MapSpec(name, MapType.HASH, key_size, size, most, _NO_PREALLOC)

    def shelf(name: str, size: int, entries: int = _MAX_SHELVED) -> MapSpec:
        most = min(entries, _SHELF_BYTES // size)
        return MapSpec(name, MapType.LRU_HASH, KEPT_KEY_SIZE, size, most)

    table = b"".join(ROW.pack(*(signed(n, 64) for n in row)) for row in rows)
    table = table.ljust(row_mask(len(table)) + ROW.size + record_size + RECORD_TAIL, b"\0")
    specs = [
        MapSpec(WATCHES, MapType.ARRAY, 4, len(table), 1, data=table),
        by_call(PENDING, KEY_SIZE, chain_size(longest)),
        MapSpec(CALLERS, MapType.LRU_HASH, KEY_SIZE, LINK_SIZE, _MAX_CALLERS),
        shelf(SHELF, chain_size(longest)),
    ]
    if record_size:
        specs.append(by_call(KEPT, KEPT_KEY_SIZE, record_size + RECORD_TAIL))
        specs.append(shelf(SHELVED_RECORDS, record_size + RECORD_TAIL))
        specs.append(shelf(SHELVED_FRAMES, 8, 4 * _MAX_SHELVED))
    return specs


def calls_in(chain: bytes) -> list[tuple[int, bool]]:
    """List each call's row, and whether it has gone where no probe may be."""
    words = memoryview(chain).cast("q")
    (passage, depth), links = words[:2], words[CHAIN_FIELDS.index("links") :]
    return [(row, passage >= Passage.IMPORT) for row in links[::2][:depth]]


def paired_rows(table: bytes) -> dict[int, int]:
    """By group, the rows of the calls that have no chain. Only a record shows one as pending."""
    offsets = range(0, len(table) - ROW.size + 1, ROW.size)
    rows = ((WatchRow(*ROW.unpack_from(table, offset)), offset) for offset in offsets)
    return {row.group: offset for row, offset in rows if row.flags & Flag.PAIRED}


def paired_call(key: bytes, record: bytes, rows: Mapping[int, int]) -> list[tuple[int, bool]]:
    """List a record's call as `calls_in` would, if it is pending and has one of those rows."""
    group, tenure = memoryview(key).cast("I")[1], memoryview(record).cast("q")[-2]
    return [(rows[group], False)] if group in rows and tenure != Tenure.IDLE else []
