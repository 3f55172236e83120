"""Turns the records that the kernel hands over into hits, and its keys into values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

from bpfload._native import Records
from bpfload.lang import decoding
from bpfload.lang.captured import ValuesReader, values_reader
from bpfload.lang.render import to_json
from bpfload.lang.types import CHAR, Member, array_of, integer, struct_of
from bpfload.lang.values import LabelledNumber, Packed, truncated
from bpfload.query.layout import (
    COMM,
    HEADER,
    MISSING_BITS,
    PAYLOAD,
    PID,
    SITE_NUMBER,
    TID,
    TIME,
    HeadField,
    HitField,
    HitLayout,
)
from bpfload.query.request import BoundSite

if TYPE_CHECKING:
    from bpfload.query.stacks import StackReader
    from bpfload.query.symbols import CodeNames
    from bpfload.stacks.resolver import CallStack
    from bpfload.stacks.symbolizer import Frame

_HEAD = struct_of("hit", (), HEADER.size + PAYLOAD.size)


def _attribute(field: HeadField, *, is_text: bool = False) -> Any:
    type_ = array_of(CHAR, field.size) if is_text else integer(field.size)
    return decoding.attribute(_HEAD, Member("", type_, 8 * field.offset))


class _SiteDecoder:
    """Most of a glob's sites may never be hit, so each learns to decode when it first is."""

    def __init__(
        self,
        place: BoundSite,
        layout: HitLayout,
        names: CodeNames | None,
        twin: _SiteDecoder | None,
    ) -> None:
        """`twin` is an earlier site with the same layout."""
        self.place, self.layout, self.names, self._twin = place, layout, names, twin
        self.code = layout.code_fields if names else ()
        self.symbols = [field for field in self.code if field.type.is_asked]

    @cached_property
    def read(self) -> ValuesReader:
        if self._twin:
            return self._twin.read
        start = 0 if self.place.request.counts_in_kernel else HEADER.size  # a key has no header
        return values_reader(self.layout.fields, start)

    def named(
        self, values: dict[str, Any], fields: Sequence[HitField], pid: int, time_ns: int | None
    ) -> dict[str, Any]:
        """Put the names of functions in place of the addresses in these fields."""
        for name, type_, *_ in fields:
            assert self.names
            values[name] = self.names.named(values[name], pid, time_ns, type_.is_asked)
        return values


class Hit(Packed):
    """One firing of a probe. Its attributes are the fields of its JSON row, decoded on demand."""

    __slots__ = ()
    _sites: ClassVar[list[_SiteDecoder]]  # each query has its own subclass

    kind = "hit"
    time_ns: int = _attribute(TIME)
    pid: int = _attribute(PID)
    tid: int = _attribute(TID)
    comm: str = _attribute(COMM, is_text=True)
    _site_number: int = _attribute(SITE_NUMBER)
    _missing: int = _attribute(MISSING_BITS)
    call_stack: CallStack | None = None

    @property
    def place(self) -> BoundSite:
        return self._sites[self._site_number].place

    @property
    def values(self) -> dict[str, Any]:
        """The arguments with their types, such as Record; None where one could not be had."""
        site = self._sites[self._site_number]
        values = site.read(self._data, self._missing)
        return site.named(values, site.symbols, self.pid, self.time_ns) if site.symbols else values

    @property
    def shown(self) -> dict[str, Any]:
        """The arguments as text has them, in which every pointer to a function has its name."""
        site = self._sites[self._site_number]
        values = site.read(self._data, self._missing)
        return site.named(values, site.code, self.pid, self.time_ns) if site.code else values

    @property
    def args(self) -> dict[str, Any]:
        """The arguments as JSON has them."""
        return {name: to_json(value) for name, value in self.values.items()}

    @property
    def truncated(self) -> list[str]:
        return truncated(self.values)

    @property
    def probe(self) -> str:
        return self.place.name

    @property
    def function(self) -> str:
        return self.place.site.function

    @property
    def address(self) -> int:
        return self.place.site.address

    @property
    def may_be_short(self) -> bool:
        return bool(self.place.site.may_be_short)

    @property
    def may_be_over(self) -> bool:
        return bool(self.place.site.may_be_over)

    @property
    def stack(self) -> tuple[Frame, ...] | None:
        return self.call_stack.frames if self.call_stack else None

    @property
    def stack_complete(self) -> bool | None:
        return self.call_stack.complete if self.call_stack else None

    def __repr__(self) -> str:
        return f"<hit of {self.probe!r} in {self.comm!r}[{self.pid}]: {self.args}>"


def layout_of(hit: Hit) -> HitLayout:
    return hit._sites[hit._site_number].layout


class HitBatch:
    """Hits that become objects only if they are iterated, as that takes longer than printing."""

    def __init__(self, make: type[Hit], records: list[bytes], names: CodeNames | None) -> None:
        self.make, self.records, self._names = make, records, names

    def __iter__(self) -> Iterator[Hit]:
        return Records(self.make, self.records)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def shares_names(self) -> bool:
        """Whether an address in a process has one name in all of them."""
        names = self._names
        return not names or names.changed_at <= min(map(attrgetter("time_ns"), self), default=0)


Hits = HitBatch | list[Hit]


class _HitWithStack(Hit):
    __slots__ = ("call_stack",)


class HitDecoder:
    """Knows the sites of one query by the numbers that their records bear."""

    def __init__(
        self,
        places: Sequence[BoundSite],
        layouts: Sequence[HitLayout],
        stacks: StackReader | None = None,
        names: CodeNames | None = None,
    ) -> None:
        self._sites: list[_SiteDecoder] = []
        self._stacks, self._names = stacks, names
        base = _HitWithStack if stacks else Hit
        self._class = type("Hit", (base,), {"__slots__": (), "_sites": self._sites})
        self.add(places, layouts)

    def add(self, places: Sequence[BoundSite], layouts: Sequence[HitLayout]) -> None:
        """Add the sites with the next numbers."""
        first: dict[int, _SiteDecoder] = {}
        for place, layout in zip(places, layouts, strict=True):
            self._sites.append(_SiteDecoder(place, layout, self._names, first.get(id(layout))))
            first.setdefault(id(layout), self._sites[-1])

    def forget(self, numbers: range) -> None:
        """No record bears these numbers any more. A site holds on to its file's debug info."""
        self._sites[numbers.start : numbers.stop] = [self._sites[0]] * len(numbers)

    def hits(self, records: list[bytes]) -> Hits:
        if self._stacks is None:
            return HitBatch(self._class, records, self._names)
        # A stack cannot wait, as what its process maps may change.
        hits = []
        for hit in map(self._class, records):
            start = HEADER.size + self._sites[hit._site_number].layout.size
            hit.call_stack = self._stacks.read(hit.pid, hit.time_ns, bytes(hit)[start:])
            hits.append(hit)
        return hits

    def key(self, data: bytes) -> tuple[BoundSite, dict[str, Any]]:
        """Decode a key of the kernel's table of counts."""
        number, pid, missing = PAYLOAD.unpack_from(data)
        site = self._sites[number]
        values = site.read(data, missing)
        if site.code and site.names:
            site.names.poll()
            shown = site.named(dict(values), site.code, pid, None)
            for name, type_, *_ in site.code:
                if isinstance(label := shown[name], str):
                    values[name] = label if type_.is_asked else LabelledNumber(values[name], label)
        return site.place, values
