"""A program's code, divided into functions by its symbols and its call frame information."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from functools import cached_property

from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.file import STT_NOTYPE, Relocation
from bpfload.formats.elf.gopclntab import is_go
from bpfload.formats.elf.headers import PF_X
from bpfload.formats.image import Image
from bpfload.formats.machine.code import LONGEST_INSTRUCTION, FunctionCode, Instruction
from bpfload.sites.convention import pushed_by_call
from bpfload.tuples import NamedTuple

_PIECE = re.compile(r"\.(cold|eh|__part)\b.*")
_RSEQ = struct.Struct("<8xQQ8x")


class Extent(NamedTuple):
    """A function, or a piece that the compiler split off one."""

    start: int
    end: int

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end


class ProgramText:
    """It needs no debug info, so a stripped program is read as any other."""

    def __init__(self, image: Image, *, has_fragile_calls: bool = False) -> None:
        self.has_fragile_calls = has_fragile_calls  # a probe on one may upset a shadow stack
        self.image, self.arch, self.path = image, image.arch, image.elf.path
        self._codes: dict[Extent, FunctionCode] = {}

    @cached_property
    def is_go(self) -> bool:
        return is_go(self.image.elf)

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether it takes functions from other files."""
        return any(s.name and not s.section for s in self.image.elf.symbols("SHT_DYNSYM"))

    @cached_property
    def may_unwind(self) -> bool:
        """Whether a call from this file's code may end at a handler of exceptions or a setjmp."""
        jumps = self.names_any("setjmp", "_setjmp", "sigsetjmp", "__sigsetjmp")
        elf = self.image.elf
        return jumps or not elf.has_section_headers or bool(elf.section(".gcc_except_table"))

    @cached_property
    def relocations(self) -> dict[int, Relocation]:
        """By address."""
        elf = self.image.elf
        tables = (s for s in elf.sections if s.type == "SHT_RELA")
        patched = map(elf.section_at, {table.info for table in tables})
        return {each.offset: each for section in patched for each in elf.relocations(section)}

    @cached_property
    def restartable(self) -> list[Extent]:
        """The sequences that the kernel starts again when they are interrupted (rseq)."""
        table, found = self.image.elf.section("__rseq_cs"), []
        data = self.image.elf.contents(table) if table else b""
        for at in range(0, len(data) - _RSEQ.size + 1, _RSEQ.size):
            start, size = _RSEQ.unpack_from(data, at)
            moved = table and self.relocations.get(table.address + at + 8)
            start = moved.addend if moved else start
            found.append(Extent(start, start + size))
        return found

    def offset_of(self, address: int) -> int:
        return self.image.elf.file_offset(address) or 0

    def name_of(self, address: int) -> str:
        symbol = self.image.symbols.containing(address)
        if symbol is None or not (symbol.size or symbol.address == address):
            return f"{address:#x}"
        return demangle(symbol.name) + (
            f"+{address - symbol.address}" if address != symbol.address else ""
        )

    def extent_of(self, address: int) -> Extent | None:
        symbols = self.image.symbols
        near = [*symbols.starting_at(address)] or filter(None, [symbols.containing(address)])
        if sized := next((symbol for symbol in near if symbol.size), None):
            return Extent(sized.address, sized.address + sized.size)
        rows = self.image.frames.rows(address)
        # The entry for a signal handler's way back starts one byte early.
        return Extent(rows[0].start, rows[-1].end) if rows and not rows[0].is_signal else None

    def code(self, extent: Extent) -> FunctionCode:
        if extent not in self._codes:
            self._codes[extent] = FunctionCode(self.image, [extent])
        return self._codes[extent]

    def instruction(self, address: int) -> Instruction | None:
        """The one that would run from this address."""
        window = FunctionCode(self.image, [(address, address + LONGEST_INSTRUCTION)])
        return window.instructions.get(address) if self.image.is_code(address) else None

    def words(self, instruction: Instruction) -> tuple[str, str]:
        """Its mnemonic, with any prefixes, and its operands."""
        return FunctionCode(self.image, ()).text(instruction)

    def written_by(self, instruction: Instruction) -> set[str]:
        return FunctionCode(self.image, ()).written_by(instruction)

    def is_function(self, address: int) -> bool:
        """Whether a call can start here. None does in a piece such as `f.cold`."""
        if named := [s for s in self.image.symbols.starting_at(address) if s.type != STT_NOTYPE]:
            return self.is_go or not any(_PIECE.search(symbol.name) for symbol in named)
        extent = self.extent_of(address)
        return bool(extent and extent.start == address and self.has_frame(address) is False)

    def named_pieces(self, function: int) -> list[int]:
        """Its pieces that may start with an exception's handler, to which no jump leads."""
        symbols = self.image.symbols
        names = (s.name for s in symbols.starting_at(function) if s.name in self._handler_pieces)
        # Static functions of one name cannot be told apart.
        unique = (n for n in names if sum(other.name == n for other in symbols.named(n)) == 1)
        return [start for name in unique for start in self._handler_pieces[name]]

    def has_frame(self, address: int) -> bool | None:
        """Whether the stack pointer differs from that at the call. None if nothing says."""
        row = self.image.frames.row(address)
        if row is None:
            return None
        stack = self.arch.dwarf_registers.index(self.arch.stack_pointer)
        return row.cfa[:3] != ("register", stack, pushed_by_call(self.arch))

    def names_any(self, *names: str) -> bool:
        """Whether the file defines or imports one of these."""
        return any(self.image.symbols.named(name) for name in names)

    def imports_any(self, *names: str) -> bool:
        return any(
            not symbol.section for name in names for symbol in self.image.symbols.named(name)
        )

    def calls_of(self, function: int) -> list[Instruction]:
        """The instructions in this file that call it by its address."""
        found = []
        for address in self._possible_calls.get(function, ()):
            extent = self.extent_of(address)
            call = self.code(extent).instructions.get(address) if extent else None
            if extent and call and call.target == function and call.end < extent.end:
                found.append(call)
        return found

    def called_addresses(self) -> list[int]:
        """All for which `calls_of` may find something."""
        return list(self._possible_calls)

    @cached_property
    def _handler_pieces(self) -> dict[str, list[int]]:
        pieces = defaultdict(list)
        for symbol in (*self.image.symbols.named("*.cold"), *self.image.symbols.named("*.eh")):
            pieces[_PIECE.sub("", symbol.name)].append(symbol.address)
        return {} if self.is_go else dict(pieces)

    @cached_property
    def _possible_calls(self) -> dict[int, list[int]]:
        """By callee, the bytes that look like a call. Decoding every function would take long."""
        calls, elf = defaultdict(list), self.image.elf
        for segment in (s for s in elf.segments if s.type == "PT_LOAD" and s.flags & PF_X):
            data = elf.data[segment.offset : segment.offset + segment.file_size]
            if self.arch.name == "x86_64":
                for call in re.finditer(rb"\xe8(?=(...[\0-\x0f\xf0-\xff]))", data, re.DOTALL):
                    at = segment.address + call.start()
                    calls[at + 5 + int.from_bytes(call[1], "little", signed=True)].append(at)
                continue
            for call in re.finditer(rb"[\x94-\x97]", data[3::4]):
                (word,) = struct.unpack_from("<I", data, 4 * call.start())
                at = segment.address + 4 * call.start()
                calls[at + 4 * ((word & 0x1FF_FFFF) - (word & 0x200_0000))].append(at)
        return calls
