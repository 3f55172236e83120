"""Splits a listing into statements of tokens, and reads numbers and symbols from them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from bpfload import text
from bpfload.errors import FormatError
from bpfload.tuples import NamedTuple

MAX_NESTING = 32
NAME = re.compile(r"[A-Za-z_.$][\w.$]*", re.ASCII)
REGISTER = re.compile(r"[rw](10|\d)", re.ASCII)

_TOKEN = re.compile(
    r"""(?P<skip>[^\S\n]+|(?:\#|//)[^\n]*|/\*.*?(?:\*/|\Z))
    |(?P<end>[\n;])
    |"(?:[^"\\\n]|\\[^\n])*"|'(?:[^'\\\n]|\\[^\n])'
    |s(?:>>|[/%])=|s[<>](?![<>])=?|<<=?|>>=?|[-+*/%&|^=!<>]=
    |[\w.$]+|.""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_NUMBER = re.compile(r"0[xX]([\da-fA-F]{1,32})|0[bB]([01]{1,64})|0([0-7]{1,32})|(0|[1-9]\d{0,31})")
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))")
_CONTROLS = dict(zip(b"btnfr", b"\b\t\n\f\r", strict=True))
# LLVM's precedence, which is not C's.
_LEVELS = (("+", "-"), ("|", "&", "^"), ("*", "/", "<<", ">>"))


class AssemblyError(FormatError):
    """A listing does not assemble. `line` and `column` count from 1."""

    line = column = 0


class Token(NamedTuple):
    text: str  # empty at the end of a statement
    line: int
    column: int

    def error(self, what: str, remedy: str = "") -> AssemblyError:
        error = AssemblyError(what, remedy=remedy)
        error.line, error.column = self.line, self.column
        return error

    def unexpected(self, expected: str) -> AssemblyError:
        found = f"'{text.printable(self.text[:40])}'" if self.text else "the end of the statement"
        return self.error(f"expected {expected}, found {found}")


class SymbolicValue(NamedTuple):
    """symbol - base + number. Either name may be empty."""

    number: int
    symbol: str = ""
    base: str = ""


def statements(source: str) -> Iterator[list[Token]]:
    """Each ends with an empty token."""
    tokens: list[Token] = []
    line, line_start, last_end = 1, 0, 0
    for match in _TOKEN.finditer(source + "\n"):
        if match.lastgroup is None:
            tokens.append(Token(match[0], line, match.start() - line_start + 1))
            last_end = tokens[-1].column + len(match[0])
        elif match.lastgroup == "end" and tokens:
            yield [*tokens, Token("", tokens[-1].line, last_end)]
            tokens = []
        elif match[0].startswith("/*") and not match[0][2:].endswith("*/"):
            opening = Token("/*", line, match.start() - line_start + 1)
            raise opening.error("expected '*/' to end this comment")
        if "\n" in match[0]:
            line += match[0].count("\n")
            line_start = match.start() + match[0].rindex("\n") + 1


class TokenCursor:
    """A position in one statement."""

    def __init__(self, tokens: list[Token], constants: Mapping[str, int], at: int = 0) -> None:
        self.tokens, self.constants, self.at = tokens, constants, at

    @property
    def next(self) -> Token:
        return self.tokens[self.at]

    def take(self) -> Token:
        token = self.next
        self.at += bool(token.text)
        return token

    def accept(self, word: str) -> bool:
        return self.next.text == word and bool(self.take())

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.next.unexpected(f"'{word}'" if word else "the end of the statement")

    def name(self, what: str = "a name") -> str:
        if self.next.text[:1] == '"':
            start, name = self.next, self.string()
            if not name or b"\0" in name:
                raise start.unexpected(what)
            return text.decode(name)
        if not NAME.fullmatch(self.next.text) or REGISTER.fullmatch(self.next.text):
            raise self.next.unexpected(what)
        return self.take().text

    def string(self) -> bytes:
        if len(self.next.text) < 2 or self.next.text[0] != '"':
            raise self.next.unexpected("a string in double quotes")
        return _unquote(self.take().text)

    def number(self, low: int, high: int, what: str = "a number") -> int:
        start, value = self.next, self.value(what)
        if value.symbol or value.base:
            raise start.unexpected(what)
        if not low <= value.number <= high:
            raise start.error(f"expected {what} from {low} to {high}, found {value.number}")
        return value.number

    def value(self, what: str, level: int = 0, depth: int = 0) -> SymbolicValue:
        if level == len(_LEVELS):
            return self._operand(what, depth)
        left = self.value(what, level + 1, depth)
        while self.next.text in _LEVELS[level]:
            sign = self.take()
            left = _combine(left, sign, self.value("a number", level + 1, depth))
        return left

    def _operand(self, what: str, depth: int) -> SymbolicValue:
        token = self.next
        if depth > MAX_NESTING:
            raise token.error(f"expected an expression nested at most {MAX_NESTING} deep")
        if self.accept("("):
            inner = self.value(what, 0, depth + 1)
            self.expect(")")
            return inner
        if token.text in ("+", "-", "~"):
            self.take()
            left, sign = (-1, token._replace(text="-")) if token.text == "~" else (0, token)
            return _combine(SymbolicValue(left), sign, self._operand(what, depth + 1))
        if (match := _NUMBER.fullmatch(token.text)) and match.lastindex:
            self.take()
            return SymbolicValue(int(match[match.lastindex], (16, 2, 8, 10)[match.lastindex - 1]))
        if len(token.text) > 2 and token.text[0] == "'":
            return SymbolicValue(_unquote(self.take().text)[0])
        name = self.name(what)
        return (
            SymbolicValue(self.constants[name])
            if name in self.constants
            else SymbolicValue(0, name)
        )


def _combine(left: SymbolicValue, sign: Token, right: SymbolicValue) -> SymbolicValue:
    a, b = left.number, right.number
    if sign.text == "+" and not (left.symbol and right.symbol) and not (left.base and right.base):
        return SymbolicValue(a + b, left.symbol or right.symbol, left.base or right.base)
    if sign.text == "-" and not right.base and not (right.symbol and left.base):
        if left.symbol or not right.symbol:
            return SymbolicValue(a - b, left.symbol, left.base or right.symbol)
    elif not (left.symbol or right.symbol):
        if (sign.text == "/" and not b) or (sign.text in ("<<", ">>") and not 0 <= b < 64):
            raise sign.error(f"expected another operand than {b} after '{sign.text}'")
        results = {
            "|": a | b, "&": a & b, "^": a ^ b, "*": a * b, "<<": a << b % 64,
            ">>": a % (1 << 64) >> b % 64, "/": abs(a) // abs(b or 1) * (-1 if a * b < 0 else 1),
        }  # fmt: skip
        if abs(results[sign.text]) >> 64:
            raise sign.error("expected a result that fits in 64 bits")
        return SymbolicValue(results[sign.text])
    raise sign.error(f"expected numbers around '{sign.text}'", "NAME + 8, or END - START")


def _unquote(quoted: str) -> bytes:
    def unescape(match: re.Match[bytes]) -> bytes:
        octal, hexadecimal, other = match.groups()
        if other:
            return bytes([_CONTROLS.get(other[0], other[0])])
        return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])

    return _ESCAPE.sub(unescape, text.encode(quoted[1:-1]))


def quote(data: bytes) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in data)
    return '"' + "".join(plain) + '"'
