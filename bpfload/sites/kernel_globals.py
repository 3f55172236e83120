"""The kernel's global variables without DWARF: kallsyms has their addresses, and BTF some types."""

from __future__ import annotations

from bpfload.errors import ResolveError
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.lang.access import Object
from bpfload.lang.btf_types import from_btf
from bpfload.lang.ir import const, on_this_cpu
from bpfload.lang.locations import InMemory
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import UNTYPED
from bpfload.target import Target


def kernel_global(target: Target, btf: Btf | None, name: str) -> Object:
    kallsyms = target.kallsyms()
    symbols = kallsyms.named(name) if kallsyms else []
    if len(symbols) != 1:
        cause = f"{len(symbols)} symbols have that name" if symbols else "it is not in kallsyms"
        remedy = "a name from /proc/kallsyms, or the kernel's debug package"
        raise ResolveError(f"cannot find the global {name!r}", cause, remedy)
    variable = btf.first(name, Kind.VAR) if btf else None
    type_ = from_btf(variable.target) if variable else UNTYPED
    untyped = f"its type is unknown, so 8 bytes are read; try @{name}:u32"
    doubt = "" if variable else untyped
    start, end, offsets = (
        next((s.address for s in kallsyms.named(f"__per_cpu_{part}")), 0) if kallsyms else 0
        for part in ("start", "end", "offset")
    )
    address = symbols[0].address
    if not address:
        return Object(type_, Absent(Reason.OUT_OF_REACH, "kallsyms hides its address"))
    if start <= address < end and offsets:
        return Object(
            type_, InMemory(on_this_cpu(const(address), const(offsets)), False), doubt=doubt
        )
    if symbols[0].type in "aA" or start <= address < end:
        return Object(
            type_,
            Absent(Reason.OUT_OF_REACH, "it is a module's per-CPU variable, or only a number"),
        )
    return Object(type_, InMemory(const(address), False), doubt=doubt)
