"""The reader of the stacks that a hit carries, in the layout of `stack_capture`."""

from __future__ import annotations

import struct

from bpfload.formats.abi.arch import Arch
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.kernel.python_ring import PythonRing
from bpfload.kernel.session import Session
from bpfload.perfdata.records import KERNEL_DSO
from bpfload.query.request import Request
from bpfload.query.stack_capture import CHUNK_SIZE, REGISTERS_SIZE, STACK_SIZES, USER_OFFSET
from bpfload.stacks.resolver import CallStack, StackResolver
from bpfload.stacks.symbolizer import Frame

_ENTRY_SIZE = 16  # a function calls its trampoline within so many bytes


class StackReader(StackResolver):
    def __init__(self, request: Request, arch: Arch, session: Session) -> None:
        super().__init__()
        if request.user_stacks:
            self.follow_python(PythonRing.of(session))
        self._is_copied, self._arch = bool(request.stack_size), arch
        self._has_user_part = request.user_stacks

    def watch(self, pid: int | None, inherit: bool = True) -> None:
        """So that stacks keep their names after a process has exited. None stands for all."""
        if self._has_user_part:
            self.follow(MappingWatcher(self.symbolizer, pid, inherit=inherit))

    def read(self, pid: int, time_ns: int, data: bytes) -> CallStack:
        kernel_size, user_size, python = STACK_SIZES.unpack_from(data)
        addresses = _words(data, STACK_SIZES.size, kernel_size)
        kernel = _without_trampolines(self.symbolizer.kernel_stack(addresses))
        if not self._has_user_part:  # it is whole unless the walk failed, or filled its room
            return CallStack(tuple(kernel), 0 <= kernel_size < USER_OFFSET - STACK_SIZES.size)
        if self._is_copied:
            arch, start = self._arch, USER_OFFSET + REGISTERS_SIZE
            (sp,) = _words(data, USER_OFFSET + arch.pt_regs[arch.stack_pointer], 8)
            copy = data[start + sp % CHUNK_SIZE : start + user_size]
            user = self.from_copy(pid, time_ns, arch, data[USER_OFFSET:start], copy, python)
        else:
            user = self.from_addresses(pid, time_ns, _words(data, USER_OFFSET, user_size), python)
        return CallStack((*kernel, *user.frames), user.complete)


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
    """One that our symbols lack gets the name of whatever lies before it, outside the image."""
    return frame.symbol is None or frame.dso != KERNEL_DSO


def _words(data: bytes, offset: int, size: int) -> tuple[int, ...]:
    """A negative size is the helper's error."""
    return struct.unpack_from(f"={max(size, 0) // 8}Q", data, offset)
