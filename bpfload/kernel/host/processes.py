"""What /proc says about processes, numbered as the caller's pid namespace numbers them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from bpfload.kernel.linux import syscall
from bpfload.target import living_folder

_FIRST_PID_NAMESPACE = 0xEFFF_FFFC


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    inode: int  # 0 for anonymous memory
    is_code: bool
    path: str


def in_pid_namespace() -> bool:
    """Do our pids differ from those that BPF programs see? True where /proc does not say."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE
    except OSError:
        return True


def everybody() -> list[int]:
    """Every process that has a pid in our namespace."""
    return _as_we_number(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def descendants(pid: int) -> list[int]:
    """Parents come before their children. This process and its own are left out."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        stat = _contents(f"/proc/{entry}/stat").rpartition(b")")[2].split()
        if stat:
            children[int(stat[1])].append(int(entry))
    ours = int(os.readlink("/proc/self"))
    family = [_entry(pid)]
    for parent in family:
        family += [child for child in children.pop(parent, ()) if child != ours]
    return _as_we_number(family[1:])


def threads(pid: int) -> list[int]:
    """None at all if the process has gone."""
    entry, found = _entry(pid), set[str]()
    with suppress(FileNotFoundError, ProcessLookupError):
        for _ in range(2):  # a listing can end early at a thread that is exiting
            found.update(os.listdir(f"/proc/{entry}/task"))
    return _as_we_number(map(int, found))


def cgroup_threads(folder: str) -> list[int]:
    """Those in a cgroup or below it."""
    lists = (f"{below}/cgroup.threads" for below, _, _ in os.walk(folder))
    return [int(tid) for path in lists for tid in _contents(path).split()]


def has_lost_leader(pid: int) -> bool:
    """Whether its first thread has ended and others run on."""
    status = _status(str(_entry(pid)))
    return b"Z" in status.get(b"State", b"") and int(status[b"Threads"]) > 1


def mappings(pid: int) -> list[Mapping]:
    return _mappings(living_folder(_entry(pid)))


def anybody_runs(inode: int) -> bool:
    """Whether some process maps code of a file with this number, on any device."""
    folders = map(living_folder, map(int, filter(str.isdecimal, os.listdir("/proc"))))
    return any(m.is_code and m.inode == inode for folder in folders for m in _mappings(folder))


def _mappings(folder: str) -> list[Mapping]:
    found = []
    for line in _contents(f"{folder}/maps").splitlines():
        span, access, offset, _, inode, *name = line.split(None, 5)
        start, end = (int(address, 16) for address in span.split(b"-"))
        path = os.fsdecode(b"".join(name))
        found.append(Mapping(start, end, int(offset, 16), int(inode), b"x" in access, path))
    return found


def _entry(pid: int) -> int:
    return _as_proc_numbers(pid) if _level() else pid


def _level() -> int:
    """/proc may belong to an outer namespace. NSpid lists a task's ids from that one inward."""
    return len(_status("self").get(b"NSpid", b"0").split()) - 1


def _as_we_number(entries: Iterable[int]) -> list[int]:
    if not (level := _level()):
        return list(entries)
    ids = (_status(str(entry)).get(b"NSpid", b"").split() for entry in entries)
    return [int(numbers[level]) for numbers in ids if len(numbers) > level]


def _as_proc_numbers(pid: int) -> int:
    try:
        pidfd = syscall.invoke("pidfd_open", pid, 0)
    except ProcessLookupError:
        return -1
    try:
        return int(_fields(f"/proc/self/fdinfo/{pidfd}")[b"Pid"])
    finally:
        os.close(pidfd)


def _status(entry: str) -> dict[bytes, bytes]:
    return _fields(f"/proc/{entry}/status")


def _fields(path: str) -> dict[bytes, bytes]:
    lines = (line.partition(b":") for line in _contents(path).split(b"\n"))
    return {name: value for name, _, value in lines}


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""  # gone, or hidden
