"""Plans the built-in tracer's object for what the caller asks."""

from __future__ import annotations

import mmap
import os
from collections.abc import Collection

from bpfload import proc
from bpfload.errors import UnsupportedError, UsageError
from bpfload.objects.spec import MapSpec
from bpfload.planner import contents
from bpfload.planner.plan import Options, Plan, Scope
from bpfload.target import Target
from bpfload.trace import rules
from bpfload.trace.store import TracerCache
from bpfload.trace.tables import Tables, abis_of, compile_tables
from bpfload.tuples import NamedTuple

OBJECT = os.path.join(os.path.dirname(__file__), "tracer.bpf.o")
DEFAULT_BUFFER_SIZE = 1 << 25
_LEAST_BUFFER_SIZE = 1 << 17  # twice the largest record
_RULES_MAP = ".bss.rules"
_SENDERS = (*rules.AUGMENTERS, "executed", "signalled", "gone")  # a summary needs none of these


class TraceSettings(NamedTuple):
    scope: Scope
    selected: Collection[int]
    send_calls: bool
    sum_calls: bool
    count_calls: bool
    only_failures: bool
    min_duration_ns: int
    only_listed_threads: bool
    string_length: int
    fd_paths: bool
    stacks: bool
    buffer_size: int

    @property
    def filtered(self) -> bool:
        return self.only_failures or self.min_duration_ns > 0


def prepare(target: Target, settings: TraceSettings) -> tuple[Tables, Plan]:
    btf = target.btf()
    if btf is None:
        remedy = "a kernel with CONFIG_DEBUG_INFO_BTF, as distributions ship"
        raise UnsupportedError("cannot trace system calls", "this kernel has no BTF", remedy)
    # Where the exit decides whether a call is wanted, most stacks need never be copied.
    moments = rules.EXITING if settings.filtered else rules.ENTERING | rules.REPEATABLE
    stacks, store = moments if settings.stacks else 0, TracerCache(target)
    tables = store.get(
        f"tables-{settings.fd_paths:d}-{stacks}",
        lambda: compile_tables(abis_of(target), btf, fd_paths=settings.fd_paths, stacks=stacks),
    )
    wanted = {"copy_fd_path": settings.fd_paths, "copy_stack": settings.stacks}
    skip = [name for name in _SENDERS if not (settings.send_calls and wanted.get(name, True))]
    linked = store.get(
        f"plan-{settings.scope}-{''.join(f'{name in skip:d}' for name in _SENDERS)}",
        lambda: _link(target, settings.scope, skip),
    )
    return tables, linked._replace(maps=_filled_maps(linked, tables, settings))


def _link(target: Target, scope: Scope, skip: Collection[str]) -> Plan:
    from bpfload.objects.reader import read_object
    from bpfload.planner.planner import plan

    slots = {("augmenters", index): n for index, n in enumerate(rules.AUGMENTERS) if n not in skip}
    linked = plan(read_object(OBJECT), target, Options(scope, skip=skip, tail_calls=slots))
    spec = linked.spec._replace(path="the tracer", functions={})
    return linked._replace(spec=spec, replan=None)  # it probes no file, and is pickled


def _filled_maps(plan: Plan, tables: Tables, settings: TraceSettings) -> dict[str, MapSpec]:
    sizes = {
        "drafts": 2 * plan.target.possible_cpus() if settings.send_calls else 1,
        "records": _ring_size(settings.buffer_size) if settings.send_calls else mmap.PAGESIZE,
        **({} if settings.sum_calls else {"sums": 1, "spilled_sums": 1}),
    }
    constants = {
        "on_arm64": plan.target.arch.name == "arm64",
        "send_calls": settings.send_calls,
        "sum_calls": settings.sum_calls,
        "count_calls": settings.count_calls,
        "only_failures": settings.only_failures,
        "only_listed_threads": settings.only_listed_threads,
        "min_duration": settings.min_duration_ns,
        "string_length": min(settings.string_length, rules.CAPTURE_MAX),
        "pid_namespace": _pid_namespace(),
    }
    maps = contents.resized(plan.maps, sizes)
    for name, pieces in contents.constant_bytes(plan.spec, constants).items():
        maps[name] = contents.with_data(maps[name], pieces)
    chosen = bytearray(tables.rules)
    for slot in settings.selected:
        chosen[slot * rules.RULE_SIZE] |= rules.SELECTED
    return {**maps, _RULES_MAP: maps[_RULES_MAP]._replace(data=bytes(chosen))}


def _ring_size(wanted: int) -> int:
    if not 0 < wanted <= 1 << 31:
        raise UsageError(f"a buffer cannot have {wanted} bytes", remedy="at most 2 GiB")
    return max(1 << (wanted - 1).bit_length(), _LEAST_BUFFER_SIZE)


def _pid_namespace() -> int:
    if own := proc.pid_namespace():
        return own.st_ino
    cause = "/proc does not say which pid namespace this is"
    raise UnsupportedError("cannot trace system calls", cause, "mount /proc")
