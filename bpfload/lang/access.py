"""Follows an argument's members, indexes and cast from its variable, down to a Fetch."""

from __future__ import annotations

import re
from typing import NamedTuple

from bpfload.errors import ResolveError, suggest
from bpfload.formats.abi.arch import Arch
from bpfload.lang import ir, locations
from bpfload.lang.ir import Copy, CString, Reg, Source, Unavailable, Value, Words, binary, extend
from bpfload.lang.locations import Absent, ImplicitPointer, InMemory, Location, RegisterValue
from bpfload.lang.model import Accessor, Argument, Fetch
from bpfload.lang.types import STRING, VOID, Member, SourceType, integer, leaves

MAX_ASSEMBLED = 512  # bytes of a value that does not lie whole in memory


class Object(NamedTuple):
    """A variable, or a part of one."""

    type: SourceType
    place: Location
    start: int = 0  # in bits, from the start of the place
    bit_size: int = 0  # of a bitfield
    doubt: str = ""  # why a variable's value may be wrong


def fetch(argument: Argument, root: Object, user: bool, strings: bool = False) -> Fetch:
    """`user` is for a probe in a program. With `strings`, a `char *` needs no cast to be text."""
    user |= argument.user
    reached, path = _referent(root, user), argument.root
    for step in argument.steps:
        reached, path = _referent(_take(reached, step, path, user), user), path + str(step)
    type_, cast = reached.type, argument.cast
    if strings and not cast and type_.kind == "pointer" and type_.target.is_char:
        cast = "string"
    if strings and not cast and _is_rust_text(type_):
        cast = "string"
    type_ = _type_after(cast, reached, path)
    try:
        if type_ is STRING:
            source = _text(reached, user or cast == "ustring")
        else:
            source = _converted(reached, cast, type_) if cast else _whole(reached)
    except Unavailable as lack:
        return Fetch(argument.name, argument.expression, type_, None, str(lack))
    return Fetch(argument.name, argument.expression, type_, source, doubt=root.doubt)


def register(root: str, arch: Arch) -> Object:
    name = arch.aliases.get(root[1:].lower(), root[1:].lower())
    if name not in arch.pt_regs:
        remedy = suggest(root, (f"%{known}" for known in (*arch.pt_regs, *arch.aliases)))
        raise ResolveError(f"{arch.name} has no register {root}", remedy=remedy)
    return Object(integer(8, is_hex=True), RegisterValue(Reg(name)))


def failed(argument: Argument, error: ResolveError) -> Fetch:
    """Stands for an argument that means nothing at this site, though it may at another."""
    reason = f"{error.what} ({error.cause})" if error.cause else error.what
    return Fetch(argument.name, argument.expression, VOID, None, reason)


def _take(whole: Object, step: Accessor, path: str, user: bool) -> Object:
    type_ = whole.type
    if isinstance(step.key, int):
        return _element(whole, step.key, path, user)
    is_rust_reference = type_.name.startswith("&")
    if type_.kind == "pointer" and (step.operator == "->" or is_rust_reference):
        whole = _pointee(whole, user)
    elif type_.kind == "pointer":
        raise _misuse(path, step, type_, f"{path}->{step.key}")
    elif step.operator == "->":
        remedy = {"array": f"{path}[0].{step.key}"}.get(type_.kind, f"{path}.{step.key}")
        raise _misuse(path, step, type_, remedy if type_.kind == "array" or type_.members else "")
    member = _member(whole.type, step, path)
    if member.bit_offset is None:
        return Object(member.type, Absent("it lies in a virtual base class, whose place varies"))
    return Object(member.type, whole.place, whole.start + member.bit_offset, member.bit_size)


def _member(composite: SourceType, step: Accessor, path: str) -> Member:
    if composite.kind == "opaque":
        cause = f"the debug info does not define {composite}"
        raise ResolveError(f"cannot fetch {path}{step}", cause, "the debug info of its library")
    if composite.kind not in ("struct", "union"):
        raise ResolveError(f"cannot fetch {path}{step}", f"{composite} has no members")
    names = (step.key, f"__{step.key}")  # the second for Rust's pair.0
    for member in composite.visible_members():
        if member.name == step.key or (str(step.key).isdecimal() and member.name in names):
            return member
    known = [member.name for member in composite.visible_members()]
    raise ResolveError(
        f"{composite} has no member {step.key!r}", remedy=suggest(str(step.key), known)
    )


def _element(whole: Object, index: int, path: str, user: bool) -> Object:
    type_, step = whole.type, Accessor("[", index)
    if type_.kind not in ("array", "pointer"):
        raise _misuse(path, step, type_, "")
    if index and not type_.target.size:
        raise ResolveError(f"cannot fetch {path}{step}", f"the size of {type_.target} is not known")
    # An array of none or one may be the old way to end a struct with more.
    if type_.kind == "array" and (type_.length or 0) > 1 and not 0 <= index < (type_.length or 0):
        raise ResolveError(f"cannot fetch {path}{step}", f"{path} has {type_.length} elements")
    first = _pointee(whole, user) if type_.kind == "pointer" else whole
    return Object(type_.target, first.place, first.start + 8 * index * type_.target.size)


def _referent(found: Object, user: bool) -> Object:
    return _pointee(found, user) if found.type.is_reference else found


def _pointee(pointer: Object, user: bool) -> Object:
    target = pointer.type.target
    first, *others = locations.spans(pointer.place, pointer.start, 64)
    if isinstance(first.place, ImplicitPointer) and not others:
        return Object(target, first.place.target, 8 * first.place.offset)
    try:
        return Object(target, InMemory(_scalar(pointer), user or pointer.type.is_user))
    except Unavailable as lack:
        return Object(target, Absent(str(lack)))


def _type_after(cast: str | None, found: Object, path: str) -> SourceType:
    type_ = found.type
    if cast is None:
        if type_.kind == "void" or (not type_.size and type_.kind not in ("struct", "union")):
            remedy = f"{path}[0]" if type_.kind == "array" else "a type, such as :u64"
            raise ResolveError(f"cannot fetch {path}", f"{type_} has no known size", remedy)
        return type_
    if cast.endswith("string"):
        holds_address = type_.kind == "pointer" or (type_.kind, type_.size) == ("int", 8)
        if holds_address or type_.kind == "array" or _is_rust_text(type_):
            return STRING
        raise ResolveError(
            f"cannot fetch {path} as a string", f"it is {type_}, not a pointer or array"
        )
    if cast[0] == "b":
        return integer(int(cast.partition("/")[2]) // 8)
    size = int(cast[1:]) // 8 if cast[1:] else type_.size
    if size not in (1, 2, 4, 8):
        raise ResolveError(f"cannot fetch {path}:{cast}", f"{type_} has {size} bytes", f":{cast}64")
    return integer(size, cast[0] == "s", is_hex=cast[0] == "x")


def _scalar(found: Object) -> Value:
    bits = found.bit_size or 8 * found.type.size
    return extend(locations.read(found.place, found.start, bits), bits, found.type.signed)


def _converted(found: Object, cast: str, type_: SourceType) -> Value:
    """As C would convert a number. Anything else gives its first bytes."""
    value = _scalar(found if found.type.is_scalar else found._replace(type=type_))
    if cast[0] != "b":
        return extend(value, 8 * type_.size, type_.signed)
    width, offset, _ = map(int, re.split("[@/]", cast[1:]))
    return extend(binary(">>", value, offset), width, False)


def _whole(found: Object) -> Source:
    if found.type.is_scalar:
        return _scalar(found)
    if found.bit_size:
        raise Unavailable("bpfload cannot read a bitfield of so wide a type")
    bits = 8 * found.type.size
    first, *others = locations.spans(found.place, found.start, bits) if bits else [None]
    if first and isinstance(first.place, InMemory) and not others:
        address = binary("+", first.place.address, first.start // 8)
        return Copy(address, found.type.size, first.place.user)
    if first and isinstance(first.place, Absent) and not others:
        raise Unavailable(first.place.reason)
    if found.type.size > MAX_ASSEMBLED:
        raise Unavailable(f"it has over {MAX_ASSEMBLED} bytes, and does not lie whole in memory")
    # Only padding may be absent.
    for leaf in leaves(found.type):
        start, size = found.start + (leaf.bit_offset or 0), leaf.bit_size or 8 * leaf.type.size
        for piece in locations.spans(found.place, start, size):
            if isinstance(piece.place, Absent):
                raise Unavailable(
                    f"{piece.place.reason} (for a part of it; name the other members)"
                )
    words = ((found.start + at, min(64, bits - at)) for at in range(0, bits, 64))
    return Words(tuple(locations.read(found.place, *word, holes=True) for word in words))


def _text(found: Object, user: bool) -> Source:
    type_, length = found.type, None
    if _is_rust_text(type_):
        pointer, count = (
            _take(found, Accessor(".", name), "", user) for name in ("data_ptr", "length")
        )
        return CString(_scalar(pointer), user, _scalar(count))
    if type_.kind != "array":
        found = _pointee(found, user)
    elif (type_.length or 0) > 1:
        length = ir.const(type_.size)
    if isinstance(found.place, InMemory):
        address = binary("+", found.place.address, found.start // 8)
        return CString(address, user or found.place.user, length)
    if isinstance(found.place, locations.Literal) and found.start >= 0:
        data = found.place.data[found.start // 8 :][: length.value if length else None]
        data = data[: MAX_ASSEMBLED - 1].partition(b"\0")[0] + b"\0"
        words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
        return Words(tuple(map(ir.const, words)))
    if length and isinstance(whole := _whole(found), Words):
        return Words((*whole.words, ir.Const(0)))
    raise Unavailable(
        found.place.reason if isinstance(found.place, Absent) else locations.OPTIMISED_OUT
    )


def _is_rust_text(type_: SourceType) -> bool:
    return type_.kind == "struct" and type_.name in ("&str", "&mut str")


def _misuse(path: str, step: Accessor, type_: SourceType, remedy: str) -> ResolveError:
    return ResolveError(f"cannot fetch {path}{step}", f"{path} is {type_}", remedy)
