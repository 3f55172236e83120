"""The decorators that say when a script's functions run. Each leaves its function as it is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Literal, TypeVar

from bpfload.errors import UsageError
from bpfload.tuples import NamedTuple

F = TypeVar("F", bound=Callable[..., Any])
MAX_STRING_SIZE, MAX_LOOPS = 4096, 4096
_ROLES = "__bpfload_roles__"
_DEFERRED = 0x20 | 0x80 | 0x200  # a code's flags: generator, coroutine, async generator
VARARGS = 0x4


class AtPoint(NamedTuple):
    """One place where a handler runs, as `@on` was given it."""

    definition: str
    binary: str | None = None
    module: str | None = None
    optional: bool = False
    string_size: int = 256
    max_loops: int | None = None
    any_task: bool = False


class AtMoment(NamedTuple):
    """When a plain function runs."""

    moment: Literal["start", "interval", "event", "end"]
    seconds: float = 0


_decorated: ContextVar[list[FunctionType] | None] = ContextVar("decorated", default=None)


def on(
    *points: str,
    binary: str | os.PathLike[str] | None = None,
    module: str | None = None,
    optional: bool = False,
    string_size: int = 256,
    max_loops: int | None = None,
    any_task: bool = False,
) -> Callable[[F], F]:
    """Run a function in the kernel, at each of these points. Its parameters are variables there.

    points       definitions as `bpfload probe` takes them; a leading ! makes a tail call's target
    binary       the program or library that has the points; or `module`, a module of the kernel
    optional     leave out a point that does not exist
    string_size  the room for each string that is read, with its NUL
    max_loops    the most passes of a loop whose length is not known; by default up to 256
    any_task     run whoever is traced, as for a kernel's event that comes in an interrupt
    """
    if not points or not all(isinstance(point, str) for point in points):
        raise UsageError("@on needs a point, as text", remedy='@on("FUNCTION", binary="./app")')
    _check_range("string_size", string_size, 8, MAX_STRING_SIZE)
    _check_range("max_loops", 1 if max_loops is None else max_loops, 1, MAX_LOOPS)
    path = None if binary is None else os.fspath(binary)
    options = path, module, optional, string_size, max_loops, any_task
    roles = [AtPoint(point, *options) for point in points]
    return lambda function: _marked(function, *roles)


def at_start(function: F) -> F:
    """Run a plain function once the maps exist, and before any handler."""
    return _marked(function, AtMoment("start"))


def at_interval(seconds: float) -> Callable[[F], F]:
    """Run a plain function every so many seconds."""
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise UsageError("@at_interval needs a number of seconds above 0", remedy="@at_interval(1)")
    return lambda function: _marked(function, AtMoment("interval", seconds))


def at_event(function: F) -> F:
    """Run a plain function for each `emit`. It gets the event, and nobody else does."""
    return _marked(function, AtMoment("event"))


def at_end(function: F) -> F:
    """Run a plain function once the handlers have stopped. `run` then prints no maps itself."""
    return _marked(function, AtMoment("end"))


def roles_of(value: object) -> tuple[AtPoint | AtMoment, ...]:
    return vars(value).get(_ROLES, ()) if isinstance(value, FunctionType) else ()


@contextmanager
def collecting() -> Iterator[list[FunctionType]]:
    """Note each function that is decorated meanwhile, even if another then takes its name."""
    found: list[FunctionType] = []
    token = _decorated.set(found)
    try:
        yield found
    finally:
        _decorated.reset(token)


def _marked(function: F, *roles: AtPoint | AtMoment) -> F:
    if not isinstance(function, FunctionType):
        raise UsageError(f"{function!r} is not a function", remedy="one that is written with def")
    if isinstance(roles[0], AtMoment):
        _check_plain(function, roles[0].moment)
    vars(function)[_ROLES] = (*roles, *roles_of(function))
    if (found := _decorated.get()) is not None:
        found.append(function)
    return function


def _check_plain(function: FunctionType, moment: str) -> None:
    name, code, given = function.__name__, function.__code__, int(moment == "event")
    if code.co_flags & _DEFERRED:
        cause = "a call of it would not run its body"
        raise UsageError(f"{name} cannot be async or yield", cause, "a def that calls asyncio.run")
    needed = code.co_argcount - len(function.__defaults__ or ())
    if needed > given or (code.co_argcount < given and not code.co_flags & VARARGS):
        what = f"@at_{moment} calls {name} with {'the event' if given else 'no arguments'}"
        raise UsageError(what, remedy=f"def {name}({'event' if given else ''}):")


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise UsageError(f"{name} cannot be {value!r}", remedy=f"a number from {least} to {most}")
