"""The two additions that bpfload makes to a source before bcc sees it. No line moves.

bcc rewrites a function's parameters into reads of the calling convention's registers. For a
probe with arguments, each is then assigned again from a marked load, which `front` points at the
value that the prologue fetched. And bcc keeps BTF only for what tables hold, so each struct
gets a table, which `front` drops.
"""

from __future__ import annotations

import re
from typing import NamedTuple

ARGUMENT_MARK = 9  # the src of a wide load whose immediate is a register's number
TYPE_TABLE = "bpfload_type_"

_NOT_CODE = re.compile(r"//[^\n]*|/\*.*?\*/|\"(?:[^\"\\\n]|\\.)*\"|'(?:[^'\\\n]|\\.)'", re.DOTALL)
_LANDMARK = re.compile(
    r"^[ \t]*#[ \t]*(?P<directive>\w+)(?:[^\n\\]|\\.)*"
    r"|(?P<typedef>\btypedef\s+)?\bstruct\b\s*(?:__attribute__\s*\(\([^{};]*?\)\)\s*)?"
    r"(?P<tag>\w*)\s*(?P<opens>{)|{|}(?:\s*(?P<alias>\w+)\s*;)?",
    re.MULTILINE | re.DOTALL,
)


class Definition(NamedTuple):
    parameters: list[str]  # as declared
    body: int  # where the text after its opening brace starts

    @property
    def names(self) -> list[str]:
        return [re.findall(r"\w+", declaration)[-1] for declaration in self.parameters]


def definitions(source: str, function: str) -> list[Definition]:
    """Several, where #if chooses between them. None, where a macro writes the function."""
    pattern = rf"\b{re.escape(function)}\s*\(([^(){{}};]*)\)\s*{{"
    return [
        Definition([p.strip() for p in match[1].split(",") if re.search(r"\w", p)], match.end())
        for match in re.finditer(pattern, _code_only(source))
    ]


def take_fetched_arguments(source: str, function: str) -> str:
    for definition in reversed(definitions(source, function)):
        assignments = "".join(
            f" {name} = (typeof({name}))bpf_pseudo_fd({ARGUMENT_MARK}, {register});"
            for register, name in enumerate(definition.names[1:], 2)
        )
        source = source[: definition.body] + assignments + source[definition.body :]
    return source


def keep_types(source: str) -> str:
    tables = (
        f"BPF_ARRAY({TYPE_TABLE}{number}, {name}, 1);\n"
        for number, name in enumerate(["int", *_structs(source)])
    )
    return source + "\n" + "".join(tables)


def _structs(source: str) -> list[str]:
    """Those defined outside any function and any #if, and so certain to exist at the end."""
    found, depth, conditions, wants_alias = [], 0, 0, False
    for match in _LANDMARK.finditer(_code_only(source)):
        if directive := match["directive"]:
            conditions += directive.startswith("if") - (directive == "endif")
        elif match[0].endswith("{"):
            if not depth and not conditions:
                found += [f"struct {match['tag']}"] * bool(match["tag"])
                wants_alias = bool(match["typedef"] and not match["tag"])
            depth += 1
        else:
            depth -= 1
            if not depth and wants_alias and match["alias"]:
                found.append(match["alias"])
            wants_alias = wants_alias and bool(depth)
    return found


def _code_only(source: str) -> str:
    """With comments and literals blanked, and every offset kept."""
    return _NOT_CODE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), source)
