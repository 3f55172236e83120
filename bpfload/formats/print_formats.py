"""Reads from a tracepoint's `print fmt` how the kernel itself shows each field."""

from __future__ import annotations

import re
from collections.abc import Iterator

from bpfload.tuples import NamedTuple

_STRING = r'"(?:[^"\\]|\\.)*"'
_CONVERSION = r"%(?:%|([-+ #0-9.*]*)(?:hh|h|ll|l|z|t|j|L)?(p[A-Za-z0-9]*|[a-zA-Z]))"
_FIELD = r"[(\s]*(?:\([\w\s*]+\)[(\s]*)?&?[(\s]*REC->(\w+)[)\s]*"
_POINTERS = {"[sSfF]$": "symbol", "[Ii][46]c?$": "ip", "[Ii]S": "sockaddr"}


class NameTable(NamedTuple):
    """A call of __print_flags or __print_symbolic."""

    are_flags: bool
    entries: tuple[tuple[str, str], ...]  # the C text of a value, and its name
    mask: str = ""  # the C text of what the field is and-ed with
    zero: str = ""  # what is shown where no flag is set


def printed_pointers(description: str) -> dict[str, str]:
    """Return "symbol", "ip" or "sockaddr" for each field that printk's %p shows as one."""
    line = description.partition("\nprint fmt: ")[2]
    if not re.search("%p[sSfFIi]", line):
        return {}
    template, *arguments = _arguments(line, 0)
    found, rest = dict[str, str](), iter(arguments)
    for widths, conversion in re.findall(_CONVERSION, template):
        taken = [next(rest, "") for _ in range(widths.count("*") + bool(conversion))]
        if conversion.startswith("p") and (field := re.fullmatch(_FIELD, taken[-1])):
            ways = (way for letters, way in _POINTERS.items() if re.match(letters, conversion[1:]))
            found.update((field[1], way) for way in ways)
    return found


def name_tables(description: str) -> dict[str, NameTable]:
    """Return the table of each field that has exactly one, as others show only parts of it."""
    found: dict[str, list[NameTable | None]] = {}
    for call in re.finditer(r"(\?[(\s]*)?__print_(flags|symbolic)(?:_u64)?\(", description):
        subject, *rows = parts = list(_arguments(description, call.end()))
        field = re.fullmatch(rf"{_FIELD}(?:&([^&?|]*(?:\(.*\))?)\s*)?", subject, re.DOTALL)
        pairs = (re.fullmatch(rf"\s*\{{(.*),\s*({_STRING})\s*\}}\s*", row) for row in rows)
        entries = tuple((pair[1].strip(), pair[2][1:-1]) for pair in pairs if pair)
        end = call.end() + sum(len(part) + 1 for part in parts)
        may_be_none = call[1] and call[2] == "flags"
        otherwise = (
            re.compile(r'[)\s]*:\s*"(\w+)"').match(description, end) if may_be_none else None
        )
        table = field and NameTable(
            call[2] == "flags",
            entries,
            _balanced(field[2] or ""),
            otherwise[1] if otherwise else "",
        )
        for name in re.findall(r"REC->(\w+)", subject):
            found.setdefault(name, []).append(table)
    return {name: t for name, (t, *others) in found.items() if t and all(t == o for o in others)}


def _arguments(text: str, start: int) -> Iterator[str]:
    """Split at the commas, up to the end or to a bracket that closes."""
    depth, end = 0, len(text)
    for mark in re.compile(rf"{_STRING}|'(?:[^'\\]|\\.)'|[(){{}},]").finditer(text, start):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if depth < 0:
            end = mark.start()
            break
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:end]


def _balanced(text: str) -> str:
    """Drop the closing brackets of those that were opened before it."""
    return next(_arguments(text, 0)).strip()
