"""One of the user's programs -> a program to load for each distinct guard and prologue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from bpfload.asm.builder import Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import MapRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import AttachType, MapType
from bpfload.formats.btf.types import Kind, Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.lang.model import Probe, Site
from bpfload.objects.hooks import BtfHook, Point, Uprobe, UprobeByName
from bpfload.objects.spec import BPF_F_SLEEPABLE, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import guard, sleeping
from bpfload.planner.drafts import Draft
from bpfload.planner.kernel_types import hook_type
from bpfload.planner.notes import Notes
from bpfload.planner.plan import Options, PlannedProgram
from bpfload.planner.points import Located, Locator
from bpfload.planner.program import fingerprint, finish, prepend
from bpfload.target import Feature, Target

if TYPE_CHECKING:
    from bpfload.planner.calls.follower import Follower

_MULTI_FEATURES: dict[AttachType | None, Feature] = {
    AttachType.TRACE_KPROBE_MULTI: "kprobe_multi",
    AttachType.TRACE_UPROBE_MULTI: "uprobe_multi",
}


class ProgramVariant(NamedTuple):
    program: PlannedProgram
    points: list[Located]


class Specialiser:
    def __init__(
        self,
        spec: ObjectSpec,
        target: Target,
        options: Options,
        btf: BtfWriter | None,
        notes: Notes,
    ) -> None:
        self._spec, self._target, self._options = spec, target, options
        self._btf, self._notes = btf, notes
        self.named_files: set[str] = set()
        self.locator = Locator(spec, target, notes, options.attaching)
        self.follower: Follower | None = None

    def bare(self, program: ProgramSpec, functions: Sequence[Function]) -> PlannedProgram:
        """With no guard and no prologue: for a tail call, a test run or a pin."""
        return self._finish(program, program.kind, functions)

    def attached(
        self, program: ProgramSpec, kinds: Sequence[SectionKind], functions: Sequence[Function]
    ) -> list[ProgramVariant]:
        """Those that must follow calls are kept for `following`."""
        drafts: dict[object, Draft] = {}
        for kind, located, prologue in self._sites(kinds, functions):
            hook = kind.hook if isinstance(kind.hook, BtfHook) else None
            code = fingerprint(*self._guard(kind, located), prologue)
            key = (code, kind.attach_type, kind.flags, hook)
            if key not in drafts:
                entry = prepend(functions[0], prologue)
                drafts[key] = Draft(program, kind, (entry, *functions[1:]), [])
            drafts[key].points.extend(located)
        plain = filter(None, map(self._without_followed, drafts.values()))
        return [self._variant(draft) for draft in plain]

    def following(self) -> Iterator[ProgramVariant]:
        """The programs that follow calls, in the order in which they must run at one address."""
        for draft in self.follower.drafts() if self.follower else ():
            many = len(draft.points) > 1
            attach_type = self._attach_type(draft.kind, draft.points, draft.functions, many)
            yield self._variant(draft._replace(kind=draft.kind._replace(attach_type=attach_type)))

    def _without_followed(self, draft: Draft) -> Draft | None:
        if not self._options.follow_calls or self._options.verify_only:
            return draft
        if not any(isinstance(p, Uprobe) and (p.is_return or p.loop_head) for p, _ in draft.points):
            return draft
        from bpfload.planner.calls.follower import Follower

        self.follower = self.follower or Follower(
            self._target, self._options, self._spec, self._notes
        )
        plain = self.follower.take(draft)
        return draft._replace(points=plain) if plain else None

    def _variant(self, draft: Draft) -> ProgramVariant:
        entry = prepend(draft.functions[0], *self._guard(draft.kind, draft.points))
        planned = self._finish(draft.program, draft.kind, (entry, *draft.functions[1:]))
        planned = planned._replace(is_internal=draft.is_internal, function_slot=draft.function_slot)
        return ProgramVariant(planned, draft.points)

    def _sites(
        self, kinds: Sequence[SectionKind], functions: Sequence[Function]
    ) -> Iterator[tuple[SectionKind, list[Located], Listing]]:
        """How each site's program is loaded, the site, and its prologue."""
        found = [(kind, self._locate(kind, functions)) for kind in kinds]
        many = sum(len(located) for _, located in found) > 1
        for kind, located in found:
            kind = kind._replace(attach_type=self._attach_type(kind, located, functions, many))
            if not isinstance(kind.hook, Probe):
                yield kind, located, Listing()
                continue
            fetch = self._fetcher(kind.hook, functions[0])
            may_sleep = self._may_sleep(kind.hook, functions)
            kind = kind._replace(flags=kind.flags | BPF_F_SLEEPABLE) if may_sleep else kind
            for point, site in located:
                assert site
                yield kind, [(point, site)], fetch(site._replace(may_sleep=may_sleep))

    def _locate(self, kind: SectionKind, functions: Sequence[Function]) -> list[Located]:
        assert kind.hook
        if self._options.verify_only and not isinstance(kind.hook, Probe):
            return []
        located = self.locator.locate(kind.hook)
        self.named_files |= {point.path for point, _ in located if isinstance(point, Uprobe)}
        if isinstance(kind.hook, Probe) or self._options.are_checked or not _in_user_code(located):
            return located
        from bpfload.planner.uprobes import UprobeChecker

        are_entries = isinstance(kind.hook, UprobeByName) and not kind.hook.offset
        points = [cast(Uprobe, point) for point, _ in located]
        checker = UprobeChecker(functions, self._target, self._notes)
        return [(point, None) for point in checker.checked(points, are_entries)]

    def _attach_type(
        self, kind: SectionKind, located: list[Located], functions: Sequence[Function], many: bool
    ) -> AttachType | None:
        """Use a multi link where the kernel has it, and one event for each site where not."""
        wish = kind.attach_type
        if wish is None and self._options.multi and _in_user_code(located):
            # A uprobe's event can need CAP_SYS_ADMIN, where a link does not.
            helps = many or self._target.has("sys_admin") is False
            if helps and not self._tail_calls(functions) and self._target.has("uprobe_multi"):
                return AttachType.TRACE_UPROBE_MULTI
        if wish in _MULTI_FEATURES and self._target.has(_MULTI_FEATURES[wish]) is False:
            return None
        return wish

    def _tail_calls(self, functions: Sequence[Function]) -> bool:
        """The programs around a PROG_ARRAY must agree in attach type."""
        refs = (insn.ref for function in functions for insn in function.insns)
        maps = (self._spec.maps.get(ref.name) for ref in refs if isinstance(ref, MapRef))
        return any(spec and spec.type == MapType.PROG_ARRAY for spec in maps)

    def _guard(self, kind: SectionKind, located: list[Located]) -> list[Listing]:
        scope = self._options.scope
        untraced_result = None if scope == "all" else guard.verdict(kind)
        if untraced_result is None:
            return []
        if point := next((p for p, _ in located if guard.fires_for_other_tasks(p)), None):
            self._notes.warn(
                f"{point} often fires in another task than the one that it concerns, and is seen"
                f" only while a traced task is current; {self._options.unguarding}"
            )
        user_code = _in_user_code(located)
        may_sleep = user_code and scope == "cgroup" and sleeping.can_sleep(self._target)
        return [guard.guard(scope, untraced_result, user_code=user_code, may_sleep=may_sleep)]

    def _may_sleep(self, probe: Probe, functions: Sequence[Function]) -> bool:
        if not (probe.binary and probe.args and self._options.may_sleep):
            return False
        allowed = sleeping.can_sleep(self._target)
        return allowed and sleeping.tolerates_sleep(self._spec, functions)

    def _fetcher(self, probe: Probe, function: Function) -> Callable[[Site], Listing]:
        from bpfload.planner.prologue import prologue
        from bpfload.planner.stack_depth import frame_size

        layout = self._args_struct(function) if probe.args_struct else None
        frame = frame_size(function)
        return lambda site: prologue(site, self._target.arch, layout, frame)

    def _args_struct(self, function: Function) -> Type:
        remedy = f"int {function.name}(void *ctx, int err, struct args *a), compiled with -g"
        if not (self._spec.btf and function.type_id):
            raise UsageError("args=struct needs the function's BTF", "the object has none", remedy)
        parameters = self._spec.btf[function.type_id].target.parameters
        pointer = parameters[2].type.resolved if len(parameters) > 2 else None
        if not pointer or pointer.kind != Kind.PTR or pointer.target.resolved.kind != Kind.STRUCT:
            raise UsageError("args=struct needs a third parameter that points to one", "", remedy)
        return pointer.target.resolved

    def _finish(
        self, program: ProgramSpec, kind: SectionKind, functions: Sequence[Function]
    ) -> PlannedProgram:
        planned = finish(
            program.name, functions, kind.prog_type, kind.attach_type,
            flags=kind.flags, section=program.section, btf=self._btf,
        )  # fmt: skip
        if isinstance(kind.hook, BtfHook):
            type_id, module = hook_type(kind.hook, self._target)
            planned = planned._replace(
                attach_btf_id=type_id, attach_module=module, attach_program_id=kind.hook.program_id
            )
        return planned._replace(tail_call_only=kind.tail_call_only)


def _in_user_code(located: Sequence[tuple[Point, Site | None]]) -> bool:
    return bool(located) and isinstance(located[0][0], Uprobe)
