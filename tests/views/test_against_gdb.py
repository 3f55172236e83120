"""Containers in GoogleTest, which runs two of its own samples, against gdb's pretty-printers."""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from support import require

HITS = 4  # of each function
SAMPLES = ["src/gtest-all.cc", "src/gtest_main.cc", "samples/sample7_unittest.cc"]
ARGUMENTS = ["--gtest_print_time=0"]
# A constructor's members hold nothing yet, and gdb would show whatever lies there.
METHOD_OR_FUNCTION = re.compile(
    r"^(\w+) [TtWw] (_ZNK?7testing(?!.*[CD][012][EI]).*)$", re.MULTILINE
)


def in_gdb(program, folder):
    symbols = subprocess.check_output(["nm", program], text=True)
    functions = sorted({int(address, 16) for address, _ in METHOD_OR_FUNCTION.findall(symbols)})
    request = {"functions": functions, "hits": HITS, "output": str(folder / "gdb.json")}
    oracle = Path(__file__).with_name("printers_oracle.py")
    done = subprocess.run(
        ["gdb", "-q", "-nx", "-batch", "-x", oracle, "--args", program, *ARGUMENTS],
        env=os.environ | {"ORACLE": json.dumps(request), "DEBUGINFOD_URLS": ""},
        capture_output=True,
        text=True,
    )
    assert (folder / "gdb.json").exists() and "Error" not in done.stderr, done.stderr
    return json.loads((folder / "gdb.json").read_text())


def leaves(ours, theirs):
    """Pair the numbers and texts. gdb's None stands for a part that has no printer."""
    if isinstance(theirs, list) and isinstance(ours, list):
        yield len(ours), len(theirs)
        for pair in zip(ours, theirs, strict=False):
            yield from leaves(*pair)
    elif isinstance(theirs, dict) and isinstance(ours, dict):
        for name in theirs:
            yield from leaves(ours[name], theirs[name])
    elif theirs is not None:
        yield ours, theirs


@pytest.mark.root
def test_values_equal_those_of_the_printers(compile_native, cli, tmp_path):
    source = require("/usr/src/googletest/googletest", "gdb", "/usr/share/gcc/python")
    flags = "-O0", "-no-pie", f"-I{source}", f"-I{source}/include"
    program = compile_native([Path(source, name) for name in SAMPLES], *flags, compiler="g++")
    theirs = in_gdb(program, tmp_path)

    definitions = [
        " ".join([f"at_{at}={int(at):#x}", *(f"v{n}={each}" for n, each in enumerate(wanted))])
        for at, (wanted, _) in theirs.items()
    ]
    options = "--json", "--string-size", 1024, "--buffer-size", 64 << 20, "-x", program
    result = cli(
        "probe", *options, "-o", tmp_path / "ours", *definitions,
        "--", "setarch", "-R", program, *ARGUMENTS,
    )  # fmt: skip
    assert "PASSED" in result.stdout
    ours = defaultdict(list)
    for row in map(json.loads, (tmp_path / "ours").read_text().splitlines()):
        assert row["kind"] == "hit"
        ours[row["probe"]].append([*row["args"].values()])

    compared = []
    for at, (wanted, hits) in theirs.items():
        pairs = [*leaves(ours[f"at_{at}"][:HITS], hits)]
        assert [mine for mine, _ in pairs] == [its for _, its in pairs], (at, wanted)
        compared += pairs
    texts = sum(isinstance(value, str) for value, _ in compared)
    print(f"{len(theirs)} functions, {len(compared)} values, {texts} of them texts")
    assert len(theirs) > 100 and texts > 100
