"""Registers a struct_ops with its part of the kernel, for no longer than this process lives."""

from __future__ import annotations

import errno
import struct
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress

from bpfload.formats.abi import arch, syscalls
from bpfload.formats.abi.bpf import AttachType, BpfCommand
from bpfload.formats.abi.flags import BPF_F_LINK
from bpfload.kernel.attach.link import Link
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import pipe
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.struct_ops import StructOpsMap
from bpfload.objects.hooks import OpsMember

_KEY = bytes(4)
# It deletes the map's entry once its input ends. A signal to all of a service must not stop that.
_WATCHER = """
import ctypes, signal, struct, sys
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.stdin.read()
call, command, fd = map(int, sys.argv[1:])
key = ctypes.c_int(0)
attr = struct.pack("=I4xQ", fd, ctypes.addressof(key))
ctypes.CDLL(None).syscall(ctypes.c_long(call), ctypes.c_long(command), attr, ctypes.c_long(16))
"""


def register_all(maps: Mapping[str, Map], sites: dict[int, LoadedSite]) -> list[Link]:
    """Register each struct_ops among the maps, or none. The sites in them get their links."""
    links = []
    with ExitStack() as undo:
        for found in (found for found in maps.values() if isinstance(found, StructOpsMap)):
            assert found.spec.kernel_value
            value, members = bytearray(found.spec.kernel_value.data), []
            for place, site in sites.items():
                if isinstance(site.point, OpsMember) and site.point.map == found.name:
                    struct.pack_into("=Q", value, site.point.offset, site.program.fd)
                    members.append(place)
            links.append(undo.enter_context(closing(_register(found, value))))
            sites |= {place: sites[place]._replace(link=links[-1]) for place in members}
        undo.pop_all()
    return links


def _register(found: StructOpsMap, value: bytearray) -> Link:
    what, declared = f"struct_ops/{found.name}", found.spec.value_type
    hints = {
        errno.EEXIST: ("one of that name is registered already", f"--set {found.name}.name=OTHER"),
        errno.EBUSY: (
            f"the kernel has a {declared} already, or has had this one before",
            "stop the other, or load this one anew",
        ),
        errno.EINVAL: (
            "a function that the kernel requires is missing, or a data member has a value that"
            " it does not accept",
            "the kernel's log, with dmesg",
        ),
    }
    with explained(f"cannot register {what}", hints), ExitStack() as undo:
        if not found.spec.flags & BPF_F_LINK:
            link = _WatchedEntry(found, what)
            undo.callback(link.close)
            _store(found, value)
            undo.pop_all()
            return link
        if not found.is_stored:  # the kernel takes its value only once
            _store(found, value)
        return Link(bpf.create_link(what, found.fileno(), 0, AttachType.STRUCT_OPS))


def _store(found: StructOpsMap, value: bytearray) -> None:
    bpf.call(BpfCommand.MAP_UPDATE_ELEM, "I4xQQ", found.fileno(), _KEY, value)
    found.is_stored = True


class _WatchedEntry(Link):
    """Before Linux 6.4 a stored value is registered for good. A watcher stands in for a link."""

    def __init__(self, found: StructOpsMap, what: str) -> None:
        self._map = found
        number = syscalls.numbers(arch.by_name().name)["bpf"]
        arguments = (number, int(BpfCommand.MAP_DELETE_ELEM), found.fileno())
        with ExitStack() as theirs, ExitStack() as ours:
            reader, writer = pipe(theirs, ours)
            self._watcher = subprocess.Popen(
                [sys.executable, "-IS", "-c", _WATCHER, *map(str, arguments)],
                stdin=reader.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=[found.fileno()],
                start_new_session=True,
            )
            ours.pop_all()
        writer.what = what
        super().__init__(writer)

    def close(self) -> None:
        if self.is_ours:
            with suppress(OSError, ValueError):  # it was never stored, or the map is closed
                bpf.element(BpfCommand.MAP_DELETE_ELEM, self._map.fileno(), _KEY, None)
                self._watcher.kill()
            super().close()
            self._watcher.wait()
        super().close()
