"""What /proc and /sys say about running processes and the kernel, in the form of records."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from functools import cache

from bpfload import proc, text
from bpfload.formats.elf.notes import build_id_in
from bpfload.perfdata.records import BUILD_ID_SIZE, Comm, Mmap, Task
from bpfload.proc import read

_NT_GNU_BUILD_ID = 3


@cache
def is_ours() -> bool:
    """Whether /proc numbers processes as we do. After `unshare -p` alone, it does not."""
    return len(_pids_of("self")) == 1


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
    return proc.living_folder(pid) if is_ours() else "/proc/0"


def own_pid(pid: int) -> int:
    """What a process's getpid returns."""
    return (_pids_of(pid) or [pid])[-1]


def mappings(pid: int) -> Iterator[Mmap]:
    """All that a process has mapped, data too, in the order of its addresses."""
    for start, end, permissions, offset, device, inode, path in proc.mappings(living_task(pid)):
        yield Mmap(
            pid, pid, start, end - start, offset, path or "//anon",
            prot=sum(1 << bit for bit, letter in enumerate("rwx") if letter in permissions),
            flags=1 if "s" in permissions else 2, device=device, inode=inode,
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
    found = next((m for m in proc.mappings("/proc/self") if m.path == "[vdso]"), None)
    return memory(None, found.start, found.end - found.start) if found else b""


def vdso_build_id() -> bytes | None:
    image = own_vdso()
    note = image.find(struct.pack("=II4s", BUILD_ID_SIZE, _NT_GNU_BUILD_ID, b"GNU"))
    return image[note + 12 : note + 12 + BUILD_ID_SIZE] if note > 0 else None


def kernel_build_id(module: str | None = None) -> bytes | None:
    path = f"/sys/module/{module}/notes/.note.gnu.build-id" if module else "/sys/kernel/notes"
    return build_id_in(read(path))


def _pids_of(process: int | str) -> list[int]:
    """Its number in each pid namespace, from that of /proc inwards."""
    return [int(pid) for pid in proc.fields(f"/proc/{process}/status").get("NSpid", "").split()]


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()] if is_ours() else []
    except OSError:
        return []
