"""Joins the types of several objects into one table, in which each type stands once.

The kernel compares an object's own types by id, so a struct that two objects share must have one.
Ids come out as from libbpf, as `bpf_core_type_id_local` puts them in instructions.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from bpfload.errors import FormatError
from bpfload.formats.btf.types import COMPOSITES, ENUMS, Kind
from bpfload.formats.btf.writer import BtfRecord, BtfWriter

MAX_ROUNDS = 1000  # each tells types apart by what lies one reference further away
_OWN_CONTENT = frozenset((Kind.VOID, Kind.INT, Kind.FLOAT, Kind.FWD, Kind.VAR, *COMPOSITES, *ENUMS))
_Name = tuple[Kind, str] | None


def deduplicate(records: Sequence[BtfRecord]) -> tuple[BtfWriter, list[int]]:
    """Write each distinct type, and give the new id of every record. The first record is void."""
    definitions: dict[_Name, list[int]] = {}
    for type_id, record in enumerate(records):
        if record.name and record.kind in (*COMPOSITES, *ENUMS) and not _declared_name(record):
            definitions.setdefault((record.kind, record.name), []).append(type_id)
    # A forward declaration stands for the definition of its name, unless there are different ones.
    while True:
        meant = [definitions.get(_declared_name(r), [i])[0] for i, r in enumerate(records)]
        classes = _equal_types(records, meant)
        used = {_declared_name(record) for record in records} & definitions.keys()
        unclear = [name for name in used if len({classes[i] for i in definitions[name]}) > 1]
        if not unclear:
            break
        for name in unclear:
            del definitions[name]
    kept = _representatives(records, meant, classes)
    new_ids = {classes[type_id]: new for new, type_id in enumerate(kept)}
    ids = [new_ids[classes[type_id]] for type_id in meant]
    writer = BtfWriter()
    for type_id in kept[1:]:
        writer.add_record(records[type_id].renumbered(ids))
    return writer, ids


def _declared_name(record: BtfRecord) -> _Name:
    """Give what a forward declaration names, and None for any other type."""
    if record.kind == Kind.FWD:
        return Kind.UNION if record.flag else Kind.STRUCT, record.name
    return (Kind.ENUM, record.name) if record.kind == Kind.ENUM and not record.vlen else None


def _equal_types(records: Sequence[BtfRecord], meant: Sequence[int]) -> list[int]:
    """Number the types so that equal ones agree. Types refer in circles, so it splits classes."""
    links = [[meant[type_id] for type_id in record.referred] for record in records]
    nowhere = [0] * len(records)
    classes = _numbered(
        type_id if record.kind == Kind.VAR else record.renumbered(nowhere)
        for type_id, record in enumerate(records)
    )
    for _ in range(MAX_ROUNDS):
        of = classes.__getitem__
        finer = _numbered((own, *map(of, ids)) for own, ids in zip(classes, links, strict=True))
        if finer == classes:
            return classes
        classes = finer
    cause = f"they differ only after {MAX_ROUNDS} references"
    raise FormatError("the BTF's types are nested too deeply to compare", cause, "rebuild it")


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _representatives(
    records: Sequence[BtfRecord], meant: Sequence[int], classes: Sequence[int]
) -> list[int]:
    """The first of each class. A pointer, prototype or the like counts from its first mention."""
    first: dict[int, int] = {}
    seen: set[int] = set()
    for start in range(len(records)):
        pending = [start] if meant[start] == start else []
        while pending:
            if (type_id := pending.pop()) not in seen:
                seen.add(type_id)
                first.setdefault(classes[type_id], type_id)
                if (record := records[type_id]).kind not in _OWN_CONTENT:
                    referred = reversed(record.referred)
                    pending += [i for i in referred if records[i].kind not in _OWN_CONTENT]
    return sorted(first.values())
