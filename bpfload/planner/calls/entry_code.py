"""The instructions of our own two programs, which record a call and note its tail calls."""

from __future__ import annotations

from bpfload.asm.builder import (  # fmt: skip
    FP,
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    R9,
    S32,
    U8,
    U32,
    U64,
    Address,
    Listing,
    Register,
)
from bpfload.asm.refs import Label
from bpfload.formats.abi.helpers import Helper
from bpfload.planner.calls.code import OWN_ROW, SCRATCH, CallCode
from bpfload.planner.calls.tables import (  # fmt: skip
    AT,
    CALLERS,
    CHAIN,
    DEPTH,
    IS_DIRECT,
    LINK_SIZE,
    PASSAGE,
    RETURN_ADDRESS,
    Flag,
)
from bpfload.sites.code.conditions import FLAGS
from bpfload.sites.code.exits import Passage


class EntryCode(CallCode):
    def entry(self, verdict: int) -> Listing:
        """Start a chain, or go on with the one that has just made a tail call."""
        a, done = self._a, self._done
        joined, ended, fresh = Label("tail_called"), Label("earlier_call"), Label("new_chain")
        self._find_chain()
        self._return_address(R9)
        a.jeq(R8, 0, fresh, why="no call is pending in this frame")
        a.load(U64, R1, R8[PASSAGE], why="how did the pending call go on?")
        a.store(U64, R8[PASSAGE], Passage.INSIDE, why="from now on it is in this function")
        a.jeq(R1, Passage.LOOP, done, why="a loop came back here: this is no call")
        a.jeq(R1, Passage.TAIL_CALL, joined, why="it jumped here")
        a.mov(R4, AT["unwound"], why="the count for a call that was left without a return")
        a.jeq(R1, Passage.INSIDE, ended, why="it never left, yet its frame is used again")
        a.mov(R4, AT["unseen"], why="the count for a call that ended out of sight")
        self._unless_led_here(ended)
        a.place(joined)
        self._append()
        a.goto(done, why="the chain goes on")
        a.place(ended)
        self._count_chain()
        self._map_call(Helper.map_delete_elem, "forget the earlier chain")
        a.place(fresh)
        self._unless(Flag.PROBED, done, "only tail calls of this function matter")
        self._start_chain()
        return self._ending(verdict)

    def jump(self, verdict: int) -> Listing:
        """Note that the pending call leaves its function, or goes back to its start."""
        a, done, known = self._a, self._done, Label("pending")
        self._find_row()
        self._unless_taken()
        self._write_key()
        self._unless(Flag.GATE, known, "a return probe is following this call")
        self._new_chain()
        self._store_chain("tell the entry probe that its next hit is no call")
        a.goto(done, why="that is all")
        a.place(known)
        self._map_call(Helper.map_lookup_elem, "find the call that is pending in this frame")
        a.jeq(R0, 0, done, why="none: it is not probed, or this jump keeps the frame")
        a.load(U64, R1, R7[AT["passage"]], why="where this jump leads")
        a.store(U64, R0[PASSAGE], R1, why="note it for the probe that comes next")
        a.jeq(R1, Passage.LOOP, done, why="it stays in its function")
        a.mov(R8, R0, why="keep the chain")
        a.load(U64, R1, R8[IS_DIRECT], why="does its caller always call this function?")
        a.jeq(R1, 0, done, why="no, so the return address says nothing")
        a.load(U64, R1, R8[RETURN_ADDRESS], why="the return address")
        self._key_by_caller(R1)
        a.mov(R3, R8, why="the first call of the chain")
        a.add(R3, CHAIN, why="is what that caller calls")
        a.mov(R4, 0, why="whether or not it is known")
        self._map_call(Helper.map_update_elem, "note it, for a child that may return", CALLERS)
        return self._ending(verdict)

    def _unless_led_here(self, ended: Label) -> None:
        """After a jump through a pointer, is this its target? The passage is in r1."""
        a, led = self._a, Label("same_call")
        a.load(U64, R2, R8[RETURN_ADDRESS], why="where the pending call returns to")
        a.jne(R2, R9, ended, why="this one returns elsewhere, so it is a new call")
        a.load(U64, R2, R8[CHAIN], why="the function that was called first")
        a.load(U64, R3, OWN_ROW, why="this function")
        a.jeq(R2, R3, ended, why="the same caller calls it again")
        a.load(U64, R2, R8[IS_DIRECT], why="can that caller call no other function?")
        a.jne(R2, 0, led, why="then only the jump can have led here")
        a.jne(R1, Passage.IMPORT, ended, why="nothing says where the pointer led")
        self._unless(Flag.IMPORTED, ended, "the PLT does not lead to this function")
        a.place(led)

    def _append(self) -> None:
        a, room = self._a, Label("room")
        self._unless(Flag.PROBED, self._done, "this function only ends the calls of others")
        a.load(U64, R2, R8[DEPTH], why="the calls in the chain")
        a.jlt(R2, self._shape.longest_chain, room, why="one more fits")
        self._count(R7[AT["unseen"]], "a call that the chain has no room for")
        a.goto(self._done, why="its return will not be reported")
        a.place(room)
        a.mov(R1, R2, why="the chain's length")
        a.add(R1, 1, why="grows by this call")
        a.store(U64, R8[DEPTH], R1, why="store the new length")
        a.mul(R2, LINK_SIZE, why="the offset of the new link")
        a.add(R8, R2, why="the address of the new link")
        self._write_link(R8, CHAIN)

    def _write_link(self, base: Register, offset: int) -> None:
        a = self._a
        a.load(U64, R1, OWN_ROW, why="this function's row")
        a.store(U64, base[offset], R1, why="goes into the chain")
        self._function_address(R1, at_once=True)
        a.store(U64, base[offset + 8], R1, why="and so does its address")

    def _count_chain(self) -> None:
        """Count every call of the chain, in the field of its row whose offset is in r4."""
        a, counted = self._a, Label("counted")
        a.load(U64, R3, R8[DEPTH], why="the calls in the earlier chain")
        for link in range(self._shape.longest_chain):
            a.jle(R3, link, counted, why="there are no more")
            a.load(U64, R0, R8[CHAIN + LINK_SIZE * link], why="the row of one's function")
            self._row_at(R2, R0, counted)
            a.add(R2, R4, why="the count for how it ended")
            self._count(R2[0], "a call whose return was not seen")
        a.place(counted)

    def _start_chain(self) -> None:
        a, start = self._a, self._new_chain()
        a.store(U64, FP[start + DEPTH], 1, why="it has one call")
        a.store(U64, FP[start + RETURN_ADDRESS], R9, why="which returns there")
        self._write_link(FP, start + CHAIN)
        indirect = Label("not_direct")
        self._called_address(indirect)
        a.load(U64, R1, FP[start + CHAIN + 8], why="this function's address")
        a.jne(R0, R1, indirect, why="the caller called something else")
        a.store(U64, FP[start + IS_DIRECT], 1, why="the caller's instruction names this function")
        a.place(indirect)
        self._store_chain("record the call")
        a.jeq(R0, 0, self._done, why="it is recorded")
        self._count(R7[AT["unrecorded"]], "a call that found no room")

    def _called_address(self, indirect: Label) -> None:
        """Leave in r0 what the instruction before the return address in r9 calls."""
        a = self._a
        a.mov(R3, R9, why="the return address")
        if self._arch.name == "x86_64":
            a.add(R3, -5, why="a direct call has five bytes")
            self._read_user(SCRATCH + 3, 5, "read the caller's instruction")
            a.load(U8, R0, FP[SCRATCH + 3], why="its opcode")
            a.jne(R0, 0xE8, indirect, why="it is no direct call")
            a.load(S32, R0, FP[SCRATCH + 4], why="the distance to its callee")
        else:
            a.add(R3, -4, why="the call lies before it")
            self._read_user(SCRATCH, 4, "read the caller's instruction")
            a.load(U32, R0, FP[SCRATCH], why="the instruction")
            a.mov(R1, R0, why="its opcode")
            a.rsh(R1, 26, why="is in the top six bits")
            a.jne(R1, 0x25, indirect, why="it is no `bl`")
            a.lsh(R0, 38, why="keep the 26 bits of the distance")
            a.arsh(R0, 36, why="in bytes, with its sign")
            a.add(R0, -4, why="the distance counts from the call")
        a.add(R0, R9, why="the callee's address")

    def _new_chain(self) -> int:
        start = self._new_chain_offset
        for offset in range(start, SCRATCH, 8):
            self._a.store(U64, FP[offset], 0, why="clear a new chain")
        return start

    @property
    def _new_chain_offset(self) -> int:
        return SCRATCH - CHAIN - LINK_SIZE * self._shape.longest_chain

    def _store_chain(self, why: str) -> None:
        a = self._a
        a.mov(R3, FP, why="the new chain")
        a.add(R3, self._new_chain_offset, why="lies on the stack")
        a.mov(R4, 0, why="whether or not there is one")
        self._map_call(Helper.map_update_elem, why)

    def _unless_taken(self) -> None:
        a, test = self._a, Label("test")
        register, bits = FLAGS[self._arch.name]
        for offset in self._shape.tested_registers:
            other = Label("not_that_register")
            a.load(U64, R1, R7[AT["register"]], why="the register that the branch tests")
            a.jne(R1, offset, other, why="it tests another, or the flags")
            a.load(U64, R1, R6[offset], why="the register's value")
            a.load(U64, R2, R7[AT["bits"]], why="the bits that the branch tests")
            a.mov(R0, 1, why="case 1: one of them is set")
            a.jset(R1, R2, test, why="one is")
            a.mov(R0, 0, why="case 0: none is set")
            a.goto(test, why="the case is known")
            a.place(other)
        a.mov(R0, 0, why="the case is the flags, side by side")
        for place, (name, bit) in enumerate(bits.items()):
            a.load(U64, R1, R6[self._arch.pt_regs[register]], why="the flags")
            a.rsh(R1, bit - place, why=f"move flag {name.upper()} to its place")
            a.and_(R1, 1 << place, why="alone")
            a.or_(R0, R1, why="add it to the case")
        a.place(test)
        a.load(U64, R1, R7[AT["cases"]], why="the cases in which the branch is taken")
        a.rsh(R1, R0, why="this case's bit")
        a.and_(R1, 1, why="alone")
        a.jeq(R1, 0, self._done, why="the branch is not taken")

    def _count(self, counter: Address, why: str) -> None:
        self._a.mov(R0, 1, why="one more")
        self._a.atomic_add(U64, counter, R0, why=why)
