"""Rust's values and results, judged by the values that the program knows."""

import platform
import warnings
from pathlib import Path

import pytest

import support
from tests.sites.helpers import expected, observe

SOURCE = Path(__file__).parent / "values.rs"
QUICK = ["rustc -Copt-level=0", "rustc -Copt-level=3"]
SLOW = [
    "rustc -Copt-level=1",
    "rustc -Copt-level=s",
    "rustc -Copt-level=3 -Clto -Ccodegen-units=1 -Cpanic=abort",
    "rustc -Copt-level=2 -Ccodegen-units=16 -Cforce-frame-pointers -Csymbol-mangling-version=v0",
    "debian -Copt-level=0",
    "debian -Copt-level=3",
]
# How many of the values of these definitions may be missing. None may ever be wrong.
MAY_LACK = {
    "make@values.rs%return $retval": 2,  # pairs of small numbers that may be packed into one
    "get_*@values.rs%return $retval": 2,
}
MAY_LACK_IF_OPTIMISED = {
    "show value": 2,  # the compiler keeps no location
    "get_*@values.rs%return $retval": 9,  # the callers do not use them whole
}


def build(how):
    compiler, *flags = how.split()
    return support.compile_rust(SOURCE, *flags, compiler=compiler)


def is_part_of(seen, true):
    """Whether two values are the same, but for what is missing from the first."""
    if isinstance(seen, dict) and isinstance(true, dict):
        return [*seen] == [*true] and is_part_of([*seen.values()], [*true.values()])
    if isinstance(seen, list) and isinstance(true, list):
        return len(seen) == len(true) and all(map(is_part_of, seen, true))
    return seen is None or (seen == true and type(seen) is type(true))


def check(how):
    program = build(how)
    wanted, is_optimised = expected(program), "-Copt-level=0" not in how
    if how.startswith("debian"):  # it does not describe the pointer to a future
        unknown = "serve" if is_optimised else "serve::"
        wanted = {d: hits for d, hits in wanted.items() if not d.startswith(unknown)}
    assert sum(map(len, wanted.values())) > 130
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = observe(program, wanted, allow_missing=True)
    allowed = MAY_LACK | (MAY_LACK_IF_OPTIMISED if is_optimised else {})
    for definition, hits in wanted.items():
        pairs = zip(seen[definition], hits, strict=True)
        unequal = [(hit, true) for hit, true in pairs if hit != true]
        assert [pair for pair in unequal if not is_part_of(*pair)] == [], definition
        assert len(unequal) <= allowed.get(definition, 0), f"{definition}: {unequal}"


@pytest.mark.root
@pytest.mark.parametrize("how", [*QUICK, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)])
def test_values_are_the_programs_own(how):
    check(how)


@pytest.mark.slow
@pytest.mark.guest("arm64")
@pytest.mark.parametrize("level", [0, 3])
def test_on_arm64(level):
    assert platform.machine() == "aarch64"
    check(f"debian -Copt-level={level}")
