"""The programs that keep the scope table true, and that translate pids for it."""

from __future__ import annotations

import re

from bpfload.asm.builder import FP, R0, R1, R2, R3, R6, R7, U8, U32, U64, Listing, Register
from bpfload.asm.encoding import lay_out
from bpfload.asm.refs import Label, MapValueRef
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.kernel.host import tracefs
from bpfload.objects.hooks import BtfHook, Point, RawTracepoint, Tracepoint
from bpfload.planner.guard import OUTSIDE, PID_LIMIT, RUNNING, SCOPE_MAP, STARTING, current_mark
from bpfload.planner.plan import PlannedProgram

Tracker = tuple[PlannedProgram, Point]

# Each with the position of the child among its arguments. Both fire before the child runs.
# The kernel skips a program that is already running on the CPU, which happens where tracepoints
# can be preempted; the second hook covers for the first.
_FORK_HOOKS = {"task_newtask": 0, "sched_process_fork": 1}


def trackers(btf: Btf | None, inherit: bool) -> list[Tracker]:
    hooks = {name: btf and btf.first(f"btf_trace_{name}", Kind.TYPEDEF) for name in _FORK_HOOKS}
    if btf and hooks["task_newtask"]:
        pid_at = _offset(btf, "pid")
        forks = [_typed_fork(name, t.id, pid_at, inherit) for name, t in hooks.items() if t]
    else:
        forks = [_untyped_fork(inherit)]
    return [*forks, _exec()]


def own_pid() -> PlannedProgram:
    """For a test run: returns the caller's process id, as the kernel numbers it."""
    a = Listing("guard")
    a.call(Helper.get_current_pid_tgid)
    a.rsh(R0, 32)
    a.exit()
    return _planned("bpfload_pid", a, ProgType.RAW_TRACEPOINT)


def task_pids(btf: Btf | None) -> PlannedProgram:
    """An iterator that writes each task's process id, as the kernel numbers it."""
    hook = btf and btf.first("bpf_iter_task", Kind.FUNC)
    if not btf or not hook:
        raise UnsupportedError(
            "cannot follow a running process from inside a pid namespace",
            "translating its pid needs task iterators, and so a kernel with BTF",
            "start it as a command, or run bpfload outside the namespace",
        )
    a, done = Listing("guard"), Label("done")
    a.load(U64, R2, R1[8], why="the task")
    a.jeq(R2, 0, done, why="NULL ends the walk")
    a.load(U32, R2, R2[_offset(btf, "tgid")])
    a.store(U32, FP[-4], R2)
    a.load(U64, R1, R1[0], why="the iterator's meta")
    a.load(U64, R1, R1[0], why="its output")
    a.mov(R2, FP)
    a.add(R2, -4)
    a.mov(R3, 4)
    a.call(Helper.seq_write)
    a.place(done)
    _return(a, 0)
    return _planned("bpfload_pids", a, ProgType.TRACING, AttachType.TRACE_ITER, hook.id)


def _typed_fork(name: str, btf_id: int, pid_at: int, inherit: bool) -> Tracker:
    a = Listing("guard")
    a.load(U64, R6, R1[8 * _FORK_HOOKS[name]], why="the new task")
    a.load(U32, R6, R6[pid_at], why="its id")
    _pass_mark(a, inherit)
    _return(a, 0)
    planned = _planned("bpfload_fork", a, ProgType.TRACING, AttachType.TRACE_RAW_TP, btf_id)
    return planned, BtfHook("tp_btf", name)


def _untyped_fork(inherit: bool) -> Tracker:
    field = re.search(r" pid;\s*offset:(\d+)", tracefs.read("events/task/task_newtask/format"))
    if not field:
        raise UnsupportedError("cannot follow forks", "task:task_newtask has no pid field", "-a")
    a = Listing("guard")
    a.load(U32, R6, R1[int(field[1])], why="the new task's id")
    _pass_mark(a, inherit)
    _return(a, 1)  # 0 would hide the event from other tracers
    return _planned("bpfload_fork", a, ProgType.TRACEPOINT), Tracepoint("task", "task_newtask")


def _exec() -> Tracker:
    a, done = Listing("guard"), Label("done")
    a.call(Helper.get_current_pid_tgid)
    a.rsh(R0, 32)
    _address_of_mark(a, R0)
    a.load(U8, R0, R1[0])
    a.jne(R0, STARTING, done)
    a.store(U8, R1[0], RUNNING, why="from here on the code is the command's own")
    a.place(done)
    _return(a, 0)
    return _planned("bpfload_exec", a, ProgType.RAW_TRACEPOINT), RawTracepoint("sched_process_exec")


def _pass_mark(a: Listing, inherit: bool) -> None:
    """Set the mark of the task whose id is in r6. A thread's byte is written, and never read."""
    if inherit:
        current_mark(a)
        a.mov(R7, R0)
    else:
        a.mov(R7, OUTSIDE)
    _address_of_mark(a, R6)
    a.store(U8, R1[0], R7, why="also wipes what an earlier owner of this id left")


def _address_of_mark(a: Listing, pid: Register) -> None:
    a.and_(pid, PID_LIMIT - 1, why="show the verifier that it is inside the table")
    a.load_wide(R1, MapValueRef(SCOPE_MAP))
    a.add(R1, pid)


def _return(a: Listing, value: int) -> None:
    a.mov(R0, value)
    a.exit()


def _offset(btf: Btf, name: str) -> int:
    task = btf.first("task_struct", Kind.STRUCT)
    member = task and task.member(name)
    if not member:
        raise UnsupportedError(f"the kernel's BTF has no task_struct.{name}")
    return member.bit_offset // 8


def _planned(
    name: str, a: Listing, prog_type: ProgType, kind: AttachType | None = None, btf_id: int = 0
) -> PlannedProgram:
    functions = (a.function(name),)
    insns = tuple(lay_out(functions))
    return PlannedProgram(
        name, "the scope guard", prog_type, kind, 0, functions, insns, attach_btf_id=btf_id
    )
