"""Looks up addresses in a kallsyms listing, parsing only the lines that it lands on."""

from __future__ import annotations

import re
from bisect import bisect_right
from functools import cached_property
from operator import itemgetter

from bpfload import text
from bpfload.errors import UsageError
from bpfload.formats.kallsyms import Kallsyms, KernelSymbol

_DIGITS = 16
_address = itemgetter(slice(_DIGITS))
_IRREGULAR = re.compile(rb"\n(?![0-9a-f]{16} |\Z)")


def read_listing(path: str | None) -> bytes | None:
    """The file that --kallsyms names, if any."""
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            return file.read(1 << 28)
    except OSError as error:
        raise UsageError(f"cannot read {path}", error.strerror or "") from None


class KallsymsIndex(Kallsyms):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.data = data

    def containing(self, address: int) -> KernelSymbol | None:
        symbol = self._parsed(self._position(address) - 1)
        return symbol if symbol and symbol.address else None

    def after(self, address: int) -> KernelSymbol | None:
        return self._parsed(self._position(address))

    def beyond_image(self) -> KallsymsIndex:
        """The symbols of modules and BPF code. /proc/kallsyms has them last, and they are few."""
        first = self.data.find(b"\t[")
        return KallsymsIndex(
            self.data[self.data.rfind(b"\n", 0, first) + 1 :] if first > 0 else b""
        )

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
    def _lines(self) -> list[bytes]:
        # As the kernel writes them, addresses sort as text.
        if not _IRREGULAR.search(b"\n" + self.data):
            return sorted(self.data.splitlines(), key=_address)
        return [text.encode(_line(symbol)) for symbol in self.symbols]


def _line(symbol: KernelSymbol) -> str:
    module = f" [{symbol.module}]" if symbol.module else ""
    return f"{symbol.address:016x} {symbol.type} {symbol.name}{module}"
