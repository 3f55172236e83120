"""What an expression can do with a value that has a view: show, test, count, index and follow it.

Each function gives None, or the object itself, if it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bpfload import text
from bpfload.errors import ResolveError, suggest
from bpfload.lang import access, arithmetic, c_types, capturing, comparisons, ir, on_entry
from bpfload.lang.access import Object
from bpfload.lang.ir import Const, Value, binary
from bpfload.lang.locations import Captured, InMemory
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Bounds
from bpfload.lang.syntax import Index
from bpfload.lang.types import COUNTED_STRING, STRING, SourceType, counted_text
from bpfload.lang.views import contents
from bpfload.lang.views.contents import (
    BIT,
    Alternatives,
    Components,
    Contents,
    Converted,
    Elements,
    TextRun,
)
from bpfload.lang.views.table import holds_view, opened, owns_contents, view_of

# It takes the whole, which lends its doubts, and the contents of that or of an alternative.
_Step = Callable[[Object, Contents], Object | None]

_OTHER = ir.Unknown(Absent(Reason.UNDEFINED, "it holds another alternative"))
_GONE = Absent(Reason.UNSUPPORTED, "the call may have freed its items; entry(v[i]) keeps one")
_WIDE = Absent(Reason.UNDEFINED, "a pattern cannot be matched against wide characters")
_BOOL = SourceType("bool", "bool", 1)


def plain(found: Object) -> Object:
    """Return the text or the object that a value stands for, as a smart pointer does."""
    return _apply(found, _plain) or found


def up_to_nul(found: Object) -> Object:
    """As `plain`, but a text is in the form that C's has."""
    inner = plain(found)
    if inner is found or inner.type is not COUNTED_STRING:
        return inner
    source = inner.place.source if isinstance(inner.place, Captured) else None
    return inner.at(STRING, Captured(source.run) if isinstance(source, ir.Counted) else inner.place)


def buffer(found: Object) -> Object:
    """As `plain`, but a list gives its bytes, and an alternative that has some gives those."""
    steps = (partial(_across, step) for step in (_run_of_bytes, _plain))
    return next(filter(None, (_apply(found, step) for step in steps)), found)


def shown(found: Object, bounds: Bounds, room: int) -> Object:
    """Return an object that has all its contents with it."""
    found = plain(found)
    if not (found.user and holds_view(found.type)) or isinstance(found.place, Captured):
        return found
    if entered := at_entry(found):
        return on_entry.as_on_entry(capturing.captured(entered, bounds, room))
    return capturing.captured(found, bounds, room)


def number(found: Object) -> Object:
    """A pointer stays one, whatever it leads to."""
    return found if found.type.kind == "pointer" else amount(found)


def amount(found: Object) -> Object:
    """As `number`, but a pointer that has a view gives the number that it leads to."""
    return _apply(found, partial(_across, _number)) or found


def truth(found: Object) -> Object | None:
    """A pointer is tested for NULL, unless it cannot be that."""
    is_address = found.type.kind == "pointer" and not access.is_followed(found.type)
    if is_address:
        return None
    view, holds = view_of(found.type), _apply(found, _truth)
    if holds is None and view and view.length:
        return found.computed(c_types.INT, binary("!=", view.length(found), 0))
    return holds


def length(found: Object) -> Object | None:
    """The items of a list, or the bytes of a text."""
    if (view := view_of(found.type)) and view.length:
        return found.computed(c_types.LONG, view.length(found))
    return _apply(found, partial(_across, _length))


def indexed(found: Object, index: Object, step: Index) -> Object:
    """Return an item of a list or an array, or what a pointer leads to."""
    if view_of(found.type) or found.type.kind == "pointer":
        entered = at_entry(found)
        if entered and isinstance(contents.number(index), Const):
            return on_entry.as_on_entry(indexed(entered, index, step))
        if entered:
            return indexed(entered, index, step)._replace(place=_GONE)
    if step.is_star and found.type.kind == "pointer":
        return access.element(found, index, step)
    index = index._replace(doubt=index.doubt or found.doubt)
    inner = _apply(found, partial(_element, index))
    return inner or access.element(_pointer_or_array(found), index, step)


def member(found: Object, name: str, *, is_arrow: bool) -> Object | None:
    """A value's own members come first, but for `->`, which leads to what it holds."""
    if found.type.kind == "pointer" and (is_arrow or access.is_followed(found.type)):
        if entered := at_entry(found):
            result = _member(name, entered, entered)
            return result and on_entry.as_on_entry(result)
        return _member(name, found, found)
    if not is_arrow and access.find_member(found.type, name):
        return None
    if (view := view_of(found.type)) and view.member and (own := view.member(found, name)):
        return own
    return _apply(found, partial(_member, name))


def no_member(found: Object, name: str) -> ResolveError | None:
    """Return the error for a name that `member` has not found, with what the view has instead."""
    if not view_of(found.type) or access.find_member(found.type, name):
        return None
    known = _names_within(_form(found.type))
    remedy = suggest(name, known) or "len(x), an index, or x:raw to see its members"
    return ResolveError(f"{found.type} has no member {name!r}", remedy=remedy)


def equality(symbol: str, found: Object, other: Object | bytes) -> Object | None:
    """Apply == or !=, if the view has its own way to."""
    view = view_of(found.type) if symbol in ("==", "!=") else None
    if (holds := view.equals(found, other) if view and view.equals else None) is None:
        return None
    found = found._replace(doubt=found.doubt or (other.doubt if isinstance(other, Object) else ""))
    return found.computed(c_types.INT, binary(symbol, holds, 1))


def compared(symbol: str, left: Object | None, right: Object | None, numbers: Object) -> Object:
    """Complete a comparison of the numbers in two values, either of which may hold no number.

    Such a one equals no number. An optional value that is empty is less than all, as in C++.
    """

    def answer(*holding: str) -> Object:
        return numbers.computed(c_types.INT, Const(int(symbol in holding)))

    ours, theirs = (each and _without_number(symbol, each) for each in (left, right))
    if_we_lack = answer("!=", "<", "<=")
    if theirs:
        numbers = arithmetic.conditional(theirs, answer("!=", ">", ">="), numbers)
    if left and right and theirs and ours:
        are_optional = all(_is_optional(_form(each.type)) for each in (left, right))
        both = answer("==", "<=", ">=") if are_optional else left.computed(c_types.INT, _OTHER)
        if_we_lack = arithmetic.conditional(theirs, both, if_we_lack)
    return arithmetic.conditional(ours, if_we_lack, numbers) if ours else numbers


def _without_number(symbol: str, found: Object) -> Object | None:
    """Return whether a value holds an alternative that is no number, if that decides."""

    def lacks(whole: Object, inner: Contents) -> Object | None:
        is_float = isinstance(inner, Object) and inner.type.kind == "float"
        if is_float or isinstance(inner, Converted):  # it may well equal the number
            return whole.computed(c_types.INT, _OTHER)
        return _number(whole, inner) and whole.computed(c_types.INT, Const(0))

    inner = _form(found.type)
    if not isinstance(inner, Alternatives) or amount(found) is found:
        return None
    if symbol not in ("==", "!=") and not _is_optional(inner):
        return None
    return _apply(found, partial(_across, lacks, otherwise=Const(1)))


def names_of_alternatives(type_: SourceType) -> list[str]:
    inner = _form(type_)
    return [case.name for case in inner.by_tag.values()] if isinstance(inner, Alternatives) else []


def is_alternative(found: Object, name: str) -> Object:
    """Return whether the value is the alternative of this name, at a hit."""

    def test(whole: Object, inner: Contents) -> Object | None:
        if not isinstance(inner, Alternatives):
            return None
        answers = {tag: Const(int(case.name == name)) for tag, case in inner.by_tag.items()}
        return whole.computed(c_types.INT, contents.by_tag(inner.tag, answers))

    known = names_of_alternatives(found.type)
    if name not in known or not (holds := _apply(found, test)):
        raise ResolveError(f"{found.type} cannot be {name!r}", remedy=suggest(name, known))
    return holds


def with_text(symbol: str, found: Object, literal: bytes) -> Object:
    """Compare with text. Alternatives that hold no text are compared by their names."""
    if own := equality(symbol, found, literal):
        return own
    if not names_of_alternatives(found.type):
        return _text_test(symbol, plain(found), literal)

    def test(whole: Object, inner: Contents) -> Object | None:
        held = _plain(whole, inner)
        is_text = held and held.type.kind == "string"
        return _text_test(symbol.replace("!", "="), held, literal) if held and is_text else None

    if symbol not in ("==", "!=", "~"):
        raise comparisons.bad_text_test()
    holds = _apply(found, partial(_across, test, otherwise=Const(0)))
    if holds is None and symbol == "~":
        return comparisons.with_text(symbol, found, literal)
    holds = holds or is_alternative(found, text.decode(literal))
    return arithmetic.unary("!", holds) if symbol == "!=" else holds


def _text_test(symbol: str, found: Object, literal: bytes) -> Object:
    if not (encoding := found.type.encoding):
        return comparisons.with_text(symbol, found, literal)
    if symbol == "~" and len("a".encode(encoding)) > 1:
        return found.computed(c_types.INT, ir.Unknown(_WIDE))
    try:
        return comparisons.with_text(symbol, found, text.decode(literal).encode(encoding))
    except UnicodeEncodeError:  # so no text of this encoding has these characters
        return found.computed(c_types.INT, Const(int(symbol == "!=")))


def at_entry(found: Object) -> Object | None:
    """By its return, a call may have moved or freed the contents of a parameter that it owns."""
    entered = on_entry.original(found)
    return entered if entered and owns_contents(found.type) else None


def _pointer_or_array(found: Object) -> Object:
    inner = plain(found)
    return inner if inner.type.kind in ("pointer", "array") else found


def _form(type_: SourceType) -> Contents:
    return opened(Object(type_, InMemory(Const(0), True), user=True))


def _is_optional(whole: Contents) -> bool:
    cases = [*whole.by_tag.values()] if isinstance(whole, Alternatives) else []
    return any(case.is_false for case in cases) and sum(bool(case.part) for case in cases) == 1


def _names_within(inner: Contents) -> list[str]:
    """List what can follow a dot, for suggestions."""
    match inner:
        case Alternatives(_, cases):
            bare = (opened(c.part) for c in cases.values() if c.part and not c.is_tagged)
            own = [case.name for case in cases.values() if case.part]
            return own + [name for part in bare for name in _names_within(part)]
        case Components(parts, names):
            return [*names] or [str(place) for place in range(len(parts))]
        case Object(type_):
            held = type_.target if type_.kind == "pointer" else type_
            return [each.name.partition("<")[0] for each in held.visible_members()]
    return []


def _apply(found: Object, step: _Step) -> Object | None:
    if not view_of(found.type) or isinstance(found.place, Captured):
        return None
    if entered := at_entry(found):
        result = step(entered, opened(entered))
        return result and on_entry.as_on_entry(result)
    result = step(found, opened(found))
    if result and isinstance(found.place, Absent):
        return result._replace(place=found.place)
    return result


def _across(
    step: _Step, whole: Object, inner: Contents, otherwise: Value = _OTHER
) -> Object | None:
    """Take a step in each alternative that is shown as its part, and that allows the step."""
    if not isinstance(inner, Alternatives):
        return step(whole, inner)
    results = {
        tag: result
        for tag, case in inner.by_tag.items()
        if case.part and not case.is_tagged
        if (result := _across(step, whole, opened(case.part), otherwise))
    }
    if not results:
        return None
    (tag, first), *others = results.items()
    if first.type.kind == "pointer":  # an item of a list, and not a character of a text
        results = {key: each for key, each in results.items() if each.type.kind == "pointer"}
        others = [*results.items()][1:]
    if not others and otherwise is _OTHER:
        return _only_as(inner, tag, first)
    if not all(arithmetic.is_number(result.type) for result in results.values()):
        return None
    type_ = first.type
    for _, other in others:
        if type_.kind != "pointer":
            type_ = c_types.common(c_types.promoted(type_), c_types.promoted(other.type))
        elif other.type.name != type_.name:
            return None
    values = {
        tag: contents.number(results[tag]) if tag in results else otherwise for tag in inner.by_tag
    }
    return first.computed(type_, contents.by_tag(inner.tag, values))


def _only_as(whole: Alternatives, tag: int | None, part: Object) -> Object:
    holds = contents.by_tag(whole.tag, {key: Const(int(key == tag)) for key in whole.by_tag})
    if isinstance(part.place, Captured) and isinstance(counted := part.place.source, ir.Counted):
        run = counted.run._replace(address=ir.Choice(holds, counted.run.address, _OTHER))
        return part._replace(place=Captured(counted._replace(run=run)))
    return access.guarded(part, holds, _OTHER)


def _plain(whole: Object, inner: Contents) -> Object | None:
    if isinstance(inner, TextRun):
        return whole.at(counted_text(inner.encoding), Captured(capturing.text_source(inner)))
    return inner if isinstance(inner, Object) else None


def _run_of_bytes(whole: Object, inner: Contents) -> Object | None:
    if isinstance(inner, Elements) and inner.type is not BIT:
        inner = TextRun(inner.address, binary("*", inner.length, inner.type.size))
    if isinstance(inner, TextRun) and inner.encoding == "bytes":
        inner = inner._replace(encoding="")  # the format says how they are shown
    return _plain(whole, inner) if isinstance(inner, TextRun) else None


def _number(whole: Object, inner: Contents) -> Object | None:
    is_number = isinstance(inner, Object) and arithmetic.is_number(inner.type)
    return inner if isinstance(inner, Object) and is_number else None


def _truth(whole: Object, inner: Contents) -> Object | None:
    if isinstance(inner, Alternatives) and any(case.is_false for case in inner.by_tag.values()):
        answers = {tag: Const(int(not case.is_false)) for tag, case in inner.by_tag.items()}
        return whole.computed(c_types.INT, contents.by_tag(inner.tag, answers))
    if isinstance(inner, TextRun | Elements):
        return whole.computed(c_types.INT, binary("!=", inner.length, 0))
    return _number(whole, inner)


def _length(whole: Object, inner: Contents) -> Object | None:
    count: Value
    match inner:
        case TextRun(_, size, encoding):
            width = 1 if encoding in ("", "bytes") else len("a".encode(encoding))
            count = binary("/", size, width) if width > 1 else size
        case Elements():
            count = inner.length
        case Components(parts, ()):
            count = Const(len(parts))
        case Object(SourceType(kind="array", length=int(items))):
            count = Const(items)
        case _:
            return None
    return whole.computed(c_types.LONG, count)


def _element(index: Object, whole: Object, inner: Contents) -> Object | None:
    """`*x` is `x[0]`, so that gives what an optional value holds."""
    at = contents.number(index)
    match inner:
        case Alternatives(_, cases):
            if not _is_optional(inner):
                return _across(partial(_element, index), whole, inner)
            ((tag, held),) = ((tag, case.part) for tag, case in cases.items() if case.part)
            part = _object(held) if at == Const(0) else None
            return part and _only_as(inner, tag, part)
        case TextRun(start, size, "" | "bytes"):
            inner = Elements(
                c_types.named("unsigned char" if inner.encoding else "char"), start, size
            )
            return _element(index, whole, inner)
        case Elements(item, start, count):
            at = access.within(at, count)
            if item is BIT:
                return whole.computed(_BOOL, ir.let(at, partial(_bit, start)))
            place = InMemory(binary("+", start, binary("*", at, item.size)), True)
            return whole.at(item, place)._replace(doubt=index.doubt)
        case Components(parts, ()):
            if not (isinstance(at, Const) and 0 <= at.value < len(parts)):
                cause = f"it has {len(parts)} items, each of its own type"
                raise ResolveError(f"cannot index {whole.type}", cause, "a constant below that")
            return _object(parts[at.value])
    return None


def _bit(start: Value, index: Value) -> Value:
    byte = ir.Load(binary("+", start, binary(">>", index, 3)), 1, True)
    return binary("&", binary(">>", byte, binary("&", index, 7)), 1)


def _member(name: str, whole: Object, inner: Contents) -> Object | None:
    match inner:
        case Alternatives(_, cases):
            for tag, case in cases.items():
                if case.name == name and (part := _object(case.part)):
                    return _only_as(inner, tag, part)
            return _across(partial(_member, name), whole, inner)
        case Components(parts, names):
            names = names or [str(place) for place in range(len(parts))]
            return _object(parts[names.index(name)]) if name in names else None
        case Object(type_):
            inner = access.pointee(inner) if type_.kind == "pointer" else inner
            if access.find_member(inner.type, name):
                return access.member_named(inner, name)
            return member(inner, name, is_arrow=False)
    return None


def _object(part: Contents | None) -> Object | None:
    """An expression can go on only from a part that is an object."""
    return part if isinstance(part, Object) else None
