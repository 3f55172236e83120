"""The code generator: compiles the IR's statements to BPF, with a reason on every instruction.

A value is computed in r0 to r5. One that must outlive a helper call waits on the stack. No
instruction is newer than Linux 5.5.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeGuard, cast

from bpfload.asm import opcodes as op
from bpfload.asm.builder import (
    FP,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    U64,
    Address,
    Listing,
    Register,
    Width,
)
from bpfload.asm.insn import Insn, Part, SourceLine
from bpfload.asm.refs import PYTHON_STACK, WALKER_STACK_SIZE, Label
from bpfload.formats.abi.arch import Arch
from bpfload.lang import flow, ir, lowering, reasons
from bpfload.lang.frame import SCRATCH, FrameAllocator, FrameFull
from bpfload.lang.ir import Binary, Const, Local, Statement, Statements, Value
from bpfload.lang.reasons import named
from bpfload.tuples import NamedTuple

_ARGUMENTS = (R1, R2, R3, R4, R5)
_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "&": "and_", "|": "or_",
    "^": "xor", "<<": "lsh", ">>": "rsh", "s>>": "arsh",
}  # fmt: skip
_AS_SHIFTS = {"*": "<<", "/": ">>"}  # by a power of two
# For each comparison, the jump that is taken if it holds, and its opposite.
_JUMPS = {
    "==": ("jeq", "!="), "!=": ("jne", "=="),
    "<": ("jlt", ">="), "<=": ("jle", ">"), ">": ("jgt", "<="), ">=": ("jge", "<"),
    "s<": ("jslt", "s>="), "s<=": ("jsle", "s>"), "s>": ("jsgt", "s<="), "s>=": ("jsge", "s<"),
}  # fmt: skip


class Code(NamedTuple):
    listing: Listing  # it falls through at its end, unless it returns
    stack: int  # the bytes below the frame pointer that it reaches
    arities: flow.Arities


def generate(
    statements: Sequence[Statement],
    arch: Arch,
    *,
    part: Part = "body",
    may_sleep: bool = False,
    bound: Mapping[Local, Register] | None = None,
    reserved: int = 0,
    no_scratch: Statements | None = None,
) -> Code:
    """Compile statements that start with ctx in r1. They may change every register but `bound`.

    may_sleep   the program is sleepable, so a read may wait for a page
    bound       locals that are in r6 to r9 already, and stay there; ctx may be one
    reserved    bytes at the top of the stack to leave alone
    no_scratch  lets large buffers lie in lowering.SCRATCH_MAP, and runs if none of that is free
    """

    def compiled(body: Statements) -> Code:
        return _Generator(arch, part, may_sleep, body, bound or {}, reserved).code

    try:
        return compiled(tuple(statements))
    except FrameFull:
        if no_scratch is None:
            raise
        return compiled(lowering.with_scratch(tuple(statements), no_scratch))


class _ReachableListing(Listing):
    """Leaves out the instructions that no path reaches, as the verifier refuses those."""

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._is_reached = True
        self._targets: set[Label] = set()
        self.line: SourceLine | None = None  # that of the next instruction, if it starts one

    def emit(self, insn: Insn, why: str = "") -> None:
        if self._is_reached:
            super().emit(insn._replace(source=self.line) if self.line else insn, why)
            self.line = None
            if isinstance(insn.ref, Label):
                self._targets.add(insn.ref)
            self._is_reached = insn.opcode not in (op.JMP | op.JA, op.JMP | op.EXIT)

    def place(self, label: Label) -> None:
        if label not in self._targets:
            return
        last = self._insns[-1]
        if last.opcode == op.JMP | op.JA and last.ref is label:
            self._pending += self._insns.pop().labels
        super().place(label)
        self._is_reached = True

    def mark(self, kind: type[Insn], index: int = -1) -> None:
        """Tell `tidying` what an instruction is, unless it has been left out."""
        if self._is_reached:
            self._insns[index] = kind(*self._insns[index])

    def place_loop(self, label: Label) -> None:
        if self._is_reached:
            super().place(label)


class _Generator:
    def __init__(
        self,
        arch: Arch,
        part: Part,
        may_sleep: bool,
        body: Statements,
        bound: Mapping[Local, Register],
        reserved: int,
    ) -> None:
        self._arch, self._may_sleep, self._a = arch, may_sleep, _ReachableListing(part)
        self._what, self._arities = "", dict[int, int]()
        self._blocks: dict[str, Label] = {}
        self._failure: tuple[Label, Label] | None = None  # where no value leads; unreadable memory
        if ir.CONTEXT not in bound:
            moves = lowering.calls_helper(body) and lowering.uses_context(body)
            if moves:
                self._a.mov(R6, R1, why="keep ctx, as calls clobber r1")
            bound = {**bound, ir.CONTEXT: R6 if moves else R1}
        self._frame = FrameAllocator(bound, (R7, R8, R9, R6), reserved)
        if any(isinstance(n, ir.HelperCall) and n.helper == PYTHON_STACK for n in ir.nodes(body)):
            self._frame.for_callee = WALKER_STACK_SIZE
        self._spare = [r for r in (R0, R2, R4, R5, R1, R3) if r not in bound.values()]
        self._statements(body)
        self.code = Code(self._a, self._frame.deepest, self._arities)

    def _statements(self, statements: Statements) -> None:
        with self._frame.scope():
            for statement in statements:
                self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        a, outer = self._a, self._what
        self._what = getattr(statement, "what", "") or outer
        match statement:
            case ir.Assign(local, value):
                self._what = _within(outer, local.name)
                self._assign(local, value)
            case ir.AtLine(source):
                a.line = source
            case ir.Allot(buffer):
                self._frame.allot(buffer)
            case ir.Store(to, size, source) if isinstance(source, Value):
                self._store(to, min(size, 8), source)
            case ir.Store() | ir.Clear():
                self._statements(lowering.writing(statement, self._arch, self._may_sleep))
            case ir.AtomicAdd(to, value, _, is_barrier):
                operation = op.ADD | op.FETCH if is_barrier else op.ADD
                action = f"{reasons.operation('+', value)} in one step, as other CPUs may add too"
                self._atomic(operation, to, value, action)
            case ir.Tally(counter, report):
                self._what = f'the count of "{report}"'
                a.mov(R3, 1, why=self._why("this run makes one more"))
                a.mark(flow.RareStart)
                a.load_wide(R0, counter.ref, why=self._why("point to it"))
                a.atomic_add(U64, R0[0], R3, why=self._why("add 1 in one step"))
            case ir.CompareExchange(to, seen, value):
                self._value(seen, R0)
                with self._holding(R0):
                    self._atomic(op.CMPXCHG, to, value, "replace it, unless another CPU just has")
                home, why = self._frame.locals[seen], self._why("keep what it was")
                if isinstance(home, int):
                    self._set_aside(home, R0, why)
                else:
                    a.mov(home, R0, why=why)
            case ir.HelperCall(_, name):
                self._what = _within(outer, name)
                self._value(statement, R0)
            case ir.If():
                self._if(statement, outer)
            case ir.Require(condition, failure):
                self._require(condition, failure, R0)
            case ir.Try():
                self._try(statement)
            case ir.Block(name, body):
                around, self._blocks = self._blocks, {**self._blocks, name: Label("done")}
                self._statements(body)
                a.place(self._blocks[name])
                self._blocks = around
            case ir.Leave(name):
                a.goto(self._blocks[name], why=f"skip the rest of {name}")
            case ir.Repeat(counter, times, body):
                again = Label("again")
                self._what = counter.name
                self._assign(counter, Const(0))
                self._what = outer
                a.place_loop(again)
                self._statements(body)
                self._what = counter.name
                self._assign(counter, ir.binary("+", counter, 1))
                self._jump(
                    Binary("<", counter, Const(times)),
                    again,
                    R0,
                    f"go round again while it is less than {times}",
                )
            case ir.Return(value, what):
                self._what = "the result"
                self._value(value, R0)
                a.exit(why=f"return {what}")
            case ir.Pass(values, names):
                self._arguments(values, names, ["it"] * len(values))
        self._what = outer

    def _if(self, statement: ir.If, outer: str) -> None:
        a, (condition, _, first, second, claim) = self._a, statement

        def jump(if_it_holds: bool, target: Label) -> None:
            why = claim and f"jump {'if' if if_it_holds else 'unless'} {claim}"
            self._jump((_comparison if if_it_holds else _opposite)(condition), target, R0, why)

        for if_it_holds, case, other_case in ((True, first, second), (False, second, first)):
            if len(case) == 1 and isinstance(case[0], ir.Leave):
                jump(if_it_holds, self._blocks[case[0].name])
                self._what = outer
                self._statements(other_case)
                return
        # A rare case comes second, so that only a jump leads to it.
        is_swapped = _is_rare(first) or (not first and not _is_rare(second))
        first, second = (second, first) if is_swapped else (first, second)
        other, end = Label("mishap" if _is_rare(second) else "otherwise"), Label("end_if")
        jump(is_swapped, other)
        skip, self._what = self._why("skip the other case"), outer
        self._statements(first)
        a.goto(end, why=skip)
        a.place(other)
        self._statements(second)
        a.place(end)

    def _atomic(self, operation: int, to: Value, value: Value, action: str) -> None:
        self._value(value, R3, "the amount" if operation != op.CMPXCHG else "")
        with self._holding(R3):
            base, offset = self._address(to, self._spare[0])
        insn = Insn(op.STX | op.ATOMIC | op.SIZE_CODES[8], base, R3.number, offset, operation)
        self._a.emit(insn, self._why(action))

    def _try(self, statement: ir.Try) -> None:
        a, around, end, missing = self._a, self._failure, Label("end_try"), Label("missing")
        unreadable = missing if statement.unreadable is None else Label("unreadable")
        self._failure = missing, unreadable
        self._statements(statement.body)
        self._failure = around
        handlers = {unreadable: statement.unreadable or (), missing: statement.missing}
        for label, handler in handlers.items():
            a.goto(end, why="skip the code for a missing value")
            a.place(label)
            self._statements(handler)
        a.place(end)

    def _assign(self, local: Local, value: Value) -> None:
        home = self._frame.home(local)
        if isinstance(home, int):
            # From a register, as older verifiers forget a constant that is stored directly.
            self._set_aside(home, self._anywhere(value, R3), self._why("keep it"))
        elif _is_update(local, value) or not (ir.can_fail(value) or lowering.uses(value, local)):
            self._value(value, home)
        else:
            self._a.mov(home, self._anywhere(value, R3), why=self._why("keep it"))

    def _set_aside(self, offset: int, register: Register, why: str) -> None:
        self._a.store(U64, FP[offset], register, why=why)
        self._a.mark(flow.StackMove)

    def _take_back(self, register: Register, offset: int, why: str) -> None:
        self._a.load(U64, register, FP[offset], why=why)
        self._a.mark(flow.StackMove)

    def _store(self, to: Value, size: int, value: Value) -> None:
        parts = lowering.aligned_parts(ir.base_and_offset(to)[1], size)
        stored: Register | int = R3
        if len(parts) > 1:
            self._value(value, R3)
        else:
            stored = value.value if _is_immediate(value) else self._anywhere(value, R3)
        with self._holding(R0 if stored is R0 else R3):
            place = self._address(to, self._spare[0])
        for at, width in parts:
            into = place._replace(offset=place.offset + at)
            part = self._name(value) if len(parts) == 1 else reasons.amount_of_bytes(width)
            self._a.store(Width(width), into, stored, why=self._why(f"store {part}"))
            if at + width < size:
                self._a.rsh(R3, 8 * width, why=self._why("move on to its next bytes"))

    def _value(self, value: Value, dst: Register, role: str = "") -> None:
        """Leave a value in `dst`. Unless it calls a helper, only spare registers change.

        `role` says what it is for, such as "the key".
        """
        a = self._a

        def why() -> str:
            name = self._name(value)
            if role in ("", "it"):
                return self._why(f"{'pass' if role else 'take'} {name}")
            return self._why(f"take {name} as {role}")

        match value:
            case Const():
                a.mov(dst, value.value, why=why())
            case ir.Reg(name):
                saved = self._address(ir.binary("+", ir.CONTEXT, self._arch.pt_regs[name]), dst)
                a.load(U64, dst, saved, why=self._why(f"load {value}, as the probe saved it"))
            case Local():
                home = self._frame.locals[value]
                if isinstance(home, int):
                    self._take_back(dst, home, why())
                elif home is not dst:
                    a.mov(dst, home, why=why())
            case ir.RecordAddress(context):
                self._value(context, dst)
                a.neg(dst, why=self._why("negate ctx, so that the verifier takes it for a number"))
                a.neg(dst, why=self._why("negate it back to the address of the record"))
            case _ if isinstance(ir.base_and_offset(value)[0], ir.Buffer):
                self._point(value, dst, role)
            case ir.MapAddress(ref):
                action = f"take {ref[0]} as {role}" if role else f"point to {value}"
                a.load_wide(dst, ref, why=self._why(action))
            case ir.HelperCall():
                self._call(value)
                if dst is not R0:
                    a.mov(dst, R0, why=self._why("keep the helper's result"))
            case ir.Load():
                self._value(lowering.loading(value, self._may_sleep), dst)
            case ir.DirectLoad(address, size):
                place = self._address(address, dst)
                a.load(Width(size), dst, place, why=self._why(f"load {self._name(value)}"))
            case ir.Extend(inner, bits, signed):
                self._value(inner, dst)
                if signed or not (isinstance(inner, ir.DirectLoad) and 8 * inner.size <= bits):
                    self._extend(dst, bits, signed)
            case Binary():
                self._binary(value, dst)
            case ir.Choice():
                self._choice(value, dst)
            case ir.Unknown():
                a.goto(self._exit(value), why=self._why(f"give up, as {value.absent.detail}"))
            case ir.Computed(statements, result):
                with self._frame.scope():
                    for statement in statements:
                        self._statement(statement)
                    self._value(result, dst)
            case _:
                raise TypeError(f"{value!r} has no code of its own")

    def _point(self, pointer: Value, dst: Register, role: str) -> None:
        buffer, within = ir.base_and_offset(pointer)
        base, offset = ir.base_and_offset(self._frame.address(cast(ir.Buffer, buffer), within))
        area = SCRATCH.name if base is SCRATCH else "the top of the stack"
        what = role or self._name(buffer)
        home, why = self._frame.locals[cast(Local, base)], f"start at {area}, to point to {what}"
        if isinstance(home, int):
            self._take_back(dst, home, self._why(why))
        else:
            self._a.mov(dst, home, why=self._why(why))
        if offset:
            self._a.add(dst, offset, why=self._why(f"point to {what}"))

    def _call(self, call: ir.HelperCall) -> None:
        helper, name, arguments = call
        action, roles = reasons.HELPERS.get(helper, (f"call the helper for {name}", ()))
        roles = roles or tuple(f"argument {number}" for number in range(1, 6))
        self._arguments(arguments, [self._what or name] * len(arguments), roles)
        self._arities[helper] = max(len(arguments), self._arities.get(helper, 0))
        self._a.call(helper, why=f"{self._what or name}: {action}")

    def _choice(self, choice: ir.Choice, dst: Register) -> None:
        a, (condition, then, otherwise) = self._a, choice
        if isinstance(otherwise, ir.Unknown):
            self._require(condition, otherwise, dst)
            self._value(then, dst)
            return
        other, chosen = Label("otherwise"), Label("chosen")
        self._jump(_opposite(condition), other, dst)
        self._value(then, dst)
        a.goto(chosen, why=self._why("skip the other case"))
        a.place(other)
        self._value(otherwise, dst)
        a.place(chosen)

    def _require(self, condition: Value, failure: ir.Unknown, dst: Register) -> None:
        self._jump(
            _opposite(condition),
            self._exit(failure),
            dst,
            f"give up here if {failure.absent.detail}",
        )

    def _jump(self, condition: Binary, target: Label, dst: Register = R0, why: str = "") -> None:
        """Jump to `target` if a comparison holds. It is computed in `dst`."""
        symbol, left, right = condition
        operand: Register | int
        if _is_status(left) and right == Const(0) and symbol in ("==", "!="):
            register, operand = Register(self._anywhere(left.value, dst).number, wide=False), 0
        elif _is_immediate(right):
            register, operand = self._anywhere(left, dst), right.value
        else:
            register, operand = dst, self._pair(left, right, dst)
        why = why or f"jump if {reasons.comparison(symbol, self._name(left), right)}"
        getattr(self._a, _JUMPS[symbol][0])(register, operand, target, why=self._why(why))

    def _binary(self, node: Binary, dst: Register) -> None:
        a, (symbol, left, right) = self._a, node
        if symbol in _JUMPS:
            self._choice(ir.Choice(node, Const(1), Const(0)), dst)
            return
        if symbol == "min":
            fits, most = Label("fits"), cast(Const, right).value
            self._value(left, dst)
            a.jle(dst, most, fits, why=self._why(f"it may be at most {most}"))
            a.mov(dst, most, why=self._why(f"cut it to {most}"))
            a.place(fits)
            return
        if symbol in ("s/", "s%"):
            self._value(lowering.signed_division(node), dst)
            return
        if symbol == "-" and left == Const(0):
            self._value(right, dst)
            a.neg(dst, why=self._why("negate it"))
            return
        operand: Register | int
        if _is_immediate(right) and not ir.may_divide_by_zero(node):
            self._value(left, dst)
            operand = right.value
        else:
            operand = self._pair(left, right, dst)
        if isinstance(operand, Register) and ir.may_divide_by_zero(node):
            a.jeq(operand, 0, self._exit(ir.Unknown()), why=self._why("give up on a divisor of 0"))
        if isinstance(operand, Register) and symbol in ir.SHIFTS and not _is_below_64(right):
            within, shift = Label("within"), getattr(a, _ARITHMETIC[symbol])
            a.jlt(operand, 64, within, why=self._why("BPF would wrap a shift by 64 or more"))
            shift(dst, 63, why=self._why("shift out all bits but one"))
            a.mov(operand, 1, why=self._why("one bit remains to be shifted out"))
            a.place(within)
        why = self._why(reasons.operation(symbol, right))
        if (
            symbol in _AS_SHIFTS
            and isinstance(operand, int)
            and operand > 0 == operand & operand - 1
        ):
            symbol, operand = _AS_SHIFTS[symbol], operand.bit_length() - 1
        getattr(a, _ARITHMETIC[symbol])(dst, operand, why=why)

    def _pair(self, left: Value, right: Value, dst: Register) -> Register:
        """Leave `left` in `dst`, and `right` in the spare register that is returned."""
        self._value(left, dst)
        other, *more = (register for register in self._spare if register is not dst)
        if _is_leaf(right) or (more and not lowering.clobbers(right)):
            with self._holding(dst):
                self._value(right, other)
            return other
        with self._frame.scope():
            slot = self._frame.push(8)
            self._set_aside(slot, dst, self._why("set the left operand aside"))
            self._value(right, dst)
            self._a.mov(other, dst, why=self._why("make way for the left operand"))
            self._take_back(dst, slot, self._why("take the left operand back"))
        return other

    def _arguments(
        self, values: Sequence[Value], subjects: Sequence[str], roles: Sequence[str]
    ) -> None:
        """Fill r1 and up. Those that clobber registers go first, and all but one of them wait."""
        outer, pending = self._what, list(zip(_ARGUMENTS, values, subjects, roles, strict=False))
        early = [row for row in pending if lowering.clobbers(row[1])]
        pending = early[-1:] + [row for row in reversed(pending) if row not in early]
        spare = self._spare
        with self._frame.scope():
            for register, value, self._what, role in early[:-1]:
                local = Local(f"the value for {register}")
                self._assign(local, value)
                pending.append((register, local, self._what, role))
            for register, value, self._what, role in pending:
                self._value(value, register, role)
                self._spare = [other for other in self._spare if other is not register]
        self._what, self._spare = outer, spare

    def _anywhere(self, value: Value, dst: Register) -> Register:
        """Return a register that holds the value, and is only to be read. It may be `dst`."""
        home = self._frame.locals[value] if isinstance(value, Local) else None
        if isinstance(home, Register):
            return home
        dst = R0 if isinstance(value, ir.HelperCall) else dst
        self._value(value, dst)
        return dst

    def _address(self, pointer: Value, dst: Register) -> Address:
        base, offset = ir.base_and_offset(pointer)
        if isinstance(base, ir.Buffer):
            return self._address(self._frame.address(base, offset), dst)
        return self._anywhere(base, dst)[offset]

    def _extend(self, dst: Register, bits: int, signed: bool) -> None:
        a = self._a
        if bits in (8, 16, 32) and not signed:
            a.extend(Width(bits // 8), dst, why=self._why(f"keep its low {bits} bits"))
        elif bits < 64:
            a.lsh(dst, 64 - bits, why=self._why(f"move its {bits} bits to the top"))
            shift, fill = (a.arsh, "its sign") if signed else (a.rsh, "zeros")
            shift(dst, 64 - bits, why=self._why(f"move them back down, filling with {fill}"))

    @contextmanager
    def _holding(self, register: Register) -> Iterator[None]:
        spare, self._spare = self._spare, [other for other in self._spare if other is not register]
        yield
        self._spare = spare

    def _exit(self, unknown: ir.Unknown) -> Label:
        if self._failure is None:
            raise TypeError(f"{self._what} can fail, and no Try is around it")
        return self._failure[unknown == lowering.UNREADABLE]

    def _why(self, action: str) -> str:
        return f"{self._what}: {action}" if self._what else action

    def _name(self, value: Value) -> str:
        name = named(value)
        return "it" if name == self._what or self._what.endswith(f", {name}") else name


def _within(subject: str, part: str) -> str:
    return part if subject in part else subject if part in subject else f"{subject}, {part}"


def _comparison(condition: Value) -> Binary:
    if isinstance(condition, Binary) and condition.operator in _JUMPS:
        return condition
    return Binary("!=", condition, Const(0))


def _opposite(condition: Value) -> Binary:
    comparison = _comparison(condition)
    return comparison._replace(operator=_JUMPS[comparison.operator][1])


def _is_rare(case: Statements) -> bool:
    return bool(case) and isinstance(case[0], ir.Tally)


def _is_immediate(value: Value) -> TypeGuard[Const]:
    return isinstance(value, Const) and -(1 << 31) <= value.value < 1 << 31


def _is_leaf(value: Value) -> bool:
    return isinstance(value, Const | ir.Reg | Local | ir.Buffer | ir.MapAddress)


def _is_update(local: Local, value: Value) -> bool:
    """Whether it is `local OP leaf`, which one instruction does in place."""
    if not isinstance(value, Binary) or value.operator not in ("+", "-", "&", "|", "^"):
        return False
    return value.left is local and _is_leaf(value.right)


def _is_status(value: Value) -> TypeGuard[ir.Extend]:
    """Whether it is a helper's `int`, of whose register only the lower half counts."""
    is_half = isinstance(value, ir.Extend) and value.bits == 32
    return is_half and isinstance(cast(ir.Extend, value).value, ir.HelperCall)


def _is_below_64(count: Value) -> bool:
    if isinstance(count, Binary) and count.operator == "&" and isinstance(count.right, Const):
        return 0 <= count.right.value < 64
    return isinstance(count, Local) and count.is_below_64
