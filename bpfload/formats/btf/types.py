"""One BTF type. Its members, and the types that it names, are decoded on first use."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import Protocol

from bpfload.errors import FormatError
from bpfload.tuples import NamedTuple

MAX_DEPTH = 64  # of typedefs, pointers, arrays and members within each other; the kernel allows 32
POINTER_SIZE = 8


class Kind(IntEnum):
    VOID = 0
    INT = 1
    PTR = 2
    ARRAY = 3
    STRUCT = 4
    UNION = 5
    ENUM = 6
    FWD = 7
    TYPEDEF = 8
    VOLATILE = 9
    CONST = 10
    RESTRICT = 11
    FUNC = 12
    FUNC_PROTO = 13
    VAR = 14
    DATASEC = 15
    FLOAT = 16
    DECL_TAG = 17
    TYPE_TAG = 18
    ENUM64 = 19
    UNKNOWN = 20  # any later kind. The BTF's layout section says how to step over it


KIND_MASK, VLEN_MASK = 0x7F, 0xFF_FFFF
# After the three-word header: how many fixed words follow, and how many for each of vlen items.
TAIL_WORDS = dict.fromkeys(list(Kind)[1:-1], (0, 0)) | {
    Kind.INT: (1, 0),
    Kind.ARRAY: (3, 0),
    Kind.STRUCT: (0, 3),
    Kind.UNION: (0, 3),
    Kind.ENUM: (0, 2),
    Kind.FUNC_PROTO: (0, 2),
    Kind.VAR: (1, 0),
    Kind.DATASEC: (0, 3),
    Kind.DECL_TAG: (1, 0),
    Kind.ENUM64: (0, 3),
}
COMPOSITES = (Kind.STRUCT, Kind.UNION)
ENUMS = (Kind.ENUM, Kind.ENUM64)
MODIFIERS = (Kind.VOLATILE, Kind.CONST, Kind.RESTRICT, Kind.TYPE_TAG)
STATIC, GLOBAL, EXTERN = range(3)  # linkage

_KINDS = (*Kind, *[Kind.UNKNOWN] * (KIND_MASK - Kind.UNKNOWN))
_ALIASES = frozenset((*MODIFIERS, Kind.TYPEDEF))
_SIZED = frozenset((Kind.INT, Kind.FLOAT, Kind.DATASEC, *COMPOSITES, *ENUMS))
REFERRING = frozenset((*_ALIASES, Kind.PTR, Kind.FUNC, Kind.FUNC_PROTO, Kind.VAR, Kind.DECL_TAG))
_KEYWORDS = {Kind.STRUCT: "struct", Kind.UNION: "union", Kind.ENUM: "enum", Kind.ENUM64: "enum"}
_INT_SIGNED, _INT_CHAR, _INT_BOOL = 1 << 24, 2 << 24, 4 << 24
_HEADER = struct.Struct("=III")


class TypeTable(Protocol):
    @property
    def byte_order(self) -> str: ...
    def __getitem__(self, type_id: int) -> Type: ...
    def string(self, offset: int) -> str: ...


class BtfMember(NamedTuple):
    name: str
    type: Type
    bit_offset: int
    bit_size: int  # 0 unless it is a bitfield


class Parameter(NamedTuple):
    name: str
    type: Type  # void for "..."


class Placement(NamedTuple):
    """A VAR or FUNC in a DATASEC."""

    variable: Type
    offset: int
    size: int


class Type:
    def __init__(self, btf: TypeTable, type_id: int, data: bytes, at: int) -> None:
        name, info, self.size_or_type = _HEADER.unpack_from(data, at)
        self.btf, self.id = btf, type_id
        self.name: str = btf.string(name) if name else ""
        self.kind: Kind = _KINDS[info >> 24 & KIND_MASK]
        self.vlen: int = info & VLEN_MASK
        self.flag = bool(info >> 31)
        self._data, self._at, self._alignment = data, at, 0

    @cached_property
    def words(self) -> tuple[int, ...]:
        """The whole record."""
        fixed, each = TAIL_WORDS.get(self.kind, (0, 0))
        return struct.unpack_from(f"={3 + fixed + each * self.vlen}I", self._data, self._at)

    @property
    def target(self) -> Type:
        """What it points to, holds, aliases, returns or declares. Void for the other kinds."""
        if self.kind == Kind.ARRAY:
            return self.btf[self.words[3]]
        return self.btf[self.size_or_type if self.kind in REFERRING else 0]

    @cached_property
    def resolved(self) -> Type:
        """The type beneath any typedefs and qualifiers."""
        beneath = self
        for _ in range(MAX_DEPTH):
            if beneath.kind not in _ALIASES:
                return beneath
            beneath = beneath.target
        raise self.too_deep()

    @cached_property
    def size(self) -> int:
        """In bytes. 0 for void, functions and forward declarations."""
        count, part = 1, self.resolved
        for _ in range(MAX_DEPTH):
            if part.kind not in (Kind.ARRAY, Kind.VAR):
                one: int = part.size_or_type if part.kind in _SIZED else 0
                return count * (POINTER_SIZE if part.kind == Kind.PTR else one)
            count *= part.length if part.kind == Kind.ARRAY else 1
            part = part.target.resolved
        raise self.too_deep()

    def alignment(self, depth: int = 0) -> int:
        """That of its widest part, or 1 where its layout shows it to be packed."""
        if depth > MAX_DEPTH:
            raise self.too_deep()
        if not self._alignment:
            self._alignment = self.resolved._find_alignment(depth + 1)
        return self._alignment

    @property
    def length(self) -> int:
        """An array's number of elements."""
        return self.words[5] if self.kind == Kind.ARRAY else 0

    @property
    def signed(self) -> bool:
        return self._int_has(_INT_SIGNED) or (self.kind in ENUMS and self.flag)

    @property
    def is_bool(self) -> bool:
        return self._int_has(_INT_BOOL)

    @property
    def is_char(self) -> bool:
        """Plain `char`, which holds text; `signed char` and `unsigned char` hold numbers."""
        return self.kind == Kind.INT and self.name == "char"

    @property
    def linkage(self) -> int:
        return self.words[3] if self.kind == Kind.VAR else self.vlen

    @cached_property
    def members(self) -> tuple[BtfMember, ...]:
        return tuple(self._member(*item) for item in self._items(3, *COMPOSITES))

    @cached_property
    def enumerators(self) -> tuple[tuple[str, int], ...]:
        words = 3 if self.kind == Kind.ENUM64 else 2
        sign = 1 << 32 * (words - 1) - 1 if self.flag else 0
        return tuple(
            (self.btf.string(name), ((low | sum(high) << 32) ^ sign) - sign)
            for name, low, *high in self._items(words, *ENUMS)
        )

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        items = self._items(2, Kind.FUNC_PROTO)
        return tuple(Parameter(self.btf.string(name), self.btf[id_]) for name, id_ in items)

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        items = self._items(3, Kind.DATASEC)
        return tuple(Placement(self.btf[id_], offset, size) for id_, offset, size in items)

    def member(self, name: str) -> BtfMember | None:
        """Find a member, also inside anonymous ones. Its offset counts from this type's start."""
        for composite, start in self._with_anonymous_members():
            if found := composite._members_named(name):
                return found[0]._replace(bit_offset=start + found[0].bit_offset)
        return None

    def ends_with(self, name: str) -> bool:
        """Say whether this member is the last of the struct or union that declares it."""
        for composite, _ in self._with_anonymous_members():
            if name in composite._items_by_name:
                return composite.members[-1].name == name
        return False

    def too_deep(self) -> FormatError:
        return FormatError(
            f"BTF type {self.id} is nested more than {MAX_DEPTH} deep",
            "it probably contains itself, so the BTF is damaged",
            "rebuild the file",
        )

    def __str__(self) -> str:
        """The type as C spells it."""
        prefix, suffix, part = "", "", self
        for _ in range(MAX_DEPTH):
            if part.kind == Kind.PTR:
                suffix = "*" + suffix
            elif part.kind == Kind.ARRAY:
                suffix += f"[{part.length}]"
            elif part.kind not in MODIFIERS:
                break
            elif part.kind == Kind.CONST and part.target.kind != Kind.PTR:
                prefix = "const "
            part = part.target
        return prefix + part._base_name() + (" " if suffix.startswith("*") else "") + suffix

    def __repr__(self) -> str:
        return f"<BTF {self.kind.name} {self.id}: {self}>"

    def _with_anonymous_members(self) -> Iterator[tuple[Type, int]]:
        """Yield this type and the anonymous ones in it, each with its bit offset."""
        pending, seen = [(self.resolved, 0)], {self.resolved.id}
        for composite, start in pending:
            yield composite, start
            for member in composite._members_named(""):
                if (inner := member.type.resolved).id not in seen:
                    seen.add(inner.id)
                    pending.append((inner, start + member.bit_offset))

    def _base_name(self) -> str:
        if self.kind == Kind.UNKNOWN:
            return self.name or "<a type of unknown kind>"
        if self.kind == Kind.FWD:
            return f"{'union' if self.flag else 'struct'} {self.name}"
        if self.kind in _KEYWORDS:
            return f"{_KEYWORDS[self.kind]} {self.name or '{...}'}"
        return self.name or ("function" if self.kind == Kind.FUNC_PROTO else "void")

    def _find_alignment(self, depth: int) -> int:
        if self.kind == Kind.ARRAY:
            return self.target.alignment(depth)
        if self.kind not in COMPOSITES:
            return min(self.size, 8) or 1
        wanted = [(member, member.type.alignment(depth)) for member in self.members]
        widest = max((alignment for _, alignment in wanted), default=1)
        misplaced = any(m.bit_offset % (8 * a) for m, a in wanted if not m.bit_size)
        return 1 if misplaced or self.size % widest else widest

    def _int_has(self, bit: int) -> bool:
        return self.kind == Kind.INT and bool(self.words[3] & bit)

    def _items(self, words: int, *kinds: Kind) -> list[tuple[int, ...]]:
        tail = self.words[3:] if self.kind in kinds else ()
        return [tail[at : at + words] for at in range(0, len(tail), words)]

    @cached_property
    def _items_by_name(self) -> dict[str, list[tuple[int, ...]]]:
        by_name: dict[str, list[tuple[int, ...]]] = {}
        for item in self._items(3, *COMPOSITES):
            by_name.setdefault(self.btf.string(item[0]), []).append(item)
        return by_name

    def _members_named(self, name: str) -> list[BtfMember]:
        """Without decoding the types of all the others: task_struct has hundreds."""
        return [self._member(*item) for item in self._items_by_name.get(name, ())]

    def _member(self, name: int, type_id: int, place: int) -> BtfMember:
        member_type, bits = self.btf[type_id], 0
        if self.flag:
            bits, place = place >> 24, place & 0xFFFFFF
        elif member_type.kind == Kind.INT:
            # The older encoding keeps a bitfield's width in its integer type.
            encoding = member_type.words[3]
            if encoding & 0xFF != 8 * member_type.size_or_type:
                bits, place = encoding & 0xFF, place + (encoding >> 16 & 0xFF)
        return BtfMember(self.btf.string(name), member_type, place, bits)
