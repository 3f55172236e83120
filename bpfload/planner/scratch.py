"""The map in which generated code keeps what the stack cannot hold."""

from __future__ import annotations

from collections.abc import Iterable

from bpfload.asm.insn import Function
from bpfload.asm.refs import MapRef
from bpfload.formats.abi.bpf import MapType
from bpfload.lang.lowering import SCRATCH_MAP, SCRATCH_SLOTS, SCRATCH_VALUE_SIZE
from bpfload.objects.spec import MapSpec

SCRATCH = MapSpec(SCRATCH_MAP, MapType.PERCPU_ARRAY, 4, SCRATCH_VALUE_SIZE, SCRATCH_SLOTS)


def scratch_for(functions: Iterable[Function]) -> dict[str, MapSpec]:
    """Return that map by its name, if any of these functions uses it."""
    is_used = any(insn.ref == MapRef(SCRATCH_MAP) for each in functions for insn in each.insns)
    return {SCRATCH_MAP: SCRATCH} if is_used else {}
