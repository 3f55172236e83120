"""The USDT semaphores that the kernel would miscount, and the code that waits for ours.

The kernel finds a semaphore by its offset in the file, in the first writable mapping of that page.
lld and mold let segments share pages of the file, so a starting program gets its count in the wrong
mapping. The kernel also counts once for each mapping of the probe's own page.
"""

from __future__ import annotations

import mmap
import struct

from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, R6, R7, U64, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import FunctionRef, Label, MapRef, MapValueRef
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.headers import PF_W
from bpfload.objects.hooks import Point, Uprobe
from bpfload.objects.spec import BPF_F_SLEEPABLE, MapSpec, SectionKind
from bpfload.planner.drafts import DraftPlan, own_draft
from bpfload.planner.sleeping import can_sleep

REQUESTS = MapSpec("bpfload.starts", MapType.RINGBUF, max_entries=4 * mmap.PAGESIZE)
STATE = MapSpec("bpfload.waiting", MapType.ARRAY, 4, 16, 1)

_LONGEST_WAIT_NS, _MOST_TURNS = 3_000_000_000, 1 << 23
_CONSUMED, _PRODUCED, _FORCE_WAKEUP = 2, 3, 2  # for bpf_ringbuf_query and bpf_ringbuf_output
_LATE, _STUCK_AT = 0, 8  # the two words of the state map
_TICKET, _DEADLINE, _CODE, _SCRATCH, _FRAME = 0, 8, 16, 24, 32  # what the loop's turns share


def take_over_semaphores(plan: DraftPlan) -> None:
    """An extension. It keeps such semaphores from the kernel, and adds the waiting program."""
    points = (point for draft in plan.drafts for point, _ in draft.points)
    counted = [point for point in points if isinstance(point, Uprobe) and point.semaphore]
    files = {path: ElfFile.open(path) for path in dict.fromkeys(p.path for p in counted)}
    plan.semaphores = [point for point in counted if kernel_miscounts(files[point.path], point)]
    if not plan.semaphores:
        return
    ours: dict[Point, Point] = {point: point._replace(semaphore=0) for point in plan.semaphores}
    for draft in plan.drafts:
        draft.points[:] = [(ours.get(point, point), site) for point, site in draft.points]
    plan.lent_maps |= {spec.name: spec for spec in (REQUESTS, STATE)}
    plan.btf, can_wait = plan.btf or BtfWriter(None), can_sleep(plan.target)
    wait, *turn = _waiting_code(plan.target.arch, plan.btf, can_wait)
    kind = SectionKind(ProgType.KPROBE, flags=BPF_F_SLEEPABLE if can_wait else 0)
    paths = dict.fromkeys(point.path for point in plan.semaphores)
    starts = ((path, first_code(files[path])) for path in paths)
    if places := [Uprobe(path, start) for path, start in starts if start is not None]:
        waiter = own_draft(
            wait, "raising USDT semaphores", kind, [(p, None) for p in places], *turn
        )
        plan.drafts.append(waiter._replace(is_guarded=False))


def kernel_miscounts(elf: ElfFile, point: Uprobe) -> bool:
    def mappings(offset: int, writable: bool) -> int:
        page = offset - offset % mmap.PAGESIZE
        return sum(
            segment.offset < page + mmap.PAGESIZE and page < segment.offset + segment.file_size
            for segment in elf.segments
            if segment.type == "PT_LOAD" and bool(segment.flags & PF_W) == writable
        )

    return mappings(point.semaphore, True) > 1 or mappings(point.file_offset, False) > 1


def first_code(elf: ElfFile) -> int | None:
    """Return the file offset of code that runs once the file is mapped, before its probes."""
    address = _first_address(elf)
    return None if address is None else elf.file_offset(address)


def _first_address(elf: ElfFile) -> int | None:
    if (init := elf.section(".init")) and init.size:
        return init.address
    if (table := elf.section(".init_array")) and len(stored := elf.contents(table)) >= 8:
        relocations = elf.relocations(elf.section_at(0))
        addends = [r.addend for r in relocations if r.offset == table.address and not r.symbol]
        if address := addends[0] if addends else struct.unpack_from(elf.order + "Q", stored)[0]:
            return int(address)
    is_program = elf.type == "ET_EXEC" or any(s.type == "PT_INTERP" for s in elf.segments)
    return elf.headers.entry if is_program else None


def _waiting_code(arch: Arch, btf: BtfWriter, can_wait: bool) -> list[Function]:
    """Return the program for `first_code`. It sends its pid, and waits until that is consumed.

    A stop signal would show to the process's parent, and lockdown forbids a program to write to
    user memory. The state map's first word counts the processes that went on without an answer.
    """
    a, late, done = Listing("support"), Label("late"), Label("done")
    a.load(U64, R0, R1[arch.pt_regs[arch.instruction_pointer]], why="a readable address")
    a.store(U64, FP[_CODE - _FRAME], R0, why="keep that address for the loop")
    a.load_wide(R6, MapValueRef(STATE.name), why="the state that all waits share")
    a.call(Helper.get_current_pid_tgid, why="who is starting?")
    a.rsh(R0, 32, why="the upper half is the process id")
    a.store(U64, FP[_SCRATCH - _FRAME], R0, why="the process id is the request")
    a.load_wide(R1, MapRef(REQUESTS.name), why="the ring of requests")
    a.address_of(R2, FP[_SCRATCH - _FRAME], what="the request")
    a.mov(R3, 8, why="the request's size")
    a.mov(R4, _FORCE_WAKEUP, why="wake the watcher")
    a.call(Helper.ringbuf_output, why="ask the watcher to raise the semaphores")
    if can_wait:
        a.jne(R0, 0, late, why="the ring is full")
        _position(a, _PRODUCED)
        a.mov(R7, R0, why="our request lies before this position")
        a.store(U64, FP[_TICKET - _FRAME], R7, why="keep that position for the loop")
        _position(a, _CONSUMED)
        a.load(U64, R1, R6[_STUCK_AT], why="one past where the watcher last failed to answer")
        a.jlt(R0, R1, late, why="the watcher has not moved since, so do not wait again")
        a.call(Helper.ktime_get_ns, why="get the time")
        a.mov(R1, _LONGEST_WAIT_NS, why="the longest wait")
        a.add(R0, R1, why="compute the deadline")
        a.store(U64, FP[_DEADLINE - _FRAME], R0, why="keep the deadline for the loop")
        a.mov(R1, _MOST_TURNS, why="as many turns as the kernel allows")
        a.load_wide(R2, FunctionRef("bpfload_turn"), why="the function for one turn")
        a.address_of(R3, FP[-_FRAME], what="what the turns share")
        a.mov(R4, 0, why="no flags")
        a.call(Helper.loop, why="wait for the watcher")
        _position(a, _CONSUMED)
        a.jge(R0, R7, done, why="the semaphores are raised")
        a.add(R0, 1, why="the watcher is stuck or gone")
        a.store(U64, R6[_STUCK_AT], R0, why="spare the next process this wait")
        a.place(late)
    a.mov(R0, 1, why="one more process")
    a.atomic_add(U64, R6[_LATE], R0, why="count it as running before its semaphores are raised")
    a.place(done)
    a.mov(R0, 0, why="nothing for perf to record")
    a.exit(why="let the process go on")
    functions = [a.function("bpfload_wait"), *([_turn()] if can_wait else [])]
    number, pointer = btf.integer("int", 4, signed=True), btf.pointer(0)
    shapes = [("ctx", pointer)], [("turn", number), ("shared", pointer)]
    return [  # the kernel takes a callback only with BTF
        function._replace(type_id=btf.add(Kind.FUNC, function.name, btf.prototype(number, shape)))
        for function, shape in zip(functions, shapes, strict=False)
    ]


def _turn() -> Function:
    a, stop = Listing("support"), Label("stop")
    a.mov(R6, R2, why="what the turns share")
    _position(a, _CONSUMED)
    a.load(U64, R1, R6[_TICKET], why="the position after our request")
    a.jge(R0, R1, stop, why="the watcher has answered")
    a.call(Helper.ktime_get_ns, why="get the time")
    a.load(U64, R1, R6[_DEADLINE], why="the wait's deadline")
    a.jge(R0, R1, stop, why="the deadline has passed")
    a.call(Helper.get_current_task_btf, why="the waiting task")
    a.mov(R4, R0, why="read from our own task")
    a.address_of(R1, R6[_SCRATCH], what="a spare word")
    a.mov(R2, 8, why="read one word")
    a.load(U64, R3, R6[_CODE], why="an address in the task's code")
    a.mov(R5, 0, why="no flags")
    a.call(Helper.copy_from_user_task, why="this gives up the CPU if the watcher needs it")
    a.mov(R0, 0, why="ask for another turn")
    a.exit(why="end this turn")
    a.place(stop)
    a.mov(R0, 1, why="ask to end the loop")
    a.exit(why="end this turn")
    return a.function("bpfload_turn")


def _position(a: Listing, which: int) -> None:
    state = "consumed" if which == _CONSUMED else "filled"
    a.load_wide(R1, MapRef(REQUESTS.name), why="the ring of requests")
    a.mov(R2, which, why=f"ask how far the ring is {state}")
    a.call(Helper.ringbuf_query, why="get that position")
