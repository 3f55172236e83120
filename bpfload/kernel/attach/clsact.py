"""tc on kernels before 6.6, which have no link for it: a filter, added through netlink.

No descriptor owns a filter, so it is a stub, which does nothing once this process has been killed.
A watcher process then removes it, or if that is killed too, the next session.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import subprocess
from contextlib import ExitStack, suppress

from bpfload.errors import KernelError
from bpfload.formats.abi.bpf import BpfCommand, ProgType
from bpfload.kernel.attach import tail_stub
from bpfload.kernel.attach.link import Link
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.objects.hooks import Tc

_DONE, _NEW_QDISC, _NEW_FILTER, _DELETE_FILTER, _GET_FILTER = 3, 36, 44, 45, 46
_REQUEST_AND_ACK, _EXCLUSIVE, _CREATE, _DUMP = 0x5, 0x200, 0x400, 0x300
_KIND, _OPTIONS, _BPF_FD, _BPF_FLAGS, _DIRECT_ACTION = 1, 2, 6, 8, 1
_QDISC_HANDLE, _CLSACT, _INGRESS, _EGRESS = 0xFFFF_0000, 0xFFFF_FFF1, 0xFFFF_FFF2, 0xFFFF_FFF3
_PRIORITY, _ETH_P_ALL = 0xBF00, 3
_NEXT_FILTER = -1  # TC_ACT_UNSPEC
_HEADER = struct.Struct("=IHHII")
_SLOT = "bpfload.tc"


class _FilterLink(Link):
    """It keeps the netlink socket, and with that the right network namespace."""

    def __init__(self, netlink: Fd, slot: Fd, removal: bytes) -> None:
        super().__init__(netlink, slot)
        self._removal = removal
        self._watcher = _watch(netlink, removal)

    def close(self) -> None:
        if self.closed:
            return
        with ExitStack() as last:
            last.callback(super().close)
            if self._watcher:
                last.enter_context(self._watcher)
            if self.is_ours:
                if self._watcher:
                    last.callback(self._watcher.kill)
                with suppress(OSError):  # the interface has gone
                    _request(self.fds[0], self._removal)


def attach(program: int, index: int, point: Tc) -> Link:
    with ExitStack() as undo:
        opened = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        netlink = undo.enter_context(Fd(opened.detach(), str(point)))
        _add_qdisc(netlink, index, point)
        _remove_dead_stubs(netlink, index)
        slot = undo.enter_context(tail_stub.slot_with(program, _SLOT))
        with tail_stub.stub(slot, "bpfload_tc", _NEXT_FILTER, ProgType.SCHED_CLS) as stub:
            handle = bpf.map_info(slot.fileno()).id
            place = _filter(index, handle, _EGRESS if point.egress else _INGRESS)
            link = _FilterLink(netlink, slot, _message(_DELETE_FILTER, 0, place))
            undo.callback(link.close)
            options = _attribute(_BPF_FD, struct.pack("=I", stub.fileno()))
            options += _attribute(_BPF_FLAGS, struct.pack("=I", _DIRECT_ACTION))
            body = place + _attribute(_OPTIONS, options)
            _request(netlink, _message(_NEW_FILTER, _CREATE | _EXCLUSIVE, body))
        undo.pop_all()
    return link


def _add_qdisc(netlink: Fd, index: int, point: Tc) -> None:
    qdisc = _place(index, _QDISC_HANDLE, _CLSACT, 0) + _attribute(_KIND, b"clsact\0")
    try:
        _request(netlink, _message(_NEW_QDISC, _CREATE, qdisc))
    except OSError as error:
        # EINVAL: the older ingress qdisc is there. It would take an egress filter as its own.
        if error.errno != errno.EINVAL:
            raise
        if point.egress:
            raise KernelError(
                f"cannot attach to {point}",
                "the interface has an ingress qdisc, which sees no outgoing packets",
                "replace it with a clsact qdisc",
                errno=error.errno,
            ) from None


def _remove_dead_stubs(netlink: Fd, index: int) -> None:
    """Remove the stubs whose array is empty. A stub's handle is its array's id."""
    for parent in (_INGRESS, _EGRESS):
        for handle in _handles(netlink, index, parent):
            with suppress(OSError), bpf.open_by_id(BpfCommand.MAP_GET_FD_BY_ID, handle) as slot:
                is_ours = bpf.map_info(slot.fileno()).name == _SLOT
                lookup = BpfCommand.MAP_LOOKUP_ELEM, slot.fileno(), bytes(4), bytearray(4)
                if is_ours and not bpf.element(*lookup):
                    _request(netlink, _message(_DELETE_FILTER, 0, _filter(index, handle, parent)))


def _handles(netlink: Fd, index: int, parent: int) -> list[int]:
    """Return the handles of the filters that have our priority."""
    os.write(netlink.fileno(), _message(_GET_FILTER, _DUMP, _filter(index, 0, parent)))
    handles, data = list[int](), b""
    while True:
        data = data or os.read(netlink.fileno(), 1 << 16)
        size, kind = _HEADER.unpack_from(data)[:2]
        if kind <= _DONE:  # or an error
            return handles
        handles += struct.unpack_from("=I", data, _HEADER.size + 8)
        data = data[size + -size % 4 :]


def _filter(index: int, handle: int, parent: int) -> bytes:
    place = _place(index, handle, parent, _PRIORITY << 16 | socket.htons(_ETH_P_ALL))
    return place + _attribute(_KIND, b"bpf\0")


def _watch(netlink: Fd, removal: bytes) -> subprocess.Popen[bytes] | None:
    """Start a process that sends `removal` once our end of its pipe is closed, however that is.

    dd does just that: it keeps what is less than a block until its input ends.
    """
    try:
        watcher = subprocess.Popen(
            ["dd", "obs=4096"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=netlink.fileno(),
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
    except OSError:
        return None  # at worst the stub stays, which does nothing
    assert watcher.stdin
    with suppress(BrokenPipeError):
        watcher.stdin.write(removal)
    return watcher


def _place(index: int, handle: int, parent: int, info: int) -> bytes:
    """A struct tcmsg."""
    return struct.pack("=4xiIII", index, handle, parent, info)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST_AND_ACK | flags, 0, 0) + body


def _request(netlink: Fd, message: bytes) -> None:
    os.write(netlink.fileno(), message)
    if code := -struct.unpack_from("=i", os.read(netlink.fileno(), 8192), _HEADER.size)[0]:
        raise OSError(code, os.strerror(code))
