"""Links the walker of Python frames, native/bpf/python.bpf.c, into the programs that ask for it.

A program asks by calling the helper PYTHON_STACK, which no kernel has. Where the walker cannot
run, that call becomes the number of a stack that was lost.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from functools import cache

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.refs import PYTHON_STACK, WALKER_STACK_SIZE, FunctionRef, MapRef, MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.cpython.versions import LAYOUTS
from bpfload.objects.reader import read_object
from bpfload.objects.spec import BPF_F_MMAPABLE, MapSpec, ObjectSpec
from bpfload.planner import contents
from bpfload.planner.drafts import DraftPlan, own_draft
from bpfload.planner.plan import PYTHON_MAPS
from bpfload.planner.relocate import Relocator
from bpfload.planner.stack_depth import frame_size
from bpfload.target import Target

OBJECT = os.path.join(os.path.dirname(__file__), "python.bpf.o")
_ENTRY, _LOST_STACK = "python_stack", 1
_IN_OBJECT = "python_news", ".bss.python", "python_scratch", ".rodata.python"
_MAP_NAMES = dict(zip(_IN_OBJECT, PYTHON_MAPS, strict=True))
# By architecture: the members of a task_struct that lead to a pointer into glibc's struct pthread,
# how far in it points, where the first keys' values are, and the bits of a code address.
_MACHINES = {
    "x86_64": (("thread", "fsbase"), 0, 0x310, (1 << 64) - 1),
    "arm64": (("clear_child_tid",), 0xD0, 0x110, (1 << 48) - 1),
}


def can_walk(target: Target) -> bool:
    btf = target.btf()
    return btf is not None and btf.first("bpf_loop", Kind.FUNC) is not None


def link_walker(plan: DraftPlan) -> None:
    """It comes after all else that adds to a program's stack."""
    is_possible, walker = plan.options.for_session and can_walk(plan.target), list[Function]()
    for index, draft in enumerate(plan.drafts):
        if not calls_helper(draft.functions, PYTHON_STACK):
            continue
        links = is_possible and frame_size(draft.functions[0]) <= op.STACK_SIZE - WALKER_STACK_SIZE
        functions = [_with_calls(function, links) for function in draft.functions]
        if links:
            walker = walker or _linked(plan, _ENTRY)
            functions = [*_typed(plan, functions), *walker]
        plan.drafts[index] = draft._replace(functions=functions)


def add_sleeper(plan: DraftPlan) -> None:
    """Add an iterator that writes the number of a task's Python stack."""
    entry, *callees = _linked(plan, "python_sleeper")
    kind = _read().programs[entry.name].kind
    plan.drafts.append(own_draft(entry, "walks a sleeping thread", kind, [], *callees))


def _linked(plan: DraftPlan, name: str) -> list[Function]:
    """Give a function of the walker's object and those that it calls, and add their maps."""
    spec = _read()
    plan.add_maps(*_maps(spec, plan.target))
    functions = Relocator(spec, plan.target, plan.notes).link(name)
    return _typed(plan, [_adopted(function, may_sleep=name != _ENTRY) for function in functions])


@cache
def _read() -> ObjectSpec:
    return read_object(OBJECT)


def _with_calls(function: Function, links: bool) -> Function:
    def changed(insn: Insn) -> Insn:
        if links:
            return insn._replace(imm=0, src=op.PSEUDO_CALL, ref=FunctionRef(_ENTRY))
        why = "do without Python frames, as their walker cannot run here"
        return insn._replace(opcode=op.ALU64 | op.MOV, imm=_LOST_STACK, why=why)

    insns = (changed(insn) if insn.helper == PYTHON_STACK else insn for insn in function.insns)
    return function._replace(insns=tuple(insns))


def _adopted(function: Function, *, may_sleep: bool) -> Function:
    insns, why = [], ""
    for insn in function.insns:
        ref = insn.ref
        if insn.helper == Helper.copy_from_user_task and not may_sleep:
            # It is never reached, but newer kernels take its mere presence for sleeping.
            insn = insn._replace(opcode=op.ALU64 | op.MOV, imm=-1)
        if isinstance(ref, MapRef):
            ref = MapRef(_MAP_NAMES[ref.name])
        elif isinstance(ref, MapValueRef):
            ref = ref._replace(map=_MAP_NAMES[ref.map])
        why = f"walking Python's frames, at {insn.source.place}" if insn.source else why
        insns.append(insn._replace(ref=ref, why=why, part="support"))
    return function._replace(insns=tuple(insns), type_id=0)


def _typed(plan: DraftPlan, functions: Sequence[Function]) -> list[Function]:
    """bpf_loop needs a type for each function. Only that of a global one must be exact."""
    btf = plan.btf = plan.btf or BtfWriter()
    word = btf.integer("unsigned long", 8)

    def type_of(function: Function) -> int:
        is_entry = function.name == _ENTRY
        prototype = btf.prototype(word, [("with_links", word)] if is_entry else [])
        return btf.add(Kind.FUNC, _ENTRY if is_entry else "part", prototype, vlen=is_entry)

    return [each if each.type_id else each._replace(type_id=type_of(each)) for each in functions]


def _maps(spec: ObjectSpec, target: Target) -> list[MapSpec]:
    news, known, scratch, settings = (
        spec.maps[old]._replace(name=new, key_type=None, value_type=None)
        for old, new in _MAP_NAMES.items()
    )
    table = spec.variables["layouts"]
    assert table.type
    names = [member.name for member in table.type.resolved.target.resolved.members]
    # The newest comes first, as it is the likeliest.
    layouts = bytes(getattr(each, n) & 0xFF for each in reversed(LAYOUTS.values()) for n in names)
    assert len(layouts) == table.size
    pieces = {table.offset: layouts, spec.variables["machine"].offset: _machine(target)}
    known = known._replace(flags=known.flags | BPF_F_MMAPABLE)
    return [news, known, scratch, contents.with_data(settings, pieces)]


def _machine(target: Target) -> bytes:
    btf, arch = target.btf(), target.arch
    path, into_thread, keys, code_mask = _MACHINES[arch.name]
    whole, offset = btf.first("task_struct", Kind.STRUCT) if btf else None, 0
    for name in path:
        member = whole.member(name) if whole else None
        assert member
        whole, offset = member.type.resolved, offset + member.bit_offset // 8
    registers = (arch.pt_regs[name] for name in (arch.frame_pointer, arch.stack_pointer))
    return struct.pack("=6Q", offset, into_thread, keys, *registers, code_mask)
