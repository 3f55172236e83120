"""Plans the built-in tracer's object for what the caller asks."""

from __future__ import annotations

import mmap
import os
from collections.abc import Collection
from typing import NamedTuple

from bpfload.errors import UnsupportedError, UsageError
from bpfload.linker import planner
from bpfload.linker.model import Options, Plan, Scope
from bpfload.spec.reader import read_object
from bpfload.target import Target
from bpfload.trace import rules
from bpfload.trace.tables import Tables, live_tables

OBJECT = os.path.join(os.path.dirname(__file__), "tracer.bpf.o")
DEFAULT_BUFFER_SIZE = 1 << 25
_LEAST_BUFFER_SIZE = 1 << 17  # twice the largest record
_RULES_MAP = ".bss.rules"


class Settings(NamedTuple):
    scope: Scope
    selected: Collection[int]
    send_calls: bool
    sum_calls: bool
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


def tables_for(target: Target, settings: Settings) -> Tables:
    btf = target.btf()
    if btf is None:
        remedy = "a kernel with CONFIG_DEBUG_INFO_BTF, as distributions ship"
        raise UnsupportedError("cannot trace system calls", "this kernel has no BTF", remedy)
    # Where the exit decides whether a call is wanted, most stacks need never be copied.
    moments = rules.EXITING if settings.filtered else rules.ENTERING | rules.REPEATABLE
    stacks = moments if settings.stacks else 0
    return live_tables(target, btf, fd_paths=settings.fd_paths, stacks=stacks)


def plan(target: Target, tables: Tables, settings: Settings) -> Plan:
    spec = read_object(OBJECT)._replace(path="the tracer")
    contents = bytearray(tables.rules)
    for slot in settings.selected:
        contents[slot * rules.RULE_SIZE] |= rules.SELECTED
    maps = {**spec.maps, _RULES_MAP: spec.maps[_RULES_MAP]._replace(data=bytes(contents))}
    used = {
        "copy_fd_path": settings.fd_paths,
        "copy_stack": settings.stacks,
        **dict.fromkeys(("executed", "signalled", "gone"), True),
    }
    skip = [
        name
        for name in (*rules.AUGMENTERS, *used)
        if not (settings.send_calls and used.get(name, True))
    ]
    options = Options(
        settings.scope,
        constants={
            "on_arm64": target.arch.name == "arm64",
            "send_calls": settings.send_calls,
            "sum_calls": settings.sum_calls,
            "only_failures": settings.only_failures,
            "only_listed_threads": settings.only_listed_threads,
            "min_duration": settings.min_duration_ns,
            "string_length": min(settings.string_length, rules.CAPTURE_MAX),
            "pid_namespace": _pid_namespace(),
        },
        skip=skip,
        tail_calls={
            ("augmenters", index): name
            for index, name in enumerate(rules.AUGMENTERS)
            if name not in skip
        },
        map_sizes={
            "drafts": 2 * target.possible_cpus() if settings.send_calls else 1,
            "records": _ring_size(settings.buffer_size) if settings.send_calls else mmap.PAGESIZE,
            **({} if settings.sum_calls else {"sums": 1, "spilled_sums": 1}),
        },
    )
    return planner.plan(spec._replace(maps=maps), target, options)


def _ring_size(wanted: int) -> int:
    if not 0 < wanted <= 1 << 31:
        raise UsageError(f"a buffer cannot have {wanted} bytes", remedy="at most 2 GiB")
    return max(1 << (wanted - 1).bit_length(), _LEAST_BUFFER_SIZE)


def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        cause = "/proc does not say which pid namespace this is"
        raise UnsupportedError("cannot trace system calls", cause, "mount /proc") from None
