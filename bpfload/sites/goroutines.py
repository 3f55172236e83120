"""The goroutine that runs a Go function, and `$goid`: its id, as tracebacks show it."""

from __future__ import annotations

from bpfload.errors import ResolveError
from bpfload.formats.image import Image
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.dwarf_types import type_at
from bpfload.lang.ir import Load, Reg, Value, binary
from bpfload.lang.locations import RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.types import integer
from bpfload.sites.code.exits import GOROUTINE
from bpfload.sites.spots.entries import Spot
from bpfload.sites.thread_locals import thread_pointer
from bpfload.sites.variables.undeclared import is_go_function
from bpfload.target import Target

_ELSEWHERE = ir.Unknown(Absent(Reason.UNDEFINED, "the code does not run on a goroutine's stack"))
_UNKNOWN = Absent(Reason.UNCERTAIN, "the program does not say where its runtime keeps the id")


def running_goroutine(image: Image, target: Target) -> Value:
    """The address of its `g`. On x86-64, old Go has that only just below the thread pointer."""
    table = image.go_table
    if image.arch.name != "x86_64" or table is None or table.passes_in_registers:
        return Reg(GOROUTINE[image.arch.name])
    try:
        return ir.otherwise(Load(binary("-", thread_pointer(target), 8), 8, True), ir.Const(0))
    except Unavailable:
        return Reg(GOROUTINE[image.arch.name])  # which serves Go 1.17


def goroutine_id(image: Image, spot: Spot, target: Target) -> Object:
    """Assembly may use the register of `g` otherwise, so that must lead to the present stack."""
    if not is_go_function(image, spot):
        what = f"there is no $goid in {spot.function}"
        raise ResolveError(what, "it is not a function of Go", "$tid")
    if (offset := _offset_of_id(image)) is None:
        return Object(integer(8), _UNKNOWN)
    goroutine = running_goroutine(image, target)
    low, high, own = (Load(binary("+", goroutine, at), 8, True) for at in (0, 8, offset))
    pointer = Reg(image.arch.stack_pointer)
    is_inside = binary("&", binary("<=", low, pointer), binary("<=", pointer, high))
    value = ir.Computed((), ir.Choice(is_inside, own, _ELSEWHERE), "$goid")
    return Object(integer(8), RegisterValue(value))


def _offset_of_id(image: Image) -> int | None:
    for entry in image.info.find("types", "runtime.g") if image.info else ():
        if image.info and (member := type_at(entry, image.info).member("goid")):
            return (member.bit_offset or 0) // 8
    return image.go_table.goroutine_id_offset if image.go_table else None
