"""Compilers and linkers give functions with equal code one copy of it, under all their names."""

from __future__ import annotations

import re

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
    nearby = instances.origin_of(beside).unit.root.children("subprogram")
    placed = image.info.find("functions", name) if image.info else ()
    return any(
        entry.name == name and entry.tag == "subprogram" and not entry.own("declaration")
        for entries in (placed, nearby)
        for entry in entries
    )
