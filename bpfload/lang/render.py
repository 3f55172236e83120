"""Shows values, as text and as JSON."""

from __future__ import annotations

from typing import Any

from bpfload import text
from bpfload.lang.values import (
    Cut,
    CutBytes,
    CutList,
    CutMembers,
    Duration,
    Enumerator,
    EnumVariant,
    HexNumber,
    Identifier,
    Labelled,
    Members,
    Octets,
    Record,
    TupleItems,
    TypedValue,
    members_of,
)
from bpfload.tuples import NamedTuple
from bpfload.units import duration_text

MISSING = "<missing>"
_SAME_IN_JSON = frozenset((int, bool, type(None)))


class Style(NamedTuple):
    """Where the text of one command differs from another's."""

    separator: str  # between a member's name and its value
    raw_bytes: str  # a template for their hex digits
    octets_are_raw: bool  # an array of `unsigned char` is shown so too, and not as a list
    hex_from: float  # a number this large is taken for an address


PROBE_STYLE = Style("=", "<{}>", octets_are_raw=False, hex_from=float("inf"))
RUN_STYLE = Style(": ", "{}", octets_are_raw=True, hex_from=1 << 63)


def render(value: object, style: Style = PROBE_STYLE) -> str:
    """Write a value much as C does, and safely for a terminal."""
    if type(value) is int and value < style.hex_from:  # by far the commonest
        return str(value)
    if isinstance(value, Labelled) and (label := value._label):
        return text.printable(label)
    if isinstance(value, int):
        return _number(value, style)
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bytes) and (style.octets_are_raw or not isinstance(value, Octets)):
        return style.raw_bytes.format(value.hex()) + ("..." if isinstance(value, CutBytes) else "")
    if isinstance(value, TupleItems):
        return "(" + ", ".join([render(item, style) for item in value]) + ")"
    if isinstance(value, (list, tuple, Octets)):
        rest = [f"... {value.length - len(value)} more"] if isinstance(value, CutList) else []
        return "[" + ", ".join([render(item, style) for item in value] + rest) + "]"
    if isinstance(value, EnumVariant):
        return _variant(value, style)
    if isinstance(value, TypedValue):
        held, is_struct = render(value.value, style), type(value.value) in (Members, CutMembers)
        return text.printable(value.type) + (held if is_struct else f"({held})")
    if isinstance(value, (dict, Record)):
        members = [
            text.printable(name) + style.separator + render(item, style)
            for name, item in members_of(value)
        ]
        rest = ["..."] if isinstance(value, CutMembers) else []
        return "{" + ", ".join(members + rest) + "}"
    return MISSING if value is None else repr(value)


def render_bare(value: object, style: Style) -> str:
    """As `render`, but text has no quotes, for a place that sets it apart anyway."""
    if not isinstance(value, str):
        return render(value, style)
    return text.printable(value) + ("..." if isinstance(value, Cut) else "")


def to_json(value: object) -> Any:
    """Structs become objects, enumerators their names, and untyped bytes hex text."""
    if type(value) in _SAME_IN_JSON:
        return value
    if isinstance(value, str):
        if value.isascii():
            return str(value)
        return text.encode(value).decode("utf-8", "backslashreplace")
    if isinstance(value, int):
        return value.name if isinstance(value, Enumerator) else int(value)
    if isinstance(value, (list, tuple, Octets)):
        return [to_json(item) for item in value]
    if isinstance(value, (dict, Record)):
        return {name: to_json(item) for name, item in members_of(value)}
    if isinstance(value, (bytes, bytearray, memoryview)):
        return value.hex()
    if isinstance(value, float) and value - value != 0:
        return str(value)  # JSON has no inf or nan
    return value


def _number(number: int, style: Style) -> str:
    if isinstance(number, Enumerator):
        return text.printable(number.name)
    if isinstance(number, Duration):
        return duration_text(number)
    if isinstance(number, bool):
        return "true" if number else "false"
    return hex(number) if isinstance(number, HexNumber) or number >= style.hex_from else str(number)


def _text(value: str) -> str:
    if isinstance(value, Identifier):
        return text.printable(value)
    escaped = text.printable(value.replace("\\", "\\\\").replace('"', '\\"'))
    return f'"{escaped}"...' if isinstance(value, Cut) else f'"{escaped}"'


def _variant(variant: EnumVariant, style: Style) -> str:
    ((name, fields),) = variant.items()
    if not isinstance(fields, (dict, Record, TupleItems)) or isinstance(fields, EnumVariant):
        return f"{text.printable(name)}({render(fields, style)})"
    if not isinstance(fields, list) and all(field.startswith("__") for field in fields):  # :raw
        return f"{text.printable(name)}({', '.join(render(fields[f], style) for f in fields)})"
    return text.printable(name) + render(fields, style)
