"""`is_traced()`: whether the current task is in the session's scope."""

from __future__ import annotations

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.planner.guard import PID_LIMIT, SCOPE_MAP, STARTING
from bpfload.planner.plan import Scope


def is_traced(scope: Scope) -> ir.Value:
    """The guard's test as a value, for a program of the kernel that has no guard."""
    if scope == "cgroup":
        place = ir.MapAddress(MapRef(SCOPE_MAP)), ir.Const(0)
        answer = ir.HelperCall(Helper.current_task_under_cgroup, "whether it is traced", place)
        return ir.binary("==", answer, 1)
    ids = ir.HelperCall(Helper.get_current_pid_tgid, "who is running")
    pid = ir.binary("&", ir.binary(">>", ids, 32), PID_LIMIT - 1)
    mark = ir.DirectLoad(ir.binary("+", pid, ir.MapAddress(MapValueRef(SCOPE_MAP))), 1)
    return ir.binary(">=", mark, STARTING)
