"""Writes an ELF object as a listing that assembles to the same code and data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from bpfload import text
from bpfload.asm import opcodes as op
from bpfload.asm.encoding import decode, positions, signed
from bpfload.asm.insn import Function, Insn, SourceLine
from bpfload.asm.printer import format_insn, helper_name
from bpfload.asm.refs import CoreRef
from bpfload.asm.table import form_of
from bpfload.errors import FormatError, within
from bpfload.formats.btf.table import Btf
from bpfload.formats.elf import file as elf
from bpfload.formats.elf.file import ElfFile, Relocation, Section, Symbol
from bpfload.formats.elf.headers import EM_BPF
from bpfload.objects.btf_ext import CORE_OMITTED, instruction_offsets
from bpfload.objects.listing.assembler import SECTION_FLAGS
from bpfload.objects.listing.tokens import NAME, REGISTER, quote
from bpfload.objects.listing.unit import R_BPF_64_ABS64

_BINDINGS = {elf.STB_GLOBAL: ".globl", elf.STB_WEAK: ".weak"}
_TYPES = {elf.STT_FUNC: "@function", elf.STT_OBJECT: "@object"}
_ROW = 32


def disassemble_file(
    file: ElfFile, *, btf: bool = False, functions: Mapping[str, Function] = {}
) -> Iterator[str]:
    """The lines of the listing. `functions` lend their source lines, as comments."""
    if file.machine != EM_BPF:
        cause = f"its ELF machine is {file.machine}, not {EM_BPF}"
        raise FormatError("this is not a BPF object", cause, "compile with clang -target bpf")
    sections = [
        section
        for section in file.sections
        if section.type in ("SHT_PROGBITS", "SHT_NOBITS")
        and (section.size and section.flags & elf.SHF_ALLOC and section.name[:4] != ".BTF")
    ]
    sections += [s for s in file.sections if btf and s.name in (".BTF", ".BTF.ext")]
    return _Disassembler(file, sections, functions).lines()


class _Disassembler:
    def __init__(
        self, file: ElfFile, sections: Sequence[Section], functions: Mapping[str, Function]
    ) -> None:
        self._file, self._sections, self._functions = file, sections, functions
        self._symbols = file.symbols()
        self._labels: dict[int, dict[int, list[Symbol]]] = {s.number: {} for s in sections}
        self._taken: set[str] = set()
        self._names: dict[Symbol, str] = {}
        self._starts: dict[int, set[int]] = {}  # the offsets of each code section's instructions
        self._sizes: dict[Symbol, str] = {}  # of functions, as the distance between two labels
        self._is_editable = any(section.name == ".BTF" for section in sections)
        for symbol in sorted(self._symbols, key=lambda symbol: not symbol.binding):
            if symbol.name and symbol.type not in (elf.STT_SECTION, elf.STT_FILE):
                self._add(symbol)

    def lines(self) -> Iterator[str]:
        # Every reference is named first, since one may add a label to any section.
        bodies = []
        for section in self._sections:
            with within(f"section {text.printable(section.name)}"):
                is_code = section.flags & elf.SHF_EXECINSTR
                read = self._records if section.name == ".BTF.ext" else self._pointers
                bodies.append(self._code(section) if is_code else read(section))
        for symbol, name in self._names.items():
            if symbol.section == elf.SHN_UNDEF:
                yield f"    {_BINDINGS.get(symbol.binding, '.globl')} {name}"
        for section, body in zip(self._sections, bodies, strict=True):
            flags = "".join(letter for letter, bit in SECTION_FLAGS.items() if section.flags & bit)
            kind = section.type.removeprefix("SHT_").lower()
            yield f'    .section {quote(text.encode(section.name))},"{flags}",@{kind}'
            yield from self._section(section, body)
            yield ""
        is_omitted = self._file.section(".BTF.ext") not in self._sections
        insns = (insn for function in self._functions.values() for insn in function.insns)
        if is_omitted and any(isinstance(insn.ref, CoreRef) for insn in insns):
            yield f'    .section "{CORE_OMITTED}","",@progbits; .byte 0  # --btf keeps CO-RE'

    def _section(self, section: Section, body: Mapping[int, tuple[int, str]]) -> Iterator[str]:
        """`body` has the size and text of what starts at an offset; the rest is plain data."""
        data, labels, done = self._file.contents(section), self._labels[section.number], 0
        for offset in sorted({*labels, *body, section.size}):
            if done <= offset <= section.size:
                yield from _data(data[done:offset], offset - done)
                for symbol in labels.get(offset, ()):
                    yield from self._heading(symbol)
                size, line = body.get(offset, (0, ""))
                yield from line.splitlines()
                done = offset + size

    def _heading(self, symbol: Symbol) -> Iterator[str]:
        name = self._names[symbol]
        if symbol.binding in _BINDINGS:
            yield f"    {_BINDINGS[symbol.binding]} {name}"
        if symbol.visibility == elf.STV_HIDDEN:
            yield f"    .hidden {name}"
        if symbol.type in _TYPES:
            size = self._sizes.get(symbol, symbol.size)
            yield f"    .type {name},{_TYPES[symbol.type]}; .size {name}, {size}"
        yield f"{name}:"

    def _code(self, section: Section) -> dict[int, tuple[int, str]]:
        insns = decode(self._file.contents(section), self._file.byte_order)
        offsets = [op.SLOT * slot for slot in positions(insns)]
        starts, sources = set(offsets), self._sources(section)
        self._starts[section.number] = starts
        for symbol in [s for symbols in self._labels[section.number].values() for s in symbols]:
            if (
                self._is_editable
                and symbol.type == elf.STT_FUNC
                and symbol.value + symbol.size in starts
            ):
                end = self._label(section.number, symbol.value + symbol.size, local=False)
                self._sizes[symbol] = f"{end} - {self._names[symbol]}"
        relocations = {found.offset: found for found in self._file.relocations(section)}
        body = {}
        for offset, insn in zip(offsets, insns, strict=False):
            target, comment = "", ""
            if offset in relocations and (insn.is_call or insn.opcode == op.LOAD_WIDE):
                addend = (insn.imm + 1) * op.SLOT if insn.is_call else signed(insn.imm, 64)
                target = self._target(relocations[offset], addend)
            elif (goal := goal_of(insn, offset)) is not None and goal in starts:
                target = self._label(section.number, goal, local=insn.is_call)
            elif insn.is_call and not insn.src and not insn.offset:
                target, comment = str(insn.imm), helper_name(insn.imm)
            line = format_insn(insn, target, self._file.byte_order)
            line = f"    {line:<34} # {comment}" if comment else f"    {line}"
            if source := sources.get(offset):
                said = f"{source.place}  {source.text.strip()}"
                line = f"    # {text.printable(said.expandtabs(1))}\n{line}"
            body[offset] = (op.SLOT * insn.slots, line)
        return body

    def _sources(self, section: Section) -> dict[int, SourceLine]:
        sources, last = {}, None
        for symbols in self._labels[section.number].values():
            for symbol in symbols:
                insns = self._functions[symbol.name].insns if symbol.name in self._functions else ()
                for slot, insn in zip(positions(insns), insns, strict=False):
                    if insn.source and insn.source.line and insn.source[:2] != last:
                        sources[symbol.value + op.SLOT * slot], last = insn.source, insn.source[:2]
        return sources

    def _pointers(self, section: Section) -> dict[int, tuple[int, str]]:
        data, body = self._file.contents(section), {}
        for found in self._file.relocations(section) if section.flags & elf.SHF_ALLOC else ():
            size, directive = (8, ".quad") if found.type in (1, R_BPF_64_ABS64) else (4, ".long")
            addend = int.from_bytes(data[found.offset : found.offset + size], self._file.byte_order)
            body[found.offset] = (size, f"    {directive} {self._target(found, addend)}")
        return body

    def _records(self, section: Section) -> dict[int, tuple[int, str]]:
        """Write each instruction's offset by a label, so that its records follow it in an edit."""
        body, types = {}, self._file.section(".BTF")
        with suppress(FormatError):  # what cannot be read stays bytes
            btf = Btf(self._file.contents(types) if types else b"")
            for place, name, offset, is_core in instruction_offsets(
                self._file.contents(section), btf
            ):
                code = self._file.section(name)
                if code and offset in self._starts.get(code.number, ()):
                    own = Symbol(f".Lcore_{place}", offset, 0, 0, 0, 0, code.number)
                    start = self._label(code.number, 0, local=False)
                    label = (
                        self._add(own) if is_core else self._label(code.number, offset, local=False)
                    )
                    body[place] = (4, f"    .long {label} - {start}")
        return body

    def _target(self, relocation: Relocation, addend: int) -> str:
        if relocation.symbol >= len(self._symbols):
            raise FormatError(f"a relocation names symbol {relocation.symbol}", "there is none")
        symbol = self._symbols[relocation.symbol]
        if symbol.type == elf.STT_SECTION and symbol.section in self._labels:
            return self._label(symbol.section, addend, local=True)
        if symbol not in self._names:
            raise FormatError(f"the relocation at {relocation.offset} names a symbol with no name")
        return self._names[symbol] + (f" {'-+'[addend > 0]} {abs(addend)}" if addend else "")

    def _label(self, section: int, offset: int, *, local: bool) -> str:
        """A name for a place. A global name would be relocated, which `local` rules out."""
        for symbol in self._labels[section].get(offset, ()):
            if not (local and symbol.binding):
                return self._names[symbol]
        return self._add(Symbol(f".L{section}_{offset}", offset, 0, 0, 0, 0, section))

    def _add(self, symbol: Symbol) -> str:
        name = symbol.name
        while name in self._taken:
            name += f".{len(self._taken)}"
        self._taken.add(name)
        plain = NAME.fullmatch(name) and not REGISTER.fullmatch(name) and name not in ("pc", "s")
        self._names[symbol] = name if plain else quote(text.encode(name))
        if symbol.section in self._labels:
            self._labels[symbol.section].setdefault(symbol.value, []).append(symbol)
        return self._names[symbol]


def goal_of(insn: Insn, offset: int) -> int | None:
    """Where a jump, or a call with no relocation, leads."""
    form = form_of(insn)
    if form is None or "jump}" not in form.syntax:
        return None
    return offset + op.SLOT * (1 + (insn.imm if "{long_jump}" in form.syntax else insn.offset))


def _data(data: bytes, size: int) -> Iterator[str]:
    if not data.strip(b"\0"):
        yield from [f"    .zero {size}"] * bool(size)
    elif data.endswith(b"\0") and b"\0" not in data[:-1] and data.isascii():
        yield f"    .asciz {quote(data[:-1])}"
    else:
        yield from (f"    .ascii {quote(data[at : at + _ROW])}" for at in range(0, size, _ROW))
