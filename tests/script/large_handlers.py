"""Handlers for `target` of records.c that grow with a number, each towards one of BPF's limits."""

from textwrap import indent

_PRELUDE = """\
from bpfload.script import Counter, Hash, Histogram, Stats, cast, emit, on
table, counts, spread, stats = Hash({{0: 0}}), Counter(), Histogram(), Stats()
{functions}
@on("target", binary={binary!r}{options})
def handler(r, a, b, c, d, s):
    x = y = 0
{body}
    emit(x=x, y=y)
"""


def script(shape, n, binary):
    parts = {"functions": "", "options": "", **SHAPES[shape](n)}
    return _PRELUDE.format(**parts | {"body": indent(parts["body"], "    ")}, binary=str(binary))


def _each(n, text):
    return "\n".join(text.replace("#", str(i)).replace("@", str(i + 1)) for i in range(n))


def _loop(n, *lines):
    return {"body": f"for i in range({n}):\n" + indent("\n".join(lines), "    ")}


def _open(n, text):
    return {"body": text, "options": f", max_loops={min(n, 4096)}"}


def _lines(*lines):
    return {"body": "\n".join(lines)}


def _chain(n, body):
    functions = _each(n, f"def f@(v):\n    {body}") + "\ndef f0(v):\n    return v"
    return {"functions": functions, "body": f"x = f{n}(d)"}


_NESTED_OPEN = """\
for i in range(d & 3):
    k = 0
    while k < i:
        k += 1
        if k & a: x += 1"""
_WALK = """\
p = r
while p:
    if p.i8 < 0: x += 1
    elif p.flag: y += 1
    p = p.next"""
SHAPES = {
    "plain loop": lambda n: _loop(n, "x = (x * 31 + i ^ d) & 0xFFFF"),
    "loop with a branch": lambda n: _loop(n, "if a >> (i & 63) & 1: x += 1"),
    "loop that tests its counter": lambda n: _loop(n, "if i < c: x += i", "else: y += 1"),
    "loop with branches": lambda n: _loop(n, _each(12, "if a >> # & 1: x += #\nelse: y += i")),
    "loop with continue": lambda n: _loop(n, _each(6, "if (b ^ i) % 7 == #: continue\nx += 1")),
    "loop with truths": lambda n: _loop(n, "x += " + " + ".join(f"(c > {k})" for k in range(8))),
    "loop with shifts": lambda n: _loop(n, "x ^= a >> d ^ a >> r.u8", "y ^= max(c, d, i)"),
    "loop with reads": lambda n: _loop(n, "if r.next and r.next.flag: x += r.next.i32"),
    "loop with maps": lambda n: _loop(n, "counts[i & 3] += 1", "table[d] = table.get(i, 0) + 1"),
    "loop with events": lambda n: _loop(n, _each(10, "if d == i + #: print(i, c)")),
    "loop with many events": lambda n: _loop(n, _each(40, "print(i)")),
    "loop with events and branches": lambda n: _loop(n, _each(10, "print(i)\nif a & 1: x += 1")),
    "loop with samples": lambda n: _loop(n, "stats.add(c + i)", "spread.add(d)"),
    "loop with text": lambda n: _loop(n, "if 'lib' in r.tag or r.tag < s[:7]: x += len(r.tag)"),
    "nested loops": lambda n: _loop(n, f"for j in range({n}):", "    if c == i * j: x += 1"),
    "loop with early branches": lambda n: _loop(n, "if d == i: print(i, c)"),
    "plain loop after branches": lambda n: _loop(
        n, _each(12, "if a >> # & 1: x += @"), "for j in range(200): y ^= j"
    ),
    "nested open loops": lambda n: _open(n, _NESTED_OPEN),
    "open loop": lambda n: _open(n, _WALK),
    "loops in a row": lambda n: _open(64, _each(n, "for i in range(d & 63):\n if c & i: x += @")),
    "branches": lambda n: _lines(_each(n, "if a >> # % 64 & 1: x += @")),
    "branches on maps": lambda n: _lines(_each(n, "if c + # in table: x += @")),
    "elifs": lambda n: _lines(
        "if c < 0: x = -1", _each(n, "elif c == #: x = table.get(@, 1) // (a or 1)")
    ),
    "long jump": lambda n: _lines("if c:", _each(n, "    x = table.get(c % @, 1) // (d + 1)")),
    "long sum": lambda n: _lines("x = " + " + ".join(["c", "d"] * n)),
    "nested sum": lambda n: _lines("x = " + "r.i8 - (c % (d + 1) + " * n + "0" + ")" * n),
    "long test": lambda n: _lines("x = " + " or ".join(f"c == {i} and d" for i in range(n))),
    "many numbers": lambda n: _lines(_each(n, "v# = c + #"), _each(n, "x ^= v#")),
    "many texts": lambda n: _lines(_each(n, "v# = r.name if d & @ else s\nx += v# == s")),
    "long texts": lambda n: _lines(_each(n, "x += r.name < s")) | {"options": ", string_size=4096"},
    "searches in text": lambda n: _lines(_each(n, "x += 'lib#' in s or s.endswith('.so')")),
    "deep calls": lambda n: _chain(n, "return f#(v * 3 & 0xFF) + v if v else 1"),
    "calls that double": lambda n: _chain(n, "return f#(v) ^ f#(v + 1)"),
    "tuples in tuples": lambda n: _lines(
        f"for i in {(*range(n),)}:", f"    for j in {(*range(n),)}:", "        x += i * j & d"
    ),
}
