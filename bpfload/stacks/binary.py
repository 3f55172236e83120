"""One program or library: the names at its offsets, and how to unwind from them."""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import TYPE_CHECKING

from bpfload import text
from bpfload.errors import BpfError, BpfWarning
from bpfload.formats.elf import embedded, gopclntab
from bpfload.formats.elf import file as elf
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.file import ElfFile, Symbol
from bpfload.formats.elf.headers import EM_AARCH64, EM_X86_64

if TYPE_CHECKING:
    from bpfload.formats.cpython.interpreter import Interpreter
    from bpfload.formats.dwarf.cfi import FrameTable
    from bpfload.formats.dwarf.frame_entries import UnwindRow
    from bpfload.formats.dwarf.inlines import Inlines
    from bpfload.stacks.stubs import Stub

_CODE_TYPES = (elf.STT_FUNC, elf.STT_GNU_IFUNC, elf.STT_NOTYPE)
_STUB_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")


class MappedFile:
    """A part that proves to be damaged is warned about once, and then does without."""

    def __init__(self, file: ElfFile, name: str, root: str = "") -> None:
        self.file, self.name, self._root = file, name, root
        self._broken: set[str] = set()

    def has_changed(self) -> bool:
        debug = vars(self).get("_debug_file")  # only if it has been opened
        return self.file.has_changed() or bool(debug and debug.has_changed())

    def symbol(self, offset: int, back: int = 0) -> tuple[str, int] | None:
        """The function that holds the byte `back` before an offset, and the offset into it."""
        if "symbols" not in self._broken:
            with self._part("symbols"):
                address = self.file.address_of(offset - back)
                if address is None:
                    return None
                if table := next(
                    (s for s in self._plts if 0 <= address - s.address < s.size), None
                ):
                    return self._stub_name(address) or (table.name, (address - table.address) % 16)
                found = self._function_at(address)
                if found and back and not found.size:
                    # Labels in assembly have no extent, so go by the address itself, as perf does.
                    after = self._function_at(address + back)
                    found = after if after and not after.size else found
                if found:
                    return demangle(found.name.partition("@")[0]), address + back - found.value
                if not self.file.has_section_headers:
                    return self._stub_name(address)
        return None

    def inlined(self, offset: int) -> list[str]:
        """The functions inlined at an offset, innermost first."""
        if "debug info" not in self._broken:
            with self._part("debug info"):
                address = self.file.address_of(offset)
                if address is not None and self._inlines:
                    return [demangle(name) for name in self._inlines.at(address)]
                if address is not None and self._go_table:
                    with elf.decoding("Go's table of functions"):
                        return list(map(text.decode, self._go_table.inlined(address)))
        return []

    def unwind_row(self, offset: int) -> UnwindRow | None:
        if "unwind tables" not in self._broken:
            with self._part("unwind tables"):
                address = self.file.address_of(offset)
                if address is not None:
                    row = self._frames.row(address) or self._debug_frames.row(address)
                    if row and self._go_table and self._go_table.ends_stack(address):
                        return row.without_caller()
                    return row or (stub.row if (stub := self._stub_at(address)) else None)
        return None

    @cached_property
    def interpreter(self) -> Interpreter | None:
        """The CPython that this file holds, if any."""
        from bpfload.formats.cpython.interpreter import interpreter_in

        with suppress(BpfError):  # damaged symbols get their warning where they are used
            return interpreter_in(self.file)
        return None

    def _function_at(self, address: int) -> Symbol | None:
        symbols, reach = self._functions
        index = bisect_right(symbols, address, key=attrgetter("value"))
        nearest = symbols[index - 1].value if index else None
        found: list[Symbol] = []
        # Step back over labels and nested functions to whatever still covers the address.
        for symbol, end in ((symbols[n], reach[n]) for n in reversed(range(index))):
            if symbol.value != nearest and (end <= address or any(s.size for s in found)):
                break
            if address < symbol.value + symbol.size or (
                not symbol.size and symbol.value == nearest and self._same_section(symbol, address)
            ):
                found.append(symbol)
        return min(found, key=_preference, default=None)

    def _same_section(self, symbol: Symbol, address: int) -> bool:
        if not self.file.has_section_headers:
            return False  # a label such as _init would reach over all that has no name
        sections = (s for s in self.file.sections if s.flags & elf.SHF_EXECINSTR)
        return any(s.address <= symbol.value <= address < s.address + s.size for s in sections)

    @cached_property
    def _functions(self) -> tuple[list[Symbol], list[int]]:
        """Sorted by address; and for each, the furthest that it or an earlier one reaches."""
        table = self.file.symbols() or (self._debug_file.symbols() if self._debug_file else [])
        table = table or [
            *self.file.symbols("SHT_DYNSYM"),
            *(symbol for file in embedded.symbol_files(self.file) for symbol in file.symbols()),
        ]
        code = (s for s in table if s.type in _CODE_TYPES and 0 < s.section < elf.SHN_LORESERVE)
        symbols = sorted((s for s in code if s.name[:1] not in "$."), key=attrgetter("value"))
        return symbols, list(accumulate((s.value + s.size for s in symbols), max))

    def _stub_name(self, address: int) -> tuple[str, int] | None:
        """An entry of the procedure linkage table is named after the function that it calls."""
        stub = self._stub_at(address)
        name = self._imports.get(stub.slot) if stub and stub.slot else None
        return (f"{demangle(name)}@plt", address - stub.start) if stub and name else None

    def _stub_at(self, address: int) -> Stub | None:
        from bpfload.stacks.stubs import stub_at

        return stub_at(self.file, address)

    @cached_property
    def _plts(self) -> list[elf.Section]:
        return [s for s in self.file.sections if s.name in _STUB_SECTIONS]

    @cached_property
    def _imports(self) -> dict[int, str]:
        symbols = self.file.symbols("SHT_DYNSYM")
        relocations = (r for s in self.file.sections for r in self.file.relocations(s))
        return {r.offset: symbols[r.symbol].name for r in relocations if r.symbol < len(symbols)}

    @cached_property
    def _debug_file(self) -> ElfFile | None:
        from bpfload.formats.dwarf.debugfile import find_debug_file

        with self._part("separate debug file"):
            return find_debug_file(self.file, self._root)
        return None

    @cached_property
    def _inlines(self) -> Inlines | None:
        from bpfload.formats.dwarf.debugfile import has_dwarf

        source = self.file if has_dwarf(self.file) else self._debug_file
        if (
            source is None
            or self.file.machine not in (EM_X86_64, EM_AARCH64)
            or not self.file.is_64_bit
        ):
            return None
        from bpfload.formats.dwarf.inlines import Inlines
        from bpfload.formats.image import Image

        info = Image(self.file, self._root, source).info
        return Inlines(info) if info else None

    @cached_property
    def _go_table(self) -> gopclntab.GoTable | None:
        return gopclntab.find_table(self.file)

    @cached_property
    def _frames(self) -> FrameTable:
        from bpfload.formats.dwarf.cfi import FrameTable

        return FrameTable(self.file)

    @cached_property
    def _debug_frames(self) -> FrameTable:
        from bpfload.formats.dwarf.cfi import FrameTable

        return FrameTable(*filter(None, [self._debug_file]))

    @contextmanager
    def _part(self, part: str) -> Iterator[None]:
        try:
            yield
        except BpfError as error:
            self._broken.add(part)
            warnings.warn(f"{self.name}: cannot use its {part}: {error.what}", BpfWarning, 1)


def _preference(symbol: Symbol) -> tuple[object, ...]:
    """Among the names of one function, the one that perf shows comes first."""
    underscores = len(symbol.name) - len(symbol.name.lstrip("_"))
    weak, local = symbol.binding == elf.STB_WEAK, symbol.binding == elf.STB_LOCAL
    return not symbol.size, weak, local, underscores, -len(symbol.name)
