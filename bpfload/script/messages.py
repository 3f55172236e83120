"""What `print` and `emit` send: a record's first word says which format reads the rest."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import islice, repeat, starmap
from operator import itemgetter
from typing import Any, cast

from bpfload import text
from bpfload._native import Records
from bpfload.asm.insn import SourceLine
from bpfload.errors import BpfWarning
from bpfload.lang.render import render
from bpfload.lang.values import Cut, Enumerator, HexNumber, Labelled, Record, TupleItems, is_cut
from bpfload.script import encoding
from bpfload.script.shapes import Group, stack_places
from bpfload.script.vocabulary import Stack
from bpfload.tuples import NamedTuple

STOP = 0  # in place of a format's number
RESULT = "return"  # the field of the event in which a test gets a handler's result
FORMAT_ERRORS = ArithmeticError, TypeError, ValueError  # of what the reader computes
VALUES_START = 8  # after that number
_NUMBER_STYLES = tuple("bcdeEfFgGnoxX%_,")


MessageDecoder = Callable[[list[bytes]], Iterable[str | Record]]  # for records of one format


class Recipe(NamedTuple):
    """Makes a part of many messages at once, which leaves the loops to C.

    `make_all` takes a column for each value that was sent. What it gives may have no end.
    """

    make_all: Callable[[Sequence[Sequence[Any]]], Iterable[Any]]
    place: int | None = None  # if it is simply one of those values

    def make(self, values: Sequence[Any]) -> Any:
        return next(iter(self.make_all([[value] for value in values])))


class MessageFormat(NamedTuple):
    shape: Group
    content: Recipe | Mapping[str, Recipe]  # the text that is printed, or an event's fields
    line: SourceLine

    def decoder(self, find_stack: encoding.StackFinder) -> MessageDecoder:
        readers = encoding.item_readers(self.shape, VALUES_START, find_stack)
        if isinstance(self.content, Recipe):
            return partial(_lines, self.content, readers)

        def field(recipe: Recipe) -> encoding.Reader:
            if recipe.place is not None:
                return readers[recipe.place]
            return lambda data: self._computed(recipe, [read(data) for read in readers])

        fields = {name: field(recipe) for name, recipe in self.content.items()}
        if not (places := [*stack_places(self.shape, VALUES_START)]):
            return partial(Records, _event_class(fields))
        make_event = _event_class(fields, "_stacks")

        def with_stacks(data: bytes) -> Record:
            """Fields are decoded when they are asked for, so the event must keep its stacks."""
            event: Any = make_event(data)
            event._stacks = encoding.stacks_at(places, data, find_stack)
            return cast(Record, event)

        return lambda records: list(map(with_stacks, records))

    def _computed(self, field: Recipe, values: list[Any]) -> Any:
        try:
            return field.make([_for_text(value, str) for value in values])
        except FORMAT_ERRORS as error:
            warnings.warn(f"{self.line.place}: a field has no value: {error}", BpfWarning, 1)
            return None


def plain_event(fields: Mapping[str, object]) -> Record:
    """Give what a plain function emits. It holds the values themselves, in place of bytes."""
    return _plain_event_class(*fields)(tuple(fields.values()))


@lru_cache
def _plain_event_class(*names: str) -> Callable[[Any], Record]:
    return _event_class({name: itemgetter(at) for at, name in enumerate(names)})


def _event_class(fields: Mapping[str, encoding.Reader], *slots: str) -> type[Record]:
    body: dict[str, Any] = {name: _attribute(read) for name, read in fields.items()}
    return type("event", (Record,), body | {"__slots__": slots, "_readers": fields})


class _Shown(str):
    """A traced value as it stands in a text. `repr` does its own escaping of the original."""

    original: object

    def __repr__(self) -> str:
        if not isinstance(self.original, str):
            return str(self)
        return repr(self.original) + ("..." if isinstance(self.original, Cut) else "")


def fixed(value: object) -> Recipe:
    return Recipe(lambda columns: repeat(value))


def sent(index: int) -> Recipe:
    return Recipe(itemgetter(index), index)


def applied(function: Callable[..., Any], arguments: Sequence[Recipe]) -> Recipe:
    return Recipe(lambda columns: starmap(function, _rows(arguments, columns)))


def joined(parts: Sequence[Recipe]) -> Recipe:
    return Recipe(lambda columns: map("".join, _rows(parts, columns)))


def formatted(value: Recipe, layout: Recipe) -> Recipe:
    def make_all(columns: Sequence[Sequence[Any]]) -> Iterable[str]:
        values = list(islice(value.make_all(columns), len(columns[0]) if columns else 1))
        show: Any = format if set(map(type, values)) <= {int, str} else _formatted
        return map(show, values if columns else repeat(values[0]), layout.make_all(columns))

    return Recipe(make_all)


def printed(parts: Sequence[Recipe], separator: str, end: str) -> Recipe:
    pieces = [piece for part in parts for piece in (fixed(separator), formatted(part, fixed("")))]
    return joined([*pieces[1:], fixed(end)])


def _rows(parts: Sequence[Recipe], columns: Sequence[Sequence[Any]]) -> Iterable[tuple[Any, ...]]:
    return zip(*[part.make_all(columns) for part in parts], strict=False) if parts else repeat(())


def _lines(recipe: Recipe, readers: Sequence[encoding.Reader], records: list[bytes]) -> list[str]:
    columns = [_all_for_terminal(list(map(read, records))) for read in readers]
    return list(islice(recipe.make_all(columns), len(records)))


def _all_for_terminal(values: list[Any]) -> list[Any]:
    types = set(map(type, values))
    is_safe = types == {int} or (types == {str} and "".join(values).isprintable())
    return values if is_safe else list(map(_for_text, values, repeat(text.printable)))


def _formatted(value: Any, layout: str) -> str:
    """A number that has a name or is an address is shown so, unless a layout asks for digits."""
    if type(value) not in (int, str):
        if isinstance(value, Enumerator | HexNumber | Labelled) and not _wants_digits(layout):
            value = render(value)
        elif value is None or isinstance(value, Stack | Record):
            value = text.printable(str(value), keep="\n")
            layout = "" if _wants_digits(layout) else layout
    return format(value, layout)


@cache
def _wants_digits(layout: str) -> bool:
    return layout.endswith(_NUMBER_STYLES)


def _for_text(value: Any, escape: Callable[[str], str]) -> Any:
    """Python's formatting would not show that a value, or a part of it, was cut."""
    if type(value) is int:
        return value
    if isinstance(value, Cut):
        shown = _Shown(escape(value) + "...")
    elif isinstance(value, str) and not value.isprintable():
        shown = _Shown(escape(value))
    elif is_cut(value):
        shown = _Shown(render(TupleItems(value) if type(value) is tuple else value))
    else:
        return value
    shown.original = value
    return shown


def _attribute(read: encoding.Reader) -> property:
    return property(partial(_of_record, read))


def _of_record(read: encoding.Reader, record: Record) -> Any:
    return read(record._data)
