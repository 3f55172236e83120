"""Gives every recorded mapping its build id, and keeps the files that were sampled."""

from __future__ import annotations

import mmap
import warnings
from collections.abc import Iterable, Iterator

from bpfload import proc
from bpfload.errors import BpfError, BpfWarning
from bpfload.formats.kallsyms import Kallsyms
from bpfload.perfdata.features import FileId
from bpfload.perfdata.records import KERNEL_DSO, KERNEL_PID, Mmap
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

    def kernel_mappings(self, kallsyms: Kallsyms, sampled: bool) -> Iterator[Mmap]:
        """`sampled` says whether any sample can have an address in the kernel."""
        # Some kernels list no _text.
        first = kallsyms.named("_text") or kallsyms.named("_stext")
        if not first or not first[0].address:
            if sampled:
                warn_of_hidden_addresses()
            return
        start, end = first[0].address, kallsyms.address("_etext")
        build_id = procfs.kernel_build_id()
        if build_id:
            self.files[FileId(KERNEL_DSO, build_id, is_kernel=True)] = None
            if self._use_cache and not buildids.has(build_id, KERNEL_DSO):
                self._store(build_id, KERNEL_DSO, kallsyms.data)
        yield Mmap(KERNEL_PID, 0, start, end - start, start, KERNEL_DSO + first[0].name, build_id)
        rows = [line.split() for line in proc.read("/proc/modules").decode().splitlines()]
        modules = sorted((int(row[5], 16), int(row[1]), row[0]) for row in rows if len(row) > 5)
        kallsyms = kallsyms.beyond_image()
        for address, size, name in (module for module in modules if module[0]):
            # The size counts data too, which since Linux 6.4 lies elsewhere.
            other = kallsyms.after(address)
            while other and other.module == name and other.address < address + size:
                other = kallsyms.after(other.address)
            size = min(size, other.address - address) if other else size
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
