"""Chooses the way in which uprobes are attached, and fits their programs to it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from bpfload.asm.builder import FP, R0, R1, R2, R3, U64, Listing, expanded
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.formats.abi.bpf import AttachType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.objects.hooks import Uprobe
from bpfload.planner import newcomers
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.kernel_types import member_offset
from bpfload.planner.stack_depth import frame_size

# While a uprobe of tracefs runs, these pointers lead from the task to the probe's first argument.
_TO_COOKIE = (
    ("task_struct.utask",),
    ("uprobe_task.vaddr",),
    ("uprobe_dispatch_data.tu",),
    ("trace_uprobe.tp", "trace_probe.args", "probe_arg.code"),
    ("fetch_insn.immediate",),
)


def fit_to_way(plan: DraftPlan) -> None:
    """An extension. Uprobes are defined in tracefs if they can be, as only those are inherited."""
    plan.drafts = [_returning_zero(draft) for draft in plan.drafts]
    if any(d.points and d.kind.attach_type == AttachType.TRACE_UPROBE_SESSION for d in plan.drafts):
        return  # only a multi link can be a session
    btf = plan.target.hook_btf()
    if btf and plan.target.has("uprobe_events") is not False and newcomers.can_watch(btf):
        plan.defines_uprobes = True
        plan.drafts = [_for_definitions(draft, btf) for draft in plan.drafts]
        plan.lent_maps[newcomers.RING.name] = newcomers.RING


def _returning_zero(draft: Draft) -> Draft:
    """For a multi link. Some kernels from 6.6 to 6.11 remove a probe whose program returns 1."""

    def expand(_: int, insn: Insn) -> Listing | None:
        if not insn.is_exit:
            return None
        a = Listing(insn.part)
        a.mov(R0, 0, why="any other result could remove the probe")
        a.include([insn])
        return a

    if draft.kind.attach_type != AttachType.TRACE_UPROBE_MULTI:
        return draft
    return draft._replace(functions=(expanded(draft.functions[0], expand), *draft.functions[1:]))


def _for_definitions(draft: Draft, btf: Btf) -> Draft:
    """One event of tracefs holds any number of sites, but the kernel gives it only one cookie.

    So each site's definition carries its own as an argument, and the program reads that.
    """
    uprobes = [point for point, _ in draft.points if isinstance(point, Uprobe)]
    if len({point.cookie for point in uprobes}) < 2 or len(uprobes) < len(draft.points):
        return draft
    asks = calls_helper(draft.functions, Helper.get_attach_cookie)
    if not asks or calls_helper(draft.functions, Helper.tail_call):
        return draft
    steps = [[member_offset(btf, name) for name in step] for step in _TO_COOKIE]
    if any(None in step for step in steps):
        return draft
    offsets = [sum(filter(None, step)) for step in steps]
    read = (expanded(f, partial(_read_cookie, f, offsets)) for f in draft.functions)
    return draft._replace(functions=tuple(read))


def _read_cookie(function: Function, offsets: Sequence[int], _: int, insn: Insn) -> Listing | None:
    if insn.helper != Helper.get_attach_cookie:
        return None
    a, slot = Listing("cookie"), -frame_size(function) - 8
    a.call(Helper.get_current_task, why="the task leads to the site's definition, and its cookie")
    for names, offset in zip(_TO_COOKIE, offsets, strict=True):
        member = names[-1]
        a.mov(R3, R0, why=f"the struct that holds {member}")
        a.add(R3, offset, why=f"the address of {member}")
        a.address_of(R1, FP[slot], what="a slot for the copy")
        a.mov(R2, 8, why="copy 8 bytes")
        a.call(Helper.probe_read_kernel, why=f"read {member}")
        a.load(U64, R0, FP[slot], why=f"the value of {member}")
    return a
