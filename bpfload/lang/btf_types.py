"""Source types as BTF describes them."""
# mypy takes a cached_property for read-only, and so will not let it stand for an attribute.
# mypy: disable-error-code="override"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from bpfload.errors import FormatError
from bpfload.formats.btf import types as btf
from bpfload.lang.types import MAX_DEPTH, Kind, Member, SourceType, array_of, integer

_KINDS: dict[btf.Kind, Kind] = {
    btf.Kind.VOID: "void",
    btf.Kind.INT: "int",
    btf.Kind.PTR: "pointer",
    btf.Kind.ARRAY: "array",
    btf.Kind.STRUCT: "struct",
    btf.Kind.DATASEC: "struct",
    btf.Kind.UNION: "union",
    btf.Kind.ENUM: "enum",
    btf.Kind.ENUM64: "enum",
    btf.Kind.FLOAT: "float",
}
_MOST_IN_REGISTERS = 16


def from_btf(declared: btf.Type) -> SourceType:
    """A variable stands for its type, and a data section for a struct of its variables."""
    memo = vars(declared)  # kept there, so that it goes when the BTF goes
    if "source_type" not in memo:
        is_variable = declared.resolved.kind == btf.Kind.VAR
        memo["source_type"] = _BtfType(declared.resolved.target if is_variable else declared)
    found: SourceType = memo["source_type"]
    return found


class _BtfType(SourceType):
    def __init__(self, declared: btf.Type) -> None:
        self._type = type_ = declared.resolved
        kind = "bool" if type_.is_bool else _KINDS.get(type_.kind, "opaque")
        super().__init__(kind, str(declared), type_.size, type_.signed)
        self.tag, self.is_char = type_.name, type_.is_char
        self.byte_order = "big" if type_.btf.byte_order == "big" else "little"
        self.is_user = kind == "pointer" and _is_tagged_user(type_.target)
        if kind == "pointer" and type_.target.resolved.kind == btf.Kind.FUNC_PROTO:
            self.reading = "symbol"
        self.length = type_.length if kind == "array" else None
        # BTF omits alignment, which decides where a larger struct lies on the stack.
        self.is_plain = self.size <= _MOST_IN_REGISTERS

    @cached_property
    def target(self) -> SourceType:
        return from_btf(self._type.target)

    @cached_property
    def members(self) -> Sequence[Member]:
        found = [Member(name, from_btf(t), at, bits) for name, t, at, bits in self._type.members]
        for variable, offset, size in self._type.placements:
            # Of a static, the optimiser may keep only the parts that are used.
            is_part = 0 < size < variable.target.size
            type_ = array_of(integer(1), size) if is_part else from_btf(variable.target)
            found.append(Member(variable.name, type_, 8 * offset))
        for name, type_, start, bits, *_ in found:
            if name and (start or 0) + (bits or 8 * type_.size) > 8 * self.size:
                raise FormatError(f"member {name!r} lies outside {self}", "the BTF is damaged")
        return found

    @cached_property
    def constants(self) -> Mapping[str, int]:
        return dict(self._type.enumerators)


def _is_tagged_user(type_: btf.Type) -> bool:
    for _ in range(MAX_DEPTH):
        if type_.kind not in btf.MODIFIERS:
            break
        if type_.kind == btf.Kind.TYPE_TAG and type_.name == "user":
            return True
        type_ = type_.target
    return False
