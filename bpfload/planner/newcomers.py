"""The support programs that tell the keeper of uprobes about new tasks and stray traps."""

from __future__ import annotations

import struct

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.formats.abi import arch
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.lang import ir
from bpfload.lang.builtins import TIME, task_id
from bpfload.lang.codegen import generate
from bpfload.lang.ir import Assign, Const, HelperCall, If, Load, Local, Statements, Value, binary
from bpfload.objects.hooks import RawTracepoint
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.planner.guard import CGROUP_ID, PID_LIMIT, SCOPE_MAP
from bpfload.planner.kernel_types import member_offset
from bpfload.planner.plan import Scope
from bpfload.planner.support import SupportProgram, support_program
from bpfload.target import Target

RING = MapSpec("bpfload.tasks", MapType.RINGBUF, max_entries=1 << 20)
RECORD = struct.Struct("=QII")  # a time, a task and its parent
MOVED = (1 << 31) - 1  # in place of a parent
TRAPPED = MOVED - 1  # likewise; the record then has an address in place of its time
RENUMBERED = MOVED - 2  # likewise, for a task that keeps its events and takes its leader's id

_MEMBERS = ("task_struct.pid", "task_struct.tgid", "task_struct.perf_event_ctxp")
_CGROUP_MEMBERS = (
    "task_struct.cgroups", "css_set.dfl_cgrp", "cgroup.kn", "kernfs_node.id",
    "cgroup_subsys_state.parent",
)  # fmt: skip
_DEEPEST_CGROUP = 64
_SIGTRAP = 5
_SI_CODE, _SI_KERNEL = 8, 0x80  # where a siginfo says who sent it, and what it says for a trap
_TASK, _NEWS = Local("the task"), Local("what the execve has done")
_END = ir.Return(Const(0), "the result that the kernel ignores")


def can_watch(btf: Btf, members: tuple[str, ...] = _MEMBERS) -> bool:
    return all(member_offset(btf, name) is not None for name in members)


def watchers(target: Target, scope: Scope) -> list[SupportProgram]:
    """There are none where the keeper arms every task."""
    btf = target.hook_btf()
    if scope == "all" or not btf:
        return []
    # A pid namespace hides some of a cgroup's tasks.
    if scope == "cgroup" and not (target.has("global_pids") and can_watch(btf, _CGROUP_MEMBERS)):
        return []
    code = _WatcherCode(target, btf, scope)
    news = [
        ("sched_process_fork", code.on_fork(), "a new task"),
        ("sched_process_exec", code.on_exec(), "a task that an execve has disarmed"),
        ("signal_deliver", code.on_signal(), "a trap from a copied breakpoint"),
    ]
    if scope == "cgroup":
        news.append(("cgroup_attach_task", code.on_move(), "a task that joins the cgroup"))
    return [_watcher(target, *each) for each in news]


def _watcher(target: Target, hook: str, body: Statements, news: str) -> SupportProgram:
    kind = SectionKind(ProgType.RAW_TRACEPOINT, hook=RawTracepoint(hook))
    code = generate((ir.Try(body), _END), target.arch, part="support").listing
    purpose = f"tells the keeper of the uprobes about {news}"
    return support_program("bpfload_task", purpose, target, kind, code)


def _argument(position: int) -> Value:
    return ir.DirectLoad(binary("+", ir.CONTEXT, 8 * position))


class _WatcherCode:
    def __init__(self, target: Target, btf: Btf, scope: Scope) -> None:
        self._target, self._btf, self._scope = target, btf, scope

    def on_fork(self) -> Statements:
        parent = task_id(self._target, of_process=False, task=_argument(0))
        return *self._if_traced(_argument(1)), *self._tell(TIME, parent)

    def on_exec(self) -> Statements:
        """A task that keeps its perf events is news only if it takes over its leader's id."""
        task = self._btf.first("task_struct", Kind.STRUCT)
        contexts = task and task.member("perf_event_ctxp")
        assert contexts
        # Before Linux 6.2 this is an array, whose last item is for events such as ours.
        events = self._read(
            binary("+", _TASK, contexts.type.size - 8), "task_struct.perf_event_ctxp"
        )
        pid, old_pid = self._read(_TASK, "task_struct.pid", 4), ir.extend(_argument(1), 32, False)
        unchanged = If(binary("==", pid, old_pid), "an unchanged id", (_END,))
        check = If(events, "the task's perf events", (unchanged, Assign(_NEWS, Const(RENUMBERED))))
        news = Assign(_NEWS, Const(0)), check
        return *self._if_traced(_argument(0)), *news, *self._tell(TIME, _NEWS)

    def on_move(self) -> Statements:
        """The task is in its new cgroup already."""
        return *self._if_traced(_argument(2)), *self._tell(TIME, Const(MOVED))

    def on_signal(self) -> Statements:
        machine, signal = self._target.arch, ir.extend(_argument(0), 32, False)
        sender = Load(binary("+", _argument(1), _SI_CODE), 4, False)
        task = HelperCall(Helper.get_current_task_btf, "the current task")
        registers = HelperCall(Helper.task_pt_regs, "the task's registers", (task,))
        place = Load(binary("+", registers, machine.pt_regs[machine.instruction_pointer]), 8, False)
        breakpoint_ = binary("-", place, 1) if machine is arch.X86_64 else place  # it is past it
        return (
            If(binary("!=", signal, _SIGTRAP), "another signal than SIGTRAP", (_END,)),
            If(binary("!=", sender, _SI_KERNEL), "a signal that no trap raised", (_END,)),
            *self._if_traced(ir.CURRENT_TASK),
            *self._tell(breakpoint_, Const(TRAPPED)),
        )

    def _if_traced(self, task: Value) -> Statements:
        """Keep the task in _TASK, and go on only if it is traced."""
        if self._scope == "process":
            pid = binary("&", self._read(_TASK, "task_struct.tgid", 4), PID_LIMIT - 1)
            mark = ir.DirectLoad(binary("+", pid, ir.MapAddress(MapValueRef(SCOPE_MAP))), 1)
            return Assign(_TASK, task), If(mark, "the mark of the task's process", (), (_END,))
        cgroup = Local("the cgroup")
        own = self._read(self._read(_TASK, "task_struct.cgroups"), "css_set.dfl_cgrp")
        its_id = self._read(self._read(cgroup, "cgroup.kn"), "kernfs_node.id")
        traced_id = ir.DirectLoad(ir.MapAddress(MapValueRef(CGROUP_ID.name)))
        step = (
            If(binary("==", its_id, traced_id), "the traced cgroup", (ir.Leave("found"),)),
            Assign(cgroup, self._read(cgroup, "cgroup_subsys_state.parent")),  # it starts with one
            If(cgroup, "a cgroup above this one", (), (_END,)),
        )
        climb = ir.Repeat(Local("the number of levels"), _DEEPEST_CGROUP, step)
        return Assign(_TASK, task), ir.Block("found", (Assign(cgroup, own), climb, _END))

    def _tell(self, time: Value, parent: Value) -> Statements:
        record, ring = ir.Buffer("the record", RECORD.size), ir.MapAddress(MapRef(RING.name))
        tid = task_id(self._target, of_process=False, task=_TASK)
        arguments = ring, record, Const(record.size), Const(0)
        return (
            ir.Allot(record),
            ir.Store(record, 8, time, "the record's time"),
            ir.Store(binary("+", record, 8), 4, tid, "the task's id"),
            ir.Store(binary("+", record, 12), 4, parent, "the parent's id"),
            HelperCall(Helper.ringbuf_output, "tell the keeper", arguments),
        )

    def _read(self, pointer: Value, member: str, size: int = 8) -> Value:
        return Load(binary("+", pointer, member_offset(self._btf, member) or 0), size, False)
