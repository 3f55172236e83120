"""Parses one instruction, by walking a tree made from the syntax of every form."""

from __future__ import annotations

import re
from functools import cache

from bpfload.asm.encoding import signed
from bpfload.asm.insn import Insn
from bpfload.asm.table import FIELDS, FORMS, Form
from bpfload.objects.listing.tokens import (
    REGISTER,
    AssemblyError,
    SymbolicValue,
    Token,
    TokenCursor,
    statements,
)
from bpfload.tuples import NamedTuple

_S16 = (-(1 << 15), (1 << 15) - 1)
_ANY32 = (-(1 << 31), (1 << 32) - 1)
# For each placeholder: what to call it, its range, and whether a symbol may stand there.
_OPERANDS = {
    "imm": ("a number", _ANY32, False),
    "kind": ("a number", (0, 10), False),
    "offset": ("an offset such as '+ 8'", _S16, False),
    "spaces": ("an address space", (0, 0xFFFF), False),
    "jump": ("a label or a distance", _S16, True),
    "long_jump": ("a label or a distance", _ANY32, True),
    "callee": ("a helper or a function", _ANY32, True),
    "wide": ("a number or a symbol", (-(1 << 63), (1 << 64) - 1), True),
}


class Parsed(NamedTuple):
    insn: Insn
    use: str = ""  # the placeholder where a symbol stood
    value: SymbolicValue = SymbolicValue(0)
    token: Token | None = None


class _Node:
    def __init__(self) -> None:
        self.words: dict[str, _Node] = {}
        self.operands: dict[str, _Node] = {}
        self.form: Form | None = None


@cache
def _tree() -> _Node:
    root = _Node()
    for form in FORMS:
        node = root
        for index, piece in enumerate(re.split(r"((?:\b[rw])?{\w+})", form.syntax)):
            if index % 2:
                node = node.operands.setdefault(re.sub("[{}]", " ", piece).rstrip(), _Node())
            else:
                for token in next(statements(piece), [])[:-1]:
                    node = node.words.setdefault(token.text, _Node())
        node.form = form
    return root


def parse_insn(cursor: TokenCursor) -> Parsed:
    walk = _Walk(cursor)
    if parsed := walk.follow(_tree(), cursor.at, {}, Parsed(Insn(0))):
        return parsed
    raise walk.failure()


class _Walk:
    """Tries every form, and remembers what was wanted where the best attempts stopped."""

    def __init__(self, cursor: TokenCursor) -> None:
        self._cursor, self._furthest = cursor, -1
        self._wanted: list[str] = []
        self._error: AssemblyError | None = None

    def follow(self, node: _Node, at: int, fields: dict[str, int], found: Parsed) -> Parsed | None:
        token = self._cursor.tokens[at]
        if node.form and not token.text:
            return found._replace(insn=node.form.bits._replace(**fields))  # type: ignore[arg-type]
        if token.text in node.words and (
            parsed := self.follow(node.words[token.text], at + 1, fields, found)
        ):
            return parsed
        for operand, child in node.operands.items():
            prefix, _, use = operand.partition(" ")
            cursor = TokenCursor(self._cursor.tokens, self._cursor.constants, at)
            known = fields.get(FIELDS[use])
            value = self._register(cursor, prefix, known) if prefix else self._operand(cursor, use)
            if value is not None:
                so_far = Parsed(found.insn, use, value, token) if value.symbol else found
                number = 0 if value.symbol else value.number
                if parsed := self.follow(child, cursor.at, fields | {FIELDS[use]: number}, so_far):
                    return parsed
        words = [f"'{word}'" for word in node.words if not REGISTER.fullmatch(word) or at]
        self._want(at, *words, *["the end of the statement"] * bool(node.form))
        return None

    def failure(self) -> AssemblyError:
        token, wanted = self._cursor.tokens[self._furthest], list(dict.fromkeys(self._wanted))
        if self._error:
            return self._error
        if self._furthest == self._cursor.at:
            return token.unexpected("an instruction, a label or a directive")
        if len(wanted) > 20:
            wanted = ["a register", "a number", "a load such as '*(u32 *)(r1 + 0)'"]
        return token.unexpected(" or ".join(filter(None, (", ".join(wanted[:-1]), wanted[-1]))))

    def _register(
        self, cursor: TokenCursor, prefix: str, known: int | None
    ) -> SymbolicValue | None:
        at, word = cursor.at, cursor.take().text
        if word[:1] == prefix and REGISTER.fullmatch(word) and known in (None, int(word[1:])):
            return SymbolicValue(int(word[1:]))
        any_register = f"a register ({prefix}0 to {prefix}10)"
        self._want(at, any_register if known is None else f"'{prefix}{known}' again")
        return None

    def _operand(self, cursor: TokenCursor, use: str) -> SymbolicValue | None:
        start, (what, (low, high), symbolic) = cursor.at, _OPERANDS[use]
        if use == "offset" and cursor.next.text not in ("+", "-"):
            return SymbolicValue(0)
        try:
            value = cursor.value(what)
            if use == "wide" and re.fullmatch(r"[rw]\d+", value.symbol):
                raise cursor.tokens[start].unexpected(what)
            if value.symbol and symbolic and not value.base:
                return value
            end, cursor.at = cursor.at, start
            if not value.symbol and not low <= value.number <= high:
                # Rank this above a form that merely lacks its next word, such as "ll".
                hint = f"'= {value.number:#x} ll' loads 64 bits" if use == "imm" else ""
                message = f"expected {what} from {low} to {high}, found {value.number}"
                self._fail(end, cursor.next.error(message, hint))
                return None
            number = cursor.number(low, high, what)
            if use == "spaces":
                cursor.expect(",")
                number = number << 16 | cursor.number(low, high, what)
        except AssemblyError as error:
            if (error.line, error.column) == cursor.tokens[start][1:]:
                self._want(start, what)
            elif cursor.at > self._furthest:
                self._fail(cursor.at, error)
            return None
        return SymbolicValue(number % (1 << 64) if use == "wide" else signed(number, 32))

    def _want(self, at: int, *wanted: str) -> None:
        if at > self._furthest and wanted:
            self._furthest, self._wanted, self._error = at, [], None
        if at == self._furthest:
            self._wanted += wanted

    def _fail(self, at: int, error: AssemblyError) -> None:
        if at >= self._furthest:
            self._furthest, self._error = at, error
