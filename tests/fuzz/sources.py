"""Targets for text that is compiled or understood: expressions, scripts, names, print formats."""

import ast
import contextlib
import json
import textwrap
from pathlib import Path

import bpfload
from bpfload import text
from bpfload.errors import BpfError
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.go_names import functions_meant
from bpfload.formats.elf.source_names import is_called
from bpfload.formats.print_formats import name_tables, printed_pointers
from bpfload.lang.printed_fields import as_printed
from bpfload.lang.render import render, to_json
from bpfload.lang.types import integer
from bpfload.testing import Fault, Sandbox
from support.mini_kernel import mini_kernel
from tests.fuzz import seeds

_ARGS = {"request->id": 7, "request->path": "/a/b", "count": 3}
_SCRIPT = """\
from bpfload.script import Counter, Hash, Histogram, Stats, cast, emit, on, task
seen, counts, sizes, waits, total, NAMES = Hash(), Counter(), Histogram(), Stats(), 0, {{1: "a"}}
def twice(n, by=2):
    return n * by
@on("handle", binary={binary!r})
def handler(request, pair, count):
    global total
"""


def an_expression(data):
    """It is checked at a site, compiled, run and shown; after a `#`, as a key."""
    words, _, key = text.c_string(data).partition("#")
    options = {"binary": seeds.program(), "arch": "x86_64", "by": key or ()}
    with _own_code():
        run = bpfload.ProbeExecution(f"handle {words}", args=_ARGS, **options)
        shown = [count.key for count in run.counts()] if key else run.hit and run.hit.args
    json.dumps(to_json(shown))
    assert render(shown).isprintable()


def expressions():
    return [
        b"a=((unsigned char)request->id * -2 / count % 5) *request pair.first:x32 &request->id",
        b'request->path:string[count] request->path[1] if request->path ~ "/[a-c]*" || !count',
        b"(count > 1ms ? request->halves[1][count & 1] : sizeof(struct pair)) request->method==PUT",
        b"((struct pair *)request)->second:ip count:errno len(request->halves) $comm @total",
        b"if count << 33 >= 'c' # request->path, (count & 1), $pid",
    ]


def a_script(data, folder):
    """Only a handler's body, which is compiled and never run by Python itself."""
    head = _SCRIPT.format(binary=str(seeds.program()))
    source = head.encode() + text.encode(textwrap.indent(text.decode(data), "    ", bool))
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        if len(ast.parse(source).body) != len(ast.parse(head).body):
            raise BpfError("it has left the handler")
    (path := Path(folder, "script.py")).write_bytes(source)
    with _own_code():
        box = Sandbox(path, arch="x86_64")
        box.call("handler", request={"id": 7, "path": "/a/b"}, count=3)
    assert all(isinstance(line, str) for line in box.printed)


def scripts():
    bodies = (
        """\
        n = twice(request.id, by=3) // count ** 2 % 5 << 1
        total += max(n, -1, abs(count)) if 0 < n <= 9 else ~n
        print(f"{request.path!r:>8} {n:#06x} {n / 3:.1f}", NAMES.get(count, "?"), sep="-")
        """,
        """\
        for at, n in enumerate(request.halves[1]):
            if n in (1, 2) or not request.next:
                continue
            sizes[at].add(n)
        while count > 0:
            count -= 1
        waits.add(cast("u8", count))
        """,
        """\
        if request.path.startswith(("/a", "b")) and "/" in request.path[1:3]:
            seen[task.pid, request.path] = (count, True)
        a, b = seen.pop((task.pid, "x"), (0, False))
        counts[request.path] += len(request.path)
        emit(a=a, method=request.method)
        """,
    )
    return [textwrap.dedent(body).encode() for body in bodies]


def a_function_name(data):
    """A symbol of a file, and after a space a name that a user gives."""
    symbol, _, wanted = text.c_string(data).partition(" ")
    name = demangle(symbol)
    if not (is_called("", name, wanted) or functions_meant(wanted, [symbol]) or name == wanted):
        raise BpfError("it is another function")


def function_names():
    return [
        b"_ZNK4shop4CartIiE3addERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE.cold *add*",
        b"_ZN4shop12$LT$Cart$GT$3add17h0123456789abcdefE add",
        b"_RNvNtCs1234_4shop4cart3add cart::add",
        b"net/http.(*Server[go.shape.int]).Serve Server.Serve",
    ]


def a_print_format(data):
    description, target = text.c_string(data), mini_kernel().target()
    pointers, tables = printed_pointers(description), name_tables(description)
    for name in (*pointers, *tables):
        as_printed(integer(8), pointers.get(name), tables.get(name), target)
    if len(pointers) + len(tables) != 3:
        raise BpfError("these are other fields")


def print_formats():
    flags = 'REC->a ? __print_flags(REC->a & (7 << 1), "|", { (1UL << 1), "A" }, {4, "B"}) : "none"'
    names = '__print_symbolic(REC->b, { -1, "C" }, { PIDTYPE_PID + ~0x2 * 3, "D" })'
    return [f'\nprint fmt: "%s %s %pS%%", {flags}, {names}, (void *)REC->c'.encode()]


@contextlib.contextmanager
def _own_code():
    """A Fault is a BpfError, which here would hide a mistake of the compiler."""
    try:
        yield
    except Fault as fault:
        raise AssertionError("the generated code went astray") from fault
