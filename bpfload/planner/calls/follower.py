"""Turns a plan's return probes into probes on exits, and makes entry probes ignore loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from bpfload.asm.builder import Listing
from bpfload.asm.insn import Function as BpfFunction
from bpfload.asm.insn import calls_helper
from bpfload.errors import UnsupportedError, within
from bpfload.formats.abi.bpf import ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.hooks import Uprobe
from bpfload.objects.spec import MapSpec, SectionKind
from bpfload.planner.calls import tables
from bpfload.planner.calls.answers import HELPERS, answered, place_reads, with_answers
from bpfload.planner.calls.code import Shape
from bpfload.planner.calls.entry_code import EntryCode
from bpfload.planner.calls.exit_code import Answers, ExitCode
from bpfload.planner.calls.tables import ROW, Flag, WatchRow
from bpfload.planner.drafts import Draft, DraftPlan, own_draft
from bpfload.planner.guard import verdict
from bpfload.planner.points import Located
from bpfload.planner.program import prepend
from bpfload.sites.code import harmless
from bpfload.sites.code.exits import Departure, ExitProbe, ExitProbes, loops_of
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.returns import routed
from bpfload.sites.convention import pushed_by_call

_STACK_WALKS = (Helper.get_stack, Helper.get_stackid)
_GO_NEEDS_GPL = (
    "without a GPL-compatible license, a program cannot follow Go's moving stacks: an entry may"
    " fire again after one has grown, and calls without a return are not counted"
)
_RUNS_EARLY = (
    "return probes in {} run just before the return, as a new return address could do harm there:"
    " a stack by frame pointers lacks the caller, and a copy of ctx has the callee's ip and sp"
)


def follow_calls(plan: DraftPlan) -> None:
    """Move the programs that need it to probes of our choice, which run after all others."""
    follower, plain = _Follower(plan), []
    for draft in plan.drafts:
        with within(f"section {draft.program.section!r}"):
            points = follower.take(draft)
        plain += [draft._replace(points=points)] if points or not draft.points else []
    plan.drafts = [*plain, *follower.drafts()]
    plan.maps |= follower.maps()


class _Follower:
    """It must `take` every program first. Only then are the maps and the code known."""

    def __init__(self, plan: DraftPlan) -> None:
        spec, target, options = plan.spec, plan.target, plan.options
        self._spec, self._notes, self._names = spec, plan.notes, plan.followed
        self._target, self._options, self._library = target, options, library_of(target)
        self._walks_stacks = bool(options.stacks) or calls_helper(
            spec.functions.values(), *_STACK_WALKS
        )
        self._may_read_memory = "GPL" in spec.license
        self._rows: dict[WatchRow | int, int] = {}
        self._table: list[WatchRow] = []
        self._groups, self._longest_chain, self._has_go = 0, 1, False
        self._entries: list[Located] = []  # the points of our own two programs
        self._jumps: list[Located] = []
        self._gated: list[Draft] = []
        self._exits: list[Draft] = []

    def take(self, draft: Draft) -> list[Located]:
        """Keep the points at which calls must be followed, and give back the others."""
        plain, gated, exits = list[Located](), list[Located](), list[Located]()
        layers: list[
            dict[NativeFunction, Located]
        ] = []  # a function may be asked for more than once
        for point, site in draft.points:
            if not isinstance(point, Uprobe) or not (point.is_return or point.loop_head):
                plain.append((point, site))
            elif point.loop_head:
                gated.append((self._gate(point), site))
            else:
                function = self._function_at(point.path, point.file_offset)
                if all(function in layer for layer in layers):
                    layers.append({})
                next(layer for layer in layers if function not in layer)[function] = point, site
        for layer in layers:
            by_kernel, by_exits = self._follow(layer, draft.functions)
            plain += by_kernel
            exits += by_exits
        cookies = {point.cookie for point, _ in draft.points if isinstance(point, Uprobe)}
        if len(cookies) == 1 and (gated or exits):  # as in any object; then its callees may ask too
            known = {Helper.get_attach_cookie: cookies.pop()}
            code = [f._replace(insns=tuple(with_answers(f.insns, known))) for f in draft.functions]
            draft = draft._replace(functions=code)
        self._gated += [draft._replace(points=gated)] if gated else []
        self._exits += [draft._replace(points=exits)] if exits else []
        return plain

    def drafts(self) -> Iterator[Draft]:
        """The programs that it kept and our own, in the order in which they must run."""
        for draft in self._gated:
            yield self._behind(ExitCode.gate, draft, ["cookie"], {})
        for name, write, points in (
            ("bpfload_enter", EntryCode.entry, self._entries),
            ("bpfload_jump", EntryCode.jump, self._jumps),
        ):
            if points:
                kind = SectionKind(ProgType.KPROBE)
                function = write(EntryCode(self._shape()), verdict(kind) or 0).function(name)
                yield own_draft(function, "following calls", kind, points)
        for draft in self._exits:
            yield self._behind(
                ExitCode.exit, draft, HELPERS, self._place_reads(draft.functions) or {}
            )

    def maps(self) -> dict[str, MapSpec]:
        kernel = self._target.version()
        return tables.maps(self._table, self._longest_chain, kernel) if self._table else {}

    def _behind(
        self,
        write: Callable[[ExitCode, int, Answers], Listing],
        draft: Draft,
        asked: Collection[str],
        reads: Mapping[int, str],
    ) -> Draft:
        with within(f"section {draft.program.section!r}"):
            self._check_tail_calls(draft, [HELPERS[name] for name in asked])
            entry, answers = answered(draft.functions, asked, reads)
        entry = prepend(entry, write(ExitCode(self._shape()), verdict(draft.kind) or 0, answers))
        return draft._replace(functions=(entry, *draft.functions[1:]))

    def _check_tail_calls(self, draft: Draft, helpers: Sequence[Helper]) -> None:
        """The next program has a stack of its own, and would learn of our probe instead."""
        own = {function.name for function in draft.functions}
        others = [f for name, f in self._spec.functions.items() if name not in own]
        if calls_helper(draft.functions, Helper.tail_call) and calls_helper(others, *helpers):
            raise UnsupportedError(
                f"cannot tell the programs that {draft.program.name} tail-calls where they run",
                "bpfload follows this function's calls itself, and answers only the first program",
                "bpf_get_func_ip and bpf_get_attach_cookie in the first program only",
            )

    def _place_reads(self, program: Sequence[BpfFunction]) -> dict[int, str] | None:
        reads = place_reads(program, self._target.arch)
        if reads is None and self._options.stacks == "dwarf":
            return {}  # it copies the registers to unwind from, and those must be as they are
        return None if reads and not self._may_read_memory else reads

    def _shape(self) -> Shape:
        knows_site = bool(self._target.has("uprobe_multi"))  # both came with Linux 6.6
        tested = sorted({row.register for row in self._table if row.bits})
        reads, rows = self._may_read_memory, len(self._table)
        facts = tested, self._has_go and reads, reads, knows_site
        return Shape(self._target.arch, rows, self._longest_chain, *facts)

    def _follow(
        self, asked: dict[NativeFunction, Located], program: Sequence[BpfFunction]
    ) -> tuple[list[Located], list[Located]]:
        """The points that keep the kernel's return probe, and the exits of the others."""
        # Before Linux 6.6, the kernel's return probe does not tell whose return it is.
        is_blind = calls_helper(program, Helper.get_func_ip) and not self._target.has(
            "uprobe_multi"
        )
        by_kernel, route = routed(
            self._target,
            {
                function: _uprobe(located).force and not is_blind
                for function, located in asked.items()
            },
            abroad=self._options.scope == "process",
            prefers_exits=self._walks_stacks or is_blind,
        )
        plain = [located for function, located in asked.items() if function in by_kernel]
        exits: list[Located] = []
        group = self._new_group(route)
        rows = {}
        for function, address in route.entries.items():
            is_probed = function in asked and function not in by_kernel
            flags = Flag.PROBED * is_probed | Flag.IMPORTED * (function in route.imported)
            cookie = _uprobe(asked[function]).cookie if is_probed else 0
            row = WatchRow(group, flags, to_entry=function.address - address, cookie=cookie)
            rows[function] = self._row(row, is_shared=not is_probed)
            self._entries.append(
                (_at(NativeFunction(function.text, address), rows[function]), None)
            )
            if is_probed and function.text.is_go and not self._may_read_memory:
                self._notes.warn(_GO_NEEDS_GPL)
            elif is_probed:
                self._names[rows[function]] = _uprobe(asked[function]).function or str(function)
        self._watch_jumps(group, route.departures)
        as_returned = bool(route.exits) and self._must_run_in_caller(program)
        for place, end in (*route.exits.items(), *route.returns_to_callers.items()):
            points = self._exit_points(
                place, end, WatchRow(group, owner=rows[end.function]), as_returned, is_blind
            )
            exits += ((point, asked[end.function][1]) for point in points)
        return plain, exits

    def _exit_points(
        self,
        place: NativeFunction,
        end: ExitProbe,
        row: WatchRow,
        as_returned: bool,
        is_blind: bool,
    ) -> Iterator[Uprobe]:
        """With `as_returned`, the program is to run one instruction later, in the caller.

        The kernel's return probe does that, if it is put on the return instruction itself.
        """
        text = place.text
        is_late = (
            as_returned
            and not (is_blind or end.stack)
            and not end.is_in_caller
            and harmless.survives_return_probe(text, self._target)
            and not harmless.may_switch_stacks_in_handler(text)
        )
        if as_returned and not (is_late or end.is_in_caller):
            self._notes.warn(_RUNS_EARLY.format(text.path))
        flags = Flag.BORROWED * end.is_borrowed | Flag.IN_CALLER * end.is_in_caller
        flags |= Flag.AFTER * (is_late or end.is_in_caller)
        stack = -pushed_by_call(text.arch) if is_late else end.stack
        shared = WatchRow(row.group, flags, stack, calls=end.calls)
        to_entry = end.function.address - place.address
        flags |= Flag.OWN | Flag.MOVED * end.is_moved
        own = shared._replace(flags=flags, to_entry=to_entry, owner=row.owner)
        rows = [own if end.is_own else shared, *[shared] * (end.calls - 1)]
        if end.ends_tail_calls and not end.stack and rows[-1] is shared:
            rows[-1] = shared._replace(flags=shared.flags | Flag.SHARED)
        for each in rows:
            yield _at(place, self._row(each))._replace(is_return=is_late)

    def _must_run_in_caller(self, program: Sequence[BpfFunction]) -> bool:
        """Frame pointers skip the caller of a function whose frame is gone. Unwinding does not."""
        walks = self._options.stacks == "fp" or calls_helper(program, *_STACK_WALKS)
        return walks or self._place_reads(program) is None

    def _gate(self, point: Uprobe) -> Uprobe:
        function = self._function_at(point.path, point.loop_head)
        self._has_go |= function.text.is_go
        if function.text.is_go and not self._may_read_memory:
            self._notes.warn(_GO_NEEDS_GPL)
        self._groups += 1
        self._watch_jumps(self._groups, loops_of(self._library.body(function)), Flag.GATE)
        row = WatchRow(self._groups, cookie=point.cookie)
        return point._replace(cookie=self._row(row), loop_head=0)

    def _watch_jumps(self, group: int, departures: Iterable[Departure], flags: int = 0) -> None:
        for text, address, condition, passage in dict.fromkeys(departures):
            register = text.arch.pt_regs.get(condition.register, -1)
            row = WatchRow(
                group, flags, passage=passage, cases=condition.cases, register=register,
                bits=condition.bits,
            )  # fmt: skip
            self._jumps.append((_at(NativeFunction(text, address), self._row(row)), None))

    def _new_group(self, route: ExitProbes) -> int:
        self._longest_chain = max(self._longest_chain, route.longest_chain)
        self._has_go |= any(function.text.is_go for function in route.entries)
        self._groups += 1
        return self._groups

    def _row(self, row: WatchRow, is_shared: bool = True) -> int:
        """Its offset in the table. A row that counts a function's calls is never shared."""
        if self._target.has("bpf_cookie") is False:
            cause = "this kernel has no BPF cookies"
            remedy = "Linux 5.15, or force=yes; for the kernel's return probe, which can do harm"
            raise UnsupportedError("cannot follow calls to their returns", cause, remedy)
        key = row if is_shared else len(self._table)
        if key not in self._rows:
            self._rows[key] = ROW.size * len(self._table)
            self._table.append(row)
        return self._rows[key]

    def _function_at(self, path: str, offset: int) -> NativeFunction:
        text = self._library.text(path)
        return NativeFunction(text, text.image.elf.address_of(offset) or 0)


def _uprobe(located: Located) -> Uprobe:
    assert isinstance(located[0], Uprobe)
    return located[0]


def _at(place: NativeFunction, cookie: int) -> Uprobe:
    return Uprobe(place.text.path, place.text.offset_of(place.address), cookie=cookie)
