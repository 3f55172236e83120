"""An ELF file: its sections, segments, symbols, relocations and notes.

Symbols and relocations come in hundreds of thousands, so they are unpacked in bulk.
"""

from __future__ import annotations

import mmap
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from bpfload import text
from bpfload.errors import BpfError, FormatError, UsageError
from bpfload.formats.elf.headers import MAGIC as MAGIC
from bpfload.formats.elf.headers import REBUILD, names_at
from bpfload.formats.elf.headers import SHF_ALLOC as SHF_ALLOC
from bpfload.formats.elf.headers import SHF_COMPRESSED as SHF_COMPRESSED
from bpfload.formats.elf.headers import SHF_EXECINSTR as SHF_EXECINSTR
from bpfload.formats.elf.headers import SHF_WRITE as SHF_WRITE
from bpfload.formats.elf.headers import Section as Section
from bpfload.formats.elf.headers import Segment as Segment
from bpfload.formats.elf.notes import build_id_in, parse_notes
from bpfload.formats.elf.segments import ElfSegments
from bpfload.tuples import NamedTuple

STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_SECTION, STT_FILE, STT_COMMON, STT_TLS = range(7)
STT_GNU_IFUNC = 10
STB_LOCAL, STB_GLOBAL, STB_WEAK = range(3)
STV_DEFAULT, STV_INTERNAL, STV_HIDDEN = range(3)
SHN_UNDEF, SHN_LORESERVE = 0, 0xFF00

# A smaller file is read whole, so that nobody can change it under us. Few write to a packaged one.
_MAP_FROM, _MAP_PACKAGED_FROM = 32 << 20, 1 << 20
_PACKAGED = ("/usr/", "/lib", "/bin/", "/sbin/")


class Symbol(NamedTuple):
    name: str
    value: int
    size: int
    type: int
    binding: int
    visibility: int
    section: int


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: int
    addend: int


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Wraps decoders that meet damage with exceptions of any kind."""
    try:
        yield
    except BpfError:
        raise
    except Exception as error:
        cause = text.printable(str(error)[:200]) or type(error).__name__
        raise FormatError(f"{what} is truncated or damaged", cause, REBUILD) from error


def absolute(path: str) -> str:
    """Unlike abspath, which takes `link/..` for `.` and so may name another file."""
    folder, name = os.path.split(path)
    if ".." in folder.split("/"):
        return os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(path)


def is_packaged(path: str) -> bool:
    """A package manager replaces a file, but a user may write over one."""
    return path.startswith(_PACKAGED) and not path.startswith("/usr/local")


class _Mapped(mmap.mmap):
    """It shows whatever the file holds now, and reading beyond its present end raises SIGBUS."""

    path: str
    status: os.stat_result

    def has_changed(self) -> bool:
        with suppress(OSError):
            now = os.stat(self.path)
            if os.path.samestat(now, self.status) and now.st_mtime_ns != self.status.st_mtime_ns:
                return True
        return self.size() != len(self)  # this needs no path


def read_file(path: str | os.PathLike[str]) -> bytes | mmap.mmap:
    """The contents of a regular file, mapped if it is large."""
    try:
        # Files name other files, and merely opening a device can start a watchdog.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"cannot read {os.fspath(path)}", "it is not a regular file")
        # O_NONBLOCK, in case it has become a FIFO since.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            real = os.path.realpath(path)
            if status.st_size < (_MAP_PACKAGED_FROM if is_packaged(real) else _MAP_FROM):
                # Files such as /proc/kmsg say that they are empty, and lose what is read.
                return file.read(status.st_size)
            try:
                mapped = _Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError:
                return file.read()
            mapped.path, mapped.status = real, status
            return mapped
    except OSError as error:
        remedy = "check the path and its permissions"
        raise UsageError(f"cannot read {os.fspath(path)}", error.strerror or "", remedy) from None
    except ValueError as error:
        raise UsageError(f"cannot read {os.fspath(path)!r}", str(error)) from None


class ElfFile(ElfSegments):
    def __init__(self, data: bytes | mmap.mmap, path: str = "") -> None:
        super().__init__(data, path)
        self._tables: dict[str, list[Symbol]] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> ElfFile:
        return cls(read_file(path), os.fspath(path))

    def has_changed(self) -> bool:
        """Whether it was overwritten under us. Whoever keeps a file asks before each use."""
        return isinstance(self.data, _Mapped) and self.data.has_changed()

    @property
    def type(self) -> str:
        """ET_REL, ET_EXEC or ET_DYN."""
        return self.headers.type

    @cached_property
    def sections(self) -> list[Section]:
        if self.has_section_headers:
            return self.headers.sections()
        from bpfload.formats.elf.dynamic import implied_sections

        return implied_sections(self)

    @cached_property
    def has_section_headers(self) -> bool:
        """A program runs without them, and also if they were cut off the end of its file."""
        if self.type not in ("ET_EXEC", "ET_DYN"):
            return True
        if self.headers.sections_at < len(self.data):
            return bool(self.headers.sections_at)
        return any(s.offset + s.file_size > len(self.data) for s in self.segments)

    def section(self, name: str) -> Section | None:
        return self._sections_by_name.get(name)

    def section_at(self, number: int) -> Section:
        if number >= len(self.sections):
            raise FormatError(f"the file refers to section {number}", "it has none", REBUILD)
        return self.sections[number]

    def is_code(self, address: int) -> bool:
        code = (section for section in self.sections if section.flags & SHF_EXECINSTR)
        return any(0 <= address - section.address < section.size for section in code)

    def contents(self, section: Section) -> bytes:
        """The bytes as stored: none for NOBITS, and compressed ones as they are."""
        if section.type == "SHT_NOBITS":
            return b""
        if section.offset + section.size > len(self.data):
            cause = f"section {section.name} ends beyond the file's {len(self.data)} bytes"
            raise FormatError("the file is truncated", cause, REBUILD)
        return self.data[section.offset : section.offset + section.size]

    def symbols(self, section_type: str = "SHT_SYMTAB") -> list[Symbol]:
        """The whole table, in order; empty if it was stripped. "SHT_DYNSYM" gives the other."""
        if section_type not in self._tables:
            table = next((s for s in self.sections if s.type == section_type), None)
            self._tables[section_type] = self._symbols(table) if table else []
        return self._tables[section_type]

    def symbols_in(self, section: Section) -> list[Symbol]:
        return self._symbols_by_section.get(section.number, [])

    def relocations(self, patched: Section) -> list[Relocation]:
        found = []
        word, shift = ("Q", 32) if self.is_64_bit else ("I", 8)
        for section in self._relocation_sections.get(patched.number, ()):
            layout = word * 2 + (word.lower() if section.type == "SHT_RELA" else "")
            found += [
                Relocation(offset, info & (1 << shift) - 1, info >> shift, sum(addend))
                for offset, info, *addend in self._rows(section, layout)
            ]
        return found

    def notes(self, section: Section) -> Iterator[tuple[str, int, bytes]]:
        return parse_notes(self.data[section.offset : section.offset + section.size], self.order)

    @cached_property
    def build_id(self) -> bytes | None:
        spans = [(s.offset, s.size) for s in self.sections if s.type == "SHT_NOTE"]
        spans = spans or [(s.offset, s.file_size) for s in self.segments if s.type == "PT_NOTE"]
        found = (build_id_in(self.data[start : start + size], self.order) for start, size in spans)
        return next(filter(None, found), None)

    def _symbols(self, table: Section) -> list[Symbol]:
        if self.is_64_bit:
            rows = self._rows(table, "IBBHQQ")
        else:
            rows = [(r[0], *r[3:], *r[1:3]) for r in self._rows(table, "IIIBBH")]
        names = names_at(self.contents(self.section_at(table.link)), [row[0] for row in rows])
        return [
            Symbol(name, value, size, info & 15, info >> 4, other & 3, section)
            for name, (_, info, other, section, value, size) in zip(names, rows, strict=True)
        ]

    @cached_property
    def _sections_by_name(self) -> dict[str, Section]:
        return {section.name: section for section in reversed(self.sections)}

    @cached_property
    def _symbols_by_section(self) -> dict[int, list[Symbol]]:
        by_section: dict[int, list[Symbol]] = {}
        for symbol in self.symbols():
            by_section.setdefault(symbol.section, []).append(symbol)
        return by_section

    @cached_property
    def _relocation_sections(self) -> dict[int, list[Section]]:
        by_patched: dict[int, list[Section]] = {}
        for section in self.sections:
            if section.type in ("SHT_REL", "SHT_RELA"):
                by_patched.setdefault(section.info, []).append(section)
        return by_patched

    def _rows(self, section: Section, layout: str) -> list[tuple[int, ...]]:
        data = self.contents(section)
        if len(data) % struct.calcsize(self.order + layout):
            raise FormatError(f"section {section.name} ends in part of an entry", remedy=REBUILD)
        return list(struct.iter_unpack(self.order + layout, data))
