"""Compiled expressions, run by the kernel and judged by Python's own arithmetic and fnmatch."""

import contextlib
import operator
import sys
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.asm.builder import FP, R0, R7, U64, Listing
from bpfload.asm.refs import Label
from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import BpfCommand, ProgType
from bpfload.kernel.linux import bpf
from bpfload.lang.types import STRING, integer
from bpfload.query.evaluate import RESERVED, Cell, Evaluator
from bpfload.query.expression import names, parse_expression
from bpfload.query.results import bucket_range

pytestmark = pytest.mark.root
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

ORDERS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
SIGNED = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3)
UNSIGNED = st.integers(0, 2**64 - 1) | st.sampled_from([0, 1, 2**63, 2**64 - 1])


def execute(compile_, missing="", **values):
    """Names that start with u are unsigned."""
    a, cells, end = Listing(), {}, -RESERVED
    for bit, (name, value) in enumerate(values.items()):
        if isinstance(value, str):
            type_, data = STRING, (value.encode() + b"\0").ljust(32, b"a")
        else:
            type_, data = integer(8, name[0] != "u"), (value % 2**64).to_bytes(8, sys.byteorder)
        end -= len(data)
        cells[name] = Cell(end, len(data), type_, 1 << bit)
        for at in range(0, len(data), 8):
            a.mov(R0, int.from_bytes(data[at : at + 8], sys.byteorder))
            a.store(U64, FP[end + at], R0)
    a.mov(R7, sum(cells[name].missing for name in missing))
    compile_(a, Evaluator(a, cells))
    a.exit()
    with bpf.load_program("expression", ProgType.RAW_TRACEPOINT, a.to_bytes()) as program:
        return bpf.call(BpfCommand.PROG_TEST_RUN, "Ii", program.fileno(), 0)[1][1]


def holds(source, **values):
    def compile_(a, evaluator):
        fail = Label()
        evaluator.require(parse_expression(source), fail)
        a.mov(R0, 1)
        a.exit()
        a.place(fail)
        a.mov(R0, 0)

    return bool(execute(compile_, **values))


@seeded
@given(SIGNED, UNSIGNED, st.sampled_from(sorted(ORDERS)))
def test_order_holds_across_signs(s, u, sign):
    assert holds(f"s {sign} u", s=s, u=u) == ORDERS[sign](s, u)
    assert holds(f"!(u {sign} s)", s=s, u=u) != ORDERS[sign](u, s)
    assert holds(f"s {sign} {u}", s=s) == ORDERS[sign](s, u)


@seeded
@given(SIGNED, SIGNED.filter(bool))
def test_division_truncates(a, b):
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    assert holds(f"a / b == {quotient} && a % b == {a - b * quotient}", a=a, b=b)


@seeded
@given(SIGNED | UNSIGNED)
def test_a_value_lies_in_its_bucket(value):
    name = "u" if value >= 2**63 else "s"

    def compile_(a, evaluator):
        unused = Label()
        evaluator.bucket(parse_expression(name), unused)
        a.place(unused)

    low, high = bucket_range(execute(compile_, **{name: value}))
    assert low <= value <= high
    assert abs(high - low) < max(1, abs(value))


@seeded
@given(st.text("ab", max_size=6), st.text("ab*?", max_size=6))
def test_globs_agree_with_fnmatch(text, pattern):
    assert holds(f't ~ "{pattern}"', t=text) == fnmatchcase(text, pattern)
    assert holds(f't != "{pattern}"', t=text) == (text != pattern)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("m", False), ("!m", False), ("m || a", True), ("!(m && !a)", True), ("!(m && a)", False)],
)
def test_a_missing_value_is_neither_true_nor_false(source, expected):
    assert holds(source, missing="m", m=0, a=1) == expected


@seeded
@given(st.lists(st.sampled_from([*'at()!~-%/<&|"\\ 0x', "&&", "==", '"a"', "\udcff", "9" * 30])))
def test_any_text_compiles_or_is_refused(parts):
    with contextlib.suppress(UsageError):
        source = "".join(parts)
        if set(names(parse_expression(source))) <= {"a", "t"}:
            holds(source, a=1, t="a")
