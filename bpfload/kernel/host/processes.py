"""What /proc says about processes, numbered as the caller's pid namespace numbers them."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

from bpfload import proc
from bpfload.kernel.linux import syscall

_CODE = re.compile(rb" ..x. \w+ \w+:\w+ (\d+)")  # in a line of /proc/PID/maps
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
Root = tuple[int, int, str]  # a root folder's device and inode, and a mount namespace


def everybody() -> list[int]:
    """Every process that has a pid in our namespace."""
    return _as_we_number(proc.pids())


def descendants(pid: int) -> list[int]:
    return _as_we_number(proc.descendants(_entry(pid)))


def threads(pid: int) -> list[int]:
    """None at all if the process has gone."""
    entry, found = _entry(pid), set[str]()
    with suppress(FileNotFoundError, ProcessLookupError):
        for _ in range(2):  # a listing can end early at a thread that is exiting
            found.update(os.listdir(f"/proc/{entry}/task"))
    return _as_we_number(map(int, found))


def cgroup_threads(folder: str) -> list[int]:
    """Those in a cgroup or below it."""
    return _listed(folder, "cgroup.threads")


def by_root(cgroup: str | os.PathLike[str] | None) -> dict[Root, list[int]]:
    """The processes of a cgroup, or else all, by the files that they see. /proc numbers them."""
    found = defaultdict[Root, list[int]](list)
    pids = proc.pids() if cgroup is None else _listed(os.fspath(cgroup), "cgroup.procs")
    for pid in sorted(map(_as_proc_numbers, pids) if cgroup and _level() else pids):
        if root := root_of(pid):
            found[root].append(pid)
    return found


def root_of(entry: int | None) -> Root | None:
    """With None, our own. A process that has ended has none."""
    folder = "/proc/self" if entry is None else f"/proc/{entry}"
    with suppress(OSError):
        root = os.stat(f"{folder}/root")
        return root.st_dev, root.st_ino, os.readlink(f"{folder}/ns/mnt")
    return None


def _listed(cgroup: str, file: str) -> list[int]:
    """Those outside our pid namespace are listed as 0."""
    lists = (f"{below}/{file}" for below, _, _ in os.walk(cgroup))
    return [int(task) for path in lists for task in proc.read(path).split() if task != b"0"]


def is_running(pid: int) -> bool:
    """Whether any of its threads has yet to end."""
    status = _status(_entry(pid))
    return bool(status) and ("Z" not in status["State"] or int(status["Threads"]) > 1)


def has_started_after(tid: int, time_ns: int) -> bool:
    """Whether the id has passed to another task since that moment of the monotonic clock."""
    if time.monotonic_ns() - time_ns < _TICK_NS or _level():  # /proc could not tell
        return False
    stat = proc.read(f"/proc/{tid}/task/{tid}/stat").rpartition(b")")[2].split()
    asleep = -time.monotonic_ns() + time.clock_gettime_ns(time.CLOCK_BOOTTIME)  # never too little
    return bool(stat) and int(stat[19]) * _TICK_NS > time_ns + asleep


def clock_offset_ns() -> int:
    """How far a time namespace puts our monotonic clock ahead of the one that programs read."""
    found = re.search(rb"monotonic +(\S+) +(\d+)", proc.read("/proc/self/timens_offsets"))
    return int(found[1]) * 10**9 + int(found[2]) if found else 0


def has_lost_leader(pid: int) -> bool:
    """Whether its first thread has ended and others run on."""
    status = _status(_entry(pid))
    return "Z" in status.get("State", "") and int(status["Threads"]) > 1


def mappings(pid: int) -> list[proc.MemoryMapping]:
    return proc.mappings(proc.living_folder(_entry(pid)))


def running_inodes(but: Collection[int] = ()) -> set[int]:
    """The numbers of the files, on any device, whose code some process maps.

    The processes in `but`, as /proc numbers them, do not count.
    """
    maps = (proc.read(f"{proc.living_folder(pid)}/maps") for pid in proc.pids() if pid not in but)
    return {int(inode) for lines in maps for inode in _CODE.findall(lines)}


def _entry(pid: int) -> int:
    return _as_proc_numbers(pid) if _level() else pid


def _level() -> int:
    """/proc may belong to an outer namespace. NSpid lists a task's ids from that one inward."""
    return len(_status("self").get("NSpid", "0").split()) - 1


def _as_we_number(entries: Iterable[int]) -> list[int]:
    if not (level := _level()):
        return list(entries)
    ids = (_status(entry).get("NSpid", "").split() for entry in entries)
    return [int(numbers[level]) for numbers in ids if len(numbers) > level]


def _as_proc_numbers(pid: int) -> int:
    try:
        pidfd = syscall.invoke("pidfd_open", pid, 0)
    except ProcessLookupError:
        return -1
    try:
        return int(proc.fields(f"/proc/self/fdinfo/{pidfd}")["Pid"])
    finally:
        os.close(pidfd)


def _status(entry: int | str) -> dict[str, str]:
    return proc.fields(f"/proc/{entry}/status")
