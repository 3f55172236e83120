"""The BPF programs that time waits. They are generated, so recording needs no compiler.

`switch_out` notes a wait of a task in scope, `waking` adds who ends it, and `switch_in` sends or
sums it, and forgets it. A wait is kept in the very form in which it is sent: a headerless sample.
"""

from __future__ import annotations

import struct

from bpfload.asm.builder import Listing
from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.flags import BPF_F_USER_STACK, BPF_NOEXIST
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import BtfMember, Kind
from bpfload.lang import access, builtins, ir
from bpfload.lang.codegen import generate
from bpfload.lang.ir import Assign, Buffer, Const, HelperCall, If, Local, Statements, Value, binary
from bpfload.lang.locations import RegisterValue
from bpfload.lang.type_lookup import find_in_btf
from bpfload.lang.types import VOID, pointer_to
from bpfload.objects.hooks import RawTracepoint
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.perfdata import attr
from bpfload.perfdata.samples import CONTEXT_USER
from bpfload.planner import guard
from bpfload.planner.drafts import DraftPlan, own_draft
from bpfload.record import conventions
from bpfload.record.options import RecordOptions
from bpfload.target import Target

WAITS, SUMS, LOST = "bpfload.waits", "bpfload.sums", "bpfload.lost"
WAIT_EVENTS, STACK_EVENTS, _NEW_WAIT = "bpfload.waited", "bpfload.stacks", "bpfload.newwait"

# IP holds the number of the Python stack, ADDR the waker and ID the reason. TIME is the start.
EMBEDDED = attr.IP | attr.TID | attr.TIME | attr.ADDR | attr.ID | attr.PERIOD | attr.CALLCHAIN
# The offset and size of each of those fields. The addresses of the call chain follow them.
_FIELDS = {
    "python": (0, 8), "pid": (8, 4), "tid": (12, 4), "start": (16, 8), "waker": (24, 8),
    "reason": (32, 8), "length": (40, 8), "depth": (48, 8),
}  # fmt: skip
_CHAIN = 56
IS_EXITING = 1 << 8  # is added to the reason
# A stack event's raw data is the start of its wait: that number, the pid, the tid and the time.
STACK_KEY = struct.Struct("=QiiQ")
# A sum: nanoseconds, and when its last wait ended.
SUM = struct.Struct("=QQ")
# What there was no room for: nanoseconds of waits that could not be sent, and waits not timed.
LOSSES = struct.Struct("=QQ")

_MOST_FRAMES = 127
_PF_EXITING, _PF_KTHREAD, _TASK_DEAD = 0x4, 0x200000, 0x80
# Of the preempt count: serving a softirq, or inside a hardirq or an NMI.
# Kernels that also count how often interrupts are disabled have moved the last two up.
_IN_INTERRUPT, _IN_INTERRUPT_MOVED = 0xFF0100, 0x7F000100

_WAIT, _KEY = Local("the wait"), Buffer("the key", 4)
_DONE = ir.Return(Const(0), "the result, which nobody reads")


def add_programs(plan: DraftPlan, options: RecordOptions) -> None:
    """With frame pointers the kernel walks stacks and sums waits. Otherwise all is sent."""
    kernel, has_chains = _KernelTypes(plan.target), options.call_graph == "fp"
    size, cpus = _CHAIN + (8 * (_MOST_FRAMES + 1) if has_chains else 0), plan.target.possible_cpus()
    plan.add_maps(
        MapSpec(WAITS, MapType.HASH, 4, size, options.off_cpu_tasks),
        MapSpec(_NEW_WAIT, MapType.PERCPU_ARRAY, 4, size, 1),
        MapSpec(LOST, MapType.ARRAY, 4, LOSSES.size, 1),
        MapSpec(WAIT_EVENTS, MapType.PERF_EVENT_ARRAY, 4, 4, cpus),
        MapSpec(SUMS, MapType.HASH, size, SUM.size, options.off_cpu_stacks)
        if has_chains
        else MapSpec(STACK_EVENTS, MapType.PERF_EVENT_ARRAY, 4, 4, cpus),
    )
    # What ends a wait is attached before what begins one, so that no wait misses its end.
    for name, purpose, tracepoint, body in (
        ("switch_in", "ends a wait", "sched_switch", _switch_in(kernel, options)),
        ("waking", "notes who ends a wait", "sched_waking", _waking(kernel)),
        (
            "switch_out",
            "begins a wait",
            "sched_switch",
            _switch_out(kernel, has_chains, options.python),
        ),
    ):
        code, hook = Listing(), RawTracepoint(tracepoint)
        # Only tasks in scope get a wait, so the others need no guard. A held command gets none.
        if name == "switch_out" and plan.options.scope != "all":
            code.include(guard.guard(plan.options.scope, 0, user_code=True))
        statements = ir.Allot(_KEY), ir.Try(body), _DONE
        code.include(generate(statements, plan.target.arch, part="support").listing)
        kind = SectionKind(ProgType.RAW_TRACEPOINT, hook=hook)
        draft = own_draft(code.function(name), purpose, kind, [(hook, None)])
        plan.drafts.append(draft._replace(is_guarded=False))


def pack_wait(pid: int, tid: int, start: int, chain: tuple[int, ...], size: int) -> bytes:
    """A sleep, as `switch_out` would have noted it."""
    chain = chain[: (size - _CHAIN) // 8]
    fields = (0, pid, tid, start, 0, conventions.SLEEP, 0, len(chain), *chain)
    return struct.pack(f"=Qii{5 + len(chain)}Q", *fields).ljust(size, b"\0")


def _switch_out(kernel: _KernelTypes, has_chains: bool, python: bool) -> Statements:
    """sched_switch(preempt, prev, next) runs while prev is still the current task."""
    task = Local("prev")
    is_kernel_thread = binary("&", kernel.of_task(task, "flags"), _PF_KTHREAD)
    keep = _use_map(Helper.map_update_elem, "keeping the wait", WAITS, _KEY, _WAIT, Const(0))
    copy_stack = builtins.perf_output(
        STACK_EVENTS, _WAIT, Const(STACK_KEY.size), "sending a copy of the stack"
    )
    return (
        Assign(task, _argument(1)),
        If(is_kernel_thread, "leaving out kernel threads, which have no user stack", (_DONE,)),
        *_find_wait(_NEW_WAIT, Const(0), "this CPU's room for a new wait"),
        *_note_reason(kernel, task),
        _set("pid", builtins.task_id(kernel.target, of_process=True)),
        _set("tid", builtins.task_id(kernel.target, of_process=False)),
        If(binary("==", _get("tid"), 0), "leaving out a task outside our pid namespace", (_DONE,)),
        *(_set(field, Const(0)) for field in ("waker", "length", "depth")),
        _set("start", builtins.TIME),
        _set("python", builtins.python_stack(with_links=has_chains) if python else 0),
        *(_note_call_chain() if has_chains else (copy_stack,)),
        ir.Store(_KEY, 4, kernel.of_task(task, "pid"), "the task's id"),
        If(keep, keep.name, (_count_loss(8, Const(1), "the waits not timed"),)),
    )


def _note_reason(kernel: _KernelTypes, task: Value) -> Statements:
    state = Local("the task's state")
    member = "__state" if kernel.member("task_struct", "__state") else "state"
    in_iowait, was_preempted = kernel.of_task(task, "in_iowait"), binary("&", _argument(0), 0xFF)
    blocked = ir.Choice(in_iowait, Const(conventions.IO), Const(conventions.SLEEP))
    is_exiting = binary("&", kernel.of_task(task, "flags"), _PF_EXITING)
    mark_exiting = _set("reason", binary("|", _get("reason"), IS_EXITING))
    return (
        Assign(state, ir.Choice(was_preempted, Const(0), kernel.of_task(task, member))),
        If(binary("&", state, _TASK_DEAD), "leaving out a task that has died", (_DONE,)),
        _set("reason", ir.Choice(state, blocked, Const(conventions.PREEMPTED))),
        If(is_exiting, "a task that is exiting", (mark_exiting,)),
    )


def _note_call_chain() -> Statements:
    size, frames = Local("the call chain's size"), binary("+", _WAIT, _CHAIN + 8)
    # The helper fills the rest with zeros, so that equal stacks make equal keys.
    arguments = ir.CONTEXT, frames, Const(8 * _MOST_FRAMES), Const(BPF_F_USER_STACK)
    depth = binary("+", binary(">>", size, 3), 1)  # with the marker
    return (
        ir.Store(binary("+", _WAIT, _CHAIN), 8, ir.const(CONTEXT_USER), "the user stack's marker"),
        Assign(size, HelperCall(Helper.get_stack, "walking the user stack", arguments)),
        If(binary("s>", size, 0), "a stack that could be walked", (_set("depth", depth),)),
    )


def _waking(kernel: _KernelTypes) -> Statements:
    """sched_waking(task) runs in the waker, or in an interrupt of any task."""
    if (in_interrupt := kernel.in_interrupt()) is None:
        return ()
    pid, tid = (builtins.task_id(kernel.target, of_process=which) for which in (True, False))
    outsider = If(_get("waker"), "a waker with no ids", (), (_set("waker", conventions.OUTSIDER),))
    return (
        *_find_wait(WAITS, kernel.of_task(_argument(0), "pid"), "the task's wait"),
        If(in_interrupt, "waking by an interrupt", (_set("waker", conventions.INTERRUPT), _DONE)),
        _set("waker", binary("|", binary("<<", pid, 32), tid)),
        *((outsider,) if kernel.target.pid_namespace() else ()),
    )


def _switch_in(kernel: _KernelTypes, options: RecordOptions) -> Statements:
    now, length = Local("the wait's end"), Local("the wait's length")
    size: Value = Const(_CHAIN)
    sum_up: Statements = ()
    if options.call_graph == "fp":
        size = binary("+", binary("*", binary("min", _get("depth"), _MOST_FRAMES + 1), 8), size)
        is_short = binary("<", length, options.threshold_ns)
        sum_up = (If(is_short, "a wait below the threshold", _add_to_sum(now, length)),)
    report = builtins.perf_output(WAIT_EVENTS, _WAIT, size, "sending the wait")
    unsent = _count_loss(0, length, "the time of waits that could not be sent")
    return (
        *_find_wait(WAITS, kernel.of_task(_argument(2), "pid"), "the next task's wait"),
        Assign(now, builtins.TIME),
        Assign(length, binary("-", now, _get("start"))),
        ir.Block("reporting the wait", (
            *sum_up,
            _set("length", length),
            If(report, report.name, (unsent,)),
        )),
        _use_map(Helper.map_delete_elem, "forgetting the wait", WAITS, _KEY),
    )  # fmt: skip


def _add_to_sum(now: Value, length: Value) -> Statements:
    """This falls through if there is no room for a new sum, and the wait is then sent."""
    total, first = Local("the wait's sum"), Buffer("a new sum", SUM.size)
    summed = ir.Leave("reporting the wait")
    insert = _use_map(
        Helper.map_update_elem, "adding a sum", SUMS, _WAIT, first, Const(BPF_NOEXIST)
    )
    return (
        _set("start", 0),  # without its time, a wait is the key of its sum
        Assign(total, _use_map(Helper.map_lookup_elem, "finding the sum", SUMS, _WAIT)),
        If(total, "a sum that exists", (
            ir.Store(binary("+", total, 8), 8, now, "the end of the sum's last wait"),
            ir.AtomicAdd(total, length, total.name),
            summed,
        )),
        ir.Allot(first),
        ir.Store(first, 8, length, "the new sum's time"),
        ir.Store(binary("+", first, 8), 8, now, "the end of the new sum's wait"),
        If(binary("==", insert, 0), insert.name, (summed,)),
    )  # fmt: skip


def _find_wait(table: str, key: Value, what: str) -> Statements:
    """The program ends here if there is none."""
    return (
        ir.Store(_KEY, 4, key, f"the key of {what}"),
        Assign(_WAIT, _use_map(Helper.map_lookup_elem, f"finding {what}", table, _KEY)),
        If(binary("==", _WAIT, 0), f"ending without {what}", (_DONE,)),
    )


def _get(field: str) -> Value:
    offset, size = _FIELDS[field]
    return ir.DirectLoad(binary("+", _WAIT, offset), size)


def _set(field: str, value: Value | int) -> ir.Store:
    offset, size = _FIELDS[field]
    stored = ir.const(value) if isinstance(value, int) else value
    return ir.Store(binary("+", _WAIT, offset), size, stored, f"the wait's {field}")


def _argument(number: int) -> Value:
    return ir.DirectLoad(binary("+", ir.CONTEXT, 8 * number))


def _use_map(helper: Helper, what: str, table: str, *arguments: Value) -> HelperCall:
    return HelperCall(helper, what, (ir.MapAddress(MapRef(table)), *arguments))


def _count_loss(offset: int, amount: Value, what: str) -> ir.AtomicAdd:
    return ir.AtomicAdd(ir.MapAddress(MapValueRef(LOST, offset)), amount, what)


class _KernelTypes:
    """This finds the kernel's data by BTF."""

    def __init__(self, target: Target) -> None:
        if (btf := target.btf()) is None:
            cause = "this kernel has no BTF, which tells where a task keeps its state"
            raise UnsupportedError("cannot record off-CPU time", cause, "CONFIG_DEBUG_INFO_BTF=y")
        self.target, self._btf = target, btf

    def in_interrupt(self) -> Value | None:
        """Return None if this kernel gives no way to tell. Wakers are then left unknown."""
        moved = self._btf.first("local_interrupt_disable_state", Kind.VAR)
        count = self._preempt_count()
        return count and binary("&", count, _IN_INTERRUPT_MOVED if moved else _IN_INTERRUPT)

    def of_task(self, task: Value, path: str) -> Value:
        """Return a member of a task_struct. A dot in `path` also follows a pointer."""
        struct = find_in_btf(self._btf, "struct task_struct") or VOID
        found = access.Object(pointer_to(struct), RegisterValue(task))
        for name in path.split("."):
            whole = access.pointee(found) if found.type.kind == "pointer" else found
            found = access.member_named(whole, name)
        return access.scalar(found)

    def member(self, struct: str, name: str) -> BtfMember | None:
        found = self._btf.first(struct, Kind.STRUCT)
        return found.member(name) if found else None

    def _preempt_count(self) -> Value | None:
        if self.member("thread_info", "preempt_count"):
            return self.of_task(ir.CURRENT_TASK, "thread_info.preempt_count")
        # On x86 it is a per-CPU variable, and naming one takes CONFIG_KALLSYMS_ALL. But it lies
        # at a fixed distance from the CPU's run queue, to which the running task points.
        section = self._btf.first(".data..percpu", Kind.DATASEC)
        places = {p.variable.name: p.offset for p in section.placements} if section else {}
        if "pcpu_hot" in places and (inside := self.member("pcpu_hot", "preempt_count")):
            places["__preempt_count"] = places["pcpu_hot"] + inside.bit_offset // 8
        if not ({"runqueues", "__preempt_count"} <= places.keys() and self.member("cfs_rq", "rq")):
            return None
        run_queue = self.of_task(ir.CURRENT_TASK, "se.cfs_rq.rq")
        distance = places["__preempt_count"] - places["runqueues"]
        return ir.Load(binary("+", run_queue, distance), 4, user=False)
