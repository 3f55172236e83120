"""Recognises code that a process has moved into other memory, as servers do for huge pages."""

from __future__ import annotations

import mmap

from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.headers import PF_X, Segment
from bpfload.perfdata.records import Mmap
from bpfload.stacks import procfs

_COMPARED = 4096
# Breakpoints and patches may be in the copy.
_LEAST_SHARE_EQUAL = 0.9


def original(copy: Mmap, neighbour: Mmap, file: ElfFile, is_certain: bool) -> Mmap | None:
    """Returns the mapping of `file` that `copy` has replaced, if it holds the same code.

    `neighbour` maps some part of that file. `is_certain` decides where the memory tells nothing:
    if the process has gone, or has yet to fill it.
    """
    loads = [segment for segment in file.segments if segment.type == "PT_LOAD"]
    # Segments may share a page of the file, so each gives a guess at where the file was loaded.
    bases = [
        neighbour.address - neighbour.offset + segment.offset - segment.address
        for segment in sorted(loads, key=lambda segment: not segment.flags & PF_X)
        if _page(segment.offset) <= neighbour.offset < segment.offset + segment.file_size
    ]
    for base in bases:
        for code in (segment for segment in loads if segment.flags & PF_X):
            if found := _overlap(copy, neighbour, base, code):
                expected = file.data[found.offset : found.offset + min(found.length, _COMPARED)]
                memory = procfs.memory(copy.pid, found.address, len(expected))
                equal = sum(a == b for a, b in zip(memory, expected, strict=False))
                if equal >= _LEAST_SHARE_EQUAL * len(expected) if any(memory) else is_certain:
                    return found
    return None


def _overlap(copy: Mmap, neighbour: Mmap, base: int, code: Segment) -> Mmap | None:
    start = max(copy.address, _page(base + code.address))
    end = min(copy.address + copy.length, -_page(-(base + code.address + code.file_size)))
    offset = start - base - code.address + code.offset
    if start >= end or offset < 0:
        return None
    place = neighbour._replace(address=start, length=end - start, offset=offset)
    return place._replace(pid=copy.pid, tid=copy.tid, prot=copy.prot)


def _page(address: int) -> int:
    return address & -mmap.PAGESIZE
