"""Views of Rust's types."""

from __future__ import annotations

from bpfload.lang.access import Object
from bpfload.lang.types import SourceType
from bpfload.lang.views.contents import TextRun, TypeView, checked_length, number


def view_of(type_: SourceType) -> TypeView | None:
    return TypeView(_str) if type_.name in ("&str", "&mut str") else None


def _str(text: Object) -> TextRun:
    return TextRun(number(text, "data_ptr"), checked_length(number(text, "length")))
