"""An arena: memory that programs share with this process, at the same addresses."""

from __future__ import annotations

import errno
import mmap
import os
from typing import Any

from bpfload.errors import UsageError
from bpfload.formats.btf.types import Type
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import SharedMemory
from bpfload.lang import codec
from bpfload.objects.spec import MapSpec

_MAP_FIXED_NOREPLACE = 0x10_0000
_LOW_HALF = 0xFFFF_FFFF
_MAPPING_HINTS = {
    errno.EEXIST: (
        "this process has something else at the address that its map_extra gives",
        "close the other session that has this arena, or leave map_extra out",
    ),
    errno.EINVAL: (
        "another process has mapped it, at an address that the kernel does not tell",
        "give it a fixed address, with __ulong(map_extra, 1ull << 44)",
    ),
}
_ACCESS_HINTS = {
    errno.EIO: (
        "no program has allocated that page, and the arena has BPF_F_SEGV_ON_FAULT",
        "check the pointer",
    )
}


class ArenaFile(MapFile):
    """It goes through /proc/self/mem, where a bad pointer gives an error, and no SIGSEGV."""

    def __init__(self, spec: MapSpec, fd: Fd) -> None:
        super().__init__(spec, fd)
        self.size = spec.max_entries * mmap.PAGESIZE
        self._start, self._mapper = spec.extra, 0
        self._process_memory: Fd | None = None

    def address(self) -> int:
        """Each process maps it on first use. The verifier needs that done before it sees it."""
        if self._mapper != os.getpid():
            self._let_go()
            with explained(f"cannot map arena {self.spec.name!r} into memory", _MAPPING_HINTS):
                flags = mmap.MAP_SHARED | (_MAP_FIXED_NOREPLACE if self._start else 0)
                how = (mmap.PROT_READ | mmap.PROT_WRITE, flags, self.fd.fileno(), 0)
                self._process_memory = Fd(os.open("/proc/self/mem", os.O_RDWR), "an arena's memory")
                self._start = syscall.invoke("mmap", self._start, self.size, *how)
                self._mapper = os.getpid()
                # The kernel would not keep track of a copy that fork made.
                syscall.invoke("madvise", self._start, self.size, mmap.MADV_DONTFORK)
        return self._start

    def read(self, offset: int, size: int) -> bytes:
        start, data = self.address() + offset, bytearray()
        with explained(f"cannot read arena {self.spec.name!r}", _ACCESS_HINTS):
            while len(data) < size:
                data += os.pread(self._memory_fd(), size - len(data), start + len(data))
        return bytes(data)

    def write(self, offset: int, data: bytes) -> None:
        start, done = self.address() + offset, 0
        with explained(f"cannot write to arena {self.spec.name!r}", _ACCESS_HINTS):
            while done < len(data):
                done += os.pwrite(self._memory_fd(), data[done:], start + done)

    def fill(self, is_new: bool) -> None:
        """Writing the variables also takes their pages, which programs then cannot allocate."""
        data = self.spec.data or b""
        if len(data) > self.size:
            raise UsageError(
                f"the __arena variables do not fit in {self.spec.name!r}",
                f"they have {len(data)} bytes, and it has {self.size}",
                f"--map-size {self.spec.name}={-(-len(data) // mmap.PAGESIZE)}, which is in pages",
            )
        self.address()
        if is_new:
            self.write(0, data)

    def close(self) -> None:
        self._let_go()
        super().close()

    def _let_go(self) -> None:
        mapper, self._mapper = self._mapper, 0
        if mapper == os.getpid():
            syscall.invoke("munmap", self._start, self.size)
        if self._process_memory:
            self._process_memory.close()

    def _memory_fd(self) -> int:
        assert self._process_memory
        return self._process_memory.fileno()


class Arena(SharedMemory):
    """Its addresses are the pointers that programs keep in it, and in their variables."""

    _file_class = ArenaFile
    _file: ArenaFile

    @property
    def address(self) -> int:
        """Where it starts."""
        return self._file.address()

    @property
    def size(self) -> int:
        """In bytes."""
        return self._file.size

    def read(self, address: int, type: str | Type | int) -> Any:
        """The value of a C type, such as "struct node", at an address; or that many bytes."""
        if isinstance(type, int):
            return self._file.read(self._offset(address, type), type)
        declared = self._type(type)
        offset = self._offset(address, declared.size)
        return codec.decode(declared, self._file.read(offset, declared.size))

    def write(self, address: int, value: Any, type: str | Type | None = None) -> None:
        """Store bytes or a Record, or else a value of this C type."""
        data = self._bytes_of(value, type)
        self._file.write(self._offset(address, len(data)), data)

    def _offset(self, address: int, size: int) -> int:
        start = self.address
        # A pointer that a program has not cast for user space has only its lower half.
        whole = start & ~_LOW_HALF | address if 0 < address <= _LOW_HALF else address
        if not start <= whole <= whole + size <= start + self.size:
            what = f"there are no {size} bytes at {address:#x} in arena {self.name!r}"
            extent = f"it reaches from {start:#x} to {start + self.size:#x}"
            raise UsageError(what, extent if address else "that is a null pointer")
        return whole - start
