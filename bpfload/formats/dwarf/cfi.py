"""Call frame information: how to find a frame's base, and its caller's registers, at an address.

pyelftools decodes an entry. Finding the right one without decoding all the others is done here.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal

from bpfload.formats.dwarf.cursor import Data, damaged
from bpfload.formats.dwarf.debugfile import section_data
from bpfload.formats.elf import gopclntab
from bpfload.formats.elf.file import ElfFile, decoding
from bpfload.formats.elf.headers import EM_AARCH64, EM_X86_64
from bpfload.tuples import NamedTuple

RuleKind = Literal[
    "register",  # the value is register + offset
    "offset",  # it is saved at CFA + offset
    "val_offset",  # it is CFA + offset
    "expression",  # it is saved where the expression says
    "val_expression",  # it is what the expression says
    "undefined",
    "same",
]

_SEARCH_TABLE = bytes([1, 0x1B, 0x03, 0x3B])  # the one layout of .eh_frame_hdr in use
_POINTERS = {0: "<Q", 2: "<H", 3: "<I", 4: "<Q", 10: "<h", 11: "<i", 12: "<q"}
_ENTRY, _LONG_ENTRY = struct.Struct("<II"), struct.Struct("<4xQQ")
_ALL_ONES = 0xFFFF_FFFF
_PC_RELATIVE = 0x10


class UnwindRule(NamedTuple):
    kind: RuleKind
    register: int = 0
    offset: int = 0
    expression: bytes = b""


class UnwindRow(NamedTuple):
    start: int
    end: int
    cfa: UnwindRule  # the stack pointer as it was before the call
    registers: dict[int, UnwindRule]  # by DWARF number
    return_register: int
    is_signal: bool

    def without_caller(self) -> UnwindRow:
        return self._replace(registers={self.return_register: UnwindRule("undefined")})


# The rule that an instruction gives its register, from its operand and the data alignment.
_RULES: dict[str, Callable[[Any, int], UnwindRule]] = {
    "undefined": lambda _, __: UnwindRule("undefined"),
    "same_value": lambda _, __: UnwindRule("same"),
    "register": lambda other, _: UnwindRule("register", other),
    "expression": lambda code, _: UnwindRule("expression", expression=bytes(code)),
    "val_expression": lambda code, _: UnwindRule("val_expression", expression=bytes(code)),
    **dict.fromkeys(
        ("offset", "offset_extended", "offset_extended_sf"),
        lambda count, unit: UnwindRule("offset", 0, count * unit),
    ),
    **dict.fromkeys(
        ("val_offset", "val_offset_sf"),
        lambda count, unit: UnwindRule("val_offset", 0, count * unit),
    ),
}
_CFA_RULES: dict[str, Callable[[UnwindRule, list[Any], int], UnwindRule]] = {
    "def_cfa": lambda _, a, __: UnwindRule("register", a[0], a[1]),
    "def_cfa_sf": lambda _, a, unit: UnwindRule("register", a[0], a[1] * unit),
    "def_cfa_register": lambda old, a, _: UnwindRule("register", a[0], old.offset),
    "def_cfa_offset": lambda old, a, _: old._replace(offset=a[0]),
    "def_cfa_offset_sf": lambda old, a, unit: old._replace(offset=a[0] * unit),
    "def_cfa_expression": lambda old, a, _: UnwindRule(
        "val_expression", 0, old.offset, bytes(a[0])
    ),
}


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
            self._decoded[at] = list(_rows(self._parser._parse_entry_at(offsets[at])))
        rows = self._decoded[at]
        return rows if rows and rows[0].start <= address < rows[-1].end else []

    def has_handlers(self, address: int) -> bool:
        if not self.rows(address):
            return False
        starts, offsets = self._index
        entry = self._parser._parse_entry_at(offsets[bisect_right(starts, address) - 1])
        return b"L" in entry.cie["augmentation"]

    @cached_property
    def _contents(self) -> tuple[bytes, int]:
        if self._relocated:
            data, address = self._relocated(self._elf, self._name)
            return bytes(data), address
        section = self._elf.section(self._name)
        return bytes(section_data(self._elf, self._name)), section.address if section else 0

    @cached_property
    def _parser(self) -> Any:
        from elftools.dwarf.callframe import CallFrameInfo
        from elftools.dwarf.structs import DWARFStructs

        data, address = self._contents
        structs = DWARFStructs(True, 32, 8 if self._elf.is_64_bit else 4)
        return CallFrameInfo(io.BytesIO(data), len(data), address, structs, self._is_eh)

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
        pairs = sorted(self._walk(data, address))
        return [start for start, _ in pairs], [offset for _, offset in pairs]

    def _walk(self, data: bytes, address: int) -> Iterator[tuple[int, int]]:
        offset, absolute = 0, 0 if self._elf.is_64_bit else 3
        encodings: dict[int, int] = {}
        while offset + 8 <= len(data):
            length, common = _ENTRY.unpack_from(data, offset)
            body, end = offset + 8, offset + 4 + length
            if length == _ALL_ONES:
                length, common = _LONG_ENTRY.unpack_from(data, offset)
                body, end = offset + 20, offset + 12 + length
            if length and (common if self._is_eh else common & _ALL_ONES != _ALL_ONES):
                encoding = absolute
                if self._is_eh:
                    if (at := offset + 4 - common) not in encodings:
                        facts = self._parser._parse_entry_at(at).augmentation_dict
                        encodings[at] = facts.get("FDE_encoding", absolute)
                    encoding = encodings[at]
                (start,) = struct.unpack_from(_POINTERS[encoding & 15], data, body)
                yield start + (address + body if encoding & _PC_RELATIVE else 0), offset
            offset = end


def _rows(entry: Any) -> Iterator[UnwindRow]:
    """pyelftools' own table stops at GNU_args_size, and misreads def_cfa_sf."""
    common = entry.cie
    if common is None:
        raise damaged("a frame's entry is missing")
    unit, step = common["data_alignment_factor"], common["code_alignment_factor"]
    facts = common["return_address_register"], b"S" in common["augmentation"]
    at = entry["initial_location"]
    end = at + entry["address_range"]
    cfa = UnwindRule("undefined")
    registers: dict[int, UnwindRule] = {}
    remembered = []
    for instructions in (common.instructions, entry.instructions):
        initial = dict(registers)
        for instruction in instructions:
            name, operands = instruction.opcode.name, instruction.args
            if name in _RULES:
                registers[operands[0]] = _RULES[name](operands[-1], unit)
            elif name in _CFA_RULES:
                cfa = _CFA_RULES[name](cfa, operands, unit)
            elif name.startswith("advance_loc") or name == "set_loc":
                start, at = at, operands[0] if name == "set_loc" else at + operands[0] * step
                if start < at:
                    yield UnwindRow(start, at, cfa, dict(registers), *facts)
            elif name == "remember_state":
                remembered.append((cfa, dict(registers)))
            elif name == "restore_state":
                cfa, registers = remembered.pop()
            elif name in ("restore", "restore_extended"):
                registers.pop(operands[0], None)
                if operands[0] in initial:
                    registers[operands[0]] = initial[operands[0]]
    if at < end:
        yield UnwindRow(at, end, cfa, registers, *facts)
