"""The formatter's tables. The layouts are those of native/trace.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from bpfload.trace.rules import NO_STEP
from bpfload.tuples import NamedTuple

(
    SIGNED, UNSIGNED, HEX, OCTAL, ADDRESS, FD, WAIT_STATUS, POINTER,
    TEXT, BUFFER, STRUCT, ARRAY, BITSET, SOCKADDR, DIRENTS, STRINGS, IOVECS, MESSAGES,
) = range(18)  # fmt: skip
OMIT_ZERO, SPLIT, HALVES = 1, 2, 4

CALL = struct.Struct("<III2H")
AUGMENTED_SETS = struct.Struct("<2H")  # the end of a CALL
_NODE = struct.Struct("<11I")
_NAME = struct.Struct("<QQII")


class NamedConstant(NamedTuple):
    mask: int
    value: int
    word: str
    meaning: str = ""


class Node(NamedTuple):
    kind: int
    size: int = 0
    options: int = 0
    names: tuple[NamedConstant, ...] = ()
    children: tuple[Node, ...] = ()
    name: str = ""
    offset: int = 0
    detail: int = 0
    bits: int = 0
    step: int = NO_STEP
    later_step: int = NO_STEP


class Encoder:
    """Flattens trees of nodes, children first, sharing whatever is equal."""

    def __init__(self) -> None:
        self.nodes, self.names, self.words = bytearray(), bytearray(), bytearray()
        self._places: dict[bytes, int] = {}
        self._name_places: dict[tuple[NamedConstant, ...], int] = {}
        self._words = {"": 0}

    def word(self, text: str) -> int:
        if text not in self._words:
            encoded = text.encode("ascii", "replace")[:255]
            self._words[text] = len(encoded) << 24 | len(self.words)
            self.words += encoded
        return self._words[text]

    def place(self, siblings: Sequence[Node]) -> int:
        """Store these side by side, and return the index of the first."""
        packed = b"".join([self._pack(node) for node in siblings])
        if packed not in self._places:
            self._places[packed] = len(self.nodes) // _NODE.size
            self.nodes += packed
        return self._places[packed]

    def _pack(self, node: Node) -> bytes:
        if node.kind in (POINTER, ARRAY, STRUCT, MESSAGES):
            first, count = self.place(node.children), len(node.children)
        else:
            first, count = self._place_names(node.names), len(node.names)
        return _NODE.pack(
            *(node.kind, node.options, self.word(node.name), node.offset, node.size),
            *(node.detail, node.bits, first, count, node.step, node.later_step),
        )

    def _place_names(self, names: tuple[NamedConstant, ...]) -> int:
        if names not in self._name_places:
            self._name_places[names] = len(self.names) // _NAME.size
            for mask, value, word, meaning in names:
                self.names += _NAME.pack(mask, value, self.word(word), self.word(meaning))
        return self._name_places[names]
