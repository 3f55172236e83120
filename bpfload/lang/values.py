"""The Python values that stand for a program's, where a plain one would not say enough."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar


class Packed:
    """Bytes whose parts are decoded when they are asked for. The extension makes these in bulk."""

    __slots__ = ("_data",)  # native/record.c relies on this being the only slot

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __bytes__(self) -> bytes:
        return self._data


class Record(Packed, Mapping[str, Any]):
    """A struct or union. Read a member as `record.name` or `record["name"]`.

    It holds only the bytes, and decodes a member when asked. Each C type has its own subclass.
    """

    __slots__ = ()
    _readers: ClassVar[dict[str, Callable[[bytes], Any]]] = {}

    def __getitem__(self, name: str) -> Any:
        return self._readers[name](self._data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __hash__(self) -> int:
        return hash(self._data)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Record):
            return self._data == other._data and list(self) == list(other)
        return isinstance(other, Mapping) and {name: self[name] for name in self} == other

    def __repr__(self) -> str:
        members = ", ".join(f"{name}={value!r}" for name, value in members_of(self))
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


class HexNumber(int):
    """A number that reads best in hex, such as an address."""

    __slots__ = ()


class Duration(int):
    """A number of nanoseconds, which text shows with a unit."""

    __slots__ = ()


class CodeAddress(HexNumber):
    """The address of a function. Only who knows its process can name it."""

    __slots__ = ()


class Labelled:
    """A value that text shows by its label, such as an IP address. JSON has the value itself."""

    __slots__ = ()
    _label: str | None  # private, so that it hides no member of a struct


class LabelledNumber(int, Labelled):
    def __new__(cls, value: int, label: str | None = None) -> LabelledNumber:
        self = super().__new__(cls, value)
        self._label = label
        return self


class LabelledOctets(Octets, Labelled):
    def __new__(cls, value: bytes, label: str | None = None) -> LabelledOctets:
        self = super().__new__(cls, value)
        self._label = label
        return self


class Identifier(str):
    """A name, such as a function's, which is shown without quotes."""

    __slots__ = ()


class Cut(str):
    """The start of a longer string."""

    __slots__ = ()


class CutBytes(bytes):
    """The first bytes of a value for which there was no room."""

    __slots__ = ()


class CutList(list[Any]):
    """The first items of a list that has `length` of them."""

    def __init__(self, items: Iterable[Any], length: int) -> None:
        super().__init__(items)
        self.length = length

    def __hash__(self) -> int:  # type: ignore[override]
        return self.length

    def __eq__(self, other: object) -> bool:
        return getattr(other, "length", None) == self.length and list(self) == list(other)  # type: ignore[call-overload]

    def __ne__(self, other: object) -> bool:
        return not self == other


class TupleItems(list[Any]):
    """A list that text shows in parentheses. It can be a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class Members(dict[str, Any]):
    """A struct whose members lead to contents elsewhere. Like a Record, it can be a key."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class CutMembers(Members):
    """The first members of a struct. With none, it stands for any value that found no room."""


class TypedValue(Members):
    """What a Go interface holds: the name of its `type`, and its `value`."""


class EnumVariant(Members):
    """A Rust enum's variant that has fields: they are under its name, which is the only key."""


def members_of(value: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """As `items()`, which a struct's member of that name would hide."""
    if isinstance(value, dict) or not isinstance(value, Record):
        return value.items()
    data = value._data
    return [(name, read(data)) for name, read in value._readers.items()]


def truncated(values: Mapping[str, object]) -> list[str]:
    """The names of the values of which there is only the start, or that hold such."""
    return [name for name, value in values.items() if is_cut(value)]


def is_cut(value: object) -> bool:
    if isinstance(value, (Cut, CutBytes, CutList, CutMembers)):
        return True
    if isinstance(value, dict):
        return any(map(is_cut, value.values()))
    return isinstance(value, (list, tuple)) and any(map(is_cut, value))
