"""Looks up symbols without unpacking the whole table, and with their versions."""

from __future__ import annotations

import re
import struct
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import compress, count

from bpfload import text
from bpfload.formats.elf import embedded
from bpfload.formats.elf.file import (
    SHN_LORESERVE,
    STB_LOCAL,
    STT_FUNC,
    STT_GNU_IFUNC,
    STT_NOTYPE,
    STT_OBJECT,
    ElfFile,
    Section,
    decoding,
)
from bpfload.tuples import NamedTuple

_OPERATORS = ("operator*", "operator*=", "operator[]")
_GO_RECEIVER = re.compile(r"\.\(\*\w+\)")
_HIDDEN_VERSION = 0x8000
_STV_HIDDEN = 2
_FEW_SEARCHES = 24  # after these, sorting the table pays
_MOST_KEPT = 1 << 17  # symbols, and addresses: a probe asks for those of each site several times


@lru_cache(256)
def is_glob(name: str) -> bool:
    """C++'s `operator*` and `operator[]` are plain names, and so are Rust's `f<[u8]>`
    and Go's `main.(*T).f`.
    """
    name = _GO_RECEIVER.sub("", name)
    has_mark = "*" in name or "?" in name or "[" in name.partition("<")[0]
    return has_mark and not name.endswith(_OPERATORS)


def longest_literal(glob: str) -> bytes:
    """Bytes that every match holds, to search for first. Empty if too few to be worth that."""
    longest = max(re.split(r"\[.[^]]*\]|[*?]", glob.replace("[!", "[")), key=len)
    return text.encode(longest) if len(longest) > 2 else b""


class SymbolDefinition(NamedTuple):
    name: str  # without its version
    address: int
    size: int
    type: int
    is_local: bool
    section: int  # 0 for an import
    version: str = ""
    is_default: bool = True  # the version that a new program would bind to
    is_hidden: bool = False  # other object files could call it, though other programs cannot

    @property
    def may_be_code(self) -> bool:
        """Assembly often leaves a function's type unsaid."""
        is_mapping = self.name.startswith(("$", ".L")) or not self.name
        is_placed = 0 < self.section < SHN_LORESERVE
        return is_placed and not is_mapping and self.type in (STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE)


class SymbolTable:
    """The symbols of a binary and its debug file. `base` gives a section's address to add."""

    def __init__(self, files: Sequence[ElfFile], base: Callable[[int], int] = lambda _: 0) -> None:
        self._named: dict[str, list[SymbolDefinition]] = {}
        self._starting: dict[int, list[SymbolDefinition]] = {}
        self.is_complete = any(s.type == "SHT_SYMTAB" for elf in files for s in elf.sections)
        if not self.is_complete:
            files = [*files, *embedded.symbol_files(files[0])]
        self._tables = [
            _Table(elf, section, base)
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
            for elf in files
            for section in elf.sections
            if section.type == kind
        ]

    def named(self, name: str) -> list[SymbolDefinition]:
        """Those of this name or glob, with the compiler's clones such as `name.isra.0`."""
        if name not in self._named:
            self._named[name] = self._find(name)
        return self._named[name]

    def _find(self, name: str) -> list[SymbolDefinition]:
        found: dict[tuple[str, int], SymbolDefinition] = {}
        for table in self._tables:
            for symbol in table.named(name):
                known = found.setdefault((symbol.name, symbol.address), symbol)
                if known.version != symbol.version and symbol.version:
                    found[f"{symbol.name}@{symbol.version}", symbol.address] = symbol
        return list(found.values())

    def starting_at(self, address: int) -> list[SymbolDefinition]:
        """The best name first."""
        if (found := self._starting.get(address)) is None:
            found = [s for table in self._tables for s in table.at(address) if s.may_be_code]
            found = sorted(found, key=_preference) if len(found) > 1 else found
            if len(self._starting) < _MOST_KEPT:
                self._starting[address] = found
        return found

    def containing(self, address: int, likely: int | None = None) -> SymbolDefinition | None:
        """Knowing where it is `likely` to start saves sorting the table."""
        if exact := self.starting_at(address):
            return exact[0]
        for symbol in self.starting_at(likely) if likely else ():
            if symbol.address <= address < symbol.address + symbol.size:
                return symbol
        before = [symbol for table in self._tables for symbol in table.before(address)]
        fitting = [s for s in before if address < s.address + s.size or not s.size]
        return min(fitting, key=lambda s: (not s.size, -s.address, _preference(s)), default=None)

    def function_names(self) -> set[str]:
        return {symbol.name for symbol in self.named("*") if symbol.may_be_code}


class _Table:
    def __init__(self, elf: ElfFile, section: Section, base: Callable[[int], int]) -> None:
        self._elf, self._section, self._base = elf, section, base
        self._layout = struct.Struct(elf.order + ("IBBHQQ" if elf.is_64_bit else "IIIBBH"))
        self._count = section.size // self._layout.size
        self._searches = 0
        self._symbol = lru_cache(_MOST_KEPT)(self._read_symbol)

    def named(self, name: str) -> Iterator[SymbolDefinition]:
        strings = self._strings
        if is_glob(name):
            hits = text.occurrences(strings, longest_literal(name))
            starts = (
                {s for at in hits for s in range(strings.rfind(0, 0, at) + 1, at + 1)}
                if longest_literal(name)
                else set(self._name_offsets)
            )
            symbols = map(self._symbol, filter(None, self._with_names_at(starts)))
            return (symbol for symbol in symbols if _matches(symbol.name, name))
        wanted = text.encode(name)
        hits = text.occurrences(strings, wanted)
        starts = {at for at in hits if strings[at + len(wanted) : at + len(wanted) + 1] in b"\0.@"}
        return map(self._symbol, self._with_names_at(starts))

    def _with_names_at(self, starts: set[int]) -> Iterable[int]:
        """The symbols' numbers, in order. A kernel has too many for a loop in Python."""
        if len(starts) > _FEW_SEARCHES:
            return compress(count(), map(starts.__contains__, self._name_offsets))
        return sorted(n for start in starts for n in self._search(self._name_offsets, start))

    def at(self, address: int) -> Iterator[SymbolDefinition]:
        self._searches += 1
        if self._searches <= _FEW_SEARCHES:
            return map(self._symbol, self._search(self._addresses, address))
        addresses = self._sorted_addresses
        first = bisect_left(addresses, address)
        return map(self._symbol, self._order[first : bisect_right(addresses, address, first)])

    @staticmethod
    def _search(column: array[int], value: int) -> Iterator[int]:
        width = column.itemsize
        if 0 <= value < 1 << 8 * width:
            hits = text.occurrences(column.tobytes(), value.to_bytes(width, sys.byteorder))
            yield from (at // width for at in hits if at % width == 0)

    def before(self, address: int) -> Iterator[SymbolDefinition]:
        """The code symbols before `address`, back to the nearest with a size and its aliases."""
        sized = None
        for rank in range(self._rank(address) - 1, -1, -1):
            symbol = self._symbol(self._order[rank])
            if sized is not None and symbol.address != sized:
                return
            if symbol.may_be_code:
                sized = symbol.address if symbol.size else sized
                yield symbol

    def _rank(self, address: int) -> int:
        return bisect_right(self._sorted_addresses, address)

    @cached_property
    def _data(self) -> bytes:
        return self._elf.contents(self._section)[: self._count * self._layout.size]

    @cached_property
    def _strings(self) -> bytes:
        return self._elf.contents(self._elf.section_at(self._section.link))

    @cached_property
    def _name_offsets(self) -> array[int]:
        return self._column("I", 0)

    @cached_property
    def _addresses(self) -> array[int]:
        if self._elf.type == "ET_REL":
            return array("Q", (self._symbol(n).address % (1 << 64) for n in range(self._count)))
        return self._column("Q" if self._elf.is_64_bit else "I", 1)

    @cached_property
    def _order(self) -> list[int]:
        return sorted(range(self._count), key=self._addresses.__getitem__)

    @cached_property
    def _sorted_addresses(self) -> array[int]:
        return array("Q", map(self._addresses.__getitem__, self._order))

    def _column(self, code: str, index: int) -> array[int]:
        words = array(code, self._data)
        if self._elf.byte_order != "little":
            words.byteswap()
        return words[index :: self._layout.size // words.itemsize]

    def _read_symbol(self, number: int) -> SymbolDefinition:
        fields = self._layout.unpack_from(self._data, number * self._layout.size)
        if not self._elf.is_64_bit:
            fields = (fields[0], *fields[3:], *fields[1:3])
        start, info, other, section, value, size = fields
        full = text.decode(self._strings[start : max(self._strings.find(0, start), start)])
        name, at, version = full.partition("@")
        is_default = not at or version.startswith("@")
        if number < len(self._versions):
            version, is_default = self._versions[number]
        kind = info & 15
        if kind == STT_NOTYPE and section and not self._elf.has_section_headers:
            kind = STT_OBJECT  # constants may share the code's segment, and must get no breakpoint
        place = value + self._base(section), size, kind, info >> 4 == STB_LOCAL, section
        return SymbolDefinition(
            name, *place, version.lstrip("@"), is_default, other & 3 == _STV_HIDDEN
        )

    @cached_property
    def _versions(self) -> list[tuple[str, bool]]:
        by_type = {section.type: section for section in self._elf.sections}
        numbers, defined = by_type.get("SHT_GNU_versym"), by_type.get("SHT_GNU_verdef")
        if self._section.type != "SHT_DYNSYM" or not numbers or not defined:
            return []
        with decoding("the table of symbol versions"):
            names = dict(self._version_names(self._elf.contents(defined)))
            words = struct.iter_unpack(self._elf.order + "H", self._elf.contents(numbers))
            return [
                (names.get(w & ~_HIDDEN_VERSION, ""), not w & _HIDDEN_VERSION) for (w,) in words
            ]

    def _version_names(self, definitions: bytes) -> Iterator[tuple[int, str]]:
        at, order = 0, self._elf.order
        while True:
            number, name_at, following = struct.unpack_from(order + "4xH6xII", definitions, at)
            (start,) = struct.unpack_from(order + "I", definitions, at + name_at)
            if number > 1:
                yield number, text.c_string(self._strings[start : start + 256])
            if not following:
                return
            at += following


def _matches(symbol: str, glob: str) -> bool:
    if symbol == glob:  # such as Go's `main.f[go.shape.int]`
        return True
    return fnmatchcase(symbol, glob) or ("." in symbol and fnmatchcase(symbol.split(".")[0], glob))


def _preference(symbol: SymbolDefinition) -> tuple[bool, bool, int, str]:
    underscores = len(symbol.name) - len(symbol.name.lstrip("_"))
    return symbol.type == STT_NOTYPE, symbol.is_local, underscores, symbol.name
