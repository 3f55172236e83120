"""Finds, near an instruction that the kernel would single-step, one that it emulates.

A probe there fires just as often if nothing else leads there, and if each instruction in between
only computes in registers. Memory is then the same as well, so only the registers can differ.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Literal

from bpfload.formats.abi.arch import Arch
from bpfload.formats.machine.emulation import X86_CALL, is_emulated
from bpfload.formats.machine.register_ops import X86_REGISTERS, RegisterOp, register_op
from bpfload.sites.code.hazards import hazard_at, may_upset_shadow_stack
from bpfload.sites.code.library import references_of
from bpfload.sites.code.text import Extent, ProgramText
from bpfload.target import Target
from bpfload.tuples import NamedTuple

FARTHEST = 96  # bytes
_FLAGS = "flags", "pstate"
_THREAD_HEADER = range(0x30)  # the start of x86-64's, with the stack protector's value
_GO_STACK_LIMIT = "r14", 16
_ARM64_BL, _X86_RETURN, _X86_LEAVE = 0x25, b"\xc3", 0xC9
_X86_POP = rb"\x41[\x58-\x5f]|[\x58-\x5b\x5d-\x5f]"
_X86_RESTORE = rb"[\x48\x4c]\x8b[\x5d\x65\x6d\x75\x7d][\xd8-\xf8]"  # from just below %rbp
# An operation on %fs:0x28, then from clang a comparison with the frame, and then jne.
_STACK_CHECK = (
    rb"(?s)\x64[\x48\x4c][\x2b\x33\x3b\x8b].\x25\x28\0\0\0"
    rb"(?:[\x48\x4c]\x3b.{2,6}?)??(\x75.|\x0f\x85....)"
)


class Holder(NamedTuple):
    """Where a register's value is found: as another register plus a number.

    It may also be the low half of that sum, or be saved at that address. An address counts from the
    stack pointer at the place that was asked for.
    """

    register: str
    addend: int = 0
    kind: Literal["sum", "low half", "saved"] = "sum"


class Move(NamedTuple):
    step: int  # in bytes. It leads back only from a return, to a `jne` that must not be taken
    changed: Mapping[str, Holder | None]  # None for a register whose value cannot be found
    is_from_entry: bool = False

    def keeps(self, registers: Collection[str]) -> bool:
        return self.changed.keys().isdisjoint(registers)

    def can_restore(self, registers: Collection[str]) -> bool:
        return all(self.changed[name] for name in registers if name in self.changed)

    def keeps_return(self, arch: Arch) -> bool:
        """Whether the kernel's return probe still finds the return address."""
        return self.step > 0 and self.keeps((arch.stack_pointer, "x30"))

    def unwinds_alike(self, arch: Arch) -> bool:
        """Whether the instruction and stack pointers are all that an unwinder needs restored."""
        if self.is_from_entry:
            return self.keeps((*arch.preserved, "x30"))
        return self.changed.keys() <= {*_FLAGS, arch.instruction_pointer, arch.stack_pointer}


# Each register that has been written since some place, in terms of the registers there.
_Values = dict[str, Holder | None]


def cheaper_place(text: ProgramText, address: int, target: Target) -> Move | None:
    """None if the instruction there is emulated already, or if no such move can be proved."""
    code = text.image.read(address, address + FARTHEST + 16)
    if is_emulated(text.arch.name, code, target.version()):
        return None
    if text.arch.name == "x86_64" and code.startswith(_X86_RETURN):
        return _back_to_stack_check(text, address, target)
    return _onward(text, address, code, target)


def _onward(text: ProgramText, address: int, code: bytes, target: Target) -> Move | None:
    arch, kernel = text.arch, target.version()
    values: _Values = dict.fromkeys(_FLAGS)
    passed, step = list[int](), 0
    while not is_emulated(arch.name, code[step:], kernel) or hazard_at(text, address + step):
        operation = register_op(arch.name, code[step:])
        if not operation or not _apply(operation, values, text):
            return None
        step += operation.size
        passed.append(address + step)
        if step > FARTHEST:
            return None
    function = text.extent_of(address)
    if not function or not function.holds(address + step):
        return None
    if arch.name == "x86_64" and code[step] == X86_CALL and may_upset_shadow_stack(target):
        return None
    if address != function.start and _may_be_resumed(text, function, code[step:]):
        return None
    if references_of(text).may_enter(function, passed):
        return None
    changed = _inverted(values) | {
        arch.instruction_pointer: Holder(arch.instruction_pointer, -step)
    }
    return Move(step, changed, address == function.start)


def _back_to_stack_check(text: ProgramText, address: int, target: Target) -> Move | None:
    """Nothing in an epilogue is emulated, but the stack protector's branch just before it is.

    Any other branch may be taken far more often than the return is reached, and cost more.
    """
    section = text.image.section_of(address)
    start = max(address - FARTHEST, section.address if section else 0)
    code = text.image.read(start, address)
    checks = [*re.finditer(_STACK_CHECK, code)]
    if not checks or not (function := text.extent_of(address)):
        return None
    (jump, at), values = checks[-1].span(1), _Values(flags=None)
    passed = [start + at]
    while at < len(code):
        if not (size := _apply_in_epilogue(code[at:], values)):
            return None
        at += size
        passed.append(start + at)
    if start + jump not in text.code(function).instructions or hazard_at(text, start + jump):
        return None
    if _has_landing_pads(text, function):
        return None
    if references_of(text).may_enter(function, passed):
        return None
    top = values.get("sp") or Holder("sp")
    for name, value in values.items():
        if value and value.kind == "saved":  # frames differ in size, but end alike
            saved = Holder("sp", value.addend - top.addend, "saved")
            values[name] = saved if value.register == top.register else None
    step = start + jump - address
    return Move(step, values | {"ip": Holder("ip", -step)})


def _apply(operation: RegisterOp, values: _Values, text: ProgramText) -> bool:
    """Note what it writes. False if a probe must not go on past it."""
    stack = text.arch.stack_pointer
    if operation.load:
        base, offset = operation.load
        slot = _sum(values, base, offset)
        is_always_mapped = (
            base == "ip"
            or (base == "fs" and offset in _THREAD_HEADER)
            or (base == stack and slot is not None and slot.addend >= 0)
            or (operation.load == _GO_STACK_LIMIT and base not in values and text.is_go)
        )
        if not is_always_mapped:
            return False
    if operation.written:
        values[operation.written] = _sum(values, operation.source, operation.addend)
    # A signal's handler may overwrite what the stack pointer has given up.
    top = _sum(values, stack)
    return top is not None and top.register == stack and top.addend <= 0


def _apply_in_epilogue(code: bytes, values: _Values) -> int:
    """Note what the first instruction writes, and give its size. 0 if a probe must not pass it."""
    if code[0] == _X86_LEAVE or re.match(_X86_POP, code):
        is_leave, size = code[0] == _X86_LEAVE, 2 if code[0] == 0x41 else 1
        register = "bp" if is_leave else X86_REGISTERS[code[size - 1] & 7 | 8 * (size - 1)]
        if not (top := _sum(values, "bp" if is_leave else "sp")):
            return 0
        values[register] = top._replace(kind="saved")
        values["sp"] = top._replace(addend=top.addend + 8)
        return size
    if not (operation := register_op("x86_64", code)):
        return 0
    if operation.load:
        if not (re.match(_X86_RESTORE, code) and (slot := _sum(values, *operation.load))):
            return 0
        values[operation.written] = slot._replace(kind="saved")
    elif whole := _sum(values, operation.low_half, operation.addend):
        values[operation.written] = whole._replace(kind="low half")
    elif operation.written:
        values[operation.written] = _sum(values, operation.source, operation.addend)
    return operation.size if _sum(values, "sp") else 0


def _sum(values: _Values, register: str, addend: int = 0) -> Holder | None:
    """A register's value plus a number, if that is known as such a sum."""
    value = values.get(register, Holder(register)) if register else None
    return value._replace(addend=value.addend + addend) if value and value.kind == "sum" else None


def _inverted(values: _Values) -> _Values:
    """Where the earlier values are now."""
    changed: _Values = dict.fromkeys(values)
    for register, value in values.items():
        if not value or value.register not in values:
            continue
        if value.register == register or not changed[value.register]:
            changed[value.register] = Holder(register, -value.addend)
    return {register: now for register, now in changed.items() if now != Holder(register)}


def _may_be_resumed(text: ProgramText, function: Extent, destination: bytes) -> bool:
    """Whether an unwinder may go on there. It never does in the code that starts a function."""
    if text.is_go:  # after a panic, at the call that runs what was deferred
        is_arm64 = text.arch.name == "arm64"
        return destination[3] >> 2 == _ARM64_BL if is_arm64 else destination[0] == X86_CALL
    return _has_landing_pads(text, function)


def _has_landing_pads(text: ProgramText, function: Extent) -> bool:
    return text.may_unwind and text.image.frames.has_handlers(function.start)
