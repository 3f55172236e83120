"""Follows a program's ctx through registers, spills and calls, to find what it reads of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from bpfload.asm import opcodes as op
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import FunctionRef, KernelRef, Label
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.tuples import NamedTuple

_FP, _ARGUMENTS = 10, range(1, 6)
_COPYING_HELPERS = (Helper.probe_read, Helper.probe_read_kernel)
_STRING_HELPERS = (Helper.probe_read_str, Helper.probe_read_kernel_str)


class Read(NamedTuple):
    """Bytes of the context that a load, or a call of probe_read, takes."""

    offset: int
    size: int


class ContextUse(NamedTuple):
    reads: dict[tuple[str, int], Read]  # by function, and index of the instruction
    passed: dict[str, int]  # for each callee that may get ctx, the first register that holds it


def context_use(functions: Sequence[Function]) -> ContextUse | None:
    """None where ctx goes out of sight, as into a map, a callback or a tail call."""
    try:
        return _Walk(functions).run()
    except _OutOfSightError:
        return None


def registers_read(functions: Sequence[Function], arch: Arch) -> set[str]:
    """The registers that a kprobe-type program may read from its pt_regs. All, if in doubt."""
    use = context_use(functions)
    if use is None:
        return set(arch.pt_regs)
    return {
        name
        for offset, size in set(use.reads.values())
        for name, start in arch.pt_regs.items()
        if offset < start + 8 and start < offset + size
    }


class _OutOfSightError(Exception):
    pass


class _Kind(Enum):
    NUMBER = auto()
    FRAME = auto()  # an address in this function's stack
    CALLBACK = auto()
    CONTEXT = auto()
    MAYBE_CONTEXT = auto()  # on some paths, or at an unknown offset


class _Value(NamedTuple):
    kind: _Kind
    offset: int = 0


_MAYBE = _Value(_Kind.MAYBE_CONTEXT)
# What is known of registers, by number, and of stack slots, by their negative offset.
_State = dict[int, _Value]


class _Walk:
    def __init__(self, functions: Sequence[Function]) -> None:
        self._entry = functions[0].name
        self._code = {function.name: function.insns for function in functions}
        self._labels = {
            (function.name, label): index
            for function in functions
            for index, insn in enumerate(function.insns)
            for label in insn.labels
        }
        self._states: dict[tuple[str, int], _State] = {}  # wherever paths can meet
        self._pending: dict[tuple[str, int], None] = {}
        self._use = ContextUse({}, {})

    def run(self) -> ContextUse:
        self._reach(self._entry, 0, {1: _Value(_Kind.CONTEXT), _FP: _Value(_Kind.FRAME)})
        while self._pending:
            place = next(iter(self._pending))
            del self._pending[place]
            self._block(*place, dict(self._states[place]))
        return self._use

    def _reach(self, name: str, index: int, state: _State) -> None:
        before = self._states.get((name, index))
        merged = dict(state) if before is None else _merged(before, state)
        if merged != before:
            self._states[name, index] = merged
            self._pending[name, index] = None

    def _block(self, name: str, start: int, state: _State) -> None:
        insns = self._code[name]
        for index in range(start, len(insns)):
            insn = insns[index]
            if insn.labels and index != start:
                return self._reach(name, index, state)
            if insn.is_exit:
                if name != self._entry and _may_be_context(state.get(0)):
                    raise _OutOfSightError
                return None
            if isinstance(insn.ref, Label) and (name, insn.ref) in self._labels:
                self._reach(name, self._labels[name, insn.ref], state)
            if insn.opcode in (op.JMP | op.JA, op.JUMP_LONG):
                return None
            if read := self._call(insn, state) if insn.is_call else _step(insn, state):
                self._use.reads[name, index] = read
        return None

    def _call(self, insn: Insn, state: _State) -> Read | None:
        given = {number: state.pop(number) for number in _ARGUMENTS if number in state}
        state.pop(0, None)
        lent = _lent_slots(given.values(), state)
        runs_code = isinstance(insn.ref, FunctionRef) or _Value(_Kind.CALLBACK) in given.values()
        if runs_code and any(_may_be_context(state[slot]) for slot in lent):
            raise _OutOfSightError
        for slot in lent:
            _put(state, slot, _MAYBE if _may_be_context(state[slot]) else None)

        if isinstance(insn.ref, FunctionRef) and insn.ref.name in self._code:
            callee = insn.ref.name
            kept = {number: value for number, value in given.items() if value.kind != _Kind.FRAME}
            self._reach(callee, 0, kept | {_FP: _Value(_Kind.FRAME)})
            if holders := [number for number in kept if _may_be_context(kept[number])]:
                self._use.passed[callee] = min(*holders, self._use.passed.get(callee, _FP))
        elif isinstance(insn.ref, KernelRef):
            if _may_be_context(given.get(1)):  # it may be cast, and come back
                raise _OutOfSightError
        elif insn.imm == Helper.tail_call:
            raise _OutOfSightError
        elif insn.imm in (*_COPYING_HELPERS, *_STRING_HELPERS) and _may_be_context(given.get(3)):
            size = given.get(2, _MAYBE)
            if size.kind != _Kind.NUMBER or insn.imm in _STRING_HELPERS:
                raise _OutOfSightError
            return _read(given[3], 0, size.offset)
        return None


def _step(insn: Insn, state: _State) -> Read | None:
    """Apply an instruction other than a call."""
    kind, size = insn.opcode & op.CLASS_MASK, op.SIZES[insn.opcode & op.SIZE_MASK]
    if kind == op.LDX:
        base = state.get(insn.src)
        is_fill = base is not None and base.kind == _Kind.FRAME and size == 8
        _put(state, insn.dst, state.get(base.offset + insn.offset) if base and is_fill else None)
        return _read(base, insn.offset, size) if base and _may_be_context(base) else None
    if kind in (op.ST, op.STX):
        _store(insn, size, state)
    elif kind in (op.ALU, op.ALU64):
        _put(state, insn.dst, _computed(insn, state))
    elif kind == op.LD:
        _put(state, insn.dst, _Value(_Kind.CALLBACK) if isinstance(insn.ref, FunctionRef) else None)
    return None


def _store(insn: Insn, size: int, state: _State) -> None:
    base = state.get(insn.dst)
    value = state.get(insn.src) if insn.opcode & op.CLASS_MASK == op.STX else None
    is_atomic = insn.opcode & op.MODE_MASK == op.ATOMIC
    slot = base.offset + insn.offset if base and base.kind == _Kind.FRAME else 0
    is_spill = slot < 0 and size == 8 and not is_atomic
    if _may_be_context(base) or (_may_be_context(value) and not is_spill):
        raise _OutOfSightError
    if slot < 0:
        _put(state, slot & -8, value if is_spill else None)
    if is_atomic and insn.imm & op.FETCH:
        _put(state, 0 if insn.imm == op.CMPXCHG else insn.src, None)


def _computed(insn: Insn, state: _State) -> _Value | None:
    operation, wide = insn.opcode & op.OPERATION_MASK, insn.opcode & op.CLASS_MASK == op.ALU64
    by_register = insn.opcode & op.X and operation != op.END
    left = None if operation == op.MOV else state.get(insn.dst)
    right = state.get(insn.src) if by_register else _Value(_Kind.NUMBER, insn.imm)
    is_small = right is not None and right.kind == _Kind.NUMBER and 0 <= right.offset < 1 << 31
    if operation == op.MOV and not insn.offset and (wide or is_small):
        return right
    if wide and left and right:
        if operation in (op.ADD, op.SUB) and right.kind == _Kind.NUMBER and left != _MAYBE:
            step = right.offset if operation == op.ADD else -right.offset
            return left._replace(offset=left.offset + step)
        if operation == op.ADD and left.kind == _Kind.NUMBER and right != _MAYBE:
            return right._replace(offset=left.offset + right.offset)
    return _MAYBE if _may_be_context(left) or _may_be_context(right) else None


def _read(base: _Value, offset: int, size: int) -> Read:
    if base.kind != _Kind.CONTEXT:
        raise _OutOfSightError
    return Read(base.offset + offset, size)


def _lent_slots(arguments: Iterable[_Value], state: _State) -> list[int]:
    """The known slots that a callee can reach: all above a pointer that it gets, or finds there."""
    lowest = min((value.offset for value in arguments if value.kind == _Kind.FRAME), default=0)
    lent = []
    for slot in sorted((key for key in state if key < 0), reverse=True):
        if slot + 8 > lowest:
            lent.append(slot)
            if state[slot].kind == _Kind.FRAME:
                lowest = min(lowest, state[slot].offset)
    return lent


def _merged(one: _State, other: _State) -> _State:
    merged = {}
    for key in one.keys() | other.keys():
        if one.get(key) == other.get(key):
            merged[key] = one[key]
        elif _may_be_context(one.get(key)) or _may_be_context(other.get(key)):
            merged[key] = _MAYBE
    return merged


def _may_be_context(value: _Value | None) -> bool:
    return value is not None and value.kind in (_Kind.CONTEXT, _Kind.MAYBE_CONTEXT)


def _put(state: _State, key: int, value: _Value | None) -> None:
    if value is None:
        state.pop(key, None)
    else:
        state[key] = value
