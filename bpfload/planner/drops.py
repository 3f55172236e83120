"""Makes programs count the events that find no room in a ring buffer, as the kernel does not.

A ring that the code names has a counter in one array. One that is chosen at run time, such as an
inner map, is counted in a hash under the id that the kernel gave it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, U32, U64, Listing, expanded
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import Label, MapRef, MapValueRef
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.flags import BPF_NOEXIST
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.spec import MapSpec, ObjectSpec
from bpfload.planner.kernel_types import member_offset
from bpfload.planner.notes import Notes
from bpfload.planner.plan import Options
from bpfload.planner.sends import sends
from bpfload.planner.stack_depth import frame_size
from bpfload.target import Target

BY_NAME, BY_ID = MAPS = ("bpfload.drops", "bpfload.drops_id")
_HELPERS = (Helper.ringbuf_output, Helper.ringbuf_reserve, Helper.ringbuf_reserve_dynptr)
_STACK_NEEDED = 24  # bytes: the ring's id, the call's result, and a new count
_SPARE_IDS, _MOST_IDS = 1024, 1 << 16  # inner maps may be replaced while the programs run


def rings(maps: Mapping[str, MapSpec]) -> list[str]:
    """The declared rings, in the order of their counters."""
    return [name for name, spec in maps.items() if spec.type == MapType.RINGBUF]


def uncounted(function: str, reason: str) -> str:
    return f"events that {function} drops from a full ring buffer cannot be counted: {reason}"


class DropCounting:
    """Adds the counters to the functions of one plan."""

    def __init__(self, spec: ObjectSpec, target: Target, options: Options, notes: Notes) -> None:
        self._target, self._notes, self._rings = target, notes, rings(spec.maps)
        has_rings = any((m.inner or m).type == MapType.RINGBUF for m in spec.maps.values())
        # `check` reports tags, which must be those that any other loader gets.
        self._wanted = has_rings and options.count_drops and not options.verify_only

    def counted(self, functions: Sequence[Function]) -> Sequence[Function]:
        return [self._counted(function) for function in functions] if self._wanted else functions

    def maps(self, declared: Mapping[str, MapSpec], used: Collection[str]) -> dict[str, MapSpec]:
        """Those of the counters' maps that are `used`."""
        inner = sum(spec.max_entries for spec in declared.values() if spec.inner)
        room = min(len(self._rings) + inner, _MOST_IDS) + _SPARE_IDS
        by_name = MapSpec(BY_NAME, MapType.ARRAY, 4, 8 * len(self._rings), 1)
        by_id = MapSpec(BY_ID, MapType.HASH, 4, 8, room)
        return {spec.name: spec for spec in (by_name, by_id) if spec.name in used}

    def _counted(self, function: Function) -> Function:
        insns = function.insns
        calls = {at: ring for at, ring, _ in sends(insns) if insns[at].imm in _HELPERS}
        frame = frame_size(function) if None in calls.values() else 0

        def count(at: int, insn: Insn) -> Listing | None:
            if at in calls and (ring := calls[at]) in self._rings:
                return _count_by_name(insn, self._rings.index(ring))
            if at in calls and not ring and (id_at := self._id_offset(function, frame)):
                return _count_by_id(insn, id_at, frame)
            return None

        return expanded(function, count) if calls else function

    def _id_offset(self, function: Function, frame: int) -> int | None:
        """Where a map keeps its id. None, with a warning, if `function` cannot count by that."""
        btf = self._target.btf()
        offset = member_offset(btf, "bpf_map.id") if btf else None
        if offset and frame + _STACK_NEEDED <= op.STACK_SIZE:
            return offset
        lack = "its stack is full" if offset else "the kernel has no BTF"
        self._notes.warn(uncounted(function.name, f"it picks the ring at run time, and {lack}"))
        return None


def _call(a: Listing, call: Insn, sent: Label) -> None:
    """Make the user's call, and go to `sent` unless it failed. r1 to r5 are free after it."""
    a.include([call])
    if call.imm == Helper.ringbuf_reserve:
        # After `!= 0`, Linux 6.1 would take the user's own test for NULL to go either way.
        a.jgt(R0, 0, sent, why="the ring had room")
    else:
        a.jeq(R0, 0, sent, why="the ring had room")


def _count_by_name(call: Insn, number: int) -> Listing:
    a, sent = Listing("drops"), Label("not_dropped")
    _call(a, call, sent)
    a.load_wide(R1, MapValueRef(BY_NAME, 8 * number), why="the number of this ring's drops")
    a.mov(R2, 1, why="one more drop")
    a.atomic_add(U64, R1[0], R2, why="add atomically, as other CPUs count too")
    a.place(sent)
    return a


def _count_by_id(call: Insn, id_at: int, frame: int) -> Listing:
    a, sent, restore = Listing("drops"), Label("not_dropped"), Label("counted")
    key, spare, zero = -frame - 8, -frame - 16, -frame - 24

    def aim() -> None:
        a.load_wide(R1, MapRef(BY_ID), why="the drops of each ring")
        a.address_of(R2, FP[key], what="the ring's id")

    a.load(U32, R0, R1[id_at], why="the id of the ring that was chosen")
    a.store(U32, FP[key], R0, why="keep the id, as the call clobbers r1")
    _call(a, call, sent)
    a.store(U64, FP[spare], R0, why="keep the call's result")
    a.store(U64, FP[zero], 0, why="a new count starts at zero")
    aim()
    a.address_of(R3, FP[zero], what="the new count")
    a.mov(R4, BPF_NOEXIST, why="keep the count that the ring may have")
    a.call(Helper.map_update_elem, why="give the ring a count")
    aim()
    a.call(Helper.map_lookup_elem, why="find the ring's count")
    a.jeq(R0, 0, restore, why="the verifier needs this test")
    a.mov(R1, 1, why="one more drop")
    a.atomic_add(U64, R0[0], R1, why="add atomically, as other CPUs count too")
    a.place(restore)
    a.load(U64, R0, FP[spare], why="restore the call's result")
    a.place(sent)
    return a
