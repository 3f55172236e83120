"""The instructions that some kernel gets wrong under a uprobe, or refuses.

A kernel emulates an instruction under a breakpoint, or runs a copy of it elsewhere for one step.
"""

from __future__ import annotations

import re

from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.notes import allows_shadow_stack
from bpfload.formats.machine.vex import vector_instruction
from bpfload.sites.code.text import ProgramText
from bpfload.target import Target
from bpfload.tuples import NamedTuple

_NOP5 = b"\x0f\x1f\x44\0\0"
# The kernel reads a vector instruction's opcode as if it had no prefix. It takes these for
# branches or a NOP and skips them, and the next for returns, calls or popf.
_SKIPPED = {*range(0x70, 0x80), 0x90, 0xE8, 0xE9, 0xEB}
_MISTAKEN = {0x9D, 0xC2, 0xC3, 0xCA, 0xCB, 0xFF}
_REFUSED = {
    0x06, 0x07, 0x0E, 0x16, 0x17, 0x1E, 0x1F, 0x27, 0x2F, 0x37, 0x3F, 0x60, 0x61, 0x62,
    *range(0x6C, 0x70), 0x82, 0x8E, 0x9A, *range(0xCC, 0xD0), 0xD4, 0xD5, 0xD6, *range(0xE4, 0xE8),
    0xEA, *range(0xEC, 0xF0), 0xF1, 0xF4, 0xFA, 0xFB,
}  # fmt: skip
_MENDED = 0x070300  # Linux 7.3 skips no vector instruction, and keeps the red zone
_CALL_FOR_NOP5 = 0x061200  # from Linux 6.18
# Programs may have shadow stacks from Linux 6.6, and uprobes learnt of them in 6.11 and 7.2.
_SHADOW_STACKS, _SHADOW_RETURNS, _SHADOW_CALLS = 0x060600, 0x060B00, 0x070200

_ARM64_LOAD_EXCLUSIVE, _ARM64_STORE_EXCLUSIVE = 0x0840_0000, 0x0800_0000
_ARM64_EXCLUSIVE_MASK = 0x3FC0_0000
_LONGEST_EXCLUSIVE = 16  # instructions


class Hazard(NamedTuple):
    cause: str
    # The kernels, as LINUX_VERSION_CODE, that would do harm. The others get it right, or refuse.
    kernels: range = range(1 << 24)
    may_be_forced: bool = False  # the harm depends on something that the user may know


_REFUSAL = Hazard("the kernel cannot probe that instruction", range(0))
_SHADOWED_CALL = Hazard(
    "it is a call, and this kernel's probe there would kill a program that has a shadow stack",
    may_be_forced=True,
)
# The kernel pushes a direct call's return address itself, and replaces that of any other.
_X86_CALL = rb"[\x3e\x64-\x67\xf2]*[\x40-\x4f]?(?:\xe8|\xff[\x10-\x1f\x50-\x5f\x90-\x9f\xd0-\xd7])"
_X86 = {
    rb"\x0f\x05|\xcd\x80|\x0f\x34": Hazard(
        "it is a system call, which the kernel would run elsewhere and with signals held back"
    ),
    rb"[\x41\x43\x45\x47\x49\x4b\x4d\x4f]\x90": Hazard("the kernel would take it for a NOP"),
    rb"\x66?\x9c": Hazard("it would save the flag with which the kernel steps over it"),
    rb"\x66?[\xf2\xf3]\x66?[\x40-\x4f]?[\xa4-\xa7\xaa-\xaf]": Hazard(
        "it repeats, and its probe would fire on each round"
    ),
    rb"\xc7\xf8": Hazard("it starts a transaction, whose way out is relative to its address"),
    rb"[\x64-\x67\xf2\xf3]*[\x26\x2e\x36\x3e\xf0]|\x66+\x90": _REFUSAL,  # by its prefix
    rb"[\x6c-\x6f\xcc-\xcf\xe4-\xe7\xec-\xef\xf1\xf4\xfa\xfb]": _REFUSAL,  # traps and ports
}
_ANY_X86 = re.compile(b"|".join(b"(%s)" % pattern for pattern in _X86), re.DOTALL)


def hazard_at(text: ProgramText, address: int) -> Hazard | None:
    if text.restartable and any(sequence.holds(address) for sequence in text.restartable):
        return Hazard("it lies in a restartable sequence, which a trap would abort every time")
    if text.arch.name == "arm64":
        return _arm64(text, address)
    code = text.image.read(address, address + 15)
    if code.startswith(_NOP5) and not text.is_function(address):  # there the red zone is unused
        cause = "the kernel would turn this five-byte NOP into a call, which overwrites locals"
        return Hazard(cause, range(_CALL_FOR_NOP5, _MENDED))
    if text.has_fragile_calls and re.match(_X86_CALL, code):
        return _SHADOWED_CALL
    return x86_hazard(code)


def has_fragile_calls(elf: ElfFile, target: Target) -> bool:
    """Whether a probe on a call in this file could kill a process by its shadow stack.

    Unless it is forced to, glibc keeps that stack on only while all of a process's files allow it.
    """
    if not may_upset_shadow_stack(target):
        return False
    notes = (
        elf.data[s.offset : s.offset + s.file_size] for s in elf.segments if s.type == "PT_NOTE"
    )
    return any(map(allows_shadow_stack, notes)) or bool(target.has("forced_shadow_stacks"))


def may_upset_shadow_stack(target: Target, *, by_return: bool = False) -> bool:
    """Whether a probed call, or else the kernel's return probe, kills a program that has one."""
    is_mended = target.version() >= (_SHADOW_RETURNS if by_return else _SHADOW_CALLS)
    is_affected = target.arch.name == "x86_64" and target.version() >= _SHADOW_STACKS
    return is_affected and not is_mended and target.has("shadow_stacks") is not False


def x86_hazard(code: bytes) -> Hazard | None:
    if vector := vector_instruction(code):
        if vector.opcode in _SKIPPED:
            return Hazard("the kernel would skip this vector instruction", range(_MENDED))
        if vector.opcode in _MISTAKEN:
            return Hazard("the kernel would take this vector instruction for a return or a call")
        if vector.opcode in _REFUSED:
            return _REFUSAL
    found = _ANY_X86.match(code)
    return [*_X86.values()][(found.lastindex or 0) - 1] if found else None


def _arm64(text: ProgramText, address: int) -> Hazard | None:
    def word(at: int) -> int:
        return int.from_bytes(text.image.read(at, at + 4), "little")

    own = word(address)
    for at in range(address - 4, address - 4 * _LONGEST_EXCLUSIVE, -4):
        kind = word(at) & _ARM64_EXCLUSIVE_MASK
        if kind == _ARM64_LOAD_EXCLUSIVE:
            return Hazard("it lies in an atomic sequence, which a trap would restart for ever")
        if kind == _ARM64_STORE_EXCLUSIVE or word(at) >> 24 == 0xD6:  # or a return
            break
    is_refused = (
        own & 0x3F00_0000 == 0x0800_0000  # exclusive and ordered accesses
        or own & 0xFE00_0800 == 0xD600_0800  # retaa, braa and their kin
        or own >> 24 == 0xD4  # svc and brk
        or own >> 20 == 0xD51  # msr
        or own & 0x3B00_0000 == 0x1800_0000  # a literal's load, which older kernels crash on
    )
    return _REFUSAL if is_refused else None
