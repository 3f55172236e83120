"""The expressions of --if and --hist: C's operators over a probe's arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from bpfload import text
from bpfload.errors import UsageError

MAX_TOKENS = 200

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "~")
# Loosest first. Unlike in C, `flags & 3 == 1` means what it seems to.
_LEVELS = (("||",), ("&&",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"),
           ("*", "/", "%"))  # fmt: skip
_PRECEDENCE = {operator: level for level, row in enumerate(_LEVELS) for operator in row}
_WORDS = {"NULL": 0, "nullptr": 0, "false": 0, "true": 1}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", "\\": "\\", '"': '"', "'": "'"}

_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"\d[\w.]*")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_OPERATOR = re.compile(r"\|\||&&|<<|>>|[=!<>]=|[-+*/%&|^~<>!()]")
_C_CAST = re.compile(r"\([\w\s*]+\)\s*[\w$(]")
# An argument as a definition spells it: a name or register, its members, and perhaps a type.
_PATH = r"[$%@]?[^\W\d]\w*(?:\s*(?:(?:::|->|\.)\s*\w+|\[\s*\w+\s*\]))*"
_NAME = re.compile(rf"\*?{_PATH}(?::\w+)?(?:@user)?")


class Number(NamedTuple):
    value: int
    unsigned_bits: int = 0  # 32 or 64 if it is written as C's unsigned int or long, such as 1UL
    is_character: bool = False

    @property
    def is_unsigned(self) -> bool:
        """Whether it makes 64-bit arithmetic unsigned."""
        return self.unsigned_bits == 64 or self.value >= 1 << 63


class StringLiteral(NamedTuple):
    value: bytes


class Name(NamedTuple):
    text: str


class Not(NamedTuple):
    operand: Node


class Operation(NamedTuple):
    operator: str
    left: Node
    right: Node


Node = Number | StringLiteral | Name | Not | Operation


def parse_expression(source: str) -> Node:
    parser = _Parser(source)
    node = parser.expression()
    if parser.at < len(source):
        raise parser.error("an operator")
    return node


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Not):
        yield from walk(node.operand)
    elif isinstance(node, Operation):
        yield from walk(node.left)
        yield from walk(node.right)


def names(node: Node) -> list[str]:
    return list(dict.fromkeys(part.text for part in walk(node) if isinstance(part, Name)))


class _Parser:
    def __init__(self, source: str) -> None:
        self._source, self._tokens, self.at = source, 0, 0
        self._take(_SPACE)

    def expression(self, loosest: int = 0) -> Node:
        left = self._operand()
        while match := _OPERATOR.match(self._source, self.at):
            level = _PRECEDENCE.get(match[0], -1)
            if level < loosest:
                break
            self._take(_OPERATOR)
            left = _combined(match[0], left, self.expression(level + 1))
        return left

    def error(self, expected: str) -> UsageError:
        rest = self._source[self.at :]
        remedy = """a form such as 'r->id > 100 && name == "x"'"""
        if _C_CAST.search(self._source):
            remedy = "a cast after the name, such as n:s32 or p:u64"
        return UsageError(
            f"cannot read the expression {self._source!r}",
            f"expected {expected} " + (f"at {rest!r}" if rest else "at its end"),
            remedy,
        )

    def _operand(self) -> Node:
        if name := self._take(_NAME):
            name = re.sub(rf"^\*({_PATH})", r"\1[0]", "".join(name.split()))
            return Number(_WORDS[name]) if name in _WORDS else Name(name)
        if _NUMBER.match(self._source, self.at):
            return self._number()
        if quoted := self._take(_QUOTED):
            value = text.encode(re.sub(r"\\(x[0-9a-fA-F]{2}|.)", _unescape, quoted[1:-1]))
            if quoted[0] == "'" and len(value) == 1:
                return Number(value[0], is_character=True)
            return StringLiteral(value.partition(b"\0")[0])
        if not self._source.startswith(("(", "!", "-", "~"), self.at):
            raise self.error("a variable, a number or a string")
        prefix = self._take(re.compile("."))
        if prefix == "(":
            inner = self.expression()
            if not self._take(re.compile(r"\)")):
                raise self.error("')'")
            return inner
        operand = self._operand()
        if prefix == "!":
            return Not(operand)
        if isinstance(operand, Number):
            result = -operand.value if prefix == "-" else ~operand.value
            bits = operand.unsigned_bits or (64 if result < -(1 << 63) else 0)
            return Number(result % (1 << bits) if bits else result, bits)
        return (
            Operation("-", Number(0), operand)
            if prefix == "-"
            else Operation("^", operand, Number(-1))
        )

    def _number(self) -> Number:
        start = self.at
        word = self._take(_NUMBER).lower()
        digits = word.rstrip("ul")
        try:
            value = int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0)
        except ValueError:
            self.at = start
            raise self.error("a whole number") from None
        if value >> 64:
            raise UsageError(f"{word} does not fit in 64 bits")
        bits = 64 if "l" in word or value >> 32 else 32
        return Number(value, bits if "u" in word else 0)

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._source, self.at)
        if not match:
            return ""
        self._tokens += 1
        if self._tokens > MAX_TOKENS:
            raise UsageError(f"an expression may have at most {MAX_TOKENS} parts")
        self.at = len(self._source) - len(self._source[match.end() :].lstrip())
        return match[0]


def _combined(operator: str, left: Node, right: Node) -> Node:
    if operator in ("<<", ">>") and isinstance(right, Number):
        if not 0 <= right.value < 64:
            raise UsageError(f"cannot shift by {right.value}", remedy="a count from 0 to 63")
        # Worked out here, 1 << 63 is a large number and not a negative one.
        if operator == "<<" and isinstance(left, Number) and not left.value << right.value >> 64:
            value = left.value << right.value
            outgrown = left.unsigned_bits == 32 and value >> 32
            return Number(value, 0 if outgrown else left.unsigned_bits)
    return Operation(operator, left, right)


def _unescape(match: re.Match[str]) -> str:
    if len(match[1]) == 3:
        return text.decode(bytes.fromhex(match[1][1:]))
    if match[1] not in _ESCAPES:
        raise UsageError(f"unknown escape {match[0]!r}", remedy=r"\n, \t, \r, \\, \" or \xHH")
    return _ESCAPES[match[1]]
