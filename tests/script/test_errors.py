"""What cannot be compiled is refused at its line and column, with what to write instead."""

import codecs
import re

import pytest

import bpfload
from tests.script.workload import program, script

HANDLER = """
import math, os
counts, table, spread, seen, LIMIT = Counter(), Hash(), Histogram(), [], 1.5
def forever(n): return forever(n)
@on("handle", binary=APP)
def enter(r):
    {}
"""
# The error points at what follows the mark.
MARK = "»"
REFUSED = {
    "x = »r.size / 2": "//",
    "x = »r.size + LIMIT": "whole numbers",
    "x = »r.sise": "size",
    "x = »rr": "r",
    "x = »[n for n in r.codes]": "for loop",
    "x = »{1: r.id}": "Hash",
    "x = »lambda: 1": "def",
    "x = »f'{r.id}'": "tuple",
    "x = »r.path + 'a'": "f-string",
    "x = »r.next + 1": "int(p)",
    "x = »math.sqrt(r.id)": "@at_event",
    "x = »os.getpid()": "task.pid",
    "x = »sum(r.codes)": "for loop",
    "print(»'{}'.format(r.id))": "f-string",
    "»LIMIT += 1": "global LIMIT",
    "x = »r.path.lower()": "startswith",
    "x = »len(counts)": "global",
    "x = »cast('struct reqest *', r)": "request",
    "x = »cast(r, 'long')": "cast(",
    "x = 1; »x = r.path": "another variable",
    "table[1] = 1; »table['a'] = 2": "a map for each type",
    "»r.size = 0": "a variable of its own",
    "»seen.append(r.id)": "@at_event",
    "»spread[r.id] = 1": ".add(",
    "»counts.clear()": "@at_interval",
    "»emit(r.id)": "NAME=VALUE",
    "print(r.id, »file=os)": "@at_event",
    "»import sys": "top of the file",
    "»raise ValueError": "assert",
    "»with r: pass": "statements alone",
    "»for key in table: pass": "range",
    "é = 'é'; x = »r.id / 2": "//",
}


@pytest.mark.parametrize(("line", "advice"), REFUSED.items())
def test_a_construct_is_refused_at_its_place(tmp_path, line, advice):
    path = script(tmp_path, HANDLER.format(line.replace(MARK, "")))
    with pytest.raises(bpfload.BpfError) as refusal:
        bpfload.plan(path)
    assert str(refusal.value).startswith(f"{path}:7:{line.index(MARK) + 5}: ")
    assert advice in refusal.value.remedy


@pytest.mark.parametrize(
    ("body", "place", "words"),
    [
        (HANDLER.format("forever(r.id)"), "4:24", "cannot call itself.*called at .*:7.*a loop"),
        (HANDLER.format("x = = 1"), "7:9", "invalid syntax"),
        ('\n@on("handel", binary=APP)\ndef f(): pass', "2:5", "try: handle"),
        ('\n@on("handle", binary=APP)\ndef f(r, rr): pass', "3:10", "rr"),
        ('\n@on("handle", binary=APP)\ndef f(retval): pass', "3:7", "%return"),
        ('\n@on("handle", binary=APP)\nasync def f(): pass', "3:1", "without async"),
        ("\n@on\ndef f(): pass", "2", "needs a point"),
        ("\nx = 1 / 0", "2", "ZeroDivisionError"),
    ],
)
def test_other_mistakes_have_their_places(tmp_path, body, place, words):
    path = script(tmp_path, body)
    with pytest.raises(bpfload.BpfError, match=f"(?s)^{re.escape(str(path))}:{place}: .*{words}"):
        bpfload.plan(path)


def test_the_command_shows_the_line_and_starts_nothing(cli, tmp_path):
    path = script(tmp_path, HANDLER.format("return r.size / 2"))
    result = cli("run", path, "--", "touch", tmp_path / "ran", status=1)
    first, line, marks = result.stderr.splitlines()[:3]
    assert first == f"bpfload: {path}:7:12: a handler has no /"
    assert line[marks.index("^") : len(marks)] == "r.size / 2"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("constants", "words"),
    [({"LIMT": "1"}, "try: LIMIT"), ({"LIMIT": "many"}, "setting LIMIT.*many")],
)
def test_a_wrong_constant(tmp_path, constants, words):
    path = script(tmp_path, '\nLIMIT = 1\n@on("tick", binary=APP)\ndef f(n): return n > LIMIT')
    with pytest.raises(bpfload.BpfError, match=f"(?s){words}"):
        bpfload.plan(path, constants=constants)


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "declared Latin-1": lambda text: b"# coding: latin-1\n" + text.encode("latin-1"),
    "form feed": lambda text: ("#\f\n" + text).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_script_as_people_save_it(tmp_path, way):
    from bpfload.testing import Sandbox

    path = script(tmp_path, '\n@on("tick", binary=APP)\ndef f(n):\n    print("é", n)', "a b.py")
    path.write_bytes(SAVED[way](path.read_text()))
    box = Sandbox(path)
    box.call("f", 3)
    assert box.printed == ["é 3"]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "has no handler"), ("x = 1".encode("utf-16"), "UTF-8"), (b"x = '\xe9'", "UTF-8")],
)
def test_a_file_that_is_no_script(tmp_path, data, words):
    (tmp_path / "x.py").write_bytes(data)
    with pytest.raises(bpfload.BpfError, match=words):
        bpfload.plan(tmp_path / "x.py", command=[program()])
