"""Decides which probes follow calls: to their exits, past loops, and with their entry's values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from bpfload.asm.insn import Function, calls_helper
from bpfload.errors import UnsupportedError, within
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir, kept
from bpfload.lang.kept import Kept
from bpfload.lang.model import ExitMark
from bpfload.lang.nodes import walk
from bpfload.objects.hooks import BtfHook, Kprobe, Point, Uprobe
from bpfload.planner.calls import tables
from bpfload.planner.calls.answers import HELPERS, place_reads, with_answers
from bpfload.planner.calls.code import Shape
from bpfload.planner.calls.exit_code import ExitCode
from bpfload.planner.calls.programs import CallPrograms
from bpfload.planner.calls.tables import ROW, Flag, Pairing, WatchRow
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.points import Located, point_of
from bpfload.sites.code import harmless
from bpfload.sites.code.exits import Departure, ExitProbe, loops_of
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.returns import routed
from bpfload.sites.convention import pushed_by_call

_STACK_WALKS = (Helper.get_stack, Helper.get_stackid)
_PAIRINGS = {Uprobe: Pairing.URETPROBE, Kprobe: Pairing.KRETPROBE, BtfHook: Pairing.TRAMPOLINE}
_GO_NEEDS_GPL = (
    "without a GPL-compatible license, a program cannot follow Go's moving stacks: an entry may"
    " fire again after one has grown, and calls without a return are not counted"
)
_RUNS_EARLY = (
    "return probes in {} run just before the return, as a new return address could do harm there:"
    " a stack by frame pointers lacks the caller, and a copy of ctx has the callee's ip and sp"
)


def follow_calls(plan: DraftPlan) -> None:
    """Move the programs of returns to probes of our choice, which run after all others."""
    follower, plain = _Follower(plan), list[Draft]()
    for draft in plan.drafts:
        with within(f"section {draft.program.section!r}"):
            plain += follower.take(draft) if draft.points else [draft]
    plan.drafts = [*follower.finish(plain)]


def without_records(plan: DraftPlan) -> None:
    """Leave the entry's values missing in the programs that do not follow calls."""
    plan.drafts = [_answering(draft, kept.RECORD.helper, 0) for draft in plan.drafts]


class _Follower:
    """It must `take` every program first. Only then are the maps and the code known."""

    def __init__(self, plan: DraftPlan) -> None:
        self._plan, self._target, self._options = plan, plan.target, plan.options
        self._library, functions = library_of(plan.target), plan.spec.functions.values()
        walks_stacks = bool(plan.options.stacks) or calls_helper(functions, *_STACK_WALKS)
        self._prefers_exits = walks_stacks or plan.options.prefers_exits
        self._may_read_memory = "GPL" in plan.spec.license
        self._rows: dict[WatchRow, int] = {}
        self._groups, self._longest_chain = 0, 1
        self._goroutines: dict[ir.Value, None] = {}
        self._entries: dict[tuple[Pairing, Kept], list[Located]] = defaultdict(list)
        self._jumps: list[Located] = []
        self._marks: list[Located] = []
        self._gated: list[Draft] = []
        self._exits: list[Draft] = []
        self._paired: list[tuple[Draft, Pairing, int | None]] = []

    def take(self, draft: Draft) -> list[Draft]:
        """Keep the points at which calls must be followed, and give back drafts for the others.

        An entry at the head of a loop is among those, so that it keeps its place in the order.
        """
        others, gated, exits = list[Located](), list[Located](), list[Located]()
        # A function may be asked for more than once, and each time its calls are followed apart.
        layers: dict[int, dict[NativeFunction, Located]] = defaultdict(dict)
        times = Counter[NativeFunction]()
        for point, site in draft.points:
            if isinstance(point, Uprobe) and point.loop_head:
                gated.append((self._gate(point), site))
            elif isinstance(point, Uprobe) and point.is_return:
                function = self._function_at(point.path, point.file_offset)
                times[function] += 1
                layers[times[function]][function] = point, site
            else:
                others.append((point, site))
        for layer in layers.values():
            by_kernel, by_exits = self._follow(layer, draft.functions)
            others += by_kernel
            exits += by_exits
        plain = [located for located in others if not _kept(located)]
        left = [draft._replace(points=plain)] if plain else []
        cookies = {point.cookie for point, _ in draft.points if isinstance(point, Uprobe | Kprobe)}
        if len(cookies) == 1:  # as in any object; then its callees may ask too
            draft = _answering(draft, Helper.get_attach_cookie, cookies.pop())
        if gated:
            self._gated.append(draft._replace(points=gated))
            left.append(self._gated[-1])
        self._exits += [draft._replace(points=exits)] if exits else []
        self._pair(draft, list(filter(_kept, others)))
        return left

    def finish(self, others: Sequence[Draft]) -> Iterator[Draft]:
        """Give the `others`, those that it kept and our own, in the order in which they must run.

        They are attached from the last one back, so that each entry comes before the return that
        the kernel pairs with it.
        """
        if not self._rows:
            yield from others
            return
        shape = self._shape()
        sizes = shape.longest_chain, shape.record_size
        self._plan.add_maps(*tables.maps(self._rows, *sizes, self._target.version()))
        programs = CallPrograms(self._plan, shape)
        gated = set(map(id, self._gated))
        for draft in others:
            yield programs.behind(draft, ExitCode.gate, ["cookie"]) if id(draft) in gated else draft
        for draft, pairing, row in self._paired:
            write = partial(ExitCode.paired, pairing=pairing)
            draft = programs.behind(draft, write, ["cookie", "record"])
            # A trampoline has no cookie, but its program has only one point.
            yield draft if row is None else _answering(draft, Helper.get_attach_cookie, row)
        for (pairing, values), points in self._entries.items():
            yield from programs.entry(pairing, values, points)
        if self._marks:
            yield programs.mark(self._marks)
        if self._jumps:
            yield programs.jump(self._jumps)
        for draft in self._exits:
            reads = self._place_reads(draft.functions) or {}
            yield programs.behind(draft, ExitCode.exit, HELPERS, reads)

    @cached_property
    def _asks_callers(self) -> bool:
        """Whether some value may be recovered from a caller, which its return address tells."""
        sites = (site for draft in self._plan.drafts for _, site in draft.points if site)
        sources = (f.source for site in sites if not site.is_return for f in site.all_fetches)
        return any(part == ir.Unknown() for part in walk(tuple(sources)))

    def _place_reads(self, program: Sequence[Function]) -> dict[int, str] | None:
        reads = place_reads(program, self._target.arch)
        if reads is None and self._options.stacks == "dwarf":
            return {}  # it copies the registers to unwind from, and those must be as they are
        return None if reads and not self._may_read_memory else reads

    def _shape(self) -> Shape:
        record_size = max((kept.record_size(values) for _, values in self._entries), default=0)
        reads = self._may_read_memory
        return Shape(
            arch=self._target.arch,
            rows_size=ROW.size * len(self._rows),
            longest_chain=1 << (self._longest_chain - 1).bit_length(),
            record_size=record_size,
            is_timed=any(kept.CLOCK in values for _, values in self._entries),
            mark_registers=sorted({row.register for row in self._rows if row.flags & Flag.MARK}),
            tested_registers=sorted({row.register for row in self._rows if row.bits}),
            goroutines=tuple(self._goroutines),
            reads_memory=reads,
            knows_site=bool(self._target.has("uprobe_multi")),  # both came with Linux 6.6
            birth=builtins.process_birth(self._target) if record_size and reads else ir.Const(0),
            process=builtins.task_id(self._target, of_process=True),
        )

    def _pair(self, draft: Draft, returns: list[Located]) -> None:
        """Give each of the kernel's own return probes an entry that keeps values for it."""
        points: list[Located] = []
        for point, site in returns:
            assert site
            pairing, entry = _PAIRINGS[type(point)], point_of(site)
            assert isinstance(entry, Uprobe | Kprobe)
            cookie = point.cookie if isinstance(point, Uprobe | Kprobe) else 0
            flags = Flag.PAIRED if pairing is Pairing.URETPROBE else 0
            row = self._own_row(WatchRow(self._new_group(), flags, cookie=cookie), site.function)
            entry = entry._replace(is_return=False, cookie=row)
            self._entries[pairing, site.kept].append((entry, None))
            if isinstance(point, Uprobe | Kprobe):
                points.append((point._replace(cookie=row), site))
            else:
                self._paired.append((draft, pairing, row))
        if points:
            self._paired.append((draft._replace(points=points), pairing, None))

    def _follow(
        self, asked: dict[NativeFunction, Located], program: Sequence[Function]
    ) -> tuple[list[Located], list[Located]]:
        """The points that keep the kernel's return probe, and the exits of the others."""
        # Before Linux 6.6, the kernel's return probe does not tell whose return it is.
        asks_whose = calls_helper(program, Helper.get_func_ip)
        is_blind = asks_whose and not self._target.has("uprobe_multi")
        timed = {function for function, located in asked.items() if kept.CLOCK in _kept(located)}
        by_kernel, route = routed(
            self._target,
            {function: _uprobe(p).force and not is_blind for function, (p, _) in asked.items()},
            abroad=self._options.scope == "process",
            prefers_exits=self._prefers_exits or is_blind or any(map(_marks, asked.values())),
            timed=() if timed and self._asks_callers else timed,
            is_launched=self._target.is_for_command,
        )
        self._longest_chain = max(self._longest_chain, route.longest_chain)
        group, rows = self._new_group(), {}
        for function, address in route.entries.items():
            flags = Flag.IMPORTED if function in route.imported else Flag(0)
            row = WatchRow(group, flags, to_entry=function.address - address)
            probed = None if function in by_kernel else asked.get(function)
            rows[function] = self._probed_row(row, function, probed) if probed else self._row(row)
            entry = _at(NativeFunction(function.text, address), rows[function])
            self._entries[Pairing.CHAIN, _kept(probed) if probed else ()].append((entry, None))
            self._watch_marks(group, function, rows[function], _marks(probed) if probed else ())
        self._watch_jumps(group, route.departures)
        as_returned = bool(route.exits) and self._must_run_in_caller(program)
        exits: list[Located] = []
        for place, end in (*route.exits.items(), *route.returns_to_callers.items()):
            row = WatchRow(group, owner=rows[end.function])
            points = self._exit_points(place, end, row, as_returned, is_blind)
            exits += ((point, asked[end.function][1]) for point in points)
        return [located for function, located in asked.items() if function in by_kernel], exits

    def _probed_row(self, row: WatchRow, function: NativeFunction, located: Located) -> int:
        point = _uprobe(located[0])
        flags = row.flags | Flag.PROBED | (Flag.KEEPS if _kept(located) else 0)
        if _kept(located) and harmless.never_abandons_calls(function.text):
            flags |= Flag.NEVER_UNWOUND
        name = (point.function or str(function)) if self._can_follow(function) else ""
        return self._own_row(row._replace(flags=flags, cookie=point.cookie), name)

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
            and not (is_blind or end.stack or end.is_in_caller)
            and harmless.survives_return_probe(text, self._target)
            and not harmless.may_switch_stacks_in_handler(text)
        )
        if as_returned and not (is_late or end.is_in_caller):
            self._plan.notes.warn(_RUNS_EARLY.format(text.path))
        flags = Flag.BORROWED if end.is_borrowed else Flag(0)
        flags |= Flag.IN_CALLER | Flag.AFTER if end.is_in_caller else 0
        flags |= Flag.AFTER if is_late else 0
        stack = -pushed_by_call(text.arch) if is_late else end.stack
        shared = WatchRow(row.group, flags, stack, calls=end.calls)
        to_entry = end.function.address - place.address
        flags |= Flag.OWN | Flag.MOVED if end.is_moved else Flag.OWN
        own = shared._replace(flags=flags, to_entry=to_entry, owner=row.owner)
        rows = [own if end.is_own else shared, *[shared] * (end.calls - 1)]
        if end.ends_tail_calls and not end.stack and rows[-1] is shared:
            rows[-1] = shared._replace(flags=shared.flags | Flag.SHARED)
        for each in rows:
            yield _at(place, self._row(each))._replace(is_return=is_late)

    def _must_run_in_caller(self, program: Sequence[Function]) -> bool:
        """Frame pointers skip the caller of a function whose frame is gone. Unwinding does not."""
        walks = self._options.stacks == "fp" or calls_helper(program, *_STACK_WALKS)
        return walks or self._place_reads(program) is None

    def _can_follow(self, function: NativeFunction) -> bool:
        """Go's stacks are followed by reading them. Warn where the license forbids that."""
        if not function.text.is_go:
            return True
        if not self._may_read_memory:
            self._plan.notes.warn(_GO_NEEDS_GPL)
            return False
        from bpfload.sites.goroutines import running_goroutine

        self._goroutines[running_goroutine(function.text.image, self._target)] = None
        return True

    def _gate(self, point: Uprobe) -> Uprobe:
        function, group = self._function_at(point.path, point.loop_head), self._new_group()
        self._can_follow(function)
        self._watch_jumps(group, loops_of(self._library.body(function)), Flag.GATE)
        return point._replace(cookie=self._row(WatchRow(group, cookie=point.cookie)), loop_head=0)

    def _watch_jumps(self, group: int, departures: Iterable[Departure], flags: int = 0) -> None:
        for text, address, (cases, name, bits), passage in dict.fromkeys(departures):
            register = text.arch.pt_regs.get(name, -1)
            row = WatchRow(group, flags, passage=passage, cases=cases, register=register, bits=bits)
            self._jumps.append((_at(NativeFunction(text, address), self._row(row)), None))

    def _watch_marks(
        self, group: int, function: NativeFunction, owner: int, marks: Iterable[ExitMark]
    ) -> None:
        for address, name, offset, number in marks:
            register = function.text.arch.pt_regs[name]
            row = WatchRow(group, Flag.MARK, offset, owner=owner, register=register, exit=number)
            self._marks.append((_at(function._replace(address=address), self._row(row)), None))

    def _new_group(self) -> int:
        self._groups += 1
        return self._groups

    def _own_row(self, row: WatchRow, name: str) -> int:
        """Add the row in which a function's calls are counted. They are reported under `name`."""
        offset = self._row(row._replace(owner=ROW.size * len(self._rows)))
        if name:
            self._plan.followed[offset] = name if self._options.reports_unreturned else ""
        return offset

    def _row(self, row: WatchRow) -> int:
        """Return its offset in the table."""
        if self._target.has("bpf_cookie") is False:
            cause = "this kernel has no BPF cookies"
            remedy = "Linux 5.15, or force=yes; for the kernel's return probe, which can do harm"
            raise UnsupportedError("cannot follow calls to their returns", cause, remedy)
        return self._rows.setdefault(row, ROW.size * len(self._rows))

    def _function_at(self, path: str, offset: int) -> NativeFunction:
        text = self._library.text(path)
        return NativeFunction(text, text.image.elf.address_of(offset) or 0)


def _answering(draft: Draft, helper: int, answer: int) -> Draft:
    if not calls_helper(draft.functions, helper):
        return draft
    return draft._replace(functions=[with_answers(f, {helper: answer}) for f in draft.functions])


def _kept(located: Located) -> Kept:
    return located[1].kept if located[1] else ()


def _marks(located: Located) -> Sequence[ExitMark]:
    return located[1].marks if located[1] else ()


def _uprobe(point: Point) -> Uprobe:
    assert isinstance(point, Uprobe)
    return point


def _at(place: NativeFunction, cookie: int) -> Uprobe:
    return Uprobe(place.text.path, place.text.offset_of(place.address), cookie=cookie)
