"""Each architecture's registers, as pt_regs, DWARF and the calling convention see them."""

from __future__ import annotations

import os
from collections.abc import Mapping

from bpfload.errors import UnsupportedError
from bpfload.formats.elf.headers import EM_AARCH64, EM_X86_64
from bpfload.tuples import NamedTuple

KERNEL_HALF = 1 << 63  # no address of a process is as high


class Arch(NamedTuple):
    name: str
    gnu_name: str  # as uname, perf and compilers' triplets spell it
    source_name: str  # its folder in the kernel's sources, and libbpf's name for it
    elf_machine: int
    glob_dat: int  # the relocation that puts a symbol's address in the GOT
    jump_slot: int  # and the one that does so for the PLT
    pt_regs: Mapping[str, int]  # register -> byte offset
    pt_regs_size: int
    dwarf_registers: tuple[str, ...]  # by DWARF number
    aliases: Mapping[str, str]  # other spellings of a register
    arguments: tuple[str, ...]
    result: str
    preserved: tuple[str, ...]  # by a callee
    stack_pointer: str
    frame_pointer: str
    instruction_pointer: str
    syscall_prefix: str

    @property
    def triplet(self) -> str:
        return f"{self.gnu_name}-linux-gnu"

    def dwarf_number(self, register: str) -> int:
        return self.dwarf_registers.index(register)


def _slots(names: list[str]) -> dict[str, int]:
    return {name: 8 * index for index, name in enumerate(names)}


_X86_NAMED = ("ax", "dx", "cx", "bx", "si", "di", "bp", "sp")
_X86_PT_REGS = "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss"
X86_64 = Arch(
    name="x86_64",
    gnu_name="x86_64",
    source_name="x86",
    elf_machine=EM_X86_64,
    glob_dat=6,
    jump_slot=7,
    pt_regs=_slots(_X86_PT_REGS.split()),
    pt_regs_size=168,
    dwarf_registers=(*_X86_NAMED, *(f"r{n}" for n in range(8, 16)), "ip"),
    aliases={f"r{name}": name for name in (*_X86_NAMED, "ip", "flags")},
    arguments=("di", "si", "dx", "cx", "r8", "r9"),
    result="ax",
    preserved=("bx", "bp", "r12", "r13", "r14", "r15"),
    stack_pointer="sp",
    frame_pointer="bp",
    instruction_pointer="ip",
    syscall_prefix="__x64_sys_",
)

_ARM64_GENERAL = tuple(f"x{n}" for n in range(31))
ARM64 = Arch(
    name="arm64",
    gnu_name="aarch64",
    source_name="arm64",
    elf_machine=EM_AARCH64,
    glob_dat=1025,
    jump_slot=1026,
    pt_regs=_slots([*_ARM64_GENERAL, "sp", "pc", "pstate"]),
    pt_regs_size=272,
    dwarf_registers=(*_ARM64_GENERAL, "sp", "pc"),
    aliases={"lr": "x30", "fp": "x29"},
    arguments=_ARM64_GENERAL[:8],
    result="x0",
    preserved=_ARM64_GENERAL[19:30],
    stack_pointer="sp",
    frame_pointer="x29",
    instruction_pointer="pc",
    syscall_prefix="__arm64_sys_",
)

_BY_NAME = {"x86_64": X86_64, "x86-64": X86_64, "amd64": X86_64, "arm64": ARM64, "aarch64": ARM64}
_SUPPORTED = "bpfload knows x86_64 and arm64"


def by_name(name: str | None = None) -> Arch:
    """The architecture with this name, in any spelling; by default this machine's."""
    name = name or os.uname().machine
    if arch := _BY_NAME.get(name.lower()):
        return arch
    raise UnsupportedError(f"unsupported architecture {name!r}", _SUPPORTED)


def by_machine(machine: int) -> Arch:
    for arch in (X86_64, ARM64):
        if arch.elf_machine == machine:
            return arch
    raise UnsupportedError(f"unsupported ELF machine {machine}", _SUPPORTED)
