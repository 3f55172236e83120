"""Whether two files are the same; and leases, which tell that a file is about to change."""

from __future__ import annotations

import fcntl
import os
import signal
from contextlib import suppress

from bpfload.file_version import FileVersion, version_of
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd

# The kernel signals a lease's holder. A process that has not asked for this one ignores it.
LEASE_SIGNAL = signal.SIGURG
_CHUNK = 1 << 20
_OVERLAY = 0x794C7630  # the type of that file system


def open_file(path: str) -> Fd:
    return Fd(os.open(path, os.O_RDONLY | os.O_NONBLOCK), path)


def take_lease(file: Fd, told_by: int = LEASE_SIGNAL) -> bool:
    """Make whoever opens the file for writing wait until `file` is closed, where that is allowed.

    It is not for a file that is open for writing, on some file systems, or for another user's file
    without CAP_LEASE. A writer that waits sends us the signal `told_by`.
    """
    with suppress(OSError):
        _lease(file, told_by)
        return True
    return False


def is_leased(file: Fd) -> bool:
    """False once a writer waits."""
    return fcntl.fcntl(file.fileno(), fcntl.F_GETLEASE) == fcntl.F_RDLCK


def end_lease(file: Fd) -> None:
    with suppress(OSError):  # there may be none
        fcntl.fcntl(file.fileno(), fcntl.F_SETLEASE, fcntl.F_UNLCK)


def is_being_written(path: str) -> bool:
    """Whether anybody has it open for writing. False where that cannot be learned."""
    try:
        with open_file(path) as file:
            _lease(file)
            end_lease(file)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def has_contents_of(path: str, other: Fd) -> bool:
    with suppress(OSError), open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        return size == os.fstat(other.fileno()).st_size and all(
            os.pread(file.fileno(), _CHUNK, at) == os.pread(other.fileno(), _CHUNK, at)
            for at in range(0, size, _CHUNK)
        )
    return False


def is_same_inode(path: str, other: str | int, version: FileVersion | None) -> bool:
    """Whether a uprobe in `other`, which must still have that version, is in `path` too.

    An overlay shows a file of its layers under a device of its own, and with a layer's number in
    the upper bits of the inode's. But no two files have all the rest in common.
    """
    with suppress(OSError):
        one, two = os.stat(path), os.stat(other)
        first, second = (
            (each.st_ino & 0xFFFFFFFF, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
            for each in (one, two)
        )
        if first == second and version_of(other) == version:
            return os.path.samestat(one, two) or is_in_overlay(path) or is_in_overlay(other)
    return False


def is_in_overlay(file: str | int) -> bool:
    answer = bytearray(256)  # a struct statfs, which starts with the type
    path = file if isinstance(file, str) else f"/proc/self/fd/{file}"
    with suppress(OSError):
        syscall.invoke("statfs", os.fsencode(path), answer)
    return memoryview(answer).cast("q")[0] == _OVERLAY


def _lease(file: Fd, told_by: int = LEASE_SIGNAL) -> None:
    fcntl.fcntl(file.fileno(), fcntl.F_SETSIG, told_by)
    fcntl.fcntl(file.fileno(), fcntl.F_SETLEASE, fcntl.F_RDLCK)
