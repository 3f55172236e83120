"""The frame allocator, which gives locals and buffers their registers, stack and scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from bpfload.asm.builder import FP, Register
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.errors import UsageError
from bpfload.lang import ir
from bpfload.lang.ir import Buffer, Local, Value

SCRATCH = Local("the scratch memory")
SCRATCH_SIZE = 16 << 10
_FOR_TEMPORARIES = 96  # bytes of the stack that no buffer takes where there is scratch memory


class FrameFull(UsageError):
    """Generated code needs more room than the stack has."""


def aligned(size: int) -> int:
    return (size + 7) // 8 * 8


class FrameAllocator:
    """Room is given back at the end of the scope in which it was taken."""

    def __init__(
        self, bound: Mapping[Local, Register], free: Sequence[Register], reserved: int
    ) -> None:
        # A local is in a register, or at an offset from the frame pointer.
        self.locals: dict[Local, Register | int] = {ir.FRAME: FP, **bound}
        self._buffers: dict[Buffer, Value] = {}
        self._free = [register for register in free if register not in bound.values()]
        self._depth = self.deepest = reserved
        self._scratch_used = 0
        self.for_callee = 0  # bytes of the stack that no buffer takes either

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = dict(self.locals), dict(self._buffers), [*self._free]
        levels = self._depth, self._scratch_used
        yield
        self.locals, self._buffers, self._free = before
        self._depth, self._scratch_used = levels

    def home(self, local: Local) -> Register | int:
        if local not in self.locals:
            self.locals[local] = self._free.pop(0) if self._free else self.push(8)
        return self.locals[local]

    def address(self, buffer: Buffer, offset: int) -> Value:
        if buffer.within:
            return self.address(buffer.within[0], buffer.within[1] + offset)
        return ir.binary("+", self._buffers[buffer], offset)

    def allot(self, buffer: Buffer) -> None:
        if buffer.within or buffer in self._buffers:  # an outer list has allotted it
            return
        front, back = buffer.margins
        size = front + aligned(buffer.size) + back
        if buffer.is_opaque and SCRATCH not in self.locals:
            _check(size, 0, "the room that the verifier cannot see into")
        fits = self._depth + size <= STACK_SIZE - _FOR_TEMPORARIES - self.for_callee
        if SCRATCH not in self.locals or (fits and not buffer.is_opaque):
            self._buffers[buffer] = ir.binary("+", ir.FRAME, self.push(size) + front)
            return
        self._buffers[buffer] = ir.binary("+", SCRATCH, self._scratch_used + front)
        self._scratch_used += size
        _check(self._scratch_used, SCRATCH_SIZE, "its scratch memory")

    def push(self, size: int) -> int:
        """Take stack, and return its offset from the frame pointer."""
        self._depth += size
        self.deepest = max(self.deepest, self._depth)
        _check(self._depth, STACK_SIZE, "its stack")
        return -self._depth


def _check(needed: int, room: int, where: str) -> None:
    if needed > room:
        raise FrameFull(
            "the expressions are too large",
            f"the program needs over {room} bytes, which is all of {where}",
            "fewer or shorter strings, members in place of structs, or less nesting",
        )
