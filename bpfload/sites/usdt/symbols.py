"""The addresses behind the names in a USDT operand.

The assembler sees an operand only as text, so no relocation says which symbol a name means.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

from bpfload.formats.elf import file as elf_file
from bpfload.formats.elf.file import ElfFile, Symbol
from bpfload.formats.image import Image
from bpfload.lang.missing import Reason, Unavailable
from bpfload.tuples import NamedTuple

_ANCHOR_STEP = 4352  # gcc on arm64 starts another anchor after so many bytes of a section
_ANCHORED = (".data", ".bss", ".rodata")


class _Unit(NamedTuple):
    """The local symbols that follow one source file's name in the symbol table."""

    name: str
    symbols: list[Symbol]


class OperandSymbols:
    def __init__(self, elf: ElfFile, root: str) -> None:
        self._elf, self._root = elf, root

    def named(self, name: str, site: int) -> Symbol:
        """Return the symbol that the code at address `site` knows by this name."""
        found = self._by_name.get(name, [])
        if not found:
            raise Unavailable(Reason.OPTIMISED_OUT, f"the linker kept no symbol {name}")
        if not any(map(self._is_static, found)):
            return self._only(name, found)
        if unit := self._unit_of(site):
            own = [symbol for symbol in found if symbol in unit.symbols]
            found = own or [symbol for symbol in found if not self._is_static(symbol)]
        return self._only(name, found)

    def anchors(self, site: int) -> list[int]:
        """Return each address that a `.LANCHOR` label of the code at `site` may stand for.

        The labels are not kept, but a `$d` symbol marks the start of a source file's variables.
        """
        unit = self._unit_of(site)
        return [at for symbol in unit.symbols for at in self._anchors_from(symbol)] if unit else []

    def _anchors_from(self, symbol: Symbol) -> Iterator[int]:
        section = self._image.section_of(symbol.value) if symbol.name == "$d" else None
        if section and section.number == symbol.section and section.name.startswith(_ANCHORED):
            later = (other.value for other in self._by_name["$d"] if other.value > symbol.value)
            end = section.address + section.size
            yield from range(symbol.value, min(end, min(later, default=end)), _ANCHOR_STEP)

    @staticmethod
    def _only(name: str, found: list[Symbol]) -> Symbol:
        if len({symbol.value for symbol in found}) != 1:
            raise Unavailable(
                Reason.UNCERTAIN, f"nothing says which variable named {name} is meant"
            )
        return found[0]

    def _is_static(self, symbol: Symbol) -> bool:
        return symbol.binding == elf_file.STB_LOCAL and symbol not in self._hidden

    def _unit_of(self, site: int) -> _Unit | None:
        starts = self._code_starts
        at = bisect_right(starts, site, key=lambda pair: pair[0].value) - 1
        if at >= 0:
            symbol, unit = starts[at]
            if symbol.name == "$x" or site < symbol.value + symbol.size:
                return unit
        described = self._image.info and self._image.info.unit_at(site)
        name = described.root.string("name").rpartition("/")[2] if described else ""
        same = [unit for unit in self._units if name and unit.name.rpartition("/")[2] == name]
        return same[0] if len(same) == 1 else None

    @cached_property
    def _image(self) -> Image:
        return Image(self._elf, self._root)  # it may download debug info, so only on demand

    @cached_property
    def _table(self) -> list[Symbol]:
        """Only a table with the statics will do, as one of them may hide an exported name."""
        for elf in filter(None, (self._image.elf, self._image.debug)):
            local = (s for s in elf.symbols() if s.binding == elf_file.STB_LOCAL)
            if any(s.type in (elf_file.STT_FUNC, elf_file.STT_OBJECT) for s in local):
                return [symbol for symbol in elf.symbols() if symbol.section]
        raise Unavailable(
            Reason.OUT_OF_REACH, "the file is stripped of its symbols, and has no debug file"
        )

    @cached_property
    def _by_name(self) -> dict[str, list[Symbol]]:
        by_name: dict[str, list[Symbol]] = {}
        for symbol in self._table:
            if symbol.type != elf_file.STT_FILE:
                by_name.setdefault(symbol.name.partition("@")[0], []).append(symbol)
        return by_name

    @cached_property
    def _units(self) -> list[_Unit]:
        units: list[_Unit] = []
        for symbol in self._table:
            if symbol.type == elf_file.STT_FILE:
                units.append(_Unit(symbol.name, []))
            elif units and symbol.binding == elf_file.STB_LOCAL and not symbol.visibility:
                units[-1].symbols.append(symbol)
        return units

    @cached_property
    def _hidden(self) -> set[Symbol]:
        """The globals that the linker made local. GNU ld lists them under a file with no name."""
        nameless = (symbol for unit in self._units if not unit.name for symbol in unit.symbols)
        return {*nameless, *(symbol for symbol in self._table if symbol.visibility)}

    @cached_property
    def _code_starts(self) -> list[tuple[Symbol, _Unit]]:
        """Static functions, and the `$x` that starts each file's code on arm64, by address."""
        marks = [
            (symbol, unit)
            for unit in self._units
            for symbol in unit.symbols
            if unit.name and (symbol.name == "$x" or symbol.type == elf_file.STT_FUNC)
        ]
        # A global function may follow a static one, so `$x` is the better mark where there is any.
        marks = [mark for mark in marks if mark[0].name == "$x"] or marks
        return sorted(marks, key=lambda mark: mark[0].value)
