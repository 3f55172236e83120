"""The tree of version 2 cgroups: which one has an id, and which one is a container's."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol

from bpfload import proc, text
from bpfload.errors import BpfError, NotThereYet, UnsupportedError, UsageError, suggest
from bpfload.kernel.host.containers import SHORT_ID, Membership, membership
from bpfload.kernel.linux import syscall

UNKNOWN = Membership(*["<unknown>"] * len(Membership._fields))
_MOST_REMOVED = 4096  # cgroups whose names are kept, as their hits may not have been read yet
_PAUSE_SECONDS = 0.02
_IN_CREATE = 0x100


def hierarchy() -> str:
    """The folder where most of the tree is mounted."""
    lines = (line.split() for line in text.decode(proc.read("/proc/self/mountinfo")).splitlines())
    mounts = [(words[3], words[4]) for words in lines if words[words.index("-") + 1] == "cgroup2"]
    if not mounts:
        cause = "no version 2 cgroups are mounted"
        raise UnsupportedError("cannot find containers or units", cause, "`findmnt -t cgroup2`")
    # A root such as /../.. lies above our own cgroup namespace.
    _, folder = min(mounts, key=lambda mount: (-mount[0].count(".."), len(mount[0])))
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), folder)


class CgroupNameMap(Protocol):
    """A kernel's map from the id of a cgroup to a name."""

    value_size: int

    def update(self, key: bytes, value: bytes) -> object: ...
    def delete(self, key: bytes) -> object: ...


class CgroupNames:
    """It learns of each cgroup as that is made, since one may be gone before its hits are read."""

    def __init__(self) -> None:
        self._top, self._lock = hierarchy(), threading.Lock()
        self._known: dict[int, Membership] = {}  # by id, the oldest first
        self._news: int | None = None
        self._tables: dict[
            CgroupNameMap, tuple[str, set[int]]
        ] = {}  # each one's field, and its ids
        with suppress(OSError):  # without it, only those that last until they are asked for
            self._news = syscall.invoke("inotify_init1", os.O_CLOEXEC)
            threading.Thread(target=self._watch, args=[self._news], daemon=True).start()
        with self._lock:
            self._scan()

    def __getitem__(self, number: int) -> Membership:
        with self._lock:
            if number not in self._known:
                self._scan()
            return self._known.setdefault(number, UNKNOWN)

    @contextmanager
    def filling(self, tables: Mapping[str, CgroupNameMap]) -> Iterator[None]:
        """While a block runs, each table has one field of every cgroup's Membership."""
        try:
            with self._lock:
                self._tables |= {table: (field, set()) for field, table in tables.items()}
                self._scan()
            yield
        finally:
            with self._lock:
                for table in tables.values():
                    del self._tables[table]

    def _fill(self, present: set[int]) -> None:
        for table, (field, stored) in self._tables.items():
            with suppress(BpfError):  # it is full, and a hit in the others counts as untested
                for number in stored - present:
                    table.delete(number.to_bytes(8, sys.byteorder))
                    stored.remove(number)
                for number in present - stored:
                    name = text.encode(getattr(self._known.get(number, UNKNOWN), field))
                    value = name[: table.value_size - 1].ljust(table.value_size, b"\0")
                    table.update(number.to_bytes(8, sys.byteorder), value)
                    stored.add(number)

    def _watch(self, news: int) -> None:
        while os.read(news, 1 << 16):
            with self._lock, suppress(OSError):
                self._scan()
            time.sleep(_PAUSE_SECONDS)

    def _scan(self) -> None:
        present, folders = set[int](), [(self._top, os.stat(self._top).st_ino)]
        for folder, number in folders:  # it grows
            present.add(number)
            with suppress(OSError):  # it has been removed, or the user has no watches left
                if number not in self._known:
                    self._known[number] = membership(folder.removeprefix(self._top))
                    if self._news is not None:
                        syscall.invoke(
                            "inotify_add_watch", self._news, text.encode(folder), _IN_CREATE
                        )
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [(entry.path, entry.inode()) for entry in entries if entry.is_dir()]
        self._fill(present)
        for number in [number for number in self._known if number not in present][:-_MOST_REMOVED]:
            del self._known[number]


@cache
def cgroup_names() -> CgroupNames:
    return CgroupNames()


os.register_at_fork(after_in_child=cgroup_names.cache_clear)  # a fork lacks its thread


class ContainerCgroup(os.PathLike[str]):
    """As a path, it is the cgroup of a container; and once that has ended, of its successor.

    `wanted` is a name, perhaps as POD/NAME or NAMESPACE/POD/NAME; or an id, or its start.
    """

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted.strip().rpartition("://")[2]  # kubectl shows containerd://ID
        self._folder = ""

    def __fspath__(self) -> str:
        if not self._folder:
            self._folder = self._only()
        elif not is_populated(self._folder):
            self._folder = next(iter(self._among(dict(_running()))), self._folder)
        return self._folder

    def _only(self) -> str:
        wanted, running = self._wanted, dict(_running())
        found = self._among(running)
        if not found:
            names = (each.container for each in running.values())
            cause = "" if running else f"no container runs in {hierarchy()}"
            remedy = suggest(wanted, names) or "--cgroup PATH"
            raise NotThereYet(f"there is no container {wanted!r}", cause, remedy)
        if found[1:]:
            choices = ", ".join(_described(running[folder]) for folder in found[:8])
            remedy = "one's id; or -a --by '$container,$pod', which tells all apart"
            raise UsageError(
                f"{len(found)} containers are {wanted!r}", f"they are {choices}", remedy
            )
        return found[0]

    def _among(self, running: dict[str, Membership]) -> list[str]:
        wanted = self._wanted
        named = [
            folder
            for folder, each in running.items()
            if wanted and f"/{each.namespace}/{each.pod}/{each.container}".endswith(f"/{wanted}")
        ]
        return named or [
            f for f, e in running.items() if wanted and e.container_id.startswith(wanted)
        ]


def is_populated(folder: str) -> bool:
    return b"populated 1" in proc.read(f"{folder}/cgroup.events")


def _running() -> Iterator[tuple[str, Membership]]:
    """Each container that has processes, behind its outermost cgroup."""
    top = hierarchy()
    for folder, below, _ in os.walk(top):
        if folder != top and not is_populated(folder):
            below.clear()
        elif (found := membership(folder.removeprefix(top))).container_id:
            below.clear()
            yield folder, found


def _described(container: Membership) -> str:
    return container.container_id[:SHORT_ID] + (f" in {container.pod}" if container.pod else "")
