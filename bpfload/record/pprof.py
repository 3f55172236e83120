"""pprof's format: a gzipped profile.proto message, of which a few kinds of field are enough."""

from __future__ import annotations

import gzip
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from bpfload import text
from bpfload.errors import UnsupportedError
from bpfload.record.profile import Profile, ProfileFunction, ProfileStack, Total
from bpfload.record.views import by_event

T = TypeVar("T", bound=Hashable)

MOST_EVENTS = 1024
# The fields of the Profile message.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = 1, 2, 3, 4, 5, 6
_COMMENT, _DEFAULT_TYPE = 13, 14


class _Numbering(dict[T, int], Generic[T]):
    def __init__(self, first: int) -> None:
        self._first = first

    def __missing__(self, key: T) -> int:
        return self.setdefault(key, len(self) + self._first)


def encode(profile: Profile, totals: Mapping[ProfileStack, Total]) -> bytes:
    """Each sample has a count, and then a value for each event."""
    strings = _Numbering[str](0)
    strings[""] = 0
    functions = _Numbering[ProfileFunction](1)
    files = _Numbering[tuple[str | None, bytes | None]](1)
    if program := profile.main_program(totals):
        files[program] = 1  # the format reserves the first mapping for it
    locations = _Numbering[tuple[ProfileFunction, ...]](1)
    events = list(by_event(profile, totals))
    if len(events) > MOST_EVENTS:
        cause = f"each stack has a value for each of {len(events)} events"
        remedy = f"-e, for {MOST_EVENTS} at most"
        raise UnsupportedError("cannot write a profile for pprof", cause, remedy)

    parts = [_message(_SAMPLE_TYPE, _numbers(strings["samples"], strings["count"]))]
    for name in events:
        unit = "nanoseconds" if profile.event(name).counts_time else "count"
        parts.append(_message(_SAMPLE_TYPE, _numbers(strings[name], strings[unit])))
    for stack, total in totals.items():
        values = [total.samples, *(total.period if name == stack.event else 0 for name in events)]
        body = _packed(1, (locations[group] for group in _locations(stack))) + _packed(2, values)
        labels = {"comm": stack.comm, "reason": stack.reason, "waker": stack.waker}
        for key, value in labels.items():
            body += _message(3, _numbers(strings[key], strings[value])) if value else b""
        parts.append(_message(_SAMPLE, body))
    for group, number in locations.items():
        places = (_numbers(functions[f._replace(lineno=None)], f.lineno or 0) for f in group)
        lines = b"".join(_message(4, place) for place in places)
        file = files[group[-1].dso, group[-1].build_id]
        parts.append(_message(_LOCATION, _numbers(number, file) + lines))
    for function, number in functions.items():
        label = strings[function.symbol or function.label]
        source = strings[function.dso or ""] if function.language else 0
        parts.append(_message(_FUNCTION, _numbers(number, label, label, source)))
    for (dso, build_id), number in files.items():
        names = strings[dso or ""], strings[build_id.hex() if build_id else ""]
        # The last field, has_functions, keeps pprof from looking for the file itself.
        parts.append(_message(_MAPPING, _numbers(number, 0, 0, 0, *names, 1)))
    if events:
        parts.append(_varint(_DEFAULT_TYPE << 3) + _varint(strings[events[0]]))
    if comments := profile.shortcomings:
        parts.append(_packed(_COMMENT, [strings[comment] for comment in comments]))
    parts += [_message(_STRING, text.printable(string).encode()) for string in strings]
    return gzip.compress(b"".join(parts), mtime=0)


def _locations(stack: ProfileStack) -> Iterable[tuple[ProfileFunction, ...]]:
    """A location is a function together with those inlined into it."""
    start = 0
    for end, function in enumerate(stack.functions, 1):
        if not function.inlined:
            yield stack.functions[start:end]
            start = end


def _numbers(*values: int) -> bytes:
    """Integer fields, numbered from 1."""
    return b"".join(_varint(n << 3) + _varint(v) for n, v in enumerate(values, 1) if v)


def _packed(field: int, values: Iterable[int]) -> bytes:
    return _message(field, b"".join(map(_varint, values)))


def _message(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def _varint(value: int) -> bytes:
    value, out = min(value, 2**63 - 1), bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(out) + bytes([value])
