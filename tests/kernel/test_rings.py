"""The extension's reader, on rings that are written by hand, and so can be damaged."""

import mmap
import os
import struct
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.kernel.linux.ring import map_ring

PAGE = mmap.PAGESIZE
BUSY, DISCARDED = 1 << 31, 1 << 30


@contextmanager
def ring_of(data, *, is_perf, tail=0, head=None):
    head = tail + len(data) if head is None else head
    area = data.ljust(PAGE, b"\0")
    turn = PAGE - tail % PAGE
    if is_perf:
        control = (bytes(1024) + struct.pack("QQ", head, tail)).ljust(PAGE, b"\0")
    else:
        control = b"".join(struct.pack("Q", n).ljust(PAGE, b"\0") for n in (tail, head))
    with open(os.memfd_create("ring"), "wb", buffering=0) as file:
        file.write(control + area[turn:] + area[:turn])
        ring = map_ring(file.fileno(), PAGE, is_perf=is_perf)
    yield ring
    ring.close()


def sample(payload, time=0):
    return struct.pack("<IHHQI", 9, 0, 20 + len(payload), time, len(payload)) + payload


def record(payload, flags=0):
    return struct.pack("II", len(payload) | flags, 0) + payload + bytes(-len(payload) % 8)


@pytest.mark.parametrize("before_end", [8, 16, 24, 64])
def test_split_records_are_joined(before_end):
    payload = bytes(range(100))
    with ring_of(sample(payload, 77), is_perf=True, tail=5 * PAGE - before_end) as ring:
        assert ring.take_timed(0, 76) == ([], b"")
        assert ring.take_timed(0, 77) == ([payload], struct.pack("Q", 77))


def test_a_zero_size_header_is_reported_after_the_good_records():
    lost = struct.pack("<IHHQQ", 2, 0, 24, 0, 5)
    with ring_of(sample(b"good") + lost + bytes(8), is_perf=True) as ring:
        assert ring.take(10, 0) == [b"good"] and ring.lost == 5
        with pytest.raises(ValueError, match="position 48 is damaged"):
            ring.take(10, 0)


def test_discarded_records_are_skipped_and_a_busy_one_is_awaited():
    data = record(b"a") + record(b"b", DISCARDED) + record(b"ccc") + record(b"d", BUSY)
    with ring_of(data + record(b"e"), is_perf=False) as ring:
        assert ring.take(10, 2) == [b"a\0", b"ccc"]
        assert ring.take(10, 0) == [] and ring.pending() == 32
    with pytest.raises(ValueError, match="closed"):
        ring.take(10, 0)


WORDS = st.sampled_from([0, 2, 4, 8, 9, 24, 8 << 16, 24 << 16, BUSY, DISCARDED, 2**32 - 1])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS, max_size=24), st.booleans(), st.integers(0, 1024), st.integers(0, 1100))
def test_any_contents_give_records_or_an_error(words, is_perf, tail, length):
    data, head = struct.pack(f"{len(words)}I", *words), 4 * (tail + length)
    with ring_of(data, is_perf=is_perf, tail=4 * tail, head=head) as ring:
        try:
            assert sum(map(len, ring.take(1000, 0))) <= 4 * length
        except ValueError as error:
            assert "damaged" in str(error)
