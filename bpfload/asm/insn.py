"""One instruction, and a function made of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from bpfload.asm import opcodes as op
from bpfload.asm.refs import Label, Ref
from bpfload.tuples import NamedTuple

COLUMN_BITS = 10

Part = Literal[
    "guard", "prologue", "body", "probe", "drops", "calls", "owners", "cookie", "support",
    "meter", "timer", "moved",
]  # fmt: skip


class SourceLine(NamedTuple):
    file: str
    line: int
    column: int = 0
    text: str = ""

    @property
    def place(self) -> str:
        """Such as `open.c:12`."""
        return f"{self.file.rpartition('/')[2]}:{self.line}"

    @property
    def line_and_column(self) -> int:
        """In one word, as BTF's line info has them."""
        return self.line << COLUMN_BITS | self.column


class Insn(NamedTuple):
    """`imm` is a signed 32-bit number, except in a wide load, where it is unsigned and 64-bit."""

    opcode: int
    dst: int = 0
    src: int = 0
    offset: int = 0
    imm: int = 0
    ref: Ref | None = None
    labels: tuple[Label, ...] = ()
    source: SourceLine | None = None  # set on the first instruction of each statement
    why: str = ""  # the reason for a generated instruction, or what linking did to this one
    part: Part = "body"

    @property
    def slots(self) -> int:
        return 2 if self.opcode == op.LOAD_WIDE else 1

    @property
    def is_jump(self) -> bool:
        return self.opcode in JUMPS

    @property
    def is_call(self) -> bool:
        return self.opcode == op.JMP | op.CALL

    @property
    def helper(self) -> int | None:
        """The number of the helper that it calls, if it calls one."""
        return self.imm if self.is_call and not self.ref and not self.src else None

    @property
    def is_exit(self) -> bool:
        return self.opcode == op.JMP | op.EXIT


JUMPS = frozenset(
    opcode
    for opcode in range(256)
    if opcode & op.CLASS_MASK in (op.JMP, op.JMP32)
    and opcode & op.OPERATION_MASK not in (op.CALL, op.EXIT)
)


class Function(NamedTuple):
    name: str
    insns: tuple[Insn, ...]
    type_id: int = 0  # its FUNC in the object's BTF, or 0
    section: str = ""
    is_global: bool = False


def calls_helper(functions: Iterable[Function], *helpers: int) -> bool:
    return any(insn.helper in helpers for function in functions for insn in function.insns)
