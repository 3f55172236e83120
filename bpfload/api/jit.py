"""What the running kernel makes of each instruction: the verifier's rewrite, and machine code.

Each program is loaded with a line record for every instruction, whose line number is its slot.
The kernel carries those records through its rewriting and its JIT, which gives an exact map.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import decode, positions
from bpfload.asm.insn import Insn
from bpfload.asm.printer import format_insn
from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import UnsupportedError
from bpfload.explain.text import Annotations, shown
from bpfload.formats.abi.bpf import BpfCommand
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.machine.disassembler import disassembler
from bpfload.kernel.linux import bpf, syscall
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.loader import Loader
from bpfload.planner.plan import Plan, PlannedProgram
from bpfload.tuples import NamedTuple

# The counts and addresses in struct bpf_prog_info, in the order of `_Code`'s fields.
_INFO = struct.Struct("=16x IIQQ 64x IIQQ 20x IQQ III4x")
_LINE = struct.Struct("=4I")
_COLUMN_BITS = 10


class _Code(NamedTuple):
    machine: bytes
    rewritten: bytes
    addresses: list[int]  # of each function's machine code
    lengths: list[int]
    lines: list[tuple[int, int]]  # a slot of the rewritten code, and the slot that it came from
    line_addresses: list[int]


def kernel_code(plan: Plan, support: bool = False) -> dict[int, Annotations]:
    """Load each program, attach none, and give lines to show under each instruction."""
    btf = BtfWriter(Btf(plan.btf) if plan.btf else None)
    programs = [_with_slot_lines(program, btf) for program in shown(plan, support)]
    kallsyms = plan.target.kallsyms()
    names = {symbol.address: symbol.name for symbol in kallsyms.symbols} if kallsyms else {}
    found: dict[int, Annotations] = {}
    with Loader(plan._replace(btf=btf.to_bytes(), maps={**plan.maps, **plan.lent_maps})) as loader:
        for index, program in enumerate(programs):
            code = _fetch(loader.load(program).fd)
            lines = _rewrites(program, code, names)
            for slot, line in _machine_code(code, plan.target.arch.name, names):
                lines.setdefault(slot, []).append(f"jit       {line}")
            found[index] = lines
    return found


def _with_slot_lines(program: PlannedProgram, btf: BtfWriter) -> PlannedProgram:
    func_info, name = program.func_info, btf.string("slots")
    if not func_info:
        prototype = btf.prototype(btf.integer("int", 4, signed=True), ())
        sizes = [positions(function.insns)[-1] for function in program.functions]
        func_info = b"".join(
            struct.pack("=II", start, btf.add(Kind.FUNC, f"function{start}", prototype))
            for start in accumulate(sizes[:-1], initial=0)
        )
    slots = positions(program.insns)[:-1]
    line_info = b"".join(_LINE.pack(slot, name, name, slot << _COLUMN_BITS) for slot in slots)
    return program._replace(func_info=func_info, line_info=line_info)


def _fetch(fd: int) -> _Code:
    def ask(request: bytes) -> tuple[int, ...]:
        info = bytearray(request)
        with explained("cannot read the loaded program"):
            bpf.call(BpfCommand.OBJ_GET_INFO_BY_FD, "IIQ", fd, len(info), info)
        return _INFO.unpack(info)

    native, rewritten, _, _, functions, _, _, _, lines, _, _, located, *_ = ask(bytes(_INFO.size))
    sizes = (native, rewritten, 8 * functions, 4 * functions, _LINE.size * lines, 8 * located)
    buffers = [bytearray(size) for size in sizes]
    at = [syscall.word(buffer) for buffer in buffers]
    counts = (native, rewritten, *at[:2], functions, functions, *at[2:4], lines, *at[4:], located)
    answer = ask(_INFO.pack(*counts, _LINE.size, 8))
    if not rewritten or not answer[3] or not lines:
        raise UnsupportedError(
            "the kernel will not show its code",
            "that takes CAP_SYSLOG and CAP_BPF, with kernel.kptr_restrict below 2",
            "run as root, after sysctl kernel.kptr_restrict=1",
        )
    origins = [(row[0], row[3] >> _COLUMN_BITS) for row in _LINE.iter_unpack(buffers[4])]
    addresses, lengths, places = (
        memoryview(buffers[2]).cast("Q"), memoryview(buffers[3]).cast("I"),
        memoryview(buffers[5]).cast("Q"),
    )  # fmt: skip
    machine = bytes(buffers[0]) if answer[2] else b""
    return _Code(machine, bytes(buffers[1]), list(addresses), list(lengths), origins, list(places))


def _rewrites(
    program: PlannedProgram, code: _Code, names: Mapping[int, str]
) -> dict[int, list[str]]:
    """Lines for the instructions that the verifier changed or removed."""
    base = next((address for address, name in names.items() if name == "__bpf_call_base"), 0)
    insns, starts = decode(code.rewritten), [start for start, _ in code.lines]
    became: dict[int, list[Insn]] = {}
    for slot, insn in zip(positions(insns), insns, strict=False):
        became.setdefault(code.lines[bisect_right(starts, slot) - 1][1], []).append(insn)
    lines = {}
    for slot, ours in zip(positions(program.insns), program.insns, strict=False):
        theirs = became.get(slot, [])
        if not theirs:
            lines[slot] = ["verifier  removed: it is never reached, or has no effect"]
        elif len(theirs) > 1 or not _same(ours, theirs[0]):
            texts = [_rewritten(insn, base, names) for insn in theirs]
            if texts != [format_insn(ours)]:
                lines[slot] = [f"verifier  {text}" for text in texts]
    return lines


def _same(ours: Insn, theirs: Insn) -> bool:
    """But for distances and ids."""
    if ours.is_call and not ours.src:
        return False
    if ours.is_jump:
        return (ours[:3], ours.imm) == (theirs[:3], theirs.imm)
    if ours.is_call or isinstance(ours.ref, MapRef | MapValueRef):
        return ours[:2] == theirs[:2]
    return ours[:5] == theirs[:5]


def _rewritten(insn: Insn, base: int, names: Mapping[int, str]) -> str:
    if insn.is_call and insn.src != op.PSEUDO_CALL:
        return format_insn(insn, names.get(base + insn.imm, "") if base else "")
    if insn.opcode == op.ALU64 | op.MOV | op.X and insn.offset == -1:
        return f"r{insn.dst} = this CPU's copy of r{insn.src}"
    return format_insn(insn)


def _machine_code(code: _Code, arch: str, names: Mapping[int, str]) -> Iterator[tuple[int, str]]:
    reader = disassembler(arch, skips_data=True)
    places = sorted(zip(code.line_addresses, (slot for _, slot in code.lines), strict=False))
    starts, offsets = [address for address, _ in places], accumulate(code.lengths, initial=0)
    for address, length, offset in zip(code.addresses, code.lengths, offsets, strict=False):
        body = code.machine[offset : offset + length]
        for at, _, mnemonic, operands in reader.decode(body, address):
            if operands.lstrip("#").startswith("0x") and "," not in operands:
                goal = int(operands.lstrip("#"), 16)
                inside = f"{goal - address:#x}" if 0 <= goal - address < length else operands
                operands = inside if inside != operands else names.get(goal, operands)
            slot = places[max(bisect_right(starts, at) - 1, 0)][1] if places else 0
            yield slot, f"{at - address:4x}  {mnemonic} {operands}".rstrip()
