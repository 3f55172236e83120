"""When CO-RE takes a type of the object's and one of the kernel's for the same type."""

from __future__ import annotations

import re

from bpfload.formats.btf.types import COMPOSITES, ENUMS, MAX_DEPTH, Kind, Type

_FLAVOURED = re.compile(r"(.*[^_])___[^_]")


def essential(name: str) -> str:
    """The name without its flavour: `task_struct___old` stands for `task_struct`."""
    match = _FLAVOURED.match(name)
    return match[1] if match else name


def same_kind(local: Type, target: Type) -> bool:
    return local.kind == target.kind or (local.kind in ENUMS and target.kind in ENUMS)


def fields_compatible(local: Type, target: Type) -> bool:
    """Sizes, signs and array lengths may differ."""
    for _ in range(MAX_DEPTH):
        local, target = local.resolved, target.resolved
        if local.kind in COMPOSITES and target.kind in COMPOSITES:
            return True
        if not same_kind(local, target):
            return False
        if local.kind == Kind.FWD or local.kind in ENUMS:
            return not local.name or not target.name or _same_name(local, target)
        if local.kind != Kind.ARRAY:
            return local.kind in (Kind.INT, Kind.PTR, Kind.FLOAT)
        local, target = local.target, target.target
    raise local.too_deep()


def types_compatible(local: Type, target: Type) -> bool:
    """The same shape of pointers, arrays and prototypes; names and members do not count."""
    pending, seen = [(local, target)], set()
    for ours, theirs in pending:
        ours, theirs = ours.resolved, theirs.resolved
        if (ours.id, theirs.id) in seen:
            continue
        seen.add((ours.id, theirs.id))
        if not same_kind(ours, theirs) or len(ours.parameters) != len(theirs.parameters):
            return False
        if ours.kind in (Kind.PTR, Kind.ARRAY, Kind.FUNC_PROTO):
            pending += _parts(ours, theirs)
    return True


class Matcher:
    """bpf_core_type_matches: every member and enumerator that we declare is there, and alike."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, bool], bool] = {}

    def matches(self, local: Type, target: Type, pointed_to: bool = False, depth: int = 0) -> bool:
        if depth > MAX_DEPTH:
            raise local.too_deep()
        key = (local.id, target.id, pointed_to)
        if key not in self._known:
            self._known[key] = self._compare(local.resolved, target.resolved, pointed_to, depth + 1)
        return self._known[key]

    def _compare(self, local: Type, target: Type, pointed_to: bool, depth: int) -> bool:
        if not _same_name(local, target):
            return False
        if pointed_to and local.kind in (*COMPOSITES, Kind.FWD):
            return declared_kind(local) == declared_kind(target)
        if not same_kind(local, target):
            return False
        if local.kind in COMPOSITES:
            return all(
                any(
                    essential(ours.name) == essential(theirs.name)
                    and self.matches(ours.type, theirs.type, False, depth)
                    for theirs in target.members
                )
                for ours in local.members
            )
        if local.kind in ENUMS:
            names = {essential(name) for name, _ in target.enumerators}
            present = all(essential(name) in names for name, _ in local.enumerators)
            return present and local.size == target.size
        if local.kind in (Kind.PTR, Kind.ARRAY, Kind.FUNC_PROTO):
            if (local.length, local.vlen) != (target.length, target.vlen):
                return False
            behind = pointed_to or local.kind == Kind.PTR
            return all(self.matches(a, b, behind, depth) for a, b in _parts(local, target))
        return (local.size, local.signed, local.flag) == (target.size, target.signed, target.flag)


def _parts(local: Type, target: Type) -> list[tuple[Type, Type]]:
    pairs = zip(local.parameters, target.parameters, strict=True)
    return [(local.target, target.target), *((a.type, b.type) for a, b in pairs)]


def _same_name(local: Type, target: Type) -> bool:
    return essential(local.name) == essential(target.name)


def declared_kind(declared: Type) -> Kind:
    if declared.kind == Kind.FWD:
        return Kind.UNION if declared.flag else Kind.STRUCT
    return declared.kind
