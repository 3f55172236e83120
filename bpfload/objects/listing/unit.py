"""An assembled listing or linked objects, and the relocatable ELF file that holds it."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from bpfload import text
from bpfload.asm.encoding import ByteOrder
from bpfload.formats.elf import file as elf
from bpfload.formats.elf.headers import EM_BPF

R_BPF_64_64, R_BPF_64_ABS64, R_BPF_64_ABS32, R_BPF_64_32 = 1, 2, 3, 10
_PROGBITS, _SYMTAB, _STRTAB, _NOBITS, _REL = 1, 2, 3, 8, 9
_HEADER_SIZE = _SECTION_HEADER_SIZE = 64


@dataclass(eq=False)
class AssembledSection:
    name: str
    flags: int = 0
    zero_filled: bool = False
    data: bytearray = field(default_factory=bytearray)
    relocations: list[tuple[int, int, AssembledSymbol | AssembledSection]] = field(
        default_factory=list
    )
    alignment: int = 8
    reserved: int = 0  # a zero-filled section may have a size without data

    @property
    def size(self) -> int:
        return max(len(self.data), self.reserved)

    @property
    def is_code(self) -> bool:
        return bool(self.flags & elf.SHF_EXECINSTR)


@dataclass(eq=False)
class AssembledSymbol:
    name: str
    section: AssembledSection | None = None
    offset: int = 0
    size: int | None = None
    type: int = elf.STT_NOTYPE
    binding: int = elf.STB_LOCAL
    visibility: int = elf.STV_DEFAULT


@dataclass
class Assembled:
    byte_order: ByteOrder = "little"
    sections: dict[str, AssembledSection] = field(default_factory=dict)
    symbols: dict[str, AssembledSymbol] = field(default_factory=dict)

    def relocation_targets(self) -> set[AssembledSymbol | AssembledSection | None]:
        return {target for s in self.sections.values() for _, _, target in s.relocations}

    def to_elf(self) -> bytes:
        order = "<" if self.byte_order == "little" else ">"
        strings = bytearray(b"\0")

        def string(name: str) -> int:
            start = len(strings)
            strings.extend(text.encode(name) + b"\0")
            return start

        named = {symbol.section for symbol in self.symbols.values()} | self.relocation_targets()
        sections = [s for s in self.sections.values() if s.size or s in named]
        numbers = {section: number for number, section in enumerate(sections, 1)}
        kept = [s for s in self.symbols.values() if s.type or s.binding or s.name[:2] != ".L"]
        entries: list[AssembledSection | AssembledSymbol] = [
            *sections,
            *sorted(kept, key=lambda s: bool(s.binding)),
        ]
        indexes = {entry: index for index, entry in enumerate(entries, 1)}
        symtab = bytearray(24)
        for entry in entries:
            if isinstance(entry, AssembledSection):
                row = (0, elf.STT_SECTION, 0, numbers[entry], 0, 0)
            else:
                home = numbers[entry.section] if entry.section else elf.SHN_UNDEF
                info, size = entry.binding << 4 | entry.type, entry.size or 0
                row = (string(entry.name), info, entry.visibility, home, entry.offset, size)
            symtab += struct.pack(order + "IBBHQQ", *row)

        body, headers = bytearray(_HEADER_SIZE), bytearray(_SECTION_HEADER_SIZE)

        def add(section: AssembledSection, kind: int, links: tuple[int, ...] = (0,) * 3) -> None:
            link, info, entry_size = links
            head = (string(section.name), kind, section.flags, 0, len(body))
            row = (*head, section.size, link, info, section.alignment, entry_size)
            headers.extend(struct.pack(order + "IIQQQQIIQQ", *row))
            if kind != _NOBITS:
                body.extend(section.data + bytes(-section.size % 8))

        for section in sections:
            add(section, _NOBITS if section.zero_filled else _PROGBITS)
        patched = [section for section in sections if section.relocations]
        symtab_number = len(sections) + len(patched) + 1
        for section in patched:
            table = bytearray()
            for offset, kind, target in section.relocations:
                table += struct.pack(order + "QQ", offset, indexes[target] << 32 | kind)
            links = (symtab_number, numbers[section], 16)
            add(AssembledSection(".rel" + section.name, data=table), _REL, links)
        first_global = 1 + len(sections) + sum(not symbol.binding for symbol in kept)
        add(
            AssembledSection(".symtab", data=symtab), _SYMTAB, (symtab_number + 1, first_global, 24)
        )
        add(AssembledSection(".strtab", data=strings), _STRTAB)

        identity = elf.MAGIC + bytes([2, 1 if order == "<" else 2, 1])
        struct.pack_into(
            order + "16sHHIQQQIHHHHHH", body, 0, identity, 1, EM_BPF, 1, 0, 0, len(body), 0,
            _HEADER_SIZE, 0, 0, _SECTION_HEADER_SIZE, symtab_number + 2, symtab_number + 1,
        )  # fmt: skip
        return bytes(body + headers)
