"""Trees in Go and Rust, and the ways in which their calls fail."""

import pytest

from support import compile_go
from support.compilers import compile_rust
from tests.query.calls.helpers import HERE, line_of

pytestmark = pytest.mark.root


@pytest.mark.parametrize("compiler", ["debian", pytest.param("conda", marks=pytest.mark.slow)])
def test_a_go_error_among_goroutines_that_panic_and_grow(cli, compiler):
    program = compile_go(HERE / "orders.go", compiler=compiler)
    rows = cli("calls", "--json", "--failed", "-x", program, "main.order", "--", program).rows(
        "call"
    )
    own = [row for row in rows if ".func" not in row["function"]]
    assert [(row["depth"], row["function"], row["ended"]) for row in own] == [
        (0, "main.order", "return"),
        (1, "main.deep", "return"),
        (2, "main.deep", "return"),
        (3, "main.deep", "return"),
        (1, "main.tryCharge", "return"),
        (2, "main.charge", "unwound"),
        (3, "runtime.gopanic", "unwound"),
        (1, "main.reserve", "return"),
        (1, "fmt.Errorf" if compiler == "debian" else "fmt.errorf", "return"),
    ]
    assert {row["args"]["id"] for row in rows if "id" in row["args"]} == {2}
    assert len({row["goroutine"] for row in rows}) == 1
    [deepest] = (row for row in rows if row.get("deepest_failure"))
    assert deepest["retval"] == [0, {"type": "*errors.errorString", "value": {"s": "sold out"}}]
    assert deepest["failed_at"] == [line_of("orders.go", "sold out")]


def test_a_rust_err_that_is_passed_on_and_one_that_is_handled(cli):
    program = compile_rust(HERE / "orders.rs", "-Copt-level=0")
    rows = cli("calls", "--json", "--failed", "-x", program, "order", "--", program).rows("call")
    assert [(row["function"], row["retval"], "deepest_failure" in row) for row in rows] == [
        ("orders::order", {"Err": {"SoldOut": 2}}, False),
        ("orders::coupon", {"Err": "Declined"}, False),
        ("orders::reserve", {"Err": {"SoldOut": 2}}, True),
    ]


def test_the_allocations_inside_the_standard_library_are_left_out(cli, compile_native):
    source = """#include <string>
    [[gnu::noipa]] int count(const std::string &text) { return text.size(); }
    [[gnu::noipa]] int pad(int n) { std::string text(n, ' '); text += text; return count(text); }
    int main() { pad(100); }
    """
    program = compile_native(source, compiler="g++", suffix=".cc")
    for flags, wanted in (
        ([], set()),
        (["--into", "operator?delete"], {"operator delete", "free"}),
    ):
        rows = cli("calls", "--json", "pad", *flags, "--", program).rows("call")
        assert {row["function"] for row in rows} == {"pad", "count", *wanted}
