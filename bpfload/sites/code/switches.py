"""Tells the jump of a `switch` from a tail call, and reads its table."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from bpfload.formats.machine.code import Instruction
from bpfload.sites.code.text import Extent, ProgramText

_MOST_CASES = 4096
_RELATIVE, _ABSOLUTE = struct.Struct("<i"), struct.Struct("<Q")
_LOADS_ADDRESS = re.compile(rb"[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x2d\x35\x3d](....)", re.DOTALL)
_INDEXES_TABLE = re.compile(r"qword ptr \[\w+\*8 \+ (0x\w+)\]")


def is_switch(text: ProgramText, piece: Extent | None, jump: Instruction) -> bool:
    """Whether it goes to a base plus an entry of a table, as no call does."""
    mnemonic, register = text.words(jump)
    before = next(text.code(piece).straight_before(jump.address), None) if piece else None
    words = " ".join(text.words(before)) if before else ""
    return "notrack" in mnemonic or bool(
        re.match(rf"add {re.escape(register)}, [a-z]\w+(,|$)", words)
    )


def cases_named_by(text: ProgramText, piece: Extent, jump: Instruction) -> Iterator[int]:
    """Where a jump through a table of addresses leads."""
    if table := _INDEXES_TABLE.fullmatch(text.words(jump)[1]):
        yield from _entries(text, piece, int(table[1], 16), _ABSOLUTE)


def cases_loaded_in(text: ProgramText, piece: Extent) -> Iterator[int]:
    """Where all the tables lead whose addresses x86's position-independent code loads."""
    code = text.image.read(*piece) if text.arch.name == "x86_64" else b""
    for load in _LOADS_ADDRESS.finditer(code):
        table = piece.start + load.end() + int.from_bytes(load[1], "little", signed=True)
        yield from _entries(text, piece, table, _RELATIVE)


def _entries(text: ProgramText, home: Extent, table: int, entry: struct.Struct) -> Iterator[int]:
    """They go on for as long as they lead into the function, which may be too long."""
    image = text.image
    data = b"" if image.is_code(table) else image.read(table, table + entry.size * _MOST_CASES)
    for (number,) in entry.iter_unpack(data[: len(data) - len(data) % entry.size]):
        case = number + (table if entry is _RELATIVE else 0)
        piece = home if home.holds(case) else image.is_code(case) and text.extent_of(case)
        if not piece or case not in text.code(piece).instructions:
            return
        if piece != home and text.is_function(piece.start):
            return
        yield case
