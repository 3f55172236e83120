"""The instruction set (RFC 9669): each form's text, bits and meaning.

The assembler parses `syntax`, the disassembler prints it, and the interpreter runs `action` with
`compute`. A field that `syntax` does not name must have the value that it has in `bits`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from typing import Literal

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import signed
from bpfload.asm.insn import Insn
from bpfload.tuples import NamedTuple

Action = Literal[
    "arithmetic", "swap", "load_wide", "load", "load_packet", "store", "atomic",
    "branch", "goto", "may_goto", "call", "call_register", "exit", "cast",
]  # fmt: skip
Compute = Callable[[int, int], int]

# What a placeholder in `syntax` fills in.
FIELDS = {
    "dst": "dst", "src": "src", "kind": "src",
    "offset": "offset", "jump": "offset",
    "imm": "imm", "long_jump": "imm", "callee": "imm", "wide": "imm", "spaces": "imm",
}  # fmt: skip


class Form(NamedTuple):
    syntax: str
    bits: Insn
    action: Action
    width: int = 64  # in bits: of the operands, or of the memory
    compute: Compute = operator.or_
    signed: bool = False  # the operands, or the loaded value, are two's complement

    @property
    def placeholders(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.syntax)


def _divide(left: int, right: int) -> int:
    """Rounds towards zero, and gives 0 for a zero divisor."""
    if not right:
        return 0
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


def _remainder(left: int, right: int) -> int:
    return left - _divide(left, right) * right


def _second(left: int, right: int) -> int:
    return right


def _extender(bits: int) -> Compute:
    return lambda left, right: signed(right, bits)


def _swapped(value: int, bits: int) -> int:
    return int.from_bytes((value % (1 << bits)).to_bytes(bits // 8, "little"), "big")


def _arithmetic(r: str, kind: int, width: int) -> Iterator[Form]:
    rows: tuple[tuple[str, int, int, Compute], ...] = (
        ("=", op.MOV, 0, _second),
        ("+=", op.ADD, 0, operator.add),
        ("-=", op.SUB, 0, operator.sub),
        ("*=", op.MUL, 0, operator.mul),
        ("/=", op.DIV, 0, _divide),
        ("%=", op.MOD, 0, _remainder),
        ("s/=", op.DIV, 1, _divide),
        ("s%=", op.MOD, 1, _remainder),
        ("&=", op.AND, 0, operator.and_),
        ("|=", op.OR, 0, operator.or_),
        ("^=", op.XOR, 0, operator.xor),
        ("<<=", op.LSH, 0, lambda left, right: left << right % width),
        (">>=", op.RSH, 0, lambda left, right: left >> right % width),
        ("s>>=", op.ARSH, 0, lambda left, right: left >> right % width),
    )
    for sign, code, variant, compute in rows:
        for source, operand in ((op.K, "{imm}"), (op.X, r + "{src}")):
            bits = Insn(kind | code | source, offset=variant)
            syntax = f"{r}{{dst}} {sign} {operand}"
            yield Form(syntax, bits, "arithmetic", width, compute, sign.startswith("s"))
    negate = f"{r}{{dst}} = -{r}{{dst}}"
    yield Form(negate, Insn(kind | op.NEG), "arithmetic", width, lambda left, right: -left)
    for size in (8, 16, 32)[: 3 if width == 64 else 2]:
        bits = Insn(kind | op.MOV | op.X, offset=size)
        yield Form(f"{r}{{dst}} = (s{size}){r}{{src}}", bits, "arithmetic", width, _extender(size))


def _branches(r: str, kind: int, width: int) -> Iterator[Form]:
    rows: tuple[tuple[str, int, Compute], ...] = (
        ("==", op.JEQ, operator.eq), ("!=", op.JNE, operator.ne), ("&", op.JSET, operator.and_),
        (">", op.JGT, operator.gt), (">=", op.JGE, operator.ge),
        ("<", op.JLT, operator.lt), ("<=", op.JLE, operator.le),
        ("s>", op.JSGT, operator.gt), ("s>=", op.JSGE, operator.ge),
        ("s<", op.JSLT, operator.lt), ("s<=", op.JSLE, operator.le),
    )  # fmt: skip
    for sign, code, compute in rows:
        for source, operand in ((op.K, "{imm}"), (op.X, r + "{src}")):
            syntax = f"if {r}{{dst}} {sign} {operand} goto {{jump}}"
            yield Form(syntax, Insn(kind | code | source), "branch", width, compute, sign[0] == "s")


def _memory(width: int) -> Iterator[Form]:
    size, cast = op.SIZE_CODES[width // 8], f"*(u{width} *)"
    # LLVM takes either name for a register in a narrow access. The first is the one printed.
    for r in "r" if width == 64 else "rw":
        load = f"{r}{{dst}} = {cast}(r{{src}}{{offset}})"
        yield Form(load, Insn(op.LDX | op.MEM | size), "load", width)
        store = f"{cast}(r{{dst}}{{offset}}) = {r}{{src}}"
        yield Form(store, Insn(op.STX | op.MEM | size), "store", width)
    yield Form(f"{cast}(r{{dst}}{{offset}}) = {{imm}}", Insn(op.ST | op.MEM | size), "store", width)
    if width < 64:
        load = f"r{{dst}} = *(s{width} *)(r{{src}}{{offset}})"
        yield Form(load, Insn(op.LDX | op.MEMSX | size), "load", width, signed=True)
        for mode, index in (
            (op.ABS, "{imm}"), (op.IND, "r{src}"), (op.IND, "r{src} + {imm}")
        ):  # fmt: skip
            yield Form(f"r0 = {cast}skb[{index}]", Insn(op.LD | mode | size), "load_packet", width)


def _atomics(r: str, width: int, suffix: str) -> Iterator[Form]:
    opcode = op.STX | op.ATOMIC | op.SIZE_CODES[width // 8]
    place, value = "r{dst}{offset}", r + "{src}"
    rows: tuple[tuple[str, str, int, Compute], ...] = (
        ("add", "+=", op.ADD, operator.add),
        ("and", "&=", op.AND, operator.and_),
        ("or", "|=", op.OR, operator.or_),
        ("xor", "^=", op.XOR, operator.xor),
    )
    for name, sign, code, compute in rows:
        for spelling in dict.fromkeys((value, "r{src}")):
            plain = f"lock *(u{width} *)({place}) {sign} {spelling}"
            yield Form(plain, Insn(opcode, imm=code), "atomic", width, compute)
        fetch = f"{value} = atomic_fetch_{name}((u{width} *)({place}), {value})"
        yield Form(fetch, Insn(opcode, imm=code | op.FETCH), "atomic", width, compute)
    exchange = f"{value} = xchg{suffix}({place}, {value})"
    yield Form(exchange, Insn(opcode, imm=op.XCHG), "atomic", width, _second)
    compare = f"{r}0 = cmpxchg{suffix}({place}, {r}0, {value})"
    yield Form(compare, Insn(opcode, imm=op.CMPXCHG), "atomic", width, _second)


def _swaps() -> Iterator[Form]:
    for name, opcode in (("le", op.ALU | op.K), ("be", op.ALU | op.X), ("bswap", op.ALU64)):
        for width in (16, 32, 64):
            bits = Insn(opcode | op.END, imm=width)
            yield Form(f"r{{dst}} = {name}{width} r{{dst}}", bits, "swap", width, _swapped)


FORMS = (
    *_arithmetic("r", op.ALU64, 64),
    *_arithmetic("w", op.ALU, 32),
    *_swaps(),
    *(form for width in (8, 16, 32, 64) for form in _memory(width)),
    *_atomics("r", 64, "_64"),
    *_atomics("w", 32, "32_32"),
    *_branches("r", op.JMP, 64),
    *_branches("w", op.JMP32, 32),
    Form("r{dst} = {wide} ll", Insn(op.LOAD_WIDE), "load_wide"),
    Form("ld_pseudo r{dst}, {kind}, {wide}", Insn(op.LOAD_WIDE), "load_wide"),
    Form("goto {jump}", Insn(op.JMP | op.JA), "goto"),
    Form("gotol {long_jump}", Insn(op.JUMP_LONG), "goto"),
    Form("may_goto {jump}", Insn(op.JMP | op.JCOND), "may_goto"),
    Form("call {callee}", Insn(op.JMP | op.CALL), "call"),
    # LLVM can only name these two callees, so the numeric spellings are the kernel's.
    Form("call pc{long_jump}", Insn(op.JMP | op.CALL, src=op.PSEUDO_CALL), "call"),
    Form("call kfunc {imm},{offset}", Insn(op.JMP | op.CALL, src=op.PSEUDO_KFUNC_CALL), "call"),
    Form("callx r{dst}", Insn(op.JMP | op.CALL | op.X), "call_register"),
    Form("exit", Insn(op.JMP | op.EXIT), "exit"),
    Form(
        "r{dst} = addr_space_cast(r{src}, {spaces})",
        Insn(op.ALU64 | op.MOV | op.X, offset=1),
        "cast",
    ),
)

_BY_OPCODE: dict[int, list[tuple[Form, list[int]]]] = {}
for _form in FORMS:
    _free = {FIELDS[name] for name in _form.placeholders}
    _fixed = [index for index in range(1, 5) if Insn._fields[index] not in _free]
    _BY_OPCODE.setdefault(_form.bits.opcode, []).append((_form, _fixed))


def form_of(insn: Insn) -> Form | None:
    """None if the bits are not an instruction."""
    if insn.dst > 10 or insn.src > 10:
        return None
    for form, fixed in _BY_OPCODE.get(insn.opcode, ()):
        if all(insn[index] == form.bits[index] for index in fixed):
            return form
    return None
