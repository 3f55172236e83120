"""Samples that Python sends, and a program drains."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import bpfload
from support import CHECKOUT

pytestmark = pytest.mark.root


@pytest.fixture
def session(compile_bpf):
    with bpfload.load(compile_bpf(CHECKOUT / "examples/orders.bpf.c")) as loaded:
        yield loaded


def drain(session):
    return session.programs["drain"].test_run().value


@pytest.mark.also_guest("arm64")
def test_threads_lose_nothing_in_a_ring_that_is_often_full(session):
    def send(quantity):
        for price in range(1, 1001):  # of odd lengths, so that some straddle the ring's end
            sample = struct.pack("II", price, quantity) + bytes(price % 97)
            session.maps["orders"].send(sample, timeout=60)

    drained = 0
    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(send, quantity) for quantity in (1, 1000, 1000_000)]
        while not all(sender.done() for sender in senders):
            drained += drain(session)
    assert [sender.exception() for sender in senders] == [None] * 3
    assert drained + drain(session) == 3000
    assert session.variables["total"] == 500_500 * 1_001_001


def test_typed_values_and_what_does_not_fit(session):
    ring = session.maps["orders"]
    ring.send({"price": 6, "quantity": 7}, "struct order")
    assert drain(session) == 1
    ring.send(session.variables["last"])
    assert (drain(session), session.variables["total"]) == (1, 84)
    ring.send(bytes(4088))
    with pytest.raises(TimeoutError, match="full"):
        ring.send(b"", timeout=0)
    assert drain(session) == 1
    with pytest.raises(bpfload.UsageError, match="cannot send 4089 bytes"):
        ring.send(bytes(4089))
    with pytest.raises(bpfload.UsageError, match="name of its C type"):
        ring.send(8)
