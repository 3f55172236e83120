"""Global variables and externs, and the one-entry arrays that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

from bpfload.errors import FormatError
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import EXTERN, GLOBAL, Kind, Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import SHN_UNDEF, STB_LOCAL, STB_WEAK, STT_OBJECT, ElfFile, Section
from bpfload.objects.spec import (
    BPF_F_MMAPABLE,
    BPF_F_RDONLY_PROG,
    KCONFIG,
    MAX_DATA_SIZE,
    ExternSpec,
    MapSpec,
    VariableSpec,
)

ARENA_DATA = ".addr_space.1"
MAX_KCONFIG_SIZE = 1 << 20


def is_data(section: Section) -> bool:
    kind = section.name.split(".")[:2]
    return bool(section.size) and kind in (["", "data"], ["", "rodata"], ["", "bss"])


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with a number if it is taken: linked objects may repeat a static's name."""
    number = len(taken)
    unused = name
    while unused in taken:
        unused, number = f"{name}.{number}", number + 1
    return unused


def complete_btf(elf: ElfFile, btf: Btf) -> Btf:
    """Fill in the sizes and offsets of data sections, which the compiler leaves to the linker."""
    writer = BtfWriter(btf)
    objects = [((s.section, s.name), s.value) for s in elf.symbols() if s.type == STT_OBJECT]
    offsets, uses = dict(objects), Counter(key for key, _ in objects)
    for table in btf.of_kind(Kind.DATASEC):
        if table.name == KCONFIG:
            rows = _kconfig_layout(table)
            size = max((offset + size for _, offset, size in rows), default=0)
            for variable, _, _ in table.placements:
                # It is now defined, in the .kconfig map.
                writer.add(
                    Kind.VAR, variable.name, variable.target.id, [GLOBAL], replacing=variable.id
                )
        elif section := elf.section(table.name):
            size, rows = section.size, []
            names = Counter(placement.variable.name for placement in table.placements)
            for variable, offset, length in table.placements:
                # Only a linker repeats a name in a section, and it has filled in those offsets.
                if uses[key := (section.number, variable.name)] == names[variable.name] == 1:
                    offset = offsets[key]
                if variable.kind == Kind.VAR and variable.linkage != EXTERN:
                    rows.append((variable.id, offset, length))
        else:
            continue
        rows.sort(key=lambda row: row[1])
        writer.add(Kind.DATASEC, table.name, size, chain(*rows), vlen=len(rows), replacing=table.id)
    return Btf(writer.to_bytes(btf.byte_order))


def _kconfig_layout(table: Type) -> list[tuple[int, int, int]]:
    """libbpf's order, so that the instructions come out the same."""
    variables = [placement.variable for placement in table.placements]
    rows, end = [], 0
    for variable in sorted(variables, key=lambda v: (-v.target.alignment(), v.size, v.name)):
        start = end + -end % variable.target.alignment()
        rows.append((variable.id, start, variable.size))
        end = start + variable.size
    if end > MAX_KCONFIG_SIZE:
        cause = f"the limit is {MAX_KCONFIG_SIZE}"
        raise FormatError(f"the __kconfig externs have {end} bytes", cause, "shorter arrays")
    return rows


def holders(elf: ElfFile, declared: Iterable[MapSpec]) -> dict[Section, str]:
    """Each section of variables, with the name of the map that holds them."""
    found = {section: section.name for section in filter(is_data, elf.sections)}
    arenas = [spec.name for spec in declared if spec.type == MapType.ARENA]
    if (section := elf.section(ARENA_DATA)) and len(arenas) == 1:
        found[section] = arenas[0]
    return found


def read_data(
    elf: ElfFile, btf: Btf | None, declared_maps: Iterable[MapSpec]
) -> tuple[dict[str, MapSpec], dict[str, VariableSpec]]:
    """The maps of the data sections, and any arena with its contents; and their variables."""
    maps = {m.name: m._replace(data=b"") for m in declared_maps if m.type == MapType.ARENA}
    variables: dict[str, VariableSpec] = {}
    # A global keeps its name, whatever statics come before it.
    taken = {s.name for s in elf.symbols() if s.type == STT_OBJECT and s.binding != STB_LOCAL}
    for section, holder in holders(elf, maps.values()).items():
        if section.name in maps:
            cause = "each becomes a map of that name"
            raise FormatError(f"two sections are named {section.name}", cause, "rename one")
        table = btf.first(section.name, Kind.DATASEC) if btf else None
        placements = table.placements if table else ()
        types = {(p.variable.name, p.offset): p.variable.target for p in placements}
        spec = _data_map(section.name, section.size, elf.contents(section), table)
        if section.name == ARENA_DATA:
            spec = maps[holder]._replace(data=elf.contents(section).ljust(section.size, b"\0"))
        maps[holder] = spec
        for name, offset, size, kind, binding, *_ in elf.symbols_in(section):
            if kind != STT_OBJECT or not size or name.startswith(".L"):
                continue
            if offset + size > section.size:
                raise FormatError(f"variable {name} lies outside {section.name}", remedy="rebuild")
            declared = types.get((name, offset))
            declared = declared if declared and declared.size == size else None
            if binding == STB_LOCAL:
                name = unused_name(name, taken)
                taken.add(name)
            variables[name] = VariableSpec(name, holder, offset, size, declared, spec.frozen)
    if btf and (table := btf.first(KCONFIG, Kind.DATASEC)) and table.size:
        maps[KCONFIG] = _data_map(KCONFIG, table.size, b"", table)
    return maps, variables


def _data_map(name: str, size: int, data: bytes, table: Type | None) -> MapSpec:
    if size > MAX_DATA_SIZE:
        cause = f"the limit is {MAX_DATA_SIZE}"
        raise FormatError(f"section {name} has {size} bytes", cause, "a map, for data this large")
    frozen = name.startswith((".rodata", KCONFIG))
    flags = BPF_F_MMAPABLE | (BPF_F_RDONLY_PROG if frozen else 0)
    return MapSpec(
        name, MapType.ARRAY, 4, size, 1, flags, value_type=table, data=data, frozen=frozen
    )


def read_externs(elf: ElfFile, btf: Btf | None) -> dict[str, ExternSpec]:
    if btf is None:
        return {}
    undefined = (s for s in elf.symbols() if s.section == SHN_UNDEF and s.name)
    is_weak = {symbol.name: symbol.binding == STB_WEAK for symbol in undefined}
    externs = {}
    for section in (".kconfig", ".ksyms"):
        for table in btf.find(section, Kind.DATASEC):
            for declared, offset, _ in table.placements:
                if (name := declared.name) in is_weak:
                    externs[name] = ExternSpec(name, section, declared, is_weak[name], offset)
    # An extern function can only be a kfunc, with or without __ksym.
    for name in is_weak.keys() - externs.keys():
        if function := btf.first(name, Kind.FUNC):
            externs[name] = ExternSpec(name, ".ksyms", function, is_weak[name])
    return externs
