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
    "get_*@values.rs%return $retval": 7,  # the callers do not use them whole
}


def build(how):
    compiler, *flags = how.split()
    return support.compile_rust(SOURCE, *flags, compiler=compiler)


def check(how):
    program = build(how)
    wanted, is_optimised = expected(program), "-Copt-level=0" not in how
    if how.startswith("debian"):  # it does not describe the pointer to a future
        wanted = {d: hits for d, hits in wanted.items() if "{async_fn#0}" not in d}
        if is_optimised:
            wanted = {d: hits for d, hits in wanted.items() if not d.startswith("serve")}
    assert sum(map(len, wanted.values())) > 130
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = observe(program, wanted, allow_missing=True)
    allowed = MAY_LACK | (MAY_LACK_IF_OPTIMISED if is_optimised else {})
    for definition, most in allowed.items():
        pairs = list(zip(seen[definition], wanted[definition], strict=True))
        lacking = [true for hit, true in pairs if hit == [None]]
        assert len(lacking) <= most, (definition, lacking)
        seen[definition] = [true if hit == [None] else hit for hit, true in pairs]
    assert seen == wanted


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
