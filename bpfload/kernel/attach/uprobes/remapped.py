"""Finds probed code that a process runs from a copy: on huge pages, or in another file."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Sequence
from typing import cast

from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.sites import SiteRefused
from bpfload.kernel.attach.uprobes.probed import ProbedFile
from bpfload.kernel.host import files
from bpfload.objects.hooks import Uprobe
from bpfload.proc import MemoryMapping

_REMEDY = "start the program with that remapping turned off, or `bpfload record`"


def errors(
    file: ProbedFile, pid: int, mappings: Sequence[MemoryMapping]
) -> Iterator[tuple[int, SiteRefused]]:
    """One for each such site, with its place."""
    own = [m for m in mappings if file.version and m.inode == file.version.inode[1]]
    starts, ends = {m.start for m in own}, {m.end for m in own}
    # The copy fills a hole in the file's mappings.
    others = [m for m in mappings if m.is_code and m not in own]
    if not (starts & {m.end for m in others} and ends & {m.start for m in others}):
        return
    for place, site in file.sites.items():
        offset = cast("Uprobe", site.point).file_offset
        if not any(m.is_code and 0 <= offset - m.offset < m.end - m.start for m in own):
            cause = (
                f"process {pid} has remapped that code to other memory, as is done for huge pages,"
                " and a uprobe fires only in a mapping of the file"
            )
            yield place, SiteRefused(f"cannot attach to {site.place}", cause, _REMEDY)


def other_copy(file: ProbedFile, pid: int, mappings: Sequence[MemoryMapping]) -> Iterator[Gap]:
    """A process may run an installed copy of the probed file, or another build of it."""
    if not (file.fd and file.version) or any(m.inode == file.version.inode[1] for m in mappings):
        return
    name = os.path.basename(file.path)
    for path in dict.fromkeys(m.path for m in mappings if m.is_code and m.inode):
        if os.path.basename(path) == name or files.has_contents_of(path, file.fd):
            what = f"process {pid} runs {path}, and not {file.path}"
            yield Gap("other_file", f"{what}, so its calls are not seen; probe {path} instead")


def copied_breakpoints(probed: Sequence[ProbedFile], traps: dict[int, int]) -> list[Gap]:
    """Explain the traps that lie where a site does in its page, as a copy of whole pages keeps it.

    `traps` has a task for each such offset.
    """
    points = (cast("Uprobe", site.point) for file in probed for site in file.sites.values())
    for point in points if traps else ():
        if task := traps.get(point.file_offset % mmap.PAGESIZE):
            message = (
                f"task {task} got SIGTRAP, most likely from a copy of the breakpoint at {point}:"
                " a program that remaps its code, as is done for huge pages, copies breakpoints"
                f" too, and the kernel does not know the copies; {_REMEDY}"
            )
            return [Gap("copied_breakpoint", message)]
    return []
