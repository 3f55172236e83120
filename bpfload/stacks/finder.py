"""Finds the very file that was mapped, so that a rebuilt one never lends its names."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping

from bpfload import proc
from bpfload.errors import BpfError, BpfWarning
from bpfload.file_version import FileVersion, version_of
from bpfload.formats.elf.file import ElfFile
from bpfload.perfdata.records import PROT_EXEC, Mmap, same_build_id
from bpfload.stacks import buildids, procfs
from bpfload.stacks.binary import MappedFile

_MOST_OPEN, _MOST_KNOWN = 1 << 11, 1 << 16  # files, and the names and ids that lead to them


def is_file(mapping: Mmap) -> bool:
    anonymous = ("//", "/dev/zero", "/anon_hugepage", "/SYSV")
    path = mapping.path
    return path == buildids.VDSO or (path.startswith("/") and not path.startswith(anonymous))


def may_be_generated(mapping: Mmap) -> bool:
    """Whether this is code that the process itself may have written there."""
    is_scratch = mapping.path.startswith("/memfd:") or "hugetlbfs" in mapping.path
    is_anonymous = not is_file(mapping) and mapping.path not in ("[vsyscall]", "[uprobes]")
    return bool(mapping.prot & PROT_EXEC) and (is_scratch or is_anonymous)


class Finder:
    def __init__(self, live: bool, build_ids: Mapping[str, bytes], not_after: float | None) -> None:
        """`live` allows looking through /proc. `build_ids` serves mappings that carry none.

        A file with no id at all is trusted only if it was last changed before `not_after`.
        """
        self._live, self._build_ids, self._not_after = live, build_ids, not_after
        self._found: dict[tuple[object, ...], MappedFile | None] = {}
        self._opened: dict[FileVersion | None, MappedFile] = {}
        self._missed: set[str] = set()

    def build_id(self, mapping: Mmap) -> bytes | None:
        return mapping.build_id or self._build_ids.get(mapping.path)

    def find(self, mapping: Mmap) -> MappedFile | None:
        if not is_file(mapping):
            return None
        build_id = self.build_id(mapping)
        file = (mapping.path, mapping.device, mapping.inode, mapping.generation)
        key = (build_id,) if build_id else file
        if (known := self._found.get(key)) and known.has_changed():
            del self._found[key]
            self._opened = {at: other for at, other in self._opened.items() if other is not known}
        if key not in self._found:
            if len(self._opened) >= _MOST_OPEN or len(self._found) >= _MOST_KNOWN:
                self._opened.clear()
                self._found.clear()
            self._found[key] = self._search(mapping, build_id)
        return self._found[key]

    def _search(self, mapping: Mmap, build_id: bytes | None) -> MappedFile | None:
        fate = "it cannot be read"
        for path in self._paths(mapping, build_id):
            try:
                binary = self._open(path, mapping)
                if same_build_id(binary.file.build_id, build_id) or (
                    not build_id and self._is_unchanged(path, mapping)
                ):
                    return binary
                fate = "it has changed since it was recorded"
            except BpfError as error:
                fate = f"{error.what}: {error.cause}" if error.cause else error.what
            except OSError:
                continue
        if not self._live and mapping.path != buildids.VDSO and mapping.path not in self._missed:
            self._missed.add(mapping.path)
            copy = f", and no copy has its build id {build_id.hex()}" if build_id else ""
            warnings.warn(f"no symbols for {mapping.path}: {fate}{copy}", BpfWarning, 1)
        return None

    def _open(self, path: str, mapping: Mmap) -> MappedFile:
        """A file is read once, under however many names and ids a recording has it."""
        is_vdso = path == buildids.VDSO
        key = None if is_vdso else version_of(path)
        if key is None and not is_vdso:
            raise FileNotFoundError(path)
        if key not in self._opened:
            root = f"/proc/{mapping.pid}/root" if self._live else ""
            file = ElfFile(procfs.own_vdso()) if is_vdso else ElfFile.open(path)
            self._opened[key] = MappedFile(file, mapping.path, root if os.path.isdir(root) else "")
        return self._opened[key]

    def _is_unchanged(self, path: str, mapping: Mmap) -> bool:
        if mapping.path == buildids.VDSO:
            # Without an id, only the running kernel's can be known to be the right one.
            return self._live and mapping.address >> 32 != 0
        if path.startswith(f"/proc/{mapping.pid}/map_files/"):
            return os.readlink(path).startswith(mapping.path)
        status = os.stat(path)
        in_time = self._not_after is None or status.st_mtime <= self._not_after
        return in_time and mapping.inode in (0, status.st_ino)

    def _paths(self, mapping: Mmap, build_id: bytes | None) -> Iterator[str]:
        paths = [] if mapping.path == buildids.VDSO else [mapping.path.removesuffix(proc.DELETED)]
        if self._live and paths:
            span = f"{mapping.address:x}-{mapping.address + mapping.length:x}"
            paths.append(f"/proc/{mapping.pid}/root{paths[0]}")
            paths.append(f"/proc/{mapping.pid}/map_files/{span}")
        if build_id:
            paths += buildids.candidates(build_id, mapping.path)
        # A recording may name any path, and merely opening some devices has effects.
        yield from filter(os.path.isfile, paths)
        if mapping.path == buildids.VDSO:
            yield buildids.VDSO
