"""Finds the functions to which a jump through the PLT or the GOT can lead."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from bpfload.formats.elf.file import STT_GNU_IFUNC
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.text import ProgramText

_IRELATIVE = {"x86_64": 37, "arm64": 1032}


# The library in which a file finds a name, if it may be probed.
LibraryFinder = Callable[[ProgramText, str], ProgramText | None]


def callees(text: ProgramText, slot: int, find: LibraryFinder) -> list[tuple[ProgramText, int]]:
    """Another library may stand in for any of them, so these are only likely."""
    relocation, symbols = text.relocations.get(slot), text.image.elf.symbols("SHT_DYNSYM")
    if relocation is None or relocation.symbol >= max(len(symbols), 1):
        return []
    if relocation.type == _IRELATIVE[text.arch.name]:
        return [(text, version) for version in _versions(text, relocation.addend)]
    if relocation.type not in (text.arch.glob_dat, text.arch.jump_slot) or not symbols:
        return []
    wanted = symbols[relocation.symbol]
    owner = text if wanted.section else find(text, wanted.name)
    return [(owner, address) for address in _exported(owner, wanted.name)] if owner else []


def _exported(text: ProgramText, name: str) -> Iterator[int]:
    named = (s for s in text.image.symbols.named(name) if s.name == name and s.may_be_code)
    for address, kind in dict.fromkeys((s.address, s.type) for s in named if not s.is_local):
        yield from _versions(text, address) if kind == STT_GNU_IFUNC else [address]


def _versions(text: ProgramText, picker: int) -> list[int]:
    """The functions whose addresses an IFUNC's picker loads."""
    loaded = dict.fromkeys(_loaded_addresses(text, Body(text, picker)))
    return [at for at in loaded if text.image.is_code(at) and text.is_function(at)]


def _loaded_addresses(text: ProgramText, body: Body) -> Iterator[int]:
    pages: dict[str, int] = {}
    for address in sorted(body.instructions):
        instruction = body.instructions[address]
        words = " ".join(text.words(instruction))
        if found := re.fullmatch(r"lea \w+, \[rip ([-+]) (\w+)\]", words):
            yield instruction.end + int(found[1] + found[2], 0)
        elif found := re.fullmatch(r"adrp (\w+), #(\w+)", words):
            pages[found[1]] = int(found[2], 0)
        elif (found := re.fullmatch(r"add \w+, (\w+), #(\w+)", words)) and found[1] in pages:
            yield pages[found[1]] + int(found[2], 0)
