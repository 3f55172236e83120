"""The kernel's symbols, as /proc/kallsyms lists them."""

from __future__ import annotations

import re
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

from bpfload import text

_LINE = re.compile(r"^[ \t]*([0-9a-fA-F]+)[ \t]+(\S)[ \t]+(\S+)(?:[ \t]+\[(.*)\])?", re.MULTILINE)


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
        self._text = text.decode_file(data).replace("\r", "\n")

    def named(self, name: str, clones: bool = False) -> list[KernelSymbol]:
        """Every symbol of this name, and with `clones` those such as `name.isra.0`.

        It searches the text, as parsing all of it is slow.
        """
        found = []
        for hit in re.finditer(re.escape(name) + r"(\.\S+)?" * clones + r"(?!\S)", self._text):
            line = _LINE.match(self._text, self._text.rfind("\n", 0, hit.start()) + 1)
            if line and line.span(3) == hit.span():
                found.append(_symbol(*line.groups("")))
        return found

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
        """The last symbol at or before `address`."""
        index = bisect_right(self.symbols, address, key=lambda symbol: symbol.address)
        return self.symbols[index - 1] if index and self.symbols[index - 1].address else None


def _symbol(address: str, letter: str, name: str, module: str) -> KernelSymbol:
    return KernelSymbol(int(address, 16), letter, name, module or None)
