"""Entry and return probes on all of glibc and libstdc++ at once, under real programs."""

import platform
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support import compile_go, require
from tests.planner.calls.helpers import HERE, build, traced

pytestmark = pytest.mark.root
PYTHON = """
import concurrent.futures, decimal, json, re
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    sevenths = pool.map(lambda n: re.sub("1", "one", str(decimal.Decimal(n) / 7)), range(9))
    print(json.dumps([*sevenths]))
"""
# The sample has functions of each kind: tail calls, IFUNCs, throwers, and those that never return.
SAMPLE = {
    "libc.so.6": ["*alloc", "free", "*setjmp", "*longjmp", "*context", "pthread_[cej]*", "*printf"],
    "libstdc++.so.6": ["__cxa_*"],
}


def workloads(cases):
    cpp = build("stacks.cc", "-pthread", compiler="g++")
    return [f"{cpp} {case}" for case in cases] + [str(compile_go(HERE / "moving.go"))]


def sweep(tmp_path, globs, commands):
    """For each function: its entries, and its returns with the calls that are said to have none."""
    points = []
    for library, patterns in globs.items():
        copy = shutil.copy(require(Path(f"/lib/{platform.machine()}-linux-gnu", library)), tmp_path)
        for pattern in patterns:
            keys = f"inlines=no;exec={copy}"
            points += [f"{keys};entry={pattern}", f"{keys};exit={pattern}%return"]
    (tmp_path / "work.py").write_text(PYTHON)
    script = f"export LD_LIBRARY_PATH={tmp_path}; set -e; " + "; ".join(commands)
    words = ["probe", *points, "--count-by", "$probe,$function"]
    run = traced(tmp_path, words, ["sh", "-c", script], cwd=tmp_path)
    assert not run.of("lost")
    entries, ends = Counter(), Counter()
    for row in run.of("count"):
        counts = entries if row["key"]["$probe"] == "entry" else ends
        counts[row["key"]["$function"]] += row["count"]
    ends.update({name: sum(counts) for name, counts in run.unreturned().items()})
    return entries, ends, run.unreturned()


def test_a_sample_of_the_functions(tmp_path):
    commands = workloads(["exceptions", "thread_exit", "migrating_fibers", "long_jump"])
    entries, ends, unreturned = sweep(tmp_path, SAMPLE, commands)
    assert entries == ends and len(entries) > 15
    assert sum(unreturned["__cxa_throw"]) == entries["__cxa_throw"] == 1


@pytest.mark.slow
@pytest.mark.also_guest("6.1")
@pytest.mark.timeout(3600)
def test_every_function(tmp_path):
    cases = ["exceptions", "handlers", "thread_exit", "migrating_fibers", "long_jump", "recursion"]
    commands = [*workloads(cases), f"{require(Path('/usr/bin/python3'))} work.py"]
    entries, ends, unreturned = sweep(tmp_path, dict.fromkeys(SAMPLE, "*"), commands)
    assert entries == ends and len(entries) > 150
    lacking = [sum(column) for column in zip(*unreturned.values(), strict=True)]
    print(f"{len(entries)} functions, {entries.total()} calls; without a return: {lacking}")
