"""What /proc and /sys say about running processes and the kernel, in the form of records."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from functools import cache

from bpfload import text
from bpfload.formats.elf.notes import build_id_in
from bpfload.perfdata.records import BUILD_ID_SIZE, Comm, Mmap, Task

DELETED = " (deleted)"
_MAPPING = re.compile(r"^(\w+)-(\w+) (....) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_NT_GNU_BUILD_ID = 3


def read(path: str) -> bytes:
    """Nothing, if the file has gone or is not ours to read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


@cache
def is_ours() -> bool:
    """Whether /proc numbers processes as we do. After `unshare -p` alone, it does not."""
    return len(re.findall(rb"^NSpid:\s+\d+$", read("/proc/self/status"), re.MULTILINE)) == 1


def processes() -> list[int]:
    return _numbered("/proc")


def cgroup_members(folder: str) -> list[int]:
    """The processes in a cgroup and in those below it."""
    listings = (read(f"{below}/cgroup.procs") for below, _, _ in os.walk(folder))
    return [int(pid) for listing in listings for pid in listing.split()]


def threads(pid: int) -> list[int]:
    return _numbered(f"/proc/{pid}/task")


def thread_name(tid: int) -> str | None:
    name = read(f"/proc/{tid}/comm") if is_ours() else b""
    return text.decode(name.removesuffix(b"\n")) or None


def tasks(pid: int) -> Iterator[Task | Comm]:
    """The records that would have told of each thread, had the process been watched all along."""
    for tid in sorted(threads(pid), key=lambda tid: tid != pid):
        if tid != pid:
            yield Task(pid, pid, tid, pid)
        if name := thread_name(tid):
            yield Comm(pid, tid, name)


def living_task(pid: int) -> str:
    """The folder of one of a process's threads. A main thread that has exited shows nothing."""
    folders = (f"/proc/{pid}/task/{tid}" for tid in threads(pid))
    return next((f for f in folders if read(f"{f}/statm")[:1] not in b"0"), f"/proc/{pid}/task/0")


def own_pid(pid: int) -> int:
    """What a process's getpid returns."""
    found = re.search(rb"^NSpid:.*\s(\d+)$", read(f"/proc/{pid}/status"), re.MULTILINE)
    return int(found[1]) if found else pid


def mappings(pid: int) -> Iterator[Mmap]:
    """All that a process has mapped, data too, in the order of its addresses."""
    for fields in _MAPPING.findall(text.decode(read(f"{living_task(pid)}/maps"))):
        start, end, offset, major, minor = (int(fields[n], 16) for n in (0, 1, 3, 4, 5))
        yield Mmap(
            pid, pid, start, end - start, offset, fields[7].replace("\\012", "\n") or "//anon",
            prot=sum(1 << bit for bit, letter in enumerate("rwx") if letter in fields[2]),
            flags=1 if "s" in fields[2] else 2, device=(major, minor), inode=int(fields[6]),
        )  # fmt: skip


def memory(pid: int | None, address: int, size: int) -> bytes:
    """What can be read of a process's memory, or with None of our own."""
    try:
        folder = "/proc/self" if pid is None else living_task(pid)
        with open(f"{folder}/mem", "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def own_vdso() -> bytes:
    found = re.search(rb"^(\w+)-(\w+) .* \[vdso\]$", read("/proc/self/maps"), re.MULTILINE)
    start, end = (int(found[1], 16), int(found[2], 16)) if found else (0, 0)
    return memory(None, start, end - start)


def vdso_build_id() -> bytes | None:
    image = own_vdso()
    note = image.find(struct.pack("=II4s", BUILD_ID_SIZE, _NT_GNU_BUILD_ID, b"GNU"))
    return image[note + 12 : note + 12 + BUILD_ID_SIZE] if note > 0 else None


def kernel_build_id(module: str | None = None) -> bytes | None:
    path = f"/sys/module/{module}/notes/.note.gnu.build-id" if module else "/sys/kernel/notes"
    return build_id_in(read(path))


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()] if is_ours() else []
    except OSError:
        return []
