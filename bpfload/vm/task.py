"""The made-up task in which a program runs, and the kernel's structs that describe it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bpfload import text
from bpfload.formats.btf.types import Kind
from bpfload.target import Target
from bpfload.vm.memory import BYTE_ORDER, Memory

_FLEXIBLE_ROOM = 16  # for the one element of pid.numbers


@dataclass
class World:
    """The made-up task and moment in which a program runs."""

    pid: int = 1000
    tid: int | None = None  # the same as pid
    uid: int = 1000
    gid: int = 1000
    comm: str = "sandbox"
    cpu: int = 0
    time_ns: int = 1_000_000_000
    cgroup_id: int = 1
    task: int = 0  # the address of its task_struct; by default one is made up
    stack: Sequence[int] = ()  # return addresses, innermost first
    cookie: int = 0
    function: int = 0  # the address of the probed function

    @property
    def thread_id(self) -> int:
        return self.pid if self.tid is None else self.tid

    @property
    def comm_bytes(self) -> bytes:
        return text.encode(self.comm)[:15]


def made_up_task(memory: Memory, target: Target, world: World) -> int:
    """Give the address of a task_struct with the world's ids and name, or 0 without BTF.

    In a pid namespace, generated code finds `$pid` by following its pointers.
    """
    btf, namespace = target.btf(), target.pid_namespace()

    def new(struct: str, **members: bytes) -> int:
        layout = btf.first(struct, Kind.STRUCT) if btf else None
        if layout is None:
            return 0
        region = memory.allocate("", bytes(layout.size + _FLEXIBLE_ROOM), writable=False)
        for name, data in members.items():
            if member := layout.member(name):
                at = member.bit_offset // 8
                region.data[at : at + len(data)] = data or _word(region.start)  # or itself
        return region.start

    def task(tid: int, leader: bytes) -> int:
        ids = new("pid", numbers=_word(tid) + _word(space))
        return new(
            "task_struct", pid=_word(tid)[:4], tgid=_word(world.pid)[:4], group_leader=leader,
            comm=world.comm_bytes + b"\0", thread_pid=_word(ids),
        )  # fmt: skip

    common = btf.first("ns_common", Kind.STRUCT) if btf else None
    inum = common.member("inum") if common else None
    space = 0
    if namespace and inum:
        space = new("pid_namespace", ns=bytes(inum.bit_offset // 8) + _word(namespace.inode)[:4])
    leader = task(world.pid, b"")
    return leader if world.thread_id == world.pid else task(world.thread_id, _word(leader))


def _word(value: int) -> bytes:
    return value.to_bytes(8, BYTE_ORDER)
