"""What a source file shows, where it is at hand, and LLVM's debug info does not.

The file is not preprocessed, and may have changed since the build. So it leads only to warnings.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from bpfload.elf.file import read_file
from bpfload.errors import UsageError

MAX_SIZE = 16 << 20  # debug info may name any file
_MOST_LINES, _LONGEST_LINE = 2000, 1000  # of one function; what is beyond is not looked at
_TOKEN = re.compile(
    r"""/[/*]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\w+|->|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])?=|\S"""
)
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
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


def assigned(path: str, declared: int, line: int | None = None) -> set[str]:
    """The names that a function assigns to, anywhere or on one line. `declared` is its first."""
    words = ["", *(word for number, word in _body(path, declared) if line in (None, number))]
    names = set()
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        # `*p = 0`, `s.p = 0` and `++p->n` change something else.
        is_stepped = before in _STEPS and after not in ("->", ".", "[")
        is_set = after in _STEPS or (after in _ASSIGNMENTS and before != "*")
        if is_stepped or (is_set and before not in (".", "->")):
            names.add(word)
    return set(filter(str.isidentifier, names))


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
