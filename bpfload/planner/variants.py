"""One of the user's programs -> a draft for each distinct guard and prologue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import cast

from bpfload.asm.builder import Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import MapRef
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import AttachType, MapType
from bpfload.formats.btf.types import Kind, Type
from bpfload.lang.model import Probe, Site
from bpfload.objects.hooks import BtfHook, Uprobe, UprobeByName
from bpfload.objects.spec import BPF_F_SLEEPABLE, ProgramSpec, SectionKind
from bpfload.planner import guard, sleeping
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.points import Located, Locator, in_user_code
from bpfload.planner.program import fingerprint, prepend
from bpfload.planner.selection import Placed
from bpfload.target import Feature

_MULTI_FEATURES: dict[AttachType | None, Feature] = {
    AttachType.TRACE_KPROBE_MULTI: "kprobe_multi",
    AttachType.TRACE_UPROBE_MULTI: "uprobe_multi",
}


class Specialiser:
    def __init__(self, plan: DraftPlan) -> None:
        self._spec, self._target, self._options = plan.spec, plan.target, plan.options
        self._notes = plan.notes
        self.named_files: set[str] = set()
        self.locator = Locator(plan.spec, plan.target, plan.notes, plan.options.attaching)

    def attached(
        self, program: ProgramSpec, places: Sequence[Placed], functions: Sequence[Function]
    ) -> list[Draft]:
        drafts: dict[object, Draft] = {}
        fingerprint_of = cache(fingerprint)  # sites that fetch alike have the same prologue
        for kind, located, prologue in self._sites(places, functions):
            hook = kind.hook if isinstance(kind.hook, BtfHook) else None
            whose_guard = self._options.scope != "all" and in_user_code(located)
            code = fingerprint_of(prologue) if prologue else b""
            key = (code, whose_guard, kind.prog_type, kind.attach_type, kind.flags, hook)
            if key not in drafts:
                entry = prepend(functions[0], prologue)
                drafts[key] = Draft(program, kind, (entry, *functions[1:]), [])
            drafts[key].points.extend(located)
            self._warn_of_other_tasks(kind, located)
        return list(drafts.values())

    def share_links(self, plan: DraftPlan) -> None:
        """Choose the kind of link anew, for uprobes whose points have changed."""
        for index, (_, kind, functions, points, *_) in enumerate(plan.drafts):
            if in_user_code(points):
                kind = kind._replace(
                    attach_type=self._attach_type(
                        kind, points, self._tail_calls(functions), len(points) > 1
                    )
                )
                plan.drafts[index] = plan.drafts[index]._replace(kind=kind)

    def _sites(
        self, places: Sequence[Placed], functions: Sequence[Function]
    ) -> Iterator[tuple[SectionKind, list[Located], Listing]]:
        """How each site's program is loaded, the site, and its prologue."""
        found = [(placed.kind, self._locate(placed, functions)) for placed in places]
        many = sum(len(located) for _, located in found) > 1
        tail_calls = self._tail_calls(functions)
        for kind, located in found:
            kind = kind._replace(attach_type=self._attach_type(kind, located, tail_calls, many))
            if not isinstance(kind.hook, Probe):
                yield kind, located, Listing()
                continue
            fetch = self._fetcher(kind.hook, functions[0])
            may_sleep = self._may_sleep(kind.hook, functions)
            kind = kind._replace(flags=kind.flags | BPF_F_SLEEPABLE) if may_sleep else kind
            prologues: dict[object, Listing] = {}
            for point, site in located:
                assert site
                if (needs := (site.fetches, site.condition, site.event)) not in prologues:
                    prologues[needs] = fetch(site._replace(may_sleep=may_sleep))
                yield kind, [(point, site)], prologues[needs]

    def _locate(self, placed: Placed, functions: Sequence[Function]) -> list[Located]:
        kind, site = placed
        assert kind.hook
        if self._options.verify_only and not (site or isinstance(kind.hook, Probe)):
            return []
        located = self.locator.locate(kind.hook)
        self.named_files |= {point.path for point, _ in located if isinstance(point, Uprobe)}
        if site:
            return [(point, site) for point, _ in located]
        if isinstance(kind.hook, Probe) or not in_user_code(located):
            return located
        from bpfload.planner.uprobes import UprobeChecker

        are_entries = isinstance(kind.hook, UprobeByName) and not kind.hook.offset
        points = [cast(Uprobe, point) for point, _ in located]
        is_session = kind.attach_type == AttachType.TRACE_UPROBE_SESSION
        checker = UprobeChecker(functions, self._target, self._notes, is_session=is_session)
        return [(point, None) for point in checker.checked(points, are_entries)]

    def _attach_type(
        self, kind: SectionKind, located: list[Located], tail_calls: bool, many: bool
    ) -> AttachType | None:
        """Use a multi link where the kernel has it, and one event for each site where not."""
        wish = kind.attach_type
        if wish is None and self._options.multi and in_user_code(located):
            # A uprobe's event can need CAP_SYS_ADMIN, where a link does not.
            helps = many or self._target.has("sys_admin") is False
            if helps and not tail_calls and self._target.has("uprobe_multi"):
                return AttachType.TRACE_UPROBE_MULTI
        if wish in _MULTI_FEATURES and self._target.has(_MULTI_FEATURES[wish]) is False:
            return None
        return wish

    def _tail_calls(self, functions: Sequence[Function]) -> bool:
        """The programs around a PROG_ARRAY must agree in attach type."""
        refs = (insn.ref for function in functions for insn in function.insns)
        maps = (self._spec.maps.get(ref.name) for ref in refs if isinstance(ref, MapRef))
        return any(spec and spec.type == MapType.PROG_ARRAY for spec in maps)

    def _warn_of_other_tasks(self, kind: SectionKind, located: list[Located]) -> None:
        if self._options.scope == "all" or guard.verdict(kind) is None:
            return
        if point := next((p for p, _ in located if guard.fires_for_other_tasks(p)), None):
            self._notes.warn(
                f"{point} often fires in another task than the one that it concerns, and is seen"
                f" only while a traced task is current; {self._options.unguarding}"
            )

    def _may_sleep(self, probe: Probe, functions: Sequence[Function]) -> bool:
        if not (probe.binary and probe.expressions and self._options.may_sleep):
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
