"""Source types as BTF describes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from bpfload.formats.btf import types as btf
from bpfload.lang.types import MAX_DEPTH, Kind, Member, SourceType

_KINDS: dict[btf.Kind, Kind] = {
    btf.Kind.VOID: "void",
    btf.Kind.INT: "int",
    btf.Kind.PTR: "pointer",
    btf.Kind.ARRAY: "array",
    btf.Kind.STRUCT: "struct",
    btf.Kind.UNION: "union",
    btf.Kind.ENUM: "enum",
    btf.Kind.ENUM64: "enum",
    btf.Kind.FLOAT: "float",
}
_MOST_IN_REGISTERS = 16


class BtfType(SourceType):
    def __init__(self, declared: btf.Type) -> None:
        self._type = type_ = declared.resolved
        kind = "bool" if type_.is_bool else _KINDS.get(type_.kind, "opaque")
        super().__init__(kind, str(declared), type_.size, type_.signed)
        self.is_char = type_.is_char
        self.is_user = kind == "pointer" and _is_tagged_user(type_.target)
        self.length = type_.length if kind == "array" else None
        # BTF omits alignment, which decides where a larger struct lies on the stack.
        self.is_plain = self.size <= _MOST_IN_REGISTERS

    @cached_property
    def target(self) -> SourceType:
        return BtfType(self._type.target)

    @cached_property
    def members(self) -> Sequence[Member]:
        return [
            Member(m.name, BtfType(m.type), m.bit_offset, m.bit_size) for m in self._type.members
        ]

    @cached_property
    def enumerators(self) -> Mapping[int, str]:
        return {value: name for name, value in reversed(self._type.enumerators)}


def _is_tagged_user(type_: btf.Type) -> bool:
    for _ in range(MAX_DEPTH):
        if type_.kind not in btf.MODIFIERS:
            break
        if type_.kind == btf.Kind.TYPE_TAG and type_.name == "user":
            return True
        type_ = type_.target
    return False
