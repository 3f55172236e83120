"""The producer's side of a USER_RINGBUF, which programs read with bpf_user_ringbuf_drain."""

from __future__ import annotations

import math
import mmap
import select
import struct
import threading
import time
from contextlib import ExitStack
from typing import Any

from bpfload._native import add_atomically
from bpfload.errors import UsageError
from bpfload.formats.btf.types import Type
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import SharedMemory

_HEADER = struct.Struct("=II")  # a sample's length, and a word that is not used
_POSITION = struct.Struct("Q")  # in the native form, which is read in one piece
_LONGEST_NAP = 0.05  # a program that drains with BPF_RB_NO_WAKEUP wakes nobody


class UserRing(SharedMemory):
    """Any thread may send, but only one process: the kernel allows a single producer."""

    def __init__(self, file: MapFile) -> None:
        super().__init__(file)
        self._lock, self._owned = threading.Lock(), ExitStack()
        fd, page = file.fd.fileno(), mmap.PAGESIZE
        with self._owned as owned, explained(f"cannot map {self.name!r} into memory"):
            self._consumer = owned.enter_context(mmap.mmap(fd, page, prot=mmap.PROT_READ))
            # The samples follow the producer's position twice over, so that none is cut in two.
            length = page + 2 * self.spec.max_entries
            self._producer = owned.enter_context(mmap.mmap(fd, length, offset=page))
            self._owned = owned.pop_all()
        self._position_address = syscall.word(self._producer)

    def send(
        self, value: Any, type: str | Type | None = None, *, timeout: float | None = None
    ) -> None:
        """Send bytes or a Record, or else a value of this C type.

        While the ring is full it waits, and after `timeout` seconds raises TimeoutError.
        """
        data = self._bytes_of(value, type)
        sample = _HEADER.pack(len(data), 0) + data + bytes(-len(data) % 8)
        if len(sample) > self.spec.max_entries:
            raise UsageError(
                f"cannot send {len(data)} bytes through {self.name!r}",
                f"it has {self.spec.max_entries}, of which a sample's header takes {_HEADER.size}",
                "a larger size, through map_sizes",
            )
        if not self._put(sample):
            self._wait_to_put(sample, math.inf if timeout is None else timeout)

    def close(self) -> None:
        with self._lock:
            self._owned.close()
        super().close()

    def _put(self, sample: bytes) -> bool:
        size = self.spec.max_entries
        with self._lock:
            [head], [tail] = map(_POSITION.unpack_from, (self._producer, self._consumer))
            if head - tail + len(sample) > size:
                return False
            start = mmap.PAGESIZE + head % size
            self._producer[start : start + len(sample)] = sample
            # This is also the barrier by which the kernel sees the sample before its position.
            add_atomically(self._position_address, len(sample))
        return True

    def _wait_to_put(self, sample: bytes, timeout: float) -> None:
        end = time.monotonic() + timeout
        with select.epoll() as epoll:
            # The ring counts as writable with a single byte free, so only a change is news.
            epoll.register(self.fileno(), select.EPOLLOUT | select.EPOLLET)
            while not self._put(sample):
                if (left := end - time.monotonic()) <= 0:
                    raise TimeoutError(f"{self.name!r} is full: no program has drained it")
                epoll.poll(min(left, _LONGEST_NAP))
