"""bpfload inspect"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from enum import Enum

from bpfload import api
from bpfload.asm.encoding import positions
from bpfload.cli.output import add_output_arguments, open_output, warn
from bpfload.lang import codec
from bpfload.lang.render import to_json
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, VariableSpec
from bpfload.table import table

EXAMPLES = """\
bpfload inspect opensnoop.bpf.o
bpfload inspect --json count.bpf.c | jq 'select(.kind == "map")'"""

_Row = dict[str, object]
_COLUMNS = {
    "object": ("path", "license", "byte_order", "btf"),
    "program": ("name", "type", "instructions", "attached", "section"),
    "map": ("name", "type", "max_entries", "key", "value"),
    "variable": ("name", "section", "type", "constant", "value"),
    "extern": ("name", "section", "weak"),
}
_LONGEST_CELL = 100
_LARGEST_VALUE = 4096  # bytes of a variable whose initial value is still shown


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("object", metavar="OBJ", help="a .o, a .c to compile, or a script (.py)")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    spec = api.read(args.object)
    if spec.script:  # the probed code decides its maps' types, and its instructions
        spec = api.plan(spec, system_wide=True).spec
    groups = list(_describe(spec))
    with open_output(args) as out:
        for kind, rows in groups:
            columns = _COLUMNS[kind]
            heads = [kind.upper(), *(name.upper() for name in columns[1:])]
            lines = table(heads, ([_cell(row[name]) for name in columns] for row in rows))
            out.results(({"kind": kind, **row} for row in rows), [*lines, ""] if rows else [])
    for name, section, meaning in () if args.json else spec.programs.values():
        if meaning.refusal:
            warn(f"{name} cannot be loaded: section {section!r}: {meaning.refusal.what}")
    return 0


def _describe(spec: ObjectSpec) -> Iterator[tuple[str, list[_Row]]]:
    about = {"path": spec.path, "license": spec.license, "version": spec.version}
    yield "object", [{**about, "byte_order": spec.byte_order, "btf": spec.btf is not None}]
    yield "program", [_program(spec, program) for program in spec.programs.values()]
    yield "map", [_map(found) for found in spec.maps.values()]
    yield "variable", [_variable(spec, variable) for variable in spec.variables.values()]
    externs = spec.externs.values()
    yield "extern", [{"name": e.name, "section": e.section, "weak": e.weak} for e in externs]


def _program(spec: ObjectSpec, program: ProgramSpec) -> _Row:
    kind, variants = program.kind, spec.variants.get(program.name)
    function = spec.functions[variants[0].function if variants else program.name]
    return {
        "name": program.name,
        "section": program.section,
        "type": None if kind.refusal else kind.prog_type.name.lower(),
        "instructions": positions(function.insns)[-1],
        "attached": kind.hook is not None and not kind.tail_call_only and not kind.optional,
        "tail_call_only": kind.tail_call_only,
        "optional": kind.optional,
        "error": kind.refusal and str(kind.refusal),
    }


def _map(spec: MapSpec) -> _Row:
    return {
        "name": spec.name,
        "type": spec.type.name.lower() if isinstance(spec.type, Enum) else str(spec.type),
        "key_size": spec.key_size,
        "value_size": spec.value_size,
        "max_entries": spec.max_entries,
        "flags": spec.flags,
        "key": str(spec.key_type or f"{spec.key_size} bytes"),
        "value": str((spec.data is None and spec.value_type) or f"{spec.value_size} bytes"),
    }


def _variable(spec: ObjectSpec, variable: VariableSpec) -> _Row:
    value = None
    if variable.size <= _LARGEST_VALUE:
        data = (spec.maps[variable.map].data or b"")[variable.offset :][: variable.size]
        value = to_json(codec.decode(variable.type, data.ljust(variable.size, b"\0")))
    return {
        "name": variable.name,
        "section": variable.map,
        "size": variable.size,
        "type": str(variable.type or f"{variable.size} bytes"),
        "constant": variable.constant,
        "value": value,
    }


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | dict) and len(str(value)) > _LONGEST_CELL:
        return str(value)[: _LONGEST_CELL - 3] + "..."
    return "-" if value is None else value
