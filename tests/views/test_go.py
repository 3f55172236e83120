"""Go's strings, slices and interfaces, judged by the values that the program knows."""

import json
from pathlib import Path

import pytest

from support import compile_go
from tests.sites.helpers import expected
from tests.sites.test_go import PLAIN, judged

SOURCE = Path(__file__).with_name("held.go")
BUILDS = [
    ("debian", "-buildmode=exe"),
    ("conda", PLAIN),
    pytest.param("debian", PLAIN, marks=pytest.mark.slow),
    pytest.param("conda", "-buildmode=exe", marks=pytest.mark.slow),
    pytest.param("debian", "-buildmode=pie", marks=pytest.mark.slow),
    pytest.param("conda", "-buildmode=pie", marks=pytest.mark.slow),
]

pytestmark = pytest.mark.root


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.also_guest("arm64")
@pytest.mark.parametrize(("compiler", "flag"), BUILDS)
def test_values_are_the_programs_own(compiler, flag):
    program = compile_go(SOURCE, flag, compiler=compiler)
    seen, wanted = judged(program, expected(program))
    assert len(wanted) > 20
    assert seen == wanted


def rows(cli, *arguments):
    """Those of a run of the program, whose own output is no JSON object."""
    program = compile_go(SOURCE, "-buildmode=exe")
    command, *others = arguments
    cli(command, "--json", "-o", "rows", *others, "--", program)
    return [json.loads(line) for line in Path("rows").read_text().splitlines()]


EOF = {"type": "*errors.errorString", "value": {"s": "EOF"}}
ENOENT = {"type": "syscall.Errno", "value": 2}


def test_equal_errors_are_one_key_even_if_kept_from_the_entry(cli):
    counted = rows(cli, "probe", "main.check%return", "--by", "e=entry(err),t=$retval.type")
    counts = [(row["count"], row["key"]) for row in counted if row["kind"] == "count"]
    assert counts[0] == (2, {"e": EOF, "t": EOF["type"]})
    assert len(counts) == 7
    assert (1, {"e": "nil", "t": "nil"}) in counts


def test_long_and_endless_values_are_marked_as_cut(cli):
    (hit,) = (row for row in rows(cli, "probe", "main.long $params") if row["kind"] == "hit")
    assert hit["truncated"] == ["s", "items", "x"]
    assert (hit["args"]["s"], hit["args"]["items"]) == ("x" * 256, [0] * 32)
    assert hit["args"]["x"]["value"]["Next"]["type"] == "*main.Ring"


def test_text(cli):
    program = compile_go(SOURCE, "-buildmode=exe")
    text = cli("probe", "os.OpenFile%return $retval", "--", program).stdout
    assert (
        '(0x0, *fs.PathError{Op="open", Path="/no/such/file", Err=syscall.Errno(ENOENT)})' in text
    )


SCRIPT = """
from errno import ENOENT
from bpfload.script import emit, on, task

@on("main.check%return")
def checked(retval):
    if retval and retval.type == "*fs.PathError" and retval.Path is not None:
        emit(path=retval.Path, cause=retval.Err, is_missing=retval.Err == ENOENT, id=task.goid)

@on("main.several%return")
def several(retval):
    count, word, shape, _, err = retval
    emit(count=count, word=word, y=shape.Y, err=err, is_eof=retval[-1] == "EOF")

@on("Order.Total")
def total(o, prices):
    for item in o.Items:
        emit(item=item, note=o.Note, prices=len(prices), is_nil=o.Err == "nil")
"""


def test_handlers(cli):
    Path("held.py").write_text(SCRIPT)
    assert [row["value"] for row in rows(cli, "run", "held.py") if row["kind"] == "event"] == [
        {"path": "/no/such/file", "cause": ENOENT, "is_missing": True, "id": 1},
        {"count": 3, "word": "two", "y": -4, "err": EOF, "is_eof": True},
        {"item": "tea", "note": "soon", "prices": 2, "is_nil": False},
    ]


@pytest.mark.slow
@pytest.mark.also_guest("6.1", "6.12")
def test_the_verifier_accepts_many_interfaces():
    program = compile_go(SOURCE, "-buildmode=exe")
    errors = "main.check " + " ".join(f"e{n}=err" for n in range(8))
    others = ["main.several values", "main.hold%return x $retval", "main.check%return $retval"]
    seen, wanted = judged(program, [errors, *others])
    assert seen.pop(errors) == [8 * hit for hit in wanted["main.check err"]]
    assert seen == {name: wanted[name] for name in others}
