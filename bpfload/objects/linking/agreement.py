"""Whether two objects mean the same by a global name. The rules are libbpf's."""

from __future__ import annotations

from bpfload.formats.btf.compare import declared_kind, same_kind
from bpfload.formats.btf.types import COMPOSITES, ENUMS, Kind, Type
from bpfload.objects.maps import map_definition
from bpfload.objects.spec import MapSpec

_MAP_FIELDS = (
    "type", "key_size", "value_size", "max_entries", "flags", "numa_node", "extra", "pinned",
)  # fmt: skip


def disagreement(first: Type, second: Type, *, is_map: bool) -> str:
    """Say how two VARs or FUNCs differ, or give "" if they can be linked."""
    if first.kind != second.kind:
        return "it is a function in one, and a variable in the other"
    ours, theirs = first.target, second.target
    if is_map:
        return _of_maps(*(map_definition(first.name, t.resolved) for t in (ours, theirs)))
    return _of_types(ours, theirs)


def _of_maps(first: MapSpec, second: MapSpec) -> str:
    for field in _MAP_FIELDS:
        ours, theirs = (getattr(spec, field) for spec in (first, second))
        if ours != theirs:
            ours, theirs = (getattr(value, "name", value) for value in (ours, theirs))
            return f"its {field} is {ours} in the first, and {theirs} in the second"
    for pair in ((first.key_type, second.key_type), (first.value_type, second.value_type)):
        if pair[0] and pair[1] and (cause := _of_types(pair[0], pair[1])):
            return cause
    return _of_maps(first.inner, second.inner) if first.inner and second.inner else ""


def _of_types(first: Type, second: Type) -> str:
    """Signs, array lengths, and the members of a struct behind a pointer do not count."""
    pending, seen = [(first, second, False)], set()
    for declared, other, pointed_to in pending:
        ours, theirs = declared.resolved, other.resolved
        if (ours.id, theirs.id, pointed_to) in seen:
            continue
        seen.add((ours.id, theirs.id, pointed_to))
        if not _alike(ours, theirs, pointed_to):
            if _spelt(ours) == _spelt(theirs):
                return f"their definitions of {ours} differ"
            return f"the first has {_spelt(declared)} where the second has {_spelt(other)}"
        if ours.kind in COMPOSITES and not pointed_to:
            pairs = zip(ours.members, theirs.members, strict=True)
            pending += [(a.type, b.type, False) for a, b in pairs]
        elif ours.kind in (Kind.PTR, Kind.ARRAY, Kind.FUNC_PROTO):
            pending.append((ours.target, theirs.target, pointed_to or ours.kind == Kind.PTR))
            parameters = zip(ours.parameters, theirs.parameters, strict=True)
            pending += [(a.type, b.type, pointed_to) for a, b in parameters]
    return ""


def _alike(ours: Type, theirs: Type, pointed_to: bool) -> bool:
    if ours.kind in (*COMPOSITES, Kind.FWD):
        if (declared_kind(ours), ours.name) != (declared_kind(theirs), theirs.name):
            return False
        return pointed_to or _layout(ours) == _layout(theirs)
    if not same_kind(ours, theirs) or (ours.kind in ENUMS and ours.name != theirs.name):
        return False
    is_sized = ours.kind in (Kind.INT, Kind.FLOAT, *ENUMS)
    return ours.size == theirs.size if is_sized else len(ours.parameters) == len(theirs.parameters)


def _layout(composite: Type) -> tuple[object, ...]:
    return composite.size, *((m.name, m.bit_offset, m.bit_size) for m in composite.members)


def _spelt(declared: Type) -> str:
    if declared.kind != Kind.FUNC_PROTO:
        return str(declared)
    return f"{declared.target} ({', '.join(str(p.type) for p in declared.parameters) or 'void'})"
