"""Makes an object's programs send a sample whenever they return nonzero, as perf records them.

perf lets the probe's own event take the sample. That cannot follow a command's children, so here an
epilogue fetches the arguments once more and sends them through bpf-output.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, R6, R7, R9, U64, W0, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label, MapRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.host import tracefs
from bpfload.lang.captured import ValuesReader, values_reader
from bpfload.lang.model import Probe, Site
from bpfload.lang.render import to_json
from bpfload.lang.tracepoint_types import field_type
from bpfload.lang.types import SourceType
from bpfload.lang.values import truncated
from bpfload.objects.hooks import Kprobe, Tracepoint
from bpfload.objects.spec import MapSpec
from bpfload.perfdata.samples import Sample
from bpfload.planner.calls.answers import with_answers
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.points import Located
from bpfload.planner.stack_depth import frame_size
from bpfload.record.conventions import HIT_PREFIX, TRUNCATED

HITS = "bpfload.hits"
_RECORDED = (ProgType.KPROBE, ProgType.TRACEPOINT, ProgType.RAW_TRACEPOINT, ProgType.PERF_EVENT)
# A hit starts with its program's number, and a bit for each argument that is missing.
_HEAD = struct.Struct("=QQ")
_ROOM, _LONGEST_VALUE = 320, 128  # bytes of stack for all the arguments, and for one
_THIS_CPU = 0xFFFFFFFF


class SampleValue(NamedTuple):
    name: str
    type: SourceType
    offset: int
    size: int


class SampleLayout(NamedTuple):
    event: str
    read: ValuesReader = values_reader(())
    caller_offset: int = 0  # at a kernel function's return, where the hit has the return address


def unpack(layouts: list[SampleLayout], raw: bytes) -> tuple[str, bytes]:
    """A hit's event, and its arguments as a JSON object."""
    number, missing = _HEAD.unpack_from(raw)
    event, read, _ = layouts[number]
    arguments = read(raw, missing)
    if cut := truncated(arguments):
        arguments[TRUNCATED] = cut
    return event, json.dumps(to_json(arguments)).encode() + b"\0"


def at_caller(layouts: list[SampleLayout], sample: Sample) -> Sample:
    """An fexit program's sample starts in BPF code. Start it where a kretprobe's does."""
    offset = layouts[_HEAD.unpack_from(sample.raw)[0]].caller_offset
    caller = struct.unpack_from("=Q", sample.raw, offset)[0] if offset else 0
    chain = sample.callchain
    if caller in chain:  # its first entry marks the kernel's part
        chain = (chain[0], *chain[chain.index(caller) :])
    return sample._replace(ip=caller, callchain=chain) if caller else sample


def add_epilogues(plan: DraftPlan, layouts: list[SampleLayout]) -> None:
    """Wrap the programs whose hits are recorded. Each gets a new entry in `layouts`."""
    plan.wrap(partial(_wrapped, plan, layouts))
    if layouts:
        plan.add_maps(MapSpec(HITS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus()))


def _wrapped(plan: DraftPlan, layouts: list[SampleLayout], draft: Draft) -> Draft:
    if draft.kind.prog_type not in _RECORDED or not (draft.points or draft.slots):
        return draft
    entry, *callees = draft.functions
    fetch, values = _fetcher(plan, draft.points)
    size = max((value.offset + value.size for value in values), default=_HEAD.size)
    size += -size % 8
    returns = any(isinstance(point, Kprobe) and point.is_return for point, _ in draft.points)
    if returns:
        fetch = partial(_fetch_with_caller, fetch)
    entry = _with_epilogue(entry, len(layouts), size + 8 * returns, fetch, draft.function_slot)
    hook = draft.program.kind.hook
    name = hook.name if isinstance(hook, Probe) else draft.program.name
    layouts.append(SampleLayout(HIT_PREFIX + name, values_reader(values), size * returns))
    return draft._replace(functions=(entry, *callees))


# Writes the instructions that fill in a hit, given the hit's size. It lies at the top of the stack.
_Fetch = Callable[[Listing, int], None]


def _with_epilogue(
    entry: Function, number: int, size: int, fetch: _Fetch | None, function_slot: int
) -> Function:
    saved = -frame_size(entry) - 8
    if -saved > op.STACK_SIZE:
        cause = "it uses all 512 bytes of stack, and recording needs 8"
        raise UsageError(f"cannot record the hits of {entry.name}", cause, "keep less on the stack")
    a, epilogue, leave = Listing(), Label("record_hit"), Label("no_hit")
    a.store(U64, FP[saved], R1, why="keep ctx for the epilogue")
    a.include(
        insn._replace(opcode=op.JMP | op.JA, ref=epilogue)
        if insn.opcode == op.JMP | op.EXIT and insn.part == "body"
        else insn
        for insn in entry.insns
    )
    if not any(insn.ref is epilogue for insn in a):
        return entry
    a.place(epilogue)
    a.jeq(W0, 0, leave, why="0 means that this is no hit")
    a.mov(R9, R0)
    a.load(U64, R6, FP[saved], why="ctx; the function's frame is now free")
    function = FP[-size - 8]
    if function_slot:
        a.load(U64, R0, FP[function_slot], why="the address of the function that returns")
        a.store(U64, function, R0, why="keep it below the hit")
    for offset in range(-size, 0, 8):
        a.store(U64, FP[offset], number if offset == -size else 0)
    if fetch:
        fetching = Listing()
        fetch(fetching, size)
        fetching.mov(R1, R6)  # for its last label to sit on
        a.include(with_answers(fetching, {Helper.get_func_ip: function} if function_slot else {}))
    a.mov(R1, R6)
    a.load_wide(R2, MapRef(HITS))
    a.mov(R3, _THIS_CPU)
    a.mov(R4, FP)
    a.add(R4, -size)
    a.mov(R5, size)
    a.call(Helper.perf_event_output, why="record the hit")
    a.mov(R0, R9)
    a.place(leave)
    a.exit()
    return entry._replace(insns=tuple(a))


def _fetcher(
    plan: DraftPlan, places: list[Located]
) -> tuple[_Fetch | None, tuple[SampleValue, ...]]:
    # Sites share a program only if they fetch alike.
    site = places[0][1] if places else None
    if site and site.fetches:
        values = _probe_values(site)
        return partial(_fetch_arguments, plan, site, values), values
    if len(places) == 1 and isinstance(point := places[0][0], Tracepoint):
        described = tracefs.fields(point.group, point.event)
        fields = [f for f in described if not f.is_dynamic and 0 < f.size <= _ROOM - f.offset]
        # ctx starts with 8 bytes that are not fields, where a hit has 16.
        values = tuple(SampleValue(f.name, field_type(f), f.offset + 8, f.size) for f in fields)
        return _copy_fields if values else None, values
    return None, ()


def _probe_values(site: Site) -> tuple[SampleValue, ...]:
    large = sum(not fetch.type.is_scalar for fetch in site.fetches)
    room = _ROOM - 8 * (len(site.fetches) - large)
    share = min(_LONGEST_VALUE, room // max(large, 1) & ~7)
    if share < 8:
        raise UsageError(f"cannot record {len(site.fetches)} arguments", remedy="40 at most")
    values, offset = [], _HEAD.size
    for name, _, kind, *_ in site.fetches:
        size = 8 if kind.is_scalar else min(share, kind.size or share)
        values.append(SampleValue(name, kind, offset, size))
        offset += size + -size % 8
    return tuple(values)


def _fetch_arguments(
    plan: DraftPlan, site: Site, values: tuple[SampleValue, ...], a: Listing, size: int
) -> None:
    from bpfload.lang.codegen import Slot, emit_fetches

    slots = [Slot(value.offset - size, value.size) for value in values]
    emit_fetches(a, site, plan.target.arch, slots, FP, size + 8)
    a.store(U64, FP[8 - size], R7, why="which arguments are missing")


def _fetch_with_caller(fetch: _Fetch | None, a: Listing, size: int) -> None:
    if fetch:
        fetch(a, size)
    a.mov(R1, R6)
    a.mov(R2, FP)
    a.add(R2, -8)
    a.mov(R3, 8)
    a.mov(R4, 0)
    a.call(Helper.get_stack, why="the hit ends with the address that the function returns to")


def _copy_fields(a: Listing, size: int) -> None:
    a.mov(R1, FP)
    a.add(R1, _HEAD.size - size)
    a.mov(R2, size - _HEAD.size)
    a.mov(R3, R6)
    a.add(R3, 8)
    a.call(Helper.probe_read_kernel, why="copy the tracepoint's fields")
