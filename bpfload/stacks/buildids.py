"""The build-id cache, which keeps the files that were recorded. It is perf's, in perf's layout:

~/.debug/usr/bin/ls/15df...e1/elf
~/.debug/.build-id/15/df...e1 -> ../../usr/bin/ls/15df...e1
"""

from __future__ import annotations

import errno
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from bpfload import cache
from bpfload.formats.elf.file import is_packaged
from bpfload.perfdata.records import BUILD_ID_SIZE, KERNEL_DSO

VDSO = "[vdso]"
_FILE_NAMES = {KERNEL_DSO: "kallsyms", VDSO: "vdso"}


def root() -> str:
    return os.path.realpath(os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug"))


def candidates(build_id: bytes, dso: str) -> Iterator[str]:
    """Where a copy may be. The caller checks that it really has this id."""
    # A record without a length pads a short id with zeros.
    for length in (BUILD_ID_SIZE, 16, 8):
        if not any(build_id[length:BUILD_ID_SIZE]):
            yield os.path.join(_link(build_id[:length]), _FILE_NAMES.get(dso, "elf"))


def has(build_id: bytes, dso: str) -> bool:
    return os.path.exists(next(candidates(build_id, dso)))


def store(build_id: bytes, dso: str, data: bytes | mmap.mmap, source: str | None = None) -> None:
    """Keep `data`, replacing any older copy. Raises OSError.

    `source` is a file with the same content, which saves the copying if it can be linked.
    """
    build_id = build_id[:BUILD_ID_SIZE]
    relative = os.path.join(os.path.normpath("/" + dso).lstrip("/"), build_id.hex())
    folder, link = os.path.join(root(), relative), _link(build_id)
    scratch = os.path.join(folder, f".{os.urandom(8).hex()}")
    try:
        if not (cache.make_private(folder) and cache.make_private(os.path.dirname(link))):
            raise PermissionError(errno.EACCES, "others can write there")
        if source is None or not _hard_link(source, scratch):
            with open(scratch, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(data)
        os.replace(scratch, os.path.join(folder, _FILE_NAMES.get(dso, "elf")))
        _remove(scratch)  # renaming a link onto the same file leaves it in place
        os.symlink(os.path.join("..", "..", relative), scratch)
        os.replace(scratch, link)
    except OSError:
        _remove(scratch)
        raise


def _hard_link(source: str, destination: str) -> bool:
    # Whoever writes over a file writes over its links.
    # A link would also keep an outdated set-user-id program usable.
    if not is_packaged(source):
        return False
    try:
        if os.stat(source).st_mode & (stat.S_ISUID | stat.S_ISGID):
            return False
        os.link(source, destination)
    except OSError:
        return False
    return True


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _link(build_id: bytes) -> str:
    return os.path.join(root(), ".build-id", build_id.hex()[:2], build_id.hex()[2:])
