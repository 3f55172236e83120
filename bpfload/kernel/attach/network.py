"""Socket filters, XDP, tc, netkit, netfilter, network namespaces and cgroups."""

from __future__ import annotations

import errno
import os
import socket
import struct
from contextlib import ExitStack, suppress
from functools import partial

from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach import clsact
from bpfload.kernel.attach.link import Link
from bpfload.kernel.linux import bpf, syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.objects.hook_forms import NETFILTER_CHAINS, NETFILTER_FAMILIES
from bpfload.objects.hooks import Cgroup, Netfilter, Netkit, NetworkNamespace, Socket, Tc, Xdp

_SO_DETACH_BPF, _SO_ATTACH_BPF, _ETH_P_ALL = 27, 50, 3
_TAKEN = ("the interface has an XDP program already", "detach that one first")
_SOCKET_HINTS = {errno.EPERM: ("a packet socket needs CAP_NET_RAW", "run as root (sudo)")}
_NETKIT_HINTS = {
    errno.ENXIO: ("that is no netkit device", "tc, or an interface of type netkit"),
    errno.EACCES: ("that is the peer of a netkit pair", "the primary's name, for both sides"),
    errno.EINVAL: ("this kernel has no netkit programs", "Linux 6.7 with CONFIG_NETKIT"),
}
_NAMESPACE_HINTS = {
    errno.ENOENT: ("there is no such network namespace", "a name from `ip netns`, a pid, or self"),
    errno.EINVAL: ("that is no network namespace", "/proc/PID/ns/net, or a name from `ip netns`"),
    errno.E2BIG: ("the namespace has as many of these as it can take", "detach one first"),
    errno.EEXIST: ("it or the first namespace has a flow dissector already", "detach that first"),
}
_PRIORITY_HINTS = {errno.EBUSY: ("another hook has that priority", "another, or none")}
_PRIORITIES = range(1, 100)  # between iptables' filter table and its source NAT


class _SocketLink(Link):
    def close(self) -> None:
        # The caller may still have the socket open, so closing our copy is not enough.
        if self.is_ours:
            with suppress(OSError):
                set_option(self.fileno(), _SO_DETACH_BPF, 0)
        super().close()


def socket_filter(program: int, point: Socket) -> Link:
    with explained(f"cannot attach to {point}", _SOCKET_HINTS), ExitStack() as undo:
        if point.fd >= 0:
            fd = undo.enter_context(Fd(os.dup(point.fd), str(point)))
            set_option(fd.fileno(), _SO_ATTACH_BPF, program)
        else:
            _index(point.interface)
            # With protocol 0 it receives nothing until it is bound, by when it has the filter.
            with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as packets:
                packets.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_BPF, program)
                packets.bind((point.interface, _ETH_P_ALL))
                fd = Fd(packets.detach(), str(point))
        undo.pop_all()
    return _SocketLink(fd)


def xdp(program: int, point: Xdp) -> Link:
    with explained(f"cannot attach to {point}", {errno.EBUSY: _TAKEN, errno.EEXIST: _TAKEN}):
        return Link(bpf.create_link(str(point), program, _index(point.interface), AttachType.XDP))


def tc(program: int, point: Tc) -> Link:
    kind = AttachType.TCX_EGRESS if point.egress else AttachType.TCX_INGRESS
    with explained(f"cannot attach to {point}"):
        index = _index(point.interface)
        try:
            return Link(bpf.create_link(str(point), program, index, kind))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        return clsact.attach(program, index, point)


def netkit(program: int, kind: AttachType | None, point: Netkit) -> Link:
    with explained(f"cannot attach to {point}", _NETKIT_HINTS):
        return Link(bpf.create_link(str(point), program, _index(point.interface), kind or 0))


def netfilter(program: int, point: Netfilter) -> Link:
    place = NETFILTER_FAMILIES[point.family], NETFILTER_CHAINS.index(point.chain)
    create = partial(bpf.create_link, str(point), program, 0, AttachType.NETFILTER, "IIi", *place)
    *others, last = _PRIORITIES if point.priority is None else [point.priority]
    with explained(f"cannot attach to {point}", _PRIORITY_HINTS):
        for priority in others:
            try:
                return Link(create(priority))
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
        return Link(create(last))


def namespace(program: int, kind: AttachType | None, point: NetworkNamespace) -> Link:
    with (
        explained(f"cannot attach to {point}", _NAMESPACE_HINTS),
        Fd(os.open(point.path, os.O_RDONLY | os.O_NONBLOCK), str(point)) as opened,
    ):
        return Link(bpf.create_link(str(point), program, opened.fileno(), kind or 0))


def cgroup(program: int, kind: AttachType | None, point: Cgroup) -> Link:
    if kind is None:
        cause = "the section does not say which of the cgroup's hooks is meant"
        raise UsageError(f"cannot attach to {point}", cause, "a name such as cgroup_skb/egress")
    with open_cgroup(point.path) as folder, explained(f"cannot attach to {point}"):
        return Link(bpf.create_link(str(point), program, folder.fileno(), kind))


def open_cgroup(path: str | os.PathLike[str]) -> Fd:
    name = os.fspath(path)
    if not os.path.exists(os.path.join(name, "cgroup.controllers")):
        remedy = "a folder under a cgroup2 mount, which `findmnt -t cgroup2` shows"
        raise UsageError(f"{name} is not a version 2 cgroup", remedy=remedy)
    with explained(f"cannot open cgroup {name}"):
        return Fd(os.open(name, os.O_RDONLY | os.O_DIRECTORY), f"cgroup {name}")


def _index(interface: str) -> int:
    known = {name: index for index, name in socket.if_nameindex()}
    if interface not in known:
        what = f"there is no network interface {interface!r}"
        raise ResolveError(what, remedy=suggest(interface, known))
    return known[interface]


def set_option(fd: int, option: int, value: int) -> None:
    """Not through a socket object, which may make the owner's socket non-blocking."""
    syscall.invoke("setsockopt", fd, socket.SOL_SOCKET, option, struct.pack("=i", value), 4)
