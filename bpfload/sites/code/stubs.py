"""Recognises the stubs that linkers and compilers put between a jump and its callee."""

from __future__ import annotations

import re

from bpfload.formats.machine.code import Instruction
from bpfload.sites.code.text import ProgramText

# A call that skips a trap for speculation, and then drops or replaces its own return address.
_RETPOLINE = rb"(?:\xf3\x0f\x1e\xfa)?\xe8.\0\0\0\xf3\x90\x0f\xae\xe8\xeb\xf9.{0,16}?"
_RETURN_THUNK = re.compile(_RETPOLINE + rb"\x48\x8d\x64\x24\x08\xc3", re.DOTALL)
_POINTER_THUNK = re.compile(_RETPOLINE + rb"[\x48\x4c]\x89.\x24\xc3", re.DOTALL)
# An entry of the PLT. mold's first loads its number into r11.
_X86_PLT = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(?:\x41\xbb....)?\xf2?\xff\x25(....)", re.DOTALL)
_ARM64_PLT = re.compile(
    r"(?:bti c;)?adrp x16, #(\w+);ldr x17, \[x16(?:, #(\w+))?\];add [^;]*;(?:autia1716 ;)?br x17;"
)
_THROUGH_GOT = r"qword ptr \[rip ([-+]) (\w+)\]"
_LONGEST = 48


def is_return_thunk(text: ProgramText, address: int) -> bool:
    return bool(_RETURN_THUNK.match(text.image.read(address, address + _LONGEST)))


def pointer_behind(text: ProgramText, address: int) -> int | None:
    """The address of the pointer through which the code there only jumps on; 0 for a register."""
    code = text.image.read(address, address + _LONGEST)
    if text.arch.name == "x86_64":
        if found := _X86_PLT.match(code):
            return address + found.end() + int.from_bytes(found[1], "little", signed=True)
        return 0 if _POINTER_THUNK.match(code) else None
    if b"\x20\x02\x1f\xd6" not in code[:24]:  # br x17
        return None
    instructions = filter(None, map(text.instruction, range(address, address + 24, 4)))
    listed = _ARM64_PLT.match("".join(" ".join(text.words(i)) + ";" for i in instructions))
    return int(listed[1], 0) + int(listed[2] or "0", 0) if listed else None


def slot_called(text: ProgramText, call: Instruction) -> int | None:
    """The address of the pointer that it calls through: 0 for a register, None for none."""
    if call.target is not None:
        return pointer_behind(text, call.target)
    found = re.fullmatch(_THROUGH_GOT, text.words(call)[1])
    return call.end + int(found[1] + found[2], 0) if found else 0


def name_in_slot(text: ProgramText, slot: int) -> str:
    """The symbol whose address the dynamic linker puts there, if any."""
    relocation = text.relocations.get(slot)
    if relocation is None or relocation.type not in (text.arch.glob_dat, text.arch.jump_slot):
        return ""
    symbols = text.image.elf.symbols("SHT_DYNSYM")
    return symbols[relocation.symbol].name if relocation.symbol < len(symbols) else ""
