"""What `bpfload asm` and `bpfload disasm` do."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

from bpfload.asm.insn import Function
from bpfload.errors import BpfError, BpfWarning, within
from bpfload.formats.elf.file import ElfFile
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.objects.listing.disassembler import disassemble_file
from bpfload.objects.reader import read_object
from bpfload.objects.source import object_bytes


def assemble(listing: str, *, name: str = "listing", big_endian: bool = False) -> bytes:
    """Make an ELF object from the text of a listing. Errors call the listing by `name`."""
    unit = assemble_unit(listing, name, "big" if big_endian else "little")
    if not any(section.data for section in unit.sections.values()):
        warnings.warn(f"{name} has no code and no data", BpfWarning, stacklevel=2)
    return unit.to_elf()


def disassemble(source: str | os.PathLike[str] | bytes, *, btf: bool = False) -> list[str]:
    """Give the lines of an object's listing. With `btf`, they include .BTF and .BTF.ext."""
    name = "object" if isinstance(source, bytes) else os.fspath(source)
    data = source if isinstance(source, bytes) else object_bytes(name)
    file = ElfFile(data, name)
    with within(name):
        return list(disassemble_file(file, btf=btf, functions=_functions(data)))


def _functions(data: bytes) -> Mapping[str, Function]:
    """They lend their source lines. An object that cannot be loaded can still be listed."""
    try:
        return read_object(data).functions
    except BpfError:
        return {}
