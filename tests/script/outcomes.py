"""Runs a script for `target` of records.c: in CPython, in the interpreter and in the kernel."""

import ast
import collections
import copy
import ctypes
import io
import operator
import sys
import traceback
import warnings
from contextlib import contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import NamedTuple

import bpfload
from bpfload.errors import GapWarning
from bpfload.script import Histogram, Stats
from bpfload.testing import Sandbox
from tests.script.random_handlers import BOUNDS, PARAMETERS

_RAISED = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)
_RAISED += (ValueError,)
_OPERATORS = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "FloorDiv": operator.floordiv,
    "Mod": operator.mod, "Pow": operator.pow, "LShift": operator.lshift, "RShift": operator.rshift,
    "BitAnd": operator.and_, "BitOr": operator.or_, "BitXor": operator.xor, "Div": operator.truediv,
    "USub": operator.neg, "UAdd": operator.pos, "Invert": operator.invert, "Not": operator.not_,
}  # fmt: skip
_RING = (ast.Add, ast.Sub, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor, ast.USub, ast.Invert)


class Outcome(NamedTuple):
    printed: list
    events: list
    ended: dict  # the number of runs that ended early, by line
    state: dict  # the maps that have entries, and the global numbers


def in_cpython(path, calls):
    events, ended = [], collections.Counter()
    names = _executed(ast.parse(path.read_text()), path, events)
    with redirect_stdout(io.StringIO()) as printed, _unspecialized():
        for arguments in calls:
            try:
                _call(names, arguments)
            except _RAISED as error:
                frames = traceback.extract_tb(error.__traceback__)
                ended[[f.lineno for f in frames if f.filename == str(path)][-1]] += 1
    state = {
        name: value.summary() if isinstance(value, _Samples) else value
        for name, value in _state(names).items()
    }
    return Outcome(printed.getvalue().splitlines(), events, dict(ended), state)


def in_interpreter(path, calls):
    def filled(record):  # a tag may leave no room for its NUL
        return record and record | {
            "tag": record["tag"].encode().ljust(8, b"\0"),
            "next": filled(record["next"]),
        }

    box = Sandbox(path)
    for arguments in calls:
        box.call("handler", **arguments | {"r": filled(arguments["r"])})
    return _outcome(box.printed, box.events("events"), box.gaps, box.maps, box.variables)


def in_kernel(path, calls, program):
    lines = [len(calls)]
    for arguments in calls:
        lines += _lines(arguments["r"])
        lines += [*(arguments[name] for name in PARAMETERS), *_text_lines(arguments["s"])]
    (given := path.with_suffix(".calls")).write_text("".join(f"{line}\n" for line in lines))
    with (
        redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(),
        bpfload.load(path) as session,
    ):
        warnings.simplefilter("ignore", GapWarning)
        session.spawn([program, given])
        events = list(session.events())
        assert session.wait() == 0
        session.finish()
        lines = printed.getvalue().splitlines()
        return _outcome(lines, events, session.gaps, session.run.maps, session.variables)


def differences(found, expected):
    """A map or a global that no handler uses is not among those that are found."""
    state = {name: expected.state[name] for name in found.state}
    pairs = zip(Outcome._fields, found, expected._replace(state=state), strict=True)
    return {
        field: (ours, theirs) for field, ours, theirs in pairs if _typed(ours) != _typed(theirs)
    }


def _typed(value):
    """Mark the bools, as True equals 1."""
    if isinstance(value, dict):
        return {_typed(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_typed, value))
    return ("a bool", value) if isinstance(value, bool) else value


def within_64_bits(path, calls):
    """Leave out the calls in which a number leaves the range in which a handler is exact."""
    tree = ast.fix_missing_locations(_Checking().visit(ast.parse(path.read_text())))
    names, kept = _executed(tree, path, [], checked=_checked), []
    with redirect_stdout(io.StringIO()):
        for arguments in calls:
            before = copy.deepcopy(_state(names))
            try:
                _call(names, arguments)
            except _TooLarge:
                names |= before
                continue
            except _RAISED:
                pass
            kept.append(arguments)
    return kept


@contextmanager
def _unspecialized():
    """Otherwise Python 3.11 may blame the line before for an unbound variable."""
    sys.setprofile(lambda *_: None)
    try:
        yield
    finally:
        sys.setprofile(None)


class _TooLarge(Exception):
    pass


class _Checking(ast.NodeTransformer):
    """Turns each operator into a call of `checked`, but for those under a mask."""

    def visit_BinOp(self, node):
        if isinstance(node.op, ast.BitAnd) and isinstance(node.right, ast.Constant):
            return self._masked(node)
        return self._checked(node.op, node.left, node.right)

    def visit_UnaryOp(self, node):
        return self._checked(node.op, node.operand)

    def visit_AugAssign(self, node):
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        old = ast.Name(node.target.id, ast.Load())
        return ast.Assign([node.target], self._checked(node.op, old, node.value))

    def _masked(self, node):
        if not isinstance(getattr(node, "op", None), _RING):
            return self.visit(node)
        if isinstance(node, ast.UnaryOp):
            return ast.UnaryOp(node.op, self._masked(node.operand))
        return ast.BinOp(self._masked(node.left), node.op, self._masked(node.right))

    def _checked(self, op, *operands):
        is_u64 = [ast.Constant(getattr(each, "attr", "") == "u64") for each in operands]
        arguments = [ast.Constant(type(op).__name__), ast.Tuple(is_u64, ast.Load())]
        return ast.Call(
            ast.Name("checked", ast.Load()), [*arguments, *map(self.visit, operands)], []
        )


def _checked(name, is_u64, *operands):
    if name == "LShift" and operands[1] > 200:
        raise _TooLarge
    result = _OPERATORS[name](*operands)
    if type(result) is int:
        pairs = list(zip(is_u64, operands, strict=True))[: 1 if name == "LShift" else 2]
        is_unsigned = any(is_so or operand >= 1 << 63 for is_so, operand in pairs)
        if not -(1 << 63) <= result < 1 << 63 + is_unsigned:
            raise _TooLarge
    return result


class _Samples:
    """Stands for a Histogram or a Stats, and keeps every value."""

    def __init__(self, is_stats=False, step=None):
        self.is_stats, self.step, self.values, self.parts = is_stats, step, [], {}

    def __getitem__(self, key):
        return self.parts.setdefault(key, _Samples(self.is_stats, self.step))

    def add(self, value):
        self.values.append(value)

    def summary(self):
        if not (values := self.values):
            return {key: part.summary() for key, part in self.parts.items() if part.values}
        if self.is_stats:
            return {
                "count": len(values),
                "sum": sum(values),
                "min": min(values),
                "max": max(values),
            }
        return dict(collections.Counter(map(self._bucket, values)))

    def _bucket(self, value):
        if self.step:
            return (low := value - value % self.step), low + self.step - 1
        high = (1 << value.bit_length()) - 1
        low = high - high // 2
        return (low, high) if value >= 0 else (-high, -low)


def _executed(tree, path, events, **more):
    """Python's own types take the place of what the first line imports."""

    def cast(type, value):
        return getattr(ctypes, f"c_{'u' * (type[0] == 'u')}int{type[1:]}")(value).value

    names = {
        "Hash": dict, "Counter": collections.Counter, "Histogram": _Samples,
        "Stats": lambda: _Samples(is_stats=True), "cast": cast,
        "emit": lambda **fields: events.append(fields),
        "on": lambda *_, **__: lambda function: function, **more,
    }  # fmt: skip
    del tree.body[0]
    exec(compile(tree, str(path), "exec"), names)
    return names


def _state(names):
    kinds = dict | int | _Samples
    return {n: value for n, value in names.items() if isinstance(value, kinds) and n[0] != "_"}


def _call(names, arguments):
    def struct(value):
        if not isinstance(value, dict):
            return value
        return SimpleNamespace(**{name: struct(item) for name, item in value.items()})

    names["handler"](**vars(struct(arguments)))


def _outcome(printed, events, gaps, maps, variables):
    ended = collections.Counter()
    for gap in gaps:
        ended[gap.details["line"]] += gap.count
    state = {name: _summary(found) for name, found in maps.items()} | dict(variables)
    return Outcome(printed, [dict(event) for event in events], dict(ended), state)


def _summary(found):
    if isinstance(found, Histogram | Stats) and found.is_keyed:
        return {key: _summary(part) for key, part in found.items()}
    if isinstance(found, Stats):
        return {name: found[name] for name in ("count", "sum", "min", "max") if found.count}
    return {key: n for key, n in found.items() if n or not isinstance(found, Histogram)}


def _lines(record):
    if record is None:
        return [0]
    numbers = [*(int(record[name]) for name in BOUNDS), *record["codes"], *record["inner"].values()]
    texts = [line for name in ("tag", "name", "path") for line in _text_lines(record[name])]
    return [1, *numbers, *texts, *_lines(record["next"])]


def _text_lines(text):
    return [0] if text is None else [1, text]
