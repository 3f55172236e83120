"""The links of a session, as processes and files come and go."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import count
from typing import TYPE_CHECKING, cast

from bpfload.errors import KernelError
from bpfload.file_version import version_of
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.sites import LoadedSite, attach_all
from bpfload.kernel.attach.uprobes import remapped
from bpfload.kernel.attach.uprobes.probed import Audience, ProbedFile, Way, mapped
from bpfload.kernel.host import files, processes
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.programs import Program
from bpfload.lang.model import listed
from bpfload.objects.hooks import BtfHook, Kprobe, OpsMember, Uprobe

if TYPE_CHECKING:
    from bpfload.kernel.attach.kretprobes import Kretprobes

_NO_FILE = {errno.ENOENT: ("there is no such file", "check the path")}


class Attachments:
    """`way` attaches the uprobes, if there are any."""

    def __init__(self, maps: Mapping[str, Map], way: Way | None, *, partial: bool) -> None:
        self.files: list[ProbedFile] = []
        self._maps, self._way, self._partial = maps, way, partial
        self._others: dict[int, LoadedSite] = {}  # all but uprobes, by their place among the sites
        self._links: list[Link] = []  # theirs
        self._kretprobes: Kretprobes | None = None  # while attached, if there are any
        self._places = count()
        self._audience: Audience | None = None  # while attached
        self._taken_off: set[str] = set()  # probes
        self._skips_told = Counter[Program]()

    @property
    def sites(self) -> list[LoadedSite]:
        placed = dict(self._others)
        for file in self.files:
            placed |= file.sites
        return [placed[place] for place in sorted(placed)]

    @property
    def links(self) -> list[Link]:
        links = [*self._links, *(link for file in self.files for link in file.links)]
        return [link for link in links if not link.closed]

    def add(self, sites: Iterable[LoadedSite]) -> None:
        """Those of a later plan are uprobes, and are attached at once if the others are."""
        by_path: dict[str, ProbedFile] = {}
        by_version: dict[object, ProbedFile] = {}
        for site in sites:
            if not isinstance(site.point, Uprobe):
                self._others[next(self._places)] = site
                continue
            if (path := site.point.path) not in by_path:
                version = version_of(path)
                by_path[path] = by_version.setdefault(version or path, ProbedFile(path, version))
                by_path[path].paths.add(path)
            if site.program.planned.probe not in self._taken_off:
                by_path[path].sites[next(self._places)] = site
        with ExitStack() as undo:
            self.files += by_version.values()
            undo.callback(self.remove, [*by_version.values()])
            self.keep_up()
            undo.pop_all()

    def remove(self, probed: Sequence[ProbedFile]) -> None:
        self.files = [file for file in self.files if file not in probed]
        self._let_go(probed)

    def take_off(self, probes: Iterable[str]) -> None:
        """Detach these probes for good. Each has links of its own, so the others miss nothing."""
        self._taken_off.update(probes)
        close_all(self._drop(self._others))
        for file in self.files:
            if (links := self._drop(file.sites)) and self._way and file.fd:
                self._way.take_off(file, links)

    def take_away(
        self,
        places: Collection[tuple[str, int]],
        next_shift: Callable[[list[LoadedSite]], AbstractContextManager[list[LoadedSite]]],
    ) -> None:
        """Remove the uprobes at these files and offsets. The others go over to the next shift."""
        # The name of a file that has been replaced leads to another.
        if any(version_of(file.path) != file.version for file in self.files):
            return
        sites = [site for file in self.files for site in file.sites.values() if not site.error]
        kept = [site for site in sites if cast("Uprobe", site.point).named_place not in places]
        if len(kept) < len(sites):
            earlier = [*self.files]
            with next_shift(kept) as copies:
                self.add(copies)
            self.remove(earlier)

    def _drop(self, sites: dict[int, LoadedSite]) -> list[Link]:
        places = [n for n, site in sites.items() if site.program.planned.probe in self._taken_off]
        return list(dict.fromkeys(link for place in places if (link := sites.pop(place).link)))

    def attach(self, audience: Audience) -> None:
        """Attach what is not yet."""
        if not self._audience:
            places = [
                n for n, site in self._others.items() if not isinstance(site.point, OpsMember)
            ]
            others = [self._others[place] for place in places]
            if returns := sum(map(_is_kretprobe, others)):
                from bpfload.kernel.attach.kretprobes import Kretprobes

                self._kretprobes = self._kretprobes or Kretprobes(returns)
            link = self._kretprobes.link if self._kretprobes else None
            done = attach_all(others, self._maps, None, partial=self._partial, link_kretprobe=link)
            self._others |= zip(places, done, strict=True)
            self._links = list(dict.fromkeys(site.link for site in done if site.link))
            if any(found.spec.type == MapType.STRUCT_OPS for found in self._maps.values()):
                from bpfload.kernel.attach.struct_ops import register_all

                self._links += register_all(self._maps, self._others)
        self._audience = audience
        self.keep_up()
        if not self.links and (error := next((s.error for s in self.sites if s.error), None)):
            raise error

    def attach_beside(self, sites: Sequence[LoadedSite]) -> list[Link]:
        """Attach further sites now, all or none. They are no uprobes."""
        done = attach_all(sites, self._maps, None, partial=False)
        self._others |= {next(self._places): site for site in done}
        links = [site.link for site in done if site.link]
        self._links += links
        return links

    def keep_up(self) -> None:
        """Attach each file as its processes now need it."""
        if self._way and self._audience:
            for file in (file for file in self.files if file.sites and not file.released):
                if not file.fd:
                    _open(file)
                self._way.attach(file, self._audience, self._partial)

    def mapped_for_command(self) -> AbstractContextManager[None]:
        """Fork a command inside this, as uprobes may be bound to it before it maps their files."""
        return mapped(file.path for file in self.files)

    def check_mappings(self, pid: int) -> list[Gap]:
        """Refuse the uprobes whose code a process runs from a copy, where they would never fire."""
        mappings = processes.mappings(pid) if self.files else []
        for file in self.files:
            for place, error in remapped.errors(file, pid, mappings):
                if not self._partial:
                    raise error
                file.sites[place] = file.sites[place]._replace(error=error)
        return [gap for file in self.files for gap in remapped.other_copy(file, pid, mappings)]

    def admit(self, descendants: Iterable[int]) -> None:
        """Arm the uprobes, once the processes are marked. `descendants` are traced too."""
        if self._way and self._audience:
            self._way.admit(self._audience, descendants)

    def release_overwritten(self) -> None:
        """Let go of each file that is open for writing, or has been written to all the same."""
        for file in self.files:
            if self._way and file.fd:
                is_intact = version_of(file.fd.fileno()) == file.version
                if self._way.overwritten(file) or not is_intact or file.may_be_copied_up:
                    file.released = True
                    self._let_go([file])

    def outlast(self) -> None:
        """The links have been pinned."""
        if self._way and (links := [link for link in self.links if link not in self._links]):
            self._way.outlast(links)  # first, as it may refuse
        for link in self._links:
            link.is_pinned = True
        if self._kretprobes:
            self._kretprobes.outlast()

    def detach(self) -> list[Gap]:
        """Close every link, and tell of the hits that are known to have been missed."""
        was_attached, self._audience, gaps = self._audience, None, list[Gap]()
        with ExitStack() as steps:
            steps.callback(_forget, self.files)
            if way := self._way:
                steps.callback(lambda: gaps.extend(way.close(self.files)))
            kretprobes, self._kretprobes = self._kretprobes, None
            if kretprobes:
                steps.callback(kretprobes.close)
            steps.callback(close_all, self._links)
            if kretprobes and was_attached:
                gaps += kretprobes.gaps(self._return_links())
            gaps += [*self._probe_misses(), *self._program_skips(told=True)] if was_attached else []
        return gaps

    def gaps(self) -> list[Gap]:
        """What `detach` would tell of now."""
        returns = self._kretprobes.gaps(self._return_links()) if self._kretprobes else ()
        of_uprobes = self._way.gaps(self.files) if self._way else ()
        return [*returns, *self._probe_misses(), *self._program_skips(told=False), *of_uprobes]

    def _return_links(self) -> Iterable[Link]:
        return dict.fromkeys(s.link for s in self._others.values() if s.link and _is_kretprobe(s))

    def _let_go(self, probed: Sequence[ProbedFile]) -> None:
        try:
            if self._way:
                self._way.let_go(probed)
        finally:
            _forget(probed)

    def _probe_misses(self) -> Iterator[Gap]:
        if any(map(_may_need_ftrace, self._others.values())) and tracing.is_ftrace_off():
            what = "probes on the kernel's functions may not have fired"
            yield Gap("unarmed", f"{what}, as the sysctl kernel.ftrace_enabled is 0")
        entries = (s for s in self.sites if isinstance(s.point, Kprobe) and not s.point.is_return)
        for link in dict.fromkeys(site.link for site in entries if site.link):
            with suppress(OSError):  # before Linux 5.15 it is an event, and no link
                if count := not link.closed and bpf.kprobe_misses(link.fileno()):
                    cause = "another probe was running on that CPU"
                    what = f"the kernel missed {count} hits of {link.what}, of any process"
                    yield Gap("missed_hits", f"{what}: {cause}", count)

    def _program_skips(self, *, told: bool) -> Iterator[Gap]:
        skips = Counter[str]()
        for program in dict.fromkeys(site.program for site in self.sites):
            with suppress(OSError, ValueError):  # the caller may have closed it
                total = bpf.program_info(program.fd).recursion_misses
                if new := total - self._skips_told[program]:
                    # A generated program's name means nothing to the user, but its places do.
                    places = {str(s.site) for s in self.sites if s.program is program and s.site}
                    skips[listed(sorted(places), 3) or program.name] += new
                if told:
                    self._skips_told[program] = total
        if each := "; ".join(f"{count} of {name}" for name, count in skips.items()):
            message = (
                f"the kernel skipped some runs, for any process ({each}),"
                " as BPF code was already running on that CPU"
            )
            yield Gap("skipped_runs", message, skips.total())


def _may_need_ftrace(site: LoadedSite) -> bool:
    point, kinds = site.point, ("fentry", "fexit", "fmod_ret", "fsession", "lsm")
    is_trampoline = isinstance(point, BtfHook) and point.kind.startswith(kinds)
    return (is_trampoline or isinstance(point, Kprobe)) and bool(site.link and not site.link.closed)


def _is_kretprobe(site: LoadedSite) -> bool:
    return isinstance(site.point, Kprobe) and site.point.is_return


def _open(file: ProbedFile) -> None:
    what = f"cannot attach to {next(iter(file.sites.values())).place}"
    with explained(what, _NO_FILE):
        file.fd = files.open_file(file.path)
    file.changed_ns = os.fstat(file.fd.fileno()).st_ctime_ns
    if version_of(file.fd.fileno()) != file.version:
        cause = "the file has changed since it was read"
        raise KernelError(what, cause, "once more, when it is complete", errno=errno.ESTALE)


def _forget(probed: Iterable[ProbedFile]) -> None:
    for file in probed:
        fd, file.fd, file.links = file.fd, None, []
        if fd:
            fd.close()
