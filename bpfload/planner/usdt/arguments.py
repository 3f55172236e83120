"""Gives USDT arguments to libbpf's usdt.bpf.h: in its table, and by code where that falls short."""

from __future__ import annotations

import errno
from collections.abc import Mapping, Sequence

from bpfload.asm.builder import R0, R1, R2, R3, R6, R7, R8, R9, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label
from bpfload.errors import UnsupportedError, UsageError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import codec
from bpfload.lang.codegen import Emitter, Slot
from bpfload.lang.ir import Const, Extend, Load, Reg, register_offset
from bpfload.objects.spec import MapSpec
from bpfload.planner.program import prepend
from bpfload.planner.usdt.operands import UsdtArgument

READER = "bpf_usdt_arg"
_TABLE_ARGUMENTS = 12
_CONSTANT, _REGISTER, _MEMORY = range(3)
_FAILS = 127  # no kind that the header knows, so it returns -EINVAL


def table_entry(arguments: Sequence[UsdtArgument], table: MapSpec, arch: Arch) -> bytes:
    """Encode a site's arguments. The layout differs between versions, so go by the BTF."""
    rows = [_row(argument, arch) for argument in arguments[:_TABLE_ARGUMENTS]]
    try:
        return codec.encode(table.value_type, {"args": rows, "arg_cnt": len(arguments)})
    except UsageError as error:
        what = f"{table.name} does not have the layout of libbpf's usdt.bpf.h"
        raise UnsupportedError(what, error.what) from None


def needs_code(number: int, argument: UsdtArgument, arch: Arch) -> bool:
    """Say whether generated code should fetch this argument.

    The header reads memory 8 bytes at a time and waits for no page, which suits only the stack.
    """
    row = _row(argument, arch)
    off_stack = row["arg_type"] == _MEMORY and row["reg_off"] != arch.pt_regs[arch.stack_pointer]
    is_beyond_table = row["arg_type"] == _FAILS or number >= _TABLE_ARGUMENTS
    return argument.value is not None and (is_beyond_table or off_stack)


def extended_reader(
    reader: Function, sites: Mapping[int, Sequence[UsdtArgument]], arch: Arch, may_sleep: bool
) -> Function:
    """Return bpf_usdt_arg(ctx, number, result) with code in front. `sites` goes by cookie."""
    a = Listing("prologue")
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    a.mov(R7, R2, why="and the argument's number")
    a.mov(R9, R3, why="and the place for its value")
    a.call(Helper.get_attach_cookie, why="which USDT site is this?")
    for number in range(max(map(len, sites.values()))):
        cases = {
            cookie: arguments[number]
            for cookie, arguments in sites.items()
            if number < len(arguments) and needs_code(number, arguments[number], arch)
        }
        if cases:
            other = Label("other_argument")
            a.jne(R7, number, other, why=f"is argument {number} wanted?")
            for cookie, argument in cases.items():
                _fetch_at_site(a, cookie, argument, Emitter(a, arch, R6, 0, may_sleep))
            a.place(other)
    a.mov(R1, R6, why="the header's table has the other arguments: hand ctx back")
    a.mov(R2, R7, why="and the number")
    a.mov(R3, R9, why="and the place")
    first, *rest = prepend(reader, a).insns
    # The kernel wants a source line at the start of every function.
    return reader._replace(insns=(first._replace(source=reader.insns[0].source), *rest))


def _fetch_at_site(a: Listing, cookie: int, argument: UsdtArgument, emitter: Emitter) -> None:
    other, done = Label("other_site"), Label("done")
    a.jne(R0, cookie, other, why=f"is it {argument.text} here?")
    emitter.fetches([argument.fetch], [Slot(0, 8)], R9, bits=False)
    a.mov(R0, 0, why="success,")
    a.jeq(R8, 0, done, why="if there was no error")
    a.mov(R0, -errno.EFAULT, why="the argument could not be read")
    a.place(done)
    a.exit(why="skip the header's own code")
    a.place(other)


def _row(argument: UsdtArgument, arch: Arch) -> dict[str, int]:
    value = argument.value.value if isinstance(argument.value, Extend) else argument.value
    kind, register, number = _FAILS, arch.stack_pointer, 0
    if isinstance(value, Const):
        kind, number = _CONSTANT, value.value
    elif isinstance(value, Reg):
        kind, register = _REGISTER, value.name
    elif isinstance(value, Load) and (place := register_offset(value.address)):
        kind, (register, number) = _MEMORY, place
    return {
        "arg_type": kind,
        "val_off": number % (1 << 64),
        "reg_off": arch.pt_regs[register],
        "arg_signed": argument.signed,
        "arg_bitshift": 64 - 8 * min(argument.size, 8),
    }
