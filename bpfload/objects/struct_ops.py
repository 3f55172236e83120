"""The variables of `.struct_ops`: structs of programs and data that the kernel calls into."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from bpfload.errors import FormatError, within
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind, Type
from bpfload.formats.elf.file import ElfFile, Section
from bpfload.objects.hooks import OpsMember
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, VariableSpec
from bpfload.objects.symbols import function_names, name_pointed_to


def with_struct_ops(spec: ObjectSpec, elf: ElfFile, sections: Iterable[Section]) -> ObjectSpec:
    maps = dict(spec.maps)
    found = list(_read(elf, spec.btf, sections))
    for each in found:
        if maps.setdefault(each.name, each) is not each:
            raise FormatError(f"two maps are named {each.name}", remedy="rename one")
    return spec._replace(
        maps=maps,
        programs=_with_hooks(spec.programs, found),
        variables={**spec.variables, **{v.name: v for v in _data_members(found)}},
    )


def _read(elf: ElfFile, btf: Btf | None, sections: Iterable[Section]) -> Iterator[MapSpec]:
    """Each is a map, whose `slots` name the programs by the index of their member."""
    for section in sections:
        table = btf.first(section.name, Kind.DATASEC) if btf else None
        if table is None:
            cause = "members are matched by name, and the object has no BTF for them"
            raise FormatError(f"cannot read {section.name}", cause, "compile with -g")
        data = elf.contents(section)
        names = function_names(elf)
        functions = {
            r.offset: name_pointed_to(elf, data, r, names) for r in elf.relocations(section)
        }
        for variable, start, _ in table.placements:
            with within(f"struct_ops {variable.name}"):
                yield _map(variable, section, data, start, functions)


def _data_members(maps: Iterable[MapSpec]) -> Iterator[VariableSpec]:
    """They are constants, named MAP.MEMBER."""
    for spec in maps:
        for name, declared, bit_offset, bits in declared_type(spec).members:
            if name and declared.size and not bits and declared.resolved.kind != Kind.PTR:
                place = (bit_offset // 8, declared.size)
                yield VariableSpec(f"{spec.name}.{name}", spec.name, *place, declared, True)


def _with_hooks(
    programs: Mapping[str, ProgramSpec], maps: Sequence[MapSpec]
) -> dict[str, ProgramSpec]:
    """A program's hook is a member that holds it, and it is optional if all those are."""
    hooked, names = dict(programs), {spec.name for spec in maps}
    for name, program in programs.items():
        if isinstance(hook := program.kind.hook, OpsMember) and hook.map not in names:
            hooked[name] = program._replace(kind=program.kind._replace(hook=None))  # a mere remark
    for spec in sorted(maps, key=lambda spec: spec.optional):
        for index, name in spec.slots.items():
            kind = hooked[name].kind if name in hooked else None
            if kind and kind.prog_type == ProgType.STRUCT_OPS and not kind.hook:
                hook = OpsMember(spec.name, declared_type(spec).members[index].name)
                kind = kind._replace(hook=hook, optional=spec.optional)
                hooked[name] = hooked[name]._replace(kind=kind)
    return hooked


def declared_type(spec: MapSpec) -> Type:
    assert spec.value_type
    return spec.value_type


def _map(
    variable: Type, section: Section, data: bytes, start: int, functions: Mapping[int, str]
) -> MapSpec:
    declared = variable.target.resolved
    if declared.kind != Kind.STRUCT or not declared.name:
        remedy = "a struct with the name of the kernel's, such as tcp_congestion_ops"
        raise FormatError(f"it is declared as {variable.target}", remedy=remedy)
    ends = (m.bit_offset + (m.bit_size or 8 * m.type.size) for m in declared.members)
    if start + declared.size > len(data) or max(ends, default=0) > 8 * declared.size:
        raise FormatError(f"it does not lie inside {section.name}", remedy="rebuild the object")
    value, slots = bytearray(data[start : start + declared.size]), {}
    pointers = {
        member.bit_offset // 8: index
        for index, member in enumerate(declared.members)
        if member.type.resolved.kind == Kind.PTR
    }
    for at in (offset - start for offset in functions if 0 <= offset - start < declared.size):
        if at not in pointers:
            cause = "only a member that is itself a pointer can hold a program"
            raise FormatError(f"it has an address at offset {at}", cause, "leave that part zero")
        slots[pointers[at]] = functions[start + at]
        value[at : at + 8] = bytes(8)
    return MapSpec(
        variable.name, MapType.STRUCT_OPS, 4, declared.size, 1, value_type=declared, slots=slots,
        data=bytes(value), optional=section.name.startswith("?"),
    )  # fmt: skip
