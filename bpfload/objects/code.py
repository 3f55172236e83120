"""Cuts code sections into functions, and turns their relocations into symbolic references."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import decode, label_jumps, positions, signed
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import ExternRef, FunctionRef, MapRef, MapValueRef, Poison, Ref
from bpfload.errors import FormatError, RelocationError, within
from bpfload.formats.elf import file as elf_file
from bpfload.formats.elf.file import ElfFile, Relocation, Section, Symbol
from bpfload.objects.btf_ext import SectionInfo
from bpfload.objects.data import ARENA_DATA, holders
from bpfload.objects.maps import Definitions
from bpfload.objects.spec import VariableSpec
from bpfload.objects.symbols import code_sections, entry_points

MAX_FUNCTION_SLOTS = 1_000_000  # the kernel's limit for a whole program
_CALL = op.JMP | op.CALL
_REBUILD = "rebuild the object"


class CodeReader:
    def __init__(
        self,
        elf: ElfFile,
        info: Mapping[str, SectionInfo],
        maps: Definitions,
        variables: Mapping[str, VariableSpec],
    ) -> None:
        self._elf, self._info, self._maps = elf, info, maps
        self._holders = holders(elf, maps.values())
        self._variables = {(v.map, v.offset): v.name for v in variables.values()}
        self._sections = code_sections(elf)
        self._entries = entry_points(elf)

    def functions(self) -> dict[str, Function]:
        functions = {}
        for section in self._sections:
            code = self._elf.contents(section)
            patches = {patch.offset: patch for patch in self._elf.relocations(section)}
            for symbol in self._entries[section.number].values():
                with within(f"function {symbol.name}"):
                    functions[symbol.name] = self._function(section, code, patches, symbol)
        return functions

    def _function(
        self, section: Section, code: bytes, patches: Mapping[int, Relocation], symbol: Symbol
    ) -> Function:
        start, end = symbol.value, symbol.value + symbol.size
        if not start < end <= len(code) or start % op.SLOT:
            raise FormatError(f"it does not lie inside section {section.name!r}", remedy=_REBUILD)
        if symbol.size > MAX_FUNCTION_SLOTS * op.SLOT:
            raise FormatError(f"it has more than the kernel's {MAX_FUNCTION_SLOTS} instructions")
        insns = decode(code[start:end], self._elf.byte_order)
        types, lines, core = self._info.get(section.name) or SectionInfo()
        for index, slot in enumerate(positions(insns)[:-1]):
            at, insn = start + op.SLOT * slot, insns[index]
            ref: Ref | None = core.get(at)
            if at in patches:
                ref = self._relocate(insn, patches[at])
            elif insn.opcode == _CALL and insn.src == op.PSEUDO_CALL:
                # A call within one section has no relocation, yet its callee may move.
                ref = self._callee(section.number, at + op.SLOT * (insn.imm + 1))
            if ref or at in lines:
                insns[index] = Insn(*insn[:5], ref, (), lines.get(at))
        is_global = (
            symbol.binding != elf_file.STB_LOCAL and symbol.visibility == elf_file.STV_DEFAULT
        )
        body = tuple(label_jumps(insns))
        return Function(symbol.name, body, types.get(start, 0), section.name, is_global)

    def _relocate(self, insn: Insn, patch: Relocation) -> Ref:
        symbols = self._elf.symbols()
        if patch.symbol >= len(symbols) or insn.opcode not in (_CALL, op.LOAD_WIDE):
            cause = "it needs a symbol, and a call or a 64-bit load to patch"
            raise FormatError(f"the relocation at {patch.offset:#x} is damaged", cause, _REBUILD)
        symbol = symbols[patch.symbol]
        addend = patch.addend + (op.SLOT * (insn.imm + 1) if insn.is_call else signed(insn.imm, 32))
        if symbol.section == elf_file.SHN_UNDEF:
            return ExternRef(symbol.name, 0 if insn.is_call else addend)
        if symbol.section >= elf_file.SHN_LORESERVE:
            remedy = "give it an initial value, or compile with -fno-common"
            return Poison(f"{symbol.name} lies in no section", "", remedy)
        offset = symbol.value + addend
        if insn.is_call or symbol.section in self._entries:
            return self._callee(symbol.section, offset)
        if definition := self._maps.get((symbol.section, offset)):
            return MapRef(definition.name)
        section = self._elf.section_at(symbol.section)
        if (holder := self._holders.get(section)) and 0 <= offset <= section.size:
            name = symbol.name if symbol.type == elf_file.STT_OBJECT else ""
            name = self._variables.get((holder, offset), name)
            return MapValueRef(holder, offset, name)
        # Only a program that reaches this function is refused.
        if section.name == ARENA_DATA and not holder:
            return Poison(
                f"{symbol.name or 'a static variable'} has no arena to lie in",
                "an object with __arena variables needs exactly one",
                'a map of type BPF_MAP_TYPE_ARENA, in SEC(".maps")',
            )
        return Poison(
            f"cannot take the address of {symbol.name or 'a static variable'}",
            f"offset {offset} of section {section.name!r} is neither a map nor a variable",
            "put variables in a section named .data*, .rodata* or .bss*",
        )

    def _callee(self, section: int, offset: int) -> FunctionRef:
        if symbol := self._entries.get(section, {}).get(offset):
            return FunctionRef(symbol.name)
        raise RelocationError(
            f"it calls offset {offset} of section {self._elf.section_at(section).name!r}",
            "no function symbol starts there, so the object is stripped or damaged",
            "rebuild it, and strip it only with llvm-strip -g",
        )
