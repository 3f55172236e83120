"""Views of Rust's enums, tuples and references, and of its standard library's types.

Members are searched for by name, as each release wraps them in other structs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Const, Value, binary
from bpfload.lang.types import Member, SourceType, integer, pointer_to, raw
from bpfload.lang.views.contents import (
    Alternative,
    Alternatives,
    Components,
    Contents,
    Elements,
    TextRun,
    TypeView,
    checked,
    checked_length,
    in_memory,
    number,
    overlaid,
    unknown_layout,
)

_WORD = integer(8)
# Such a pointer has a length. Its name alone tells `str` from `[u8]`.
_WIDE_POINTER = re.compile(r"(?:&(?:mut )?|alloc::boxed::Box<)(.*)")
_UNSIZED = re.compile(r"\[|(?:str|std::path::Path|(?:std|core)::ffi::\w+::(?:Os|C)Str)(?:[,>]|$)")
MOST_TYPES = 256  # within the target of a reference that is followed
UNRESUMED, _FIRST_AWAIT = 0, 3  # between these states of a future lie Returned and Panicked


def view_of(type_: SourceType) -> TypeView | None:
    if type_.kind == "pointer":
        return TypeView(access.pointee) if _is_followed(type_) else None
    if type_.variants:
        return TypeView(_enum) if type_.variants.by_tag else None
    if (wide := _WIDE_POINTER.match(type_.name)) and _UNSIZED.match(wide[1]):
        return TypeView(partial(_unsized, wide[1]), owns=not type_.name.startswith("&"))
    if [member.name for member in type_.members] == ["pointer", "vtable"]:
        return TypeView(_trait_object)
    if type_.template.startswith("core::sync::atomic::Atomic"):
        return TypeView(_only_field)
    return _VIEWS.get(type_.template) or (TypeView(_tuple) if _is_tuple(type_) else None)


def _is_followed(pointer: SourceType) -> bool:
    """A reference stands for a text, a list or an enum, but not for a number or a struct."""
    target = pointer.target
    if not pointer.name.startswith("&") or not _is_small(target):
        return False
    if target.kind == "array":
        return True
    view = view_of(target)
    return view is not None and view.contents not in _WRAPPERS and not _is_newtype(target)


def _is_small(type_: SourceType) -> bool:
    """Whether following all its references comes to an end soon, as a linked list's does not."""
    pending = [type_]
    for part in pending:
        if len(pending) > MOST_TYPES:
            return False
        if part.template in _VIEWS and _VIEWS[part.template].owns:
            continue
        variants = part.variants.by_tag.values() if part.variants else ()
        pending += [member.type for member in (*part.members, *variants)]
        is_reference = part.kind == "pointer" and part.name.startswith("&")
        if part.kind == "array" or (is_reference and not _is_plain_struct(part.target)):
            pending.append(part.target)
    return True


def _is_plain_struct(type_: SourceType) -> bool:
    return bool(type_.members) and not (_is_tuple(type_) or type_.name.startswith("&"))


def _enum(whole: Object) -> Contents:
    assert whole.type.variants
    tag, variants = whole.type.variants
    cases = {value: _variant(whole, value, variant) for value, variant in variants.items()}
    if tag is None:
        return Alternatives(Const(0), cases)
    size, offset = tag.type.size, (tag.bit_offset or 0) // 8
    low = number(overlaid(whole, integer(min(size, 8)), offset))
    if size <= 8:
        return Alternatives(low, cases)
    # A tag of 128 bits is replaced by its place among those that are listed.
    high, values = number(overlaid(whole, _WORD, offset + 8)), [*cases]
    place: Value = Const(len(values))
    for at, value in enumerate(values):
        if value is not None:
            differs = binary("|", binary("^", low, value), binary("^", high, value >> 64))
            place = ir.Choice(differs, place, Const(at))
    return Alternatives(place, {v if v is None else at: cases[v] for at, v in enumerate(values)})


def _variant(whole: Object, value: int | None, variant: Member) -> Alternative:
    held = access.part(whole, variant)
    part: Contents | None = held if variant.type.members else None
    if variant.name.isdecimal():  # a state of a future, whose name is that of its type
        return Alternative(variant.type.tag, _kept(whole, value or 0, held), is_tagged=True)
    is_none = whole.type.template == "core::option::Option" and part is None
    return Alternative(variant.name, part, is_tagged=True, is_false=is_none)


def _kept(future: Object, state: int, held: Object) -> Contents | None:
    kept = {member.name: member for member in kept_by(future.type).get(state, ())}
    parts = [access.part(held, member) for member in kept.values()]
    return Components(parts, [*kept]) if kept else None


def kept_by(future: SourceType) -> dict[int, Sequence[Member]]:
    """By state, what a future holds: first what it has captured, and then locals at each `.await`.

    Each later state ends in a list of what was captured, though the first poll has moved that.
    """
    states = future.variants.by_tag if future.variants else {}
    captured = states[UNRESUMED].type.members if UNRESUMED in states else ()
    found = {UNRESUMED: captured}
    for state, variant in states.items():
        if state is not None and state >= _FIRST_AWAIT:
            members = variant.type.members
            end = len(members) - len(captured)
            is_listed = [m.name for m in members[end:]] == [m.name for m in captured]
            found[state] = members[:end] if is_listed else members
    return found


def _is_tuple(type_: SourceType) -> bool:
    """Also a struct or a variant whose fields have no names."""
    names = [member.name for member in type_.members]
    return bool(names) and sorted(names) == sorted(f"__{n}" for n in range(len(names)))


def _is_newtype(type_: SourceType) -> bool:
    return _is_tuple(type_) and len(type_.members) == 1 and not type_.name.startswith("(")


def _tuple(whole: Object) -> Contents:
    parts = [access.member_named(whole, str(n)) for n in range(len(whole.type.members))]
    return parts[0] if _is_newtype(whole.type) else Components(parts, is_tuple=True)


def _unsized(
    name: str, pointer: Object, offset: int = 0, item: SourceType | None = None
) -> Contents:
    """What a pointer with a length leads to, where `name` starts with that of its target."""
    first = access.member_named(pointer, "data_ptr")
    start, length = binary("+", number(first), offset), checked_length(number(pointer, "length"))
    if name.startswith("["):
        return Elements(item or first.type.target, start, length)
    return TextRun(start, _without_nul(length) if "::CStr" in name else length)


def _without_nul(length: Value) -> Value:
    return binary("-", checked(length, lambda n: n), 1)


def _vector(vector: Object) -> Elements:
    item = next(iter(vector.type.arguments), None)
    if not isinstance(item, SourceType):
        raise unknown_layout(vector.type)
    capacity = number(overlaid(_find(vector, "cap"), _WORD))
    # Optimised code may keep no capacity, and items without a size need none.
    room = None if ir.gap_in(capacity) or not item.size else checked_length(capacity)
    start = number(overlaid(_find(vector, "ptr"), _WORD))
    return Elements(item, start, checked_length(number(vector, "len"), room))


def _string(string: Object) -> Contents:
    for _ in range(4):
        if string.type.template != "alloc::vec::Vec":
            string = _only_field(string)
    held = _vector(string)
    return TextRun(held.address, held.length)


def _c_string(string: Object) -> Contents:
    return _unsized("::CStr", _only_field(string))


def _reference_counted(owner: Object) -> Contents:
    """An Rc or an Arc points to two counts, behind which lies the value."""
    pointer = _find(owner, "pointer")
    is_wide = pointer.type.kind != "pointer"
    shared = (_find(pointer, "data_ptr") if is_wide else pointer).type.target
    value = shared.member("value") or shared.member("data")
    if value is None:
        raise unknown_layout(owner.type)
    offset, name = (value.bit_offset or 0) // 8, owner.type.name.partition("<")[2]
    if not is_wide:
        return owner.computed(pointer_to(value.type), binary("+", number(pointer), offset))
    if not _UNSIZED.match(name):
        raise unknown_layout(owner.type)
    return _unsized(name, pointer, offset, value.type)


def _trait_object(whole: Object) -> Contents:
    """Its vtable is described as a reference to an array of words, which would tell nobody much."""
    names = [member.name for member in whole.type.members]
    parts = [access.member_named(whole, name) for name in names]
    return Components([part._replace(type=raw(part.type)) for part in parts], names)


def _io_error(error: Object) -> Contents:
    """One word stands for an enum, which its type names. The two lowest bits are the tag."""
    marker = _find(error, "__1").type
    described = marker.arguments[0] if marker.arguments else None
    if error.type.size != 8 or not (isinstance(described, SourceType) and described.variants):
        raise unknown_layout(error.type)
    fields = {v.name: v.type.member("__0") for v in described.variants.by_tag.values()}
    word, cases = number(overlaid(error, _WORD)), dict[int | None, Alternative]()
    for tag, name in enumerate(("SimpleMessage", "Custom", "Os", "Simple")):
        if not (field := fields.get(name)):
            raise unknown_layout(error.type)
        if field.type.kind == "pointer":
            part = in_memory(error, field.type.target, binary("-", word, tag))
        else:
            part = overlaid(error, field.type, 4)
        cases[tag] = Alternative(name, part, is_tagged=True)
    return Alternatives(binary("&", word, 3), cases)


def _only_field(whole: Object) -> Object:
    fields = [member for member in whole.type.members if member.type.size]
    if len(fields) != 1:
        raise unknown_layout(whole.type)
    return access.part(whole, fields[0])


def _find(whole: Object, name: str) -> Object:
    """Return the nearest member of this name, at any depth."""
    pending = [whole]
    for holder in pending:
        if holder.type.member(name):
            return access.member_named(holder, name)
        if len(pending) < MOST_TYPES:
            pending += [access.part(holder, member) for member in holder.type.members]
    raise unknown_layout(whole.type)


_WRAPPERS: tuple[Callable[[Object], Contents], ...] = (_only_field, _reference_counted)
_VIEWS = {
    "alloc::vec::Vec": TypeView(_vector, owns=True),
    "alloc::string::String": TypeView(_string, owns=True),
    "std::path::PathBuf": TypeView(_string, owns=True),
    "std::ffi::os_str::OsString": TypeView(_string, owns=True),
    "alloc::ffi::c_str::CString": TypeView(_c_string, owns=True),
    "std::ffi::c_str::CString": TypeView(_c_string, owns=True),
    "std::io::error::Error": TypeView(_io_error, owns=True),
    "alloc::rc::Rc": TypeView(_reference_counted, owns=True),
    "alloc::sync::Arc": TypeView(_reference_counted, owns=True),
    "core::cell::Cell": TypeView(_only_field),
    "core::cell::UnsafeCell": TypeView(_only_field),
    "core::pin::Pin": TypeView(_only_field),
    "core::ptr::non_null::NonNull": TypeView(_only_field),
}
