"""Call frame information: how to find a frame's base, and its caller's registers, at an address.

This finds the right entry without decoding all the others.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property

from bpfload.formats.dwarf.cursor import Data
from bpfload.formats.dwarf.debugfile import section_data
from bpfload.formats.dwarf.frame_entries import FrameSection, UnwindRow, UnwindRule
from bpfload.formats.elf import gopclntab
from bpfload.formats.elf.file import ElfFile, decoding
from bpfload.formats.elf.headers import EM_AARCH64, EM_X86_64

_SEARCH_TABLE = bytes([1, 0x1B, 0x03, 0x3B])  # the one layout of .eh_frame_hdr in use


def entry_row(machine: int, start: int, end: int, depth: int) -> UnwindRow:
    """The rules at a function's entry, but with the stack pointer `depth` bytes lower."""
    if machine == EM_X86_64:
        saved = {16: UnwindRule("offset", 0, -8)}
        return UnwindRow(start, end, UnwindRule("register", 7, depth + 8), saved, 16, False)
    return UnwindRow(start, end, UnwindRule("register", 31, depth), {}, 30, False)


class FrameTable:
    """The .eh_frame and .debug_frame of a binary and its debug file, and else Go's own table.

    `relocated` reads a section of a file whose addresses have yet to be filled in.
    """

    def __init__(
        self, *files: ElfFile, relocated: Callable[[ElfFile, str], tuple[Data, int]] | None = None
    ) -> None:
        names = (".eh_frame", ".debug_frame")
        self._sections: list[_Frames | _GoFrames] = [
            *(_Frames(elf, name, relocated) for name in names for elf in files),
            *map(_GoFrames, files[:1]),
        ]

    def row(self, address: int) -> UnwindRow | None:
        return next((row for row in self.rows(address) if row.start <= address < row.end), None)

    def rows(self, address: int) -> list[UnwindRow]:
        """All the rows of the function that holds `address`."""
        with decoding("the call frame information"):
            return next(filter(None, (frames.rows(address) for frames in self._sections)), [])

    def has_handlers(self, address: int) -> bool:
        """Whether an exception may make the function there go on at a place that no jump names."""
        with decoding("the call frame information"):
            return any(f.has_handlers(address) for f in self._sections if isinstance(f, _Frames))


class _GoFrames:
    """The rules that follow from how deep Go's table says that the stack is."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf

    def rows(self, address: int) -> list[UnwindRow]:
        table = self._table
        if table is None or not (function := table.function_at(address)):
            return []
        rows = []
        for start, end, depth in table.depths(function):
            row = entry_row(self._elf.machine, start, end, depth)
            if depth and self._elf.machine == EM_AARCH64:
                row.registers[row.return_register] = UnwindRule("offset", 0, -depth)
            rows.append(row)
        return rows if rows and address < rows[-1].end else []

    @cached_property
    def _table(self) -> gopclntab.GoTable | None:
        is_known = self._elf.machine in (EM_X86_64, EM_AARCH64)
        return gopclntab.find_table(self._elf) if is_known else None


class _Frames:
    def __init__(
        self, elf: ElfFile, name: str, relocated: Callable[[ElfFile, str], tuple[Data, int]] | None
    ) -> None:
        self._elf, self._name, self._relocated = elf, name, relocated
        self._is_eh = name == ".eh_frame"
        self._decoded: dict[int, list[UnwindRow]] = {}

    def rows(self, address: int) -> list[UnwindRow]:
        starts, offsets = self._index
        at = bisect_right(starts, address) - 1
        if at < 0:
            return []
        if at not in self._decoded:
            self._decoded[at] = list(self._section.rows(self._section.function_at(offsets[at])))
        rows = self._decoded[at]
        return rows if rows and rows[0].start <= address < rows[-1].end else []

    def has_handlers(self, address: int) -> bool:
        if not self.rows(address):
            return False
        starts, offsets = self._index
        entry = self._section.function_at(offsets[bisect_right(starts, address) - 1])
        return b"L" in entry.common.augmentation

    @cached_property
    def _contents(self) -> tuple[bytes, int]:
        if self._relocated:
            data, address = self._relocated(self._elf, self._name)
            return bytes(data), address
        section = self._elf.section(self._name)
        return bytes(section_data(self._elf, self._name)), section.address if section else 0

    @cached_property
    def _section(self) -> FrameSection:
        size = 8 if self._elf.is_64_bit else 4
        return FrameSection(*self._contents, is_eh=self._is_eh, pointer_size=size)

    @cached_property
    def _index(self) -> tuple[list[int], list[int]]:
        """Each function's address, in order, and where its entry lies."""
        data, address = self._contents
        if not data or self._elf.byte_order != "little":
            return [], []
        header = self._elf.section(".eh_frame_hdr") if self._is_eh else None
        if header and (table := self._elf.contents(header))[:4] == _SEARCH_TABLE:
            count = int.from_bytes(table[8:12], "little")
            words = memoryview(table)[12 : 12 + 8 * count].cast("i")
            shift = header.address - address
            return [header.address + w for w in words[::2]], [shift + w for w in words[1::2]]
        pairs = sorted(self._section.functions())
        return [start for start, _ in pairs], [offset for _, offset in pairs]
