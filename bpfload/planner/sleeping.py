"""When a uprobe's fetches may wait for a page, as a debugger's reads do.

A string literal often lies on a page that the program has not touched yet. Only a sleepable program
can bring that in, and the kernel allows such a program less, so the user's code decides.
"""

from __future__ import annotations

from collections.abc import Iterable

from bpfload.asm.insn import Function
from bpfload.asm.refs import KernelRef, MapRef
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.model import Site
from bpfload.objects.spec import ObjectSpec
from bpfload.planner import drops
from bpfload.target import Target

# What every kernel with sleepable uprobes lets them use.
_MAPS = (
    MapType.HASH, MapType.LRU_HASH, MapType.ARRAY, MapType.PERCPU_HASH, MapType.PERCPU_ARRAY,
    MapType.LRU_PERCPU_HASH, MapType.ARRAY_OF_MAPS, MapType.HASH_OF_MAPS, MapType.RINGBUF,
)  # fmt: skip
# The verifier, or the helper itself, treats these differently in a sleepable program.
_HELPERS = (Helper.get_current_task_btf, Helper.get_stack, Helper.get_task_stack)


def can_sleep(target: Target) -> bool:
    return bool(target.has("sleepable_uprobes"))


def serves_at(site: Site, parts: Iterable[object], target: Target) -> bool:
    """Say whether generated code with these nodes of the IR should be able to wait there.

    Of tracepoints, only a system call's may.
    """
    from bpfload.lang import ir  # late, as a plain object needs none of it

    if site.binary:
        return can_sleep(target)
    if not site.event or site.event.group != "syscalls":
        return False
    reads = any(isinstance(part, ir.Load | ir.Copy | ir.CString) and part.user for part in parts)
    return reads and bool(target.has("sleepable_tracepoints"))


def tolerates_sleep(spec: ObjectSpec, functions: Iterable[Function]) -> bool:
    for insn in (insn for function in functions for insn in function.insns):
        ref = insn.ref
        if isinstance(ref, KernelRef) or insn.helper in _HELPERS:
            return False
        if isinstance(ref, MapRef) and ref.name not in drops.MAPS:
            used = spec.maps.get(ref.name)
            if not used or used.type not in _MAPS or (used.inner or used).type not in _MAPS:
                return False
    return True
