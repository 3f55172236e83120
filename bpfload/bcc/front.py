"""C in bcc's dialect -> ObjectSpec."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, U64, Listing, Register
from bpfload.asm.encoding import decode, label_jumps
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import MapRef
from bpfload.bcc import source as rewriting
from bpfload.bcc.compiler import run_compiler
from bpfload.bcc.hooks import fetching_probe, needs_unwrapping, section_of
from bpfload.errors import UnsupportedError, UsageError, within
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind, Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import absolute, read_file
from bpfload.lang.model import Probe
from bpfload.objects.maps import MAP_OF_MAPS
from bpfload.objects.sections import parse_section
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec
from bpfload.planner.stack_depth import frame_size

_TRACE_PIPE = "/sys/kernel/tracing/trace_pipe"


def compile_bcc(
    path: str | os.PathLike[str] | None,
    source: str | None,
    attach: Mapping[str, Sequence[str]],
    cflags: Sequence[str],
) -> ObjectSpec:
    if (path is None) == (source is None):
        raise UsageError("give either a path or text")
    name = "<text>" if path is None else os.fspath(path)
    if source is None:
        source = str(read_file(name), "utf-8", "surrogateescape")
        cflags = [*cflags, "-I" + os.path.dirname(absolute(name))]
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    with within(name):
        probes = {
            f: probe for f, hooks in attach.items() if (probe := fetching_probe(source, f, hooks))
        }
        for function in probes:
            source = rewriting.take_fetched_arguments(source, function)
        compiled = _compile(source, attach, cflags, name)
        btf, prototypes = _types(compiled["btf"], source, probes)
        tables = [t for t in compiled["tables"] if not t["name"].startswith(rewriting.TYPE_TABLE)]
        names = {table["fd"]: table["name"] for table in tables}
        programs, functions = {}, {}
        for function, code in compiled["functions"].items():
            section = section_of(source, function, attach.get(function, ()))
            programs[function] = ProgramSpec(function, section, parse_section(section))
            insns = _link(label_jumps(decode(bytes.fromhex(code))), names)
            made = Function(function, tuple(insns), prototypes.get(function, 0), section, True)
            functions[function] = _receive_arguments(made) if function in probes else made
        pins = rewriting.pinned_tables(source)
        maps = {t["name"]: _map(t, btf)._replace(pin_path=pins.get(t["name"], "")) for t in tables}
        return ObjectSpec(
            name, programs, functions, _with_inner_maps(maps, source),
            license=compiled["license"], btf=btf, histograms=_histograms(maps, source),
            shown_as=_shown_as(tables, btf, source),
            warnings=tuple(_surprises(functions.values())),
        )  # fmt: skip


def _compile(
    source: str, attach: Mapping[str, Sequence[str]], cflags: Sequence[str], name: str
) -> dict[str, Any]:
    """Run bcc. It finds a system call's parameters only for a name that starts with syscall__."""
    own_names = {}
    for function in rewriting.function_names(source):
        if needs_unwrapping(source, function, attach.get(function, ())):
            own_names[f"syscall___{function}"] = function
            source = rewriting.renamed(source, function, f"syscall___{function}")
    compiled = run_compiler(rewriting.keep_types(source), cflags, name)
    functions = {own_names.get(f, f): code for f, code in compiled["functions"].items()}
    return {**compiled, "functions": functions}


def _surprises(functions: Iterable[Function]) -> Iterator[str]:
    for function in functions:
        if any(i.is_call and i.imm == Helper.trace_printk for i in function.insns):
            yield f"{function.name} prints to the kernel's log of traces: read {_TRACE_PIPE}"


def _types(raw: str, source: str, probes: Mapping[str, Probe]) -> tuple[Btf | None, dict[str, int]]:
    """bcc's BTF, and in it the prototypes that `args=struct` needs, which bcc has cut to ctx."""
    if not raw:
        return None, {}
    btf, prototypes = Btf(bytes.fromhex(raw)), {}
    writer = BtfWriter(btf)
    for function, probe in probes.items():
        declared = rewriting.definitions(source, function)[0].parameters[-1]
        tag = re.search(r"(\w+)\s*\*", declared)
        layout = btf.first(tag[1], Kind.STRUCT, Kind.TYPEDEF) if tag else None
        if probe.args_struct and layout:
            number = writer.integer("int", 4, signed=True)
            parameters = {"ctx": writer.pointer(0), "err": number, "a": writer.pointer(layout.id)}
            prototype = writer.prototype(number, parameters.items())
            prototypes[function] = writer.add(Kind.FUNC, function, prototype)
    return Btf(writer.to_bytes()), prototypes


def _link(insns: list[Insn], tables: Mapping[int, str]) -> list[Insn]:
    """bcc has put its own fds in the instructions."""
    for index, insn in enumerate(insns):
        if insn.opcode == op.LOAD_WIDE and insn.src == op.PSEUDO_MAP_FD:
            if insn.imm not in tables:
                raise UnsupportedError("a function uses a table that the source does not define")
            insns[index] = insn._replace(src=0, imm=0, ref=MapRef(tables[insn.imm]))
        elif insn.is_call and insn.src:
            remedy = "make the callee static, so that bcc inlines it"
            raise UnsupportedError("bcc cannot link a call between functions", remedy=remedy)
    return insns


def _receive_arguments(function: Function) -> Function:
    """Keep r2 to r5 below the function's frame, where the marked loads then find them."""
    code, frame = Listing(), frame_size(function)
    marked = [
        i for i in function.insns if (i.opcode, i.src) == (op.LOAD_WIDE, rewriting.ARGUMENT_MARK)
    ]
    registers = sorted({insn.imm for insn in marked})
    slots = {register: FP[-frame - 8 * (1 + index)] for index, register in enumerate(registers)}
    if frame + 8 * len(slots) > op.STACK_SIZE:
        cause = f"it uses {frame} of {op.STACK_SIZE} bytes, and they need {8 * len(slots)}"
        raise UsageError(f"{function.name} leaves no stack for its arguments", cause)
    for register, slot in slots.items():
        code.store(U64, slot, Register(register), why="keep what the prologue passed")
    for insn in function.insns:
        if insn in marked:
            for label in insn.labels:
                code.place(label)
            code.load(U64, Register(insn.dst), slots[insn.imm], why="a parameter")
        else:
            code.emit(insn)
    return function._replace(insns=tuple(code))


def _map(table: Mapping[str, Any], btf: Btf | None) -> MapSpec:
    key, value = (btf[type_id] if btf and type_id else None for type_id in table["types"])
    spec = MapSpec(table["name"], *table["shape"])
    if len(candidates := _event_types(table, btf)) == 1:
        [value] = candidates
    return spec._replace(key_type=key, value_type=value)


def _with_inner_maps(maps: dict[str, MapSpec], source: str) -> dict[str, MapSpec]:
    """The kernel does not tell what a map of maps holds, so the source must."""
    for name, spec in maps.items():
        if spec.type in MAP_OF_MAPS:
            inner = maps.get(rewriting.inner_table(source, name))
            if inner is None:
                remedy = f'write out BPF_HASH_OF_MAPS({name}, KEY, "INNER", SIZE), or the array'
                raise UnsupportedError(f"cannot tell what the maps in {name} look like", "", remedy)
            maps[name] = spec._replace(inner=inner)
    return maps


def _histograms(maps: Mapping[str, MapSpec], source: str) -> dict[str, str]:
    found = {}
    for name, spec in maps.items():
        key = spec.key_type and spec.key_type.resolved
        members = [member.name for member in key.members] if key and key.kind == Kind.STRUCT else []
        if (slot := rewriting.logarithm_in_key(source, name, members)) is not None:
            found[name] = slot
    return found


def _shown_as(tables: Iterable[Mapping[str, Any]], btf: Btf | None, source: str) -> dict[str, str]:
    """Where the members' names fit several structs, as for IPv4 and IPv6, the source decides."""
    found = {}
    for table in tables:
        candidates = {struct.name for struct in _event_types(table, btf)}
        sent = rewriting.submitted_structs(source, table["name"])
        if len(candidates) > 1 and len(sent) == 1 and sent <= candidates:
            found[table["name"]] = f"struct {sent.pop()}"
    return found


def _event_types(table: Mapping[str, Any], btf: Btf | None) -> list[Type]:
    """The structs with the members that bcc saw submitted."""
    if not (btf and table["fields"]):
        return []
    return [s for s in btf.of_kind(Kind.STRUCT) if [m.name for m in s.members] == table["fields"]]
