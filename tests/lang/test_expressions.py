"""Compiled expressions, run by the kernel and judged by Python's own arithmetic and fnmatch."""

import platform
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.errors import BpfError, ResolveError
from bpfload.formats.abi import arch
from bpfload.formats.abi.bpf import BpfCommand, ProgType
from bpfload.histogram import by_bit_length
from bpfload.kernel.linux import bpf
from bpfload.lang import aggregation, ir
from bpfload.lang.access import Object
from bpfload.lang.check import Checker
from bpfload.lang.locations import InMemory, Literal, RegisterValue
from bpfload.lang.model import Argument, Site
from bpfload.lang.parser import parse_expression
from bpfload.lang.types import CHAR, array_of, integer
from bpfload.sites.providers.candidate import Candidate
from bpfload.target import Target
from tests.lang.helpers import MISSING, program

pytestmark = pytest.mark.root
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

TARGET = Target(arch.by_name(platform.machine()))
SIGNED = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3)
UNSIGNED = st.integers(0, 2**64 - 1) | st.sampled_from([0, 1, 2**63, 2**64 - 1])


class MadeUp(Candidate):
    """Names that start with u are unsigned. None lies at NULL."""

    def __init__(self, values):
        super().__init__(TARGET, Site("f", 0))
        self.values = values

    def lookup(self, name):
        if name.text not in self.values:
            raise ResolveError("no such variable")
        value, type_ = self.values[name.text], integer(8, name.text[0] != "u")
        if isinstance(value, str):
            return Object(array_of(CHAR, 32), Literal((value.encode() + b"\0").ljust(32, b"a")))
        if value is None:
            return Object(type_, InMemory(ir.Const(0), False))
        # Through a local, so that the kernel computes and nothing is folded.
        local = ir.Local(name.text)
        return Object(
            type_, RegisterValue(ir.Computed((ir.Assign(local, ir.const(value)),), local))
        )


def fetch(source, **values):
    return Checker(MadeUp(values), TARGET).fetch(
        Argument("", parse_expression(source), is_number=True)
    )


def execute(value):
    """The kernel hands back only 32 bits."""
    code = program(value, TARGET.arch).to_bytes()
    with bpf.load_program("expression", ProgType.RAW_TRACEPOINT, code) as loaded:
        result = bpf.call(BpfCommand.PROG_TEST_RUN, "Ii", loaded.fileno(), 0)[1][1]
    return None if result == MISSING % 2**32 else result


def value_of(source, **values):
    return execute(fetch(source, **values).source)


@seeded
@given(SIGNED, SIGNED.filter(bool))
def test_division_truncates(a, b):
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    assert value_of(f"a / b == {quotient} && a % b == {a - b * quotient}", a=a, b=b) == 1


@seeded
@given(SIGNED | UNSIGNED)
def test_a_value_lies_in_its_bucket(value):
    local = ir.Local("value")
    bucket = aggregation.bucket(local, value < 2**63, None)
    low, high = by_bit_length(execute(ir.Computed((ir.Assign(local, ir.const(value)),), bucket)))
    assert low <= value <= high
    assert abs(high - low) < max(1, abs(value))


@seeded
@given(st.text("ab", max_size=6), st.text("ab*?", max_size=6))
def test_globs_agree_with_fnmatch(text, pattern):
    assert value_of(f't ~ "{pattern}"', t=text) == fnmatchcase(text, pattern)
    assert value_of(f't != "{pattern}"', t=text) == (text != pattern)


@pytest.mark.parametrize("name", ["m", "unknown_here"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("m || !a", None), ("!m && a", None), ("m || a", 1), ("a || m", 1), ("!(m && !a)", 1),
        ("!(m && a)", None), ("(m || m) || (m && m || a)", 1),
    ],
)  # fmt: skip
def test_a_missing_value_is_neither_true_nor_false(source, expected, name):
    assert value_of(source.replace("m", name), m=None, a=1) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a / z", None), ("a % z", None), ("a / 0", None), ("1 << n", None), ("a >> -a", None),
        ("(a << n) >> n", 1), ("1 << 40 == 0x10000000000", 1), ("1 << 63 > 0", 1), ("010", 8),
        ("a ? 5 : m", 5), ("z ? 5 : m", None), ("1.5ms == 1500us && 1s == 1000000000ns", 1),
        ("a & 3 == 1", 1),
    ],
)  # fmt: skip
def test_what_c_leaves_undefined_or_lacks(source, expected):
    assert value_of(source, a=1, z=0, n=40, m=None) == expected


@seeded
@given(
    st.lists(st.sampled_from([*'at()!~-%/<&|"\\ 0x?:[]*', "&&", "==", '"a"', "\udcff", "9" * 30]))
)
def test_any_text_compiles_or_is_refused(parts):
    try:
        source = fetch("".join(parts), a=1, t="a").source
    except BpfError:
        return
    if source is not None:
        execute(source)
