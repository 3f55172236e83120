"""Copies a value with all that its views lead to, into a fixed amount of room, and decodes that.

Every part starts at a multiple of eight bytes. A part of a larger value has a byte that says
whether it arrived, so the others are shown without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from bpfload.lang import access, buffers, decoding, ir
from bpfload.lang.access import Object
from bpfload.lang.captured import text_ended_by_nul
from bpfload.lang.decoding import Decoder
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Assign, Const, Local, Statements, Store, Value, binary
from bpfload.lang.locations import Captured, InMemory, Pieces
from bpfload.lang.missing import Absent, Unavailable
from bpfload.lang.model import Bounds
from bpfload.lang.types import COUNT_SIZE, SourceType, counted_text, holds_code, integer, raw
from bpfload.lang.values import CutList, EnumVariant, Identifier, Members, TupleItems
from bpfload.lang.views.contents import (
    BIT,
    DAMAGED,
    Alternatives,
    Capture,
    Components,
    Contents,
    Converted,
    Elements,
    Nodes,
    NodeWalk,
    Prepared,
    TextRun,
    overlaid,
)
from bpfload.lang.views.table import holds_view, is_viewed_within, opened, view_of

_HEADER = 8  # a list's length, or the number of an alternative
_LEAST_TEXT, _USUAL_ITEM = 32, 64  # bytes of room
_LEAST_NODE = 48  # the room that a node counts as, which bounds the verifier's work on walks
_IN_REGISTERS = 16  # bytes of an array that may have no address
_SHARE_OF_A_LIST = 4  # an item that has a list itself gets the room of so many


def captured(found: Object, bounds: Bounds, room: int) -> Object:
    """Return an object that is ready to be copied. It takes about `room` bytes, or fewer."""
    capture = _Capturer(found, bounds).part(found, room)

    def its_type() -> SourceType:
        made = SourceType("opaque", found.type.name, capture.size)
        made.decode, made.has_code = capture.decode, capture.has_code
        return made

    type_ = found.type.once(f"captured {bounds} {room} {capture.size}", its_type)
    if absent := found.place if isinstance(found.place, Absent) else capture.absent:
        return found.at(type_, absent)
    to = Local("its room")
    name = f"the contents of a {found.type.tag.partition('<')[0] or found.type}"
    return found.at(type_, Captured(ir.Filled(to, capture.write(to), capture.size, name)))


def text_source(text: TextRun) -> ir.Counted:
    return ir.Counted(ir.CString(text.address, True, text.length))


class _Capturer:
    def __init__(self, origin: Object, bounds: Bounds) -> None:
        self._origin, self._bounds, self._loops = origin, bounds, 0

    def part(self, contents: Contents, room: int, *, is_member: bool = False) -> Capture:
        """A `char *` is text, but for a struct's member, which is as it would be in C."""
        if isinstance(contents, Object) and is_member and not is_viewed_within(contents.type):
            return _plain(contents)
        if isinstance(contents, Object) and holds_view(contents.type):
            if held := self._with_address_held(contents, room):
                return held
            if (view := view_of(contents.type)) and view.copy:
                return view.copy(contents, self._bounds, room)
            contents = view.shown(contents) if view and view.shown else opened(contents)
        match contents:
            case Object(type_) if type_.kind == "array" and holds_view(type_):
                return self._array(contents, room)
            case Object(type_) if holds_view(type_):
                return self._components(_members_of(contents), room, are_members=True)
            case Object(type_) if type_.kind == "pointer" and not is_member:
                return self._c_text(contents, room) if buffers.is_text(type_) else _plain(contents)
            case Object():
                return _plain(contents)
            case TextRun():
                size, source = self._text_room(room), text_source(contents)
                decode = decoding.decoder(counted_text(contents.encoding))
                most = min(size, self._bounds.string_size + COUNT_SIZE)
                return Capture(size, lambda to: (Store(to, most, source, ""),), decode)
            case Elements() | Nodes():
                return self._list(contents, room)
            case Components():
                return self._components(contents, room)
            case Alternatives():
                return self._alternatives(contents, room)
            case Prepared(steps, part):
                return _after(steps, self.part(part, room))
            case Converted(part, convert):
                inner = self.part(part, room)
                return inner._replace(decode=lambda data: convert(inner.decode(data)))

    def _with_address_held(self, found: Object, room: int) -> Capture | None:
        """An address that takes reading is worked out once, and not for each member."""
        place = found.place
        if not (isinstance(place, InMemory) and ir.can_fail(place.address)):
            return None
        held = Local("its address")
        inner = self.part(found._replace(place=place._replace(address=held)), room)
        return _after((Assign(held, place.address),), inner)

    def _text_room(self, room: int) -> int:
        return min(aligned(self._bounds.string_size + COUNT_SIZE), max(room // 8 * 8, _LEAST_TEXT))

    def _c_text(self, pointer: Object, room: int) -> Capture:
        size = self._text_room(room)
        try:
            source = access.whole(buffers.as_text(pointer))
        except Unavailable as lack:
            return Capture(size, lambda to: (), bytes, lack.absent)
        return Capture(size, lambda to: (Store(to, size, source, ""),), text_ended_by_nul)

    def _array(self, array: Object, room: int) -> Capture:
        item, length = array.type.target, array.type.length or 0
        if array.type.size <= _IN_REGISTERS and length <= self._bounds.list_size:
            items = [overlaid(array, item, n * item.size) for n in range(length)]
            return self._components(Components(items), room)
        try:
            start = access.memory_of(array).address
        except Unavailable as lack:
            nowhere = Elements(item, DAMAGED, Const(length), length)
            if isinstance(array.place, Pieces) and array.type.size <= access.MAX_ASSEMBLED:
                items = [overlaid(array, item, n * item.size) for n in range(length)]
                return self._list(nowhere, room, items)
            return self._list(nowhere, room)._replace(absent=lack.absent)
        return self._list(Elements(item, start, Const(length), length), room)

    def _list(self, items: Elements | Nodes, room: int, apart: Sequence[Object] = ()) -> Capture:
        """`apart` are the items if they have no address, as in registers or kept from an entry."""
        most = self._bounds.list_size if items.most is None else items.most
        is_plain = not (holds_view(items.type) or buffers.is_text(items.type))
        if is_plain and isinstance(items, Elements):
            return _plain_list(items, min(most, self._bounds.list_size), room)
        length = Local("the number of items")
        index, place, at = Local("the item's number"), Local("the item"), Local("the item's room")
        found = self._origin.at(items.type, InMemory(place, True))
        item, most = Capture(0, lambda to: (), bytes), min(most, self._bounds.list_size)
        share = 0  # the room that an item is offered
        most = 0 if self._loops and isinstance(items, Nodes) and items.has_loop else most
        if room >= 2 * _LEAST_TEXT and most:  # the room halves at least, so recursive types end
            least, lists = (
                min(room // 2, _USUAL_ITEM),
                self._bounds.list_size // _SHARE_OF_A_LIST or 1,
            )
            share = max(min(room // min(most, lists), room // 2), least)
            item = self._item(found, share)
            if not item.has_list and room // most < room // lists:
                share = max(room // most, least)
                item = self._item(found, share)
            price = max(item.size, _LEAST_NODE if isinstance(items, Nodes) else 1)
            most = min(most, max(room // price, 1))
        else:
            most = 0
        first = _HEADER + aligned(most)

        def write_apart(to: Value) -> Statements:
            rooms = (binary("+", to, first + n * item.size) for n in range(most))
            return Store(to, 8, items.length, length.name), *(
                _attempt(self._item(apart[n], share), its, binary("+", to, _HEADER + n))
                for n, its in enumerate(rooms)
            )

        def write(to: Value) -> Statements:
            walk = items.walk(most, length) if isinstance(items, Nodes) else _in_a_row(items)
            each = (
                ir.If(binary(">=", index, length), "the end of the list", (ir.Leave("the list"),)),
                Assign(place, walk.address_of(index)),
                Assign(at, binary("+", binary("+", to, binary("*", index, item.size)), first)),
                _attempt(item, at, binary("+", binary("+", to, index), _HEADER)),
            )
            steps: Statements = (
                Assign(length, items.length),
                Store(to, 8, length, length.name),
                ir.If(length, "an empty list", (), (ir.Leave("the list"),)),
                *(walk.start if most or isinstance(items, Elements) else ()),
                *([ir.Repeat(index, most, each)] if most else []),
            )
            return (ir.Block("the list", steps),)

        def decode(data: bytes) -> list[Any]:
            count = int.from_bytes(data[:_HEADER], "little")
            starts = (first + n * item.size for n in range(min(count, most)))
            shown = [
                item.decode(data[at : at + item.size]) if data[_HEADER + n] else None
                for n, at in enumerate(starts)
            ]
            return shown if count <= most else CutList(shown, count)

        size = first + most * item.size
        return Capture(size, write_apart if apart else write, decode, None, True, item.has_code)

    def _item(self, found: Object, room: int) -> Capture:
        self._loops += 1
        try:
            return self.part(found, room)
        finally:
            self._loops -= 1

    def _components(self, whole: Components, room: int, *, are_members: bool = False) -> Capture:
        # Those whose size is fixed take what they need, and the others share the rest.
        parts = [self.part(part, 0, is_member=are_members) for part in whole.parts]
        elastic = [n for n, part in enumerate(whole.parts) if _is_elastic(part, are_members)]
        fixed = sum(part.size for n, part in enumerate(parts) if n not in elastic)
        spare = room - aligned(len(parts)) - fixed
        if fixed >= self._bounds.room // 2:  # a large buffer must not leave the others nothing
            spare = room // 2
        for n in elastic if spare > 0 else ():
            parts[n] = self.part(whole.parts[n], spare // len(elastic), is_member=are_members)
        *starts, size = accumulate((part.size for part in parts), initial=aligned(len(parts)))

        def write(to: Value) -> Statements:
            return tuple(
                _attempt(part, binary("+", to, start), binary("+", to, n))
                for n, (part, start) in enumerate(zip(parts, starts, strict=True))
            )

        def decode(data: bytes) -> Any:
            values = [
                part.decode(data[start : start + part.size]) if data[n] else None
                for n, (part, start) in enumerate(zip(parts, starts, strict=True))
            ]
            if whole.names:
                return Members(zip(whole.names, values, strict=True))
            return TupleItems(values) if whole.is_tuple else values

        absent = parts[0].absent if parts and all(part.absent for part in parts) else None
        return _joined(size, write, decode, parts)._replace(absent=absent)

    def _alternatives(self, whole: Alternatives, room: int) -> Capture:
        cases = [*whole.by_tag.values()]
        parts = [case.part and self.part(case.part, room - _HEADER) for case in cases]
        tag = Local("the tag")

        def write(to: Value) -> Statements:
            def chosen(n: int) -> Statements:
                part, note = parts[n], Store(to, 4, Const(n), f"it is {cases[n].name}")
                if part is None:
                    return (note,)
                return note, _attempt(part, binary("+", to, _HEADER), binary("+", to, 4))

            steps: list[ir.Statement] = [Assign(tag, whole.tag)]
            other: Statements = (ir.Require(Const(0), DAMAGED),)
            for n, key in enumerate(whole.by_tag):
                if key is None:
                    other = chosen(n)
                else:
                    case = (*chosen(n), ir.Leave("the alternatives"))
                    steps.append(ir.If(binary("==", tag, key), cases[n].name, case))
            return (ir.Block("the alternatives", (*steps, *other)),)

        def decode(data: bytes) -> Any:
            n = int.from_bytes(data[:4], "little")
            case, part = cases[n], parts[n]
            if part is None:
                return Identifier(case.name)
            value = part.decode(data[_HEADER : _HEADER + part.size]) if data[4] else None
            return EnumVariant({case.name: value}) if case.is_tagged else value

        present = [part for part in parts if part]
        size = _HEADER + max((part.size for part in present), default=0)
        absent = whole.tag.absent if isinstance(whole.tag, ir.Unknown) else None
        return _joined(size, write, decode, present)._replace(absent=absent)


def _plain(found: Object) -> Capture:
    type_ = found.type
    size, read = aligned(type_.size), decoding.decoder(type_)
    capture = Capture(size, lambda to: (), lambda data: read(data[: type_.size]))
    try:
        source = access.whole(found)
    except Unavailable as lack:
        return capture._replace(absent=lack.absent)
    if not size:
        return capture
    return capture._replace(
        write=lambda to: (Store(to, size, source, ""),), has_code=holds_code(type_)
    )


def _in_a_row(items: Elements) -> NodeWalk:
    start = Local("the first item")
    steps = Assign(start, items.address), Assign(Local("its first byte"), ir.Load(start, 1, True))
    return NodeWalk(steps, lambda number: binary("+", start, binary("*", number, items.type.size)))


def _plain_list(items: Elements, most: int, room: int) -> Capture:
    """Items that are only their own bytes are copied by one read."""
    item, length = items.type, Local("the number of items")
    item = integer(1, item.signed) if item.is_char else item
    most = min(most, max(room // max(item.size, 1), 1))
    size = aligned(-(-most // 8) if item is BIT else most * item.size)
    copied: Value = ir.Binary("min", length, Const(most))
    copied = (
        binary("/", binary("+", copied, 7), 8) if item is BIT else binary("*", copied, item.size)
    )
    run = ir.Counted(ir.CString(items.address, True, copied), has_count=False)

    def write(to: Value) -> Statements:
        steps: Statements = Assign(length, items.length), Store(to, 8, length, length.name)
        steps += (Store(binary("+", to, _HEADER), size, run, ""),) if size else ()
        return (ir.Block("the list", steps),)

    def decode(data: bytes) -> list[Any]:
        count = int.from_bytes(data[:_HEADER], "little")
        shown, data = min(count, most), data[_HEADER:]
        if item is BIT:
            values: list[Any] = [bool(data[n // 8] >> n % 8 & 1) for n in range(shown)]
        elif item.size:
            values = decoding.decode_packed(item, data[: shown * item.size], item.size)
        else:
            values = [decoding.decoder(item)(b"")] * shown
        return values if count <= most else CutList(values, count)

    return Capture(_HEADER + size, write, decode, None, True, holds_code(item))


def _after(steps: Statements, part: Capture) -> Capture:
    return part._replace(write=lambda to: (ir.Block("", (*steps, *part.write(to))),))


def _attempt(part: Capture, to: Value, status: Value) -> ir.Statement:
    def note(has_arrived: bool) -> Store:
        return Store(status, 1, Const(has_arrived), "whether a part has arrived")

    if part.absent:
        return note(False)
    # What a failed part has left would tell equal keys apart.
    return ir.Try((*part.write(to), note(True)), (ir.Clear(to, part.size, ""), note(False)))


def _joined(
    size: int, write: Callable[[Value], Statements], decode: Decoder, parts: Sequence[Capture]
) -> Capture:
    has_list, has_code = any(p.has_list for p in parts), any(p.has_code for p in parts)
    return Capture(size, write, decode, None, has_list, has_code)


def _is_elastic(part: Contents, is_member: bool) -> bool:
    if not isinstance(part, Object):
        return True
    return holds_view(part.type) or (not is_member and buffers.is_text(part.type))


def _members_of(whole: Object) -> Components:
    names, parts = zip(*_named(whole), strict=True)
    return Components(parts, names)


def _named(whole: Object) -> Iterator[tuple[str, Object]]:
    for member in (each for each in whole.type.members if not each.is_empty_base):
        part = access.part(whole, member)
        if whole.type.kind == "union":  # nothing tells which member is in use
            part = part._replace(type=raw(part.type))
        if member.name:
            yield member.name, part
        else:
            yield from _named(part)
