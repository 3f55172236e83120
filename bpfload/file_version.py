"""The identity of a file's contents, for caches and for noticing that a file has changed."""

from __future__ import annotations

import os

from bpfload.tuples import NamedTuple


class FileVersion(NamedTuple):
    """Differs whenever the contents may."""

    inode: tuple[int, int]  # with its device
    size: int
    modified_ns: int


def version_of(file: str | int) -> FileVersion | None:
    """For a path or a descriptor. None if there is no such file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return FileVersion((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)
