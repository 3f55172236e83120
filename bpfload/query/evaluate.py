"""Compiles an expression to BPF. Its variables have been fetched into cells on the stack.

A comparison with a value that could not be had is neither true nor false, and nor is its negation.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, R7, R8, U8, U64, Listing
from bpfload.asm.refs import Label
from bpfload.errors import UsageError
from bpfload.lang.source_values import is_integer, is_text
from bpfload.lang.types import SourceType
from bpfload.query.constants import for_equality
from bpfload.query.expression import (
    COMPARISONS,
    Name,
    Node,
    Not,
    Number,
    Operation,
    StringLiteral,
    names,
)

MAX_DEPTH = 8
RESERVED = 8 * MAX_DEPTH  # the top of the stack, for partial results
MAX_PATTERN = 62  # one bit of a register for each character
PATTERN_TEXT = 255  # bytes that a pattern with a star inside looks at
UNDECIDED = "undecided"  # the map that counts the hits whose condition had no answer

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", "^": "xor", "<<": "lsh"}
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
# The jump for each comparison: signed, unsigned.
_JUMPS = {
    "==": ("jeq", "jeq"), "!=": ("jne", "jne"), "<": ("jslt", "jlt"),
    "<=": ("jsle", "jle"), ">": ("jsgt", "jgt"), ">=": ("jsge", "jge"),
}  # fmt: skip


class Cell(NamedTuple):
    """Where one value lies on the stack. A number has been extended to 64 bits."""

    offset: int
    size: int
    type: SourceType
    missing: int = 0  # its bit in r7


def is_unsigned(node: Node, types: Mapping[str, SourceType]) -> bool:
    """Whether the value is an unsigned 64-bit number. Anything narrower fits a signed one."""
    if isinstance(node, Name):
        return types[node.text].size == 8 and not types[node.text].signed
    if isinstance(node, Operation):
        sides = [node.left] if node.operator in ("<<", ">>") else [node.left, node.right]
        return any(is_unsigned(side, types) for side in sides)
    return isinstance(node, Number) and node.is_unsigned


class Evaluator:
    """Clobbers r0 to r5, and a condition r8."""

    def __init__(self, listing: Listing, cells: Mapping[str, Cell]) -> None:
        self._a, self._cells = listing, cells
        self._types = {name: cell.type for name, cell in cells.items()}

    def require(self, node: Node, fail: Label, unknown: Label | None = None) -> None:
        """Fall through if `node` is true. If it is neither true nor false, go to `unknown`."""
        self._a.mov(R8, 0, why="a bit for each && or || whose first half has no answer")
        self._test(node, True, fail, unknown or fail, 0)

    def number(self, node: Node, missing: Label) -> None:
        """Leave the value in r0."""
        self._require_present(node, missing)
        self._value(node, 0)

    def bucket(self, node: Node, missing: Label) -> None:
        """Leave in r0 the number of bits in the value's magnitude, with the value's sign."""
        a = self._a
        self.number(node, missing)
        a.mov(R5, 0, why="its sign")
        if not is_unsigned(node, self._types):
            a.mov(R5, R0, why="its sign,")
            a.arsh(R5, 63, why="in every bit")
            a.xor(R0, R5, why="its magnitude:")
            a.sub(R0, R5, why="negate it if it is negative")
        a.mov(R2, 0, why="the bits shifted out so far")
        for power in range(5, -1, -1):
            a.mov(R1, R0, why="bisect without a branch:")
            a.rsh(R1, 1 << power, why="the upper part,")
            a.neg(R1, why="negative unless it is zero,")
            a.rsh(R1, 63, why="so 1 or 0,")
            a.lsh(R1, power, why="so how far to shift")
            a.rsh(R0, R1, why="keep the upper part if there is one")
            a.add(R2, R1, why="and count")
        a.add(R0, R2, why="what is left is the last bit")
        a.xor(R0, R5, why="give the sign back:")
        a.sub(R0, R5, why="negate it if the value was negative")

    def _test(self, node: Node, truth: bool, fail: Label, unknown: Label, depth: int) -> None:
        """Fall through if `node` has this `truth`, and go to `fail` if it has the other."""
        if isinstance(node, Not):
            self._test(node.operand, not truth, fail, unknown, depth)
        elif not isinstance(node, Operation) or node.operator not in ("&&", "||", *COMPARISONS):
            self._test(Operation("!=", node, Number(0)), truth, fail, unknown, depth)
        elif node.operator in COMPARISONS:
            self._require_present(node, unknown)
            if node.operator == "~" or StringLiteral in (type(node.left), type(node.right)):
                self._compare_text(node, truth, fail, unknown)
            else:
                self._compare(node, fail, _OPPOSITE[node.operator] if truth else node.operator)
        elif (node.operator == "&&") == truth:
            self._test_both(node, truth, fail, unknown, depth)
        else:
            decided = Label("decided")
            self._test_both(node, not truth, decided, unknown, depth)
            self._a.goto(fail, why="neither half holds")
            self._a.place(decided)

    def _test_both(
        self, node: Operation, truth: bool, fail: Label, unknown: Label, depth: int
    ) -> None:
        """Where the first half has no answer, the second can still decide by failing."""
        a, no_answer, second = self._a, Label("no_answer"), Label("second_half")
        if not any(self._cells[name].missing for name in names(node.left)):
            self._test(node.left, truth, fail, unknown, depth)
            self._test(node.right, truth, fail, unknown, depth)
            return
        self._test(node.left, truth, fail, no_answer, depth)
        a.mov(R0, ~(1 << depth), why="the first half has an answer,")
        a.and_(R8, R0, why="so clear its bit")
        a.goto(second, why="skip the other case")
        a.place(no_answer)
        a.mov(R0, 1 << depth, why="the first half has no answer,")
        a.or_(R8, R0, why="so set its bit")
        a.place(second)
        self._test(node.right, truth, fail, unknown, depth + 1)
        a.mov(R0, 1 << depth, why="the second half leaves it to the first")
        a.jset(R8, R0, unknown, why="which had no answer")

    def _require_present(self, node: Node, missing: Label) -> None:
        if bits := sum(self._cells[name].missing for name in names(node)):
            self._a.mov(R0, bits, why="the variables that it needs")
            self._a.jset(R7, R0, missing, why="one could not be had, so there is no answer")

    def _value(self, node: Node, depth: int) -> None:
        a = self._a
        if isinstance(node, Number):
            a.mov(R0, node.value, why="a constant")
        elif isinstance(node, Name):
            cell = self._cells[node.text]
            if not is_integer(cell.type):
                raise UsageError(
                    f"cannot compute with {node.text}, which is {cell.type}",
                    "the kernel computes only with integers, enums and pointers",
                    'comparing it with "text"' if is_text(cell.type) else "a member, or a cast",
                )
            a.load(U64, R0, FP[cell.offset], why=node.text)
        elif not isinstance(node, Operation) or node.operator in ("&&", "||", *COMPARISONS):
            raise UsageError(
                "a string or a condition stands where a number is needed",
                remedy="joining conditions with && or ||",
            )
        else:
            left, right = self._operands(node, depth)
            if node.operator in _ARITHMETIC:
                getattr(a, _ARITHMETIC[node.operator])(R0, R1, why=node.operator)
            elif node.operator == ">>":
                (a.rsh if left else a.arsh)(R0, R1, why=node.operator)
            else:
                self._divide(node.operator, unsigned=left or right)

    def _operands(self, node: Operation, depth: int) -> tuple[bool, bool]:
        """Leave the left one in r0 and the right one in r1, and tell which are unsigned."""
        if depth >= MAX_DEPTH:
            raise UsageError(f"an expression may be nested at most {MAX_DEPTH} deep")
        a, slot = self._a, FP[-8 * (depth + 1)]
        self._value(node.left, depth)
        a.store(U64, slot, R0, why="keep the left operand")
        self._value(node.right, depth + 1)
        a.mov(R1, R0, why="the right operand")
        a.load(U64, R0, slot, why="the left operand")
        return is_unsigned(node.left, self._types), is_unsigned(node.right, self._types)

    def _divide(self, operator: str, *, unsigned: bool) -> None:
        """By magnitudes, as signed division needs Linux 6.6."""
        a = self._a
        a.mov(R2, 0, why="the result's sign")
        for register in () if unsigned else (R0, R1):
            positive = Label("positive")
            a.jsge(register, 0, positive, why="divide magnitudes")
            a.neg(register, why="its magnitude")
            if operator == "/" or register is R0:
                a.xor(R2, -1, why="which flips the result's sign")
            a.place(positive)
        (a.div if operator == "/" else a.mod)(R0, R1, why=operator)
        a.xor(R0, R2, why="negate the result,")
        a.sub(R0, R2, why="if its sign says so")

    def _compare(self, node: Operation, target: Label, operator: str) -> None:
        """Jump to `target` if `operator` holds between the operands."""
        a, onward = self._a, Label("compared")
        is_equality = operator in ("==", "!=")
        for name, constant in ((node.left, node.right), (node.right, node.left)):
            if is_equality and isinstance(name, Name) and isinstance(constant, Number):
                type_ = self._types[name.text]
                if is_integer(type_):
                    node = Operation(operator, name, for_equality(constant, type_))
        left, right = self._operands(node, 0)
        if left != right and not is_equality:
            holds = operator.startswith(">" if left else "<")
            place = target if holds else onward
            a.jslt(R1 if left else R0, 0, place, why="negative is less than any unsigned number")
        getattr(a, _JUMPS[operator][left or right])(R0, R1, target, why="the condition fails")
        a.place(onward)

    def _compare_text(self, node: Operation, truth: bool, fail: Label, unknown: Label) -> None:
        name, literal = (
            node[1:] if isinstance(node.right, StringLiteral) else (node.right, node.left)
        )
        cell = self._cells[name.text] if isinstance(name, Name) else None
        if not (cell and isinstance(literal, StringLiteral) and node.operator in ("==", "!=", "~")):
            raise UsageError(
                "text can only be compared with a string in quotes, by ==, != or ~",
                remedy="""a form such as 'name == "x"' or 'path ~ "*.so"'""",
            )
        if not is_text(cell.type):
            raise UsageError(
                f"cannot compare {cell.type} with a string",
                remedy="NAME:string, which reads the text that a pointer points to",
            )
        a, other, wanted = self._a, Label("other"), truth != (node.operator == "!=")
        if node.operator == "~":
            self._match(cell, literal.value, fail if wanted else other, unknown)
        else:
            self._equal(cell, literal.value, fail if wanted else other)
        if not wanted:
            a.goto(fail, why="the text matches, and should not")
            a.place(other)

    def _equal(self, cell: Cell, literal: bytes, differs: Label) -> None:
        a = self._a
        a.mov(R1, int(len(literal) > cell.size), why="the bits that differ")
        for index, byte in enumerate((literal + b"\0")[: cell.size]):
            a.load(U8, R0, FP[cell.offset + index], why=f"character {index}")
            a.xor(R0, byte, why="against the string's")
            a.or_(R1, R0, why="gather the differences")
        a.jne(R1, 0, differs, why="another text")

    def _match(self, cell: Cell, pattern: bytes, differs: Label, unknown: Label) -> None:
        """A glob, by shift-and: bit i of r2 says that the text so far matches i characters."""
        stars, length = 0, 0
        places: dict[int, int] = {}
        for byte in pattern:
            if byte == ord("*"):
                stars |= 1 << length
            else:
                places[byte] = places.get(byte, 0) | 1 << length
                length += 1
        if length > MAX_PATTERN:
            raise UsageError(f"a pattern may have at most {MAX_PATTERN} characters")
        anything = places.pop(ord("?"), 0)

        a, step, ended = self._a, Label("character"), Label("ended")
        a.mov(R2, 1, why="nothing is matched yet")
        a.mov(R3, 0, why="the index")
        a.place(step)
        a.mov(R0, FP, why="the stack")
        a.add(R0, R3, why="this far into the text")
        a.load(U8, R0, R0[cell.offset], why="the next character")
        a.jeq(R0, 0, ended, why="the end of the text")
        a.mov(R1, anything, why="where in the pattern it may stand")
        for byte, mask in places.items():
            a.mov(R4, R0, why="compare without a branch, to spare the verifier:")
            a.xor(R4, byte, why="zero if equal,")
            a.sub(R4, 1, why="so negative if equal,")
            # Not a mask of all ones: some verifiers follow each of its two values on its own.
            a.rsh(R4, 63, why="so 1 if equal")
            a.mov(R5, mask, why="the places of that character")
            a.mul(R4, R5, why="count only if equal")
            a.or_(R1, R4, why="add them")
        a.and_(R1, R2, why="the matches that it continues")
        a.lsh(R1, 1, why="are one longer")
        a.mov(R5, stars, why="those at a star")
        a.and_(R2, R5, why="stay")
        a.or_(R2, R1, why="both go on")
        a.add(R3, 1, why="onward")
        a.jlt(R3, cell.size, step, why="while there is room for more")
        a.place(ended)
        if cell.size > PATTERN_TEXT + 1:
            decided = Label("decided")
            a.jle(R3, PATTERN_TEXT, decided, why="that was the whole text")
            a.jeq(R2, 0, decided, why="it cannot match, however it goes on")
            if pattern.endswith(b"*"):
                a.mov(R0, 1 << length, why="all of the pattern")
                a.jset(R2, R0, decided, why="has matched, however it goes on")
            a.goto(unknown, why="the text is too long for an answer")
            a.place(decided)
        a.rsh(R2, length, why="has all of the pattern matched?")
        a.jeq(R2, 0, differs, why="no")
