"""Puts our code in front of a user's program, which then learns what a return probe would."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from bpfload.asm.builder import FP, R0, R1, R2, R6, U64, Address, Listing, Register, expanded
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.asm.refs import Label, MapRef
from bpfload.errors import UnsupportedError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.codegen import Code
from bpfload.lang.kept import RECORD
from bpfload.planner.calls.exit_code import Answers
from bpfload.planner.calls.tables import KEPT, KEPT_KEY_SIZE, Tenure
from bpfload.planner.context import Read, context_use
from bpfload.planner.program import prepend
from bpfload.planner.stack_depth import frame_size

HELPERS: dict[str, int] = {
    "cookie": Helper.get_attach_cookie,
    "function": Helper.get_func_ip,
    "record": RECORD.helper,
}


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
    functions: Sequence[Function],
    front: Callable[[Answers], Code],
    asked: Collection[str],
    reads: Mapping[int, str],
    record_size: int,
) -> Function:
    """The first function, behind `front`, and asking its stack where it asked about its probe.

    `asked` has keys of HELPERS, and `reads` is what `place_reads` gives.
    """
    entry, *callees = functions
    helpers = {name: HELPERS[name] for name in asked if calls_helper(functions, HELPERS[name])}
    names = [*helpers, *sorted(set(reads.values()))]
    depth = max(frame_size(entry), front(dict.fromkeys(names, 0)).stack) if names else 0
    if calls_helper(callees, *helpers.values()) or depth + 8 * len(names) > STACK_SIZE:
        raise UnsupportedError(
            f"cannot tell {entry.name} which call a hit belongs to",
            f"that takes {8 * len(names)} bytes of stack, in the program's first function",
            "less on the stack, and bpf_get_func_ip in that function only",
        )
    slots = {name: -depth - 8 * number for number, name in enumerate(names, 1)}

    def changed(index: int, insn: Insn) -> Listing | None:
        if index in reads:
            return _read_from(FP[slots[reads[index]]], insn)
        if insn.is_exit and "record" in slots:
            return _deleting_record(FP[slots["record"]], record_size, insn)
        return None

    by_helper = {helper: FP[slots[name]] for name, helper in helpers.items()}
    return prepend(with_answers(expanded(entry, changed), by_helper), front(slots).listing)


def with_answers(function: Function, answers: Mapping[int, Address | int]) -> Function:
    """Each call of one of these helpers becomes a load from a slot, or a constant."""

    def answer(_: int, insn: Insn) -> Listing | None:
        if insn.helper is None or (known := answers.get(insn.helper)) is None:
            return None
        a, name = Listing(insn.part), next(n for n in HELPERS if HELPERS[n] == insn.helper)
        if isinstance(known, int):
            a.mov(R0, known, why=f"the {name} of the call, which is always the same")
        else:
            a.load(U64, R0, known, why=f"the {name} of the call, which the code in front has found")
        return a

    return expanded(function, answer)


def _read_from(slot: Address, insn: Insn) -> Listing:
    a, why = Listing(insn.part), "the register, as it is after the return"
    a.load(U64, R0 if insn.is_call else Register(insn.dst), slot, why=why)
    if insn.is_call:  # of bpf_probe_read
        a.store(U64, R1[0], R0, why="put the register where the helper would")
        a.mov(R0, 0, why="the read of the register succeeds")
    return a


def _deleting_record(slot: Address, key_offset: int, exit: Insn) -> Listing:
    """Only now may it go, as the kernel gives a deleted record's memory to the next call."""
    a, none = Listing("calls"), Label("no_record")
    a.load(U64, R2, slot, why="the record of the call's entry")
    a.jeq(R2, 0, none, why="the call has no record to delete")
    tenure, brief = R2[key_offset + KEPT_KEY_SIZE], Label("brief_record")
    a.load(U64, R1, tenure, why="how long the record is to stay")
    a.jeq(R1, Tenure.BRIEF, brief, why="is the record only for this call?")
    a.store(U64, tenure, Tenure.IDLE, why="leave the record for the next call in this frame")
    a.goto(none, why="a lasting record is not deleted")
    a.place(brief)
    a.mov(R6, R0, why="keep the program's result")
    a.load_wide(R1, MapRef(KEPT), why="the records of pending calls")
    a.add(R2, key_offset, why="the record ends with its own key")
    a.call(Helper.map_delete_elem, why="delete the record, as the call is over")
    a.mov(R0, R6, why="take the program's result back")
    a.place(none)
    a.include([exit])
    return a
