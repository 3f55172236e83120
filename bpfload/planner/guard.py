"""The scope guard: instructions that turn away every task but the ones being traced.

The process guard reads one byte of a table that has a byte for each possible process id (as the
kernel numbers them, outside any namespace). Every fork overwrites the child's byte with the
parent's, so the table cannot fill up, and a reused id never inherits an old mark.
"""

from __future__ import annotations

from bpfload.asm.builder import R0, R1, R2, R6, R7, U8, U64, Listing, Register
from bpfload.asm.refs import Label, MapRef, MapValueRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import AttachType, MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.hooks import BtfHook, Kprobe, Point, RawTracepoint, Tracepoint
from bpfload.objects.spec import BPF_F_MMAPABLE, MapSpec, SectionKind
from bpfload.planner.plan import Scope

PID_LIMIT = 1 << 22
# A held command marks itself STARTING just before its execve, and is RUNNING once that succeeds.
# Uprobes wait for RUNNING, as the code that runs until then is ours.
OUTSIDE, STARTING, RUNNING = range(3)

SCOPE_MAP = "bpfload.scope"
# A sleepable program may not use a CGROUP_ARRAY, so its guard compares the cgroup's id.
CGROUP_ID = MapSpec("bpfload.cgroup", MapType.ARRAY, 4, 8, 1)
# The bits of its parent's mark that a new process gets.
INHERITED = MapSpec("bpfload.inherit", MapType.ARRAY, 4, 1, 1)
MAPS = {
    "process": (MapSpec(SCOPE_MAP, MapType.ARRAY, 4, PID_LIMIT, 1, BPF_F_MMAPABLE), INHERITED),
    "cgroup": (MapSpec(SCOPE_MAP, MapType.CGROUP_ARRAY, 4, 4, 1), CGROUP_ID),
}
_DEEPEST_CGROUP = 256

# What to return for a task out of scope. On a perf event, 0 would hide it from other tracers.
_VERDICTS: dict[tuple[ProgType, AttachType | None], int] = {
    (ProgType.TRACEPOINT, None): 1,
    (ProgType.KPROBE, None): 1,
    (ProgType.KPROBE, AttachType.TRACE_KPROBE_MULTI): 0,
    (ProgType.KPROBE, AttachType.TRACE_UPROBE_MULTI): 0,
    (ProgType.KPROBE, AttachType.TRACE_KPROBE_SESSION): 1,  # 1 also skips the return probe
    (ProgType.KPROBE, AttachType.TRACE_UPROBE_SESSION): 1,
    (ProgType.RAW_TRACEPOINT, None): 0,
    (ProgType.RAW_TRACEPOINT_WRITABLE, None): 0,
    (ProgType.PERF_EVENT, None): 0,
    (ProgType.TRACING, AttachType.TRACE_RAW_TP): 0,
    (ProgType.TRACING, AttachType.TRACE_FENTRY): 0,
    (ProgType.TRACING, AttachType.TRACE_FEXIT): 0,
    (ProgType.TRACING, AttachType.TRACE_FSESSION): 0,
    (ProgType.TRACING, AttachType.TRACE_FENTRY_MULTI): 0,
    (ProgType.TRACING, AttachType.TRACE_FEXIT_MULTI): 0,
    (ProgType.TRACING, AttachType.TRACE_FSESSION_MULTI): 0,
}
_DECIDING = (AttachType.LSM_MAC, AttachType.MODIFY_RETURN)

# Hooks that mostly fire while some other task than their subject is current.
_FOREIGN_PREFIXES = (
    "sched_switch", "sched_wak", "sched_stat", "sched_migrate", "sched_process_free", "irq_",
    "softirq_", "hrtimer_expire", "timer_expire", "block_rq_complete", "block_rq_issue",
    "block_bio_complete", "block_io_done", "blk_account_io_done", "finish_task_switch",
    "ttwu_", "try_to_wake_up", "napi_poll", "netif_r", "tcp_retransmit", "tcp_rcv", "tcp_probe",
    "inet_sock_set_state", "workqueue_execute",
)  # fmt: skip


def verdict(kind: SectionKind) -> int | None:
    """What the guard returns for an untraced task, or None if such programs have no guard."""
    if kind.tail_call_only or kind.any_task:
        return None
    if kind.attach_type in _DECIDING:
        raise UsageError(
            "an lsm or fmod_ret program cannot be limited to one process",
            "it decides what the kernel does, so no return value is harmless for other tasks",
            "-a or --no-guard (system_wide=True), and filter in the program",
        )
    return _VERDICTS.get((kind.prog_type, kind.attach_type))


def fires_for_other_tasks(point: Point) -> bool:
    if isinstance(point, Tracepoint):
        return point.event.startswith(_FOREIGN_PREFIXES)
    named = isinstance(point, RawTracepoint | BtfHook | Kprobe)
    return named and str(point).partition("/")[2].startswith(_FOREIGN_PREFIXES)


def current_pid(a: Listing) -> None:
    a.call(Helper.get_current_pid_tgid, why="who is running?")
    a.rsh(R0, 32, why="the upper half is the process id")


def address_of_mark(a: Listing, pid: Register) -> None:
    """Leave the address in r1."""
    a.and_(pid, PID_LIMIT - 1, why="show the verifier that the id is inside the table")
    a.load_wide(R1, MapValueRef(SCOPE_MAP), why="the table with a byte for each process")
    a.add(R1, pid, why="this process's byte")


def current_mark(a: Listing) -> None:
    """Leave the current process's mark in r0, and its address in r1. Clobbers r2 to r5."""
    current_pid(a)
    address_of_mark(a, R0)
    a.load(U8, R0, R1[0], why="this process's mark")


def guard(
    scope: Scope, untraced_result: int, *, user_code: bool, may_sleep: bool = False
) -> Listing:
    """Fall through with r1 = ctx for a task in scope; any other gets `untraced_result`."""
    a, inside = Listing("guard"), Label("in_scope")
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    if scope == "cgroup" and may_sleep:
        _find_ancestor(a, inside)
    elif scope == "cgroup":
        a.load_wide(R1, MapRef(SCOPE_MAP), why="the array that holds the traced cgroup")
        a.mov(R2, 0, why="the array's only slot")
        a.call(Helper.current_task_under_cgroup, why="is this task in that cgroup, or below it?")
        a.jeq(R0, 1, inside, why="1 means that the task is traced")
    else:
        current_mark(a)
        a.jge(R0, RUNNING if user_code else STARTING, inside, why="marked: a traced process")
    a.mov(
        R0,
        untraced_result,
        why="other tracers still get the event" if untraced_result else "do nothing",
    )
    a.exit(why="out of scope")
    a.place(inside)
    a.mov(R1, R6, why="hand ctx back")
    return a


def _find_ancestor(a: Listing, found: Label) -> None:
    """Go to `found` if the traced cgroup is the current task's, or above it."""
    level, outside = Label("cgroup_level"), Label("out_of_scope")
    a.mov(R7, 0, why="start at the root cgroup")
    a.place(level)
    a.mov(R1, R7, why="the level to ask about")
    a.call(Helper.get_current_ancestor_cgroup_id, why="which cgroup holds this task at that level?")
    a.jeq(R0, 0, outside, why="the task's own cgroup was the level before")
    a.load_wide(R1, MapValueRef(CGROUP_ID.name), why="the traced cgroup")
    a.load(U64, R1, R1[0], why="the traced cgroup's id")
    a.jeq(R0, R1, found, why="the task is in the traced cgroup, or below it")
    a.add(R7, 1, why="one level down")
    a.jlt(R7, _DEEPEST_CGROUP, level, why="try that level, up to a bound that the verifier needs")
    a.place(outside)
