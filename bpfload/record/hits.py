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

from bpfload import text
from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, R6, R7, R9, U64, W0, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label, MapRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.host import tracefs
from bpfload.lang.codec import to_json
from bpfload.lang.model import Probe, Site
from bpfload.lang.source_values import Cut, decoder, is_text
from bpfload.lang.types import SourceType
from bpfload.objects.hooks import Kprobe, Tracepoint
from bpfload.objects.spec import MapSpec
from bpfload.perfdata.samples import Sample
from bpfload.perfdata.tracepoints import TracepointField, fields_of
from bpfload.planner.calls.answers import with_answers
from bpfload.planner.kernel_btf import kernel_btf
from bpfload.planner.plan import Attachment, Plan, PlannedProgram
from bpfload.planner.program import finish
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
    offset: int
    size: int
    decode: Callable[[bytes], object]


class _Start(bytes):
    """The first bytes of a value for which a hit has no room."""


class SampleLayout(NamedTuple):
    event: str
    values: tuple[SampleValue, ...] = ()
    caller_offset: int = 0  # at a kernel function's return, where the hit has the return address


def unpack(layouts: list[SampleLayout], raw: bytes) -> tuple[str, bytes]:
    """A hit's event, and its arguments as a JSON object."""
    number, missing = _HEAD.unpack_from(raw)
    event, values, _ = layouts[number]
    arguments = {
        name: None if missing >> bit & 1 else decode(raw[offset : offset + size])
        for bit, (name, offset, size, decode) in enumerate(values)
    }
    if cut := [name for name, value in arguments.items() if isinstance(value, Cut | _Start)]:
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


def extend(plan: Plan, layouts: list[SampleLayout]) -> Plan:
    """Returns the plan with its epilogues. Each program's hits get a new entry in `layouts`."""
    btf = kernel_btf(plan.spec)
    programs = []
    for index, program in enumerate(plan.programs):
        places = [place for place in plan.attachments if place.program == index]
        entry, *callees = program.functions
        runs = places or index in plan.tail_calls.values()
        if program.prog_type in _RECORDED and runs and not program.is_internal:
            fetch, values = _fetcher(plan, places)
            size = max((value.offset + value.size for value in values), default=_HEAD.size)
            size += -size % 8
            returns = any(isinstance(p.point, Kprobe) and p.point.is_return for p in places)
            if returns:
                fetch = partial(_fetch_with_caller, fetch)
            entry = _with_epilogue(
                entry, len(layouts), size + 8 * returns, fetch, program.function_slot
            )
            layouts.append(SampleLayout(HIT_PREFIX + _name(plan, program), values, size * returns))
        done = finish(program.name, [entry, *callees], program.prog_type, btf=btf)
        code = ("functions", "insns", "func_info", "line_info")
        programs.append(program._replace(**{name: getattr(done, name) for name in code}))
    if not layouts:
        return plan
    events = MapSpec(HITS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus())
    types = btf.to_bytes() if btf else b""
    return plan._replace(programs=tuple(programs), maps={**plan.maps, HITS: events}, btf=types)


def _name(plan: Plan, program: PlannedProgram) -> str:
    hook = plan.spec.programs[program.name].kind.hook
    return hook.name if isinstance(hook, Probe) else program.name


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


def _fetcher(plan: Plan, places: list[Attachment]) -> tuple[_Fetch | None, tuple[SampleValue, ...]]:
    # Sites share a program only if they fetch alike.
    site = places[0].site if places else None
    if site and site.fetches:
        values = _probe_values(site)
        return partial(_fetch_arguments, plan, site, values), values
    if len(places) == 1 and isinstance(point := places[0].point, Tracepoint):
        described = fields_of(tracefs.read(f"events/{point.group}/{point.event}/format"))
        fields = [f for f in described if "_loc" not in f.type and 0 < f.size <= _ROOM - f.offset]
        # ctx starts with 8 bytes that are not fields, where a hit has 16.
        values = tuple(
            SampleValue(f.name, f.offset + 8, f.size, partial(_field, f)) for f in fields
        )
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
        values.append(SampleValue(name, offset, size, _decoder(kind, size)))
        offset += size + -size % 8
    return tuple(values)


def _fetch_arguments(
    plan: Plan, site: Site, values: tuple[SampleValue, ...], a: Listing, size: int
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


def _field(field: TracepointField, data: bytes) -> object:
    return field._replace(offset=0).read(data, "little")


def _decoder(kind: SourceType, size: int) -> Callable[[bytes], object]:
    if kind.is_scalar or kind.kind == "string" or kind.size <= size:
        return decoder(kind)
    return _start_of_text if is_text(kind) else _Start


def _start_of_text(data: bytes) -> str:
    return text.c_string(data) if 0 in data else Cut(text.decode(data))
