"""Fits a planned uprobe program to the way in which it is attached.

This comes last, after whatever has extended the plan, as only a session knows that way.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from itertools import accumulate

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, U64, Listing
from bpfload.asm.encoding import lay_out, positions
from bpfload.asm.insn import Function, Insn
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.planner.plan import PlannedProgram
from bpfload.planner.stack_depth import frame_size

# While a uprobe of tracefs runs, these pointers lead from the task to the probe's first argument.
_TO_COOKIE = (
    ("task_struct.utask",),
    ("uprobe_task.vaddr",),
    ("uprobe_dispatch_data.tu",),
    ("trace_uprobe.tp", "trace_probe.args", "probe_arg.code"),
    ("fetch_insn.immediate",),
)


def calls(program: PlannedProgram, helper: Helper) -> bool:
    return any(_is_call(insn, helper) for insn in program.insns)


def returning_zero(program: PlannedProgram) -> PlannedProgram:
    """For a multi link. Some kernels from 6.6 to 6.11 remove a probe whose program returns 1."""

    def expand(function: Function, insn: Insn) -> Iterable[Insn]:
        if function is not program.functions[0] or insn.opcode != op.JMP | op.EXIT:
            return [insn]
        a = Listing(insn.part)
        a.mov(R0, 0, why="anything else could remove the probe")
        a.exit(why=insn.why)
        return a

    return _rewritten(program, expand)


def reading_defined_cookies(program: PlannedProgram, btf: Btf) -> PlannedProgram | None:
    """With a cookie for each site of one event. None if the kernel's types do not allow that.

    The kernel keeps one cookie for a whole event, so each site's definition carries its own as an
    argument, and the program reads that instead of calling bpf_get_attach_cookie.
    """
    steps = [[member_offset(btf, name) for name in step] for step in _TO_COOKIE]
    if any(None in step for step in steps):
        return None

    def expand(function: Function, insn: Insn) -> Iterable[Insn]:
        if not _is_call(insn, Helper.get_attach_cookie):
            return [insn]
        a, slot = Listing(insn.part), -frame_size(function) - 8
        a.call(Helper.get_current_task, why="the site's cookie is in its definition")
        for names, offsets in zip(_TO_COOKIE, steps, strict=True):
            read_kernel(a, slot, sum(filter(None, offsets)), why=names[-1])
        return a

    return _rewritten(program, expand)


def member_offset(btf: Btf, name: str) -> int | None:
    """Of a member such as "task_struct.pid", in bytes."""
    owner, member = name.split(".")
    found = (struct := btf.first(owner, Kind.STRUCT)) and struct.member(member)
    return found.bit_offset // 8 if found else None


def read_kernel(a: Listing, slot: int, offset: int, *, why: str) -> None:
    """Replace r0 by the 8 bytes at r0 + `offset`, by way of a slot on the stack."""
    a.mov(R3, R0, why=f"read {why}")
    a.add(R3, offset)
    a.mov(R1, FP)
    a.add(R1, slot)
    a.mov(R2, 8)
    a.call(Helper.probe_read_kernel)
    a.load(U64, R0, FP[slot])


def _is_call(insn: Insn, helper: Helper) -> bool:
    return insn.is_call and not insn.ref and not insn.src and insn.imm == helper


def _rewritten(
    program: PlannedProgram, expand: Callable[[Function, Insn], Iterable[Insn]]
) -> PlannedProgram:
    """Replace each instruction by several, and move the function and line info along."""
    functions, sizes = [], []
    for function in program.functions:
        insns: list[Insn] = []
        for insn in function.insns:
            first, *rest = expand(function, insn)
            insns += [first._replace(labels=insn.labels, source=insn.source), *rest]
            sizes.append(first.slots + sum(other.slots for other in rest))
        functions.append(function._replace(insns=tuple(insns)))
    moved = dict(zip(positions(program.insns), accumulate(sizes, initial=0), strict=True))

    def shifted(records: bytes, layout: str) -> bytes:
        rows = struct.iter_unpack(layout, records)
        return b"".join(struct.pack(layout, moved[slot], *rest) for slot, *rest in rows)

    return program._replace(
        functions=tuple(functions),
        insns=tuple(lay_out(functions)),
        func_info=shifted(program.func_info, "=2I"),
        line_info=shifted(program.line_info, "=4I"),
    )
