"""Attaches a plan's sites: all of them, or none."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from bpfload.errors import BpfError, KernelError, ResolveError, within
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.programs import Program
from bpfload.lang.model import Site
from bpfload.objects import hooks
from bpfload.objects.spec import BPF_F_SLEEPABLE, TRACING_MULTI
from bpfload.tuples import NamedTuple

_MULTI = (
    AttachType.TRACE_KPROBE_MULTI,
    AttachType.TRACE_KPROBE_SESSION,
    AttachType.TRACE_UPROBE_MULTI,
    AttachType.TRACE_UPROBE_SESSION,
    *TRACING_MULTI,
)
# These would meet every site alike.
_GENERAL_FAILURES = (errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class SiteRefused(KernelError):
    """The kernel refused one site, and might take the others."""


class LoadedSite(NamedTuple):
    """One place where a program runs. Sites may share a program, a link, or both."""

    program: Program
    point: hooks.Point
    site: Site | None = None  # for a probe definition
    link: Link | None = None  # None until it is attached
    error: BpfError | None = None  # why it is not, after a partial attach
    rank: int = 0  # where uprobes share an address, the lowest runs first

    @property
    def place(self) -> str:
        """The point, behind the name by which the user knows it."""
        return f"{self.site} ({self.point})" if self.site else str(self.point)

    @property
    def program_fd(self) -> int:
        return self.program.fd

    @property
    def link_fd(self) -> int | None:
        return self.link.fileno() if self.link and not self.link.closed else None


def attach_all(
    sites: Sequence[LoadedSite],
    maps: Mapping[str, Map],
    pid: int | None,
    *,
    partial: bool,
    link_kretprobe: Callable[[int, hooks.Kprobe], Link] | None = None,
) -> list[LoadedSite]:
    """The same sites, with their links. `pid` binds uprobes to one process.

    With `partial`, a site that the kernel refuses gets an error instead.
    """

    def link(program: Program, points: list[hooks.Point]) -> Link:
        point, is_single = points[0], program.planned.attach_type is None
        if link_kretprobe and is_single and isinstance(point, hooks.Kprobe) and point.is_return:
            return link_kretprobe(program.fd, point)
        return _link(program, points, maps, pid)

    return attach_groups(sites, _shared_link, link, partial=partial)


def attach_groups(
    sites: Sequence[LoadedSite],
    key: Callable[[LoadedSite], object],
    link: Callable[[Program, list[hooks.Point]], Link],
    *,
    partial: bool,
) -> list[LoadedSite]:
    """As `attach_all`, with one call of `link` for all the sites that have one `key`."""
    groups: dict[object, list[int]] = {}
    for index, site in enumerate(sites):
        groups.setdefault(key(site), []).append(index)
    done = list(sites)
    links: list[Link] = []

    def attach(group: list[int]) -> None:
        first = sites[group[0]]
        try:
            with within(first.program.planned.section):
                links.append(link(first.program, [sites[i].point for i in group]))
        except (KernelError, ResolveError) as error:
            if isinstance(error, KernelError) and error.errno in _GENERAL_FAILURES:
                raise
            if len(group) > 1:  # the kernel does not say which one it refused
                attach(group[: len(group) // 2])
                attach(group[len(group) // 2 :])
            elif partial:
                done[group[0]] = first._replace(link=None, error=_refusal(first, error))
            else:
                raise _refusal(first, error) from None
        else:
            for index in group:
                done[index] = sites[index]._replace(link=links[-1], error=None)

    try:
        # The kernel runs first the uprobe that came last.
        for group in sorted(groups.values(), key=lambda group: -sites[group[0]].rank):
            attach(group)
    except BaseException:
        close_all(links)
        raise
    return done


def _refusal(site: LoadedSite, error: BpfError) -> BpfError:
    """The kernel knows only the point, and the user only the site."""
    if isinstance(error, KernelError) and error.errno == errno.EINVAL and _sleeps_in_vain(site):
        error.cause = "a sleepable program fits only the tracepoints of system calls"
        error.remedy = "the section without .s"
    if not (site.site and isinstance(error, KernelError)):
        return error
    what, cause = f"cannot attach to {site.place}", error.cause or error.what
    refusal = SiteRefused(what, cause, error.remedy, errno=error.errno)
    refusal.where = error.where
    return refusal


def _sleeps_in_vain(site: LoadedSite) -> bool:
    is_tracepoint = isinstance(site.point, hooks.Tracepoint | hooks.RawTracepoint)
    sleeps = bool(site.program.planned.flags & BPF_F_SLEEPABLE)
    return is_tracepoint and sleeps and "sys_e" not in str(site.point)


def _shared_link(site: LoadedSite) -> object:
    program, point = site.program, site.point
    if program.planned.attach_type in _MULTI:
        if isinstance(point, hooks.Uprobe):
            return program, point.is_return, point.path
        if isinstance(point, hooks.Kprobe):
            return program, point.is_return, bool(point.address)
        return program
    return object()


def _link(
    program: Program, points: list[hooks.Point], maps: Mapping[str, Map], pid: int | None
) -> Link:
    fd, kind, point = program.fd, program.planned.attach_type, points[0]
    match point:
        case hooks.RawTracepoint():
            return tracing.raw_tracepoint(fd, point)
        case hooks.BtfHook() if kind not in (*_MULTI, AttachType.LSM_CGROUP):
            return tracing.btf_hook(fd, kind, point, maps)
    assert not isinstance(point, hooks.OpsMember), "a struct_ops is registered as a whole"
    from bpfload.kernel.attach import multi, perf_events  # `trace` needs neither

    match point:
        case hooks.BtfHook() if kind and kind in _MULTI:
            return multi.trampolines(fd, kind, cast("list[hooks.BtfHook]", points))
        case hooks.Uprobe() if kind and kind in _MULTI:
            return multi.uprobes(fd, kind, cast("list[hooks.Uprobe]", points), pid)
        case hooks.Kprobe() if kind and kind in _MULTI:
            return multi.kprobes(fd, kind, cast("list[hooks.Kprobe]", points))
        case hooks.Uprobe():
            return perf_events.uprobe(fd, point, pid)
        case hooks.Kprobe():
            return perf_events.kprobe(fd, point)
        case hooks.Tracepoint():
            return perf_events.tracepoint(fd, point)
        case hooks.PerfEvent():
            return perf_events.sampling(fd, point)
    from bpfload.kernel.attach import network, sockets  # the socket module is slow to import

    match point:
        case hooks.Socket():
            return network.socket_filter(fd, point)
        case hooks.Xdp():
            return network.xdp(fd, point)
        case hooks.Tc():
            return network.tc(fd, point)
        case hooks.Cgroup():
            return network.cgroup(fd, kind, point)
        case hooks.BtfHook():
            return network.cgroup(fd, kind, hooks.Cgroup(point.cgroup))
        case hooks.Netkit():
            return network.netkit(fd, kind, point)
        case hooks.Netfilter():
            return network.netfilter(fd, point)
        case hooks.NetworkNamespace():
            return network.namespace(fd, kind, point)
        case hooks.SocketMap():
            return sockets.socket_map(fd, point, maps)
        case hooks.ReusePort():
            return sockets.reuse_port(fd, kind, point)
