"""What a source file shows, where it is at hand, and LLVM's debug info does not.

The file is not preprocessed, and may have changed since the build. So no value comes from it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

from bpfload.errors import UsageError
from bpfload.formats.elf.file import read_file

MAX_SIZE = 16 << 20  # debug info may name any file
_MOST_LINES, _LONGEST_LINE = 2000, 1000  # of one function; what is beyond is not looked at
_TOKEN = re.compile(
    r"""/[/*]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\w+|->|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])?=|\S"""
)
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\n|.)*)", re.MULTILINE)
_STEPS = {"++", "--"}
_LOOPS = {"for", "while", "do", "loop"}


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
    heading = takewhile(lambda token: token[1] != "{", _tokens(path, declared))
    if not body or all(word != name for _, word in (*heading, *body)):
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


@lru_cache(maxsize=64)
def _body(path: str, declared: int) -> list[tuple[int, str]]:
    """Each word and mark from the function's opening brace to its closing one, with its line."""
    body, depth = list[tuple[int, str]](), 0
    for number, word in _tokens(path, declared):
        depth += (word == "{") - (word == "}")
        if depth > 0 or body:
            body.append((number, word))
        if depth <= 0 and body:
            break
    return body


def _tokens(path: str, first: int) -> Iterator[tuple[int, str]]:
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
                yield number, found[0]
