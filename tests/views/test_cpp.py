"""C++'s containers, judged by the values that the program knows."""

from pathlib import Path

import pytest

import support
from tests.sites.helpers import expected, observe

HERE = Path(__file__).parent
LIBCPP = "clang++ -stdlib=libc++"
QUICK = ["g++ -O0", "g++ -O2", "clang++ -O2", f"{LIBCPP} -O0", f"{LIBCPP} -O2"]
SLOW = [
    "clang++ -O0",
    "clang++ -O2 -fstandalone-debug",
    "clang++-19 -O0",
    "clang++-19 -O2",
    f"{LIBCPP} -O2 -fstandalone-debug",
    "g++ -O2 -D_GLIBCXX_USE_CXX11_ABI=0",
    "g++ -O2 -gdwarf-4 -fdebug-types-section",
    "g++ -O2 -flto",
]


def build(source, how):
    compiler, *flags = how.split()
    return support.compile_native(source, "-std=c++20", *flags, compiler=compiler, base=HERE)


@pytest.mark.root
@pytest.mark.parametrize("how", [*QUICK, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)])
def test_values_are_the_programs_own(how):
    program = build("containers.cc", how)
    wanted = expected(program)
    assert len(wanted) > 25
    assert observe(program, wanted) == wanted
