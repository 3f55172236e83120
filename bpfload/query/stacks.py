"""The reader of the stacks that a hit carries, in the layout of `stack_capture`."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from bpfload.formats.abi.arch import Arch
from bpfload.query.request import Request
from bpfload.query.stack_capture import (  # noqa: F401
    CHUNK_SIZE,
    REGISTERS_SIZE,
    STACK_SIZES,
    USER_OFFSET,
    capture_stacks,
    stacks_size,
)

if TYPE_CHECKING:
    from bpfload.perfdata.records import Sideband
    from bpfload.stacks.symbolizer import Frame

_ENTRY_SIZE = 16  # a function calls its trampoline within so many bytes
_MAX_WAITING = 1 << 14
_UNWINDER_NAMES = {"arm64": "aarch64"}


class HitStack(NamedTuple):
    frames: tuple[Frame, ...]  # innermost first
    complete: bool  # known to reach the thread's first function


class StackReader:
    def __init__(self, request: Request, arch: Arch) -> None:
        from bpfload.stacks.symbolizer import Symbolizer
        from bpfload.stacks.unwind import MACHINES, Unwinder

        self._request, self.symbolizer = request, Symbolizer()
        self._changes: deque[Sideband] = deque()
        self._machine = MACHINES[_UNWINDER_NAMES.get(arch.name, arch.name)]
        self._unwinder = Unwinder(self.symbolizer, self._machine)
        self._slots = [arch.pt_regs[name] // 8 for name in arch.dwarf_registers]

    def expect(self, changes: Iterable[Sideband]) -> None:
        """Changes to what processes map. Each waits for the hits that came before it."""
        self._changes.extend(changes)
        while len(self._changes) > _MAX_WAITING:
            self.symbolizer.apply(self._changes.popleft())

    def read(self, pid: int, time_ns: int, data: bytes) -> HitStack:
        while self._changes and self._changes[0].time_ns <= time_ns:
            self.symbolizer.apply(self._changes.popleft())
        kernel_size, user_size = STACK_SIZES.unpack_from(data)
        kernel = _words(data, STACK_SIZES.size, kernel_size)
        frames = _without_trampolines(self.symbolizer.kernel_stack(kernel))
        if not self._request.stack_size:
            frames += self.symbolizer.user_stack(pid, _words(data, USER_OFFSET, user_size))
            return HitStack(tuple(frames), complete=False)

        words = _words(data, USER_OFFSET, REGISTERS_SIZE)
        registers = {number: words[slot] for number, slot in enumerate(self._slots)}
        if not registers[self._machine.pc]:  # a kernel thread
            return HitStack(tuple(frames), complete=True)
        if self.symbolizer.processes.space(pid).mappings.at(registers[self._machine.pc]) is None:
            self.symbolizer.capture(pid)
        start = USER_OFFSET + REGISTERS_SIZE
        stack = data[start + registers[self._machine.sp] % CHUNK_SIZE : start + user_size]
        chain, complete, _ = self._unwinder.unwind(pid, registers, stack)
        return HitStack((*frames, *self.symbolizer.call_chain(pid, chain, 0)), complete)


def _without_trampolines(frames: list[Frame]) -> list[Frame]:
    """An fexit probe makes its function seem to call a trampoline, which calls it again."""
    kept: list[Frame] = []
    for frame in frames:
        repeats = len(kept) > 1 and kept[-2].symbol == frame.symbol
        if repeats and frame.offset <= _ENTRY_SIZE and _may_be_trampoline(kept[-1]):
            kept.pop()
        else:
            kept.append(frame)
    return kept


def _may_be_trampoline(frame: Frame) -> bool:
    """One that is newer than our symbols has no name, or that of other BPF code."""
    return frame.symbol is None or frame.symbol.startswith("bpf_")


def _words(data: bytes, offset: int, size: int) -> tuple[int, ...]:
    """A negative size is the helper's error."""
    return struct.unpack_from(f"={max(size, 0) // 8}Q", data, offset)
