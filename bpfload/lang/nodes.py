"""Makes named tuples fit to be the nodes of a tree. Dataclasses would take 20 ms more to import."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from bpfload import tuples

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform

    @dataclass_transform(frozen_default=True)
    class Fields:
        """A NamedTuple, hidden from mypy, which takes minutes over a union of nested tuples."""

        def __iter__(self) -> Iterator[Any]: ...
        def _replace(self, **changes: Any) -> Self: ...

else:
    Fields = tuples.NamedTuple


def node(cls: type[T]) -> type[T]:
    """Let instances equal only those of their own class, wherever in a text they stood."""
    fields: Any = cls

    def is_equal(self: Any, other: Any) -> bool:
        return type(other) is type(self) and tuple.__eq__(self, other)

    def is_equal_but_for_span(self: Any, other: Any) -> bool:
        return type(other) is type(self) and bool(self[:-1] == other[:-1])

    has_span = fields._fields[-1:] == ("span",)
    equals = is_equal_but_for_span if has_span else is_equal
    fields.__eq__, fields.__ne__ = equals, lambda self, other: not equals(self, other)
    fields.__hash__ = (lambda self: hash(self[:-1])) if has_span else tuple.__hash__
    return cls


def walk(tree: Any) -> Iterator[Any]:
    """Yield a node and all the nodes in it, each before its parts, from left to right."""
    pending = [tree]
    while pending:
        part = pending.pop()
        if type(part) is not tuple:
            yield part
        if isinstance(part, tuple):
            pending += [inner for inner in reversed(part) if isinstance(inner, tuple)]


def rewritten(tree: T, replacement: Callable[[Any], Any]) -> T:
    """Return a tree in which each node gives way to its `replacement`, unless that is None."""
    if not isinstance(tree, tuple):
        return tree
    parts = (rewritten(part, replacement) for part in tree)
    if type(tree) is tuple:
        return tuple(parts)  # type: ignore[return-value]
    other: T | None = replacement(tree)
    return type(tree)(*parts) if other is None else other
