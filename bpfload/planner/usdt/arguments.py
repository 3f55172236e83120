"""Gives USDT arguments to libbpf's usdt.bpf.h: in its table, and by code where that falls short."""

from __future__ import annotations

import errno
from collections.abc import Mapping, Sequence

from bpfload.asm.builder import R2, R3, R7, R8, Listing
from bpfload.asm.insn import Function
from bpfload.errors import UnsupportedError, UsageError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import codec, ir
from bpfload.lang.codegen import generate
from bpfload.lang.ir import Assign, Const, Extend, If, Load, Local, Reg, binary, register_offset
from bpfload.objects.spec import MapSpec
from bpfload.planner.program import prepend
from bpfload.sites.usdt.operands import UsdtArgument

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
    number, result = Local("the argument's number"), Local("the place for its value")
    cookie = Local("the USDT site")
    statements: list[ir.Statement] = [
        Assign(cookie, ir.HelperCall(Helper.get_attach_cookie, "its cookie", (ir.CONTEXT,)))
    ]
    for index in range(max(map(len, sites.values()))):
        cases = tuple(
            If(
                binary("==", cookie, site),
                arguments[index].text,
                _fetching(arguments[index], result),
            )
            for site, arguments in sites.items()
            if index < len(arguments) and needs_code(index, arguments[index], arch)
        )
        if cases:
            statements.append(If(binary("==", number, index), f"argument {index}", cases))
    rest = "the header's own code has the other arguments"
    statements.append(ir.Pass((ir.CONTEXT, number, result), (rest,) * 3))
    a = Listing("prologue")
    a.mov(R7, R2, why=f"keep {number}, as calls clobber r2")
    a.mov(R8, R3, why=f"keep {result}, as calls clobber r3")
    bound = {number: R7, result: R8}
    a.include(generate(statements, arch, part="prologue", may_sleep=may_sleep, bound=bound).listing)
    first, *others = prepend(reader, a).insns
    # The kernel wants a source line at the start of every function.
    return reader._replace(insns=(first._replace(source=reader.insns[0].source), *others))


def _fetching(argument: UsdtArgument, result: Local) -> ir.Statements:
    assert argument.value is not None
    failure = ir.Clear(result, 8, argument.text), ir.Return(Const(-errno.EFAULT), "the failure")
    store = ir.Store(result, 8, argument.value, argument.text)
    return ir.Try((store,), failure), ir.Return(Const(0), "success")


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
