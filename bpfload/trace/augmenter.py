"""A user's augmenter object, in perf's convention, run beside the built-in tracer.

It keeps its own dispatchers, PROG_ARRAYs and programs. Two things change as it is linked: what it
gives to bpf_perf_event_output goes into the tracer's ring, just ahead of the call's own record, and
its programs return 1, so that they hide nothing from other tracers.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial

from bpfload import api
from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R5, U32, U64, Listing, expanded
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import MapRef
from bpfload.errors import KernelError, UsageError, within
from bpfload.formats.abi import syscalls
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import close_all
from bpfload.kernel.attach.mishaps import take_mishaps
from bpfload.kernel.attach.sites import LoadedSite, attach_all
from bpfload.kernel.host import tracefs
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.maps import Map
from bpfload.objects.hooks import Tracepoint
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import planner
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.plan import Options, Scope
from bpfload.planner.stack_depth import frame_size
from bpfload.target import Target
from bpfload.trace import nodes
from bpfload.trace.descriptions import descriptions
from bpfload.trace.rules import ABI_SLOTS
from bpfload.trace.tables import Tables

Prototype = Sequence[tuple[str, str]]  # each argument's C type and name

_RING = "bpfload.records"
_RECORD_AUGMENTED, _NO_WAKEUP = 5, 1
_PHASES = ("sys_enter", "sys_exit")
_PATH_LIKE = re.compile("name|path|file|root|description")
_TRACEFS_NAME = {name: alias for alias, name in syscalls.TRACEFS_NAMES.items()}


class Augmenter:
    def __init__(
        self, source: api.Source, target: Target, scope: Scope, selected: Collection[int]
    ) -> None:
        options = Options(scope, terms=api.terms_of(source), for_session=False)
        spec = planner.compiled(api.read(source, arch=target.arch.name), target, options)
        self._abi = target.arch.name
        # For the entry and the exit, the program that serves each call, and the call it is for.
        self.served: list[dict[str, tuple[str, str]]] = []
        with within(spec.path):
            spec = _with_dispatchers(_with_tail_targets(spec))
            slots = self._slots(spec, set(selected))
        divert = partial(_divert, slots=slots)
        self.plan = planner.plan(spec, target, options._replace(extensions=[divert]))

    def attach(self, ring: Map, scope: Map | None, owner: ExitStack, gaps: list[Gap]) -> None:
        """Do this before the tracer attaches, so that these programs run first.

        When `owner` closes, `gaps` gains what has gone wrong in a script's handlers.
        """
        with within(self.plan.spec.path):
            borrowed = {_RING: ring} | ({SCOPE_MAP: scope} if scope is not None else {})
            loader = owner.enter_context(Loader(self.plan, borrowed=borrowed))
            programs = [loader.load(planned) for planned in self.plan.programs]
            if self.plan.spec.script:
                from bpfload.kernel.runtime.mapfile import wait_for_programs
                from bpfload.script.running import unattended

                owner.callback(unattended(self.plan.spec, loader.files, wait_for_programs).close)
                owner.callback(lambda: gaps.extend(take_mishaps(self.plan.spec, loader.files)))
            for (name, index), number in self.plan.tail_calls.items():
                loader.maps[name][index] = programs[number]
            sites = [LoadedSite(programs[a.program], a.point) for a in self.plan.attachments]
            attached = attach_all(sites, loader.maps, None, partial=False)
            owner.callback(close_all, [site.link for site in attached if site.link])

    def extend(self, tables: Tables) -> Tables:
        """Tell the formatter which arguments the entries of each payload belong to."""
        calls = bytearray(tables.calls)
        for name in {name for served in self.served for name in served}:
            sets = [
                self._arguments(name, served[name][1], exiting=bool(phase)) if name in served else 0
                for phase, served in enumerate(self.served)
            ]
            number = syscalls.numbers(self._abi)[name]
            for slot in (number, *tables.variants(number)):
                end = (slot + 1) * nodes.CALL.size
                calls[end - nodes.AUGMENTED_SETS.size : end] = nodes.AUGMENTED_SETS.pack(*sets)
        return tables._replace(calls=bytes(calls))

    def _slots(self, spec: ObjectSpec, selected: set[int]) -> dict[tuple[str, int], str]:
        numbers = syscalls.numbers(self._abi)
        wanted = [name for name, number in numbers.items() if number in selected]
        slots = {}
        for phase in _PHASES:
            own = _augmenters(spec, phase, numbers)
            served = {}
            for name in wanted:
                donor = name if name in own else None
                if donor is None and phase == "sys_enter":
                    donor = next((other for other in own if _serves(other, name)), None)
                if donor:
                    served[name] = own[donor], donor
            self.served.append(served)
            if array := spec.maps.get(f"syscalls_{phase}"):
                for name in (name for name in wanted if numbers[name] < array.max_entries):
                    if program := served[name][0] if name in served else _fallback(spec):
                        slots[array.name, numbers[name]] = program
        return slots

    def _arguments(self, name: str, donor: str, *, exiting: bool) -> int:
        """As in perf: a socket address alone, or else each pointer in turn."""
        signature = descriptions().signature(self._abi, name)
        types = list(signature.arguments.values()) if signature else []
        pointers = [i for i, (c_type, _) in enumerate(_prototype(donor)) if "*" in c_type]
        pointers = pointers or [i for i, described in enumerate(types) if described == "ptr"]
        outputs = {i for i, described in enumerate(types) if described.startswith("out ")}
        if exiting:
            return sum(1 << i for i in outputs or pointers)
        addresses = [i for i, (c_type, _) in enumerate(_prototype(donor)) if "sockaddr" in c_type]
        return sum(1 << i for i in addresses or pointers if i not in outputs)


def _augmenters(spec: ObjectSpec, phase: str, numbers: Mapping[str, int]) -> dict[str, str]:
    """The program for each call that has one, in order of number."""
    found = {}
    for name, _, kind in spec.programs.values():
        if kind.tail_call_only and isinstance(kind.hook, Tracepoint):
            call = kind.hook.event.removeprefix(f"{phase}_")
            found[syscalls.TRACEFS_NAMES.get(call, call)] = name
    return {call: found[call] for call in numbers if call in found}


def _fallback(spec: ObjectSpec) -> str | None:
    for name, section, _ in spec.programs.values():
        if section == "!raw_syscalls:unaugmented" or name == "syscall_unaugmented":
            return name
    return None


def _with_tail_targets(spec: ObjectSpec) -> ObjectSpec:
    """perf 6.12 leaves out the `!`."""
    programs = dict(spec.programs)
    for name, program in spec.programs.items():
        hook = program.kind.hook
        if (isinstance(hook, Tracepoint) and hook.group == "syscalls") or name == _fallback(spec):
            programs[name] = program._replace(kind=program.kind._replace(tail_call_only=True))
    if programs == spec.programs and not any(p.kind.tail_call_only for p in programs.values()):
        form = '@on("{}")' if spec.script else 'SEC("{}")'
        section = form.format("!syscalls:sys_enter_NAME")
        remedy = f"a function with {section}; see docs/reference/trace.md"
        raise UsageError("the object has no augmenter", remedy=remedy)
    return spec._replace(programs=programs)


def _with_dispatchers(spec: ObjectSpec) -> ObjectSpec:
    """Supply a dispatcher and its PROG_ARRAY where the object has augmenters alone."""
    programs, functions, maps = dict(spec.programs), dict(spec.functions), dict(spec.maps)
    hooks = [p.kind.hook for p in programs.values() if isinstance(p.kind.hook, Tracepoint)]
    for phase in _PHASES:
        hook, array, name = (
            Tracepoint("raw_syscalls", phase),
            f"syscalls_{phase}",
            f"bpfload_{phase}",
        )
        own = [p for p in programs.values() if p.kind.hook == hook and not p.kind.tail_call_only]
        if own or not any(other.event.startswith(f"{phase}_") for other in hooks):
            continue
        a = Listing()
        a.load(U64, R3, R1[8], why="the call's number")
        a.load_wide(R2, MapRef(array), why="the augmenters, by number")
        a.call(Helper.tail_call, why="returns only if the call has none")
        a.mov(R0, 1, why="other tracers still get the event")
        a.exit(why="no augmenter has run")
        functions[name] = a.function(name)
        programs[name] = ProgramSpec(name, str(hook), SectionKind(ProgType.TRACEPOINT, hook=hook))
        maps.setdefault(array, MapSpec(array, MapType.PROG_ARRAY, 4, 4, ABI_SLOTS))
    return spec._replace(programs=programs, functions=functions, maps=maps)


def _divert(plan: DraftPlan, slots: Mapping[tuple[str, int], str]) -> None:
    """An extension. `slots` replace what perf's convention has put in the dispatchers' arrays."""

    def divert(draft: Draft) -> Draft:
        functions = [_diverted(f, is_program=f is draft.functions[0]) for f in draft.functions]
        kept = [slot for slot in draft.slots if slot[0].removeprefix("syscalls_") not in _PHASES]
        ours = [slot for slot, name in slots.items() if name == draft.program.name]
        return draft._replace(functions=functions, slots=kept + ours)

    plan.wrap(divert)
    plan.lent_maps[_RING] = MapSpec(_RING, MapType.RINGBUF)


def _diverted(function: Function, is_program: bool) -> Function:
    below = -frame_size(function)

    def expand(_: int, insn: Insn) -> Listing | None:
        a = Listing()
        if is_program and insn.is_exit:
            a.mov(R0, 1, why="other tracers still get the event")
            a.include([insn])
        elif insn.helper == Helper.perf_event_output:
            a.store(U64, FP[below - 8], R4, why="keep the payload, for the tracer's ring")
            a.store(U64, FP[below - 16], R5, why="keep the payload's size")
            a.call(Helper.get_current_pid_tgid, why="which thread sends the payload?")
            a.load(U64, R2, FP[below - 8], why="the payload, whose first 8 bytes mean nothing")
            a.store(U32, R2[0], _RECORD_AUGMENTED, why="put the record's kind in those bytes")
            a.store(U32, R2[4], R0, why="put the thread beside the kind")
            a.load(U64, R3, FP[below - 16], why="the payload's size")
            a.load_wide(R1, MapRef(_RING), why="the tracer's ring")
            a.mov(R4, _NO_WAKEUP, why="wake nobody, as the reader polls")
            a.call(Helper.ringbuf_output, why="send it, in place of bpf_perf_event_output")
        return a

    return expanded(function, expand)


@cache
def _prototype(name: str) -> Prototype:
    """Empty for a call that this kernel lacks."""
    try:
        fields = tracefs.fields("syscalls", f"sys_enter_{_TRACEFS_NAME.get(name, name)}")
    except KernelError:
        return []
    return [(f.type, f.name) for f in fields if f.name != "__syscall_nr" and not f.is_dynamic]


def _serves(donor: str, name: str) -> bool:
    return can_borrow(_prototype(name), _prototype(donor))


def can_borrow(ours: Prototype, donors: Prototype) -> bool:
    """perf's rule for reusing an augmenter: wherever the donor has a pointer, we have the same."""
    pointers = [(index, c_type) for index, (c_type, _) in enumerate(donors) if "*" in c_type]
    return bool(pointers) and all(
        index < len(ours)
        and ours[index][0] == c_type
        and (c_type != "const char *" or bool(_PATH_LIKE.search(ours[index][1])))
        for index, c_type in pointers
    )
