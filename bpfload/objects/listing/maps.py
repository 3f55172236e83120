"""The `.map` directive. Loaders read a map's definition from BTF, which nobody writes by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.errors import suggest
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.types import GLOBAL, Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.objects.listing.tokens import TokenCursor
from bpfload.objects.listing.unit import AssembledSymbol

_NUMBERS = ("key_size", "value_size", "max_entries", "map_flags")
DEFINITION_SIZE = 8 * (1 + len(_NUMBERS))


def parse_definition(cursor: TokenCursor) -> dict[str, int]:
    """Reads `hash, key_size=4, value_size=8, max_entries=64`."""
    token, kind = cursor.next, cursor.name("a map type").upper()
    if kind not in MapType.__members__:
        known = [name.lower() for name in MapType.__members__]
        raise token.error(f"expected a map type, found {token.text!r}", suggest(token.text, known))
    definition = {"type": int(MapType[kind])} | dict.fromkeys(_NUMBERS, 0)
    while cursor.accept(","):
        if cursor.next.text not in _NUMBERS:
            raise cursor.next.unexpected("one of " + ", ".join(_NUMBERS))
        name = cursor.take().text
        cursor.expect("=")
        definition[name] = cursor.number(0, (1 << 32) - 1)
    return definition


def describe(maps: Sequence[tuple[AssembledSymbol, Mapping[str, int]]], byte_order: str) -> bytes:
    """The BTF that clang makes of `struct { __uint(type, …); … } name SEC(".maps")`."""
    btf = BtfWriter()
    integer, placements = btf.integer("int", 4, signed=True), []
    for symbol, definition in maps:
        members = [
            (name, btf.pointer(btf.array(integer, value)), 64 * index, 0)
            for index, (name, value) in enumerate(definition.items())
        ]
        shape = btf.composite("", DEFINITION_SIZE, members)
        variable = btf.add(Kind.VAR, symbol.name, shape, [GLOBAL])
        placements += [variable, symbol.offset, DEFINITION_SIZE]
    btf.add(Kind.DATASEC, ".maps", DEFINITION_SIZE * len(maps), placements, vlen=len(maps))
    return btf.to_bytes(byte_order)
