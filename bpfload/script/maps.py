"""A script's maps. Each is an ordinary mapping, also while its entries lie in the kernel."""

from __future__ import annotations

import itertools
import threading
from abc import abstractmethod
from collections.abc import (
    Callable,
    ItemsView,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from typing import TYPE_CHECKING, Any, Protocol, overload

from bpfload import histogram
from bpfload.distribution import Distribution
from bpfload.errors import UsageError
from bpfload.text import printable

if TYPE_CHECKING:
    from typing_extensions import Self, TypeVar

    K = TypeVar("K", default=Any)
    V = TypeVar("V", default=Any)
else:
    from typing import TypeVar

    K, V = TypeVar("K"), TypeVar("V")

T = TypeVar("T")
DEFAULT_SIZE, MAX_SIZE = 16384, 1 << 24
LOCK = threading.RLock()  # Reading a map brings it up to date, so even readers need this.
_ALL_KEYS = object()
_numbers = itertools.count()


class RawMap(Protocol):
    """A map of the kernel or the interpreter, whose entries are bytes."""

    def lookup(self, key: bytes) -> bytes | None: ...
    def update(self, key: bytes, value: bytes) -> object: ...
    def delete(self, key: bytes) -> bool: ...
    def batches(self, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """Give all entries, as runs of joined keys and joined values."""


class Feed(Protocol):
    """Brings a map what handlers have added, where they only ever add."""

    def collect(self, *, for_known_key: bool = False) -> None: ...
    def turn(self) -> None:
        """Let later additions start rows of their own, so that the present ones can be freed."""


class LiveMapping(MutableMapping[Any, Any]):
    """Entries that lie in the kernel."""

    @abstractmethod
    def take_all(self) -> dict[Any, Any]:
        """Remove each entry in the step that reads it."""


class ScriptMap(MutableMapping[K, V]):
    """What all the maps share. `size` is how many entries surely find room in the kernel."""

    def __init__(self, *, size: int = DEFAULT_SIZE) -> None:
        if not isinstance(size, int) or not 0 < size <= MAX_SIZE:
            raise UsageError(f"a map's size cannot be {size!r}", remedy=f"1 to {MAX_SIZE}")
        self.size, self._number = size, next(_numbers)
        self._entries: MutableMapping[Any, Any] = {}
        self._feed: Feed | None = None

    def __getitem__(self, key: K) -> V:
        with LOCK:
            found: V = self._now(key)[key]
        return found

    def __contains__(self, key: object) -> bool:
        with LOCK:
            return key in self._now(key)

    def __setitem__(self, key: K, value: V) -> None:
        with LOCK:
            self._collect(key)
            self._entries[key] = value

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[K]:
        with LOCK:
            return iter(list(self._now()))

    def __len__(self) -> int:
        with LOCK:
            return len(self._now())

    @overload
    def get(self, key: K, /) -> V | None: ...
    @overload
    def get(self, key: K, default: V, /) -> V: ...
    @overload
    def get(self, key: K, default: T, /) -> V | T: ...
    def get(self, key: K, default: Any = None) -> Any:
        with LOCK:
            return self._now(key).get(key, default)

    def setdefault(self, key: K, default: Any = None) -> Any:
        with LOCK:
            self._collect(key)
            return self._entries.setdefault(key, default)

    @overload
    def pop(self, key: K, /) -> V: ...
    @overload
    def pop(self, key: K, default: V, /) -> V: ...
    @overload
    def pop(self, key: K, default: T, /) -> V | T: ...
    def pop(self, key: K, *default: Any) -> Any:
        with LOCK:
            if self._feed:
                self._feed.turn()
            self._collect(key)
            return self._entries.pop(key, *default)

    def items(self) -> ItemsView[K, V]:
        """Give the entries of one moment, as handlers may remove a key at any time."""
        with LOCK:
            return dict(self._now().items()).items()

    def values(self) -> ValuesView[V]:
        return dict(self.items()).values()

    def clear(self) -> None:
        self.drain()

    def drain(self) -> Self:
        """Remove every entry, and give a map that has them. No addition is lost in between."""
        taken = self._empty()
        with LOCK:
            if self._feed:
                self._feed.turn()
            self._collect()
            self._hand_over(taken)
        return taken

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.items())!r})"

    def _now(self, key: object = _ALL_KEYS) -> Mapping[Any, Any]:
        """Give the entries, for a caller that holds the lock and perhaps wants only one."""
        self._collect(key)
        return self._entries

    def _collect(self, key: object = _ALL_KEYS) -> None:
        if self._feed:
            self._feed.collect(for_known_key=key in self._entries)

    def _empty(self) -> Self:
        return type(self)(size=self.size)

    def _hand_over(self, taker: Self) -> None:
        if isinstance(self._entries, LiveMapping):
            taker._entries = self._entries.take_all()
        else:
            taker._entries, self._entries = self._entries, {}


class Hash(ScriptMap[K, V]):
    """A dict. Handlers can use `[]`, `in`, `del`, `get`, `pop`, `setdefault`, and `+=` atomically.

    Its types are inferred from the handlers and its first entries, or given: `Hash[int, str]()`.
    """

    def __init__(self, entries: Mapping[K, V] | None = None, *, size: int = DEFAULT_SIZE) -> None:
        super().__init__(size=size)
        self._entries.update(entries or {})


class Counter(ScriptMap[K, int]):
    """A dict of numbers in which a missing key counts as 0. `+=` and `-=` are atomic."""

    def __getitem__(self, key: K) -> int:
        count: int = self.get(key, 0)
        return count

    def __delitem__(self, key: K) -> None:
        self.pop(key, None)

    def most_common(self, n: int | None = None) -> list[tuple[K, int]]:
        return sorted(self.items(), key=lambda entry: -entry[1])[:n]

    def total(self) -> int:
        return sum(self.values())


class Series(ScriptMap[Any, Any]):
    """Values that are added one by one: to the map itself, or to `map[key]`, which is its like."""

    _takes_keys = True  # until it is known that handlers add to the map itself

    def add(self, value: int) -> None:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        with LOCK:
            if key in (known := self._now(key)):
                return known[key]
            if self._takes_keys and not self._has_own_values():
                return self._part(key)
            return self._summary()[key]

    @property
    def is_keyed(self) -> bool:
        with LOCK:
            self._collect()
            return any(part._has_own_values() for part in self._entries.values())

    def _part(self, key: Any) -> Self:
        if key not in self._entries:
            self._entries[key] = self._empty()
            self._entries[key]._takes_keys = False
        part: Self = self._entries[key]
        return part

    def _now(self, key: object = _ALL_KEYS) -> Mapping[Any, Any]:
        self._collect(key)
        if key in self._entries and self._entries[key]._has_own_values():
            return self._entries
        parts = {key: part for key, part in self._entries.items() if part._has_own_values()}
        return parts or (self._summary() if self._has_own_values() else {})

    def _hand_over(self, taker: Self) -> None:
        super()._hand_over(taker)
        taker._takes_keys = self._takes_keys

    def _has_own_values(self) -> bool:
        raise NotImplementedError

    def _summary(self) -> Mapping[Any, Any]:
        raise NotImplementedError


class Histogram(Series):
    """Counts values by powers of two, or in buckets of width `step`. `str` draws the bars.

    It maps each bucket's (lowest, highest) value to its count; or each key to a Histogram.
    With `durations`, the values are nanoseconds, and the bars are labelled with units of time.
    """

    def __init__(
        self, *, step: int | None = None, durations: bool = False, size: int = DEFAULT_SIZE
    ) -> None:
        super().__init__(size=size)
        if step is not None and not (isinstance(step, int) and 0 < step < 1 << 63):
            raise UsageError(f"a histogram's step cannot be {step!r}", remedy="a number above 0")
        self.step, self.durations = step, durations
        self._counts: dict[int, int] = {}  # by the bucket's index
        self._sum = 0  # of what handlers have added, if they keep one

    def add(self, value: int) -> None:
        index = value // self.step if self.step else histogram.signed_bit_length(value)
        with LOCK:
            self._add_to_bucket(index)

    @property
    def bars(self) -> histogram.BucketCounts:
        """All its values, under whichever key."""
        scale = histogram.by_step(self.step) if self.step else histogram.by_bit_length
        with LOCK:
            self._collect()
            bars = histogram.BucketCounts(scale, self._counts, is_duration=self.durations)
            for part in self._entries.values():
                bars.merge(part.bars)
        return bars

    def __str__(self) -> str:
        if self.is_keyed:
            return "\n\n".join(f"{_title(key)}:\n{part}" for key, part in self.items())
        return str(self.bars)

    def _repr_html_(self) -> str:
        parts = self.items() if self.is_keyed else [("", self)]
        return "".join(f"<div>{part.bars.svg(_title(key))}</div>" for key, part in parts)

    def _has_own_values(self) -> bool:
        return bool(self._counts)

    def _add_to_bucket(self, index: int, count: int = 1) -> None:
        self._counts[index] = self._counts.get(index, 0) + count

    def _summary(self) -> Mapping[Any, Any]:
        return {(low, high): count for low, high, count in self.bars.buckets}

    def _empty(self) -> Self:
        return type(self)(step=self.step, durations=self.durations, size=self.size)

    def _hand_over(self, taker: Self) -> None:
        super()._hand_over(taker)
        taker._counts, self._counts = self._counts, {}
        taker._sum, self._sum = self._sum, 0


class Stats(Series):
    """The count, sum, extremes and percentiles of values. Percentiles are right within 2%.

    It maps count, sum, min, max, mean, p50, p90 and p99 to their values; or each key to a Stats.
    """

    def __init__(self, *, size: int = DEFAULT_SIZE) -> None:
        super().__init__(size=size)
        self._count, self._sum, self._distribution = 0, 0, Distribution()

    def add(self, value: int) -> None:
        with LOCK:
            self._count, self._sum = self._count + 1, self._sum + value
            self._distribution.add(value)

    @property
    def count(self) -> int:
        return self._whole()._count

    @property
    def sum(self) -> int:
        return self._whole()._sum

    @property
    def min(self) -> int | None:
        return self._whole()._distribution.least

    @property
    def max(self) -> int | None:
        return self._whole()._distribution.most

    @property
    def mean(self) -> float | None:
        whole = self._whole()
        return whole._sum / whole._count if whole._count else None

    def percentile(self, percent: float) -> int | None:
        return self._whole()._distribution.percentile(percent)

    def _whole(self) -> Stats:
        """All its values of this moment, under whichever key."""
        whole = Stats()
        with LOCK:
            self._collect()
            for part in (self, *self._entries.values()):
                whole._count, whole._sum = whole._count + part._count, whole._sum + part._sum
                whole._distribution.merge(part._distribution)
        return whole

    def _summary(self) -> Mapping[Any, Any]:
        whole = self._whole()
        figures = {name: getattr(whole, name) for name in ("count", "sum", "min", "max", "mean")}
        percentiles = {f"p{percent}": whole.percentile(percent) for percent in (50, 90, 99)}
        return figures | percentiles

    def _has_own_values(self) -> bool:
        return bool(self._count)

    def _hand_over(self, taker: Self) -> None:
        super()._hand_over(taker)
        taker._count, taker._sum, taker._distribution = self._count, self._sum, self._distribution
        self._count, self._sum, self._distribution = 0, 0, Distribution()


class Programs(dict[int, Callable[..., Any]]):
    """The handlers that `tail_call` can go to, by index. Their points start with !."""

    def __init__(
        self, handlers: Sequence[Callable[..., Any]] | Mapping[int, Callable[..., Any]] = ()
    ) -> None:
        super().__init__(handlers if isinstance(handlers, Mapping) else enumerate(handlers))


def _title(key: object) -> str:
    """Traced text must not reach a terminal as it is. A stack has a line for each frame."""
    return printable(str(key), keep="" if isinstance(key, str) else "\n")
