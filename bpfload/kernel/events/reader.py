"""Typed events from one buffer."""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from bpfload.errors import BpfWarning, FormatError, UsageError, suggest
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.types import Type
from bpfload.kernel.events import waiting
from bpfload.kernel.events.buffers import PerfBuffer, RingBuffer
from bpfload.kernel.runtime.maps import Map
from bpfload.lang import codec, decoding
from bpfload.lang.btf_types import from_btf
from bpfload.lang.types import SourceType
from bpfload.planner.plan import Plan

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FASTEST_PRODUCER = 400e6  # bytes a second
_LONGEST_NAP = 0.005


class Reader:
    """Iterating waits for events, and ends once the session's processes have and none is left."""

    def __init__(
        self,
        name: str,
        buffer: RingBuffer | PerfBuffer,
        lifetime: waiting.Lifespan,
        type_: Type | None,
        *,
        convert: Callable[[bytes], Any] | None = None,
        size: int | None = None,
    ) -> None:
        self.name, self.type, self.closed = name, from_btf(type_) if type_ else None, False
        self._buffer, self._lifetime = buffer, lifetime
        self._convert = convert or partial(codec.decode, None)
        self._sent_size = size
        self._exact_size = size if buffer.padding else None  # what the programs send
        self._size = type_.size if type_ else 0
        self._sizes = _plausible_sizes(self.type, buffer.padding)
        self._unread: Iterator[Any] = iter(())
        self.nap = _nap_of(buffer)

    def fileno(self) -> int:
        """Readable when events wait. Then call `read` until it gives none."""
        return self._buffer.fileno()

    @property
    def lost(self) -> int:
        """How many events have found no room in the buffer."""
        return self._buffer.lost

    def read_ahead(self) -> None:
        """Let a thread keep room in a ring buffer, so that events wait in memory during a burst."""
        if isinstance(self._buffer, RingBuffer) and not self.closed:
            self.nap = _nap_of(self._buffer) / 2  # a reader that lags has its records copied twice
            self._buffer.read_ahead(self._sent_size or self._size, self.nap)

    def pending(self) -> int:
        """How many bytes wait in the buffer."""
        with self._reading():
            return 0 if self.closed else sum(ring.pending() for ring in self._buffer.rings)

    def read(self) -> list[Any]:
        """The next batch of events, without waiting. It is empty if there are none."""
        return list(self._unread) or list(self._decode(self._take()))

    def read_array(self) -> NDArray[Any]:
        """As `read`, but a NumPy array with a field for each member."""
        from bpfload.kernel.events import arrays

        if not self.type or not self._size:
            raise UsageError(f"the events of {self.name!r} have no type", remedy='type="struct x"')
        dtype = arrays.dtype(self.type)
        with self._reading():
            return arrays.view(b"" if self.closed else self._buffer.take_packed(self._size), dtype)

    def batches(self, duration: float | None = None) -> Iterator[list[Any]]:
        return (batch for _, batch in waiting.stream([self], Reader.read, self._lifetime, duration))

    def arrays(self, duration: float | None = None) -> Iterator[NDArray[Any]]:
        stream = waiting.stream([self], Reader.read_array, self._lifetime, duration)
        return (array for _, array in stream)

    def __iter__(self) -> Iterator[Any]:
        stream = waiting.stream([self], Reader._take, self._lifetime)
        batches = (self._remember(self._decode(items)) for _, items in stream)
        return chain(self._unread, chain.from_iterable(batches))

    def __next__(self) -> Any:
        for event in self._unread:
            return event
        return next(iter(self))

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for batch in waiting.stream_async(self, Reader.read, self._lifetime):
            for event in self._remember(batch):
                yield event

    def close(self) -> None:
        self.closed = True
        self._buffer.close()

    def __repr__(self) -> str:
        return f"<reader of {self.name!r}: {self.type or 'untyped'}>"

    def _take(self) -> list[bytes]:
        with self._reading():
            return [] if self.closed else self._buffer.take(self._size)

    def _decode(self, items: list[bytes]) -> Iterable[Any]:
        if self.type:
            return decoding.decode_each(self.type, items)
        if self._exact_size is not None:
            items = [item[: self._exact_size] for item in items]
        return items if self._convert is bytes else map(self._convert, items)

    def _remember(self, batch: Iterable[Any]) -> Iterator[Any]:
        """A loop that breaks off leaves the rest of its batch for the next."""
        self._unread = iter(batch)
        return self._unread

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            what, remedy = f"cannot read events from {self.name!r}", "one reader for each buffer"
            raise FormatError(what, str(error), remedy) from None
        for ring in self._buffer.rings if self._sizes else ():
            odd = [size for size in (ring.shortest, ring.longest) if size not in self._sizes]
            if odd and ring.longest and self._sizes:
                self._sizes = range(0)
                message = f"{self.name!r} has an event of {odd[0]} bytes, but {self.type} has"
                warnings.warn(f"{message} {self._size}: is that its type?", BpfWarning, 4)


def chosen_buffer(name: str | Map | None, names: Sequence[str], maps: Mapping[str, Map]) -> Map:
    """`names` are those of an object's buffers. If it has one, that needs no name."""
    if isinstance(name, Map):
        if name.spec.type not in (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY):
            raise UsageError(f"{name.name!r} is not a ring or perf buffer")
        return name
    if name is None and len(names) == 1:
        name = names[0]
    if not names:
        raise UsageError("the object has no ring or perf buffer")
    if name is None or name not in names:
        what = "say which buffer" if name is None else f"{name!r} is not a ring or perf buffer"
        raise UsageError(what, remedy=suggest(name or "", names))
    return maps[name]


def open_reader(
    plan: Plan, source: Map, type_: Any, pages: int | None, life: waiting.Lifespan
) -> Reader:
    """`Session.events` says what `type_` and `pages` may be."""
    from bpfload.kernel.events import inference

    sizes = inference.sent_sizes(plan)
    if isinstance(type_, str):
        from bpfload.lang.named_types import named_type

        type_ = named_type(plan.spec.btf, type_)
    elif type_ is None:
        type_ = inference.inferred(plan.spec, source.name, sizes)
    sent = sizes.get(source.name, set())
    convert = None if type_ is None or isinstance(type_, Type) else converter(type_)
    return Reader(
        source.name,
        RingBuffer(source) if source.spec.type == MapType.RINGBUF else PerfBuffer(source, pages),
        life,
        type_ if isinstance(type_, Type) else None,
        convert=convert,
        size=next(iter(sent)) if len(sent) == 1 else None,
    )


def converter(cls: Any) -> Callable[[bytes], Any]:
    """From an event's bytes to an instance of `cls`, which is `bytes` or a ctypes class."""
    if cls is bytes:
        return bytes
    if not hasattr(cls, "from_buffer_copy"):
        remedy = 'a name such as "struct event", a ctypes.Structure, or bytes'
        raise UsageError(f"{cls!r} cannot be the type of events", remedy=remedy)
    size = ctypes.sizeof(cls)
    return lambda data: cls.from_buffer_copy(data.ljust(size, b"\0"))


def _nap_of(buffer: RingBuffer | PerfBuffer) -> float:
    """How long a buffer can be left alone."""
    return min(buffer.size / _FASTEST_PRODUCER, _LONGEST_NAP)


def _plausible_sizes(type_: SourceType | None, padding: int) -> range:
    """Programs often send only the used part of a final array."""
    if type_ is None:
        return range(0)
    decoding.decoder(type_)  # refuses types that contain themselves
    start, last = 0, type_
    while last.members:
        member = last.members[-1]
        start, last = start + decoding.start_of(member), member.type
    if last.is_flexible:
        return range(start, sys.maxsize)
    least = start if last.kind == "array" else min(start + last.size, type_.size)
    return range(least, type_.size + padding + 1)
