"""Chooses the functions and the inlined calls of a tree, level by level."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from bpfload.errors import CommandLineError
from bpfload.formats.dwarf import lines
from bpfload.formats.dwarf.units import Entry
from bpfload.progress import tracked
from bpfload.sites.callees import runtimes
from bpfload.sites.callees.routine import Routine
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot
from bpfload.sites.spots.search import inlined_spots
from bpfload.tuples import NamedTuple

DEFAULT_DEPTH = 3
MOST_IN_PROGRAM, MOST_IN_KERNEL = 500, 200  # functions and inlined calls, unless the user says


class Reach(NamedTuple):
    """How far a tree goes."""

    depth: int | None = None  # by default as much of DEFAULT_DEPTH as `most` allows
    into: Sequence[str] = ()
    skip: Sequence[str] = ()
    most: int | None = None  # functions and inlined calls


class Callee:
    """A function of the tree, or one copy that is inlined in `routine`. The root's level is 0."""

    def __init__(self, routine: Routine, level: int, outer: Callee | None = None) -> None:
        self.routine, self.level, self.name = routine, level, routine.name
        self.outer = outer  # of an inlined copy: the nearest one around it, or else its function
        self.spots: list[Spot] = []  # where an inlined copy starts
        self.is_chosen = False  # the user named it
        self.is_root = self.is_explored = False
        # By a call's end and by its callee: the inlined copy that makes it, or else the function.
        self.holders: dict[int | Routine | None, list[Callee]] = {}

    @property
    def function(self) -> Callee:
        return self.outer.function if self.outer else self

    @property
    def nesting(self) -> int:
        return self.outer.nesting + 1 if self.outer else 0

    def holders_of(self, routine: Routine, end: int) -> list[Callee]:
        """Who may have made the call that returns to this offset; or else any call of `routine`."""
        return self.holders.get(end) or self.holders.get(routine) or []


class CalleeSearch:
    """`found` has the roots first. `depth` is how far it went, and `warnings` say why."""

    def __init__(
        self, roots: Sequence[Routine], chosen: Iterable[Routine], reach: Reach, in_kernel: bool
    ) -> None:
        self._reach, self._in_kernel = reach, in_kernel
        self.depth = DEFAULT_DEPTH if reach.depth is None else reach.depth
        self.warnings: list[str] = []
        self._subject = roots[0].name
        self._shows_standard = runtimes.is_standard(roots[0].name)
        self._functions: dict[Routine, Callee] = {}
        self._inlined: list[Callee] = []
        for routine in roots:
            self._functions[routine] = Callee(routine, 0)
            self._functions[routine].is_root = True
        for routine in chosen:
            if routine.can_be_probed() and not _fits(routine.name, reach.skip):
                self._functions.setdefault(routine, Callee(routine, min(1, self.depth)))
        for callee in self._functions.values():
            callee.is_chosen = True
        self._search(reach.most or (MOST_IN_KERNEL if in_kernel else MOST_IN_PROGRAM))
        self.found = self._down_to(self.depth)

    def _search(self, most: int) -> None:
        for level in range(self.depth + 1):
            if (count := len(self._down_to(level))) > most:
                self._stop_before(level, count, most)
                return
            waiting = [each for each in self._functions.values() if each.level == level]
            for callee in tracked(waiting, "finding the callees") if level < self.depth else ():
                if callee.is_chosen or not self._is_leaf(callee.routine):
                    self._explore(callee)
            if all(each.level <= level for each in (*self._functions.values(), *self._inlined)):
                return

    def _stop_before(self, level: int, count: int, most: int) -> None:
        what = f"the tree of {self._subject} has {count} functions and inlined calls"
        what += f" to a depth of {level}"
        ways = "--skip GLOB, a function further down, or a larger --max-functions"
        if self._reach.depth is not None or level < 2:
            ways = f"--depth {level - 1}, {ways}" if level else ways
            ways = f"a narrower --into, {ways}" if self._reach.into else ways
            raise CommandLineError(what, f"at most {most} are probed", ways)
        self.depth = level - 1
        self.warnings.append(
            f"{what}, and at most {most} are probed, so it ends at {self.depth}; try {ways}"
        )

    def _down_to(self, level: int) -> list[Callee]:
        return [c for c in (*self._functions.values(), *self._inlined) if c.level <= level]

    def _explore(self, function: Callee) -> None:
        routine, function.is_explored = function.routine, True
        shown = self._inlined_in(function)
        for edge in routine.edges:
            instance = routine.holder_of(edge)
            holder = _nearest(instance, shown) or function
            for key in edge:
                function.holders.setdefault(key, []).append(holder)
            if (called := edge.callee) is None or holder.level >= self.depth:
                continue
            if known := self._functions.get(called):
                known.level = min(known.level, holder.level + 1)
            elif self._is_wanted(called.name, instance) and called.can_be_probed():
                self._functions[called] = Callee(called, holder.level + 1)

    def _inlined_in(self, function: Callee) -> dict[Entry, Callee]:
        routine, shown = function.routine, dict[Entry, Callee]()
        if not (routine.place and routine.described):
            return shown
        copies = list(filter(self._is_shown, instances.within(routine.described)))
        starts = defaultdict(list)
        for spot in inlined_spots(routine.place[0], routine.described, copies):
            starts[spot.instance].append(spot)
        for copy in filter(starts.__contains__, copies):
            outer = _nearest(copy, shown) or function
            callee = shown[copy] = Callee(routine, outer.level + 1, outer)
            callee.name, callee.spots = instances.full_name(copy), starts[copy]
            callee.is_explored = True
            if _fits(callee.name, self._reach.into):
                callee.level, callee.is_chosen = min(callee.level, function.level + 1), True
        self._inlined += shown.values()
        return shown

    def _is_shown(self, copy: Entry) -> bool:
        name = instances.full_name(copy)
        is_library = runtimes.is_from_system_header(lines.file_of(copy) or "", self._in_kernel)
        is_library |= runtimes.is_standard(name) and not self._shows_standard
        return self._is_wanted(name, copy) and (not is_library or _fits(name, self._reach.into))

    def _is_wanted(self, name: str, within: Entry | None) -> bool:
        """What a skipped function calls is left out with it, also if that one is inlined."""
        skip = self._reach.skip
        around = [within, *instances.enclosing(within)][:-1] if within and skip else []
        names = name, *map(instances.full_name, around)
        return not (
            runtimes.is_plumbing(name, self._in_kernel) or any(_fits(n, skip) for n in names)
        )

    def _is_leaf(self, routine: Routine) -> bool:
        is_standard = not self._shows_standard and runtimes.is_standard(routine.name)
        return routine.is_foreign or is_standard


def _nearest(instance: Entry | None, shown: dict[Entry, Callee]) -> Callee | None:
    around = [instance, *instances.enclosing(instance)] if instance else []
    return next((shown[each] for each in around if each in shown), None)


def _fits(name: str, globs: Sequence[str]) -> bool:
    """As in a definition, a name may omit its scopes, and a clone bears its function's."""
    forms = name, name.rpartition("::")[2], name.partition(".")[0]
    return any(name == glob or fnmatchcase(form, glob) for glob in globs for form in forms)
