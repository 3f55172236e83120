"""What the modules that `bpfload stubs` writes are built on. docs/reference/stubs.md is the manual.

Of the classes defined here, only TypedSession has instances. The others inform a type checker.
"""

from __future__ import annotations

from collections.abc import (
    AsyncIterator,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    ValuesView,
)
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, overload

from bpfload import api
from bpfload.formats.btf.types import Type
from bpfload.kernel.events.reader import Reader
from bpfload.kernel.runtime.arena import Arena
from bpfload.kernel.runtime.maps import BloomFilter, Map, QueueMap, StackTraceMap, Unlisted
from bpfload.kernel.runtime.nested import MapOfMaps, ProgramArray, RingMap, SocketTable
from bpfload.kernel.runtime.programs import Program
from bpfload.kernel.runtime.struct_ops import StructOpsMap
from bpfload.kernel.runtime.user_ring import UserRing
from bpfload.kernel.session import Session
from bpfload.kernel.tracee import Path

if TYPE_CHECKING:
    from builtins import type as Class

__all__ = [
    "Arena",
    "ByName",
    "Program",
    "ProgramArray",
    "RingMap",
    "SocketTable",
    "StackTraceMap",
    "StructOpsMap",
    "TypedBloomFilter",
    "TypedMap",
    "TypedMapOfMaps",
    "TypedQueue",
    "TypedReader",
    "TypedRecord",
    "TypedSession",
    "Unlisted",
    "UserRing",
]

# What reading gives, and what writing accepts.
Key = TypeVar("Key")
Value = TypeVar("Value")
KeyIn = TypeVar("KeyIn")
ValueIn = TypeVar("ValueIn")
_Default = TypeVar("_Default")
_Item_co = TypeVar("_Item_co", covariant=True)
_Self = TypeVar("_Self", bound="TypedSession")


class TypedRecord(Protocol):
    """A Record, less its readiness to have any attribute."""

    def __getitem__(self, name: str, /) -> Any: ...
    def __bytes__(self) -> bytes: ...
    def __iter__(self) -> Iterator[str]: ...
    def keys(self) -> KeysView[str]: ...


class ByName(Protocol[_Item_co]):
    """A session's maps, variables or programs. Each subclass lists its names in `__getitem__`."""

    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...
    def __contains__(self, name: object, /) -> bool: ...
    def get(self, name: str, /) -> _Item_co | None: ...
    def keys(self) -> KeysView[str]: ...
    def values(self) -> ValuesView[_Item_co]: ...
    def items(self) -> ItemsView[str, _Item_co]: ...


class TypedMap(Map, Generic[Key, Value, KeyIn, ValueIn]):
    if TYPE_CHECKING:

        def __getitem__(self, key: KeyIn) -> Value: ...
        def __setitem__(self, key: KeyIn, value: ValueIn) -> None: ...
        def __delitem__(self, key: KeyIn) -> None: ...
        def __iter__(self) -> Iterator[Key]: ...
        @overload
        def get(self, key: KeyIn, /) -> Value | None: ...
        @overload
        def get(self, key: KeyIn, /, default: _Default) -> Value | _Default: ...
        def get(self, key: Any, /, default: Any = None) -> Any: ...
        def pop(self, key: KeyIn, default: Any = ...) -> Value | Any: ...
        def keys(self) -> KeysView[Key]: ...
        def values(self) -> ValuesView[Value]: ...
        def items(self) -> ItemsView[Key, Value]: ...
        def nonzero_items(self) -> Iterator[tuple[Key, Value]]: ...
        def drain(self) -> list[tuple[Key, Value]]: ...
        def insert(self, key: KeyIn, value: ValueIn) -> bool: ...
        def update(  # type: ignore[override]
            self,
            entries: Mapping[Any, ValueIn] | Iterable[tuple[KeyIn, ValueIn]] = (),
            /,
            **more: ValueIn,
        ) -> None: ...


class TypedMapOfMaps(TypedMap[Key, Value, KeyIn, Map], MapOfMaps):
    if TYPE_CHECKING:

        def create(self, key: KeyIn) -> Value: ...  # type: ignore[override]


class TypedQueue(QueueMap, Generic[Value, ValueIn]):
    if TYPE_CHECKING:

        def push(self, value: ValueIn) -> None: ...
        def pop(self) -> Value: ...  # type: ignore[override]
        def peek(self) -> Value: ...
        def drain(self) -> list[Value]: ...  # type: ignore[override]


class TypedBloomFilter(BloomFilter, Generic[ValueIn]):
    if TYPE_CHECKING:

        def add(self, value: ValueIn) -> None: ...


class TypedReader(Reader, Generic[Value]):
    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Value]: ...
        def __next__(self) -> Value: ...
        def __aiter__(self) -> AsyncIterator[Value]: ...
        def read(self) -> list[Value]: ...
        def batches(self, duration: float | None = None) -> Iterator[list[Value]]: ...


class TypedSession(Session):
    """A session whose buffers have the events' types that its stubs promise."""

    event_types: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def load(
        cls: Class[_Self],
        source: api.Source,
        *,
        cgroup: Path | None = None,
        pin: Path | None = None,
        partial: bool = False,
        **options: Any,
    ) -> _Self:
        """As `bpfload.load`."""
        planned = api.plan(source, cgroup=cgroup, **options)
        api.warn_of(planned)
        return cls(planned, cgroup=cgroup, pin=pin, partial=partial)

    def events(
        self,
        name: str | Map | None = None,
        type: str | Type | Class[Any] | None = None,
        *,
        pages: int | None = None,
    ) -> Reader:
        self._check_open()
        promised = self.event_types.get(self._buffer(name).name)
        return super().events(name, promised if type is None else type, pages=pages)
