"""What containers have run. It tells of those that end before a search of /proc finds them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from bpfload import text
from bpfload.errors import VerifierError
from bpfload.file_version import FileVersion
from bpfload.kernel.attach import tracing
from bpfload.kernel.host.containers import has_runtime
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime import mapfile
from bpfload.kernel.runtime.loader import Loader
from bpfload.objects.hooks import RawTracepoint
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.launches import LAUNCH, LAUNCHES, launch_watcher, roaming_binaries
from bpfload.tuples import NamedTuple

_LONGEST_NAME = 15  # bytes that the kernel keeps


class LaunchedFile(NamedTuple):
    """A file that was run, and may be a probed binary or load one."""

    namespace: str  # of mounts, as /proc spells it; empty for those that found the table full
    file: tuple[int, int] | None  # as `fingerprint` gives it, if it has a binary's name


def fingerprint(version: FileVersion) -> tuple[int, int]:
    """An overlay changes a file's device, and the upper half of its inode's number."""
    return version.inode[1] & 0xFFFFFFFF, version.size


class Launches:
    """`paths` are what the binaries' names first meant. Without a watcher, it tells of nothing."""

    def __init__(self, loader: Loader, paths: Iterable[str]) -> None:
        plan, self._table = loader.plan, None
        names = {os.path.basename(path) for path in (*roaming_binaries(plan), *paths)}
        self._names = {text.encode(name)[:_LONGEST_NAME] for name in names}
        self._has_library = any(".so" in name for name in names)
        # Where no runtime is installed, each execve on the host would pay for nothing.
        is_wanted = SCOPE_MAP in plan.maps if plan.scope == "cgroup" else has_runtime()
        self._owned = ExitStack()
        with explained("cannot watch for containers"), suppress(VerifierError), ExitStack() as undo:
            if is_wanted and (watcher := launch_watcher(plan, os.stat("/proc/self/ns/mnt").st_ino)):
                assert isinstance(watcher.point, RawTracepoint)
                fd = loader.borrowed[LAUNCHES.name] = mapfile.create(LAUNCHES, None)
                table = undo.enter_context(closing(mapfile.MapFile(LAUNCHES, fd)))
                program = undo.enter_context(loader.load(watcher.program))
                undo.enter_context(closing(tracing.raw_tracepoint(program.fd, watcher.point)))
                self._table, self._owned = table, undo.pop_all()

    def take(self) -> set[LaunchedFile]:
        keys = b"".join(run for run, _ in self._table.batches(delete=True)) if self._table else b""
        found = (
            {LaunchedFile("", None)} if len(keys) >= LAUNCHES.max_entries * LAUNCH.size else set()
        )
        for namespace, inode, size, *names in LAUNCH.iter_unpack(keys):
            is_named = any(name.partition(b"\0")[0] in self._names for name in names)
            if is_named or self._has_library:
                found.add(LaunchedFile(f"mnt:[{namespace}]", (inode, size) if is_named else None))
        return found

    def close(self) -> None:
        self._table = None
        self._owned.close()
