"""Makes an object's programs send a sample whenever they return nonzero, as perf records them.

perf lets the probe's own event take the sample. That cannot follow a command's children, so here an
epilogue fetches the arguments once more and sends them through bpf-output.
"""

from __future__ import annotations

import json
import struct
from functools import partial

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, R0, R1, R6, R9, U64, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.host import tracefs
from bpfload.lang import builtins, ir
from bpfload.lang.captured import ValuesReader, values_reader
from bpfload.lang.codegen import generate
from bpfload.lang.delivery import Slot, deliver
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Buffer, Const, HelperCall, Local, Statements, binary
from bpfload.lang.model import Probe, Site
from bpfload.lang.render import to_json
from bpfload.lang.tracepoint_types import field_type
from bpfload.lang.types import SourceType
from bpfload.lang.values import truncated
from bpfload.objects.hooks import Kprobe, Tracepoint
from bpfload.objects.spec import MapSpec
from bpfload.perfdata.samples import Sample
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.points import Located
from bpfload.planner.stack_depth import frame_size
from bpfload.record.conventions import HIT_PREFIX, TRUNCATED
from bpfload.tuples import NamedTuple

HITS = "bpfload.hits"
_RECORDED = (ProgType.KPROBE, ProgType.TRACEPOINT, ProgType.RAW_TRACEPOINT, ProgType.PERF_EVENT)
# A hit starts with its program's number, and a bit for each argument that is missing.
_HEAD = struct.Struct("=QQ")
_ROOM, _LONGEST_VALUE = 320, 128  # bytes of stack for all the arguments, and for one
_ENCODER = json.JSONEncoder(default=lambda stack: [frame.line() for frame in stack])


class SampleValue(NamedTuple):
    name: str
    type: SourceType
    offset: int
    size: int


class SampleLayout(NamedTuple):
    event: str
    read: ValuesReader = values_reader(())
    caller_offset: int = 0  # at a kernel function's return, where the hit has the return address
    python_offset: int = 0  # where it has the number of its Python stack, if it has


def unpack(layouts: list[SampleLayout], raw: bytes) -> tuple[str, bytes]:
    """A hit's event, and its arguments as a JSON object."""
    number, missing = _HEAD.unpack_from(raw)
    event, read, *_ = layouts[number]
    return event, as_json(read(raw, missing))


def as_json(values: dict[str, object]) -> bytes:
    """What a sample has in place of its raw data. A script's stack becomes a list of lines."""
    if cut := truncated(values):
        values[TRUNCATED] = cut
    return _ENCODER.encode(to_json(values)).encode() + b"\0"


def python_of(layouts: list[SampleLayout], raw: bytes) -> int:
    offset = layouts[_HEAD.unpack_from(raw)[0]].python_offset
    return int(struct.unpack_from("=Q", raw, offset)[0]) if offset else 0


def at_caller(layouts: list[SampleLayout], sample: Sample) -> Sample:
    """An fexit program's sample starts in BPF code. Start it where a kretprobe's does."""
    offset = layouts[_HEAD.unpack_from(sample.raw)[0]].caller_offset
    caller = struct.unpack_from("=Q", sample.raw, offset)[0] if offset else 0
    chain = sample.callchain
    if caller in chain:  # its first entry marks the kernel's part
        chain = (chain[0], *chain[chain.index(caller) :])
    return sample._replace(ip=caller, callchain=chain) if caller else sample


def add_epilogues(plan: DraftPlan, layouts: list[SampleLayout], python: bool) -> None:
    """Wrap the programs whose hits are recorded. Each gets a new entry in `layouts`."""
    plan.wrap(partial(_wrapped, plan, layouts, python and bool(plan.options.stacks)))
    if layouts:
        plan.add_maps(MapSpec(HITS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus()))


def _wrapped(plan: DraftPlan, layouts: list[SampleLayout], python: bool, draft: Draft) -> Draft:
    if draft.kind.prog_type not in _RECORDED or not (draft.points or draft.slots):
        return draft
    hit = Buffer("the hit", 0)  # its size follows from what is put in it
    values, fill = _arguments(draft.points, hit)
    end = aligned(max((value.offset + value.size for value in values), default=_HEAD.size))
    returns = any(isinstance(point, Kprobe) and point.is_return for point, _ in draft.points)
    python_at, result = end + 8 if returns else end, Local("the program's result")
    hit.size = python_at + 8 if python else python_at
    number = builtins.python_stack(with_links=plan.options.stacks == "fp")
    caller = ir.CONTEXT, binary("+", hit, end), Const(8), Const(0)
    statements = (
        ir.If(ir.extend(result, 32, False), "a result other than 0 is a hit", (
            ir.Allot(hit),
            ir.Clear(hit, hit.size, "the hit starts as zeros"),
            ir.Store(hit, 8, Const(len(layouts)), "the program's number"),
            *fill,
            *([HelperCall(Helper.get_stack, "the return address", caller)] if returns else []),
            *([ir.Store(binary("+", hit, python_at), 8, number, number.name)] if python else []),
            builtins.perf_output(HITS, hit, Const(hit.size), "recording the hit"),
        )),
        ir.Return(result, result.name),
    )  # fmt: skip
    bound = {ir.CONTEXT: R6, result: R9}
    code = generate(statements, plan.target.arch, part="support", bound=bound)
    hook = draft.program.kind.hook
    name = hook.name if isinstance(hook, Probe) else draft.program.name
    offsets = end if returns else 0, python_at if python else 0
    layouts.append(SampleLayout(HIT_PREFIX + name, values_reader(values), *offsets))
    entry, *callees = draft.functions
    return draft._replace(functions=(_with_epilogue(entry, code.listing), *callees))


def _with_epilogue(entry: Function, code: Listing) -> Function:
    """`code` runs in place of each exit, with ctx in r6, the result in r9, and the whole frame."""
    saved = -frame_size(entry) - 8
    if -saved > op.STACK_SIZE:
        cause = "it uses all 512 bytes of stack, and recording needs 8"
        raise UsageError(f"cannot record the hits of {entry.name}", cause, "keep less on the stack")
    a, start = Listing("support"), Label("record_hit")
    a.store(U64, FP[saved], R1, why="keep ctx for the epilogue")
    a.include(
        insn._replace(opcode=op.JMP | op.JA, ref=start, why="go to the epilogue, and not return")
        if insn.is_exit and insn.part == "body"
        else insn
        for insn in entry.insns
    )
    if not any(insn.ref is start for insn in a):
        return entry
    a.place(start)
    a.mov(R9, R0, why="keep the program's result")
    a.load(U64, R6, FP[saved], why="take ctx back; the function's frame is now free")
    a.include(code)
    return entry._replace(insns=tuple(a))


def _arguments(places: list[Located], hit: Buffer) -> tuple[tuple[SampleValue, ...], Statements]:
    """Return where a hit has its arguments, and the statements that put them there."""
    # Sites share a program only if they fetch alike.
    point, site = places[0] if places else (None, None)
    if site and site.fetches:
        values, missing = _probe_values(site), Local("the bits of the missing arguments")
        slots = [Slot(value.offset, value.size) for value in values]
        keep_bits = ir.Store(binary("+", hit, 8), 8, missing, missing.name)
        return values, (*deliver(site.fetches, slots, hit, missing=missing), keep_bits)
    if len(places) != 1 or not isinstance(point, Tracepoint):
        return (), ()
    described = tracefs.fields(point.group, point.event)
    fields = [f for f in described if not f.is_dynamic and 0 < f.size <= _ROOM - f.offset]
    # ctx starts with 8 bytes that are not fields, where a hit has 16.
    values = tuple(SampleValue(f.name, field_type(f), f.offset + 8, f.size) for f in fields)
    size = max((f.offset + f.size for f in fields), default=8) - 8
    whole = ir.Copy(binary("+", ir.CONTEXT, 8), size, user=False)
    copy = ir.Store(binary("+", hit, _HEAD.size), size, whole, "the tracepoint's fields")
    return values, (ir.Try((copy,)),) if size else ()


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
        offset += aligned(size)
    return tuple(values)
