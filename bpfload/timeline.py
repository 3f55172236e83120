"""Timelines in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

_START = b'[{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "bpfload"}}'


class Writable(Protocol):
    def write(self, data: bytes, /) -> int: ...
    def flush(self) -> None: ...


@contextmanager
def timeline_in(file: Writable) -> Iterator[None]:
    """Write what surrounds the events. Each of those starts with a comma."""
    file.write(_START)
    try:
        yield
    finally:
        file.write(b"\n]\n")


def encoded(events: Iterable[Mapping[str, object]]) -> bytes:
    """Give events as the tracer's formatter does."""
    import json

    return "".join(f",\n{json.dumps(event)}" for event in events).encode()
