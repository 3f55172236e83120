"""C in bcc's dialect -> ObjectSpec."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from bpfload import text
from bpfload.abi.bpf import MapType
from bpfload.asm import opcodes as op
from bpfload.asm.builder import FP, U64, Listing, Register
from bpfload.asm.encoding import decode, label_jumps
from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import MapRef
from bpfload.bcc import source as rewriting
from bpfload.bcc import worker
from bpfload.btf.table import Btf
from bpfload.btf.types import Kind, Type
from bpfload.btf.writer import BtfWriter
from bpfload.elf.file import absolute, read_file
from bpfload.errors import BpfError, BpfWarning, FormatError, UnsupportedError, UsageError, within
from bpfload.linker.frame import frame_size
from bpfload.probe.grammar import parse_probe
from bpfload.probe.model import Probe
from bpfload.spec.model import MapSpec, ObjectSpec, ProgramSpec
from bpfload.spec.sections import parse_section

# A function's name, and the section that means the same. The first match wins.
CONVENTIONS = (
    (r"kprobe__(?:__x64_|__arm64_)?sys_(\w+)", r"ksyscall/\1"),
    (r"kretprobe__(?:__x64_|__arm64_)?sys_(\w+)", r"kretsyscall/\1"),
    (r"(kprobe|kretprobe|raw_tracepoint|lsm)__(\w+)", r"\1/\2"),
    (r"tracepoint__(\w+?)__(\w+)", r"tracepoint/\1/\2"),
    (r"kfunc__(?!vmlinux__)([a-z]\w*?)__(\w+)", r"fentry/\1:\2"),
    (r"kretfunc__(?!vmlinux__)([a-z]\w*?)__(\w+)", r"fexit/\1:\2"),
    (r"kfunc__(?:vmlinux__)?(\w+)", r"fentry/\1"),
    (r"kretfunc__(?:vmlinux__)?(\w+)", r"fexit/\1"),
    (r"kmod_ret__(\w+)", r"fmod_ret/\1"),
    (r"bpf_iter__(\w+)", r"iter/\1"),
    (r"syscall__\w+", "ksyscall"),
)
_BY_CONTEXT = {"__sk_buff": "socket", "xdp_md": "xdp", "bpf_perf_event_data": "perf_event"}
_MAPS_OF_MAPS = (MapType.ARRAY_OF_MAPS, MapType.HASH_OF_MAPS)
_INSTALL = "apt install python3-bpfcc, or dnf install python3-bcc; PyPI's bcc is another project"
# Words in bcc's output, and what to try.
_REMEDIES = {
    "Unable to find kernel headers": "apt install linux-headers-$(uname -r), or BCC_KERNEL_SOURCE",
    "Operation not permitted": "run as root: bcc creates the maps while it compiles",
}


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
        source = text.decode(bytes(read_file(name)))
        cflags = [*cflags, "-I" + os.path.dirname(absolute(name))]
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    with within(name):
        probes = {f: probe for f, hooks in attach.items() if (probe := _probe(source, f, hooks))}
        for function in probes:
            source = rewriting.take_fetched_arguments(source, function)
        compiled = _run_worker(rewriting.keep_types(source), cflags, name)
        btf, prototypes = _types(compiled["btf"], source, probes)
        tables = [t for t in compiled["tables"] if not t["name"].startswith(rewriting.TYPE_TABLE)]
        names = {table["fd"]: table["name"] for table in tables}
        programs, functions = {}, {}
        for function, code in compiled["functions"].items():
            section = _section(source, function, attach.get(function, ()))
            programs[function] = ProgramSpec(function, section, parse_section(section))
            insns = _link(label_jumps(decode(bytes.fromhex(code))), names)
            made = Function(function, tuple(insns), prototypes.get(function, 0), section, True)
            functions[function] = _receive_arguments(made) if function in probes else made
        maps = {table["name"]: _map(table, btf) for table in tables}
        return ObjectSpec(name, programs, functions, maps, license=compiled["license"], btf=btf)


def _is_definition(hook: str) -> bool:
    return bool(re.match(r"\s*\w+\s*=", hook))


def _probe(source: str, function: str, hooks: Sequence[str]) -> Probe | None:
    """The function's probe, if that has arguments for its parameters."""
    probes = [parse_probe(hook) if _is_definition(hook) else None for hook in hooks]
    fetching = [probe for probe in probes if probe and probe.args]
    if not fetching:
        return None
    if len(fetching) != len(hooks):
        raise UsageError(f"either all of {function}'s hooks must name arguments, or none")
    found = rewriting.definitions(source, function)
    if not found:
        raise UsageError(f"cannot find the definition of {function}", remedy="write it out in full")
    for probe in fetching:
        wanted = ["struct args *a"] if probe.args_struct else [f"long {a.name}" for a in probe.args]
        if any(len(definition.parameters) != 2 + len(wanted) for definition in found):
            raise UsageError(
                f"{function}'s parameters do not fit {probe}",
                "a probe passes ctx, an error code, and then its arguments",
                f"int {function}(struct pt_regs *ctx, int err, {', '.join(wanted)})",
            )
    return fetching[0]


def _run_worker(source: str, cflags: Sequence[str], name: str) -> Any:
    request = {"library": worker.LIBRARY, "source": source, "cflags": list(cflags)}
    command = [sys.executable, "-I", "-S", worker.__file__]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    said = text.printable(text.decode(done.stderr).strip(), keep="\n\t")
    said = said.replace("/virtual/main.c", name)
    if done.returncode == worker.NO_LIBRARY:
        raise UnsupportedError("bcc is not installed", said, _INSTALL)
    if done.returncode:
        remedy = next((remedy for words, remedy in _REMEDIES.items() if words in said), "")
        kind = FormatError if done.returncode == worker.NOT_COMPILED and not remedy else BpfError
        raise kind("bcc cannot compile it", said or f"it ended with {done.returncode}", remedy)
    if "warning:" in said:
        warnings.warn(f"bcc: {said}", BpfWarning, stacklevel=4)
    return json.loads(done.stdout)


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


def _section(source: str, function: str, hooks: Sequence[str]) -> str:
    for hook in hooks:
        if _is_definition(hook):
            return "kprobe"
        if re.fullmatch(r"[\w*]+:[\w*]+", hook):
            return "tracepoint"
        if re.match(r"\.{0,2}/.*:", hook):
            return "uprobe"
        if match := re.match(r"([a-z_.]+)/", hook):
            try:
                parse_section(match[1])
            except BpfError:
                continue
            return match[1]
    for pattern, template in CONVENTIONS:
        if match := re.fullmatch(pattern, function):
            return match.expand(template)
    contexts = " ".join(
        p for d in rewriting.definitions(source, function) for p in d.parameters[:1]
    )
    return next((kind for struct, kind in _BY_CONTEXT.items() if struct in contexts), "kprobe")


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
    if spec.type in _MAPS_OF_MAPS:
        raise UnsupportedError(f"bcc does not say what the maps in {spec.name} look like")
    if table["fields"] and btf:
        value = _event_type(table["fields"], btf)
    return spec._replace(key_type=key, value_type=value)


def _event_type(fields: list[str], btf: Btf) -> Type | None:
    """The one struct with the members that bcc saw submitted."""
    found = [s for s in btf.of_kind(Kind.STRUCT) if [m.name for m in s.members] == fields]
    return found[0] if len(found) == 1 else None
