"""A handler that grows is refused by us, at its place, before the verifier would refuse it."""

import re

import pytest

import bpfload
from bpfload.errors import UsageError
from support import GUEST
from tests.script import large_handlers, outcomes, random_handlers

TOO_LARGE = dict.fromkeys(large_handlers.SHAPES, 20_000) | {
    "nested loops": 120, "loops in a row": 60, "branches": 3500, "branches on maps": 2000,
    "elifs": 800, "long jump": 600, "long sum": 400, "nested sum": 90, "long test": 1500,
    "many numbers": 2600, "many texts": 100, "long texts": 8, "searches in text": 40,
    "deep calls": 30, "calls that double": 14, "tuples in tuples": 80,
}  # fmt: skip
SAMPLE = "loop with early branches", "plain loop after branches"


def case(shape):
    """A guest would take minutes to compile the long ones."""
    slow = [] if shape in SAMPLE else [pytest.mark.slow]
    guest = [pytest.mark.also_guest] if "loop" in shape or shape == "searches in text" else []
    return pytest.param(shape, marks=[*slow, *guest])


def smaller(size, error):
    """Give a size that is just within the limit, where the error tells how far it was passed."""
    counts = re.search(r"has (\d+) .* trusted with (\d+)", error.cause)
    return min(size * int(counts[2]) // int(counts[1]), size - 1) if counts else size // 2


@pytest.mark.root
@pytest.mark.parametrize("shape", [case(shape) for shape in large_handlers.SHAPES])
def test_the_largest_that_we_accept_runs(shape, tmp_path, compile_native):
    program, size = compile_native("records.c"), TOO_LARGE[shape]
    while True:
        (path := tmp_path / f"size_{size}.py").write_text(
            large_handlers.script(shape, size, program)
        )
        try:
            bpfload.plan(path)
            break
        except UsageError as error:
            assert re.fullmatch(rf"{path}:\d+:\d+", error.where[0]) and error.remedy
            size = smaller(size, error)
    assert 0 < size < TOO_LARGE[shape]
    calls = outcomes.within_64_bits(path, random_handlers.calls(0, 2 if GUEST else 4))
    expected = outcomes.in_cpython(path, calls)
    assert expected.events
    assert not outcomes.differences(outcomes.in_kernel(path, calls, program), expected)
