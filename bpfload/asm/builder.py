"""Writes instructions in a form that reads like a listing.

a, done = Listing(), Label("done")
a.load(U32, R0, R1[8],  why="the field at offset 8")
a.jne(R0, 0, done)
a.mov(W0, 1)
a.place(done)
a.exit()
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import ByteOrder, encode, lay_out, signed
from bpfload.asm.insn import Function, Insn, Part
from bpfload.asm.refs import ExternRef, FunctionRef, KernelRef, Label, MapRef, MapValueRef
from bpfload.errors import UsageError
from bpfload.tuples import NamedTuple


class Register:
    """`R1` is all 64 bits, `W1` the low 32, and `R1[8]` the memory at r1 + 8."""

    __slots__ = ("number", "wide")

    def __init__(self, number: int, wide: bool = True) -> None:
        self.number, self.wide = number, wide

    def __getitem__(self, offset: int) -> Address:
        if signed(offset, 16) != offset:
            raise UsageError(f"offset {offset} does not fit in 16 bits", remedy="add it first")
        return Address(self.number, offset)

    def __repr__(self) -> str:
        return f"{'r' if self.wide else 'w'}{self.number}"


class Address(NamedTuple):
    base: int
    offset: int


class Width(NamedTuple):
    size: int
    signed: bool = False


R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, FP = (Register(n) for n in range(11))
W0, W1, W2, W3, W4, W5, W6, W7, W8, W9 = (Register(n, wide=False) for n in range(10))
U8, U16, U32, U64 = (Width(size) for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (Width(size, signed=True) for size in (1, 2, 4, 8))


class _Arithmetic(Protocol):
    def __call__(self, dst: Register, operand: Register | int, /, *, why: str = "") -> None: ...


class _Branch(Protocol):
    def __call__(
        self, left: Register, right: Register | int, target: Label, /, *, why: str = ""
    ) -> None: ...


class _ArithmeticMethod:
    def __init__(self, operation: int, variant: int = 0) -> None:
        self._operation, self._variant = operation, variant

    def __get__(self, listing: Listing, owner: object = None) -> _Arithmetic:
        def emit(dst: Register, operand: Register | int, /, *, why: str = "") -> None:
            source, src, imm = _operand(dst, operand)
            opcode = (op.ALU64 if dst.wide else op.ALU) | self._operation | source
            listing.emit(Insn(opcode, dst.number, src, self._variant, imm), why)

        return emit


class _BranchMethod:
    def __init__(self, operation: int) -> None:
        self._operation = operation

    def __get__(self, listing: Listing, owner: object = None) -> _Branch:
        def emit(left: Register, right: Register | int, target: Label, /, *, why: str = "") -> None:
            source, src, imm = _operand(left, right)
            opcode = (op.JMP if left.wide else op.JMP32) | self._operation | source
            listing.emit(Insn(opcode, left.number, src, 0, imm, target), why)

        return emit


class Listing:
    """Instructions under construction. Every method takes `why`, which `explain` shows."""

    def __init__(self, part: Part = "body") -> None:
        self._part: Part = part
        self._insns: list[Insn] = []
        self._pending: tuple[Label, ...] = ()

    add, sub, mul = (_ArithmeticMethod(code) for code in (op.ADD, op.SUB, op.MUL))
    div, mod = _ArithmeticMethod(op.DIV), _ArithmeticMethod(op.MOD)
    sdiv, smod = _ArithmeticMethod(op.DIV, 1), _ArithmeticMethod(op.MOD, 1)  # Linux 6.6
    and_, or_, xor = (_ArithmeticMethod(code) for code in (op.AND, op.OR, op.XOR))
    lsh, rsh, arsh = (_ArithmeticMethod(code) for code in (op.LSH, op.RSH, op.ARSH))
    _mov = _ArithmeticMethod(op.MOV)

    jeq, jne, jset = (_BranchMethod(code) for code in (op.JEQ, op.JNE, op.JSET))
    jgt, jge, jlt, jle = (_BranchMethod(code) for code in (op.JGT, op.JGE, op.JLT, op.JLE))
    jsgt, jsge = _BranchMethod(op.JSGT), _BranchMethod(op.JSGE)
    jslt, jsle = _BranchMethod(op.JSLT), _BranchMethod(op.JSLE)

    def mov(self, dst: Register, value: Register | int, *, why: str = "") -> None:
        """Copy a register or any constant: one beyond 32 bits becomes a wide load."""
        if isinstance(value, int) and dst.wide and not _fits_wide_operand(value):
            self.load_wide(dst, value, why=why)
        else:
            self._mov(dst, value, why=why)

    def address_of(self, dst: Register, place: Address, *, what: str) -> None:
        """Put the address of `place` in `dst`. The reasons say that it is `what`."""
        base = "the top of the stack" if place.base == FP.number else f"r{place.base}"
        self.mov(dst, Register(place.base), why=f"start at {base}, to point to {what}")
        self.add(dst, place.offset, why=f"point to {what}")

    def neg(self, dst: Register, *, why: str = "") -> None:
        self.emit(Insn((op.ALU64 if dst.wide else op.ALU) | op.NEG, dst.number), why)

    def extend(self, width: Width, dst: Register, *, why: str = "") -> None:
        """Keep the low bytes of `dst`, and fill the rest with their sign or zero, on any kernel."""
        whole, spare = Register(dst.number), 64 - 8 * width.size
        if spare and width.signed:
            self.lsh(whole, spare, why=why)
            self.arsh(whole, spare, why="shift back down, copying the sign bit")
        elif width.size == 4:
            low = Register(dst.number, wide=False)
            self.mov(low, low, why=why)
        elif spare:
            self.and_(whole, (1 << 8 * width.size) - 1, why=why)

    def load(self, width: Width, dst: Register, source: Address, *, why: str = "") -> None:
        """A signed width loads and then extends, as sign-extending loads need Linux 6.6."""
        opcode = op.LDX | op.MEM | op.SIZE_CODES[width.size]
        self.emit(Insn(opcode, dst.number, source.base, source.offset), why)
        if width.signed:
            self.extend(width, dst, why="move the sign bit to the top")

    def store(self, width: Width, dst: Address, value: Register | int, *, why: str = "") -> None:
        source, src, imm = _operand(R0 if width.size == 8 else W0, value)
        opcode = (op.STX if source == op.X else op.ST) | op.MEM | op.SIZE_CODES[width.size]
        self.emit(Insn(opcode, dst.base, src, dst.offset, imm), why)

    def atomic_add(self, width: Width, dst: Address, value: Register, *, why: str = "") -> None:
        opcode = op.STX | op.ATOMIC | op.SIZE_CODES[width.size]
        self.emit(Insn(opcode, dst.base, value.number, dst.offset, op.ADD), why)

    def load_wide(
        self,
        dst: Register,
        value: int | MapRef | MapValueRef | FunctionRef | ExternRef | KernelRef,
        *,
        why: str = "",
    ) -> None:
        """Load a 64-bit constant, or the address of a map, a variable or a function."""
        if not isinstance(value, int):
            self.emit(Insn(op.LOAD_WIDE, dst.number, ref=value), why)
        elif -(1 << 63) <= value < 1 << 64:
            self.emit(Insn(op.LOAD_WIDE, dst.number, imm=value % (1 << 64)), why)
        else:
            raise UsageError(f"{value} does not fit in 64 bits")

    def call(self, callee: int | FunctionRef | ExternRef | KernelRef, *, why: str = "") -> None:
        """Call a helper by its number, a BPF function or a kfunc."""
        if isinstance(callee, int):
            self.emit(Insn(op.JMP | op.CALL, imm=int(callee)), why)
        else:
            self.emit(Insn(op.JMP | op.CALL, ref=callee), why)

    def goto(self, target: Label, *, why: str = "") -> None:
        self.emit(Insn(op.JMP | op.JA, ref=target), why)

    def exit(self, *, why: str = "") -> None:
        self.emit(Insn(op.JMP | op.EXIT), why)

    def place(self, label: Label) -> None:
        """Make `label` mean the next instruction, which `include` may supply later."""
        self._pending += (label,)

    def emit(self, insn: Insn, why: str = "") -> None:
        """Append any instruction."""
        labels, self._pending = self._pending + insn.labels, ()
        self._insns.append(insn._replace(labels=labels, why=why or insn.why, part=self._part))

    def include(self, code: Listing | Iterable[Insn]) -> None:
        """Append finished code, which keeps its own reasons and parts."""
        insns = list(code)
        if insns and self._pending:
            insns[0] = insns[0]._replace(labels=self._pending + insns[0].labels)
            self._pending = ()
        self._insns += insns
        if isinstance(code, Listing):
            self._pending += code._pending

    def function(self, name: str = "main") -> Function:
        return Function(name, tuple(self._insns))

    def to_bytes(self, byte_order: ByteOrder = "little") -> bytes:
        return encode(lay_out([self.function()]), byte_order)

    def __str__(self) -> str:
        """The listing in LLVM's syntax, with each reason as a comment."""
        from bpfload.asm.printer import format_code

        return format_code(self._insns, self._pending)

    def __iter__(self) -> Iterator[Insn]:
        return iter(self._insns)

    def __len__(self) -> int:
        return len(self._insns)


def expanded(function: Function, expand: Callable[[int, Insn], Listing | None]) -> Function:
    """The function with code in place of each instruction for which `expand` gives some.

    `expand` gets each instruction with its index, and may include it in that code.
    Jumps to the instruction, and its source line, go to the start of the code.
    """
    a = Listing()
    for index, insn in enumerate(function.insns):
        is_marked = insn.labels or insn.source
        code = expand(index, insn._replace(labels=(), source=None) if is_marked else insn)
        if code:
            first = code._insns[0]
            code._insns[0] = first._replace(labels=insn.labels + first.labels, source=insn.source)
        a.include(code or [insn])
    return function._replace(insns=tuple(a))


def _fits_wide_operand(value: int) -> bool:
    return -(1 << 31) <= value < 1 << 31 or (1 << 64) - (1 << 31) <= value < 1 << 64


def _operand(dst: Register, operand: Register | int) -> tuple[int, int, int]:
    """The source bit, the src register and the immediate."""
    if isinstance(operand, Register):
        return op.X, operand.number, 0
    # A 64-bit operation extends its immediate by sign, so 0xffffffff would turn into -1.
    if not (_fits_wide_operand(operand) if dst.wide else -(1 << 31) <= operand < 1 << 32):
        raise UsageError(
            f"{operand:#x} does not fit in an immediate",
            "an immediate has 32 bits, and a 64-bit operation extends its sign",
            "mov it into a register first",
        )
    return op.K, 0, signed(operand, 32)
