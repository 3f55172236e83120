"""Reads the files of /proc. A process is named here by its folder, such as /proc/self."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from bpfload import text
from bpfload.tuples import NamedTuple

DELETED = " (deleted)"  # follows the path of a mapped file that has been removed or replaced
FIRST_PID_NAMESPACE = 0xEFFF_FFFC  # its inode
_FIRST_USER_NAMESPACE = 0xEFFF_FFFD
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class MemoryMapping(NamedTuple):
    start: int
    end: int
    permissions: str  # "r-xp"
    offset: int
    device: tuple[int, int]
    inode: int  # 0 for anonymous memory
    path: str

    @property
    def is_code(self) -> bool:
        return "x" in self.permissions


def read(path: str) -> bytes:
    """Nothing, if the file has gone or is not ours to read. A shortage must not pass for that."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return b""


def fields(path: str) -> dict[str, str]:
    """The `name: value` lines of a file such as status or fdinfo."""
    lines = (line.partition(":") for line in text.decode(read(path)).split("\n"))
    return {name: value.strip() for name, _, value in lines}


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def descendants(pid: int) -> list[int]:
    """Parents come before their children. This process and its own are left out."""
    children: dict[int, list[int]] = {}
    for entry in pids():
        if stat := read(f"/proc/{entry}/stat").rpartition(b")")[2].split():
            children.setdefault(int(stat[1]), []).append(entry)
    ours, family = int(os.readlink("/proc/self")), [pid]
    for parent in family:
        family += [child for child in children.pop(parent, ()) if child != ours]
    return family[1:]


def pid_namespace() -> os.stat_result | None:
    """Our own. It is not kept, as a child in a new namespace may load its parent's plan."""
    with suppress(OSError):  # without /proc, or a kernel without pid namespaces
        return os.stat("/proc/self/ns/pid")
    return None


def in_user_namespace() -> bool:
    try:
        return os.stat("/proc/self/ns/user").st_ino != _FIRST_USER_NAMESPACE
    except OSError:
        return False


def in_pid_namespace() -> bool:
    """Do our pids differ from those that BPF programs see? True where /proc does not say."""
    own = pid_namespace()
    return own is None or own.st_ino != FIRST_PID_NAMESPACE


def living_folder(pid: int) -> str:
    """A process's folder; or one of its threads', if the first has ended."""
    with suppress(OSError):
        if not os.path.exists(f"/proc/{pid}/root"):
            for tid in os.listdir(f"/proc/{pid}/task"):
                if os.path.exists(f"/proc/{tid}/root"):
                    return f"/proc/{tid}"
    return f"/proc/{pid}"


def mappings(folder: str) -> list[MemoryMapping]:
    """All that a process has mapped, in the order of its addresses."""
    return [_mapping(line) for line in read(f"{folder}/maps").split(b"\n") if line]


def _mapping(line: bytes) -> MemoryMapping:
    span, permissions, offset, device, inode, *name = line.split(None, 5)
    (start, _, end), (major, _, minor) = span.partition(b"-"), device.partition(b":")
    return MemoryMapping(
        start=int(start, 16),
        end=int(end, 16),
        permissions=permissions.decode(),
        offset=int(offset, 16),
        device=(int(major, 16), int(minor, 16)),
        inode=int(inode),
        path=text.decode(b"".join(name)).replace("\\012", "\n"),
    )
