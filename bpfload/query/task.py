"""Generated code for what is known of the current task."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R8, R9, U32, U64, Listing, Width
from bpfload.asm.refs import Label
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.lang.types import SourceType, integer
from bpfload.query.evaluate import RESERVED, Cell

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # its inode
MAX_NESTING = 32  # of pid namespaces, as the kernel has it


class _Comm(SourceType):
    length = 16

    @property
    def target(self) -> SourceType:
        character = SourceType("int", "char", 1)
        character.is_char = True
        return character


TASK_VALUES = {
    "$comm": Cell(-RESERVED - 16, 16, _Comm("array", "char[16]", 16)),
    "$pid": Cell(-RESERVED - 24, 8, integer(4)),
    "$tid": Cell(-RESERVED - 32, 8, integer(4)),
    "$uid": Cell(-RESERVED - 40, 8, integer(4)),
    "$cpu": Cell(-RESERVED - 48, 8, integer(4)),
}
_HELPERS = {"$uid": Helper.get_current_uid_gid, "$cpu": Helper.get_smp_processor_id}
_WORD = FP[-8]


class Caller(NamedTuple):
    """The process that reads the hits, whose pid namespace gives ids their meaning."""

    pid: int
    namespace: tuple[int, int] | None = None  # its device and inode, unless it is the first one


def this_caller() -> Caller:
    try:
        namespace = os.stat("/proc/self/ns/pid")
    except OSError:  # a kernel without pid namespaces
        return Caller(os.getpid())
    if namespace.st_ino == _FIRST_PID_NAMESPACE:
        return Caller(os.getpid())
    # The kernel's own encoding of a device number is not that of stat.
    device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)
    return Caller(os.getpid(), (device, namespace.st_ino))


def fill_task_values(a: Listing, wanted: Collection[str], caller: Caller, btf: Btf | None) -> None:
    """Clobbers all but r6 and r7. A task that the caller cannot see has the ids 0."""
    for name, cell in TASK_VALUES.items():
        if name not in wanted:
            continue
        if name == "$comm":
            a.mov(R1, FP, why="the task's name goes")
            a.add(R1, cell.offset, why="on the stack,")
            a.mov(R2, cell.size, why="padded with zeros")
            a.call(Helper.get_current_comm, why=name)
            continue
        if name in _HELPERS:
            a.call(_HELPERS[name], why=name)
        elif not caller.namespace:
            a.call(Helper.get_current_pid_tgid, why="the process id above the thread id")
            if name == "$pid":
                a.rsh(R0, 32, why=name)
        elif btf:
            _search(a, name, caller.namespace[1], btf)
        else:
            _ask(a, name, *caller.namespace)
        a.extend(U32, R0, why="only the lower half")
        a.store(U64, FP[cell.offset], R0, why=f"keep {name}")


def _ask(a: Listing, name: str, device: int, inode: int) -> None:
    """The helper knows only of tasks right in the namespace, not of those nested in it."""
    a.mov(R1, device, why="the caller's pid namespace: its device")
    a.mov(R2, inode, why="and inode")
    a.mov(R3, FP, why="the answer goes")
    a.add(R3, _WORD.offset, why="on the stack")
    a.mov(R4, 8, why="two ids")
    a.call(Helper.get_ns_current_pid_tgid, why="the task's ids there")
    a.load(U32, R0, FP[_WORD.offset + 4 * (name == "$pid")], why=name)


def _search(a: Listing, name: str, inode: int, btf: Btf) -> None:
    """A task has one id for each namespace, from the first one down to its own."""

    def read(width: Width, *path: str) -> None:
        a.mov(R3, R0, why=f"read {path[-1]}")
        a.add(R3, sum(_offset(btf, step) for step in path), why="at its offset")
        a.mov(R1, FP, why="into")
        a.add(R1, _WORD.offset, why="the stack,")
        a.mov(R2, width.size, why="at its width")
        a.call(Helper.probe_read_kernel, why="a failure gives zero")
        a.load(width, R0, _WORD, why=path[-1])

    def read_entry(width: Width, member: str) -> None:
        a.mov(R0, R8, why="the entry for this depth")
        a.mul(R0, 16, why="has a number and a namespace")
        a.add(R0, R9, why="among the task's ids")
        read(width, "pid.numbers", f"upid.{member}")

    step, found, done = Label("namespace"), Label("found"), Label("done")
    a.call(Helper.get_current_task, why="the current task")
    if name == "$pid":
        read(U64, "task_struct.group_leader")
    read(U64, "task_struct.thread_pid")
    a.mov(R9, R0, why="keep its ids")
    a.mov(R8, 0, why="start at the first namespace")
    a.place(step)
    read_entry(U64, "ns")
    read(U32, "pid_namespace.ns", "ns_common.inum")
    a.mov(R1, inode, why="the caller's namespace")
    a.jeq(R0, R1, found, why="its id is the one to use")
    a.mov(R0, R9, why="the task's ids")
    read(U32, "pid.level")
    a.add(R8, 1, why="one namespace deeper")
    a.mov(R1, R0, why="the task's own depth")
    a.mov(R0, 0, why="no id")
    a.jgt(R8, R1, done, why="past the task's own namespace: the caller cannot see it")
    a.jle(R8, MAX_NESTING, step, why="try that one")
    a.goto(done, why="namespaces nest no deeper")
    a.place(found)
    read_entry(U32, "nr")
    a.place(done)


def _offset(btf: Btf, path: str) -> int:
    struct, name = path.split(".")
    found = btf.first(struct, Kind.STRUCT)
    member = found.member(name) if found else None
    if member is None:
        raise UnsupportedError(
            "cannot find process ids inside a pid namespace",
            f"this kernel's struct {struct} has no {name}",
            "running bpfload outside the container",
        )
    return member.bit_offset // 8
