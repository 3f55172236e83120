"""C++ and Rust names as their source spells them, without parameter lists."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import cache

_LONGEST = 4096
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
_RUST_ESCAPE = re.compile(r"(?:(?<=::)_|^_)?\$(\w+)\$|\.\.")
_RUST_SIGNS = dict(zip(["SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"], "@*&<>(),", strict=True))
_QUALIFIERS = re.compile(r"(?: (?:const|volatile|restrict|&&|&))+$")
_DEPTH = {"(": -1, "<": -1, "{": -1, ")": 1, ">": 1, "}": 1}


def demangle(symbol: str) -> str:
    if not symbol.startswith(("_Z", "_R")) or len(symbol) > _LONGEST or not symbol.isascii():
        return symbol
    # Compilers add suffixes such as ".cold"; old Rust names have dots of their own.
    rust = re.match(r"_ZN.*17h[0-9a-f]{16}E", symbol)
    mangled = rust[0] if rust else symbol.partition(".")[0]
    try:
        name = _demangler()(mangled)
    except ValueError:
        name = None
    if not name:
        return symbol
    if rust:
        return _RUST_ESCAPE.sub(_rust_sign, _RUST_HASH.sub("", name))
    return name if symbol.startswith("_R") else _bare(name) + symbol[len(mangled) :]


def _rust_sign(escape: re.Match[str]) -> str:
    code = escape[1]
    if code is None:
        return "::"
    if re.fullmatch("u[0-9a-f]{2,4}", code):
        return chr(int(code[1:], 16))
    return _RUST_SIGNS.get(code, escape[0])


def _bare(signature: str) -> str:
    """Drop the parameters, and the return type that a template's name starts with."""
    name = _QUALIFIERS.sub("", signature)
    if not name.endswith(")"):
        return signature
    name = name[: _last_outside_brackets(name, "(")] or name
    if name.endswith(">"):
        operator = re.search(r"\boperator\b", name)
        return name[
            _last_outside_brackets(name[: operator.start()] if operator else name, " ") + 1 :
        ]
    return name


def _last_outside_brackets(name: str, wanted: str) -> int:
    depth = 0
    for at in reversed(range(len(name))):
        if wanted == " " or name[at] in "()":
            depth += _DEPTH.get(name[at], 0)
        if name[at] == wanted and depth == 0:
            return at
    return -1


@cache
def _demangler() -> Callable[[str], str | None]:
    if sys.version_info < (3, 11):  # noqa: UP036, RUF100
        return _system_demangler()
    import pycxxfilt

    return pycxxfilt.demangle


def _system_demangler() -> Callable[[str], str | None]:
    """That of the C++ run-time library, as pycxxfilt needs Python 3.11."""
    import ctypes

    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return lambda _: None
    convert = library["__cxa_demangle"]
    convert.restype = ctypes.c_void_p

    def run(mangled: str) -> str | None:
        result = convert(mangled.encode(), None, None, None)
        if not result:
            return None
        name = ctypes.string_at(result).decode(errors="replace")
        library.free(ctypes.c_void_p(result))
        return name

    return run
