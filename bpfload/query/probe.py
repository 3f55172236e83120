"""`bpfload.probe`, the Python entry of the command of that name."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path, scope_of
from bpfload.query.options import request_of, within_range
from bpfload.query.watch import Query


def probe(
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
    top: int | None = None,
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
    list_size: int = 32,
    stack_size: int = 16384,
    buffer_size: int | None = None,
    max_keys: int = 32768,
    max_overhead: float | None = None,
) -> Query:
    """Load probes that give or count the values of variables. Nothing is attached yet.

    definitions  each a point and its arguments, such as "handle r->id r->path"
    binary       the program or library to probe. By default the kernel or its `module`; or, for a
                 function that is not there, the traced process's program or libraries
    where        keep only the hits for which this condition holds, or all of these
    by           count the hits by these keys
    sum, stats   add up this expression; or also find its extremes, mean and percentiles
    hist, step   count by this expression's power of two, or in steps such as 10 or "5ms"
    interval     seconds, or a time such as "500ms", after each of which `intervals` gives
                 the aggregates of that time
    top          give only so many keys, those with the greatest sums or counts
    stacks       take each hit's callers
    max_hits     stop after this many
    doubtful     give the values that may be wrong, too
    max_overhead the percent of a CPU that the probes may cost, beyond which some are taken off
    partial      go on without the sites that the kernel refuses

    The sizes are those of the command's flags, and the other options those of `bpfload.plan`.
    """
    top = None if top is None else within_range("top", top)
    request = request_of(
        *definitions, binary=binary, module=module, where=where, by=by, sum=sum, stats=stats,
        hist=hist, step=step, interval=interval, stacks=stacks, max_hits=max_hits,
        doubtful=doubtful, string_size=string_size, list_size=list_size, stack_size=stack_size,
        buffer_size=buffer_size, max_keys=max_keys,
    )  # fmt: skip
    request = request._replace(max_overhead=max_overhead)
    target = live_target(btf=btf, vmlinux=vmlinux, pid=pid)
    return Query(request, target, scope_of(system_wide, cgroup), cgroup, partial, top)
