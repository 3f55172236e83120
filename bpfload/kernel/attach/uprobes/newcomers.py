"""Tells the keeper of the traced processes' new tasks and stray traps, through a ring buffer."""

from __future__ import annotations

import mmap
import signal
import struct
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

from bpfload._native import Ring
from bpfload.asm import opcodes as op
from bpfload.asm.builder import (
    FP,
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    R9,
    U8,
    U32,
    U64,
    W0,
    W7,
    Listing,
    Register,
)
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label
from bpfload.formats.abi import arch
from bpfload.formats.abi.bpf import BpfCommand, MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.kernel.attach import tracing
from bpfload.kernel.host import processes
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.ring import map_ring
from bpfload.kernel.runtime import mapfile
from bpfload.objects.hooks import RawTracepoint
from bpfload.objects.spec import MapSpec
from bpfload.planner.guard import OUTSIDE, PID_LIMIT
from bpfload.planner.uprobe_programs import member_offset, read_kernel

_RING = MapSpec("bpfload.tasks", MapType.RINGBUF, max_entries=1 << 20)
_RECORD = struct.Struct("=QII")
_CAPACITY = _RING.max_entries // (8 + _RECORD.size) - 1
_TIME, _TID, _PARENT, _SCRATCH = -16, -8, -4, -24  # on the stack; the first three are the record
_MEMBERS = (
    "task_struct.pid", "task_struct.tgid", "task_struct.thread_pid", "task_struct.perf_event_ctxp",
    "pid.level", "pid.numbers", "upid.nr",
)  # fmt: skip
_CGROUP_MEMBERS = (
    "task_struct.cgroups", "css_set.dfl_cgrp", "cgroup.kn", "kernfs_node.id",
    "cgroup_subsys_state.parent",
)  # fmt: skip
_DEEPEST_CGROUP = 64
MOVED = (1 << 31) - 1  # in place of a parent
_TRAPPED = MOVED - 1  # likewise; the record then has an address in place of its time
_SI_CODE, _SI_KERNEL = 8, 0x80  # where a siginfo says who sent it, and what it says for a trap


class Newcomer(NamedTuple):
    time_ns: int  # of its fork, or of an execve that took its perf events away; else 0
    tid: int
    parent: int  # the task that forked it; 0 after an execve; MOVED if it was put in the cgroup


def can_watch(btf: Btf) -> bool:
    return all(member_offset(btf, name) is not None for name in _MEMBERS)


def can_watch_cgroups(btf: Btf) -> bool:
    return all(member_offset(btf, name) is not None for name in _CGROUP_MEMBERS)


class Traced(NamedTuple):
    """One of the two ways to tell a traced task."""

    marks: int = 0  # the descriptor of the process guard's table
    cgroup_id: int = 0


class Newcomers:
    def __init__(self, btf: Btf, traced: Traced) -> None:
        self._overflowed, self.is_by_cgroup = False, bool(traced.cgroup_id)
        # A task for each offset in a page at which one hit a breakpoint that is no uprobe.
        self.traps: dict[int, int] = {}
        with ExitStack() as owned, explained("cannot watch for new tasks"):
            self._map = owned.enter_context(mapfile.create(_RING, None))
            code = _Code(btf, traced, self._map.fileno())
            self._programs: list[Fd] = []
            self.fds = [self._map.fileno()]
            hooks = {"sched_process_fork": code.on_fork(), "sched_process_exec": code.on_exec()}
            hooks |= {"signal_deliver": code.on_signal()}
            hooks |= {"cgroup_attach_task": code.on_move()} if self.is_by_cgroup else {}
            for hook, listing in hooks.items():
                program = owned.enter_context(_load(listing))
                link = tracing.raw_tracepoint(program.fileno(), RawTracepoint(hook))
                owned.callback(link.close)
                self._programs.append(program)
                self.fds += [program.fileno(), link.fileno()]
            self.close = owned.pop_all().close

    def fileno(self) -> int:
        return self._map.fileno()

    def take(self) -> list[Newcomer]:
        records = self._ring.take(_CAPACITY, 0)
        self._overflowed |= len(records) == _CAPACITY
        told = [Newcomer._make(_RECORD.unpack(record)) for record in records]
        self.traps |= {at % mmap.PAGESIZE: tid for at, tid, kind in told if kind == _TRAPPED}
        return [newcomer for newcomer in told if newcomer.parent != _TRAPPED]

    def has_told_of_all(self) -> bool:
        skips = (bpf.program_info(fd.fileno()).recursion_misses for fd in self._programs)
        return not (self._overflowed or any(skips))

    @cached_property
    def _ring(self) -> Ring:
        return map_ring(self.fileno(), _RING.max_entries, is_perf=False)


class _Code:
    """Each program keeps the task that it may tell of in r6."""

    def __init__(self, btf: Btf, traced: Traced, ring: int) -> None:
        self._traced, self._ring = traced, ring
        self._at = {name: member_offset(btf, name) or 0 for name in _MEMBERS + _CGROUP_MEMBERS}
        task, upid = (btf.first(name, Kind.STRUCT) for name in ("task_struct", "upid"))
        contexts = task and task.member("perf_event_ctxp")
        assert upid and contexts
        # Before Linux 6.2 this is an array, whose last item is for events such as ours.
        self._at["task_struct.perf_event_ctxp"] += contexts.type.size - 8
        level = self._own_level() if processes.in_pid_namespace() else 0
        self._at["upid.nr"] += self._at["pid.numbers"] + level * upid.size

    def on_fork(self) -> Listing:
        a, done = Listing("guard"), Label("done")
        a.load(U64, R6, R1[8], why="the new task")
        a.load(U64, R7, R1[0], why="its parent")
        self._unless_traced(a, done)
        a.call(Helper.ktime_get_ns)
        a.store(U64, FP[_TIME], R0)
        self._store_id(a, R7, _PARENT)
        self._tell(a, done)
        return a

    def on_exec(self) -> Listing:
        a, tell, done = Listing("guard"), Label("tell"), Label("done")
        a.load(U64, R6, R1[0], why="the task")
        a.load(U64, R7, R1[8], why="the id that it had")
        self._unless_traced(a, done)
        self._read(a, "task_struct.perf_event_ctxp")
        a.jne(R0, 0, kept := Label("kept"), why="it still has its perf events")
        a.call(Helper.ktime_get_ns)
        a.store(U64, FP[_TIME], R0)
        a.goto(tell)
        a.place(kept)
        self._read(a, "task_struct.pid")
        a.jeq(W0, W7, done, why="only a thread that takes over its leader's id is news")
        a.place(tell)
        self._tell(a, done)
        return a

    def on_move(self) -> Listing:
        a, done = Listing("guard"), Label("done")
        a.load(U64, R6, R1[16], why="the task, which is in its new cgroup already")
        self._unless_traced(a, done)
        a.store(U32, FP[_PARENT], MOVED)
        self._tell(a, done)
        return a

    def on_signal(self) -> Listing:
        a, done, machine = Listing("guard"), Label("done"), arch.by_name()
        a.load(U64, R0, R1[0], why="the signal")
        a.jne(W0, signal.SIGTRAP.value, done)
        a.load(U64, R0, R1[8], why="its siginfo")
        read_kernel(a, _SCRATCH, _SI_CODE, why="si_code")
        a.jne(W0, _SI_KERNEL, done)
        a.call(Helper.get_current_task)
        a.mov(R6, R0)
        self._unless_traced(a, done)
        a.call(Helper.get_current_task_btf)
        a.mov(R1, R0)
        a.call(Helper.task_pt_regs)
        read_kernel(a, _SCRATCH, machine.pt_regs[machine.instruction_pointer], why="where it is")
        if machine is arch.X86_64:
            a.sub(R0, 1, why="it has passed the breakpoint")
        a.store(U64, FP[_TIME], R0)
        a.store(U32, FP[_PARENT], _TRAPPED)
        self._tell(a, done)
        return a

    def _own_level(self) -> int:
        """How deeply our pid namespace is nested, which /proc does not say."""
        a = Listing("guard")
        a.call(Helper.get_current_task)
        a.mov(R6, R0)
        self._read(a, "task_struct.thread_pid", "pid.level")
        a.exit()
        with _load(a) as program:
            return int(bpf.call(BpfCommand.PROG_TEST_RUN, "II", program.fileno(), 0)[1][1])

    def _unless_traced(self, a: Listing, done: Label) -> None:
        (self._unless_in_cgroup if self._traced.cgroup_id else self._unless_marked)(a, done)
        a.store(U64, FP[_TIME], 0)
        a.store(U64, FP[_TID], 0, why="and the parent")

    def _unless_in_cgroup(self, a: Listing, done: Label) -> None:
        level, inside = Label("level"), Label("inside")
        self._read(a, "task_struct.cgroups", "css_set.dfl_cgrp")
        a.mov(R9, _DEEPEST_CGROUP, why="the verifier needs a bound")
        a.place(level)
        a.mov(R8, R0)
        self._read(a, "cgroup.kn", "kernfs_node.id", start=R8)
        a.mov(R1, self._traced.cgroup_id)
        a.jeq(R0, R1, inside)
        self._read(a, "cgroup_subsys_state.parent", start=R8)  # a cgroup starts with one of these
        a.jeq(R0, 0, done, why="that was the root")
        a.sub(R9, 1)
        a.jne(R9, 0, level)
        a.goto(done)
        a.place(inside)

    def _unless_marked(self, a: Listing, done: Label) -> None:
        self._read(a, "task_struct.tgid")
        a.and_(R0, PID_LIMIT - 1)
        a.emit(Insn(op.LOAD_WIDE, R1.number, op.PSEUDO_MAP_VALUE, imm=self._traced.marks))
        a.add(R1, R0)
        a.load(U8, R0, R1[0], why="its process's mark")
        a.jeq(R0, OUTSIDE, done)

    def _tell(self, a: Listing, done: Label) -> None:
        self._store_id(a, R6, _TID)
        a.emit(Insn(op.LOAD_WIDE, R1.number, op.PSEUDO_MAP_FD, imm=self._ring))
        a.mov(R2, FP)
        a.add(R2, _TIME)
        a.mov(R3, _RECORD.size)
        a.mov(R4, 0)
        a.call(Helper.ringbuf_output)
        a.place(done)
        a.mov(R0, 0)
        a.exit()

    def _store_id(self, a: Listing, task: Register, slot: int) -> None:
        self._read(a, "task_struct.thread_pid", "upid.nr", start=task)
        a.store(U32, FP[slot], R0, why="its id, as our pid namespace numbers it")

    def _read(self, a: Listing, *members: str, start: Register = R6) -> None:
        a.mov(R0, start)
        for member in members:
            read_kernel(a, _SCRATCH, self._at[member], why=member)


def _load(a: Listing) -> Fd:
    return bpf.load_program("bpfload_task", ProgType.RAW_TRACEPOINT, a.to_bytes())
