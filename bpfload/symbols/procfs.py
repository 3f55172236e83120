"""What /proc and /sys say about running processes and the kernel, in the form of records."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from functools import cache

from bpfload import text
from bpfload.elf.notes import build_id_in
from bpfload.perfdata.records import BUILD_ID_SIZE, Comm, Mmap, Task

DELETED = " (deleted)"
_EXECUTABLE = re.compile(r"^(\w+)-(\w+) (.)(.)x(.) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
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


def describe(pid: int) -> Iterator[Task | Comm | Mmap]:
    """The records that would have been written had the process been watched from its start."""
    tids = sorted(threads(pid), key=lambda tid: tid != pid)
    for tid in tids:
        if tid != pid:
            yield Task(pid, pid, tid, pid)
        if name := thread_name(tid):
            yield Comm(pid, tid, name)
    # A main thread that has exited shows no mappings.
    listing = next(filter(None, (read(f"/proc/{pid}/task/{tid}/maps") for tid in tids)), b"")
    for fields in _EXECUTABLE.findall(text.decode(listing)):
        start, end, offset, major, minor = (int(fields[n], 16) for n in (0, 1, 5, 6, 7))
        yield Mmap(
            pid, pid, start, end - start, offset, fields[9].replace("\\012", "\n") or "//anon",
            prot=4 | (fields[2] == "r") | (fields[3] == "w") << 1,
            flags=1 if fields[4] == "s" else 2, device=(major, minor), inode=int(fields[8]),
        )  # fmt: skip


def own_vdso() -> bytes:
    found = re.search(rb"^(\w+)-(\w+) .* \[vdso\]$", read("/proc/self/maps"), re.MULTILINE)
    if not found:
        return b""
    start, end = int(found[1], 16), int(found[2], 16)
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), end - start, start)
    except OSError:
        return b""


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
