"""Makes up a value that has a view, such as a std::string, from what that view would show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from bpfload import text
from bpfload.errors import UsageError, suggest
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Binary, Const, Value, binary
from bpfload.lang.nodes import rewritten, walk
from bpfload.lang.views.contents import (
    BIT,
    Alternative,
    Alternatives,
    Components,
    Contents,
    Elements,
    TextRun,
    in_memory,
)
from bpfload.lang.views.table import holds_view, is_viewed_within, opened, view_of

_RAW = "its members one by one, as in NAME.MEMBER=VALUE"
MOST_BYTES = 1 << 16  # bytes of a text or a list


class Stage(Protocol):
    """The registers and memory that are being made up."""

    def give_plain(self, found: Object, value: object) -> None: ...
    def make(self, value: Value, number: int) -> None: ...
    def value_of(self, value: Value) -> int: ...
    def put_at(self, address: Value, data: bytes) -> None: ...


def is_shown_form(found: Object, value: object) -> bool:
    """Say whether a value is given as it is shown, and not as an address or as raw members."""
    if not (found.user and holds_view(found.type)) or isinstance(value, bytes | tuple):
        return False
    if not view_of(found.type):
        return isinstance(value, list if found.type.kind == "array" else Mapping)
    if found.type.kind == "pointer":
        return not isinstance(value, int)
    inner = opened(found)
    names = inner.names if isinstance(inner, Components) else ()
    is_raw = isinstance(value, Mapping) and any(map(found.type.member, value.keys() - {*names}))
    return not is_raw


def give(stage: Stage, found: Object, value: object) -> None:
    view = view_of(found.type)
    if view and view.is_dynamic:
        cause = "only the running program has the descriptions of its types"
        raise UsageError(f"cannot make up a value of {found.type}", cause, _RAW)
    _give(stage, found, opened(found), value)


def _give(stage: Stage, whole: Object, contents: Contents, value: Any) -> None:
    def give_part(part: Contents, item: object) -> None:
        if isinstance(part, Object) and is_viewed_within(part.type) and is_shown_form(part, item):
            give(stage, part, item)
        elif isinstance(part, Object):
            stage.give_plain(part, item)
        else:
            _give(stage, whole, part, item)

    match contents, value:
        case TextRun(start, size, encoding), str():
            data = value.encode(encoding) if encoding else text.encode(value)
            _run(stage, start, size, len(data), data + bytes(4))
        case Elements(item, start, count), list() if item is not BIT:
            _run(stage, start, count, len(value), bytes(len(value) * item.size))
            for n, each in enumerate(value):
                place = binary("+", _unchecked(start), n * item.size)
                give_part(in_memory(whole, item, place), each)
        case Components(parts), list() if len(value) == len(parts):
            for part, each in zip(parts, value, strict=True):
                give_part(part, each)
        case Components(parts, names), Mapping() if names:
            for name, each in value.items():
                if name not in names:
                    what = f"{whole.type} has no member {name!r}"
                    raise UsageError(what, remedy=suggest(name, names))
                give_part(parts[names.index(name)], each)
        case Alternatives(tag, cases), _:
            key, case, held = _chosen(whole, cases, value)
            if key is not None:
                stage.make(_unchecked(tag), key)
            if case.part:
                give_part(case.part, held)
            now = stage.value_of(tag)
            if key != (now if now in cases else None):
                raise UsageError(f"cannot make it {case.name}", remedy=_RAW)
        case Object(type_), list() if type_.kind == "array" and len(value) <= (type_.length or 0):
            for n, each in enumerate(value):
                start_bit = contents.start + 8 * n * type_.target.size
                give_part(contents.at(type_.target, contents.place, start_bit), each)
        case Object(type_), Mapping() if type_.is_composite:
            for name, each in value.items():
                give_part(access.member_named(contents, name), each)
        case Object(), _:
            stage.give_plain(contents, value)
        case _:
            raise UsageError(f"{value!r} is not a valid {whole.type}", remedy=_form_of(contents))


def _chosen(
    whole: Object, cases: Mapping[int | None, Alternative], value: Any
) -> tuple[int | None, Alternative, object]:
    """By its name, as `{"Some": 9}`, or else the first whose part is of the value's kind."""
    for key, case in cases.items():
        if case.part is None and value == case.name:
            return key, case, None
        if case.part and isinstance(value, Mapping) and [*value] == [case.name]:
            return key, case, value[case.name]
    bare = [(key, case) for key, case in cases.items() if case.part and not case.is_tagged]
    for key, case in bare:
        if len(bare) == 1 or (case.part and isinstance(value, _kind_of(opened(case.part)))):
            return key, case, value
    forms = [f'{{"{case.name}": ...}}' if case.part else case.name for case in cases.values()]
    raise UsageError(f"{value!r} is not a valid {whole.type}", remedy=", ".join(forms))


def _kind_of(contents: Contents) -> type:
    match contents:
        case TextRun():
            return str
        case Elements() | Components(_, ()):
            return list
        case Object(type_) if type_.is_scalar:
            return float if type_.kind == "float" else int
    return dict


def _form_of(contents: Contents) -> str:
    if isinstance(contents, Elements) and contents.type is BIT:
        return _RAW
    forms: dict[type, str] = {str: "text, in double quotes", list: "a list of its items, in JSON"}
    return forms.get(_kind_of(contents), _RAW)


def _run(stage: Stage, start: Value, length: Value, count: int, data: bytes) -> None:
    """Give a text or a list its address, its length and enough capacity."""
    if len(data) > MOST_BYTES:
        raise UsageError("it is too long", f"a made-up value has at most {MOST_BYTES} bytes")
    address = _unchecked(start)
    match address:
        case ir.Choice(Binary("&", _, Const(1)) as is_long):  # as libc++ marks a string
            stage.make(is_long, 1)
            address = address.then
    stage.put_at(address, data)
    for limit in _limits(length):
        stage.make(limit, 2 * len(data) + 1)  # odd, as that string has its flag there
    stage.make(_unchecked(length), count)
    if stage.value_of(length) != count:
        raise UsageError(f"it cannot have a length of {count} here", remedy=_RAW)


def _limits(length: Value) -> Sequence[Value]:
    tests = (node.condition for node in walk(_inlined(length)) if isinstance(node, ir.Require))
    limits = (test.right for test in tests if isinstance(test, Binary) and test.operator == "<=")
    return [_unchecked(limit) for limit in limits if not isinstance(limit, Const)]


def _inlined(value: Value) -> Value:
    """Put each local's value in its place."""

    def replacement(node: object) -> Value | None:
        match node:
            case ir.Computed((ir.Assign(local, held),), body):
                return _inlined(_substituted(body, local, held))
        return None

    return rewritten(value, replacement)


def _substituted(tree: Any, local: ir.Local, value: Value) -> Any:
    if not isinstance(tree, tuple):
        return value if tree is local else tree
    parts = (_substituted(part, local, value) for part in tree)
    return tuple(parts) if type(tree) is tuple else type(tree)(*parts)


def _unchecked(value: Value) -> Value:
    def replacement(node: object) -> Value | None:
        if isinstance(node, ir.Computed) and all(
            isinstance(s, ir.Require) for s in node.statements
        ):
            return _unchecked(node.value)
        return None

    return rewritten(_inlined(value), replacement)
