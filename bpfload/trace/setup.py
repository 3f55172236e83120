"""Plans the built-in tracer's object for what the caller asks."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial

from bpfload import proc
from bpfload.asm import opcodes as op
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import FunctionRef
from bpfload.errors import UnsupportedError, UsageError
from bpfload.objects.spec import MapSpec
from bpfload.planner import contents
from bpfload.planner.plan import Options, Plan, PlannedProgram, Scope
from bpfload.planner.store import PlanCache
from bpfload.target import Target
from bpfload.trace import rules
from bpfload.trace.functions import MOST_FUNCTIONS, CallFunction, CallFunctions, call_functions
from bpfload.trace.tables import Tables, abis_of, compile_tables
from bpfload.tuples import NamedTuple

OBJECT = os.path.join(os.path.dirname(__file__), "tracer.bpf.o")
DEFAULT_BUFFER_SIZE = 1 << 25
_LEAST_BUFFER_SIZE = 1 << 17  # twice the largest record
_RULES_MAP = ".bss.rules"
_SENDERS = ("signalled", "gone", "held_entries")  # a summary needs none of these
_AT_TRACEPOINTS = ("sys_enter", "sys_exit")
_AT_FUNCTIONS = {"function_enter": "fentry", "function_exit": "fexit", "seccomp_exit": "fexit"}
_DRAFTS_FOR_TRACEPOINTS, _DRAFTS_FOR_BOTH = 2, 4  # on each CPU; see native/bpf/state.h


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
    is_augmented: bool  # by a user's object, which runs at the tracepoints

    @property
    def filtered(self) -> bool:
        return self.only_failures or self.min_duration_ns > 0


class TracerPlan(NamedTuple):
    """The session's plan, and the programs that are loaded beside it if they are needed."""

    session: Plan
    at_tracepoints: Callable[[], Sequence[PlannedProgram]]
    at_functions: Callable[[], Sequence[PlannedProgram]]  # for entries, exits and seccomp
    functions: Sequence[CallFunction]  # none, if only the tracepoints will do
    seccomp: CallFunction | None
    iterator: PlannedProgram | None  # None if no entry is to be held for long


def prepare(target: Target, settings: TraceSettings) -> tuple[Tables, TracerPlan]:
    btf = target.btf()
    if btf is None:
        remedy = "a kernel with CONFIG_DEBUG_INFO_BTF, as distributions ship"
        raise UnsupportedError("cannot trace system calls", "this kernel has no BTF", remedy)
    # Where the exit decides whether a call is wanted, most stacks need never be copied.
    moments = rules.EXITING if settings.filtered else rules.ENTERING | rules.REPEATABLE
    stacks, store = moments if settings.stacks else 0, PlanCache(target, "trace")
    tables = store.get(
        f"tables-{settings.fd_paths:d}-{stacks}",
        lambda: compile_tables(abis_of(target), btf, fd_paths=settings.fd_paths, stacks=stacks),
    )
    table = partial(store.get, "functions", lambda: _call_functions(target))
    are_few = len(settings.selected) <= 2 * MOST_FUNCTIONS
    known = table() if are_few and not settings.is_augmented else CallFunctions()
    functions = known.of(settings.selected)
    wanted = {
        "draft_entry": settings.send_calls,
        "draft_exit": settings.send_calls,
        "copy_fd_path": settings.fd_paths,
        "copy_stack": settings.stacks,
    }
    key = f"{settings.scope}-{''.join(f'{each:d}' for each in wanted.values())}"
    # The entries under one key share the plan's BTF, so they must all be linked alike.
    link = cache(lambda: _link(target, settings.scope, wanted, table()))

    def programs(part: str, names: Collection[str]) -> Callable[[], list[PlannedProgram]]:
        return lambda: store.get(f"{part}-{key}", lambda: _named(link(), names))

    plan, iterators = store.get(
        f"plan-{key}", lambda: (_for_session(link()), _named(link(), ["held_entries"]))
    )
    maps = _filled_maps(plan, tables, settings, known if functions else None)
    # A stack must be unwound while its mappings last, and a filter shows no call in progress.
    may_hold = iterators and not (settings.stacks or settings.filtered)
    return tables, TracerPlan(
        plan._replace(maps=maps),
        programs("tracepoints", _AT_TRACEPOINTS),
        programs("trampolines", _AT_FUNCTIONS),
        functions,
        known.seccomp,
        iterators[0] if may_hold else None,
    )


def _call_functions(target: Target) -> CallFunctions:
    btf = target.hook_btf()
    has_fexit = btf and target.fexit_frames() is not None
    # Link-time optimisation may inline a call's function into the switch that chooses it.
    if not (btf and has_fexit) or (target.config() or {}).get("CONFIG_LTO") == "y":
        return CallFunctions()
    return call_functions(abis_of(target), btf)


def _link(target: Target, scope: Scope, wanted: Mapping[str, bool], known: CallFunctions) -> Plan:
    from bpfload.objects.hooks import BtfHook
    from bpfload.objects.reader import read_object
    from bpfload.planner.planner import plan

    spec, skip = read_object(OBJECT), [] if wanted["draft_exit"] else [*_SENDERS]
    unwanted = {FunctionRef(name) for name, is_wanted in wanted.items() if not is_wanted}
    functions = {name: _without_calls(each, unwanted) for name, each in spec.functions.items()}
    # They are planned at one function, and are the same at every other.
    any_function = next((each.name for found in known.by_slot.values() for each in found), None)
    attach = {n: [BtfHook(kind, any_function)] for n, kind in _AT_FUNCTIONS.items() if any_function}
    options = Options(scope, skip=skip if attach else [*skip, *_AT_FUNCTIONS], attach=attach)
    return plan(spec._replace(functions=functions), target, options)


def _without_calls(function: Function, callees: Collection[FunctionRef]) -> Function:
    def changed(insn: Insn) -> Insn:
        why = "leave out a call that these settings never make"
        return insn._replace(opcode=op.ALU64 | op.MOV, src=0, imm=0, ref=None, why=why)

    insns = (
        changed(insn) if insn.is_call and insn.ref in callees else insn for insn in function.insns
    )
    return function._replace(insns=tuple(insns))


def _named(linked: Plan, names: Collection[str]) -> list[PlannedProgram]:
    by_name = {program.name: program for program in linked.programs}
    return [by_name[name] for name in names if name in by_name]


def _for_session(linked: Plan) -> Plan:
    """Without the programs that are loaded beside it, and without what cannot be pickled."""
    beside = {*_AT_TRACEPOINTS, *_AT_FUNCTIONS, "held_entries"}
    kept = [each for each in linked.attachments if linked.programs[each.program].name not in beside]
    return linked._replace(
        spec=linked.spec._replace(path="the tracer", functions={}),
        programs=tuple(linked.programs[each.program] for each in kept),
        attachments=tuple(each._replace(program=number) for number, each in enumerate(kept)),
        replan=None,  # it probes no file
    )


def _filled_maps(
    plan: Plan, tables: Tables, settings: TraceSettings, functions: CallFunctions | None
) -> dict[str, MapSpec]:
    drafts = _DRAFTS_FOR_BOTH if functions else _DRAFTS_FOR_TRACEPOINTS
    sizes = {
        "drafts": drafts * plan.target.possible_cpus() if settings.send_calls else 1,
        "records": _ring_size(settings.buffer_size) if settings.send_calls else mmap.PAGESIZE,
        **({} if settings.sum_calls else {"sums": 1, "spilled_sums": 1}),
    }
    chosen, flags = bytearray(tables.rules), 0
    for slot in settings.selected:
        chosen[slot * rules.RULE_SIZE] |= rules.SELECTED
        flags |= chosen[slot * rules.RULE_SIZE]
    constants = {
        "on_arm64": plan.target.arch.name == "arm64",
        "send_calls": settings.send_calls,
        "sum_calls": settings.sum_calls,
        "count_calls": settings.count_calls,
        "only_failures": settings.only_failures,
        "only_listed_threads": settings.only_listed_threads,
        # A call that runs another program can return under another ABI and number.
        "sifts_exits": not flags & rules.EXECUTES and len(settings.selected) < rules.ABI_SLOTS,
        "seccomp_refusal": functions.seccomp_refusal if functions else 0,
        "shapes": rules.shapes_in(tables.rules, settings.selected),
        "drafts_per_cpu": drafts,
        "min_duration": settings.min_duration_ns,
        "string_length": min(settings.string_length, rules.CAPTURE_MAX),
        "pid_namespace": _pid_namespace(),
    }
    maps = contents.resized(plan.maps, sizes)
    for name, pieces in contents.constant_bytes(plan.spec, constants).items():
        maps[name] = contents.with_data(maps[name], pieces)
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
