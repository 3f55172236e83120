"""A listing from `disasm` still relocates the right instructions after it has been edited."""

import re

import pytest

import bpfload
from tests.planner.helpers import HEAD, result_of

SOURCE = """
struct thing { int first, second; } KERNEL_TYPE;
static __noinline int later(void) { return bpf_core_field_offset(struct thing, second); }
SEC("raw_tp") int test(void *ctx) {
    return 100 * bpf_core_field_offset(struct thing, first) + later();
}
"""


@pytest.mark.root
def test_core_and_sizes_follow_instructions_that_move(compile_bpf, cli, tmp_path):
    kernel = compile_bpf("struct thing { long pad; int second, first; } thing;")
    listing = cli("disasm", "--btf", compile_bpf(HEAD + SOURCE)).stdout
    edited, count = re.subn(r"(?m)^(test|later):$", r"\1:\n    r5 = 1\n    r5 = 2", listing)
    (tmp_path / "edited.s").write_text(edited)
    assert (count, result_of(tmp_path / "edited.s", btf=kernel)) == (2, 1208)


def test_a_listing_without_its_core_relocations_says_so(compile_bpf, cli, tmp_path):
    cli("disasm", compile_bpf(HEAD + SOURCE), "-o", tmp_path / "plain.s")
    assert "disasm --btf" in bpfload.read(tmp_path / "plain.s").warnings[0]
