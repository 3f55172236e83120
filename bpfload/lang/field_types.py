"""The types of a tracepoint's fields, from their spelling in C and the kernel's own types."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property

from bpfload.formats.tracepoints import TracepointField
from bpfload.lang import c_types
from bpfload.lang.tracepoint_types import field_type
from bpfload.lang.types import CHAR, POINTER_SIZE, VOID, SourceType, array_of, integer

FindType = Callable[[str], SourceType | None]

_DECORATION = re.compile(r"\b(const|volatile|__user|__data_loc|__rel_loc)\b|\[.*")
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}
# These arguments of system calls are `char *`, but point to data that no NUL ends.
_BUFFERS = re.compile(r".*buf.*|list|optval|shmaddr|u_msg_ptr")


def declared_type(field: TracepointField, find: FindType) -> SourceType:
    """Where a name is unknown or does not fit the field, the format's size and sign decide."""
    plain = field_type(field)
    if plain.is_text:
        return plain
    if field.is_dynamic or "[" in field.type:
        element = _named(field.type, find) if "[" in field.type else None
        element = element if element and element.size else integer(1)
        return array_of(element, None if field.is_dynamic else field.size // element.size or None)
    found = _named(field.type, find)
    is_better = found and found.size == field.size and (found.kind, plain.kind) != ("int", "int")
    return found if found and is_better else plain


def type_at_system_call(field: TracepointField, find: FindType) -> SourceType:
    """The format calls every argument an unsigned word, so only its spelling tells its type."""
    found = _named(field.type, find)
    if found is None or not found.is_scalar or found.size > field.size:
        return field_type(field)
    if _BUFFERS.fullmatch(field.name) and found.kind == "pointer" and found.target.is_char:
        return _Pointer(field.type, lambda: c_types.named("unsigned char"))
    return found


def _named(spelling: str, find: FindType) -> SourceType | None:
    """Return the type that C spells so; for an array, that of its elements."""
    bare = _DECORATION.sub("", spelling).strip()
    if bare.endswith("*"):
        name = spelling.partition("[")[0].removeprefix("__data_loc ").removeprefix("__rel_loc ")
        inner = bare.removesuffix("*").strip()
        return _Pointer(name, lambda: _named(inner, find) or SourceType("opaque", inner))
    words = bare.split()
    name = c_types.usual_spelling(words) if _INTEGER_WORDS.issuperset(words) else " ".join(words)
    if name in ("void", "char"):
        return VOID if name == "void" else CHAR
    if name == "bool":
        return SourceType("bool", name, 1)
    return c_types.named(name) if c_types.is_built_in(name) else find(name)


class _Pointer(SourceType):
    """Its target is looked up only on demand, as a listing needs none of thousands."""

    def __init__(self, name: str, find_target: Callable[[], SourceType]) -> None:
        super().__init__("pointer", name, POINTER_SIZE)
        self._find_target = find_target

    @cached_property
    def target(self) -> SourceType:  # type: ignore[override]
        return self._find_target()
