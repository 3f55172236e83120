"""One struct, described by DWARF and by BTF, gives the values that its initialiser has."""

import json
import struct

import pytest

import bpfload
from bpfload.formats.tracepoints import fields_of
from bpfload.lang.btf_types import from_btf
from bpfload.lang.decoding import decoder
from bpfload.lang.render import RUN_STYLE, render, to_json
from bpfload.lang.tracepoint_types import read_sample

SOURCE = """
enum level { LOW = -1, HIGH = 4, TOP = 4 };
struct all {
    int items; unsigned bits: 3; enum level level; _Bool on; char name[4]; unsigned char octets[2];
    union { short pair[2]; }; void *where; unsigned long big;
} sample = {-5, 6, HIGH, 1, {'a', '"', 'b', 'c'}, {1, 255}, {{7, -7}}, (void *)0x10, ~0UL};
"""
AS_JSON = {
    "items": -5, "bits": 6, "level": "HIGH", "on": True, "name": 'a"bc', "octets": [1, 255],
    "pair": [7, -7], "where": 16, "big": 2**64 - 1,
}  # fmt: skip
AS_PROBE_SHOWS_IT = (
    '{items=-5, bits=6, level=HIGH, on=true, name="a\\"bc", octets=[1, 255], pair=[7, -7], '
    "where=0x10, big=18446744073709551615}"
)


def test_by_btf(compile_bpf):
    spec = bpfload.read(compile_bpf(SOURCE))
    value = decoder(from_btf(spec.variables["sample"].type))(spec.maps[".data"].data)
    assert to_json(value) == AS_JSON
    assert render(value) == AS_PROBE_SHOWS_IT
    assert render(value, RUN_STYLE) == (
        '{items: -5, bits: 6, level: HIGH, on: true, name: "a\\"bc", octets: 01ff, pair: [7, -7], '
        "where: 0x10, big: 0xffffffffffffffff}"
    )


@pytest.mark.root
def test_by_dwarf(cli, compile_native):
    program = compile_native(SOURCE + "int main(void) { return 0; }", "-g")
    words = ["probe", "-x", program, "main sample"]
    assert cli(*words, "--", program).stdout.rstrip().endswith(f"sample={AS_PROBE_SHOWS_IT}")
    assert json.loads(cli(*words, "--json", "--", program).stdout)["args"] == {"sample": AS_JSON}


@pytest.mark.parametrize(("order", "prefix"), [("little", "<"), ("big", ">")])
def test_by_a_tracepoints_format(order, prefix):
    declared = [
        ("int common_pid", 0, 4, 1), ("pid_t pid", 4, 4, 1), ("char comm[4]", 8, 4, 0),
        ("unsigned char mac[4]", 12, 4, 0), ("__data_loc char[] path", 16, 4, 0),
        ("__rel_loc char[] near", 20, 4, 0), ("u64 beyond", 32, 8, 0),
    ]  # fmt: skip
    line = "\tfield:{};\toffset:{};\tsize:{};\tsigned:{};\n"
    fields = fields_of("".join(line.format(*field) for field in declared))
    locators = 3 << 16 | 24, 2 << 16 | 3
    raw = struct.pack(prefix + "ii4s4sII", 1, -2, b"sh\0x", b"\1\0\2\3", *locators) + b"/a\0b\0"
    wanted = {"pid": -2, "comm": "sh", "mac": "01000203", "path": "/a", "near": "b", "beyond": None}
    assert to_json(read_sample(fields, raw, order)) == wanted
