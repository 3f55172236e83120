"""Targets for what a traced program holds in its memory, all of which it may have made up.

A probe's code runs in the interpreter on that memory, and its hit is decoded and shown.
"""

import functools
import json
import struct
from unittest import mock

import bpfload
from bpfload.errors import BpfError
from bpfload.formats.cpython.versions import LAYOUTS
from bpfload.lang.render import render, to_json
from bpfload.perfdata.records import Ksymbol
from bpfload.query.program import HITS
from bpfload.stacks.python import news
from bpfload.stacks.python_symbols import line_named, symbol_for
from bpfload.vm.memory import Fault
from bpfload.vm.one_call import OneCall
from support import compile_go, compile_native
from tests.views import test_cpp, test_rust, test_step

_LINE = 64  # bytes; an input has each line of the memory that is not all zeros
_STEPS = 1 << 20
_HEAP = 0x7000_0000


class Scene:
    """A probe that is compiled once, with the memory that gives it sound values."""

    def __init__(self, program, definition, **given):
        with mock.patch.object(OneCall, "start", autospec=True, side_effect=OneCall.start) as start:
            self._run = bpfload.ProbeExecution(definition, binary=program, **given)
        self._call, self._sound = start.call_args.args[0], self._run.hit.args
        self._call._at_hit.clear()  # the values are in the memory now
        self._lines = [
            memoryview(region.data)[at : at + _LINE]
            for region in self._run.machine.memory._regions.values()
            for at in (range(0, len(region.data), _LINE) if not region.name else ())
            if any(region.data[at : at + _LINE])
        ]
        self.seed = b"".join(self._lines)

    def show(self, data):
        for line in self._lines:
            line[:], data = data[: len(line)].ljust(len(line), b"\0"), data[len(line) :]
        self._run.machine.maps[HITS].queue.clear()
        try:
            list(self._call.start(_STEPS))
        except Fault as fault:
            raise AssertionError("the probe's own code went astray") from fault
        values = self._run.hit.args
        json.dumps(to_json(values))
        assert render(values).isprintable()
        if to_json(values) != to_json(self._sound):
            raise BpfError("these are other values")  # which is all that a refusal means here


def _made_up(program, cases):
    return [
        Scene(program, f"{point} {' '.join(args)}", args=args)
        for point, args in cases.items()
        if "%return" not in point
    ]


@functools.cache
def _scenes(language):
    if language == "cpp-values":
        cases = test_step.CPP | {"nested": {"items": [test_step.ITEM], "grid": [[1], [], [2, 3]]}}
        program = test_cpp.build("containers.cc", "g++ -O2")
        heap, starts = _cpp_nodes()
        linked = Scene(program, "nodes m u l", args=starts, memory={_HEAP: heap})
        return [*_made_up(program, cases), linked]
    if language == "rust-values":
        users = [{"id": 7, "name": "ann", "tags": ["a", "bc"]}]
        cases = {"values::ask": test_step.RUST["values::ask"] | {"users": users}}
        return _made_up(test_rust.build(test_rust.QUICK[1]), cases)
    if language == "go-values":
        cases = {"main.lists": {"numbers": [1, -2], "words": ["a", "bc"], "data": [3]}}
        return _made_up(compile_go(test_cpp.HERE / "held.go", "-buildmode=exe"), cases)
    program = compile_native("objects.c", "-shared", "-fPIC", base=test_cpp.HERE)
    heap, start = _python_list()
    return [Scene(program, "show o", args={"o:raw": start}, memory={_HEAP: heap})]


def _cpp_nodes():
    """libstdc++'s map {1: "a", 2: "b"}, unordered_set {5} and list {7, 8}, and their addresses."""
    at = [_HEAP + 128 * number for number in range(8)]
    parts = (
        (0, 0, at[1], at[1], at[2], 2),
        (1, at[0] + 8, 0, at[2], 1, at[1] + 56, 1, ord("a")),
        (0, at[1], 0, 0, 2, at[2] + 56, 1, ord("b")),
        (at[3] + 48, 1, at[4], 1),
        (0, 5),
        (at[6], at[7], 2),
        (at[7], at[5], 7),
        (at[5], at[6], 8),
    )
    heap = b"".join(struct.pack(f"={len(part)}Q", *part).ljust(128, b"\0") for part in parts)
    return heap + bytes(1024), {"&m": at[0], "&u": at[3], "&l": at[5]}


def _python_list():
    """The memory of CPython 3.12's [-(1 << 40), "é", b"ab", 0.5, {}], and its address."""
    layout, heap = LAYOUTS[12], bytearray()

    def put(data):
        heap.extend(data + bytes(-len(data) % 16))
        return _HEAP + len(heap) - len(data) - -len(data) % 16

    def new_type(name, size=0, flags=0):
        head = struct.pack("=5Q", 1, _HEAP, 0, _HEAP + len(heap) + layout.type_flags + 8, size)
        return put(head.ljust(layout.type_flags, b"\0") + struct.pack("=Q8s", flags, name))

    def new(name, form, *fields):
        return put(struct.pack(f"=2Q{form}", 1, new_type(name), *fields))

    new_type(b"type", layout.type_size, 1 << 31)
    latin = 1 << layout.str_kind_shift | layout.str_compact_mask
    items = (
        new(b"int", "Q2I", 2 << 3 | 2, 0, 1 << 10),
        new(b"str", "Q8xQ16x2s", 1, latin, b"\xe9"),
        new(b"bytes", "Q8x2s", 2, b"ab"),
        new(b"float", "d", 0.5),
        new(b"dict", ""),
    )
    start = new(b"list", "3Q", 5, put(struct.pack("=5Q", *items)), 5)
    return bytes(heap) + bytes(1024), start


def values_of(language):
    """Give a target and its seeds. An input's first word chooses the probe."""

    def run(data):
        scenes = _scenes(language)
        scenes[sum(data[:1]) % len(scenes)].show(data[8:])

    def seeds():
        return [struct.pack("<Q", n) + scene.seed for n, scene in enumerate(_scenes(language))]

    return run, seeds


def a_code_object(data):
    """As the walker sends it. The traced program decides all but the record's size and key."""
    room = news._CODE_HEAD.size + news.NAME_ROOM + news.FILE_ROOM
    head, name, file, table = data[:64].ljust(64, b"\0"), data[64:96], data[96:128], data[128:]
    code = bytes(4) + head[4:8] + struct.pack("=Q", 2) + head[16:]
    code = (code + name.ljust(news.NAME_ROOM, b"\0") + file).ljust(room, b"\0") + table
    stacks = [
        news._STACK_HEAD.pack(1, minor, 0, minor, 0, 0) + news._ENTRY.pack(2, 3, 0)
        for minor in LAYOUTS
    ]
    known = news.PythonNews(mock.Mock(take=lambda: [code, *stacks]))
    for minor in LAYOUTS:
        (line,) = known.stack(minor).runs[0].lines
        symbol = symbol_for(line, 0)
        stored = Ksymbol(*symbol[:2], symbol.name.encode().decode(), symbol[3])
        assert line_named(stored) == line._replace(file=line.file.replace("\0", ""))
    if line.function != "serve:it":
        raise BpfError("it has another name")


def codes():
    table = a_code_object.__code__.co_linetable
    head = news._CODE_HEAD.pack(0, 7, 2, 8, 1, 12, 2, len(table), 1)
    texts = b"serve:it".ljust(32, b"\0") + "/λ.py:".encode("utf-16-le").ljust(32, b"\0")
    return [head + texts + table]
