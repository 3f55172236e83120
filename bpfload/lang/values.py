"""The Python values that stand for C structs, enums and byte arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar


class Record(Mapping[str, Any]):
    """A struct or union. Read a member as `record.name` or `record["name"]`.

    It holds only the bytes, and decodes a member when asked. Each C type has its own subclass.
    """

    __slots__ = ("_data",)  # native/record.c relies on this being the only slot
    _readers: ClassVar[dict[str, Callable[[bytes], Any]]] = {}

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __getitem__(self, name: str) -> Any:
        return self._readers[name](self._data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __bytes__(self) -> bytes:
        return self._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Record):
            return self._data == other._data and list(self) == list(other)
        return isinstance(other, Mapping) and {name: self[name] for name in self} == other

    def __repr__(self) -> str:
        members = ", ".join(f"{name}={self[name]!r}" for name in self)
        return f"{type(self).__name__}({members})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Enumerator(int):
    """A number that also has a name."""

    name: str

    def __new__(cls, value: int, name: str = "") -> Enumerator:
        self = super().__new__(cls, value)
        self.name = name
        return self

    def __repr__(self) -> str:
        return self.name


class Octets(bytes):
    """An array of `unsigned char`: bytes in Python, and a list of numbers in JSON."""

    __slots__ = ()
