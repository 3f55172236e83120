"""Finds the code that reads an address which the compiler left for a linker to put in data.

No loader can do that, so such a word holds a mere offset, and the compiler does not say so.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import MapValueRef, Poison
from bpfload.formats.elf.file import ElfFile, Section
from bpfload.objects.spec import VariableSpec

_WORD = 8
_LOOK_AHEAD = 32  # instructions


class Addresses:
    def __init__(
        self, elf: ElfFile, holders: Mapping[Section, str], variables: Mapping[str, VariableSpec]
    ) -> None:
        self._variables = variables
        self._words: dict[str, Collection[int]] = {
            holder: {relocation.offset for relocation in elf.relocations(section)}
            for section, holder in holders.items()
        }

    def warnings(self) -> tuple[str, ...]:
        return tuple(
            f"{v.name} is initialised with an address, which BPF cannot relocate, so it is wrong"
            for v in self._variables.values()
            if any(0 <= offset - v.offset < v.size for offset in self._words[v.map])
        )

    def refused_in(self, function: Function) -> Function:
        """Return the function with an error in place of each reference that reads such a word."""
        if not any(self._words.values()):
            return function
        insns = list(function.insns)
        for index, insn in enumerate(insns):
            ref, later = insn.ref, insns[index + 1 : index + _LOOK_AHEAD]
            if isinstance(ref, MapValueRef) and self._is_read(ref, _first_use(insn.dst, later)):
                error = Poison(
                    f"cannot read {ref.variable or 'a table of pointers'}",
                    "it is initialised with an address, which BPF cannot relocate",
                    "store the text or data itself, as in const char names[][8], or an index",
                )
                insns[index] = insn._replace(ref=error)
        return function._replace(insns=tuple(insns))

    def _is_read(self, ref: MapValueRef, access: Insn | None) -> bool:
        words = self._words[ref.map]
        if access:
            is_load = access.opcode & op.CLASS_MASK == op.LDX
            return is_load and ref.offset + access.offset in words
        # Which part is read is not known, so only a variable of nothing but addresses is certain.
        size = self._variables[ref.variable].size if ref.variable in self._variables else _WORD
        return all(at in words for at in range(ref.offset, ref.offset + size, _WORD))


def _first_use(register: int, insns: Sequence[Insn]) -> Insn | None:
    """Return the load or store through `register`, if that is certain to be its next use."""
    for insn in insns:
        kind = insn.opcode & op.CLASS_MASK
        if insn.labels or kind in (op.JMP, op.JMP32):
            break
        if kind in (op.LDX, op.ST, op.STX) and register == (
            insn.src if kind == op.LDX else insn.dst
        ):
            return insn
        if insn.dst == register:
            break
    return None
