"""The support programs that keep the scope table true, and that translate pids for it.

They are written by hand, as every session has them, and few need the code generator loaded.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from bpfload.asm.builder import FP, R0, R1, R2, R3, R6, R7, U8, U32, U64, Listing
from bpfload.asm.refs import Label, MapValueRef
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import Kind
from bpfload.formats.tracepoints import TracepointField
from bpfload.objects.hooks import BtfHook, RawTracepoint, Tracepoint
from bpfload.objects.spec import SectionKind
from bpfload.planner.guard import (
    INHERITED,
    RUNNING,
    STARTING,
    address_of_mark,
    current_mark,
    current_pid,
)
from bpfload.planner.kernel_types import member_offset
from bpfload.planner.support import SupportProgram, returning, support_program
from bpfload.target import Target

NEW_TASK = Tracepoint("task", "task_newtask")
# Each with the position of the child among its arguments. Both fire before the child runs.
# The kernel skips a program that is already running on the CPU, which happens where tracepoints
# can be preempted; the second hook covers for the first.
_FORK_HOOKS = {NEW_TASK.event: 0, "sched_process_fork": 1}


def typed_forks(target: Target) -> Iterator[SupportProgram]:
    """There are none for a kernel without BTF."""
    btf = target.hook_btf()
    pid_at = member_offset(btf, "task_struct.pid") if btf else None
    for name, position in _FORK_HOOKS.items():
        if not (btf and pid_at and btf.first(f"btf_trace_{name}", Kind.TYPEDEF)):
            return
        kind = SectionKind(ProgType.TRACING, AttachType.TRACE_RAW_TP, hook=BtfHook("tp_btf", name))
        a = Listing("support")
        a.load(U64, R6, R1[8 * position], why="the new task")
        a.load(U32, R6, R6[pid_at], why="the new task's id")
        yield _fork(target, kind, a)


def untyped_fork(target: Target, fields: Iterable[TracepointField]) -> SupportProgram:
    """For a kernel that takes no program typed by BTF. `fields` are those of NEW_TASK."""
    field = next((field for field in fields if field.name == "pid"), None)
    if not field:
        raise UnsupportedError("cannot follow forks", f"{NEW_TASK} has no pid field", "-a")
    a = Listing("support")
    a.load(U32, R6, R1[field.offset], why="the new task's id")
    return _fork(target, SectionKind(ProgType.TRACEPOINT, hook=NEW_TASK), a)


def exec_tracker(target: Target) -> SupportProgram:
    a, done = Listing("support"), Label("done")
    current_mark(a)
    a.jne(R0, STARTING, done, why="only a command that was being started changes its mark")
    a.store(U8, R1[0], RUNNING, why="from here on the code is the command's own")
    a.place(done)
    kind = SectionKind(ProgType.RAW_TRACEPOINT, hook=RawTracepoint("sched_process_exec"))
    purpose = "marks a command as running once its execve has succeeded"
    return support_program("bpfload_exec", purpose, target, kind, returning(a, kind))


def own_pid(target: Target) -> SupportProgram:
    """For a test run, which returns the caller's process id as the kernel numbers it."""
    a = Listing("support")
    current_pid(a)
    a.exit(why="return the process id")
    purpose = "tells a process its id outside this pid namespace"
    return support_program("bpfload_pid", purpose, target, SectionKind(ProgType.RAW_TRACEPOINT), a)


def task_pids(target: Target) -> SupportProgram | None:
    """An iterator that writes each task's process id, as the kernel numbers it. It needs BTF."""
    btf = target.hook_btf()
    tgid_at = member_offset(btf, "task_struct.tgid") if btf else None
    if not (btf and tgid_at and btf.first("bpf_iter_task", Kind.FUNC)):
        return None
    a, done = Listing("support"), Label("done")
    a.load(U64, R2, R1[8], why="the task that the iterator visits")
    a.jeq(R2, 0, done, why="NULL ends the walk")
    a.load(U32, R2, R2[tgid_at], why="the task's process id")
    a.store(U32, FP[-4], R2, why="put the id on the stack")
    a.load(U64, R1, R1[0], why="the iterator's meta data")
    a.load(U64, R1, R1[0], why="the iterator's output")
    a.address_of(R2, FP[-4], what="the id")
    a.mov(R3, 4, why="the size of the id")
    a.call(Helper.seq_write, why="write the id to the output")
    a.place(done)
    kind = SectionKind(ProgType.TRACING, AttachType.TRACE_ITER, hook=BtfHook("iter", "task"))
    purpose = "finds another process's id outside this pid namespace; loaded on first use"
    return support_program("bpfload_pids", purpose, target, kind, returning(a, kind))


def _fork(target: Target, kind: SectionKind, a: Listing) -> SupportProgram:
    """Set the mark of the task whose id is in r6. A thread's byte is written, and never read."""
    current_mark(a)
    a.load_wide(R7, MapValueRef(INHERITED.name), why="the session's choice about descendants")
    a.load(U8, R7, R7[0], why="all ones if descendants are traced, and else zero")
    a.and_(R7, R0, why="the mark that the child gets")
    address_of_mark(a, R6)
    a.store(U8, R1[0], R7, why="set the mark, which wipes what an earlier owner of this id left")
    purpose = "passes a traced process's mark to its new child"
    return support_program("bpfload_fork", purpose, target, kind, returning(a, kind))
