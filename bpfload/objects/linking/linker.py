"""Joins objects' sections, symbols and relocations. Data lies where libbpf's linker puts it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from bpfload import text
from bpfload.asm import opcodes as op
from bpfload.errors import FormatError, RelocationError, UsageError, within
from bpfload.formats.elf import file as elf_file
from bpfload.formats.elf.file import ElfFile, Relocation, Section, Symbol
from bpfload.objects.linking.inputs import SINGLE_SECTIONS, LinkInput, resolve_globals
from bpfload.objects.linking.types import TypeLinker
from bpfload.objects.listing.unit import (
    R_BPF_64_ABS64,
    Assembled,
    AssembledSection,
    AssembledSymbol,
)
from bpfload.objects.reader import open_object
from bpfload.objects.source import is_script, object_bytes
from bpfload.objects.spec import MAX_DATA_SIZE

MAX_ALIGNMENT = 1 << 16
_REBUILD = "rebuild the object"
_IMMEDIATE = 4  # its offset in an instruction


def link(sources: Sequence[str | os.PathLike[str] | bytes], *, arch: str | None = None) -> bytes:
    """Link objects into one, and give its bytes. Each is a `.o` or its bytes, a `.s`, or a `.c`.

    C is compiled for `arch`, by default this machine's.
    """
    if isinstance(sources, str | bytes | os.PathLike) or not sources:
        raise UsageError("link takes a list of objects", remedy='link(["a.o", "b.o"])')
    inputs = []
    for number, source in enumerate(sources, 1):
        name = f"<object {number}>" if isinstance(source, bytes) else os.fspath(source)
        if is_script(name):
            cause = "a script has no instructions until its probes have been found"
            raise UsageError(f"cannot link {name}", cause, "import one script in the other")
        data = source if isinstance(source, bytes) else object_bytes(name, arch)
        with within(name):
            inputs.append(LinkInput(open_object(data, name)))
    return _Linker(inputs).link()


class _Linker:
    def __init__(self, inputs: Sequence[LinkInput]) -> None:
        self._inputs, self._chosen = inputs, resolve_globals(inputs)
        self._out = Assembled(inputs[0].elf.byte_order)
        self._origins: dict[str, str] = {}  # the first object that has each section

    def link(self) -> bytes:
        out = self._out
        for owner in self._inputs:
            with within(owner.path):
                self._add_sections(owner)
        for name, (owner, symbol) in self._chosen.items():
            with within(owner.path):
                out.symbols[name] = self._symbol(owner, symbol)
        for owner in self._inputs:
            with within(owner.path):
                self._add_references(owner)
        self._drop_overridden_sections()
        types = TypeLinker(self._chosen, {name: s.size for name, s in out.sections.items()})
        for owner in self._inputs:
            if owner.btf:
                with within(owner.path):
                    types.add(owner, owner.btf)
        if any(owner.btf for owner in self._inputs):
            for name, data in types.sections(out.byte_order).items():
                out.sections[name] = AssembledSection(name, data=bytearray(data))
        return out.to_elf()

    def _add_sections(self, owner: LinkInput) -> None:
        elf = owner.elf
        if elf.byte_order != self._out.byte_order:
            cause = f"it is {elf.byte_order}-endian, and {self._inputs[0].path} is not"
            raise FormatError("cannot link it", cause, "compile all with one -target")
        for section in filter(_is_linked, elf.sections):
            is_new = section.name not in self._out.sections
            self._origins.setdefault(section.name, owner.path)
            joined = self._out.sections.setdefault(
                section.name, AssembledSection(section.name, section.flags, True, alignment=1)
            )
            if section.name in SINGLE_SECTIONS and not is_new:
                self._check_same(joined, elf.contents(section))
            else:
                owner.starts[section.number] = self._append(joined, elf, section)

    def _check_same(self, joined: AssembledSection, data: bytes) -> None:
        if joined.data.rstrip(b"\0") != data.rstrip(b"\0"):
            show = text.c_string if joined.name == "license" else bytes.hex
            origin, first = self._origins[joined.name], show(bytes(joined.data))
            cause = f"it is {show(data)!r} here, and {first!r} in {origin}"
            what = f"the objects differ in their {joined.name}"
            raise RelocationError(what, cause, "give all the same, or keep only one")

    def _append(self, joined: AssembledSection, elf: ElfFile, section: Section) -> int:
        if (joined.flags ^ section.flags) & elf_file.SHF_EXECINSTR:
            cause = f"it holds code here or in {self._origins[joined.name]}, and data in the other"
            raise RelocationError(f"cannot join section {joined.name!r}", cause, "rename one")
        if section.alignment > MAX_ALIGNMENT:
            what = f"section {section.name!r} is aligned to {section.alignment} bytes"
            raise FormatError(what, f"the limit is {MAX_ALIGNMENT}", _REBUILD)
        joined.alignment = max(joined.alignment, section.alignment, op.SLOT * joined.is_code)
        start = joined.size + -joined.size % joined.alignment
        if start + section.size > MAX_DATA_SIZE:
            what = f"section {joined.name} would have {start + section.size} bytes"
            raise FormatError(what, f"the limit is {MAX_DATA_SIZE}", "a map, for data this large")
        if section.type != "SHT_NOBITS":
            joined.zero_filled = False
        if not joined.zero_filled:
            joined.data += bytes(start - len(joined.data))
            joined.data += elf.contents(section).ljust(section.size, b"\0")
        joined.reserved = start + section.size
        return start

    def _symbol(self, owner: LinkInput, symbol: Symbol) -> AssembledSymbol:
        name, offset, size, kind, binding, visibility, number = symbol
        if number == elf_file.SHN_UNDEF:
            return AssembledSymbol(name, binding=binding, visibility=visibility)
        section, start = self._place(owner, number)
        if offset > owner.elf.sections[number].size:
            raise FormatError(f"{name} lies outside section {section.name!r}", remedy=_REBUILD)
        return AssembledSymbol(name, section, start + offset, size, kind, binding, visibility)

    def _place(self, owner: LinkInput, number: int) -> tuple[AssembledSection, int]:
        section = owner.elf.section_at(number)
        if not _is_linked(section):
            what = f"section {section.name!r} is referred to, and holds neither code nor data"
            raise FormatError(what, remedy=_REBUILD)
        return self._out.sections[section.name], owner.starts.get(number, 0)

    def _add_references(self, owner: LinkInput) -> None:
        elf, symbols = owner.elf, owner.elf.symbols()
        for index, symbol in enumerate(symbols):
            is_own = symbol.binding == elf_file.STB_LOCAL and symbol.section in owner.starts
            if is_own and symbol.type in (elf_file.STT_FUNC, elf_file.STT_OBJECT):
                # Statics may share a name, and no global's has a NUL.
                key = f"\0{self._inputs.index(owner)} {index}"
                self._out.symbols[key] = self._symbol(owner, symbol)
        for number, start in owner.starts.items():
            section = elf.sections[number]
            joined = self._out.sections[section.name]
            for patch in elf.relocations(section):
                if owner.is_overridden(number, patch.offset):
                    continue
                width = op.SLOT if joined.is_code or patch.type == R_BPF_64_ABS64 else 4
                if patch.symbol >= len(symbols) or patch.offset + width > len(
                    elf.contents(section)
                ):
                    what = f"the relocation at {patch.offset:#x} of {section.name!r} is damaged"
                    raise FormatError(what, remedy=_REBUILD)
                target, addend = self._target(owner, patch)
                self._add_to(joined, start + patch.offset, width, patch.addend + addend)
                joined.relocations.append((start + patch.offset, patch.type, target))

    def _target(
        self, owner: LinkInput, patch: Relocation
    ) -> tuple[AssembledSymbol | AssembledSection, int]:
        """What a relocation names in the output, and how far beyond that it now points."""
        symbol = owner.elf.symbols()[patch.symbol]
        if symbol.binding != elf_file.STB_LOCAL:
            return self._out.symbols[symbol.name], 0
        if static := self._out.symbols.get(f"\0{self._inputs.index(owner)} {patch.symbol}"):
            return static, 0
        section, start = self._place(owner, symbol.section)
        return section, start + symbol.value

    def _add_to(self, section: AssembledSection, at: int, width: int, addend: int) -> None:
        """BPF keeps an addend in the patched word. That of a call counts instructions."""
        if section.is_code:
            addend //= op.SLOT if section.data[at] == op.JMP | op.CALL else 1
            at, width = at + _IMMEDIATE, 4
        order = self._out.byte_order
        value = int.from_bytes(section.data[at : at + width], order) + addend
        section.data[at : at + width] = (value % (1 << 8 * width)).to_bytes(width, order)

    def _drop_overridden_sections(self) -> None:
        """A weak program's section is left with no function, if the strong one names another."""
        out = self._out
        used = {symbol.section for symbol in out.symbols.values()} | out.relocation_targets()
        out.sections = {n: s for n, s in out.sections.items() if s in used or not s.is_code}


def _is_linked(section: Section) -> bool:
    """DWARF is left out, as no loader reads it."""
    is_content = section.type in ("SHT_PROGBITS", "SHT_NOBITS")
    return is_content and not section.name.startswith((".debug_", ".BTF", ".eh_frame"))
