"""Decides which of a Go program's functions a name that a user gave means."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import unquote

from bpfload.formats.elf.symtab import is_glob

_TYPE_ARGUMENTS = re.compile(r"\[[^][]*\]")
_RECEIVER = re.compile(r"\(\*?(\w+)\)")
_ANY_TYPES = "[...]"  # as Go's tracebacks have it, and its table of functions before Go 1.21


def functions_meant(wanted: str, known: Iterable[str]) -> set[str]:
    """Return those that fit best. A glob means none.

    A name may omit the package `main`, the folders of another's path, type arguments, and the
    `(*` and `)` around a receiver. A method may omit a package that no other shares it with.
    """
    plain = wanted.replace(_ANY_TYPES, "")
    last = re.findall(r"\w+", plain.rpartition(".")[2])
    near = {name for name in known if last and last[0] in name}
    if wanted in near and wanted == plain:
        return {wanted}
    if is_glob(plain):
        return set()
    # `f[int]` only passes some of the calls on to `f[go.shape.int]`, which has the code.
    spelt = {
        name: unquote(_without_type_arguments(name))
        for name in near
        if "[" not in name or "go.shape." in name or _ANY_TYPES in name
    }
    for wish, names in (
        (plain, spelt),
        (_RECEIVER.sub(r"\1", plain), {n: _RECEIVER.sub(r"\1", s) for n, s in spelt.items()}),
    ):
        found = {name for name, own in names.items() if own in (wish, f"main.{wish}")}
        if found := found or {name for name, own in names.items() if own.endswith(f"/{wish}")}:
            return found
    bare = {name: _RECEIVER.sub(r"\1", own) for name, own in spelt.items()}
    found = {name for name, own in bare.items() if "." in wish and _after_package(own) == wish}
    return found if len({package_of(name) for name in found}) == 1 else set()


def _after_package(function: str) -> str:
    return function.rpartition("/")[2].partition(".")[2]


def package_of(function: str) -> str:
    """Return `net/http` of `net/http.(*Server).Serve`."""
    folder, slash, rest = function.partition("[")[0].rpartition("/")
    return folder + slash + rest.partition(".")[0]


def _without_type_arguments(name: str) -> str:
    count = 1
    while count:
        name, count = _TYPE_ARGUMENTS.subn("", name)
    return name
