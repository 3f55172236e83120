"""The maps and the variables of a compiled script: its own, and those that its code needs."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping

from bpfload.asm.insn import Function
from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.objects.spec import (
    BPF_F_MMAPABLE,
    EMITTED,
    MISHAPS,
    MapSpec,
    VariableSpec,
)
from bpfload.planner.scratch import SCRATCH
from bpfload.script.compiler.augment_code import AUGMENTED
from bpfload.script.compiler.inventory import (
    ADDERS,
    EVENTS,
    GENERATIONS,
    VARIABLES,
    Inventory,
    sizes_of,
)
from bpfload.script.compiler.map_code import ZEROS
from bpfload.script.compiler.writer import MAX_MISHAPS
from bpfload.script.shapes import Integer
from bpfload.script.stack_names import KNOWN_STACKS, NEW_STACKS, SIGHTING

_EVENTS_SIZE, _LEAST_RING = 8 << 20, 4096
_KNOWN_STACKS, _NEW_STACKS = 1 << 16, 4096
_MOST_MAP_BYTES = 1 << 31


def maps_of(
    inventory: Inventory, used: set[str], name_of: Callable[[object], str]
) -> dict[str, MapSpec]:
    """`name_of` gives the name of a tail call's target."""
    maps = [
        MapSpec(use.name, MapType.HASH, *sizes_of(use), use.rows) for use in inventory.maps.values()
    ]
    for spec in (s for s in maps if (s.key_size + s.value_size) * s.max_entries > _MOST_MAP_BYTES):
        cause = f"it has {spec.max_entries} entries of {spec.key_size + spec.value_size} bytes"
        raise UsageError(f"the map {spec.name} would take over 2 GiB", cause, "a smaller size=")
    widest = max((spec.value_size for spec in maps), default=8)
    for name, programs in inventory.programs.values():
        slots = {index: name_of(function) for index, function in programs.items()}
        maps.append(MapSpec(name, MapType.PROG_ARRAY, 4, 4, max([511, *slots]) + 1, slots=slots))
    first = b"".join(
        struct.pack("=Q", use.first % (1 << 64)) for use in inventory.variables.values()
    )
    maps += [
        MapSpec(
            EVENTS, MapType.RINGBUF, max_entries=_EVENTS_SIZE if EVENTS in used else _LEAST_RING
        ),
        MapSpec(MISHAPS, MapType.ARRAY, 4, 8 * MAX_MISHAPS, 1),
        MapSpec(GENERATIONS, MapType.ARRAY, 4, 8 * len(inventory.maps) or 8, 1),
        *(
            [MapSpec(VARIABLES, MapType.ARRAY, 4, len(first), 1, BPF_F_MMAPABLE, data=first)]
            if first
            else []
        ),
    ]
    optional = (
        MapSpec(ZEROS, MapType.ARRAY, 4, widest, 1),
        MapSpec(ADDERS, MapType.PERCPU_ARRAY, 4, 8, 1),
        MapSpec(AUGMENTED, MapType.PERF_EVENT_ARRAY, 4, 4),
        MapSpec(EMITTED, MapType.PERF_EVENT_ARRAY, 4, 4),
        MapSpec(KNOWN_STACKS, MapType.HASH, 8, 8, _KNOWN_STACKS),
        MapSpec(NEW_STACKS, MapType.HASH, 8, SIGHTING.size, _NEW_STACKS),
        SCRATCH,
    )
    return {spec.name: spec for spec in (*maps, *(spec for spec in optional if spec.name in used))}


def variables_of(inventory: Inventory) -> dict[str, VariableSpec]:
    writer = BtfWriter()
    unsigned, signed = (
        writer.integer("unsigned long", 8, signed=False),
        writer.integer("long", 8, signed=True),
    )
    truth = writer.integer("bool", 8, signed=False, boolean=True)
    btf = Btf(writer.to_bytes())

    def type_of(shape: Integer) -> Type:
        return btf[truth if shape.is_bool else signed if shape.low < 0 else unsigned]

    return {
        use.name: VariableSpec(use.name, VARIABLES, 8 * use.number, 8, type_of(use.shape))
        for use in inventory.variables.values()
    }


def used_maps(functions: Mapping[str, Function]) -> set[str]:
    refs = (insn.ref for function in functions.values() for insn in function.insns)
    return {ref[0] for ref in refs if isinstance(ref, MapRef | MapValueRef)}
