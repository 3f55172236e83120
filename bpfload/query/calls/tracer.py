"""One run of `bpfload calls`, and its Python entry."""

from __future__ import annotations

import copy
import os
import threading
import time
import timeit
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bpfload.errors import BpfError, BpfWarning
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.host.target import live_target
from bpfload.kernel.session import take_away, uprobe_costs
from bpfload.kernel.tracee import Path, scope_of
from bpfload.lang.model import listed
from bpfload.planner.plan import Scope
from bpfload.query.calls import roles
from bpfload.query.calls.coder import TreeCoder
from bpfload.query.calls.costs import event_costs
from bpfload.query.calls.forest import Forest
from bpfload.query.calls.options import TreeOptions, tree_options, tree_request
from bpfload.query.calls.rows import timeline_events
from bpfload.query.calls.summary import FunctionTimes, TimesByFunction
from bpfload.query.calls.tree import TracedCall
from bpfload.query.hits import Hits
from bpfload.query.loaded import LoadedRequest
from bpfload.query.request import Request
from bpfload.query.request_tool import RequestTool
from bpfload.sites import linking
from bpfload.sites.callees.search import Reach
from bpfload.target import Target
from bpfload.timeline import Writable, encoded, timeline_in

_CALLS_IN_ROUND, _LOOK_SECONDS = 20, 0.05
_C_LIBRARIES = "libc.so", "libc-2.", "ld-musl"


def calls(
    function: str,
    *,
    binary: Path | None = None,
    module: str | None = None,
    into: str | Sequence[str] | None = (),
    skip: str | Sequence[str] | None = (),
    depth: int | None = None,
    syscalls: bool = False,
    slower: float | str | None = None,
    where: str | Sequence[str] | None = (),
    failed: bool = False,
    timeline: Writable | Path | None = None,
    doubtful: bool = False,
    system_wide: bool = False,
    cgroup: Path | None = None,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    max_functions: int | None = None,
    string_size: int = 128,
    list_size: int = 8,
    buffer_size: int = 32 << 20,
) -> CallTracer:
    """Load the probes that give each call of a function as a tree. Nothing is attached yet.

    function  the root, and perhaps values to show in place of its parameters: "handle r->id"
    into      globs for further callees, such as those behind a pointer
    skip      globs for callees to leave out, with all that only they call
    depth     how many levels of callees to find; by default 3, if `max_functions` allows
    syscalls  show system calls too
    slower    keep the trees that take at least so many seconds, or a time such as "5ms"
    where     keep the trees for whose root this condition holds, or all of these
    failed    keep the trees whose root fails, and mark the deepest failure in each
    timeline  a path or a binary file, which gets the trees for Perfetto. `close` completes it

    The other options are those of `bpfload.probe`.
    """
    options = tree_options(into, skip, depth, max_functions, slower, failed, syscalls)
    request = tree_request(
        function, binary=binary, module=module, where=where, doubtful=doubtful,
        string_size=string_size, list_size=list_size, buffer_size=buffer_size,
    )  # fmt: skip
    target = live_target(btf=btf, vmlinux=vmlinux, pid=pid)
    return CallTracer(request, options, target, scope_of(system_wide, cgroup), cgroup, timeline)


class CallTracer(RequestTool[TracedCall]):
    """Trees, as `bpfload.calls` makes them. `spawn`, `follow` or `attach` starts them.

    Iterating gives each root once its call has ended. Any thread may read, as with a Query.
    """

    def __init__(
        self,
        request: Request,
        options: TreeOptions,
        target: Target,
        scope: Scope = "process",
        cgroup: Path | None = None,
        timeline: Writable | Path | None = None,
    ) -> None:
        self._options, self._times = options, TimesByFunction()
        self.cost_ns: int | None = None  # what the probes add to one call, once they have started
        self._programs_ns: float | None = None
        self.start_ns = 0  # by CLOCK_MONOTONIC
        self.trees_wanted: int | None = None  # how many more; those beyond are dropped
        self._forest: Forest | None = None
        self._tracks: set[tuple[int, int]] = set()
        self._watcher: threading.Thread | None = None
        self._files, self._ending = ExitStack(), threading.Event()
        with self._files:
            self._timeline = (
                self._open(timeline, request)
                if isinstance(timeline, str | os.PathLike)
                else timeline
            )
            super().__init__(request, target, scope, cgroup, partial=True)
            self._files = self._files.pop_all()

    def summary(self) -> list[FunctionTimes]:
        """Give each function's calls and times in the trees so far, the greatest total first."""
        self._catch_up()
        with self._reading():
            return self._times.rows()

    def stop(self) -> None:
        if self._forest:
            self._forest.until_ns = min(self._forest.until_ns, time.monotonic_ns())
        self._ending.set()
        if self._watcher:
            self._watcher.join()
        super().stop()

    def close(self) -> None:
        with self._files:
            super().close()

    def __repr__(self) -> str:
        state = "stopped" if self._stopped else "attached" if self._attached else "not started"
        return f"<calls of {self.request.probes[0].name}: {state}>"

    def _open(self, path: Path, request: Request) -> Writable:
        from bpfload.kernel.output_file import OutputFile

        binary = request.probes[0].binary
        return self._files.enter_context(
            OutputFile(path, [(binary, "the probed binary")] if binary else [])
        )

    def _coder(self, files: Sequence[str]) -> TreeCoder:
        self._tree_coder = TreeCoder(self._options, self._scope, files)
        return self._tree_coder

    @contextmanager
    def _attaching(self) -> Iterator[None]:
        if not (self._attached or self._stopped):
            self._programs_ns = self._measure_programs()
        with super()._attaching():
            yield
            # A callee that the kernel refuses is left out, but a tree needs its root.
            pairs = zip(self._tree_coder.sites, self._tree_coder.roles, strict=True)
            roots = {str(site) for site, role in pairs if role.is_of_root}
            for site in self._session.sites:
                if site.error and str(site.site) in roots:
                    raise site.error

    def _measure_programs(self) -> float | None:
        """What an event costs beside its trap.

        Time a call in this process, without probes and then as the root of a tree.
        """
        target, name = self._target, "getppid"
        binary: str | None = _own_c_library()
        if not self.places[0].site.binary:
            name, binary = target.arch.syscall_prefix + name, None
        elif target.pid:  # our C library is meant, and not that process's
            target = copy.copy(target)
            target.pid = None
        try:
            request = tree_request(f"inlines=no; {name}", binary=binary, buffer_size=1 << 20)
            with _Calibration(request, TreeOptions(Reach(depth=0)), target) as own:
                untraced = _quickest_call_ns()
                own.follow(os.getpid(), inherit=False)
                traps = event_costs(own._tree_coder, uprobe_costs(own._session), 0).call
                return max(_quickest_call_ns() - untraced - traps, 0) / 2
        except BpfError as error:
            warnings.warn(f"cannot measure the probes' cost: {error}", BpfWarning, stacklevel=5)
            return None

    def _begin(self, loaded: LoadedRequest) -> None:
        forest = Forest(self._tree_coder, self._options, loaded.session.maps, self._target)
        forest.since_ns = self.start_ns = time.monotonic_ns()
        if self._programs_ns is not None:
            uprobes = uprobe_costs(loaded.session)
            forest.costs = event_costs(self._tree_coder, uprobes, self._programs_ns)
            self.cost_ns = round(forest.costs.call)
        if self._timeline:
            self._files.enter_context(timeline_in(self._timeline))
        self._forest = forest
        if self.places[0].site.binary:  # in the kernel, a probe that sends nothing costs little
            self._watcher = threading.Thread(target=self._watch_heat, args=[forest], daemon=True)
            self._watcher.start()

    def _results(self, hits: Hits) -> Iterable[TracedCall]:
        return self._noted(self._forest.take(list(hits))) if self._forest else ()

    def _watch_heat(self, forest: Forest) -> None:
        """Take hot callees' probes away, also while nobody reads, as they slow the program down."""
        taken = 0
        while not self._ending.wait(_LOOK_SECONDS):
            if len(hot := forest.look_at_heat()) > taken:
                taken, places = len(hot), self._tree_coder.places_only_of(hot)
                try:
                    take_away(self._session, places)
                except BpfError as error:
                    message = f"the probes of the hot callees stay, and cost time: {error}"
                    warnings.warn(message, BpfWarning, stacklevel=1)

    def _finish(self, loaded: LoadedRequest) -> None:
        self._unread += self._noted(self._forest.finish()) if self._forest else ()

    def _noted(self, trees: list[TracedCall]) -> list[TracedCall]:
        if self.trees_wanted is not None:
            trees = trees[: self.trees_wanted]
            self.trees_wanted -= len(trees)
        for tree in trees:
            self._times.add(tree)
            if self._timeline:
                self._timeline.write(encoded(timeline_events(tree, self._tracks)))
        return trees

    def _losses(self) -> list[Gap]:
        gaps = [gap for gap in super()._losses() if gap.kind != "lost"]
        forest, lost = self._forest, self.lost
        if forest and (names := list(dict.fromkeys(forest.hot.values()))):
            what = (
                f"dropped {listed(names)} from the trees, after {roles.HOT_CALLS} calls in a moment"
            )
            message = f"{what}: the probes would have swamped the rest; --skip saves that time"
            gaps.append(Gap("hot", message, len(names), {"functions": names}))
        if lost:
            is_oversized = forest and forest.oversized
            cause = f"a tree may have {roles.MAX_EVENTS}" if is_oversized else "they found no room"
            remedy = "a function further down" if is_oversized else "--if, a larger --buffer-size"
            gaps.append(
                Gap(
                    "lost",
                    f"{lost} events were lost, as {cause}; try {remedy}, or a smaller --depth",
                    lost,
                )
            )
        return gaps


def calls_through_pointer(tracer: CallTracer, function: str) -> bool:
    """Tell whether a function of the trees has callees that its code does not name."""
    callees = (role.callee for role in tracer._tree_coder.roles if role.callee)
    routines = {each.routine for each in callees if each.name == function and not each.outer}
    return any(edge.callee is None for routine in routines for edge in routine.edges)


class _Calibration(CallTracer):
    def _measure_programs(self) -> None:
        return None


def _own_c_library() -> str:
    """By its path, as a bare name could also mean a file in the current folder."""
    files = linking.files_of_process(os.getpid())
    return next((path for path in files if os.path.basename(path).startswith(_C_LIBRARIES)), "c")


def _quickest_call_ns() -> float:
    """The quickest of several rounds is the one that nothing else disturbed."""
    return min(timeit.repeat(os.getppid, number=_CALLS_IN_ROUND, repeat=10)) * 1e9 / _CALLS_IN_ROUND
