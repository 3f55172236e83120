"""A value that `step` makes up is the one that the probe's code then reads."""

import pytest

import bpfload
from bpfload.errors import UsageError
from tests.views import test_cpp, test_rust

ITEM = {"id": 3, "name": "a name that is too long to lie inside", "sizes": [1, -2]}
CPP = {
    "texts": {"s": "hello", "view": "", "wide": "\u03bb"},
    "maybe": {"n": "nullopt", "s": "some", "item": ITEM},
    "choice": {"c": [5, 6]},
    "groups": {"p": {"first": 1, "second": "one"}, "t": [-2, "two", [3, True]]},
    "takes%return": {"s": "as on entry", "v": [7]},
}
RUST = {
    "values::ask": {"cmd": {"Put": ["key", 2]}, "data": [1, 2]},
    "values::consume%return": {"name": "\u00e9"},
}


def check(program, cases):
    for point, args in cases.items():
        run = bpfload.ProbeExecution(f"{point} {' '.join(args)}", binary=program, args=args)
        assert run.hit.args == args


@pytest.mark.parametrize("how", ["g++ -O2", f"{test_cpp.LIBCPP} -O2"])
def test_values_of_cpp(how):
    check(test_cpp.build("containers.cc", how), CPP)


def test_values_of_rust():
    check(test_rust.build(test_rust.QUICK[1]), RUST)


def test_a_value_of_another_kind_is_refused():
    program = test_cpp.build("containers.cc", "g++ -O2")
    with pytest.raises(UsageError, match="5 is not a valid") as raised:
        bpfload.ProbeExecution("texts s", binary=program, args={"s": 5})
    assert raised.value.remedy == "text, in double quotes"
