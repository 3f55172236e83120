"""Makes programs note whose each user stack is, as a STACK_TRACE map holds only addresses."""

from __future__ import annotations

import struct

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, U32, U64, Listing
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import Label, MapRef
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.spec import MapSpec
from bpfload.planner.kernel_btf import kernel_btf
from bpfload.planner.plan import Plan, PlannedProgram
from bpfload.planner.program import finish
from bpfload.planner.stack_depth import frame_size

OWNERS = "bpfload.owners"
KEY = struct.Struct("=II")  # a stack id and a pid. The value is the time when it was first seen
Namespace = tuple[int, int]  # a pid namespace's device and inode

_ENTRIES = 1 << 15  # the reader keeps emptying it
_STACK_NEEDED, _FRAME_ALIGNMENT = 24, 32
_BPF_F_USER_STACK, _BPF_NOEXIST = 1 << 8, 1


def extend(plan: Plan, namespace: Namespace | None) -> Plan:
    """Pids will be those of `namespace`, or with None the kernel's own."""
    btf, programs = kernel_btf(plan.spec), []
    for program in plan.programs:
        functions = program.functions
        if any(map(_takes_stack, program.insns)) and _has_room(program):
            functions = tuple(_noting(function, namespace) for function in functions)
        done = finish(program.name, functions, program.prog_type, btf=btf)
        code = ("functions", "insns", "func_info", "line_info")
        programs.append(program._replace(**{name: getattr(done, name) for name in code}))
    owners = MapSpec(OWNERS, MapType.HASH, KEY.size, 8, _ENTRIES)
    types = btf.to_bytes() if btf else b""
    return plan._replace(programs=tuple(programs), maps={**plan.maps, OWNERS: owners}, btf=types)


def _takes_stack(insn: Insn) -> bool:
    return insn.is_call and insn.ref is None and insn.imm == Helper.get_stackid


def _has_room(program: PlannedProgram) -> bool:
    """The kernel limits the stack of all the functions in a chain of calls together."""
    sizes = [frame_size(function) + _STACK_NEEDED for function in program.functions]
    return sum(size + -size % _FRAME_ALIGNMENT for size in sizes) <= op.STACK_SIZE


def _noting(function: Function, namespace: Namespace | None) -> Function:
    a, frame = Listing(), frame_size(function)
    for insn in function.insns:
        if _takes_stack(insn):
            _note(a, insn, frame, namespace)
        else:
            a.include([insn])
    return function._replace(insns=tuple(a))


def _note(a: Listing, call: Insn, frame: int, namespace: Namespace | None) -> None:
    done, key, time, result = Label("noted"), -frame - 8, -frame - 16, -frame - 24
    for label in call.labels:
        a.place(label)
    a.store(U64, FP[key], R3, why="keep the flags, as the call clobbers r3")
    a.include([call._replace(labels=())])
    a.jslt(R0, 0, done, why="no stack was stored")
    a.load(U64, R1, FP[key], why="the flags")
    a.and_(R1, _BPF_F_USER_STACK, why="is it a user stack?")
    a.jeq(R1, 0, done, why="the kernel's are alike in every process")
    a.store(U64, FP[result], R0, why="keep the stack's id")
    if namespace:
        a.mov(R1, namespace[0], why="our pid namespace: its device")
        a.mov(R2, namespace[1], why="and its inode")
        a.mov(R3, FP, why="the thread id and the process id")
        a.add(R3, key, why="go into the key")
        a.mov(R4, KEY.size, why="both")
        a.call(Helper.get_ns_current_pid_tgid, why="zeros for a task of another namespace")
    else:
        a.call(Helper.get_current_pid_tgid, why="the process id above the thread id")
        a.store(U64, FP[key], R0, why="both go into the key")
    a.load(U64, R0, FP[result], why="the stack's id")
    a.store(U32, FP[key], R0, why="takes the place of the thread id")
    a.call(Helper.ktime_get_ns, why="an execve changes what the addresses mean")
    a.store(U64, FP[time], R0, why="so the time is the value")
    a.load_wide(R1, MapRef(OWNERS), why="the owners of stacks")
    for register, offset, what in ((R2, key, "key"), (R3, time, "value")):
        a.mov(register, FP, why=f"the {what}")
        a.add(register, offset, why="is on the stack")
    a.mov(R4, _BPF_NOEXIST, why="the first time is enough")
    a.call(Helper.map_update_elem, why="note it")
    a.load(U64, R0, FP[result], why="the call's result")
    a.place(done)
