"""The instructions in front of a user's program, which decide whether a hit is one."""

from __future__ import annotations

from typing import NamedTuple

from bpfload.asm.builder import (  # fmt: skip
    FP,
    R0,
    R1,
    R2,
    R6,
    R7,
    R8,
    R9,
    U64,
    Address,
    Listing,
    Register,
)
from bpfload.asm.refs import Label
from bpfload.formats.abi.helpers import Helper
from bpfload.planner.calls.code import SCRATCH, CallCode
from bpfload.planner.calls.tables import (  # fmt: skip
    AT,
    CALLERS,
    CHAIN,
    DEPTH,
    LINK_SIZE,
    PASSAGE,
    RETURN_ADDRESS,
    VISITS,
    Flag,
)
from bpfload.sites.code.exits import Passage
from bpfload.sites.convention import pushed_by_call


class Answers(NamedTuple):
    """Where the program behind this code finds what a return probe would have been told."""

    cookie: Address | None = None
    function: Address | None = None
    ip: Address | None = None
    sp: Address | None = None


class ExitCode(CallCode):
    def gate(self, verdict: int, answers: Answers) -> Listing:
        """Fall through at an entry, unless a loop has led back to it."""
        a = self._a
        self._find_row()
        self._write_key()
        self._map_call(Helper.map_delete_elem, "take the note that a jump back here leaves")
        a.jeq(R0, 0, self._done, why="there was one: this is no call")
        a.mov(R8, R7, why="the function's row is this one")
        return self._handing_over(verdict, answers)

    def exit(self, verdict: int, answers: Answers) -> Listing:
        """Take one call off the chain and fall through, or return if none ends here."""
        a, done, popped = self._a, self._done, Label("call_known")
        pending, hit, unrecorded = Label("pending"), Label("a_call_ends"), Label("unrecorded")
        self._find_chain()
        self._registers_after_return(answers)
        a.jne(R8, 0, pending, why="a call is pending in this frame")
        if self._shape.reads_memory:
            self._inherited_call(popped)
        self._unless(Flag.OWN, done, "without one, this may be any function's return")
        if answers.function:
            self._function_address(R9)
        a.load(U64, R0, R7[AT["owner"]], why="it started before we did, or before a fork")
        self._row_at(R8, R0, done)
        a.mov(R1, -1, why="one call less is without a return")
        self._unless(Flag.MOVED, unrecorded, "or it found no room to be recorded")
        a.atomic_add(U64, R8[AT["unwound"]], R1, why="its record stays, and will look unwound")
        a.goto(hit, why="it is this function's return all the same")
        a.place(unrecorded)
        a.atomic_add(U64, R8[AT["unrecorded"]], R1, why="take it off those without a record")
        a.goto(hit, why="it is this function's return all the same")
        a.place(pending)
        self._unless_its_end(done)
        self._pop()
        a.place(popped)
        a.load(U64, R0, FP[SCRATCH], why="the row of the function whose call ends")
        self._row_at(R8, R0, done)
        a.place(hit)
        return self._handing_over(verdict, answers)

    def _registers_after_return(self, answers: Answers) -> None:
        a, known = self._a, Label("return_address")
        if answers.sp:
            a.load(U64, R0, R6[self._arch.pt_regs[self._arch.stack_pointer]], why="the stack")
            a.load(U64, R1, R7[AT["stack"]], why="how far it is from that on entry")
            a.add(R0, R1, why="the stack pointer on entry")
            a.add(R0, pushed_by_call(self._arch), why="and after the return")
            a.store(U64, answers.sp, R0, why="for the program, in place of this probe's")
        if answers.ip:
            self._returned_to(R9)
            a.jeq(R8, 0, known, why="no chain knows better")
            a.load(U64, R9, R8[RETURN_ADDRESS], why="the return address, as it was on entry")
            a.place(known)
            a.store(U64, answers.ip, R9, why="for the program, in place of this probe's address")

    def _returned_to(self, register: Register) -> None:
        a, before, known = self._a, Label("before_return"), Label("returned_to")
        self._unless(Flag.AFTER, before, "this probe is on the return itself")
        a.load(U64, register, R6[self._ip], why="after the return, this is its address")
        a.goto(known, why="that is all")
        a.place(before)
        self._return_address(register)
        a.place(known)

    def _inherited_call(self, popped: Label) -> None:
        """With no chain, the return address may still tell whose tail call ends here."""
        a, own = self._a, Label("not_shared")
        self._unless(Flag.SHARED, own, "no tail call ends here, or another probe looks for one")
        self._returned_to(R9)
        self._key_by_caller(R9)
        self._map_call(Helper.map_lookup_elem, "find what that caller calls", CALLERS)
        a.jeq(R0, 0, self._done, why="it is no probed function")
        a.load(U64, R9, R0[8], why="the function's address")
        a.load(U64, R0, R0[0], why="its row")
        a.store(U64, FP[SCRATCH], R0, why="as if it came off a chain")
        self._row_at(R8, R0, self._done)
        a.mov(R1, -1, why="one call less is without a return")
        a.atomic_add(U64, R8[AT["unrecorded"]], R1, why="in case it had found no room")
        a.goto(popped, why="it returns in a child, or was not recorded")
        a.place(own)

    def _unless_its_end(self, done: Label) -> None:
        a, in_callee, ends = self._a, Label("in_callee"), Label("ends_here")
        a.load(U64, R2, R8[PASSAGE], why="where the pending call was last seen")
        self._unless(Flag.IN_CALLER, in_callee, "this probe is on a return instruction")
        a.jeq(R2, Passage.INSIDE, done, why="it never left its function, so it was unwound")
        a.load(U64, R2, R8[RETURN_ADDRESS], why="where it returns to")
        a.load(U64, R1, R6[self._ip], why="where this probe is")
        a.jne(R1, R2, done, why="it is an earlier call from elsewhere")
        a.place(in_callee)
        self._unless(Flag.BORROWED, ends, "every call that ends here was seen to start")
        a.jne(R2, Passage.INSIDE, done, why="the pending call went elsewhere")
        a.place(ends)

    def _pop(self) -> None:
        """Leave the last call's row in the scratch slot, or -1, and its address in r9.

        An exit has a probe for each call that can end there. They run in no certain order, so the
        chain counts them, and the last one removes it.
        """
        a, taken, kept = self._a, Label("taken"), Label("chain_stays")
        a.store(U64, FP[SCRATCH], -1, why="no call has ended yet")
        a.mov(R9, 0, why="so there is no function either")
        a.load(U64, R2, R8[DEPTH], why="the calls in the chain")
        a.add(R2, -1, why="the last one's number")
        a.jge(R2, self._shape.longest_chain, taken, why="other probes here have taken them all")
        a.store(U64, R8[DEPTH], R2, why="take it off")
        a.mul(R2, LINK_SIZE, why="the offset of its link")
        a.add(R2, R8, why="the address of its link")
        a.load(U64, R1, R2[CHAIN], why="its function's row")
        a.store(U64, FP[SCRATCH], R1, why="keep the row")
        a.load(U64, R9, R2[CHAIN + 8], why="its function's address")
        a.place(taken)
        a.load(U64, R1, R8[VISITS], why="the probes here that have run")
        a.add(R1, 1, why="with this one")
        a.store(U64, R8[VISITS], R1, why="tell the next one")
        a.load(U64, R2, R7[AT["calls"]], why="the probes that are here")
        a.jlt(R1, R2, kept, why="more will run")
        a.store(U64, R8[VISITS], 0, why="the next exit counts anew")
        a.store(U64, R8[PASSAGE], Passage.POINTER, why="what is left can end only in its caller")
        a.load(U64, R2, R8[DEPTH], why="the calls that are left")
        a.jne(R2, 0, kept, why="some are")
        self._map_call(Helper.map_delete_elem, "remove the empty chain")
        a.place(kept)

    def _handing_over(self, verdict: int, answers: Answers) -> Listing:
        """The function's row is in r8, and its address in r9."""
        a, program = self._a, Label("run_program")
        if answers.cookie:
            a.load(U64, R1, R8[AT["cookie"]], why="the function's own cookie")
            a.store(U64, answers.cookie, R1, why="for the program, in place of this probe's")
        if answers.function:
            a.store(U64, answers.function, R9, why="the function's address, for the program")
        a.goto(program, why="this is a hit")
        self._ending(verdict)
        a.place(program)
        a.mov(R1, R6, why="hand ctx back")
        return a
