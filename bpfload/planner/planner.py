"""ObjectSpec + Target + Options -> Plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from bpfload.asm.builder import Listing
from bpfload.asm.insn import calls_helper
from bpfload.asm.refs import CGROUP_TABLES, PYTHON_STACK, MapRef, MapValueRef
from bpfload.errors import BpfError, UnsupportedError, UsageError, within
from bpfload.formats.abi.bpf import AttachType, MapType, ProgType
from bpfload.objects.hooks import BtfHook, Kprobe, OpsMember, Uprobe
from bpfload.objects.sections import attach_form
from bpfload.objects.spec import (
    BPF_F_SLEEPABLE,
    CONTEXT_TAG,
    KCONFIG,
    TRACING_MULTI,
    MapSpec,
    ObjectSpec,
    ProgramSpec,
)
from bpfload.planner import contents, guard, selection, sleeping
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.drops import DropCounting
from bpfload.planner.kernel_types import hook_type
from bpfload.planner.plan import UNTESTED, Attachment, Options, Plan, PlannedProgram
from bpfload.planner.points import in_user_code, point_of
from bpfload.planner.program import finish, prepend
from bpfload.planner.relocate import Relocator
from bpfload.planner.variants import Specialiser
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.planner.struct_ops import StructOps

# The verifier checks these against their hook, so it must be known before they load.
_NEED_HOOK = (ProgType.TRACING, ProgType.LSM, ProgType.EXT)
# In all. Each program has its own copy of what it calls, so a small object can ask for far more.
MAX_INSTRUCTIONS = 4_000_000
_MOST_CGROUPS, _LONGEST_NAME = 8192, 255


def plan(spec: ObjectSpec, target: Target, options: Options | None = None) -> Plan:
    spec = compiled(spec, target, options or Options())
    with within(spec.path):
        if spec.byte_order != "little":
            cause = f"{target.arch.name} is little-endian"
            raise UnsupportedError("the object is big-endian", cause, "compile with -target bpfel")
        chosen = options or Options()
        planned = _Planner(spec, target, chosen).plan()
        return planned._replace(replan=lambda now: _plan_again(spec, now, chosen))


def compiled(spec: ObjectSpec, target: Target, options: Options) -> ObjectSpec:
    """Give a script its maps and its code. Any other object has them already."""
    script = spec.script
    return script.compiled(target, options) if script and script.target is not target else spec


def _plan_again(spec: ObjectSpec, target: Target, options: Options) -> Plan:
    from bpfload.planner.replanning import refuse_fixed_places

    refuse_fixed_places(spec, options)
    return plan(spec, target, options)


class _Planner:
    def __init__(self, spec: ObjectSpec, target: Target, options: Options) -> None:
        if spec.script:  # it was compiled with these
            options = options._replace(
                constants={},
                attach={},
                only=[name for name in options.only if name in spec.programs],
                skip=(),
            )
        self._spec, self._target, self._options = spec, target, options
        self._plan = DraftPlan(spec, target, options)
        self._relocator = Relocator(spec, target, self._plan.notes, options.constants)
        self._specialiser = Specialiser(self._plan)
        self._drops = DropCounting(spec, target, options, self._plan.notes)
        self._struct_ops: StructOps | None = None
        self._instructions = 0
        self._binaries: set[str] = set()
        self._unattached: dict[str, str] = {}
        self._failures: dict[str, BpfError] = {}

    def plan(self) -> Plan:
        self._draft()
        for extend in self._extensions():
            extend(self._plan)
        return self._finish()

    def _draft(self) -> None:
        """Link the object's programs, find their sites, and give each its prologue."""
        plan, spec, options = self._plan, self._spec, self._options
        plan.maps = contents.resized(spec.maps, options.map_sizes)
        for name, pieces in contents.constant_bytes(spec, options.constants).items():
            plan.maps[name] = contents.with_data(plan.maps[name], pieces)
        entries, plan.event_maps = contents.parse_terms(options.terms, plan.maps)
        plan.entries.update(entries)
        slots = selection.tail_slots(spec, plan.maps, options, self._target.arch, plan.notes)
        for program in self._selected(slots):
            with self._blaming(program):
                self._add(program, [slot for slot, name in slots.items() if name == program.name])
        if self._relocator.kconfig:
            plan.maps[KCONFIG] = contents.with_data(plan.maps[KCONFIG], self._relocator.kconfig)
        for name, found in plan.maps.items():
            if found.type == MapType.PROG_ARRAY:
                plan.maps[name] = found._replace(slots={})  # Plan.tail_calls has them

    def _selected(self, slots: selection.Slots) -> list[ProgramSpec]:
        selected = selection.selected(self._spec, self._options, slots)
        has_programs = any(p.kind.prog_type == ProgType.STRUCT_OPS for p in selected)
        if not (
            has_programs or any(m.type == MapType.STRUCT_OPS for m in self._plan.maps.values())
        ):
            return selected
        from bpfload.planner.struct_ops import StructOps

        self._struct_ops = struct_ops = StructOps(self._plan)
        self._relocator.kernel_refs.is_foreign = struct_ops.is_foreign
        self._failures |= struct_ops.failures
        return struct_ops.chosen(selected, slots.values())

    def _extensions(self) -> Iterator[Callable[[DraftPlan], None]]:
        """Some are imported late, as a plain tracepoint needs none of them."""
        usdt = self._specialiser.locator.usdt
        if usdt:
            yield usdt.add_arguments
        yield from self._options.extensions
        options = self._options
        points = [point for draft in self._plan.drafts for point, _ in draft.points]
        uprobes = [point for point in points if isinstance(point, Uprobe)]
        if options.fexit and any(isinstance(p, Kprobe) and p.is_return for p in points):
            from bpfload.planner.fexit import prefer_fexit

            yield prefer_fexit
        sites = [site for draft in self._plan.drafts for _, site in draft.points if site]
        if any(site.by_fentry for site in sites):
            from bpfload.planner.fentry import prefer_fentry

            yield prefer_fentry
        keeps = any(site.kept for site in sites)
        if not options.verify_only:
            yield from self._for_attaching(uprobes, keeps)
        if keeps:
            from bpfload.planner.calls.follower import without_records

            yield without_records
        btf = self._spec.btf
        if btf and btf.find(CONTEXT_TAG) and self._target.has("arg_ctx") is False:
            from bpfload.planner.context_arguments import name_contexts

            yield name_contexts
        if any(calls_helper(draft.functions, PYTHON_STACK) for draft in self._plan.drafts):
            from bpfload.planner.python_walker import link_walker

            yield link_walker

    def _for_attaching(
        self, uprobes: list[Uprobe], keeps: bool
    ) -> Iterator[Callable[[DraftPlan], None]]:
        options, usdt = self._options, self._specialiser.locator.usdt
        if options.max_overhead:
            from bpfload.planner import meter

            yield meter.divide_by_probe
        if options.follow_calls and (keeps or any(p.is_return or p.loop_head for p in uprobes)):
            from bpfload.planner.calls.follower import follow_calls

            yield follow_calls
            yield self._specialiser.share_links
        if options.for_session and any(point.semaphore for point in uprobes):
            from bpfload.planner.usdt.semaphores import take_over_semaphores

            yield take_over_semaphores
        if options.for_session and uprobes:
            from bpfload.planner.paging import add_pagers

            yield partial(add_pagers, usdt_site=usdt.site_to_page_in if usdt else None)
        if options.max_overhead:
            yield meter.add_meters
        if options.for_session and options.moves_probes and uprobes:
            from bpfload.planner.moves import move_probes

            yield move_probes
        if options.for_session and uprobes:
            from bpfload.planner.uprobe_programs import fit_to_way

            yield fit_to_way
        if options.in_shifts:
            from bpfload.planner.shifts import add_shifts

            yield add_shifts

    def _finish(self) -> Plan:
        plan = self._plan
        programs, attachments, tail_calls = list[PlannedProgram](), list[Attachment](), {}
        for draft in plan.drafts:
            with self._blaming(draft.program):
                number = len(programs)
                programs.append(self._program(draft))
                attachments += [Attachment(number, point, site) for point, site in draft.points]
                tail_calls.update(dict.fromkeys(draft.slots, number))
        return Plan(
            spec=self._spec,
            target=self._target,
            scope=self._options.scope,
            maps=plan.maps | self._own_maps(programs),
            programs=tuple(programs),
            attachments=tuple(attachments),
            btf=plan.btf.to_bytes() if plan.btf else b"",
            tail_calls=tail_calls,
            entries=plan.entries,
            event_maps=plan.event_maps,
            unattached=self._unattached,
            followed=plan.followed,
            failures=self._failures,
            warnings=(*self._spec.warnings, *plan.notes.warnings),
            assumptions=(*self._spec.assumptions, *plan.notes.assumptions),
            named_files=self._specialiser.named_files,
            binaries=self._binaries,
            max_overhead=self._options.max_overhead,
            lent_maps=plan.lent_maps,
            defines_uprobes=plan.defines_uprobes,
            semaphores=tuple(plan.semaphores),
        )

    @contextmanager
    def _blaming(self, program: ProgramSpec) -> Iterator[None]:
        """With verify_only, one program's failure is noted, and the others are planned."""
        try:
            with within(f"section {program.section!r}"):
                yield
        except BpfError as error:
            if not self._options.verify_only or self._instructions > MAX_INSTRUCTIONS:
                raise
            self._failures[program.name] = error

    def _add(self, program: ProgramSpec, slots: list[tuple[str, int]]) -> None:
        if self._struct_ops and program.kind.prog_type == ProgType.STRUCT_OPS:
            functions = self._drops.counted(self._relocator.link(program.name))
            self._keep(self._struct_ops.drafts(program, functions, slots))
            return
        places = selection.placements(program, self._options)
        self._binaries |= {name for p in places if (name := getattr(p.kind.hook, "binary", None))}
        for kind in [placed.kind for placed in places] or [program.kind]:
            if kind.flags or (kind.attach_type or 0) >= AttachType.LSM_CGROUP:
                from bpfload.planner.newer_hooks import check_supported

                check_supported(kind, self._target)
        if places and (variants := self._spec.variants.get(program.name)):
            for function, kind, sites in variants:
                functions = self._drops.counted(self._relocator.link(function))
                places = [selection.Placed(kind._replace(hook=point_of(s)), s) for s in sites]
                self._keep(self._specialiser.attached(program, places, functions))
            return
        needs_hook = program.kind.prog_type in _NEED_HOOK and not program.kind.hook
        if needs_hook and not places and program.kind.attach_type not in TRACING_MULTI:
            remedy = f"--attach {program.name}={attach_form(program)}, or --skip {program.name}"
            raise UsageError("it cannot be loaded before its hook is known", remedy=remedy)
        functions = self._drops.counted(self._relocator.link(program.name))
        self._keep(self._specialiser.attached(program, places, functions))
        if not places or (slots and not self._options.verify_only):
            # With no guard and no prologue: for a tail call, a test run or a pin.
            self._keep([Draft(program, program.kind, functions, [], is_guarded=False, slots=slots)])
        if not (places or slots or program.kind.tail_call_only):
            form = attach_form(program)
            self._unattached[program.name] = (
                f"--attach {program.name}={form}" if form else "bpfload does not attach this type"
            )

    def _keep(self, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            self._instructions += sum(len(function.insns) for function in draft.functions)
            if self._instructions > MAX_INSTRUCTIONS:
                what = f"the programs have over {MAX_INSTRUCTIONS} instructions in all"
                raise UsageError(what, remedy="--only PROG, or fewer sites")
            self._plan.drafts.append(draft)

    def _program(self, draft: Draft) -> PlannedProgram:
        kind, (entry, *callees) = draft.kind, draft.functions
        planned = finish(
            draft.program.name, (prepend(entry, self._guard(draft)), *callees), kind.prog_type,
            kind.attach_type, flags=kind.flags, section=draft.program.section, btf=self._plan.btf,
        )  # fmt: skip
        if isinstance(kind.hook, BtfHook):
            type_id, module = hook_type(kind.hook, self._target)
            planned = planned._replace(
                attach_btf_id=type_id, attach_module=module, attach_program_id=kind.hook.program_id
            )
        elif isinstance(hook := kind.hook, OpsMember):
            planned = planned._replace(
                attach_btf_id=hook.type_id, attach_module=hook.module, member_index=hook.position
            )
        planned = planned._replace(probe=draft.probe, slot=draft.slot)
        return planned._replace(tail_call_only=kind.tail_call_only, is_internal=draft.is_internal)

    def _guard(self, draft: Draft) -> Listing:
        scope = self._options.scope
        untraced_result = guard.verdict(draft.kind) if draft.is_guarded and scope != "all" else None
        if untraced_result is None:
            return Listing()
        user_code = in_user_code(draft.points)
        is_sleepable = bool(draft.kind.flags & BPF_F_SLEEPABLE)
        may_sleep = scope == "cgroup" and (
            is_sleepable or (user_code and sleeping.can_sleep(self._target))
        )
        return guard.guard(scope, untraced_result, user_code=user_code, may_sleep=may_sleep)

    def _own_maps(self, programs: Iterable[PlannedProgram]) -> dict[str, MapSpec]:
        """Those of the guard, the conditions and the drop counters, if some program uses them."""
        refs = (insn.ref for program in programs for insn in program.insns)
        used = {ref[0] for ref in refs if isinstance(ref, MapRef | MapValueRef)}
        guards = guard.MAPS.get(self._options.scope, ())
        is_guarded = any(spec.name in used for spec in guards)
        own = {spec.name: spec for spec in guards if is_guarded}
        if UNTESTED in used:
            own[UNTESTED] = MapSpec(UNTESTED, MapType.ARRAY, 4, 8, 1)
        for name in (name for name in CGROUP_TABLES.values() if name in used):
            own[name] = MapSpec(name, MapType.HASH, 8, _LONGEST_NAME + 1, _MOST_CGROUPS)
        return own | self._drops.maps(self._plan.maps, used)
