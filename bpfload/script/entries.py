"""Connects a script's maps to those of the kernel, or of the interpreter."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable, ItemsView, Iterator, MutableMapping
from contextlib import suppress
from typing import Any

from bpfload.errors import UsageError, within
from bpfload.lang import aggregation
from bpfload.script import encoding, shapes
from bpfload.script.compiler.inventory import MapUse, sizes_of
from bpfload.script.maps import Counter, Histogram, RawMap, ScriptMap, Series, Stats
from bpfload.script.shapes import Group, Integer

# A handler that has found a row adds to it at once. Only after so long is an old row deleted.
_GRACE_SECONDS = 0.1
_WORD = struct.Struct("=q")


def rows_of(raw: RawMap, use: MapUse) -> Iterator[tuple[bytes, bytes]]:
    key_size, value_size = sizes_of(use)
    for keys, values in raw.batches():
        for row in range(len(keys) // key_size):
            at_key, at_value = row * key_size, row * value_size
            yield keys[at_key : at_key + key_size], values[at_value : at_value + value_size]


class LiveEntries(MutableMapping[Any, Any]):
    """The entries of a map that handlers read or assign to. Each operation asks the kernel."""

    def __init__(self, raw: RawMap, use: MapUse, find_stack: encoding.StackFinder) -> None:
        self._raw, self._use = raw, use
        self._key, self._value = (encoding.reader(s, 0, find_stack) for s in (use.key, use.value))

    def __getitem__(self, key: Any) -> Any:
        if (found := self._existing(key)) is None or (value := self._raw.lookup(found)) is None:
            raise KeyError(key)
        return self._value(value)

    def __setitem__(self, key: Any, value: Any) -> None:
        use, (key_size, value_size) = self._use, sizes_of(self._use)
        with within(f"key of map {use.name}"):
            found = self._existing(key) or encoding.encoded(use.key, key)
        with within(f"value of map {use.name}"):
            data = encoding.encoded(use.value, value)
        self._raw.update(found.ljust(key_size, b"\0"), data.ljust(value_size, b"\0"))

    def __delitem__(self, key: Any) -> None:
        if (found := self._existing(key)) is None or not self._raw.delete(found):
            raise KeyError(key)

    def __iter__(self) -> Iterator[Any]:
        return (self._key(key) for key, _ in rows_of(self._raw, self._use))

    def __len__(self) -> int:
        return sum(1 for _ in rows_of(self._raw, self._use))

    def items(self) -> ItemsView[Any, Any]:
        return {self._key(k): self._value(v) for k, v in rows_of(self._raw, self._use)}.items()

    def _existing(self, key: Any) -> bytes | None:
        """A key that a format has turned into text, such as an IP address, must be searched for."""
        with suppress(UsageError):
            return encoding.encoded(self._use.key, key).ljust(sizes_of(self._use)[0], b"\0")
        rows = rows_of(self._raw, self._use) if _is_formatted(self._use.key) else ()
        return next((found for found, _ in rows if self._key(found) == key), None)


class AdditionFeed:
    """Adds to a map what its rows in the kernel have gained since they were last read.

    `set_generation` tells the handlers which generation to add to. `moment` gives an object while
    a plain function runs, and during one such moment the map holds still.
    """

    def __init__(
        self,
        raw: RawMap,
        use: MapUse,
        target: ScriptMap[Any, Any],
        find_stack: encoding.StackFinder,
        set_generation: Callable[[int], None],
        moment: Callable[[], object],
    ) -> None:
        self._raw, self._use, self._target = raw, use, target
        self._set_generation, self._moment, self._collected = set_generation, moment, object()
        self._key, self._lock = encoding.reader(use.key, 0, find_stack), threading.RLock()
        self._seen: dict[bytes, bytes] = {}
        self._generation, self._ends = 0, dict[int, float]()
        shown = use.value.shown if isinstance(use.value, Integer) else None
        if isinstance(target, Histogram) and shown and shown.is_duration:
            target.durations = True

    def turn(self) -> None:
        with self._lock:
            self._set_generation(self._generation + 1)
            self._ends[self._generation] = time.monotonic()
            self._generation += 1

    def collect(self) -> None:
        with self._lock:
            if (moment := self._moment()) is self._collected:
                return
            self._collected, before = moment or object(), time.monotonic() - _GRACE_SECONDS
            over = {number for number, end in self._ends.items() if end < before}
            for key, row in rows_of(self._raw, self._use):
                if row != (old := self._seen.get(key)):
                    self._seen[key] = self._add(key, row, old)
                if _WORD.unpack(key[-8:])[0] in over:
                    self._raw.delete(key)
                    del self._seen[key]
            self._ends = {number: end for number, end in self._ends.items() if number not in over}

    def _add(self, key: bytes, row: bytes, old: bytes | None) -> bytes:
        """Give the row as it has now been accounted for."""
        target, own_key, old = self._target, self._key(key), old or bytes(len(row))
        gained = (_WORD.unpack_from(row)[0] - _WORD.unpack_from(old)[0] + (1 << 63)) % (1 << 64) - (
            1 << 63
        )
        if isinstance(target, Counter):
            target._entries[own_key] = target._entries.get(own_key, 0) + gained
            return row
        if not gained:
            return old  # its count comes last, so a handler is at work on it
        assert isinstance(target, Series) and isinstance(self._use.value, Integer)
        part, (bucket,) = (
            target if own_key == () else target._part(own_key),
            _WORD.unpack(key[-16:-8]),
        )
        is_signed = self._use.value.low < 0
        if isinstance(part, Histogram):
            part._add_to_bucket(bucket if is_signed else bucket % (1 << 64), gained)
        elif isinstance(part, Stats):
            now, then = (aggregation.ROWS["stats"].unpack(each)[1:] for each in (row, old))
            part._count += gained
            part._sum += aggregation.sum_in(now) - aggregation.sum_in(then)
            octaves = (aggregation.octave_in(each[2:], is_signed) for each in (now, then))
            part._distribution.add_gain(bucket, *octaves)
        return row


def _is_formatted(shape: shapes.Shape) -> bool:
    if isinstance(shape, Group):
        return any(map(_is_formatted, shape.items))
    if isinstance(shape, Integer):
        return bool(shape.shown)
    return isinstance(shape, shapes.Copied) or shape == shapes.StackNumber(is_symbol=True)
