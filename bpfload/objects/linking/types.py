"""The linked object's .BTF and .BTF.ext."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from bpfload.errors import FormatError, within
from bpfload.formats.btf.merge import deduplicate
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import EXTERN, Kind, Type
from bpfload.formats.btf.writer import BtfRecord
from bpfload.objects.btf_ext import SectionInfo, parse_ext, write_ext
from bpfload.objects.data import complete_btf
from bpfload.objects.linking.inputs import GlobalSymbol, LinkInput


class TypeLinker:
    """`sizes` has each section of the output."""

    def __init__(self, chosen: Mapping[str, GlobalSymbol], sizes: Mapping[str, int]) -> None:
        self._chosen, self._sizes = chosen, sizes
        self._records = [BtfRecord(Kind.VOID)]
        self._globals: dict[str, int] = {}  # a global keeps the id of its first mention
        # For each section, in the output's order: a variable's id -> its offset and size.
        self._tables: dict[str, dict[int, tuple[int, int]]] = {name: {} for name in sizes}
        self._added: list[tuple[LinkInput, Btf, list[int]]] = []

    def add(self, owner: LinkInput, btf: Btf) -> None:
        ids, written = [0], list[Type]()
        end = len(self._records)
        for found in btf:
            is_global = owner.globals.get(found.name) is found
            if found.kind == Kind.DATASEC or owner.is_left_out(found):
                ids.append(0)
            elif is_global and found.name in self._globals:
                ids.append(self._globals[found.name])
                written += [found] if self._supplies(owner, found) else []
            else:
                self._globals |= {found.name: end} if is_global else {}
                ids.append(end)
                written.append(found)
                end += 1
        self._records += [self._records[0]] * (end - len(self._records))
        for found in written:
            self._name_parameters(self._records[ids[found.id]], found)
            self._records[ids[found.id]] = _record(found, ids)
        for section, variable, offset, size in self._placements(owner, btf):
            self._tables.setdefault(section, {}).setdefault(ids[variable], (offset, size))
        self._added.append((owner, btf, ids))

    def sections(self, byte_order: str) -> dict[str, bytes]:
        writer, final = deduplicate(self._records)
        for name, table in self._tables.items():
            rows = sorted(((final[i], *place) for i, place in table.items()), key=lambda r: r[1])
            if rows:
                size = self._sizes.get(name, 0)
                writer.add(Kind.DATASEC, name, size, chain(*rows), vlen=len(rows))
        joined: dict[str, list[SectionInfo]] = {}
        for owner, btf, ids in self._added:
            with within(owner.path):
                for name, info in _moved_info(owner, btf, [final[i] for i in ids]):
                    joined.setdefault(name, []).append(info)
        ext = write_ext({n: i for n, i in joined.items() if n in self._sizes}, writer, byte_order)
        return {".BTF": writer.to_bytes(byte_order), ".BTF.ext": ext}

    def _supplies(self, owner: LinkInput, found: Type) -> bool:
        return found.name not in self._chosen or self._chosen[found.name].owner is owner

    def _name_parameters(self, replaced: BtfRecord, definition: Type) -> None:
        """Make a declaration's prototype equal to its definition's, so that only one is kept."""
        if replaced.kind == Kind.FUNC:
            prototype = self._records[replaced.referred[0]]
            names = [parameter.name for parameter in definition.target.parameters]
            if prototype.kind == Kind.FUNC_PROTO and len(names) == prototype.vlen:
                words = list(prototype.words)
                words[1::2] = names
                self._records[replaced.referred[0]] = prototype._replace(words=tuple(words))

    def _placements(self, owner: LinkInput, btf: Btf) -> Iterator[tuple[str, int, int, int]]:
        """Each variable's section, id, offset in the output, and size."""
        completed = complete_btf(owner.elf, btf)
        for table in btf.of_kind(Kind.DATASEC):
            for variable, _, size in table.placements:
                chosen = self._chosen.get(variable.name)
                if variable.linkage == EXTERN and not (chosen and chosen.is_defined):
                    yield table.name, variable.id, 0, size
            section = owner.elf.section(table.name)
            if section and section.number in owner.starts:
                for variable, offset, size in completed[table.id].placements:
                    is_static = variable.name not in owner.globals or not variable.linkage
                    if is_static or self._supplies(owner, variable):
                        yield table.name, variable.id, owner.starts[section.number] + offset, size


def _record(found: Type, ids: Sequence[int]) -> BtfRecord:
    if found.kind == Kind.UNKNOWN:
        what = f"BTF type {found.id} is of a kind that is newer than this bpfload"
        raise FormatError(what, remedy="upgrade bpfload")
    record = BtfRecord.of(found)
    for type_id in record.referred:
        found.btf[type_id]  # refuses one that does not exist
    return record.renumbered(ids)


def _moved_info(
    owner: LinkInput, btf: Btf, ids: Sequence[int]
) -> Iterator[tuple[str, SectionInfo]]:
    ext = owner.elf.section(".BTF.ext")
    tables = parse_ext(owner.elf.contents(ext), btf) if ext and ext.size else {}
    for number, start in owner.starts.items():
        name = owner.elf.sections[number].name
        if name in tables:
            functions, lines, core = tables[name]
            places = {*functions, *lines, *core}
            moved = {at: start + at for at in places if not owner.is_overridden(number, at)}
            info = SectionInfo(
                {moved[at]: ids[btf[i].id] for at, i in functions.items() if at in moved},
                {moved[at]: line for at, line in lines.items() if at in moved},
                {
                    moved[at]: ref._replace(type_id=ids[btf[ref.type_id].id])
                    for at, ref in core.items()
                    if at in moved
                },
            )
            yield name, info
