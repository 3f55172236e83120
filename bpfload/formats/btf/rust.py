"""Mends what rustc's BTF has and C's cannot. One such fault makes the kernel refuse all of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain

from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import COMPOSITES, MODIFIERS, Kind, Type
from bpfload.formats.btf.writer import BtfRecord, BtfWriter

_NAMELESS = (Kind.PTR, Kind.ARRAY, Kind.FUNC_PROTO, *set(MODIFIERS) - {Kind.TYPE_TAG})
_FREELY_NAMED = (Kind.INT, Kind.FLOAT, Kind.DATASEC, Kind.DECL_TAG, Kind.TYPE_TAG)
_LONGEST_NAME = 127  # before Linux 6.1
_BIT_OFFSET = 0xFF_FFFF


def with_characters(btf: Btf) -> Btf:
    """Give a type to each `char`. LLVM writes void, or in an array any number at all."""
    writer = BtfWriter(btf)
    character = writer.integer("char32_t", 4)
    for found in btf.of_kind(Kind.VAR, Kind.ARRAY, Kind.FUNC_PROTO, *COMPOSITES):
        words = list((record := BtfRecord.of(found)).words)
        if found.kind in COMPOSITES:
            places = [at + 1 for at in range(1, len(words), 3) if words[at]]  # the named ones
        else:
            places = {Kind.VAR: [0], Kind.ARRAY: [1]}.get(found.kind, [*range(2, len(words), 2)])
        for at in places:
            if not 0 < int(words[at]) < btf.end_id:
                words[at] = character
        writer.add_record(record._replace(words=tuple(words)), replacing=found.id)
    return Btf(writer.to_bytes(btf.byte_order))


def for_kernel(btf: Btf) -> Btf:
    """Give a copy with C's names and order of members, and the same ids."""
    writer = BtfWriter(btf)
    for found in btf:
        if found.kind != Kind.UNKNOWN:
            writer.add_record(_named(_laid_out(found)), replacing=found.id)
    return Btf(writer.to_bytes())


def _laid_out(found: Type) -> BtfRecord:
    record = BtfRecord.of(found)
    if found.kind == Kind.INT and not found.size:  # the unit type, ()
        return BtfRecord(Kind.STRUCT, "unit", words=(0,))
    if found.kind == Kind.FUNC_PROTO:  # a parameter may be `_`, or a pattern
        parameters = enumerate(found.parameters)
        return _with_items(record, [(name or f"arg{n}", t.id) for n, (name, t) in parameters])
    rows = [record.words[at : at + 3] for at in range(1, len(record.words), 3)]
    if found.kind == Kind.DATASEC:  # the optimiser keeps only the used parts of a static
        placed = zip(rows, found.placements, strict=True)
        return _with_items(record, [row for row, p in placed if p.size >= max(p.variable.size, 1)])
    if found.kind in COMPOSITES:
        # Fields are listed as declared, and not as laid out. An enum's variants are a member of
        # type void, or a union whose tag need not be at its start.
        kept = [row for row in rows if row[1] and not (found.kind == Kind.UNION and _offset(row))]
        return _with_items(record, sorted(kept, key=_offset))
    return record


def _offset(member: Sequence[int | str]) -> int:
    return int(member[2]) & _BIT_OFFSET


def _with_items(record: BtfRecord, items: Sequence[Sequence[int | str]]) -> BtfRecord:
    return record._replace(vlen=len(items), words=(record.words[0], *chain(*items)))


def _named(record: BtfRecord) -> BtfRecord:
    if record.kind in _FREELY_NAMED:
        return record
    words = tuple(_identifier(word) if isinstance(word, str) else word for word in record.words)
    name = "" if record.kind in _NAMELESS else _identifier(record.name)
    return record._replace(name=name, words=words)


def _identifier(name: str) -> str:
    """`MaybeUninit<u8>` becomes `MaybeUninit_u8_`."""
    return re.sub(r"[^\w.]+|^(?=\d)", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
