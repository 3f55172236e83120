"""Hooks on chosen sockets: those in a socket map, and a group that shares a port."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from bpfload.errors import UsageError, suggest
from bpfload.formats.abi.bpf import AttachType, BpfCommand, MapType, ProgType
from bpfload.kernel.attach import tail_stub
from bpfload.kernel.attach.link import Link
from bpfload.kernel.attach.network import set_option
from bpfload.kernel.linux import bpf, syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.maps import Map
from bpfload.objects.hooks import ReusePort, SocketMap

_ROLES = {
    "stream_parser": AttachType.SK_SKB_STREAM_PARSER,
    "stream_verdict": AttachType.SK_SKB_STREAM_VERDICT,
    "verdict": AttachType.SK_SKB_VERDICT,
    "msg": AttachType.SK_MSG_VERDICT,
}
_TAKEN = ("the map has such a program already, or the other kind of verdict", "another map")
_SO_ATTACH_REUSEPORT_EBPF, _SO_DETACH_REUSEPORT_BPF, _SK_PASS = 52, 68, 1
_WHICH = "the number of a listening socket, which `ss -ltunp` shows"
_GROUP_HINTS = {
    errno.ESRCH: ("there is no such process", "the server's pid"),
    errno.EBADF: ("that descriptor is not open", _WHICH),
    errno.ENOTSOCK: ("that descriptor is no socket", _WHICH),
    errno.EINVAL: ("the socket does not have SO_REUSEPORT", "set that before bind"),
    errno.EPERM: ("taking a process's socket needs CAP_SYS_PTRACE", "run as root (sudo)"),
}


class _MapLink(Link):
    """Before Linux 6.10 the map holds the program, until it is detached or the map is closed."""

    def __init__(self, sockets: Fd, program: Fd, kind: AttachType) -> None:
        super().__init__(sockets, program)
        self._kind = kind

    def close(self) -> None:
        if self.is_ours and not self.is_pinned:
            with suppress(OSError):  # another program has replaced it
                bpf.call(BpfCommand.PROG_DETACH, "III", *(f.fileno() for f in self.fds), self._kind)
        super().close()


def socket_map(program: int, point: SocketMap, maps: Mapping[str, Map]) -> Link:
    what, kind = f"cannot attach to {point}", _ROLES[point.role]
    known = [name for name in maps if maps[name].spec.type in (MapType.SOCKMAP, MapType.SOCKHASH)]
    if point.map not in known:
        cause = f"the object has no SOCKMAP or SOCKHASH named {point.map!r}"
        raise UsageError(what, cause, suggest(point.map, known))
    target = maps[point.map].fileno()
    with explained(what, {errno.EBUSY: _TAKEN}), ExitStack() as undo:
        try:
            return Link(bpf.create_link(str(point), program, target, kind))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # This way would replace a program in silence.
        if bpf.call(BpfCommand.PROG_QUERY, "IIIIQI", target, kind, 0, 0, None, 0)[1][5]:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        fds = [undo.enter_context(Fd(os.dup(fd), str(point))) for fd in (target, program)]
        bpf.call(BpfCommand.PROG_ATTACH, "III", target, program, kind)
        undo.pop_all()
    return _MapLink(fds[0], fds[1], kind)


class _GroupLink(Link):
    """It holds no copy of the socket, which would go on taking connections once its owner left."""

    def __init__(self, slot: Fd, process: Fd, number: int, inode: int) -> None:
        super().__init__(slot)
        self._process, self._number, self._inode = process, number, inode

    def close(self) -> None:
        if self.is_ours and not self.is_pinned:
            with suppress(OSError), _borrowed(self._process, self._number) as member:
                if os.fstat(member.fileno()).st_ino == self._inode:
                    set_option(member.fileno(), _SO_DETACH_REUSEPORT_BPF, 0)
        self._process.close()
        super().close()


def reuse_port(program: int, kind: AttachType | None, point: ReusePort) -> Link:
    with explained(f"cannot attach to {point}", _GROUP_HINTS), ExitStack() as undo:
        opened = syscall.invoke("pidfd_open", point.pid or os.getpid(), 0)
        process = undo.enter_context(Fd(opened, str(point)))
        with _borrowed(process, point.fd) as member:
            slot = undo.enter_context(tail_stub.slot_with(program, "bpfload.port"))
            slot.what = str(point)
            types = ProgType.SK_REUSEPORT, kind or 0
            with tail_stub.stub(slot, "bpfload_port", _SK_PASS, *types) as stub:
                set_option(member.fileno(), _SO_ATTACH_REUSEPORT_EBPF, stub.fileno())
            link = _GroupLink(slot, process, point.fd, os.fstat(member.fileno()).st_ino)
        undo.pop_all()
    return link


def _borrowed(process: Fd, number: int) -> Fd:
    return Fd(syscall.invoke("pidfd_getfd", process.fileno(), number, 0), "a socket")
