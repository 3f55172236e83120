"""The meter: code in each program that counts its runs and their time, for the overhead's budget.

Each program is first made to serve one probe alone, so that a probe can be taken off by itself.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Real

from bpfload.asm.builder import FP, R0, R1, R2, R6, R7, U64, Listing, expanded
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label, MapValueRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.hooks import BtfHook, Kprobe, Point, Uprobe
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.planner import guard
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.plan import METER
from bpfload.planner.points import Located
from bpfload.planner.program import prepend
from bpfload.planner.stack_depth import frame_size

# CPUs add to different stripes, so that they seldom fight over a cache line.
STRIPES, SLOT = 16, struct.Struct("=QQ")  # runs, and nanoseconds
_CACHE_LINE, _WHOLE_STACK = 64, 512
_LONGEST_RUN = 250_000  # nanoseconds. One that seems longer was most likely preempted


def divide_by_probe(plan: DraftPlan) -> None:
    """An extension, for the user's programs. Only those that merely trace can be taken off."""
    if not (isinstance(percent := plan.options.max_overhead, Real) and float(percent) > 0):
        raise UsageError(f"max_overhead cannot be {percent!r}", remedy="a percentage, such as 5")

    def divided(draft: Draft) -> Iterator[Draft]:
        if draft.is_internal or not draft.points or not _only_observes(draft.kind):
            return iter([draft])
        return _divided(draft, lambda at: (at[1] and at[1].owner) or draft.program.name)

    plan.drafts = [each for draft in plan.drafts for each in divided(draft)]


def add_meters(plan: DraftPlan) -> None:
    """An extension. Our own programs are charged to the probes that they serve."""
    users = defaultdict[object, set[str]](set)
    for draft in plan.drafts:
        for point, _ in () if draft.is_internal else draft.points:
            users[_bond(plan, draft, point)].add(draft.probe)

    def served(draft: Draft, located: Located) -> str:
        probes = users[_bond(plan, draft, located[0])]
        return min(probes) if len(probes) == 1 else ""

    drafts: list[Draft] = []
    for draft in plan.drafts:
        is_ours = draft.is_internal and draft.points
        drafts += _divided(draft, partial(served, draft)) if is_ours else [draft]
    stripe = -(-SLOT.size * len(drafts) // _CACHE_LINE) * _CACHE_LINE
    plan.add_maps(MapSpec(METER, MapType.ARRAY, 4, STRIPES * stripe, 1))
    plan.drafts = [
        _metered(draft, number, stripe) if draft.probe else draft
        for number, draft in enumerate(drafts)
    ]


def readings(value: bytes, slot: int) -> tuple[int, int]:
    """Give a program's runs and nanoseconds, from the map's value."""
    places = range(SLOT.size * slot, len(value), len(value) // STRIPES)
    runs, times = zip(*(SLOT.unpack_from(value, at) for at in places), strict=True)
    return sum(runs), sum(times)


def place_of(point: Point) -> object:
    """The programs at one place share its trap."""
    if isinstance(point, Uprobe):
        return point.path, point.file_offset, point.is_return
    return point.name if isinstance(point, BtfHook) else point


def _bond(plan: DraftPlan, draft: Draft, point: Point) -> object:
    """What ties a program of ours to the user's: a group of followed calls, or else the place."""
    if isinstance(point, Uprobe | Kprobe) and any(
        i.part == "calls" for i in draft.functions[0].insns
    ):
        from bpfload.planner.calls.tables import ROW, WATCHES, WatchRow

        return WatchRow(*ROW.unpack_from(plan.maps[WATCHES].data or b"", point.cookie)).group
    return place_of(point) if isinstance(point, Uprobe | BtfHook) else object()


def _only_observes(kind: SectionKind) -> bool:
    with suppress(UsageError):  # it decides what the kernel does
        return guard.verdict(kind._replace(any_task=False)) is not None
    return False


def _divided(draft: Draft, probe_at: Callable[[Located], str]) -> Iterator[Draft]:
    points = defaultdict[str, list[Located]](list)
    for located in draft.points:
        points[probe_at(located)].append(located)
    return (draft._replace(points=its, probe=probe) for probe, its in points.items())


def _metered(draft: Draft, slot: int, stripe: int) -> Draft:
    entry, *callees = draft.functions
    began = FP[-frame_size(entry) - 8]

    def address(a: Listing) -> None:
        """Leave the slot's address in r1."""
        a.call(Helper.get_smp_processor_id, why="each CPU has a stripe of the meter")
        a.and_(R0, STRIPES - 1, why="the stripe's number")
        a.mul(R0, stripe, why="the stripe's offset")
        a.load_wide(
            R1, MapValueRef(METER, SLOT.size * slot), why="this program's slot in the meter"
        )
        a.add(R1, R0, why="the slot in this CPU's stripe")

    def at_exit(_: int, insn: Insn) -> Listing | None:
        if not insn.is_exit:
            return None
        a, short = Listing("timer"), Label("short_run")
        a.mov(R6, R0, why="calls clobber r0; keep the result")
        a.call(Helper.ktime_get_ns, why="the run ends now")
        a.load(U64, R1, began, why="the time when the run began")
        a.mov(R7, R0, why="calls clobber r0; keep the time")
        a.sub(R7, R1, why="how long the run took")
        a.jle(R7, _LONGEST_RUN, short, why="a longer run was most likely preempted")
        a.mov(R7, _LONGEST_RUN, why="charge only so much for a preempted run")
        a.place(short)
        address(a)
        a.atomic_add(U64, R1[8], R7, why="add the run's time to the meter")
        a.mov(R0, R6, why="hand the result back")
        a.include([insn])
        return a

    count, timer, end = Listing("meter"), Listing("timer"), Listing("meter")
    count.mov(R6, R1, why="calls clobber r1; keep ctx")
    address(count)
    count.mov(R2, 1, why="one more run")
    count.atomic_add(U64, R1[0], R2, why="count the run in the meter")
    if frame_size(entry) + 16 <= _WHOLE_STACK:
        timer.call(Helper.ktime_get_ns, why="the run begins now")
        timer.store(U64, began, R0, why="keep the time when the run began")
        entry = expanded(entry, at_exit)
    end.mov(R1, R6, why="hand ctx back")
    return draft._replace(functions=(prepend(entry, count, timer, end), *callees), slot=slot)
