"""What bpfload reads in a source, and the changes that it makes. No line moves.

bcc rewrites a function's parameters into reads of the calling convention's registers. For a
probe with arguments, each is then assigned again from a marked load, which `front` points at the
value that the prologue fetched. And bcc keeps BTF only for what tables hold, so each struct
gets a table, which `front` drops.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload.tuples import NamedTuple

ARGUMENT_MARK = 9  # the src of a wide load whose immediate is a register's number
TYPE_TABLE = "bpfload_type_"

_NOT_CODE = re.compile(r"//[^\n]*|/\*.*?\*/|\"(?:[^\"\\\n]|\\.)*\"|'(?:[^'\\\n]|\\.)'", re.DOTALL)
_LANDMARK = re.compile(
    r"^[ \t]*#[ \t]*(?P<directive>\w+)(?:[^\n\\]|\\.)*"
    r"|(?P<typedef>\btypedef\s+)?\bstruct\b\s*(?:__attribute__\s*\(\([^{};]*?\)\)\s*)?"
    r"(?P<tag>\w*)\s*(?P<opens>{)|{|}(?:\s*(?P<alias>\w+)\s*;)?",
    re.MULTILINE | re.DOTALL,
)


class SourceFunction(NamedTuple):
    parameters: list[str]  # as declared
    body: int  # where the text after its opening brace starts

    @property
    def names(self) -> list[str]:
        return [re.findall(r"\w+", declared.split("[")[0])[-1] for declared in self.parameters]


def definitions(source: str, function: str) -> list[SourceFunction]:
    """Several, where #if chooses between them. None, where a macro writes the function."""
    pattern = rf"\b{re.escape(function)}\s*\(([^(){{}};]*)\)\s*{{"
    return [
        SourceFunction([p.strip() for p in match[1].split(",") if re.search(r"\w", p)], match.end())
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


def function_names(source: str) -> list[str]:
    """Return the names of the functions that have parameters besides ctx."""
    pattern = r"\b(\w+)\s*\([^(){};,]*,[^(){};]*\)\s*{"
    return list(dict.fromkeys(re.findall(pattern, _code_only(source))))


def renamed(source: str, function: str, name: str) -> str:
    for match in reversed([*re.finditer(rf"\b{function}(?=\s*\()", _code_only(source))]):
        source = source[: match.start()] + name + source[match.end() :]
    return source


def pinned_tables(source: str) -> dict[str, str]:
    """Return the path of each BPF_TABLE_PINNED, by the table's name."""
    pattern = r'\bBPF_TABLE_PINNED\s*\((?:[^,;]*,){3}\s*(\w+)\s*,[^;"]*"([^"]+)"'
    code = _code_only(source)
    return {m[1]: m[2] for m in re.finditer(pattern, source) if code[m.start()] != " "}


def keep_types(source: str) -> str:
    tables = (
        f"BPF_ARRAY({TYPE_TABLE}{number}, {name}, 1);\n"
        for number, name in enumerate(["int", *_structs(source)])
    )
    return source + "\n" + "".join(tables)


def inner_table(source: str, table: str) -> str:
    pattern = rf'\bBPF_(?:ARRAY|HASH)_OF_MAPS\s*\(\s*{table}\s*,[^;"]*"(\w+)"'
    code = _code_only(source)
    found = {m[1] for m in re.finditer(pattern, source) if code[m.start()] != " "}
    return found.pop() if len(found) == 1 else ""


def submitted_structs(source: str, table: str) -> set[str]:
    """For each variable that is sent to the table, the tag in its last declaration before that."""
    code, tags = _code_only(source), set()
    call = rf"\b{table}\s*\.\s*(?:perf_submit\s*\([^,;]*,|ringbuf_(?:output|submit)\s*\()"
    for sent in re.finditer(call + r"\s*&?\s*(\w+)\s*,", code):
        declared = re.findall(rf"\bstruct\s+(\w+)[\s*]+{sent[1]}\b", code[: sent.start()])
        tags.add(declared[-1] if declared else "")
    return tags


def logarithm_in_key(source: str, table: str, members: Sequence[str]) -> str | None:
    """The member of the key that always comes from bpf_log2l, or "" if the whole key does.

    BPF_HISTOGRAM does not tell: tools use it for linear counts and for sums too.
    """
    code = _code_only(source)
    keys = _expressions_after(rf"\b{table}\s*\.\s*(?:atomic_)?increment\s*\(", code)

    def holds_logarithm(target: str) -> bool:
        values = set(_expressions_after(rf"{target}\s*=(?!=)", code)) - {"0"}
        changed = re.search(rf"{target}\s*(?:\+\+|--|(?:[-+*/%|&^]|<<|>>)=)", code)
        return bool(values) and not changed and all(map(_is_logarithm, values))

    if not keys:
        return None
    if members:
        return next((name for name in members if holds_logarithm(rf"\.\s*{name}")), None)
    logarithms = (
        holds_logarithm(rf"\b{key}") if key.isidentifier() else _is_logarithm(key) for key in keys
    )
    return "" if all(logarithms) else None


def _is_logarithm(expression: str) -> bool:
    return expression == "bpf_log2l()"


def _expressions_after(pattern: str, code: str) -> list[str]:
    """Each without its spaces, and without what is inside its brackets."""
    found = []
    for match in re.finditer(pattern, code):
        outline, depth = "", 0
        for char in code[match.end() :]:
            if not depth and char in ",;)}":
                break
            depth -= char == ")"
            outline += "" if depth else char.strip()
            depth += char == "("
        found.append(outline)
    return found


def _structs(source: str) -> list[str]:
    """Those defined outside any function and any #if, and so certain to exist at the end."""
    found, depth, conditions, wants_alias = [], 0, 0, False
    for match in _LANDMARK.finditer(_code_only(source)):
        if directive := match["directive"]:
            conditions += directive.startswith("if") - (directive == "endif")
        elif match[0].endswith("{"):
            if not depth and not conditions:
                found += [f"struct {match['tag']}"] if match["tag"] else []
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
