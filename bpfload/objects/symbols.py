"""Where an object's functions start, and what the pointers in its data lead to."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload.errors import FormatError
from bpfload.formats.elf import file as elf_file
from bpfload.formats.elf.file import ElfFile, Relocation, Section, Symbol
from bpfload.objects.data import unused_name

# By a section's number and an offset in it. Linked objects may repeat a static's name.
NamesByPlace = Mapping[tuple[int, int], str]


def code_sections(elf: ElfFile) -> list[Section]:
    return [s for s in elf.sections if s.flags & elf_file.SHF_EXECINSTR and s.size]


def entry_points(elf: ElfFile) -> dict[int, dict[int, Symbol]]:
    """For each code section, the function at each offset, with a size and a name of its own."""
    sections = code_sections(elf)
    entries: dict[int, dict[int, Symbol]] = {section.number: {} for section in sections}
    taken: set[str] = set()
    # Globals come first, so that they keep their names where linked objects repeat a static's.
    for symbol in sorted(elf.symbols(), key=lambda s: s.binding == elf_file.STB_LOCAL):
        # Assembly often leaves out .type.
        untyped = symbol.type == elf_file.STT_NOTYPE and symbol.binding != elf_file.STB_LOCAL
        if symbol.section in entries and (symbol.type == elf_file.STT_FUNC or untyped):
            name = unused_name(symbol.name, taken)
            taken.add(name)
            entries[symbol.section].setdefault(symbol.value, symbol._replace(name=name))
    for section in sections:
        found = entries[section.number]
        if not found:
            cause = "the object has been stripped of its symbols"
            remedy = "rebuild it, and strip it only with llvm-strip -g"
            raise FormatError(f"section {section.name!r} has no function", cause, remedy)
        starts = sorted(found)
        ends = [*starts[1:], section.size]
        entries[section.number] = {
            start: found[start]._replace(size=min(found[start].size or end, end - start))
            for start, end in zip(starts, ends, strict=True)
        }
    return entries


def function_names(elf: ElfFile) -> dict[tuple[int, int], str]:
    sections = entry_points(elf).items()
    return {(number, at): each.name for number, found in sections for at, each in found.items()}


def name_pointed_to(elf: ElfFile, data: bytes, relocation: Relocation, names: NamesByPlace) -> str:
    """`data` holds the pointer. What is static may be given as a place in its section."""
    symbols = elf.symbols()
    if relocation.symbol >= len(symbols):
        what = f"the relocation at {relocation.offset:#x} is damaged"
        raise FormatError(what, remedy="rebuild the object")
    symbol = symbols[relocation.symbol]
    addend = int.from_bytes(data[relocation.offset : relocation.offset + 8], elf.byte_order)
    place = symbol.section, symbol.value + addend + relocation.addend
    return names.get(place) or symbol.name or elf.section_at(symbol.section).name
