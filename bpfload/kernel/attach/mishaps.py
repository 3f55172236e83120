"""Reads what has gone wrong at each line of a script, as its programs have counted it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.lang.decoding import numbers
from bpfload.objects.spec import MISHAPS, UNSENT_STOP, ObjectSpec


def take_mishaps(spec: ObjectSpec, files: Mapping[str, MapFile]) -> list[Gap]:
    """Start the counts anew, so that nothing is told twice. Detach first."""
    if not spec.mishaps:
        return []
    counts = files[MISHAPS].lookup(bytes(4)) or b""
    files[MISHAPS].update(bytes(4), bytes(len(counts)))
    return mishaps_in(spec, counts)


def mishaps_in(spec: ObjectSpec, counts: bytes) -> list[Gap]:
    pairs = sorted(zip(spec.mishaps, numbers("Q", counts), strict=False))
    return [
        Gap(kind, f"{file}:{line}: {_counted(count, message)}", count, {"file": file, "line": line})
        for (file, line, kind, message), count in pairs
        if count and kind != UNSENT_STOP
    ]


def asks_to_stop(spec: ObjectSpec, read_counts: Callable[[], bytes]) -> bool:
    """Say whether a handler has called `stop()` while the buffer had no room for that request."""
    places = [at for at, mishap in enumerate(spec.mishaps) if mishap.kind == UNSENT_STOP]
    return any(numbers("Q", read_counts())[at] for at in places)


def _counted(count: int, message: str) -> str:
    """A message starts with a noun in the plural."""
    things, _, rest = message.partition(" ")
    if count != 1:
        return f"{count} {message}"
    return f"1 {things[:-1]} " + (
        "was" + rest.removeprefix("were") if rest.startswith("were") else rest
    )
