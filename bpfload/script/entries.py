"""Connects a script's maps to those of the kernel, or of the interpreter."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, ItemsView, Iterator
from contextlib import suppress
from typing import Any

from bpfload.asm.encoding import signed
from bpfload.errors import UsageError, within
from bpfload.lang import aggregation
from bpfload.script import encoding, shapes
from bpfload.script.compiler.inventory import MapUse, sizes_of
from bpfload.script.generations import GenerationEnd, Generations
from bpfload.script.maps import (
    LOCK,
    Counter,
    Histogram,
    LiveMapping,
    RawMap,
    ScriptMap,
    Series,
    Stats,
)
from bpfload.script.shapes import Group, Integer

_FEW_ROWS = 256  # so many are read anew for each look-up
_WORD = struct.Struct("=q")


def rows_of(raw: RawMap, use: MapUse, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
    key_size, value_size = sizes_of(use)
    for keys, values in raw.batches(delete=delete):
        for row in range(len(keys) // key_size):
            at_key, at_value = row * key_size, row * value_size
            yield keys[at_key : at_key + key_size], values[at_value : at_value + value_size]


class LiveEntries(LiveMapping):
    """The entries of a map that handlers read or assign to. Each operation asks the kernel.

    `remember` is told of each key and value that is stored, as those may hold stacks.
    """

    def __init__(
        self,
        raw: RawMap,
        use: MapUse,
        find_stack: encoding.StackFinder,
        remember: Callable[[object], None],
    ) -> None:
        self._raw, self._use, self._remember = raw, use, remember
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
        self._remember((key, value))
        self._raw.update(found.ljust(key_size, b"\0"), data.ljust(value_size, b"\0"))

    def __delitem__(self, key: Any) -> None:
        if (found := self._existing(key)) is None or not self._raw.delete(found):
            raise KeyError(key)

    def pop(self, key: Any, *default: Any) -> Any:
        """A handler may remove the key between the two steps."""
        try:
            value = self[key]
            del self[key]
        except KeyError:
            if not default:
                raise
            return default[0]
        return value

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.items())

    def __len__(self) -> int:
        return sum(1 for _ in rows_of(self._raw, self._use))

    def items(self) -> ItemsView[Any, Any]:
        return self._decoded(rows_of(self._raw, self._use)).items()

    def take_all(self) -> dict[Any, Any]:
        return self._decoded(rows_of(self._raw, self._use, delete=True))

    def _decoded(self, rows: Iterator[tuple[bytes, bytes]]) -> dict[Any, Any]:
        """Rows may be shown as one key, as two addresses in one function are."""
        entries, adds = dict[Any, Any](), isinstance(self._use.map, Counter)
        for key, value in ((self._key(key), self._value(value)) for key, value in rows):
            entries[key] = entries.get(key, 0) + value if adds else value
        return entries

    def _existing(self, key: Any) -> bytes | None:
        """A key that a format has turned into text, such as an IP address, must be searched for."""
        with suppress(UsageError):
            return encoding.encoded(self._use.key, key).ljust(sizes_of(self._use)[0], b"\0")
        rows = rows_of(self._raw, self._use) if _is_formatted(self._use.key) else ()
        return next((found for found, _ in rows if self._key(found) == key), None)


class AdditionFeed:
    """Adds to a map what its rows in the kernel have gained since they were last read.

    `moment` gives an object while a plain function runs, and during one moment the map holds still.

    The kernel has the rows of two generations at most: the present one, and the one before it.
    """

    def __init__(
        self,
        raw: RawMap,
        use: MapUse,
        target: ScriptMap[Any, Any],
        find_stack: encoding.StackFinder,
        generations: Generations,
        moment: Callable[[], object],
    ) -> None:
        self._raw, self._use, self._target = raw, use, target
        self._generations, self._moment, self._collected = generations, moment, object()
        self._key = encoding.reader(use.key, 0, find_stack)
        self._seen: dict[bytes, bytes] = {}
        self._generation = 0
        self._old: GenerationEnd | None = None  # while the one before has rows
        self._fresh_until = 0.0
        self.has_turned = self._owes_turn = False
        # A pinned map may have the rows of an earlier session.
        if last := max((self._generation_of(key) for key, _ in rows_of(raw, use)), default=0):
            self._generation = last
            generations.start(use, last)
        if isinstance(target, Series):
            target._takes_keys = use.key != Group(())
        shown = use.value.shown if isinstance(use.value, Integer) else None
        self.has_durations = bool(shown and shown.is_duration)
        if isinstance(target, Histogram) and self.has_durations:
            target.durations = True
        self._copies: list[ScriptMap[Any, Any]] = []

    def gains(self) -> ScriptMap[Any, Any]:
        """Give a map that gets every addition too, whatever the script does with its own."""
        self._copies.append(self._target._empty())
        return self._copies[-1]

    def turn(self) -> None:
        """Start the next generation. While the one before has rows, that is only noted as owed."""
        with LOCK:
            if self._is_old_over():
                self.collect()
            self.has_turned, self._owes_turn = True, self._old is not None
            if not self._owes_turn:
                self._generation += 1
                self._old = self._generations.start(self._use, self._generation)

    def collect(self, *, for_known_key: bool = False) -> None:
        """Read all rows. Look-ups in a large map share a reading, for as long again as it took."""
        with LOCK:
            moment, is_fresh = self._moment(), time.monotonic() < self._fresh_until
            is_known = moment is self._collected or (for_known_key and is_fresh)
            self._collected = moment or object()
            if is_known:
                return
            frees, start = self._is_old_over(), time.monotonic()
            self._read(self._generation if frees else 0)
            self._old = None if frees else self._old
            self._fresh_until = 2 * time.monotonic() - start if len(self._seen) > _FEW_ROWS else 0

    def expire(self) -> None:
        """Have the next look-up read the rows anew."""
        self._fresh_until = 0

    def close(self) -> None:
        """The handlers have stopped. A pinned map must not keep what has been drained."""
        self._read(self._generation + self._owes_turn)

    def _is_old_over(self) -> bool:
        return self._old is not None and self._generations.is_final(self._old)

    def _read(self, first_kept: int) -> None:
        """Account for every row, and delete those of the generations before `first_kept`."""
        for key, row in rows_of(self._raw, self._use):
            if row != (old := self._seen.get(key)):
                for target in (*self._copies, self._target):
                    self._seen[key] = self._add(target, self._widened(key), row, old)
            if first_kept and self._generation_of(key) < first_kept:
                self._raw.delete(key)
                del self._seen[key]

    def _widened(self, key: bytes) -> bytes:
        """Give a short key and its generation a word each."""
        code = self._use.short_key
        return struct.pack("=qq", *struct.unpack(f"={code}I", key)) if code else key

    def _generation_of(self, key: bytes) -> int:
        number: int = _WORD.unpack(self._widened(key)[-8:])[0]
        return number

    def _add(self, target: ScriptMap[Any, Any], key: bytes, row: bytes, old: bytes | None) -> bytes:
        """Give the row as it has now been accounted for."""
        own_key, old = self._key(key), old or bytes(len(row))
        gained = signed(_WORD.unpack_from(row)[0] - _WORD.unpack_from(old)[0], 64)
        if isinstance(target, Counter):
            target._entries[own_key] = target._entries.get(own_key, 0) + gained
            return row
        if not gained:
            return old  # its count comes last, so a handler is at work on it
        assert isinstance(target, Series) and isinstance(self._use.value, Integer)
        part = target if own_key == () else target._part(own_key)
        (bucket,) = _WORD.unpack(key[-16:-8])
        is_signed = self._use.value.low < 0
        if isinstance(part, Histogram):
            part._add_to_bucket(bucket if is_signed else bucket % (1 << 64), gained)
            if self._use.has_sum:
                now, then = (aggregation.ROWS["sum"].unpack(each)[1:] for each in (row, old))
                part._sum += aggregation.sum_in(now) - aggregation.sum_in(then)
        elif isinstance(part, Stats):
            now, then = (aggregation.ROWS["stats"].unpack(each)[1:] for each in (row, old))
            part._count += gained
            part._sum += aggregation.sum_in(now) - aggregation.sum_in(then)
            octaves = (aggregation.octave_in(each[2:], is_signed) for each in (now, then))
            part._distribution.add_gain(bucket, *octaves)
        return row


def _is_formatted(shape: shapes.Shape) -> bool:
    return any(
        (isinstance(part, Integer) and part.shown)
        or isinstance(part, shapes.Copied)
        or part == shapes.StackNumber(is_symbol=True)
        for part in shapes.parts_of(shape)
    )
