"""The instructions for one site: filter, fetch, and then send a hit or count it.

r6 holds ctx, and r9 the payload. Each step fetches its own operands, into the same stack.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.asm.builder import FP, R0, R1, R2, R3, R4, R6, R7, R9, U32, U64, Listing
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.asm.refs import Label, MapRef, MapValueRef
from bpfload.errors import UsageError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.codegen import Emitter, Slot
from bpfload.lang.model import Fetch
from bpfload.lang.source_values import is_text
from bpfload.query.evaluate import PATTERN_TEXT, UNDECIDED, Cell, Evaluator
from bpfload.query.expression import Name, Node, Operation, StringLiteral, names, walk
from bpfload.query.layout import HEADER, HitLayout, aligned
from bpfload.query.request import BoundSite, Request
from bpfload.query.stacks import capture_stacks, stacks_size
from bpfload.query.task import TASK_VALUES

HITS, COUNTS, LOST = "hits", "counts", "lost"
SITE = FP[min(cell.offset for cell in TASK_VALUES.values()) - 8]  # the site's number
_BPF_NOEXIST = 1


def hit_size(layout: HitLayout, request: Request) -> int:
    return HEADER.size + layout.size + stacks_size(request)


class SiteCode:
    def __init__(self, place: BoundSite, layout: HitLayout, key_size: int, arch: Arch) -> None:
        self._place, self._layout, self._key_size, self._arch = place, layout, key_size, arch
        self._a, self._done, self._lost = Listing(), Label("done"), Label("lost")
        self._depth = -SITE.offset

    def generate(self) -> Listing:
        """Falls through at its end."""
        a, request = self._a, self._place.request
        if request.condition is not None:
            self._filter(request.condition)
        if request.counts_in_kernel:
            self._count()
        else:
            self._send()
        a.goto(self._done, why="finished")
        a.place(self._lost)
        self._add_one(LOST, "the number of hits that found no room")
        a.place(self._done)
        return a

    def _filter(self, condition: Node) -> None:
        a, untested, wanted = self._a, Label("untested"), Label("wanted")
        self._evaluator([condition]).require(condition, self._done, untested)
        self._depth = -SITE.offset
        if any(name in self._place.operands for name in names(condition)):
            a.goto(wanted, why="the condition holds")
            a.place(untested)
            self._add_one(UNDECIDED, "the number of hits that could not be tested")
            a.goto(self._done, why="finished")
            a.place(wanted)

    def _add_one(self, counter: str, why: str) -> None:
        self._a.load_wide(R1, MapValueRef(counter), why=why)
        self._a.mov(R2, 1, why="one more")
        self._a.atomic_add(U64, R1[0], R2, why="other CPUs count too")

    def _send(self) -> None:
        a, request = self._a, self._place.request
        a.load_wide(R1, MapRef(HITS), why="the ring buffer")
        a.mov(R2, hit_size(self._layout, request), why="one hit's size")
        a.mov(R3, 0, why="no flags")
        a.call(Helper.ringbuf_reserve, why="make room")
        a.jeq(R0, 0, self._lost, why="the buffer is full")
        a.mov(R9, R0, why="keep the record")
        a.call(Helper.ktime_get_ns, why="CLOCK_MONOTONIC")
        a.store(U64, R9[0], R0, why="the time")
        for offset, name in ((8, "$pid"), (12, "$tid")):
            a.load(U64, R0, FP[TASK_VALUES[name].offset], why=name)
            a.store(U32, R9[offset], R0, why="into the header")
        self._copy(TASK_VALUES["$comm"], 16)
        a.add(R9, HEADER.size, why="the payload follows")
        self._fill()
        if request.stacks:
            capture_stacks(a, self._layout.size, self._place, self._arch)
        a.mov(R1, R9, why="the record")
        a.add(R1, -HEADER.size, why="from its start")
        a.mov(R2, 0, why="wake the reader if it waits")
        a.call(Helper.ringbuf_submit, why="hand it over")

    def _count(self) -> None:
        a, known = self._a, Label("known")

        def look_up() -> None:
            a.load_wide(R1, MapRef(COUNTS), why="the counts")
            a.mov(R2, R9, why="the key")
            a.call(Helper.map_lookup_elem, why="find its count")

        start = self._allot(self._key_size)
        for offset in range(start, start + self._key_size, 8):
            a.store(U64, FP[offset], 0, why="equal keys must be equal in every byte")
        a.mov(R9, FP, why="the key lies")
        a.add(R9, start, why="on the stack")
        self._fill()
        look_up()
        a.jne(R0, 0, known, why="seen before")
        a.store(U64, FP[-8], 0, why="a new count")
        a.load_wide(R1, MapRef(COUNTS), why="the counts")
        a.mov(R2, R9, why="the key")
        a.mov(R3, FP, why="starts")
        a.add(R3, -8, why="at zero,")
        a.mov(R4, _BPF_NOEXIST, why="unless another CPU was first")
        a.call(Helper.map_update_elem, why="add it")
        look_up()
        a.jeq(R0, 0, self._lost, why="the table is full")
        a.place(known)
        a.mov(R1, 1, why="one more")
        a.atomic_add(U64, R0[0], R1, why="other CPUs count too")

    def _fill(self) -> None:
        a, fetched, computed = self._a, self._layout.fetched, self._layout.computed
        a.load(U64, R0, SITE, why="the site's number")
        a.store(U32, R9[0], R0, why="says how to read the rest")
        a.store(U32, R9[4], 0, why="no computed value is missing yet")
        fetches = [field.fetch for field in fetched if field.fetch]
        self._fetch(fetches, [Slot(field.offset, field.size) for field in fetched], on_stack=False)
        a.store(U64, R9[8], R7, why="which fetched values are missing")

        evaluator = self._evaluator([f.node for f in computed if f.node is not None])
        for index, field in enumerate(computed):
            assert field.node is not None
            if is_text(field.type):
                self._copy(TASK_VALUES["$comm"], field.offset)
                continue
            missing, done = Label("missing"), Label("computed")
            (evaluator.bucket if field.is_bucket else evaluator.number)(field.node, missing)
            a.store(U64, R9[field.offset], R0, why=field.name or "the bucket")
            if any(name in self._place.operands for name in names(field.node)):
                a.goto(done, why="it has a value")
                a.place(missing)
                a.load(U32, R0, R9[4], why="the computed values that are missing")
                a.or_(R0, 1 << index, why="this is one")
                a.store(U32, R9[4], R0, why="tell the reader")
                a.place(done)

    def _evaluator(self, nodes: Sequence[Node]) -> Evaluator:
        """Fetch the variables of `nodes` onto the stack."""
        operands = self._place.operands
        used = {name: operands[name] for node in nodes for name in names(node) if name in operands}
        cells = dict(TASK_VALUES)
        for index, (name, size) in enumerate(_cell_sizes(used, nodes).items()):
            cells[name] = Cell(self._allot(size), size, used[name].type, 1 << index)
        slots = [Slot(cells[name].offset, cells[name].size) for name in used]
        if used:
            self._fetch(list(used.values()), slots, on_stack=True)
        return Evaluator(self._a, cells)

    def _fetch(self, fetches: Sequence[Fetch], slots: Sequence[Slot], *, on_stack: bool) -> None:
        emitter = Emitter(self._a, self._arch, R6, self._depth, self._place.site.may_sleep)
        emitter.fetches(fetches, slots, FP if on_stack else R9)
        self._check_depth(emitter.deepest)

    def _copy(self, cell: Cell, offset: int) -> None:
        for at in range(0, cell.size, 8):
            self._a.load(U64, R0, FP[cell.offset + at], why="the task's name")
            self._a.store(U64, R9[offset + at], R0, why="copy it")

    def _allot(self, size: int) -> int:
        self._depth += aligned(size)
        self._check_depth(self._depth)
        return -self._depth

    def _check_depth(self, depth: int) -> None:
        if depth > STACK_SIZE:
            raise UsageError(
                f"the condition or the keys at {self._place.site} are too large",
                f"they need {depth} bytes of the program's stack, which has {STACK_SIZE}",
                "fewer or shorter strings, members in place of structs, or a smaller --string-size",
            )


def _cell_sizes(used: Mapping[str, Fetch], nodes: Sequence[Node]) -> dict[str, int]:
    """Of a text, only as much is fetched as can decide its comparisons."""
    sizes = dict.fromkeys(used, 8)
    for part in (part for node in nodes for part in walk(node) if isinstance(part, Operation)):
        for word, literal in (part[1:], part[:0:-1]):
            if isinstance(word, Name) and isinstance(literal, StringLiteral) and word.text in used:
                is_open = part.operator == "~" and b"*" in literal.value.rstrip(b"*")
                needed = (PATTERN_TEXT if is_open else len(literal.value)) + 2
                sizes[word.text] = max(sizes[word.text], needed)
    for name, fetch in used.items():
        if fetch.type.kind == "array" and is_text(fetch.type) and fetch.type.size:
            sizes[name] = min(sizes[name], fetch.type.size)
    return sizes
