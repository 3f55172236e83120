"""The formats that read a run of bytes, `:string` and `:bytes`, and where such a run ends."""

from __future__ import annotations

from bpfload.errors import ResolveError, UsageError
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Const, Counted, CString, Source, Value, Words, binary
from bpfload.lang.locations import Captured, InMemory, Literal, Pieces
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import (
    BYTES,
    CHAR,
    COUNTED_STRING,
    RAW_MEMORY,
    STRING,
    STRINGS,
    SourceType,
    array_of,
)


def is_text(type_: SourceType) -> bool:
    """Say whether a value of this type is text without being asked to be."""
    if type_.reading:
        return False
    holds_characters = type_.kind in ("pointer", "array") and type_.target.is_char
    return holds_characters or type_.kind == "string"


def as_text(found: Object) -> Object:
    if isinstance(found.place, Captured) or found.type.kind == "string":
        return found
    try:
        return found.at(STRING, Captured(_text(found)))
    except Unavailable as lack:
        return found.at(STRING, lack.absent)


def as_bytes(found: Object, length: Value, type_: SourceType = BYTES) -> Object:
    """Return exactly so many bytes, or as many of them as the object has."""
    try:
        counted = Counted(CString(*memory_at(found), length), extent(found))
        return found.at(type_, Captured(counted))
    except Unavailable as lack:
        return found.at(type_, lack.absent)


def either_text(condition: Object, *arms: Object) -> Object:
    """Return the text of `condition ? a : b`. Only the arm that is chosen needs a value."""

    def source(arm: Object) -> Source:
        try:
            return access.whole(as_text(arm))
        except Unavailable as lack:
            return ir.Unknown(lack.absent)

    doubt = next((each.doubt for each in (condition, *arms) if each.doubt), "")
    try:
        chosen = ir.EitherText(access.scalar(condition), *map(source, arms))
    except Unavailable as lack:
        return condition.at(STRING, lack.absent)
    return condition._replace(doubt=doubt).at(STRING, Captured(chosen))


def string(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    type_ = found.type
    if not (_holds_address(type_) or type_.kind == "array" or is_text(type_)):
        cause = f"it is {type_}, not a pointer or array"
        raise ResolveError(f"cannot fetch {syntax.operand} as a string", cause)
    found = found._replace(user=found.user or syntax.format == "ustring")
    is_held = type_.kind == "array" and isinstance(found.place, Pieces)  # as $comm is
    if is_held and isinstance(length, Const) and length.value > 0:
        return as_text(found._replace(type=array_of(CHAR, min(length.value, type_.size))))
    return as_text(found) if length is None else as_bytes(found, length, COUNTED_STRING)


def strings(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    """Texts that follow each other, as a program's arguments do."""
    if length is None:
        cause = "nothing tells where the last text ends"
        raise UsageError(f"cannot fetch {syntax}", cause, f"{syntax}[LENGTH], in bytes")
    _check_has_memory(found, syntax)
    return as_bytes(found, length, STRINGS)


def raw_bytes(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    """Without a length, an object gives all of its own bytes."""
    type_ = found.type
    if length is None and (found.extent or type_.kind == "string"):
        length = extent(found)
    if length is not None:
        _check_has_memory(found, syntax)
        return as_bytes(found, length)
    if type_.kind == "string" and isinstance(found.place, Absent):
        return found._replace(type=BYTES)
    if type_.kind == "pointer" or type_ is RAW_MEMORY or found.bit_size or not type_.size:
        remedy = f"{syntax}[LENGTH]" + (f", or *{syntax}" if type_.target.size > 1 else "")
        raise ResolveError(f"cannot fetch {syntax}", f"{type_} does not say how many", remedy)
    return found._replace(type=SourceType("opaque", f"{type_.size} bytes", type_.size))


def first_bytes(found: Object, syntax: Formatted, type_: SourceType) -> Object:
    """Return the object of this type at the start of a buffer."""
    if isinstance(most := extent(found), Const) and most.value < type_.size:
        raise ResolveError(f"cannot fetch {syntax}", f"{syntax.operand} has {most} bytes")
    try:
        memory = memory_at(found, syntax)
    except Unavailable as lack:
        return found.at(type_, lack.absent)
    return found.at(type_, memory)


def memory_at(found: Object, syntax: Formatted | None = None) -> InMemory:
    """Return where the bytes start that a pointer leads to, or that any other object has."""
    if syntax:
        _check_has_memory(found, syntax)
    if isinstance(found.place, Captured):
        if not (run := _run_of(found)):
            raise Unavailable(Reason.UNSUPPORTED, "it has been formatted already")
        return InMemory(run.address, run.user)
    if _holds_address(found.type) and found.type is not RAW_MEMORY:
        found = access.pointee(found)
    address, user = access.memory_of(found)
    return InMemory(address, user or found.user)


def extent(found: Object) -> Value | None:
    """Return how many bytes belong to a buffer, if that is known."""
    type_ = found.type
    if run := _run_of(found):
        return run.length
    if found.extent == access.OPEN_ENDED:
        return None
    return found.extent or (Const(type_.size) if type_.kind == "array" and type_.size else None)


def _check_has_memory(found: Object, syntax: Formatted) -> None:
    if found.type.is_scalar and not _holds_address(found.type):
        cause = f"{syntax.operand} is {found.type}, not a pointer or array"
        raise ResolveError(f"cannot fetch {syntax}", cause, f"&{syntax}")


def _holds_address(type_: SourceType) -> bool:
    return type_.kind == "pointer" or (type_.kind, type_.size) == ("int", 8)


def _text(found: Object) -> Source:
    type_, length = found.type, extent(found)
    if type_.kind != "array" and type_ is not RAW_MEMORY:
        found = access.pointee(found)
    if isinstance(found.place, InMemory):
        address = binary("+", found.place.address, found.start // 8)
        return CString(address, found.user or found.place.user, length)
    if isinstance(found.place, Literal) and found.start >= 0:
        data = found.place.data[found.start // 8 :][: type_.size if length else None]
        data = data[: access.MAX_ASSEMBLED - 1].partition(b"\0")[0] + b"\0"
        words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
        return _terminated(*map(ir.const, words))
    if length and isinstance(whole := access.whole(found), Words):
        return _terminated(*whole.words, ir.Const(0))
    raise Unavailable(*(found.place if isinstance(found.place, Absent) else Absent()))


def _terminated(*words: Value) -> Words:
    return Words(words, 8 * len(words), is_text=True)


def _run_of(found: Object) -> CString | None:
    source = found.place.source if isinstance(found.place, Captured) else None
    if isinstance(source, Counted) and source.most is None:
        return source.run
    return source if isinstance(source, CString) else None
