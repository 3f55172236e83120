"""Gives every recorded mapping its build id, and keeps the files that were sampled."""

from __future__ import annotations

import mmap
import warnings
from collections.abc import Callable, Iterable, Iterator

from bpfload.errors import BpfError, BpfWarning
from bpfload.formats.kallsyms import Kallsyms
from bpfload.perfdata.features import FileId
from bpfload.perfdata.records import KERNEL_DSO, KERNEL_PID, Mmap
from bpfload.record.kernel_extents import kernel_extents
from bpfload.stacks import buildids, procfs
from bpfload.stacks.finder import is_file
from bpfload.stacks.kernel import warn_of_hidden_addresses
from bpfload.stacks.symbolizer import Symbolizer


class Catalogue:
    def __init__(self, symbolizer: Symbolizer, use_cache: bool) -> None:
        self.files: dict[FileId, None] = {}  # for the header's table
        self._symbolizer, self._use_cache = symbolizer, use_cache
        self._kept: set[bytes | None] = {None}
        self._vdso = procfs.vdso_build_id()

    def identified(self, mapping: Mmap) -> Mmap:
        """The kernel leaves the id out where reading it would fault, and /proc never has it."""
        if mapping.build_id is None and is_file(mapping):
            mapping = mapping._replace(build_id=self._read_id(mapping))
        if mapping.build_id:
            self.files[FileId(mapping.path, mapping.build_id)] = None
        return mapping

    def keep_files_of(self, pids: Iterable[int]) -> None:
        """Put what these processes have mapped in the cache, before it is rebuilt or deleted."""
        spaces = self._symbolizer.processes.spaces
        for space in (spaces[pid] for pid in pids if pid in spaces):
            for mapping in space.mappings.values():
                if mapping.build_id not in self._kept:
                    self._kept.add(mapping.build_id)
                    self._keep(mapping)

    def kernel_mappings(self, kallsyms: Callable[[], Kallsyms], sampled: bool) -> Iterator[Mmap]:
        """`sampled` says whether any sample can have an address in the kernel."""
        if not (extents := kernel_extents(kallsyms, self._use_cache)):
            if sampled:
                warn_of_hidden_addresses()
            return
        (symbol, start, size), *modules = extents
        if build_id := procfs.kernel_build_id():
            self.files[FileId(KERNEL_DSO, build_id, is_kernel=True)] = None
            if self._use_cache and not buildids.has(build_id, KERNEL_DSO):
                self._store(build_id, KERNEL_DSO, kallsyms().data)
        yield Mmap(KERNEL_PID, 0, start, size, start, KERNEL_DSO + symbol, build_id)
        for name, address, size in modules:
            if build_id := procfs.kernel_build_id(name):
                self.files[FileId(f"[{name}]", build_id, is_kernel=True)] = None
            yield Mmap(KERNEL_PID, 0, address, size, 0, f"[{name}]", build_id)

    def _read_id(self, mapping: Mmap) -> bytes | None:
        if mapping.path == buildids.VDSO:
            # A 32-bit process has another one.
            return self._vdso if mapping.address >> 32 else None
        binary = self._symbolizer.finder.find(mapping)
        try:
            return binary.file.build_id if binary else None
        except BpfError:
            return None

    def _keep(self, mapping: Mmap) -> None:
        if not self._use_cache or not mapping.build_id:
            return
        if not buildids.has(mapping.build_id, mapping.path):
            binary = self._symbolizer.finder.find(mapping)
            if binary:
                self._store(mapping.build_id, mapping.path, binary.file.data, binary.file.path)

    def _store(
        self, build_id: bytes, dso: str, data: bytes | mmap.mmap, source: str | None = None
    ) -> None:
        try:
            buildids.store(build_id, dso, data, source)
        except OSError as error:
            self._use_cache = False
            message = f"cannot keep copies in {buildids.root()}: {error.strerror}"
            warnings.warn(f"{message}; files that change will lose their symbols", BpfWarning, 1)
