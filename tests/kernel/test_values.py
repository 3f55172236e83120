"""The compiler lays out each initialiser; we must read and write the same bytes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bpfload
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.writer import BtfWriter
from bpfload.lang import codec
from bpfload.lang.render import to_json

SOURCE = """
enum colour { RED, GREEN = 5, BLUE = 7 };
struct point { short x, y; };
struct all {
    signed char small; unsigned long long big; int negative; _Bool yes;
    int field: 5; unsigned wide: 19; enum colour shade: 3;
    enum colour colour; char name[8]; unsigned char octets[3]; struct point corners[2];
    union { unsigned word; struct { unsigned short first; }; };
    double ratio; __int128 huge; int grid[2][2];
};
struct all sample = {
    -2, 0xfffffffffffffffe, -70000, 1, -3, 0x54321, BLUE, GREEN, "h\\xc3\\xa9", {1, 0, 255},
    {{1, -1}, {2, -2}}, {0x07000007}, 0.5, -((__int128)1 << 100), {{1, 2}, {3, 4}},
};
__attribute__((section("socket"))) int f(void *ctx) { return 0; }
"""
SAMPLE = {
    "small": -2,
    "big": 2**64 - 2,
    "negative": -70000,
    "yes": True,
    "field": -3,
    "wide": 0x54321,
    "shade": 7,
    "colour": 5,
    "name": "hé",
    "octets": b"\1\0\xff",
    "corners": [{"x": 1, "y": -1}, {"x": 2, "y": -2}],
    "word": 0x07000007,
    "ratio": 0.5,
    "huge": -(2**100),
    "grid": [[1, 2], [3, 4]],
}


@pytest.fixture(scope="module")
def sample(compile_bpf):
    return variable(compile_bpf(SOURCE))


def variable(path):
    spec = bpfload.read(path)
    return spec.variables["sample"].type, spec.maps[".data"].data


@pytest.mark.parametrize(("target", "first"), [("bpfel", 7), ("bpfeb", 0x700)])
def test_agrees_with_the_compiler(compile_bpf, target, first):
    type_, data = variable(compile_bpf(SOURCE, "-target", target))
    record = codec.decode(type_, data)
    expected = {**SAMPLE, "first": first}
    assert dict(record) == {name: getattr(record, name) for name in record} == expected
    assert codec.encode(type_, SAMPLE) == codec.encode(type_, record) == data


def test_json(sample):
    found = json.loads(json.dumps(to_json(codec.decode(*sample))))
    changed = {"shade": "BLUE", "colour": "GREEN", "octets": [1, 0, 255], "first": 7}
    assert found == {**SAMPLE, **changed}


@pytest.mark.parametrize(
    ("data", "shown"), [(b"\xff", 255), (b"\1" + bytes(7), 1), (b"\1\2\3", "010203")]
)
def test_untyped(data, shown):
    assert to_json(codec.decode(None, data)) == shown


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"small": 128}, "small: 128 is out of range"),
        ({"big": -1}, "out of range"),
        ({"field": 16}, "-16 to 15"),
        ({"yes": 2}, "0 to 1"),
        ({"negative": 1.5}, "whole number"),
        ({"name": "12345678"}, "too long"),
        ({"corners": [{}] * 3}, "3 items do not fit"),
        ({"colour": "GREN"}, "GREEN"),
        ({"smal": 1}, "try: small"),
        (b"short", "5 bytes were given"),
    ],
)
def test_nothing_is_cut_to_fit(sample, value, message):
    with pytest.raises(bpfload.UsageError, match=message):
        codec.encode(sample[0], value)


@pytest.mark.parametrize(
    ("member", "text", "expected"),
    [
        ("negative", " -0x10", -16),
        ("yes", "True", True),
        ("colour", "BLUE", 7),
        ("name", "12", "12"),
        ("octets", "1, 2,3", b"\1\2\3"),
        ("ratio", "1e3", 1000),
        ("corners", '[{"x": 4}]', [{"x": 4, "y": 0}, {"x": 0, "y": 0}]),
    ],
)
def test_parse(sample, member, text, expected):
    type_ = sample[0].member(member).type
    assert codec.decode(type_, codec.encode(type_, codec.parse(type_, text))) == expected


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text('0123456789xo-[]{}":, .eRD', max_size=8), st.sampled_from(sorted(SAMPLE)))
def test_any_text_is_a_value_or_an_error(sample, text, member):
    type_ = sample[0].member(member).type
    try:
        data = codec.encode(type_, codec.parse(type_, text))
    except bpfload.UsageError:
        return
    assert len(data) == type_.size


@pytest.mark.parametrize("name", ["inner", ""])
def test_a_struct_that_contains_itself(name):
    writer = BtfWriter()
    writer.composite("loop", 8, [(name, 1, 0, 0)])
    with pytest.raises(bpfload.FormatError, match="nested"):
        codec.decode(Btf(writer.to_bytes())[1], bytes(8))
