"""The instructions that every probe of a followed call shares: finding its row and its chain.

r6 holds ctx, r7 the probe's row, and r8 the chain of calls that are pending in this frame.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from bpfload.asm.builder import (  # fmt: skip
    FP,
    R0,
    R1,
    R2,
    R3,
    R6,
    R7,
    R8,
    U32,
    U64,
    Listing,
    Register,
)
from bpfload.asm.refs import Label, MapRef, MapValueRef
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.planner.calls.tables import AT, KEY_SIZE, PENDING, ROW, WATCHES, Flag  # fmt: skip
from bpfload.sites.code.exits import GOROUTINE

_KEY = -KEY_SIZE
OWN_ROW = FP[_KEY - 8]  # the offset of the probe's row
SCRATCH = _KEY - 24  # 16 bytes
FRAME_SIZE = -SCRATCH  # of the code that goes in front of a program


class Shape(NamedTuple):
    """What the code must know of the plan's maps and files."""

    arch: Arch
    rows: int
    longest_chain: int
    tested_registers: Collection[int]  # by branches, as offsets in pt_regs
    has_go: bool
    reads_memory: bool  # the object's license allows that
    knows_site: bool  # bpf_get_func_ip serves uprobes


class CallCode:
    """Each public method of a subclass writes one probe's code, which starts with ctx in r1."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._arch = shape, shape.arch
        self._a, self._done = Listing("calls"), Label("nothing_ends")

    def _key_by_caller(self, address: Register) -> None:
        self._a.store(U32, FP[_KEY], 0, why="the key is the same for a process and its children")
        self._a.store(U64, FP[_KEY + 8], address, why="it has the return address, not the frame")
        self._a.store(U64, FP[_KEY + 16], 0, why="and no goroutine")

    def _ending(self, verdict: int) -> Listing:
        self._a.place(self._done)
        self._a.mov(R0, verdict, why="other tracers still get the event" if verdict else "no hit")
        self._a.exit(why="nothing more to do")
        return self._a

    def _find_chain(self) -> None:
        self._find_row()
        self._a.store(U64, OWN_ROW, R0, why="keep the row's offset")
        self._write_key()
        self._map_call(Helper.map_lookup_elem, "find the calls that are pending in this frame")
        self._a.mov(R8, R0, why="keep their chain")

    def _find_row(self) -> None:
        self._a.mov(R6, R1, why="calls clobber r1; keep ctx")
        self._a.call(Helper.get_attach_cookie, why="the offset of this probe's row")
        self._row_at(R7, R0, self._done)

    def _row_at(self, row: Register, offset: Register, otherwise: Label) -> None:
        a = self._a
        a.jgt(offset, ROW.size * (self._shape.rows - 1), otherwise, why="there is no such row")
        a.and_(offset, -8, why="show the verifier that it is aligned")
        a.load_wide(row, MapValueRef(WATCHES), why="the table with a row for each probe")
        a.add(row, offset, why="that row")

    def _write_key(self) -> None:
        a = self._a
        a.call(Helper.get_current_pid_tgid, why="who is running?")
        a.rsh(R0, 32, why="the process: a fiber may change threads")
        a.store(U32, FP[_KEY], R0, why="the key has the process")
        a.load(U64, R0, R7[AT["group"]], why="the program that follows this call")
        a.store(U32, FP[_KEY + 4], R0, why="the key has that too")
        a.load(U64, R0, R6[self._arch.pt_regs[self._arch.stack_pointer]], why="the stack pointer")
        a.load(U64, R1, R7[AT["stack"]], why="how far it is from that on entry")
        a.add(R0, R1, why="the stack pointer on entry")
        a.store(U64, FP[_KEY + 8], R0, why="the key has the frame")
        a.store(U64, FP[_KEY + 16], 0, why="and no goroutine")
        if self._shape.has_go:
            self._key_by_goroutine()

    def _key_by_goroutine(self) -> None:
        """Go moves its stacks. A `g` starts with the bounds of its own."""
        a, native = self._a, Label("not_a_goroutine")
        goroutine = R6[self._arch.pt_regs[GOROUTINE[self._arch.name]]]
        a.load(U64, R3, goroutine, why="the current goroutine, if this is Go code")
        self._read_user(SCRATCH, 16, "read the bounds of its stack")
        a.load(U64, R0, FP[_KEY + 8], why="the stack pointer on entry")
        a.load(U64, R1, FP[SCRATCH], why="the stack's low end")
        a.jlt(R0, R1, native, why="this is another stack")
        a.load(U64, R1, FP[SCRATCH + 8], why="the stack's high end")
        a.jge(R0, R1, native, why="this is another stack")
        a.sub(R1, R0, why="the depth, which stays when the stack moves")
        a.store(U64, FP[_KEY + 8], R1, why="the key has the depth in place of the frame")
        a.load(U64, R0, goroutine, why="the goroutine")
        a.store(U64, FP[_KEY + 16], R0, why="the key has that too")
        a.place(native)

    def _return_address(self, register: Register) -> None:
        a = self._a
        if self._arch.name == "arm64":
            a.load(U64, register, R6[self._arch.pt_regs["x30"]], why="the return address")
            return
        a.load(U64, R3, R6[self._arch.pt_regs["sp"]], why="the top of the stack")
        self._read_user(SCRATCH, 8, "holds the return address")
        a.load(U64, register, FP[SCRATCH], why="the return address")

    def _function_address(self, register: Register, at_once: bool = False) -> None:
        a = self._a
        if self._shape.knows_site and not at_once:
            a.mov(R1, R6, why="ip may be the caller's already, so ask")
            a.call(Helper.get_func_ip, why="where is this probe?")
            a.mov(register, R0, why="the probe's address")
        else:
            a.load(U64, register, R6[self._ip], why="the probe's address")
        a.load(U64, R0, R7[AT["to_entry"]], why="how far that is from the function's")
        a.add(register, R0, why="the function's address")

    def _read_user(self, offset: int, size: int, why: str) -> None:
        """From the address in r3. What cannot be read is zero."""
        a = self._a
        a.mov(R1, FP, why="the bytes go")
        a.add(R1, offset, why="on the stack")
        a.mov(R2, size, why="their number")
        a.call(Helper.probe_read_user, why=why)

    def _map_call(self, helper: Helper, why: str, name: str = PENDING) -> None:
        a = self._a
        a.load_wide(R1, MapRef(name), why="the pending calls" if name == PENDING else "the callers")
        a.mov(R2, FP, why="the key")
        a.add(R2, _KEY, why="lies on the stack")
        a.call(helper, why=why)

    def _unless(self, flag: Flag, target: Label, why: str) -> None:
        self._a.load(U64, R0, R7[AT["flags"]], why="what kind of probe this is")
        self._a.and_(R0, int(flag), why=f"is it {(flag.name or '').lower().replace('_', ' ')}?")
        self._a.jeq(R0, 0, target, why=why)

    @property
    def _ip(self) -> int:
        return self._arch.pt_regs[self._arch.instruction_pointer]
