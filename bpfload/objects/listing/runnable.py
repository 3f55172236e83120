"""A listing as something to run: plain code, or else an object with maps and variables."""

from __future__ import annotations

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import decode, positions
from bpfload.asm.insn import Insn
from bpfload.asm.refs import FunctionRef, Label
from bpfload.errors import UsageError
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.objects.listing.disassembler import goal_of
from bpfload.objects.listing.unit import Assembled

# Code with no section of its own becomes a program of this type, which needs no hook.
_DEFAULT_SECTION = "syscall"


def code_or_object(source: str, name: str) -> list[Insn] | bytes:
    unit = assemble_unit(source, name)
    code = [section for section in unit.sections.values() if section.is_code and section.data]
    if any(section.name != ".text" for section in code):
        return unit.to_elf()
    if not code:
        return []
    _resolve_calls(unit)
    if not code[0].relocations:
        return _with_names(decode(bytes(code[0].data)), unit)
    code[0].name = _DEFAULT_SECTION
    return unit.to_elf()


def plain_code(source: str) -> list[Insn]:
    code = code_or_object(source, "listing")
    if isinstance(code, bytes):
        raise UsageError("the listing has sections, maps or variables", remedy="a Sandbox")
    return code


def _with_names(insns: list[Insn], unit: Assembled) -> list[Insn]:
    """Give jumps and calls the listing's own labels back."""
    text = unit.sections[".text"]
    names = {s.offset: s.name for s in reversed(unit.symbols.values()) if s.section is text}
    for index, (slot, insn) in enumerate(zip(positions(insns), insns, strict=False)):
        goal = goal_of(insn, op.SLOT * slot)
        if goal is not None and (name := names.get(goal)):
            insns[index] = insn._replace(ref=FunctionRef(name) if insn.is_call else Label(name))
    return insns


def _resolve_calls(unit: Assembled) -> None:
    """With all the code in .text, a call to a global function needs no loader either."""
    text = unit.sections[".text"]
    for relocation in list(text.relocations):
        offset, _, target = relocation
        if text.data[offset] == op.JMP | op.CALL and getattr(target, "section", None) is text:
            distance = (unit.symbols[target.name].offset - offset) // op.SLOT - 1
            text.data[offset + 4 : offset + 8] = distance.to_bytes(4, "little", signed=True)
            text.relocations.remove(relocation)
