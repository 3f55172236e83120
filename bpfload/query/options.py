"""From the options, as a command line or a Python caller has them, to a request."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from bpfload.errors import CommandLineError, UsageError
from bpfload.kernel.tracee import Path
from bpfload.lang.definitions import parse_definition
from bpfload.query.aggregate_options import chosen_aggregate, with_step_and_interval
from bpfload.query.request import Request

_RANGES = {
    "string_size": (1, 4096),
    "list_size": (1, 1024),
    "stack_size": (0, 65536),
    "buffer_size": (1, 1 << 30),
    "max_keys": (1, 1 << 24),
    "max_hits": (1, (1 << 31) - 1),
    "top": (1, (1 << 31) - 1),
}


def request_of(
    *definitions: str,
    binary: Path | None = None,
    module: str | None = None,
    where: str | Sequence[str] | None = (),
    by: str | Sequence[str] | None = (),
    sum: str | None = None,
    stats: str | None = None,
    hist: str | None = None,
    step: int | str | None = None,
    interval: float | str | None = None,
    stacks: bool = False,
    doubtful: bool = False,
    **limits: int | None,
) -> Request:
    """Check and parse what `bpfload.probe` documents. A limit of None has its default."""
    if not definitions or not all(isinstance(text, str) for text in definitions):
        raise UsageError("give each definition as one string", remedy='probe("f x", "g y")')
    path = None if binary is None else os.fspath(binary)
    probes = [parse_definition(text, binary=path, module=module) for text in definitions]
    probes = [probe._replace(doubtful=probe.doubtful or doubtful) for probe in probes]
    request = Request.parse(
        probes, _listed("where", where), _listed("by", by), *chosen_aggregate(sum, stats, hist)
    )
    request = with_step_and_interval(request, step, interval)
    if stacks:
        request = request._replace(stacks=True, user_stacks=True)
    given = {name: within_range(name, value) for name, value in limits.items() if value is not None}
    if "max_hits" in given and request.counts:
        cause = "it limits the hits that are printed, and aggregates print none"
        raise CommandLineError("--max-events cannot end a count", cause, "--duration S")
    size = given.get("buffer_size", (64 if request.stacks else 8) << 20)
    given["buffer_size"] = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
    return request._replace(**given)  # type: ignore[arg-type]


def _listed(name: str, texts: str | Iterable[str] | None) -> Sequence[str]:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str)
    listed: list[Any] = [] if texts is None else [*texts] if is_many else [texts]
    if not all(isinstance(text, str) for text in listed):
        cause = "the kernel evaluates it, so it is written in C"
        raise UsageError(f"{name}={texts!r} is no expression", cause, "a string, or a list of them")
    return listed


def within_range(name: str, value: float) -> int:
    least, most = _RANGES[name]
    if not (isinstance(value, Real) and least <= value <= most and value == int(value)):
        flag = "--max-events" if name == "max_hits" else "--" + name.replace("_", "-")
        raise CommandLineError(f"{flag} {value!r} is out of range", remedy=f"{least} to {most}")
    return int(value)
