"""Things that occupy ranges of addresses.

They lie in a treap whose nodes never change. So a copy, as at each fork, costs nothing, and a
change costs the logarithm of the count, in whatever order a recording gives them.
"""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# The start, the end, the value, a rank above those of the nodes below, and the two subtrees.
_Tree = tuple[int, int, Any, float, "_Tree", "_Tree"] | None
_new_rank = Random().random


class Ranges(Generic[T]):
    """Ranges never overlap: as with mmap, a new one cuts away what lay under it."""

    __slots__ = ("_root",)

    def __init__(self) -> None:
        self._root: _Tree = None

    def put(self, start: int, end: int, value: T | None) -> None:
        """None leaves a hole."""
        if end <= start:
            return
        first, last = self._covering(start - 1), self._covering(end)
        pieces = [(start, end, value)]
        if first and first[1] > start:
            pieces.insert(0, (first[0], start, first[2]))
        if last and last[0] < end:
            pieces.append((end, last[1], last[2]))
        tree, rest = _cut(self._root, pieces[0][0])
        for piece in pieces:
            if piece[2] is not None:
                tree = _join(tree, (*piece, _new_rank(), None, None))
        self._root = _join(tree, _cut(rest, pieces[-1][1])[1])

    def at(self, address: int) -> T | None:
        node = self._covering(address)
        return node[2] if node else None

    def values(self) -> Iterator[T]:
        """In no particular order."""
        trees = [self._root]
        while trees:
            if tree := trees.pop():
                yield tree[2]
                trees += tree[4:]

    def copy(self) -> Ranges[T]:
        twin: Ranges[T] = Ranges()
        twin._root = self._root
        return twin

    def _covering(self, address: int) -> _Tree:
        tree = self._root
        while tree and not tree[0] <= address < tree[1]:
            tree = tree[4] if address < tree[0] else tree[5]
        return tree


def _cut(tree: _Tree, address: int) -> tuple[_Tree, _Tree]:
    """What lies below an address, which is inside no range, and what lies from there up."""
    if tree is None:
        return None, None
    start, end, value, rank, left, right = tree
    if end <= address:
        below, above = _cut(right, address)
        return tree if below is right else (start, end, value, rank, left, below), above
    below, above = _cut(left, address)
    return below, tree if above is left else (start, end, value, rank, above, right)


def _join(below: _Tree, above: _Tree) -> _Tree:
    if below is None or above is None:
        return below or above
    if below[3] > above[3]:
        return (*below[:5], _join(below[5], above))
    return (*above[:4], _join(below, above[4]), above[5])
