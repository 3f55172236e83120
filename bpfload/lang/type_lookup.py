"""Finds a type of BTF's by the name that C gives it, such as `struct file` or `pid_t`."""

from __future__ import annotations

from collections import defaultdict

from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import ENUMS, Kind, Type
from bpfload.lang.btf_types import from_btf
from bpfload.lang.types import SourceType
from bpfload.target import Target

_TAGS = {"struct": (Kind.STRUCT,), "union": (Kind.UNION,), "enum": ENUMS}
_ANY = (Kind.TYPEDEF, Kind.STRUCT, Kind.UNION, *ENUMS)


def btf_entry(btf: Btf | None, name: str) -> Type | None:
    """The tag may be left out, unless a typedef has the same name."""
    tag, _, bare = name.rpartition(" ")
    found = (btf.first(bare, kind) for kind in _TAGS.get(tag, _ANY) if btf)
    return next(filter(None, found), None)


def find_in_btf(btf: Btf | None, name: str) -> SourceType | None:
    entry = btf_entry(btf, name)
    return from_btf(entry) if entry else None


def find_in_kernel(target: Target, name: str) -> SourceType | None:
    """Look in the kernel's own types, and then in those of each module."""
    if found := find_in_btf(target.btf(), name):
        return found
    in_modules = (find_in_btf(target.module_btf(module), name) for module in target.modules())
    return next(filter(None, in_modules), None)


def enum_in_btf(btf: Btf | None, enumerator: str) -> SourceType | None:
    """Find the enum that has this member, unless several give it different values."""
    if btf is None:
        return None
    if "enums" not in vars(btf):  # kept there, so that it goes when the BTF goes
        vars(btf)["enums"] = by_name = defaultdict[str, dict[int, Type]](dict)
        for enum in (entry for kind in ENUMS for entry in btf.of_kind(kind)):
            for name, value in enum.enumerators:
                by_name[name][value] = enum
    found = list(vars(btf)["enums"].get(enumerator, {}).values())
    return from_btf(found[0]) if len(found) == 1 else None


def names_in_btf(btf: Btf | None) -> set[str]:
    return {entry.name for kind in _ANY if btf for entry in btf.of_kind(kind)}
