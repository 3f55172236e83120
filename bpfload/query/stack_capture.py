"""The code that captures the stacks of a hit, and their layout.

stacks = kernel bytes, user bytes (s64 each), kernel addresses, user part
user part = registers and a copy of the stack; or addresses, if the kernel follows frame pointers
"""

from __future__ import annotations

import struct

from bpfload.asm.builder import R0, R1, R2, R3, R4, R6, R7, R8, R9, U64, Listing
from bpfload.asm.refs import Label
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.query.request import BoundSite, Request

STACK_SIZES = struct.Struct("=qq")
_CHAIN = 8 * 127  # the kernel's usual limit
USER_OFFSET = STACK_SIZES.size + _CHAIN
REGISTERS_SIZE = 272  # room for any architecture's
CHUNK_SIZE = 1024  # divides a page, so that only reads beyond the stack's end fail
_BPF_F_USER_STACK = 1 << 8


def stacks_size(request: Request) -> int:
    if not request.stacks:
        return 0
    return USER_OFFSET + (
        REGISTERS_SIZE + CHUNK_SIZE * _chunks(request) if request.stack_size else _CHAIN
    )


def _chunks(request: Request) -> int:
    return -(-request.stack_size // CHUNK_SIZE) + 1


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
        walk(STACK_SIZES.size, 0, 0)
    if not place.request.stack_size:
        walk(USER_OFFSET, 8, _BPF_F_USER_STACK)
        return

    if not place.site.binary:
        a.call(Helper.get_current_task_btf, why="the current task")
        a.mov(R1, R0, why="has")
        a.call(Helper.task_pt_regs, why="the registers with which it entered the kernel")
    a.mov(R3, R6 if place.site.binary else R0, why="the user's registers")
    aim(USER_OFFSET, "go")
    a.mov(R2, arch.pt_regs_size, why="all of them")
    a.call(Helper.probe_read_kernel, why="copy them")
    a.load(U64, R7, R8[USER_OFFSET + arch.pt_regs[arch.stack_pointer]], why="the user's stack")
    a.and_(R7, -CHUNK_SIZE, why="in pieces that cross no page")
    for start in range(0, CHUNK_SIZE * _chunks(place.request), CHUNK_SIZE):
        unreadable = Label("unreadable")
        aim(USER_OFFSET + REGISTERS_SIZE + start, "a piece goes")
        a.mov(R2, CHUNK_SIZE, why="its size")
        a.mov(R3, R7, why="its address")
        a.add(R3, start, why="further up the stack")
        a.call(Helper.probe_read_user, why="copy it")
        a.jne(R0, 0, unreadable, why="past the end, or a page that was never touched")
        a.store(U64, R8[8], start + CHUNK_SIZE, why="the copy reaches this far")
        a.place(unreadable)
