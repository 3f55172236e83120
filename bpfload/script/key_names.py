"""Names the parts of a map's keys, for a table's heading, by how the handlers write them."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import zip_longest

from bpfload.script.source import FunctionSource

_TELLING_FORMATS = ("errno", "symbol", "syscall")


def key_names(sources: Iterable[FunctionSource], map_name: str) -> list[str]:
    """`counts[task.comm, r.size > 9]` gives ["comm", ""]. A name counts only if all uses agree."""
    keys = (
        node.slice
        for source in sources
        for node in ast.walk(source.node)
        if isinstance(node, ast.Subscript) and _name(node.value) == map_name
    )
    uses = (map(_name, key.elts if isinstance(key, ast.Tuple) else [key]) for key in keys)
    return [names[0] if len(set(names)) == 1 else "" for names in zip_longest(*uses, fillvalue="")]


def is_subtracted_from(sources: Iterable[FunctionSource], map_name: str) -> bool:
    """Whether some handler has `map_name[...] -= ...`."""
    return any(
        isinstance(node, ast.AugAssign)
        and isinstance(node.op, ast.Sub)
        and isinstance(node.target, ast.Subscript)
        and _name(node.target.value) == map_name
        for source in sources
        for node in ast.walk(source.node)
    )


def _name(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(ast.Name("formatted"), [value, ast.Constant(str(format)), *_]):
            return format if format in _TELLING_FORMATS else _name(value)
    return ""
