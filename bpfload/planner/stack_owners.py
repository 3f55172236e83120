"""Makes programs note whose each user stack is, as a STACK_TRACE map holds only addresses."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, U32, U64, Listing, expanded
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.refs import Label, MapRef
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.flags import BPF_F_USER_STACK, BPF_NOEXIST
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.spec import MapSpec
from bpfload.planner.drafts import DraftPlan
from bpfload.planner.stack_depth import frame_size
from bpfload.target import PidNamespace

OWNERS = "bpfload.owners"
KEY = struct.Struct("=II")  # a stack id and a pid. The value is the time when it was first seen

_ENTRIES = 1 << 15  # the reader keeps emptying it
_STACK_NEEDED, _FRAME_ALIGNMENT = 24, 32


def add_owners(plan: DraftPlan) -> None:
    """An extension, for an object whose stack ids all refer to one map."""
    if sum(spec.type == MapType.STACK_TRACE for spec in plan.maps.values()) == 1:
        namespace = plan.target.pid_namespace()
        plan.wrap(lambda draft: draft._replace(functions=_noting(draft.functions, namespace)))
        plan.add_maps(MapSpec(OWNERS, MapType.HASH, KEY.size, 8, _ENTRIES))


def _noting(functions: Sequence[Function], namespace: PidNamespace | None) -> Sequence[Function]:
    def noting(function: Function) -> Function:
        frame = frame_size(function)
        return expanded(
            function,
            lambda _, i: _note(i, frame, namespace) if i.helper == Helper.get_stackid else None,
        )

    if calls_helper(functions, Helper.get_stackid) and _has_room(functions):
        return [noting(function) for function in functions]
    return functions


def _has_room(functions: Sequence[Function]) -> bool:
    """The kernel limits the stack of all the functions in a chain of calls together."""
    sizes = [frame_size(function) + _STACK_NEEDED for function in functions]
    return sum(size + -size % _FRAME_ALIGNMENT for size in sizes) <= op.STACK_SIZE


def _note(call: Insn, frame: int, namespace: PidNamespace | None) -> Listing:
    a, done = Listing("owners"), Label("noted")
    key, time, result = -frame - 8, -frame - 16, -frame - 24
    a.store(U64, FP[key], R3, why="keep the flags, as the call clobbers r3")
    a.include([call])
    a.jslt(R0, 0, done, why="skip the note: no stack was stored")
    a.load(U64, R1, FP[key], why="take the call's flags back")
    a.and_(R1, BPF_F_USER_STACK, why="is it a user stack?")
    a.jeq(R1, 0, done, why="skip the note: a kernel stack is alike in every process")
    a.store(U64, FP[result], R0, why="keep the stack's id")
    if namespace:
        a.mov(R1, namespace.device, why="the device of our pid namespace")
        a.mov(R2, namespace.inode, why="the inode of our pid namespace")
        a.address_of(R3, FP[key], what="the key, for the thread id and the process id")
        a.mov(R4, KEY.size, why="the size of both ids")
        a.call(Helper.get_ns_current_pid_tgid, why="get the ids, or zeros in another namespace")
    else:
        a.call(Helper.get_current_pid_tgid, why="get the process id above the thread id")
        a.store(U64, FP[key], R0, why="put both ids into the key")
    a.load(U64, R0, FP[result], why="take the stack's id back")
    a.store(U32, FP[key], R0, why="the stack's id replaces the thread id in the key")
    a.call(Helper.ktime_get_ns, why="get the time, as an execve changes what addresses mean")
    a.store(U64, FP[time], R0, why="the time is the note's value")
    a.load_wide(R1, MapRef(OWNERS), why="the map of the stacks' owners")
    a.address_of(R2, FP[key], what="the key")
    a.address_of(R3, FP[time], what="the value")
    a.mov(R4, BPF_NOEXIST, why="keep the first time, if the stack was seen before")
    a.call(Helper.map_update_elem, why="note the stack's owner")
    a.load(U64, R0, FP[result], why="restore the call's result")
    a.place(done)
    return a
