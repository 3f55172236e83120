"""Raises and lowers USDT semaphores in running processes, through /proc/PID/mem.

A semaphore counts its tracers in 16 bits. bpfload sets one high bit instead, wherever a probe of it
has a breakpoint, so raising twice does no harm, and sessions need not know of each other.

This file is also the watcher's program, and so imports only the standard library.
"""

from __future__ import annotations

import glob
import json
import mmap
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

_FLAG, _FLAG_BYTE = 0x40, 1  # the kernel takes the count as signed, so the top bit stays clear
_MAPPING = re.compile(rb"^(\w+)-(\w+) (\S+) (\w+) (\S+ \d+)", re.MULTILINE)
_MOST_SCANS = 10
_LINGER_SECONDS = 5
_RECORD_SIZE, _BEING_WRITTEN = 16, 1 << 31  # a record is the ring's header, and a pid


class Semaphore(NamedTuple):
    file: str  # its device and inode, as /proc/PID/maps shows them
    offset: int
    # For each probe: its offset in the file, the distance to the semaphore, and its first byte.
    probes: Sequence[Sequence[int]]
    # The file's first bytes in hex, and their distance to the semaphore. A file that is overwritten
    # keeps its inode, and these tell its builds apart.
    header: str
    header_distance: int


class _Mapping(NamedTuple):
    file: str
    permissions: bytes
    start: int
    size: int
    offset: int

    def address_of(self, offset: int) -> int | None:
        return self.start + offset - self.offset if 0 <= offset - self.offset < self.size else None


def identity(path: str) -> str:
    """Return a file's name in /proc/PID/maps. On overlayfs and btrfs, stat gives another."""
    with open(path, "rb") as file:
        before = set(_mappings("/proc/thread-self"))
        with mmap.mmap(file.fileno(), 1, mmap.MAP_SHARED, mmap.PROT_READ):
            added = set(_mappings("/proc/thread-self")) - before
    return next((m.file for m in added if m.permissions == b"r--s"), "")


def raise_all(semaphores: Sequence[Semaphore]) -> int:
    """Raise each where it is probed, and return how many processes could not be written to."""
    # One that forks before its turn has a child which only the next scan finds.
    for _ in range(_MOST_SCANS):
        changed, refused = _each(semaphores, _raise)
        if not changed:
            break
    return refused


def lower_all(semaphores: Sequence[Semaphore]) -> bool:
    """Lower each where it is no longer probed, and say whether none is left raised."""
    return any(not _each(semaphores, _lower)[0] for _ in range(2))


def _raise(memory: int, address: int, is_probed: Callable[[], bool]) -> bool:
    return is_probed() and _set(memory, address, True)


def _lower(memory: int, address: int, is_probed: Callable[[], bool]) -> bool:
    was_raised = bool(os.pread(memory, 1, address)[0] & _FLAG)
    if was_raised and not is_probed():
        _set(memory, address, False)
        _raise(memory, address, is_probed)  # another session may have started meanwhile
    return was_raised


def _set(memory: int, address: int, raised: bool) -> bool:
    (old,) = os.pread(memory, 1, address)
    new = old | _FLAG if raised else old & ~_FLAG
    return new != old and bool(os.pwrite(memory, bytes([new]), address))


def _each(
    semaphores: Sequence[Semaphore],
    act: Callable[[int, int, Callable[[], bool]], bool],
    pids: str = "[0-9]*",
) -> tuple[int, int]:
    """Act on each copy. Count how often `act` was true, and the processes that refused."""
    files, done, refused = {semaphore.file for semaphore in semaphores}, 0, 0
    for process in glob.glob(f"/proc/{pids}"):
        # A main thread that has exited shows no memory.
        tasks = ((task, _mappings(task)) for task in glob.iglob(f"{process}/task/*"))
        task, listed = next((pair for pair in tasks if pair[1]), ("", []))
        if not any(mapping.file in files for mapping in listed):
            continue
        try:
            # Opened before the mappings are read, it stays with this program if an execve comes.
            with open(f"{task}/mem", "r+b", buffering=0) as file:
                mappings = [mapping for mapping in _mappings(task) if mapping.file in files]
                for semaphore in semaphores:
                    for address, is_probed in _copies(file.fileno(), semaphore, mappings):
                        done += act(file.fileno(), address + _FLAG_BYTE, is_probed)
        except (FileNotFoundError, ProcessLookupError, IndexError, ValueError):
            pass  # it has ended, and so reads come back empty
        except OSError:
            refused += 1
    return done, refused


def _copies(
    memory: int, semaphore: Semaphore, mappings: Sequence[_Mapping]
) -> Iterator[tuple[int, Callable[[], bool]]]:
    """Yield the address of each loaded copy, which is the one at the right distance from code."""
    own = [mapping for mapping in mappings if mapping.file == semaphore.file]
    code = [mapping for mapping in own if b"x" in mapping.permissions]
    for data in (mapping for mapping in own if re.fullmatch(rb".w.p", mapping.permissions)):
        address = data.address_of(semaphore.offset) or 0
        probes = [
            (address - distance, bytes([byte]))
            for offset, distance, byte in semaphore.probes
            if address and any(mapping.address_of(offset) == address - distance for mapping in code)
        ]

        def is_probed(probes: list[tuple[int, bytes]] = probes) -> bool:
            return any(os.pread(memory, 1, at) != byte for at, byte in probes)

        header, start = bytes.fromhex(semaphore.header), address - semaphore.header_distance
        is_loaded = probes and any(mapping.address_of(0) == start for mapping in own)
        if is_loaded and os.pread(memory, len(header), start) == header:
            yield address, is_probed


def _mappings(task: str) -> list[_Mapping]:
    found = []
    with suppress(OSError), open(f"{task}/maps", "rb") as listing:
        for start, end, permissions, offset, file in _MAPPING.findall(listing.read()):
            span = int(start, 16), int(end, 16) - int(start, 16), int(offset, 16)
            found.append(_Mapping(file.decode(), permissions, *span))
    return found


def _watch(ring_fd: int, size: int) -> None:
    """Serve starting processes until standard input ends, and then lower everything.

    After a line that says it is ready, it prints a byte for each process that it cannot write to.
    """
    # A signal to all of a service may end the session, which leaves the lowering to us.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    semaphores = [Semaphore(*fields) for fields in json.loads(sys.stdin.readline())]
    page = mmap.PAGESIZE
    consumed = memoryview(mmap.mmap(ring_fd, page)).cast("Q")
    shared = memoryview(mmap.mmap(ring_fd, page + size, prot=mmap.PROT_READ, offset=page))
    produced, records = shared[:8].cast("Q"), shared[page:].cast("Q")
    os.write(1, b"ready\n")
    os.set_blocking(1, False)
    while sys.stdin not in select.select([sys.stdin, ring_fd], [], [])[0]:
        while consumed[0] < produced[0] and not records[consumed[0] % size // 8] & _BEING_WRITTEN:
            # In a pid namespace, the kernel's number for the process means nothing.
            raised, refused = _each(semaphores, _raise, str(records[consumed[0] % size // 8 + 1]))
            if not raised and (refused or _each(semaphores, _raise)[1]):
                with suppress(OSError):
                    os.write(1, b"!")
            consumed[0] += _RECORD_SIZE  # the process goes on when it sees this
    consumed[0] = produced[0]
    # The breakpoints of a killed session take a moment to go.
    end = time.monotonic() + _LINGER_SECONDS
    while not lower_all(semaphores) and time.monotonic() < end:
        time.sleep(0.2)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
