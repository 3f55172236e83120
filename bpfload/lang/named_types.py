"""The type of an object that a caller names, or writes out."""

from __future__ import annotations

from bpfload.errors import UsageError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import COMPOSITES, Kind, Type
from bpfload.lang.type_lookup import btf_entry


def named_type(btf: Btf | None, name: str) -> Type:
    """The type that C would call `name`. The keyword `struct` may be left out."""
    if "{" in name:
        from bpfload.lang.declaration import declare

        return declare(name, btf)
    if btf is None:
        raise UsageError(f"cannot find {name!r}", "the object has no BTF", "compile it with -g")
    if found := btf_entry(btf, " ".join(name.split())) or btf.first(name, Kind.INT, Kind.FLOAT):
        return found
    known = [str(type_) for type_ in btf.of_kind(*COMPOSITES, Kind.TYPEDEF) if type_.name]
    supply = f"write it out, as in `struct {{ u32 pid; }}`, or declare `{name} *unused;` in the C"
    close = suggest(name, known, supply)
    raise UsageError(
        f"the object has no type {name!r}",
        "BTF keeps only the types that globals, maps and function signatures use",
        close if close == supply else f"{close}; or {supply}",
    )
