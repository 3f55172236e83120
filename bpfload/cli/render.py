"""Typed values as short text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.lang.values import Enumerator

_LIKELY_ADDRESS = 1 << 63


def render(value: object, *, nested: bool = False) -> str:
    if isinstance(value, Enumerator):
        return value.name
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return hex(value) if value >= _LIKELY_ADDRESS else str(value)
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' if nested else value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{k}: {render(value[k], nested=True)}" for k in value) + "}"
    if isinstance(value, Sequence):
        return "[" + ", ".join(render(item, nested=True) for item in value) + "]"
    return str(value)


def cell(value: object) -> object:
    """Plain numbers stay numbers, so that a table sets them to the right."""
    return value if type(value) is int and value < _LIKELY_ADDRESS else render(value)


def fields(value: object, name: str) -> dict[str, object]:
    """A struct's members, or any other value under `name`."""
    return {key: value[key] for key in value} if isinstance(value, Mapping) else {name: value}
