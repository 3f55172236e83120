"""Names for the addresses in a stack."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from bpfload.errors import BpfError
from bpfload.perfdata.records import (
    KERNEL_PID,
    MODE_KERNEL,
    MODE_USER,
    PROT_EXEC,
    PYTHON_ADDRESSES,
    Comm,
    Ksymbol,
    Mmap,
    Task,
)
from bpfload.perfdata.samples import CONTEXT_KERNEL, CONTEXT_MAX, CONTEXT_USER
from bpfload.stacks import jit, procfs, remapped
from bpfload.stacks.finder import Finder, may_be_generated
from bpfload.stacks.kernel import KernelNames
from bpfload.stacks.processes import Processes
from bpfload.stacks.python_symbols import PythonLine, line_named
from bpfload.tuples import NamedTuple

UNKNOWN = "[unknown]"
_MODES = {CONTEXT_KERNEL: MODE_KERNEL, CONTEXT_USER: MODE_USER}
_ENTRIES = ("asm_sysvec_", "asm_exc_", "asm_common_interrupt", "asm_spurious_", "el1h_64_")
# Segments that are aligned for huge pages have gaps between them.
_WIDEST_GAP = 4 << 20


class Frame(NamedTuple):
    symbol: str | None
    dso: str | None
    address: int = 0
    offset: int = 0  # into the symbol
    inlined: bool = False  # into the next frame
    is_kernel: bool = False
    build_id: bytes | None = None
    language: str | None = None  # "python" for a Python function, whose source is then `dso`
    lineno: int | None = None
    in_interpreter: bool = False  # it is native code of CPython itself

    @property
    def file(self) -> str | None:
        """The source of a Python function."""
        return self.dso if self.language else None

    def __str__(self) -> str:
        if self.language:
            return f"{self.symbol} ({source_place(self.dso, self.lineno)})"
        if self.symbol is None:
            return f"{self.address:#x}"
        return f"{self.symbol} (inlined)" if self.inlined else f"{self.symbol}+{self.offset:#x}"

    def line(self) -> str:
        """The frame as text shows it, with its file."""
        if self.language:
            return f"{self.symbol}  {source_place(self.dso, self.lineno)}"
        return f"{self}  {os.path.basename(self.dso or '')}".rstrip()

    def row(self) -> dict[str, str | int | None]:
        """The frame as JSON shows it."""
        row: dict[str, str | int | None] = {"symbol": self.symbol, "dso": self.dso}
        if self.language:
            row.update(file=self.file, line=self.lineno, language=self.language)
        return row


def source_place(file: str | None, line: int | None) -> str:
    return f"{file}" if line is None else f"{file}:{line}"


class Symbolizer:
    """Names what is running now, or with `live=False`, only what records have told it of.

    A stack is a list of addresses, innermost first: all but the first are return addresses.
    """

    def __init__(
        self,
        *,
        live: bool = True,
        build_ids: Mapping[str, bytes] | None = None,
        recorded_at: float | None = None,
        kallsyms: bytes | None = None,
        inlines: bool = True,
        jit_maps: Mapping[int, bytes] | None = None,
    ) -> None:
        known = {} if build_ids is None else build_ids
        self.processes, self.finder = Processes(), Finder(live, known, recorded_at)
        self._kernel = KernelNames(live, known, kallsyms)
        self._live, self._inlines = live, inlines
        self._kernel_frames = self.processes.kernel_frames
        self.jit = jit.JitMaps(live, jit_maps or {})
        self.python_lines: dict[int, PythonLine] = {}  # by the address that stands for each

    def apply(self, record: object) -> Mmap | None:
        """Take note of a record, if it changes what addresses or thread ids mean.

        If it puts a copy of a file's code in that code's place, the file's mapping is restored,
        and returned.
        """
        restored = None
        if isinstance(record, Ksymbol) and record.address in PYTHON_ADDRESSES:
            self.python_lines[record.address] = line_named(record)
        elif isinstance(record, Ksymbol) or (isinstance(record, Mmap) and record.pid == KERNEL_PID):
            self._kernel.apply(record)
            self._kernel_frames.clear()
        elif isinstance(record, Mmap) and self._live and may_be_generated(record):
            self.jit.follow(record.pid)
            space = self.processes.space(record.pid)
            if (covered := space.mappings.at(record.address)) and space.program:
                # A library may have been unloaded, of which no record tells.
                restored = self._original(record, covered, covered.path == space.program.path)
            for mapping in filter(None, (record, restored)):
                self.processes.apply(mapping)
        elif isinstance(record, Mmap | Comm | Task):
            self.processes.apply(record)
            if isinstance(record, Task):
                self._follow_jit(record)
        return restored

    def describe(self, pid: int) -> Iterator[Task | Comm | Mmap]:
        """The records that would have been written had a process been watched from its start."""
        yield from procfs.tasks(pid)
        mappings = list(procfs.mappings(pid))
        for at, mapping in enumerate(mappings):
            if mapping.prot & PROT_EXEC:
                yield mapping
            if may_be_generated(mapping):
                start, end = mapping.address - _WIDEST_GAP, mapping.address + mapping.length
                beside = (
                    self._original(mapping, other, False)
                    for other in mappings[max(at - 2, 0) : at + 3]
                    if start < other.address + other.length and other.address < end + _WIDEST_GAP
                )
                yield from filter(None, [next(filter(None, beside), None)])

    def capture(self, pid: int) -> None:
        """Read a running process's mappings, so that its stacks keep their names after it exits."""
        for record in self.describe(pid):
            self.apply(record)
        self.jit.forget(pid)

    def capture_for(self, pid: int, addresses: Iterable[int]) -> None:
        """Read the mappings if an address is in none that is known."""
        mappings = self.processes.space(pid).mappings
        if self._live and any(mappings.at(address) is None for address in addresses):
            self.capture(pid)

    def _original(self, copy: Mmap, neighbour: Mmap, is_certain: bool) -> Mmap | None:
        if may_be_generated(neighbour):
            return None
        binary = self.finder.find(neighbour)
        with suppress(BpfError):
            return remapped.original(copy, neighbour, binary.file, is_certain) if binary else None
        return None

    def _follow_jit(self, task: Task) -> None:
        if task.is_exit:
            if self.jit.follows(task.pid) and not self.processes.is_alive(task.pid):
                self.jit.let_go(task.pid)
        elif task.pid != task.parent_pid and self._live and self.jit.follows(task.parent_pid):
            self.jit.follow(task.pid)

    def kernel_stack(self, addresses: Iterable[int]) -> list[Frame]:
        return self.call_chain(KERNEL_PID, filter(None, addresses), MODE_KERNEL)

    def user_stack(self, pid: int, addresses: Iterable[int]) -> list[Frame]:
        chain = [address for address in addresses if address]
        self.capture_for(pid, chain)
        return self.call_chain(pid, chain, MODE_USER)

    def call_chain(self, pid: int, chain: Iterable[int], mode: int) -> list[Frame]:
        """A chain in perf's form, in which markers switch between kernel and user addresses."""
        user = self.processes.space(pid).frames
        frames: list[Frame] = []
        back = after_marker = 0
        for address in chain:
            if address >= CONTEXT_MAX:
                mode, back, after_marker = _MODES.get(address, 0), after_marker, 0
            elif mode == MODE_KERNEL and (line := self.python_lines.get(address)):
                frames.append(Frame(line[0], line[1], 0, 0, False, False, None, "python", line[2]))
                after_marker = 1  # what follows Python frames is a return address
            else:
                # A call may be its function's last instruction, so look just before the return.
                memo = self._kernel_frames if mode == MODE_KERNEL else user
                key = ~address if back else address
                found = memo.get(key) if mode else (Frame(None, None, address),)
                if found is None:
                    self.processes.make_room()
                    found = memo[key] = self._resolve(pid, address, back, mode)
                frames += found
                # After an interrupt's or a fault's entry comes the very address that it stopped.
                stopped = mode == MODE_KERNEL and (found[-1].symbol or "").startswith(_ENTRIES)
                back = 0 if stopped else 1
        return frames

    def _resolve(self, pid: int, address: int, back: int, mode: int) -> tuple[Frame, ...]:
        place = address - back
        if mode == MODE_KERNEL:
            symbol, dso, offset = self._kernel.find(place)
            return (Frame(symbol, dso, address, offset + back, is_kernel=True),)
        mapping = self.processes.space(pid).mappings.at(place) if mode == MODE_USER else None
        if mapping is None:
            return (Frame(None, None, address),)
        if may_be_generated(mapping) and (function := self.jit.function(mapping, pid, place)):
            return (Frame(function[1], jit.map_path(pid), address, address - function[0]),)
        frame = Frame(None, mapping.path, address, build_id=self.finder.build_id(mapping))
        if not mapping.prot & PROT_EXEC:
            return (frame,)
        binary, in_file = self.finder.find(mapping), place - mapping.address + mapping.offset
        frame = frame._replace(in_interpreter=bool(binary and binary.interpreter))
        if binary is None or not (found := binary.symbol(in_file + back, back)):
            return (frame,)
        inlined = binary.inlined(in_file) if self._inlines else []
        return (
            *(frame._replace(symbol=name, inlined=True) for name in inlined),
            frame._replace(symbol=found[0], offset=found[1]),
        )
