"""Map definitions: perf's `maps` section, and libbpf's `.maps`."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right

from bpfload.errors import FormatError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.flags import BPF_F_NUMA_NODE
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import ENUMS, POINTER_SIZE, BtfMember, Kind, Type
from bpfload.formats.elf.file import STB_LOCAL, STT_SECTION, ElfFile, Relocation, Section
from bpfload.objects.data import unused_name
from bpfload.objects.spec import MapSpec
from bpfload.objects.symbols import function_names, name_pointed_to

MAP_OF_MAPS = (MapType.ARRAY_OF_MAPS, MapType.HASH_OF_MAPS)
# The members of a definition that hold numbers, each with its field of MapSpec.
_NUMBERS = {"map_flags": "flags", "map_extra": "extra", "pinning": "pinning"} | {
    name: name for name in ("type", "max_entries", "numa_node", "key_size", "value_size")
}
_LEGACY_FIELDS = 7

# (section number, offset) -> the map defined there
Definitions = dict[tuple[int, int], MapSpec]
_Pointers = dict[tuple[int, int], dict[int, Relocation]]  # likewise, and then by the slot


def read_maps(elf: ElfFile, btf: Btf | None) -> Definitions:
    found: Definitions = {}
    pointers: _Pointers = {}
    for section in elf.sections:
        if section.name == "maps" or section.name.startswith("maps/"):
            found |= _legacy_maps(elf, section, btf)
        elif section.name == ".maps":
            found |= _btf_maps(elf, section, btf, pointers)
    # A global keeps its name, whatever statics come before it.
    public = {(s.section, s.value) for s in elf.symbols() if s.binding != STB_LOCAL}
    taken: set[str] = set()
    for place in sorted(found, key=lambda place: place not in public):
        found[place] = found[place]._replace(name=unused_name(found[place].name, taken))
        taken.add(found[place].name)
    if any(pointers.values()):
        names = function_names(elf) | {place: spec.name for place, spec in found.items()}
        for place, slots in pointers.items():
            data = elf.contents(elf.section_at(place[0]))
            held = {index: name_pointed_to(elf, data, r, names) for index, r in slots.items()}
            found[place] = found[place]._replace(slots=held)
    return found


def _legacy_maps(elf: ElfFile, section: Section, btf: Btf | None) -> Definitions:
    named = (s for s in elf.symbols_in(section) if s.name and s.type != STT_SECTION)
    data, symbols = elf.contents(section), sorted(named, key=lambda symbol: symbol.value)
    maps, inner_indexes = [], []
    for symbol in symbols:
        raw = data[symbol.value : symbol.value + (symbol.size or len(data) // len(symbols))]
        if len(raw) < 16:
            raise FormatError(
                f"map {symbol.name} has a definition of {len(raw)} bytes",
                "it needs a type, key_size, value_size and max_entries, of 4 bytes each",
                "struct bpf_map_def, or a BTF definition in .maps",
            )
        fields = struct.unpack_from(elf.order + "7I", raw.ljust(4 * _LEGACY_FIELDS, b"\0"))
        map_type, key_size, value_size, entries, flags, inner_index, node = fields
        node = node if flags & BPF_F_NUMA_NODE else 0
        spec = MapSpec(symbol.name, _map_type(map_type), key_size, value_size, entries, flags, node)
        maps.append(_with_annotated_types(spec, btf))
        inner_indexes.append(inner_index)
    return {
        (section.number, symbol.value): spec._replace(inner=maps[index])
        if spec.type in MAP_OF_MAPS and index < len(maps)
        else spec
        for symbol, spec, index in zip(symbols, maps, inner_indexes, strict=True)
    }


def _with_annotated_types(spec: MapSpec, btf: Btf | None) -> MapSpec:
    """perf's bpf_map() and BPF_ANNOTATE_KV_PAIR put the types in a struct beside the map."""
    pair = btf.first(f"____btf_map_{spec.name}", Kind.STRUCT) if btf else None
    types = [member.type for member in pair.members[:2]] if pair else []
    if [found.size for found in types] != [spec.key_size, spec.value_size]:
        return spec
    return spec._replace(key_type=types[0], value_type=types[1])


def _btf_maps(elf: ElfFile, section: Section, btf: Btf | None, pointers: _Pointers) -> Definitions:
    """`pointers` gains those of each map that has first values."""
    table = btf.first(".maps", Kind.DATASEC) if btf else None
    if table is None:
        cause = "their definitions are types, and the object has no BTF for them"
        raise FormatError("cannot read the maps in .maps", cause, "compile with -g")
    found: Definitions = {}
    relocations = sorted(elf.relocations(section))
    starts = sorted([*(p.offset for p in table.placements), section.size])
    for variable, start, _ in table.placements:
        definition = variable.target.resolved
        with within(f"map {variable.name}"):
            spec = map_definition(variable.name, definition)
        if values := definition.member("values"):
            first = start + values.bit_offset // 8
            end = starts[min(bisect_right(starts, start), len(starts) - 1)]
            inside = slice(bisect_left(relocations, (first,)), bisect_left(relocations, (end,)))
            slots = {(r.offset - first) // POINTER_SIZE: r for r in relocations[inside]}
            pointers[section.number, start] = slots
        found[section.number, start] = spec
    return found


def map_definition(name: str, definition: Type, *, is_inner: bool = False) -> MapSpec:
    if definition.kind != Kind.STRUCT:
        raise FormatError(f"its definition is {definition}", remedy="a struct of __uint and __type")
    numbers: dict[str, int] = {}
    types: dict[str, Type] = {}
    inner = None
    for member in definition.members:
        if member.name in _NUMBERS:
            _set(numbers, _NUMBERS[member.name], _number(member))
        elif member.name in ("key", "value"):
            types[member.name] = _pointee(member.type, f"__type({member.name}, TYPE)")
            _set(numbers, f"{member.name}_size", types[member.name].size)
        elif member.name == "values" and not is_inner:
            held = _pointee(member.type.resolved.target, "__array(values, TYPE)").resolved
            _set(numbers, "value_size", 4)
            if held.kind != Kind.FUNC_PROTO:
                inner = map_definition(f"{name}.inner", held, is_inner=True)
        else:
            remedy = suggest(member.name, [*_NUMBERS, "key", "value"])
            raise FormatError(f"a definition cannot have {member.name!r} here", remedy=remedy)
    if not numbers.get("type"):
        raise FormatError("its definition has no type", remedy="__uint(type, BPF_MAP_TYPE_HASH)")
    if numbers.get("pinning", 0) > 1:
        raise FormatError("unknown pinning", remedy="LIBBPF_PIN_NONE or LIBBPF_PIN_BY_NAME")
    sizes = ("key_size", "value_size", "max_entries", "flags", "numa_node", "extra")
    key_size, value_size, entries, flags, node, extra = (numbers.get(key, 0) for key in sizes)
    return MapSpec(
        name, _map_type(numbers["type"]), key_size, value_size, entries, flags, node, extra,
        types.get("key"), types.get("value"), bool(numbers.get("pinning")), inner,
    )  # fmt: skip


def _set(numbers: dict[str, int], field: str, value: int) -> None:
    if numbers.setdefault(field, value) != value:
        cause = f"it says both {numbers[field]} and {value}"
        raise FormatError(f"its {field} is given twice", cause, "keep one")
    if value >> (64 if field == "extra" else 32):
        raise FormatError(f"its {field} of {value} is out of range")


def _number(member: BtfMember) -> int:
    """__uint is a pointer to an array of that length, and __ulong an enum with that value."""
    declared = member.type.resolved
    if declared.kind in ENUMS and len(declared.enumerators) == 1:
        return declared.enumerators[0][1]
    usage = f"__uint({member.name}, NUMBER)"
    array = _pointee(declared, usage).resolved
    if array.kind != Kind.ARRAY:
        raise FormatError(f"its {member.name} is declared as {declared}", remedy=usage)
    return array.length


def _pointee(declared: Type, usage: str) -> Type:
    if declared.resolved.kind != Kind.PTR:
        raise FormatError(f"a field of its definition is declared as {declared}", remedy=usage)
    return declared.resolved.target


def _map_type(number: int) -> int:
    try:
        return MapType(number)
    except ValueError:
        return number
