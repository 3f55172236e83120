"""Finds, a little after an instruction that the kernel would single-step, one that it emulates.

A probe there fires just as often if nothing else leads there, and if each instruction in between
only computes in registers. Memory is then the same as well, so only the registers can differ.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from bpfload.formats.abi.arch import Arch
from bpfload.formats.machine.emulation import X86_CALL, is_emulated
from bpfload.formats.machine.register_ops import RegisterOp, register_op
from bpfload.sites.code.hazards import hazard_at, may_upset_shadow_stack
from bpfload.sites.code.library import library_of
from bpfload.sites.code.text import Extent, ProgramText
from bpfload.target import Target
from bpfload.tuples import NamedTuple

FARTHEST = 96  # bytes
_FLAGS = "flags", "pstate"
_THREAD_HEADER = range(0x30)  # the start of x86-64's, with the stack protector's value
_GO_STACK_LIMIT = "r14", 16
_ARM64_BL = 0x25

# Where a register's earlier value is now: in that register, plus that number.
Holder = tuple[str, int]


class Move(NamedTuple):
    step: int  # in bytes
    changed: Mapping[str, Holder | None]  # None for a register whose value is gone
    is_from_entry: bool = False

    def holder(self, register: str) -> Holder | None:
        return self.changed.get(register, (register, 0))

    def keeps(self, registers: Collection[str]) -> bool:
        return self.changed.keys().isdisjoint(registers)

    def can_restore(self, registers: Collection[str]) -> bool:
        return all(map(self.holder, registers))

    def keeps_return(self, arch: Arch) -> bool:
        """Whether the kernel's return probe still finds the return address."""
        return self.keeps((arch.stack_pointer, "x30"))

    def unwinds_alike(self, arch: Arch) -> bool:
        """Whether the instruction and stack pointers are all that an unwinder needs restored."""
        if self.is_from_entry:
            return self.keeps((*arch.preserved, "x30"))
        return self.changed.keys() <= {*_FLAGS, arch.instruction_pointer, arch.stack_pointer}


def cheaper_place(text: ProgramText, address: int, target: Target) -> Move | None:
    """None if the instruction there is emulated already, or if no such move can be proved."""
    arch, kernel = text.arch, target.version()
    code = text.image.read(address, address + FARTHEST + 16)
    if is_emulated(arch.name, code, kernel):
        return None
    # Each register that has been written, with its value in terms of the earlier ones.
    values: dict[str, Holder | None] = dict.fromkeys(_FLAGS)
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
    if library_of(target).references(text).may_enter(function, passed):
        return None
    changed = _inverted(values) | {arch.instruction_pointer: (arch.instruction_pointer, -step)}
    return Move(step, changed, address == function.start)


def _apply(operation: RegisterOp, values: dict[str, Holder | None], text: ProgramText) -> bool:
    """Note what it writes. False if a probe must not pass it."""

    def value_of(register: str) -> Holder | None:
        return values.get(register, (register, 0))

    stack = text.arch.stack_pointer
    if operation.load:
        base, offset = operation.load
        slot = value_of(base)
        is_always_mapped = (
            base == "ip"
            or (base == "fs" and offset in _THREAD_HEADER)
            or (base == stack and slot is not None and slot[1] + offset >= 0)
            or (operation.load == _GO_STACK_LIMIT and base not in values and text.is_go)
        )
        if not is_always_mapped:
            return False
    if operation.written:
        source = value_of(operation.source) if operation.source else None
        values[operation.written] = source and (source[0], source[1] + operation.addend)
    # A signal's handler may overwrite what the stack pointer has given up.
    top = value_of(stack)
    return top is not None and top[0] == stack and top[1] <= 0


def _inverted(values: Mapping[str, Holder | None]) -> dict[str, Holder | None]:
    changed: dict[str, Holder | None] = dict.fromkeys(values)
    for register, value in values.items():
        if value and value[0] in values and (value[0] == register or not changed[value[0]]):
            changed[value[0]] = register, -value[1]
    return {register: now for register, now in changed.items() if now != (register, 0)}


def _may_be_resumed(text: ProgramText, function: Extent, destination: bytes) -> bool:
    """Whether an unwinder may go on there. It never does in the code that starts a function."""
    if text.is_go:  # after a panic, at the call that runs what was deferred
        is_arm64 = text.arch.name == "arm64"
        return destination[3] >> 2 == _ARM64_BL if is_arm64 else destination[0] == X86_CALL
    return text.may_unwind and text.image.frames.has_handlers(function.start)
