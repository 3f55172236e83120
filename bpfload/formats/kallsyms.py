"""The kernel's symbols, as /proc/kallsyms lists them."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from operator import itemgetter

from bpfload import text
from bpfload.formats.elf.symtab import longest_literal
from bpfload.tuples import NamedTuple

_LINE = re.compile(r"^[ \t]*([0-9a-fA-F]+)[ \t]+(\S)[ \t]+(\S+)(?:[ \t]+\[(.*)\])?", re.MULTILINE)
_DIGITS = 16
_FEW_SEARCHES = 64  # after these, as for the sites of a glob, parsing every line pays
_address = itemgetter(slice(_DIGITS))
_IRREGULAR = re.compile(rb"\n(?![0-9a-f]{16} |\Z)")


class KernelSymbol(NamedTuple):
    address: int  # 0 where the kernel hides addresses from this user
    type: str  # nm's letter
    name: str
    module: str | None

    @property
    def is_code(self) -> bool:
        return self.type in "tTwW"


class Kallsyms:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._searches = 0

    def named(self, name: str, clones: bool = False) -> list[KernelSymbol]:
        """Every symbol of this name, and with `clones` those such as `name.isra.0`.

        The first few look-ups search the text, as parsing all of it is slow.
        """
        self._searches += 1
        if self._searches > _FEW_SEARCHES:
            kin = self._by_stem.get(name.partition(".")[0], ())
            return [s for s in kin if s.name == name or (clones and s.name.startswith(f"{name}."))]
        found = []
        for hit in re.finditer(re.escape(name) + r"(\.\S+)?" * clones + r"(?!\S)", self._text):
            line = _LINE.match(self._text, self._text.rfind("\n", 0, hit.start()) + 1)
            if line and line.span(3) == hit.span():
                found.append(_symbol(*line.groups("")))
        return found

    def lasting_code(self, glob: str) -> list[KernelSymbol]:
        """The code symbols that may fit a glob, but for those that are freed after start-up.

        Only the lines that have the glob's longest literal part are parsed.
        """
        data, literal = self.data, longest_literal(glob)
        start, end = (data.find(b" _%binittext\n" % mark) for mark in (b"s", b"e"))
        if 0 <= start < end:  # the file goes by address, also where it hides them
            data = data[: data.rfind(b"\n", 0, start) + 1] + data[data.find(b"\n", end) + 1 :]
        lines = b"\n".join(line for line in data.splitlines() if literal in line)
        return [symbol for symbol in Kallsyms(lines).symbols if symbol.is_code]

    def has_module(self, module: str) -> bool:
        return f"[{module}]" in self._text

    @cached_property
    def hides_addresses(self) -> bool:
        """Say whether every address is 0. A per-CPU symbol's can truly be."""
        return not re.search(r"^[ \t]*0*[1-9a-fA-F]", self._text, re.MULTILINE)

    @cached_property
    def symbols(self) -> list[KernelSymbol]:
        """All of them, by address."""
        symbols = [_symbol(*fields) for fields in _LINE.findall(self._text)]
        return sorted(symbols, key=lambda symbol: symbol.address)

    def containing(self, address: int) -> KernelSymbol | None:
        """The last symbol at or before `address`. Only the line that it lands on is parsed."""
        symbol = self._parsed(self._position(address) - 1)
        return symbol if symbol and symbol.address else None

    def starting_at(self, address: int) -> list[KernelSymbol]:
        """Every name that an address has."""
        lines = range(self._position(address - 1), self._position(address))
        return [symbol for symbol in map(self._parsed, lines) if symbol]

    def after(self, address: int) -> KernelSymbol | None:
        return self._parsed(self._position(address))

    def beyond_image(self) -> Kallsyms:
        """The symbols of modules and BPF code. /proc/kallsyms has them last, and they are few."""
        first = self.data.find(b"\t[")
        return Kallsyms(self.data[self.data.rfind(b"\n", 0, first) + 1 :] if first > 0 else b"")

    def address(self, name: str) -> int:
        """0 if the symbol is absent or hidden."""
        return next((symbol.address for symbol in self.named(name)), 0)

    def _position(self, address: int) -> int:
        return bisect_right(self._lines, b"%016x" % max(address, 0), key=_address)

    def _parsed(self, index: int) -> KernelSymbol | None:
        if not 0 <= index < len(self._lines):
            return None
        return next(iter(Kallsyms(self._lines[index]).symbols), None)

    @cached_property
    def _by_stem(self) -> dict[str, list[KernelSymbol]]:
        """By the part of the name before any dot, and in the order of the text."""
        found = defaultdict(list)
        for fields in _LINE.findall(self._text):
            found[fields[2].partition(".")[0]].append(_symbol(*fields))
        return found

    @cached_property
    def _text(self) -> str:
        return text.decode_file(self.data).replace("\r", "\n")

    @cached_property
    def _lines(self) -> list[bytes]:
        # As the kernel writes them, addresses sort as text.
        if not _IRREGULAR.search(b"\n" + self.data):
            return sorted(self.data.splitlines(), key=_address)
        return [text.encode(_line(symbol)) for symbol in self.symbols]


def _line(symbol: KernelSymbol) -> str:
    module = f" [{symbol.module}]" if symbol.module else ""
    return f"{symbol.address:016x} {symbol.type} {symbol.name}{module}"


def _symbol(address: str, letter: str, name: str, module: str) -> KernelSymbol:
    return KernelSymbol(int(address, 16), letter, name, module or None)
