"""A script and a Target -> an ObjectSpec, in which each handler has code for each of its sites."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from types import FunctionType

from bpfload.asm.insn import Function
from bpfload.errors import BpfError, ResolveError, UnsupportedError, UsageError, suggest
from bpfload.lang import ir
from bpfload.lang.frame import FrameFull
from bpfload.lang.tidying import tidied
from bpfload.lang.types import SourceType
from bpfload.objects.hooks import Tracepoint
from bpfload.objects.section_table import program_type
from bpfload.objects.spec import (
    BPF_F_SLEEPABLE,
    ObjectSpec,
    ProgramSpec,
    SectionKind,
    Variant,
)
from bpfload.planner import sleeping
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.plan import Options
from bpfload.script.compiler import budget, made_up, map_specs, points
from bpfload.script.compiler.handler import HandlerCode, Instructions, Results
from bpfload.script.compiler.inventory import Inventory
from bpfload.script.compiler.points import HandlerPoint
from bpfload.script.compiler.scope import Setting, VariableKey
from bpfload.script.compiler.statements import TOO_DEEP
from bpfload.script.compiler.writer import StatementWriter
from bpfload.script.decorators import AtMoment, AtPoint, roles_of
from bpfload.script.loading import Script
from bpfload.script.shapes import Shape
from bpfload.script.source import FunctionSource
from bpfload.target import Target

_LOOP_LIMITS = 256, 64, 16  # the longest that the verifier can be trusted with is taken
_MOST_PASSES = 64  # of inference. Only a tuple that holds itself needs more


def spec_of(script: Script) -> ObjectSpec:
    """Give the object as far as it is known without a Target: its programs, and their hooks."""
    return ObjectSpec(
        script.path, _programs(_points(script, {})), {}, script=CompiledScript(script)
    )


class CompiledScript:
    """An object's `script`. Until `target` is set, it only knows how to become one."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.target: Target | None = None
        self.inventory = Inventory(script.overrides)
        self.parameter_types: dict[str, dict[str, SourceType]] = {}  # for the interpreter
        self.settings: dict[str, list[Setting]] = {}  # for each site of each variant, likewise

    def compiled(self, target: Target, options: Options) -> ObjectSpec:
        if self.target is None:
            result = CompiledScript(self.script.with_constants(options.constants))
        else:  # a probed file has changed, and the maps and their readers stay
            result = CompiledScript(self.script)
            result.inventory = self.inventory
        result.target, result.inventory.scope = target, options.scope
        result.inventory.has_sums = options.sums
        roles = (role for each in result.script.functions for role in roles_of(each))
        takes_events = any(role == AtMoment("event") for role in roles)
        result.inventory.records_events = options.results == "hits" and not takes_events
        with result.inventory.unchanged_on_failure():
            return _Compilation(result, target, options, is_first=self.target is None).spec()


class _Unit:
    """A handler's code for the sites that are alike."""

    def __init__(
        self, name: str, source: FunctionSource, point: HandlerPoint, setting: Setting
    ) -> None:
        self.name, self.source, self.point, self.setting = name, source, point, setting
        self.settings: list[Setting] = []  # of its sites; none if it is never attached
        self.shapes: dict[VariableKey, Shape] = {}


class _Compilation:
    def __init__(
        self, result: CompiledScript, target: Target, options: Options, is_first: bool
    ) -> None:
        self._result, self._target, self._options = result, target, options
        self._is_first = is_first
        self._script, self._inventory = result.script, result.inventory
        self._points = _points(self._script, options.attach)
        self._warnings, self._assumptions = list[str](), list[str]()
        self._results: Results = options.results

    def spec(self) -> ObjectSpec:
        programs = _programs(self._points)
        for name in (*self._options.only, *self._options.skip, *self._options.attach):
            if name not in programs:
                raise UsageError(f"there is no handler {name!r}", remedy=suggest(name, programs))
        units = [unit for name in programs if self._is_wanted(name) for unit in self._units(name)]
        lowered = self._inferred(units)
        self._check_tail_calls(lowered)
        functions, variants = dict[str, Function](), dict[str, list[Variant]]()
        for unit, code in lowered.items():
            try:
                insns, arities, site = self._generated(unit, code)
            except RecursionError:
                raise unit.source.error(unit.source.node, *TOO_DEEP) from None
            own = unit.name if not unit.settings else f"{unit.name}@{len(functions)}"
            functions[own] = Function(unit.name, tidied(insns, arities))
            kind = SectionKind(program_type(site.event), flags=BPF_F_SLEEPABLE * site.may_sleep)
            kind = kind._replace(any_task=unit.point.options.any_task)
            sites = tuple(
                each.site._replace(kept=site.kept, may_sleep=site.may_sleep)
                for each in unit.settings
            )
            self._result.settings[own] = unit.settings
            variants.setdefault(unit.name, []).extend([Variant(own, kind, sites)] if sites else [])
        maps = map_specs.maps_of(self._inventory, map_specs.used_maps(functions), self._name_of)
        variables = map_specs.variables_of(self._inventory)
        programs = {name: programs[name] for name in variants}
        self._warn_if_unfiltered(units, functions)
        return ObjectSpec(
            self._script.path, programs, functions, maps, variables,
            license="GPL", warnings=tuple(dict.fromkeys(self._warnings)), script=self._result,
            variants={name: found for name, found in variants.items() if found},
            mishaps=self._inventory.mishaps, assumptions=tuple(self._assumptions),
        )  # fmt: skip

    def _warn_if_unfiltered(self, units: Sequence[_Unit], code: Mapping[str, Function]) -> None:
        if self._options.scope == "all" or not all(u.point.options.any_task for u in units):
            return
        if units and SCOPE_MAP not in map_specs.used_maps(code):
            self._warnings.append(
                "this script sees the whole machine, whoever is traced; -a says that this is meant"
            )

    def _is_wanted(self, name: str) -> bool:
        only, is_tail_target = self._options.only, self._points[name][0].is_tail_target
        return name not in self._options.skip and (not only or name in only or is_tail_target)

    def _units(self, name: str) -> Iterator[_Unit]:
        source = self._inventory.source_of(self._script.handlers[name])
        units: dict[Hashable, _Unit] = {}
        for point in self._points[name]:
            for setting in self._settings(source, point):
                key = point.kind, points.likeness(setting, source)
                unit = units.setdefault(key, _Unit(name, source, point, setting))
                unit.settings += [] if point.is_tail_target else [setting]
        first = next(iter(units.values()), None)
        point = first.point if first else self._points[name][0]
        if self._results == "values" and not (first and point.is_tail_target):
            setting, types = made_up.made_up_setting(
                source, point, first.setting if first else None, self._target
            )
            self._result.parameter_types[name] = types
            yield _Unit(name, source, point, setting)
        if point.is_tail_target and len(units) > 1:
            cause = "its sites differ in where its parameters are"
            raise source.error(source.node, "a tail call's target needs one point", cause)
        yield from units.values()

    def _settings(self, source: FunctionSource, point: HandlerPoint) -> Sequence[Setting]:
        target, options, event = self._target, self._options, point.probe.point.event
        if (
            point.is_tail_target
            and source.parameters
            and not (event and event.kind == "tracepoint")
        ):
            cause = "only ctx survives a tail call, and only a tracepoint's fields are always there"
            raise source.error(
                source.parameters[0], "this handler cannot have parameters", cause, "a Hash"
            )
        try:
            found = points.find_settings(source, point, target, options)
        except UsageError as error:
            raise source.marking(source.decorator(point.options.definition), error) from None
        except (ResolveError, UnsupportedError) as error:
            is_about_point = not any(place.startswith(source.file) for place in error.where)
            lacks_root = isinstance(error, UnsupportedError) and self._results == "values"
            if is_about_point and (point.options.optional or lacks_root):
                return ()
            raise source.marking(source.decorator(point.options.definition), error) from None
        self._warnings += found.warnings
        self._assumptions += found.assumptions
        return found.settings

    def _lowered(self, unit: _Unit, is_opaque: bool, max_loops: int) -> HandlerCode:
        inventory = self._inventory
        writer = StatementWriter(inventory.mishaps, is_opaque, unit.source.line(unit.source.node))
        code = HandlerCode(inventory, unit.setting, unit.source, unit.shapes, writer)
        code.lower(self._results, max_loops)
        return code

    def _inferred(self, units: Sequence[_Unit]) -> dict[_Unit, HandlerCode]:
        """Lower every handler until the types of the maps and the variables no longer change."""
        inventory = self._inventory
        before = self._layouts()
        for _ in range(_MOST_PASSES):
            inventory.has_changed = False
            lowered = {
                u: self._lowered(u, False, u.point.options.max_loops or _LOOP_LIMITS[0])
                for u in units
            }
            for error in filter(None, (code.size_error for code in lowered.values())):
                raise error
            if not inventory.has_changed:
                inventory.settle()
            if not inventory.has_changed:
                break
        else:
            raise UsageError(f"{self._script.path}: a tuple would have to hold itself")
        for error in (error for code in lowered.values() for error in code.errors):
            raise error
        for name in dict.fromkeys(unit.name for unit in units):
            first, *others = (code.absences for unit, code in lowered.items() if unit.name == name)
            for node in (node for node in first if all(node in other for other in others)):
                raise first[node]
        if not self._is_first and before != self._layouts():
            raise ResolveError("the new file's values do not fit the script's maps")
        return lowered

    def _layouts(self) -> list[object]:
        maps, numbers = self._inventory.maps.values(), self._inventory.variables.values()
        of_maps = ((m.key, m.short_key, m.value, m.is_only_added_to) for m in maps)
        return [*of_maps, *(n.shape for n in numbers)]

    def _generated(self, unit: _Unit, plain: HandlerCode) -> Instructions:
        """Plain code is the quickest. Where it might exhaust the verifier, opaque code serves."""
        name, given = unit.name, unit.point.options.max_loops
        with suppress(FrameFull):
            found = self._with_instructions(unit, plain)
            if budget.fits_path_by_path(found.insns):
                return found
        for max_loops in [given] if given else _LOOP_LIMITS:
            code = self._lowered(unit, True, max_loops)
            try:
                found = self._with_instructions(unit, code)
            except FrameFull as error:
                raise unit.source.marking(unit.source.node, error) from None
            if (excess := budget.excess(found.insns)) is None:
                return found
            if not code.has_open_loop:
                break
        remedy = "shorter loops, a smaller max_loops= or string_size=, or several handlers"
        raise unit.source.error(unit.source.node, f"{name} is too large", excess or "", remedy)

    def _with_instructions(self, unit: _Unit, code: HandlerCode) -> Instructions:
        must_not = code.tail_targets or code.walks_stack or unit.point.options.any_task
        may_sleep = bool(unit.settings and self._options.may_sleep and not must_not)
        parts = ir.nodes(tuple(code.w.statements))
        may_sleep = may_sleep and sleeping.serves_at(unit.setting.site, parts, self._target)
        return code.instructions(may_sleep)

    def _check_tail_calls(self, lowered: Mapping[_Unit, HandlerCode]) -> None:
        """A target reads ctx as its own point has it, so it must have come from there."""
        for unit, code in lowered.items():
            functions = [each for programs in code.tail_targets for each in programs.values()]
            for function, setting in product(functions, unit.settings or [unit.setting]):
                name = self._name_of(function)
                ours, theirs = setting.site.event, self._points[name][0].probe.point.event
                is_dispatch = (
                    ours
                    and theirs
                    and ours.group == "raw_syscalls"
                    and theirs.name.startswith(ours.name)
                )
                reads_context = self._inventory.source_of(self._script.handlers[name]).parameters
                if program_type(ours) != program_type(theirs) or (
                    reads_context and ours != theirs and not is_dispatch
                ):
                    cause = (
                        f"{name} is for {self._points[name][0].probe.point}, whose context differs"
                    )
                    raise unit.source.error(
                        unit.source.node, f"{unit.name} cannot go on in {name}", cause
                    )

    def _name_of(self, function: object) -> str:
        for name, handler in self._script.handlers.items():
            if handler is function and self._points[name][0].is_tail_target:
                return name
        name = getattr(function, "__name__", repr(function))
        raise UsageError(
            f"{name} cannot be among Programs",
            "it is no tail call's target of this script",
            '@on("!POINT")',
        )


def _points(script: Script, attach: Mapping[str, object]) -> dict[str, list[HandlerPoint]]:
    return {
        name: list(_points_of(name, function, attach.get(name)))
        for name, function in script.handlers.items()
    }


def _points_of(name: str, function: FunctionType, instead: object) -> Iterator[HandlerPoint]:
    roles = [role for role in roles_of(function) if isinstance(role, AtPoint)]
    if isinstance(instead, Sequence) and instead:
        roles = [roles[0]._replace(definition=str(text)) for text in instead]
    for role in roles:
        try:
            if role.definition.strip().startswith("!") != roles[0].definition.strip().startswith(
                "!"
            ):
                raise UsageError("a handler cannot be both attached and a tail call's target")
            yield points.parse_point(name, role)
        except BpfError as error:
            source = FunctionSource(function)
            excerpt, error.excerpt = error.excerpt, ""
            source.marking(source.decorator(role.definition), error).excerpt = (
                excerpt or error.excerpt
            )
            raise


def _programs(found: Mapping[str, Sequence[HandlerPoint]]) -> dict[str, ProgramSpec]:
    programs = {}
    for name, ((probe, _, is_tail_target), *_) in found.items():
        event = probe.point.event
        is_slot = is_tail_target and event and event.kind == "tracepoint"
        hook = Tracepoint(event.group, event.name) if event and is_slot else probe
        kind = SectionKind(program_type(event), hook=hook, tail_call_only=is_tail_target)
        programs[name] = ProgramSpec(name, "!" * is_tail_target + str(hook), kind)
    return programs
