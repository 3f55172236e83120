"""Compilers and linkers give functions with equal code one copy of it, under all their names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.sites.spots import instances

_MANGLED = ("_Z", "_R")
_VARIANT = re.compile(r"(?<=[CD])[1-5](?=[EI])")  # of one constructor or destructor


def folded_into(function: Entry, address: int, image: Image) -> list[str]:
    """The symbols of other functions that start there. A mere alias is the same function."""
    names = {symbol.name.partition(".")[0] for symbol in image.symbols.starting_at(address)}
    if len(names) < 2 or instances.is_assembly(function):
        return []
    own = function.string("linkage_name") or function.name
    return sorted(
        name
        for name in names - {own, function.name}
        if (
            _is_other(name, own)
            if name.startswith(_MANGLED)
            else _is_defined(name, function, image)
        )
    )


def _is_other(mangled: str, own: str) -> bool:
    if own.startswith(_MANGLED):
        return _VARIANT.sub("", mangled) != _VARIANT.sub("", own)
    return f"{len(own)}{own}" not in mangled  # gcc omits a static function's linkage name


def _is_defined(name: str, beside: Entry, image: Image) -> bool:
    """gcc leaves such a function's entry without code, and linkers leave it a false address."""
    unit = instances.origin_of(beside).unit
    if "defined functions" not in unit.memo:
        unit.memo["defined functions"] = _defined_names(unit.root.children("subprogram"))
    placed = image.info.find("functions", name) if image.info else ()
    return name in unit.memo["defined functions"] or name in _defined_names(placed)


def _defined_names(entries: Iterable[Entry]) -> set[str]:
    return {e.name for e in entries if e.tag == "subprogram" and not e.own("declaration")}
