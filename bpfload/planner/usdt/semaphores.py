"""The USDT semaphores that the kernel would miscount, and the code that waits for ours.

The kernel finds a semaphore by its offset in the file, in the first writable mapping of that page.
lld and mold let segments share pages of the file, so a starting program gets its count in the wrong
mapping. The kernel also counts once for each mapping of the probe's own page.
"""

from __future__ import annotations

import mmap
import struct

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, R6, R7, U64, Listing, Register
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import FunctionRef, Label
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import ElfFile
from bpfload.objects.hooks import Uprobe
from bpfload.objects.spec import BPF_F_SLEEPABLE
from bpfload.planner.plan import PlannedProgram
from bpfload.planner.program import finish

_PF_W = 2
_LONGEST_WAIT_NS, _MOST_TURNS = 3_000_000_000, 1 << 23
_CONSUMED, _PRODUCED, _FORCE_WAKEUP = 2, 3, 2  # for bpf_ringbuf_query and bpf_ringbuf_output
_LATE, _STUCK_AT = 0, 8  # the two words of the state map
_TICKET, _DEADLINE, _CODE, _SCRATCH, _FRAME = 0, 8, 16, 24, 32  # what the loop's turns share


def kernel_miscounts(elf: ElfFile, point: Uprobe) -> bool:
    def mappings(offset: int, writable: bool) -> int:
        page = offset - offset % mmap.PAGESIZE
        return sum(
            segment.offset < page + mmap.PAGESIZE and page < segment.offset + segment.file_size
            for segment in elf.segments
            if segment.type == "PT_LOAD" and bool(segment.flags & _PF_W) == writable
        )

    return mappings(point.semaphore, True) > 1 or mappings(point.file_offset, False) > 1


def first_code(elf: ElfFile) -> int | None:
    """Return the address of code that runs once the file is mapped, before any of its probes."""
    if (init := elf.section(".init")) and init.size:
        return init.address
    if (table := elf.section(".init_array")) and len(stored := elf.contents(table)) >= 8:
        relocations = elf.relocations(elf.section_at(0))
        addends = [r.addend for r in relocations if r.offset == table.address and not r.symbol]
        if address := addends[0] if addends else struct.unpack_from(elf.order + "Q", stored)[0]:
            return int(address)
    is_program = elf.type == "ET_EXEC" or any(s.type == "PT_INTERP" for s in elf.segments)
    return elf.headers.entry if is_program else None


def waiting_program(
    ring_fd: int, state_fd: int, arch: Arch, btf: BtfWriter, can_wait: bool
) -> PlannedProgram:
    """Return the program for `first_code`. It sends its pid, and waits until that is consumed.

    A stop signal would show to the process's parent, and lockdown forbids a program to write to
    user memory. The state map's first word counts the processes that went on without an answer.
    """
    a, late, done = Listing("guard"), Label("late"), Label("done")
    a.load(U64, R0, R1[arch.pt_regs[arch.instruction_pointer]], why="a readable address")
    a.store(U64, FP[_CODE - _FRAME], R0, why="keep it for the loop")
    a.emit(Insn(op.LOAD_WIDE, R6.number, op.PSEUDO_MAP_VALUE, imm=state_fd), "the state")
    a.call(Helper.get_current_pid_tgid)
    a.rsh(R0, 32, why="the process id")
    a.store(U64, FP[_SCRATCH - _FRAME], R0, why="is the request")
    _ring(a, ring_fd)
    _point(a, R2, FP, _SCRATCH - _FRAME)
    a.mov(R3, 8, why="the request's size")
    a.mov(R4, _FORCE_WAKEUP, why="wake the watcher")
    a.call(Helper.ringbuf_output)
    if can_wait:
        a.jne(R0, 0, late, why="the ring is full")
        _position(a, ring_fd, _PRODUCED)
        a.mov(R7, R0, why="our request lies before this position")
        a.store(U64, FP[_TICKET - _FRAME], R7, why="keep it for the loop")
        _position(a, ring_fd, _CONSUMED)
        a.load(U64, R1, R6[_STUCK_AT], why="one past where the watcher last failed to answer")
        a.jlt(R0, R1, late, why="it has not moved since, so do not wait again")
        a.call(Helper.ktime_get_ns)
        a.mov(R1, _LONGEST_WAIT_NS, why="the longest wait")
        a.add(R0, R1, why="gives the deadline")
        a.store(U64, FP[_DEADLINE - _FRAME], R0, why="keep it for the loop")
        a.mov(R1, _MOST_TURNS, why="as many turns as the kernel allows")
        a.load_wide(R2, FunctionRef("bpfload_turn"), why="of this function")
        _point(a, R3, FP, -_FRAME)
        a.mov(R4, 0, why="no flags")
        a.call(Helper.loop)
        _position(a, ring_fd, _CONSUMED)
        a.jge(R0, R7, done, why="the semaphores are raised")
        a.add(R0, 1, why="the watcher is stuck or gone")
        a.store(U64, R6[_STUCK_AT], R0, why="so spare the next process this wait")
        a.place(late)
    a.mov(R0, 1, why="one more process")
    a.atomic_add(U64, R6[_LATE], R0, why="runs on before its semaphores are raised")
    a.place(done)
    a.mov(R0, 0, why="no event")
    a.exit()
    functions = [a.function("bpfload_wait"), *([_turn(ring_fd)] if can_wait else [])]
    number, pointer = btf.integer("int", 4, signed=True), btf.pointer(0)
    shapes = [("ctx", pointer)], [("turn", number), ("shared", pointer)]
    typed = [  # the kernel takes a callback only with BTF
        function._replace(type_id=btf.add(Kind.FUNC, function.name, btf.prototype(number, shape)))
        for function, shape in zip(functions, shapes, strict=False)
    ]
    flags = BPF_F_SLEEPABLE if can_wait else 0
    program = finish("bpfload_wait", typed, ProgType.KPROBE, flags=flags, btf=btf)
    return program._replace(is_internal=True)


def _turn(ring_fd: int) -> Function:
    a, stop = Listing("guard"), Label("stop")
    a.mov(R6, R2, why="what the turns share")
    _position(a, ring_fd, _CONSUMED)
    a.load(U64, R1, R6[_TICKET], why="the position after our request")
    a.jge(R0, R1, stop, why="the watcher has answered")
    a.call(Helper.ktime_get_ns)
    a.load(U64, R1, R6[_DEADLINE], why="the deadline")
    a.jge(R0, R1, stop, why="it has passed")
    a.call(Helper.get_current_task_btf)
    a.mov(R4, R0, why="read from our own task")
    _point(a, R1, R6, _SCRATCH)
    a.mov(R2, 8, why="one word")
    a.load(U64, R3, R6[_CODE], why="of its code")
    a.mov(R5, 0, why="no flags")
    a.call(Helper.copy_from_user_task, why="this gives up the CPU if the watcher needs it")
    a.mov(R0, 0, why="go on")
    a.exit()
    a.place(stop)
    a.mov(R0, 1, why="end the loop")
    a.exit()
    return a.function("bpfload_turn")


def _ring(a: Listing, ring_fd: int) -> None:
    a.emit(Insn(op.LOAD_WIDE, R1.number, op.PSEUDO_MAP_FD, imm=ring_fd), "the ring of requests")


def _position(a: Listing, ring_fd: int, which: int) -> None:
    _ring(a, ring_fd)
    a.mov(R2, which, why=f"how far it is {'consumed' if which == _CONSUMED else 'filled'}")
    a.call(Helper.ringbuf_query)


def _point(a: Listing, register: Register, base: Register, offset: int) -> None:
    a.mov(register, base, why="a place on the stack,")
    a.add(register, offset, why="at this offset")
