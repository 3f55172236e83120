"""Keeps the USDT semaphores that the kernel would miscount raised for as long as their probes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from bpfload.formats.elf.file import SHF_EXECINSTR, ElfFile
from bpfload.kernel.attach import semaphore_flags
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.semaphore_flags import Semaphore
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime import mapfile
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.objects.hooks import Uprobe
from bpfload.planner.plan import Plan
from bpfload.planner.usdt.semaphores import REQUESTS, STATE, first_code

_HEADER_SIZE = 1024  # it holds the segments' sizes, and as a rule the build id


class Semaphores:
    """A process that loads such a file waits in its first code while a watcher raises them.

    The watcher is a process of its own, so that it also lowers them if this one is killed.
    """

    def __init__(self) -> None:
        self._semaphores: list[Semaphore] = []
        self._without_first_code: list[str] = []
        self._watcher: subprocess.Popen[bytes] | None = None
        self._refused = self._late_told = 0
        self._owner = os.getpid()
        with ExitStack() as owned:
            self._requests = owned.enter_context(mapfile.create(REQUESTS, None))
            self._state = MapFile(STATE, owned.enter_context(mapfile.create(STATE, None)))
            owned.callback(self._stop_watcher)
            self.close = owned.pop_all().close

    def take_over(self, plan: Plan) -> dict[str, Fd]:
        """Raise this plan's semaphores too. The result is the maps that its programs borrow."""
        for path in dict.fromkeys(point.path for point in plan.semaphores):
            elf = ElfFile.open(path)
            self._note(elf, [point for point in plan.semaphores if point.path == path])
            if first_code(elf) is None:
                self._without_first_code.append(path)
        if self._watcher:  # a file has changed, and a new watcher will know of its semaphores
            self._stop_watcher()
            self._start_watcher()
        return {REQUESTS.name: self._requests, STATE.name: self._state.fd}

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Attach inside this. The watcher starts first, and the running processes come last."""
        if self._semaphores and not self._watcher:
            self._start_watcher()
        yield
        if self._semaphores:
            self._refused += semaphore_flags.raise_all(self._semaphores)

    def lower_all(self) -> list[Gap]:
        """Lower them, after detaching, and tell where they were raised late or never."""
        if not self._watcher or self._owner != os.getpid():
            return []
        self._stop_watcher()
        semaphore_flags.lower_all(self._semaphores)
        total = int.from_bytes((self._state.lookup(bytes(4)) or b"")[:8], sys.byteorder)
        late, self._late_told = total - self._late_told, total
        refused, self._refused = self._refused, 0
        places = [f"in processes that loaded {path} later" for path in self._without_first_code]
        if late:
            places.append(f"in the first moments of {late} processes")
        if refused:
            places.append(f"in {refused} processes that only CAP_SYS_PTRACE may write to")
        why = "the kernel cannot raise a semaphore whose page the linker has put in two segments"
        return [Gap("semaphore", f"USDT probes stayed off {place}: {why}") for place in places]

    def _note(self, elf: ElfFile, points: Sequence[Uprobe]) -> None:
        with explained(f"cannot map {elf.path}"):
            file = semaphore_flags.identity(elf.path)
        code = [section.offset for section in elf.sections if section.flags & SHF_EXECINSTR]
        header = elf.data[: min([_HEADER_SIZE, *code])].hex()
        for offset in {point.semaphore for point in points}:
            address = elf.address_of(offset) or 0
            sites = {point.file_offset for point in points if point.semaphore == offset}
            probes = [(at, address - (elf.address_of(at) or 0), elf.data[at]) for at in sites]
            self._semaphores.append(
                Semaphore(file, offset, probes, header, address - (elf.address_of(0) or 0))
            )

    def _start_watcher(self) -> None:
        ring, size = self._requests.fileno(), REQUESTS.max_entries
        with explained("cannot start the process that raises USDT semaphores"):
            self._watcher = watcher = subprocess.Popen(
                [sys.executable, "-IS", semaphore_flags.__file__, str(ring), str(size)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=[ring],
                start_new_session=True,
            )
        assert watcher.stdin and watcher.stdout
        with suppress(BrokenPipeError):  # then processes count as late
            watcher.stdin.write(json.dumps(self._semaphores).encode() + b"\n")
        watcher.stdout.readline()

    def _stop_watcher(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher and self._owner == os.getpid():
            with watcher:
                watcher.kill()
                self._refused += len(watcher.stdout.read()) if watcher.stdout else 0
