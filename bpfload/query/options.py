"""`bpfload.probe`: from the options, as a command line or a Python caller has them, to a query."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence

from bpfload.errors import CommandLineError
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path, scope_of
from bpfload.lang.definitions import parse_definition
from bpfload.query.aggregate_options import chosen_aggregate, with_step_and_interval
from bpfload.query.request import Request
from bpfload.query.watch import Query

_MAX_STRING, _MAX_STACK, _MAX_BUFFER = 4096, 65536, 1 << 30


def probe(
    *definitions: str,
    binary: Path | None = None,
    module: str | None = None,
    where: str | Sequence[str] = (),
    by: str | Sequence[str] = (),
    sum: str | None = None,
    stats: str | None = None,
    hist: str | None = None,
    step: int | str | None = None,
    interval: float | None = None,
    stacks: bool = False,
    max_hits: int | None = None,
    doubtful: bool = False,
    partial: bool = False,
    system_wide: bool = False,
    cgroup: Path | None = None,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    string_size: int = 256,
    stack_size: int = 16384,
    buffer_size: int | None = None,
    max_keys: int = 32768,
) -> Query:
    """Load probes that give or count the values of variables. Nothing is attached yet.

    definitions  each a point and its arguments, such as "handle r->id r->path"
    binary       the program or library to probe, or else the kernel or its `module`
    where        keep only the hits for which this condition holds, or all of these
    by           count the hits by these keys
    sum, stats   add up this expression; or also find its extremes, mean and percentiles
    hist, step   count by this expression's power of two, or in steps such as 10 or "5ms"
    interval     seconds, after each of which `intervals` gives the aggregates of that time
    stacks       take each hit's callers
    max_hits     stop after this many
    doubtful     give the values that may be wrong, too
    partial      go on without the sites that the kernel refuses

    The sizes are those of the command's flags, and the other options those of `bpfload.plan`.
    """
    path = None if binary is None else os.fspath(binary)
    probes = [parse_definition(text, binary=path, module=module) for text in definitions]
    probes = [probe._replace(doubtful=probe.doubtful or doubtful) for probe in probes]
    request = Request.parse(
        probes, _listed(where), _listed(by), *chosen_aggregate(sum, stats, hist)
    )
    request = with_step_and_interval(request, step, interval)
    stacks = stacks or request.stacks
    if max_hits and request.counts:
        cause = "it limits the hits that are printed, and aggregates print none"
        raise CommandLineError("--max-events cannot end a count", cause, "--duration S")
    size = (64 if stacks else 8) << 20 if buffer_size is None else buffer_size
    size = _within("--buffer-size", size, 1, _MAX_BUFFER)
    request = request._replace(
        stacks=stacks,
        stack_size=_within("--stack-size", stack_size, 0, _MAX_STACK),
        string_size=_within("--string-size", string_size, 1, _MAX_STRING),
        max_keys=_within("--max-keys", max_keys, 1, 1 << 24),
        buffer_size=max(mmap.PAGESIZE, 1 << (size - 1).bit_length()),
        max_hits=max_hits,
    )
    target = live_target(btf=btf, vmlinux=vmlinux, pid=pid)
    return Query(request, target, scope_of(system_wide, cgroup), cgroup, partial)


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _within(flag: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise CommandLineError(f"{flag} {value} is out of range", remedy=f"{least} to {most}")
    return value
