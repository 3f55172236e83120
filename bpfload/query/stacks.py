"""The stacks of a hit: the code that captures them, and the reader that names their frames.

stacks = kernel bytes, user bytes (s64 each), kernel addresses, user part
user part = registers and a copy of the stack; or addresses, if the kernel follows frame pointers
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from bpfload.asm.builder import R0, R1, R2, R3, R4, R6, R7, R8, R9, U64, Listing
from bpfload.asm.refs import Label
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.query.request import BoundSite, Request

if TYPE_CHECKING:
    from bpfload.perfdata.records import Sideband
    from bpfload.stacks.symbolizer import Frame

_SIZES = struct.Struct("=qq")
_CHAIN = 8 * 127  # the kernel's usual limit
_USER = _SIZES.size + _CHAIN
_REGISTERS = 272  # room for any architecture's
_CHUNK = 1024  # divides a page, so that only reads beyond the stack's end fail
_ENTRY_SIZE = 16  # a function calls its trampoline within so many bytes
_MAX_WAITING = 1 << 14
_BPF_F_USER_STACK = 1 << 8
_UNWINDER_NAMES = {"arm64": "aarch64"}


class HitStack(NamedTuple):
    frames: tuple[Frame, ...]  # innermost first
    complete: bool  # known to reach the thread's first function


def stacks_size(request: Request) -> int:
    if not request.stacks:
        return 0
    return _USER + (_REGISTERS + _CHUNK * _chunks(request) if request.stack_size else _CHAIN)


def _chunks(request: Request) -> int:
    return -(-request.stack_size // _CHUNK) + 1


def capture_stacks(a: Listing, offset: int, place: BoundSite, arch: Arch) -> None:
    """Write them at r9 + offset. Needs ctx in r6, and clobbers all but r6 and r9."""

    def aim(at: int, why: str) -> None:
        a.mov(R1, R8, why=why)
        a.add(R1, at, why="here")

    def walk(at: int, size_at: int, flags: int) -> None:
        a.mov(R1, R6, why="start from the probed registers")
        a.mov(R2, R8, why="the addresses go")
        a.add(R2, at, why="here,")
        a.mov(R3, _CHAIN, why="as many as fit")
        a.mov(R4, flags, why="the user's stack" if flags else "the kernel's stack")
        a.call(Helper.get_stack, why="walk it")
        a.store(U64, R8[size_at], R0, why="its size")

    a.mov(R8, R9, why="the stacks")
    a.add(R8, offset, why="follow the payload")
    a.store(U64, R8[0], 0, why="no kernel stack yet")
    a.store(U64, R8[8], 0, why="nor a user stack")
    if not place.site.binary:
        walk(_SIZES.size, 0, 0)
    if not place.request.stack_size:
        walk(_USER, 8, _BPF_F_USER_STACK)
        return

    if not place.site.binary:
        a.call(Helper.get_current_task_btf, why="the current task")
        a.mov(R1, R0, why="has")
        a.call(Helper.task_pt_regs, why="the registers with which it entered the kernel")
    a.mov(R3, R6 if place.site.binary else R0, why="the user's registers")
    aim(_USER, "go")
    a.mov(R2, arch.pt_regs_size, why="all of them")
    a.call(Helper.probe_read_kernel, why="copy them")
    a.load(U64, R7, R8[_USER + arch.pt_regs[arch.stack_pointer]], why="the user's stack")
    a.and_(R7, -_CHUNK, why="in pieces that cross no page")
    for start in range(0, _CHUNK * _chunks(place.request), _CHUNK):
        unreadable = Label("unreadable")
        aim(_USER + _REGISTERS + start, "a piece goes")
        a.mov(R2, _CHUNK, why="its size")
        a.mov(R3, R7, why="its address")
        a.add(R3, start, why="further up the stack")
        a.call(Helper.probe_read_user, why="copy it")
        a.jne(R0, 0, unreadable, why="past the end, or a page that was never touched")
        a.store(U64, R8[8], start + _CHUNK, why="the copy reaches this far")
        a.place(unreadable)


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
        kernel_size, user_size = _SIZES.unpack_from(data)
        kernel = _words(data, _SIZES.size, kernel_size)
        frames = _without_trampolines(self.symbolizer.kernel_stack(kernel))
        if not self._request.stack_size:
            frames += self.symbolizer.user_stack(pid, _words(data, _USER, user_size))
            return HitStack(tuple(frames), complete=False)

        words = _words(data, _USER, _REGISTERS)
        registers = {number: words[slot] for number, slot in enumerate(self._slots)}
        if not registers[self._machine.pc]:  # a kernel thread
            return HitStack(tuple(frames), complete=True)
        if self.symbolizer.processes.space(pid).mappings.at(registers[self._machine.pc]) is None:
            self.symbolizer.capture(pid)
        start = _USER + _REGISTERS
        stack = data[start + registers[self._machine.sp] % _CHUNK : start + user_size]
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
