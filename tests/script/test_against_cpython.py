"""Seeded random handlers give what CPython gives for the same function."""

import collections

import pytest

from bpfload.errors import UsageError
from support import GUEST
from tests.script import outcomes, random_handlers

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")  # of `"a" is None` and the like
CALLS = 12


def batches(sample, sweep):
    slow = (pytest.param(range(n, n + 10), marks=pytest.mark.slow, id=f"{n}") for n in sweep[::10])
    return [pytest.param(sample, id="sample"), *slow]


def compare(seeds, folder, program, run):
    """A script may be refused only for its size, or for constants that CPython fails on too."""
    counts = collections.Counter()
    for seed in seeds:
        (path := folder / f"seed_{seed}.py").write_text(random_handlers.script(seed, program))
        calls = outcomes.within_64_bits(path, random_handlers.calls(seed, CALLS))
        expected = outcomes.in_cpython(path, calls)
        try:
            found = run(path, calls)
        except UsageError as error:
            if not error.what.endswith(("is too large", "always fails", "fit in 64 bits")):
                raise
            counts["refused"] += 1
            continue
        assert not outcomes.differences(found, expected), path.read_text()
        counts.update(scripts=1, calls=len(calls), ended=sum(expected.ended.values()))
    print(dict(counts))
    assert counts["scripts"] >= 0.6 * len(seeds)
    assert counts["calls"] - counts["ended"] >= counts["scripts"] * CALLS / 5


@pytest.mark.parametrize("seeds", batches(range(6), range(300, 500)))
def test_in_the_interpreter(seeds, tmp_path, compile_native):
    compare(seeds, tmp_path, compile_native("records.c"), outcomes.in_interpreter)


@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.parametrize(
    "seeds", batches(range(8, 11 if GUEST else 14), range(100, 130 if GUEST else 300))
)
@pytest.mark.slow_on("6.12")
def test_in_the_kernel(seeds, tmp_path, compile_native):
    program = compile_native("records.c")
    compare(seeds, tmp_path, program, lambda path, calls: outcomes.in_kernel(path, calls, program))
