"""Mends the place of an argument whose address is passed on the stack.

In optimised code, LLVM may state the slot that holds that address as the place of the value.
"""

from __future__ import annotations

from bpfload.formats.abi.arch import Arch
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.units import Entry
from bpfload.lang import ir
from bpfload.lang.dwarf_types import RUST, language_of, type_of
from bpfload.lang.locations import InMemory, Location
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import SourceType
from bpfload.lang.views.table import owns_contents
from bpfload.sites.spots import instances

_EITHER = Absent(Reason.UNCERTAIN, "its slot on the stack may hold it, or only its address")


def held_in(
    slot: InMemory, type_: SourceType, function: Entry, info: DebugInfo, arch: Arch
) -> Location:
    """Return where a value is that is said to lie among the function's arguments on the stack."""
    followed = InMemory(ir.Load(slot.address, 8, slot.user), slot.user)
    if type_.is_by_address:
        return followed
    if language_of(function) != RUST or not _is_large(type_):
        return slot
    # Rust passes the address, but an `extern "C"` function, which nothing marks, takes the value.
    if not _may_lack_registers(function, info, arch):
        return slot
    return followed if type_.size > 16 and owns_contents(type_) else _EITHER


def _is_large(type_: SourceType) -> bool:
    return type_.size > 8 and (type_.is_composite or type_.kind == "array")


def _may_lack_registers(function: Entry, info: DebugInfo, arch: Arch) -> bool:
    """Say whether those for integers may be used up before a large parameter has its turn."""
    used = int(_is_large(type_of(function, info)))  # the address for the result
    for parameter in instances.origin_of(function).children("formal_parameter"):
        type_ = type_of(parameter, info)
        if _is_large(type_) and used >= len(arch.arguments):
            return True
        used += 2 if type_.is_composite or type_.size > 8 else 1
    return False
