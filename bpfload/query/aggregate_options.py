"""Checks the options that ask for aggregates, as flags or from Python."""

from __future__ import annotations

from contextlib import suppress

from bpfload.errors import CommandLineError, UsageError
from bpfload.lang import c_types
from bpfload.query.request import Aggregate, Request
from bpfload.units import seconds

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.001, 10**8
_NEEDS_AGGREGATE = "--by, --sum, --stats or --hist; --by '$probe' counts every hit"


def chosen_aggregate(
    sum: str | None, stats: str | None, hist: str | None
) -> tuple[Aggregate, str | None]:
    """Give the aggregate, and the expression that it is of."""
    options: dict[Aggregate, str | None] = {"sum": sum, "stats": stats, "hist": hist}
    given = [(name, text) for name, text in options.items() if text is not None]
    for name, text in given:
        if not isinstance(text, str):
            raise UsageError(f"{name}={text!r} is no expression", remedy=f'{name}="r->size"')
    if len(given) > 1:
        flags = " and ".join(f"--{name}" for name, _ in given)
        raise CommandLineError(f"{flags} cannot go together", remedy="one; --stats has the sum too")
    return given[0] if given else ("count", None)


def with_step_and_interval(
    request: Request, step: int | str | None, interval: float | str | None
) -> Request:
    if step is not None and request.aggregate != "hist":
        raise CommandLineError("--step is the width of a histogram's buckets", remedy="add --hist")
    if interval is not None and not request.counts:
        raise CommandLineError("--interval has nothing to show", remedy=_NEEDS_AGGREGATE)
    return request._replace(
        step=None if step is None else _width(str(step).strip().removesuffix(".0")),
        interval=None if interval is None else _period(interval),
    )


def _period(interval: float | str) -> float:
    with suppress(ValueError):
        if _SHORTEST_INTERVAL <= (period := seconds(interval)) <= _LONGEST_INTERVAL:
            return period
    remedy = f"{_SHORTEST_INTERVAL} to {_LONGEST_INTERVAL} seconds, or a time such as 500ms"
    raise CommandLineError(f"--interval {interval} is out of range", remedy=remedy)


def _width(word: str) -> int:
    try:
        width = c_types.literal(word)[0] if word[:1].isdecimal() else 0
    except UsageError:
        width = 0
    if not 0 < width < 1 << 63:
        remedy = "a whole number from 1 up, or a duration such as 5ms"
        raise CommandLineError(f"--step {word} is no width for a bucket", remedy=remedy)
    return width
