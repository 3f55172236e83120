"""A program, library, kernel or module, with the debug info that belongs to it."""

from __future__ import annotations

import mmap
from bisect import bisect_right
from functools import cached_property
from typing import TYPE_CHECKING

from bpfload.errors import UnsupportedError
from bpfload.formats.abi import arch
from bpfload.formats.dwarf import debugfile
from bpfload.formats.dwarf.cfi import FrameTable
from bpfload.formats.dwarf.cursor import Data, damaged
from bpfload.formats.elf import gopclntab
from bpfload.formats.elf.file import SHF_ALLOC, SHF_EXECINSTR, ElfFile, Section
from bpfload.formats.elf.symtab import SymbolTable

if TYPE_CHECKING:
    from bpfload.formats.dwarf.index import DebugInfo
    from bpfload.formats.elf.go_types import GoTypes

# A module's sections have no addresses yet. They get some from here up, as 0 means "discarded".
_FIRST_ADDRESS = 0x10_0000
# For each machine, the relocations that debug sections use: size, and whether it is relative.
_RELOCATIONS = {
    "x86_64": {1: (8, False), 2: (4, True), 10: (4, False), 11: (4, False), 24: (8, True)},
    "arm64": {257: (8, False), 258: (4, False), 260: (8, True), 261: (4, True)},
}


class Image:
    def __init__(self, elf: ElfFile, root: str = "", debug: ElfFile | None = None) -> None:
        self.elf, self.root = elf, root
        self.arch = arch.by_machine(elf.machine)
        if not elf.is_64_bit or elf.byte_order != "little":
            raise UnsupportedError(f"cannot probe {elf.path}", "it is not 64-bit and little-endian")
        self.is_relocatable = elf.type == "ET_REL"
        self.debug = debug or (
            elf if debugfile.has_dwarf(elf) else debugfile.find_debug_file(elf, root)
        )
        self._files = [elf] if self.debug in (None, elf) else [elf, self.debug or elf]

    @cached_property
    def symbols(self) -> SymbolTable:
        if self.is_relocatable:
            return SymbolTable([self.elf], self._section_address)
        return SymbolTable(self._files)

    @cached_property
    def frames(self) -> FrameTable:
        return FrameTable(*self._files, relocated=self._relocated if self.is_relocatable else None)

    @cached_property
    def go_table(self) -> gopclntab.GoTable | None:
        return gopclntab.find_table(self.elf)

    @cached_property
    def info(self) -> DebugInfo | None:
        if not self.debug or not debugfile.has_dwarf(self.debug):
            return None
        from bpfload.formats.dwarf.index import DebugInfo
        from bpfload.formats.dwarf.split import SplitFiles
        from bpfload.formats.dwarf.units import Dwarf

        def dwarf_of(elf: ElfFile) -> Dwarf:
            return Dwarf(lambda name: self._relocated(elf, f".debug_{name}")[0])

        dwarf = dwarf_of(self.debug)
        if supplement := debugfile.find_supplement(self.debug, self.root):
            dwarf.supplement = dwarf_of(supplement)
        split = SplitFiles([elf.path for elf in self._files], self.root)
        identity = self.debug.build_id
        key = identity.hex()[:128] if identity else None
        return DebugInfo(dwarf, split, key, self._release, lambda: self._go_types)

    @cached_property
    def _go_types(self) -> GoTypes | None:
        from bpfload.formats.elf.go_types import find_types

        return find_types(self.go_table, self.symbols)

    def why_no_debug_info(self) -> str:
        """Why some code here is not described."""
        if self.info and self.info.missing_parts:
            parts = ", ".join(self.info.missing_parts[:3])
            return f"split debug info is missing, or from another build: {parts}"
        if self.info:
            return "the debug info does not describe that function"
        for other, _ in debugfile.linked_files(self.elf, self.root):
            return f"{other.path} is from another build: its build id or checksum does not match"
        return f"{self.elf.path} has no debug info"

    def section_of(self, address: int) -> Section | None:
        at = bisect_right(self._starts, address) - 1
        section = self._loaded[at] if at >= 0 else None
        return section if section and address < section.address + section.size else None

    def loaded_section(self, name: str) -> Section | None:
        return next((section for section in self._loaded if section.name == name), None)

    def is_code(self, address: int) -> bool:
        section = self.section_of(address)
        return section is not None and bool(section.flags & SHF_EXECINSTR)

    def read(self, start: int, end: int) -> bytes:
        """What the file holds at these addresses. A debug file alone holds nothing."""
        section = self.section_of(start)
        if section is None or section.type == "SHT_NOBITS":
            return b""
        shift = section.offset - section.address
        return self.elf.data[start + shift : min(end, section.address + section.size) + shift]

    def stated(self, address: int) -> int:
        """An address as the file states it: in a module, the offset in its section."""
        section = self.section_of(address) if self.is_relocatable else None
        return address - section.address if section else address

    @cached_property
    def _loaded(self) -> list[Section]:
        sections = [s for s in self.elf.sections if s.flags & SHF_ALLOC and s.size]
        if self.is_relocatable:
            address = _FIRST_ADDRESS
            for at, section in enumerate(sections):
                sections[at] = section._replace(address=address)
                address += (section.size | 0xFFF) + 1
        # Thread-local .tbss takes no room, so it overlaps whatever follows.
        return sorted((s for s in sections if s.name != ".tbss"), key=lambda s: s.address)

    @cached_property
    def _starts(self) -> list[int]:
        return [section.address for section in self._loaded]

    @cached_property
    def _addresses(self) -> dict[int, int]:
        return {section.number: section.address for section in self._loaded}

    def _section_address(self, number: int) -> int:
        return self._addresses.get(number, 0)

    def _relocated(self, elf: ElfFile, name: str) -> tuple[Data, int]:
        """A section's contents with their addresses filled in, and its own address."""
        data, sections = debugfile.section_data(elf, name), debugfile.debug_sections(elf, name)
        if elf.type != "ET_REL" or not sections:
            return data, 0
        if len(sections) > 1:
            raise UnsupportedError(
                f"{elf.path} has several {name} sections", remedy="link it first"
            )
        patched, address = bytearray(data), self._section_address(sections[0].number)
        values = [symbol.value + self._section_address(symbol.section) for symbol in elf.symbols()]
        kinds = _RELOCATIONS[self.arch.name]
        for offset, kind, symbol, addend in elf.relocations(sections[0]):
            size, is_relative = kinds.get(kind, (0, False))
            if symbol >= len(values) or offset + size > len(patched):
                raise damaged(f"a relocation of {name} leads nowhere")
            value = values[symbol] + addend - (address + offset if is_relative else 0)
            patched[offset : offset + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
        return bytes(patched), address

    def _release(self) -> None:
        if self.debug and isinstance(self.debug.data, mmap.mmap):
            self.debug.data.madvise(mmap.MADV_DONTNEED)
