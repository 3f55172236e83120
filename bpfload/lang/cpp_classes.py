"""Whether a C++ class is copied as C copies a struct, which decides how calls pass it.

clang states the answer. For gcc it follows from the members that copy, move and destroy the class.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from bpfload.formats.dwarf.units import Entry

Passing = Literal["by value", "by address", "unknown"]
_IsSame = Callable[[Entry], bool]  # says whether an entry describes the class in question

_STATED: dict[int | None, Passing] = {4: "by address", 5: "by value"}
_DEFAULTED_IN_CLASS = 1
_REFERENCES = ("reference_type", "rvalue_reference_type")
_ALIASES = ("const_type", "volatile_type", "typedef")
_MOST_ALIASES = 16


def stated_passing(class_: Entry) -> Passing | None:
    return _STATED.get(class_.own("calling_convention"))


def own_passing(class_: Entry, is_same: _IsSame, is_standard: bool) -> Passing:
    """As far as the class itself decides. Its members and bases can still make it "by address"."""
    if any(each.own("virtuality") for each in class_.children("inheritance", "subprogram")):
        return "by address"
    own = class_.name.partition("<")[0]
    kinds: dict[str, set[Passing]] = {}
    for method in class_.children("subprogram"):
        if method.name in (own, f"~{own}") and (kind := _special_kind(method, is_same)):
            kinds.setdefault(kind, set()).add(_passing_with(method, kind))
    if {"by address"} in kinds.values():
        return "by address"
    # A declared move assignment leaves a class with no constructor that copies or moves it.
    if not kinds.keys() - {"destructor"} and _declares_move_assignment(class_, is_same):
        return "by address"
    # Constraints leave one of several destructors, or of several copy constructors, and nothing
    # tells which. The standard library's leave the trivial one if the members allow that.
    sure = {"by value", "by address"} if is_standard else {"by value"}
    return "by value" if all(each <= sure for each in kinds.values()) else "unknown"


def _declares_move_assignment(class_: Entry, is_same: _IsSame) -> bool:
    return any(
        _special_kind(method, is_same) == "rvalue_reference_type"
        for method in class_.children("subprogram")
        if method.name == "operator=" and not method.own("artificial")
    )


def _special_kind(method: Entry, is_same: _IsSame) -> str:
    """Name what a constructor, assignment or destructor is, unless it has no bearing on calls."""
    if method.name.startswith("~"):
        return "destructor"
    given = [each for each in method.children("formal_parameter") if not each.own("artificial")]
    reference = _unaliased(given[0].follow("type")) if given else None
    if not (reference and reference.tag in _REFERENCES):
        return ""
    referent = _unaliased(reference.follow("type"))
    if referent is None or not is_same(referent):
        return ""
    return reference.tag if len(given) == 1 else "longer"


def _passing_with(method: Entry, kind: str) -> Passing:
    if kind == "longer":  # it copies only if its other parameters have defaults, which is not told
        return "unknown"
    if method.own("deleted"):
        return "unknown"
    is_made_up = method.own("artificial") or method.own("defaulted") == _DEFAULTED_IN_CLASS
    return "by value" if is_made_up else "by address"


def _unaliased(entry: Entry | None) -> Entry | None:
    for _ in range(_MOST_ALIASES):
        if entry is None or not (entry.tag in _ALIASES or "signature" in entry.attributes):
            break
        entry = entry.follow("signature") or entry.follow("type")
    return entry
