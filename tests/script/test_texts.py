"""Texts that a handler cannot hold as they are: not UTF-8, too long, or with a NUL inside."""

import random

from bpfload import text
from bpfload.script import emit, on
from bpfload.testing import Sandbox
from tests.script.workload import program

# The bytes at which the rules of UTF-8 change.
EDGES = bytes.fromhex("417f808f909fa0bfc0c1c2dfe0e1ecedeeeff0f1f3f4f5f8ff")


def test_len_counts_any_bytes_as_python_does():
    @on("handle", binary=program(), string_size=32)
    def measure(r):
        emit(length=len(r.path), path=r.path)

    r, box = random.Random(0), Sandbox(measure)
    pieces = [bytes([lead, next_]) for lead in EDGES[8:] for next_ in EDGES[:9]]
    pieces = [piece + b"\x80" * more for piece in pieces for more in (0, 1, 2)]
    r.shuffle(pieces)
    paths = [b"a" * r.randrange(4) + b"".join(pieces[at : at + 6]) for at in range(0, 459, 6)]
    for path in (paths := [*paths, "é日😀".encode() * 3 + b"abcd", b"\x80" * 31, b""]):
        box.call("measure", r={"path": path + b"\0"})
    expected = [(len(path), path) for path in map(text.decode, paths)]
    assert [(event.length, event.path) for event in box.events("events")] == expected
