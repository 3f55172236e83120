"""Source types as DWARF describes them. What a type refers to is read on first use."""
# mypy takes a cached_property for read-only, and so will not let it stand for an attribute.
# mypy: disable-error-code="override"

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from math import prod

from bpfload.asm.encoding import signed
from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.cursor import Cursor, damaged
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.units import Entry
from bpfload.lang.cpp_classes import Passing, own_passing, stated_passing
from bpfload.lang.types import MAX_DEPTH, VOID, Kind, Member, SourceType, Variants

SIGNED_ENCODINGS = (0x05, 0x06)
FLOAT_ENCODINGS = (0x03, 0x04, 0x0F)
C_LANGUAGES = (0x01, 0x02, 0x0C, 0x1D, 0x2C, 0x3E)
CPP_LANGUAGES = (0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B, 0x3A)
GO, RUST = 0x16, 0x1C

# By their encodings: a boolean, a complex number, a real one and a decimal one.
_BASE_KINDS: dict[int | None, Kind] = {0x02: "bool", 0x03: "opaque", 0x04: "float", 0x0F: "opaque"}
_PLUS_UCONST, _DUP_DEREF, _MINUS_DEREF_PLUS = b"\x23", b"\x12\x06", b"\x1c\x06\x22"
_CONSTU, _UNSIGNED, _LITERALS = 0x10, (0x08, 0x0A, 0x0C), {0x30 + n: n for n in range(32)}
_DATA_BITS = {"data1": 8, "data2": 16, "data4": 32, "data8": 64}
_LANGUAGE_NAMES: dict[int | None, str] = {GO: "go", RUST: "rust"}
_GO_KIND, _GO_EMBEDDED = str(0x2900), str(0x2903)  # attributes
_ARGUMENTS = "template_type_param", "template_value_param", "GNU_template_parameter_pack"
# Of std::string, by its innermost namespace. clang only declares it, as the library defines it.
_USUAL_STRING = r"basic_string<(\w+), std::(\w+::)?char_traits<\1>, std::(\w+::)?allocator<\1> ?>"
_STRING_SIZES = {"__cxx11": 32, "__1": 24, "std": 8}
_QUALIFIERS = {"const_type": "const", "volatile_type": "volatile", "atomic_type": "_Atomic"}
_ALIASES = frozenset((*_QUALIFIERS, "typedef", "restrict_type", "immutable_type"))
_POINTERS = {"pointer_type": "*", "reference_type": "&", "rvalue_reference_type": "&&"}
_KEYWORDS = {"structure_type": "struct", "union_type": "union", "enumeration_type": "enum"}
_SCOPES = ("namespace", "structure_type", "class_type", "union_type", "enumeration_type")
_KINDS: dict[str, Kind] = {
    "structure_type": "struct",
    "class_type": "struct",
    "union_type": "union",
    "enumeration_type": "enum",
    "array_type": "array",
    **dict.fromkeys(_POINTERS, "pointer"),
}


def type_of(entry: Entry, info: DebugInfo, depth: int = 0) -> SourceType:
    """The type of a variable or member, or of a function's result."""
    return type_at(entry.reference("type"), info, depth)


def type_at(declared: Entry | None, info: DebugInfo, depth: int = 0) -> SourceType:
    """The type that an entry itself describes, such as a struct or a typedef."""
    if depth > MAX_DEPTH:
        raise damaged("a type contains itself")
    # Kept with the debug info, so that they go when it goes.
    known: dict[Entry | None, SourceType] = vars(info).setdefault("types", {})
    if declared not in known and declared and (twin := _first_alike(declared, info)) != declared:
        known[declared] = type_at(twin, info, depth)
    if declared not in known:
        beneath = _beneath(declared)
        if beneath and beneath.own("declaration") and beneath.tag != "enumeration_type":
            beneath = _definition(beneath, info) or beneath
        known[declared] = _DwarfType(beneath, _spelling(declared), info, depth) if beneath else VOID
        if beneath and _GO_KIND in beneath.attributes:
            known[declared].go_kind = _go_kind(declared)
    return known[declared]


def _first_alike(entry: Entry, info: DebugInfo) -> Entry:
    """Each unit has its own `int`. With one type for all, their sites can share their fetches."""
    if entry.tag != "base_type" or language_of(entry) in _LANGUAGE_NAMES:
        return entry
    known: dict[object, Entry] = vars(info).setdefault("base types", {})
    key = entry.name, entry.own("byte_size"), entry.own("encoding"), language_of(entry)
    return known.setdefault(key, entry)


def language_of(entry: Entry) -> int | None:
    """That of the source: link-time optimisation moves code into units of its own."""
    for each in reversed(entry.lineage()):
        if each.unit.language:
            return each.unit.language
    return None


def scope_names(entry: Entry) -> list[str]:
    """The namespaces and classes around an entry's declaration, outermost first."""
    if language_of(entry) in C_LANGUAGES or not (scope := entry.lineage()[-1].parent):
        return []
    # A glob asks this of every function, and most share their scope with many.
    known: dict[Entry, list[str]] = scope.unit.memo.setdefault("scope names", {})
    if scope not in known:
        known[scope] = _names_down_to(scope)
    return [*known[scope]]


def _names_down_to(innermost: Entry) -> list[str]:
    names: list[str] = []
    scope: Entry | None = innermost
    while scope and scope.tag in _SCOPES and len(names) < MAX_DEPTH:
        name = (scope.follow("signature") or scope).name
        names += [_implemented(scope) if name.startswith("{impl#") else name]
        scope = scope.lineage()[-1].parent
    if names[-1:] == ["core"]:  # its impls for `&T` only forward to T's, and are no methods of T
        names = [name for name in names if not name.startswith("&")]
    return [name for name in reversed(names) if name]


def _implemented(block: Entry) -> str:
    """Rust numbers the impl of a trait. Its type is that of `self`."""
    for method in block.children("subprogram"):
        first = next(method.children("formal_parameter"), None)
        if first and first.name == "self" and (own := first.reference("type")):
            return ((own.follow("type") if own.tag in _POINTERS else None) or own).name
    return ""


class _DwarfType(SourceType):
    def __init__(self, entry: Entry, name: str, info: DebugInfo, depth: int, skip: int = 0) -> None:
        """An array's first `skip` dimensions have been indexed already."""
        kind = "opaque" if entry.own("declaration") else _KINDS.get(entry.tag, "opaque")
        super().__init__(kind, name, entry.own("byte_size") or 0)
        self._entry, self._info, self._depth, self._skip = entry, info, depth, skip
        self.tag, encoding, self.info = entry.name, entry.own("encoding"), info
        if entry.tag == "base_type":
            self.kind = _BASE_KINDS.get(encoding, "int")
            self.signed = encoding in SIGNED_ENCODINGS
            self.is_duration = self.tag == "time.Duration"
            self.is_char = (self.tag, self.size) == ("char", 1)  # Rust's has four bytes
        elif kind == "pointer":
            self.size, self.is_reference = self.size or 8, entry.tag != "pointer_type"
            if (code := _beneath(entry.follow("type"))) and code.tag == "subroutine_type":
                self.reading = "symbol"
        elif entry.tag == "enumeration_type" and self.size:
            self.kind, self.signed = "enum", self._is_signed_enum()
        elif kind == "array":
            self._lengths = _lengths(entry)[skip:]
            self.length, self.is_vector = self._lengths[0], bool(entry.own("GNU_vector"))
            self.size = prod(n or 0 for n in self._lengths) * type_of(entry, info, depth + 1).size
        elif kind == "opaque" and re.fullmatch(_USUAL_STRING, self.tag) and self.scopes:
            self.kind, self.size = "struct", _STRING_SIZES.get(self.scopes[-1], 0)

    @cached_property
    def scopes(self) -> tuple[str, ...]:
        return tuple(scope_names(self._entry)) if self._entry.tag in _SCOPES else ()

    @cached_property
    def language(self) -> str:
        return _LANGUAGE_NAMES.get(language_of(self._entry), "")

    @cached_property
    def arguments(self) -> Sequence[SourceType | int]:
        listed = [*self._entry.children(*_ARGUMENTS)]
        packs = ([*e.children(*_ARGUMENTS)] if e.tag.endswith("pack") else [e] for e in listed)
        return [
            e.own("const_value") or 0 if "value" in e.tag else type_of(e, self._info)
            for pack in packs
            for e in pack
        ]

    @cached_property
    def target(self) -> SourceType:
        if self.kind == "array" and self._lengths[1:]:
            name = _spelling(self._entry.follow("type")) + _brackets(self._lengths[1:])
            return _DwarfType(self._entry, name, self._info, self._depth, self._skip + 1)
        if self.kind in ("array", "pointer"):
            return type_of(self._entry, self._info, (self._depth + 1) * (self.kind == "array"))
        return VOID

    @cached_property
    def members(self) -> Sequence[Member]:
        entries = self._entry.children("member", "inheritance") if self.is_composite else ()
        # The others are static.
        return [self._member(e) for e in entries if not (e.own("declaration") or e.own("external"))]

    @cached_property
    def constants(self) -> Mapping[str, int]:
        return {e.name: e.own("const_value") or 0 for e in self._entry.children("enumerator")}

    @cached_property
    def variants(self) -> Variants | None:
        part = next(self._entry.children("variant_part"), None)
        if part is None:
            return None
        tag = self._member(stated) if (stated := part.follow("discr")) else None
        by_tag: dict[int | None, Member] = {}
        for variant in part.children("variant"):
            value = _tag_value(variant, tag.type if tag else VOID)
            member = next(map(self._member, variant.children("member")), None)
            if member is None or (value is None and _is_impossible(member.type)):
                continue
            if value in by_tag:
                return Variants(tag, {})  # they cannot be told apart
            by_tag[value] = member
        return Variants(tag, by_tag)

    @cached_property
    def is_plain(self) -> bool:
        entry, language = self._entry, language_of(self._entry)
        # clang may state an alignment only on the member or the typedef that asks for it.
        members = list(entry.children("member"))
        aligned = [entry, *members, *filter(None, (each.reference("type") for each in members))]
        if self.is_vector or any((each.own("alignment") or 0) > 8 for each in aligned):
            return False
        if not self.is_composite or language in C_LANGUAGES:
            return True
        return language in (None, *CPP_LANGUAGES) and self._passing == "by value"

    @cached_property
    def is_by_address(self) -> bool:
        if self.kind == "array":
            return self.target.is_by_address
        if not self.is_composite or language_of(self._entry) not in (None, *CPP_LANGUAGES):
            return False
        if stated_passing(self._entry) or self._passing == "by address":
            return self._passing == "by address"
        return any(member.type.is_by_address for member in self.members)

    @cached_property
    def _passing(self) -> Passing:
        if self._entry.own("declaration"):  # a std::string
            return "by address"
        is_standard = self.scopes[:1] == ("std",)
        return stated_passing(self._entry) or own_passing(self._entry, self._is_same, is_standard)

    def completed(self) -> SourceType:
        entry = self._entry
        is_declared = self.kind == "opaque" and entry.own("declaration") and self.tag
        if not is_declared or language_of(entry) in C_LANGUAGES:  # there a name may mean several
            return self
        return self.once("completed", self._from_library)

    def _from_library(self) -> SourceType:
        """Compilers describe a C++ class with its vtable or its constructor, wherever that is."""
        for info in self._info.homes_of(self.tag.partition("<")[0]):
            if found := _definition(self._entry, info):
                return type_at(found, info, self._depth + 1)
        return self

    def _is_same(self, other: Entry) -> bool:
        return other.name == self.tag and tuple(scope_names(other)) == self.scopes

    def _is_signed_enum(self) -> bool:
        if encoding := self._entry.own("encoding"):
            return encoding in SIGNED_ENCODINGS
        if "type" in self._entry.attributes:
            return type_of(self._entry, self._info, self._depth + 1).signed
        return any((e.own("const_value") or 0) < 0 for e in self._entry.children("enumerator"))

    def _member(self, entry: Entry) -> Member:
        type_ = type_of(entry, self._info, self._depth + 1)
        if entry.tag == "inheritance":
            type_ = type_.completed()
            name, slot = type_.name.removeprefix("struct "), _vtable_slot(entry)
            return Member(name, type_, _bit_offset(entry, type_), is_base=True, vtable_slot=slot)
        place = _bit_offset(entry, type_), entry.own("bit_size") or 0
        return Member(entry.name, type_, *place, is_base=bool(entry.own(_GO_EMBEDDED)))


def _is_impossible(type_: SourceType) -> bool:
    """Whether it can have no value, as `Err` in a Result<T, Infallible>. That needs no tag."""
    pending = [type_]
    for part in islice(pending, MAX_DEPTH):
        if part.name == "!" or (not part.size and part.variants and not part.variants.by_tag):
            return True
        pending += (member.type for member in part.members)
    return False


def _go_kind(entry: Entry | None) -> int:
    """An interface, a map or a channel is a typedef of what the runtime makes it of."""
    while entry and _GO_KIND not in entry.attributes:
        entry = entry.follow("type")
    return (entry and entry.own(_GO_KIND)) or 0


def _tag_value(variant: Entry, tag: SourceType) -> int | None:
    """A negative one is written in as few bytes as hold it."""
    if (block := lists.single_location(variant, "discr_value")) is not None:
        return int.from_bytes(block, "little")
    if (value := variant.own("discr_value")) is None:
        return None
    if tag.signed and (bits := _DATA_BITS.get(variant.attributes["discr_value"].form)):
        value = signed(value, bits)
    return value % (1 << 8 * min(tag.size, 16))


def _vtable_slot(base: Entry) -> int:
    """The place of a virtual base is `this + *(*this - N)`, in the ABI of both gcc and clang."""
    expression = lists.single_location(base, "data_member_location") or b""
    if not (expression.startswith(_DUP_DEREF) and expression.endswith(_MINUS_DEREF_PLUS)):
        return 0
    code, operand = expression[2], expression[3:-3]
    if code == _CONSTU:
        return Cursor(operand).uleb()
    return int.from_bytes(operand, "little") if code in _UNSIGNED else _LITERALS.get(code, 0)


def _bit_offset(member: Entry, type_: SourceType) -> int | None:
    if (exact := member.own("data_bit_offset")) is not None:
        return exact
    start = member.own("data_member_location") or 0
    if expression := lists.single_location(member, "data_member_location"):
        cursor = Cursor(expression)
        start = cursor.uleb() if cursor.take(1) == _PLUS_UCONST else 0
        if cursor.at != len(expression):
            return None
    if (from_top := member.own("bit_offset")) is None:
        return 8 * start
    # Before DWARF 5, a bitfield counts down from the top bit of the integer that holds it.
    top = 8 * (start + (member.own("byte_size") or type_.size))
    return top - signed(from_top, 64) - (member.own("bit_size") or 0)


def _lengths(array: Entry) -> list[int | None]:
    lengths = []
    for dimension in array.children("subrange_type"):
        count, last = (_constant(dimension, name) for name in ("count", "upper_bound"))
        length = count if last is None else signed(last + 1, 64)
        lengths.append(length if length is None or length >= 0 else None)
    return lengths or [None]


def _constant(entry: Entry, name: str) -> int | None:
    """The bound of a variable-length array refers to a variable instead."""
    is_stated = name in entry.attributes and "ref" not in entry.attributes[name].form
    return entry.own(name) if is_stated else None


def _beneath(entry: Entry | None) -> Entry | None:
    for _ in range(MAX_DEPTH):
        if entry is None or (entry.tag not in _ALIASES and "signature" not in entry.attributes):
            return entry
        entry = entry.follow("signature") or entry.follow("type")
    raise damaged("a type is an alias of itself")


def _definition(declared: Entry, info: DebugInfo) -> Entry | None:
    """From another unit. In C one name may mean several types, and then none is chosen."""
    scopes, found, seen = scope_names(declared), None, set()
    for entry in info.find("types", declared.name) if declared.name else ():
        if entry.name == declared.name and scope_names(entry) == scopes:
            seen.add((entry.own("byte_size"), entry.own("decl_line")))
            found = found or entry
    return found if len(seen) == 1 else None


def _spelling(entry: Entry | None, depth: int = 0) -> str:
    if entry is None:
        return "void"
    if depth > MAX_DEPTH:
        return "..."
    entry = entry.follow("signature") or entry
    if entry.tag == "subroutine_type":
        return entry.name or "function"
    if entry.name.startswith(".param"):  # Go's name for a type of a generic function
        return _spelling(entry.follow("type"), depth + 1).replace("go.shape.", "")
    if name := entry.name:
        is_c = entry.tag in _KEYWORDS and language_of(entry) in (None, *C_LANGUAGES)
        return f"{_KEYWORDS[entry.tag]} {name}" if is_c else name
    if entry.tag in _KEYWORDS:
        return f"{_KEYWORDS[entry.tag]} {{...}}"
    inner = _spelling(entry.follow("type"), depth + 1)
    if entry.tag in _POINTERS:
        return inner + ("" if inner.endswith("*") else " ") + _POINTERS[entry.tag]
    if entry.tag == "array_type":
        return inner + _brackets(_lengths(entry))
    qualifier = _QUALIFIERS.get(entry.tag, "")
    if not qualifier or inner.endswith("*") or inner.startswith(qualifier):
        return inner
    return f"{qualifier} {inner}"


def _brackets(lengths: Sequence[int | None]) -> str:
    return "".join("[]" if length is None else f"[{length}]" for length in lengths)
