"""From a Probe to its Sites, each with a Fetch for every argument."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, cast

from bpfload.errors import ResolveError
from bpfload.formats.elf.symtab import is_glob
from bpfload.lang.check import Checker
from bpfload.lang.definitions import EXPANDING, distinct_names
from bpfload.lang.ir import gap_in
from bpfload.lang.kept import EXIT, bound
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import (
    USUAL_BOUNDS,
    Argument,
    Bounds,
    Fetch,
    Probe,
    Resolution,
    Site,
    listed,
)
from bpfload.lang.nodes import rewritten
from bpfload.lang.shared_fetches import SharedFetches
from bpfload.lang.syntax import Formatted, Name, Node, Operation, root_of
from bpfload.progress import tracked
from bpfload.sites.notrace import closed_symbols
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.sites.providers.table import find_candidates
from bpfload.target import Target

_SHORTHANDS = ("pid", "tid", "uid", "cpu", "comm", "duration")  # they may go without their $


def resolve(
    probe: Probe,
    target: Target,
    *,
    attaching: bool = True,
    allow_missing: bool = False,
    strings: bool = False,
) -> Resolution:
    return Resolver(probe, target, attaching, strings).resolve(allow_missing=allow_missing)


class Resolver:
    """Finds a probe's sites, and then places arguments at them, once.

    Unless `attaching`, any file is read, even one that belongs to no running code.
    With `strings`, a `char *` needs no format to be text.
    `candidates` are for a caller that has found the sites itself.
    """

    def __init__(
        self,
        probe: Probe,
        target: Target,
        attaching: bool = True,
        strings: bool = False,
        bounds: Bounds = USUAL_BOUNDS,
        candidates: Sequence[Candidate] = (),
    ) -> None:
        self._probe, self._target, self._strings, self._bounds = probe, target, strings, bounds
        self._search = Search(probe, target, attaching, [], [])
        self.candidates = [*candidates] or find_candidates(self._search)
        self._shared = SharedFetches()
        self.checkers: dict[Candidate, Checker] = {}  # as each one's site has settled
        # With one site, the kernel's own refusal says as much, and sooner.
        if attaching and not (probe.binary or probe.point.event) and len(self.candidates) > 1:
            self._leave_out_closed_functions()

    def has_variable(self, name: Name) -> bool:
        for candidate in self.candidates:
            with suppress(ResolveError):
                return bool(candidate.lookup(name))
        return False

    def spelt_out(self, tree: Node, shorthands: Sequence[str] = ()) -> Node:
        """Replace the names of the probe's arguments, and put back each $ that was left out."""
        named = {a.name: a.expression for a in self._probe.args if a.expression not in EXPANDING}

        def replacement(part: Any) -> Node | None:
            root = root_of(part)
            if root is None:
                return None
            # In `r->id`, r is the variable, even if the argument `*r` bears its name.
            if part is root and root.text in named:
                return named[root.text]
            if root.text in (*_SHORTHANDS, *shorthands) and not self.has_variable(root):
                return rewritten(cast(Node, part), {root: root._replace(text=f"${root.text}")}.get)
            return cast(Node, part)

        return rewritten(tree, replacement)

    def resolve(
        self,
        extra: Sequence[Argument] = (),
        *,
        condition: Node | None = None,
        allow_missing: bool = False,
        listing: bool = False,
    ) -> Resolution:
        """The `extra` fetches follow the probe's own. `allow_missing` accepts one that all lack.

        A `condition` must hold as well as the probe's own.
        For a `listing`, each site's own parameters come last, and so the sites differ.
        """
        # The condition is placed like an argument, and is set apart once the sites are finished.
        test = self._test(condition)
        wanted = {each: (*own, *extra, *test) for each, own in self._arguments().items()}
        placing = tracked(self.candidates, f"placing the arguments of {self._probe.point}")
        sites = [
            self.site_of(
                each, (*wanted[each], *map(local_argument, each.names(True) if listing else ()))
            )
            for each in placing
        ]
        if self._probe.binary and not self._probe.point.event:  # a mark is a NOP of its own
            sites = self._safely_placed(sites)
        elif self._probe.force:
            sites = [site._replace(force=True) for site in sites]
        warnings = self._search.warnings
        warnings.extend(_site_warnings(self.candidates))
        by_argument: dict[Argument, list[tuple[Site, Fetch]]] = defaultdict(list)
        for each, site in zip(self.candidates, sites, strict=True):
            for argument, fetch in dict(zip(wanted[each], site.fetches, strict=False)).items():
                by_argument[argument].append((site, fetch))
        are_several = len({site.function for site in sites}) > 1
        for argument, found in by_argument.items():
            fetches = [fetch for _, fetch in found]
            tree = argument.expression
            if not (isinstance(tree, Name) and (tree.is_local or tree.text == "$site")):
                _raise_common_error(fetches)
                if not allow_missing and all(f.source is None and not f.doubt for f in fetches):
                    raise tree.span.marking(self._nowhere(fetches))
            warnings.extend(warning for fetch in fetches for warning in fetch.warnings)
            if are_several:
                found = [(site, _anywhere(fetch, site.function)) for site, fetch in found]
            warnings.extend(_gaps(found))
        if are_several and not listing:
            sites = [_fetching_anywhere(site) for site in sites]
        assumptions = tuple(self._search.assumptions)
        sites = self._bound(sites) if self._probe.point.is_return else sites
        sites = [
            site._replace(marks=candidate.exit_marks()) if EXIT in site.kept else site
            for candidate, site in zip(self.candidates, sites, strict=True)
        ]
        if test:
            sites = [
                _with_condition(site, len(wanted[each]) - 1)
                for each, site in zip(self.candidates, sites, strict=True)
            ]
        return Resolution(tuple(sites), tuple(dict.fromkeys(warnings)), assumptions)

    def site_of(self, candidate: Candidate, arguments: Sequence[Argument]) -> Site:
        """Finish a site. It says how its count may be off, and lacks the values in doubt."""
        checker = Checker(
            candidate, self._target, self._strings, bounds=self._bounds, shared=self._shared
        )
        checker = checker.given(candidate.settle(arguments, checker), doubtful=self._probe.doubtful)
        self.checkers[candidate] = checker
        site, warnings = candidate.site(), candidate.warnings()
        site = site._replace(fetches=tuple(map(checker.fetch, arguments)))
        if not warnings:
            return site
        return site._replace(
            may_be_short=(*site.may_be_short, *(each.what for each in warnings if each.is_short)),
            may_be_over=(*site.may_be_over, *(each.what for each in warnings if each.is_over)),
        )

    def _bound(self, sites: Sequence[Site]) -> list[Site]:
        """Those that fetch alike keep the same from the entry, and go on sharing their fetches."""
        models = {site.fetches: site for site in sites}
        done = {key: bound(site, self._bounds.string_size) for key, site in models.items()}
        pairs = ((site, done[site.fetches]) for site in sites)
        return [site._replace(kept=model.kept, fetches=model.fetches) for site, model in pairs]

    def _test(self, tree: Node | None) -> list[Argument]:
        """Return the one argument that holds the probe's condition and this one, if either is."""
        if self._probe.condition is not None:
            own = self.spelt_out(self._probe.condition)
            tree = own if tree is None else Operation("&&", own, tree)
        return (
            [] if tree is None else [Argument("the condition", tree, is_number=True, is_truth=True)]
        )

    def _safely_placed(self, sites: list[Site]) -> list[Site]:
        """Leave out those at an instruction that a kernel gets wrong, and that cannot move."""
        from bpfload.sites.code.sites import placed

        probe, kept, errors = self._probe, [], []
        for candidate, site in zip(self.candidates, sites, strict=True):
            try:
                kept.append((candidate, placed(site, probe, self._target)))
            except ResolveError as error:
                errors.append(error)
        if errors and not kept:
            raise errors[0]
        self._search.warnings.extend(f"{error.what}: {error.cause}" for error in errors)
        missed = tuple(error.what for error in errors if not is_glob(probe.point.function or ""))
        self.candidates = [candidate for candidate, _ in kept]
        return [
            site._replace(may_be_short=site.may_be_short + missed) if missed else site
            for _, site in kept
        ]

    def _leave_out_closed_functions(self) -> None:
        point, sites = self._probe.point, [candidate.site() for candidate in self.candidates]
        closed = closed_symbols(sites, self._target)
        cause = "the kernel allows no kprobes in a function that ftrace cannot hook"
        pairs = zip(self.candidates, sites, strict=True)
        self.candidates = [candidate for candidate, site in pairs if site.symbol not in closed]
        if not self.candidates:
            raise ResolveError(f"cannot probe {point}", cause, "one of its callers")
        if closed:
            self._search.warnings.append(
                f"{point} is not probed in {listed(sorted(closed))}: {cause}"
            )

    def _arguments(self) -> dict[Candidate, tuple[Argument, ...]]:
        """Each function or tracepoint of a glob has names of its own, and a query shows those."""
        expanding = [each for each in self._probe.args if each.expression in EXPANDING]
        groups: dict[tuple[str, ...], list[Candidate]] = defaultdict(list)
        for each in self.candidates:
            groups[tuple(each.names(True)) if expanding and self._strings else ()].append(each)
        if expanding and (lack := self.candidates[0].lack_of_names()):
            with_locals = expanding[0].expression == Name("$vars")
            if not any(self._names(each, with_locals) for each in self.candidates):
                what = f"cannot expand {expanding[0]}"
                raise ResolveError(what, lack, "naming registers instead")
        expanded = [(group, self._expanded(group)) for group in groups.values()]
        return {each: arguments for group, arguments in expanded for each in group}

    def _expanded(self, candidates: Sequence[Candidate]) -> tuple[Argument, ...]:
        """`$params` and `$vars` stand for every name that any of these sites has."""
        given, arguments = self._probe.args, []
        seen = {argument.name for argument in given if _is_whole_variable(argument)}
        for argument in given:
            if argument.expression not in EXPANDING:
                arguments.append(argument)
                continue
            with_locals = argument.expression == Name("$vars")
            names = dict.fromkeys(n for each in candidates for n in self._names(each, with_locals))
            arguments += [local_argument(name) for name in names if name not in seen]
            seen |= names.keys()
        return distinct_names(arguments)

    def _names(self, candidate: Candidate, with_locals: bool) -> list[str]:
        """List every parameter, and perhaps the locals that have a value."""
        parameters = candidate.names(parameters_only=True)
        others = [name for name in candidate.names() if with_locals and name not in parameters]
        return parameters + [n for n in others if self._variable(candidate, n).source is not None]

    def _variable(self, candidate: Candidate, name: str) -> Fetch:
        return Checker(candidate, self._target, self._strings).fetch(local_argument(name))

    def _nowhere(self, fetches: Sequence[Fetch]) -> ResolveError:
        live = dict.fromkeys(
            name
            for candidate in self.candidates[:20]
            for name in candidate.names()
            if self._variable(candidate, name).withheld().source is not None
        )
        return ResolveError(
            f"cannot fetch {fetches[0].expression!r} at {self._probe.point}",
            "; ".join(list(dict.fromkeys(fetch.reason for fetch in fetches))[:3]),
            f"another line, or a live variable ({', '.join(live) or 'there is none'})",
        )


def local_argument(name: str) -> Argument:
    return Argument(name, Name(name, is_local=True))


def _with_condition(site: Site, index: int) -> Site:
    fetches = list(site.fetches)
    condition = fetches.pop(index)
    return site._replace(fetches=tuple(fetches), condition=condition)


def _fetching_anywhere(site: Site) -> Site:
    if not any(fetch.errors for fetch in site.fetches):
        return site
    return site._replace(fetches=tuple(_anywhere(fetch, site.function) for fetch in site.fetches))


def _anywhere(fetch: Fetch, function: str) -> Fetch:
    """Leave the function out of why a name is missing, so that its like share warning and code."""

    def general(part: object) -> Absent | None:
        if not isinstance(part, Absent) or part.reason is not Reason.NO_SUCH_NAME:
            return None
        what, named, _ = f"{part.detail} ".partition(f" in {function} ")
        return part._replace(detail=f"{what} in that function") if named else None

    if not fetch.errors:
        return fetch
    source, missing = rewritten((fetch.source, fetch.missing), general)
    return fetch._replace(source=source, missing=missing, errors=())


def _is_whole_variable(argument: Argument) -> bool:
    tree = argument.expression
    return isinstance(tree.operand if isinstance(tree, Formatted) else tree, Name)


def _raise_common_error(fetches: Sequence[Fetch]) -> None:
    """A part of an expression that means nothing at any of the sites is a mistake."""
    for part, error in fetches[0].errors:
        if all(part in dict(fetch.errors) for fetch in fetches):
            raise error


def _site_warnings(candidates: Sequence[Candidate]) -> list[str]:
    places: dict[str, set[str]] = defaultdict(set)
    for warning in (warning for candidate in candidates for warning in candidate.warnings()):
        places[warning.what].update([warning.where] if warning.where else [])
    return [
        f"{what} (inlined in {listed(sorted(names))})" if names else what
        for what, names in places.items()
    ]


def _gaps(found: Sequence[tuple[Site, Fetch]]) -> list[str]:
    by_reason = defaultdict(list)
    gap_of = cache(gap_in)  # most sites share their source
    for site, fetch in found:
        if fetch.source is None:
            # One that starts with its tracepoint's name is the same reason at each.
            own = fetch.reason.removeprefix(f"{site.function} ") if site.event else fetch.reason
            by_reason["is missing", own if own == fetch.reason else f"it {own}"].append(site.label)
        elif fetch.doubt:
            by_reason["may be wrong", fetch.doubt].append(site.label)
        elif gap := gap_of(fetch.source):
            by_reason["is missing", gap.detail].append(site.label)
    expression = found[0][1].expression
    return [
        f"{expression} {state} at {len(places)} of {len(found)} sites ({listed(places)}): {reason}"
        for (state, reason), places in by_reason.items()
    ]
