"""perf's map files, in which a JIT compiler names the code that it generates."""

from __future__ import annotations

import os
import re
import stat
import weakref
from collections.abc import Mapping
from contextlib import suppress

from bpfload import text
from bpfload.formats.dwarf.debugfile import inside
from bpfload.perfdata.records import Mmap
from bpfload.stacks import procfs
from bpfload.stacks.ranges import Ranges

_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) +(?:0x)?([0-9a-fA-F]{1,16}) +([^\r\n]+)", re.M)
_MOST_MAPS = 256
_MOST_BYTES = 1 << 28


def map_path(pid: int) -> str:
    return f"/tmp/perf-{pid}.map"


class _Container:
    """The files of a process that has its own pids or mounts, which last as long as this does."""

    def __init__(self, task: str, own_pid: int) -> None:
        self._own_pid = own_pid
        # Holding the namespace keeps its /tmp mounted, and unlike an open file, never busy.
        weakref.finalize(self, os.close, os.open(f"{task}/ns/mnt", os.O_RDONLY))
        self._root = os.open(f"{task}/root", os.O_PATH)
        weakref.finalize(self, os.close, self._root)

    @classmethod
    def of(cls, pid: int) -> _Container | None:
        """None for a process that sees what we see, or that has gone."""
        with suppress(OSError):
            task, own_pid = procfs.living_task(pid), procfs.own_pid(pid)
            shares = (
                os.path.samefile(f"{task}/{n}", f"/proc/self/{n}") for n in ("ns/mnt", "root")
            )
            if own_pid != pid or not all(shares):
                return cls(task, own_pid)
        return None

    def read(self, start: int = 0) -> bytes:
        return _read(inside(f"/proc/self/fd/{self._root}", map_path(self._own_pid)), start)


class _Map:
    def __init__(self) -> None:
        self.functions: Ranges[tuple[int, str]] = Ranges()
        self.size = 0  # of the whole lines that have been read

    def extend(self, data: bytes) -> None:
        """A later line replaces the code that it overlaps."""
        self.size += data.rfind(b"\n") + 1
        for line in _LINE.finditer(data):
            start = int(line[1], 16)
            self.functions.put(start, start + int(line[2], 16), (start, text.decode(line[3])))


class JitMaps:
    """`saved` has the text of containers' map files, by the pid outside, from a recording."""

    def __init__(self, live: bool, saved: Mapping[int, bytes]) -> None:
        self._live, self._saved = live, dict(saved)
        self._containers: dict[int, _Container | None] = {}
        self._maps: dict[int, _Map] = {}

    def follow(self, pid: int) -> None:
        """Call it as soon as a process has generated code, so that its map can outlast it."""
        if self._containers.get(pid) is None:
            self._containers[pid] = _Container.of(pid)

    def follows(self, pid: int) -> bool:
        return pid in self._containers

    def let_go(self, pid: int) -> None:
        """Keep the text of a process that has ended, and release its container."""
        if container := self._containers.pop(pid, None):
            self._saved[pid] = container.read()

    def forget(self, pid: int) -> None:
        self._maps.pop(pid, None)

    def of_containers(self) -> dict[int, bytes]:
        return self._saved | {pid: c.read() for pid, c in self._containers.items() if c}

    def function(self, mapping: Mmap, pid: int, address: int) -> tuple[int, str] | None:
        """Returns the start and the name of the function at an address."""
        is_new = pid not in self._maps
        if is_new and len(self._maps) >= _MOST_MAPS:
            self.forget(next(iter(self._maps)))  # it can be read again
        known = self._maps.setdefault(pid, _Map())
        # After a recording, the pid may be another process's.
        if is_new and not self._saved.get(pid) and (self._live or _is_still_mapped(mapping, pid)):
            self.follow(pid)
        if is_new or (self._live and not known.functions.at(address)):
            known.extend(self._text(pid, known.size))
        return known.functions.at(address)

    def _text(self, pid: int, start: int) -> bytes:
        if container := self._containers.get(pid):
            return container.read(start)
        return self._saved[pid][start:] if pid in self._saved else _read(map_path(pid), start)


def _is_still_mapped(mapping: Mmap, pid: int) -> bool:
    return any(
        now.path == mapping.path and 0 <= mapping.address - now.address < now.length
        for now in procfs.mappings(pid)
    )


def _read(path: str, start: int) -> bytes:
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            file.seek(start)
            return file.read(max(min(os.fstat(file.fileno()).st_size, _MOST_BYTES) - start, 0))
    except OSError:
        return b""
