"""What a source file shows, where it is at hand, and LLVM's debug info does not.

The file is not preprocessed, and may have changed since the build. So no value comes from it,
and it only confirms the line that the debug info gives for a `return`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from bpfload.errors import UsageError
from bpfload.formats.elf.file import read_file
from bpfload.tuples import NamedTuple

MAX_SIZE = 16 << 20  # debug info may name any file
_MOST_LINES, _LONGEST_LINE = 2000, 1000  # of one function; what is beyond is not looked at
_TOKEN = re.compile(
    r"""/[/*]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\w+|->|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])?=|\S"""
)
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\n|.)*)", re.MULTILINE)
_STEPS = {"++", "--"}
_LOOPS = {"for", "while", "do", "loop"}
_JUMPS = {"return", "goto", "break", "continue"}
_Token = tuple[int, int, str]  # its line, its column and its text


class SourceRange(NamedTuple):
    """A statement, or a part of one. Each end is a line and a column."""

    start: tuple[int, int]
    end: tuple[int, int]
    words: tuple[str, ...]

    def holds(self, line: int, column: int) -> bool:
        return self.start <= (line, column) <= self.end


def lines_of(path: str) -> list[str]:
    """Empty if the file is not at hand."""
    try:
        data = read_file(path)[:MAX_SIZE]
    except UsageError:
        return []
    return [line.decode("utf-8-sig", "replace") for line in data.splitlines()]


# A glob asks about thousands of functions in one file.
_recent_lines = lru_cache(maxsize=4)(lines_of)


def assignments(path: str, declared: int, name: str) -> set[int] | None:
    """The lines on which a function assigns to a name. `declared` is its first line.

    None if there may be more: the source is absent or another, or it lends the variable out.
    """
    body = _body(path, declared)
    heading = takewhile(lambda token: token[2] != "{", _tokens(path, declared))
    if not body or all(word != name for *_, word in (*heading, *body)):
        return None
    words, found, in_macro = ["", *(word for _, word in body)], set(), [False]
    for before, (line, word), after in zip(words, body, words[2:], strict=False):
        if word == "(":
            in_macro.append(in_macro[-1] or _macros(path).get(before, before.isupper()))
        elif word == ")" and in_macro[1:]:
            in_macro.pop()
        elif word == name and before not in (".", "->") and after not in ("->", "["):
            # `*p = 0` changes something else.
            if before in _STEPS or after in _STEPS or (after in _ASSIGNMENTS and before != "*"):
                found.add(line)
            elif before in ("&", "mut") or (in_macro[-1] and after in (",", ")")):
                return None
    return found


@lru_cache(maxsize=4)
def _macros(path: str) -> dict[str, bool]:
    """Whether each macro that a file defines can change an argument."""
    found: dict[str, bool] = {}
    for name, text in _DEFINITION.findall("\n".join(_recent_lines(path))):
        words = set(_TOKEN.findall(text.replace("\\\n", " ")[:_LONGEST_LINE]))
        found[name] = found.get(name, False) or bool(words & {"&", *_STEPS, *_ASSIGNMENTS})
    return found


def is_in_loop(path: str, declared: int, line: int) -> bool:
    """Whether a line starts inside a loop of the function declared on line `declared`."""
    # For each open brace, and last for the statement being read: is it a loop's?
    loops, parentheses = [False], 0
    for number, word in _body(path, declared):
        if number >= line:
            return any(loops)
        parentheses += (word == "(") - (word == ")")
        if word in _LOOPS:
            loops[-1] = True
        elif word == "{":
            loops.append(False)
        elif word == "}":
            loops[-2:] = [False]
        elif word == ";" and not parentheses:
            loops[-1] = False
    return False


def statements(path: str, declared: int, keyword: str) -> list[SourceRange]:
    """Those that start with a keyword, in the function that is declared on a line."""
    tokens = _placed_body(path, declared)
    starts = (index for index, token in enumerate(tokens) if token[2] == keyword)
    return [_range(tokens[start : _end_of(tokens, start, (";",))]) for start in starts]


def guards(path: str, declared: int) -> list[SourceRange]:
    """The heads of its `if` and `switch` statements that may decide by which `return` it leaves."""
    tokens, found = _placed_body(path, declared), []
    for start in (index for index, token in enumerate(tokens) if token[2] in ("if", "switch")):
        head = _end_of(tokens, start, (")", "}"))
        end = _end_of(tokens, head, (";", "}"))
        while end < len(tokens) and tokens[end][2] == "else":
            end = _end_of(tokens, end, (";", "}"))
        if any(word in _JUMPS for _, _, word in tokens[start:end]):
            found.append(_range(tokens[start:head]))
    return found


def _end_of(tokens: Sequence[_Token], start: int, last: Sequence[str]) -> int:
    """The index after the first of `last` that no bracket encloses, or that of a bracket around."""
    depth = 0
    for index in range(start, len(tokens)):
        word = tokens[index][2]
        depth += (word in ("(", "{")) - (word in (")", "}"))
        if depth < 0 or (depth == 0 and word in last):
            return index + (depth == 0)
    return len(tokens)


def _range(tokens: Sequence[_Token]) -> SourceRange:
    return SourceRange(tokens[0][:2], tokens[-1][:2], tuple(word for _, _, word in tokens))


def is_brace(path: str, line: int, column: int) -> bool:
    """Whether a block ends there, as the code that cleans up after it says."""
    return "".join(_recent_lines(path)[line - 1 : line])[column - 1 : column] == "}"


def _body(path: str, declared: int) -> list[tuple[int, str]]:
    return [(line, word) for line, _, word in _placed_body(path, declared)]


@lru_cache(maxsize=64)
def _placed_body(path: str, declared: int) -> list[_Token]:
    """Each word and mark from the function's opening brace to its closing one."""
    body, depth = list[_Token](), 0
    for token in _tokens(path, declared):
        depth += (token[2] == "{") - (token[2] == "}")
        if depth > 0 or body:
            body.append(token)
        if depth <= 0 and body:
            break
    return body


def _tokens(path: str, first: int) -> Iterator[_Token]:
    in_comment = False
    for number, whole in enumerate(_recent_lines(path)[first - 1 : first - 1 + _MOST_LINES], first):
        line, at = whole[:_LONGEST_LINE], 0
        while True:
            if in_comment:
                if (end := line.find("*/", at)) < 0:
                    break
                in_comment, at = False, end + 2
            found = _TOKEN.search(line, at)
            if found is None or found[0] == "//":
                break
            in_comment, at = found[0] == "/*", found.end()
            if not in_comment:
                yield number, found.start() + 1, found[0]
