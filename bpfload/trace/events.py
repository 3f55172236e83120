"""What a Tracer gives to Python. The fields are those of the JSON rows."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bpfload.tuples import NamedTuple


class Syscall(NamedTuple):
    name: str
    pid: int
    tid: int
    comm: str
    time_ns: int
    duration_ns: int | None
    args: Mapping[str, Any]
    ret: int | None
    errno: str | None
    text: str
    paths: Mapping[str, str] = {}
    truncated: Sequence[str] = ()
    unreadable: Sequence[str] = ()
    augmented: Sequence[str] = ()
    result_lost: bool = False
    stack: Sequence[Mapping[str, Any]] = ()
    stack_complete: bool = False

    def __str__(self) -> str:
        return self.text


class Signal(NamedTuple):
    name: str
    pid: int
    tid: int
    comm: str
    time_ns: int
    code: int
    sender: int | None = None
    address: int | None = None


class Exit(NamedTuple):
    pid: int
    tid: int
    comm: str
    time_ns: int
    status: int | None
    signal: str | None


class Lost(NamedTuple):
    count: int  # type: ignore[assignment]


Event = Syscall | Signal | Exit | Lost
_CLASSES = {"syscall": Syscall, "signal": Signal, "exit": Exit, "lost": Lost}


def parse(rows: bytes) -> Iterator[Event]:
    """Rows in the formatter's Python style."""
    listed = b"[%b]" % rows.rstrip().replace(b"\n", b",")
    for row in json.loads(listed, object_hook=_buffer):
        yield _CLASSES[row.pop("kind")](**row)


def _buffer(fields: dict[str, Any]) -> object:
    return bytes.fromhex(fields[""]) if "" in fields else fields
