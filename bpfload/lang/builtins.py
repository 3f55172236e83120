"""The values that every site has, such as `$pid`. Each is a row of BUILT_INS."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bpfload.asm.refs import CGROUP_TABLES, PYTHON_STACK, MapRef
from bpfload.errors import UnsupportedError
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.btf_types import from_btf
from bpfload.lang.ir import Assign, Binary, Buffer, Const, HelperCall, Load, Local, Value, binary
from bpfload.lang.locations import Captured, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import (
    CHAR,
    STRING,
    VOID,
    SourceType,
    array_of,
    integer,
    pointer_to,
    read_as,
)
from bpfload.target import Target

MAX_NESTING = 32  # of pid namespaces, as the kernel has it
COMM_SIZE = 16

TIME = HelperCall(5, "$time")  # CLOCK_MONOTONIC
_IDS, _UID = HelperCall(14, "the process and thread ids"), HelperCall(15, "$uid")
_TYPED_TASK = HelperCall(158, "the current task")
_CGROUP = HelperCall(80, "the id of the task's cgroup")
OF_CGROUP = tuple(CGROUP_TABLES)
_TOO_NEW = ir.Unknown(Absent(Reason.UNDEFINED, "bpfload does not know the task's cgroup yet"))
_LOOK_UP, _GET_COMM, _GET_IDS_IN_NAMESPACE = 1, 16, 120
_PERF_EVENT_OUTPUT, _THIS_CPU = 25, 0xFFFF_FFFF


def task_id(target: Target, *, of_process: bool, task: Value | None = None) -> Value:
    """Return a task's id as the pid namespace of bpfload has it, or 0 for a task outside.

    `task` is the address of a task_struct, which needs BTF; by default it is the current one.
    """
    namespace = target.pid_namespace()
    btf = target.btf() if namespace or task is not None else None
    if btf and namespace:
        return _searched(btf, namespace[1], ir.CURRENT_TASK if task is None else task, of_process)
    if btf and task is not None:
        member = "task_struct.tgid" if of_process else "task_struct.pid"
        return ir.otherwise(_member(btf, task, 4, member), Const(0))
    if not namespace:
        return binary(">>", _IDS, 32) if of_process else ir.extend(_IDS, 32, False)
    # The helper knows only of tasks right in the namespace, not of those nested in it.
    ids = Buffer("the ids", 8)
    arguments = ir.const(namespace[0]), ir.const(namespace[1]), ids, Const(ids.size)
    ask = HelperCall(_GET_IDS_IN_NAMESPACE, "the ids in our pid namespace", arguments)
    own = ir.DirectLoad(binary("+", ids, 4 if of_process else 0), 4)
    return ir.Computed((ir.Allot(ids), ask), own, "$pid" if of_process else "$tid")


def process_birth(target: Target) -> Value:
    """Return what tells the current process from an earlier one with its id, or 0 without BTF."""
    if (btf := target.btf()) is None:
        return Const(0)
    is_typed = target.hook_btf() is not None  # the kernel then knows the task, and needs no helper
    value: Value = _TYPED_TASK if is_typed else ir.CURRENT_TASK
    for member in ("task_struct.group_leader", "task_struct.start_time"):
        read = _member(btf, value, 8, member)
        value = ir.DirectLoad(read.address, 8, member) if is_typed else read
    return value if is_typed else ir.otherwise(value, Const(0))


def python_stack(*, with_links: bool) -> HelperCall:
    """Return the number of the thread's Python stack: 0 if it has none, and 1 if that was lost.

    `with_links` adds the native frames that frame pointers reach, where no copy will be unwound.
    """
    return HelperCall(PYTHON_STACK, "the Python stack", (Const(int(with_links)),))


def copy_comm(to: Value) -> HelperCall:
    """Write the current task's name, padded with zeros."""
    return HelperCall(_GET_COMM, "$comm", (to, Const(COMM_SIZE)))


def perf_output(events: str, data: Value, size: Value, what: str) -> HelperCall:
    """Write a sample to this CPU's event in a PERF_EVENT_ARRAY. The result is 0 if it had room."""
    arguments = ir.CONTEXT, ir.MapAddress(MapRef(events)), Const(_THIS_CPU), data, size
    return HelperCall(_PERF_EVENT_OUTPUT, what, arguments)


def cgroup_text(found: Object) -> Object:
    """Return `$container` or one of its kin as text, from a table that the session keeps."""
    name = found.type.name
    key, row = Buffer("the cgroup's id", 8), Local(name)
    table = ir.MapAddress(MapRef(CGROUP_TABLES[name.removeprefix("$")]))
    finding = (
        ir.Allot(key),
        ir.Store(key, key.size, access.scalar(found), "the cgroup's id"),
        Assign(row, HelperCall(_LOOK_UP, f"finding {name}", (table, key))),
        ir.Require(row, _TOO_NEW),
    )
    return found.at(STRING, Captured(ir.CString(ir.Computed(finding, row, name), False)))


def _searched(btf: Btf, inode: int, task: Value, of_process: bool) -> Value:
    """A task has one id for each namespace, from the first one down to its own."""
    name = "$pid" if of_process else "$tid"
    found, ids, depth = Local(name), Local("the task's ids"), Local("the namespace's depth")
    leader = _member(btf, task, 8, "task_struct.group_leader") if of_process else task
    entry = binary("+", binary("*", depth, 16), ids)
    namespace = _member(btf, entry, 8, "pid.numbers", "upid.ns")
    is_ours = Binary(
        "==", _member(btf, namespace, 4, "pid_namespace.ns", "ns_common.inum"), Const(inode)
    )
    stop = ir.Leave("the search")
    step = (
        ir.If(
            is_ours, name, (Assign(found, _member(btf, entry, 4, "pid.numbers", "upid.nr")), stop)
        ),
        ir.If(Binary("<=", _member(btf, ids, 4, "pid.level"), depth), name, (stop,)),
    )
    search = (
        Assign(ids, _member(btf, leader, 8, "task_struct.thread_pid")),
        ir.Block("the search", (ir.Repeat(depth, MAX_NESTING + 1, step),)),
    )
    return ir.Computed((Assign(found, Const(0)), ir.Try(search)), found, name)


def _member(btf: Btf, pointer: Value, size: int, *path: str) -> Load:
    for struct, name in (step.split(".") for step in path):
        found = btf.first(struct, Kind.STRUCT)
        member = found.member(name) if found else None
        if member is None:
            raise UnsupportedError(
                "cannot find process ids inside a pid namespace",
                f"this kernel's struct {struct} has no {name}",
                "running bpfload outside the container",
            )
        pointer = binary("+", pointer, member.bit_offset // 8)
    return Load(pointer, size, False)


def _comm(target: Target) -> Object:
    name = Buffer("$comm", COMM_SIZE)
    halves = (
        ir.Computed((ir.Allot(name), copy_comm(name)), ir.DirectLoad(binary("+", name, at)))
        for at in (0, 8)
    )
    pieces = Pieces(tuple(Piece(64, RegisterValue(half)) for half in halves))
    return Object(array_of(CHAR, COMM_SIZE), pieces)


def _task(target: Target) -> Object:
    struct = btf.first("task_struct", Kind.STRUCT) if (btf := target.btf()) else None
    return _held(pointer_to(from_btf(struct) if struct else VOID), ir.CURRENT_TASK)


def _of_cgroup(field: str, target: Target) -> Object:
    """It is the id of the task's cgroup until it is shown."""
    type_ = read_as(integer(8), "cgroup")
    type_.name, type_.label = f"${field}", target.cgroup_label(field)
    return _held(type_, _CGROUP)


def _held(type_: SourceType, value: Value) -> Object:
    return Object(type_, RegisterValue(value))


BUILT_INS: dict[str, Callable[[Target], Object]] = {
    "$pid": lambda target: _held(integer(4), task_id(target, of_process=True)),
    "$tid": lambda target: _held(integer(4), task_id(target, of_process=False)),
    "$uid": lambda target: _held(integer(4), _UID),
    "$cpu": lambda target: _held(integer(4), ir.CPU),
    "$time": lambda target: _held(integer(8), TIME),
    "$comm": _comm,
    "$task": _task,
    **{f"${field}": partial(_of_cgroup, field) for field in OF_CGROUP},
}
