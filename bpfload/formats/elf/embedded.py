"""The symbols that a stripped file still holds, in .gnu_debugdata or in Go's table of functions."""

from __future__ import annotations

import struct
import warnings

from bpfload import text
from bpfload.errors import BpfError, BpfWarning
from bpfload.formats.elf import gopclntab
from bpfload.formats.elf.file import MAGIC, STB_GLOBAL, STT_FUNC, ElfFile, decoding

_MOST_MINI_DEBUG_BYTES = 1 << 27
_SYMBOL, _SECTION = struct.Struct("<IBxHQQ"), struct.Struct("<4xI16xQQI20x")
_HEADER = struct.Struct("<6s10xH22xQ10xHHH")
_ET_EXEC, _SHT_SYMTAB, _SHT_STRTAB = 2, 2, 3


def symbol_files(elf: ElfFile) -> list[ElfFile]:
    """Returns each such table as a file with a .symtab, to be read like any debug file."""
    files: list[ElfFile] = []
    for read in (_mini_debug_info, _go_functions):
        try:
            files += filter(None, [read(elf)])
        except BpfError as error:
            warnings.warn(f"{elf.path}: some names are missing: {error.what}", BpfWarning, 1)
    return files


def _mini_debug_info(elf: ElfFile) -> ElfFile | None:
    if not (section := elf.section(".gnu_debugdata")):
        return None
    import lzma

    with decoding(section.name):
        inflater = lzma.LZMADecompressor(memlimit=_MOST_MINI_DEBUG_BYTES)
        file = ElfFile(inflater.decompress(elf.contents(section), _MOST_MINI_DEBUG_BYTES))
    return file if file.sections else None


def _go_functions(elf: ElfFile) -> ElfFile | None:
    with decoding("Go's table of functions"):
        table = gopclntab.find_table(elf)
        return _file_with(table.symbols()) if table else None


def _file_with(functions: list[tuple[str, int, int]]) -> ElfFile:
    symbols, names = bytearray(_SYMBOL.size), bytearray(1)
    for name, address, size in functions:
        symbols += _SYMBOL.pack(len(names), STB_GLOBAL << 4 | STT_FUNC, 1, address, size)
        names += text.encode(name) + b"\0"
    start = _HEADER.size + 3 * _SECTION.size
    parts = (
        _HEADER.pack(MAGIC + b"\2\1", _ET_EXEC, _HEADER.size, _SECTION.size, 3, 2),
        bytes(_SECTION.size),
        _SECTION.pack(_SHT_SYMTAB, start, len(symbols), 2),
        _SECTION.pack(_SHT_STRTAB, start + len(symbols), len(names), 0),
    )
    return ElfFile(b"".join((*parts, symbols, names)))
