"""The code that captures the stacks of a hit, and their layout.

stacks = kernel bytes, user bytes (s64 each), the Python stack's number, kernel addresses, user part
user part = registers and a copy of the stack; or addresses, if the kernel follows frame pointers;
            or nothing, for $kstack
"""

from __future__ import annotations

import struct

from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.flags import BPF_F_USER_STACK
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir
from bpfload.lang.ir import Const, HelperCall, Local, Statements, Store, Value, binary
from bpfload.query.request import BoundSite, Request

STACK_SIZES = struct.Struct("=qqQ")
_CHAIN = 8 * 127  # the kernel's usual limit
USER_OFFSET = STACK_SIZES.size + _CHAIN
REGISTERS_SIZE = 272  # room for any architecture's
CHUNK_SIZE = 1024  # divides a page, so that only reads beyond the stack's end fail


def stacks_size(request: Request) -> int:
    if not request.user_stacks:
        return USER_OFFSET if request.stacks else 0
    return USER_OFFSET + (
        REGISTERS_SIZE + CHUNK_SIZE * _chunks(request) if request.stack_size else _CHAIN
    )


def _chunks(request: Request) -> int:
    return -(-request.stack_size // CHUNK_SIZE) + 1


def capture_stacks(to: Value, place: BoundSite, arch: Arch) -> Statements:
    def walk(at: int, size_at: int, flags: int, what: str) -> Store:
        arguments = ir.CONTEXT, binary("+", to, at), Const(_CHAIN), Const(flags)
        size = HelperCall(Helper.get_stack, "walking it", arguments)
        return Store(binary("+", to, size_at), 8, size, what)

    statements: list[ir.Statement] = [ir.Clear(to, STACK_SIZES.size, "the sizes of the stacks")]
    registers: Value = ir.CONTEXT
    if not place.site.binary:
        statements.append(walk(STACK_SIZES.size, 0, 0, "the kernel's stack"))
        task = HelperCall(Helper.get_current_task_btf, "the current task")
        registers = HelperCall(Helper.task_pt_regs, "its registers on entering the kernel", (task,))
    if not place.request.user_stacks:
        return tuple(statements)
    python = builtins.python_stack(with_links=not place.request.stack_size)
    statements.append(Store(binary("+", to, 16), 8, python, "the number of the Python stack"))
    if not place.request.stack_size:
        return (*statements, walk(USER_OFFSET, 8, BPF_F_USER_STACK, "the user's stack"))

    copy, top = binary("+", to, USER_OFFSET), Local("the user's stack, in pieces within pages")
    arguments = copy, Const(arch.pt_regs_size), registers
    pointer = ir.DirectLoad(binary("+", copy, arch.pt_regs[arch.stack_pointer]))
    statements.append(HelperCall(Helper.probe_read_kernel, "copying the registers", arguments))
    # A uprobe may move, and then only a register that is read by itself is as it was before.
    for name in (arch.instruction_pointer, arch.stack_pointer) if place.site.binary else ():
        statements.append(Store(binary("+", copy, arch.pt_regs[name]), 8, ir.Reg(name), name))
    statements.append(ir.Assign(top, binary("&", pointer, -CHUNK_SIZE)))
    # A piece fails past the stack's end, or on a page that was never touched.
    for start in range(0, CHUNK_SIZE * _chunks(place.request), CHUNK_SIZE):
        piece = (
            binary("+", copy, REGISTERS_SIZE + start),
            Const(CHUNK_SIZE),
            binary("+", top, start),
        )
        failure = HelperCall(Helper.probe_read_user, "copying it", piece)
        reach = Store(binary("+", to, 8), 8, Const(start + CHUNK_SIZE), "how far the copy reaches")
        statements.append(ir.If(binary("==", failure, 0), "a piece of the user's stack", (reach,)))
    return tuple(statements)
