"""Finds a handler's sites, and what its parameters mean at each."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence

from bpfload.errors import BpfError, ResolveError, UsageError
from bpfload.lang import ir, syntax
from bpfload.lang.check import Checker
from bpfload.lang.definitions import EXPANDING, check_at_point, parse_definition
from bpfload.lang.model import Argument, Bounds, Probe, ProbeEvent
from bpfload.lang.syntax import Name, Node
from bpfload.planner.plan import Options
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known, Setting
from bpfload.script.decorators import AtPoint
from bpfload.script.source import FunctionSource
from bpfload.sites.resolve import Resolver
from bpfload.target import Target
from bpfload.tuples import NamedTuple

_OF_RETURNS = ("retval", "duration")


class HandlerPoint(NamedTuple):
    """One of a handler's points, parsed."""

    probe: Probe
    options: AtPoint
    is_tail_target: bool

    @property
    def tracepoint(self) -> ProbeEvent | None:
        event = self.probe.point.event
        return event if event and event.kind == "tracepoint" else None

    @property
    def kind(self) -> Hashable:
        """What is equal for the points whose sites may share their code."""
        if self.is_tail_target or not self.tracepoint:
            return self
        options = self.options._replace(definition="", optional=False)
        return options, self.tracepoint.group, self.probe.doubtful


class FoundSettings(NamedTuple):
    settings: list[Setting]
    warnings: Sequence[str]
    assumptions: Sequence[str]


def parse_point(name: str, options: AtPoint) -> HandlerPoint:
    text = options.definition.strip()
    probe = parse_definition(text.removeprefix("!"), binary=options.binary, module=options.module)
    if probe.args_struct:
        raise UsageError("args=struct is for functions in C", remedy="a parameter for each value")
    return HandlerPoint(probe._replace(name=name), options, text.startswith("!"))


def find_settings(
    source: FunctionSource, point: HandlerPoint, target: Target, options: Options
) -> FoundSettings:
    probe = point.probe if point.tracepoint else _with_binary(point.probe, target, options)
    room, attaching = point.options.string_size, options.attaching
    _check_any_task(probe, point.options)
    resolver = Resolver(probe, target, attaching, strings=True, bounds=Bounds(room))
    defaults = _defaults(source)
    trees = {p.arg: _meaning(p.arg, probe, resolver) for p in source.parameters}
    checkers = [Checker(candidate, target, strings=True) for candidate in resolver.candidates]
    paths: dict[Node, None] = {}
    for parameter in source.parameters:
        if (tree := trees[parameter.arg]) is not None:
            try:
                check_at_point(tree, probe.point)
                if parameter.arg in defaults and not any(_has(each, tree) for each in checkers):
                    continue
                paths |= dict.fromkeys(_paths(source, parameter.arg, _first(checkers, tree)))
            except BpfError as error:
                raise source.marking(parameter, error) from None
    # Sites move to where these are, and their pages are brought in.
    resolution = resolver.resolve([Argument(str(path), path) for path in paths])
    settings = []
    for candidate, site in zip(resolver.candidates, resolution.sites, strict=True):
        parameters = {
            name: Known(site.function) if tree is None else tree for name, tree in trees.items()
        }
        checker, origin = resolver.checkers[candidate], candidate.site().address
        for name, value in defaults.items():
            if (tree := trees[name]) is not None and not _has(checker, tree):
                parameters[name] = Known(value)
        setting = Setting(site, checker, parameters, target, room, probe.doubtful, origin)
        settings.append(setting._replace(any_task=point.options.any_task))
    return FoundSettings(settings, resolution.warnings, resolution.assumptions)


def likeness(setting: Setting, source: FunctionSource) -> Hashable:
    """Give what is equal for the sites at which a handler surely has the same code."""
    site, parts = setting.site, list[Hashable]()
    for tree in setting.parameters.values():
        try:
            found = None if isinstance(tree, Known) else setting.checker.check(tree)
        except ResolveError:
            found = None
        if found:
            is_plain = found.type.kind == "int" and not found.type.reading
            type_ = (
                (found.type.name, found.type.size, found.type.signed) if is_plain else found.type
            )
            parts.append((type_, ir.shape(found[1:])))  # type: ignore[arg-type]
        else:
            parts.append(tree)
    fetches = (*site.fetches, *filter(None, [site.condition]))
    parts += [fetch.source is not None and ir.shape(fetch.source) for fetch in fetches]
    # A cast finds the type that the site's own unit has.
    unit = site.file if any(isinstance(node, ast.Call) for node in source.parents) else None
    return (
        *parts,
        unit,
        site.binary,
        site.is_return,
        site.event and site.event.kind,
        not site.symbol_offset,
    )


def _with_binary(probe: Probe, target: Target, options: Options) -> Probe:
    # These bring in all that reads programs, which a script on tracepoints does without.
    from bpfload.sites.default_binary import warn_of_namesakes, with_binary
    from bpfload.sites.linking import files_of_process

    event = probe.point.event
    is_placed = probe.binary or probe.module or (event and event.is_in_kernel)
    if is_placed or not (options.find_files or target.pid):
        return probe
    files = options.find_files() if options.find_files else files_of_process(target.pid or 0)
    probe = with_binary(probe, target, files)
    if files:
        warn_of_namesakes([probe], target, files[0])
    return probe


def _check_any_task(probe: Probe, options: AtPoint) -> None:
    """Other points are armed, or their calls followed, only in the tasks that are traced."""
    event = probe.point.event
    if options.any_task and (
        probe.binary or probe.point.is_return or (event and event.has_registers)
    ):
        cause = "only tracepoints and the entries of the kernel's functions can"
        raise UsageError(f"{probe.point} cannot run in any task", cause, "-a")


def _defaults(source: FunctionSource) -> dict[str, object]:
    """A parameter takes its default at a site that has no such variable."""
    function, code = source.function, source.function.__code__
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    return dict(zip(names[::-1], values[::-1], strict=False)) | (function.__kwdefaults__ or {})


def _has(checker: Checker, tree: Node) -> bool:
    try:
        checker.check(tree)
    except ResolveError:
        return False
    return True


def _meaning(name: str, probe: Probe, resolver: Resolver) -> Node | None:
    """Give None for the name of the site's function."""
    for argument in probe.args:
        if argument.name == name and argument.expression not in EXPANDING:
            return argument.expression
    if name in _OF_RETURNS and (probe.point.is_return or not resolver.has_variable(Name(name))):
        return Name(f"${name}")
    if name == "function" and not resolver.has_variable(Name(name)):
        return None
    # A variable may have a name that Python keeps for itself, such as `from`.
    if (
        name.endswith("_")
        and not resolver.has_variable(Name(name))
        and resolver.has_variable(Name(name[:-1]))
    ):
        return Name(name[:-1])
    return Name(name)


def _first(checkers: Sequence[Checker], tree: Node) -> Native:
    errors = []
    for checker in checkers:
        try:
            return Native(checker, tree, checker.check(tree))
        except ResolveError as error:
            errors.append(error)
    raise errors[0]


def _paths(source: FunctionSource, name: str, root: Native) -> Iterator[Node]:
    """Yield the longest chains of members and constant indexes that start from a parameter."""
    parents = source.parents
    uses = [n for n in parents if isinstance(n, ast.Name) and n.id == name]
    for node in uses:
        found: Native | None = root
        longest, step = root, parents[node]
        while found and not source.assignments[name]:
            longest = found if found.found.type.size or found.is_text else longest
            found, node, step = _further(found, node, step), step, parents.get(step, step)  # type: ignore[assignment]
        yield longest.tree


def _further(found: Native, node: ast.AST, step: ast.AST) -> Native | None:
    try:
        match step:
            case _ if found.is_text:
                return None
            case ast.Attribute(value, member) if value is node:
                return found.member(member)
            case ast.Subscript(value, ast.Constant(int(index))) if value is node:
                return found.further(syntax.Index(found.tree, syntax.Number(index)))
    except BpfError:  # it is reported where it is lowered
        pass
    return None
