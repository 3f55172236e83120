"""Values of the probed code. The checker finds them, and they are read only where they are used."""

from __future__ import annotations

from bpfload.errors import UsageError
from bpfload.lang import access, buffers, c_types, containers, ir, lowering, syntax
from bpfload.lang.access import Object
from bpfload.lang.check import Checker
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Const, DirectLoad, Source, Statements, binary
from bpfload.lang.locations import InMemory, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.model import Bounds, withholding
from bpfload.lang.nodes import walk
from bpfload.lang.syntax import Name, Node
from bpfload.lang.types import COUNT_SIZE, SourceType
from bpfload.lang.views.table import view_of
from bpfload.script.compiler.stack_code import capture_symbol
from bpfload.script.compiler.writer import ZERO, Cell, Datum, StatementWriter
from bpfload.script.shapes import (
    Copied,
    Integer,
    Lack,
    Maybe,
    Referent,
    Shape,
    Text,
    described,
    maybe,
)
from bpfload.tuples import NamedTuple

MAX_COPIED = 2048
_STATUS = Integer(0, max(Lack))
_HOLDS_NUL = ir.Unknown(
    Absent(Reason.UNSUPPORTED, 'it is damaged, or holds a NUL and needs the format "bytes"')
)


class Native(NamedTuple):
    """An expression in the probed code's terms, with the checker that knows its names."""

    checker: Checker
    tree: Node
    found: Object

    def further(self, tree: Node) -> Native:
        """Give an expression that is built on this one."""
        return Native(self.checker, tree, self.checker.check(tree))

    def member(self, name: str) -> Native:
        type_ = containers.plain(self.found).type
        is_alternative = name in containers.names_of_alternatives(type_)
        operator = "->" if type_.kind == "pointer" and not is_alternative else "."
        return self.further(syntax.MemberOf(self.tree, operator, name))

    def beside(self, other: Native) -> tuple[Native, Node]:
        """Give this one and another's tree, both known to one checker."""
        ours, theirs = Name(str(self.tree), True), Name(f"({other.tree})", True)
        checker = self.checker.given({ours: self.found, theirs: other.found})
        return Native(checker, ours, self.found), theirs

    @property
    def is_steady(self) -> bool:
        """Say whether it needs none of the handler's variables, so that it stays the same."""
        return not any(isinstance(part, Name) and part.is_local for part in walk(self.tree))

    @property
    def is_of_entry(self) -> bool:
        """Say whether it is a parameter, or a part of one, whose contents only the entry has."""
        return self.is_steady and containers.at_entry(self.found) is not None

    @property
    def is_text(self) -> bool:
        return buffers.is_text(containers.plain(self.found).type)

    @property
    def is_container(self) -> bool:
        """Say whether it is a list, or one of several alternatives, by its view."""
        return view_of(containers.plain(self.found).type) is not None

    @property
    def fixed_length(self) -> int | None:
        """The number of items of a tuple, or of a function's results."""
        length = containers.length(self.found)
        match length and length.place:
            case RegisterValue(Const(count)):
                return count
        return None

    def length(self) -> Native:
        return self.further(syntax.Call("len", (self.tree,)))


def source_type(shape: Shape) -> SourceType | None:
    """Give the type that a value has in the probed code, if it is from there."""
    inner = shape.inner if isinstance(shape, Maybe) else shape
    if isinstance(inner, Referent | Copied):
        return inner.type
    return inner.shown if isinstance(inner, Integer) else None


def as_native(datum: Datum, name: str, checker: Checker, in_program: bool) -> Native:
    """Let the checker follow a value that the handler holds."""
    match datum.shape:
        case Integer(low, high, shown, user):
            plain = c_types.LONG if datum.shape.fits_signed else c_types.UNSIGNED_LONG
            least, most = c_types.bounds(shown) if shown else (0, -1)
            type_ = shown if shown and least <= low and high <= most else plain
            found = Object(
                type_, RegisterValue(datum.word), user=in_program if user is None else user
            )
        case Referent(type_, user):
            found = Object(type_, InMemory(datum.word, user), user=user)
        case Copied(type_, _, user):
            pieces = tuple(Piece(64, RegisterValue(word)) for word in datum.words)
            found = Object(type_, Pieces(pieces), user=user)
        case _:
            raise UsageError(f"{name} is {described(datum.shape)}, and no value of the probed code")
    tree = Name(name, is_local=True)
    return Native(checker.given({tree: found}), tree, found)


class NativeReader:
    """`string_size` is the room for a text. With `doubtful`, values that may be wrong are read."""

    def __init__(
        self, writer: StatementWriter, checker: Checker, string_size: int, doubtful: bool
    ) -> None:
        self._w, self._checker = writer, checker
        self._room, self._doubtful = aligned(string_size), doubtful

    def read(
        self, found: Object, name: str, allowed: frozenset[Lack], *, whole: bool = False
    ) -> Datum:
        """A lack ends the run, unless it is `allowed`. A struct is copied only if `whole`."""
        has_own_length = containers.plain(found) is not found
        if whole or containers.at_entry(found):
            bounds = Bounds(self._room)
            found = containers.shown(found, bounds, min(bounds.room, MAX_COPIED) // 2)
        found = containers.plain(found)
        type_, is_pointer = found.type, found.type.kind == "pointer"
        if buffers.is_text(type_):
            source = _up_to_nul(self._source(buffers.as_text(found)))
            if has_own_length and type_.is_counted and isinstance(source, ir.CString):
                source = source._replace(if_shorter=_HOLDS_NUL)
            return self._filled(self._text_shape(source), source, name, allowed, is_pointer)
        if type_.reading == "symbol":
            return self._symbol(found, name, allowed)
        shape: Shape
        if type_.is_integer:
            shape = Integer(*c_types.bounds(type_, found.bit_size), type_, found.user)
        elif not whole and (type_.is_composite or type_.kind == "array") and _is_in_memory(found):
            found = access.address_of(found, type_)
            shape = Referent(type_, found.user)
        else:
            shape = Copied(type_, self._room_for(found, name), found.user)
        return self._filled(shape, self._source(found), name, allowed, False)

    def _symbol(self, found: Object, name: str, allowed: frozenset[Lack]) -> Datum:
        address = self.read(found._replace(type=c_types.UNSIGNED_LONG), name, allowed)
        pid = access.scalar(self._checker.check(Name("$pid"))) if found.user else None
        symbol = capture_symbol(self._w, address.words[-1], pid and ir.otherwise(pid, ZERO), name)
        lacks = address.shape.lacks if isinstance(address.shape, Maybe) else frozenset()
        return Datum(maybe(symbol.shape, lacks), (*address.words[:-1], *symbol.words))

    def _room_for(self, found: Object, name: str) -> int:
        type_, source = found.type, self._source(found)
        if type_.is_counted and not type_.size:
            length = source.run.length if isinstance(source, ir.Counted) else None
            if isinstance(length, Const) and 0 <= length.value <= MAX_COPIED:
                return COUNT_SIZE + length.value
            return COUNT_SIZE + self._room
        if not 0 < type_.size <= MAX_COPIED:
            cause = f"{type_} has " + (f"{type_.size} bytes" if type_.size else "no known size")
            raise UsageError(f"cannot copy {name}", cause, "its members or elements, one by one")
        return type_.size

    def _source(self, found: Object) -> Source:
        if found.doubt and not self._doubtful:
            return ir.Unknown(withholding(found.doubt))
        try:
            return access.whole(found)
        except Unavailable as lack:
            return ir.Unknown(lack.absent)

    def _text_shape(self, source: Source) -> Text:
        if isinstance(source, ir.Words):
            return Text(aligned(source.size))
        length = source.length if isinstance(source, ir.CString) else None
        if isinstance(length, Const) and 0 <= length.value < self._room:
            return Text(aligned(length.value + 1))
        return Text(self._room, self._room - 1)

    def _filled(
        self, shape: Shape, source: Source, name: str, allowed: frozenset[Lack], may_be_null: bool
    ) -> Datum:
        w, is_word = self._w, isinstance(shape, Integer | Referent)
        if is_word and isinstance(source, ir.Value) and not ir.can_fail(source):
            word = w.copy(source, name) if lowering.clobbers(source) else _named(source, name)
            return Datum(shape, (word,))
        may_be_null = may_be_null and isinstance(source, ir.CString)
        lacks = _lacks_of(source) | ({Lack.NONE} if may_be_null else set())
        status = (
            w.cell(f"the status of {name} (0 if it has a value)", _STATUS)
            if lacks & allowed
            else None
        )
        if status and status.buffer:
            w.put(status, Datum(_STATUS, (ZERO,)))
        cell = w.cell(name, shape, in_memory=not is_word)
        gap = ir.gap_in(source)

        def failing(lack: Lack) -> Statements:
            if lack not in lacks:
                return ()
            if not status or lack not in allowed:
                return w.lacking(lack, name, gap.detail if gap else "")
            with w.aside() as noting:
                w.put(status, Datum(_STATUS, (Const(lack.value),)))
            return tuple(noting)

        if cell.buffer and (status or not is_word):
            w.clear(cell.buffer, cell.buffer.size, name)
        if may_be_null and isinstance(source, ir.CString):
            pointer = ir.Local(f"the address of {name}")
            filling = _filling(cell, source._replace(address=pointer))
            test = ir.If(pointer, pointer.name, filling, failing(Lack.NONE))
            steps: Statements = ir.Assign(pointer, source.address), test
        else:
            steps = _filling(cell, source)
        w.add(ir.Try(steps, failing(Lack.MISSING), failing(Lack.UNREADABLE)))
        if not status:
            return cell.datum
        return Datum(
            maybe(shape, frozenset(lacks & allowed)), (status.datum.word, *cell.datum.words)
        )


def _named(word: ir.Value, name: str) -> ir.Value:
    """Let the reasons call a field of the context by its name."""
    if isinstance(word, ir.Extend):
        return word._replace(value=_named(word.value, name))
    if isinstance(word, DirectLoad) and ir.base_and_offset(word.address)[0] is ir.CONTEXT:
        return word._replace(name=word.name or name)
    return word


def _filling(cell: Cell, source: Source) -> Statements:
    shape, buffer = cell.datum.shape, cell.buffer
    if buffer is None:
        words = zip(cell.datum.words, [source], strict=False)
        return tuple(ir.Assign(*pair) for pair in words)  # type: ignore[arg-type]
    if isinstance(shape, Copied) and shape.type.is_counted:  # the reader ignores the padding
        return (ir.Store(buffer, shape.room, source, cell.name),)
    if not (isinstance(shape, Text) and shape.cut_at):
        return (ir.Store(buffer, buffer.size, source, cell.name),)
    # One byte more is read than there is room for, and so tells that the text goes on.
    last = binary("+", buffer, shape.room - 1)
    is_cut = binary(">>", binary("+", DirectLoad(last, 1), 0xFF), 8)
    return (
        ir.Store(buffer, shape.room + 1, source, cell.name),
        ir.Store(binary("+", buffer, shape.room), 8, is_cut, f"whether {cell.name} was cut"),
        ir.Store(last, 1, ZERO, f"the NUL that ends {cell.name}"),
    )


def _lacks_of(source: Source) -> set[Lack]:
    lacks = set()
    for part in ir.nodes(source):
        if isinstance(part, ir.Load | ir.Copy | ir.CString | ir.AtEntry):
            lacks.add(Lack.UNREADABLE)
        if isinstance(part, ir.Unknown | ir.AtEntry) or ir.may_divide_by_zero(part):
            lacks.add(Lack.UNREADABLE if part == lowering.UNREADABLE else Lack.MISSING)
    return lacks


def _is_in_memory(found: Object) -> bool:
    try:
        return bool(access.memory_of(found))
    except Unavailable:
        return False


def _up_to_nul(source: Source) -> Source:
    """A handler's text ends at a NUL, even where a length was given."""
    if not isinstance(source, ir.Counted):
        return source
    run, most = source.run, source.most
    assert run.length is not None
    if most is None:
        return run
    if isinstance(most, Const) and isinstance(run.length, Const):
        return run._replace(length=Const(min(most.value, run.length.value)))
    shorter = ir.let(
        run.length, lambda a: ir.let(most, lambda b: ir.Choice(binary("<", a, b), a, b))
    )
    return run._replace(length=shorter)
