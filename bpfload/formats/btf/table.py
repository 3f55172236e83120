"""A blob of BTF, indexed by offset. No type is decoded until it is asked for."""

from __future__ import annotations

import mmap
import struct
import sys
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Literal

from bpfload import text
from bpfload._native import btf_index
from bpfload.errors import FormatError
from bpfload.formats.btf.types import KIND_MASK, TAIL_WORDS, Kind, Type
from bpfload.formats.elf.headers import REBUILD

MAGIC = 0xEB9F
HEADER_SIZE, HEADER_SIZE_WITH_LAYOUT = 24, 32
MAX_STRING = 4096  # the kernel allows names of 512
# Up to here a dictionary of all names is cheap. Beyond, searching the bytes is cheaper.
_FEW_TYPES = 8000
_UNKNOWN = 255
# In C, such names are typedefs.
_RUST_INTEGERS = {sign + bits for sign in "iu" for bits in ("8", "16", "32", "64", "size")}


def byte_order_of(data: bytes | mmap.mmap, what: str) -> Literal["little", "big"]:
    """Read from the magic number, which .BTF and .BTF.ext share."""
    if data[:2] == MAGIC.to_bytes(2, "little"):
        return "little"
    if data[:2] == MAGIC.to_bytes(2, "big"):
        return "big"
    raise FormatError(f"not {what}", "it does not start with the magic number 0xeb9f", REBUILD)


class Btf:
    """With `base`, this is split BTF: a module's, whose ids and strings go on from vmlinux's."""

    def __init__(self, data: bytes | mmap.mmap, base: Btf | None = None) -> None:
        self.base = base
        self.byte_order = byte_order_of(data, "BTF")
        self._types, self.strings, layout = _split(data, self.byte_order)
        # The layout section has four bytes for each kind, which start with its two sizes.
        self.layout: bytes = layout or (base.layout if base else b"")
        self.first_id: int = base.end_id if base else 1
        self._first_string: int = base._first_string + len(base.strings) if base else 0
        offsets, self._names = _index(self._types, _tail_sizes(self.layout), self.first_id)
        self._offsets = memoryview(offsets).cast("I")
        self.end_id: int = self.first_id + len(self._offsets)
        self._decoded = {0: Type(self, 0, bytes(12), 0)}
        self._found: dict[tuple[str, bool], list[int]] = {}

    def __getitem__(self, type_id: int) -> Type:
        if found := self._decoded.get(type_id):
            return found
        if self.base and type_id < self.first_id:
            return self.base[type_id]
        if not self.first_id <= type_id < self.end_id:
            raise FormatError(f"BTF has no type {type_id}", "the BTF is damaged", REBUILD)
        found = Type(self, type_id, self._types, self._offsets[type_id - self.first_id])
        self._decoded[type_id] = found
        return found

    def __iter__(self) -> Iterator[Type]:
        """Its own types, without the base's. This decodes them all: avoid it on a kernel's."""
        return map(self.__getitem__, range(self.first_id, self.end_id))

    def string(self, offset: int, *, cut: bool = False) -> str:
        """One that is too long is refused, unless it may be `cut`."""
        if self.base and offset < self._first_string:
            return self.base.string(offset, cut=cut)
        start = offset - self._first_string
        end = self.strings.find(b"\0", start, start + MAX_STRING + 1)
        if end < 0:
            end = start + MAX_STRING
            if end >= len(self.strings):
                raise FormatError(f"BTF has no string at {offset}", "the BTF is damaged", REBUILD)
            if not cut:
                raise FormatError(f"a name in the BTF is longer than {MAX_STRING} bytes")
        return text.decode(self.strings[start:end])

    def find(self, name: str, *kinds: Kind, flavours: bool = False) -> list[Type]:
        """Its own types of this name and any of these kinds; with `flavours`, `name___x` too."""
        if (name, flavours) not in self._found:
            self._found[name, flavours] = self._ids_named(name, flavours)
        types = map(self.__getitem__, self._found[name, flavours])
        return [found for found in types if not kinds or found.kind in kinds]

    def first(self, name: str, *kinds: Kind) -> Type | None:
        """The first match here, or else in the base."""
        if found := self.find(name, *kinds):
            return found[0]
        return self.base.first(name, *kinds) if self.base else None

    def names_containing(self, part: str, limit: int) -> list[str]:
        hits = islice(text.occurrences(self.strings, text.encode(part)), limit)
        starts = (self.strings.rfind(b"\0", 0, at) + 1 for at in hits)
        return [self.string(self._first_string + start, cut=True) for start in starts]

    def of_kind(self, *kinds: Kind) -> list[Type]:
        at = 7 if sys.byteorder == "little" else 4
        wanted = {number for number in range(KIND_MASK + 1) if min(number, Kind.UNKNOWN) in kinds}
        numbered = enumerate(self._offsets, self.first_id)
        return [
            self[id_] for id_, start in numbered if self._types[start + at] & KIND_MASK in wanted
        ]

    def is_from_rustc(self) -> bool:
        return any(found.name in _RUST_INTEGERS for found in self.of_kind(Kind.INT))

    def records(self) -> list[bytes]:
        """Each of its own types, undecoded, in this machine's byte order."""
        ends = [*self._offsets[1:], len(self._types)]
        return [self._types[start:end] for start, end in zip(self._offsets, ends, strict=False)]

    def _ids_named(self, name: str, flavours: bool) -> list[int]:
        if len(self._offsets) <= _FEW_TYPES:
            ids = list(self._ids_by_name.get(name, ()))
            if flavours:
                for other, more in self._ids_by_name.items():
                    ids += more if other.startswith(name + "___") else ()
        else:
            endings = (b"\0", b"___") if flavours else (b"\0",)
            words = (struct.pack("=I", at) for at in self._strings_like(text.encode(name), endings))
            ids = [
                self.first_id + at // 4
                for word in words
                for at in text.occurrences(self._names, word[:3])
                if at % 4 == 0 and self._names.startswith(word, at)
            ]
        return sorted(ids)

    def _strings_like(self, name: bytes, endings: tuple[bytes, ...]) -> list[int]:
        # bytes.find is several times slower for a needle that ends in NUL, the commonest byte.
        starts = [0] if self.strings.startswith(name) else []
        starts += [at + 1 for at in text.occurrences(self.strings, b"\0" + name)] if name else []
        inherited = self.base._strings_like(name, endings) if self.base else []
        matching = (at for at in starts if self.strings.startswith(endings, at + len(name)))
        return inherited + [self._first_string + at for at in matching]

    @cached_property
    def _ids_by_name(self) -> dict[str, list[int]]:
        ids: dict[str, list[int]] = {}
        for type_id, name in enumerate(memoryview(self._names).cast("I"), self.first_id):
            if name:
                ids.setdefault(self.string(name), []).append(type_id)
        return ids


def _split(data: bytes | mmap.mmap, byte_order: str) -> tuple[bytes, bytes, bytes]:
    """Return the type records, in this machine's byte order, the strings and the layout section."""
    if len(data) < HEADER_SIZE:
        raise FormatError("BTF is truncated", f"it has only {len(data)} bytes", REBUILD)
    order = "<" if byte_order == "little" else ">"
    (header,) = struct.unpack_from(order + "I", data, 4)
    known = HEADER_SIZE if header < HEADER_SIZE_WITH_LAYOUT else HEADER_SIZE_WITH_LAYOUT
    places = struct.unpack(order + "6I", data[8:known].ljust(24, b"\0"))
    types_at, types_size, strings_at, strings_size, layout_at, layout_size = places
    end = header + max(types_at + types_size, strings_at + strings_size, layout_at + layout_size)
    if header < HEADER_SIZE or end > len(data) or types_size % 4:
        cause = f"its header describes {end} bytes, and it has {len(data)}"
        raise FormatError("BTF is truncated or damaged", cause, REBUILD)
    types = data[header + types_at : header + types_at + types_size]
    if byte_order != sys.byteorder:
        words = array("I", types)
        words.byteswap()
        types = words.tobytes()
    strings = data[header + strings_at : header + strings_at + strings_size]
    return types, strings, data[header + layout_at : header + layout_at + layout_size]


def _tail_sizes(layout: bytes) -> bytes:
    """Return two bytes for each kind: the size of its fixed tail, and that of each item."""
    sizes = bytearray([_UNKNOWN, 0] * (KIND_MASK + 1))
    for kind, words in TAIL_WORDS.items():
        sizes[2 * kind : 2 * kind + 2] = (4 * count for count in words)
    for number in range(Kind.UNKNOWN, min(len(layout) // 4, KIND_MASK + 1)):
        fixed, each = layout[4 * number : 4 * number + 2]
        if fixed % 4 == each % 4 == 0:
            sizes[2 * number : 2 * number + 2] = fixed, each
    return bytes(sizes)


def _index(types: bytes, sizes: bytes, first_id: int) -> tuple[bytes, bytes]:
    offsets, names, end = btf_index(types, sizes)
    if end == len(types):
        return offsets, names
    type_id = first_id + len(offsets) // 4
    kind = int.from_bytes(types[end + 4 : end + 8], sys.byteorder) >> 24 & KIND_MASK
    if kind and sizes[2 * kind] == _UNKNOWN:
        cause = "the BTF is damaged, or newer than this bpfload and without a layout for that kind"
        raise FormatError(f"BTF type {type_id} has unknown kind {kind}", cause, "upgrade bpfload")
    raise FormatError(f"BTF type {type_id} is truncated or damaged", remedy=REBUILD)
