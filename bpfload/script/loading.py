"""From a file or from functions to a script, which is compiled once there is a Target."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.util import decode_source
from types import FunctionType, ModuleType
from typing import Any

from bpfload.errors import FormatError, UsageError, suggest, within
from bpfload.formats.elf.file import read_file
from bpfload.lang import codec
from bpfload.lang.syntax import Span
from bpfload.script.decorators import AtPoint, collecting, roles_of
from bpfload.script.source import SOURCE_LINES, OuterName, raised_in
from bpfload.tuples import NamedTuple

_MODULE, _SETTER = "__script__", "__bpfload_set__"
_SETTABLE = (int, str, float, tuple, list, set, frozenset, type(None))


class Script(NamedTuple):
    path: str
    functions: Sequence[FunctionType]
    given: Mapping[str, object]  # the constants as the caller gave them
    overrides: dict[str, object]  # those that its functions' own globals do not show
    module: ModuleType | None  # if it is a file that we have run

    @property
    def handlers(self) -> dict[str, FunctionType]:
        found: dict[str, FunctionType] = {}
        for function in self.functions:
            if any(isinstance(role, AtPoint) for role in roles_of(function)):
                numbered = (f"{function.__name__}_{n}" for n in range(2, len(found) + 3))
                found[next(n for n in (function.__name__, *numbered) if n not in found)] = function
        return found

    def importable(self) -> AbstractContextManager[None]:
        """Its plain functions may import a neighbour late, or have their classes pickled."""
        return _as_main(self.module) if self.module else nullcontext()

    def with_constants(self, constants: Mapping[str, object]) -> Script:
        if not constants or constants == self.given:
            return self
        return (
            run_file(self.path, constants)
            if self.module
            else of_functions(self.functions, constants)
        )


def run_file(path: str, constants: Mapping[str, object]) -> Script:
    """A constant takes its new value as it is assigned, so all that is derived from it follows."""
    module, first_values = ModuleType(_MODULE), dict[str, object]()
    tree, lines = _parsed(path)

    def setter(name: str, value: object) -> object:
        first_values.setdefault(name, value)
        return _converted(name, constants[name], value) if name in constants else value

    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), value=ast.expr() as value
            ):
                call = ast.Call(ast.Name(_SETTER, ast.Load()), [ast.Constant(name), value], [])
                statement.value = ast.fix_missing_locations(ast.copy_location(call, value))
    vars(module).update(
        {"__file__": os.path.abspath(path), _SETTER: setter, SOURCE_LINES: {path: lines}}
    )
    with collecting() as functions, _as_main(module):
        try:
            exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
        except SyntaxError as error:
            raise _bad_syntax(path, error) from None
        except Exception as error:
            raise raised_in(path, error) from error
    _check_names(constants, first_values)
    script = Script(path, _decorated([*functions, *vars(module).values()]), constants, {}, module)
    return _with_handlers(script)


def of_functions(source: object, constants: Mapping[str, object]) -> Script:
    """Take one handler, a list of decorated functions, or a module that has them."""
    given = list(source) if isinstance(source, Iterable) else [source]
    for each in given:
        if not (roles_of(each) or isinstance(each, ModuleType)):
            name = getattr(each, "__name__", repr(each))
            raise UsageError(
                f"{name} is no handler", remedy='@on("POINT") above it, from bpfload.script'
            )
    functions = _decorated(
        f
        for each in given
        for f in (vars(each).values() if isinstance(each, ModuleType) else [each])
    )
    outer: dict[str, object] = {}
    for function in functions:
        for name in (*function.__globals__, *function.__code__.co_freevars) if constants else ():
            outer[name] = OuterName(function, name).get()
    _check_names(constants, outer)
    overrides = {name: _converted(name, value, outer[name]) for name, value in constants.items()}
    path = functions[0].__code__.co_filename if functions else "the script"
    return _with_handlers(Script(path, functions, constants, overrides, None))


def _parsed(path: str) -> tuple[ast.Module, list[str]]:
    try:
        source = decode_source(bytes(read_file(path)))
        return ast.parse(source, path), [line + "\n" for line in source.split("\n")]
    except SyntaxError as error:
        raise _bad_syntax(path, error) from None
    except (MemoryError, RecursionError):  # the first is for its parser's own stack
        raise FormatError(f"{path} is nested too deeply for Python") from None
    except ValueError as error:
        raise FormatError(
            f"{path} is not Python's text", str(error), "saving it as UTF-8"
        ) from None


def _bad_syntax(path: str, error: SyntaxError) -> FormatError:
    found, column = FormatError(error.msg), error.offset or 1
    found.where.append(f"{error.filename or path}:{error.lineno or 1}:{column}")
    if not error.lineno:
        found.remedy = "saving it as UTF-8"
    return Span((error.text or "").rstrip(), column - 1, column).marking(found)


@contextmanager
def _as_main(module: ModuleType) -> Iterator[None]:
    """As when Python runs a file, its neighbours can be imported."""
    folder = os.path.dirname(module.__file__ or "")
    sys.path.append(folder)
    sys.modules[_MODULE] = module
    try:
        yield
    finally:
        with suppress(ValueError):  # the last, as the folder may have been there before
            del sys.path[-1 - sys.path[::-1].index(folder)]
        if sys.modules.get(_MODULE) is module:
            del sys.modules[_MODULE]


def _decorated(values: Iterable[Any]) -> list[FunctionType]:
    return list(dict.fromkeys(value for value in values if roles_of(value)))


def _with_handlers(script: Script) -> Script:
    if not script.handlers:
        remedy = 'a function under @on("POINT"), from bpfload.script'
        raise UsageError(f"{script.path} has no handler", remedy=remedy)
    return script


def _check_names(constants: Iterable[str], values: Mapping[str, object]) -> None:
    names = [n for n, value in values.items() if isinstance(value, _SETTABLE) and n[:2] != "__"]
    for name in constants:
        if name not in names:
            remedy = suggest(name, names) or f"a line such as `{name} = 0` at the top of the script"
            raise UsageError(f"there is no constant {name!r} to set", remedy=remedy)


def _converted(name: str, value: object, first: object) -> object:
    """Text from a command line is read as the constant's own type."""
    if not isinstance(value, str) or isinstance(first, str | None):
        return value
    with within(f"setting {name}"):
        if isinstance(first, tuple | list | set | frozenset):
            sample = next(iter(first), 0 if value.strip()[:1] in "-0123456789" else "")
            items = (item.strip() for item in value.split(","))
            return type(first)(_converted(name, item, sample) for item in items if item)
        if isinstance(first, float):
            try:
                return float(value)
            except ValueError:
                raise UsageError(f"{value!r} is not a number") from None
        number = codec.parse(None, value)
        return bool(number) if isinstance(first, bool) else number
