"""Names for the addresses in a stack."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bpfload.perfdata.records import (
    KERNEL_PID,
    MODE_KERNEL,
    MODE_USER,
    PROT_EXEC,
    Comm,
    Ksymbol,
    Mmap,
    Task,
)
from bpfload.perfdata.samples import CONTEXT_KERNEL, CONTEXT_MAX, CONTEXT_USER
from bpfload.symbols import jit, procfs
from bpfload.symbols.finder import Finder, is_file
from bpfload.symbols.kernel import KernelNames
from bpfload.symbols.processes import Processes
from bpfload.symbols.ranges import Ranges

UNKNOWN = "[unknown]"
_MODES = {CONTEXT_KERNEL: MODE_KERNEL, CONTEXT_USER: MODE_USER}
_ENTRIES = ("asm_sysvec_", "asm_exc_", "asm_common_interrupt", "asm_spurious_", "el1h_64_")
_MOST_REMEMBERED = 1 << 17


class Frame(NamedTuple):
    symbol: str | None
    dso: str | None
    address: int = 0
    offset: int = 0  # into the symbol
    inlined: bool = False  # into the next frame
    is_kernel: bool = False
    build_id: bytes | None = None

    def __str__(self) -> str:
        if self.symbol is None:
            return f"{self.address:#x}"
        return f"{self.symbol} (inlined)" if self.inlined else f"{self.symbol}+{self.offset:#x}"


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
    ) -> None:
        known = {} if build_ids is None else build_ids
        self.processes, self.finder = Processes(), Finder(live, known, recorded_at)
        self._kernel = KernelNames(live, known, kallsyms)
        self._live, self._inlines = live, inlines
        self._kernel_frames: dict[int, tuple[Frame, ...]] = {}
        self._jit: dict[int, Ranges[tuple[int, str]]] = {}

    def apply(self, record: object) -> None:
        """Take note of a record, if it changes what addresses or thread ids mean."""
        if isinstance(record, Ksymbol) or (isinstance(record, Mmap) and record.pid == KERNEL_PID):
            self._kernel.apply(record)
            self._kernel_frames.clear()
        elif isinstance(record, Mmap | Comm | Task):
            self.processes.apply(record)

    def capture(self, pid: int) -> None:
        """Read a running process's mappings, so that its stacks keep their names after it exits."""
        for record in procfs.describe(pid):
            self.apply(record)
        self._jit.pop(pid, None)

    def kernel_stack(self, addresses: Iterable[int]) -> list[Frame]:
        return self.call_chain(KERNEL_PID, filter(None, addresses), MODE_KERNEL)

    def user_stack(self, pid: int, addresses: Iterable[int]) -> list[Frame]:
        chain = [address for address in addresses if address]
        mappings = self.processes.space(pid).mappings
        if self._live and any(mappings.at(address) is None for address in chain):
            self.capture(pid)
        return self.call_chain(pid, chain, MODE_USER)

    def call_chain(self, pid: int, chain: Iterable[int], mode: int) -> list[Frame]:
        """A chain in perf's form, in which markers switch between kernel and user addresses."""
        user = self.processes.space(pid).frames
        frames: list[Frame] = []
        back = 0
        for address in chain:
            if address >= CONTEXT_MAX:
                mode, back = _MODES.get(address, 0), 0
            else:
                # A call may be its function's last instruction, so look just before the return.
                memo = self._kernel_frames if mode == MODE_KERNEL else user
                key = ~address if back else address
                found = memo.get(key) if mode else (Frame(None, None, address),)
                if found is None:
                    if len(memo) > _MOST_REMEMBERED:
                        memo.clear()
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
        if not is_file(mapping) or mapping.path.startswith("/memfd:"):
            if pid not in self._jit:
                self._jit[pid] = jit.read_map(pid)
            if function := self._jit[pid].at(place):
                return (Frame(function[1], jit.map_path(pid), address, address - function[0]),)
        frame = Frame(None, mapping.path, address, build_id=self.finder.build_id(mapping))
        if not mapping.prot & PROT_EXEC:
            return (frame,)
        binary, in_file = self.finder.find(mapping), place - mapping.address + mapping.offset
        if binary is None or not (found := binary.symbol(in_file + back, back)):
            return (frame,)
        inlined = binary.inlined(in_file) if self._inlines else []
        return (
            *(frame._replace(symbol=name, inlined=True) for name in inlined),
            frame._replace(symbol=found[0], offset=found[1]),
        )
