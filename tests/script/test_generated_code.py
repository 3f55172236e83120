"""Small handlers have short, plain code, and each way of shortening it keeps their results."""

import re

import pytest

import bpfload
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.lowering import SCRATCH_MAP
from bpfload.testing import Sandbox
from support import CHECKOUT
from tests.explain.test_reasons import is_readable
from tests.script.workload import script

INPUTS = CHECKOUT / "benchmarks/inputs"


def handler(folder, *lines):
    head = '\ncounts, seen = Counter(), Hash()\n@on("handle", binary=APP)\ndef enter(r):'
    return script(folder, "\n    ".join([head, *lines]) + "\n")


def code_of(spec, name="enter"):
    (function,) = (each for each in spec.functions.values() if each.name == name)
    return function.insns


def before_exit(insns):
    """The code for mishaps lies behind it."""
    return next(at for at, insn in enumerate(insns) if insn.is_exit)


@pytest.mark.parametrize(
    "lines",
    [
        ["counts[r.path] += 1"],
        ["counts[task.pid, r.path, r.method] += r.size"],
        ["path = r.path", "if path and path.startswith('/i'): emit(id=r.id, path=path)"],
        ["emit(comm=task.comm, path=r.path if r.size else None)"],
        ["total = 0", "for code in r.codes: total += code", "print(total)"],
        ["n = 0", "while n * n < r.id: n += 1", "counts[n] += 1"],
    ],
    ids=" ".join,
)
def test_a_small_handler_needs_no_scratch_memory(tmp_path, lines):
    assert SCRATCH_MAP not in bpfload.plan(handler(tmp_path, *lines)).spec.maps


def test_two_texts_at_once_do_need_it(tmp_path):
    path = handler(tmp_path, "counts[r.path, r.next.path] += 1")
    assert SCRATCH_MAP in bpfload.plan(path).spec.maps


@pytest.mark.root
@pytest.mark.parametrize("name", ["count_number", "start"])
def test_the_code_is_nearly_as_short_as_clangs(compile_bpf, name):
    """We add the generation to a Counter's key, and test whether a Hash had room."""
    ours = code_of(bpfload.plan(INPUTS / "handlers.py", only=[name]).spec, name)
    theirs = code_of(bpfload.read(compile_bpf(INPUTS / "handlers.bpf.c")), name)
    assert before_exit(ours) <= before_exit(theirs) + 3


def test_a_value_is_read_once(tmp_path):
    def reads(*lines):
        insns = code_of(bpfload.plan(handler(tmp_path, *lines)).spec)
        users = Helper.probe_read_user, Helper.probe_read_user_str, Helper.copy_from_user
        return sum(insn.helper in users for insn in insns)

    once = reads("emit(size=r.size, path=r.path)")
    again = "counts[r.path] += r.size", "if r.path != '/': emit(size=r.size, path=r.path)"
    assert reads(*again) == once > 0


def test_a_read_on_one_path_does_not_serve_another(tmp_path):
    box = Sandbox(
        handler(
            tmp_path,
            "if r.id == 1: print(r.size, r.path)",
            "elif r.id == 2 and r.size: print(r.path)",
            "for _ in range(r.id - 3): print(r.size)",
            "print(r.size, r.path)",
        )
    )
    for number in (1, 2, 3, 4):
        box.call("enter", {"id": number, "size": 10 * number, "path": f"/{number}"})
    assert box.printed == ["10 /1", "10 /1", "/2", "20 /2", "30 /3", "40", "40 /4"]


def test_a_text_is_unchanged_by_the_keys_and_events_around_it(tmp_path):
    box = Sandbox(
        handler(
            tmp_path,
            "path = r.path",
            "shown = r.next.path if r.id else 'none'",
            "counts[-1, -2, shown, -3] += 1",
            "seen[r.id, path] = r.size, path",
            "print(-4, shown, -5)",
            "print(path, shown)",
        )
    )
    for number in (1, 0):
        box.call("enter", {"id": number, "size": 7, "path": "/a", "next": {"path": "/b" * 99}})
    assert box.printed == [f"-4 {'/b' * 99} -5", f"/a {'/b' * 99}", "-4 none -5", "/a none"]
    assert box.maps["counts"] == {(-1, -2, "/b" * 99, -3): 1, (-1, -2, "none", -3): 1}
    assert box.maps["seen"] == {(1, "/a"): (7, "/a"), (0, "/a"): (7, "/a")}


def test_reasons_are_whole_words(tmp_path):
    names = [f"a_rather_long_name_{letter}" for letter in "abcdefg"]
    path = handler(
        tmp_path,
        *(f"{name} = r.codes[{number % 3}]" for number, name in enumerate(names)),
        f"counts[{' + '.join(names)}] += seen.pop(r.path, 1) // r.size",
        f"if {' ^ '.join(names)} > 1: emit(path=r.path)",
    )
    reasons = {insn.why for insn in code_of(bpfload.plan(path).spec)}
    assert all(map(is_readable, reasons))
    assert any("..." in why for why in reasons)
    assert {word for why in reasons for word in re.findall(r"\ba_\w*", why)} == set(names)
