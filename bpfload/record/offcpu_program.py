"""The BPF programs that time waits. They are generated, so recording needs no compiler.

`switch_out` notes a wait of a task in scope, `waking` adds who ends it, and `switch_in` sends or
sums it, and forgets it. A wait is kept in the very form in which it is sent: a headerless sample.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from bpfload.asm.builder import (
    FP,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    U8,
    U32,
    U64,
    Address,
    Listing,
    Register,
    Width,
)
from bpfload.asm.refs import Label, MapRef, MapValueRef
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.objects.hooks import RawTracepoint
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.perfdata import attr
from bpfload.perfdata.samples import CONTEXT_USER
from bpfload.planner import guard
from bpfload.planner.drafts import DraftPlan, own_draft
from bpfload.record import conventions
from bpfload.record.options import RecordOptions

WAITS, SUMS, LOST = "bpfload.waits", "bpfload.sums", "bpfload.lost"
WAIT_EVENTS, STACK_EVENTS, _SCRATCH = "bpfload.waited", "bpfload.stacks", "bpfload.scratch"

# ADDR holds the waker and ID the reason. TIME is when the wait began.
EMBEDDED = attr.TID | attr.TIME | attr.ADDR | attr.ID | attr.PERIOD | attr.CALLCHAIN
_PID, _TID, _START, _WAKER, _REASON, _PERIOD, _DEPTH, _CHAIN = 0, 4, 8, 16, 24, 32, 40, 48
# A stack event's raw data is the start of its wait: the pid, the tid and the time.
STACK_KEY = struct.Struct("=iiQ")
# A sum: nanoseconds, and when its last wait ended.
SUM = struct.Struct("=QQ")
# What there was no room for: nanoseconds of waits that could not be sent, and waits not timed.
LOSSES = struct.Struct("=QQ")

_MOST_FRAMES = 127
_NO_EXIST, _USER_STACK, _THIS_CPU = 1, 1 << 8, 0xFFFFFFFF
_PF_KTHREAD, _TASK_DEAD = 0x200000, 0x80
# Of the preempt count: serving a softirq, or inside a hardirq or an NMI.
# Kernels that also count how often interrupts are disabled have moved the last two up.
_IN_INTERRUPT, _IN_INTERRUPT_MOVED = 0xFF0100, 0x7F000100
_FIRST_PID_NAMESPACE, _MOST_NAMESPACE_LEVELS = 0xEFFFFFFC, 8
_KEY, _VALUE, _SUM = -8, -16, -32  # places on the stack


class OffCpuSettings(NamedTuple):
    threshold_ns: int
    frame_pointers: bool  # else stacks are copied at each switch, and every wait is sent
    most_stacks: int
    most_tasks: int
    pid_namespace: int  # its inode


def add_programs(plan: DraftPlan, options: RecordOptions) -> None:
    settings = OffCpuSettings(
        options.threshold_ns,
        options.call_graph == "fp",
        options.off_cpu_stacks,
        options.off_cpu_tasks,
        os.stat("/proc/self/ns/pid").st_ino,
    )
    btf = plan.target.btf()
    if btf is None:
        cause = "this kernel has no BTF, which tells where a task keeps its state"
        raise UnsupportedError("cannot record off-CPU time", cause, "CONFIG_DEBUG_INFO_BTF=y")
    size = _wait_size(settings)
    specs = [
        MapSpec(WAITS, MapType.HASH, 4, size, settings.most_tasks),
        MapSpec(_SCRATCH, MapType.PERCPU_ARRAY, 4, size, 1),
        MapSpec(LOST, MapType.ARRAY, 4, LOSSES.size, 1),
        MapSpec(WAIT_EVENTS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus()),
        MapSpec(SUMS, MapType.HASH, size, SUM.size, settings.most_stacks)
        if settings.frame_pointers
        else MapSpec(STACK_EVENTS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus()),
    ]
    plan.add_maps(*specs)
    # What ends a wait is attached before what begins one, so that no wait misses its end.
    parts: list[tuple[Callable[[_Code], None], str]] = [
        (_Code.switch_in, "sched_switch"),
        (_Code.waking, "sched_waking"),
        (_Code.switch_out, "sched_switch"),
    ]
    for write, tracepoint in parts:
        code, name = _Code(btf, settings), write.__name__
        if write is _Code.switch_out and plan.options.scope != "all":
            code.include(guard.guard(plan.options.scope, 0, user_code=True))
        write(code)
        code.place(code.done)
        code.mov(R0, 0)
        code.exit()
        hook = RawTracepoint(tracepoint)
        kind = SectionKind(ProgType.RAW_TRACEPOINT, hook=hook)
        draft = own_draft(code.function(name), "times waits", kind, [(hook, None)])
        plan.drafts.append(draft._replace(is_guarded=False))


def pack_wait(pid: int, tid: int, start: int, chain: tuple[int, ...], size: int) -> bytes:
    """A sleep, as `switch_out` would have noted it."""
    chain = chain[: (size - _CHAIN) // 8]
    fields = (pid, tid, start, 0, conventions.SLEEP, 0, len(chain), *chain)
    return struct.pack(f"=ii{5 + len(chain)}Q", *fields).ljust(size, b"\0")


def _wait_size(settings: OffCpuSettings) -> int:
    return _CHAIN + 8 * (_MOST_FRAMES + 1) * settings.frame_pointers


class _Code(Listing):
    """Throughout, r6 is ctx, r7 the wait and r8 a task."""

    def __init__(self, btf: Btf, settings: OffCpuSettings) -> None:
        super().__init__()
        self._btf, self._settings = btf, settings
        self.done = Label("done")

    def switch_out(self) -> None:
        """sched_switch(preempt, prev, next): prev is still the current task."""
        self.mov(R6, R1)
        self.load(U64, R8, R6[8], why="prev")
        self._read(R0, R8, "task_struct.flags", U32)
        self.jset(R0, _PF_KTHREAD, self.done, why="kernel threads have no user stack")
        self.store(U32, FP[_KEY], 0)
        self._find(R7, _SCRATCH, self.done)
        self._note_reason()
        self._note_current_task(R7[_PID], self.done)
        self.store(U64, R7[_WAKER], 0)
        self.store(U64, R7[_PERIOD], 0)
        self.store(U64, R7[_DEPTH], 0)
        self.call(Helper.ktime_get_ns)
        self.store(U64, R7[_START], R0)
        if self._settings.frame_pointers:
            self._note_call_chain()
        else:
            self.mov(R9, STACK_KEY.size)
            self._send(STACK_EVENTS, R9)
        self._key_of(R8)
        self._point_at_key(WAITS)
        self.mov(R3, R7)
        self.mov(R4, 0)
        self.call(Helper.map_update_elem)
        self.jeq(R0, 0, self.done)
        self.mov(R9, 1)
        self._count_loss(8, R9)

    def waking(self) -> None:
        """sched_waking(task) runs in the waker, or in an interrupt of any task."""
        by_task, outsider = Label("by_task"), Label("outsider")
        self.load(U64, R8, R1[0], why="the task that is woken")
        self._key_of(R8)
        self._find(R7, WAITS, self.done)
        self.call(Helper.get_current_task)
        self.mov(R8, R0)
        if not self._read_preempt_count(R0):
            return
        moved = self._btf.first("local_interrupt_disable_state", Kind.VAR)
        self.and_(R0, _IN_INTERRUPT_MOVED if moved else _IN_INTERRUPT)
        self.jeq(R0, 0, by_task)
        self.store(U64, R7[_WAKER], conventions.INTERRUPT)
        self.goto(self.done)
        self.place(by_task)
        self._note_current_task(FP[_SUM], outsider)
        self.load(U32, R0, FP[_SUM + _PID])
        self.load(U32, R1, FP[_SUM + _TID])
        self.lsh(R0, 32)
        self.or_(R0, R1)
        self.store(U64, R7[_WAKER], R0)
        if self._settings.pid_namespace != _FIRST_PID_NAMESPACE:
            self.goto(self.done)
            self.place(outsider)
            self.store(U64, R7[_WAKER], conventions.OUTSIDER)

    def switch_in(self) -> None:
        """Only tasks in scope have a wait, so this needs no guard."""
        send, forget = Label("send"), Label("forget")
        self.mov(R6, R1)
        self.load(U64, R8, R6[16], why="next")
        self._key_of(R8)
        self._find(R7, WAITS, self.done)
        self.call(Helper.ktime_get_ns)
        self.store(U64, FP[_SUM + 8], R0)
        self.load(U64, R1, R7[_START])
        self.mov(R8, R0)
        self.sub(R8, R1, why="how long it waited")
        self.mov(R9, _CHAIN)
        if self._settings.frame_pointers:
            self.mov(R1, self._settings.threshold_ns)
            self.jge(R8, R1, send)
            self._add_to_sum(forget)
            self.place(send)
            self.load(U64, R0, R7[_DEPTH])
            self.jgt(R0, _MOST_FRAMES + 1, forget, why="never so, but the verifier must see it")
            self.lsh(R0, 3)
            self.add(R9, R0)
        self.store(U64, R7[_PERIOD], R8)
        self._send(WAIT_EVENTS, R9)
        self.jeq(R0, 0, forget)
        self._count_loss(0, R8)
        self.place(forget)
        self._point_at_key(WAITS)
        self.call(Helper.map_delete_elem)

    def _add_to_sum(self, added: Label) -> None:
        """Add r8 to the wait's sum. Falls through if there is no room, and the wait is sent."""
        first = Label("first")
        self.store(U64, R7[_START], 0, why="without its time, a wait is the key of its sum")
        self.load_wide(R1, MapRef(SUMS))
        self.mov(R2, R7)
        self.call(Helper.map_lookup_elem)
        self.jeq(R0, 0, first)
        self.load(U64, R1, FP[_SUM + 8])
        self.store(U64, R0[8], R1)
        self.atomic_add(U64, R0[0], R8)
        self.goto(added)
        self.place(first)
        self.store(U64, FP[_SUM], R8)
        self.load_wide(R1, MapRef(SUMS))
        self.mov(R2, R7)
        self._point(R3, FP, _SUM)
        self.mov(R4, _NO_EXIST)
        self.call(Helper.map_update_elem)
        self.jeq(R0, 0, added)

    def _note_reason(self) -> None:
        noted = Label("reason_noted")
        self.store(U64, R7[_REASON], conventions.PREEMPTED)
        self.load(U64, R0, R6[0], why="preempt")
        self.jset(R0, 0xFF, noted)
        state = "task_struct.__state" if self._has("task_struct.__state") else "task_struct.state"
        self._read(R0, R8, state, U32)
        self.jeq(R0, 0, noted, why="still runnable")
        self.jset(R0, _TASK_DEAD, self.done, why="it will never return")
        self.store(U64, R7[_REASON], conventions.SLEEP)
        self._read(R0, R8, "task_struct.in_iowait", U8)
        self.and_(R0, 1 << self._bit_offset("task_struct.in_iowait") % 8)
        self.jeq(R0, 0, noted)
        self.store(U64, R7[_REASON], conventions.IO)
        self.place(noted)

    def _note_call_chain(self) -> None:
        none = Label("no_stack")
        self.store(U64, R7[_CHAIN], CONTEXT_USER)
        self.mov(R1, R6)
        self._point(R2, R7, _CHAIN + 8)
        self.mov(R3, 8 * _MOST_FRAMES)
        self.mov(R4, _USER_STACK)
        self.call(Helper.get_stack, why="it fills the rest with zeros")
        self.jsle(R0, 0, none)
        self.rsh(R0, 3)
        self.add(R0, 1, why="the marker")
        self.store(U64, R7[_DEPTH], R0)
        self.place(none)

    def _note_current_task(self, place: Address, outsider: Label) -> None:
        """Store the pid and the tid of the current task, r8, as our own namespace numbers them."""
        base = Register(place.base)
        if self._settings.pid_namespace == _FIRST_PID_NAMESPACE:
            self.call(Helper.get_current_pid_tgid)
            self.store(U32, base[place.offset + _TID], R0)
            self.rsh(R0, 32)
            self.store(U32, base[place.offset + _PID], R0)
            return
        # The helper for this fails for tasks in namespaces below ours.
        noted, entry = Label("ids_noted"), self._btf.first("upid", Kind.STRUCT)
        for level in range(1, _MOST_NAMESPACE_LEVELS + 1):
            deeper, skip = Label("deeper"), level * (entry.size if entry else 16)
            self._read(R9, R8, "task_struct.thread_pid")
            self._read(R0, R9, "pid.level", U32)
            self.jlt(R0, level, outsider)
            self._read(R0, R9, "pid.numbers", U64, skip + self._offset("upid.ns"))
            self._read(R0, R0, "pid_namespace.ns", U32, self._offset("ns_common.inum"))
            self.mov(R1, self._settings.pid_namespace)
            self.jne(R0, R1, deeper)
            self._read(R0, R9, "pid.numbers", U32, skip)
            self.store(U32, base[place.offset + _TID], R0)
            self._read(R0, R8, "task_struct.group_leader")
            self._read(R0, R0, "task_struct.thread_pid")
            self._read(R0, R0, "pid.numbers", U32, skip)
            self.store(U32, base[place.offset + _PID], R0)
            self.goto(noted)
            self.place(deeper)
        self.goto(outsider)
        self.place(noted)

    def _read_preempt_count(self, result: Register) -> bool:
        """Returns False if this kernel gives no way to it; wakers are then left unknown."""
        if self._has("thread_info.preempt_count"):
            self._read(result, R8, "thread_info.preempt_count", U32)
            return True
        # On x86 it is a per-CPU variable, and naming one takes CONFIG_KALLSYMS_ALL. But it lies
        # at a fixed distance from the CPU's run queue, to which the running task points.
        section = self._btf.first(".data..percpu", Kind.DATASEC)
        places = {p.variable.name: p.offset for p in section.placements} if section else {}
        if "pcpu_hot" in places:
            places["__preempt_count"] = places["pcpu_hot"] + self._offset("pcpu_hot.preempt_count")
        if not ({"runqueues", "__preempt_count"} <= places.keys() and self._has("cfs_rq.rq")):
            return False
        self._read(R0, R8, "task_struct.se", U64, self._offset("sched_entity.cfs_rq"))
        self._read(R0, R0, "cfs_rq.rq")
        self.jeq(R0, 0, self.done)
        self._read_at(result, R0, places["__preempt_count"] - places["runqueues"], U32)
        return True

    def _key_of(self, task: Register) -> None:
        self._read(R0, task, "task_struct.pid", U32)
        self.store(U32, FP[_KEY], R0)

    def _find(self, result: Register, table: str, absent: Label) -> None:
        self._point_at_key(table)
        self.call(Helper.map_lookup_elem)
        self.jeq(R0, 0, absent)
        self.mov(result, R0)

    def _point_at_key(self, table: str) -> None:
        self.load_wide(R1, MapRef(table))
        self._point(R2, FP, _KEY)

    def _send(self, events: str, size: Register) -> None:
        self.mov(R1, R6)
        self.load_wide(R2, MapRef(events))
        self.mov(R3, _THIS_CPU)
        self.mov(R4, R7)
        self.mov(R5, size)
        self.call(Helper.perf_event_output)

    def _count_loss(self, offset: int, amount: Register) -> None:
        self.load_wide(R1, MapValueRef(LOST))
        self.atomic_add(U64, R1[offset], amount)

    def _read(
        self, result: Register, base: Register, member: str, width: Width = U64, skip: int = 0
    ) -> None:
        self._read_at(result, base, self._offset(member) + skip, width, why=member)

    def _read_at(
        self, result: Register, base: Register, offset: int, width: Width, why: str = ""
    ) -> None:
        self._point(R3, base, offset)
        self._point(R1, FP, _VALUE)
        self.mov(R2, width.size)
        self.call(Helper.probe_read_kernel, why=why)
        self.load(width, result, FP[_VALUE])

    def _point(self, result: Register, base: Register, offset: int) -> None:
        self.mov(result, base)
        self.add(result, offset)

    def _has(self, path: str) -> bool:
        return self._lookup(path) is not None

    def _offset(self, path: str) -> int:
        return self._bit_offset(path) // 8

    def _bit_offset(self, path: str) -> int:
        if (offset := self._lookup(path)) is None:
            raise UnsupportedError("cannot record off-CPU time", f"this kernel has no {path}")
        return offset

    def _lookup(self, path: str) -> int | None:
        struct_name, member_name = path.split(".")
        found = self._btf.first(struct_name, Kind.STRUCT)
        member = found.member(member_name) if found else None
        return member.bit_offset if member else None
