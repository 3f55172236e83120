"""tc on kernels before 6.6, which have no link for it: a filter, added through netlink."""

from __future__ import annotations

import os
import socket
import struct
import warnings
from contextlib import ExitStack, suppress

from bpfload.attach.link import Link
from bpfload.errors import BpfWarning
from bpfload.linux import bpf
from bpfload.linux.fd import Fd
from bpfload.spec.hooks import Tc

_NEW_QDISC, _NEW_FILTER, _DELETE_FILTER = 36, 44, 45
_REQUEST_AND_ACK, _CREATE_NEW = 0x5, 0x600
_KIND, _OPTIONS, _BPF_FD, _BPF_FLAGS, _DIRECT_ACTION = 1, 2, 6, 8, 1
_QDISC_HANDLE, _CLSACT, _INGRESS, _EGRESS = 0xFFFF_0000, 0xFFFF_FFF1, 0xFFFF_FFF2, 0xFFFF_FFF3
_PRIORITY, _ETH_P_ALL = 0xBF00, 3


class _FilterLink(Link):
    """It keeps the netlink socket, and with that the right network namespace."""

    def __init__(self, netlink: Fd, place: bytes) -> None:
        super().__init__(netlink)
        self._place = place

    def close(self) -> None:
        if not self.closed:
            with suppress(OSError):  # the interface has gone
                _request(self.fds[0], _DELETE_FILTER, 0, self._place + _attribute(_KIND, b"bpf\0"))
        super().close()


def attach(program: int, index: int, point: Tc) -> Link:
    message = f"this kernel has no tc links, so {point} stays attached if this process is killed"
    warnings.warn(message, BpfWarning, stacklevel=2)
    with ExitStack() as undo:
        opened = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        netlink = undo.enter_context(Fd(opened.detach(), str(point)))
        with suppress(FileExistsError):
            qdisc = _place(index, _QDISC_HANDLE, _CLSACT, 0) + _attribute(_KIND, b"clsact\0")
            _request(netlink, _NEW_QDISC, _CREATE_NEW, qdisc)
        handle, parent = bpf.program_info(program).id, _EGRESS if point.egress else _INGRESS
        place = _place(index, handle, parent, _PRIORITY << 16 | socket.htons(_ETH_P_ALL))
        options = _attribute(_BPF_FD, struct.pack("=I", program))
        options += _attribute(_BPF_FLAGS, struct.pack("=I", _DIRECT_ACTION))
        body = place + _attribute(_KIND, b"bpf\0") + _attribute(_OPTIONS, options)
        _request(netlink, _NEW_FILTER, _CREATE_NEW, body)
        undo.pop_all()
    return _FilterLink(netlink, place)


def _place(index: int, handle: int, parent: int, info: int) -> bytes:
    """A struct tcmsg."""
    return struct.pack("=4xiIII", index, handle, parent, info)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _request(netlink: Fd, kind: int, flags: int, body: bytes) -> None:
    header = struct.pack("=IHHII", 16 + len(body), kind, _REQUEST_AND_ACK | flags, 0, 0)
    os.write(netlink.fileno(), header + body)
    if code := -struct.unpack_from("=i", os.read(netlink.fileno(), 8192), len(header))[0]:
        raise OSError(code, os.strerror(code))
