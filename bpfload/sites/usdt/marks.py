"""Reads the USDT marks that <sys/sdt.h> leaves in a file's notes."""

from __future__ import annotations

import struct
from fnmatch import fnmatchcase

from bpfload import text
from bpfload.errors import FormatError, ResolveError, UnsupportedError, suggest
from bpfload.formats.elf.file import ElfFile
from bpfload.tuples import NamedTuple

_NT_STAPSDT = 3


class Mark(NamedTuple):
    """One place in the code. Inlining and macros give several the same provider and name."""

    provider: str
    name: str
    address: int
    semaphore: int  # the address of the count that tells the program of its tracers, or 0
    arguments: str  # as assembly operands

    def __str__(self) -> str:
        return f"{self.provider}:{self.name}"


def marks_in(elf: ElfFile) -> list[Mark]:
    section, base = elf.section(".note.stapsdt"), elf.section(".stapsdt.base")
    if section and not elf.is_64_bit:
        raise UnsupportedError(f"{elf.path} is a 32-bit program", "USDT needs a 64-bit one")
    found = []
    for owner, kind, data in elf.notes(section) if section else ():
        strings = [text.decode(part) for part in data[24:].split(b"\0")]
        if (owner, kind) == ("stapsdt", _NT_STAPSDT) and len(strings) > 3:
            address, noted_base, semaphore = struct.unpack_from(elf.order + "3Q", data)
            # Prelinking moves the code, and leaves the notes as they were.
            moved = base.address - noted_base if base and noted_base else 0
            semaphore += moved if semaphore else 0
            found.append(Mark(strings[0], strings[1], address + moved, semaphore, strings[2]))
    # A linker may keep the note of a function that it has discarded.
    return [mark for mark in found if elf.is_code(mark.address)]


def matching(marks: list[Mark], provider: str, name: str) -> list[Mark]:
    """Return those that fit two globs. A linker that folds functions repeats their notes."""
    fitting = (m for m in marks if fnmatchcase(m.provider, provider) and fnmatchcase(m.name, name))
    return list({mark[:3]: mark for mark in fitting}.values())


def find_marks(elf: ElfFile, provider: str, name: str) -> list[Mark]:
    """Return the marks that fit two globs, of which there must be some."""
    marks = marks_in(elf)
    if found := matching(marks, provider, name):
        return found
    namesakes = sorted({str(mark) for mark in marks if mark.name == name})
    remedy = " or ".join(namesakes) or suggest(f"{provider}:{name}", map(str, marks))
    what = f"{elf.path} has no USDT probe {provider}:{name}"
    raise ResolveError(what, remedy=remedy or "a build with <sys/sdt.h> probes")


def file_offsets(elf: ElfFile, mark: Mark) -> tuple[int, int]:
    """Return where a mark lies in its file, and where its semaphore does, or 0."""
    return _offset(elf, mark.address), _offset(elf, mark.semaphore) if mark.semaphore else 0


def _offset(elf: ElfFile, address: int) -> int:
    offset = elf.file_offset(address)
    if offset is None:
        raise FormatError(f"a USDT note in {elf.path} names {address:#x}", "no segment holds it")
    return offset
