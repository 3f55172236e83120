"""Typed values as short text, and what their names say about how to show them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from bpfload.lang.values import Enumerator

if TYPE_CHECKING:
    from bpfload.stacks.symbolizer import Frame

_WORD = re.compile(r"[A-Z]?[a-z]+2?|[A-Z]+2?(?![a-z])")
_HISTOGRAM_WORDS = frozenset(("hist", "hists", "hist2", "histogram", "histograms", "log2"))
_STACK_WORD = re.compile(r"(u|k|user|kern|kernel|call)?stack(trace)?(id)?[s2]?")
_NOT_STACK_IDS = ("size", "sz", "len", "depth", "pointer", "ptr")
_MOST_BUCKETS = 65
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


def frame_line(frame: Frame) -> str:
    return f"{frame}  {os.path.basename(frame.dso or '')}".rstrip()


def frame_row(frame: Frame) -> dict[str, str | None]:
    return {"symbol": frame.symbol, "dso": frame.dso}


def words_of(name: str) -> list[str]:
    """Those of `lat_hist` or `latHist`, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def histogram(
    name: str, counts: object, *, with_slots: bool = False
) -> list[tuple[str, int]] | None:
    """Slot n counts the values from 2**n up, as libbpf-tools' log2l gives it; 0 is in slot 0.

    The name is only a hint, so where slots are a map's keys, ask for them to be shown.
    """
    if not isinstance(counts, list | tuple):
        return None
    if name != "slots" and _HISTOGRAM_WORDS.isdisjoint(words_of(name)):
        return None
    if len(counts) > _MOST_BUCKETS or not all(type(n) is int and n >= 0 for n in counts):
        return None
    return log2_bars(dict(enumerate(counts)), with_slots=with_slots)


def log2_bars(counts: Mapping[int, int], *, with_slots: bool = False) -> list[tuple[str, int]]:
    used = [slot for slot, count in counts.items() if count and slot < _MOST_BUCKETS]
    slots = range(min(used), max(used) + 1) if used else ()
    labels = [f"{1 << n if n else 0} .. {(2 << n) - 1}" for n in slots]
    if with_slots and used:
        width = len(labels[-1])
        labels = [f"[{n}]  {label:>{width}}" for n, label in zip(slots, labels, strict=True)]
    return [(label, counts.get(n, 0)) for n, label in zip(slots, labels, strict=True)]


def is_stack_id(name: str) -> bool:
    words = words_of(name)
    return any(map(_STACK_WORD.fullmatch, words)) and words[-1] not in _NOT_STACK_IDS
