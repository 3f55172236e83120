"""The files that one target's probes lie in, each read and analysed once."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, proxy

from bpfload.errors import BpfError
from bpfload.file_version import version_of
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.image import Image
from bpfload.sites import binaries
from bpfload.sites.code import imports
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.hazards import has_fragile_calls
from bpfload.sites.code.text import ProgramText
from bpfload.sites.functions import defining_library
from bpfload.target import Target
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.sites.code.references import References

_LIBRARIES: WeakKeyDictionary[Target, Library] = WeakKeyDictionary()
_REFERENCES: WeakKeyDictionary[ProgramText, References] = WeakKeyDictionary()


class NativeFunction(NamedTuple):
    text: ProgramText
    address: int

    def __str__(self) -> str:
        return self.text.name_of(self.address)


class Library:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._images: dict[tuple[object, ...], Image] = {}
        self._texts: dict[tuple[object, ...], ProgramText] = {}
        self.body: Callable[[NativeFunction], Body] = cache(lambda function: Body(*function))
        self._definer = cache(self._find_definer)

    def image(self, path: str, root: str = "") -> Image:
        """Open a file with its debug info, which is looked for under `root`."""
        key = path, version_of(path)
        if key not in self._images:
            self._images[key] = Image(ElfFile.open(path), root)
        return self._images[key]

    def text(self, path: str) -> ProgramText:
        """Read a program's code. That is not worth a search for debug info, or a download."""
        key = path, version_of(path)
        if key not in self._texts:
            image = self._images.get(key)
            if image is None:
                elf = ElfFile.open(path)
                image = Image(elf, binaries.root_of(self._target), debug=elf)
            is_fragile = has_fragile_calls(image.elf, self._target)
            self._texts[key] = ProgramText(image, has_fragile_calls=is_fragile)
        return self._texts[key]

    def imported(self, text: ProgramText, slot: int, abroad: bool) -> list[NativeFunction]:
        """Where the pointer at `slot` probably leads. Only with `abroad` to another file."""
        finder = self._definer if abroad else lambda *_: None
        callees = imports.callees(text, slot, finder) if slot else []
        return [NativeFunction(*callee) for callee in callees]

    def _find_definer(self, importer: ProgramText, name: str) -> ProgramText | None:
        root = importer.image.root
        with suppress(BpfError):
            if path := defining_library(importer.image.elf, name, root):
                seen = path.removeprefix(root) if root else os.path.realpath(path)
                found = self.text(binaries.find_binary(seen, self._target))
                return found if found.arch == importer.arch else None
        return None


def references_of(text: ProgramText) -> References:
    """They last as long as their text does."""
    from bpfload.sites.code.references import References  # only a probe that moves needs them

    if text not in _REFERENCES:
        _REFERENCES[text] = References(proxy(text))
    return _REFERENCES[text]


def library_of(target: Target) -> Library:
    """It lasts as long as its target does."""
    if target not in _LIBRARIES:
        _LIBRARIES[target] = Library(proxy(target))
    return _LIBRARIES[target]
