"""What is known of the calls that send events."""

import pytest

import bpfload
from bpfload.planner.sends import sends

LISTING = """
r2 = 16
{}
call 131
r0 = 0
exit
"""


@pytest.mark.parametrize(
    ("between", "size"),
    [
        ("*(u64 *)(r10 - 8) = r2", 16),
        ("lock *(u64 *)(r10 - 8) += r2", 16),
        ("r2 = atomic_fetch_add((u64 *)(r10 - 8), r2)", None),
        ("r2 = xchg_64(r10 - 8, r2)", None),
    ],
)
def test_a_size_is_forgotten_once_an_atomic_has_replaced_it(between, size):
    spec = bpfload.read(bpfload.assemble(LISTING.format(between)))
    [function] = spec.functions.values()
    assert [send.size for send in sends(function.insns)] == [size]
