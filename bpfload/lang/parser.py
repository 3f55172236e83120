"""The parser of all C-like text: expressions, a definition's arguments, and type names."""

from __future__ import annotations

import re
from collections.abc import Callable

from bpfload import text
from bpfload.errors import UsageError
from bpfload.lang import c_types
from bpfload.lang.syntax import (
    ANY_FUNCTION,
    Call,
    Cast,
    Conditional,
    Formatted,
    Index,
    MemberOf,
    Name,
    Node,
    Number,
    Operation,
    Quoted,
    RawOffset,
    Span,
    TypeName,
    Unary,
)

MAX_TOKENS = 200  # of one expression
MAX_NESTING = 40

IDENTIFIER = r"[^\W\d]\w*"
# Loosest first. Unlike in C, `flags & 3 == 1` means what it seems to.
_LEVELS = (
    ("||",), ("&&",), ("==", "!=", "~"), ("<", "<=", ">", ">="), ("|",), ("^",), ("&",),
    ("<<", ">>"), ("+", "-"), ("*", "/", "%"),
)  # fmt: skip
_PRECEDENCE = {operator: level for level, row in enumerate(_LEVELS) for operator in row}
_CONSTANTS = {"NULL": 0, "nullptr": 0, "false": 0, "true": 1}
_ESCAPES = dict(zip("abefnrtv\\\"'?", "\a\b\x1b\f\n\r\t\v\\\"'?", strict=True))
# What each function takes: an expression, a type, either of those, or a member's path.
_FUNCTIONS = {
    "sizeof": ("either",),
    "offsetof": ("type", "member"),
    "container_of": ("value", "type", "member"),
    "entry": ("value",),
    "len": ("value",),
}

_SCOPED = rf"(?:::)?{IDENTIFIER}(?:::{IDENTIFIER})*"
# Go's have their package, as in net/http.Request, and a template has its arguments.
_TYPE = rf"{_SCOPED}(?:[./]\w+)*(?:<[\w\s:,*&<>]*>)?"
_NAME = rf"[%$]\w+|@[\w.]+(?:::[\w.]+)*|{_SCOPED}"
_NUMBER = r"\d[\w.]*"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ESCAPE = r"\\(?:x([0-9a-fA-F]{2})|([0-3][0-7]{2}|[0-7]{1,2})|(.))"
_OPERATOR = r"\|\||&&|<<|>>|[=!<>]=|[-+*/%&|^~<>]"
_FORMAT = r"b\d{1,2}@\d{1,2}/\d{1,2}|\w+"
_TAG = r"(?:struct|union|enum|class)\b"
_QUALIFIER = r"(?:const|volatile|__user|__rcu)\b"
_BASIC = r"(?:signed|unsigned|short|long|int|char)\b"
_POINTED_TO = r"\(\s*\*\s*\)"
_STARTS_TYPE = (
    rf"{_TAG}\s+\w|(?:{_QUALIFIER}|{_BASIC})|{_TYPE}(?:\s*(?:\*|{_QUALIFIER}))+\s*[),]"
    rf"|{_SCOPED}[\s*]*{_POINTED_TO}"
)
# What other languages and tools give, by the text at which reading stops.
_INSTEAD = {
    r"=(?!=)": "==, which compares; nothing can be assigned",
    r"(?:and|or|not)\b": "&&, || or !",
    r"(?<=\w)\(": f"no call but of {', '.join(_FUNCTIONS)}; text is compared by == and ~",
    # In double quotes, the shell leaves only the spaces around $duration.
    r"(?:(?<=  )|(?<=^ ))(?:[<>~]|[=!]=)": "single quotes around it, if the shell took a $NAME",
    r"[\u2013\u2014\u2018\u2019\u201c\u201d]": "plain quotes and hyphens, in place of typeset ones",
}
_EXAMPLE = """a form such as 'r->id > 100 && name == "x"'"""


def parse_expression(source: str) -> Node:
    parser = Parser(source)
    tree = parser.whole_expression()
    parser.expect_end("an operator")
    return tree


def parse_list(source: str) -> dict[str, Node]:
    """Parse expressions with commas between them. Each goes by its NAME=, or else its spelling."""
    parser, found = Parser(source), dict[str, Node]()
    while not found or parser.take(","):
        name = parser.name()
        start, tree = parser.at, parser.whole_expression()
        if found.setdefault(name or source[start : parser.at].strip(), tree) != tree:
            raise UsageError(f"two keys are named {name or tree}", remedy="rename one")
    parser.expect_end("an operator or a comma")
    return found


class Parser:
    """Reads `source` from `at` on. In a list of `arguments`, a space can end an expression."""

    def __init__(
        self,
        source: str,
        at: int = 0,
        *,
        arguments: bool = False,
        subject: str = "cannot read the expression",
        remedy: str = _EXAMPLE,
    ) -> None:
        self._source, self._subject, self._remedy = source, subject, remedy
        self.at = self._end = at  # where the next token starts, and where the last one ended
        self._tokens = self._nesting = 0
        self._splits = arguments  # as opposed to within brackets
        self._awaits_colon = False  # of a ?:
        self.take("")

    def whole_expression(self) -> Node:
        self._tokens = 0
        return self._expression()

    def name(self) -> str | None:
        """Read `NAME=`, if that is next."""
        name = self.take(rf"{IDENTIFIER}(?=\s*=(?!=))")
        if name:
            self.take("=")
        return name

    def argument(self) -> tuple[str | None, Node]:
        """Read `[NAME=]EXPRESSION`."""
        self._tokens = 0
        name, tree = self.name(), self._expression()
        if not self._is_after_space():
            self.expect_end("an operator or a space")
        return name, tree

    def condition(self) -> Node | None:
        """Read `if CONDITION`, if that is next. It takes the rest of the text."""
        if not self.take(r"if\b"):
            return None
        self._splits, self._subject, self._remedy = False, "bad condition", _EXAMPLE
        tree = self.whole_expression()
        self.expect_end("an operator")
        return tree

    def type_name(self) -> TypeName:
        start, words = self.at, []
        while word := self.take(f"{_QUALIFIER}|{_BASIC}"):
            words += [word] if re.match(_BASIC, word) else []
        if words:
            base = c_types.usual_spelling(words)
        else:
            tag = self.take(_TAG)
            base = " ".join(filter(None, (tag, self.expect(_TYPE, "a type's name"))))
        pointers = 0
        while mark := self.take(rf"\*|{_QUALIFIER}"):
            pointers += mark == "*"
        is_pointed_to = self.take(_POINTED_TO) is not None
        if is_pointed_to and self.take(r"\((?:[^()]|\([^()]*\))*\)"):  # its parameters
            return TypeName(ANY_FUNCTION, 1, span=self._span(start))
        return TypeName(base, pointers, self._lengths(), is_pointed_to, self._span(start))

    def declaration(self) -> tuple[TypeName, str]:
        """Read `TYPE NAME[LENGTH]...`."""
        self._tokens = 0
        type_, name = self.type_name(), self.expect(IDENTIFIER, "a name")
        return type_._replace(lengths=self._lengths()), name

    def take(self, pattern: str) -> str | None:
        """Read a token if it is next."""
        match = self._ahead(pattern)
        if match is None:
            return None
        self._tokens += 1
        if self._tokens > MAX_TOKENS:
            raise UsageError(f"an expression may have at most {MAX_TOKENS} parts")
        self._end = self.at = match.end()
        while self._source[self.at : self.at + 1].isspace():
            self.at += 1
        return match[0]

    def expect(self, pattern: str, what: str) -> str:
        token = self.take(pattern)
        if token is None:
            raise self._error(what)
        return token

    def expect_end(self, otherwise: str) -> None:
        if not self.is_done():
            raise self._error(otherwise)

    def is_done(self) -> bool:
        return self.at == len(self._source)

    def _expression(self) -> Node:
        start, condition = self.at, self._operation(0)
        if not self.take(r"\?"):
            return condition
        outer, self._awaits_colon = self._awaits_colon, True
        then = condition if self._ahead(":(?!:)") else self._expression()  # gcc's `a ?: b`
        self._awaits_colon = outer
        self.expect(":", "':'")
        return Conditional(condition, then, self._expression(), self._span(start))

    def _operation(self, loosest: int) -> Node:
        start, left = self.at, self._unary()
        while (match := self._ahead(_OPERATOR)) and _PRECEDENCE[match[0]] >= loosest:
            # `a *p` and `a %di` are two arguments, and `a * b` is one.
            if self._splits and self._is_after_space() and not self._ahead(rf"(?:{_OPERATOR})\s"):
                break
            self.take(_OPERATOR)
            right = self._operation(_PRECEDENCE[match[0]] + 1)
            left = Operation(match[0], left, right, self._span(start))
        return left

    def _unary(self) -> Node:
        """A format applies after `*`, `&` and a cast, and before the other prefixes."""
        start = self.at
        if self._ahead("[-+!~]") and not self._at_raw_offset():
            return self._signed(start, self._unary)
        operand, format_, length = self._prefixed(), "", None
        if not self._awaits_colon and self.take(":(?!:)"):
            format_ = self.expect(_FORMAT, "a format, such as u32 or string")
            length = self._enclosed(r"\]") if self.take(r"\[") else None
        user = not self._is_after_space() and self.take(r"@user\b") is not None
        if not (format_ or user):
            return operand
        return Formatted(operand, format_, length, user, self._span(start))

    def _signed(self, start: int, read: Callable[[], Node]) -> Node:
        operator, operand = self.expect(".", ""), read()
        if operator == "-" and isinstance(operand, Number) and operand.type in ("int", "long"):
            return Number(-operand.value, operand.type, self._span(start))
        return Unary(operator, operand, self._span(start))

    def _prefixed(self) -> Node:
        start = self.at
        if self.take(r"\*"):
            return Index(self._prefixed(), Number(0), True, self._span(start))
        if self.take("&"):
            return Unary("&", self._prefixed(), self._span(start))
        if self._ahead("[-+!~]") and not self._at_raw_offset():
            return self._signed(start, self._prefixed)
        if self.take(r"sizeof\b(?!\s*\()"):
            return Call("sizeof", (self._prefixed(),), self._span(start))
        if self._at_cast():
            self.take(r"\(")
            type_ = self.type_name()
            self.expect(r"\)", "')'")
            return Cast(type_, self._prefixed(), self._span(start))
        tree = self._primary()
        return self._postfixed(tree, start)

    def _postfixed(self, tree: Node, start: int) -> Node:
        while mark := self.take(r"->|\.|\["):
            if mark == "[":
                tree = Index(tree, self._enclosed(r"\]"), span=self._span(start))
            else:
                tree = MemberOf(tree, mark, self.expect(r"\w+", "a member"), self._span(start))
        return tree

    def _primary(self) -> Node:
        start = self.at
        if self._at_raw_offset():
            sign = -1 if self.expect("[-+]", "") == "-" else 1
            offset = sign * self._number().value
            self.take(r"\(")
            return RawOffset(offset, self._enclosed(r"\)"), self._span(start))
        if function := self.take(rf"sizeof\b|(?:{'|'.join(_FUNCTIONS)})(?=\(|(?<=of)\s+\()"):
            return Call(function, self._call_arguments(function), self._span(start))
        if name := self.take(_NAME):
            if name in _CONSTANTS:
                return Number(_CONSTANTS[name], "int", self._span(start))
            return Name(name, False, self._span(start))
        if self._ahead(_NUMBER):
            return self._number()
        if quoted := self.take(_QUOTED):
            try:
                value = text.encode(re.sub(_ESCAPE, _unescape, quoted[1:-1]))
            except UsageError as error:
                raise self._span(start).marking(error) from None
            return Quoted(value, quoted[0] == "'" and len(value) == 1, self._span(start))
        self.expect(r"\(", "a variable, a number or a string")
        return self._enclosed(r"\)")

    def _call_arguments(self, function: str) -> tuple[Node | TypeName, ...]:
        arguments: list[Node | TypeName] = []
        self.take(r"\(")
        *others, last = _FUNCTIONS[function]
        for kind, end in (*((kind, ",") for kind in others), (last, r"\)")):
            start = self.at
            if kind == "value" or (kind == "either" and not self._ahead(_STARTS_TYPE)):
                arguments.append(self._enclosed(end))
                continue
            if kind == "member":
                first = MemberOf(Name(""), ".", self.expect(r"\w+", "a member"), self._span(start))
                arguments.append(self._postfixed(first, start))
            else:
                arguments.append(self.type_name())
            self.expect(end, repr(end[-1]))
        return tuple(arguments)

    def _enclosed(self, end: str) -> Node:
        outer = self._splits, self._awaits_colon
        self._splits = self._awaits_colon = False
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise UsageError(f"an expression may be nested at most {MAX_NESTING} deep")
        tree = self._expression()
        self.expect(end, repr(end[-1]))
        self._nesting -= 1
        self._splits, self._awaits_colon = outer
        return tree

    def _number(self) -> Number:
        start, word = self.at, self.expect(_NUMBER, "a whole number")
        try:
            value, type_ = c_types.literal(word)
        except UsageError as error:
            raise self._span(start).marking(error) from None
        return Number(value, type_, self._span(start))

    def _lengths(self) -> tuple[int, ...]:
        lengths = []
        while self.take(r"\["):
            lengths.append(self._number().value)
            self.expect(r"\]", "']'")
        return tuple(lengths)

    def _at_cast(self) -> bool:
        """Types are not known yet, so where an operator may follow, `(name)` must look like one."""
        if self._ahead(rf"\(\s*(?:{_STARTS_TYPE})"):
            return True
        match = self._ahead(rf"\(\s*({_SCOPED})\s*\)(\s*)(!=|.)")
        if match is None:
            return False
        name, space, after = match.groups()
        is_typedef = name.endswith("_t") and not space and not self._ahead(r"[^)]*\).\s")
        if c_types.is_built_in(name) or is_typedef:
            return bool(re.fullmatch(r"""[-+*&%\w($@!~'"]""", after))
        return bool(re.fullmatch(r"""[\w($@!'"]""", after)) and not (space and self._splits)

    def _at_raw_offset(self) -> bool:
        return self._ahead(r"[-+]\d\w*\(") is not None

    def _is_after_space(self) -> bool:
        return self._end < self.at

    def _ahead(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._source, self.at)

    def _span(self, start: int) -> Span:
        return Span(self._source, start, self._end)

    def _error(self, expected: str) -> UsageError:
        rest = self._source[self.at :]
        cause = f"expected {expected} " + (f"at {rest[:40]!r}" if rest else "at its end")
        hints = (hint for pattern, hint in _INSTEAD.items() if self._ahead(pattern))
        error = UsageError(self._subject, cause, next(hints, self._remedy))
        return Span(self._source, self.at, self.at + 1).marking(error)


def _unescape(match: re.Match[str]) -> str:
    hexadecimal, octal, letter = match.groups()
    if letter is None:
        return text.decode(bytes([int(hexadecimal, 16) if hexadecimal else int(octal, 8)]))
    if letter not in _ESCAPES:
        raise UsageError(f"unknown escape {match[0]!r}", remedy=r"\n, \t, \r, \\, \" or \xHH")
    return _ESCAPES[letter]
