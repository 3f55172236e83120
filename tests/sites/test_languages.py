"""C++ and Rust functions by their source names."""

import subprocess

import pytest

from support import require
from tests.sites.helpers import HERE, build, expected, observe


@pytest.mark.root
@pytest.mark.parametrize(
    "how",
    ["g++ -O0", "g++ -O2", "clang++ -O0 -fstandalone-debug", "clang++ -O2 -fstandalone-debug"],
)
def test_cpp(how):
    program = build("shapes.cc", how)
    wanted = expected(program)
    assert len(wanted) > 10
    assert observe(program, wanted) == wanted


@pytest.mark.root
@pytest.mark.parametrize("level", [0, 2])
def test_rust(level, tmp_path):
    program = tmp_path / "orders"
    subprocess.run(
        [require("rustc"), "-g", f"-Copt-level={level}", HERE / "orders.rs", "-o", program],
        check=True,
    )
    wanted = expected(program)
    assert len(wanted) == 4
    assert observe(program, wanted) == wanted
