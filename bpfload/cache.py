"""A cache on disk, keyed by content or build id. Losing it costs only time."""

from __future__ import annotations

import os
import stat
import zlib
from contextlib import suppress

_CHECKSUM_SIZE = 4


def read(kind: str, key: str) -> bytes | None:
    """What `write` stored, or None where that is absent, damaged or not to be trusted."""
    folder = directory(kind)
    if folder is None:
        return None
    try:
        with open(os.path.join(folder, key), "rb") as file:
            checksum, data = file.read(_CHECKSUM_SIZE), file.read()
    except OSError:
        return None
    return data if checksum == _checksum(data) else None


def write(kind: str, key: str, data: bytes) -> None:
    """Store `data` atomically, so that concurrent runs see all of it or none."""
    folder = directory(kind)
    if folder is None:
        return
    scratch = os.path.join(folder, f".{os.urandom(8).hex()}")
    try:
        with open(scratch, "xb") as file:
            file.write(_checksum(data) + data)
        os.replace(scratch, os.path.join(folder, key))
    except OSError:
        with suppress(OSError):
            os.unlink(scratch)


def directory(kind: str) -> str | None:
    """The folder for one kind of entry, or None where another user could write to it."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):  # this user has no home
        return None
    folder = os.path.realpath(os.path.join(base, "bpfload", kind))
    try:
        return folder if make_private(folder) else None
    except OSError:
        return None


def make_private(folder: str) -> bool:
    """Create the absolute path `folder`, going no further than where others could interfere."""
    if not _make_safe(folder):
        return False
    status = os.lstat(folder)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _make_safe(folder: str) -> bool:
    parent = os.path.dirname(folder)
    if parent != folder and not _make_safe(parent):
        return False
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    # In a sticky folder such as /tmp, nobody else can replace what is ours.
    shared = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and not shared


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_SIZE, "little")
