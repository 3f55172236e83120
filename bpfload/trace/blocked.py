"""The calls that a process is already blocked in, from /proc: BPF would see only their exits."""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress

from bpfload import proc
from bpfload.formats.elf.headers import MAGIC
from bpfload.trace.rules import ABI_SLOTS
from bpfload.trace.tables import Tables

# The layouts of native/trace_wire.h
_HEADER = struct.Struct("<BxHI4xiQ")
_THREAD = struct.Struct("<II8x16s")
_CAPTURE = struct.Struct("<BxHI")
_RECORD_ENTER, _RECORD_THREAD = 0, 2
_ELF_64 = MAGIC + b"\2"


def entry_records(
    pid: int, threads: Collection[int], selected: Collection[int], tables: Tables, now: int
) -> list[bytes]:
    """As the BPF programs would have sent them. Nothing, where /proc cannot say for certain."""
    records: list[bytes] = []
    with suppress(OSError):
        # /proc does not say whose numbers a call has.
        with open(f"/proc/{pid}/exe", "rb") as program:
            if not _proc_is_ours() or program.read(5) != _ELF_64:
                return []
        for tid in map(int, os.listdir(f"/proc/{pid}/task")):
            if not threads or tid in threads:
                with suppress(OSError):
                    records += _records(pid, tid, selected, tables, now)
    return records


def may_be_in_call(pids: Collection[int], selected: Collection[int]) -> bool:
    """Whether a thread of these is blocked in a selected call of any ABI, or /proc cannot say."""
    if pids and not _proc_is_ours():
        return True
    numbers = {b"%d" % (slot % ABI_SLOTS) for slot in selected}
    try:
        return any(_is_in_call(folder, numbers) for pid in pids for folder in _threads(pid))
    except OSError:
        return True


def _threads(pid: int) -> list[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        return [f"/proc/{pid}/task/{tid}" for tid in os.listdir(f"/proc/{pid}/task")]
    return []


def _is_in_call(folder: str, numbers: Collection[bytes]) -> bool:
    if not (words := proc.read(f"{folder}/syscall").split()):
        return os.path.exists(folder)  # then we may not ask
    # One of the kernel's own threads shows call 0, at address 0.
    return words[0] in numbers and words[-1] != b"0x0"


def _proc_is_ours() -> bool:
    """It may be another namespace's, whose pids mean other processes."""
    with suppress(OSError):
        return os.readlink("/proc/self") == str(os.getpid())
    return False


def _records(
    pid: int, tid: int, selected: Collection[int], tables: Tables, now: int
) -> Iterator[bytes]:
    folder = f"/proc/{pid}/task/{tid}"
    words = proc.read(f"{folder}/syscall").split()
    if len(words) != 9:  # it is running, or blocked outside any call
        return
    number, *args = (int(word, 0) for word in words[:7])
    slot = number if 0 <= number < ABI_SLOTS else ABI_SLOTS - 1
    if slot not in selected:
        return
    slot, comm = tables.variant_for(slot, args), proc.read(f"{folder}/comm").removesuffix(b"\n")
    entry = _HEADER.pack(_RECORD_ENTER, slot, tid, number, now)
    entry += struct.pack("<6Q", *args)
    for step, position in tables.fd_path_steps(slot):
        with suppress(OSError):
            path = os.readlink(f"{folder}/fd/{args[position] & 0xFFFFFFFF}".encode())
            entry += _CAPTURE.pack(step, len(path), len(path)) + path + bytes(-len(path) % 8)
    yield _HEADER.pack(_RECORD_THREAD, 0, tid, 0, 0) + _THREAD.pack(pid, tid, comm)
    yield entry
