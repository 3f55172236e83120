"""Collects the IR's statements for one handler, and gives its values their places."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import takewhile
from operator import eq
from typing import cast

from bpfload import text
from bpfload.asm.insn import SourceLine
from bpfload.asm.refs import MapValueRef
from bpfload.errors import UsageError
from bpfload.lang import ir, lowering
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Buffer, Const, DirectLoad, Local, Statement, Statements, Value, binary
from bpfload.objects.spec import MISHAPS, Mishap
from bpfload.script import shapes
from bpfload.script.shapes import NEVER, Group, Integer, Lack, Maybe, Shape, Text, words_in
from bpfload.tuples import NamedTuple

RUN = "the handler"
MAX_MISHAPS = 4096
ZERO = Const(0)
_MOST_IN_LOCALS, _LONGEST_CHAIN = 4, 32
_LACKS = {
    Lack.NONE: ("handler_error", "was None"),
    Lack.UNREADABLE: ("failed_read", "could not be read"),
    Lack.MISSING: ("missing_value", "had no value"),
    Lack.UNSET: ("handler_error", "had not been assigned"),
}


class Datum(NamedTuple):
    """A value at run time. Its words cannot fail, have no effect, and hold until an assignment."""

    shape: Shape
    words: tuple[Value, ...] = ()

    @property
    def word(self) -> Value:
        return self.words[0]


class Unreached(Exception):
    """No run gets past what has been written, so the rest of an expression needs no code."""


class Cell(NamedTuple):
    """A place for a value: locals, or a buffer."""

    name: str
    datum: Datum
    buffer: Buffer | None


class Core(NamedTuple):
    """A run of a value's words that lies in a buffer, with room in its margins for the others."""

    start: int
    length: int
    buffer: Buffer
    offset: int


class StatementWriter:
    """With `is_opaque`, every cell lies in scratch memory, of which the verifier knows nothing.

    All paths then look alike to it where they meet, so its work grows with the code's length, and
    not with the number of paths.
    """

    def __init__(self, mishaps: dict[Mishap, int], is_opaque: bool, line: SourceLine) -> None:
        self.statements: list[Statement] = []
        self.changes: list[Value] = []  # the address of the map or global, for each change so far
        self.is_opaque, self.line, self._mishaps = is_opaque, line, mishaps

    def add(self, *statements: Statement) -> None:
        self.statements += statements

    @contextmanager
    def aside(self, into: list[Statement] | None = None) -> Iterator[list[Statement]]:
        """Write to another list for a while."""
        outer, self.statements = self.statements, [] if into is None else into
        try:
            yield self.statements
        finally:
            self.statements = outer

    @contextmanager
    def block(self, name: str = "") -> Iterator[None]:
        """What is made inside is given back at the end, to which a Leave of this name goes."""
        outer, self.statements = self.statements, []
        try:
            yield
        finally:
            self.statements, inner = outer, self.statements
            self.add(ir.Block(name, tuple(inner)))

    def at(self, line: SourceLine) -> None:
        self.line = line
        self.add(ir.AtLine(line))

    def keep(self, value: Value, name: str) -> Value:
        """Compute a value here and once, unless it costs no more to do so at each use."""
        return value if _is_plain(value) else self.copy(value, name)

    def copy(self, value: Value, name: str) -> Local:
        self.add(ir.Assign(local := Local(name), value))
        return local

    def cell(self, name: str, shape: Shape, *, in_memory: bool = False) -> Cell:
        """Make a place, which holds nothing yet."""
        count = words_in(shape)
        if not count or (count <= _MOST_IN_LOCALS and not (self.is_opaque or in_memory)):
            words = tuple(map(Local, _names_of_words(name, shape)))
            self.add(*(ir.Assign(word, ZERO) for word in words))
            return Cell(name, Datum(shape, words), None)
        buffer = Buffer(name, 8 * count, is_opaque=self.is_opaque)
        self.add(ir.Allot(buffer))
        return Cell(name, Datum(shape, words_at(buffer, count)), buffer)

    def put(self, cell: Cell, datum: Datum) -> None:
        """Any value of the cell's shape, or of a narrower one, will do."""
        places = cell.datum.words
        owners = [cell.buffer] if cell.buffer else places
        if len(places) > 1 and any(lowering.uses(datum.words, owner) for owner in owners):  # type: ignore[arg-type]
            datum = self.snapshot(datum, f"the new {cell.name}")
        words = converted(datum, cell.datum.shape)
        if cell.buffer:
            used = max((at + 1 for at, word in enumerate(words) if word != ZERO), default=0)
            self.add(storing(cell.buffer, words[:used], cell.name))
            self.clear(binary("+", cell.buffer, 8 * used), 8 * (len(words) - used), cell.name)
        else:
            self.add(*(ir.Assign(*pair) for pair in zip(places, words, strict=True)))  # type: ignore[arg-type]

    def hand_over(self, cell: Cell, datum: Datum) -> None:
        """As `put`, for the last use of a value, and a cell that the present list has not used.

        A buffer that this list has allotted for the value lies within the cell from the start.
        """
        words = converted(datum, cell.datum.shape)
        core = core_of(words)
        is_whole = core and 8 * core.length == core.buffer.size and core.buffer.margins == (0, 0)
        if not (cell.buffer and core and is_whole and ir.Allot(core.buffer) in self.statements):
            self.put(cell, datum)
            return
        core.buffer.within, end = (cell.buffer, 8 * core.start), core.start + core.length
        self.add(
            storing(cell.buffer, words[: core.start], cell.name),
            storing(binary("+", cell.buffer, 8 * end), words[end:], cell.name),
        )

    def clear(self, to: Value, size: int, name: str) -> None:
        if self.is_opaque:  # its budget is too tight for more loops
            self.add(ir.Clear(to, size, f"clearing {name}"))
        else:
            self.add(*lowering.clearing_in_loop(to, size, name))

    def snapshot(self, datum: Datum, name: str) -> Datum:
        """Give a copy that no later assignment changes."""
        if all(isinstance(word, Const) for word in datum.words):
            return datum
        if len(datum.words) == 1 and not self.is_opaque:
            return datum._replace(words=(self.copy(datum.word, name),))
        self.put(cell := self.cell(name, datum.shape), datum)
        return cell.datum

    def in_memory(self, words: Sequence[Value], name: str) -> Value:
        """Give the address of words that lie side by side, as a helper takes them."""
        if (core := core_of(words)) and core.length == len(words):
            return binary("+", core.buffer, core.offset)
        buffer = Buffer(name, 8 * len(words), is_opaque=self.is_opaque)
        self.add(ir.Allot(buffer), storing(buffer, words, name))
        return buffer

    def around_core(self, words: Sequence[Value], name: str) -> Value:
        """As `in_memory`, but the other words join the core. They last only until the next call."""
        if (core := core_of(words)) is None:
            return self.in_memory(words, name)
        front, back = words[: core.start], words[core.start + core.length :]
        most_front, most_back = core.buffer.margins
        core.buffer.margins = max(most_front, 8 * len(front)), max(most_back, 8 * len(back))
        start = binary("+", core.buffer, core.offset - 8 * len(front))
        end = binary("+", core.buffer, core.buffer.size)
        self.add(storing(start, front, name), storing(end, back, name))
        return start

    def counting(self, kind: str, message: str) -> Statement:
        """Give what counts a mishap at this line. `message` follows the count."""
        mishap = Mishap(self.line.file, self.line.line, kind, message)
        if mishap not in self._mishaps and len(self._mishaps) == MAX_MISHAPS:
            raise UsageError("the script is too large", f"over {MAX_MISHAPS} things in it can fail")
        number = self._mishaps.setdefault(mishap, len(self._mishaps))
        counter = ir.MapAddress(MapValueRef(MISHAPS, 8 * number))
        return ir.Tally(counter, message.partition(";")[0])

    def ending(self, reason: str, kind: str = "handler_error") -> Statements:
        """Give what ends this run of the handler, where Python would raise an exception."""
        return self.counting(kind, f"runs ended, as {reason}"), ir.Leave(RUN)

    def end_if(self, condition: Value, reason: str) -> None:
        if condition != ZERO:
            what = f"whether {reason.partition(';')[0]}"
            self.add(ir.If(condition, what, self.ending(reason), claim="so"))

    def lacking(self, lack: Lack, name: str, detail: str = "") -> Statements:
        kind, reason = _LACKS[lack]
        reason += f" ({detail})" if detail and lack is Lack.MISSING else ""
        return self.ending(f"{name} {reason}", kind)

    def required(self, datum: Datum, name: str, allowed: frozenset[Lack] = frozenset()) -> Datum:
        """End the run if a value is lacking, but for the `allowed` reasons."""
        if not isinstance(shape := datum.shape, Maybe):
            return datum
        status, left = datum.word, shape.lacks & allowed
        refused = sorted(shape.lacks - allowed)
        tests = [
            ir.If(binary("==", status, n), name, self.lacking(n, name), claim=f"it {_LACKS[n][1]}")
            for n in refused
        ]
        if left:
            self.add(*tests)
            return Datum(Maybe(shape.inner, left), datum.words)
        ending = (*tests[:-1], *tests[-1].then)
        test = ir.If(status, name, ending, claim="it has no value")
        self.add(*(ending if shape.inner == NEVER else [test]))
        return Datum(shape.inner, datum.words[1:])


def constant(value: object) -> Datum | None:
    """Give a Python value's words, if the kernel can hold it."""
    if value is None:
        return Datum(shapes.NONE, (Const(Lack.NONE.value),))
    if isinstance(value, int):
        if not shapes.LEAST <= value <= shapes.MOST_UNSIGNED:
            raise UsageError("the number does not fit in 64 bits", remedy="-2**63 to 2**64 - 1")
        shown = shapes.BOOL.shown if isinstance(value, bool) else None
        return Datum(Integer(int(value), int(value), shown), (ir.const(int(value)),))
    if isinstance(value, str):
        data = without_nul(value)
        room = aligned(len(data) + 1)
        words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, room, 8))
        return Datum(Text(room), tuple(map(ir.const, words)))
    if isinstance(value, tuple):
        items = [constant(item) for item in value]
        return None if None in items else grouped(*items)  # type: ignore[arg-type]
    return None


def without_nul(value: str) -> bytes:
    if 0 in (data := text.encode(value)):
        raise UsageError("text in the kernel cannot hold a NUL", "it ends there, as in C")
    return data


def any_bits(values: Iterable[Value]) -> Value:
    """Join them with |, in a tree that is shallow enough for the recursion that follows it."""
    words = list(values)
    if len(words) > _LONGEST_CHAIN:
        starts = range(0, len(words), _LONGEST_CHAIN)
        return any_bits(any_bits(words[at : at + _LONGEST_CHAIN]) for at in starts)
    return reduce(partial(binary, "|"), words, cast(Value, ZERO))


def grouped(*items: Datum) -> Datum:
    words = (word for item in items for word in item.words)
    return Datum(Group(tuple(item.shape for item in items)), tuple(words))


def items_of(datum: Datum) -> list[Datum]:
    assert isinstance(datum.shape, Group)
    items, at = [], 0
    for shape in datum.shape.items:
        items.append(Datum(shape, datum.words[at : (at := at + words_in(shape))]))
    return items


def sign_of(datum: Datum) -> Value:
    """Give -1 for a negative number, and else 0."""
    shape = datum.shape
    assert isinstance(shape, Integer)
    if shape.is_wide:
        return datum.words[1]
    return ZERO if shape.low >= 0 else binary("s>>", datum.word, 63)


def bool_mark(datum: Datum) -> Value:
    """Give 1 if a number is a bool in this run, and else 0."""
    shape = datum.shape
    assert isinstance(shape, Integer)
    return datum.words[-1] if shape.is_mixed else Const(int(shape.is_bool))


def converted(datum: Datum, shape: Shape) -> tuple[Value, ...]:
    """Give a value's words in a shape that was joined from its own."""
    own, words = datum
    if own == NEVER:
        return (ZERO,) * words_in(shape)
    match shape:
        case Maybe(inner) if isinstance(own, Maybe):
            return (words[0], *converted(Datum(own.inner, words[1:]), inner))
        case Maybe(inner):
            return (ZERO, *converted(datum, inner))
        case Integer():
            number = (words[0], sign_of(datum)) if shape.is_wide else words[:1]
            return (*number, bool_mark(datum)) if shape.is_mixed else number
        case Text(room, cut_at):
            assert isinstance(own, Text)
            mark = (words[-1] if own.cut_at else ZERO,) if cut_at else ()
            return (*words[: own.room // 8], *[ZERO] * ((room - own.room) // 8), *mark)
        case Group(items):
            pairs = zip(items_of(datum), items, strict=True)
            return tuple(word for pair in pairs for word in converted(*pair))
    return words


def core_of(words: Sequence[Value]) -> Core | None:
    """Give the longest that there is."""
    cores, start = [], 0
    while start < len(words):
        word, length = words[start], 1
        base, offset = ir.base_and_offset(word.address if isinstance(word, DirectLoad) else ZERO)
        if isinstance(base, Buffer) and word == DirectLoad(binary("+", base, offset)):
            there = words_at(binary("+", base, offset), (base.size - offset) // 8)
            length = sum(takewhile(bool, map(eq, words[start:], there)))
            if not (start and offset) and length in (len(there), len(words) - start):
                cores.append(Core(start, length, base, offset))
        start += length
    return max(cores, key=lambda core: core.length, default=None)


def words_at(address: Value, count: int) -> tuple[Value, ...]:
    return tuple(DirectLoad(binary("+", address, 8 * index)) for index in range(count))


def storing(to: Value, words: Sequence[Value], what: str) -> ir.Store:
    return ir.Store(to, 8 * len(words), ir.Words(tuple(words), 8 * len(words)), what)


def _names_of_words(name: str, shape: Shape) -> list[str]:
    match shape:
        case Maybe(inner):
            return [f"the status of {name} (0 if it has a value)", *_names_of_words(name, inner)]
        case Group(items):
            parts = (_names_of_words(f"{name}[{at}]", item) for at, item in enumerate(items))
            return [each for part in parts for each in part]
        case Integer(is_mixed=True):
            number = _names_of_words(name, shape._replace(is_mixed=False))
            return [*number, f"whether {name} is a bool"]
        case Integer() if shape.is_wide:
            return [name, f"the sign of {name}"]
    count = words_in(shape)
    return [name] if count == 1 else [f"word {at} of {name}" for at in range(count)]


def _is_plain(value: Value) -> bool:
    if isinstance(value, DirectLoad):
        return isinstance(ir.base_and_offset(value.address)[0], Buffer)
    return isinstance(value, Const | Local | ir.Reg)
