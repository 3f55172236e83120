"""Tries an fexit program on a function that the kernel has for that purpose."""

from __future__ import annotations

import struct
from contextlib import ExitStack

from bpfload.asm import opcodes as op
from bpfload.asm.builder import R0, R1, R2, R3, R4, R6, U64, Listing
from bpfload.asm.insn import Insn
from bpfload.formats.abi.bpf import AttachType, BpfCommand, MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.kernel.linux import bpf

_FUNCTION = "bpf_fentry_test1"  # a test run of any tracing program calls it
_RECORD = struct.Struct("=17Q")  # the function's address, and the stack
_ENTRY_SIZE, _FILE_SIZE = 16, 1 << 16


def frames_below_caller(btf: Btf) -> int | None:
    """How many frames a stack has before the function's caller: 0 if unclear, None if refused."""
    function = btf.first(_FUNCTION, Kind.FUNC)
    if function is None:
        return None
    try:
        address, *stack = _RECORD.unpack(_run(function.id))
    except OSError:
        return None
    # The caller is in the same source file, far from the helpers and from BPF code.
    near = (abs(f - address) < _FILE_SIZE and not 0 <= f - address < _ENTRY_SIZE for f in stack)
    return next((depth for depth, is_caller in enumerate(near) if is_caller), 0)


def _run(type_id: int) -> bytes:
    with ExitStack() as owned:
        shape = (MapType.ARRAY, 4, _RECORD.size, 1)
        results = owned.enter_context(
            bpf.create("trial map", BpfCommand.MAP_CREATE, "IIII", *shape)
        )
        program = bpf.load_program(
            "bpfload_feature", ProgType.TRACING, _code(results.fileno()),
            attach_type=AttachType.TRACE_FEXIT, attach_btf_id=type_id,
        )  # fmt: skip
        owned.enter_context(program)
        owned.enter_context(bpf.open_raw_tracepoint("trial link", program.fileno(), None))
        bpf.call(BpfCommand.PROG_TEST_RUN, "I", program.fileno())
        record = bytearray(_RECORD.size)
        bpf.element(BpfCommand.MAP_LOOKUP_ELEM, results.fileno(), bytes(4), record)
        return bytes(record)


def _code(results: int) -> bytes:
    a = Listing()
    record = Insn(op.LOAD_WIDE, R2.number, op.PSEUDO_MAP_VALUE, imm=results)
    a.mov(R6, R1, why="keep ctx, as calls clobber r1")
    a.call(Helper.get_func_ip, why="ask for the function's address")
    a.emit(record, why="the record of the results")
    a.store(U64, R2[0], R0, why="the record starts with the function's address")
    a.mov(R1, R6, why="the stack is found through ctx")
    a.add(R2, 8, why="the stack goes after the address")
    a.mov(R3, _RECORD.size - 8, why="the room for the stack")
    a.mov(R4, 0, why="the kernel's stack, with no frame skipped")
    a.call(Helper.get_stack, why="take the stack")
    a.mov(R0, 0, why="an fexit program must return 0")
    a.exit(why="return to the kernel")
    return a.to_bytes()
