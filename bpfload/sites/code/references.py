"""Proves that control reaches an instruction only from the one before it.

A jump may come from anywhere in the file: a `.cold` piece returns to its function, and assembly
enters its neighbour half way. Decoding all that would take seconds, so the bytes are searched.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from bpfload._native import find_references
from bpfload.formats.elf import dynamic
from bpfload.formats.elf.headers import PF_X
from bpfload.sites.code.text import Extent, ProgramText

_SHORT_JUMP = rb"[\x70-\x7f\xe0-\xe3\xeb](?=(.))"
_JUMP_BY_REGISTER = {
    "x86_64": rb"\xff[\xe0-\xe7]",
    "arm64": rb"[\0\x20\x40\x60\x80\xa0\xc0\xe0][\0-\3]\x1f\xd6",
}
_SHORT_REACH = 130  # bytes from the start of such a jump to its target
_LARGEST_IMAGE, _LARGEST_DECODED = 1 << 29, 1 << 13
_DT_TEXTREL, _DT_FLAGS, _DF_TEXTREL = 22, 30, 4


class References:
    def __init__(self, text: ProgramText) -> None:
        self._text, elf = text, text.image.elf
        loaded = [s for s in elf.segments if s.type == "PT_LOAD"]
        code = _span([(s.address, s.file_size) for s in loaded if s.flags & PF_X])
        image, tags = _span([(s.address, s.file_size) for s in loaded]), dict(dynamic.tags(elf))
        self._start, self._reached, self._taken, self._near = code[0], b"", b"", b""
        # The loader may patch the code, and then the file does not show what runs.
        is_patched = _DT_TEXTREL in tags or tags.get(_DT_FLAGS, 0) & _DF_TEXTREL
        sizes = image[1], sum(s.file_size for s in loaded)
        if not is_patched and max(sizes) <= _LARGEST_IMAGE:
            segments = tuple(
                (s.address, elf.data[s.offset : s.offset + s.file_size], bool(s.flags & PF_X))
                for s in loaded
            )
            self._reached, self._taken, self._near = find_references(
                segments, code, image, text.arch.name == "x86_64", elf.type == "ET_EXEC"
            )

    def may_enter(self, function: Extent, addresses: Collection[int]) -> bool:
        """Whether anything but the instruction before may lead to one of these in that function."""
        bits = [address - self._start for address in addresses]
        if not 0 <= min(bits) <= max(bits) < 8 * len(self._reached):
            return True
        return (
            _has_any(self._reached, bits)
            or self._computes_labels(function)
            or (_has_any(self._near, bits) and self._has_short_jump(addresses))
        )

    def _computes_labels(self, function: Extent) -> bool:
        """Whether it may jump to a label plus a distance, as a computed `goto` can."""
        arch = self._text.arch.name
        first, end = function.start + 1 - self._start, function.end - self._start
        taken = int.from_bytes(self._taken[first >> 3 : (end >> 3) + 1], "little") >> (first & 7)
        # arm64's switches work so, and it takes two instructions to load an address there.
        if arch == "x86_64" and not taken & (1 << end - first) - 1:
            return False
        return bool(re.search(_JUMP_BY_REGISTER[arch], self._text.image.read(*function)))

    def _has_short_jump(self, addresses: Collection[int]) -> bool:
        image = self._text.image
        section = image.section_of(min(addresses))
        start = max(min(addresses) - _SHORT_REACH, section.address if section else 0)
        nearby = image.read(start, max(addresses) + _SHORT_REACH)
        for jump in re.finditer(_SHORT_JUMP, nearby, re.DOTALL):
            source = start + jump.start()
            target = source + 2 + (jump[1][0] ^ 0x80) - 0x80
            if target in addresses and not self._only_looks_like_jump(source, target):
                return True
        return False

    def _only_looks_like_jump(self, source: int, target: int) -> bool:
        piece = self._text.extent_of(source)
        if not piece or not piece.holds(source) or source - piece.start > _LARGEST_DECODED:
            return False
        code = self._text.code(Extent(piece.start, min(piece.end, source + _SHORT_REACH)))
        return code.is_inside_instruction(source) and target not in code.targets


def _has_any(bitmap: bytes, bits: list[int]) -> bool:
    return any(bitmap[bit >> 3] >> (bit & 7) & 1 for bit in bits)


def _span(parts: list[tuple[int, int]]) -> tuple[int, int]:
    """The start and the size of what holds them all."""
    start = min((address for address, _ in parts), default=0)
    return start, max((address + size for address, size in parts), default=0) - start
