"""The support program that notes which files are run in other mount namespaces."""

from __future__ import annotations

import struct

from bpfload.asm.refs import MapRef
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.builtins import COMM_SIZE, copy_comm
from bpfload.lang.codegen import generate
from bpfload.lang.ir import Assign, Const, HelperCall, If, Load, Local, Store, Value, binary
from bpfload.objects.hooks import RawTracepoint
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.kernel_types import member_offset
from bpfload.planner.newcomers import can_watch
from bpfload.planner.plan import Plan
from bpfload.planner.support import SupportProgram, support_program

# A namespace; the low half of the file's inode number, and its size; the task's name, and its own.
LAUNCH = struct.Struct(f"=IIQ{COMM_SIZE}s{COMM_SIZE}s")
LAUNCHES = MapSpec("bpfload.launches", MapType.HASH, LAUNCH.size, 4, 4096)

_NAMESPACE = ("task_struct.nsproxy", "nsproxy.mnt_ns", "mnt_namespace.ns", "ns_common.inum")
_FILE = (
    "linux_binprm.file", "file.f_inode", "inode.i_ino", "inode.i_size", "file.f_path",
    "path.dentry", "dentry.d_name", "qstr.name",
)  # fmt: skip
_END = ir.Return(Const(0), "the result that the kernel ignores")


def roaming_binaries(plan: Plan) -> list[str]:
    """Those whose names may mean other files in containers."""
    names = sorted(plan.binaries) if plan.scope != "process" else []
    return [n for n in names if "/" not in n or (n[0] == "/" and not n.startswith("/proc/"))]


def launch_watcher(plan: Plan, own_namespace: int = 0) -> SupportProgram | None:
    """Without the kernel's types there is none."""
    btf = roaming_binaries(plan) and plan.target.hook_btf()
    if not (btf and can_watch(btf, (*_NAMESPACE, *_FILE))):
        return None

    def read(pointer: Value, *path: str, size: int = 8) -> Value:
        offset = sum(member_offset(btf, member) or 0 for member in path)
        return Load(binary("+", pointer, offset), size, False)

    key = ir.Buffer("the launch", LAUNCH.size)
    namespace, file = Local("the mount namespace"), Local("the file")
    mounts = read(read(ir.CURRENT_TASK, "task_struct.nsproxy"), "nsproxy.mnt_ns")
    inode = read(file, "file.f_inode")
    name = read(read(file, "file.f_path", "path.dentry"), "dentry.d_name", "qstr.name")
    scope = ir.MapAddress(MapRef(SCOPE_MAP)), Const(0)
    is_traced = HelperCall(Helper.current_task_under_cgroup, "whether it is traced", scope)
    guard = [If(binary("!=", is_traced, 1), "a task outside the cgroup", (_END,))]
    entry = ir.MapAddress(MapRef(LAUNCHES.name)), key, key, Const(0)
    body = (
        *(guard if plan.scope == "cgroup" else ()),
        Assign(namespace, read(mounts, "mnt_namespace.ns", "ns_common.inum", size=4)),
        If(binary("==", namespace, own_namespace), "bpfload's own namespace", (_END,)),
        Assign(file, read(ir.DirectLoad(binary("+", ir.CONTEXT, 16)), "linux_binprm.file")),
        ir.Allot(key),
        ir.Clear(key, key.size, "the launch"),
        Store(key, 4, namespace, "the mount namespace"),
        Store(binary("+", key, 4), 4, read(inode, "inode.i_ino"), "the inode's number"),
        Store(binary("+", key, 8), 8, read(inode, "inode.i_size"), "the file's size"),
        copy_comm(binary("+", key, 16)),
        Store(binary("+", key, 32), COMM_SIZE, ir.CString(name, False), "the file's name"),
        HelperCall(Helper.map_update_elem, "note the launch", entry),
    )
    kind = SectionKind(ProgType.RAW_TRACEPOINT, hook=RawTracepoint("sched_process_exec"))
    code = generate((ir.Try(body), _END), plan.target.arch, part="support").listing
    purpose = "notes what containers run, as one may end before it is found"
    return support_program("bpfload_launch", purpose, plan.target, kind, code)
