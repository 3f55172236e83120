"""Goes once its callers use lang.captured, lang.render and the type's own properties."""

from __future__ import annotations

from bpfload.lang.types import SourceType


def is_integer(type_: SourceType) -> bool:
    return type_.is_integer


def is_text(type_: SourceType) -> bool:
    return type_.is_text
