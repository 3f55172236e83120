"""Decides whether a name that a user gave means a C++ or Rust function."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.symtab import SymbolDefinition, SymbolTable, is_glob

_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)(?<!operator)<[^<>]*>")
_UNSPOKEN = re.compile(r"\[abi:\w+\]|\(anonymous namespace\)::|(?:\.\w+)+$")
_VERSIONS = ("std::__1::", "std::__cxx11::")  # namespaces that the source never spells
_NOT_LITERAL = re.compile(r"<.*>|\[.*\]|\(.*\)|\{.*\}|operator.*")
# Mangling abbreviates these, so no part of them can be searched for.
_ABBREVIATED = "std allocator basic_string basic_istream basic_ostream basic_iostream operator"
# Thunks, virtual tables, guard variables and the like.
_SPECIAL = ("_ZT", "_ZG")


def symbols_called(symbols: SymbolTable, wanted: str) -> list[SymbolDefinition]:
    """Returns the mangled symbols whose name in the source fits, with their clones."""
    words = re.findall(r"\w+", _NOT_LITERAL.sub(" ", wanted), re.ASCII)
    literal = max((word for word in words if word not in _ABBREVIATED), key=len, default="")
    return [
        symbol
        for symbol in symbols.named(f"_[ZR]*{literal}*")
        if not symbol.name.startswith(_SPECIAL) and _is_symbol_called(symbol.name, wanted)
    ]


def _is_symbol_called(symbol: str, wanted: str) -> bool:
    full = _UNSPOKEN.sub("", demangle(symbol))
    name = last_component(full)
    return full != symbol and is_called(full.removesuffix(name), name, wanted)


def is_called(scopes: str, name: str, wanted: str) -> bool:
    """Tells whether `wanted` fits a function. `scopes` is empty, or ends in `::`.

    It may omit template arguments, and without a first `::` the outer scopes.
    """
    if scopes.startswith(_VERSIONS) and is_called("std::" + scopes.split("::", 2)[2], name, wanted):
        return True
    bare_scopes, bare_name = _without_arguments(scopes), _without_arguments(name)
    if "::" not in wanted:
        scopes = bare_scopes = ""
    elif "<" not in wanted:
        scopes, name = bare_scopes, bare_name
    names = {f"::{scopes}{name}", f"::{bare_scopes}{name}", f"::{bare_scopes}{bare_name}"}
    names.add(f"::{scopes}{bare_name}")
    if is_glob(wanted):
        pattern = wanted if wanted.startswith("::") else f"*::{wanted}"
        return any(fnmatchcase(full, pattern) for full in names)
    return any(full == wanted or full.endswith(f"::{wanted}") for full in names)


def last_component(name: str) -> str:
    """Returns `f<a::b>` of `ns::f<a::b>`."""
    depth = 0
    for at in range(len(name) - 1, 0, -1):
        depth += {">": 1, "<": -1}.get(name[at], 0)
        if name[at - 1 : at + 1] == "::" and (depth <= 0 or name.startswith("operator", at + 1)):
            return name[at + 1 :]
    return name


def _without_arguments(name: str) -> str:
    count = 1
    while count:
        name, count = _TEMPLATE_ARGUMENTS.subn("", name)
    return name
