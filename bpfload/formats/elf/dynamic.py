"""What the segments tell of a file: its dynamic tags, and the sections that they imply."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from bpfload import text
from bpfload.formats.elf.headers import PF_W, PF_X, SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, Section
from bpfload.formats.elf.segments import ElfSegments

DT_NEEDED, DT_SONAME, DT_RPATH, DT_RUNPATH = 1, 14, 15, 29
_PLTRELSZ, _HASH, _STRTAB, _SYMTAB, _RELA, _RELASZ, _STRSZ, _JMPREL = 2, 4, 5, 6, 7, 8, 10, 23
_GNU_HASH, _VERSYM, _VERDEF = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC
_RELATIVE_POINTER = b"\x01\x1b"  # how every linker starts .eh_frame_hdr
# The first entry of .eh_frame, as the assemblers for x86-64 and arm64 write it.
_FIRST_CIE = re.compile(b"[\x10-\x20]\0{7}\1zR\0(?:\1\x78\x10|[\1\4][\x78\x7c]\x1e)\1\x1b")
_GO_BUILD_INFO = b"\xff Go buildinf:"
_DYNSTR = 1  # its number among the implied sections


def tags(elf: ElfSegments) -> Iterator[tuple[int, int]]:
    """Yields the tag and the value of each entry in PT_DYNAMIC."""
    entry = struct.Struct(elf.order + ("QQ" if elf.is_64_bit else "II"))
    for segment in [s for s in elf.segments if s.type == "PT_DYNAMIC"][:1]:
        data = elf.data[segment.offset : segment.offset + segment.file_size]
        for tag, value in entry.iter_unpack(data[: len(data) - len(data) % entry.size]):
            if not tag:
                return
            yield tag, value


def strings(elf: ElfSegments, *wanted: int) -> list[str]:
    """Returns the text of each entry with one of these tags."""
    table = dict(tags(elf)).get(_STRTAB, 0)
    return [text.c_string(elf.read(table + at, 4096)) for tag, at in tags(elf) if tag in wanted]


def implied_sections(elf: ElfSegments) -> list[Section]:
    """Returns stand-ins for the sections of a program that has lost its section headers.

    Only those made from whole segments have SHF_ALLOC, so that the loaded ones do not overlap.
    """
    sections = [Section(0, "", "SHT_NULL", 0, 0, 0, 0, 0, 0)]

    def add(name: str, kind: str, address: int | None, size: int, flags: int = 0) -> None:
        offset = None if address is None else elf.file_offset(address)
        if address is not None and offset is not None:
            place = address, offset, min(size, len(elf.data) - offset)
            sections.append(Section(len(sections), name, kind, flags, *place, _DYNSTR, 0))

    values, rest = dict(tags(elf)), len(elf.data)
    add(".dynstr", "SHT_STRTAB", values.get(_STRTAB), values.get(_STRSZ, 0))
    if len(sections) > _DYNSTR:
        count, symbol_size = _symbol_count(elf, values), 24 if elf.is_64_bit else 16
        add(".dynsym", "SHT_DYNSYM", values.get(_SYMTAB), count * symbol_size)
        add(".gnu.version", "SHT_GNU_versym", values.get(_VERSYM), count * 2)
        add(".gnu.version_d", "SHT_GNU_verdef", values.get(_VERDEF), min(rest, 1 << 20))
    if _RELA in values or elf.is_64_bit:
        add(".rela.dyn", "SHT_RELA", values.get(_RELA), values.get(_RELASZ, 0))
        add(".rela.plt", "SHT_RELA", values.get(_JMPREL), values.get(_PLTRELSZ, 0))
    frames: int | None = None
    for segment in elf.segments:
        start, size = segment.address, segment.file_size
        if segment.type == "PT_LOAD" and segment.flags & PF_X:
            add(".text", "SHT_PROGBITS", start, size, SHF_ALLOC | SHF_EXECINSTR)
        elif segment.type == "PT_LOAD" and segment.flags & PF_W:
            add(".data", "SHT_PROGBITS", start, size, SHF_ALLOC | SHF_WRITE)
            found = elf.data.find(_GO_BUILD_INFO, segment.offset, segment.offset + size)
            if found >= 0 and found % 16 == 0:
                add(".go.buildinfo", "SHT_PROGBITS", start + found - segment.offset, 32)
        elif segment.type == "PT_LOAD":
            add(".rodata", "SHT_PROGBITS", start, size, SHF_ALLOC)
        elif segment.type == "PT_GNU_EH_FRAME" and elf.read(start, 2) == _RELATIVE_POINTER:
            add(".eh_frame_hdr", "SHT_PROGBITS", start, size)
            distance = int.from_bytes(elf.read(start + 4, 4), elf.byte_order, signed=True)
            frames = start + 4 + distance
    frames = frames or _find_frames(elf)
    if frames:
        add(".eh_frame", "SHT_PROGBITS", frames, _frames_size(elf.read(frames, rest)))
    return sections


def _find_frames(elf: ElfSegments) -> int | None:
    """Returns the address of .eh_frame in a static program, where no segment points to it."""
    for s in reversed(elf.segments):
        is_constant = s.type == "PT_LOAD" and not s.flags & PF_W
        if is_constant and (cie := _FIRST_CIE.search(elf.data, s.offset, s.offset + s.file_size)):
            return s.address + cie.start() - s.offset
    return None


def _frames_size(data: bytes) -> int:
    end = 0
    while length := int.from_bytes(data[end : end + 4], "little"):
        end += 4 + length
    return min(end, len(data))


def _symbol_count(elf: ElfSegments, values: dict[int, int]) -> int:
    """Returns the length of the table of dynamic symbols, which only its hash table tells."""

    def words(address: int, count: int) -> list[int]:
        data = elf.read(address, 4 * count)
        return list(struct.unpack_from(f"{elf.order}{len(data) // 4}I", data))

    if _HASH in values:
        return sum(words(values[_HASH] + 4, 1))
    header = words(values[_GNU_HASH], 3) if _GNU_HASH in values else []
    if len(header) < 3:
        return 0
    bucket_count, first_hashed, bloom_size = header
    buckets = values[_GNU_HASH] + 16 + bloom_size * (8 if elf.is_64_bit else 4)
    last = max(words(buckets, bucket_count), default=0)
    if last < first_hashed:
        return first_hashed
    # The last chain runs to the table's end, and its last word is odd.
    chain = words(buckets + 4 * (bucket_count + last - first_hashed), 1 << 16)
    return last + 1 + next((n for n, word in enumerate(chain) if word & 1), 0)
