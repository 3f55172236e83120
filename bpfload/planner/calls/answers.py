"""Makes a program that runs at an exit learn of its place what a return probe would."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from bpfload.asm.builder import FP, R0, R1, U64, Address, Listing, Register
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.planner.calls.code import FRAME_SIZE
from bpfload.planner.calls.exit_code import Answers
from bpfload.planner.context import Read, context_use
from bpfload.planner.stack_depth import frame_size

HELPERS = {"cookie": Helper.get_attach_cookie, "function": Helper.get_func_ip}


def place_reads(functions: Sequence[Function], arch: Arch) -> dict[int, str] | None:
    """The first function's instructions that read "ip" or "sp". None if others may do so too."""
    places = {
        Read(arch.pt_regs[arch.instruction_pointer], 8): "ip",
        Read(arch.pt_regs[arch.stack_pointer], 8): "sp",
    }
    use, found = context_use(functions), {}
    for (function, index), read in use.reads.items() if use else ():
        if function == functions[0].name and read in places:
            found[index] = places[read]
        elif any(read.offset < at + 8 and at < read.offset + read.size for at, _ in places):
            return None
    return found if use else None


def answered(
    functions: Sequence[Function], asked: Collection[str], reads: Mapping[int, str]
) -> tuple[Function, Answers]:
    """The first function, asking its stack where it asked the kernel about its probe.

    `asked` names fields of Answers, and `reads` is what `place_reads` gives.
    """
    entry, *callees = functions
    helpers = {name: HELPERS[name] for name in asked if calls_helper(functions, HELPERS[name])}
    names = [*helpers, *sorted(set(reads.values()))]
    depth = max(frame_size(entry), FRAME_SIZE) if names else 0
    if calls_helper(callees, *helpers.values()) or depth + 8 * len(names) > STACK_SIZE:
        raise UnsupportedError(
            f"cannot tell {entry.name} which function a hit belongs to",
            f"that takes {8 * len(names)} bytes of stack, in the program's first function",
            "less on the stack, and bpf_get_func_ip in that function only",
        )
    slots = {name: FP[-depth - 8 * number] for number, name in enumerate(names, 1)}
    insns = (
        new
        for index, insn in enumerate(entry.insns)
        for new in (_read_from(slots[reads[index]], insn) if index in reads else [insn])
    )
    by_helper = {helper: slots[name] for name, helper in helpers.items()}
    return entry._replace(insns=tuple(with_answers(insns, by_helper))), Answers(**slots)


def with_answers(insns: Iterable[Insn], answers: Mapping[Helper, Address | int]) -> Iterator[Insn]:
    """Each call of one of these helpers becomes a load from a slot, or a constant."""
    for insn in insns:
        if not (insn.is_call and not insn.ref and insn.imm in answers):
            yield insn
            continue
        a, helper = Listing(insn.part), Helper(insn.imm)
        answer, why = answers[helper], f"what bpf_{helper.name} would say of the function"
        a.mov(R0, answer, why=why) if isinstance(answer, int) else a.load(U64, R0, answer, why=why)
        yield from _in_place_of(insn, a)


def _read_from(slot: Address, insn: Insn) -> list[Insn]:
    a, why = Listing(insn.part), "the register, as it is after the return"
    a.load(U64, R0 if insn.is_call else Register(insn.dst), slot, why=why)
    if insn.is_call:  # of bpf_probe_read
        a.store(U64, R1[0], R0, why="put it where the helper would")
        a.mov(R0, 0, why="the read succeeds")
    return _in_place_of(insn, a)


def _in_place_of(insn: Insn, code: Listing) -> list[Insn]:
    first, *rest = code
    return [first._replace(labels=insn.labels, source=insn.source), *rest]
