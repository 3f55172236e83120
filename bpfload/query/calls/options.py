"""Checks what the user asks of a tree, as flags or from Python."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from bpfload.errors import CommandLineError, UsageError
from bpfload.lang.syntax import Operation
from bpfload.query.options import request_of
from bpfload.query.request import Request
from bpfload.sites.callees.search import Reach
from bpfload.tuples import NamedTuple
from bpfload.units import seconds

MAX_DEPTH, MAX_FUNCTIONS = 1000, 10_000
Globs = str | Sequence[str] | None


class TreeOptions(NamedTuple):
    reach: Reach
    slower_ns: int = 0
    failed: bool = False
    syscalls: bool = False


def tree_options(
    into: Globs,
    skip: Globs,
    depth: int | None,
    most: int | None,
    slower: float | str | None,
    failed: bool,
    syscalls: bool,
) -> TreeOptions:
    for flag, value, least, limit in (
        ("depth", depth, 0, MAX_DEPTH),
        ("max-functions", most, 1, MAX_FUNCTIONS),
    ):
        if value is not None and not (isinstance(value, int) and least <= value <= limit):
            raise CommandLineError(
                f"--{flag} {value!r} is out of range", remedy=f"{least} to {limit}"
            )
    reach = Reach(depth, _globs("into", into), _globs("skip", skip), most)
    return TreeOptions(reach, 0 if slower is None else _nanoseconds(slower), failed, syscalls)


def tree_request(function: str, **options: Any) -> Request:
    """A request whose one probe is the root's entry. The options are those of `request_of`."""
    request = request_of(function, **options)
    [root] = request.probes
    point = root.point
    if not point.function or point.is_return or point.line or point.offset is not None:
        cause = "a tree starts at a call, and has its return too"
        raise UsageError(f"{point} is no function", cause, point.function or "a function's name")
    conditions = [each for each in (root.condition, request.condition) if each is not None]
    condition = reduce(lambda a, b: Operation("&&", a, b), conditions) if conditions else None
    return request._replace(probes=[root._replace(condition=None)], condition=condition)


def _globs(name: str, given: Globs) -> tuple[str, ...]:
    globs = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(isinstance(glob, str) and glob.strip() for glob in globs):
        raise CommandLineError(f"--{name} {given!r} names no function", remedy="a name, or a glob")
    return globs


def _nanoseconds(time: float | str) -> int:
    with suppress(ValueError):
        if 0 <= (span := seconds(time)) < 1 << 31:
            return round(span * 1e9)
    raise CommandLineError(f"--slower {time} is no time", remedy="one such as 500us, 5ms or 2s")
