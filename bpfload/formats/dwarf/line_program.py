"""Runs a line program: in the extension, or slowly where that is missing."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from bpfload.formats.dwarf import scan
from bpfload.formats.dwarf.cursor import Cursor

ROW = struct.Struct("=Q5I4x")  # address, view, file, line, column, flags
STATEMENT, PROLOGUE_END, END = 1, 2, 4  # flags

_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN, _NEGATE_STATEMENT = range(1, 7)
_CONSTANT_ADD_PC, _FIXED_ADVANCE_PC, _SET_PROLOGUE_END = 8, 9, 10
_END_SEQUENCE, _SET_ADDRESS = 1, 2


class Header(NamedTuple):
    step: int  # the size of the shortest instruction
    flags: int  # at the start of each sequence
    line_base: int
    line_range: int
    first_special: int
    operand_counts: bytes


def run(program: bytes, header: Header) -> bytes:
    """Packed rows, by address. One that ends a sequence goes before those that start the next.

    A sequence that starts within 2 of address 0 was discarded by the linker, and is left out.
    """
    if scan.is_native:
        from bpfload._native import dwarf_lines

        return dwarf_lines(program, header)
    rows = sorted(_run_slowly(program, header), key=lambda row: (row[0], not row[5] & END))
    return b"".join(ROW.pack(*row) for row in rows)


def _run_slowly(program: bytes, header: Header) -> Iterator[tuple[int, ...]]:
    cursor = Cursor(program)
    initial = 0, 0, 1, 1, 0, header.flags
    address, view, file, line, column, flags = initial
    sequence: list[tuple[int, ...]] = []
    is_discarded = False
    while cursor.at < len(program):
        code, steps = cursor.number(1), 0
        if code >= header.first_special:
            steps, lines = divmod(code - header.first_special, header.line_range)
            line += header.line_base + lines
        elif code == _ADVANCE_LINE:
            line += cursor.sleb()
        elif code == _SET_FILE:
            file = cursor.uleb()
        elif code == _SET_COLUMN:
            column = cursor.uleb()
        elif code == _NEGATE_STATEMENT:
            flags ^= STATEMENT
        elif code == _ADVANCE_PC:
            steps = cursor.uleb()
        elif code == _CONSTANT_ADD_PC:
            steps = (255 - header.first_special) // header.line_range
        elif code == _FIXED_ADVANCE_PC:
            address += cursor.number(2)  # alone among the advances, it keeps the view
        elif code == _SET_PROLOGUE_END:
            flags |= PROLOGUE_END
        elif code:
            for _ in range(header.operand_counts[code - 1]):
                cursor.uleb()
        elif (extended := cursor.take(cursor.uleb()))[0] == _SET_ADDRESS:
            address, view = int.from_bytes(extended[1:], "little"), 0
            is_discarded |= (address + 2) % (1 << 64) < 4
        elif extended[0] == _END_SEQUENCE:
            if not is_discarded:
                yield from [*sequence, (address, view, file, line, column, END)]
            sequence, is_discarded = [], False
            address, view, file, line, column, flags = initial
        if steps:
            address, view = (address + steps * header.step) % (1 << 64), 0
        if code >= header.first_special or code == _COPY:
            sequence.append((address, view, file, line, column, flags))
            view, flags = view + 1, flags & STATEMENT
