"""Uprobes that are defined in tracefs. Only these can be inherited by a task's children.

A definition does nothing until a perf event is opened on it, but no descriptor owns it. Each is in
a group named bpfload_FILE_CONTENTS_OWNER, by which the keeper or a later session can remove it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from bpfload.file_version import FileVersion
from bpfload.kernel.host import tracefs
from bpfload.kernel.linux.fd import Fd
from bpfload.objects.hooks import Kprobe, Uprobe
from bpfload.progress import tracked

_PREFIX = "bpfload_"
# What tracefs says of a folder that another session, or the keeper, has just removed.
_REMOVED = (errno.ENOENT, errno.EINVAL, errno.ENODEV)
_MOST_ZEROS = 32  # an argument has room for 63 characters


class Definitions:
    """Those of one session. Failures are OSErrors."""

    def __init__(self, control: str = "uprobe_events") -> None:
        self._owner, self._numbers = os.urandom(6).hex(), count()
        with ExitStack() as undo, tracefs.root() as root:
            self._events = undo.enter_context(_open("events", os.O_DIRECTORY, root))
            # O_TRUNC would remove everybody's.
            self._control = _open(control, os.O_WRONLY | os.O_APPEND, root)
            undo.pop_all()

    @property
    def fds(self) -> list[int]:
        return [self._events.fileno(), self._control.fileno()]

    @contextmanager
    def defined(self, file: Fd, version: FileVersion, points: Sequence[Uprobe]) -> Iterator[int]:
        """Define one event for all of `points`, and give its id. Open it before leaving this."""
        name = f"{_group(version)}{self._owner}/e{next(self._numbers)}"
        lines = tracked([*_lines(name, file, points)], "defining the uprobes")
        with self._defining(name, lines) as event:
            yield event

    @contextmanager
    def defined_return(self, point: Kprobe, calls: int) -> Iterator[tuple[str, int]]:
        """As `defined`, for a kretprobe that follows so many calls. It gives the name as well."""
        # kprobe_profile lists events without their groups.
        event = f"r{int(self._owner, 16)}{next(self._numbers):06}"
        name = f"{_PREFIX}kernel_{self._owner}/{event}"
        if not (point.address or re.fullmatch(r"[\w.:$]+", point.symbol)):
            raise FileNotFoundError(errno.ENOENT, "not a symbol")
        place = hex(point.address) if point.address else f"{point.symbol}+{point.offset}"
        with self._defining(name, [f"r{calls}:{name} {place}\n"]) as number:
            yield event, number

    @contextmanager
    def _defining(self, name: str, lines: Iterable[str]) -> Iterator[int]:
        with self._locked(fcntl.LOCK_SH):
            try:
                for line in lines:
                    os.write(self._control.fileno(), line.encode())
                with _open(f"{name}/id", os.O_RDONLY, self._events.fileno()) as number:
                    event = int(os.read(number.fileno(), 32))
                yield event
            except BaseException:
                self._remove(name)
                raise

    def remove_own(self) -> bool:
        """Remove those that no perf event is open on. True if that was all of them."""
        groups = (group for group in self._groups() if group.endswith(self._owner))
        return all([self._remove(name) for group in groups for name in self._names(group)])  # noqa: C419

    def remove_abandoned(self) -> None:
        """Remove what is left where a session was killed together with its keeper."""
        # The lock fails while some session has yet to open what it has defined.
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for group in self._groups():
                for name in self._names(group):
                    self._remove(name)

    def has_outdated(self, version: FileVersion) -> bool:
        """Whether any session still has a probe in what this file held before."""
        current = _group(version)
        same_file = current.rsplit("_", 2)[0]
        return any(g.startswith(same_file) and not g.startswith(current) for g in self._groups())

    def close(self) -> None:
        with self._events:
            self._control.close()

    @contextmanager
    def _locked(self, operation: int) -> Iterator[None]:
        fcntl.flock(self._control.fileno(), operation)
        try:
            yield
        finally:
            fcntl.flock(self._control.fileno(), fcntl.LOCK_UN)

    def _groups(self) -> list[str]:
        return [name for name in self._list(".") if name.startswith(_PREFIX)]

    def _names(self, group: str) -> list[str]:
        return [f"{group}/{name}" for name in self._list(group) if name[1:].isdecimal()]

    def _list(self, folder: str) -> list[str]:
        try:
            with _open(folder, os.O_RDONLY, self._events.fileno()) as fd:
                return os.listdir(fd.fileno())
        except OSError as error:
            if error.errno not in _REMOVED:
                raise
            return []

    def _remove(self, name: str) -> bool:
        try:
            os.write(self._control.fileno(), f"-:{name}\n".encode())
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True


def _lines(name: str, file: Fd, points: Sequence[Uprobe]) -> Iterator[str]:
    """The kernel refuses a site that is spelt as another of its event, so repeats must differ.

    It also walks all definitions for each new one, and a second argument would double their size.
    """
    left = Counter((point.file_offset, point.cookie) for point in points)
    needs_round = max(left.values()) > _MOST_ZEROS
    for point in points:
        left[point.file_offset, point.cookie] -= 1
        round_, zeros = divmod(left[point.file_offset, point.cookie], _MOST_ZEROS)
        # A path cannot be quoted, and may name another file by now.
        place = f"/proc/self/fd/{file.fileno()}:{point.file_offset:#x}({point.semaphore:#x})"
        cookie = f"cookie=\\0x{'0' * zeros}{point.cookie:x}"
        rest = f" round=\\{round_}" if needs_round else ""
        yield f"{'r' if point.is_return else 'p'}:{name} {place} {cookie}{rest}\n"


def _group(version: FileVersion) -> str:
    file, contents = (zlib.crc32(repr(part).encode()) for part in (version.inode, version[1:]))
    return f"{_PREFIX}{file:08x}_{contents:08x}_"


def _open(path: str, flags: int, folder: int) -> Fd:
    return Fd(os.open(path, flags, dir_fd=folder), f"{path} in tracefs")
