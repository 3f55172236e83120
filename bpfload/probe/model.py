"""A probe as the user defines it, and the sites that it resolves to.

The fields here are what the linker and the attach layer read. The resolvers add their own.
"""

from __future__ import annotations

from typing import NamedTuple


class Probe(NamedTuple):
    """perf's pev. `str(probe)` gives the definition back."""

    name: str
    point: object
    args: tuple[object, ...] = ()
    binary: str | None = None  # exec=
    module: str | None = None
    inlines: bool = True
    args_struct: bool = False


class Site(NamedTuple):
    """perf's tev: one address, and how to fetch each argument there."""

    function: str
    address: int  # as the ELF file or kallsyms has it; 0 if unknown
    file: str | None = None
    line: int | None = None
    is_return: bool = False
    fetches: tuple[object, ...] = ()
    # In a program: the binary's path as we can open it, and the offset in that file.
    binary: str | None = None
    file_offset: int = 0
    # In the kernel: symbol + offset, or the run-time address where the name is not unique.
    symbol: str | None = None
    symbol_offset: int = 0
    kernel_address: int = 0
    module: str | None = None


class Resolution(NamedTuple):
    sites: tuple[Site, ...]
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # what could not be learned from the target
