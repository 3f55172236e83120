"""The text and the syntax tree of a Python function, and errors that point into it."""

from __future__ import annotations

import ast
import builtins
import linecache
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import CellType, FunctionType
from typing import TypeVar

from bpfload.asm.insn import SourceLine
from bpfload.errors import BpfError, UsageError
from bpfload.lang.syntax import Span
from bpfload.text import printable, shortened
from bpfload.tuples import NamedTuple

E = TypeVar("E", bound=BpfError)
Located = ast.expr | ast.stmt | ast.arg | ast.keyword
SOURCE_LINES = "__bpfload_lines__"  # among a script's globals: the text that was run
_LONGEST_QUOTE = 60


class OuterName:
    """A variable of the module, or of an enclosing function."""

    def __init__(self, function: FunctionType, name: str) -> None:
        self.function, self.name = function, name

    @property
    def identity(self) -> tuple[int, str]:
        return id(self._cell() or self.function.__globals__), self.name

    def get(self) -> object:
        """Raise KeyError if it has no value."""
        if cell := self._cell():
            try:
                return cell.cell_contents
            except ValueError:
                raise KeyError(self.name) from None
        found = self.function.__globals__
        return found[self.name] if self.name in found else vars(builtins)[self.name]

    def set(self, value: object) -> None:
        if cell := self._cell():
            cell.cell_contents = value
        else:
            self.function.__globals__[self.name] = value

    def _cell(self) -> CellType | None:
        names, cells = self.function.__code__.co_freevars, self.function.__closure__ or ()
        return dict(zip(names, cells, strict=True)).get(self.name)


class FunctionSource:
    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.function, self.file = function, code.co_filename
        own = function.__globals__.get(SOURCE_LINES, {}).get(self.file)
        if self.file == "<string>" and sys.argv[:1] == ["-c"]:
            own = [line + "\n" for line in sys.orig_argv[-len(sys.argv)].split("\n")]
        self.lines: Sequence[str] = own or linecache.getlines(self.file, function.__globals__)
        self._module = _parsed("".join(self.lines))
        found = self._module.functions.get((code.co_name, code.co_firstlineno))
        if found is None:
            is_lambda = code.co_name == "<lambda>"
            raise UsageError(
                f"cannot compile {code.co_name}",
                "it is a lambda" if is_lambda else f"its source is not in {self.file}",
                "a function that is written with def, in a file or a notebook",
            )
        self.node, self._quotes = found, dict[Located, str]()
        if isinstance(found, ast.AsyncFunctionDef):
            raise self.error(found, "a handler cannot wait", remedy="def, without async")

    @cached_property
    def locals(self) -> frozenset[str]:
        code = self.function.__code__
        return frozenset((*code.co_varnames, *code.co_cellvars))

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Every node in the function, and the one of which it is a part."""
        nodes = ast.walk(self.node)
        return {child: parent for parent in nodes for child in ast.iter_child_nodes(parent)}

    @cached_property
    def assignments(self) -> Counter[str]:
        """How often each name is assigned to. A parameter's first value does not count."""
        nodes = (node for node in self.parents if isinstance(node, ast.Name))
        return Counter(node.id for node in nodes if not isinstance(node.ctx, ast.Load))

    @cached_property
    def walrus_targets(self) -> set[str]:
        return {node.target.id for node in self.parents if isinstance(node, ast.NamedExpr)}

    @property
    def parameters(self) -> list[ast.arg]:
        arguments = self.node.args
        for rest in filter(None, (arguments.vararg, arguments.kwarg)):
            raise self.error(rest, "a function in the kernel takes no * or **", "", "naming each")
        return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]

    def is_changed_by_functions(self, name: str) -> bool:
        """Say whether a function of its module declares an outer name, so as to assign to it."""
        if name in self.function.__code__.co_freevars:
            return name in self._module.nonlocals
        return name in self._module.globals or name in self._assigned_in_other_cells

    def replaces(self, name: str) -> bool:
        """Say whether it assigns to an outer name, other than by += or -=."""
        for node, parent in self.parents.items() if name not in self.locals else ():
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
                operator = parent.op if isinstance(parent, ast.AugAssign) else None
                if not isinstance(operator, ast.Add | ast.Sub):
                    return True
        return False

    @cached_property
    def _assigned_in_other_cells(self) -> set[str]:
        """The functions of a notebook share their globals, and each cell is a file of its own."""
        shared = self.function.__globals__
        others = [
            each
            for each in shared.values()
            if type(each) is FunctionType and each.__globals__ is shared
            if each.__code__.co_filename != self.file
        ]
        if not others:
            return set()
        import dis

        steps = (step for each in others for step in dis.get_instructions(each))
        return {step.argval for step in steps if step.opname == "STORE_GLOBAL"}

    def decorator(self, definition: str) -> Located:
        """Give the text in a decorator that names a point, or else the last of them."""
        texts = (
            n
            for each in self.node.decorator_list
            for n in ast.walk(each)
            if isinstance(n, ast.Constant)
        )
        return next(
            (n for n in texts if n.value == definition), [self.node, *self.node.decorator_list][-1]
        )

    def line(self, node: Located) -> SourceLine:
        text = self.lines[node.lineno - 1]
        column = _characters(text, node.col_offset) + 1
        return SourceLine(self.file, node.lineno, column, text.strip())

    def quoted(self, node: Located) -> str:
        """Give the start of a node's text, on one line."""
        if node not in self._quotes:
            line, start, end = self._extent(node)
            text = line[start:end] + ("" if node.end_lineno == node.lineno else " ...")
            self._quotes[node] = shortened(text, _LONGEST_QUOTE)
        return self._quotes[node]

    def error(self, node: Located, what: str, cause: str = "", remedy: str = "") -> UsageError:
        return self.marking(node, UsageError(what, cause, remedy))

    def marking(self, node: Located, error: E) -> E:
        """Make an error point at a node, unless it points at a smaller one already."""
        if any(re.search(r":\d+:\d+$", place) for place in error.where):
            return error
        line, start, end = self._extent(node)
        error.where.insert(0, f"{self.file}:{node.lineno}:{start + 1}")
        indent, error.excerpt = len(line) - len(line.lstrip()), ""
        return Span(line.strip(), start - indent, end - indent).marking(error)

    def _extent(self, node: Located) -> tuple[str, int, int]:
        line = self.lines[node.lineno - 1].rstrip()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        return line, _characters(line, node.col_offset), _characters(line, end)


class _Module(NamedTuple):
    functions: dict[tuple[str, int], ast.FunctionDef | ast.AsyncFunctionDef]  # by name and line
    globals: set[str]
    nonlocals: set[str]


@lru_cache(maxsize=16)
def _parsed(text: str) -> _Module:
    module = _Module({}, set(), set())
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file has been edited since it was imported
        return module
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            module.functions[node.name, first] = node
        elif isinstance(node, ast.Global | ast.Nonlocal):
            (module.globals if isinstance(node, ast.Global) else module.nonlocals).update(
                node.names
            )
    return module


def _characters(line: str, offset: int | None) -> int:
    """Python counts a column in bytes."""
    return len(line.encode()[:offset].decode(errors="ignore"))


def raised_in(file: str, error: Exception) -> BpfError:
    """Give an exception of a script's plain Python as an error at its last line in that file."""
    is_ours = isinstance(error, BpfError)
    found = error if isinstance(error, BpfError) else UsageError(f"{type(error).__name__}: {error}")
    lines, entry = [], error.__traceback__
    while entry:
        lines += [entry.tb_lineno] if entry.tb_frame.f_code.co_filename == file else []
        entry = entry.tb_next
    found.where.insert(0, f"{file}:{lines[-1]}" if lines else file)
    if lines and not (is_ours and found.excerpt):
        found.excerpt = printable(linecache.getline(file, lines[-1]).strip())
    return found
