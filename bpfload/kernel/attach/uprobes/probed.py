"""A probed file, and what is asked of each way of putting uprobes in one."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Protocol

from bpfload.file_version import FileVersion, version_of
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import Link
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.host import files
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.runtime.process import Process
from bpfload.planner.plan import PlannedProgram
from bpfload.tuples import NamedTuple

_NUMBERS = count()


class ProbedFile:
    """The sites that one plan has in one version of a file. It may have several paths."""

    def __init__(self, path: str, version: FileVersion | None) -> None:
        self.number, self.path, self.paths = next(_NUMBERS), path, {path}
        self.version = version  # None if there was no such file
        self.aliases: dict[str, object] = {}  # further paths to it, each with its `stamp_of`
        self.sites: dict[int, LoadedSite] = {}  # by their place among the session's
        self.links: list[Link] = []
        self.fd: Fd | None = None  # while it is attached
        self.changed_ns = 0  # its ctime then
        self.released = False  # has it been let go of, for a writer?

    def keep(self, attached: Sequence[LoadedSite]) -> list[Link]:
        """Take the sites back, in the same order, and give their links."""
        self.sites = dict(zip(self.sites, attached, strict=True))
        links = list(dict.fromkeys(site.link for site in attached if site.link))
        self.links = [*(link for link in self.links if not link.closed), *links]
        return links

    def is_at(self, path: str, version: FileVersion | None) -> bool:
        """Whether a path that now has this version leads to it."""
        if path in self.paths and self.version == version:
            return True
        return path in self.aliases and self.aliases[path] == stamp_of(path)

    @property
    def may_be_copied_up(self) -> bool:
        """After a chmod, a container's overlay runs a copy, which only its ctime tells apart."""
        is_there = self.path.startswith("/proc/") and version_of(self.path) == self.version
        return is_there and not self.is_as_it_was and files.is_in_overlay(self.path)

    @property
    def is_as_it_was(self) -> bool:
        """A writer can put back the time of modification, but not this one."""
        with suppress(OSError):
            return os.stat(self.path).st_ctime_ns == self.changed_ns
        return False


def stamp_of(path: str) -> object:
    with suppress(OSError):
        return version_of(path), os.stat(path).st_ctime_ns
    return object()  # equal to no other


class Audience(NamedTuple):
    """Who is traced."""

    processes: Sequence[Process]  # those that were spawned or followed; none stands for everyone
    inherit: bool


class Way(Protocol):
    def fitted(self, planned: PlannedProgram) -> PlannedProgram:
        """The program as this way needs it loaded."""

    def attach(self, file: ProbedFile, audience: Audience, partial: bool) -> None:
        """Give the sites of an open file their links, or errors. This may be repeated."""

    def admit(self, audience: Audience, descendants: Iterable[int]) -> None:
        """Called once the processes are marked."""

    def overwritten(self, file: ProbedFile) -> bool:
        """Whether somebody has opened the file for writing."""

    def let_go(self, probed: Sequence[ProbedFile]) -> None:
        """Remove their breakpoints and close their links."""

    def take_off(self, file: ProbedFile, links: Sequence[Link]) -> None:
        """Likewise for only these links, whose sites the file no longer has."""

    def outlast(self, links: Sequence[Link]) -> None:
        """These have been pinned, and must go on working."""

    def gaps(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        """What may have been missed so far."""

    def close(self, probed: Sequence[ProbedFile]) -> list[Gap]:
        """Let go of the last files."""


@contextmanager
def mapped(paths: Iterable[str]) -> Iterator[None]:
    """Map files, for this process and for any that it forks meanwhile.

    The kernel decodes a uprobe's instruction only for a process that maps the file. If that
    comes after attaching, it tells nobody of one that it cannot probe, which never fires.
    """
    with ExitStack() as mappings:
        for path in paths:
            # Attaching will say what is wrong with such a file.
            with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
                mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
                mappings.enter_context(mapping)
        yield
