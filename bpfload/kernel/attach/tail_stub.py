"""For hooks that no descriptor can own: a stub that tail-calls the program through an array.

The kernel empties the array once nobody holds it, so the program stops even if this process is
killed. The stub then gives a result that changes nothing.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack

from bpfload.asm import opcodes as op
from bpfload.asm.builder import R0, R2, R3, Listing
from bpfload.asm.insn import Insn
from bpfload.formats.abi.bpf import BpfCommand, MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.runtime import mapfile
from bpfload.objects.spec import MapSpec


def slot_with(program: int, name: str) -> Fd:
    with ExitStack() as undo:
        slot = undo.enter_context(mapfile.create(MapSpec(name, MapType.PROG_ARRAY, 4, 4, 1), None))
        bpf.element(BpfCommand.MAP_UPDATE_ELEM, slot.fileno(), bytes(4), struct.pack("=I", program))
        undo.pop_all()
    return slot


def stub(slot: Fd, name: str, otherwise: int, prog_type: ProgType, attach_type: int = 0) -> Fd:
    a = Listing()
    a.emit(Insn(op.LOAD_WIDE, R2.number, op.PSEUDO_MAP_FD, imm=slot.fileno()))
    a.mov(R3, 0)
    a.call(Helper.tail_call)
    a.mov(R0, otherwise)
    a.exit()
    return bpf.load_program(name, prog_type, a.to_bytes(), attach_type=attach_type)
