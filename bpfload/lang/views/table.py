"""Finds the view of a type. A language's module is imported when one of its types is first met."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from bpfload.errors import ResolveError
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.locations import InMemory
from bpfload.lang.missing import Unavailable
from bpfload.lang.types import MAX_DEPTH, SourceType
from bpfload.lang.views.contents import Contents, TypeView

# Each module has `view_of(type) -> TypeView | None`, and is asked for the types that pass its test.
LANGUAGES: dict[str, Callable[[SourceType], bool]] = {
    "cpp": lambda type_: type_.language != "rust" and type_.template.startswith("std::"),
    "rust": lambda type_: type_.language == "rust",
    "go": lambda type_: type_.language == "go",
    "python": lambda type_: (
        type_.language == "python" or type_.target.tag in ("_object", "PyObject")
    ),
}


def view_of(type_: SourceType) -> TypeView | None:
    """A type that the user has asked to be read in some way, such as :raw, has none."""
    return None if type_.reading else type_.once("view", lambda: _find(type_))


def opened(contents: Contents) -> Contents:
    """Apply views until there is a form, or an object that has none."""
    for _ in range(MAX_DEPTH):
        if not (isinstance(contents, Object) and (view := view_of(contents.type))):
            break
        found = contents
        try:
            contents = view.contents(found)
        except Unavailable as lack:
            nowhere = InMemory(ir.Unknown(lack.absent), True)
            contents = view.contents(found.at(found.type, nowhere))
    return contents


def holds_view(type_: SourceType) -> bool:
    """Say whether the type's own bytes are not enough to show it."""
    return _holds(type_, "holds a view", _needs_more)


def is_viewed_within(type_: SourceType) -> bool:
    """Say whether a view that the type may have applies to a part of a larger value too."""
    view = view_of(type_)
    return view is None or view.is_for_members


def owns_contents(type_: SourceType) -> bool:
    return _holds(type_, "owns", _owns)


def _needs_more(type_: SourceType) -> bool:
    """Only the running program knows where a virtual base lies."""
    return view_of(type_) is not None or any(member.vtable_slot for member in type_.members)


def _owns(type_: SourceType) -> bool:
    view = view_of(type_)
    return view.owns if view else access.is_box(type_)


def _find(type_: SourceType) -> TypeView | None:
    for name, is_its in LANGUAGES.items():
        view: TypeView | None = None
        if is_its(type_):
            view = import_module(f"bpfload.lang.views.{name}").view_of(type_)
        if view:
            try:
                view.contents(Object(type_, InMemory(ir.Local("any address"), True), user=True))
            except ResolveError:
                return None
            return view
    return None


def _holds(type_: SourceType, key: str, test: Callable[[SourceType], bool], depth: int = 0) -> bool:
    def search() -> bool:
        if test(type_):
            return True
        variants = type_.variants.by_tag.values() if type_.variants else ()
        inner = [member.type for member in (*type_.members, *variants)]
        inner += [type_.target] if type_.kind == "array" and type_.size else []
        return any(_holds(each, key, test, depth + 1) for each in inner if is_viewed_within(each))

    return not type_.reading and depth < MAX_DEPTH and type_.once(key, search)
