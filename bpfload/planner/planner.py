"""ObjectSpec + Target + Options -> Plan."""

from __future__ import annotations

from collections.abc import Iterable

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import BpfError, FormatError, UnsupportedError, UsageError, within
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.objects.data import KCONFIG
from bpfload.objects.hooks import Kprobe
from bpfload.objects.sections import attach_form
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec
from bpfload.planner import contents, guard, selection
from bpfload.planner.drops import DropCounting
from bpfload.planner.kernel_btf import kernel_btf
from bpfload.planner.notes import Notes
from bpfload.planner.plan import Attachment, Options, Plan, PlannedProgram
from bpfload.planner.relocate import Relocator
from bpfload.planner.variants import ProgramVariant, Specialiser
from bpfload.target import Target

# The verifier checks these against their hook, so it must be known before they load.
_NEED_HOOK = (ProgType.TRACING, ProgType.LSM, ProgType.EXT)
# In all. Each program has its own copy of what it calls, so a small object can ask for far more.
MAX_INSTRUCTIONS = 4_000_000


def plan(spec: ObjectSpec, target: Target, options: Options | None = None) -> Plan:
    with within(spec.path):
        if spec.byte_order != "little":
            cause = f"{target.arch.name} is little-endian"
            raise UnsupportedError("the object is big-endian", cause, "compile with -target bpfel")
        if spec.functions and not spec.programs:
            remedy = 'put SEC("...") in front of a function'
            raise FormatError("the object has no program", "all its code is in .text", remedy)
        chosen = options or Options()
        planned = _Planner(spec, target, chosen).plan()
        if chosen.fexit and any(isinstance(a.point, Kprobe) for a in planned.attachments):
            from bpfload.planner.fexit import prefer_fexit

            planned = prefer_fexit(planned)
        return planned._replace(replan=lambda now: _plan_again(spec, now, chosen))


def _plan_again(spec: ObjectSpec, target: Target, options: Options) -> Plan:
    from bpfload.planner.replanning import refuse_fixed_places

    refuse_fixed_places(spec, options)
    return plan(spec, target, options)


class _Planner:
    def __init__(self, spec: ObjectSpec, target: Target, options: Options) -> None:
        self._spec, self._target, self._options = spec, target, options
        self._notes, self._btf = Notes(), kernel_btf(spec)
        self._relocator = Relocator(spec, target, self._notes, options.constants)
        self._specialiser = Specialiser(spec, target, options, self._btf, self._notes)
        self._drops = DropCounting(spec, target, options, self._notes)
        self._programs: list[PlannedProgram] = []
        self._attachments: list[Attachment] = []
        self._instructions = 0
        self._bare: dict[str, int] = {}
        self._unattached: dict[str, str] = {}

    def plan(self) -> Plan:
        spec, options = self._spec, self._options
        maps = contents.resized(spec.maps, options.map_sizes)
        pieces = contents.constant_bytes(spec, options.constants)
        entries, event_maps = contents.parse_terms(options.terms, maps)
        slots = selection.tail_slots(spec, maps, options, self._target.arch, self._notes)
        failures: dict[str, BpfError] = {}
        for program in selection.selected(spec, options, slots):
            try:
                with within(f"section {program.section!r}"):
                    self._add(program, program.name in slots.values())
            except BpfError as error:
                if not options.verify_only or self._instructions > MAX_INSTRUCTIONS:
                    raise
                failures[program.name] = error
        self._attach(self._specialiser.following())
        follower = self._specialiser.follower
        if self._relocator.kconfig:
            pieces[KCONFIG] = self._relocator.kconfig
        planned = Plan(
            spec=spec,
            target=self._target,
            scope=options.scope,
            maps=self._final_maps(maps, pieces) | (follower.maps() if follower else {}),
            programs=tuple(self._programs),
            attachments=tuple(self._attachments),
            btf=self._btf.to_bytes() if self._btf else b"",
            tail_calls={
                slot: self._bare[name] for slot, name in slots.items() if name in self._bare
            },
            entries=entries,
            event_maps=event_maps,
            unattached=self._unattached,
            followed=follower.names if follower else {},
            failures=failures,
            warnings=(*spec.warnings, *self._notes.warnings),
            assumptions=tuple(self._notes.assumptions),
            named_files=self._specialiser.named_files,
        )
        usdt = self._specialiser.locator.usdt
        return usdt.complete(planned, self._btf, options.may_sleep) if usdt else planned

    def _add(self, program: ProgramSpec, tail_called: bool) -> None:
        kinds = selection.placements(program, self._options)
        if not kinds and not program.kind.hook and program.kind.prog_type in _NEED_HOOK:
            remedy = f"--attach {program.name}={attach_form(program)}, or --skip {program.name}"
            raise UsageError("it cannot be loaded before its hook is known", remedy=remedy)
        functions = self._drops.counted(self._relocator.link(program.name))
        self._attach(self._specialiser.attached(program, kinds, functions))
        if not kinds or (tail_called and not self._options.verify_only):
            self._bare[program.name] = self._keep(self._specialiser.bare(program, functions))
        if not (kinds or tail_called or program.kind.tail_call_only):
            form = attach_form(program)
            self._unattached[program.name] = (
                f"--attach {program.name}={form}" if form else "bpfload does not attach this type"
            )

    def _attach(self, variants: Iterable[ProgramVariant]) -> None:
        for variant, points in variants:
            number = self._keep(variant)
            self._attachments += [Attachment(number, point, site) for point, site in points]

    def _keep(self, program: PlannedProgram) -> int:
        self._instructions += len(program.insns)
        if self._instructions > MAX_INSTRUCTIONS:
            what = f"the programs have over {MAX_INSTRUCTIONS} instructions in all"
            raise UsageError(what, remedy="--only PROG, or fewer sites")
        self._programs.append(program)
        return len(self._programs) - 1

    def _final_maps(
        self, maps: dict[str, MapSpec], pieces: dict[str, dict[int, bytes]]
    ) -> dict[str, MapSpec]:
        for name, spec in maps.items():
            if name in pieces:
                maps[name] = contents.with_data(spec, pieces[name])
            elif spec.type == MapType.PROG_ARRAY:
                maps[name] = spec._replace(slots={})  # Plan.tail_calls has them
        refs = (insn.ref for program in self._programs for insn in program.insns)
        used = {ref[0] for ref in refs if isinstance(ref, MapRef | MapValueRef)}
        if guard.SCOPE_MAP in used and self._options.scope in guard.MAPS:
            maps[guard.SCOPE_MAP] = guard.MAPS[self._options.scope]
        if guard.CGROUP_ID.name in used:
            maps[guard.CGROUP_ID.name] = guard.CGROUP_ID
        return maps | self._drops.maps(maps, used)
