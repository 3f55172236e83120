"""Split DWARF: the binary keeps a skeleton of each unit, and the rest lies in a .dwo or .dwp."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

from bpfload.formats.dwarf.cursor import Cursor, Data
from bpfload.formats.dwarf.debugfile import inside, section_data
from bpfload.formats.dwarf.units import Dwarf, Unit
from bpfload.formats.elf.file import ElfFile, decoding

# The sections of a package, as its index numbers them in each version.
_COLUMNS = {
    2: {1: "info", 3: "abbrev", 5: "loc", 6: "str_offsets"},
    5: {1: "info", 3: "abbrev", 5: "loclists", 6: "str_offsets", 8: "rnglists"},
}


def split_name(unit: Unit) -> str:
    """The .dwo file that a skeleton stands for; empty for any other unit."""
    return unit.root.string("dwo_name") or unit.root.string("GNU_dwo_name")


class SplitFiles:
    def __init__(self, binaries: Sequence[str], root: str) -> None:
        self._binaries, self._root = binaries, root

    def open(self, skeleton: Unit) -> Dwarf | None:
        """The rest of a unit, unless that is missing or from another build."""
        wanted = _identity(skeleton)
        for dwarf in self._candidates(skeleton):
            if any(_identity(unit) == wanted for unit in dwarf.each_unit()):
                return dwarf
        return None

    def _candidates(self, skeleton: Unit) -> Iterator[Dwarf]:
        for package in self._packages:
            if dwarf := package.part(skeleton):
                yield dwarf
        name = split_name(skeleton)
        paths = [inside(self._root, os.path.join(skeleton.root.string("comp_dir"), name))]
        for folder in map(os.path.dirname, self._binaries):
            paths += [os.path.join(folder, name), os.path.join(folder, os.path.basename(name))]
        for path in filter(os.path.isfile, paths):
            yield _Package(path).whole(skeleton)

    @cached_property
    def _packages(self) -> list[_Package]:
        paths = dict.fromkeys(f"{binary}.dwp" for binary in self._binaries)
        return [_Package(path) for path in paths if os.path.isfile(path)]


class _Package:
    def __init__(self, path: str) -> None:
        elf = ElfFile.open(path)
        self._index = section_data(elf, ".debug_cu_index")
        self._section = cache(lambda name: section_data(elf, f".debug_{name}.dwo"))
        self._strings = bytes(self._section("str"))

    def whole(self, skeleton: Unit) -> Dwarf:
        return Dwarf(self._section, skeleton)

    def part(self, skeleton: Unit) -> Dwarf | None:
        spans = self._spans.get(_identity(skeleton))

        def read(name: str) -> Data:
            if name == "str":
                return self._strings
            return self._section(name)[spans[name]] if spans and name in spans else b""

        return Dwarf(read, skeleton) if spans else None

    @cached_property
    def _spans(self) -> dict[int, dict[str, slice]]:
        cursor = Cursor(self._index)

        def numbers(code: str, count: int) -> list[int]:
            return memoryview(cursor.take(struct.calcsize(code) * count)).cast(code).tolist()  # type: ignore[call-overload,no-any-return]

        with decoding("the index of the .dwp file"):
            version, width, units, slots = numbers("I", 4)
            identities, rows = numbers("Q", slots), numbers("I", slots)
            names = [_COLUMNS[version].get(column) for column in numbers("I", width)]
            starts, sizes = numbers("I", units * width), numbers("I", units * width)
            return {
                identity: {
                    name: slice(starts[at], starts[at] + sizes[at])
                    for at, name in enumerate(names, (row - 1) * width)
                    if name
                }
                for identity, row in zip(identities, rows, strict=True)
                if row
            }


def _identity(unit: Unit) -> int:
    return unit.identity or unit.root.own("GNU_dwo_id") or 0
