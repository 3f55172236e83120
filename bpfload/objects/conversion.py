"""What `bpfload asm` and `bpfload disasm` do: from a listing to an object, and back."""

from __future__ import annotations

import os
import warnings

from bpfload.errors import BpfError, BpfWarning, within
from bpfload.formats.elf.file import ElfFile
from bpfload.objects.listing.assembler import assemble_unit


def assemble(listing: str, *, name: str = "listing", big_endian: bool = False) -> bytes:
    """Make an ELF object from the text of a listing. Errors call the listing by `name`."""
    unit = assemble_unit(listing, name, "big" if big_endian else "little")
    if not any(section.data for section in unit.sections.values()):
        warnings.warn(f"{name} has no code and no data", BpfWarning, stacklevel=2)
    return unit.to_elf()


def disassemble(source: str | os.PathLike[str] | bytes, *, btf: bool = False) -> list[str]:
    """Give the lines of an object's listing. With `btf`, they include .BTF and .BTF.ext."""
    from bpfload.objects.listing.disassembler import disassemble_file
    from bpfload.objects.reader import read_object
    from bpfload.objects.source import object_bytes

    name = "object" if isinstance(source, bytes) else os.fspath(source)
    data = source if isinstance(source, bytes) else object_bytes(name)
    file = ElfFile(data, name)
    try:
        functions = read_object(data).functions  # for their source lines
    except BpfError:
        functions = {}  # an object that cannot be loaded can still be listed
    with within(name):
        return list(disassemble_file(file, btf=btf, functions=functions))
