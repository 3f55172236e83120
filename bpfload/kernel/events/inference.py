"""Finds the type of a buffer's events: by name, or where only one can be meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from bpfload.asm.insn import Function
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import COMPOSITES, Kind, Type
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.plan import Plan
from bpfload.planner.sends import sends

Sizes = dict[str, set[int | None]]  # for each buffer; None stands for a size that varies
_AT_RUN_TIME = ""  # stands for whichever buffer a program chooses as it runs

# Up to this size, unrelated structs are often equally large.
_COMMON_SIZE = 16


def sent_sizes(plan: Plan) -> Sizes:
    """The sizes that the programs pass when they send an event."""
    return sizes_sent_by({f.name: f for each in plan.programs for f in each.functions}.values())


def sizes_sent_by(functions: Iterable[Function]) -> Sizes:
    sizes: Sizes = defaultdict(set)
    for function in functions:
        for _, buffer, size in sends(function.insns):
            sizes[buffer or _AT_RUN_TIME].add(size)
    return dict(sizes)


def inferred(spec: ObjectSpec, buffer: str, sizes: Sizes) -> Type | None:
    """None unless the evidence points at a single type: a wrong one would give wrong values."""
    sender = buffer if buffer in sizes else _AT_RUN_TIME
    sent = sizes.get(sender) or {None}
    declared = spec.maps[buffer].value_type if buffer in spec.maps else None
    if declared and declared.resolved.kind in COMPOSITES:
        return declared
    if spec.btf is None or len(sent - {None}) > 1:
        return None
    size = next(iter(sent - {None}), None)
    rivals = [other for name, other in sizes.items() if name not in (sender, _AT_RUN_TIME)]
    if any(size is None or size in other for other in rivals):
        return None
    for candidates in _candidates(spec, spec.btf, size):
        structs = {t.resolved.id: t for t in candidates if t.resolved.kind in COMPOSITES}
        if fitting := [t for t in structs.values() if size in (None, t.size)]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _candidates(spec: ObjectSpec, btf: Btf, size: int | None) -> Iterator[list[Type]]:
    """Types that the author may have meant, from the strongest evidence to the weakest."""
    variables = {v.name: v.type for v in spec.variables.values() if v.type}
    yield [_pointee(type_) for name, type_ in variables.items() if "unused" in name.lower()]
    pointed_at = [_pointee(t) for t in variables.values() if t.resolved.kind == Kind.PTR]
    others = [*variables.values(), *(m.value_type for m in spec.maps.values() if m.value_type)]
    for function in spec.functions.values():
        if function.type_id and function.name not in spec.programs:
            others += [_pointee(p.type) for p in btf[function.type_id].target.parameters]
    yield [t for t in pointed_at + others if "event" in (t.name + t.resolved.name).lower()]
    if size:
        yield pointed_at
    if size and size > _COMMON_SIZE:
        yield others


def _pointee(type_: Type) -> Type:
    target = type_.resolved.target if type_.resolved.kind == Kind.PTR else type_
    return target.resolved if target.resolved.name else target
