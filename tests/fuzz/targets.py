"""Everything that bpfload parses. Each target takes bytes, and returns or raises a BpfError.

Damage often shows long after reading, so a target goes on to use what it read. None loads anything
into the kernel.
"""

import contextlib
import functools
import io
import json
import mmap
import os
import random
import re
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import bpfload
from bpfload import text
from bpfload.cli.main import build_parser
from bpfload.errors import BpfError, FormatError
from bpfload.explain.dot import draw
from bpfload.explain.text import explain
from bpfload.formats.btf.table import Btf
from bpfload.formats.cpython.interpreter import interpreter_in
from bpfload.formats.cpython.lines import InstructionLines
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.split import SplitFiles
from bpfload.formats.dwarf.units import Dwarf
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.go_types import find_types
from bpfload.formats.image import Image
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.events import arrays
from bpfload.kernel.events.buffers import RingBuffer
from bpfload.kernel.events.reader import Reader
from bpfload.kernel.host.containers import NODE_ROOT, membership
from bpfload.kernel.linux.ring import map_ring
from bpfload.lang import codec
from bpfload.lang.btf_types import from_btf
from bpfload.lang.definitions import parse_definition
from bpfload.lang.ir import Const
from bpfload.lang.model import Bounds
from bpfload.lang.parser import parse_expression
from bpfload.lang.render import render, to_json
from bpfload.lang.views import go_interfaces
from bpfload.metrics.addresses import listening_address, receiver_url
from bpfload.metrics.names import label_names, label_value, metric_name
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.objects.sections import parse_section
from bpfload.planner import planner
from bpfload.planner.plan import Options
from bpfload.planner.prologue import prologue
from bpfload.sites import survey
from bpfload.sites.resolve import resolve
from bpfload.stacks import expressions
from bpfload.stacks.binary import MappedFile
from bpfload.trace import events
from bpfload.trace.tables import compile_tables
from support import kernel
from support.mini_kernel import MODULE, mini_kernel
from tests.cli import floods
from tests.fuzz import mutation, seeds, sources, traced_memory

_SMALL_VALUE = 4096
_NOPS = b"\x96" * 96


class FuzzTarget(NamedTuple):
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    mutate: Callable
    quick_runs: int  # how many inputs the tests try
    is_native: bool = False  # it tries the extension, and so is worth the sanitizers' cost


class Buffer(RingBuffer):
    def __init__(self, *rings):
        self.size, self.rings = seeds.RING_SIZE, rings
        self._source, self._spool, self._lost = None, None, 0


def each(*steps):
    """Take every step, though some are refused. Then raise the first refusal."""
    refusals = []
    for step in steps:
        try:
            step()
        except BpfError as error:
            refusals.append(error)
            if isinstance(error.__cause__, MemoryError):
                raise
    if refusals:
        raise refusals[0]


def an_object(data):
    path = _saved(data)
    each(
        lambda: _command("disasm", "--btf", path),
        lambda: _command("inspect", path),
        lambda: compile("\n".join(bpfload.stubs_of(path)), "stubs", "exec"),
        lambda: _explained(bpfload.plan(data, _target())),
        lambda: _use_types(bpfload.read(data)),
    )


def linked_objects(data):
    first = seeds.bpf_object("../objects/first.bpf.c")
    bpfload.read(bpfload.link([first, data]))


def kernel_types(data):
    btf = Btf(data)
    each(
        lambda: _explained(bpfload.plan(_spec(), _target_with(btf=btf))),
        lambda: _fetch("null_lseek file->f_inode->i_ino", _target_with(btf=btf, debug_files={})),
        *(functools.partial(_convert, btf, number) for number in range(1, btf.end_id)),
    )


def a_program(data):
    # A Target remembers the files that it has read, so each input gets its own.
    path, target = _saved(data), _target_with()
    usdt = {"by_name": f"usdt/{path}:shop:sold"}
    each(
        *(functools.partial(_fetch, probe, target, binary=path) for probe in seeds.PROBES),
        lambda: survey.lines(parse_definition("handle", binary=path), target),
        lambda: bpfload.plan(_spec("probes.bpf.c"), target, only="by_name", attach=usdt),
        lambda: _symbolize(ElfFile(data)),
    )


def debug_entries(data):
    """Only what the extension scans, and so far more inputs than whole programs allow."""
    end = 8 + int.from_bytes(data[:2], "little")
    sections = seeds.debug_sections("clang" if data[2:3] == b"c" else "gcc")
    sections = sections | {"abbrev": data[8:end], "info": data[end:]}
    info = DebugInfo(Dwarf(lambda name: sections.get(name, b"")), SplitFiles([], ""), None, bool)
    kinds = "functions", "variables", "types"
    each(
        lambda: [unit.outline for unit in info.units()],
        *(lambda kind=kind: next(info.find(kind, "*"), None) for kind in kinds),
    )


def a_module(data):
    target = _target_with(debug_files={MODULE: _saved(data)})
    _fetch("widget_ioctl widget->owner->f_mode command", target, module=MODULE)


def a_location(data):
    with contextlib.suppress(LookupError):
        expressions.evaluate(data, [0], dict.fromkeys(range(17), 8), lambda address: address)
    template = seeds.program("-g0", source="located.s").read_bytes()
    path = _saved(template.replace(_NOPS, data[: len(_NOPS)].rjust(len(_NOPS), _NOPS[:1])))
    _fetch("_start value", _target_with(), binary=path)


def a_definition(data):
    section = text.c_string(data).replace("PROGRAM", str(seeds.program()))
    spec = _spec("probes.bpf.c")
    program = spec.programs["by_name"]._replace(section=section, kind=parse_section(section))
    _explained(bpfload.plan(spec._replace(programs={"by_name": program}), _target()))


def a_condition(data):
    parse_expression(text.c_string(data))


def a_script(data):
    sources.a_script(data, _folder().name)


def a_setting(data):
    line = text.c_string(data)
    name, _, value = line.partition("=")
    options = Options(terms=line) if line.startswith("map:") else Options(constants={name: value})
    planner.plan(_spec(), _target(), options)


def an_address_or_a_name(data):
    words = text.c_string(data)
    for name in (metric_name(words), *label_names(words.split(","))):
        assert re.fullmatch("[a-z][a-z0-9_]*", name)
    label_value(words).encode()
    (receiver_url if "/" in words else listening_address)(words.partition(",")[0])


def a_container(data):
    """A cgroup's path, and on the next lines what each runtime has written of it."""
    path, _, contents = data.partition(b"\n")
    with mock.patch.dict(os.environ, {NODE_ROOT: _folder().name}):
        for name in seeds.CONTAINER_FILES:
            Path(_folder().name, name).parent.mkdir(parents=True, exist_ok=True)
            _saved(contents, name)
        found = membership(text.c_string(path))
    assert all(isinstance(field, str) for field in found)
    if not found.container_id:
        raise BpfError("it is no container's")


def a_listing(data):
    unit = assemble_unit(text.decode(data))
    if sum(len(section.data) for section in unit.sections.values()) < 1 << 16:
        built = unit.to_elf()
        each(lambda: an_object(built), lambda: _command("step", "--limit=100", _saved(data)))


def a_table_of_lines(data):
    """A code object's, as a traced program may have made it up."""
    for minor in (10, 11):
        lines = InstructionLines(data, 1, minor)
        assert all((lines.at(n) or 0) >= 0 for n in (5, -1, 1 << 30, 0))
    if InstructionLines(data, 1, sys.version_info.minor).at(30) is None:
        raise BpfError("the instruction has no line")  # which is all that a refusal means here


def an_interpreter(data):
    found = interpreter_in(ElfFile(data))
    if not (found and found.layout):
        raise BpfError("it is no CPython that is known")


def a_symbol_list(data):
    target = _target_with(kallsyms=Kallsyms(data))
    each(
        lambda: _fetch("cleanup @jiffies", target),
        lambda: _explained(bpfload.plan(_spec(), target)),
        lambda: _command("report", "-i", _saved(seeds.recordings()[0], "perf.data"),
                         "--kallsyms", _saved(data)),
    )  # fmt: skip


def a_recording(data):
    report = functools.partial(_command, "report", "-i", _saved(data))
    views = ([], ["-D"], ["--json"], ["--folded"], ["--flamegraph", os.devnull])
    views += (["--no-interpreter"],)
    each(*(functools.partial(report, *view) for view in (*views, ["--pprof", os.devnull])))


def a_ring(data):
    """A file stands in for the kernel's memory."""
    flags, start = struct.unpack_from("=B7xQ", data.ljust(16, b"\0"))
    is_perf, way, size, page = flags & 1, flags >> 1 & 3, seeds.RING_SIZE, mmap.PAGESIZE
    records = data[16 : 16 + size]
    head, split = struct.pack("=Q", (start + len(records)) % 2**64), size - start % size
    content = records.ljust(size, b"\0")
    if is_perf:
        pages = (bytes(1024) + head + data[8:16]).ljust(page, b"\0")
    else:
        pages = data[8:16].ljust(page, b"\0") + head.ljust(page, b"\0")
    with open(_saved(pages + content[split:] + content[:split]), "r+b") as file:
        ring = map_ring(file.fileno(), size, is_perf=bool(is_perf))
    buffer = Buffer(ring)
    if way == 2:
        buffer.take = lambda pad_to: ring.take_timed(pad_to, 2**63)[0]
    event = _spec().btf.first("event")
    with contextlib.closing(Reader("ring", buffer, None, event)) as reader:
        while len(batch := reader.read_array() if way == 1 else reader.read()):
            if way != 1:
                json.dumps(to_json(batch))


def a_trace(data):
    from bpfload._native import TraceFormatter
    from bpfload.trace import tracer

    records, stream = [], io.BytesIO(data)
    while size := int.from_bytes(stream.read(2), "little"):
        records.append(stream.read(size))
    for style in (tracer.TEXT, tracer.JSON, tracer.PYTHON):
        formatter = TraceFormatter(_tables(), style, utf8=len(data) % 2, timeline=True)
        try:
            outputs = formatter.feed(records), formatter.idle(2**40, 0, 1), formatter.finish(0, 1)
        except ValueError as error:  # as the tracer does
            raise BpfError(str(error)) from None
        rows = b"".join(rows for rows, _ in outputs)
        if style == tracer.PYTHON:
            list(events.parse(rows))
        elif style == tracer.JSON:
            list(map(json.loads, rows.splitlines()))
        else:
            assert not any(byte < 32 and byte != 10 for byte in rows), "a control character"


def a_flood(data):
    """A seed for types, and then the bytes of their values. The extension must match Python."""
    chance = random.Random(data[:2])
    for as_json in (False, True):
        floods.compare_hits(chance, as_json, data[2:])
        floods.compare_events(chance, as_json, data[2:])
    if data[:2] != b"ok":
        raise BpfError("these are other types")  # which is all that a refusal means here


def go_tables(data):
    sound, places, main, _ = seeds.go_program()
    changed, size = bytearray(sound), seeds.GO_WINDOW
    for number, at in enumerate(places):
        changed[at : at + size] = data[number * size :][:size].ljust(size, b"\0")
    image = Image(ElfFile(bytes(changed)))
    binary = MappedFile(image.elf, "subject")
    binary._inlines = None  # so that Go's table is asked, as in a stripped file
    for offset in range(0, main.size, 16):
        binary.inlined(image.elf.file_offset(main.address + offset))
    if types := find_types(image.go_table, image.symbols):
        assert all(name for name, _ in types.implementers("error"))
        capture = go_interfaces.capture(types, Const(0), Const(0), Bounds(), 256)
        value = capture.decode(data[len(places) * size :].ljust(capture.size, b"\0"))
        json.dumps(to_json(value))
        assert render(value).isprintable()
        if "/x" not in render(value):
            raise FormatError("the error's path is missing")


TARGETS = {
    "object": FuzzTarget(an_object, seeds.objects, mutation.elf, 150),
    "link": FuzzTarget(linked_objects, seeds.linkable, mutation.elf, 60),
    "rustc": FuzzTarget(an_object, seeds.rust_objects, mutation.elf, 15),
    "btf": FuzzTarget(kernel_types, seeds.btf, mutation.binary, 200, True),
    "program": FuzzTarget(a_program, seeds.programs, mutation.elf, 60, True),
    "entries": FuzzTarget(debug_entries, seeds.entries, mutation.binary, 300, True),
    "go": FuzzTarget(go_tables, seeds.go_tables, mutation.binary, 40),
    "module": FuzzTarget(a_module, seeds.modules, mutation.elf, 100),
    "location": FuzzTarget(a_location, seeds.locations, mutation.opcodes, 200),
    "definition": FuzzTarget(a_definition, seeds.definitions, mutation.words, 300),
    "condition": FuzzTarget(a_condition, seeds.conditions, mutation.words, 1000),
    "expression": FuzzTarget(sources.an_expression, sources.expressions, mutation.words, 60),
    "script": FuzzTarget(a_script, sources.scripts, mutation.words, 40),
    "name": FuzzTarget(sources.a_function_name, sources.function_names, mutation.words, 200),
    "format": FuzzTarget(sources.a_print_format, sources.print_formats, mutation.words, 100),
    "setting": FuzzTarget(a_setting, seeds.settings, mutation.words, 400),
    "metric": FuzzTarget(an_address_or_a_name, seeds.metric_words, mutation.words, 300),
    "container": FuzzTarget(a_container, seeds.containers, mutation.words, 100),
    "listing": FuzzTarget(a_listing, seeds.listings, mutation.words, 150),
    "linetable": FuzzTarget(a_table_of_lines, seeds.line_tables, mutation.binary, 200),
    "cpython": FuzzTarget(an_interpreter, seeds.interpreters, mutation.elf, 100),
    "code": FuzzTarget(traced_memory.a_code_object, traced_memory.codes, mutation.binary, 100),
    **{
        language: FuzzTarget(*traced_memory.values_of(language), mutation.binary, 40)
        for language in ("cpp-values", "rust-values", "go-values", "python-values")
    },
    "kallsyms": FuzzTarget(a_symbol_list, seeds.symbol_lists, mutation.words, 40),
    "recording": FuzzTarget(a_recording, seeds.recordings, mutation.binary, 80, True),
    "ring": FuzzTarget(a_ring, seeds.rings, mutation.binary, 500, True),
    "trace": FuzzTarget(a_trace, seeds.traces, mutation.binary, 1000, True),
    "flood": FuzzTarget(a_flood, lambda: [b"ok" + floods.AWKWARD[:64]], mutation.binary, 40, True),
}


def _command(*words):
    arguments = _parser(words[0]).parse_args(words)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        arguments.run_subcommand(arguments)
    assert out.getvalue().replace("\n", "").replace("\t", "").isprintable(), "a control character"


def _explained(plan):
    return [*explain(plan, {}), *draw(plan)]


def _fetch(definition, target, **place):
    for site in resolve(parse_definition(definition, **place), target, allow_missing=True).sites:
        for fetch in site.fetches:
            assert f"{site} {fetch.type} {fetch.location}"
            if fetch.type.is_scalar:
                str(prologue(site._replace(fetches=(fetch,)), target.arch))


def _symbolize(elf):
    binary = MappedFile(elf, "subject")
    text_section = elf.section(".text")
    for offset in range(0, 256, 24) if text_section else ():
        for ask in (binary.symbol, binary.inlined, binary.unwind_row):
            ask(text_section.offset + offset)


def _use_types(spec):
    """As a session does with what it finds in maps and buffers."""
    for found in spec.maps.values():
        for declared in filter(None, (found.key_type, found.value_type)):
            _convert(declared.btf, declared.id)
    if event := spec.btf and spec.btf.first("event"):
        Reader("events", Buffer(), None, event)
        arrays.dtype(from_btf(event))


def _convert(btf, number):
    declared = btf[number]
    assert str(declared)
    if 0 < declared.size <= _SMALL_VALUE:
        value = codec.decode(declared, bytes(n % 251 for n in range(declared.size)))
        json.dumps(to_json(value))
        codec.encode(declared, codec.decode(declared, bytes(declared.size)))


def _saved(data, name="input"):
    path = Path(_folder().name, name)
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return str(path)


def _target_with(**changes):
    return mini_kernel().target(**changes)


_folder = functools.cache(tempfile.TemporaryDirectory)
_target = functools.cache(_target_with)


@functools.cache
def _parser(command):
    return build_parser([command])


@functools.cache
def _spec(source="everything.bpf.c"):
    return bpfload.read(seeds.bpf_object(source))


@functools.cache
def _tables():
    elf = ElfFile.open(kernel("6.1").vmlinux)
    btf = Btf(elf.contents(elf.section(".BTF")))
    return compile_tables(seeds.TRACED_ABIS, btf, fd_paths=True).for_formatter()
