"""Memory that programs share with Python. Few kernels allow arenas, so these run in a guest."""

import pytest

import bpfload
from support import CHECKOUT
from tests.kernel.helpers import in_child

pytestmark = pytest.mark.guest("6.12")

SQUARES = CHECKOUT / "examples/squares.bpf.c"
PAGE = 4096
STRICT = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
struct {
    __uint(type, 33);
    __uint(map_flags, BPF_F_MMAPABLE | 1 << 17 /* BPF_F_SEGV_ON_FAULT */);
    __uint(max_entries, 4);
    enum { ADDRESS = 1ull << 44 } map_extra;
} heap SEC(".maps");
"""


def test_a_list_that_a_program_builds_is_walked(compile_bpf):
    path = compile_bpf(SQUARES, compiler="clang-19")
    with bpfload.load(path, constants={"counter": 3}, map_sizes={"heap": 5}) as session:
        heap, variables, push = session.maps["heap"], session.variables, session.programs["push"]
        assert [push.test_run().value for _ in range(2)] == [0, 0]
        variables["counter"] = 10
        assert push.test_run().value == 0
        heap.write(variables.address("counter"), -20, "long")
        # The variables have one of the five pages.
        assert [push.test_run().value for _ in range(2)] == [0, 1]
        squares, address = [], variables["head"]
        while address:
            node = heap.read(address, "struct node")
            squares.append(node.square)
            address = node.next
        assert (squares, variables["counter"], heap.size) == ([400, 100, 16, 9], -19, 5 * PAGE)
        for address in (0, heap.address - 1, heap.address + heap.size - 8):
            with pytest.raises(bpfload.UsageError, match="no 16 bytes"):
                heap.read(address, "struct node")
        in_child(lambda: heap.write(variables.address("counter"), 77, "long"))
        assert variables["counter"] == 77
        start = heap.address
    with open("/proc/self/maps") as mappings:
        assert not any(line.startswith(f"{start:x}-") and "bpf" in line for line in mappings)
    with pytest.raises(ValueError, match="closed"):
        heap.read(start, 8)


def test_a_fixed_address_and_a_bad_pointer_harm_nothing(compile_bpf):
    planned = bpfload.plan(compile_bpf(STRICT, compiler="clang-19"))
    with bpfload.load(planned) as session:
        assert session.maps["heap"].address == 1 << 44
        with pytest.raises(bpfload.KernelError, match="no program has allocated that page"):
            session.maps["heap"].read(1 << 44, 8)
        with pytest.raises(bpfload.KernelError, match="something else at the address"):
            bpfload.load(planned)
